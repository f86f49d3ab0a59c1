//! Links and switches: all that lies between the NICs.
//!
//! Link `n` has ports `2n` and `2n + 1`, one for each direction. A switch stores and forwards, and takes no time
//! of its own. A hop costs one event, and one more if the packet has to wait.

mod batch;
mod buffer;
mod deadlock;
mod event_queue;
mod events;
mod faults;
mod forward;
pub(crate) mod frame;
mod port;
mod routes;
mod stats;
mod tap;
mod uplinks;

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use ferroce_transport::Transport;
use ferroce_transport::{Hop, Time};
use slab::Slab;

use self::batch::Batch;
pub(crate) use self::batch::prefetch;
use self::buffer::Buffer;
pub use self::deadlock::Deadlock;
use self::event_queue::EventQueue;
pub use self::events::LinkEvent;
use self::frame::{Frame, GAP, Pool, TELEMETRY_RECORD};
use self::port::{End, PICOS, Port, PortCounters};
use self::routes::Routes;
pub use self::stats::{PortId, PortStats, SwitchStats};
use self::tap::Taps;
use crate::rng::{Rng, Stream};
use crate::{Error, SwitchSpec, Topology};

/// Virtual time ends after 100 days, well before picoseconds overflow.
pub(crate) const END_OF_TIME: u64 = 100 * 86_400 * 1_000_000_000;

/// The two ECN bits of the traffic class. Both set is "congestion experienced", and neither "not capable".
const ECN_BITS: u8 = 0b11;

pub(crate) fn nanos(time: Duration) -> u64 {
    u64::try_from(time.as_nanos()).unwrap_or(u64::MAX)
}

#[derive(Clone, Copy)]
enum Event {
    /// A frame's last bit reaches the far end.
    Arrival {
        frame: Frame,
        to: End,
        egress: u32,
    },
    /// The wire is free again.
    Free {
        port: u32,
    },
    /// A PFC frame reaches the port that it is for.
    Pause {
        port: u32,
        on: bool,
    },
    /// Time to look for a deadlock.
    Watchdog,
    /// One of `Network::changes` is due.
    Change(u32),
    /// The switches have learnt that a link went down or came up.
    Converged {
        link: u32,
        up: bool,
    },
    Reroute,
    Call(Call),
}

/// What the network's owner must see to.
#[derive(Clone, Copy)]
pub(crate) enum Call {
    /// A frame has reached its host, and is the owner's to remove.
    Frame(Frame),
    /// A host's NIC may send again.
    Ready { host: u16 },
    /// A host's timer is due.
    Timer { host: u16 },
    /// An alarm of the owner's is due.
    Alarm(u32),
}

/// The links and switches of a running fabric: their statistics, taps and faults.
///
/// ```
/// use ferroce_sim::*;
/// use std::time::Duration;
///
/// let star = Topology::star(3, LinkSpec::new(100_000_000_000, Duration::from_micros(1)))?;
/// let mut sim = Simulation::new(&star, &SwitchSpec::default(), &NicSpec::default(), 1)?;
/// let flow = sim.open_flow(0, 1, &FlowOptions::default())?;
///
/// sim.post(flow, 4096, 0)?;
/// while sim.run_until(Duration::MAX)?.is_some() {}
///
/// let network: &Network = sim.network();
/// assert_eq!((network.hosts(), network.ports().len()), (3, 6));
/// assert_eq!(network.link(network.host_port(0)?).rate, 100_000_000_000);
/// assert_eq!(network.ports().map(|port| network.port_stats(port).packets).sum::<u64>(), network.hops());
/// assert_eq!((network.packets_under_way(), network.deadlock()), (0, None));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Network {
    event_queue: EventQueue<Event>,
    batch: Batch,
    spec: SwitchSpec,
    topology: Topology,
    /// The topology's, for packets of the largest MTU.
    pub(crate) base_rtt: std::time::Duration,
    pub(crate) oversubscription: f64,
    seed: u64,
    routes: Routes,
    /// The links that the routes avoid.
    failed: Vec<bool>,
    reroute_pending: bool,
    changes: Slab<LinkEvent>,
    ports: Vec<Port>,
    counters: Vec<PortCounters>,
    buffers: Vec<Buffer>,
    pub(crate) pool: Pool,
    /// Each multicast group with each of its hosts.
    pub(crate) groups: BTreeSet<(IpAddr, usize)>,
    /// Which hosts' NICs use telemetry. A request collects it only between two such.
    pub(crate) telemetry: Vec<bool>,
    taps: Taps,
    /// Each host's side of a partition; empty while there is none.
    sides: Vec<u32>,
    watchdog_pending: bool,
    deadlock: Option<Deadlock>,
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Network").field("hosts", &self.hosts()).finish_non_exhaustive()
    }
}

