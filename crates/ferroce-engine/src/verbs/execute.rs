//! The responder's side: carrying out a part of a request. Nothing is placed until every check has passed.

use ferroce_provider::{Access, EventKind, QpState, WcFlags, WcOpcode, WcStatus};
use ferroce_wire::{Extra, Headers, Kind, grh};

use super::{Core, Qp};
use crate::cause::RequestFault;
use crate::memory::Source;
use crate::{Extent, MAX_MESSAGE, Memory, Route, infiniband};

/// On RoCE, ConnectX gives a datagram's kind in place of its service level. It tells where in the GRH the addresses are.
const ROCE_V2_IPV4: u8 = 0xa;
const ROCE_V2_IPV6: u8 = 0x9;

/// A SEND or WRITE in progress.
#[derive(Clone, Copy)]
pub(super) struct Message {
    kind: Kind,
    /// How many bytes have been placed.
    offset: u32,
    /// A WRITE's target.
    va: u64,
    rkey: u32,
    length: u32,
}

pub(crate) enum Refusal {
    /// No receive is posted.
    NotReady,
    Fault(RequestFault),
}

impl From<RequestFault> for Refusal {
    #[inline]
    fn from(fault: RequestFault) -> Self {
        Self::Fault(fault)
    }
}

/// A receive that is complete. The transport hands it to [`Qp::deliver`], after it has made sure of the ACK.
#[must_use]
#[derive(Clone, Copy)]
pub(crate) struct Receipt {
    wr_id: u64,
    length: u32,
    imm_or_rkey: u32,
    src_qp: u32,
    slid: u16,
    flags: u8,
    sl: u8,
    is_write: bool,
    is_solicited: bool,
}

/// What is left for the transport to do.
pub(crate) enum Executed {
    Placed,
    Received(Receipt),
    /// It sends the memory that the headers name, which it reads through the QP's accessor.
    Read,
    /// It sends the word's old value.
    Original(u64),
    /// It sends an empty response.
    AtomicWrite,
}

impl Qp {
    /// Makes the checks whose failure a sender never hears of.
    #[inline]
    pub(crate) fn admits<M>(&mut self, core: &Core<M>, route: &Route, headers: &Headers) -> bool {
        const DEFAULT_PARTITION: u16 = 0x7fff;
        let is_admitted = self.can_receive()
            && headers.opcode.transport() == self.transport()
            && headers.pkey & DEFAULT_PARTITION == DEFAULT_PARTITION
            && match &self.peer {
                Some(peer) => peer.route.destination == route.source,
                None => self.attr.qkey == Some(headers.qkey),
            };
        if !is_admitted {
            self.note_not_admitted(core, headers);
        }
        is_admitted
    }

    /// A connected QP has heard from its peer.
    #[inline]
    pub(crate) fn on_request<M>(&mut self, core: &Core<M>) {
        if self.state == QpState::Rtr && !std::mem::replace(&mut self.is_established, true) {
            core.notices.raise(EventKind::CommEstablished, self.context);
        }
    }

    /// Whether [`on_request`](Self::on_request) has nothing left to do.
    #[inline]
    pub(crate) fn is_established(&self) -> bool {
        self.state != QpState::Rtr || self.is_established
    }

    /// Forgets the message in progress, whose rest will never come. Its receive serves the next.
    #[inline]
    pub(crate) fn abandon_message(&mut self) {
        self.message = None;
    }

