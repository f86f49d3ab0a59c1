//! The tasks and threads that wait on one connection.

use std::task::Waker;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;

use crate::waiting::{Ticket, Waiters};

/// What a waiter is woken for.
#[derive(Clone, Copy)]
pub(in crate::cm) enum Interest {
    /// Its own request or call has ended.
    Outcome,
    /// A message has come.
    Message,
    /// Something has been sent, or the state of the connection has changed.
    Progress,
}

/// While a connection is busy, up to two waiters poll its CQ for all, by waking themselves: a reader and a writer need
/// not wake each other. The others sleep.
pub(in crate::cm) struct Sleepers {
    /// By `Interest`.
    lines: [Waiters; 3],
    pollers: ArrayVec<Ticket, 2>,
    /// To be woken once the connection is unlocked.
    pub(in crate::cm) woken: Vec<Waker>,
    busy_poll: Duration,
    /// Whether anything was posted or completed since `last_active` was set. The data path reads no clock.
    pub(super) active: bool,
    last_active: Instant,
}

impl Sleepers {
    pub(super) fn new(busy_poll: Duration) -> Self {
        let (lines, pollers, woken) = Default::default();
        Self { lines, pollers, woken, busy_poll, active: false, last_active: Instant::now() }
    }

    pub(in crate::cm) fn issue(&mut self, ticket: &mut Ticket) {
        self.lines[0].issue(ticket);
    }

    /// Has a waiter poll again or sleep. False if nobody polls now, so that the CQ must be armed.
    pub(super) fn wait(&mut self, ticket: &mut Ticket, interest: Interest, waker: &Waker) -> bool {
        if self.is_relieved(*ticket) {
            // They will arm the CQ when the connection falls quiet.
        } else if !self.is_busy() {
            self.pollers.clear();
        } else if self.pollers.contains(ticket) || self.pollers.try_push(*ticket).is_ok() {
            self.lines[interest as usize].remove(*ticket);
            self.woken.push(waker.clone());
            return true;
        }
        self.lines[interest as usize].join(ticket, waker);
        !self.pollers.is_empty()
    }

    /// Whether enough others poll, so that this waiter need not even look.
    #[inline]
    pub(in crate::cm) fn is_relieved(&self, ticket: Ticket) -> bool {
        self.pollers.is_full() && !self.pollers.contains(&ticket)
    }

    fn is_busy(&mut self) -> bool {
        if self.busy_poll.is_zero() {
            return false;
        }
        let now = Instant::now();
        if std::mem::take(&mut self.active) {
            self.last_active = now;
        }
        now - self.last_active < self.busy_poll
    }

    #[inline]
    pub(super) fn leave(&mut self, ticket: Ticket, interest: Interest) {
        self.pollers.retain(|poller| *poller != ticket);
        self.lines[interest as usize].remove(ticket);
    }

    /// Has a sleeper take over the polling, unless somebody does it.
    #[inline]
    pub(super) fn appoint_poller(&mut self) {
        if self.pollers.is_empty()
            && let Some((ticket, waker)) = self.lines.iter_mut().find_map(Waiters::pop)
        {
            self.pollers.push(ticket);
            self.woken.push(waker);
        }
    }

    /// Stops counting on the pollers, whose futures their tasks may have set aside.
    pub(super) fn dismiss_pollers(&mut self) {
        self.pollers.clear();
    }

    #[inline]
    pub(super) fn wake_one(&mut self, ticket: Ticket) {
        self.woken.extend(self.lines[Interest::Outcome as usize].remove(ticket));
    }

    #[inline]
    pub(in crate::cm) fn wake(&mut self, interest: Interest) {
        while let Some((_, waker)) = self.lines[interest as usize].pop() {
            self.woken.push(waker);
        }
    }

    pub(in crate::cm) fn wake_all(&mut self) {
        [Interest::Outcome, Interest::Message, Interest::Progress].into_iter().for_each(|interest| self.wake(interest));
    }
}
