//! Builds packets back to back in one buffer, in GSO batches that the kernel takes as one datagram and cuts up again.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use ferroce_device::port::{LOOPBACK_IFINDEX, Port};
use ferroce_engine::{Extent, Fault, Payload, Route};
use ferroce_provider::{Errno, Error};
use ferroce_wire::cm::Recipient;
use ferroce_wire::icrc::PseudoHeader;
use ferroce_wire::{Headers, ICRC_LEN, MAX_PACKET_LEN, Opcode, Position, Transport, cm};

use super::envelope::{Envelope, LOCAL_GROUP};
use super::is_response;
use super::pseudo_header::PseudoHeaderCache;
use super::sys::{self, Outgoing, SEND_BATCH, is_plain_loopback};
use crate::host::slot_of;
use crate::packet::{Sink, TxPacket, gather};
use crate::wire::Wire;
use crate::{lock, outage};

/// The largest UDP payload over IPv4.
const GSO_BYTES: usize = 65_507;
/// The most segments that every kernel takes.
const GSO_PACKETS: u16 = 64;
/// A multicast packet is built twice.
const RESERVE_BYTES: usize = 2 * MAX_PACKET_LEN + size_of::<Envelope>();
/// Small enough to stay in the cache, and to let the receiver start early.
const BUFFER_BYTES: usize = 2 * GSO_BYTES + RESERVE_BYTES;
/// How soon a full socket buffer is tried again.
const RETRY: Duration = Duration::from_micros(100);
/// How many destinations' failures are remembered, and for how long.
const FAILURES: (usize, Duration) = (16, Duration::from_secs(10));

/// Packets of one length and a last that may be shorter, all for one process.
#[derive(Debug)]
struct GsoBatch {
    /// As the engine gave it.
    route: Route,
    /// The interface to name to the kernel.
    egress: u32,
    slot: u8,
    udp_port: u16,
    pseudo_header: PseudoHeader,
    start: usize,
    end: usize,
    segment: usize,
    packets: u16,
    /// Whether more may be appended.
    is_open: bool,
    /// The kernel has refused it whole, so it goes packet by packet.
    is_split: bool,
    starts_with_ack: bool,
}

impl GsoBatch {
    #[inline]
    fn serves(&self, route: &Route, slot: u8) -> bool {
        self.is_open && slot == self.slot && *route == self.route
    }

    /// Takes in the packet that has been built at its end.
    #[inline]
    fn append(&mut self, len: usize) {
        (self.end, self.packets) = (self.end + len, self.packets + 1);
        let is_full = self.packets == GSO_PACKETS || self.end - self.start + len > GSO_BYTES;
        self.is_open = len == self.segment && !is_full;
    }

    /// Lets an ACK and the reply that follows it travel as one datagram. Only a batch's last packet may be shorter,
    /// so they change places, and the receiver changes them back.
    fn put_before_ack(&mut self, buffer: &mut [u8], tx_packet: TxPacket<'_>) -> Result<(), Fault> {
        let (len, ack_len) = (tx_packet.packet_len(), self.segment);
        let both = &mut buffer[self.start..][..len + ack_len];
        both.copy_within(..ack_len, len);
        let (request, ack) = both.split_at_mut(len);
        build(request, &self.pseudo_header, 0, tx_packet).inspect_err(|_| request[..ack_len].copy_from_slice(ack))?;
        self.pseudo_header.seal(1, ack);
        (self.end, self.segment, self.packets, self.is_open) = (self.end + len, len, 2, false);
        Ok(())
    }

    /// The bytes that go into one datagram next.
    fn next_len(&self) -> usize {
        if self.is_split { self.segment.min(self.end - self.start) } else { self.end - self.start }
    }
}

pub(crate) struct GsoSender {
    pub(crate) wire: Arc<Wire>,
    buffer: Box<[u8]>,
    used: usize,
    /// Whether the last packet is in the last batch, and was not dropped for want of a route.
    last_is_batched: bool,
    pseudo_headers: PseudoHeaderCache,
    waiting: VecDeque<GsoBatch>,
    pub(crate) offload: bool,
    failures: VecDeque<(IpAddr, Instant, Error)>,
}

