//! What version 1 means. A change that fails here changes the meaning of files that people have stored.

use std::time::Duration;

use ferroce_sim::{Ecn, LinkSpec, Node, Threshold};
use ferroce_transport::{Parameters, catalog};

use super::{Context, File};
use crate::spec::{Spec, Supplied};
use crate::workload::{Pairs, Pattern, Sizes, Workload};

const fn us(micros: u64) -> Duration {
    Duration::from_micros(micros)
}

fn every_key(run: usize) -> Spec {
    File::parse(include_str!("../../tests/version-1.toml"), &[], Context::default())
        .unwrap()
        .run(run, &Supplied::default())
        .unwrap()
        .1
}

fn least(transport: &str) -> Spec {
    let text = "version = 1\ntopology = { kind = \"star\", hosts = 3 }\nworkload = { kind = \"incast\", size = 1 }";
    File::parse(&format!("{text}\ntransport = {{ {transport} }}"), &[], Context::default())
        .unwrap()
        .run(0, &Supplied::default())
        .unwrap()
        .1
}

/// What the file gives to an algorithm.
fn given(spec: &Spec, name: &str) -> Parameters {
    let keys = spec.transport.keys.iter();
    Parameters::new(keys.filter_map(|(key, value)| Some((key.strip_prefix(name)?.strip_prefix('.')?, &**value))))
}

/// The parameters of a controller, in the order of the documentation: times in microseconds, rates in Mb/s.
fn controller(spec: &Spec) -> Vec<f64> {
    let (micros, name) = (|time: Duration| time.as_micros() as f64, &*spec.transport.choices[0].name);
    match name {
        "dcqcn" => {
            let c = catalog::dcqcn(&mut given(spec, name)).unwrap();
            [
                [c.g, micros(c.alpha_interval), micros(c.increase_interval)],
                [c.byte_counter as f64, c.fast_recovery_steps.into(), c.additive_step / 1e6],
                [c.hyper_step / 1e6, c.min_rate / 1e6, micros(c.cnp_interval)],
            ]
            .concat()
        }
        "timely" => {
            let c = catalog::timely(&mut given(spec, name)).unwrap();
            [
                [micros(c.t_low), micros(c.t_high), c.additive_step / 1e6],
                [c.beta, c.alpha, micros(c.min_rtt)],
                [c.segment.into(), c.min_rate / 1e6, c.start_rate.unwrap_or(0.0) / 1e6],
            ]
            .concat()
        }
        "hpcc" => {
            let c = catalog::hpcc(&mut given(spec, name)).unwrap();
            vec![c.eta, c.additive_step.into(), c.max_stage.into(), micros(c.base_rtt), c.min_rate / 1e6]
        }
        _ => Vec::new(),
    }
}

fn recovery(spec: &Spec) -> Vec<u128> {
    if spec.transport.transport.loss_recovery().unwrap().hold() == 0 {
        return Vec::from_iter(Some(spec.transport.patience.as_micros()).filter(|&timeout| timeout > 0));
    }
    let irn = catalog::irn(&mut given(spec, "irn")).unwrap();
    vec![irn.max_in_flight.into(), irn.rto_low.as_micros(), irn.rto_high.as_micros(), irn.few_packets.into()]
}

fn fixed(pairs: Pairs, size: Option<u64>) -> Pattern {
    Pattern::Fixed { pairs, connections: 1, size, stagger: Duration::ZERO }
}

fn plain(pattern: Pattern) -> Workload {
    Workload { pattern, start: Duration::ZERO, stop: None, message: 1 << 20, outstanding: 16, read: false }
}

#[test]
fn the_fabric_keys_keep_their_meaning() {
    let spec = every_key(0);
    assert_eq!((spec.seed, spec.duration, spec.warmup), (42, Some(us(2000)), us(500)));
    let link = LinkSpec::new(25_000_000_000, Duration::from_nanos(1500)).loss(0.0001);
    let expected = [
        (Node::Host(0), Node::Switch(0), link),
        (Node::Host(1), Node::Switch(0), link),
        (Node::Host(2), Node::Switch(0), link),
        (Node::Host(3), Node::Switch(1), link),
        (Node::Host(4), Node::Switch(1), LinkSpec::new(2_500_000_000, us(3)).loss(0.001)),
        (Node::Switch(0), Node::Switch(1), LinkSpec::new(40_000_000_000, Duration::from_nanos(700))),
    ];
    assert_eq!(Vec::from_iter(spec.topology.links()), expected);
    assert_eq!(
        [2, 4].map(every_key).map(|spec| (spec.topology.hosts(), spec.topology.switches())),
        [(12, 4), (54, 45)]
    );

    let (switch, pfc) = (spec.switch, spec.switch.pfc.unwrap());
    assert_eq!((switch.buffer, switch.ingress_limit, switch.ack_priority), (12_000_000, Some(1 << 20), true));
    assert_eq!((switch.queue_limit, switch.ecn), (Some(Threshold::Dynamic(0.5)), Some(Ecn::new(10_000, 400_000, 0.2))));
    assert_eq!((pfc.threshold, pfc.resume_offset, pfc.headroom), (Threshold::Static(220_000), 2048, Some(30_000)));
    assert_eq!((every_key(4).switch.ecn, every_key(4).switch.pfc), (None, Some(pfc)));
    let capture = spec.capture;
    assert_eq!((capture.link, capture.start, capture.packets), (Some([0, 1].map(Node::Switch)), us(100), 200));
}

