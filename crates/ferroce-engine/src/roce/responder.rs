//! The responder: decides what becomes of each of the peer's request packets.

use std::cmp::Ordering;

use ferroce_provider::QpType;
use ferroce_wire::{Kind, Packet};

use super::probe::is_probe;
use super::replies::{Answer, PendingAck};
use super::{Device, Qp};
use crate::cause::RequestFault;
use crate::verbs::{self, Executed, Refusal};
use crate::{Memory, Route, psn};

#[derive(Default)]
pub(super) struct Responder {
    /// How many messages have been completed, in 24 bits.
    pub(super) msn: u32,
    /// Whether the peer has been told to send the expected PSN again. It is told only once.
    pub(super) nak_pending: bool,
}

/// All packets of a message are full but the last, which is empty only if it is the first.
#[inline]
fn check_length(packet: &Packet<'_>, mtu: u32) -> Result<(), RequestFault> {
    let (got, position) = (packet.payload.len(), packet.headers.opcode.position());
    let least = if position.ends() { usize::from(!position.starts()) } else { mtu as usize };
    if (least..=mtu as usize).contains(&got) { Ok(()) } else { Err(RequestFault::PacketLength { got, mtu }) }
}

impl Qp {
    /// Takes a request packet, and tells whether it was carried out.
    #[inline]
    pub(super) fn handle_request<M: Memory>(
        &mut self,
        device: &mut Device<M>,
        route: &Route,
        packet: &Packet<'_>,
    ) -> bool {
        if self.verbs.is_reliable() {
            return self.handle_reliable(device, packet);
        }
        match self.handle_unreliable(device, route, packet) {
            Ok(()) => true,
            Err(refusal) => {
                self.verbs.drop_message(&device.core, refusal);
                self.follow_flush(device);
                false
            }
        }
    }

    #[inline]
    fn handle_reliable<M: Memory>(&mut self, device: &mut Device<M>, packet: &Packet<'_>) -> bool {
        let headers = &packet.headers;
        self.verbs.on_request(&device.core);
        match psn::distance(self.verbs.expected, headers.psn).cmp(&0) {
            Ordering::Equal => {}
            Ordering::Less if is_probe(headers) => {
                self.queue_ack(PendingAck::Ack);
                return true;
            }
            Ordering::Less => {
                self.verbs.counters.others().duplicate_request += 1;
                match headers.opcode.kind() {
                    Kind::Send | Kind::Write => self.queue_ack(PendingAck::Ack),
                    _ => self.replay(device, headers),
                }
                return false;
            }
            Ordering::Greater => {
                self.verbs.counters.others().out_of_sequence += 1;
                if !std::mem::replace(&mut self.responder.nak_pending, true) {
                    self.queue_ack(PendingAck::Sequence);
                }
                return false;
            }
        }

        match self.execute(device, packet) {
            Ok(psns) => {
                self.verbs.expected = psn::add(headers.psn, psns);
                self.responder.nak_pending = false;
                self.on_executed(device, headers);
                if let (Kind::ReadRequest, Some(path)) = (headers.opcode.kind(), self.path) {
                    device.paths.history_mut(path).on_new_read();
                }
                return true;
            }
            Err(Refusal::NotReady) => {
                self.verbs.counters.others().out_of_buffer += 1;
                self.responder.nak_pending = true;
                self.queue_ack(PendingAck::NotReady);
            }
            Err(Refusal::Fault(fault)) => self.fail_request(device, headers.psn, fault),
        }
        false
    }

    /// On UC a gap ends the message in progress, and the next first packet starts anew.
    fn handle_unreliable<M: Memory>(
        &mut self,
        device: &mut Device<M>,
        route: &Route,
        packet: &Packet<'_>,
    ) -> Result<(), Refusal> {
        let (core, headers) = (&*device.core, &packet.headers);
        if self.verbs.qp_type == QpType::Ud {
            if let Executed::Received(receipt) = self.verbs.execute_datagram(core, route, headers, packet.payload)? {
                self.verbs.deliver(core, &[receipt]);
            }
            return Ok(());
        }
        self.verbs.on_request(core);
        let is_gap = headers.psn != self.verbs.expected;
        if is_gap {
            self.verbs.counters.others().out_of_sequence += 1;
        }
        if is_gap || headers.opcode.position().starts() {
            self.verbs.abandon_message();
        }
        self.verbs.expected = psn::add(headers.psn, 1);
        self.execute(device, packet).map(drop)
    }

    /// Has the core carry out a connected QP's packet, and returns how many PSNs it takes.
    #[inline]
    fn execute<M: Memory>(&mut self, device: &Device<M>, packet: &Packet<'_>) -> Result<u32, Refusal> {
        let (headers, mut psns) = (&packet.headers, 1);
        let check = |qp: &verbs::Qp| match headers.opcode.kind() {
            Kind::Send | Kind::Write => check_length(packet, qp.mtu),
            _ => self.replies.check_depth(qp.attr().max_dest_rd_atomic.unwrap_or(0)),
        };
        match self.verbs.execute(&device.core, headers, packet.payload, check)? {
            Executed::Placed => {}
            Executed::Received(receipt) => self.verbs.deliver(&device.core, &[receipt]),
            Executed::Read => {
                psns = psn::packets(headers.dma_len, self.verbs.mtu);
                self.answer(
                    headers,
                    psns,
                    Answer::Data { va: headers.va, rkey: headers.rkey, length: headers.dma_len },
                );
            }
            Executed::Original(original) => self.answer(headers, 1, Answer::Original(original)),
            Executed::AtomicWrite => self.answer(headers, 1, Answer::Data { va: 0, rkey: 0, length: 0 }),
        }
        self.responder.msn = psn::add(self.responder.msn, headers.opcode.position().ends().into());
        Ok(psns)
    }

    /// Refuses the peer's request with this PSN. Replies that are pending are still sent: the peer needs them to learn
    /// which request failed.
    #[cold]
    pub(super) fn fail_request<M>(&mut self, device: &mut Device<M>, psn: u32, fault: RequestFault) {
        if let Some(code) = fault.nak() {
            self.queue_ack(PendingAck::Refused { psn, code });
        }
        self.verbs.fail_request(&device.core, fault);
        self.follow_flush(device);
    }
}
