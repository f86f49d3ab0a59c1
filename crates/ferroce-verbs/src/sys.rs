//! The libraries' three ways of reporting failure, and waiting on their descriptors.

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use ferroce_provider::{Errno, Error, Result};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, ppoll};

/// The outcome of a C call, before it has a cause.
pub(crate) type Outcome<T = ()> = Result<T, Errno>;

/// This thread's `errno`. A driver that failed without setting it gives `EIO`.
pub(crate) fn errno() -> Errno {
    match nix::errno::Errno::last_raw() {
        0 => Errno::EIO,
        number => Errno(number),
    }
}

/// The outcome of a call that returns null and sets `errno`.
pub(crate) fn created<T>(pointer: *mut T) -> Outcome<*mut T> {
    if pointer.is_null() { Err(errno()) } else { Ok(pointer) }
}

/// The outcome of a call that returns 0, or else -1 with `errno`, or an error number of either sign.
#[inline]
pub(crate) fn status(code: c_int) -> Outcome {
    match code {
        0 => Ok(()),
        -1 => Err(errno()),
        number => Err(Errno(number.saturating_abs())),
    }
}

/// Gives a failed call its sentence.
pub(crate) trait Explain<T>: Sized {
    /// "cannot `action`", with the `cause` that fits the errno, or else the system's text for it.
    fn or_because(self, action: &str, cause: impl FnOnce(Errno) -> Option<String>) -> Result<T>;

    /// "cannot `action`", with the system's text for the errno.
    fn or_cannot(self, action: &str) -> Result<T> {
        self.or_because(action, |_| None)
    }

    /// As [`or_cannot`](Self::or_cannot), but one errno has a known `cause`.
    fn or_if(self, action: &str, errno: Errno, cause: &str) -> Result<T> {
        self.or_because(action, |seen| (seen == errno).then(|| cause.to_owned()))
    }
}

impl<T> Explain<T> for Outcome<T> {
    fn or_because(self, action: &str, cause: impl FnOnce(Errno) -> Option<String>) -> Result<T> {
        self.map_err(|errno| {
            let cause = cause(errno).unwrap_or_else(|| nix::errno::Errno::from_raw(errno.0).desc().to_lowercase());
            errno.because(format!("cannot {action}: {cause}"))
        })
    }
}

/// A function from one of the driver's own tables, where any may be missing.
#[inline]
pub(crate) fn driver_op<F>(op: Option<F>) -> Outcome<F> {
    op.ok_or(Errno::EOPNOTSUPP)
}

// A `context` travels in the pointer that the libraries keep for their caller.
const _: () = assert!(size_of::<usize>() == size_of::<u64>(), "the hardware provider needs a 64-bit target");

pub(crate) fn context_pointer(context: u64) -> *mut c_void {
    std::ptr::without_provenance_mut(context as usize)
}

/// A size for C. What `int` cannot hold is above every device's limits anyway.
pub(crate) fn c_size(size: u32) -> c_int {
    size.try_into().unwrap_or(c_int::MAX)
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A library's event descriptor, which never blocks a read: waits are ours, so that they can time out.
#[derive(Clone, Copy)]
pub(crate) struct EventFd<'a>(BorrowedFd<'a>);

impl EventFd<'_> {
    /// # Safety
    ///
    /// `fd` stays open while the result is used.
    pub(crate) unsafe fn new(fd: RawFd) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { BorrowedFd::borrow_raw(fd) })
    }

    pub(crate) fn set_nonblocking(self) -> Outcome {
        fcntl(self.0, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map(drop).map_err(|errno| Errno(errno as i32))
    }

    /// Whether an event waits, or the kernel has closed the queue.
    pub(crate) fn has_news(self) -> bool {
        ppoll(&mut [PollFd::new(self.0, PollFlags::POLLIN)], Some(Duration::ZERO.into()), None) != Ok(0)
    }

    /// What `read` finds, now or once the descriptor is readable.
    pub(crate) fn next<T>(
        self,
        timeout: Option<Duration>,
        mut read: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let found = read()?;
        if found.is_some() || timeout == Some(Duration::ZERO) {
            return Ok(found);
        }
        // Longer than this is for ever, and would overflow `time_t`.
        let timeout = timeout.filter(|timeout| timeout.as_secs() < u32::MAX.into());
        match ppoll(&mut [PollFd::new(self.0, PollFlags::POLLIN)], timeout.map(Into::into), None) {
            Ok(0) | Err(nix::errno::Errno::EINTR) => Ok(None),
            Ok(_) => read(),
            Err(errno) => Err(Error::os("cannot wait for an event", &io::Error::from(errno))),
        }
    }
}

/// Whether a read from an [`EventFd`] that returned `code` found an event.
pub(crate) fn found_event(code: c_int) -> Result<bool> {
    match status(code) {
        Err(Errno::EAGAIN | Errno::EINTR) => Ok(false),
        other => other.map(|()| true).or_cannot("read an event"),
    }
}
