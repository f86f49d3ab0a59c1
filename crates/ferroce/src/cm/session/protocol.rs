//! The state of a session or a stream, which has taken over a connection's messages.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::credits::{Credits, MIN_RECEIVES};
use super::header::{HEADER_LEN, Header, Hello, Kind};
use crate::cm::queue::{Inbox, Interest, Outcomes, Purpose, Queue};
use crate::{Access, Buf, Completion, Errno, Error, RemoteRegion, Request, Result, Span, WcOpcode};

/// The `peer_timeout` of a session whose connection has none.
const PEER_TIMEOUT: Duration = Duration::from_secs(10);

/// The least that a stream's receives take. Smaller ones would cost more in messages than in copies.
const STREAM_BUFFER: usize = 32 << 10;

/// A receive must hold a call that lends memory, and so any header.
const MIN_BUFFER: usize = 64;

/// How many messages may wait for credits before a writer does.
const MAX_QUEUED: usize = 2;

/// A message whose header is yet to be written.
struct Outgoing {
    kind: Kind,
    call: u32,
    buf: Buf,
}

pub(in crate::cm) struct Protocol {
    is_stream: bool,
    credits: Credits,
    /// What the peer's receives take, once it has greeted us.
    peer: Option<Hello>,
    /// How many more of our messages may meet a receive of the peer's `first_len`.
    first_receives: u32,
    /// Whether we turned the probes on, rather than the program.
    probes_by_default: bool,

    messages: VecDeque<Outgoing>,
    /// These pass `messages`, which may be waiting for a program that waits for a reply.
    replies: VecDeque<Outgoing>,
    /// Whether bytes of the program's were dropped unsent when the connection ended.
    has_lost_data: bool,
    is_finished: bool,
    /// Whether the program last sent by a blocking call, so that a drop may block too.
    pub(super) blocks: bool,

    inbox: Inbox,
    peer_is_finished: bool,
    /// Why a message could not be taken in. Those after it are dropped.
    failure: Option<Error>,

    pub(super) calls: Outcomes<Result<Buf>>,
    /// The calls without an answer, each with the memory that it lends.
    unanswered: FxHashMap<usize, Option<Span>>,
}

impl Protocol {
    /// Greets the peer.
    pub(super) fn start(queue: &mut Queue, is_stream: bool) -> Result<Self> {
        let (depth, first_len) = (queue.qp.caps().max_recv_wr, queue.buffers.buffer_len());
        if depth < MIN_RECEIVES || first_len < MIN_BUFFER {
            return Err(Error::invalid(format!(
                "flow control needs a recv_depth of at least {MIN_RECEIVES} and a max_message of at least {MIN_BUFFER}"
            )));
        }
        if is_stream && first_len < STREAM_BUFFER {
            queue.resize_buffers(STREAM_BUFFER)?;
        }
        let word = |value: usize| value.min(1 << 30) as u32;
        let hello = Hello {
            is_stream,
            takes_writes: queue.qp.options().allow.contains(Access::REMOTE_WRITE),
            first_len: word(first_len),
            later_len: word(queue.buffers.buffer_len()),
        };
        let hello = compose(queue, Kind::Hello, 0, &[&hello.to_bytes()])?;
        let mut protocol = Self {
            is_stream,
            credits: Credits::new(depth, word(queue.max_unread)),
            peer: None,
            first_receives: 0,
            probes_by_default: queue.start_keepalive(PEER_TIMEOUT),
            messages: VecDeque::new(),
            replies: VecDeque::new(),
            has_lost_data: false,
            is_finished: false,
            blocks: false,
            inbox: Inbox::new(depth as usize),
            peer_is_finished: false,
            failure: None,
            calls: Outcomes::default(),
            unanswered: FxHashMap::default(),
        };
        // The window limits what is unread from now on.
        queue.max_unread = usize::MAX;
        protocol.transmit(queue, hello);
        protocol.drive(queue);
        Ok(protocol)
    }

