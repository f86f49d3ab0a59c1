//! Reads a real RoCE frame, and writes into it what the switches have done.

use std::net::{Ipv4Addr, SocketAddr};

use etherparse::{IpDscp, IpEcn, IpNumber, Ipv4Header, Ipv4HeaderSlice, UdpHeader};
use ferroce_engine::Route;
use ferroce_wire::ethernet::{HEADER_LEN, IPV4, IPV4_LEN, UDP_LEN};
use ferroce_wire::icrc::PseudoHeader;
use ferroce_wire::{Headers, MAX_PAYLOAD_LEN, Packet};

const UDP_START: usize = HEADER_LEN + IPV4_LEN;
const PACKET_START: usize = UDP_START + UDP_LEN;

/// An Ethernet frame that holds a RoCE v2 packet over IPv4.
///
/// ```
/// assert!(ferroce_sim::RoceFrame::parse(&[0; 64], 4791).is_none());
/// ```
#[derive(Clone, Copy, Debug)]
pub struct RoceFrame<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) route: Route,
    pub(super) packet: Packet<'a>,
}

impl<'a> RoceFrame<'a> {
    /// `None` unless it is a well-formed packet for this UDP port. As in a switch, the ICRC is not checked.
    pub fn parse(frame: &'a [u8], udp_port: u16) -> Option<Self> {
        let (ip, udp) = ip_and_udp(frame).filter(|(_, udp)| udp.destination_port == udp_port)?;
        let bytes = frame.get(..UDP_START + usize::from(udp.length))?;
        let packet = Packet::parse(bytes.get(PACKET_START..)?).ok()?;
        let route = Route {
            source: ip.source_addr().into(),
            destination: ip.destination_addr().into(),
            ifindex: 0,
            traffic_class: ip.dcp().value() << 2 | ip.ecn().value(),
            hop_limit: ip.ttl(),
            source_port: udp.source_port,
        };
        (packet.payload.len() <= MAX_PAYLOAD_LEN).then_some(Self { bytes, route, packet })
    }
}

fn ip_and_udp(frame: &[u8]) -> Option<(Ipv4HeaderSlice<'_>, UdpHeader)> {
    let ip = Ipv4HeaderSlice::from_slice(frame.get(HEADER_LEN - IPV4.len()..)?.strip_prefix(&IPV4)?).ok()?;
    let is_plain_udp = ip.protocol() == IpNumber::UDP && ip.options().is_empty() && !ip.is_fragmenting_payload();
    let (udp, _) = UdpHeader::from_slice(&frame[UDP_START..]).ok().filter(|_| is_plain_udp)?;
    Some((ip, udp))
}

/// Sets the traffic class of a frame that has been parsed, and cuts it down to `trimmed` if there are such headers.
pub(super) fn rewrite(frame: &mut Vec<u8>, traffic_class: u8, trimmed: Option<&Headers>) {
    let (ip, mut udp) = ip_and_udp(frame).expect("the frame has been parsed before");
    let mut ip = ip.to_header();
    if let Some(headers) = trimmed {
        trim(frame, &ip, &udp, headers);
    }
    ip.dscp = IpDscp::try_new(traffic_class >> 2).expect("six bits are left");
    ip.ecn = IpEcn::try_new(traffic_class & 3).expect("two bits are left");
    ip.total_len = (frame.len() - HEADER_LEN) as u16;
    ip.header_checksum = ip.calc_header_checksum();
    // The sender's kernel may have left the checksum to its interface. NICs send none either.
    (udp.length, udp.checksum) = ((frame.len() - UDP_START) as u16, 0);
    frame[HEADER_LEN..UDP_START].copy_from_slice(&ip.to_bytes());
    frame[UDP_START..PACKET_START].copy_from_slice(&udp.to_bytes());
}

fn trim(frame: &mut Vec<u8>, ip: &Ipv4Header, udp: &UdpHeader, headers: &Headers) {
    let end = |address, port| SocketAddr::from((Ipv4Addr::from(address), port));
    let icrc = PseudoHeader::new(end(ip.source, udp.source_port), end(ip.destination, udp.destination_port));
    let is_intact = icrc.verify_expecting(ip.identification, &frame[PACKET_START..]) == Some(ip.identification);
    frame.truncate(PACKET_START + headers.packet_len(0));
    let packet = &mut frame[PACKET_START..];
    headers.emit(0, packet);
    icrc.seal(ip.identification, packet);
    // A right ICRC would vouch for headers that may be what was damaged.
    if let (false, [.., last]) = (is_intact, packet) {
        *last = !*last;
    }
}
