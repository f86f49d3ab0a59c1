//! Links in one process, which to the kernel and to each other are like processes on one host.

use std::collections::BTreeSet;
use std::net::{Ipv6Addr, SocketAddr, UdpSocket};
use std::os::unix::fs::MetadataExt;

use ferroce_device::cm::SharedPorts;
use ferroce_engine::{Extent, Fault, Link, Payload, Route};
use ferroce_provider::Errno;
use ferroce_soft::host::Topic;
use ferroce_soft::link::open;
use ferroce_soft::udp::Drops;
use ferroce_wire::{Headers, MULTICAST_QPN, Opcode, cm, icrc};
use socket2::Socket;

use crate::node::{HERE, Node, ROUTE, TCP, config, nodes, run_until};

const UNMAPPED: Extent = Extent { addr: 8, len: 8 };

/// Sends one packet to each node, waits for them all, and returns whether none had to be forwarded.
fn is_steered(nodes: &mut [Node]) -> bool {
    let forwarded = |nodes: &[Node]| nodes.iter().map(|node| node.rx.forwarded()).sum::<u64>();
    let before = forwarded(nodes);
    for target in 0..nodes.len() {
        nodes[target].got.clear();
        let qp = nodes[target].qp();
        nodes[0].send(&ROUTE, qp, &[b"hello"]);
    }
    run_until(nodes, |nodes| {
        nodes.iter().all(|node| matches!(&node.got[..], [(_, got, _)] if got.dest_qp == node.qp()))
    });
    forwarded(nodes) == before
}

/// A MAD with this attribute, and `field` at `offset` in its message.
pub(crate) fn mad(attribute: u8, offset: usize, field: &[u8]) -> Vec<u8> {
    let mut mad = vec![0; cm::MAD_LEN];
    mad[..4].copy_from_slice(&[1, 7, 2, 3]);
    mad[17] = attribute;
    mad[24 + offset..][..field.len()].copy_from_slice(field);
    mad
}

pub(crate) fn request(port: u16) -> Vec<u8> {
    mad(0x10, 12, &(u32::from(TCP) << 16 | u32::from(port)).to_be_bytes())
}

#[test]
fn packets_of_every_length_arrive_with_their_route() {
    let bytes: Vec<u8> = (0..4096).map(|at| (at % 251) as u8).collect();
    let lengths = [0, 1, 2, 3, 4, 4096, 4096, 4095, 255, 256, 256, 7, 7, 7];
    let payloads = lengths.map(|len| &bytes[..len]);
    for offload in ["on", "off"] {
        let config = config(&[("offload", offload)]);
        let mut nodes = nodes(&config, 2);
        let ends =
            [(HERE, HERE), (HERE, [127, 0, 0, 9].into()), (Ipv6Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into())];
        // With a source port, a socket of its own sends.
        for ((source, destination), source_port) in ends.into_iter().flat_map(|ends| [(ends, 0), (ends, 0xd400)]) {
            if nodes[0].rx.port().entry_of(source).is_none() {
                eprintln!("skipped {source}: this host does not have it");
                continue;
            }
            let (route, qp) = (
                Route { source, destination, ifindex: 1, traffic_class: 0x6a, hop_limit: 7, source_port },
                nodes[1].qp(),
            );
            nodes[1].got.clear();
            nodes[0].send(&route, qp, &payloads);
            run_until(&mut nodes, |nodes| nodes[1].got.len() == payloads.len());
            assert_eq!(nodes[1].payloads(), payloads);
            let seen = nodes[1].got[0].0.source_port;
            assert!(if source_port == 0 { seen == config.port } else { seen >= 0xc000 && seen != config.port });
            let route = Route { source_port: seen, ..route };
            assert!(nodes[1].got.iter().all(|got| got.0 == route), "{:?}", nodes[1].got[0].0);
        }
        assert_eq!(nodes[1].rx.drops(), Drops::default());
    }
}

#[test]
fn equal_packets_and_a_shorter_last_share_a_datagram() {
    let reply_and_ack: [&[u8]; 2] = [&[1; 32], &[]];
    for (payloads, batches) in [(&reply_and_ack[..], 1), (&[&[0; 4096][..]; 16], 2), (&[&[0; 8][..]; 65], 2)] {
        let mut nodes = nodes(&config(&[]), 1);
        let qp = nodes[0].qp();
        nodes[0].send(&ROUTE, qp, payloads);
        run_until(&mut nodes, |nodes| nodes[0].got.len() == payloads.len());
        assert_eq!(nodes[0].datagrams, if nodes[0].tx.offload() { batches } else { payloads.len() });
    }
}

