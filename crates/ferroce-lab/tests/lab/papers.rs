//! The papers' claims, on the built-in scenarios themselves, cut down to what a debug build runs in a second or two.
//! The comments in their files have the full results.

use ferroce_lab::{Run, Scenario};

use crate::{assert_near, runs};

/// Runs a built-in scenario with some of its text replaced.
fn smaller<const N: usize>(name: &str, changes: &[(&str, &str)]) -> [Run; N] {
    let source = Scenario::builtin(name).unwrap().source().replacen("version = 1\n", "", 1);
    runs(&changes.iter().fold(source, |text, (old, new)| {
        assert!(text.contains(old), "{name} has no {old}");
        text.replace(old, new)
    }))
}

const FEWER_PACKETS: (&str, &str) = ("mtu = 1024", "mtu = 4096\nack_every = 64");

#[test]
fn dcqcn_fills_the_link_and_holds_the_queue_near_kmax() {
    let changes =
        [("\"300ms\"", "\"40ms\""), ("\"200ms\"", "\"30ms\""), ("1, 2, 4, 8, 12, 16, 19", "4, 19"), FEWER_PACKETS];
    for run in smaller::<2>("dcqcn-incast", &changes) {
        assert!(run.link_bps > 38e9 && run.drops == 0, "{}", run.link_bps);
        assert!(run.queue_bytes.unwrap().max < 270e3);
    }
}

#[test]
fn dcqcn_converges_with_the_deployed_parameters_and_not_with_the_strawmans() {
    let changes = [("\"250ms\"", "\"70ms\""), ("\"150ms\"", "\"55ms\""), ("\"50ms\"", "\"25ms\""), FEWER_PACKETS];
    let source = Scenario::builtin("dcqcn-convergence").unwrap().source().to_owned();
    let between = &source[source.find("name = \"(b)").unwrap()..source.find("name = \"(d)").unwrap()];
    let [strawman, deployed] = smaller("dcqcn-convergence", &[&[(between, "")], &changes[..]].concat());
    assert!(strawman.fairness.unwrap() < 0.7, "{:?}", strawman.fairness);
    assert!(deployed.fairness.unwrap() > 0.85, "{:?}", deployed.fairness);
}

#[test]
fn timely_cuts_the_tail_rtt_at_nearly_the_throughput_of_pfc() {
    let changes = [("\"500ms\"", "\"60ms\""), ("\"200ms\"", "\"40ms\""), ("mtu = 4096", "mtu = 4096\nack_every = 4")];
    let [pfc, timely] = smaller("timely-incast", &changes);
    assert!(timely.throughput_bps > 0.97 * pfc.throughput_bps);
    assert!(timely.rtt_ns.unwrap().p99 * 3.0 < pfc.rtt_ns.unwrap().p99);
}

#[test]
fn irn_without_pfc_beats_go_back_n_with_it() {
    // A tenth of the rate, of the buffers and of the sizes, and a window for the round trip that then results.
    let changes = [
        ("k = 6", "k = 4"),
        ("40Gbps", "4Gbps"),
        ("220KB", "22KB"),
        ("240KB", "24KB"),
        ("= 110", "= 22"),
        ("[\"200KB\", \"85%\"], [\"3MB\"", "[\"20KB\", \"85%\"], [\"300KB\""),
        ("\"20ms\"", "\"4ms\""),
    ];
    let [irn, _, go_back_n] = smaller("irn-fat-tree", &changes);
    assert!(irn.drops > 0 && irn.pauses == 0 && go_back_n.drops == 0 && go_back_n.pauses > 0);
    assert!(irn.slowdown.unwrap().mean * 1.3 < go_back_n.slowdown.unwrap().mean);
    assert!(irn.completion_ns.unwrap().mean * 1.06 < go_back_n.completion_ns.unwrap().mean);
}

#[test]
fn hpcc_leaves_the_queue_nearly_empty_until_its_step_is_too_large() {
    let changes = [("\"10ms\"", "\"1ms\"\nwarmup = \"300us\""), ("\"25B\", \"50B\", \"100B\", \"150B\"", "\"100B\"")];
    let [small, large] = smaller("hpcc-incast", &changes);
    assert_near(small.link_bps, 95e9, 0.03);
    assert!(small.queue_bytes.unwrap().p95 < 6e3);
    assert!((10e3..20e3).contains(&large.queue_bytes.unwrap().p95));
}

#[test]
fn go_back_n_loses_a_round_trip_for_each_packet_and_irn_does_not() {
    let changes =
        [("\"50ms\"", "\"6ms\""), ("[0, \"0.001%\", \"0.01%\", \"0.1%\", \"1%\", \"10%\"]", "[\"0.3%\", \"3%\"]")];
    let [slight, heavy, _, irn] = smaller("go-back-n-loss", &changes);
    // 111 packets are sent in the 24.5 us from a loss to its NAK.
    assert_near(slight.throughput_bps, 37.03e9 / (1.0 + 0.003 * 111.0), 0.1);
    assert!(heavy.throughput_bps < 37.03e9 / (1.0 + 0.03 * 111.0));
    assert!(irn.retransmits * 20 < heavy.retransmits && irn.throughput_bps > 1.5 * heavy.throughput_bps);
}

/// Checks a figure of every run of a built-in scenario against the results in its file.
fn documented(name: &str, columns: &[(Figure, &[f64], f64)]) {
    let report = Scenario::builtin(name).unwrap().run().unwrap();
    println!("{report}");
    for (figure, expected, tolerance) in columns {
        assert_eq!(report.runs.len(), expected.len());
        report.runs.iter().zip(*expected).for_each(|(run, &expected)| assert_near(figure(run), expected, *tolerance));
    }
}

type Figure = fn(&Run) -> f64;

#[test]
#[ignore = "takes a minute or two in a release build"]
fn the_full_scenarios_give_the_documented_figures() {
    let (link, payload): (Figure, Figure) = (|run| run.link_bps / 1e9, |run| run.throughput_bps / 1e9);
    let peak: Figure = |run| run.queue_bytes.as_ref().unwrap().max / 1e3;
    let (rates, peaks) = ([40.0, 39.8, 39.8, 39.7, 39.4, 39.0, 38.8], [1.09, 93.0, 154.0, 212.0, 216.0, 224.0, 226.0]);
    documented("dcqcn-incast", &[(link, &rates, 0.005), (peak, &peaks, 0.1)]);
    documented("dcqcn-convergence", &[(|run| run.fairness.unwrap(), &[0.504, 1.0, 0.986, 1.0], 0.02)]);
    let tail: Figure = |run| run.rtt_ns.as_ref().unwrap().p99 / 1e3;
    documented("timely-incast", &[(payload, &[19.6, 19.5], 0.005), (tail, &[953.0, 113.0], 0.05)]);
    let p95: Figure = |run| run.queue_bytes.as_ref().unwrap().p95 / 1e3;
    documented("hpcc-incast", &[(p95, &[4.4, 4.4, 4.4, 5.4, 15.2], 0.05)]);
    let rates = [[37.0, 37.0, 36.6, 33.3, 14.7, 0.85], [36.8, 36.8, 36.4, 33.4, 22.0, 3.4]].concat();
    documented("go-back-n-loss", &[(payload, &rates, 0.05)]);
    documented("irn-fat-tree", &[(|run| run.completion_ns.as_ref().unwrap().mean / 1e6, &[0.79, 0.90, 1.62], 0.05)]);
}
