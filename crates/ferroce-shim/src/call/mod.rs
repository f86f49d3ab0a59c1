//! The C boundary: no panic crosses it, and a failure leaves in the form that the function promises.

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{ptr, slice};

use ferroce_provider::{Errno, Error, Result};

pub(crate) use crate::contain::uncancelled;
pub(crate) use crate::errno::{get_errno, set_errno};
use crate::{cancel, contain, pinned};

// Declared here because cancelling a thread unwinds out of them.
unsafe extern "C-unwind" {
    fn read(fd: c_int, buffer: *mut c_void, length: usize) -> isize;
    pub(crate) safe fn pause() -> c_int;
    pub(crate) safe fn sleep(seconds: c_uint) -> c_uint;
    fn recv(fd: c_int, buffer: *mut c_void, length: usize, flags: c_int) -> isize;
}

/// Runs the body of a C function, as [`contain::guard`] says.
#[inline]
pub(crate) fn guard<T>(body: impl FnOnce() -> Result<T>) -> Result<T, c_int> {
    contain::guard(body, pinned::catch_up)
}

/// Runs the body of a post or a poll, which is cheaper to guard: the device itself hides the few system calls in it.
/// So only asynchronous cancellation has to be held off. After a panic it returns `failure`.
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

/// Blocks as `read` on an event descriptor would, but takes nothing. False is a failure, with `errno` set.
///
/// It honours `O_NONBLOCK` and `SA_RESTART`. Programs cancel threads here, so the callers up to
/// C must be outside [`guard`], be `extern "C-unwind"`, and hold nothing with a destructor.
pub(crate) fn wait_readable(fd: RawFd) -> bool {
    let mut byte = 0_u8;
    // SAFETY: the buffer is one writable byte.
    let received = unsafe { recv(fd, (&raw mut byte).cast(), 1, libc::MSG_PEEK) };
    if received == 0 {
        // Another thread has destroyed what the descriptor belonged to. In the kernel a read sleeps on.
        pause();
    }
    received > 0
}

/// As [`wait_readable`], for an eventfd, whose count it takes.
pub(crate) fn wait_for_count(fd: RawFd) -> bool {
    let mut count = 0_u64;
    // SAFETY: the buffer is 8 writable bytes.
    unsafe { read(fd, (&raw mut count).cast(), size_of_val(&count)) > 0 }
}

/// The value that an argument points to.
///
/// # Safety
///
/// `pointer` is null, or valid for reads while the result is used.
#[inline]
pub(crate) unsafe fn input<'a, T>(pointer: *const T) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_ref() }.ok_or_else(null_argument)
}

/// Stores a result where an argument points.
///
/// # Safety
///
/// `pointer` is null, or valid for writes.
#[inline]
pub(crate) unsafe fn output<T>(pointer: *mut T, value: T) -> Result<()> {
    // SAFETY: the caller's promise.
    ptr::NonNull::new(pointer).map(|pointer| unsafe { pointer.write(value) }).ok_or_else(null_argument)
}

/// Stores a struct of which the program knows an older and shorter, or newer and longer, version.
///
/// # Safety
///
/// `pointer` is null, or valid for writes of `size` bytes.
pub(crate) unsafe fn output_sized<T>(pointer: *mut T, size: usize, value: &T) -> Result<()> {
    let bytes = ptr::NonNull::new(pointer).ok_or_else(null_argument)?.cast::<u8>();
    // SAFETY: the caller's promise; no more than `value` is read.
    unsafe {
        bytes.write_bytes(0, size);
        bytes.as_ptr().copy_from_nonoverlapping(ptr::from_ref(value).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}

/// The array that a pointer and a count describe.
///
/// # Safety
///
/// `pointer` is null, or valid for reads of `count` items while the result is used.
#[inline]
pub(crate) unsafe fn array<'a, T>(pointer: *const T, count: impl TryInto<usize>) -> Result<&'a [T]> {
    match count.try_into() {
        Ok(0) => Ok(&[]),
        Ok(_) if pointer.is_null() => Err(null_argument()),
        // SAFETY: the caller's promise.
        Ok(count) => Ok(unsafe { slice::from_raw_parts(pointer, count) }),
        Err(_) => Err(Errno::EINVAL.because("a list's length is negative")),
    }
}

/// As [`array()`], for one that the call fills.
///
/// # Safety
///
/// `pointer` is null, or valid for writes of `count` items that nothing else reaches while the result is used.
pub(crate) unsafe fn array_mut<'a, T>(pointer: *mut T, count: usize) -> Result<&'a mut [T]> {
    match count {
        0 => Ok(&mut []),
        _ if pointer.is_null() => Err(null_argument()),
        // SAFETY: the caller's promise.
        _ => Ok(unsafe { slice::from_raw_parts_mut(pointer, count) }),
    }
}

#[cold]
pub(crate) fn null_argument() -> Error {
    Errno::EINVAL.because("a required argument is NULL")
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
