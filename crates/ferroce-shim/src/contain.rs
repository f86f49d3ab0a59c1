//! Keeps panics and cancellations from unwinding through our code.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};

use ferroce_provider::Result;

use crate::cancel;
use crate::errno::{get_errno, set_errno};

const PTHREAD_CANCEL_DISABLE: c_int = 1;

// Declared here because cancelling a thread unwinds out of it.
unsafe extern "C-unwind" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

/// Runs the body of a C function, and `then` whatever its outcome. A failure sets `errno`, and a success leaves it as
/// it was.
///
/// The thread cannot be cancelled meanwhile: the device makes system calls where a NIC's library
/// makes none, and holds locks over them. An asynchronous cancellation acts on the way in or out, so
/// this frame has nothing to drop or catch.
#[inline]
pub(crate) fn guard<T>(body: impl FnOnce() -> Result<T>, then: fn()) -> Result<T, c_int> {
    let (body, mut cancel_state) = (ManuallyDrop::new(body), 0);
    let before = cancel::defer();
    // SAFETY: the pointer is to a live integer.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut cancel_state) };
    let outcome = ManuallyDrop::new(contain(ManuallyDrop::into_inner(body), then));
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(cancel_state, &mut cancel_state) };
    cancel::restore(before, || true);
    ManuallyDrop::into_inner(outcome)
}

/// Runs system calls that must not act on a pending cancellation. In glibc a signal handler may call this.
pub(crate) fn uncancelled(body: impl FnOnce()) {
    let mut cancel_state = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut cancel_state) };
    body();
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(cancel_state, &mut cancel_state) };
}

#[inline(never)]
fn contain<T>(body: impl FnOnce() -> Result<T>, then: fn()) -> Result<T, c_int> {
    let before = get_errno();
    let outcome = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(outcome) => outcome.map_err(|error| error.errno().0),
        Err(_) => Err(libc::EIO),
    };
    then();
    set_errno(outcome.as_ref().err().copied().unwrap_or(before));
    outcome
}
