//! Real frames on the simulated network.

use std::net::SocketAddr;
use std::time::Duration;

use etherparse::{LinkSlice, NetSlice, PacketBuilder, SlicedPacket, TransportSlice};
use ferroce_sim::{Ecn, Emulation, LinkSpec, RoceFrame, SwitchSpec, Threshold, Topology};
use ferroce_wire::icrc::PseudoHeader;
use ferroce_wire::{Extra, Headers, Kind, Opcode, Packet, Position, TRIMMED_DSCP, Transport, UDP_PORT};

/// A byte takes 10 ns.
const LINK: LinkSpec = LinkSpec::new(800_000_000, Duration::from_micros(1));
const IP_ID: u16 = 7;
const ECT: u8 = 0b10;
const SEND: Opcode = rc(Kind::Send, Position::Only);

const fn rc(kind: Kind, position: Position) -> Opcode {
    Opcode::new(Transport::Rc, kind, position, Extra::None).unwrap()
}

fn icrc(source_port: u16) -> PseudoHeader {
    PseudoHeader::new(SocketAddr::from(([10, 0, 0, 1], source_port)), SocketAddr::from(([10, 0, 0, 2], UDP_PORT)))
}

fn frame(opcode: Opcode, qp: u32, payload: &[u8], source_port: u16) -> Vec<u8> {
    let headers = Headers { ack_request: opcode == SEND, ..Headers::new(opcode, qp, 0) };
    let mut packet = vec![0; headers.packet_len(payload.len())];
    let header_len = headers.emit(payload.len(), &mut packet);
    packet[header_len..][..payload.len()].copy_from_slice(payload);
    icrc(source_port).seal(IP_ID, &mut packet);
    let mut ip = etherparse::Ipv4Header::new(0, 64, etherparse::IpNumber::UDP, [10, 0, 0, 1], [10, 0, 0, 2]).unwrap();
    (ip.identification, ip.ecn) = (IP_ID, ECT.try_into().unwrap());
    let builder = PacketBuilder::ethernet2([2; 6], [4; 6]).ip(etherparse::IpHeaders::Ipv4(ip, Default::default()));
    let mut frame = Vec::new();
    builder.udp(source_port, UDP_PORT).write(&mut frame, &packet).unwrap();
    frame
}

fn send(fabric: &mut Emulation, from: usize, to: usize, frame: &[u8], tag: u64) {
    fabric.send(from, to, &RoceFrame::parse(frame, UDP_PORT).unwrap(), tag).unwrap();
}

/// What a host would see of a frame.
struct Arrival {
    tag: u64,
    time: Duration,
    traffic_class: u8,
    payload: Vec<u8>,
    has_right_icrc: bool,
}

fn arrivals(fabric: &mut Emulation) -> Vec<Arrival> {
    let next = || {
        let delivery = fabric.run_until(Duration::from_secs(10)).unwrap()?;
        let SlicedPacket {
            link: Some(LinkSlice::Ethernet2(_)),
            net: Some(NetSlice::Ipv4(ip)),
            transport: Some(TransportSlice::Udp(udp)),
            ..
        } = SlicedPacket::from_ethernet(delivery.frame).unwrap()
        else {
            panic!("not UDP over IPv4");
        };
        let ip = ip.header().to_header();
        assert_eq!((ip.header_checksum, ip.identification, udp.checksum()), (ip.calc_header_checksum(), IP_ID, 0));
        Some(Arrival {
            tag: delivery.tag,
            time: delivery.arrived,
            traffic_class: ip.dscp.value() << 2 | ip.ecn.value(),
            payload: Packet::parse(udp.payload()).unwrap().payload.to_vec(),
            has_right_icrc: icrc(udp.source_port()).verify(udp.payload()) == Some(IP_ID),
        })
    };
    std::iter::from_fn(next).collect()
}

fn star(switches: &SwitchSpec) -> Emulation {
    Emulation::new(&Topology::star(3, LINK).unwrap(), switches, 1).unwrap()
}

/// Two hosts send 20 copies each to a third.
fn incast(switches: &SwitchSpec, frame: &[u8]) -> (Emulation, Vec<Arrival>) {
    let mut fabric = star(switches);
    (0..40).for_each(|tag| send(&mut fabric, tag as usize % 2, 2, frame, tag));
    let arrivals = arrivals(&mut fabric);
    (fabric, arrivals)
}

#[test]
fn a_frame_arrives_whole_after_two_links() {
    let mut fabric = star(&SwitchSpec::default());
    assert!(fabric.run_until(Duration::from_micros(5)).unwrap().is_none());
    send(&mut fabric, 0, 1, &frame(SEND, 1, &[9; 1001], 50_000), 3);
    let [arrival] = &arrivals(&mut fabric)[..] else { panic!("not one frame") };
    assert_eq!((arrival.tag, arrival.traffic_class, arrival.has_right_icrc), (3, ECT, true));
    assert_eq!(arrival.payload, [9; 1001]);
    // The padded payload, 62 bytes of headers and checksums, and 20 between frames.
    assert_eq!(arrival.time, Duration::from_nanos(5000 + 2 * (10 * (1004 + 62 + 20) + 1000)));
}

