//! Receiver credits. Both ends count all payload ever granted and spent, so any later packet makes up for a lost one.

use ferroce_transport::{Arrival, Connection, Grant, Receiver, Transport};
use ferroce_wire::multipath::Sequencing;

use crate::roce::Qp;
use crate::{Route, Time};

/// A sender's credit.
pub(super) struct Balance {
    /// `None` if the peer asks for none.
    granted: Option<u64>,
    /// Whether that is the peer's word. Before it, the peer is taken to start as we would.
    is_confirmed: bool,
    pub(super) spent: u64,
    /// Whether the peer was last told of a backlog, and how often that has been repeated in vain.
    pub(super) has_asked: bool,
    pub(super) reminders: u8,
}

impl Balance {
    pub(super) fn new(granted: Option<u64>) -> Self {
        Self { granted, is_confirmed: false, spent: 0, has_asked: false, reminders: 0 }
    }

    #[inline]
    pub(super) fn is_exhausted(&self) -> bool {
        self.granted.is_some_and(|granted| self.spent >= granted)
    }

    pub(super) fn on_sack(&mut self, granted: Option<u32>) {
        let known = self.granted.filter(|_| self.is_confirmed).unwrap_or(0);
        // A SACK that was overtaken counts backwards.
        let granted = granted.map(|low| known + (low.wrapping_sub(known as u32) as i32).max(0) as u64);
        self.reminders = if granted == self.granted { self.reminders } else { 0 };
        (self.granted, self.is_confirmed) = (granted, true);
    }
}

/// What a receiver knows of one sender.
pub(super) struct Account {
    pub(super) granted: u64,
    spent: u64,
    backlog: u64,
}

impl Account {
    pub(super) fn new(granted: u64) -> Self {
        Self { granted, spent: 0, backlog: 0 }
    }

    pub(super) fn arrival(&mut self, header: Sequencing, route: &Route, bytes: usize, is_trimmed: bool) -> Arrival {
        if let Some(spent) = header.spent(self.spent) {
            (self.spent, self.backlog) = (spent, header.backlog());
        }
        let mut arrival = Arrival::default();
        (arrival.credit, arrival.backlog) = (self.granted as i64 - self.spent as i64, self.backlog);
        (arrival.bytes, arrival.is_marked, arrival.is_trimmed) = (bytes as u64, route.is_marked(), is_trimmed);
        arrival
    }
}

/// The most that one grant, or the first credit, may be. A SACK's count of them must not seem to go backwards.
const MOST_CREDIT: u64 = 1 << 28;

/// The device's [`Receiver`], if it has one.
pub(crate) struct Grantor {
    receiver: Option<(Box<dyn Receiver>, u64)>,
    pub(crate) deadline: Time,
}

impl Grantor {
    pub(in crate::roce) const NONE: Self = Self { receiver: None, deadline: Time::NEVER };

    /// Makes the receiver if this is the first connection, and returns the credit that a sender starts with.
    pub(super) fn start(&mut self, transport: &Transport, connection: &Connection) -> Option<u64> {
        if self.receiver.is_none() && transport.feedback().credits {
            let receiver = transport.congestion_control()?.start_receiver(connection)?;
            let initial_credit = receiver.initial_credit().min(MOST_CREDIT);
            self.receiver = Some((receiver, initial_credit));
        }
        self.receiver.as_ref().map(|&(_, initial_credit)| initial_credit)
    }

    pub(in crate::roce) fn tell<R>(&mut self, event: impl FnOnce(&mut dyn Receiver) -> R) -> Option<R> {
        let (receiver, _) = self.receiver.as_mut()?;
        let answer = event(&mut **receiver);
        self.deadline = receiver.deadline();
        Some(answer)
    }

    /// The next grant that is due.
    #[inline]
    pub(crate) fn poll(&mut self, now: Time) -> Option<Grant> {
        if self.deadline > now {
            return None;
        }
        let grant = self.tell(|receiver| receiver.poll_grant(now))?;
        // A deadline that was not moved on must not come due for ever.
        if grant.is_none() && self.deadline <= now {
            self.deadline = Time::NEVER;
        }
        grant
    }
}

impl Qp {
    /// Gives the peer more credit, with the next SACK.
    pub(crate) fn grant(&mut self, bytes: u64) {
        let can_receive = self.verbs.can_receive();
        if let Some(multipath) = self.multipath().filter(|multipath| multipath.is_known && can_receive)
            && let Some(account) = &mut multipath.account
        {
            account.granted += bytes.min(MOST_CREDIT);
            multipath.inbox.owes_sack = true;
        }
    }
}
