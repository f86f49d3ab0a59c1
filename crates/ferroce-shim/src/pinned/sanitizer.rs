//! Follows a sanitizer's allocator, which unmaps by system calls of its own, and may come before this library in the
//! search order.

use std::ffi::{CStr, c_int, c_void};
use std::mem::transmute;
use std::sync::OnceLock;

use super::{KEPT_NONE, removing_pages};
use crate::interpose::Word;
use crate::lookup::find;

/// A block of this size has its own mapping, which is never used again once it is freed.
const MAPPED_FROM: Word = 128 << 10;

type Owns = unsafe extern "C" fn(Word) -> c_int;
type SizeOf = unsafe extern "C" fn(Word) -> Word;
type InstallHooks = unsafe extern "C" fn(extern "C" fn(Word, Word), extern "C" fn(Word)) -> c_int;

static ALLOCATOR: OnceLock<(Owns, SizeOf)> = OnceLock::new();

const INSTALL_HOOKS: &CStr = c"__sanitizer_install_malloc_and_free_hooks";

pub(super) fn is_present() -> bool {
    find(INSTALL_HOOKS).is_some()
}

pub(super) fn start_watching() {
    let Some(install) = find(INSTALL_HOOKS) else { return };
    let Some((owns, size_of)) = find(c"__sanitizer_get_ownership").zip(find(c"__sanitizer_get_allocated_size")) else {
        return;
    };
    // SAFETY: these are the types in <sanitizer/allocator_interface.h>, and this library is never unloaded.
    unsafe {
        if ALLOCATOR.set((transmute::<*mut c_void, Owns>(owns), transmute::<*mut c_void, SizeOf>(size_of))).is_ok() {
            transmute::<*mut c_void, InstallHooks>(install)(after_malloc, before_free);
        }
    }
}

/// The sanitizer takes hooks only in pairs.
extern "C" fn after_malloc(_block: Word, _size: Word) {}

extern "C" fn before_free(block: Word) {
    let Some((owns, size_of)) = ALLOCATOR.get() else { return };
    // SAFETY: the first takes any address, and the second one that it owns.
    let size = unsafe { if owns(block) == 0 { 0 } else { size_of(block) } };
    if size >= MAPPED_FROM {
        removing_pages(block as u64..(block + size) as u64, "free", || (0, KEPT_NONE));
    }
}