#[test]
fn an_ack_and_the_next_request_share_a_datagram_and_the_ack_comes_first() {
    let (first, only, read_response, ack) = (0x00, 0x04, 0x10, 0x11);
    for (sent, delivered, batches) in [
        ([ack, only], [ack, only], 1),
        ([only, ack], [ack, only], 1),
        ([ack, first], [ack, first], 2),
        ([ack, read_response], [ack, read_response], 2),
        ([read_response, ack], [read_response, ack], 1),
    ] {
        let mut nodes = nodes(&config(&[]), 1);
        for opcode in sent {
            let headers = Headers::new(Opcode::from_byte(opcode).unwrap(), nodes[0].qp(), 0);
            if opcode != ack {
                assert_eq!(nodes[0].tx.send(&ROUTE, &headers, Payload::Memory(&[UNMAPPED])), Err(Fault));
            }
            nodes[0].tx.send(&ROUTE, &headers, Payload::Bytes(if opcode == ack { &[] } else { &[7; 8] })).unwrap();
        }
        nodes[0].tx.flush();
        run_until(&mut nodes, |nodes| nodes[0].got.len() == 2);
        let opcodes = [0, 1].map(|index| nodes[0].got[index].1.opcode.byte());
        assert_eq!((opcodes, nodes[0].datagrams), if nodes[0].tx.offload() { (delivered, batches) } else { (sent, 2) });
    }
}

#[test]
fn a_batch_that_the_kernel_refuses_goes_packet_by_packet() {
    let mut nodes = nodes(&config(&[]), 1);
    // SAFETY: the pointer and the size describe an int.
    let result = unsafe {
        libc::setsockopt(nodes[0].rx.socket_fd(), libc::SOL_SOCKET, libc::SO_NO_CHECK, [1].as_ptr().cast(), 4)
    };
    assert_eq!(result, 0);
    let (qp, payloads) = (nodes[0].qp(), [&b"first"[..], b"other", b"end", b"a longer one", b"and its mate"]);
    nodes[0].send(&ROUTE, qp, &payloads);
    run_until(&mut nodes, |nodes| nodes[0].got.len() == payloads.len());
    assert_eq!(nodes[0].payloads(), payloads);
    assert!(!nodes[0].tx.offload() && nodes[0].tx.last_failure(HERE).is_none());
}

#[test]
fn memory_is_gathered_and_a_fault_sends_nothing() {
    let mut nodes = nodes(&config(&[]), 1);
    let (headers, text) = (Headers::new(Opcode::UD_SEND_ONLY, nodes[0].qp(), 0), b"0123456789");
    let extent = |at: usize, len| Extent { addr: text[at..].as_ptr() as u64, len };
    let mut send = |extents: &[Extent]| nodes[0].tx.send(&ROUTE, &headers, Payload::Memory(extents));
    assert_eq!(send(&[extent(7, 3), extent(0, 2)]), Ok(()));
    assert_eq!(send(&[extent(0, 1), UNMAPPED]), Err(Fault));
    assert_eq!(send(&[extent(2, 5)]), Ok(()));
    nodes[0].tx.flush();
    run_until(&mut nodes, |nodes| nodes[0].got.len() == 2);
    assert_eq!(nodes[0].payloads(), [b"78901", b"23456"]);
}

#[test]
fn bad_packets_are_counted_by_cause() {
    let config = config(&[]);
    let mut nodes = nodes(&config, 1);
    let stranger = UdpSocket::bind((HERE, 0)).unwrap();
    let flow = icrc::PseudoHeader::new(stranger.local_addr().unwrap(), (HERE, config.port).into());
    let slot = nodes[0].rx.slot();
    for (opcode, slot, damage) in [(0x04, slot, 1), (0x1f, slot, 0), (0x04, slot % 254 + 1, 0), (0x04, slot, 0)] {
        let mut packet = [opcode, 0, 0xff, 0xff, 0, slot, 0, 2, 0, 0, 0, 0, 0, 0, 0, 0];
        flow.seal(0x1234, &mut packet);
        packet[11] ^= damage;
        for len in [0, 3, 16] {
            stranger.send_to(&packet[..len], (HERE, config.port)).unwrap();
        }
    }
    run_until(&mut nodes, |nodes| nodes[0].got.len() == 1);
    let drops = nodes[0].rx.drops();
    assert_eq!((drops.icrc, drops.malformed, drops.undeliverable, drops.total()), (5, 1, 1, 7));
}

