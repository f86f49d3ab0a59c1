//! A GSO batch: packets back to back, which the kernel takes as one datagram and cuts up again.

use std::sync::Arc;

use ferroce_engine::{BATCH_BYTES, BATCH_PACKETS, Fault, Origin, Route};
use ferroce_wire::ICRC_LEN;
use ferroce_wire::icrc::PseudoHeader;

use super::sources::Source;
use super::sys::Outgoing;
use crate::packet::{TxPacket, gather};

/// Packets of one length and a last that may be shorter, all for one process.
pub(super) struct Batch {
    /// As the engine gave it.
    pub(super) route: Route,
    /// The interface to name to the kernel.
    pub(super) egress: u32,
    pub(super) slot: u8,
    /// The socket that it leaves by, unless that is the one which receives.
    pub(super) source: Option<Arc<Source>>,
    pub(super) udp_port: u16,
    pub(super) pseudo_header: PseudoHeader,
    /// Where it lies in its outbox.
    pub(super) start: usize,
    pub(super) end: usize,
    pub(super) segment: usize,
    pub(super) packets: u16,
    /// Where all its packets are from, if the engine can tell when they have arrived, and the last one's PSN.
    pub(super) origin: Option<Origin>,
    pub(super) last_psn: u32,
    /// Whether more may be appended.
    pub(super) is_open: bool,
    /// The kernel has refused it whole, so it goes packet by packet.
    pub(super) is_split: bool,
    pub(super) starts_with_ack: bool,
}

impl Batch {
    /// No switch sees a packet that stays on this host, so there the QPs share a batch and its first one's source port.
    #[inline]
    pub(super) fn serves(&self, route: &Route, slot: u8) -> bool {
        let source_port = if route.source == route.destination { self.route.source_port } else { route.source_port };
        self.is_open && slot == self.slot && Route { source_port, ..*route } == self.route
    }

    /// Builds one more packet at its end, which is no longer than the others.
    #[inline(always)]
    pub(super) fn append(&mut self, buffer: &mut [u8], len: usize, tx_packet: TxPacket<'_>) -> Result<(), Fault> {
        // The kernel numbers a batch's packets from IP ID 0.
        build(&mut buffer[self.end..][..len], &self.pseudo_header, self.packets, tx_packet)?;
        (self.end, self.packets, self.last_psn) = (self.end + len, self.packets + 1, tx_packet.headers.psn);
        let is_full = u32::from(self.packets) == BATCH_PACKETS || self.len() + len > BATCH_BYTES as usize;
        self.is_open = len == self.segment && !is_full;
        Ok(())
    }

    /// Lets an ACK and the reply that follows it travel as one datagram. Only a batch's last packet may be shorter,
    /// so they change places, and the receiver changes them back.
    pub(super) fn put_before_ack(&mut self, buffer: &mut [u8], tx_packet: TxPacket<'_>) -> Result<(), Fault> {
        let (len, ack_len) = (tx_packet.packet_len(), self.segment);
        let both = &mut buffer[self.start..][..len + ack_len];
        both.copy_within(..ack_len, len);
        let (request, ack) = both.split_at_mut(len);
        build(request, &self.pseudo_header, 0, tx_packet).inspect_err(|_| request[..ack_len].copy_from_slice(ack))?;
        self.pseudo_header.seal(1, ack);
        (self.end, self.segment, self.packets, self.is_open) = (self.end + len, len, 2, false);
        Ok(())
    }

    /// Has each packet go as a datagram of its own, and so with IP ID 0.
    pub(super) fn split(&mut self, buffer: &mut [u8]) {
        (self.is_split, self.is_open) = (true, false);
        buffer[self.start..self.end].chunks_mut(self.segment).for_each(|packet| self.pseudo_header.seal(0, packet));
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.end - self.start
    }

    /// The bytes that go into one datagram next.
    #[inline]
    pub(super) fn next_len(&self) -> usize {
        if self.is_split { self.segment.min(self.len()) } else { self.len() }
    }

    #[inline]
    pub(super) fn next_datagram<'a>(&self, buffer: &'a [u8]) -> Outgoing<'a> {
        let bytes = &buffer[self.start..][..self.next_len()];
        let segment = (bytes.len() > self.segment).then_some(self.segment as u16);
        match self.source {
            Some(_) => Outgoing::bare((self.route.destination, self.udp_port), bytes, segment),
            None => Outgoing::new(&Route { ifindex: self.egress, ..self.route }, self.udp_port, bytes, segment),
        }
    }
}

/// Fills `packet`, which has the right length, reading the payload once.
#[inline(always)]
pub(super) fn build(
    packet: &mut [u8],
    pseudo_header: &PseudoHeader,
    ip_id: u16,
    tx_packet: TxPacket<'_>,
) -> Result<(), Fault> {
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