impl Network {
    pub(crate) fn new(topology: &Topology, spec: &SwitchSpec, transport: &Transport, seed: u64) -> Result<Self, Error> {
        topology.check()?;
        spec.check()?;
        let directions = topology.links.iter().flat_map(|&([a, b], ref link)| [(a, b, link), (b, a, link)]);
        let ports: Vec<_> = directions
            .clone()
            .enumerate()
            .map(|(index, (from, to, link))| Port::new(from, to, link, Rng::new(seed, Stream::Port, index)))
            .collect();
        let failed = vec![false; topology.links.len()];
        let mut network = Self {
            event_queue: EventQueue::new(),
            batch: Batch::default(),
            spec: *spec,
            topology: topology.clone(),
            oversubscription: topology.oversubscription(),
            base_rtt: topology.base_rtt((ferroce_wire::MAX_PACKET_LEN + frame::FRAMING) as u64),
            seed,
            routes: Routes::new(topology, &failed, seed),
            failed,
            reroute_pending: false,
            changes: Slab::new(),
            counters: vec![PortCounters::default(); ports.len()],
            ports,
            buffers: vec![Buffer::default(); topology.switches],
            pool: Pool::default(),
            groups: BTreeSet::new(),
            telemetry: vec![transport.feedback().telemetry; topology.hosts()],
            taps: Taps::default(),
            sides: Vec::new(),
            watchdog_pending: false,
            deadlock: None,
        };
        directions.enumerate().for_each(|(port, (.., link))| network.set_rate(port, link.rate));
        Ok(network)
    }

    /// In nanoseconds.
    #[inline]
    pub(crate) fn now(&self) -> u64 {
        self.event_queue.now()
    }

    #[inline]
    pub(crate) fn call_at(&mut self, time: u64, call: Call) {
        self.event_queue.push(time, Event::Call(call));
    }

    /// Runs until the owner is needed. `None` when nothing more happens up to `limit`, which is then the time,
    /// unless it is past the end of time. `warm` hears of hosts that will soon be called.
    #[inline]
    pub(crate) fn advance(&mut self, limit: u64, warm: impl Fn(usize)) -> Result<Option<Call>, Deadlock> {
        if let Some(deadlock) = &self.deadlock {
            return Err(deadlock.clone());
        }
        while let Some(event) = self.next_event(limit, &warm) {
            let port = match event {
                Event::Arrival { frame, to: End::Switch(switch), egress } => {
                    self.forward(switch.into(), egress, frame);
                    continue;
                }
                Event::Arrival { frame, .. } if self.is_cut_off(&frame) => {
                    self.lose(frame.ingress as usize, &frame);
                    continue;
                }
                Event::Arrival { frame, .. } => return Ok(Some(Call::Frame(frame))),
                Event::Free { port } => {
                    self.ports[port as usize].wake_pending = false;
                    port as usize
                }
                Event::Pause { port, on } => {
                    self.obey_pause(port as usize, on);
                    port as usize
                }
                Event::Watchdog => {
                    self.watch()?;
                    continue;
                }
                Event::Change(change) => {
                    let change = self.changes.remove(change as usize);
                    self.apply(&change);
                    continue;
                }
                Event::Converged { link, up } => {
                    self.converge(link as usize, up);
                    continue;
                }
                Event::Reroute => {
                    self.reroute();
                    continue;
                }
                Event::Call(call) => return Ok(Some(call)),
            };
            self.serve(port);
            if let End::Host(host) = self.ports[port].from {
                return Ok(Some(Call::Ready { host }));
            }
        }
        if limit <= END_OF_TIME {
            self.event_queue.skip_to(limit);
        }
        Ok(None)
    }

