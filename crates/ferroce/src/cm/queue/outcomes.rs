//! Results on their way to those who wait for them.

use slab::Slab;

use super::Sleepers;
use crate::waiting::Ticket;

enum Slot<T> {
    Awaited(Ticket),
    /// Nobody waits for it. It is `cancelled` if its effect is not wanted either.
    Unwanted {
        cancelled: bool,
    },
    Settled(T),
}

pub(in crate::cm) struct Outcomes<T> {
    slots: Slab<Slot<T>>,
    /// How many are not settled, how many of those are unwanted, and how many of those are cancelled.
    open: usize,
    unwanted: usize,
    cancelled: usize,
    /// Whether others were settled when one was last taken.
    pub(super) more_are_ready: bool,
}

impl<T> Default for Outcomes<T> {
    fn default() -> Self {
        Self { slots: Slab::new(), open: 0, unwanted: 0, cancelled: 0, more_are_ready: false }
    }
}

impl<T> Outcomes<T> {
    /// The key of a new one.
    #[inline]
    pub(in crate::cm) fn open(&mut self) -> usize {
        self.open += 1;
        self.slots.insert(Slot::Awaited(Ticket::default()))
    }

    /// Stores the result of an open key, and wakes its waiter.
    #[inline(always)]
    pub(in crate::cm) fn settle(&mut self, key: usize, outcome: T, sleepers: &mut Sleepers) {
        self.open -= 1;
        match self.slots[key] {
            Slot::Awaited(ticket) => {
                self.slots[key] = Slot::Settled(outcome);
                sleepers.wake_one(ticket);
            }
            Slot::Unwanted { cancelled } => {
                self.slots.remove(key);
                (self.unwanted, self.cancelled) = (self.unwanted - 1, self.cancelled - usize::from(cancelled));
            }
            Slot::Settled(_) => unreachable!("an outcome is settled once"),
        }
    }

    /// The result, which frees the key. Otherwise the holder of `ticket` will be woken for it.
    #[inline(always)]
    pub(in crate::cm) fn take(&mut self, key: usize, ticket: Ticket) -> Option<T> {
        if let Slot::Awaited(waiter) = &mut self.slots[key] {
            *waiter = ticket;
            return None;
        }
        let Slot::Settled(outcome) = self.slots.remove(key) else { unreachable!("a key is not used once given up") };
        self.more_are_ready = self.slots.len() > self.open;
        Some(outcome)
    }

    /// Has the result thrown away. True if it has yet to come.
    pub(in crate::cm) fn give_up(&mut self, key: usize, cancelled: bool) -> bool {
        if !matches!(self.slots[key], Slot::Awaited(_)) {
            self.slots.remove(key);
            return false;
        }
        self.slots[key] = Slot::Unwanted { cancelled };
        (self.unwanted, self.cancelled) = (self.unwanted + 1, self.cancelled + usize::from(cancelled));
        true
    }

    pub(in crate::cm) fn has_unwanted(&self) -> bool {
        self.unwanted > 0
    }

    /// Whether all are settled, but for those that were cancelled.
    pub(in crate::cm) fn are_settled(&self) -> bool {
        self.open == self.cancelled
    }
}
