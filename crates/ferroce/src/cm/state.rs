//! A connection behind its lock, as its handles and the reactor share it.

use std::cell::Cell;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use super::queue::{Interest, Parts, Queue};
use super::session::Protocol;
use crate::waiting::{Deadline, Mode, Ticket};
use crate::{ConnectionOptions, Link, Pd, Result, lock};

pub(super) struct State {
    pub(super) queue: Queue,
    /// Set once a session or a stream has taken over the messages.
    pub(super) protocol: Option<Box<Protocol>>,
    /// Keeps a dropped session until it has sent everything, or until that time.
    lingering: Option<(Duration, Arc<Shared>)>,
    /// False in virtual time, where only the reactor polls.
    may_poll: bool,
}

impl State {
    /// Handles the completions that are there, on behalf of the program.
    #[inline]
    pub(super) fn drive(&mut self) {
        if self.may_poll {
            self.queue.was_polled = true;
            if self.queue.drive() {
                self.queue.call_reactor();
            }
        }
        self.drive_protocol();
    }

    #[inline]
    pub(super) fn drive_protocol(&mut self) {
        if let Some(protocol) = &mut self.protocol {
            protocol.drive(&mut self.queue);
        }
    }

    /// Whether a session still has something on its way to the peer.
    pub(super) fn is_sending(&self) -> bool {
        self.queue.is_open() && self.protocol.as_ref().is_some_and(|it| it.has_unsent() || !self.queue.sends.is_empty())
    }
}

pub(super) struct Shared {
    /// `None` once the last handle is gone.
    state: Mutex<Option<State>>,
    pub(super) pd: Pd,
}

/// Wakes the waiters as it unlocks, since a waker may run any code.
struct Locked<'a>(Option<MutexGuard<'a, Option<State>>>);

impl Locked<'_> {
    #[inline(always)]
    fn state(&mut self) -> Option<&mut State> {
        self.0.as_mut()?.as_mut()
    }

    fn unlock_and_wake(&mut self) {
        thread_local! {
            /// Takes the place of the list of wakers, so that waking allocates nothing.
            static SPARE: Cell<Vec<Waker>> = const { Cell::new(Vec::new()) };
        }
        let Some(state) = self.state() else { return };
        let mut woken =
            std::mem::replace(&mut state.queue.sleepers.woken, SPARE.try_with(Cell::take).unwrap_or_default());
        self.0 = None;
        woken.drain(..).for_each(Waker::wake);
        _ = SPARE.try_with(|spare| spare.set(woken));
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.state().is_some_and(|state| !state.queue.sleepers.woken.is_empty()) {
            self.unlock_and_wake();
        }
    }
}

/// What the reactor wakes.
struct Attendant(Weak<Shared>);

impl Wake for Attendant {
    fn wake(self: Arc<Self>) {
        self.0.upgrade().inspect(|shared| shared.attend());
    }
}

impl Shared {
    pub(super) fn new(parts: Parts, link: Link, options: &ConnectionOptions) -> Arc<Self> {
        let shared = Arc::new(Self { state: Mutex::new(None), pd: parts.qp.pd().clone() });
        let queue = Queue::new(parts, link, options, Arc::new(Attendant(Arc::downgrade(&shared))).into());
        let may_poll = shared.pd.provider().simulation().is_none();
        *lock(&shared.state) = Some(State { queue, protocol: None, lingering: None, may_poll });
        shared.with(|state| state.queue.call_reactor());
        shared
    }

    /// Runs `call` under the lock, and then wakes those that it has something for.
    #[inline(always)]
    pub(super) fn with<T>(&self, call: impl FnOnce(&mut State) -> T) -> T {
        let mut locked = self.lock();
        call(locked.state().expect("a connection has its state while it has a handle"))
    }

    #[inline(always)]
    fn lock(&self) -> Locked<'_> {
        Locked(Some(lock(&self.state)))
    }

    fn attend(&self) {
        let is_done = self.lock().state().map(|state| {
            let until = state.lingering.as_ref().map(|&(until, _)| until);
            state.queue.attend(until);
            state.drive_protocol();
            until.is_some_and(|until| !state.is_sending() || until <= state.queue.now())
        });
        if is_done == Some(true) {
            self.destroy();
        }
    }

    /// Ends the connection, now that it has no handle. A session first gets time to send what it has queued.
    pub(super) fn release(self: &Arc<Self>) {
        let lingers = self.with(|state| {
            if let Some(protocol) = &mut state.protocol {
                protocol.finish(&mut state.queue);
            }
            if state.is_sending() {
                state.lingering = Some((state.queue.now().saturating_add(state.queue.linger), Arc::clone(self)));
                state.queue.call_reactor();
            }
            state.lingering.is_some()
        });
        if !lingers {
            self.destroy();
        }
    }

    fn destroy(&self) {
        // Outside the lock, since this may stop the reactor, which may be waiting for the lock.
        let state = lock(&self.state).take();
        drop(state);
    }

    /// One look at whether a waiter is `ready`. If not, it will be woken, and must in the end [`leave`](Self::leave).
    #[inline]
    pub(super) fn poll<T>(
        &self,
        context: &Context<'_>,
        ticket: &mut Ticket,
        interest: Interest,
        mut ready: impl FnMut(&mut State, Ticket) -> Option<T>,
    ) -> Poll<T> {
        self.with(|state| {
            state.queue.sleepers.issue(ticket);
            let outcome = ready(state, *ticket).or_else(|| {
                if state.queue.sleepers.is_relieved(*ticket) {
                    return None;
                }
                state.drive();
                ready(state, *ticket)
            });
            if outcome.is_some() {
                state.queue.leave(std::mem::take(ticket), interest);
            } else if state.queue.wait(ticket, interest, context.waker()) {
                // If this finds anything, it wakes the waiter.
                state.drive();
                state.queue.was_polled = false;
            }
            outcome.map_or(Poll::Pending, Poll::Ready)
        })
    }

    /// Notes that a waiter has given up.
    #[inline]
    pub(super) fn leave(&self, ticket: &mut Ticket, interest: Interest) {
        if ticket.is_issued() {
            self.with(|state| state.queue.leave(std::mem::take(ticket), interest));
        }
    }

    /// Waits until `ready`, or returns `None` at the deadline. It can be cancelled.
    pub(super) async fn until<T>(
        &self,
        mode: Mode,
        deadline: &Deadline,
        interest: Interest,
        mut ready: impl FnMut(&mut State, Ticket) -> Option<T>,
    ) -> Result<Option<T>> {
        struct Waiter<'a>(&'a Shared, Ticket, Interest);
        impl Drop for Waiter<'_> {
            fn drop(&mut self) {
                self.0.leave(&mut self.1, self.2);
            }
        }
        let mut waiter = Waiter(self, Ticket::default(), interest);
        mode.wait(self.pd.provider(), deadline, |context| self.poll(context, &mut waiter.1, interest, &mut ready)).await
    }
}
