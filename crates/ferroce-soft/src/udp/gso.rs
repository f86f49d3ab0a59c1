//! Sorts the engine's packets into GSO batches.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use ferroce_device::port::{LOOPBACK_IFINDEX, Port};
use ferroce_engine::{Batching, Extent, Fault, Origin, Payload, Route};
use ferroce_provider::Error;
use ferroce_wire::cm::Recipient;
use ferroce_wire::{Headers, Kind, Opcode, Position, Transport, cm};

use super::batch::{Batch, build};
use super::envelope::{Envelope, LOCAL_GROUP};
use super::is_response;
use super::outbox::{Outbox, fits_more};
use super::pseudo_header::PseudoHeaderCache;
use super::queues::{Posted, Queues};
use super::refusals::{RETRY, Refusals};
use super::sources::{Source, Sources};
use super::sys::{self, Outgoing, is_plain_loopback};
use super::zero_copy::Ask;
use crate::host::slot_of;
use crate::packet::{Sink, TxPacket};
use crate::wire::Wire;
use crate::{lock, outage};

pub(crate) struct GsoSender {
    wire: Arc<Wire>,
    own_slot: u8,
    queues: Queues,
    sources: Sources,
    refusals: Refusals,
    pseudo_headers: PseudoHeaderCache,
    pub(crate) batching: Batching,
    /// Whether the last packet is in the last batch, and was not dropped for want of a route.
    last_is_batched: bool,
    /// Whether a socket had no room when it was last tried.
    is_blocked: bool,
}

/// How a batch leaves.
struct Exit {
    /// The interface to name to the kernel.
    egress: u32,
    source: Option<Arc<Source>>,
    /// The source and destination ports that the ICRC covers.
    udp_ports: (u16, u16),
}

impl Sink for GsoSender {
    #[inline]
    fn has_room(&self) -> bool {
        self.queues.current().is_none_or(Outbox::has_room)
    }

    #[inline]
    fn push(&mut self, route: &Route, tx_packet: TxPacket<'_>) -> Result<(), Fault> {
        if route.destination.is_multicast() {
            self.push_multicast(route, tx_packet)?;
        } else {
            self.push_unicast(route, tx_packet)?;
        }
        if !self.has_room() {
            self.flush();
        }
        Ok(())
    }
}

impl GsoSender {
    pub(super) fn new(wire: Arc<Wire>, own_slot: u8, offload: bool) -> Self {
        Self {
            queues: Queues::new(&wire),
            wire,
            own_slot,
            sources: Sources::new(),
            refusals: Refusals::new(offload),
            pseudo_headers: PseudoHeaderCache::default(),
            batching: Batching::default(),
            last_is_batched: false,
            is_blocked: false,
        }
    }

    fn push_unicast(&mut self, route: &Route, tx_packet: TxPacket<'_>) -> Result<(), Fault> {
        let (mut route, &Headers { opcode, dest_qp, .. }) = (*route, tx_packet.headers);
        self.last_is_batched = true;
        let is_loopback = is_plain_loopback(&route);
        if is_loopback && opcode.transport() != Transport::Ud {
            // No router counts it down and no GRH shows it, and without it a plain `sendto` will do.
            route.hop_limit = 0;
        }
        let (slot, len, origin) = (slot_of(dest_qp), tx_packet.packet_len(), self.origin_of(opcode));
        // The first packet decides which process gets a batch, and each MAD may be for another.
        let couples = self.refusals.offload && dest_qp != cm::QP && self.batching != Batching::Off;

        let Outbox { buffer, batches, flows, .. } = self.queues.open();
        if let Some(batch) = batches.back_mut().filter(|batch| couples && batch.serves(&route, slot)) {
            *flows |= flow_of(dest_qp);
            batch.origin.take_if(|known| Some(*known) != origin);
            if len <= batch.segment {
                return batch.append(buffer, len, tx_packet);
            }
            let is_reply = opcode.position() == Position::Only && !is_response(opcode.kind());
            if is_reply && batch.starts_with_ack && batch.packets == 1 {
                return batch.put_before_ack(buffer, tx_packet);
            }
        }
        let egress = if is_loopback && !self.wire.has_outage.load(Relaxed) { Ok(0) } else { self.egress(&route) };
        match egress {
            Ok(egress) => {
                let source = self.sources.get(&route, egress);
                let from = source.as_ref().map_or_else(|| self.wire.udp_ports.own(), |source| source.port);
                let exit = Exit { egress, source, udp_ports: (from, self.udp_port_for(&route, tx_packet)) };
                let batch = self.start_batch(route, exit, &[], tx_packet)?;
                (batch.is_open, batch.origin) = (couples, origin);
                // Sealing it again would mend a bit that was flipped on purpose.
                batch.starts_with_ack = opcode == Opcode::RC_ACKNOWLEDGE && tx_packet.flip.is_none();
            }
            Err(error) => {
                self.last_is_batched = false;
                self.refusals.remember(route.destination, error);
            }
        }
        Ok(())
    }

