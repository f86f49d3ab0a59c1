//! How the device's threads meet, wait and tell the time. `tests/models` puts loom in its place.

pub(crate) use std::sync::atomic::{AtomicBool, AtomicUsize};
pub(crate) use std::sync::{Mutex, MutexGuard};
pub(crate) use std::thread::{JoinHandle, sleep, yield_now};

use ferroce_engine::Time;
pub(crate) use mio::{Events, Poll, Registry, Waker};
use nix::time::ClockId;

pub(crate) use crate::background;

/// The device's clock, which timestamps show: `CLOCK_MONOTONIC` in nanoseconds.
#[inline]
pub(crate) fn clock() -> Time {
    Time(ClockId::CLOCK_MONOTONIC.now().map_or(0, |now| now.tv_sec() as u64 * 1_000_000_000 + now.tv_nsec() as u64))
}

#[inline]
pub(crate) fn this_thread() -> usize {
    // SAFETY: it has no precondition.
    unsafe { libc::pthread_self() as usize }
}
