//! Memory that a peer has been asked to use.

use super::Connection;
use crate::{Exposed, RemoteRegion, Result, Span};

/// Keeps exposed memory registered while the peer works on it, even if the task that asked is cancelled.
///
/// A peer's READ or WRITE of memory that has gone breaks the connection. So [`end`](Self::end) the loan when the peer
/// has answered. If it is dropped instead, as by a timeout, the connection keeps the memory for its
/// [`linger`](crate::ConnectionOptions::linger) time. [`Session::call_with`](crate::Session::call_with) does all this,
/// and needs no time limit, since it knows which answer is whose.
#[must_use = "end the loan when the peer has answered"]
pub struct Loan<'a> {
    connection: &'a Connection,
    span: Option<Span>,
    remote: RemoteRegion,
}

crate::debug_as!(Loan<'_>, |loan| { remote: loan.remote });

impl Connection {
    /// Lends memory to the peer, and [registers](Exposed::register_in) it on this connection's device if need be.
    pub fn lend(&self, memory: &Exposed) -> Result<Loan<'_>> {
        Ok(Loan { connection: self, span: Some(memory.span(..)?), remote: memory.register_in(self.pd())? })
    }
}

impl Loan<'_> {
    /// What to send the peer.
    pub fn remote(&self) -> RemoteRegion {
        self.remote
    }

    /// Says that the peer is done with the memory.
    pub fn end(mut self) {
        self.span = None;
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        if let Some(span) = self.span.take() {
            self.connection.shared().with(|state| state.queue.abandon(span));
        }
    }
}
