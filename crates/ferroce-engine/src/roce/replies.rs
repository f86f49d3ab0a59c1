//! What the responder has yet to send: responses to READs and atomics, then one ACK or NAK.

use std::collections::VecDeque;

use ferroce_provider::{Access, QpState};
use ferroce_wire::{Extra, Headers, Kind, NakCode, Opcode, Position, Syndrome, Transport};

use super::{Qp, Timer, send, send_more};
use crate::cause::{KeyFault, RequestFault};
use crate::roce::Device;
use crate::settings::frame_bytes;
use crate::{Extent, Link, Payload, Time, psn};

/// The credit count that says "this responder does not count credits".
pub(super) const NO_CREDITS: Syndrome = Syndrome::Ack { credits: 31 };

/// The most response packets in one turn, so that a long READ does not shut other QPs out.
const RESPONSES_PER_TURN: u32 = 64;

/// After how many prompt replies in a row the next is expected.
const PING_PONG_THRESHOLD: u8 = 16;

/// The acknowledgement that is yet to be sent. A later one replaces an earlier one that says less.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PendingAck {
    Ack,
    Sequence,
    NotReady,
    Refused { psn: u32, code: NakCode },
}

#[derive(Clone, Copy)]
pub(super) enum Answer {
    /// Memory, read as it is sent, and read again for a duplicate.
    Data { va: u64, rkey: u32, length: u32 },
    /// An atomic's result, which a duplicate gets in place of a second execution.
    Original(u64),
}

/// One of the last `max_dest_rd_atomic` READs and atomics: a responder resource.
struct Resource {
    kind: Kind,
    answer: Answer,
    first_psn: u32,
    msn: u32,
    packets: u32,
    /// The packet that the latest request asked for first, and the one to send next.
    start: u32,
    next: u32,
    /// Where that request ends: in packets, and in bytes from the start of the whole.
    end: u32,
    end_byte: u32,
    /// Whether it has once been sent to its end.
    served: bool,
    /// Whether it has been asked for again.
    is_repeated: bool,
}

#[derive(Default)]
pub(super) struct Replies {
    resources: VecDeque<Resource>,
    /// How many of them have packets to send.
    unsent: u8,
    pub(super) pending_ack: Option<PendingAck>,
    /// When the last message came, unless the program has posted since.
    unanswered: Option<Time>,
    prompt_replies: u8,
}

impl Replies {
    pub(super) fn reserve(&mut self, depth: u8) {
        self.resources.reserve_exact(usize::from(depth).saturating_sub(self.resources.len()));
    }

    /// Whether a resource is free for one more READ or atomic, if there are `depth`.
    #[inline]
    pub(super) fn check_depth(&self, depth: u8) -> Result<(), RequestFault> {
        // The one that would have to go, if all are taken.
        match self.resources.len().checked_sub(depth.into()).map(|oldest| self.resources.get(oldest)) {
            None | Some(Some(Resource { served: true, .. })) => Ok(()),
            _ => Err(RequestFault::Depth(depth)),
        }
    }

    pub(super) fn has_responses(&self) -> bool {
        self.unsent > 0
    }

    /// Whether there are responses to send, and none of them has been sent before.
    #[inline]
    pub(super) fn has_only_new_responses(&self) -> bool {
        self.unsent > 0 && self.resources.iter().all(|resource| resource.next == resource.end || !resource.is_repeated)
    }

    /// The first PSN of the oldest READ or atomic that is remembered.
    pub(super) fn oldest_psn(&self) -> Option<u32> {
        self.resources.front().map(|resource| resource.first_psn)
    }

    /// How many packets the responses have yet to send.
    #[inline]
    pub(super) fn unsent_packets(&self) -> u64 {
        if self.unsent == 0 { 0 } else { self.resources.iter().map(|it| u64::from(it.end - it.next)).sum() }
    }

    /// The resource that sends next, with its packet's key and address, or with an atomic's result.
    pub(super) fn next_response(&self, mtu: u32) -> Option<(usize, u32, u64)> {
        let (index, resource) = self.resources.iter().enumerate().find(|(_, resource)| resource.next < resource.end)?;
        Some(match resource.answer {
            Answer::Data { va, rkey, .. } => (index, rkey, va + u64::from(resource.next * mtu)),
            Answer::Original(original) => (index, 0, original),
        })
    }

