//! Who moves packets, and when.
//!
//! A NIC works while the program does something else, so a [thread](thread) waits on the socket
//! and the timers. But waking a thread costs more than a packet does, and there may be only two
//! cores. So a thread that polls an empty CQ does the work itself, and while such threads
//! [poll steadily](activity) the background thread is *parked*: it stops watching the socket.
//! Pollers read that only while it is busy, which spares a program that uses lanes a system call. Who serves the lanes is
//! the engine's choice.

mod activity;
mod driven;
mod linger;
#[cfg(all(test, loom))]
mod models;
mod os;
mod running;
mod thread;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, TryLockError};
use std::time::Duration;

use ferroce_engine::Time;
use ferroce_provider::{Errno, Error, Result};
use ferroce_sync::atomic::Ordering::Relaxed;
use ferroce_sync::atomic::{AtomicBool, AtomicUsize};
use ferroce_sync::{Entry, Mutex, MutexGuard};
use mio::unix::SourceFd;
use mio::{Interest, Token};

use self::activity::PollActivity;
pub(crate) use self::driven::{Descriptors, Driven};
use self::os::{InCall, Registry, Waker, clock, yield_now};
pub(crate) use self::running::Running;
use crate::fork;

const SOCKET: Token = Token(0);
const CONTROL: Token = Token(1);
const WAKER: Token = Token(2);
const DOORBELL: Token = Token(3);

/// The background thread's resolution in time, and how often it looks in while it is parked.
const TICK: Duration = Duration::from_millis(1);

/// A poller that has found nothing for this long offers its core: the peer may be waiting for it.
const YIELD_AFTER: Duration = Duration::from_micros(50);

/// After this long it is no longer taken to be waiting for a peer.
const YIELD_UNTIL: Duration = Duration::from_millis(20);

/// The longest that the background thread lets others have the lock before it.
const GIVE_WAY: Duration = Duration::from_micros(100);

/// How long the thread stays unparked after a CQ is armed, which says that the program may sleep.
const UNPARKED_AFTER_ARMING: Duration = Duration::from_millis(20);

/// How often a program's thread tries the lock before it sleeps: for some tens of microseconds, which is longer than
/// the lock is held for packets, and about what a sleep costs.
const SPINS: u32 = if cfg!(loom) { 0 } else { 200 };

/// After this many packets a program's thread returns, or reads the socket, and leaves the rest for later.
const TURN: usize = 128;

struct State<N> {
    nic: N,
    /// When the background thread will next look at the timers unasked.
    next_look: Time,
    /// The earliest that it may park.
    unparked_until: Time,
    /// When a poller last moved a packet.
    last_work: Time,
    is_socket_watched: bool,
}

/// A device that threads share.
pub(crate) struct Shared<N: Driven> {
    state: Mutex<State<N>>,
    reader: N::Reader,
    /// How many threads wait for the lock. Those that would take it again and again give way.
    queued: AtomicUsize,
    /// Whether the background thread is among them. It answers the peers, so a busy program must not keep it out.
    is_thread_waiting: std::sync::atomic::AtomicBool,
    /// Whether pollers should call [`poll`](Self::poll), since packets are expected.
    is_polled: AtomicBool,
    /// Changed only under the lock.
    parked: AtomicBool,
    stop: AtomicBool,
    activity: PollActivity,
    registry: Registry,
    waker: Waker,
    generation: u32,
}

impl<N: Driven> Shared<N> {
    #[inline(always)]
    pub(crate) fn is_in_this_process(&self) -> bool {
        self.generation == fork::generation()
    }

    /// A forked child has none of the threads and sockets, and perhaps a lock that nobody will release.
    #[inline]
    pub(crate) fn check_process(&self) -> Result<()> {
        if !self.is_in_this_process() {
            return Err(Errno::EIO.because("this device was opened before a fork; the child must open its own"));
        }
        Ok(())
    }

    /// Whether pollers should call [`poll`](Self::poll).
    #[inline(always)]
    pub(crate) fn is_polled(&self) -> bool {
        self.is_polled.load(Relaxed)
    }