#[test]
fn marks_keep_the_checksums_right() {
    let mut switches = SwitchSpec::default();
    switches.ecn = Some(Ecn::new(2000, 2000, 1.0));
    let (fabric, arrivals) = incast(&switches, &frame(SEND, 1, &[9; 1024], 50_000));
    let marked = arrivals.iter().filter(|arrival| arrival.traffic_class == 0b11).count() as u64;
    assert!(marked > 20 && marked == fabric.network().switch_stats(0).unwrap().marks, "{marked}");
    assert!(arrivals.iter().all(|arrival| arrival.has_right_icrc));
}

#[test]
fn a_trimmed_packet_has_a_right_icrc_only_if_it_had_one() {
    let mut switches = SwitchSpec::default();
    (switches.pfc, switches.trim, switches.queue_limit) = (None, true, Some(Threshold::Static(8000)));
    for is_damaged in [false, true] {
        let mut frame = frame(SEND, 1, &[9; 1021], 50_000);
        frame[100] ^= u8::from(is_damaged);
        let (fabric, arrivals) = incast(&switches, &frame);
        let (trimmed, whole): (Vec<_>, Vec<_>) = arrivals.iter().partition(|arrival| arrival.payload.is_empty());
        assert_eq!((trimmed.len() as u64, arrivals.len()), (fabric.network().switch_stats(0).unwrap().trims, 40));
        assert!(trimmed.len() > 5 && trimmed.iter().all(|arrival| arrival.traffic_class == TRIMMED_DSCP << 2 | ECT));
        assert!(whole.iter().all(|arrival| arrival.traffic_class == ECT));
        assert!(arrivals.iter().all(|arrival| arrival.has_right_icrc != is_damaged));
    }
}

#[test]
fn paused_hosts_lose_nothing() {
    let mut switches = SwitchSpec::default();
    switches.pfc.as_mut().unwrap().threshold = Threshold::Static(4000);
    let (fabric, arrivals) = incast(&switches, &frame(SEND, 1, &[9; 1024], 50_000));
    let stats = fabric.network().switch_stats(0).unwrap();
    assert!(stats.pauses > 0 && stats.peak_buffered < 15_000, "{stats:?}");
    assert_eq!((arrivals.len(), fabric.network().packets_under_way()), (40, 0));
}

#[test]
fn qps_take_turns_and_an_ack_overtakes_all_but_its_own_responses() {
    let mut fabric = star(&SwitchSpec::default());
    let (write, response, ack) =
        (rc(Kind::Write, Position::Middle), rc(Kind::ReadResponse, Position::Middle), Opcode::RC_ACKNOWLEDGE);
    let sent = [(write, 1), (write, 1), (write, 1), (write, 1), (response, 2), (response, 2), (ack, 2), (ack, 1)];
    for (tag, (opcode, qp)) in sent.into_iter().enumerate() {
        send(&mut fabric, 0, 1, &frame(opcode, qp, if opcode == ack { &[] } else { &[0; 256] }, 50_000), tag as u64);
    }
    let order: Vec<_> = arrivals(&mut fabric).iter().map(|arrival| arrival.tag).collect();
    assert_eq!(order, [0, 7, 1, 4, 2, 5, 3, 6]);
}

#[test]
fn the_source_port_chooses_the_path() {
    let paths_taken = |ports: &mut dyn Iterator<Item = u16>| {
        let tree = Topology::fat_tree(4, LINK, LINK).unwrap();
        let mut fabric = Emulation::new(&tree, &SwitchSpec::default(), 1).unwrap();
        ports.for_each(|port| send(&mut fabric, 0, 15, &frame(SEND, 1, &[], port), 0));
        assert_eq!(arrivals(&mut fabric).len(), 64);
        (16..20).filter(|&core| fabric.network().switch_stats(core).unwrap().peak_buffered > 0).count()
    };
    assert_eq!((paths_taken(&mut [50_000; 64].into_iter()), paths_taken(&mut (50_000..50_064))), (1, 4));
}

#[test]
fn a_hosts_response_time_counts_from_the_last_copy_of_a_request() {
    let mut fabric = star(&SwitchSpec::default());
    let request = frame(SEND, 1, &[], 50_000);
    for _ in 0..2 {
        send(&mut fabric, 0, 1, &request, 0);
        assert!(fabric.run_until(Duration::MAX).unwrap().is_some());
        assert!(fabric.run_until(fabric.now() + Duration::from_micros(70)).unwrap().is_none());
    }
    send(&mut fabric, 1, 0, &frame(Opcode::RC_ACKNOWLEDGE, 2, &[], 50_000), 0);
    assert_eq!(fabric.mean_response_time(), Duration::from_micros(70));
}

#[test]
fn other_frames_and_cut_ones_are_not_roce() {
    let frame = frame(SEND, 1, &[9; 8], 50_000);
    assert!(RoceFrame::parse(&frame, UDP_PORT).is_some() && RoceFrame::parse(&frame, 53).is_none());
    assert!((0..frame.len()).all(|len| RoceFrame::parse(&frame[..len], UDP_PORT).is_none()));
    for bit in 0..8 * frame.len() {
        let (mut damaged, mut fabric) = (frame.clone(), star(&SwitchSpec::default()));
        damaged[bit / 8] ^= 1 << (bit % 8);
        if RoceFrame::parse(&damaged, UDP_PORT).is_some() {
            send(&mut fabric, 0, 1, &damaged, 0);
            assert!(fabric.run_until(Duration::from_secs(1)).unwrap().is_some());
        }
    }
}