impl Sink for GsoSender {
    #[inline]
    fn has_room(&self) -> bool {
        self.used + RESERVE_BYTES <= BUFFER_BYTES && self.waiting.len() + 2 <= SEND_BATCH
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
    pub(super) fn new(wire: Arc<Wire>, offload: bool) -> Self {
        let (buffer, waiting) = (vec![0; BUFFER_BYTES].into(), VecDeque::with_capacity(SEND_BATCH));
        Self {
            wire,
            buffer,
            used: 0,
            last_is_batched: false,
            pseudo_headers: PseudoHeaderCache::default(),
            waiting,
            offload,
            failures: VecDeque::new(),
        }
    }

    fn push_unicast(&mut self, route: &Route, tx_packet: TxPacket<'_>) -> Result<(), Fault> {
        let mut route = *route;
        self.last_is_batched = true;
        let is_loopback = is_plain_loopback(&route);
        if is_loopback && tx_packet.headers.opcode.transport() != Transport::Ud {
            // No router counts it down and no GRH shows it, and without it a plain `sendto` will do.
            route.hop_limit = 0;
        }
        let (slot, len) = (slot_of(tx_packet.headers.dest_qp), tx_packet.packet_len());
        // The first packet decides which process gets a batch, and each MAD may be for another.
        let couples = self.offload && tx_packet.headers.dest_qp != cm::QP;

        let packet = &mut self.buffer[self.used..][..len];
        let mut last = self.waiting.back_mut().filter(|batch| couples && batch.serves(&route, slot));
        if let Some(batch) = last.take_if(|batch| len <= batch.segment) {
            // The kernel numbers a batch's packets from IP ID 0.
            build(packet, &batch.pseudo_header, batch.packets, tx_packet)?;
            self.used += len;
            batch.append(len);
            return Ok(());
        }
        let opcode = tx_packet.headers.opcode;
        if let Some(batch) = last.filter(|batch| batch.starts_with_ack && batch.packets == 1)
            && opcode.position() == Position::Only
            && !is_response(opcode.kind())
        {
            batch.put_before_ack(&mut self.buffer, tx_packet)?;
            self.used = batch.end;
            return Ok(());
        }
        let egress = if is_loopback && !self.wire.has_outage.load(Relaxed) { Ok(0) } else { self.egress(&route) };
        match egress {
            Ok(egress) => {
                let udp_ports = (self.wire.udp_ports.own(), self.udp_port_for(&route, tx_packet));
                let batch = self.start_batch(route, egress, udp_ports, &[], tx_packet)?;
                // Sealing it again would mend a bit that was flipped on purpose.
                (batch.is_open, batch.starts_with_ack) =
                    (couples, opcode == Opcode::RC_ACKNOWLEDGE && tx_packet.flip.is_none());
            }
            Err(error) => {
                self.last_is_batched = false;
                self.remember(route.destination, error);
            }
        }
        Ok(())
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
        let Some(batch) = self.waiting.back_mut().filter(|_| self.last_is_batched) else { return 0 };
        let (len, before) = (headers.packet_len(mtu as usize), batch.packets);
        let mut headers = *headers;
        for piece in memory.pieces(mtu) {
            if !batch.is_open || self.used + RESERVE_BYTES > BUFFER_BYTES {
                break;
            }
            headers.psn = headers.psn.wrapping_add(1) & 0xff_ffff;
            let tx_packet = TxPacket { headers: &headers, payload: Payload::Memory(&[piece]), flip: None };
            if build(&mut self.buffer[self.used..][..len], &batch.pseudo_header, batch.packets, tx_packet).is_err() {
                break;
            }
            self.used += len;
            batch.append(len);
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
        let copy =
            self.start_batch(looped, LOOPBACK_IFINDEX, (shared, shared), Envelope::new(route).bytes(), tx_packet)?;
        copy.udp_port = own;
        let bytes = copy.start..copy.end;
        for port in self.wire.udp_ports.others() {
            // Loopback takes a datagram at once, or drops it.
            _ = sys::send(&self.wire.socket, &[Outgoing::new(&looped, port, &self.buffer[bytes.clone()], None)]);
        }

        let egress = Some(lock(&self.wire.nics).own()).filter(|port| port.multicast_leaves(route)).map(Port::ifindex);
        if let Some(egress) = egress {
            self.start_batch(*route, egress, (shared, shared), &[], tx_packet)?;
        }
        Ok(())
    }

    fn start_batch(
        &mut self,
        route: Route,
        egress: u32,
        (source_port, udp_port): (u16, u16),
        prefix: &[u8],
        tx_packet: TxPacket<'_>,
    ) -> Result<&mut GsoBatch, Fault> {
        let (source, destination) =
            (SocketAddr::new(route.source, source_port), SocketAddr::new(route.destination, udp_port));
        let pseudo_header = *self.pseudo_headers.get(source, destination);
        let (start, segment) = (self.used, prefix.len() + tx_packet.packet_len());
        let (front, packet) = self.buffer[start..][..segment].split_at_mut(prefix.len());
        front.copy_from_slice(prefix);
        build(packet, &pseudo_header, 0, tx_packet)?;
        self.used += segment;
        let (slot, end) = (slot_of(tx_packet.headers.dest_qp), self.used);
        let batch = GsoBatch {
            route,
            egress,
            slot,
            udp_port,
            pseudo_header,
            start,
            end,
            segment,
            packets: 1,
            is_open: false,
            is_split: false,
            starts_with_ack: false,
        };
        let position = self.waiting.len();
        self.waiting.push_back(batch);
        Ok(&mut self.waiting[position])
    }

    /// Sends what waits. What the socket has no room for stays, and the alarm is set.
    #[inline(always)]
    pub(crate) fn flush(&mut self) {
        if !self.waiting.is_empty() {
            self.send_waiting();
        }
    }

    fn send_waiting(&mut self) {
        while !self.waiting.is_empty() {
            match self.send_some() {
                Ok(sent) => (0..sent).for_each(|_| self.advance(true)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    return self.wire.alarm.set(Instant::now() + RETRY);
                }
                Err(error) => self.on_refusal(&error),
            }
        }
        self.used = 0;
    }

    fn send_some(&self) -> io::Result<usize> {
        let mut datagrams: ArrayVec<Outgoing<'_>, SEND_BATCH> = ArrayVec::new();
        for batch in &self.waiting {
            let bytes = &self.buffer[batch.start..][..batch.next_len()];
            let segment = (bytes.len() > batch.segment).then_some(batch.segment as u16);
            let route = Route { ifindex: batch.egress, ..batch.route };
            datagrams.push(Outgoing::new(&route, batch.udp_port, bytes, segment));
            if batch.is_split {
                break;
            }
        }
        sys::send(&self.wire.socket, &datagrams)
    }

    /// Is done with the first datagram, which was sent or is lost.
    #[inline]
    fn advance(&mut self, was_sent: bool) {
        let Some(batch) = self.waiting.front_mut() else { return };
        // Only now is it clear that the kernel objected to offload, and not to the packets.
        self.offload &= !(was_sent && batch.is_split && batch.next_len() == batch.segment);
        batch.start += batch.next_len();
        if batch.start == batch.end {
            self.waiting.pop_front();
        }
    }

    #[cold]
    fn on_refusal(&mut self, error: &io::Error) {
        let batch = &mut self.waiting[0];
        let errno = error.raw_os_error().unwrap_or(libc::EIO);
        if batch.next_len() > batch.segment && [libc::EIO, libc::EINVAL].contains(&errno) {
            (batch.is_split, batch.is_open) = (true, false);
            let packets = self.buffer[batch.start..batch.end].chunks_mut(batch.segment);
            return packets.for_each(|packet| batch.pseudo_header.seal(0, packet));
        }
        let (Route { source, destination, .. }, len) = (batch.route, batch.segment);
        let why = match errno {
            libc::EMSGSIZE => format!(
                "a packet of {len} bytes and its IP and UDP headers exceed the MTU of the path to {destination}; \
                 lower the path MTU or raise the interface's"
            ),
            libc::EPERM => format!("this host's firewall dropped a packet to {destination}"),
            _ => format!("cannot send from {source} to {destination}: {error}"),
        };
        self.remember(destination, Errno(errno).because(why));
        self.advance(false);
    }

    #[cold]
    fn remember(&mut self, destination: IpAddr, error: Error) {
        self.failures.retain(|(known, ..)| *known != destination);
        self.failures.truncate(FAILURES.0 - 1);
        self.failures.push_front((destination, Instant::now(), error));
    }

    /// Has the link serviced and flushed at `due`. What is overdue waits for room, and is tried again shortly.
    pub(crate) fn call_back(&self, now: Instant, due: Instant) {
        self.wire.alarm.set(if due > now { due } else { now + RETRY });
    }

    pub(crate) fn last_failure(&self, destination: IpAddr) -> Option<Error> {
        let (_, time, error) = self.failures.iter().find(|(known, ..)| *known == destination)?;
        (time.elapsed() < FAILURES.1).then(|| error.clone())
    }
}

/// Fills `packet`, which has the right length, reading the payload once.
#[inline(always)]
fn build(packet: &mut [u8], pseudo_header: &PseudoHeader, ip_id: u16, tx_packet: TxPacket<'_>) -> Result<(), Fault> {
    let TxPacket { headers, payload, .. } = tx_packet;
    let (len, size) = (packet.len(), payload.size());
    let header_len = headers.emit(size, packet);
    let (front, rest) = packet.split_at_mut(header_len);
    let (body, rest) = rest.split_at_mut(size);
    let (padding, trailer) = rest.split_at_mut(rest.len() - ICRC_LEN);

    let mut icrc = pseudo_header.start(ip_id, len, front);
    gather(payload, body, Some(&mut icrc))?;
    if !padding.is_empty() {
        padding.fill(0);
        icrc.update(padding);
    }
    trailer.copy_from_slice(&icrc.finish());
    tx_packet.damage(packet);
    Ok(())
}
