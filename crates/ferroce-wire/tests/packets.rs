//! The opcode table, and packets well and badly formed.

use std::net::IpAddr;

use ferroce_testkit::seeded::seeded;
use ferroce_wire::extension::{HopRecord, Offer, Report};
use ferroce_wire::{
    Extra, Headers, ICRC_LEN, Kind, MAX_HEADER_LEN, MAX_PACKET_LEN, Opcode, Packet, ParseError, Position, Syndrome,
    Transport, grh,
};
use proptest::collection::vec;
use proptest::prelude::*;

fn opcodes() -> impl Iterator<Item = Opcode> {
    (0..=255).filter_map(Opcode::from_byte)
}

#[test]
fn the_table_holds_exactly_these_opcodes_and_header_lengths() {
    let message = [12, 12, 12, 16, 12, 16, 28, 12, 12, 16, 28, 32];
    let mut expected: Vec<(u8, usize)> = (0x00..)
        .zip(message)
        .chain((0x0c..).zip([28, 16, 12, 16, 16, 16, 24, 40, 40]))
        .chain([(0x16, 16), (0x17, 16), (0x1d, 28)])
        .chain((0x20..).zip(message))
        .chain([(0x64, 20), (0x65, 24), (0x81, 28), (0xc0, 16), (0xc1, 16)])
        .collect();
    let sequenced = expected.iter().filter(|(byte, _)| *byte < 0x20).map(|(byte, len)| (byte + 0xe0, len + 8));
    expected.extend(Vec::from_iter(sequenced));
    assert_eq!(opcodes().map(|op| (op.byte(), op.header_len())).collect::<Vec<_>>(), expected);
    assert_eq!(opcodes().map(Opcode::header_len).max(), Some(MAX_HEADER_LEN));
    let longest = opcodes().filter(|op| op.has_payload()).map(|op| Headers::new(op, 0, 0).packet_len(4096)).max();
    assert_eq!(longest, Some(MAX_PACKET_LEN));
}

#[test]
fn an_opcode_is_found_by_its_meaning() {
    for op in opcodes().filter(|op| !op.is_extension()) {
        assert_eq!(Opcode::new(op.transport(), op.kind(), op.position(), op.extra()), Some(op));
    }
    assert_eq!(Opcode::new(Transport::Uc, Kind::ReadRequest, Position::Only, Extra::None), None);
    assert_eq!(Opcode::new(Transport::Ud, Kind::Send, Position::First, Extra::None), None);
    assert_eq!(Opcode::new(Transport::Rc, Kind::Send, Position::Middle, Extra::Immediate), None);
    assert_eq!(Opcode::new(Transport::Rc, Kind::Write, Position::Only, Extra::Invalidate), None);
}

/// These bytes are in docs/protocol.md, and peers of other versions rely on them.
#[test]
fn an_offer_and_a_report_have_the_documented_bytes() {
    let (offer, mut bytes) = (Offer::HELD | Offer::TELEMETRY, [0; 28]);
    offer.headers(0x11, 5).emit(0, &mut bytes);
    assert_eq!(hex::encode(bytes), "0a40ffff0000001180c00005666572726f6365010000000500000000");
    assert_eq!(Offer::parse(&offer.headers(0x11, 5)), Some(offer));

    let [time, queue, sent] = [1, 2, 3].map(u32::to_be_bytes);
    let hops = [HopRecord { time, queue, sent, rate: 1f32.to_be_bytes() }];
    let (report, mut bytes) = (Report { marked: 0x400, hops: &hops, held: &[5] }, Vec::new());
    report.emit(|part| bytes.extend(part));
    assert_eq!(hex::encode(&bytes), "01010000000004000000000100000002000000033f80000005");
    assert_eq!(Report::parse(&bytes), Some(report));
    assert!((0..Report::len(1, 0)).all(|len| Report::parse(&bytes[..len]).is_none()));
    assert_eq!(Report::parse(&[2, 0, 0, 0, 0, 0, 0, 0]), None);
}

#[test]
fn opcodes_have_their_usual_names() {
    for (byte, name) in [
        (0x09, "RC RDMA WRITE Last with Immediate"),
        (0x0e, "RC RDMA READ Response Middle"),
        (0x13, "RC CmpSwap"),
        (0x17, "RC SEND Only with Invalidate"),
        (0x20, "UC SEND First"),
        (0x81, "CNP"),
    ] {
        assert_eq!(Opcode::from_byte(byte).unwrap().to_string(), name);
    }
}

#[test]
fn every_syndrome_byte_survives() {
    for byte in 0..=255 {
        let syndrome = Syndrome::from_byte(byte);
        assert_eq!(syndrome.byte(), byte);
        assert_eq!(matches!(syndrome, Syndrome::Reserved(_)), !matches!(byte, 0x00..=0x3f | 0x60..=0x63));
    }
}

