//! Holds off asynchronous cancellation during a call, which would unwind through a lock.
//!
//! Few programs use it, and to hold it off costs a call into libc. So this library notes whether any thread has asked.
//! The same calls need [ThreadSanitizer's annotations](races). One set of flags serves both, so other programs pay one
//! load.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use crate::interpose::{Next, Word, interpose};
use crate::races;

const PTHREAD_CANCEL_DEFERRED: c_int = 0;

// Declared here because cancelling a thread unwinds out of them.
unsafe extern "C-unwind" {
    #[link_name = "pthread_setcanceltype"]
    fn set_cancel_type(kind: c_int, old: *mut c_int) -> c_int;
    fn poll(descriptors: *mut libc::pollfd, count: libc::nfds_t, timeout: c_int) -> c_int;
}

/// The process's calls are not known to pass through here, as when nothing is preloaded.
const NOT_INTERPOSED: u8 = 1;
const ASYNCHRONOUS: u8 = 2;
const SANITIZED: u8 = 4;

/// The reasons why a call cannot take the fast path.
static FLAGS: AtomicU8 = AtomicU8::new(NOT_INTERPOSED);

interpose! {
    note_type => pthread_setcanceltype;
}

/// # Safety
///
/// The arguments suit `pthread_setcanceltype`.
unsafe fn note_type(next: &Next, arguments: [Word; 5]) -> Word {
    let flags = FLAGS.load(Relaxed);
    if arguments[0] as c_int != PTHREAD_CANCEL_DEFERRED && flags & ASYNCHRONOUS == 0 {
        FLAGS.fetch_or(ASYNCHRONOUS, Relaxed);
    }
    if flags & NOT_INTERPOSED != 0 {
        FLAGS.fetch_and(!NOT_INTERPOSED, Relaxed);
    }
    // SAFETY: the caller's promise.
    unsafe { next.call(arguments) }
}

/// Calls `pthread_setcanceltype` at load time, to see whether it is interposed.
#[used]
#[unsafe(link_section = ".init_array")]
static PROBE: extern "C-unwind" fn() = {
    extern "C-unwind" fn probe() {
        set_type(hold_off());
        if races::start() {
            FLAGS.fetch_or(SANITIZED, Relaxed);
        }
    }
    probe
};

/// Whether this thread is sure to have deferred cancellation, as none has asked for another, and no sanitizer.
#[inline(always)]
pub(crate) fn is_deferred() -> bool {
    FLAGS.load(Relaxed) == 0
}

/// Runs `body` with cancellation deferred. It may act on the way in or out, so this frame has nothing to drop.
///
/// `synchronizes` tells from the outcome whether the program may now rely on other threads' work, as after a
/// completion.
#[inline(always)]
pub(crate) fn deferred(synchronizes: fn(c_int) -> bool, body: impl FnOnce() -> c_int + Copy) -> c_int {
    let before = defer();
    let outcome = body();
    restore(before, move || synchronizes(outcome));
    outcome
}

/// A thread's type of cancellation, and whether the sanitizer's annotation has begun. In nearly all calls it is 0.
#[derive(Clone, Copy)]
pub(crate) struct Saved(c_int);

const ANNOTATED: c_int = 1 << 8;

/// Defers this thread's cancellation, and returns what to [`restore`]. It may act here.
#[inline(always)]
pub(crate) fn defer() -> Saved {
    #[inline(never)]
    fn ask() -> c_int {
        let kind = hold_off();
        if FLAGS.load(Relaxed) & SANITIZED == 0 {
            return kind;
        }
        races::enter();
        kind | ANNOTATED
    }
    Saved(if is_deferred() { PTHREAD_CANCEL_DEFERRED } else { ask() })
}

#[inline(always)]
pub(crate) fn restore(Saved(before): Saved, synchronizes: impl FnOnce() -> bool + Copy) {
    #[cold]
    fn undo(before: c_int, synchronizes: bool) {
        if before & ANNOTATED != 0 {
            races::leave(synchronizes);
        }
        set_type(before & !ANNOTATED);
    }
    if before != PTHREAD_CANCEL_DEFERRED {
        undo(before, synchronizes());
    }
}

fn hold_off() -> c_int {
    let mut kind = PTHREAD_CANCEL_DEFERRED;
    // SAFETY: the pointer is to a live integer, and the list is empty.
    unsafe {
        set_cancel_type(PTHREAD_CANCEL_DEFERRED, &mut kind);
        // A cancellation's signal may be on its way. glibc would act on it in any later system call, even with
        // cancellation disabled. A cancellation point waits for it.
        if kind != PTHREAD_CANCEL_DEFERRED {
            poll(std::ptr::null_mut(), 0, 0);
        }
    }
    kind
}

fn set_type(mut kind: c_int) {
    if kind != PTHREAD_CANCEL_DEFERRED {
        // SAFETY: the pointer is to a live integer.
        unsafe { set_cancel_type(kind, &mut kind) };
    }
}

thread_local! {
    /// How many sections this thread is in, and the type that it had outside them.
    static SECTIONS: Cell<(u32, c_int)> = const { Cell::new((0, PTHREAD_CANCEL_DEFERRED)) };
}

/// Defers cancellation over several C calls, as from `ibv_wr_start` to `ibv_wr_complete`. Those between need not.
#[inline(always)]
pub(crate) fn begin_section() {
    #[cold]
    fn begin() {
        let kind = hold_off();
        let (depth, outside) = SECTIONS.get();
        SECTIONS.set((depth + 1, if depth == 0 { kind } else { outside }));
    }
    if !is_deferred() {
        begin();
    }
}

/// A cancellation may act here. Sections need not end in order.
#[inline(always)]
pub(crate) fn end_section() {
    #[cold]
    fn end() {
        let (depth, outside) = SECTIONS.get();
        SECTIONS.set((depth.saturating_sub(1), outside));
        if depth == 1 {
            set_type(outside);
        }
    }
    if !is_deferred() {
        end();
    }
}
