//! Scenarios as their users see them.

mod bad_input;
mod fabrics;
mod files;
mod imports;
mod multipath;
mod papers;
mod sweeps;
mod workloads;

use std::collections::BTreeMap;
use std::path::Path;

use ferroce_lab::{Fabric, Outcome, Report, Run, Scenario};

/// Runs a scenario of version 1.
fn report(text: &str) -> Report {
    Scenario::parse(&format!("version = 1\n{text}")).unwrap().run().unwrap()
}

/// Its runs, all of which must finish.
fn runs<const N: usize>(text: &str) -> [Run; N] {
    let runs = report(text).runs;
    assert!(runs.iter().all(|run| run.outcome == Outcome::Finished && run.failed == 0), "{runs:?}");
    runs.try_into().unwrap_or_else(|runs: Vec<_>| panic!("{} runs", runs.len()))
}

fn rows(path: &Path) -> Vec<BTreeMap<String, String>> {
    csv::Reader::from_path(path).unwrap().deserialize().map(Result::unwrap).collect()
}

/// Their names, between spaces.
fn links(fabric: &Fabric) -> String {
    Vec::from_iter(fabric.topology.links().map(|(first, second, _)| format!("{first}-{second}"))).join(" ")
}

#[track_caller]
fn assert_near(value: f64, expected: f64, tolerance: f64) {
    assert!((value / expected - 1.0).abs() <= tolerance, "{value} is not within {tolerance} of {expected}");
}
