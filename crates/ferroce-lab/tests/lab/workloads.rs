//! Each workload and each figure, against an answer worked out by hand.

use ferroce_lab::Outcome;

use crate::{assert_near, report, runs};

/// The part of a link's bits that is payload: a packet of 1,024 bytes has 82 of headers, checksums and gap.
const PAYLOAD: f64 = 1024.0 / 1106.0;

#[test]
fn one_flow_takes_its_serialisation_and_a_round_trip() {
    let [run] = runs(
        r#"topology = { kind = "star", hosts = 2 }
        link = { rate = "10Gbps", delay = "5us" }
        workload = { kind = "incast", size = "1000KiB", start = "1ms" }"#,
    );
    // The first packet has a RETH, the switch stores one packet, and the ACK crosses two links.
    let bytes = 1001.0 * 1106.0 + 2.0 * 16.0 + 2.0 * 86.0;
    assert_near(run.completion_ns.unwrap().max, bytes * 0.8 + 20_000.0, 1e-5);
    assert_near(run.slowdown.unwrap().max, 1.0, 1e-5);
    assert_near(run.rtt_ns.unwrap().p50, 20_000.0 + 2.0 * (1106.0 + 86.0) * 0.8, 2e-3);
    assert_eq!((run.flows, run.completed, run.packets, run.fairness), (1, 1, 2000, None));
}

#[test]
fn an_incast_under_pfc_shares_the_link_and_drops_nothing() {
    let [lossless, lossy] = runs(
        r#"duration = "4ms"
        warmup = "1ms"
        topology = { kind = "star", hosts = 5 }
        link.rate = "10Gbps"
        switch = { ingress_limit = "40KB", pfc.threshold = "20KB" }
        workload = { kind = "incast" }
        sweep.switch.pfc = [true, false]"#,
    );
    assert_near(lossless.throughput_bps, 10e9 * PAYLOAD, 1e-3);
    assert_near(lossless.link_bps, 10e9, 1e-3);
    assert_near(lossless.fairness.unwrap(), 1.0, 1e-3);
    assert_near(lossless.queue_bytes.unwrap().mean, 4.0 * 20e3, 0.1);
    assert!(lossless.pauses > 0 && lossless.drops == 0 && lossless.retransmits == 0);
    assert!(lossy.pauses == 0 && lossy.drops > 0 && lossy.retransmits > 0);
}

#[test]
fn fairness_and_throughput_follow_each_flows_own_link() {
    let [run] = runs(
        r#"duration = "2ms"
        warmup = "200us"
        topology = { kind = "star", hosts = 3 }
        cable = { h0-s0.rate = "1Gbps", s0-h1.rate = "3Gbps" }
        workload = { kind = "incast" }"#,
    );
    assert_near(run.throughput_bps, 4e9 * PAYLOAD, 0.01);
    assert_near(run.fairness.unwrap(), 16.0 / 20.0, 0.01);
}

#[test]
fn a_dumbbells_trunk_bounds_a_permutation_across_it() {
    let [run] = runs(
        r#"duration = "2ms"
        warmup = "500us"
        topology = { kind = "dumbbell", left = 2, right = 2 }
        trunk.rate = "10Gbps"
        switch.pfc.threshold = "20KB"
        workload = { kind = "permutation", shift = 2 }"#,
    );
    // Each direction also carries the other's ACKs.
    assert_near(run.throughput_bps, 2.0 * 10e9 * 1024.0 / (1106.0 + 86.0), 0.01);
}

#[test]
fn all_to_all_sends_to_every_other_host() {
    let [run] = runs(
        r#"topology = { kind = "star", hosts = 6 }
        link = { rate = "10Gbps", delay = 0 }
        workload = { kind = "all-to-all", hosts = 4, size = "200KiB" }"#,
    );
    assert_eq!((run.flows, run.completed), (12, 12));
    assert_near(run.time_ns as f64, 600.0 * (1106.0 + 86.0) * 0.8, 0.02);
}

#[test]
fn each_step_of_a_ring_allreduce_waits_for_the_one_before() {
    let [even, slow] = runs(
        r#"topology = { kind = "star", hosts = 4 }
        link = { rate = "1Tbps", delay = "100us" }
        workload = { kind = "ring-allreduce", size = "4KiB" }
        sweep.cable.h0-s0.delay = ["100us", "1100us"]"#,
    );
    assert_near(even.time_ns as f64, 6.0 * 400e3, 1e-3);
    assert_near(even.throughput_bps * even.time_ns as f64 / 8e9, 4.0 * 6.0 * 1024.0, 1e-6);
    // The longest chain of six steps passes four times over a link of h0, and delays every other host.
    assert_near(slow.time_ns as f64, 6.0 * 400e3 + 4.0 * 2e6, 1e-3);
}

