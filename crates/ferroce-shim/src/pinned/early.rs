//! Serves `free` and `realloc` while other libraries' constructors run, before ours has found the real ones.
//!
//! Such a call may come from within `dlerror`, whose state a `dlsym` would free. So blocks wait instead.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

/// A constructor that frees more than these may be the whole program, so the real functions are looked up after all.
static WAITING: [AtomicPtr<c_void>; 4096] = [const { AtomicPtr::new(ptr::null_mut()) }; _];
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// Keeps a block until it is [released](release_all). True, once, if that must be now.
///
/// It calls nothing, since the caller may be a sanitizer that is not ready yet. What the look-up itself frees is
/// leaked.
pub(super) fn keep(block: *mut c_void) -> bool {
    let count = COUNT.fetch_add(1, Relaxed);
    WAITING.get(count).inspect(|place| place.store(block, Release));
    count + 1 == WAITING.len()
}

/// Makes the new block of a `realloc`. The old one is the caller's to free, unless the result is null.
///
/// # Safety
///
/// `block` is null, or allocated.
pub(super) unsafe fn copy(block: *mut c_void, size: usize) -> *mut c_void {
    // SAFETY: no more is copied than either block has.
    unsafe {
        let new = libc::malloc(size);
        if !new.is_null() && !block.is_null() {
            new.copy_from_nonoverlapping(block, size.min(libc::malloc_usable_size(block)));
        }
        new
    }
}

/// Gives each waiting block to `free`.
pub(super) fn release_all(free: impl Fn(*mut c_void)) {
    let waiting = WAITING.iter().take(COUNT.load(Relaxed));
    waiting.map(|place| place.swap(ptr::null_mut(), Acquire)).for_each(free);
}
