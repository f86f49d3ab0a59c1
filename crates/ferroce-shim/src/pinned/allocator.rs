//! This library's own allocations.
//!
//! They may be made under any lock of ours, so each holds an [`Entry`]: a `free` or `munmap` within it waits for none.
//!
//! An allocator such as tcmalloc drops pages under its own lock. Our hook for that allocates, and waits for threads
//! that allocate, which would deadlock. So beside such an allocator we keep a heap of our own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::OnceLock;

use dlmalloc::GlobalDlmalloc;
use ferroce_sync::Entry;

use super::sanitizer;
use crate::errno::{get_errno, set_errno};
use crate::lookup::{find, is_glibcs};

struct Own;

#[global_allocator]
static ALLOCATOR: Own = Own;

#[inline]
fn with_heap<T>(call: impl FnOnce(&dyn GlobalAlloc) -> T) -> T {
    static HAS_OWN_HEAP: OnceLock<bool> = OnceLock::new();
    let _entry = Entry::new();
    let has_own_heap = HAS_OWN_HEAP.get().copied().unwrap_or_else(|| {
        // Found first: it takes the loader's lock, whose holder may be waiting for the initialisation.
        let is_foreign = has_foreign_allocator();
        *HAS_OWN_HEAP.get_or_init(|| {
            if is_foreign {
                // SAFETY: it runs once, and nothing has been allocated yet.
                unsafe { dlmalloc::enable_alloc_after_fork() };
            }
            is_foreign
        })
    });
    if has_own_heap { call(&GlobalDlmalloc) } else { call(&System) }
}

/// A sanitizer does not count: it must see our memory, to know what the program has leaked.
#[cold]
fn has_foreign_allocator() -> bool {
    let errno = get_errno();
    // Unlike `malloc`, this is left alone by libraries that only trace.
    let is_foreign = !find(c"malloc_usable_size").is_some_and(is_glibcs) && !sanitizer::is_present();
    set_errno(errno);
    is_foreign
}

// SAFETY: every call is passed on unchanged, and always to the same allocator.
unsafe impl GlobalAlloc for Own {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        with_heap(|heap| unsafe { heap.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        with_heap(|heap| unsafe { heap.alloc_zeroed(layout) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        with_heap(|heap| unsafe { heap.dealloc(block, layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        with_heap(|heap| unsafe { heap.realloc(block, layout, size) })
    }
}
