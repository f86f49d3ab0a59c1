//! A request in flight.

use std::pin::Pin;
use std::task::{Context, Poll};

use super::{Connection, TAKE_REQUEST};
use crate::cm::queue::Interest;
use crate::waiting::{Ticket, block, cooperative};
use crate::{Completion, Result};

/// A request that [`Connection::submit`] has started. [`wait`](Self::wait) for it, or await it in any runtime.
///
/// It keeps the connection open. If it is dropped, the request still runs.
#[must_use = "the request runs regardless, but only its completion tells whether it failed"]
pub struct Pending {
    connection: Connection,
    /// `None` once the outcome has been taken.
    key: Option<usize>,
    ticket: Ticket,
}

crate::debug_as!(Pending, |pending| { connection: pending.connection });

impl Pending {
    #[inline]
    pub(super) fn new(connection: Connection, key: usize) -> Self {
        Self { connection, key: Some(key), ticket: Ticket::default() }
    }

    /// Waits, up to the connection's [timeout](Connection::set_timeout), for the completion, which may be a failure.
    #[inline]
    pub fn wait(mut self) -> Result<Completion> {
        let Self { connection, key, ticket } = &mut self;
        // Most requests of a pipeline have ended by the time that they are waited for.
        if let Some(outcome) = connection.shared().with(|state| state.queue.sends.outcomes.take((*key)?, *ticket)) {
            *key = None;
            return outcome;
        }
        let outcome =
            block(connection.pd().provider(), &connection.deadline(), |context| poll(connection, key, ticket, context));
        outcome?.unwrap_or_else(|| Err(connection.timed_out(TAKE_REQUEST)))
    }
}

#[inline]
fn poll(
    connection: &Connection,
    key: &mut Option<usize>,
    ticket: &mut Ticket,
    context: &Context<'_>,
) -> Poll<Result<Completion>> {
    let open = key.expect("a request that has yielded its completion is not waited for again");
    connection.shared().poll(context, ticket, Interest::Outcome, |state, ticket| {
        state.queue.sends.outcomes.take(open, ticket).inspect(|_| *key = None)
    })
}

impl Future for Pending {
    type Output = Result<Completion>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { connection, key, ticket } = self.get_mut();
        cooperative(context, |context| poll(connection, key, ticket, context))
    }
}

impl Drop for Pending {
    #[inline]
    fn drop(&mut self) {
        let shared = self.connection.shared();
        shared.leave(&mut self.ticket, Interest::Outcome);
        if let Some(key) = self.key {
            shared.with(|state| state.queue.sends.outcomes.give_up(key, false));
        }
    }
}
