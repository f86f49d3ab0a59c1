//! An allocator that counts each thread's allocations, and can refuse its large ones.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local!(pub(crate) static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });
thread_local!(pub(crate) static LARGEST: Cell<usize> = const { Cell::new(usize::MAX) });

struct Counting;

// SAFETY: it fails, or passes the call on to `System`.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        if layout.size() > LARGEST.get() {
            return std::ptr::null_mut();
        }
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;