#[test]
fn the_transport_keys_keep_their_meaning() {
    let [dcqcn, timely, hpcc] = [0, 2, 4].map(every_key);
    assert_eq!((dcqcn.transport.mtu.bytes(), dcqcn.transport.ack_every), (2048, 4));
    assert_eq!(controller(&dcqcn), [0.0625, 60.0, 300.0, 150e3, 3.0, 5.0, 50.0, 1.0, 4.0]);
    assert_eq!(controller(&timely), [20.0, 200.0, 20.0, 0.5, 0.25, 8.0, 65536.0, 2.0, 1000.0]);
    assert_eq!(controller(&hpcc), [0.9, 40.0, 0.0, 9.0, 3.0]);
    assert_eq!((recovery(&dcqcn), recovery(&timely)), (vec![1000], vec![64, 50, 150, 2]));
}

#[test]
fn a_rate_with_a_capital_b_stays_in_bits() {
    let spec = least("cc = \"timely\", timely = { start_rate = \"70MBps\" }");
    let timely = spec.transport.transport.congestion_control().unwrap();
    assert_eq!(timely.start(&ferroce_transport::Connection::new(100e9, 1024)).rate(), 70e6);
}

#[test]
fn the_workload_keys_keep_their_meaning() {
    let pairs = Pairs::Incast { senders: vec![0, 2], receiver: 3 };
    let incast = Pattern::Fixed { pairs, connections: 2, size: Some(1_000_000), stagger: us(20) };
    let (all, sizes) = (vec![0, 1, 2, 3, 4], Sizes(vec![(1000, 0.5), (9000, 1.0)]));
    let poisson = Pattern::Poisson { hosts: all.clone(), flows_a_second: 0.3 * 102.5e9 / 8.0 / 3000.0, sizes };
    let expected = [
        Workload { pattern: incast, start: us(10), stop: Some(us(1000)), message: 65536, outstanding: 3, read: false },
        plain(fixed(Pairs::Permutation { hosts: vec![0, 1, 2, 3], shift: Some(3) }, None)),
        plain(fixed(Pairs::AllToAll { hosts: all }, Some(1000))),
        plain(Pattern::RingAllreduce { hosts: vec![4, 0, 1], size: 3 << 20 }),
        Workload { stop: Some(us(2000)), ..plain(poisson) },
    ];
    assert_eq!(every_key(1).workloads, expected);
}

/// The controllers' defaults come from `ferroce-transport`. If one changes there, write the old one into this module.
#[test]
fn the_defaults_stay() {
    let spec = least("");
    assert_eq!((spec.seed, spec.duration, spec.warmup), (1, None, Duration::ZERO));
    assert!(spec.topology.links().all(|(.., link)| link == LinkSpec::new(100_000_000_000, us(1))));
    let (switch, pfc) = (spec.switch, spec.switch.pfc.unwrap());
    assert_eq!((switch.buffer, switch.ingress_limit, switch.queue_limit), (32 << 20, None, None));
    assert_eq!((switch.ack_priority, switch.ecn), (false, Some(Ecn::new(5_000, 200_000, 0.01))));
    assert_eq!((pfc.threshold, pfc.resume_offset, pfc.headroom), (Threshold::Dynamic(0.125), 3000, None));
    assert_eq!((spec.transport.mtu.bytes(), spec.transport.ack_every), (1024, 1));
    assert_eq!((spec.capture.link, spec.capture.start, spec.capture.packets), (None, Duration::ZERO, 5000));
    assert_eq!(spec.workloads, [plain(fixed(Pairs::Incast { senders: vec![0, 1], receiver: 2 }, Some(1)))]);
    assert_eq!((controller(&spec), recovery(&spec)), (vec![], vec![]));
    assert_eq!(controller(&least("cc = \"dcqcn\"")), [1.0 / 256.0, 55.0, 55.0, 10e6, 5.0, 40.0, 200.0, 100.0, 50.0]);
    assert_eq!(controller(&least("cc = \"timely\"")), [50.0, 500.0, 10.0, 0.8, 0.02, 20.0, 16384.0, 10.0, 0.0]);
    assert_eq!(controller(&least("cc = \"hpcc\"")), [0.95, 80.0, 5.0, 13.0, 100.0]);
    assert_eq!(recovery(&least("recovery = \"irn\"")), [110, 100, 320, 3]);
}