    pub(super) fn forget_responses(&mut self) {
        if std::mem::take(&mut self.unsent) > 0 {
            self.pending_ack = None;
        }
        self.resources.clear();
    }

    /// The last PSN before `expected` that is not one of a remembered READ or atomic.
    #[inline]
    fn last_without_response(&self, mut expected: u32) -> u32 {
        for resource in self.resources.iter().rev() {
            if psn::add(resource.first_psn, resource.packets) != expected {
                break;
            }
            expected = resource.first_psn;
        }
        psn::before(expected)
    }
}

impl Qp {
    #[inline]
    pub(super) fn has_reply(&self) -> bool {
        match self.replies.unsent {
            0 => self.replies.pending_ack.is_some() && !self.timers.is_running(Timer::HeldAck),
            _ => !self.are_responses_paused(),
        }
    }

    #[inline]
    pub(super) fn queue_ack(&mut self, pending_ack: PendingAck) {
        if pending_ack != PendingAck::Ack || self.replies.pending_ack.is_none() {
            self.replies.pending_ack = Some(pending_ack);
        }
        self.release_ack();
    }

    #[inline]
    fn release_ack(&mut self) {
        self.timers.stop(Timer::HeldAck);
    }

    /// Notes what a packet that was carried out calls for.
    ///
    /// In a ping-pong, sending the ACK first would nearly double the latency. So where the program
    /// keeps replying at once, the ACK waits a moment and leaves with the reply. An ACK
    /// that was not asked for waits too, for the rest of the stream.
    #[inline]
    pub(super) fn on_executed<M>(&mut self, device: &Device<M>, headers: &Headers) {
        // Later progress overtakes these. A sequence NAK stays: the early packets are still missing.
        if matches!(self.replies.pending_ack, Some(PendingAck::NotReady | PendingAck::Refused { .. })) {
            self.replies.pending_ack = Some(PendingAck::Ack);
        }
        if !matches!(headers.opcode.kind(), Kind::Send | Kind::Write) {
            // Its response acknowledges as much.
            self.replies.pending_ack.take_if(|pending_ack| *pending_ack == PendingAck::Ack);
            return self.release_ack();
        }
        let ends = headers.opcode.position().ends();
        if ends && self.replies.unanswered.replace(device.now).is_some() {
            self.replies.prompt_replies = 0;
        }
        let expects_reply = self.replies.prompt_replies >= PING_PONG_THRESHOLD;
        let is_receive = headers.opcode.kind() == Kind::Send || headers.opcode.extra() == Extra::Immediate;
        let must_go = ends && is_receive && !device.settings.holds_acks_of_receives;
        let can_wait = ends && !must_go && (!headers.ack_request || expects_reply);
        if can_wait && self.replies.pending_ack.is_none() && !device.settings.ack_hold.is_zero() {
            self.replies.pending_ack = Some(PendingAck::Ack);
            self.timers.set(Timer::HeldAck, device.now + device.settings.ack_hold);
        } else if headers.ack_request || must_go || ends && self.replies.pending_ack.is_none() {
            self.queue_ack(PendingAck::Ack);
        }
    }

    #[inline]
    pub(super) fn on_post<M>(&mut self, device: &Device<M>) {
        if let Some(came) = self.replies.unanswered.take() {
            let prompt = device.now - came < device.settings.ack_hold;
            self.replies.prompt_replies = if prompt { self.replies.prompt_replies.saturating_add(1) } else { 0 };
        }
    }

    pub(super) fn on_no_reply(&mut self) {
        self.replies.prompt_replies = 0;
    }

