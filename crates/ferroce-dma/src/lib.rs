//! Access to memory that a device or a peer may change at any time. Internal to ferroce: nothing here is stable.
//!
//! Rust has no defined way to race with DMA: plain and volatile accesses that race are undefined, and so are atomics
//! of mixed sizes. Every access here is therefore inline assembly, which the compiler cannot see through and must treat
//! like relaxed atomic accesses to single bytes. A copy that races may tear; it is never undefined.
//!
//! On architectures other than x86-64 and AArch64 the accesses are Rust atomics, and [`guarded`] catches no fault.

mod arch;
mod fault;
pub mod guarded;
mod mapping;
mod pages;
mod streaming;

use std::sync::atomic::{Ordering, fence};

use arch::Guard;
use fault::Fault;
pub use mapping::{Mapping, Unmapped, check_mapped, mappings};
pub use pages::{fault_in, is_resident, page_size};
pub use streaming::copy_past_cache;

/// Copies from shared memory. An aligned 1, 2, 4 or 8 bytes are one load. Later accesses stay after it.
///
/// # Safety
/// `src` must be readable for `dst.len()` bytes and not overlap `dst`. No `&mut` to those bytes may be in use.
#[inline]
pub unsafe fn read(src: *const u8, dst: &mut [u8]) {
    // SAFETY: the caller's contract. Without a guard no error is returned.
    let _ = unsafe { fetch(Guard::Off, src, dst) };
}

/// Copies to shared memory, after all earlier accesses.
///
/// The bytes become visible in no fixed order, but for the end: the widest aligned word of up to 8 bytes that ends
/// the range is one store, and comes last. So an aligned 1, 2, 4 or 8 bytes are one store. No byte is stored twice.
///
/// # Safety
/// `dst` must be writable for `src.len()` bytes and not overlap `src`. No reference to those bytes may be in use.
#[inline]
pub unsafe fn write(dst: *mut u8, src: &[u8]) {
    // SAFETY: the caller's contract. Without a guard no error is returned.
    let _ = unsafe { place(Guard::Off, dst, src) };
}

/// # Safety
/// As for [`read`], or with a guard [`guarded::read`].
#[inline(always)]
unsafe fn fetch(guard: Guard, src: *const u8, dst: &mut [u8]) -> Result<(), Fault> {
    // SAFETY: the caller vouches for `src`, and `dst` is a slice of that length.
    unsafe { arch::copy(guard, dst.as_mut_ptr(), src, dst.len())? };
    fence(Ordering::Acquire);
    Ok(())
}

/// # Safety
/// As for [`write()`], or with a guard [`guarded::write`].
#[inline(always)]
unsafe fn place(guard: Guard, dst: *mut u8, src: &[u8]) -> Result<(), Fault> {
    if src.len() == 8 && dst.addr().is_multiple_of(8) {
        fence(Ordering::Release);
        // SAFETY: the caller vouches for `dst`.
        return unsafe { arch::copy(guard, dst, src.as_ptr(), 8) };
    }
    let Some(widest) = src.len().checked_ilog2() else { return Ok(()) };
    let end = dst.addr().wrapping_add(src.len());
    let (body, last_word) = src.split_at(src.len() - (1 << end.trailing_zeros().min(widest).min(3)));
    if !body.is_empty() {
        fence(Ordering::Release);
        // SAFETY: the caller vouches for `dst`, and `body` is the front of `src`.
        unsafe { arch::copy(guard, dst, body.as_ptr(), body.len())? };
    }
    fence(Ordering::Release);
    // SAFETY: as above, for the remaining bytes.
    unsafe { arch::copy(guard, dst.wrapping_add(body.len()), last_word.as_ptr(), last_word.len()) }
}