    /// The engine follows only data.
    #[inline]
    fn origin_of(&self, opcode: Opcode) -> Option<Origin> {
        match (self.batching, opcode.kind()) {
            (Batching::Tracked(origin), Kind::Send | Kind::Write | Kind::ReadResponse) => Some(origin),
            _ => None,
        }
    }

    fn egress(&self, route: &Route) -> Result<u32, Error> {
        let nics = lock(&self.wire.nics);
        match nics.of(route.source) {
            port if port.is_disabled() => Err(outage::error(route.source)),
            port => port.egress(route),
        }
    }

    fn udp_port_for(&self, route: &Route, TxPacket { headers, payload, .. }: TxPacket<'_>) -> u16 {
        let ports = &self.wire.udp_ports;
        let port = match payload {
            Payload::Bytes(mad) if headers.dest_qp == cm::QP => match cm::recipient(mad) {
                Recipient::Slot(slot) => ports.of(slot),
                _ => ports.own(),
            },
            _ => ports.of(slot_of(headers.dest_qp)),
        };
        if port == ports.shared || lock(&self.wire.nics).own().is_local(route.destination) {
            port
        } else {
            ports.shared
        }
    }

    /// Fills up the batch of the packet just pushed, as [`Link::send_more`](ferroce_engine::Link::send_more) says.
    pub(crate) fn push_more(&mut self, headers: &Headers, memory: Extent, mtu: u32) -> u32 {
        let Outbox { buffer, batches, .. } = self.queues.open();
        let Some(batch) = batches.back_mut().filter(|_| self.last_is_batched) else { return 0 };
        let (len, before) = (headers.packet_len(mtu as usize), batch.packets);
        let mut headers = *headers;
        for piece in memory.pieces(mtu) {
            headers.psn = headers.psn.wrapping_add(1) & 0xff_ffff;
            let tx_packet = TxPacket { headers: &headers, payload: Payload::Memory(&[piece]), flip: None };
            if !batch.is_open || !fits_more(batch.end) || batch.append(buffer, len, tx_packet).is_err() {
                break;
            }
        }
        let taken = batch.packets - before;
        if !self.has_room() {
            self.flush();
        }
        taken.into()
    }

    #[cold]
    fn push_multicast(&mut self, route: &Route, tx_packet: TxPacket<'_>) -> Result<(), Fault> {
        if lock(&self.wire.nics).own().is_disabled() {
            return Ok(());
        }
        let (source, destination) = (Ipv4Addr::LOCALHOST.into(), LOCAL_GROUP.into());
        let looped =
            Route { source, destination, ifindex: LOOPBACK_IFINDEX, traffic_class: 0, hop_limit: 0, source_port: 0 };
        let (own, shared) = (self.wire.udp_ports.own(), self.wire.udp_ports.shared);
        let by = |egress| Exit { egress, source: None, udp_ports: (shared, shared) };
        let copy = self.start_batch(looped, by(LOOPBACK_IFINDEX), Envelope::new(route).bytes(), tx_packet)?;
        copy.udp_port = own;
        let bytes = copy.start..copy.end;
        let bytes = &self.queues.open().buffer[bytes];
        for port in self.wire.udp_ports.others() {
            // Loopback takes a datagram at once, or drops it.
            _ = sys::send(&self.wire.socket, &[Outgoing::new(&looped, port, bytes, None)]);
        }

        let egress = Some(lock(&self.wire.nics).own()).filter(|port| port.multicast_leaves(route)).map(Port::ifindex);
        if let Some(egress) = egress {
            self.start_batch(*route, by(egress), &[], tx_packet)?;
        }
        Ok(())
    }

