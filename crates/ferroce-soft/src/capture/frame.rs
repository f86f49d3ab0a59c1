//! A packet in the Ethernet frame that a NIC would send it in.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use ferroce_engine::{Fault, Route};
use ferroce_provider::Gid;
use ferroce_wire::ethernet::{self, HEADER_LEN as ETHERNET_LEN, IPV4, IPV4_LEN, UDP_LEN};
use ferroce_wire::icrc::PseudoHeader;
use ferroce_wire::{MAX_PACKET_LEN, Packet, UDP_PORT, grh};

use crate::packet::{TxPacket, gather};

const DEFAULT_HOP_LIMIT: u8 = 64;

pub(super) const MAX_FRAME_LEN: usize = ETHERNET_LEN + grh::LEN + UDP_LEN + MAX_PACKET_LEN;

/// Who wrote a frame. It is the first byte of the source MAC address, a locally administered one either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CapturePoint {
    Sender = 0x02,
    Receiver = 0x06,
}

pub(super) struct Framer {
    source_port: u16,
    frame: Vec<u8>,
    /// Where the last frame's packet and payload are.
    packet_at: usize,
    payload: Range<usize>,
}

impl Framer {
    pub(super) fn new(source_port: u16) -> Self {
        Self { source_port, frame: Vec::with_capacity(MAX_FRAME_LEN), packet_at: 0, payload: 0..0 }
    }

    /// The destination port is RoCE's whatever the device's is, since that is what Wireshark goes by.
    pub(super) fn frame(
        &mut self,
        point: CapturePoint,
        route: &Route,
        tx_packet: TxPacket<'_>,
    ) -> Result<&[u8], Fault> {
        let (&Route { source, destination, traffic_class, hop_limit, .. }, len) = (route, tx_packet.packet_len());
        self.packet_at = ethernet::overhead(source, destination);
        let hop_limit = if hop_limit == 0 { DEFAULT_HOP_LIMIT } else { hop_limit };
        let macs = [mac(CapturePoint::Sender, destination), mac(point, source)];
        let source = SocketAddr::new(source, if route.source_port == 0 { self.source_port } else { route.source_port });

        let frame = &mut self.frame;
        frame.clear();
        frame.extend(ethernet::headers(macs, source, destination, traffic_class, hop_limit, len));
        frame.resize(self.packet_at + len, 0);

        let payload_at =
            self.packet_at + tx_packet.headers.emit(tx_packet.payload.size(), &mut frame[self.packet_at..]);
        self.payload = payload_at..payload_at + tx_packet.payload.size();
        gather(tx_packet.payload, &mut frame[self.payload.clone()], None)?;
        let pseudo_header = PseudoHeader::new(source, SocketAddr::new(destination, UDP_PORT));
        pseudo_header.seal(0, &mut frame[self.packet_at..]);
        tx_packet.damage(&mut frame[self.packet_at..]);
        // NICs leave the UDP checksum out, but over IPv6 Wireshark calls that an error.
        if !frame[..ETHERNET_LEN].ends_with(&IPV4) {
            let checksum = udp_checksum(&frame[ETHERNET_LEN..]);
            frame[self.packet_at - 2..self.packet_at].copy_from_slice(&checksum.to_be_bytes());
        }
        Ok(frame)
    }

    /// The last frame's packet.
    pub(super) fn packet_mut(&mut self) -> &mut [u8] {
        &mut self.frame[self.packet_at..]
    }

    /// That packet's payload.
    pub(super) fn payload(&self) -> &[u8] {
        &self.frame[self.payload.clone()]
    }
}

fn mac(point: CapturePoint, ip: IpAddr) -> [u8; 6] {
    let [.., a, b, c, d] = Gid::from(ip).0;
    match ip {
        IpAddr::V4(ip) if ip.is_multicast() => [0x01, 0x00, 0x5e, b & 0x7f, c, d],
        IpAddr::V6(ip) if ip.is_multicast() => [0x33, 0x33, a, b, c, d],
        _ => [point as u8, 0, a, b, c, d],
    }
}

/// Of an IPv6 packet of even length.
fn udp_checksum(ip: &[u8]) -> u16 {
    const ADDRESSES_AT: usize = 8;
    const PROTOCOL: u32 = 17;
    let words = ip[ADDRESSES_AT..].as_chunks().0.iter().map(|&word| u32::from(u16::from_be_bytes(word)));
    let sum = words.sum::<u32>() + (ip.len() - grh::LEN) as u32 + PROTOCOL;
    // A sum of zero comes out as all ones, as UDP wants it.
    !((sum % 0xffff) as u16)
}

/// A frame, read back.
pub(super) struct Seen<'a> {
    pub(super) point: CapturePoint,
    pub(super) source: IpAddr,
    pub(super) destination: IpAddr,
    pub(super) packet: Packet<'a>,
}

pub(super) fn parse(frame: &[u8]) -> Option<Seen<'_>> {
    let (ethernet, rest) = frame.split_first_chunk::<ETHERNET_LEN>()?;
    let (ip, udp) = rest.split_at_checked(if ethernet.ends_with(&IPV4) { IPV4_LEN } else { grh::LEN })?;
    let mut header = [0; grh::LEN];
    header[grh::LEN - ip.len()..].copy_from_slice(ip);
    let header = grh::parse(&header)?;
    Some(Seen {
        point: if ethernet[6] == CapturePoint::Sender as u8 { CapturePoint::Sender } else { CapturePoint::Receiver },
        source: header.source.to_canonical(),
        destination: header.destination.to_canonical(),
        packet: Packet::parse(udp.get(UDP_LEN..)?).ok()?,
    })
}
