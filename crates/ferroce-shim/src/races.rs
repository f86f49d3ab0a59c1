//! Makes ThreadSanitizer treat this library as a NIC, whose own accesses it cannot see.
//!
//! It does see our calls of `memcpy`, `malloc` and the like, but not the locks around them. So it is told to ignore
//! what a thread touches while in here, and that a completion or an event comes after the calls that led to it.
//!
//! A suppression would replace the user's own, and hide the program's calls of the functions that we interpose.

use std::ffi::{c_char, c_int, c_void};
use std::mem::transmute;
use std::sync::OnceLock;

use crate::errno::{get_errno, set_errno};
use crate::lookup;

/// Takes a source file and line, for debugging the sanitizer.
type Annotation = unsafe extern "C" fn(*const c_char, c_int);
type Order = unsafe extern "C" fn(*const c_void);

struct Sanitizer {
    /// They cover writes too.
    ignore: Annotation,
    stop_ignoring: Annotation,
    release: Order,
    acquire: Order,
}

/// Its address also names the order between calls.
static SANITIZER: OnceLock<Sanitizer> = OnceLock::new();

/// Tells whether the process has the sanitizer. From then on [`enter`] and [`leave`] talk to it.
pub(crate) fn start() -> bool {
    let find = || {
        // SAFETY: these are their types in the sanitizer's interface.
        let (order, annotation) = unsafe {
            (
                |name| lookup::find(name).map(|found| transmute::<*mut c_void, Order>(found)),
                |name| lookup::find(name).map(|found| transmute::<*mut c_void, Annotation>(found)),
            )
        };
        Some(Sanitizer {
            release: order(c"__tsan_release")?,
            acquire: order(c"__tsan_acquire")?,
            ignore: annotation(c"AnnotateIgnoreReadsBegin")?,
            stop_ignoring: annotation(c"AnnotateIgnoreReadsEnd")?,
        })
    };
    let errno = get_errno();
    let is_found = find().is_some_and(|found| SANITIZER.set(found).is_ok());
    set_errno(errno);
    if is_found {
        ferroce_soft::background::wrap_threads(|run| {
            enter();
            run();
            leave(false);
        });
    }
    is_found
}

/// Marks the start of a call into this library.
pub(crate) fn enter() {
    if let Some(sanitizer) = SANITIZER.get() {
        // SAFETY: the address is only a name, and the string lasts.
        unsafe {
            (sanitizer.release)((&raw const SANITIZER).cast());
            (sanitizer.ignore)(c"ferroce".as_ptr(), 0);
        }
    }
}

/// Marks its end. If the call `synchronizes`, the thread may rely on what others did before their calls.
pub(crate) fn leave(synchronizes: bool) {
    if let Some(sanitizer) = SANITIZER.get() {
        // SAFETY: as above.
        unsafe {
            (sanitizer.stop_ignoring)(c"ferroce".as_ptr(), 0);
            if synchronizes {
                (sanitizer.acquire)((&raw const SANITIZER).cast());
            }
        }
    }
}