    fn start_batch(
        &mut self,
        route: Route,
        Exit { egress, source, udp_ports: (from, udp_port) }: Exit,
        prefix: &[u8],
        tx_packet: TxPacket<'_>,
    ) -> Result<&mut Batch, Fault> {
        let ends = (SocketAddr::new(route.source, from), SocketAddr::new(route.destination, udp_port));
        let pseudo_header = *self.pseudo_headers.get(ends.0, ends.1);
        let outbox = self.queues.open();
        let (start, segment) = (outbox.used(), prefix.len() + tx_packet.packet_len());
        let (front, packet) = outbox.buffer[start..][..segment].split_at_mut(prefix.len());
        front.copy_from_slice(prefix);
        build(packet, &pseudo_header, 0, tx_packet)?;
        let (&Headers { dest_qp, psn, .. }, position) = (tx_packet.headers, outbox.batches.len());
        outbox.flows |= flow_of(dest_qp);
        outbox.batches.push_back(Batch {
            route,
            egress,
            slot: slot_of(dest_qp),
            source,
            udp_port,
            pseudo_header,
            start,
            end: start + segment,
            segment,
            packets: 1,
            origin: None,
            last_psn: psn,
            is_open: false,
            is_split: false,
            starts_with_ack: false,
        });
        Ok(&mut outbox.batches[position])
    }

    /// Whether enough waits for a system call to be worth making at once.
    #[inline]
    pub(crate) fn is_due(&self) -> bool {
        self.queues.current().is_some_and(Outbox::is_due)
    }

    /// Sends all that waits, also for other threads. What a socket has no room for stays, and the alarm is set.
    pub(crate) fn flush(&mut self) {
        self.is_blocked = !self.queues.flush(|outbox| self.refusals.empty(outbox, &self.wire));
    }

    /// As [`flush`](Self::flush), but leaves the system calls to the caller where it can.
    #[inline(always)]
    pub(crate) fn post(&mut self, ask: impl Ask) -> Option<Posted> {
        if self.queues.current().is_none() && !self.is_blocked { None } else { self.post_current(&ask) }
    }

    fn post_current(&mut self, ask: &impl Ask) -> Option<Posted> {
        if !self.is_blocked {
            self.queues.open().plan(self.own_slot, ask);
            let posted = self.queues.post(|outbox| self.refusals.empty(outbox, &self.wire));
            if posted.is_some() {
                return posted;
            }
        }
        self.flush();
        None
    }

    pub(crate) fn release_descriptors(&mut self) {
        self.flush();
        self.sources.clear();
        self.queues.for_each_idle(Outbox::release_descriptors);
    }

    /// Has the link serviced and flushed at `due`. What is overdue waits for room, and is tried again shortly.
    pub(crate) fn call_back(&self, now: Instant, due: Instant) {
        self.wire.alarm.set(if due > now { due } else { now + RETRY });
    }

    pub(crate) fn last_failure(&self, destination: IpAddr) -> Option<Error> {
        self.refusals.last_failure(destination)
    }

    pub(crate) fn offload(&self) -> bool {
        self.refusals.offload
    }
}

/// The packets that one for this QP must not overtake. The end of a connection must not overtake any.
#[inline]
fn flow_of(dest_qp: u32) -> u64 {
    if dest_qp == cm::QP { !0 } else { 1 << (dest_qp % u64::BITS) }
}