    #[inline]
    pub(super) fn answer(&mut self, request: &Headers, packets: u32, answer: Answer) {
        let replies = &mut self.replies;
        replies.reserve(self.verbs.attr().max_dest_rd_atomic.unwrap_or(0));
        while replies.resources.len() >= self.verbs.attr().max_dest_rd_atomic.unwrap_or(0).into()
            && let Some(old) = replies.resources.pop_front()
        {
            replies.unsent -= u8::from(old.next < old.end);
        }
        let (kind, first_psn, msn) = (request.opcode.kind(), request.psn, psn::add(self.responder.msn, 1));
        replies.resources.push_back(Resource {
            kind,
            answer,
            first_psn,
            msn,
            packets,
            start: 0,
            next: 0,
            end: packets,
            end_byte: u32::MAX,
            served: false,
            is_repeated: false,
        });
        replies.unsent += 1;
    }

    /// Answers a duplicate READ or atomic again. One that is no longer known is too old to matter.
    pub(super) fn replay<M>(&mut self, device: &mut Device<M>, request: &Headers) {
        self.end_tracking(device);
        for resource in self.replies.resources.iter_mut().rev() {
            let packet = psn::distance(resource.first_psn, request.psn) as u32;
            if packet < resource.packets && resource.kind == request.opcode.kind() {
                if let Some(path) = self.path.filter(|_| resource.packets - packet > 1) {
                    device.paths.history_mut(path).on_replay(device.now, packet <= resource.start);
                }
                resource.is_repeated = true;
                self.replies.unsent += u8::from(resource.next == resource.end);
                (resource.start, resource.next) = (packet, packet);
                // It may ask for less than the rest.
                if resource.kind == Kind::ReadRequest {
                    let mtu = self.verbs.mtu;
                    resource.end = resource.packets.min(packet + psn::packets(request.dma_len, mtu));
                    resource.end_byte = (packet * mtu).saturating_add(request.dma_len);
                }
                return;
            }
        }
    }

    pub(super) fn send_replies<M>(&mut self, device: &mut Device<M>, link: &mut impl Link) {
        if self.is_multipath() {
            return self.spray_replies(device, link);
        }
        let mut left = RESPONSES_PER_TURN;
        while left > 0 && self.replies.unsent > 0 && link.has_room() && !self.are_responses_paused() {
            let Some(index) = self.replies.resources.iter().position(|resource| resource.next < resource.end) else {
                break;
            };
            let before = self.verbs.counters.sent_bytes;
            match self.send_response(device, link, index, if self.control.is_some() { 1 } else { left }) {
                Ok(sent) => {
                    // A run of middle packets ends a batch, and so the turn.
                    left = if sent > 1 && !device.settings.hardware { 0 } else { left - sent };
                    self.on_response_sent(
                        device.now,
                        frame_bytes(sent.into(), self.verbs.counters.sent_bytes - before),
                    );
                }
                Err(fault) => self.abandon_response(device, index, fault),
            }
        }
        if !self.timers.is_running(Timer::HeldAck) {
            self.flush_ack(link);
        }
    }

    /// Sends the next packet of a response, or up to `most` from its middle, and returns how many.
    #[inline]
    pub(super) fn send_response<M>(
        &mut self,
        device: &Device<M>,
        link: &mut impl Link,
        index: usize,
        most: u32,
    ) -> Result<u32, KeyFault> {
        let (Some(peer), resource) = (&self.verbs.peer, &mut self.replies.resources[index]) else { return Ok(most) };
        let last = resource.next + 1 == resource.end;
        let mut headers =
            Headers::new(Opcode::RC_ATOMIC_ACKNOWLEDGE, peer.qp_num, psn::add(resource.first_psn, resource.next));
        (headers.syndrome, headers.msn) = (NO_CREDITS, resource.msn);
        let (counters, mtu) = (&mut self.verbs.counters, self.verbs.mtu);
        let (rkey, va, len, alike) = match resource.answer {
            Answer::Original(original) => {
                headers.original = original;
                (0, 0, 0, 0)
            }
            Answer::Data { va, rkey, length } => {
                let position = Position::new(resource.next == resource.start, last);
                let opcode = Opcode::new(Transport::Rc, Kind::ReadResponse, position, Extra::None);
                headers.opcode = opcode.expect("RC has a READ response for every position");
                let offset = resource.next * mtu;
                let alike =
                    if position == Position::Middle { (most - 1).min(resource.end - 2 - resource.next) } else { 0 };
                (rkey, va + u64::from(offset), (length.min(resource.end_byte) - offset).min(mtu), alike)
            }
        };
        let mut send_from = |addr: u64| {
            let extent = (len > 0).then_some(Extent { addr, len });
            send(link, counters, &peer.route, &headers, Payload::Memory(extent.as_slice()))?;
            let more = Extent { addr: addr + u64::from(len), len: alike * len };
            Ok(1 + if alike > 0 { send_more(link, counters, &peer.route, &headers, more, mtu) } else { 0 })
        };
        let sent = match len {
            0 => send_from(0).map_err(|_| KeyFault::Unmapped)?,
            _ => self.verbs.accessor.remote(
                &device.core.keys,
                (rkey, va, len + alike * len),
                Access::REMOTE_READ,
                send_from,
            )?,
        };

        if resource.served {
            self.verbs.counters.others().retransmitted_pkts += u64::from(sent);
        }
        resource.next += sent;
        resource.served |= resource.next == resource.packets;
        self.replies.unsent -= u8::from(last);
        Ok(sent)
    }

