//! The built-in multipath scenarios, against the last completions that uet-htsim publishes.

use ferroce_lab::{Run, Scenario};

use crate::{assert_near, runs};

fn micros(run: &Run) -> f64 {
    assert_eq!(run.completed, run.flows);
    run.completion_ns.as_ref().unwrap().max / 1e3
}

/// `published` is in the order of the runs, and `None` where a figure depends on the luck of the hashes.
fn within_a_tenth(name: &str, published: &[Option<f64>]) -> Vec<f64> {
    let ours = Vec::from_iter(Scenario::builtin(name).unwrap().run().unwrap().runs.iter().map(micros));
    assert_eq!(ours.len(), published.len());
    ours.iter().zip(published).for_each(|(&ours, theirs)| theirs.iter().for_each(|&it| assert_near(ours, it, 0.1)));
    ours
}

#[test]
fn nscc_and_credits_end_an_incast_when_uet_htsim_does() {
    within_a_tenth("multipath-incast", &[176.2, 177.4, 2478.5, 2464.4, 21_029.0, 20_891.0].map(Some));
}

#[test]
fn on_a_small_tree_with_slow_links_reps_beats_bitmap_and_that_beats_oblivious() {
    let [oblivious, bitmap, reps] = runs(
        r#"topology = { kind = "fat-tree", k = 8 }
           switch.trim = true
           transport = { mtu = 4096, cc = "nscc", paths = 128 }
           workload = { kind = "permutation", size = "2MB" }
           event = [{ at = "0us", link = ["s64-s32", "s65-s32", "s66-s32", "s67-s32"], rate = "25Gbps", one_way = true }]
           sweep.transport.multipath = ["oblivious", "bitmap", "reps"]"#,
    );
    assert!(micros(&reps) < micros(&bitmap) && micros(&bitmap) < micros(&oblivious));
}

#[test]
fn every_controller_shares_an_oversubscribed_fabric_for_writes_and_for_reads() {
    for run in runs::<6>(
        r#"topology = { kind = "leaf-spine", leaves = 2, spines = 2, hosts_per_leaf = 8 }
           switch.trim = true
           transport = { mtu = 4096, multipath = "reps" }
           workload = { kind = "permutation", shift = 8, size = "2MB" }
           sweep.transport.cc = ["nscc", "swift", "credit"]
           sweep.workload.operation = ["write", "read"]"#,
    ) {
        // Four flows of 489 frames to each link.
        let least = 4.0 * 489.0 * 4186.0 * 8.0 / 100e3;
        assert!((least..1.25 * least).contains(&micros(&run)), "{:?}: {}", run.sweep, micros(&run));
    }
}

#[test]
#[ignore = "takes half a minute in a release build"]
fn on_1024_hosts_the_figures_are_uet_htsims() {
    let [nscc, credit] = [Some(200.5), Some(203.4)];
    within_a_tenth(
        "multipath-permutation",
        &[nscc, credit, None, None, Some(785.8), Some(749.7), Some(1443.4), Some(1459.1)],
    );
    let ours = within_a_tenth("multipath-balancers", &[212.8, 200.5, 198.2, 280.8, 220.3, 206.7].map(Some));
    assert!(ours[5] < ours[4] && ours[4] < ours[3]);
}
