//! The requester: turns the send queue into packets.

use ferroce_provider::{QpState, SendFlags, SendOp};
use ferroce_wire::{Headers, Position};

use super::batching::batch_packets;
use super::path::Standing;
use super::{Device, Qp, Timer, path, send_more};
use crate::cause::{KeyFault, SendFault};
use crate::verbs::{Extents, SendWqe};
use crate::{Link, Memory, Payload, Route, Time, psn};

/// With this many requests unacknowledged, an ACK is near, and small requests wait for it.
pub(super) const BATCH_BEHIND: u64 = 4;

/// The most small requests that wait so.
const BATCH: u64 = 32;

/// How freely packets may be sent.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Pace {
    #[default]
    Open,
    /// The peer is silent or not ready: one packet finds out whether it still is.
    OnePacket,
    /// Nothing, until an ACK or a timer.
    Waiting,
}

/// The state of the sending side, which the completer shares.
///
/// PSNs here are 64 bits wide, and `unacked <= next <= highest`. Going back N is just
/// setting `next` to `unacked`.
#[derive(Default)]
pub(super) struct Requester {
    /// The oldest PSN that is not acknowledged.
    pub(super) unacked: u64,
    /// The PSN to send next, and the request that it belongs to.
    pub(super) next: u64,
    pub(super) cursor: u64,
    /// The first PSN that has never been sent.
    pub(super) highest: u64,

    pub(super) pace: Pace,
    /// READ requests and atomics between `unacked` and `next`.
    pub(super) reads: u8,
    /// What this QP holds of its path's window.
    pub(super) charged: u32,
    pub(super) standing: Standing,
    /// Its path's count of silences when its peer last answered.
    pub(super) silences: u8,
    /// How much of a window it has sent since it last asked for an ACK.
    pub(super) unrequested: u32,
    /// A PSN whose ACK will measure the round trip, and when it was sent.
    pub(super) timed: Option<(u64, Time)>,

    /// Retries, RNR retries and probes since the last progress.
    pub(super) retries: u8,
    pub(super) rnr_retries: u8,
    pub(super) probes: u8,
    /// Whether a loss at `unacked` has been acted on, so that further signs of it mean nothing.
    pub(super) recovering: bool,
    /// Tail probes since the last progress, whether there ever was one, and whether one is yet to be sent.
    pub(super) tail_probes: u8,
    pub(super) has_probed: bool,
    pub(super) is_tail_probe_due: bool,
    /// Whether any packet in flight was sent again, and how many in a row have arrived only that way.
    pub(super) has_gone_back: bool,
    pub(super) lost_batches: u8,
}

impl Requester {
    pub(super) fn starting_at(psn: u64, request: u64) -> Self {
        Self { unacked: psn, next: psn, highest: psn, cursor: request, ..Self::default() }
    }
}

/// What each PSN of a request takes of a window, in whichever direction its data goes.
#[inline]
pub(super) fn packet_cost(wqe: &SendWqe, mtu: u32) -> u32 {
    path::cost(wqe.length.min(mtu.into()) as u32)
}

impl Qp {
    /// Ends a batch of posts, and tells whether the requester should start on it now.
    ///
    /// A system call costs far more than a small packet. So, as in Nagle's algorithm, small
    /// requests behind unacknowledged ones wait for the next ACK, and then leave as one GSO batch.
    #[inline]
    pub(crate) fn ring_doorbell<M>(&mut self, device: &Device<M>) -> bool {
        self.on_post(device);
        let (requester, sq) = (&self.requester, &self.verbs.sq);
        let fills_batch = || {
            let (last, waiting) = (&sq[sq.tail - 1], self.verbs.posted() - requester.next);
            let room = batch_packets(last, self.verbs.mtu);
            last.packets == 0 || sq.tail - requester.cursor >= BATCH || waiting + u64::from(last.packets) > room.into()
        };
        requester.cursor.saturating_sub(sq.head) < BATCH_BEHIND
            || requester.pace != Pace::Open
            || fills_batch()
            || device.settings.hardware
    }

    /// Whether only the path's window can keep the next packet back.
    #[inline(always)]
    pub(super) fn may_send(&self) -> bool {
        self.requester.cursor < self.verbs.sq.tail.min(self.limit) && self.may_send_posted()
    }

    fn may_send_posted(&self) -> bool {
        self.has_request() && self.control.as_ref().is_none_or(|control| self.is_permitted(control))
    }

    /// Whether only a window or a rate can keep the next packet back.
    #[inline]
    pub(super) fn has_request(&self) -> bool {
        let requester = &self.requester;
        let is_under_way = requester.reads > 0
            && requester.cursor < self.verbs.sq.begun
            && requester.next > self.verbs.sq[requester.cursor].first_psn;
        requester.cursor < self.limit
            && requester.pace != Pace::Waiting
            && self.verbs.may_send(requester.cursor, is_under_way, requester.reads)
    }

