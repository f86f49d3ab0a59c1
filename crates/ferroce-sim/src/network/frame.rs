//! Packets in flight, in a pool that stops growing at the fabric's fullest moment.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use arrayvec::ArrayVec;
use ferroce_engine::Route;
use ferroce_transport::{Hop, MAX_HOPS};
use ferroce_wire::{Headers, Kind, MAX_PACKET_LEN, MAX_PAYLOAD_LEN, Packet, TRIMMED_DSCP, Transport};

/// The Ethernet, IPv4 and UDP headers, and the frame check sequence.
pub(crate) const FRAMING: usize = 14 + 20 + 8 + 4;
/// How much longer an IPv6 header is.
pub(crate) const IPV6_EXTRA: usize = 20;
/// What telemetry adds to a packet before its first record.
pub(crate) const TELEMETRY_HEADER: usize = 2;
/// What each record adds: its size in HPCC's packed format.
pub(super) const TELEMETRY_RECORD: usize = 8;
/// The preamble and the gap between frames, which take time but no buffer.
pub(super) const GAP: u64 = 20;
/// Ethernet pads a frame to this.
pub(super) const SMALLEST: u64 = 64;
pub(super) const LARGEST: u64 =
    (MAX_PACKET_LEN + FRAMING + IPV6_EXTRA + TELEMETRY_HEADER + MAX_HOPS * TELEMETRY_RECORD) as u64;

static ZEROS: [u8; MAX_PAYLOAD_LEN] = [0; MAX_PAYLOAD_LEN];

/// Each host has an address of each kind, and all hosts are in one subnet.
#[derive(Clone, Copy)]
pub(crate) enum Family {
    V4,
    V6,
    LinkLocal,
}

impl Family {
    pub(crate) const ALL: [Self; 3] = [Self::V4, Self::V6, Self::LinkLocal];

    /// Host 0's address: 10.0.0.1, fd00::1 or fe80::1.
    const fn first(self) -> u128 {
        match self {
            Self::V4 => 10 << 24 | 1,
            Self::V6 => 0xfd00 << 112 | 1,
            Self::LinkLocal => 0xfe80 << 112 | 1,
        }
    }

    pub(crate) fn address(self, host: usize) -> IpAddr {
        let bits = self.first() + host as u128;
        match self {
            Self::V4 => Ipv4Addr::from_bits(bits as u32).into(),
            Self::V6 | Self::LinkLocal => Ipv6Addr::from_bits(bits).into(),
        }
    }
}

/// Which of so many hosts has this address.
#[inline]
pub(crate) fn host_at(address: IpAddr, hosts: usize) -> Option<u16> {
    let (bits, families) = match address {
        IpAddr::V4(address) => (address.to_bits().into(), &Family::ALL[..1]),
        IpAddr::V6(address) => (address.to_bits(), &Family::ALL[1..]),
    };
    let mut offsets = families.iter().map(|family| bits.wrapping_sub(family.first()));
    offsets.find(|&host| host < hosts as u128).map(|host| host as u16)
}

/// What switches look at. It travels by value, in events and queues, so that they read memory in order.
#[derive(Clone, Copy)]
pub(crate) struct Frame {
    /// The place of the rest in the [`Pool`].
    pub(crate) contents: u32,
    /// The port that it last left by.
    pub(crate) ingress: u32,
    pub(crate) source: u16,
    pub(crate) destination: u16,
    /// The UDP source port, which tells flows apart for ECMP.
    pub(crate) entropy: u16,
    /// From the Ethernet header to the frame check sequence.
    pub(crate) len: u16,
    pub(crate) traffic_class: u8,
    /// How many more switches may add their record to it.
    pub(crate) telemetry: u8,
    /// Whether it is in the class that goes first and is never paused.
    pub(crate) urgent: bool,
    /// Whether no host has its address, so that `destination` means nothing.
    pub(crate) stray: bool,
}

/// What ECMP hashes.
#[derive(Clone, Copy)]
pub(super) struct FlowKey {
    pub(super) source: u16,
    pub(super) destination: u16,
    pub(super) entropy: u16,
}