    /// The memory of a READ went away before its response was sent.
    #[cold]
    pub(super) fn abandon_response<M>(&mut self, device: &mut Device<M>, index: usize, fault: KeyFault) {
        let resource = &mut self.replies.resources[index];
        let psn = psn::add(resource.first_psn, resource.next);
        if resource.served {
            // The duplicate may be a stray, long after the READ completed: that must not end the QP.
            resource.next = resource.end;
            self.replies.unsent -= 1;
            if self.replies.pending_ack.is_none() {
                self.queue_ack(PendingAck::Refused { psn, code: NakCode::RemoteAccess });
            }
            return;
        }
        self.replies.resources.truncate(index);
        self.replies.unsent = 0;
        if self.verbs.state() == QpState::Error {
            self.queue_ack(PendingAck::Refused { psn, code: NakCode::RemoteAccess });
        } else {
            self.fail_request(device, psn, RequestFault::Access(fault));
        }
    }

    /// Sends the pending ACK, unless responses must go first: it would imply that they were lost.
    #[inline(always)]
    pub(crate) fn flush_ack(&mut self, link: &mut impl Link) {
        if self.replies.pending_ack.is_some() {
            self.send_pending_ack(link);
        }
    }

    #[inline]
    pub(super) fn ack_headers(&self, pending_ack: PendingAck) -> Option<Headers> {
        let expected = self.verbs.expected;
        let (psn, syndrome) = match pending_ack {
            PendingAck::Ack => (psn::before(expected), NO_CREDITS),
            PendingAck::Sequence => (expected, Syndrome::Nak(NakCode::PsnSequence)),
            PendingAck::NotReady => {
                (expected, Syndrome::RnrNak { timer: self.verbs.attr().min_rnr_timer.unwrap_or(0) })
            }
            PendingAck::Refused { psn, code } => (psn, Syndrome::Nak(code)),
        };
        let headers = Headers::new(Opcode::RC_ACKNOWLEDGE, self.verbs.peer.as_ref()?.qp_num, psn);
        Some(Headers { syndrome, msn: self.responder.msn, ..headers })
    }

    fn send_pending_ack(&mut self, link: &mut impl Link) {
        if self.is_multipath() {
            return self.spray_pending_ack(link);
        }
        if self.replies.unsent > 0 || !link.has_room() {
            return;
        }
        self.release_ack();
        let Some(pending_ack) = self.replies.pending_ack.take() else { return };
        let Some(mut headers) = self.ack_headers(pending_ack) else { return };
        if self.control.is_some() && self.send_report(link, pending_ack, headers) {
            return;
        }
        if pending_ack == PendingAck::Ack {
            // Soft-RoCE takes an ACK with a READ's own PSN for its completion, though the response was lost.
            headers.psn = self.replies.last_without_response(self.verbs.expected);
        }
        if let Some(peer) = &self.verbs.peer {
            // With no payload there is nothing that could fault.
            let _ = send(link, &mut self.verbs.counters, &peer.route, &headers, Payload::EMPTY);
        }
    }
}