    /// Whether one packet should find out if the peer is there. QPs often lose their peers together, and a whole
    /// turn of each would close the window time and again.
    #[inline]
    pub(super) fn is_suspect<M>(&self, device: &Device<M>, path: usize) -> bool {
        let requester = &self.requester;
        requester.silences != device.paths.silences(path)
            && requester.next == requester.unacked
            && device.paths.is_contended(path)
            && self.verbs.posted() > requester.next + 1
    }

    pub(super) fn send_requests<M: Memory>(&mut self, device: &mut Device<M>, link: &mut impl Link, allowance: u32) {
        let was_idle = self.requester.next == self.requester.unacked;
        let mut spent = 0;
        while spent < allowance && link.has_room() && self.may_send() {
            let index = self.requester.cursor;
            let sent = match self.control {
                None => self.send_next(device, link, allowance - spent, false),
                Some(_) => self.send_controlled(device, link, allowance - spent),
            };
            match sent {
                Ok(cost) => spent += cost,
                Err(fault) => self.verbs.doom(index, fault),
            }
            if !self.verbs.is_reliable() {
                self.requester.unacked = self.requester.next;
            }
            let is_finished = self.requester.cursor == index + 1 && self.requester.unacked == self.requester.next;
            if is_finished || self.verbs.has_doomed() {
                self.retire(device);
            }
        }
        self.verbs.highest = self.verbs.highest.max(self.requester.highest);
        if let Some(path) = self.path {
            let spent = if self.verbs.can_send() { spent } else { 0 };
            self.requester.charged += spent;
            device.paths.charge(path, self.requester.standing, spent);
            if was_idle && spent > 0 {
                self.restart_timers(device);
            } else if spent > 0 && !self.timers.is_running(Timer::Stall) {
                self.start_stall_timer(device);
            }
            if spent < allowance && self.may_send() && self.requester.standing == Standing::Answered {
                self.in_paced_line = true;
                device.paths.resume_later(path, self.verbs.index(), allowance - spent);
            }
            self.ask_for_missing_ack(device);
        }
    }

    /// Sends a packet again if the one that was to ask for the ACK will not be sent after all.
    /// Some responders acknowledge only when asked.
    #[inline]
    pub(super) fn ask_for_missing_ack<M>(&mut self, device: &mut Device<M>) {
        let requester = &self.requester;
        if requester.unrequested > 0 && requester.next > requester.unacked && !self.has_request() {
            self.rewind(device, Pace::OnePacket);
        }
    }

    /// Sends one packet, or does one local operation, and returns its share of the window.
    #[inline]
    pub(super) fn send_next<M: Memory>(
        &mut self,
        device: &mut Device<M>,
        link: &mut impl Link,
        left: u32,
        must_ask: bool,
    ) -> Result<u32, SendFault> {
        let index = self.requester.cursor;
        self.verbs.begin(&device.core, index)?;
        let (wqe, mtu) = (&self.verbs.sq[index], self.verbs.mtu);
        if wqe.packets == 0 {
            self.requester.cursor += 1;
            return Ok(0);
        }

        let (packet, is_read) = ((self.requester.next - wqe.first_psn) as u32, matches!(wqe.op, SendOp::Read(_)));
        let psns = if is_read { self.read_part_end(device, wqe, packet) - packet } else { 1 };
        let (cost, last) = (psns * packet_cost(wqe, mtu), packet + psns == wqe.packets);
        let ((offset, len), awaits_response) = (wqe.span(packet, psns, mtu), wqe.awaits_response());
        let mut headers = self.verbs.headers(index, Position::new(packet == 0, last))?;
        headers.psn = psn::on_wire(self.requester.next);
        if is_read {
            (headers.va, headers.dma_len) = (headers.va.saturating_add(offset.into()), len);
        }
        let route = match &self.verbs.peer {
            Some(peer) => {
                headers.dest_qp = peer.qp_num;
                peer.route
            }
            None => {
                headers.src_qp = self.verbs.qp_num;
                let (&route, dest_qp, qkey) = self.verbs.destination(&device.core, index)?;
                (headers.dest_qp, headers.qkey) = (dest_qp, qkey);
                device.with_source_port(route, headers.src_qp, headers.src_qp)
            }
        };
        headers.ack_request = must_ask || self.needs_ack(device, cost, last, cost >= left);

        let mut extents = Extents::new();
        if !awaits_response && self.verbs.inline_data(index).is_none() {
            self.verbs.each_source(&device.core, index, (offset, len), |extent, _| {
                extents.push(extent);
                Ok(())
            })?;
        }
        let payload = match (&self.verbs.sq[index].op, self.verbs.inline_data(index)) {
            (SendOp::AtomicWrite(_, bytes), _) => Payload::Bytes(bytes),
            (_, Some(data)) => Payload::Bytes(&data[offset as usize..][..len as usize]),
            _ => Payload::Memory(&extents),
        };
        let bytes = payload.size() as u64;
        link.send(&route, &headers, payload).map_err(|_| SendFault::Buffer(KeyFault::Unmapped))?;
        self.verbs.counters.sent_pkts += 1;
        self.verbs.counters.sent_bytes += bytes;

        let requester = &mut self.requester;
        if requester.next < requester.highest {
            self.verbs.counters.others().retransmitted_pkts += 1;
        } else if headers.ack_request && requester.timed.is_none() {
            requester.timed = Some((requester.next, device.now));
        }
        requester.unrequested = if headers.ack_request { 0 } else { requester.unrequested.saturating_add(cost) };
        requester.next += u64::from(psns);
        requester.highest = requester.highest.max(requester.next);
        requester.cursor += u64::from(last);
        requester.reads += u8::from(awaits_response);
        if requester.pace == Pace::OnePacket {
            requester.pace = Pace::Waiting;
        }
        if headers.opcode.position() == Position::Middle
            && !headers.ack_request
            && left > cost
            && self.control.is_none()
        {
            // The last packet of the turn is left out, as it may have to ask for an ACK.
            return Ok(cost + self.send_middle(device, link, &route, &headers, (left - cost - 1) / cost));
        }
        Ok(cost)
    }

