//! The fast path for the commonest requests: a SEND or WRITE of one small buffer on a healthy RC QP.
//!
//! It takes a request only if the slow path would plainly succeed, and does the same in a fifth of the instructions.
//! For anything else it changes nothing, so every refusal and failure is the slow path's.

use ferroce_provider::{Access, QpState, Remote, SendFlags, SendOp, SendWr, Sge, WcFlags, WcOpcode, WorkCompletion};

use super::{Core, Qp, SendWqe};
use crate::memory::Span;
use crate::{Memory, psn};

/// A message of this length is one packet at any MTU, and so has one PSN.
pub(crate) const SHORT: u32 = 256;

/// A SEND or WRITE with one SGE.
#[derive(Clone, Copy)]
pub struct ShortRequest<'a> {
    /// As in [`SendWr`].
    pub wr_id: u64,
    /// The target of a WRITE.
    pub remote: Option<Remote>,
    /// Immediate data.
    pub imm: Option<u32>,
    /// The data.
    pub sge: &'a Sge,
    /// As in [`SendWr`].
    pub flags: SendFlags,
}

impl<'a> ShortRequest<'a> {
    /// The same request, if it is of this kind.
    #[inline(always)]
    pub fn of(request: &SendWr<'a>) -> Option<Self> {
        let &SendWr { wr_id, op, sg_list: [sge], flags, .. } = request else { return None };
        let (remote, imm) = match op {
            SendOp::Send => (None, None),
            SendOp::SendWithImm(imm) => (None, Some(imm)),
            SendOp::Write(remote) => (Some(remote), None),
            SendOp::WriteWithImm(remote, imm) => (Some(remote), Some(imm)),
            _ => return None,
        };
        Some(Self { wr_id, remote, imm, sge, flags })
    }

    #[inline(always)]
    fn op(&self) -> SendOp {
        match (self.remote, self.imm) {
            (None, None) => SendOp::Send,
            (None, Some(imm)) => SendOp::SendWithImm(imm),
            (Some(remote), None) => SendOp::Write(remote),
            (Some(remote), Some(imm)) => SendOp::WriteWithImm(remote, imm),
        }
    }
}

/// A whole message of at most [`SHORT`] bytes that has arrived.
#[derive(Clone, Copy)]
pub(crate) struct ShortMessage {
    pub(crate) payload: Span<'static>,
    /// A WRITE's target.
    pub(crate) remote: Remote,
    pub(crate) imm: Option<u32>,
}

/// A transport's messages, for as long as they are of one short kind.
pub(crate) trait ShortMessages {
    fn peek(&mut self) -> Option<ShortMessage>;

    /// Passes the message that has just been seen.
    fn consume(&mut self, len: u32);

    /// Acknowledges all that were consumed.
    fn acknowledge(&mut self);
}

impl Qp {
    /// Whether the send queue takes another request.
    #[inline(always)]
    pub(crate) fn has_room(&mut self) -> bool {
        self.sq.room() > 0 || self.send_queue_room() > 0
    }

