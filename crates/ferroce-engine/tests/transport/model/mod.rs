//! Random work in both directions on several QPs, over a link that loses, duplicates and reorders, and on lanes.
//!
//! Each request must complete once and in order. A reliable one must have its effect once, and before it completes.
//! An unreliable message may be lost, but one that is reported must be whole.

mod checker;
mod scenario;

use std::cell::Cell;

use checker::Checker;
use ferroce_testkit::seeded::seeded;
use proptest::prelude::*;
use proptest::test_runner::TestRunner;
pub(crate) use scenario::servings;
use scenario::{Scenario, with_lanes, with_multipath, with_packets, with_short_requests};

fn check(scenario: &Scenario) -> usize {
    let mut checker = Checker::new(scenario);
    scenario.actions.iter().for_each(|action| checker.perform(action));
    checker.finish()
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn every_request_completes_once_in_order_with_the_right_bytes(scenario in with_packets()) {
        check(&scenario);
    }

    #[test]
    fn in_the_multipath_mode_it_does_so_though_a_link_fails(scenario in with_multipath()) {
        check(&scenario);
    }

    #[test]
    fn on_lanes_it_does_so_without_a_packet(scenario in with_lanes()) {
        check(&scenario);
    }
}

#[test]
fn it_does_so_where_the_short_path_and_the_long_one_mix() {
    let (short, all) = (Cell::new(0), Cell::new(0));
    let outcome = TestRunner::new(seeded(200)).run(&with_short_requests(), |scenario| {
        short.set(short.get() + check(&scenario));
        all.set(all.get() + scenario.actions.len());
        Ok(())
    });
    outcome.unwrap_or_else(|error| panic!("{error}"));
    assert!(short.get() > all.get() / 4, "only {short:?} of {all:?} requests took the short path");
}