    /// Carries out the next part of a connected QP's request. `transport_check` has its turn among the checks.
    #[inline(always)]
    pub(crate) fn execute<M: Memory>(
        &mut self,
        core: &Core<M>,
        headers: &Headers,
        payload: impl Source,
        transport_check: impl FnOnce(&Self) -> Result<(), RequestFault>,
    ) -> Result<Executed, Refusal> {
        let (kind, position) = (headers.opcode.kind(), headers.opcode.position());
        let mut message = match self.message {
            None if position.starts() => {
                Message { kind, offset: 0, va: headers.va, rkey: headers.rkey, length: headers.dma_len }
            }
            Some(message) if !position.starts() && message.kind == kind => message,
            _ => return Err(RequestFault::Sequence(headers.opcode).into()),
        };
        let right = match kind {
            Kind::Send => Access::empty(),
            Kind::Write | Kind::AtomicWrite => Access::REMOTE_WRITE,
            Kind::ReadRequest => Access::REMOTE_READ,
            _ => Access::REMOTE_ATOMIC,
        };
        if kind != Kind::Send && !self.attr.access.unwrap_or_default().contains(right) {
            return Err(RequestFault::NotEnabled(right).into());
        }
        let takes_receive = kind == Kind::Send || headers.opcode.extra() == Extra::Immediate;
        if takes_receive {
            if kind == Kind::Write && position.starts() && message.length > self.mtu {
                self.check_write_target(core, &message)?;
            }
            self.take_receive(core)?;
        }
        transport_check(self)?;

        match kind {
            Kind::Send => self.execute_send(core, headers, payload, message.offset)?,
            Kind::Write => self.execute_write(core, headers, payload, &message)?,
            Kind::ReadRequest => return Ok(self.execute_read(core, headers)?),
            _ => return Ok(self.execute_atomic(core, headers, payload, right)?),
        }
        message.offset += payload.len() as u32;
        if !position.ends() {
            self.message = Some(message);
            return Ok(Executed::Placed);
        }
        self.message = None;
        Ok(if takes_receive { Executed::Received(self.receipt(headers, message.offset)) } else { Executed::Placed })
    }

    #[inline(always)]
    fn execute_send<M: Memory>(
        &mut self,
        core: &Core<M>,
        headers: &Headers,
        payload: impl Source,
        offset: u32,
    ) -> Result<(), RequestFault> {
        if let Err(too_small) = self.check_receive_length(offset, payload.len()) {
            return Err(self.check_packets_that_fit(core, offset, payload.len() as u32).err().unwrap_or(too_small));
        }
        if headers.opcode.extra() == Extra::Invalidate {
            // Only the last packet invalidates.
            self.check_packets_that_fit(core, offset, (payload.len() as u32).saturating_sub(1))?;
            self.accessor.invalidate(&core.keys, headers.imm_or_rkey).map_err(RequestFault::Invalidate)?;
        }
        self.fill_receive(core, offset, payload)
    }

    /// Checks the receive's keys for the whole packets among `len` bytes that fit it, which a NIC places first.
    #[cold]
    fn check_packets_that_fit<M>(&mut self, core: &Core<M>, offset: u32, len: u32) -> Result<(), RequestFault> {
        let room = self.receive.capacity.saturating_sub(offset.into()).min(len.into()) as u32;
        let buffer = (self.srq.map_or(self.accessor.pd(), |srq| srq.pd), self.receive.sg_list());
        self.accessor
            .each_extent(&core.keys, buffer, (offset, room - room % self.mtu), Access::LOCAL_WRITE, |_, _| Ok(()))
            .map_err(|fault| RequestFault::ReceiveBuffer { fault, wr_id: self.shown(self.receive.wr_id) })
    }

    /// A datagram lands behind its network header.
    pub(crate) fn execute_datagram<M: Memory>(
        &mut self,
        core: &Core<M>,
        route: &Route,
        headers: &Headers,
        payload: impl Source,
    ) -> Result<Executed, Refusal> {
        let packet_len = headers.packet_len(payload.len());
        let grh = match core.is_infiniband {
            true => infiniband::header(route, packet_len),
            false => {
                Some(grh::build(route.source, route.destination, route.traffic_class, route.hop_limit, packet_len))
            }
        };
        self.take_receive(core)?;
        self.check_receive_length(grh::LEN as u32, payload.len())?;
        grh.map_or(Ok(()), |grh| self.fill_receive(core, 0, &grh[..]))?;
        self.fill_receive(core, grh::LEN as u32, payload)?;
        let mut receipt = self.receipt(headers, (grh::LEN + payload.len()) as u32);
        receipt.flags |= grh.map_or(0, |_| WcFlags::GRH.bits() as u8);
        match route.source {
            source if core.is_infiniband => receipt.slid = infiniband::lid(source),
            source => receipt.sl = if source.is_ipv4() { ROCE_V2_IPV4 } else { ROCE_V2_IPV6 },
        }
        Ok(Executed::Received(receipt))
    }

