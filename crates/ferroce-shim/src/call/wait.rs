//! The system calls in which a program's thread blocks, and may be cancelled.

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::RawFd;

// Declared here because cancelling a thread unwinds out of them.
unsafe extern "C-unwind" {
    fn read(fd: c_int, buffer: *mut c_void, length: usize) -> isize;
    pub(crate) safe fn pause() -> c_int;
    pub(crate) safe fn sleep(seconds: c_uint) -> c_uint;
    fn recv(fd: c_int, buffer: *mut c_void, length: usize, flags: c_int) -> isize;
}

/// Blocks as `read` on an event descriptor would, but takes nothing. False is a failure, with `errno` set.
///
/// It honours `O_NONBLOCK` and `SA_RESTART`. Programs cancel threads here, so the callers up to
/// C must be outside [`guard`](super::guard), be `extern "C-unwind"`, and hold nothing with a destructor.
pub(crate) fn wait_readable(fd: RawFd) -> bool {
    let mut byte = 0_u8;
    // SAFETY: the buffer is one writable byte.
    let received = unsafe { recv(fd, (&raw mut byte).cast(), 1, libc::MSG_PEEK) };
    if received == 0 {
        // Another thread has destroyed what the descriptor belonged to. With a NIC the read would block for ever.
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
