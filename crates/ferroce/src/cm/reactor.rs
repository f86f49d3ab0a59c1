//! Watches the completions, connection events and timers of all of a device's connections.
//!
//! They share one completion channel and one event channel, so a connection has no descriptor of its own. A thread
//! sleeps on the two, and calls the waker of whatever an event is for. In virtual time the simulation does that.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixDatagram;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use rustc_hash::FxHashMap;

use super::channel::EventChannel;
use crate::flight::Channel;
use crate::raw::cm::{CmEvent, CmId};
use crate::{Cq, CqOptions, Device, Error, Result, lock};

/// How often to look at a provider that has no descriptors.
const SLICE: Duration = Duration::from_millis(1);

/// The most events taken from one channel before the other and the timers get their turn.
const BURST: usize = 256;

thread_local! {
    static IS_REACTOR: Cell<bool> = const { Cell::new(false) };
}

/// It stops when the last connection lets go of it.
pub(super) struct Reactor {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    /// A device that is lost has none, but its manager may still serve a listener on the wildcard address.
    completions: Result<Arc<Channel>>,
    events: EventChannel,
    tables: Mutex<Tables>,
    start: Instant,
    alarm: Alarm,
}

/// How the reactor learns that a timer is due earlier than it knew.
enum Alarm {
    Thread { bell: UnixDatagram, heard: UnixDatagram },
    Simulated(Waker),
}

#[derive(Default)]
struct Tables {
    /// By the CQ's `ObjectId`.
    cqs: FxHashMap<u64, Waker>,
    mailboxes: FxHashMap<CmId, Mailbox>,
    timers: BTreeMap<(Duration, u64), Waker>,
    /// When it will look at the timers without an alarm. `None` while it is awake.
    asleep_until: Option<Duration>,
    /// Why each channel can no longer be read. They fail apart, as one manager serves all of a host's NICs.
    completions_failure: Option<Error>,
    events_failure: Option<Error>,
    stopped: bool,
}

#[derive(Default)]
struct Mailbox {
    events: VecDeque<CmEvent>,
    waker: Option<Waker>,
}

impl Reactor {
    /// The device's reactor, which is started if it has none.
    pub(super) fn of(device: &Device) -> Result<Arc<Self>> {
        static REACTORS: Mutex<Vec<(u64, Weak<Reactor>)>> = Mutex::new(Vec::new());
        let (mut reactors, id) = (lock(&REACTORS), device.context().id);
        if let Some(reactor) = reactors.iter().filter(|entry| entry.0 == id).find_map(|entry| entry.1.upgrade()) {
            return Ok(reactor);
        }
        let reactor = Arc::new(Self::start(device)?);
        reactors.retain(|entry| entry.1.strong_count() > 0);
        reactors.push((id, Arc::downgrade(&reactor)));
        Ok(reactor)
    }

    fn start(device: &Device) -> Result<Self> {
        let completions = match Channel::new(device) {
            Err(error) if !device.is_lost() => return Err(error),
            channel => channel.map(Arc::new),
        };
        let tables = Mutex::new(Tables { completions_failure: completions.clone().err(), ..Tables::default() });
        let events = EventChannel::new(device, device.as_raw().connection_manager()?)?;
        let shared = |alarm| Shared { completions, events, tables, start: Instant::now(), alarm };
        if device.as_raw().simulation().is_some() {
            let shared = Arc::new_cyclic(|weak| shared(Alarm::Simulated(Arc::new(Simulated(weak.clone())).into())));
            shared.ring(None);
            return Ok(Self { shared, thread: None });
        }
        let failed = |error| Error::os("cannot start the thread that serves connections", &error);
        let (bell, heard) = UnixDatagram::pair().map_err(failed)?;
        [&bell, &heard].iter().try_for_each(|end| end.set_nonblocking(true)).map_err(failed)?;
        let shared = Arc::new(shared(Alarm::Thread { bell, heard }));
        let theirs = Arc::clone(&shared);
        let thread = spawn_without_signals(move || theirs.run()).map_err(failed)?;
        Ok(Self { shared, thread: Some(thread) })
    }

    pub(super) fn events(&self) -> &EventChannel {
        &self.shared.events
    }

    /// Keeps the events of an identifier that is on, or about to move to, [`events`](Self::events).
    pub(super) fn add_id(&self, id: CmId) {
        lock(&self.shared.tables).mailboxes.insert(id, Mailbox::default());
    }