#[test]
fn delayed_packets_leave_by_the_alarm_and_corrupt_ones_are_caught() {
    let mut nodes = nodes(&config(&[("fault", "delay=2ms,corrupt=50%"), ("seed", "1")]), 1);
    let qp = nodes[0].qp();
    nodes[0].send(&ROUTE, qp, &[&[5; 1000][..]; 40]);
    run_until(&mut nodes, |nodes| nodes[0].got.len() as u64 + nodes[0].rx.drops().icrc == 40);
    assert!((10..30).contains(&nodes[0].got.len()) && nodes[0].payloads().iter().all(|got| got == &[5; 1000]));
}

#[test]
fn steering_is_right_at_once_after_a_join_and_soon_after_any_exit() {
    let config = config(&[]);
    let mut nodes = nodes(&config, 6);
    assert!(is_steered(&mut nodes));
    for leavers in [&[0][..], &[1, 1], &[4, 0, 2], &[5]] {
        let slots: Vec<u8> = leavers.iter().map(|&index| nodes.remove(index).rx.slot()).collect();
        // Nothing is lost even before anyone has noticed.
        is_steered(&mut nodes);
        run_until(&mut nodes, |nodes| nodes.iter().all(|node| slots.iter().all(|slot| node.exits.contains(slot))));
        run_until(&mut nodes, is_steered);
        nodes.extend(leavers.iter().map(|_| Node::new(&config)));
        assert!(is_steered(&mut nodes));
    }
}

#[test]
fn mads_reach_the_process_that_they_name() {
    let mut nodes = nodes(&config(&[]), 4);
    // The kernel is told of the first 128 listeners alone.
    let claims: Vec<_> = (7471..7600).map(|port| nodes[1].rx.claim_port(TCP, port).unwrap()).collect();
    claims.iter().for_each(|claim| nodes[1].rx.listen(TCP, claim.port()));
    let slot = nodes[1].rx.slot();
    let steered = [request(7471), mad(0x13, 4, &[slot, 0, 0, 1]), mad(0x18, 0, &[slot, 0, 0, 1])];
    nodes[0].send(&ROUTE, cm::QP, &steered.each_ref().map(|mad| &mad[..]));
    // The others do not run, as if they were stopped.
    run_until(&mut nodes[1..2], |nodes| nodes[0].got.len() == steered.len());

    nodes[0].send(&ROUTE, cm::QP, &[&request(claims[128].port())[..]; 20]);
    run_until(&mut nodes, |nodes| nodes[1].got.len() == steered.len() + 20);
    assert!(nodes.iter().any(|node| node.rx.forwarded() > 0));

    nodes[1].got.clear();
    let empty = (1..).find(|&slot| nodes.iter().all(|node| node.rx.slot() != slot)).unwrap();
    nodes[0].send(&ROUTE, cm::QP, &[&request(1), &mad(0x15, 4, &[empty, 0, 0, 1]), b"junk"]);
    run_until(&mut nodes, |nodes| nodes.iter().map(|node| node.got.len()).sum::<usize>() == 3);
}

#[test]
fn a_port_has_one_owner_at_a_time() {
    let nodes = nodes(&config(&[]), 2);
    let claim = nodes[0].rx.claim_port(TCP, 7471).unwrap();
    for node in &nodes {
        assert_eq!(node.rx.claim_port(TCP, 7471).unwrap_err().errno(), Errno::EADDRINUSE);
    }
    nodes[1].rx.claim_port(0x0111, 7471).unwrap();
    drop(claim);
    nodes[1].rx.claim_port(TCP, 7471).unwrap();
}

/// How many entries the processes on `udp_port` have in the kernel's list of locks, which every claim walks.
fn locks(udp_port: u16) -> usize {
    let inode = format!(":{} ", std::fs::metadata("/proc/thread-self/ns/net").unwrap().ino());
    let start = |line: &str| line.split_once(&inode)?.1.split(' ').next()?.parse::<u64>().ok();
    let all = std::fs::read_to_string("/proc/locks").unwrap();
    all.lines().filter_map(start).filter(|start| start >> 44 == udp_port.into()).collect::<BTreeSet<_>>().len()
}