    /// Takes in what has arrived, and sends what that allows.
    pub(in crate::cm) fn drive(&mut self, queue: &mut Queue) {
        while !queue.inbox.is_empty() {
            let received = match queue.take_message() {
                Ok(Some(message)) if self.failure.is_none() => self.receive(queue, message),
                other => other.map(drop),
            };
            if let Err(error) = received {
                queue.fail(self.failure.insert(error).clone());
                queue.inbox = Inbox::new(0);
            }
        }
        self.send_queued(queue);
        if queue.is_drained() {
            for (call, _memory) in self.unanswered.drain() {
                self.calls.settle(call, Err(queue.ended()), &mut queue.sleepers);
            }
        }
    }

    fn receive(&mut self, queue: &mut Queue, message: Completion) -> Result<()> {
        let peer = queue.link.peer_addr();
        let broken = |what: &str| Error::new(Errno::EPROTO, format!("{peer} {what}"));
        let (bytes, is_greeted) = (message.data(), self.is_greeted());
        let header = Header::parse(bytes).filter(|_| message.opcode() == WcOpcode::Recv);
        let Some(header) = header.filter(|header| (header.kind == Kind::Hello) != is_greeted) else {
            let own = if self.is_stream { "Stream" } else { "Session" };
            return Err(broken(&format!("sent a message that is no part of a {own}; both ends need one")));
        };
        if !self.credits.receive(header, bytes.len()) {
            return Err(broken("sent more than its credits allow"));
        }
        match header.kind {
            Kind::Hello => {
                let hello = Hello::from_bytes(&bytes[HEADER_LEN..]).map_err(|error| error.reason().to_owned());
                let hello = hello.map_err(|reason| broken(&format!("cannot be understood: {reason}")))?;
                if hello.is_stream != self.is_stream {
                    return Err(broken("and we differ in which of Session and Stream the connection is"));
                }
                if (hello.first_len.min(hello.later_len) as usize) < MIN_BUFFER {
                    return Err(broken("has receives that are too short"));
                }
                if self.probes_by_default && !hello.takes_writes {
                    queue.stop_keepalive();
                }
                // The receive that our greeting took may have been posted again before its session began.
                (self.first_receives, self.peer) = (header.receives.saturating_add(1), Some(hello));
            }
            Kind::Credit => {}
            Kind::End => self.peer_is_finished = true,
            Kind::Reply | Kind::NoReply => {
                let call = header.call as usize;
                self.unanswered.remove(&call).ok_or_else(|| broken("answered a call that we did not make"))?;
                let dropped = || Err(Error::new(Errno::ECANCELED, format!("{peer} dropped the call without a reply")));
                let reply = if header.kind == Kind::Reply { message.into_buf() } else { dropped() };
                self.calls.settle(call, reply, &mut queue.sleepers);
            }
            _ if self.peer_is_finished => return Err(broken("sent more after its end")),
            kind if self.is_stream && kind != Kind::Data => return Err(broken("made a call on a stream")),
            Kind::CallWithMemory if RemoteRegion::from_bytes(&bytes[HEADER_LEN..]).is_err() => {
                return Err(broken("lent memory without saying which"));
            }
            _ => self.inbox.push(message),
        }
        Ok(())
    }

    fn send_queued(&mut self, queue: &mut Queue) {
        let waiting = self.messages.len() + self.replies.len();
        while queue.is_open() {
            let may_go = |next: &Outgoing| self.credits.allow(next.kind);
            let line = if self.replies.is_empty() { &mut self.messages } else { &mut self.replies };
            let Some(next) = line.front().is_some_and(may_go).then(|| line.pop_front()).flatten() else { break };
            self.transmit(queue, next);
        }
        if !queue.is_open() {
            self.has_lost_data |= self.messages.drain(..).chain(self.replies.drain(..)).any(|it| is_payload(it.kind));
        } else if self.credits.are_due() && self.credits.allow(Kind::Credit) {
            match compose(queue, Kind::Credit, 0, &[]) {
                Ok(credit) => self.transmit(queue, credit),
                Err(error) => queue.fail(error),
            }
        }
        if self.messages.len() + self.replies.len() < waiting {
            queue.sleepers.wake(Interest::Progress);
        }
    }

