//! Prints the [last words](last_words) of a process that fails: in `exit`, in `_exit`, or at a
//! [signal](super::signals).

use std::ffi::{c_int, c_void};
use std::fmt::Write as _;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering::SeqCst};
use std::{process, ptr};

use arrayvec::ArrayString;
use ferroce_soft::file_limit::without_signal;
use ferroce_soft::findings::last_words::{self, Word as LastWord};
use ferroce_soft::findings::{self, Severity};

use super::{probing, signals};
use crate::call;
use crate::interpose::{Next, Word, interpose};

unsafe extern "C" {
    /// glibc's `atexit` that tells the status.
    fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// How long a full standard error may hold up the end, for each line.
const WRITE_TIMEOUT_MS: c_int = 200;

/// Null, or a box that belongs to whoever swaps it out. So a crash finds a whole one, also while it is being replaced.
static PREPARED: AtomicPtr<Prepared> = AtomicPtr::new(ptr::null_mut());

/// The process that has prepared it. A child inherits it, and after `vfork` even shares it.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// The last words, in a form that a signal handler can print.
struct Prepared {
    line_end: String,
    is_printed: bool,
    words: Vec<LastWord>,
}

/// How a process ends.
#[derive(Clone, Copy)]
pub(super) enum Ending {
    Failure,
    Crash,
    Signal,
}

/// Starts to keep last words. It is called once.
pub(super) fn watch() {
    last_words::set_teller(replace);
    // SAFETY: the library is never unloaded, so the function outlives the registration.
    unsafe { on_exit(at_exit, ptr::null_mut()) };
}

fn replace(words: &[LastWord]) {
    let is_printed = findings::is_printed(Severity::Error);
    let prepared = Prepared { line_end: findings::line_end(), is_printed, words: words.to_vec() };
    let replaced = PREPARED.swap(Box::into_raw(Box::new(prepared)), SeqCst);
    OWNER.store(process::id(), SeqCst);
    if !replaced.is_null() {
        // SAFETY: it is a box, and the swap made it ours.
        drop(unsafe { Box::from_raw(replaced) });
    }
    signals::catch(is_printed && words.iter().any(|word| !word.is_doubtful()));
}

/// Whether it is this process that has kept a word, and not a parent.
pub(super) fn is_owner() -> bool {
    let owner = OWNER.load(SeqCst);
    owner != 0 && owner == process::id()
}

/// Prints the last words, once, and returns them. A signal handler may call this.
pub(super) fn tell(ending: Ending) -> &'static [LastWord] {
    let taken = if is_owner() { PREPARED.swap(ptr::null_mut(), SeqCst) } else { return &[] };
    // SAFETY: it is null or a box, which the swap made ours. It is leaked, as a handler may not free.
    let Some(Prepared { line_end, is_printed, words }) = (unsafe { taken.as_ref() }) else { return &[] };
    let errno = call::get_errno();
    if *is_printed {
        // This makes calls that are cancellation points, and cannot be unwound.
        call::uncancelled(|| last_words::to_tell(words).for_each(|word| print(line_end, word, ending)));
    }
    call::set_errno(errno);
    words
}

fn print(line_end: &str, word: &LastWord, ending: Ending) {
    let ended = match ending {
        Ending::Failure => "failed",
        Ending::Crash => "crashed",
        Ending::Signal => "was ended",
    };
    let mut when = ArrayString::<64>::new();
    // Whole numbers, as formatting others takes more stack than a handler may have.
    _ = match word.age() {
        None => write!(when, "when it {ended}: "),
        Some(age) if age.as_secs() < 10 => write!(when, "{}ms before it {ended}: ", age.as_millis() as u32),
        Some(age) => write!(when, "{}s before it {ended}: ", age.as_secs()),
    };
    let doubt = if word.is_doubtful() { "; that may not be the cause" } else { "" };
    write_line(["ferroce: ", &when, word.text(), doubt, line_end]);
}

/// Writes unless that would block or raise `SIGPIPE` or `SIGXFSZ`, any of which would change how the process ends.
fn write_line(parts: [&str; 5]) {
    let parts = parts.map(|part| libc::iovec { iov_base: part.as_ptr().cast_mut().cast(), iov_len: part.len() });
    let mut stderr = libc::pollfd { fd: libc::STDERR_FILENO, events: libc::POLLOUT, revents: 0 };
    // SAFETY: the calls are async-signal-safe, and get arrays of the lengths that they are told.
    unsafe {
        if libc::poll(&mut stderr, 1, WRITE_TIMEOUT_MS) == 1 && stderr.revents == libc::POLLOUT {
            let write = || usize::try_from(libc::writev(stderr.fd, parts.as_ptr(), parts.len() as c_int));
            _ = without_signal(|| write().map_err(|_| std::io::Error::last_os_error()));
        }
    }
}

fn is_failure(status: c_int) -> bool {
    status & 0xff != 0
}

extern "C" fn at_exit(status: c_int, _: *mut c_void) {
    let _ = call::guard(|| {
        probing::tell_at_exit();
        if is_failure(status) {
            for word in last_words::to_tell(tell(Ending::Failure)) {
                findings::record(Severity::Note, "last-words", word.text());
            }
        }
        Ok(())
    });
}

interpose! {
    exit_at_once => _exit _Exit quick_exit;
}

/// # Safety
///
/// The arguments suit `_exit`.
unsafe fn exit_at_once(next: &Next, arguments: [Word; 5]) -> Word {
    call::uncancelled(ferroce_soft::flush_acks);
    if is_failure(arguments[0] as c_int) {
        tell(Ending::Failure);
    }
    // SAFETY: the caller's promise.
    unsafe { next.call(arguments) }
}
