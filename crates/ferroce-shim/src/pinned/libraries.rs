//! Interposes `dlclose`, in which the loader unmaps libraries with their static buffers.
//!
//! Which ones go is known only afterwards, and devices cannot halt meanwhile: destructors deregister memory.

use std::ffi::{c_int, c_void};

use super::{Addresses, KEPT_NONE, Tracker, filter, removing_each};
use crate::interpose::{Next, Word, interpose};

interpose! {
    unload => dlclose;
}

/// # Safety
///
/// The arguments suit `dlclose`.
unsafe fn unload(next: &Next, arguments: [Word; 5]) -> Word {
    let before = if Tracker::get().is_some() { segments() } else { Vec::new() };
    // SAFETY: the caller's promise.
    let result = unsafe { next.call(arguments) };
    if before.is_empty() {
        return result;
    }
    let after = segments();
    let gone: Vec<_> = before.into_iter().filter(|segment| !after.contains(segment)).collect();
    removing_each(&gone, "dlclose", || (result, KEPT_NONE))
}

/// The loaded segments that may hold registered memory.
fn segments() -> Vec<Addresses> {
    unsafe extern "C" fn note(library: *mut libc::dl_phdr_info, _: usize, found: *mut c_void) -> c_int {
        // SAFETY: the loader describes a library, and passes on the list below.
        let (base, headers, found) = unsafe {
            let headers = std::slice::from_raw_parts((*library).dlpi_phdr, (*library).dlpi_phnum.into());
            ((*library).dlpi_addr, headers, &mut *found.cast::<Vec<Addresses>>())
        };
        let loaded = headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
        let starts = loaded.map(|header| (base.wrapping_add(header.p_vaddr), header.p_memsz));
        found.extend(starts.map(|(start, size)| start..start.saturating_add(size)).filter(filter::may_hold));
        0
    }
    let mut found = Vec::new();
    // SAFETY: the callback takes this list.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut found).cast()) };
    found
}
