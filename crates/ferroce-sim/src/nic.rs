//! A host's NIC: the engine, joined to a port and to the clock.

use ferroce_engine::{Engine, Fault, Link, Memory, Payload, Route, Settings, Time};
use ferroce_transport::{MAX_HOPS, Transport};
use ferroce_wire::{Headers, Kind, Packet};

use crate::Error;
use crate::error::ensure;
use crate::network::frame::{self, FRAMING, Family, Frame, IPV6_EXTRA, TELEMETRY_HEADER};
use crate::network::{Call, Network};
use crate::rng::{Rng, Stream, mix};

const DEFAULT_HOP_LIMIT: u8 = 64;
/// The top bits of all QP numbers: each host is as one process.
pub(crate) const SLOT: u8 = 1;
/// How many bytes of replies a paused NIC builds ahead.
const REPLY_BUFFER: u64 = 16 << 10;

/// What a NIC is like.
///
/// ```
/// use std::time::Duration;
/// use ferroce_sim::transport::{Dcqcn, Transport};
/// use ferroce_sim::{LinkSpec, NicSpec, Simulation, SwitchSpec, Topology};
///
/// let mut nics = NicSpec::default();
/// nics.transport = Transport::default().with_congestion_control(Dcqcn::default());
/// let star = Topology::star(2, LinkSpec::new(40_000_000_000, Duration::from_micros(1)))?;
/// assert!(Simulation::new(&star, &SwitchSpec::default(), &nics, 1).is_ok());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NicSpec {
    /// Its congestion control and loss recovery. By default none, and go-back-N.
    pub transport: Transport,
    /// After how many packets of a message it asks for an ACK. By default 1.
    pub ack_every: u32,
}

impl Default for NicSpec {
    fn default() -> Self {
        Self { transport: Transport::default(), ack_every: 1 }
    }
}

/// A host's memory, as its NIC sees it.
pub(crate) trait Ram: Memory + Clone {
    /// Whether anybody reads what is sent from it. If not, no payload is carried.
    const HAS_CONTENTS: bool;
}

/// What it takes to make a frame of a packet.
struct Adapter<M> {
    memory: M,
    host: usize,
}

pub(crate) struct Nic<M> {
    pub(crate) engine: Engine<M>,
    adapter: Adapter<M>,
    /// The [`Call::Timer`]s that are on their way, the soonest last.
    alarms: Vec<u64>,
    /// That last one, where it is in the cache.
    next_alarm: u64,
}

impl<M: Ram> Nic<M> {
    /// `alike` tells that all NICs of the fabric have this `spec`.
    pub(crate) fn new(
        network: &Network,
        host: usize,
        spec: &NicSpec,
        alike: bool,
        seed: u64,
        memory: M,
    ) -> Result<Self, Error> {
        ensure!(spec.ack_every > 0, "a NIC asks for an ACK after 1 packet or more, not 0");
        if let Some(why) = spec.transport.conflict() {
            return Err(Error(why.into()));
        }
        network.check_host(host)?;
        let mut settings = Settings::hardware(SLOT, Rng::new(seed, Stream::Host, host).bytes());
        (settings.transport, settings.ack_every) = (spec.transport.clone(), Some(spec.ack_every));
        (settings.line_rate, settings.peers_agree) = (network.line_rate(host) as f64, alike);
        (settings.base_rtt, settings.oversubscription) = (network.base_rtt, network.oversubscription);
        // Only programs reset QPs, and flows carry no program.
        settings.connects_once = !M::HAS_CONTENTS;
        let adapter = Adapter { memory: memory.clone(), host };
        Ok(Self { engine: Engine::new(settings, memory), adapter, alarms: Vec::new(), next_alarm: u64::MAX })
    }

