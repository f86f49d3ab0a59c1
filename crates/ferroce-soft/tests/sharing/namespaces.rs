//! Hosts that are network namespaces, in a user namespace so that no privilege is needed.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::process::Command;
use std::{env, thread};

use ferroce_engine::{Link, Payload, Route};
use ferroce_provider::{Errno, EventKind, Mtu, PortState};
use ferroce_soft::Config;
use ferroce_wire::{Headers, MULTICAST_QPN, Opcode, UDP_PORT, grh, icrc};
use nix::sched::{CloneFlags, unshare};
use socket2::{Domain, Socket, Type};

use crate::node::{Node, ROUTE, namespace, run_until};
use crate::{CHILD, is_child, this_test};

/// Our address and the other host's.
const PAIRS: [(&str, &str); 3] = [("10.0.0.1", "10.0.0.2"), ("2001:db8::1", "2001:db8::2"), ("fe80::1", "fe80::2")];

/// Runs the calling test again in namespaces of its own, and returns whether this is that run.
fn is_isolated() -> bool {
    if is_child() {
        return true;
    }
    let unshare = || {
        let mut command = Command::new("unshare");
        let path = format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default());
        command.args(["--user", "--map-root-user", "--net"]).env(CHILD, "1").env("PATH", path);
        command
    };
    let trial = unshare()
        .args(["sh", "-c", "ip link add type veth && tc qdisc add dev lo root tbf rate 1mbit burst 9k limit 9k"])
        .output();
    if trial.is_ok_and(|output| output.status.success()) {
        let output = unshare().args(this_test()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    } else {
        assert!(env::var("CI").as_deref() != Ok("true"), "this test needs user namespaces and iproute2");
        eprintln!("skipped: this test needs user namespaces and iproute2");
    }
    false
}

