//! The state of one connection: its QP, CQ and link, and all that waits on them. Its owner holds it under a lock.
//!
//! Nothing here blocks. At every moment the CQ is armed, or the reactor will look at it within [`RECHECK`]. So the
//! connection goes on whether or not the program waits, and a busy one costs no notifications.

mod inbox;
mod keepalive;
mod outcomes;
mod sends;
mod sleepers;

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

pub(super) use inbox::{Buffers, Inbox, cost};
use keepalive::{Action, Keepalive};
pub(super) use outcomes::Outcomes;
pub(super) use sends::Purpose;
use sends::Sends;
pub(super) use sleepers::{Interest, Sleepers};

use super::link::State;
use super::reactor::{Reactor, Subscription};
use crate::raw::cm::CmRoute;
use crate::waiting::Ticket;
use crate::{
    Completion, ConnectionOptions, Cq, Errno, Error, Link, LinkLayer, Pd, RcQp, RemoteRegion, Request, Result,
};
use crate::{Span, WcOpcode, WcStatus};

/// How long the program may stop polling a busy connection before the reactor takes over, to within a factor of 2.
const RECHECK: Duration = Duration::from_millis(1);

/// The most completions taken at a time, so that a fast peer cannot keep the lock held.
const BURST: usize = 256;

/// Longer requests take more time than their doorbells, so they are never held back.
const SHORT: usize = 4096;

/// All of a connection that is made before the handshake.
pub(super) struct Parts {
    pub(super) qp: RcQp,
    cq: Cq,
    buffers: Buffers,
    reactor: Arc<Reactor>,
    /// The longest work request.
    max_transfer: usize,
}

impl Parts {
    pub(super) fn new(pd: &Pd, options: &ConnectionOptions, route: &CmRoute) -> Result<Self> {
        options.check()?;
        let (mut qp, port) = (options.qp.clone().port(route.port), pd.device().query_port(route.port)?);
        if port.link_layer == LinkLayer::Ethernet {
            qp = qp.address(route.sgid.to_ip());
        }
        qp.timeout = qp.timeout.or(options.peer_timeout.map(|limit| keepalive::ack_timeout(limit, qp.retry_count)));
        let reactor = Reactor::of(pd.device())?;
        let cq = reactor.create_cq(qp.send_depth.saturating_add(qp.recv_depth))?;
        // Beyond the receives: one message being sent, and a few in the program's hands.
        let (mut qp, count) = (pd.rc_qp(&cq, &qp)?, qp.recv_depth as usize + 4);
        let mut buffers = Buffers::new(pd, count, options.max_message)?;
        replenish(&mut qp, &mut buffers)?;
        Ok(Self { qp, cq, buffers, reactor, max_transfer: options.max_transfer.min(port.max_msg_size.max(1) as usize) })
    }
}

