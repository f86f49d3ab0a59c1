//! Stands in for the `sync` modules of the engine, the soft device and the API.

pub(crate) mod kernel;
mod mutex;
mod queue;

use std::hash::BuildHasher;
use std::time::Duration;

pub(crate) use loom::sync::RwLock;
pub(crate) use loom::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
pub(crate) use loom::thread::JoinHandle;

pub(crate) use self::kernel::{Events, Poll, Registry, Waker, clock};
pub(crate) use self::mutex::{Mutex, MutexGuard, lock};
pub(crate) use self::queue::ArrayQueue;

pub(crate) fn sleep(duration: Duration) {
    kernel::spend(duration);
    loom::thread::yield_now();
}

pub(crate) fn yield_now() {
    sleep(Duration::from_micros(50));
}

/// Even, as a `pthread_t` is.
pub(crate) fn this_thread() -> usize {
    (rustc_hash::FxBuildHasher.hash_one(loom::thread::current().id()) as usize) << 1
}

pub(crate) mod background {
    use std::io;

    pub(crate) use ferroce_soft::background::check_room;
    use loom::thread::JoinHandle;
    use nix::sys::signal::SigSet;

    /// Does not wait for the thread's start.
    pub(crate) fn spawn(_: &str, _: SigSet, run: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
        Ok(crate::explore::spawn(run))
    }
}
