//! A link with just enough of a provider around it.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use ferroce_engine::{Link, Payload, Route};
use ferroce_provider::EventKind;
use ferroce_soft::Config;
use ferroce_soft::host::Topic;
use ferroce_soft::link::{Tx, open};
use ferroce_soft::udp::{Notice, Rx};
use ferroce_wire::{Headers, Opcode, Packet};

pub(crate) const HERE: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
pub(crate) const ROUTE: Route =
    Route { source: HERE, destination: HERE, ifindex: 1, traffic_class: 0, hop_limit: 64, source_port: 0 };

/// The connection manager's port space for reliable connections.
pub(crate) const TCP: u16 = 0x0106;

pub(crate) struct Node {
    pub(crate) tx: Tx,
    pub(crate) rx: Rx,
    pub(crate) got: Vec<(Route, Headers, Vec<u8>)>,
    pub(crate) datagrams: usize,
    pub(crate) told: Vec<(u8, Topic, Vec<u8>)>,
    pub(crate) exits: Vec<u8>,
    pub(crate) changes: Vec<EventKind>,
    /// Its network namespace, if that is not the test's.
    pub(crate) abroad: Option<File>,
}

impl Node {
    pub(crate) fn new(config: &Config) -> Self {
        let (tx, rx) = open(config).unwrap();
        let (got, told, exits, changes) = Default::default();
        Self { tx, rx, got, datagrams: 0, told, exits, changes, abroad: None }
    }

    pub(crate) fn qp(&self) -> u32 {
        u32::from(self.rx.slot()) << 16 | 2
    }

    pub(crate) fn send(&mut self, route: &Route, qp: u32, payloads: &[&[u8]]) {
        for (psn, payload) in (0..).zip(payloads) {
            assert!(self.tx.has_room());
            self.tx.send(route, &Headers::new(Opcode::UD_SEND_ONLY, qp, psn), Payload::Bytes(payload)).unwrap();
        }
        self.tx.flush();
    }

    /// Does what the provider would, and no more: service only follows an event.
    pub(crate) fn step(&mut self) {
        let mut keep =
            |route: &Route, packet: &Packet<'_>| self.got.push((*route, packet.headers, packet.payload.into()));
        self.datagrams += self.rx.receive(&mut keep);
        // SAFETY: `rx` keeps it open.
        let control = unsafe { BorrowedFd::borrow_raw(self.rx.control_fd()) };
        if nix::poll::poll(&mut [nix::poll::PollFd::new(control, nix::poll::PollFlags::POLLIN)], 0u8) == Ok(1) {
            let home = self.abroad.as_ref().map(enter);
            self.rx.service(|notice| match notice {
                Notice::Packet(route, packet) => keep(route, packet),
                Notice::Control { slot, topic, bytes } => self.told.push((slot, topic, bytes.into())),
                Notice::Lanes(_) => panic!("a link that keeps to the wire was offered a segment"),
                Notice::ProcessExited(slot) => self.exits.push(slot),
                Notice::PortChanged(kind) => self.changes.push(kind),
            });
            home.as_ref().map(enter);
            self.tx.flush();
        }
    }

    pub(crate) fn payloads(&self) -> Vec<&[u8]> {
        self.got.iter().map(|(.., payload)| &payload[..]).collect()
    }
}

pub(crate) fn namespace() -> File {
    File::open("/proc/thread-self/ns/net").unwrap()
}

/// Moves this thread to a network namespace, and returns the one that it has left.
fn enter(other: &File) -> File {
    let left = namespace();
    nix::sched::setns(other, nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
    left
}

pub(crate) fn config(options: &[(&str, &str)]) -> Config {
    let mut config = Config::default();
    config.set("link", "udp").unwrap();
    config.port = ferroce_soft::free_port().unwrap();
    options.iter().for_each(|(name, value)| config.set(name, value).unwrap());
    config
}

pub(crate) fn nodes(config: &Config, count: usize) -> Vec<Node> {
    (0..count).map(|_| Node::new(config)).collect()
}

#[track_caller]
pub(crate) fn run_until(nodes: &mut [Node], mut done: impl FnMut(&mut [Node]) -> bool) {
    let start = Instant::now();
    while !done(nodes) {
        if start.elapsed() > Duration::from_secs(20) {
            let states: Vec<_> = nodes.iter().map(|node| (node.got.len(), node.rx.drops())).collect();
            panic!("timed out with {states:?}");
        }
        nodes.iter_mut().for_each(Node::step);
        std::thread::yield_now();
    }
}
