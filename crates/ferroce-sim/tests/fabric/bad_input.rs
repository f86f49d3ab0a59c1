//! Whatever is refused is refused with its cause.

use std::fmt::Debug;

use ferroce_sim::{Ecn, Error, Node, Pfc, Threshold};

use super::*;

#[track_caller]
fn refused<T: Debug>(outcome: Result<T, Error>, cause: &str) {
    let error = outcome.unwrap_err().to_string();
    assert!(error.contains(cause), "{error}");
}

fn build(topology: &Topology, change: impl FnOnce(&mut SwitchSpec, &mut NicSpec)) -> Result<(), Error> {
    let (mut switches, mut nics) = Default::default();
    change(&mut switches, &mut nics);
    Simulation::new(topology, &switches, &nics, 1).map(drop)
}

#[test]
fn topologies() {
    refused(Topology::star(0, LINK), "at least one host");
    refused(Topology::star(usize::MAX, LINK), "at most 65536 hosts");
    refused(Topology::fat_tree(5, LINK, LINK), "even, from 2 to 64, not 5");
    refused(Topology::fat_tree(66, LINK, LINK), "not 66");
    refused(Topology::star(2, LinkSpec::new(0, micros(1))), "not 0 b/s");
    refused(Topology::star(2, LinkSpec::new(GBPS, Duration::MAX)), "at most 10 s");
    refused(Topology::star(2, LINK.loss(f64::NAN)), "from 0 to 1, not NaN");

    let mut topology = Topology::star(1, LINK).unwrap();
    refused(topology.connect(0, 0, LINK), "itself");
    refused(topology.add_host(1, LINK), "no switch 1");
    refused(topology.set_link(Node::Host(1), Node::Switch(0), LINK), "no link between h1 and s0");
    topology.add_switch().and_then(|island| topology.add_host(island, LINK)).unwrap();
    refused(build(&topology, |_, _| {}), "no path leads from h0 to h");
    refused(build(&Topology::new(), |_, _| {}), "at least one host");
}

#[test]
fn switches_and_nics() {
    let star = Topology::star(2, LINK).unwrap();
    refused(build(&star, |switch, _| switch.buffer = 0), "buffer");
    refused(build(&star, |switch, _| switch.ecn = Some(Ecn::new(2, 1, 0.5))), "kmin");
    refused(build(&star, |switch, _| switch.ecn = Some(Ecn::new(1, 2, 1.5))), "pmax");
    refused(build(&star, |switch, _| switch.pfc = Some(Pfc::new(Threshold::Dynamic(-1.0)))), "not -1");
    refused(build(&star, |_, nic| nic.ack_every = 0), "not 0");
}

#[test]
fn calls() {
    let mut sim = star(2, &SwitchSpec::default());
    let mut open = |source, change: fn(&mut FlowOptions)| {
        let mut options = FlowOptions::default();
        change(&mut options);
        sim.open_flow(source, 1, &options)
    };
    refused(open(2, |_| {}), "no host 2");
    refused(open(1, |_| {}), "two hosts");
    refused(open(0, |options| options.queue_depth = 0), "depth");
    refused(open(0, |options| options.queue_depth = u32::MAX), "exceeds");
    refused(open(0, |options| options.retry_count = 8), "retry");
    let flow = open(0, |_| {}).unwrap();
    refused(sim.set_nic(0, &NicSpec::default()), "once a flow");
    refused(sim.network_mut().partition(&[0, 7]), "no host 7");
    sim.close_flow(flow).unwrap();
    refused(sim.post(flow, 1, 0), "flow 0 is not open");
    refused(sim.close_flow(flow), "not open");
}

#[test]
fn the_extremes_of_links_and_time_overflow_nothing() {
    for link in [LinkSpec::new(1000, Duration::from_secs(10)), LinkSpec::new(10_000 * GBPS, Duration::ZERO)] {
        let (mut sim, mut options) =
            (simulate(&Topology::star(3, link).unwrap(), &SwitchSpec::default()), FlowOptions::default());
        options.timeout = 0;
        let flow = sim.open_flow(0, 1, &options).unwrap();
        sim.post_at(Duration::from_secs(99 * 86_400), flow, 10_000, 0).unwrap();
        sim.wake_at(Duration::MAX, 0);
        complete(&mut sim, 1);
        assert_eq!(sim.run_until(Duration::MAX), Ok(None));
        assert!(sim.ideal_time(flow, u64::MAX).unwrap() > Duration::from_secs(86_400));
    }
}
