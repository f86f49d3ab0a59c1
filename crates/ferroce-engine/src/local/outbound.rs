//! The requester's end of a lane.

use std::sync::Arc;

use ferroce_provider::SendOp;
use ferroce_sync::atomic::Ordering::Release;
use ferroce_wire::{Kind, Opcode, Position};

use super::end::{End, Pollers, Wait};
use super::endpoint::Quota;
use super::layout::{Closed, Greeting, Status, WITHDRAWN, interest};
use super::stream::{Header, Next, PIECE, Reader, Writer, is_within};
use super::{Endpoint, Lane, LaneId};
use crate::cause::SendFault;
use crate::memory::Source;
use crate::verbs::{Core, Qp, RNR_FOR_EVER};
use crate::{Memory, psn};

/// Why a lane can no longer be used.
#[derive(Clone, Copy)]
pub(super) enum Trouble {
    Closed(Closed),
    /// The oldest request has failed at this end.
    Failed(SendFault),
}

pub(super) struct Outbound {
    pub(super) end: End,
    pub(super) requests: Writer,
    responses: Reader,
    /// The status that was last dealt with.
    pub(super) status: Status,
    /// The request to send next, how much of it has been sent, and whether that waits for room.
    pub(super) cursor: u64,
    offset: u32,
    is_full: bool,
    /// How many READs and atomics are outstanding, and how much of the oldest one's response has come.
    reads: u8,
    received: u32,
    /// Whether the responder has said that it has no receive, and has got no further since.
    is_stalled: bool,
    /// How many entries had been published when its [idleness](Self::count_idleness) was last counted.
    published_before: u32,
    idleness: u16,
    /// The QP's, as of the last [`send`](Self::send), which follows every change of the QP.
    pub(super) rnr_retry: u8,
}

impl Outbound {
    /// Opens a lane, for the requests from `cursor` on.
    pub(super) fn open(endpoint: Arc<Endpoint>, lane: Lane, id: LaneId, greeting: &Greeting, cursor: u64) -> Box<Self> {
        let (requests, responses) = (Writer::new(&endpoint, &lane), Reader::new(&endpoint, &lane));
        Writer::empty_both(&endpoint, &lane);
        lane.greet(greeting);
        Box::new(Self {
            end: End::new(endpoint, lane, id),
            requests,
            responses,
            status: Status::NEW,
            cursor,
            offset: 0,
            is_full: false,
            reads: 0,
            received: 0,
            is_stalled: false,
            published_before: 0,
            idleness: 0,
            rnr_retry: 0,
        })
    }

    /// Leaves the lane. The responder carries out no more of a reliable one's entries.
    pub(super) fn close(mut self, pollers: &Pollers) {
        let End { endpoint, lane, .. } = &self.end;
        lane.control().store(WITHDRAWN | u64::from(self.responses.consumed), Release);
        endpoint.leave(lane, self.requests.finish(), None);
        if lane.status().is_open() {
            endpoint.notify(lane);
        }
        self.end.unwatch(pollers);
    }

    /// Whether the lane holds all of the QP's requests, and the responder could go on with them.
    pub(super) fn is_in_flight(&self, qp: &Qp) -> bool {
        qp.is_reliable() && qp.sq.head < self.cursor && !self.is_full && !self.is_stalled
    }

    /// For how many calls in a row a reliable QP has sent nothing, and had nothing outstanding.
    pub(super) fn count_idleness(&mut self, qp: &Qp) -> u16 {
        let published = self.requests.published;
        let is_idle = std::mem::replace(&mut self.published_before, published) == published
            && qp.is_reliable()
            && qp.sq.head == qp.sq.tail
            && !self.end.is_watched();
        self.idleness = if is_idle { self.idleness.saturating_add(1) } else { 0 };
        self.idleness
    }

    #[inline(always)]
    pub(super) fn has_more(&self, qp: &Qp) -> bool {
        self.cursor < qp.sq.tail
    }

