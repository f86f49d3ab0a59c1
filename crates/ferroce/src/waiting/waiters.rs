//! A line of tasks and threads that wait for the same thing.

use std::collections::VecDeque;
use std::task::Waker;

/// A waiter's place in [`Waiters`], if it has taken one.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Ticket(Option<u64>);

impl Ticket {
    pub(crate) fn is_issued(self) -> bool {
        self.0.is_some()
    }
}

/// Wakers, oldest first. Waking a waiter takes it out of the line.
#[derive(Default)]
pub(crate) struct Waiters {
    /// By rising ticket.
    line: VecDeque<(u64, Waker)>,
    issued: u64,
}

impl Waiters {
    /// Gives a waiter a ticket, unless it has one, and returns its number.
    #[inline]
    pub(crate) fn issue(&mut self, ticket: &mut Ticket) -> u64 {
        *ticket.0.get_or_insert_with(|| {
            self.issued += 1;
            self.issued
        })
    }

    /// Puts a waiter in line. One that was woken in vain gets its old place back.
    pub(crate) fn join(&mut self, ticket: &mut Ticket, waker: &Waker) {
        let number = self.issue(ticket);
        match self.find(number) {
            Ok(at) => self.line[at].1.clone_from(waker),
            Err(at) => self.line.insert(at, (number, waker.clone())),
        }
    }

    /// Takes a waiter out of the line, if it is in it.
    #[inline]
    pub(crate) fn remove(&mut self, ticket: Ticket) -> Option<Waker> {
        let at = self.find(ticket.0.filter(|_| !self.line.is_empty())?).ok()?;
        self.line.remove(at).map(|(_, waker)| waker)
    }

    /// The oldest waiter, for the caller to wake once it holds no lock.
    #[inline]
    pub(crate) fn pop(&mut self) -> Option<(Ticket, Waker)> {
        self.line.pop_front().map(|(number, waker)| (Ticket(Some(number)), waker))
    }

    pub(crate) fn len(&self) -> usize {
        self.line.len()
    }

    fn find(&self, number: u64) -> Result<usize, usize> {
        self.line.binary_search_by_key(&number, |&(number, _)| number)
    }
}
