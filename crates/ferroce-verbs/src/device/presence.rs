//! Noticing that the device was reset or removed.
//!
//! The kernel then destroys the context's objects, queues `DEVICE_FATAL`, closes the event queues, and answers every
//! command with `EIO`. Posting and polling make no system call, so they would go on for ever and find nothing.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ferroce_provider::{Errno, Error, Result};

use super::VerbsDevice;
use crate::sys::{EventFd, Outcome};

/// How often a thread that finds nothing looks whether the device is still there.
const PERIOD_MS: u64 = 100;

/// How long a thread sleeps before it looks. Old kernels do not wake it.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

pub(crate) struct Presence {
    is_lost: AtomicBool,
    opened: Instant,
    /// In milliseconds since `opened`.
    next_look: AtomicU64,
}

impl Presence {
    pub(crate) fn new() -> Self {
        Self { is_lost: false.into(), opened: Instant::now(), next_look: 0.into() }
    }

    pub(crate) fn set_lost(&self) {
        self.is_lost.store(true, Relaxed);
    }

    /// Fails if the device is known to be lost.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        if self.is_lost.load(Relaxed) { Err(Error::device_lost()) } else { Ok(()) }
    }
}

impl VerbsDevice {
    /// Whether the device is lost. The program's events stay unread, and without any the device is not asked.
    pub(crate) fn look_for_loss(&self) -> bool {
        self.presence.check().is_err() || self.async_events().has_news() && self.confirm_loss()
    }

    fn confirm_loss(&self) -> bool {
        if self.presence.check().is_ok() && matches!(self.read_port(1), Err(Errno::EIO | Errno::ENODEV)) {
            self.presence.set_lost();
        }
        self.presence.check().is_err()
    }

    /// Fails if the device is lost, for callers that come too often to pay for a system call each time.
    #[cold]
    pub(crate) fn check_now_and_then(&self) -> Result<()> {
        let now = self.presence.opened.elapsed().as_millis() as u64;
        if now >= self.presence.next_look.load(Relaxed) {
            self.presence.next_look.store(now + PERIOD_MS, Relaxed);
            self.look_for_loss();
        }
        self.presence.check()
    }

    /// As [`EventFd::next`], but a lost device ends the wait.
    pub(crate) fn next_event<T>(
        &self,
        events: EventFd<'_>,
        timeout: Option<Duration>,
        read: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let longest = if self.presence.check().is_ok() { LONGEST_SLEEP } else { Duration::ZERO };
        match self.or_lost(events.next(Some(timeout.map_or(longest, |timeout| timeout.min(longest))), read))? {
            None => self.check_now_and_then().map(|()| None),
            event => Ok(event),
        }
    }

    /// A call's result, in which `EIO` has become the device's loss if that is its cause.
    pub(crate) fn or_lost<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(
            |error| if error.errno() == Errno::EIO && self.confirm_loss() { Error::device_lost() } else { error },
        )
    }

    /// The outcome of a destruction. On a lost device the kernel has done it already, and the library merely keeps its
    /// own record of the object, unless `RDMAV_ALLOW_DISASSOC_DESTROY` is set.
    pub(crate) fn destroyed(&self, outcome: Outcome) -> Outcome {
        outcome.or_else(|errno| if errno == Errno::EIO && self.confirm_loss() { Ok(()) } else { Err(errno) })
    }
}