#[test]
fn poisson_flows_offer_their_load() {
    let [run] = runs(
        r#"topology = { kind = "fat-tree", k = 4 }
        link.rate = "1Gbps"
        workload = { kind = "poisson", load = "10%", sizes = [["1KB", 0], ["3KB", 1]], stop = "20ms" }"#,
    );
    assert_near(run.flows as f64, 16.0 * 0.1e9 * 0.02 / 8.0 / 2000.0, 0.06);
    assert_near(run.throughput_bps, 16.0 * 0.1e9, 0.06);
    assert_eq!((run.completed, run.fairness), (run.flows, None));
    assert!((1.0..1.3).contains(&run.slowdown.unwrap().mean));
}

#[test]
fn flows_start_and_stop_on_time() {
    let [run] = runs(
        r#"topology = { kind = "star", hosts = 4 }
        link = { rate = "1Gbps", delay = 0 }
        [[workload]]
        kind = "incast"
        senders = ["h0"]
        stop = "4ms"
        [[workload]]
        kind = "permutation"
        hosts = ["h1", "h2"]
        start = "6ms"
        stagger = "1ms"
        size = 1"#,
    );
    assert_near(run.time_ns as f64, 7e6, 1e-3);
    assert_near(run.throughput_bps, 1e9 * PAYLOAD * 4.0 / 7.0, 0.01);
    assert_eq!((run.flows, run.completed), (3, 2));
}

#[test]
fn one_write_at_a_time_waits_a_round_trip_for_each() {
    let [run] = runs(
        r#"topology = { kind = "star", hosts = 2 }
        link.delay = "25us"
        workload = { kind = "incast", size = "950B", message = "100B", outstanding = 1 }"#,
    );
    assert_near(run.time_ns as f64, 10.0 * 100e3, 1e-3);
}

#[test]
fn a_deadlock_ends_the_run_and_names_the_switches() {
    let report = ferroce_lab::Scenario::builtin("deadlock").unwrap().run().unwrap();
    let Outcome::Deadlock(reason) = &report.runs[0].outcome else { panic!("{report}") };
    assert!((0..5).all(|switch| reason.contains(&format!("s{switch}"))), "{reason}");
    assert!(report.to_string().contains("Deadlock at") && report.to_json().contains(r#""outcome": "deadlock""#));
}

#[test]
fn a_dead_link_fails_its_flow_and_ends_the_ring() {
    let report = report(
        r#"topology = { kind = "star", hosts = 4 }
        cable.h1-s0.loss = 1
        workload = { kind = "ring-allreduce", size = "4KB" }"#,
    );
    let run = &report.runs[0];
    assert_eq!((&run.outcome, run.failed, run.completed), (&Outcome::Finished, 1, 0));
    assert!(report.to_string().contains("1 of 4 flows failed; the first: h"), "{report}");
}

#[test]
fn a_run_that_measures_nothing_or_never_ends_says_so() {
    let report = report(
        r#"topology = { kind = "star", hosts = 2 }
        workload = { kind = "incast", size = "1KB" }
        [[case]]
        name = "too short"
        duration = "2ms"
        warmup = "1ms"
        [[case]]
        name = "too light"
        workload.1 = { kind = "poisson", load = 1e-9, sizes = "1GB", stop = "1us" }
        [[case]]
        name = "too long"
        workload = { start = "59.5s" }
        link.delay = "1s"
        transport.go-back-n.timeout = "10s""#,
    );
    let text = report.to_string();
    assert!(text.contains("(too short): every flow ended during the warm-up"), "{text}");
    assert!(text.contains("(too light): no flow arrived"), "{text}");
    assert!(text.contains("Stopped at 60.0 s (too long)"), "{text}");
}

#[test]
fn a_long_path_is_no_reason_to_resend() {
    let [run] = runs(
        r#"topology = { kind = "fat-tree", k = 2 }
        link.delay = "200ms"
        workload = { kind = "incast", size = 1 }"#,
    );
    assert_eq!((run.completed, run.retransmits), (1, 0));
}

#[test]
fn a_read_moves_the_same_data_the_same_way_in_the_time_that_it_should() {
    let [write, read] = runs(
        "topology = { kind = 'star', hosts = 2 }\ncable.h0-s0.rate = '10Gbps'
        workload = { kind = 'incast', size = '1MB', message = '64KiB' }\nsweep.workload.operation = ['write', 'read']",
    );
    assert_near(read.time_ns as f64, write.time_ns as f64, 0.01);
    assert_near(read.throughput_bps, write.throughput_bps, 0.01);
    assert_near(read.slowdown.unwrap().max, 1.0, 0.002);
    // 16 requests, in place of an ACK for each packet.
    assert_eq!((write.packets, read.packets), (2 * 977, 977 + 16));
}
