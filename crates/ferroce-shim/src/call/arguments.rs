//! Pointer arguments as references and slices. A null one gives `EINVAL`.

use std::{ptr, slice};

use ferroce_provider::{Errno, Error, Result};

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