    /// Follows a middle packet with up to `most` others, if they lie in one piece, and returns their share of the window.
    #[inline]
    fn send_middle<M>(
        &mut self,
        device: &Device<M>,
        link: &mut impl Link,
        route: &Route,
        headers: &Headers,
        most: u32,
    ) -> u32 {
        let (requester, mtu) = (&mut self.requester, self.verbs.mtu);
        let wqe = &self.verbs.sq[requester.cursor];
        let packet = (requester.next - wqe.first_psn) as u32;
        let span = wqe.span(packet, most.min(wqe.packets - 1 - packet), mtu);
        let mut first = None;
        // Inline data has no extents, and a fault is left for the next packet to meet.
        let checked = self.verbs.each_source(&device.core, requester.cursor, span, |extent, _| {
            first.get_or_insert(extent);
            Ok(())
        });
        let (Ok(()), Some(memory)) = (checked, first) else { return 0 };

        let taken = send_more(link, &mut self.verbs.counters, route, headers, memory, mtu);
        let cost = taken * path::cost(mtu);
        if requester.next < requester.highest {
            self.verbs.counters.others().retransmitted_pkts += (requester.highest - requester.next).min(taken.into());
        }
        requester.unrequested = requester.unrequested.saturating_add(cost);
        requester.next += u64::from(taken);
        requester.highest = requester.highest.max(requester.next);
        cost
    }

    /// Whether the next packet asks for an ACK, given whether it ends its request or the QP's turn.
    ///
    /// An ACK costs each side a system call, so a steady stream asks only a few times per window.
    #[inline]
    fn needs_ack<M>(&self, device: &Device<M>, cost: u32, ends_request: bool, ends_turn: bool) -> bool {
        let (Some(path), requester) = (self.path, &self.requester) else { return false };
        if requester.pace != Pace::Open || self.verbs.sq[requester.cursor].awaits_response() {
            return true;
        }
        if let Some(every) = device.settings.ack_every {
            let is_due = ends_request || requester.unrequested / path::cost(self.verbs.mtu) + 1 >= every;
            // On sockets the shared window may close before the count is reached.
            if is_due || device.settings.hardware {
                return is_due;
            }
        }
        let more_follows = || {
            let next = requester.cursor + 1;
            let is_plain =
                |wqe: &SendWqe| wqe.packets > 0 && !wqe.awaits_response() && !wqe.flags.contains(SendFlags::FENCE);
            !ends_request
                || next < self.verbs.sq.tail.min(self.limit)
                    && self.verbs.state() == QpState::Rts
                    && is_plain(&self.verbs.sq[next])
        };
        (ends_request || ends_turn)
            && (requester.unrequested.saturating_add(cost) >= device.paths.ack_interval(path) || !more_follows())
    }

    /// The packet after the last one that a READ request for `packet` covers. The parts are fixed,
    /// since the responder takes a repeated request only within the bounds of the first.
    #[inline]
    pub(super) fn read_part_end<M>(&self, device: &Device<M>, wqe: &SendWqe, packet: u32) -> u32 {
        (packet + 1).next_multiple_of(device.paths.read_packets(self.verbs.mtu)).min(wqe.packets)
    }
}
