//! Topologies with several paths, trimming and events.

use std::time::Duration;

use ferroce_lab::{Fabric, Scenario};
use ferroce_sim::{Ecn, LinkEvent, Node, Routing, Threshold};

use crate::{assert_near, links, runs};

const LEAF_SPINE: &str = "topology = { kind = 'leaf-spine', leaves = 2, spines = 2, hosts_per_leaf = 2 }";

fn fabric(text: &str) -> Fabric {
    Fabric::parse(&format!("version = 1\n{text}")).unwrap()
}

#[test]
fn each_kind_has_the_documented_numbering() {
    let hosts = "h0-s0 h1-s0 h2-s1 h3-s1";
    assert_eq!(links(&fabric(LEAF_SPINE)), format!("{hosts} s0-s2 s1-s2 s0-s3 s1-s3"));
    let planes = fabric("topology = { kind = 'dumbbell', left = 1, right = 1, planes = 2 }");
    assert_eq!(links(&planes), "h0-s0 h1-s1 s0-s1 h0-s2 h1-s3 s2-s3");

    let graph = "topology = { kind = 'graph', links = ['s1-s0', 'S1-h1', 's0-s1', 'h0-s0', 'h0-s1'] }";
    let graph = fabric(&format!("{graph}\ntrunk.rate = '2Gbps'\nlink.rate = '1Gbps'\ncable.s0-s1.loss = 0.5"));
    assert_eq!(links(&graph), "h0-s0 h0-s1 h1-s1 s0-s1 s0-s1");
    let kinds = graph.topology.links().map(|(.., link)| (link.rate / 1_000_000_000, link.loss));
    assert_eq!(Vec::from_iter(kinds), [(1, 0.0), (1, 0.0), (1, 0.0), (2, 0.5), (2, 0.5)]);
}

/// uet-htsim has 43, 9 and 35 packets on this fabric.
#[test]
fn trimming_brings_the_defaults_of_uet_htsim() {
    let tree = |keys: &str| {
        fabric(&format!("topology = {{ kind = 'fat-tree', k = 4 }}\ntransport.mtu = 4096\nswitch.trim = true\n{keys}"))
            .switches
    };
    let (plain, packets) = (tree(""), |count: u64| count * 4174);
    assert_eq!(
        (plain.queue_limit, plain.ecn),
        (Some(Threshold::Static(packets(43))), Some(Ecn::new(packets(9), packets(35), 1.0)))
    );
    assert_eq!((plain.pfc, plain.ack_priority, plain.full_rate), (None, true, Some(100_000_000_000)));
    assert_eq!((plain.routing, plain.reroute), (Routing::Ecmp, Some(Duration::from_millis(1))));
    assert_eq!(tree("link.rate = '400Gbps'").queue_limit, Some(Threshold::Static(packets(150))));
    assert!(!tree("transport.cc = 'credit'").ecn.unwrap().last_hop);

    let chosen =
        tree("switch.queue_limit = '1MB'\nswitch.pfc = true\nswitch.reroute = false\nswitch.routing = 'adaptive'");
    assert_eq!(
        (chosen.queue_limit, chosen.full_rate, chosen.ecn),
        (Some(Threshold::Static(1_000_000)), None, plain.ecn)
    );
    assert_eq!((chosen.pfc.is_some(), chosen.routing, chosen.reroute), (true, Routing::Adaptive, None));
}

#[test]
fn an_event_has_one_entry_for_each_link_or_switch() {
    let events = "[[event]]\nat = '1us'\nlink = ['s2-s0', 'h1-s0']\nrate = '1Gbps'\none_way = true\n[[event]]\nat = 0\nswitch = 's3'\nup = false";
    let mut expected = [(Node::Switch(2), Node::Switch(0)), (Node::Host(1), Node::Switch(0))]
        .map(|(node, peer)| LinkEvent::between(Duration::from_micros(1), node, peer))
        .to_vec();
    expected.iter_mut().for_each(|event| (event.rate, event.one_way) = (Some(1_000_000_000), true));
    expected.push(LinkEvent::around(Duration::ZERO, Node::Switch(3)));
    expected[2].up = Some(false);
    assert_eq!(fabric(&format!("{LEAF_SPINE}\n{events}")).events, expected);
}

#[test]
fn a_failed_spine_costs_its_flows_the_time_to_reroute() {
    let [soon, late] = runs(&format!(
        "{LEAF_SPINE}\ntransport.recovery = 'irn'\nsweep.switch.reroute = ['1ms', '4ms']
        workload = {{ kind = 'permutation', shift = 2, connections = 4, size = '100KB' }}
        event = {{ at = '10us', switch = 's2', up = false }}"
    ));
    assert!(soon.lost > 0 && soon.completed == 16 && late.completed == 16);
    assert_near((late.time_ns - soon.time_ns) as f64, 3e6, 0.15);
}

#[test]
fn an_event_can_raise_a_rate_for_a_while() {
    let [run] = runs(
        "duration = '300us'\ntopology = { kind = 'star', hosts = 2 }\nlink.rate = '10Gbps'\nworkload.kind = 'incast'
        event = [{ at = '100us', switch = 's0', rate = '40Gbps' }, { at = '200us', switch = 's0', rate = '10Gbps' }]",
    );
    assert_near(run.link_bps, 20e9, 0.02);
}

#[test]
fn a_fabric_is_that_of_one_run_and_a_scenario_needs_a_workload() {
    let text = format!("version = 1\n{LEAF_SPINE}\ntransport = {{ cc = 'dcqcn', dcqcn.g = '1/16' }}");
    let keys = Fabric::parse(&text).unwrap().transport_keys;
    assert_eq!(keys, [("cc".into(), "dcqcn".into()), ("dcqcn.g".into(), "1/16".into())]);
    assert!(Scenario::parse(&text).is_err());
    let message = Fabric::parse(&format!("{text}\nsweep.seed = [1, 2]")).unwrap_err().to_string();
    assert!(message.starts_with("scenario:4: the cases and the sweep make 2 runs"), "{message}");
}

#[test]
fn trimming_is_counted_and_every_recovery_survives_it() {
    let runs: [_; 4] = runs(
        "topology = { kind = 'star', hosts = 5 }\nswitch.trim = true\nworkload = { kind = 'incast', size = '100KB' }
        transport.go-back-n.timeout = '100us'
        sweep = { transport.recovery = ['go-back-n', 'irn'], workload.operation = ['write', 'read'] }",
    );
    assert!(runs.iter().all(|run| run.completed == 4 && run.trims > 0 && run.pauses == 0), "{runs:?}");
}

#[test]
fn a_sprayed_flow_has_the_round_trip_of_each_path() {
    let runs: [_; 2] = runs(&format!(
        "{LEAF_SPINE}\ncable.s0-s3.delay = '21us'\ntransport = {{ multipath = 'oblivious', paths = 1024 }}\nlink.rate = '10Gbps'
        workload = {{ kind = 'incast', senders = 1, size = '1MB' }}\nsweep.workload.operation = ['write', 'read']"
    ));
    // Half of the data takes the long link. A cumulative ACK would always wait for that.
    for rtt in runs.map(|run| run.rtt_ns.unwrap()) {
        assert_near(rtt.max - rtt.mean, 12e3, 0.5);
    }
}