    /// Takes a frame in, and gives it to the engine if `filter` agrees.
    #[inline]
    pub(crate) fn receive(
        &mut self,
        network: &mut Network,
        frame: &Frame,
        filter: impl FnOnce(&mut Route, &Packet<'_>) -> bool,
    ) {
        let (mut route, packet, hops) = network.pool.open(frame);
        if filter(&mut route, &packet) {
            self.engine.handle_packet_with_telemetry(Time(network.now()), &route, &packet, hops);
        }
        network.pool.remove(frame);
    }

    /// Answers a [`Call::Timer`].
    #[inline]
    pub(crate) fn expire(&mut self, now: u64) {
        self.alarms.pop();
        self.next_alarm = self.alarms.last().copied().unwrap_or(u64::MAX);
        if self.engine.poll_timeout() <= Time(now) {
            self.engine.handle_timeout(Time(now));
        }
    }

    /// Has a [`Call::Timer`] come at `deadline` or before.
    #[inline]
    pub(crate) fn wake_by(&mut self, network: &mut Network, deadline: Time) {
        if deadline.0 < self.next_alarm {
            self.next_alarm = deadline.0;
            self.alarms.push(deadline.0);
            network.call_at(deadline.0, Call::Timer { host: self.adapter.host as u16 });
        }
    }

    /// Sends if the wire is free, and sets the timer. Ends everything that is done to the engine.
    ///
    /// The engine is asked for one packet at a time, so a packet is built as it leaves and a controller's word
    /// counts at once. `sent` sees each.
    #[inline]
    pub(crate) fn drive(&mut self, network: &mut Network, mut sent: impl FnMut(u16, &Headers)) {
        let (host, now) = (self.adapter.host, Time(network.now()));
        while self.engine.wants_to_transmit() && network.claim_wire(host) {
            let held_back = network.held_back(host);
            let mut wire = Wire { network, adapter: &self.adapter, room: 1, sent: &mut sent };
            match held_back {
                None => self.engine.poll_transmit(now, &mut wire),
                // A pause does not hold back urgent replies. The others wait at the port.
                Some(..REPLY_BUFFER) if self.engine.poll_replies(now, &mut wire) => {}
                Some(_) => break,
            }
        }
        self.wake_by(network, self.engine.poll_timeout());
    }

    /// Lends a link that queues packets at the port, however busy that is.
    #[cfg(feature = "cluster")]
    pub(crate) fn send_at_once<T>(
        &mut self,
        network: &mut Network,
        send: impl FnOnce(&mut Engine<M>, &mut Wire<'_, M, fn(u16, &Headers)>) -> T,
    ) -> T {
        send(&mut self.engine, &mut Wire { network, adapter: &self.adapter, room: u32::MAX, sent: |_, _| {} })
    }
}

/// The UDP source port of the packets for a QP.
#[inline]
pub(crate) fn entropy(dest_qp: u32) -> u16 {
    0xc000 | mix(dest_qp.into()) as u16
}

/// The way from one host to another.
pub(crate) fn route(source: usize, destination: usize) -> Route {
    let [source, destination] = [source, destination].map(|host| Family::V4.address(host));
    Route { source, destination, ifindex: 0, traffic_class: 0, hop_limit: 0, source_port: 0 }
}

/// The engine's way to its port.
pub(crate) struct Wire<'a, M, F> {
    network: &'a mut Network,
    adapter: &'a Adapter<M>,
    room: u32,
    sent: F,
}

impl<M: Ram, F: FnMut(u16, &Headers)> Wire<'_, M, F> {
    #[inline]
    fn send_to(
        &mut self,
        to: Option<u16>,
        route: &Route,
        headers: &Headers,
        payload: Payload<'_>,
    ) -> Result<(), Fault> {
        let (network, Adapter { memory, host }) = (&mut *self.network, self.adapter);
        let (size, kind, mut route) = (payload.size(), headers.opcode.kind(), *route);
        let is_reply = matches!(kind, Kind::Cnp | Kind::Acknowledge | Kind::AtomicAcknowledge | Kind::ReadResponse);
        let agreed = network.telemetry[*host] && to.is_some_and(|to| network.telemetry[usize::from(to)]);
        let collects = agreed && !is_reply && headers.opcode.transport() == ferroce_wire::Transport::Rc;
        let extra = usize::from(route.source.is_ipv6()) * IPV6_EXTRA + usize::from(collects) * TELEMETRY_HEADER;
        if route.hop_limit == 0 {
            route.hop_limit = DEFAULT_HOP_LIMIT;
        }
        let frame = Frame {
            contents: network.pool.insert(route, headers, size as u16),
            ingress: 0,
            source: *host as u16,
            destination: to.unwrap_or(0),
            entropy: if route.source_port == 0 { entropy(headers.dest_qp) } else { route.source_port },
            len: (headers.packet_len(size) + FRAMING + extra) as u16,
            traffic_class: route.traffic_class,
            telemetry: if collects { MAX_HOPS as u8 } else { 0 },
            urgent: kind == Kind::Cnp || kind == Kind::Acknowledge && network.ack_priority(),
            stray: to.is_none(),
        };
        let is_filled = matches!(payload, Payload::Bytes(bytes) if network.pool.fill_short(&frame, bytes));
        if size > 0 && !is_filled && (M::HAS_CONTENTS || matches!(payload, Payload::Bytes(_))) {
            let gathered = gather(memory, payload, &mut network.pool.cargo(&frame).payload);
            gathered.inspect_err(|_| network.pool.remove(&frame))?;
        }
        network.inject(*host, frame);
        (self.sent)(frame.destination, headers);
        Ok(())
    }

    /// Switches do not replicate, so the sender does.
    #[cold]
    fn send_to_group(&mut self, route: &Route, headers: &Headers, payload: Payload<'_>) -> Result<(), Fault> {
        let group = route.destination;
        let members = self.network.groups.range((group, 0)..(group, usize::MAX));
        let members: Vec<_> = members.map(|&(_, host)| Some(host as u16)).collect();
        let members = if members.is_empty() { &[None] } else { &members[..] };
        members.iter().try_for_each(|&member| self.send_to(member, route, headers, payload))
    }
}

impl<M: Ram, F: FnMut(u16, &Headers)> Link for Wire<'_, M, F> {
    #[inline]
    fn has_room(&self) -> bool {
        self.room > 0
    }

    #[inline]
    fn send(&mut self, route: &Route, headers: &Headers, payload: Payload<'_>) -> Result<(), Fault> {
        match frame::host_at(route.destination, self.network.hosts()) {
            None if route.destination.is_multicast() => self.send_to_group(route, headers, payload),
            host => self.send_to(host, route, headers, payload),
        }?;
        self.room -= 1;
        Ok(())
    }
}

#[inline]
fn gather(memory: &impl Memory, payload: Payload<'_>, bytes: &mut Vec<u8>) -> Result<(), Fault> {
    match payload {
        Payload::Bytes(held) => bytes.extend_from_slice(held),
        Payload::Memory(extents) => {
            for extent in extents {
                let start = bytes.len();
                bytes.resize(start + extent.len as usize, 0);
                memory.read(extent.addr, &mut bytes[start..])?;
            }
        }
    }
    Ok(())
}
