//! The start and the end of the background thread.

use std::io;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, TryLockError};
use std::time::Duration;

use ferroce_engine::Time;
use ferroce_provider::{Error, Result};
use ferroce_sync::Mutex;
use ferroce_sync::atomic::Ordering::Relaxed;
use mio::Interest;
use mio::unix::SourceFd;

use super::os::{InCall, Poll, Thread, Waker, clock, yield_now};
use super::{CONTROL, DOORBELL, Descriptors, Driven, SOCKET, Shared, State, WAKER, thread};
use crate::{background, fork};

/// How long an exiting process waits for the lock.
const EXIT_PATIENCE: Duration = Duration::from_millis(200);

/// A device with its background thread, which ends when this is dropped.
pub(crate) struct Running<N: Driven> {
    shared: Arc<Shared<N>>,
    thread: Option<Thread>,
}

impl<N: Driven> Running<N> {
    /// Opens a device, if there is room for it and its thread, and starts that.
    pub(crate) fn start(open: impl FnOnce() -> Result<N>) -> Result<Self> {
        background::check_room()
            .map_err(|error| Error::os("there is no memory for the soft device; raise `ulimit -v`", &error))?;
        let failed = |error: io::Error| match error.kind() {
            io::ErrorKind::WouldBlock => {
                Error::os("there is no thread for the soft device; raise `ulimit -u` or the pids limit", &error)
            }
            _ => Error::os("cannot start the soft device", &error),
        };
        let poll = Poll::new().map_err(failed)?;
        Self::spawn(open()?, poll).map_err(failed)
    }

    /// Runs a call as the process exits, unless the lock is poisoned or stays held.
    pub(crate) fn at_exit(&self, call: fn(&mut N, Time)) {
        let until = clock() + EXIT_PATIENCE;
        self.queued.fetch_add(1, Relaxed);
        while clock() < until {
            match self.state.try_lock() {
                Ok(state) if !self.has_descriptors(&state, &self.registry) => self.shared.abandon(state),
                Ok(mut state) => _ = catch_unwind(AssertUnwindSafe(|| call(&mut state.nic, clock()))),
                Err(TryLockError::Poisoned(_)) => {}
                Err(TryLockError::WouldBlock) => {
                    yield_now();
                    continue;
                }
            }
            break;
        }
        self.queued.fetch_sub(1, Relaxed);
    }

    fn spawn(nic: N, poll: Poll) -> io::Result<Self> {
        let Descriptors { socket, control, doorbell } = nic.descriptors();
        let registry = poll.registry().try_clone()?;
        registry.register(&mut SourceFd(&socket), SOCKET, Interest::READABLE)?;
        registry.register(&mut SourceFd(&control), CONTROL, Interest::READABLE)?;
        if let Some(doorbell) = doorbell {
            registry.register(&mut SourceFd(&doorbell), DOORBELL, Interest::READABLE)?;
        }
        let start = Time::default();
        let is_polled = nic.polls_socket(start).into();
        let shared = Arc::new(Shared {
            reader: nic.reader(),
            state: Mutex::new(State {
                nic,
                next_look: start,
                unparked_until: start,
                last_work: start,
                is_socket_watched: true,
            }),
            queued: 0.into(),
            is_thread_waiting: false.into(),
            is_polled,
            parked: false.into(),
            stop: false.into(),
            activity: Default::default(),
            waker: Waker::new(&registry, WAKER)?,
            registry,
            generation: fork::generation(),
        });
        Ok(Self { thread: Some(thread::spawn(shared.clone(), poll)?), shared })
    }
}

impl<N: Driven> Deref for Running<N> {
    type Target = Shared<N>;

    #[inline]
    fn deref(&self) -> &Shared<N> {
        &self.shared
    }
}

impl<N: Driven> Drop for Running<N> {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.check_process().is_err() {
            // The thread is not in this process, and its share of the device is never dropped here.
            _ = ManuallyDrop::new(thread);
            return;
        }
        if let Ok(_in_call) = InCall::enter()
            && let Ok(state) = self.lock()
            && !self.has_descriptors(&state, &self.registry)
        {
            self.shared.abandon(state);
        }
        if self.stop.load(Relaxed) {
            // It has been abandoned, and its thread cannot be woken.
            return;
        }
        _ = self.with(N::close);
        self.stop.store(true, Relaxed);
        if self.waker.wake().is_ok() {
            _ = thread.map(Thread::join);
        }
    }
}