#[test]
fn malformed_datagrams_say_what_is_wrong() {
    for (opcode, flags, len, error) in [
        (0x04, 0x00, 15, ParseError::Truncated { len: 15 }),
        (0x0a, 0x00, 28, ParseError::Truncated { len: 28 }),
        (0x04, 0x10, 16, ParseError::Truncated { len: 16 }),
        (0x04, 0x00, 18, ParseError::Unaligned { len: 18 }),
        (0x04, 0x01, 16, ParseError::Version(1)),
        (0x15, 0x00, 16, ParseError::UnknownOpcode(0x15)),
        (0x11, 0x00, 24, ParseError::UnexpectedPayload(Opcode::RC_ACKNOWLEDGE)),
    ] {
        let mut datagram = vec![0; len];
        datagram[..2].copy_from_slice(&[opcode, flags]);
        assert_eq!(Packet::parse(&datagram), Err(error));
    }
}

#[test]
fn sequence_numbers_wrap_without_touching_their_neighbours() {
    let mut bytes = [0; 16];
    Headers { msn: 0x0100_0003, ..Headers::new(Opcode::RC_ACKNOWLEDGE, 0xff00_0001, 0xff00_0002) }.emit(0, &mut bytes);
    assert_eq!(bytes, [0x11, 0x40, 0xff, 0xff, 0, 0, 0, 1, 0, 0, 0, 2, 0, 0, 0, 3]);
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn no_bytes_panic(bytes in vec(any::<u8>(), 0..64), grh: [u8; 40]) {
        if let Ok(packet) = Packet::parse(&bytes) {
            prop_assert!(packet.payload.len() < bytes.len());
        }
        prop_assert_eq!(grh::parse(&grh).is_some(), grh[0] >> 4 == 6 || grh[20] == 0x45);
    }

    #[test]
    fn every_opcode_round_trips(mut raw: [u8; MAX_HEADER_LEN + ICRC_LEN], payload in vec(any::<u8>(), 0..20)) {
        for opcode in opcodes() {
            (raw[0], raw[1]) = (opcode.byte(), raw[1] & 0xc0);
            let headers = Packet::parse(&raw[..opcode.header_len() + ICRC_LEN]).unwrap().headers;
            let payload = if opcode.has_payload() { &payload[..] } else { &[] };
            let mut packet = vec![0; headers.packet_len(payload.len())];
            let header_len = headers.emit(payload.len(), &mut packet);
            packet[header_len..][..payload.len()].copy_from_slice(payload);
            prop_assert_eq!(Packet::parse(&packet), Ok(Packet { headers, payload }));
        }
    }

    #[test]
    fn a_grh_round_trips(v4: [[u8; 4]; 2], v6: [[u8; 16]; 2], traffic_class: u8, hop_limit: u8, junk: [u8; 20]) {
        for [source, destination] in [v4.map(IpAddr::from), v6.map(IpAddr::from)] {
            let mut bytes = grh::build(source, destination, traffic_class, hop_limit, 100);
            if source.is_ipv4() {
                bytes[..20].copy_from_slice(&junk);
            }
            let expected = grh::Grh { source, destination, traffic_class, flow_label: 0, hop_limit };
            prop_assert_eq!(grh::parse(&bytes), Some(expected));
        }
    }
}

/// These bytes are in docs/protocol.md too.
#[test]
fn the_multipath_headers_have_these_bytes() {
    use ferroce_wire::multipath::{Arrival, Sack, Sequencing};

    let opcode = Opcode::from_byte(0x07).unwrap();
    let sequencing = Sequencing::new(0x01_0203, 2, 0x04_05ff, 4097);
    let mut packet = [0; 20];
    Headers { sequencing, ..Headers::new(opcode.sequenced(), 0, 0) }.emit(0, &mut packet);
    assert_eq!((packet[0], &packet[12..]), (0xe7, &[0, 1, 2, 3, 4, 5, 0x20, 2][..]));
    assert_eq!((opcode.sequenced().standard(), sequencing.backlog()), (opcode, 8192));
    assert_eq!([0xff_ff00, 0x10_0000].map(|earlier| sequencing.spent(earlier)), [Some(0x0104_0500), None]);

    let (arrivals, mut bytes) = ([Arrival::new(sequencing, true, false)], Vec::new());
    let sack =
        Sack { serial: 9, expected: 7, granted: Some(8), is_continued: false, arrivals: &arrivals, bitmap: &[0, 6] };
    sack.emit(|part| bytes.extend_from_slice(part));
    assert_eq!(bytes, [0x80, 0, 0, 7, 0, 0, 0, 8, 0, 9, 0, 1, 0x82, 1, 2, 3, 0, 6]);
    assert_eq!((Sack::parse(&bytes), Sack::parse(&bytes[..15])), (Some(sack), None));
}
