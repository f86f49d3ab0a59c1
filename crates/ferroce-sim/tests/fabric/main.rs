//! Flows on the fabric, against answers that can be worked out by hand.

mod bad_input;
mod buffers;
mod closed_form;
mod emulation;
mod flows;
mod paths;
mod replay;
mod trimming;
mod wire;

use std::time::Duration;

use ferroce_sim::transport::{Connection, Controller, Transport};
use ferroce_sim::{FlowId, FlowOptions, LinkSpec, NicSpec, Notice, PortStats, Simulation, SwitchSpec, Topology};

const GBPS: u64 = 1_000_000_000;
const MB: u64 = 1_000_000;
const LINK: LinkSpec = LinkSpec::new(100 * GBPS, micros(1));

/// What a packet takes on a link beyond its payload: preamble and gap 20, Ethernet 18, IPv4 20, UDP 8, BTH 12, ICRC 4.
const OVERHEAD: u64 = 82;
const MTU: u64 = 1024;

const fn micros(count: u64) -> Duration {
    Duration::from_micros(count)
}

fn simulate(topology: &Topology, switches: &SwitchSpec) -> Simulation {
    Simulation::new(topology, switches, &NicSpec::default(), 1).unwrap()
}

fn star(hosts: usize, switches: &SwitchSpec) -> Simulation {
    simulate(&Topology::star(hosts, LINK).unwrap(), switches)
}

/// Keeps so many packets in flight, whatever it hears.
struct Window(u64);

impl Controller for Window {
    fn window(&self) -> u64 {
        self.0 * MTU
    }
}

fn windowed(packets: u64) -> NicSpec {
    let mut nics = NicSpec::default();
    nics.transport = Transport::default().with_congestion_control(move |_: &Connection| Window(packets));
    nics
}

fn send(sim: &mut Simulation, source: usize, destination: usize, bytes: u64) -> FlowId {
    let flow = sim.open_flow(source, destination, &FlowOptions::default()).unwrap();
    sim.post(flow, bytes, source as u64).unwrap();
    flow
}

/// Has every other host send to host 0.
fn incast(sim: &mut Simulation, bytes: u64) -> Vec<FlowId> {
    (1..sim.network().hosts()).map(|host| send(sim, host, 0, bytes)).collect()
}

/// Runs until so many messages have completed, and returns the time.
#[track_caller]
fn complete(sim: &mut Simulation, count: usize) -> Duration {
    for _ in 0..count {
        let notice = sim.run_until(Duration::MAX).unwrap();
        assert!(matches!(notice, Some(Notice::Completed { .. })), "{notice:?}");
    }
    sim.now()
}

#[track_caller]
fn pass(sim: &mut Simulation, time: Duration) {
    assert_eq!(sim.run_until(sim.now() + time), Ok(None));
}

/// The statistics of the port that leads to a host.
fn towards(sim: &Simulation, host: usize) -> PortStats {
    sim.network().port_stats(sim.network().host_port(host).unwrap().reverse())
}

fn total(sim: &Simulation, count: impl Fn(PortStats) -> u64) -> u64 {
    sim.network().ports().map(|port| count(sim.network().port_stats(port))).sum()
}

#[track_caller]
fn assert_near(found: f64, expected: f64, tolerance: f64) {
    assert!((found - expected).abs() <= tolerance, "{found} is not within {tolerance} of {expected}");
}