    #[inline(always)]
    fn execute_write<M: Memory>(
        &mut self,
        core: &Core<M>,
        headers: &Headers,
        payload: impl Source,
        message: &Message,
    ) -> Result<(), RequestFault> {
        let (len, left, ends) =
            (payload.len() as u32, message.length - message.offset, headers.opcode.position().ends());
        if message.length > MAX_MESSAGE || if ends { len != left } else { len >= left } {
            return Err(RequestFault::MessageLength(message.length.into()));
        }
        // An empty WRITE has no key to check. Any other is checked to its end, at every part.
        if left > 0 {
            let rest = (message.rkey, message.va + u64::from(message.offset), left);
            let place = |addr| payload.place(&core.memory, Extent { addr, len }, 0);
            self.accessor.remote(&core.keys, rest, Access::REMOTE_WRITE, place).map_err(RequestFault::Access)?;
        }
        self.counters.rx_write_requests += u64::from(ends);
        Ok(())
    }

    /// Places a full packet of the WRITE in progress, `lead` packets before its turn, and tells whether it could.
    ///
    /// The last packet always waits for its turn. When this one's comes, [`pass_placed`](Self::pass_placed) counts it.
    pub(crate) fn place_ahead<M: Memory>(&mut self, core: &Core<M>, lead: u32, payload: impl Source) -> bool {
        let Some(Message { kind: Kind::Write, offset, va, rkey, length }) = self.message else { return false };
        let (offset, len) = (u64::from(offset) + u64::from(lead) * u64::from(self.mtu), self.mtu);
        let place = |addr| payload.place(&core.memory, Extent { addr, len }, 0);
        offset + u64::from(len) < length.into()
            && self.attr.access.unwrap_or_default().contains(Access::REMOTE_WRITE)
            && self.accessor.remote(&core.keys, (rkey, va + offset, len), Access::REMOTE_WRITE, place).is_ok()
    }

    /// Moves past the expected packet, which was placed ahead.
    pub(crate) fn pass_placed(&mut self) {
        // A peer that contradicts itself may have begun another message since.
        if let Some(message) =
            self.message.as_mut().filter(|it| it.kind == Kind::Write && it.length - it.offset > self.mtu)
        {
            message.offset += self.mtu;
            self.expected = crate::psn::add(self.expected, 1);
        }
    }

    /// Only a WRITE's last packet takes a receive. So one that is longer than that has its key checked first.
    #[inline(never)]
    fn check_write_target<M>(&mut self, core: &Core<M>, message: &Message) -> Result<(), RequestFault> {
        let target = (message.rkey, message.va, message.length);
        self.accessor.remote(&core.keys, target, Access::REMOTE_WRITE, |_| Ok(())).map_err(RequestFault::Access)
    }

    /// The data is read later, as the response is sent.
    #[inline]
    fn execute_read<M>(&mut self, core: &Core<M>, headers: &Headers) -> Result<Executed, RequestFault> {
        let &Headers { va, rkey, dma_len: length, .. } = headers;
        if length > MAX_MESSAGE {
            return Err(RequestFault::MessageLength(length.into()));
        }
        if length > 0 {
            let checked = self.accessor.remote(&core.keys, (rkey, va, length), Access::REMOTE_READ, |_| Ok(()));
            checked.map_err(RequestFault::Access)?;
        }
        self.counters.rx_read_requests += 1;
        Ok(Executed::Read)
    }

    #[inline]
    fn execute_atomic<M: Memory>(
        &mut self,
        core: &Core<M>,
        headers: &Headers,
        payload: impl Source,
        right: Access,
    ) -> Result<Executed, RequestFault> {
        let &Headers { opcode, va, rkey, dma_len, compare, swap_add, .. } = headers;
        if opcode.kind() == Kind::AtomicWrite && (dma_len, payload.len()) != (8, 8) {
            return Err(RequestFault::MessageLength(dma_len.into()));
        }
        if !va.is_multiple_of(8) {
            return Err(RequestFault::Unaligned(va));
        }
        let update = |addr: u64| {
            Ok(match opcode.kind() {
                _ if !addr.is_multiple_of(8) => Err(RequestFault::Unaligned(addr)),
                Kind::FetchAdd => Ok(Executed::Original(core.memory.fetch_add(addr, swap_add)?)),
                Kind::CompareSwap => Ok(Executed::Original(core.memory.compare_swap(addr, compare, swap_add)?)),
                _ => Ok(payload.place(&core.memory, Extent { addr, len: 8 }, 0).map(|()| Executed::AtomicWrite)?),
            })
        };
        let executed =
            self.accessor.remote(&core.keys, (rkey, va, 8), right, update).map_err(RequestFault::Access)??;
        self.counters.rx_atomic_requests += 1;
        Ok(executed)
    }