fn replenish(qp: &mut RcQp, buffers: &mut Buffers) -> Result<()> {
    while qp.recv_room() > 0 {
        qp.recv(buffers.get()?, 0)?;
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Open,
    /// The QP is in the error state, so all its requests complete.
    Flushing,
    /// The CQ or the device has failed, and nothing more will complete.
    Lost,
}

pub(super) struct Queue {
    // The QP goes first, so that once the peer hears of the end, nothing of its reaches our memory.
    pub(super) qp: RcQp,
    cq: Cq,
    pub(super) link: Link,
    subscription: Subscription,
    stage: Stage,
    /// Why the connection ended, unless it was by a disconnect.
    failure: Option<Error>,

    pub(super) sends: Sends,
    max_transfer: usize,
    pub(super) buffers: Buffers,
    pub(super) inbox: Inbox,
    pub(super) max_unread: usize,

    pub(super) sleepers: Sleepers,
    is_armed: bool,
    /// Whether the program has polled since the reactor last did.
    pub(super) was_polled: bool,

    keepalive: Option<Keepalive>,
    /// Whether anything has succeeded since `keepalive` last looked.
    heard: bool,
    /// Memory that the peer may still use though the program has given up on it, with the time until which it stays.
    abandoned: VecDeque<(Duration, Span)>,
    pub(super) linger: Duration,
}

impl Drop for Queue {
    fn drop(&mut self) {
        // The QP's slots keep memory from a device that will not let go of it. A transfer in parts has no such slot.
        if self.sends.has_splits() && self.qp.reset().is_err() {
            self.sends.retire_memory();
        }
    }
}

impl Queue {
    /// The reactor wakes `waker` whenever [`attend`](Self::attend) is due. The first time is the caller's to see to.
    pub(super) fn new(parts: Parts, mut link: Link, options: &ConnectionOptions, waker: Waker) -> Self {
        let Parts { qp, cq, buffers, reactor, max_transfer } = parts;
        // A failure shows again in `attend`.
        _ = link.take_events(Some(&waker));
        let subscription = reactor.subscribe(&cq, waker);
        // In virtual time a poll would pass time, and so give another thread its turn while the lock is held.
        let busy_poll = if qp.pd().provider().simulation().is_some() { Duration::ZERO } else { options.busy_poll };
        Self {
            inbox: Inbox::new(qp.caps().max_recv_wr as usize),
            keepalive: options.peer_timeout.map(|timeout| Keepalive::new(timeout, subscription.now())),
            qp,
            cq,
            link,
            subscription,
            stage: Stage::Open,
            failure: None,
            sends: Sends::default(),
            max_transfer,
            buffers,
            max_unread: options.max_unread,
            sleepers: Sleepers::new(busy_poll),
            is_armed: false,
            was_polled: false,
            heard: false,
            abandoned: VecDeque::new(),
            linger: options.linger,
        }
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.stage == Stage::Open
    }

    pub(super) fn recv_depth(&self) -> usize {
        self.qp.caps().max_recv_wr as usize
    }

    /// Whether the connection has ended, and all that arrived before has reached the inbox.
    pub(super) fn is_drained(&self) -> bool {
        self.stage == Stage::Lost || self.stage == Stage::Flushing && self.qp.recv_room() == self.recv_depth()
    }

    /// Nothing if the connection ended by a disconnect, or else why it did.
    pub(super) fn ending(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// The error for a call that comes too late.
    pub(super) fn ended(&self) -> Error {
        self.failure.clone().unwrap_or_else(|| self.link.closed())
    }

    #[inline]
    pub(super) fn check_open(&self) -> Result<()> {
        if self.is_open() { Ok(()) } else { Err(self.ended()) }
    }

    /// Queues a request of the program's, whose memory has `len` bytes, and returns the key of its outcome.
    #[inline(always)]
    pub(super) fn submit(&mut self, request: Request<'_>, len: usize) -> Result<usize> {
        self.check_open()?;
        let key = if len > self.max_transfer && request.can_split() {
            self.sends.submit_in_parts(request, self.max_transfer)?
        } else {
            self.sends.submit(request.into_owned(|bytes| self.buffers.copy(bytes))?)
        };
        // While the CQ is not armed, the next poll is due within `RECHECK`, and posts what is held back.
        if !(self.sends.expects_more() && len <= SHORT && !self.is_armed) {
            self.post();
        }
        Ok(key)
    }

    /// Queues a request of the library's.
    pub(super) fn push(&mut self, request: Request<'static>, purpose: Purpose) {
        if self.is_open() {
            self.sends.push(request, purpose);
            self.post();
        }
    }

    pub(super) fn cancel(&mut self, key: usize) {
        self.sends.cancel(key, &mut self.sleepers);
        self.sleepers.wake(Interest::Progress);
    }

    #[inline]
    fn post(&mut self) {
        // A server waits for the client to confirm, since until then the client's QP may drop what comes.
        if self.sends.has_backlog() && self.link.state != State::Accepted && self.qp.send_room() > 0 {
            self.sleepers.active = true;
            if let Err(error) = self.sends.post(&mut self.qp, &mut self.sleepers) {
                self.fail(error);
            }
        }
    }

    /// The oldest message.
    pub(super) fn take_message(&mut self) -> Result<Option<Completion>> {
        let message = self.inbox.pop(&mut self.buffers)?;
        self.replenish();
        Ok(message)
    }

    /// Posts receives, unless so much is unread that the peer should be held back.
    #[inline]
    fn replenish(&mut self) {
        if self.qp.recv_room() > 0
            && self.is_open()
            && self.inbox.cost() < self.max_unread
            && let Err(error) = replenish(&mut self.qp, &mut self.buffers)
        {
            self.fail(error);
        }
    }

    /// Has receives from now on take `len` bytes.
    pub(super) fn resize_buffers(&mut self, len: usize) -> Result<()> {
        self.buffers = Buffers::new(self.qp.pd(), self.recv_depth() + 4, len)?;
        Ok(())
    }

    /// Handles the completions that are there, and posts what they make room for. True if there may be more.
    #[inline]
    pub(super) fn drive(&mut self) -> bool {
        let mut count = 0;
        while count < BURST && self.stage != Stage::Lost {
            match self.cq.poll() {
                Ok(Some(completion)) => self.file(completion),
                Ok(None) => break,
                Err(error) => self.lose(error),
            }
            count += 1;
        }
        if count > 0 {
            self.sleepers.active = true;
            self.replenish();
            self.sleepers.wake(Interest::Progress);
            if !self.inbox.is_empty() || !self.is_open() {
                self.sleepers.wake(Interest::Message);
            }
        }
        self.post();
        count == BURST
    }

    #[inline(always)]
    fn file(&mut self, completion: Completion) {
        let failure = completion.result().err();
        self.heard = true;
        match completion.opcode() {
            WcOpcode::Recv | WcOpcode::RecvWriteImm if failure.is_some() => {}
            WcOpcode::Recv | WcOpcode::RecvWriteImm => {
                self.link.assume_established();
                self.inbox.push(completion);
            }
            _ => self.sends.complete(completion, &mut self.sleepers),
        }
        if let Some(error) = failure.filter(|_| self.is_open()) {
            // A peer that has just disconnected explains a failure better than the failure does.
            let disconnected =
                error.status() == Some(WcStatus::RetryExceeded) && self.link.is_closed().unwrap_or(false);
            self.failure = (!disconnected).then_some(error);
            self.end(Stage::Flushing);
        }
    }

    /// Ends the connection for this reason.
    #[cold]
    pub(super) fn fail(&mut self, error: Error) {
        if self.is_open() {
            self.failure = Some(error.clone());
            _ = self.disconnect(error.reason());
        }
    }

    /// Ends the connection, and tells the peer.
    pub(super) fn disconnect(&mut self, cause: &str) -> Result<()> {
        if self.is_open() {
            self.qp.fail_because(cause).inspect_err(|error| self.lose(error.clone()))?;
            self.end(Stage::Flushing);
        }
        Ok(())
    }

    #[cold]
    fn lose(&mut self, error: Error) {
        if self.is_open() {
            self.failure = Some(error.clone());
        }
        self.sends.fail_all(&error, &mut self.sleepers);
        self.end(Stage::Lost);
    }

    fn end(&mut self, stage: Stage) {
        (self.stage, self.keepalive) = (stage, None);
        self.link.disconnect();
        self.sends.fail_backlog(&self.ended(), &mut self.sleepers);
        self.abandoned.clear();
        self.sleepers.wake_all();
    }

    /// Has a waiter that is not ready poll again or sleep. True if it has just armed the CQ, which must then be
    /// polled once more: a completion that came before makes no notification.
    pub(super) fn wait(&mut self, ticket: &mut Ticket, interest: Interest, waker: &Waker) -> bool {
        if self.sleepers.wait(ticket, interest, waker) {
            return false;
        }
        self.was_polled = false;
        !self.is_armed && self.arm()
    }

    /// Notes that a waiter is done.
    #[inline]
    pub(super) fn leave(&mut self, ticket: Ticket, interest: Interest) {
        self.sleepers.leave(ticket, interest);
        if !self.is_armed {
            self.sleepers.appoint_poller();
        }
    }

    fn arm(&mut self) -> bool {
        self.is_armed = true;
        if self.stage != Stage::Lost {
            self.cq.arm(false).unwrap_or_else(|error| self.lose(error));
        }
        true
    }

    /// Has the reactor come at once, for completions that were left.
    pub(super) fn call_reactor(&mut self) {
        self.subscription.wake_by(self.now());
    }

    /// The reactor's turn: handles connection events, completions and timers. It comes again by the time `by`.
    pub(super) fn attend(&mut self, by: Option<Duration>) {
        let (before, now) = (self.link.state, self.now());
        let is_closed = self.link.is_closed();
        // Whatever woke us may have been the notification. A program that polls needs no other for now.
        let is_busy = std::mem::take(&mut self.was_polled);
        self.is_armed = !is_busy && self.arm();
        // Before the end, so that a failure that made the peer leave is seen.
        let has_more = self.drive();
        match is_closed {
            Ok(true) if self.link.is_lost => self.lose(self.link.closed()),
            Ok(true) => _ = self.disconnect("the peer disconnected"),
            Ok(false) => {}
            Err(error) => self.lose(error),
        }
        if self.link.state != before {
            self.sleepers.wake(Interest::Progress);
        }
        self.sleepers.dismiss_pollers();
        if is_busy {
            self.sleepers.appoint_poller();
        }
        self.keep_alive(now);
        while self.abandoned.front().is_some_and(|&(until, _)| until <= now) {
            self.abandoned.pop_front();
        }
        let timers = [
            by,
            has_more.then_some(now),
            is_busy.then_some(now + RECHECK),
            self.keepalive.as_ref().map(|keepalive| keepalive.next_look),
            self.abandoned.front().map(|&(until, _)| until),
        ];
        if let Err(error) = self.subscription.set_timer(timers.into_iter().flatten().min()) {
            self.lose(error);
        }
    }

    pub(super) fn now(&self) -> Duration {
        self.subscription.now()
    }

    fn keep_alive(&mut self, now: Duration) {
        let Some(keepalive) = self.keepalive.as_mut().filter(|keepalive| keepalive.next_look <= now) else { return };
        match keepalive.look(now, std::mem::take(&mut self.heard), self.sends.is_empty()) {
            Action::Wait => {}
            // An empty WRITE needs no key and no receive, and the peer's program sees nothing of it.
            Action::Probe => self.push(Request::write((), RemoteRegion::new(0, 0, 0)), Purpose::Control),
            Action::GiveUp => {
                let reason = format!("{} has not answered for {:?}", self.link.peer_addr(), keepalive.timeout);
                self.fail(Error::of_kind(crate::ErrorKind::Unreachable, Errno::ETIMEDOUT, reason));
            }
        }
    }

    /// Starts to probe a silent peer, unless that is being done. True if it was not.
    pub(super) fn start_keepalive(&mut self, timeout: Duration) -> bool {
        let is_new = self.keepalive.is_none() && self.is_open();
        if is_new {
            let next_look = self.keepalive.insert(Keepalive::new(timeout, self.now())).next_look;
            self.subscription.wake_by(next_look);
        }
        is_new
    }

    pub(super) fn stop_keepalive(&mut self) {
        self.keepalive = None;
    }

    /// Keeps memory registered for as long as the peer may still be about to use it.
    pub(super) fn abandon(&mut self, span: Span) {
        if self.is_open() {
            let until = self.now().saturating_add(self.linger);
            self.abandoned.push_back((until, span));
            self.subscription.wake_by(until);
        }
    }
}
