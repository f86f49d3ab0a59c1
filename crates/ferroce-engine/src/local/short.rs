//! How an RC lane carries the core's [short requests](crate::verbs::ShortRequest). Their entries are like any other.

use ferroce_provider::{Remote, SendFlags};
use ferroce_sync::atomic::Ordering::Acquire;

use super::inbound::Inbound;
use super::outbound::Outbound;
use super::stream::{Header, SHORTEST};
use crate::Memory;
use crate::verbs::{Core, Qp, SHORT, ShortMessage, ShortMessages, ShortRequest};

/// RC's opcodes for a SEND and a WRITE of one packet. With immediate data each is one more.
const SEND_ONLY: u8 = 0x04;
const WRITE_ONLY: u8 = 0x0a;

/// The most messages in one turn.
const TURN: u32 = 32;

/// A reader that keeps up with a stream takes each line from its writer just before that needs it, and both then run
/// at the pace of one cache miss a message. So unless it has found a batch of this many, it pauses to fall behind.
const BATCH: u32 = 16;
const PAUSES: u32 = 24;

/// Whether a request has taken the fast path, and if pollers watch its lane.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Posted {
    No,
    Watched,
    Unwatched,
}

impl Outbound {
    /// Posts and sends a request. False if it must take the slow path.
    #[inline(always)]
    pub(super) fn post_short<M: Memory>(&mut self, qp: &mut Qp, core: &Core<M>, request: &ShortRequest) -> bool {
        // Twice, so that the first has a constant size.
        match request.sge.length {
            _ if self.cursor != qp.sq.tail || !qp.is_reliable() => false,
            len @ 1..=SHORTEST => self.send_short(qp, core, request, len),
            len @ 1..=SHORT => self.send_short(qp, core, request, len),
            _ => false,
        }
    }

    #[inline(always)]
    fn send_short<M: Memory>(&mut self, qp: &mut Qp, core: &Core<M>, request: &ShortRequest, len: u32) -> bool {
        let writer = &mut self.requests;
        if !writer.fits(len) {
            return false;
        }
        if !qp.post_short(core, request, (writer.payload(len), len), writer.published.wrapping_add(1)) {
            writer.discard();
            return false;
        }
        let Remote { addr: va, rkey: key } = request.remote.unwrap_or_default();
        writer.publish(&Header {
            opcode: if request.remote.is_some() { WRITE_ONLY } else { SEND_ONLY } + u8::from(request.imm.is_some()),
            is_solicited: request.flags.contains(SendFlags::SOLICITED),
            is_streaming: writer.published.wrapping_sub(writer.consumed) >= BATCH,
            rnr_retry: self.rnr_retry,
            reads: 0,
            len,
            total: len,
            imm_or_rkey: request.imm.unwrap_or(0),
            key,
            va,
        });
        self.cursor += 1;
        true
    }
}

/// The SENDs or the plain WRITEs at the front of a lane.
struct Run<'a, const WRITES: bool> {
    inbound: &'a mut Inbound,
    /// The count of consumed entries at which the turn ends.
    end: u32,
    /// The lane the other way.
    outbound: Option<&'a Outbound>,
}

impl<const WRITES: bool> ShortMessages for Run<'_, WRITES> {
    #[inline(always)]
    fn peek(&mut self) -> Option<ShortMessage> {
        let Inbound { requests, end, control, .. } = &*self.inbound;
        let (header, payload) = requests.peek_short()?;
        let is_ours = if WRITES {
            header.opcode == WRITE_ONLY && header.total == header.len
        } else {
            header.opcode & !1 == SEND_ONLY
        };
        // As on a NIC, a request completes before the reply to it.
        let has_acks = !WRITES && self.outbound.is_some_and(|outbound| outbound.end.lane.status() != outbound.status);
        let has_turn = requests.consumed != self.end && !has_acks;
        (is_ours && has_turn && end.lane.control().load(Acquire) == *control).then_some(ShortMessage {
            payload,
            remote: Remote { addr: header.va, rkey: header.key },
            imm: (header.opcode & 1 != 0).then_some(header.imm_or_rkey),
        })
    }

    #[inline(always)]
    fn consume(&mut self, len: u32) {
        self.inbound.requests.consume(len);
    }

    #[inline(always)]
    fn acknowledge(&mut self) {
        self.inbound.acknowledge_requests();
    }
}

/// What a turn on the fast path has carried out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Served {
    Nothing,
    Sends,
    Writes,
}

impl Inbound {
    #[inline(never)]
    fn keep_distance(&mut self) {
        let before = std::mem::replace(&mut self.turn_began, self.requests.consumed);
        if self.requests.consumed.wrapping_sub(before) < BATCH {
            (0..PAUSES).for_each(|_| std::hint::spin_loop());
        }
    }

    /// Gives the short requests at the front of the lane one turn. If that carries any out,
    /// [`notify`](Self::notify) must follow.
    #[inline(always)]
    pub(super) fn serve_short<M: Memory>(
        &mut self,
        qp: &mut Qp,
        core: &Core<M>,
        outbound: Option<&Outbound>,
    ) -> Served {
        let end = self.requests.consumed.wrapping_add(TURN);
        let (opcode, is_streaming) = self.requests.peek_opcode();
        if is_streaming {
            self.keep_distance();
        }
        match opcode {
            _ if !self.is_between_requests => Served::Nothing,
            WRITE_ONLY if qp.write_short(core, &mut Run::<true> { inbound: self, end, outbound }) > 0 => Served::Writes,
            SEND_ONLY..=5 if qp.receive_short(core, &mut Run::<false> { inbound: self, end, outbound }) > 0 => {
                Served::Sends
            }
            _ => Served::Nothing,
        }
    }
}