    /// Makes sure that the QP holds a receive. One that a dropped message had begun is used again.
    #[inline(always)]
    fn take_receive<M>(&mut self, core: &Core<M>) -> Result<(), Refusal> {
        match self.srq {
            _ if self.receive.is_taken => {}
            None => self.rq.take(&mut self.receive),
            Some(srq) => self.take_shared_receive(core, srq.index as usize),
        }
        if !self.receive.is_taken {
            self.note_no_receive(core);
            return Err(Refusal::NotReady);
        }
        Ok(())
    }

    #[inline(never)]
    fn take_shared_receive<M>(&mut self, core: &Core<M>, srq: usize) {
        core.srqs.with(srq, |srq| {
            srq.queue.take(&mut self.receive);
            if !self.receive.is_taken {
                if self.is_reliable() && !std::mem::replace(&mut self.waits_for_srq, true) {
                    srq.waiting.push_back(self.index());
                }
            } else if srq.queue.len() < srq.limit {
                srq.limit = 0;
                core.notices.raise(EventKind::SrqLimitReached, srq.context);
            }
        });
    }

    #[inline(always)]
    fn check_receive_length(&self, offset: u32, more: usize) -> Result<(), RequestFault> {
        let (needed, capacity) = (u64::from(offset) + more as u64, self.receive.capacity);
        if needed > capacity {
            return Err(RequestFault::ReceiveTooSmall { needed, capacity, wr_id: self.shown(self.receive.wr_id) });
        }
        if needed > MAX_MESSAGE.into() {
            return Err(RequestFault::MessageLength(needed));
        }
        Ok(())
    }

    #[inline(always)]
    fn fill_receive<M: Memory>(&mut self, core: &Core<M>, offset: u32, data: impl Source) -> Result<(), RequestFault> {
        let buffer = (self.srq.map_or(self.accessor.pd(), |srq| srq.pd), self.receive.sg_list());
        let place = move |extent, at| data.place(&core.memory, extent, at);
        self.accessor
            .each_extent(&core.keys, buffer, (offset, data.len() as u32), Access::LOCAL_WRITE, place)
            .map_err(|fault| RequestFault::ReceiveBuffer { fault, wr_id: self.shown(self.receive.wr_id) })
    }

    #[inline(always)]
    fn receipt(&mut self, last: &Headers, length: u32) -> Receipt {
        self.receive.is_taken = false;
        let flags = match last.opcode.extra() {
            Extra::None => WcFlags::empty(),
            Extra::Immediate => WcFlags::WITH_IMM,
            Extra::Invalidate => WcFlags::WITH_INV,
        };
        Receipt {
            wr_id: self.receive.wr_id,
            length,
            imm_or_rkey: if flags.is_empty() { 0 } else { last.imm_or_rkey },
            src_qp: self.peer.as_ref().map_or(last.src_qp, |peer| peer.qp_num),
            flags: flags.bits() as u8,
            slid: 0,
            sl: 0,
            is_write: last.opcode.kind() == Kind::Write,
            is_solicited: last.solicited,
        }
    }

    /// Completes receives. It must come before anything else fails or completes a receive of this QP.
    #[inline(always)]
    pub(crate) fn deliver<M>(&self, core: &Core<M>, receipts: &[Receipt]) {
        let mut cq = self.recv_cq.producer();
        for receipt in receipts {
            let mut completion = self.completion(receipt.wr_id, WcStatus::Success);
            completion.opcode = if receipt.is_write { WcOpcode::RecvWriteImm } else { WcOpcode::Recv };
            (completion.byte_len, completion.imm_or_rkey) = (receipt.length, receipt.imm_or_rkey);
            (completion.src_qp, completion.slid, completion.sl) = (receipt.src_qp, receipt.slid, receipt.sl);
            completion.flags = WcFlags::from_bits_retain(receipt.flags.into());
            cq.push(core, completion, receipt.is_solicited);
        }
    }

    /// Drops an unreliable message that was refused, as nobody can be told. Only a bad receive is an error.
    #[cold]
    pub(crate) fn drop_message<M>(&mut self, core: &Core<M>, refusal: Refusal) {
        match refusal {
            Refusal::NotReady => self.counters.others().out_of_buffer += 1,
            Refusal::Fault(fault @ (RequestFault::ReceiveTooSmall { .. } | RequestFault::ReceiveBuffer { .. })) => {
                self.fail_request(core, fault);
            }
            Refusal::Fault(fault) => self.note_dropped(core, fault),
        }
        self.message = None;
    }
}