    pub(super) fn remove_id(&self, id: CmId) {
        let _mailbox = lock(&self.shared.tables).mailboxes.remove(&id);
    }

    /// The identifier's oldest event. A `waker` takes the place of the last, and is woken at each event from now on.
    pub(super) fn take_event(&self, id: CmId, waker: Option<&Waker>) -> Result<Option<CmEvent>> {
        let mut tables = lock(&self.shared.tables);
        let mailbox = tables.mailboxes.get_mut(&id).expect("an identifier keeps its mailbox");
        if let Some(waker) = waker {
            mailbox.waker = Some(waker.clone());
        }
        match (mailbox.events.pop_front(), &tables.events_failure) {
            (None, Some(failure)) => Err(failure.clone()),
            (event, _) => Ok(event),
        }
    }

    /// Sorts the events that have come into their mailboxes now, for a caller that knows of one and cannot wait.
    pub(super) fn catch_up(&self) {
        // In virtual time, the reactor has always had its turn.
        if self.thread.is_some() {
            let mut woken = Vec::new();
            while self.shared.take_events(&mut lock(&self.shared.tables), &mut woken) {}
            woken.into_iter().for_each(Waker::wake);
        }
    }

    pub(super) fn create_cq(&self, capacity: u32) -> Result<Cq> {
        Cq::on_channel(self.shared.device(), &CqOptions::new(capacity), Some(self.shared.completions.clone()?))
    }

    /// Wakes `waker` at each notification of `cq`, which [`create_cq`](Self::create_cq) made.
    pub(super) fn subscribe(self: Arc<Self>, cq: &Cq, waker: Waker) -> Subscription {
        lock(&self.shared.tables).cqs.insert(cq.core.id.0, waker.clone());
        Subscription { reactor: self, key: cq.core.id.0, waker, timer: None }
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        if !self.shared.events.device.context().in_owning_process() {
            return std::mem::forget(self.thread.take());
        }
        lock(&self.shared.tables).stopped = true;
        // Joining closes the device before the last drop returns. Two reactors must not wait for each other, though.
        if let Some(thread) = self.thread.take() {
            self.shared.ring(None);
            if !IS_REACTOR.get() {
                _ = thread.join();
            }
        }
    }
}

/// A connection's notifications, and its one timer.
pub(super) struct Subscription {
    reactor: Arc<Reactor>,
    key: u64,
    waker: Waker,
    timer: Option<Duration>,
}

impl Subscription {
    /// The clock that timers go by.
    pub(super) fn now(&self) -> Duration {
        self.reactor.shared.now()
    }

    /// Sets the timer, or with `None` stops it. Fails if notifications can no longer come.
    pub(super) fn set_timer(&mut self, at: Option<Duration>) -> Result<()> {
        let shared = &self.reactor.shared;
        let mut tables = lock(&shared.tables);
        if let Some(old) = std::mem::replace(&mut self.timer, at) {
            tables.timers.remove(&(old, self.key));
        }
        if let Some(at) = at {
            tables.timers.insert((at, self.key), self.waker.clone());
            if tables.asleep_until.is_some_and(|until| at < until) {
                tables.asleep_until = Some(at);
                shared.ring(Some(at));
            }
        }
        tables.completions_failure.clone().map_or(Ok(()), Err)
    }

    /// Has the timer go off no later than `at`.
    pub(super) fn wake_by(&mut self, at: Duration) {
        if self.timer.is_none_or(|timer| at < timer) {
            // A failure has woken the connection already.
            _ = self.set_timer(Some(at));
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        _ = self.set_timer(None);
        lock(&self.reactor.shared.tables).cqs.remove(&self.key);
    }
}

impl Shared {
    fn device(&self) -> &Device {
        &self.events.device
    }

    fn now(&self) -> Duration {
        self.device().as_raw().virtual_time().unwrap_or_else(|| self.start.elapsed())
    }

    /// Has the reactor take a turn at its next event, and by the time `at`. A thread takes one at once.
    fn ring(&self, at: Option<Duration>) {
        match (&self.alarm, self.device().as_raw().simulation()) {
            // A socket that is too full for this is readable anyway.
            (Alarm::Thread { bell, .. }, _) => _ = bell.send(&[0]),
            (Alarm::Simulated(waker), simulation) => {
                let timeout = at.map(|at| at.saturating_sub(self.now()));
                simulation.into_iter().for_each(|simulation| simulation.wake_on_event(waker, timeout));
            }
        }
    }