    /// Posts and begins a request of `len` bytes, and copies its data to `payload`, in what will be entry `last_entry`
    /// of a lane. The queue [has room](Self::has_room), and the lane every earlier request. False if it must take the slow path.
    #[inline(always)]
    pub(crate) fn post_short<M: Memory>(
        &mut self,
        core: &Core<M>,
        request: &ShortRequest<'_>,
        (payload, len): (Span<'_>, u32),
        last_entry: u32,
    ) -> bool {
        let &ShortRequest { wr_id, sge, flags, .. } = request;
        if self.state != QpState::Rts || flags.contains(SendFlags::FENCE) || len > core.max_message {
            return false;
        }
        // The slot is free, so filling it changes nothing yet.
        let Some(wqe) = self.sq.next_slot() else { return false };
        *wqe = SendWqe::new(wr_id, request.op(), flags | self.always_flags, len.into(), self.posted, 1);
        (wqe.sge, wqe.sges, wqe.last_entry) = (Sge { length: len, ..*sge }, 1, last_entry);
        let is_copied = if flags.contains(SendFlags::INLINE) {
            wqe.sges = 0;
            // The queue keeps the data too, for it may yet have to go as a packet.
            let Some(space) = self.sq.inline_space().get_mut(..len as usize) else { return false };
            let is_read = core.memory.read(sge.addr, space).is_ok();
            payload.fill(space);
            is_read
        } else {
            let addr = self.accessor.cached_local(sge, len, Access::empty());
            addr.is_some_and(|addr| core.memory.read_to_lane(addr, payload).is_ok())
        };
        if is_copied {
            (self.sq.tail, self.posted) = (self.sq.tail + 1, self.posted + 1);
            (self.sq.begun, self.highest) = (self.sq.tail, self.posted);
            self.counters.sent_pkts += 1;
            self.counters.sent_bytes += u64::from(len);
        }
        is_copied
    }

    /// Completes requests in order, for as long as they have been carried out. A transport has all that were posted.
    /// False if the slow path has to go on with that.
    #[inline(always)]
    pub(crate) fn retire_short(&mut self, is_done: impl Fn(&SendWqe) -> bool) -> bool {
        let is_plain = self.state == QpState::Rts && self.doomed.is_none();
        let Some(mut cq) = is_plain.then(|| self.send_cq.try_producer()).flatten() else { return false };
        let tail = self.sq.tail;
        while let head = self.sq.head
            && head < tail
            && let wqe = &mut self.sq[head]
            && is_done(wqe)
        {
            if wqe.flags.contains(SendFlags::SIGNALED) {
                let Some(ticket) = cq.push_short(wqe.completion(self.qp_num)) else { return false };
                wqe.ticket = ticket;
            }
            (self.unacked, self.sq.head) = (wqe.end_psn(), head + 1);
        }
        true
    }

    /// Whether it takes requests. A QP that only receives may stay in RTR, where its first takes the slow path.
    #[inline(always)]
    pub(super) fn is_running(&self) -> bool {
        matches!(self.state, QpState::Rtr | QpState::Rts)
    }

    /// Carries out SENDs, and returns how many. They are acknowledged before their completions can be polled.
    #[inline(always)]
    pub(crate) fn receive_short<M: Memory>(&mut self, core: &Core<M>, messages: &mut impl ShortMessages) -> u32 {
        let (true, None, false, Some(_)) = (self.is_running(), &self.message, self.receive.is_taken, &self.peer) else {
            return 0;
        };
        let (Some(mut cq), first) = (self.recv_cq.try_producer(), self.rq.taken()) else { return 0 };
        while let Some(ShortMessage { payload, imm, .. }) = messages.peek()
            && let Some((wr_id, sge)) = self.rq.oldest()
            && let len = payload.as_ptr().len() as u32
            && len <= sge.length
            && let Some(addr) = self.accessor.cached_local(sge, len, Access::LOCAL_WRITE)
        {
            let mut completion = WorkCompletion::default();
            (completion.wr_id, completion.opcode, completion.byte_len) = (wr_id, WcOpcode::Recv, len);
            [completion.qp_num, completion.src_qp] = self.both_qp_nums;
            completion.imm_or_rkey = imm.unwrap_or(0);
            completion.flags.set(WcFlags::WITH_IMM, imm.is_some());
            // It comes first, as nobody can poll it yet and the copy needs the registers.
            if cq.push_short(completion).is_none() {
                break;
            }
            if core.memory.write_short(addr, payload).is_err() {
                cq.pop();
                break;
            }
            self.rq.drop_oldest();
            messages.consume(len);
            self.counters.rcvd_bytes += u64::from(len);
        }
        let count = self.rq.taken().wrapping_sub(first);
        if count > 0 {
            messages.acknowledge();
            self.counters.sent_pkts += 1;
        }
        drop(cq);
        self.count_short(count)
    }

    /// Carries out and acknowledges WRITEs without immediate data, and returns how many.
    #[inline(always)]
    pub(crate) fn write_short<M: Memory>(&mut self, core: &Core<M>, messages: &mut impl ShortMessages) -> u32 {
        let is_enabled = self.attr.access.is_some_and(|access| access.contains(Access::REMOTE_WRITE));
        let mut count = 0;
        if !(is_enabled && self.is_running() && self.message.is_none()) {
            return 0;
        }
        while let Some(ShortMessage { payload, remote, .. }) = messages.peek()
            && let len = payload.as_ptr().len() as u32
            && let Some(addr) = self.accessor.cached_remote(remote, len, Access::REMOTE_WRITE)
            && core.memory.write_short(addr, payload).is_ok()
        {
            messages.consume(len);
            self.counters.rcvd_bytes += u64::from(len);
            count += 1;
        }
        if count > 0 {
            messages.acknowledge();
            self.counters.sent_pkts += 1;
        }
        self.counters.rx_write_requests += u64::from(count);
        self.count_short(count)
    }

    #[inline(always)]
    fn count_short(&mut self, count: u32) -> u32 {
        self.counters.rcvd_pkts += u64::from(count);
        self.expected = psn::add(self.expected, count);
        count
    }
}