    #[inline(always)]
    fn lock(&self) -> Result<MutexGuard<'_, State<N>>> {
        self.check_process()?;
        self.try_lock().map_or_else(|| self.queue_for_lock(SPINS), Ok)
    }

    #[inline(always)]
    fn try_lock(&self) -> Option<MutexGuard<'_, State<N>>> {
        (!self.is_thread_waiting.load(Relaxed)).then(|| self.state.try_lock().ok())?
    }

    /// For the background thread. That does not spin, since it may have taken the core of the lock's holder.
    fn lock_first(&self) -> Result<MutexGuard<'_, State<N>>> {
        self.state.try_lock().or_else(|_| {
            self.is_thread_waiting.store(true, Relaxed);
            let state = self.queue_for_lock(0);
            self.is_thread_waiting.store(false, Relaxed);
            state
        })
    }

    #[cold]
    fn queue_for_lock(&self, spins: u32) -> Result<MutexGuard<'_, State<N>>> {
        self.queued.fetch_add(1, Relaxed);
        let spin = |_| {
            (0..4).for_each(|_| std::hint::spin_loop());
            if self.is_thread_waiting.load(Relaxed) {
                yield_now();
            }
            self.try_lock()
        };
        let state = (0..spins).find_map(spin).map_or_else(|| self.state.lock(), Ok);
        self.queued.fetch_sub(1, Relaxed);
        state.map_err(|_| broken())
    }

    /// Whether the program has left our descriptors alone. `epoll` knows a file by its number and by what it is.
    fn has_descriptors(&self, state: &State<N>, registry: &Registry) -> bool {
        let Descriptors { socket, control, doorbell } = state.nic.descriptors();
        let watched =
            [(Some(control), CONTROL), (doorbell, DOORBELL), (state.is_socket_watched.then_some(socket), SOCKET)];
        watched.into_iter().all(|(fd, token)| {
            fd.is_none_or(|fd| registry.reregister(&mut SourceFd(&fd), token, Interest::READABLE).is_ok())
        })
    }

    /// Gives up a device whose descriptors are gone. Their numbers may be the program's now, so none is used or closed.
    #[cold]
    fn abandon(self: &Arc<Self>, state: MutexGuard<'_, State<N>>) {
        std::mem::forget(self.clone());
        self.stop.store(true, Relaxed);
        // Every call looks for a poisoned lock already. This unwinds without a panic's message.
        if cfg!(panic = "unwind") {
            _ = catch_unwind(AssertUnwindSafe(move || {
                let _held = state;
                resume_unwind(Box::new(()))
            }));
        }
    }

    /// Lets the threads that wait for the lock go first, for a while: there may always be some.
    fn give_way(&self) {
        if self.queued.load(Relaxed) > 0 {
            let until = clock() + GIVE_WAY;
            while self.queued.load(Relaxed) > 0 && clock() < until {
                yield_now();
            }
        }
    }

    /// Runs a call that gives the device nothing to send and no new deadline.
    #[inline]
    pub(crate) fn locked<T>(&self, call: impl FnOnce(&mut N) -> T) -> Result<T> {
        let _in_call = InCall::enter()?;
        let nic = &mut self.lock()?.nic;
        let outcome = call(nic);
        nic.deliver_events();
        Ok(outcome)
    }

    /// As [`locked`](Self::locked), for a call without events from a thread that is marked already.
    pub(crate) fn locked_within<T>(&self, _: &Entry, call: impl FnOnce(&mut N) -> T) -> Result<T> {
        Ok(call(&mut self.lock()?.nic))
    }

    /// Runs a call, and then sends what it has made due.
    #[inline]
    pub(crate) fn with<T>(&self, call: impl FnOnce(&mut N, Time) -> T) -> Result<T> {
        let _in_call = InCall::enter()?;
        let mut state = self.lock()?;
        let now = clock();
        self.activity.on_call(now);
        let outcome = call(&mut state.nic, now);
        self.transmit(state, now, false);
        Ok(outcome)
    }

    /// Does the device's work on behalf of a thread that found its CQ empty, unless another is at it.
    #[inline]
    pub(crate) fn poll(&self) -> Result<()> {
        let _in_call = InCall::enter()?;
        // A device that has been abandoned must not touch its descriptors.
        let filled = if self.stop.load(Relaxed) { None } else { N::read_ahead(&self.reader) };
        let mut state = match (self.queued.load(Relaxed) == 0).then(|| self.state.try_lock()) {
            Some(Ok(state)) => state,
            Some(Err(TryLockError::Poisoned(_))) => return Err(broken()),
            _ if filled.is_some() => self.queue_for_lock(SPINS)?,
            _ => {
                // Whoever has the lock or waits for it may be waiting for this core too.
                yield_now();
                return Ok(());
            }
        };
        let now = clock();
        self.activity.on_poll(now);
        let received = state.nic.receive_read(now, filled);
        state.nic.expire(now);
        self.assign_socket(&mut state, now);
        if received {
            state.last_work = now;
        }
        let is_idle = (YIELD_AFTER..YIELD_UNTIL).contains(&(now - state.last_work));
        // A thread that wakes to an empty socket never leaves the kernel, so it has to be asked to park.
        let may_park =
            received && !self.parked.load(Relaxed) && now >= state.unparked_until && self.activity.is_review_due(now);
        if self.transmit(state, now, may_park) == 0 && is_idle {
            yield_now();
        }
        Ok(())
    }

    /// Ends a program thread's turn at the device, and returns how many packets it sent. The background thread is woken
    /// for the rest, or if it `is_needed`.
    #[inline]
    fn transmit<'a>(&'a self, mut state: MutexGuard<'a, State<N>>, mut now: Time, is_needed: bool) -> usize {
        let mut total = 0;
        loop {
            let (sent, posted) = state.nic.transmit(now);
            total += sent;
            if sent > 0 {
                state.last_work = now;
            }
            self.activity.on_return(now);
            let goes_on = posted.is_some() && sent > 0 && total < TURN && state.nic.has_backlog();
            let has_work = || state.nic.has_backlog() || state.nic.deadline() + TICK < state.next_look;
            let wakes = !goes_on
                && (is_needed || !self.parked.load(Relaxed) && has_work())
                && std::mem::take(&mut state.next_look) != Time::default();
            drop(state);
            self.send(posted);
            if wakes {
                // An eventfd that cannot be written is readable already.
                _ = self.waker.wake();
            }
            // If the device has stopped, the next call says so.
            let Some(Ok(again)) = goes_on.then(|| self.lock()) else { return total };
            (state, now) = (again, clock());
        }
    }

    /// The caller must not hold the lock.
    #[inline]
    fn send(&self, posted: Option<N::Posted>) {
        if posted.is_some_and(|posted| !N::send(posted)) {
            _ = self.lock().map(|mut state| state.nic.flush());
        }
    }

    /// Runs a call after which the program may sleep, such as one that arms a CQ, and unparks the background thread.
    pub(crate) fn expect_sleep<T>(&self, call: impl FnOnce(&mut N, Time) -> T) -> Result<T> {
        let _in_call = InCall::enter()?;
        let mut state = self.lock()?;
        let now = clock();
        state.unparked_until = state.unparked_until.max(now + UNPARKED_AFTER_ARMING);
        self.set_parked(&mut state, false, now);
        state.nic.expect_sleep(now);
        let outcome = call(&mut state.nic, now);
        // This thread is awake already, which the other may not be.
        if !state.nic.prepare_to_sleep() {
            state.nic.serve_lanes();
        }
        self.activity.on_call(now);
        let is_socket_ready = state.nic.is_socket_ready();
        self.transmit(state, now, is_socket_ready);
        Ok(outcome)
    }

    fn set_parked(&self, state: &mut State<N>, parked: bool, now: Time) {
        self.parked.store(parked, Relaxed);
        self.assign_socket(state, now);
    }

    /// Leaves the socket to the pollers if they read it, and else to the background thread.
    #[inline]
    fn assign_socket(&self, state: &mut State<N>, now: Time) {
        let is_busy = state.nic.polls_socket(now);
        if is_busy != self.is_polled.load(Relaxed) {
            self.is_polled.store(is_busy, Relaxed);
        }
        let is_polled = is_busy && self.parked.load(Relaxed);
        if is_polled == state.is_socket_watched {
            let socket = &mut SourceFd(&state.nic.descriptors().socket);
            let changed = if is_polled {
                self.registry.deregister(socket)
            } else {
                self.registry.register(socket, SOCKET, Interest::READABLE)
            };
            // If the kernel refuses, the next look tries again.
            state.is_socket_watched ^= changed.is_ok();
        }
    }
}

#[cold]
fn broken() -> Error {
    Errno::EIO.because(
        "the soft device has stopped, as the program closed its descriptors, or after a panic in ferroce or in a \
         congestion controller",
    )
}