#[test]
fn thousands_of_ports_take_few_locks_in_whatever_order_they_go() {
    let config = config(&[]);
    let nodes = nodes(&config, 2);
    let mut others = Vec::new();
    let mut claim = |index: usize| {
        // Ports of another space come in between.
        others.push(nodes[index % 2].rx.claim_port(0x0111, 0).unwrap());
        nodes[index % 2].rx.claim_port(TCP, 0).unwrap()
    };
    let mut claims: Vec<_> = (0..4000).map(&mut claim).collect();
    assert!(locks(config.port) < 100);

    let mut index = 0;
    claims.retain(|_| (index / 2 % 2 == 0, index += 1).0);
    assert!(locks(config.port) < 200);
    claims.extend((0..4000).map(claim));
    let ports: BTreeSet<_> = claims.iter().map(|claim| claim.port()).collect();
    assert_eq!(ports.len(), claims.len());
    assert!(ports.iter().all(|&port| nodes.iter().all(|node| node.rx.claim_port(TCP, port).is_err())));

    while !claims.is_empty() {
        claims.swap_remove(claims.len() * 7 / 11);
    }
    assert!(ports.iter().all(|&port| nodes.iter().all(|node| node.rx.claim_port(TCP, port).is_ok())));
}

#[test]
fn joins_and_exits_probe_no_member_that_keeps_its_place() {
    let config = config(&[]);
    let mut nodes = nodes(&config, 20);
    let slot = nodes.remove(3).rx.slot();
    // The last has moved, and goes first, so that the others would find its probes waiting.
    run_until(&mut nodes[18..], |nodes| nodes[0].exits == [slot]);
    run_until(&mut nodes, |nodes| nodes.iter().all(|node| node.exits == [slot]));
    run_until(&mut nodes[18..], |nodes| nodes[0].rx.receive(|_, _| {}) == 0);
    nodes.push(Node::new(&config));
    assert!(is_steered(&mut nodes));
    assert_eq!(nodes[..18].iter().map(|node| node.datagrams).collect::<Vec<_>>(), [1; 18]);
}

#[test]
fn watching_an_empty_slot_reports_it() {
    let mut nodes = nodes(&config(&[]), 1);
    let empty = nodes[0].rx.slot() % 254 + 1;
    nodes[0].rx.watch(empty);
    run_until(&mut nodes, |nodes| nodes[0].exits == [empty]);
}

#[test]
fn multicast_reaches_the_members_on_a_closed_host() {
    let mut nodes = nodes(&config(&[]), 3);
    for group in ["239.1.2.3", "ff01:0:2:c985::"] {
        let route = Route { destination: group.parse().unwrap(), ..ROUTE };
        for node in &mut nodes {
            node.got.clear();
            node.rx.join(route.destination).unwrap();
        }
        nodes[2].rx.leave(route.destination);
        nodes[0].send(&route, MULTICAST_QPN, &[b"one", b"two"]);
        let qp = nodes[2].qp();
        nodes[0].send(&ROUTE, qp, &[b"end"]);
        run_until(&mut nodes, |nodes| nodes.iter().map(|node| node.got.len()).eq([2, 2, 1]));
        assert_eq!((nodes[1].got[0].0, nodes[2].payloads()), (route, vec![&b"end"[..]]));
    }
    assert_eq!(nodes[0].rx.join(HERE).unwrap_err().errno(), Errno::EINVAL);
}

#[test]
fn a_port_that_another_program_holds_is_refused_with_advice() {
    for shares in [false, true] {
        let config = config(&[]);
        let other = Socket::new(socket2::Domain::IPV4, socket2::Type::DGRAM, None).unwrap();
        other.set_reuse_port(shares).unwrap();
        other.bind(&SocketAddr::new(HERE, config.port).into()).unwrap();
        let error = open(&config).err().unwrap();
        assert_eq!(error.errno(), Errno::EADDRINUSE);
        assert!(error.reason().contains("taken by another program") && error.reason().contains("--port"), "{error}");
    }
}

#[test]
fn a_process_can_tell_another_and_itself() {
    let mut nodes = nodes(&config(&[]), 2);
    let slots = [0, 1].map(|node| nodes[node].rx.slot());
    slots.iter().for_each(|&slot| nodes[0].rx.send_control(slot, Topic::Explanation, b"why").unwrap());
    run_until(&mut nodes, |nodes| nodes.iter().all(|node| !node.told.is_empty()));
    nodes.iter().for_each(|node| assert_eq!(node.told, [(slots[0], Topic::Explanation, b"why".to_vec())]));
}