    fn transmit(&mut self, queue: &mut Queue, Outgoing { kind, call, mut buf }: Outgoing) {
        let len = buf.len();
        self.credits.spend(kind, call, len).emit(&mut buf);
        self.first_receives = self.first_receives.saturating_sub(1);
        let mut request = Request::send(buf);
        if len <= queue.qp.max_inline() {
            request = request.inline();
        }
        // An answer lets the caller free what it lent, so it must not pass a READ of that which nobody waits for.
        if kind == Kind::NoReply || kind == Kind::Reply && queue.sends.outcomes.has_unwanted() {
            request = request.fenced();
        }
        queue.push(request, if is_payload(kind) { Purpose::Payload } else { Purpose::Control });
    }

    /// The longest message that can be queued now, with its header. `None` until the peer has greeted us.
    fn max_len(&self, queue: &Queue) -> Option<usize> {
        let peer = self.peer.as_ref()?;
        let len = if self.first_receives > 0 { peer.first_len.min(peer.later_len) } else { peer.later_len };
        Some(queue.buffers.buffer_len().min(len as usize))
    }

    /// As [`max_len`](Self::max_len), or the reason why nothing can be sent.
    fn writable(&self, queue: &Queue) -> Option<Result<usize>> {
        if self.is_finished && queue.is_open() {
            return Some(Err(Error::new(Errno::EPIPE, "this end has been shut down")));
        }
        queue.check_open().map(|()| self.max_len(queue)).transpose()
    }

    /// Queues a message, once there is room.
    pub(super) fn send(&mut self, queue: &mut Queue, data: &[u8]) -> Option<Result<()>> {
        let limit = self.writable(queue).filter(|limit| limit.is_err() || self.messages.len() < MAX_QUEUED)?;
        Some(limit.and_then(|limit| check_len(data, limit - HEADER_LEN)).and_then(|()| {
            self.messages.push_back(compose(queue, Kind::Data, 0, &[data])?);
            self.send_queued(queue);
            Ok(())
        }))
    }

    /// Queues as many of a stream's bytes as there is room for, once there is some.
    pub(super) fn write(&mut self, queue: &mut Queue, pieces: &[std::io::IoSlice<'_>]) -> Option<Result<usize>> {
        let limit = match self.writable(queue)? {
            Ok(limit) => limit,
            error => return Some(error),
        };
        let mut written = 0;
        'pieces: for mut piece in pieces.iter().map(|piece| &**piece) {
            while !piece.is_empty() {
                if self.messages.back().is_none_or(|last| last.buf.len() >= limit) {
                    self.send_queued(queue);
                    if self.messages.len() >= MAX_QUEUED || !queue.is_open() {
                        break 'pieces;
                    }
                    match compose(queue, Kind::Data, 0, &[]) {
                        Ok(empty) => self.messages.push_back(empty),
                        Err(_) if written > 0 => break 'pieces,
                        Err(error) => return Some(Err(error)),
                    }
                }
                let last = &mut self.messages.back_mut().expect("one was there, or added").buf;
                let (now, later) = piece.split_at(piece.len().min(limit - last.len()));
                append(last, now);
                (written, piece) = (written + now.len(), later);
            }
        }
        self.send_queued(queue);
        if written > 0 || pieces.iter().all(|piece| piece.is_empty()) {
            return Some(Ok(written));
        }
        queue.check_open().err().map(Err)
    }

    /// Queues a call, once the peer has greeted us, and returns the key of its outcome.
    pub(super) fn call(
        &mut self,
        queue: &mut Queue,
        data: &[u8],
        lent: Option<&(Span, RemoteRegion)>,
    ) -> Option<Result<usize>> {
        let remote = lent.map(|(_, remote)| remote.to_bytes());
        let (kind, remote) = remote.as_ref().map_or((Kind::Call, &[][..]), |remote| (Kind::CallWithMemory, remote));
        Some(self.writable(queue)?.and_then(|limit| {
            check_len(data, limit - HEADER_LEN - remote.len())?;
            let message = compose(queue, kind, 0, &[remote, data])?;
            let call = self.calls.open();
            self.unanswered.insert(call, lent.map(|(span, _)| span.clone()));
            self.messages.push_back(Outgoing { call: call as u32, ..message });
            self.send_queued(queue);
            Ok(call)
        }))
    }

