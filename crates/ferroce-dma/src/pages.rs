//! Whether pages are there. The kernel looks, so a missing one raises no signal.

use std::ops::Range;
use std::{io, ptr};

/// The unit in which memory is mapped and pinned.
pub fn page_size() -> u64 {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

/// Faults the pages of `range` in as a read would. False if a read would raise a signal.
pub fn fault_in(range: Range<u64>) -> bool {
    let start = range.start - range.start % page_size();
    let has_failed_with = |errno| io::Error::last_os_error().raw_os_error() == Some(errno);
    // SAFETY: this advice changes no memory's contents.
    if unsafe { libc::madvise(pointer(start), (range.end - start) as usize, libc::MADV_POPULATE_READ) } == 0 {
        return true;
    }
    if has_failed_with(libc::EFAULT) {
        return false;
    }
    // Linux before 5.14 lacks that advice.
    (start..range.end).step_by(page_size() as usize).all(|page| {
        let mut byte = 0_u8;
        let [to, from] = [(&raw mut byte).cast(), pointer(page)].map(|iov_base| libc::iovec { iov_base, iov_len: 1 });
        // SAFETY: the kernel writes only `byte`.
        unsafe {
            // glibc has had a function for it only since 2.30.
            let thread = libc::syscall(libc::SYS_gettid) as libc::pid_t;
            libc::process_vm_readv(thread, &to, 1, &from, 1, 0) == 1 || !has_failed_with(libc::EFAULT)
        }
    })
}

/// Whether the page that starts at `page` is mapped, and in memory.
pub fn is_resident(page: u64) -> bool {
    let mut state = 0;
    // SAFETY: the kernel writes one byte for the one page.
    unsafe { libc::mincore(pointer(page), 1, &mut state) == 0 && state & 1 != 0 }
}

fn pointer(addr: u64) -> *mut libc::c_void {
    ptr::without_provenance_mut(addr as usize)
}