    /// Sends as much of a connected QP's requests as there is room for.
    #[inline(always)]
    pub(super) fn send<M: Memory>(&mut self, qp: &mut Qp, core: &Core<M>) {
        let (published, mut is_stale) = (self.requests.published, true);
        (self.is_full, self.rnr_retry) = (false, qp.attr().rnr_retry.unwrap_or(0));
        while !self.is_full && qp.may_send(self.cursor, self.offset > 0, self.reads) {
            if let Err(fault) = self.send_piece(qp, core, &mut is_stale) {
                self.fail(qp, core, fault);
            }
        }
        self.end_turn(published);
    }

    /// Sends the oldest request of a UD QP, which has begun. If the lane is full, that is dropped.
    #[inline]
    pub(super) fn send_datagram<M: Memory>(&mut self, qp: &mut Qp, core: &Core<M>, qkey: u32) -> Result<(), SendFault> {
        let (index, published) = (qp.sq.head, self.requests.published);
        let (headers, len) = (qp.headers(index, Position::Only)?, qp.sq[index].length as u32);
        if self.requests.fits(len) || self.make_room(len, Quota::DATAGRAMS, &mut true) {
            self.copy(qp, core, index, (0, len)).inspect_err(|_| self.requests.discard())?;
            let (opcode, is_solicited, imm_or_rkey) = (headers.opcode.byte(), headers.solicited, headers.imm_or_rkey);
            let header = Header { opcode, is_solicited, len, total: len, imm_or_rkey, key: qkey, ..Header::default() };
            self.requests.publish(&header);
            qp.counters.sent_pkts += 1;
            qp.counters.sent_bytes += u64::from(len);
        } else {
            qp.counters.others().dropped_pkts += 1;
        }
        self.end_turn(published);
        qp.highest = qp.sq[index].end_psn();
        qp.retire(core, qp.highest);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn end_turn(&mut self, published: u32) {
        let End { endpoint, lane, .. } = &self.end;
        if !self.end.is_watched() && self.requests.blocks() > 0 && !self.is_full {
            self.requests.leave_block(endpoint, lane);
            self.requests.give_back(endpoint);
        }
        if self.requests.published != published {
            endpoint.notify_if(lane, interest::REQUEST);
        }
    }

    #[cold]
    fn fail<M>(&mut self, qp: &mut Qp, core: &Core<M>, fault: SendFault) {
        self.requests.discard();
        qp.doom(self.cursor, fault);
        qp.retire(core, qp.unacked());
    }

    /// The reader's count is fetched only while it `is_stale`, so that one turn has an end.
    #[inline(never)]
    fn make_room(&mut self, len: u32, quota: Quota, is_stale: &mut bool) -> bool {
        let End { endpoint, lane, .. } = &self.end;
        if std::mem::take(is_stale) {
            // A count that cannot be true is dealt with as the lane is next served.
            self.requests.set_consumed(lane.status().consumed());
        }
        self.requests.make_room(endpoint, lane, len, quota, self.end.is_watched())
    }

    #[inline(always)]
    fn send_piece<M: Memory>(&mut self, qp: &mut Qp, core: &Core<M>, is_stale: &mut bool) -> Result<(), SendFault> {
        let (index, offset) = (self.cursor, self.offset);
        qp.begin(core, index)?;
        let wqe = &qp.sq[index];
        if wqe.packets == 0 {
            (self.cursor, qp.sq[index].last_entry) = (index + 1, self.requests.published);
            qp.retire(core, qp.unacked());
            return Ok(());
        }
        let (awaits_response, end_psn, left) = (wqe.awaits_response(), wqe.end_psn(), wqe.length as u32 - offset);
        let is_last = awaits_response || left <= PIECE;
        let headers = qp.headers(index, Position::new(offset == 0, is_last))?;
        let len = match headers.opcode.kind() {
            Kind::Send | Kind::Write => left.min(PIECE),
            Kind::ReadRequest => 0,
            Kind::AtomicWrite => 8,
            _ => 16,
        };
        if !self.requests.fits(len) && !self.make_room(len, Quota::CONNECTION, is_stale) {
            self.is_full = true;
            return Ok(());
        }
        if !awaits_response {
            self.copy(qp, core, index, (offset, len))?;
            qp.counters.sent_bytes += u64::from(len);
        } else if let SendOp::AtomicWrite(_, bytes) = &wqe.op {
            self.requests.payload(len).fill(bytes);
        } else if len > 0 {
            self.requests.payload(len).fill([headers.swap_add, headers.compare].map(u64::to_ne_bytes).as_flattened());
        }
        self.requests.publish(&Header {
            opcode: headers.opcode.byte(),
            is_solicited: headers.solicited,
            is_streaming: false,
            rnr_retry: self.rnr_retry,
            reads: self.reads,
            len,
            total: headers.dma_len,
            imm_or_rkey: headers.imm_or_rkey,
            key: headers.rkey,
            va: headers.va,
        });
        qp.counters.sent_pkts += u64::from(psn::packets(len, qp.mtu));
        qp.highest = end_psn;
        if !is_last {
            self.offset += len;
            // A responder that sleeps can start on this piece while the next is copied. In a stream it is awake, and
            // the fence would wait for the copy to leave this core.
            if offset == 0 && index == qp.sq.head {
                self.end.endpoint.notify_if(&self.end.lane, interest::REQUEST);
            }
            return Ok(());
        }
        (self.cursor, self.offset, self.reads) = (index + 1, 0, self.reads + u8::from(awaits_response));
        if qp.is_reliable() {
            qp.sq[index].last_entry = self.requests.published;
        } else {
            qp.retire(core, end_psn);
        }
        Ok(())
    }

    /// Copies a range of a request's data to where the next entry will have it.
    #[inline(always)]
    fn copy<M: Memory>(
        &self,
        qp: &mut Qp,
        core: &Core<M>,
        index: u64,
        (offset, len): (u32, u32),
    ) -> Result<(), SendFault> {
        let payload = self.requests.payload(len);
        match qp.inline_data(index) {
            Some(data) => payload.fill(&data[offset as usize..][..len as usize]),
            None => qp.each_source(core, index, (offset, len), move |extent, at| {
                core.memory.read_to_lane(extent.addr, payload.part(at, extent.len as usize))
            })?,
        }
        Ok(())
    }

    /// As [`collect`](Self::collect), where the only news is an ACK and nothing waits for it but completions.
    #[inline(always)]
    pub(super) fn collect_short(&mut self, qp: &mut Qp) -> bool {
        let status = self.end.lane.status();
        let is_plain = (status.0 ^ self.status.0) >> 32 == 0 && self.reads == 0 && self.cursor == qp.sq.tail;
        let is_done = is_plain
            && self.requests.set_consumed(status.consumed())
            && qp.retire_short(|wqe| is_within(wqe.last_entry, status.consumed()));
        if is_done {
            (self.end.is_active, self.is_stalled, self.status) = (true, false, status);
            qp.counters.rcvd_pkts += 1;
        }
        is_done
    }

    /// Takes the responder's news, and completes the requests that it finishes.
    #[inline(always)]
    pub(super) fn collect<M: Memory>(&mut self, qp: &mut Qp, core: &Core<M>) -> Result<(), Trouble> {
        let status = self.end.lane.status();
        if status == self.status {
            return Ok(());
        }
        if !self.requests.set_consumed(status.consumed()) {
            return Err(Trouble::Closed(Closed::Unusable));
        }
        (self.end.is_active, self.is_stalled) = (true, false);
        qp.counters.rcvd_pkts += u64::from(qp.is_reliable() && status.acknowledges_since(self.status));
        let (mut index, mut unacked, mut outcome) = (qp.sq.head, qp.unacked(), Ok(true));
        while index < self.cursor && qp.is_reliable() {
            let wqe = &qp.sq[index];
            let end_psn = wqe.end_psn();
            if wqe.awaits_response() {
                outcome = self.take_response(qp, core, index, status);
                if !matches!(outcome, Ok(true)) {
                    break;
                }
            } else if !is_within(wqe.last_entry, status.consumed()) {
                break;
            }
            (index, unacked) = (index + 1, end_psn);
        }
        if index > qp.sq.head {
            qp.retire(core, unacked);
        }
        let rnr_naks = status.rnr_naks().wrapping_sub(std::mem::replace(&mut self.status, status).rnr_naks());
        if rnr_naks > 0 {
            self.on_rnr_naks(qp, core, rnr_naks);
        }
        outcome?;
        if status.is_open() { Ok(()) } else { Err(Trouble::Closed(status.closed().unwrap_or(Closed::Unusable))) }
    }

    #[cold]
    fn on_rnr_naks<M>(&mut self, qp: &mut Qp, core: &Core<M>, naks: u8) {
        qp.counters.others().rcvd_rnr_err += u64::from(naks);
        self.is_stalled = qp.sq.head < self.cursor;
        if qp.sq.head < qp.sq.tail && qp.attr().rnr_retry == Some(RNR_FOR_EVER) {
            qp.note_endless_rnr(core);
        }
    }

    /// Places what `status` says has come of a request's response, and tells whether that was all of it.
    #[inline(never)]
    fn take_response<M: Memory>(
        &mut self,
        qp: &mut Qp,
        core: &Core<M>,
        index: u64,
        status: Status,
    ) -> Result<bool, Trouble> {
        let (End { endpoint, lane, .. }, length) = (&self.end, qp.sq[index].length as u32);
        while status.responses().wrapping_sub(self.responses.consumed as u16).cast_signed() > 0 {
            let piece = match self.responses.peek() {
                Next::Nothing => None,
                Next::Entry(header, payload) if Opcode::from_byte(header.opcode).is_some() => Some(payload),
                _ => return Err(Trouble::Closed(Closed::Unusable)),
            };
            if let Some(payload) = piece {
                let len = payload.len() as u32;
                if len != (length - self.received).min(PIECE) {
                    return Err(Trouble::Closed(Closed::Unusable));
                }
                qp.place_response(core, index, self.received, payload).map_err(Trouble::Failed)?;
                self.responses.consume(len);
                self.received += len;
                qp.counters.rcvd_pkts += u64::from(psn::packets(len, qp.mtu));
                qp.counters.rcvd_bytes += if matches!(qp.sq[index].op, SendOp::Read(_)) { len.into() } else { 0 };
            }
            lane.control().store(self.responses.consumed.into(), Release);
            endpoint.notify_if(lane, interest::ROOM);
            if piece.is_none() {
                break;
            } else if self.received == length {
                (self.received, self.reads) = (0, self.reads - 1);
                return Ok(true);
            }
        }
        Ok(false)
    }

    #[inline(always)]
    pub(super) fn wait(&self, qp: &Qp) -> Wait {
        // An unreliable lane's status matters only for its blocks, and when it is closed.
        let wants_status = qp.is_reliable() || self.is_full || self.requests.blocks() > 0;
        Wait {
            word: self.end.lane.status_word(),
            seen: self.status.0,
            interest: if wants_status { interest::STATUS } else { 0 },
        }
    }

    /// Whether an unreliable lane has to [wait](Self::wait) at all.
    #[inline(always)]
    pub(super) fn holds_anything(&self) -> bool {
        self.is_full || self.requests.blocks() > 0
    }

    /// Starts again at the oldest request, after the core has flushed those of an unreliable QP.
    pub(super) fn restart(&mut self, qp: &Qp) {
        (self.cursor, self.offset, self.is_full) = (qp.sq.head, 0, false);
    }

    /// Gives back what an idle lane need not hold.
    pub(super) fn shrink(&mut self) {
        self.end_turn(self.requests.published);
    }

    /// How many entries the responder has not taken.
    pub(super) fn unread(&self) -> u32 {
        self.requests.published.wrapping_sub(self.requests.consumed)
    }
}
