//! The C boundary: no panic crosses it, and a failure leaves in the form that the function promises.

mod arguments;
mod wait;

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ferroce_provider::{Errno, Error, Result};

pub(crate) use self::arguments::{array, array_mut, input, null_argument, output, output_sized};
pub(crate) use self::wait::{pause, sleep, wait_for_count, wait_readable};
pub(crate) use crate::contain::uncancelled;
pub(crate) use crate::errno::{get_errno, set_errno};
use crate::{cancel, contain, pinned};

/// Runs the body of a C function, as [`contain::guard`] says.
#[inline]
pub(crate) fn guard<T>(body: impl FnOnce() -> Result<T>) -> Result<T, c_int> {
    contain::guard(body, pinned::catch_up)
}

/// Runs the body of a post or a poll, which is cheaper to guard: the device's system calls in it are no
/// cancellation points, so only asynchronous cancellation has to be held off. After a panic it returns `failure`.
#[inline(always)]
pub(crate) fn guard_data_path(failure: c_int, body: impl FnOnce() -> c_int + Copy) -> c_int {
    #[inline(never)]
    fn contain(failure: c_int, body: impl FnOnce() -> c_int) -> c_int {
        catch_panic(failure, body)
    }
    cancel::deferred(|errno| errno != libc::ENOENT, move || contain(failure, body))
}

/// Returns `failure` after a panic. The thread's cancellation must be deferred.
#[inline(always)]
pub(crate) fn catch_panic(failure: c_int, body: impl FnOnce() -> c_int) -> c_int {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(failure)
}

/// A post or a poll, which [catches its panics](catch_panic).
pub(crate) type DataPathCall<A, B, C> = unsafe extern "C" fn(A, B, C) -> c_int;

/// As [`guard_data_path`], for the commonest calls. With deferred cancellation this is a mere jump.
///
/// # Safety
///
/// The arguments suit `call`.
#[inline(always)]
pub(crate) unsafe fn enter_data_path<A: Copy, B: Copy, C: Copy>(
    a: A,
    b: B,
    c: C,
    call: DataPathCall<A, B, C>,
) -> c_int {
    #[inline(never)]
    unsafe extern "C-unwind" fn defer<A: Copy, B: Copy, C: Copy>(
        a: A,
        b: B,
        c: C,
        call: DataPathCall<A, B, C>,
    ) -> c_int {
        // SAFETY: the caller's promise.
        cancel::deferred(|count| count > 0, move || unsafe { call(a, b, c) })
    }
    // SAFETY: the caller's promise.
    unsafe { if cancel::is_deferred() { call(a, b, c) } else { defer(a, b, c, call) } }
}

/// Runs the cold part of a post or a poll that has failed, and returns the error number.
#[cold]
pub(crate) fn fail(error: impl FnOnce() -> Error) -> c_int {
    errno(|| Err(error()))
}

/// For a function that returns 0 or the error number.
#[inline]
pub(crate) fn errno(body: impl FnOnce() -> Result<()>) -> c_int {
    guard(body).err().unwrap_or(0)
}

/// For a function that returns 0 or -1.
#[inline]
pub(crate) fn minus_one(body: impl FnOnce() -> Result<()>) -> c_int {
    guard(body).map_or(-1, |()| 0)
}

/// For a function that returns an object or null.
#[inline]
pub(crate) fn pointer<T>(body: impl FnOnce() -> Result<*mut T>) -> *mut T {
    guard(body).unwrap_or(ptr::null_mut())
}

/// Fails with `errno` unless `holds`.
#[inline]
pub(crate) fn require(holds: bool, errno: Errno, otherwise: &'static str) -> Result<()> {
    if holds { Ok(()) } else { Err(errno.because(otherwise)) }
}

/// Takes a lock, also after a panic, which the call that met it has already reported.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