    /// Wakes all that has something to do. Returns the time of the next turn, or `Duration::MAX`.
    fn turn(&self, woken: &mut Vec<Waker>) -> Duration {
        let mut tables = lock(&self.tables);
        tables.asleep_until = None;
        let more = self.take_notifications(&mut tables, woken) | self.take_events(&mut tables, woken);
        let now = self.now();
        while let Some(timer) = tables.timers.first_entry().filter(|timer| timer.key().0 <= now) {
            woken.push(timer.remove());
        }
        drop(tables);
        woken.drain(..).for_each(Waker::wake);

        let mut tables = lock(&self.tables);
        let next = if more { now } else { tables.timers.first_key_value().map_or(Duration::MAX, |(key, _)| key.0) };
        *tables.asleep_until.insert(next)
    }

    /// True if there may be more.
    fn take_notifications(&self, tables: &mut Tables, woken: &mut Vec<Waker>) -> bool {
        let Ok(channel) = &self.completions else { return false };
        tables.completions_failure.is_none()
            && (0..BURST).all(|_| {
                // SAFETY: we hold the channel.
                let event = unsafe { self.device().as_raw().get_cq_event(channel.handle, Some(Duration::ZERO)) };
                match event {
                    Ok(None) => return false,
                    Ok(Some(cq)) => woken.extend(tables.cqs.get(&cq).cloned()),
                    Err(error) => {
                        tables.completions_failure = Some(error.into());
                        woken.extend(tables.cqs.values().cloned());
                    }
                }
                tables.completions_failure.is_none()
            })
    }

    /// True if there may be more.
    fn take_events(&self, tables: &mut Tables, woken: &mut Vec<Waker>) -> bool {
        tables.events_failure.is_none()
            && (0..BURST).all(|_| {
                match self.events.try_event() {
                    Ok(None) => return false,
                    Ok(Some(event)) => {
                        if let Some(mailbox) = tables.mailboxes.get_mut(&event.id) {
                            mailbox.events.push_back(event);
                            woken.extend(mailbox.waker.clone());
                        }
                    }
                    Err(error) => {
                        tables.events_failure = Some(error);
                        woken.extend(tables.mailboxes.values().filter_map(|mailbox| mailbox.waker.clone()));
                    }
                }
                tables.events_failure.is_none()
            })
    }

    fn run(&self) {
        let Alarm::Thread { heard, .. } = &self.alarm else { return };
        IS_REACTOR.set(true);
        // SAFETY: we hold the channel.
        let completions = self.completions.as_ref().map(|it| unsafe { self.device().as_raw().channel_fd(it.handle) });
        let fds = [completions.unwrap_or(None), self.events.fd()];
        let mut woken = Vec::new();
        loop {
            let next = self.turn(&mut woken);
            let tables = lock(&self.tables);
            if tables.stopped {
                return;
            }
            let failed = [tables.completions_failure.is_some(), tables.events_failure.is_some()];
            drop(tables);
            // SAFETY: the channels, which we hold, keep them open.
            let borrow = |fd: RawFd| unsafe { BorrowedFd::borrow_raw(fd) };
            let live = fds.iter().zip(failed).filter_map(|(fd, failed)| fd.filter(|_| !failed).map(borrow));
            let mut polled: ArrayVec<_, 3> =
                [heard.as_fd()].into_iter().chain(live).map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
            let longest = if fds[1].is_none() || completions.is_ok_and(|fd| fd.is_none()) {
                SLICE
            } else {
                Duration::from_secs(3600)
            };
            _ = ppoll(&mut polled, Some(next.saturating_sub(self.now()).min(longest).into()), None);
            if polled[0].any() != Some(false) {
                while heard.recv(&mut [0]).is_ok() {}
            }
        }
    }
}

/// Takes the thread's turns in virtual time.
struct Simulated(Weak<Shared>);

impl Wake for Simulated {
    fn wake(self: Arc<Self>) {
        let Some(shared) = self.0.upgrade() else { return };
        // Before the turn too, since that may cause events of its own.
        shared.ring(None);
        let next = shared.turn(&mut Vec::new());
        shared.ring(Some(next).filter(|&next| next != Duration::MAX));
    }
}

/// The thread takes none of the program's signals, but still its own faults, from which the soft device recovers.
fn spawn_without_signals(run: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    let mut blocked = SigSet::all();
    [Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGILL, Signal::SIGFPE].into_iter().for_each(|own| blocked.remove(own));
    let before = blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let thread = thread::Builder::new().name("ferroce-reactor".into()).spawn(run);
    before.thread_set_mask()?;
    thread
}