fn sh(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn node(net: Option<&str>) -> Node {
    let mut config = Config::default();
    config.set("link", "udp").unwrap();
    config.net = net.map(String::from);
    Node::new(&config)
}

fn configure(host: u8) {
    sh(&format!(
        "ip link set lo up; ip link set eth0 addrgenmode none; ip link set eth0 up; ip addr add 10.0.0.{host}/24 dev eth0
         ip addr add 2001:db8::{host}/64 dev eth0 nodad; ip addr add fe80::{host}/64 dev eth0 nodad"
    ));
}

/// Cables our `eth0` to that of a new host, and returns what `there` makes on that host.
fn other_host<T: Send>(there: impl FnOnce() -> T + Send) -> T {
    let run = || {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        // Without an index of its own the peer would have ours, and the kernel would be slow to report a carrier.
        sh(&format!("ip link add eth0 index 20 type veth peer name eth0 index 10 netns {}", std::process::id()));
        configure(2);
        there()
    };
    let made = thread::scope(|scope| scope.spawn(run).join().unwrap());
    configure(1);
    made
}

fn far_node() -> Node {
    let mut far = [other_host(|| Node { abroad: Some(namespace()), ..node(Some("eth0")) })];
    // Until the kernel has noticed the carrier, which it does in its own time, that end sends nothing.
    run_until(&mut far, |far| far[0].rx.port().state() == PortState::Active);
    let [far] = far;
    far
}

fn route(node: &Node, destination: &str) -> Route {
    let entry = node.rx.port().source_for(ip(destination)).unwrap();
    Route { source: entry.gid.to_ip(), destination: ip(destination), ifindex: entry.ifindex, ..ROUTE }
}

#[test]
fn only_the_process_with_net_talks_to_another_host() {
    if !is_isolated() {
        return;
    }
    let mut nodes = [far_node(), node(Some("eth0")), node(None)];
    let [far, open, closed] = nodes.each_ref().map(Node::qp);
    for (count, (ours, theirs)) in (1..).zip(PAIRS) {
        let (inward, outward) = (route(&nodes[0], ours), route(&nodes[1], theirs));
        nodes[2].send(&outward, far, &[b"from the closed"]);
        assert!(nodes[2].tx.last_failure(ip(theirs)).unwrap().reason().contains("--net"));
        nodes[1].send(&outward, far, &[b"one", b"two"]);
        nodes[0].send(&inward, open, &[b"one", b"two"]);
        nodes[0].send(&inward, closed, &[b"to the closed"]);
        // It can be reached from this host under the same address.
        let own = route(&nodes[1], ours);
        nodes[1].send(&own, closed, &[b"local"]);
        run_until(&mut nodes, |nodes| {
            nodes.iter().map(|node| node.got.len()).eq([2 * count, 2 * count, count])
                && nodes[2].rx.drops().closed == count as u64
        });
        assert_eq!(nodes[1].got.last().unwrap().0, Route { ifindex: outward.ifindex, source_port: 4791, ..inward });
    }
    assert_eq!(nodes[0].payloads(), [b"one", b"two"].repeat(3));
    assert_eq!(nodes[2].payloads(), [b"local"; 3]);
    assert_eq!(nodes[1].rx.port().source_for(ip("10.9.9.9")).unwrap_err().errno(), Errno::ENETUNREACH);
}

#[test]
fn another_host_that_uses_our_address_is_not_taken_for_us() {
    if !is_isolated() {
        return;
    }
    // Both hosts have these.
    let shared = "ip addr add 10.1.0.1/32 dev lo; ip addr add 2001:db8:1::1/128 dev lo nodad";
    let sockets = other_host(|| {
        sh(shared);
        // Neighbour discovery must not use the shared address, or it would get no answer.
        let plain = ["10.0.0.2", "2001:db8::2"];
        plain
            .into_iter()
            .chain(["10.1.0.1", "2001:db8:1::1"])
            .map(|at| UdpSocket::bind((at, 0)).unwrap())
            .collect::<Vec<_>>()
    });
    let mut nodes = [node(None)];
    sh(&format!(
        "{shared}; cd /proc/sys/net/ipv4/conf; echo 1 >all/accept_local; echo 0 | tee all/rp_filter >eth0/rp_filter"
    ));
    run_until(&mut nodes, |nodes| ["10.1.0.1", "2001:db8:1::1"].iter().all(|at| nodes[0].rx.port().is_local(ip(at))));

    for (count, (socket, (ours, _))) in (1..).zip(sockets.iter().zip(PAIRS[..2].iter().cycle())) {
        let (mut packet, to) = ([0; 24], (ip(ours), UDP_PORT).into());
        Headers::new(Opcode::UD_SEND_ONLY, nodes[0].qp(), 0).emit(0, &mut packet);
        icrc::PseudoHeader::new(socket.local_addr().unwrap(), to).seal(0, &mut packet);
        socket.send_to(&packet, to).unwrap();
        run_until(&mut nodes, |nodes| nodes[0].rx.drops().total() + nodes[0].got.len() as u64 == count);
    }
    let drops = nodes[0].rx.drops();
    assert_eq!((nodes[0].got.len(), drops.closed, drops.kernel), (0, 2, 2));
}

#[test]
fn an_ipv6_packet_does_not_pass_for_one_from_our_ipv4_address() {
    if !is_isolated() {
        return;
    }
    let raw = other_host(|| Socket::new(Domain::IPV6, Type::RAW, Some(libc::IPPROTO_RAW.into())).unwrap());
    let (mut nodes, ours) = ([node(None)], ip("2001:db8::1"));
    // The last is honest. Once it has been refused, the others have been dealt with.
    for source in ["::ffff:127.0.0.1", "::ffff:10.0.0.1", "2001:db8::2"].map(ip) {
        let mut packet = [0; 24];
        Headers::new(Opcode::UD_SEND_ONLY, nodes[0].qp(), 0).emit(0, &mut packet);
        icrc::PseudoHeader::new((source, UDP_PORT).into(), (ours, UDP_PORT).into()).seal(0, &mut packet);
        let udp = [UDP_PORT, UDP_PORT, 8 + packet.len() as u16, 0].map(u16::to_be_bytes);
        let datagram = [&grh::build(source, ours, 0, 64, packet.len())[..], udp.as_flattened(), &packet].concat();
        raw.send_to(&datagram, &SocketAddr::new(ours, 0).into()).unwrap();
    }
    run_until(&mut nodes, |nodes| nodes[0].rx.drops().closed == 1);
    assert_eq!(nodes[0].got.len(), 0);
}

#[test]
fn the_port_follows_its_interface() {
    if !is_isolated() {
        return;
    }
    assert_eq!(node(None).rx.port().state(), PortState::Down);
    let _far = far_node();
    let mut nodes = [node(Some("eth0"))];
    run_until(&mut nodes, |nodes| nodes[0].rx.port().state() == PortState::Active);
    assert_eq!(nodes[0].rx.port().active_mtu(), Mtu::Mtu1024);

    sh("ip link set eth0 mtu 9000");
    run_until(&mut nodes, |nodes| nodes[0].rx.port().active_mtu() == Mtu::Mtu4096);
    for (change, event, primary) in [
        ("ip addr del 10.0.0.1/24 dev eth0", EventKind::GidChange, Some("2001:db8::1")),
        ("ip addr add 10.0.0.7/24 dev eth0", EventKind::GidChange, Some("10.0.0.7")),
        ("ip link set eth0 down", EventKind::PortError, Some("10.0.0.7")),
        ("ip link set eth0 up", EventKind::PortActive, Some("10.0.0.7")),
        ("ip link del eth0", EventKind::PortError, None),
    ] {
        nodes[0].changes.clear();
        sh(change);
        run_until(&mut nodes, |nodes| nodes[0].changes.contains(&event));
        assert_eq!(nodes[0].rx.port().gid(0).map(|entry| entry.gid.to_ip()), primary.map(ip), "{change}");
    }
}

#[test]
fn packets_beyond_the_mtu_are_explained_and_offload_stays() {
    if !is_isolated() {
        return;
    }
    let mut nodes = [far_node(), node(Some("eth0"))];
    for (count, (_, theirs)) in (1..).zip(PAIRS) {
        let (route, qp, offload) = (route(&nodes[1], theirs), nodes[0].qp(), nodes[1].tx.offload());
        nodes[1].send(&route, qp, &[&[0; 2048], &[0; 2048]]);
        nodes[1].send(&route, qp, &[b"fits"]);
        run_until(&mut nodes, |nodes| nodes[0].got.len() == count);
        let error = nodes[1].tx.last_failure(ip(theirs)).unwrap();
        assert!(error.reason().contains("exceed the MTU") && nodes[1].tx.offload() == offload, "{error}");
    }
}

#[test]
fn a_full_socket_buffer_loses_nothing() {
    if !is_isolated() {
        return;
    }
    let mut nodes = [far_node(), node(Some("eth0"))];
    sh("tc qdisc add dev eth0 root tbf rate 20mbit burst 5k limit 10m");
    // SAFETY: `rx` keeps it open.
    let socket = unsafe { std::os::fd::BorrowedFd::borrow_raw(nodes[1].rx.socket_fd()) };
    socket2::SockRef::from(&socket).set_send_buffer_size(4096).unwrap();
    let (route, qp, mut sent, mut was_full) = (route(&nodes[1], "10.0.0.2"), nodes[0].qp(), 0, false);
    run_until(&mut nodes, |nodes| {
        while sent < 500 && nodes[1].tx.has_room() {
            let headers = Headers::new(Opcode::UD_SEND_ONLY, qp, sent);
            nodes[1].tx.send(&route, &headers, Payload::Bytes(&[0; 1024])).unwrap();
            sent += 1;
            if sent == 500 {
                nodes[1].tx.flush();
            }
        }
        was_full |= !nodes[1].tx.has_room();
        nodes[0].got.len() == 500
    });
    assert!(was_full && nodes[0].got.iter().map(|(_, headers, _)| headers.psn).eq(0..500));
}

#[test]
fn multicast_leaves_only_an_open_device_and_comes_once() {
    if !is_isolated() {
        return;
    }
    let mut nodes = [far_node(), node(Some("eth0")), node(None)];
    run_until(&mut nodes, |nodes| nodes[1].rx.port().state() == PortState::Active);
    for group in ["239.1.2.3", "ff0e::1234"] {
        for node in &mut nodes {
            node.got.clear();
            node.rx.join(ip(group)).unwrap();
        }
        let (near, far) = (route(&nodes[1], group), route(&nodes[0], group));
        nodes[2].send(&near, MULTICAST_QPN, &[b"closed"]);
        nodes[1].send(&near, MULTICAST_QPN, &[b"open"]);
        run_until(&mut nodes, |nodes| nodes.iter().map(|node| node.got.len()).eq([1, 2, 2]));
        nodes[0].send(&far, MULTICAST_QPN, &[b"far"]);
        run_until(&mut nodes, |nodes| nodes.iter().map(|node| node.got.len()).eq([2, 3, 2]));
        assert_eq!(nodes[0].payloads(), [&b"open"[..], b"far"]);
        assert_eq!(nodes[1].payloads(), [&b"closed"[..], b"open", b"far"]);
    }
}
