use ferroce_engine::Route;

use super::*;

const ETH0: u32 = 2;
const HOST: &[(&str, u32)] = &[
    ("127.0.0.1/8", 1),
    ("fe80::2/64", ETH0),
    ("2001:db8::2/64", ETH0),
    ("198.51.100.2/24", ETH0),
    ("203.0.113.3/24", 3),
    ("fe80::3/64", 3),
    ("::1/128", 1),
];

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn snapshot(index: u32, mtu: u32, addresses: &[(&str, u32)]) -> Snapshot {
    let address = |&(text, ifindex): &(&str, u32)| {
        let (address, prefix_len) = text.split_once('/').unwrap();
        Address { ip: ip(address), ifindex, prefix_len: prefix_len.parse().unwrap() }
    };
    let interface = Some(Interface { index, running: true, mtu });
    Snapshot { interface, addresses: addresses.iter().map(address).collect(), ..Snapshot::default() }
}

fn closed() -> Port {
    Port::new(None, Mtu::Mtu4096, snapshot(LOOPBACK_IFINDEX, 65536, HOST))
}

fn open() -> Port {
    Port::new(Some("eth0".into()), Mtu::Mtu4096, snapshot(ETH0, 1500, HOST))
}

fn table(port: &Port) -> String {
    port.gids().iter().map(|entry| format!("{}={}", entry.index, entry.gid.to_ip())).collect::<Vec<_>>().join(" ")
}

fn route(source: &str, destination: &str, ifindex: u32) -> Route {
    Route { source: ip(source), destination: ip(destination), ifindex, traffic_class: 0, hop_limit: 0, source_port: 0 }
}

#[test]
fn the_primary_address_comes_first_and_then_the_interface_s_others() {
    assert_eq!(
        table(&closed()),
        "0=127.0.0.1 1=127.0.0.1 2=127.0.0.1 3=127.0.0.1 4=::1 5=198.51.100.2 6=203.0.113.3 7=2001:db8::2 \
         8=fe80::2 9=fe80::3"
    );
    assert_eq!(
        table(&open()),
        "0=198.51.100.2 1=198.51.100.2 2=198.51.100.2 3=198.51.100.2 4=2001:db8::2 5=fe80::2 6=127.0.0.1 \
         7=::1 8=203.0.113.3"
    );
}

#[test]
fn indexes_hold_while_addresses_come_and_go() {
    let mut port = open();
    assert_eq!(*port.update(snapshot(ETH0, 1500, HOST)), []);
    let changed = [("198.51.100.1/24", ETH0), HOST[1], HOST[3], HOST[6]];
    assert_eq!(*port.update(snapshot(ETH0, 1500, &changed)), [EventKind::GidChange]);
    assert!(table(&port).ends_with("3=198.51.100.2 4=198.51.100.1 5=fe80::2 7=::1"), "{}", table(&port));

    let deleted = Snapshot { interface: None, ..snapshot(ETH0, 0, &HOST[6..]) };
    assert_eq!(*port.update(deleted), [EventKind::GidChange, EventKind::PortError]);
    assert_eq!((port.state(), &*table(&port)), (PortState::Down, "7=::1"));
    assert_eq!(*port.update(snapshot(ETH0, 1500, HOST)), [EventKind::GidChange, EventKind::PortActive]);
}

#[test]
fn a_moved_gid_and_a_port_held_down_outlast_a_look_at_the_interfaces() {
    let mut port = Port::new(None, Mtu::Mtu4096, snapshot(LOOPBACK_IFINDEX, 65536, &[HOST[0], HOST[6]]));
    assert_eq!(*port.move_gid(3), [EventKind::GidChange]);
    assert_eq!(*port.hold_down(true), [EventKind::PortError]);
    assert_eq!(*port.update(snapshot(LOOPBACK_IFINDEX, 65536, &[HOST[0], HOST[6]])), []);
    assert_eq!((port.state(), &*table(&port)), (PortState::Down, "4=::1 5=127.0.0.1"));
    assert_eq!(*port.move_gid(4), [EventKind::GidChange]);
    assert_eq!(*port.hold_down(false), [EventKind::PortActive]);
    assert_eq!(table(&port), "5=127.0.0.1 6=::1");
}

#[test]
fn a_host_with_too_many_addresses_keeps_the_interface_s() {
    let texts: Vec<_> = (0..200).map(|host| format!("203.0.113.{host}/32")).collect();
    let addresses: Vec<_> = texts.iter().map(|text| (&**text, 3)).chain(HOST.iter().copied()).collect();
    let port = Port::new(Some("eth0".into()), Mtu::Mtu4096, snapshot(ETH0, 1500, &addresses));
    assert!(port.gids().iter().all(|entry| entry.index < GID_TABLE_LEN));
    assert!(["fe80::2", "127.0.0.1", "::1"].iter().all(|text| port.entry_of(ip(text)).is_some()));
}

#[test]
fn the_mtu_leaves_room_for_headers() {
    for (interface, active) in [(1119, 512), (1120, 1024), (1500, 1024), (4191, 2048), (4192, 4096), (68, 256)] {
        assert_eq!(Port::new(None, Mtu::Mtu4096, snapshot(1, interface, HOST)).active_mtu().bytes(), active);
    }
}

#[test]
fn a_closed_port_talks_to_this_host_only() {
    let port = closed();
    for local in ["127.0.0.1", "::1", "203.0.113.3", "2001:db8::2", "fe80::2"] {
        assert_eq!(port.source_for(ip(local)).unwrap().gid.to_ip(), ip(local));
        assert!(port.admits(&route(local, local, ETH0)) && port.egress(&route(local, local, ETH0)).is_ok());
    }
    assert_eq!(port.source_for(ip("127.1.2.3")).unwrap().index, 0);
    for (ours, theirs) in [("198.51.100.2", "198.51.100.9"), ("2001:db8::2", "2001:db8::9"), ("fe80::2", "fe80::3")] {
        assert!(!port.admits(&route(theirs, ours, ETH0)));
        let error = port.egress(&route(ours, theirs, ETH0)).unwrap_err();
        assert!(error.errno() == Errno::ENETUNREACH && error.reason().contains("--net"), "{error}");
    }
    assert_eq!(port.source_for(ip("198.51.100.9")).unwrap_err().errno(), Errno::ENETUNREACH);
    assert!(!port.multicast_leaves(&route("198.51.100.2", "239.1.1.1", ETH0)));
}

#[test]
fn an_open_port_talks_through_its_interface_only() {
    let port = open();
    assert!(port.admits(&route("198.51.100.9", "198.51.100.2", ETH0)));
    assert!(!port.admits(&route("203.0.113.9", "203.0.113.3", 3)));
    for (theirs, ours) in [("198.51.100.9", "198.51.100.2"), ("2001:db8::9", "2001:db8::2"), ("fe80::9", "fe80::2")] {
        assert_eq!(port.source_for(ip(theirs)).unwrap().gid.to_ip(), ip(ours));
        assert_eq!(port.egress(&route(ours, theirs, 0)), Ok(ETH0));
    }
    assert_eq!(port.egress(&route("198.51.100.2", "203.0.113.3", ETH0)), Ok(0));
    for (source, destination, says) in [
        ("203.0.113.3", "203.0.113.9", "not an address of --net eth0"),
        ("198.51.100.2", "2001:db8::9", "same IP version"),
        ("198.51.100.2", "::", "GID is zero"),
    ] {
        assert!(port.egress(&route(source, destination, 0)).unwrap_err().reason().contains(says));
    }
}