    /// Gives up on a call. If it has been sent, its memory stays lent until the answer comes.
    pub(super) fn cancel(&mut self, queue: &mut Queue, call: usize) {
        let is_it = |it: &Outgoing| matches!(it.kind, Kind::Call | Kind::CallWithMemory) && it.call as usize == call;
        if self.calls.give_up(call, true)
            && let Some(at) = self.messages.iter().position(is_it)
        {
            self.messages.remove(at);
            self.unanswered.remove(&call);
            self.calls.settle(call, Err(Error::invalid("the call was withdrawn")), &mut queue.sleepers);
            self.send_queued(queue);
        }
        queue.sleepers.wake(Interest::Progress);
    }

    /// Answers a call of the peer's, with `None` if the program has not.
    pub(super) fn reply(&mut self, queue: &mut Queue, call: u32, data: Option<&[u8]>) -> Result<()> {
        queue.check_open()?;
        let (kind, data) = (if data.is_some() { Kind::Reply } else { Kind::NoReply }, data.unwrap_or_default());
        check_len(data, self.max_len(queue).expect("the peer greeted us before it called") - HEADER_LEN)?;
        self.replies.push_back(compose(queue, kind, call, &[data])?);
        self.send_queued(queue);
        Ok(())
    }

    /// The oldest message with its header, or `None` at the end, once there is either.
    pub(super) fn take(&mut self, queue: &mut Queue) -> Option<Result<Option<Buf>>> {
        match self.inbox.pop(&mut queue.buffers) {
            Ok(Some(message)) => {
                self.credits.free(message.data().len());
                self.send_queued(queue);
                Some(message.into_buf().map(Some))
            }
            Ok(None) if self.peer_is_finished => Some(Ok(None)),
            // Without the peer's word, the end may have cut something off.
            Ok(None) => queue.is_drained().then(|| Err(self.failure.clone().unwrap_or_else(|| queue.ended()))),
            Err(error) => Some(Err(error)),
        }
    }

    pub(super) fn is_greeted(&self) -> bool {
        self.peer.is_some()
    }

    pub(super) fn has_unread(&self) -> bool {
        !self.inbox.is_empty()
    }

    /// Tells the peer, after all that is queued, that nothing more will come.
    pub(in crate::cm) fn finish(&mut self, queue: &mut Queue) {
        if !std::mem::replace(&mut self.is_finished, true) && queue.is_open() {
            match compose(queue, Kind::End, 0, &[]) {
                Ok(end) => self.messages.push_back(end),
                Err(error) => queue.fail(error),
            }
            self.send_queued(queue);
        }
    }

    pub(in crate::cm) fn has_unsent(&self) -> bool {
        !self.messages.is_empty() || !self.replies.is_empty()
    }

    /// Whether the peer's device has got all the program's bytes, once that is known.
    pub(super) fn flushed(&self, queue: &Queue) -> Option<Result<()>> {
        if !self.has_unsent() && !self.has_lost_data && queue.sends.payloads == 0 {
            return Some(Ok(()));
        }
        (!queue.is_open() && queue.sends.is_empty()).then(|| Err(queue.ended()))
    }
}

fn is_payload(kind: Kind) -> bool {
    kind.uses_window() || kind == Kind::Reply
}

fn check_len(data: &[u8], limit: usize) -> Result<()> {
    match data.len() {
        len if len > limit => Err(Error::invalid(format!(
            "{len} bytes exceed the {limit} that fit in a message; lend the memory, or raise max_message at both ends"
        ))),
        _ => Ok(()),
    }
}

fn compose(queue: &mut Queue, kind: Kind, call: u32, pieces: &[&[u8]]) -> Result<Outgoing> {
    let mut buf = queue.buffers.get()?;
    buf.set_len(HEADER_LEN);
    pieces.iter().for_each(|piece| append(&mut buf, piece));
    Ok(Outgoing { kind, call, buf })
}

fn append(buf: &mut Buf, bytes: &[u8]) {
    let start = buf.len();
    buf.set_len(start + bytes.len());
    buf[start..].copy_from_slice(bytes);
}