    #[inline(always)]
    fn enqueue(&mut self, index: usize, frame: Frame) {
        let (now, port) = (self.event_queue.now(), &mut self.ports[index]);
        if !port.is_busy(now) && (frame.urgent || !port.paused && port.queue == 0) {
            return self.transmit(index, frame);
        }
        port.push(now, frame);
        if port.can_send() {
            self.wake_when_free(index);
        }
    }

    /// Sends the next frame that waits, if the wire is free.
    #[inline(always)]
    fn serve(&mut self, index: usize) {
        let (now, port) = (self.event_queue.now(), &mut self.ports[index]);
        if !port.is_busy(now) {
            if port.pfc_due {
                self.transmit_pause(index);
            } else if let Some(frame) = port.pop(now) {
                self.transmit(index, frame);
            }
        }
        if self.ports[index].can_send() {
            self.wake_when_free(index);
        }
    }

    #[inline(always)]
    fn wake_when_free(&mut self, index: usize) {
        let port = &mut self.ports[index];
        if !std::mem::replace(&mut port.wake_pending, true) {
            self.event_queue.push(port.free_at.div_ceil(PICOS), Event::Free { port: index as u32 });
        }
    }

    /// Puts a frame on a free wire. That is when a switch marks it, and has its buffer back.
    #[inline(always)]
    fn transmit(&mut self, index: usize, mut frame: Frame) {
        let share = if self.ports[index].slow { Some(self.share(index)) } else { None };
        let (now, port) = (self.event_queue.now(), &mut self.ports[index]);
        let held_by = match port.from {
            End::Host(host) if host == frame.destination && !frame.stray => {
                // A NIC loops its own packets back at its line's rate, whatever the state of the link.
                let sent = port.book(now, frame.len.into()).div_ceil(PICOS);
                return self.call_at(sent, Call::Frame(frame));
            }
            End::Switch(switch) if !frame.urgent => Some((switch, frame.ingress, frame.len)),
            _ => None,
        };
        if let (Some(_), Some(ecn)) = (held_by, &self.spec.ecn)
            && frame.traffic_class & ECN_BITS != 0
            && (ecn.last_hop || matches!(port.to, End::Switch(_)))
            && port.rng.chance(ecn.probability(share.map_or(port.queue, |share| (port.queue as f64 / share) as u64)))
        {
            frame.traffic_class |= ECN_BITS;
            self.counters[index].marks += 1;
        }
        if frame.telemetry > 0 && held_by.is_some() {
            frame.telemetry -= 1;
            frame.len += TELEMETRY_RECORD as u16;
            let (sent, rate) = (port.bytes + port.packets * GAP, self.counters[index].rate as f64);
            self.pool.cargo(&frame).hops.push(Hop::new(Time(now), port.queue, sent, rate));
        }
        let arrival = (port.book(now, frame.len.into()) + port.delay).div_ceil(PICOS);
        port.packets += 1;
        port.bytes += u64::from(frame.len);
        frame.ingress = index as u32;
        if port.tapped {
            self.taps.show(index, now, &self.pool, frame);
        }
        if port.down || frame.stray || port.rng.chance(port.loss) {
            self.lose(index, &frame);
        } else {
            self.event_queue.push(arrival, Event::Arrival { frame, to: port.to, egress: 0 });
        }
        if let Some((switch, ingress, len)) = held_by {
            self.release(switch.into(), ingress as usize, len.into());
        }
    }

    #[inline]
    fn lose(&mut self, port: usize, frame: &Frame) {
        self.counters[port].lost += 1;
        self.pool.remove(frame);
    }

    /// How long nothing will happen by itself.
    pub(crate) fn time_to_next_event(&self) -> Duration {
        Duration::from_nanos(self.event_queue.next() - self.now())
    }

    pub(crate) fn is_adaptive(&self) -> bool {
        self.spec.routing == crate::Routing::Adaptive
    }

    /// Whether ACKs are urgent.
    #[inline]
    pub(crate) fn ack_priority(&self) -> bool {
        self.spec.ack_priority
    }
}