impl Frame {
    #[inline]
    pub(super) fn flow(&self) -> FlowKey {
        FlowKey { source: self.source, destination: self.destination, entropy: self.entropy }
    }

    #[inline]
    pub(super) fn is_trimmed(&self) -> bool {
        self.traffic_class >> 2 == TRIMMED_DSCP
    }
}

/// What only hosts look at, in three cache lines.
#[repr(align(64))]
pub(crate) struct Contents {
    route: Route,
    headers: Headers,
    payload_len: u16,
    /// A payload as short as a SACK's. Fetching a cargo for each would slow the multipath mode.
    short: ArrayVec<u8, 40>,
    /// Its allocations stay with the pool.
    pub(super) cargo: Option<Box<Cargo>>,
}

#[derive(Default)]
pub(crate) struct Cargo {
    /// Empty where nobody reads the payload.
    pub(crate) payload: Vec<u8>,
    pub(crate) hops: ArrayVec<Hop, MAX_HOPS>,
}

#[derive(Default)]
pub(crate) struct Pool {
    pub(super) contents: Vec<Contents>,
    free: Vec<u32>,
}

impl Pool {
    /// Takes in a packet, whose payload is all zeros unless the caller fills its [`cargo`](Self::cargo).
    #[inline]
    pub(crate) fn insert(&mut self, route: Route, headers: &Headers, payload_len: u16) -> u32 {
        let Some(id) = self.free.pop() else {
            self.contents.push(Contents { route, headers: *headers, payload_len, short: ArrayVec::new(), cargo: None });
            return self.contents.len() as u32 - 1;
        };
        let contents = &mut self.contents[id as usize];
        (contents.route, contents.headers, contents.payload_len) = (route, *headers, payload_len);
        contents.short.clear();
        if let Some(cargo) = &mut contents.cargo {
            cargo.payload.clear();
            cargo.hops.clear();
        }
        id
    }

    #[inline]
    pub(crate) fn cargo(&mut self, frame: &Frame) -> &mut Cargo {
        self.contents[frame.contents as usize].cargo.get_or_insert_default()
    }

    /// Fills in a payload, and tells whether it was short enough for that.
    #[inline]
    pub(crate) fn fill_short(&mut self, frame: &Frame, payload: &[u8]) -> bool {
        self.contents[frame.contents as usize].short.try_extend_from_slice(payload).is_ok()
    }

    #[inline]
    pub(crate) fn remove(&mut self, frame: &Frame) {
        self.free.push(frame.contents);
    }

    /// Cuts off a frame's payload, and makes it urgent. False unless it has data of RC, which alone resends.
    pub(super) fn trim(&mut self, frame: &mut Frame) -> bool {
        let contents = &mut self.contents[frame.contents as usize];
        let opcode = contents.headers.opcode;
        if contents.payload_len == 0 || opcode.transport() != Transport::Rc || opcode.kind() == Kind::Acknowledge {
            return false;
        }
        frame.len -= std::mem::take(&mut contents.payload_len).next_multiple_of(4);
        contents.short.clear();
        contents.cargo.iter_mut().for_each(|cargo| cargo.payload.clear());
        (frame.traffic_class, frame.urgent) = (TRIMMED_DSCP << 2 | frame.traffic_class & super::ECN_BITS, true);
        true
    }

    pub(super) fn in_use(&self) -> usize {
        self.contents.len() - self.free.len()
    }

    /// The packet as a host receives it, and the switches' records.
    #[inline]
    pub(crate) fn open(&self, frame: &Frame) -> (Route, Packet<'_>, &[Hop]) {
        let contents = &self.contents[frame.contents as usize];
        let route = Route { traffic_class: frame.traffic_class, ..contents.route };
        let (payload, hops) = contents.cargo.as_ref().map_or((&[][..], &[][..]), |it| (&it.payload, &it.hops));
        let payload = if contents.short.is_empty() { payload } else { &contents.short };
        let payload = if payload.is_empty() { &ZEROS[..contents.payload_len.into()] } else { payload };
        (route, Packet { headers: contents.headers, payload }, hops)
    }
}
