//! Each algorithm against its paper's equations, worked out apart from the code.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use ferroce_transport::plugin::Table;
use ferroce_transport::*;

fn at(micros: u64) -> Time {
    Time(micros * 1000)
}

#[track_caller]
fn assert_near(got: f64, expected: f64) {
    assert!((got / expected - 1.0).abs() < 1e-9, "{got} is not {expected}");
}

/// Each check runs on the algorithm itself, and through the boundary that a plug-in has.
fn both_ways(algorithm: impl CongestionControl + Copy, line_rate: f64, check: impl Fn(&mut dyn Controller)) {
    let (connection, table) = (Connection::new(line_rate, 1024), Table::congestion_control(algorithm));
    assert_eq!(table.feedback(), algorithm.feedback());
    check(&mut *algorithm.start(&connection));
    check(&mut *CongestionControl::start(&table, &connection));
}

fn next_deadline(controller: &mut dyn Controller) -> f64 {
    controller.on_deadline(controller.deadline());
    controller.rate()
}

#[test]
fn dcqcn_halves_at_first_then_closes_in_on_its_target_five_times_before_it_adds() {
    both_ways(Dcqcn::default(), 40e9, |dcqcn| {
        assert_eq!((dcqcn.rate(), dcqcn.deadline()), (40e9, Time::NEVER));
        dcqcn.on_cnp(at(0));
        dcqcn.on_cnp(at(50));
        assert_eq!((dcqcn.rate(), dcqcn.deadline()), (10e9, at(105)));
        let rates = [(); 6].map(|()| next_deadline(dcqcn) / 1e9);
        assert_eq!(rates, [15.0, 17.5, 18.75, 19.375, 19.6875, (19.6875 + 20.04) / 2.0]);
    });
}

#[test]
fn dcqcn_cuts_less_the_longer_it_has_had_no_cnp() {
    both_ways(Dcqcn::default(), 40e9, |dcqcn| {
        dcqcn.on_cnp(at(0));
        dcqcn.on_cnp(at(55 * 300 + 54));
        assert_near(dcqcn.rate(), 20e9 * (1.0 - (255.0_f64 / 256.0).powi(300) / 2.0));
    });
}

#[test]
fn dcqcn_rises_by_bytes_too_and_faster_once_both_counts_are_past_fast_recovery() {
    both_ways(Dcqcn::default(), 40e9, |dcqcn| {
        (0..2).for_each(|_| dcqcn.on_cnp(at(0)));
        dcqcn.on_sent(at(1), 9_999_999);
        assert_eq!(dcqcn.rate(), 10e9);
        dcqcn.on_sent(at(1), 1);
        assert_eq!(dcqcn.rate(), 15e9);
        dcqcn.on_sent(at(1), 40_000_000);
        let rates = [(); 60].map(|()| next_deadline(dcqcn));
        assert_near(rates[59] - rates[58], 200e6);
    });
}

#[test]
fn dcqcn_keeps_to_its_least_rate_and_needs_no_timer_once_it_has_recovered() {
    both_ways(Dcqcn::default(), 40e9, |dcqcn| {
        (0..100).for_each(|_| dcqcn.on_cnp(at(0)));
        assert_eq!(dcqcn.rate(), 100e6);
        (0..504).for_each(|_| _ = next_deadline(dcqcn));
        dcqcn.on_deadline(at(1_000_000));
        assert_near(dcqcn.rate(), 100e6 + 499.0 * 40e6);
        assert!((0..600).any(|_| next_deadline(dcqcn) == 40e9));
        assert_eq!((dcqcn.rate(), dcqcn.deadline()), (40e9, Time::NEVER));
    });
}

/// The rate after segments that complete 100 µs apart with these round trips, from 5 Gb/s.
fn assert_timely(rtts: &[u64], expected: f64) {
    let mut timely = Timely::default();
    (timely.start_rate, timely.alpha) = (Some(5e9), 0.5);
    both_ways(timely, 10e9, |timely| {
        for (segment, &rtt) in (0..).zip(rtts) {
            let mut ack = Ack::default();
            (ack.bytes, ack.rtt) = (8 << 10, Some(Duration::from_micros(rtt)));
            (0..2).for_each(|_| timely.on_ack(at(100 * segment), &ack));
        }
        assert_near(timely.rate(), expected);
    });
}

#[test]
fn timely_follows_the_gradient_between_its_thresholds() {
    assert_timely(&[20, 40], 5e9 + 10e6);
    assert_timely(&[900, 625], 5e9 * (1.0 - 0.8 * (1.0 - 500.0 / 625.0)));
    assert_timely(&[100, 104], 5e9 * (1.0 - 0.8 * 2.0 / 20.0));
    assert_timely(&[100, 400], 2.5e9);
    assert_timely(&[100, 99, 98, 97, 96], 5e9 + 4.0 * 10e6);
    assert_timely(&[100, 99, 98, 97, 96, 95], 5e9 + 9.0 * 10e6);
}

/// An ACK for 1,000 bytes of a flight of 10,000, whose second hop has been sending at `load` of 100 Gb/s.
fn report(hpcc: &mut dyn Controller, delivered: u64, micros: u64, queue: u64, load: f64) {
    let sent = (load * 12_500.0 * micros as f64) as u64;
    let hops = [Hop::new(at(micros), 0, micros, 400e9), Hop::new(at(micros), queue, sent, 100e9)];
    let mut ack = Ack::default();
    (ack.bytes, ack.delivered, ack.in_flight, ack.hops) = (1000, delivered, 10_000, &hops);
    hpcc.on_ack(at(micros), &ack);
}

#[test]
fn hpcc_scales_by_the_busiest_hop_once_a_round_trip_and_adds_for_five_before_it_scales_up() {
    const BDP: u64 = 12_500 * 13;
    both_ways(Hpcc::default(), 100e9, |hpcc| {
        assert_near(hpcc.rate(), 100e9);
        report(hpcc, 1000, 0, BDP, 1.0);
        let window = BDP as f64 * 0.95 / 2.0 + 80.0;
        for (delivered, micros) in [(2000, 13), (3000, 26), (12_000, 39)] {
            report(hpcc, delivered, micros, BDP, 1.0);
            assert_eq!(hpcc.window(), window as u64, "the same queue must not be reacted to twice");
        }
        // The port has fallen idle: its count of bytes stands still.
        for round in 1..=5 {
            report(hpcc, 20_000 * (round + 1), 39 + 13 * round, 0, 0.0);
            assert_near(hpcc.rate(), (window + 80.0 * round as f64) * 8.0 / 13e-6);
        }
        report(hpcc, 200_000, 200, 0, 0.0);
        assert_near(hpcc.rate(), 100e9);
    });
}

fn flight(packets: std::ops::Range<u64>, held: &[u8]) -> Flight {
    let mut flight = Flight::default();
    flight.set_packets(packets);
    flight.set_held(held);
    flight
}

#[test]
fn irn_sends_each_hole_below_a_held_packet_once_until_it_times_out() {
    let mut irn = Irn::default().start(&Connection::new(40e9, 1024));
    let mut resends = |loss, flight: Flight| {
        assert_eq!(irn.on_loss(at(0), loss, &flight), Repair::Selective);
        Vec::from_iter(std::iter::from_fn(|| irn.poll_resend(&flight)))
    };
    assert_eq!(resends(Loss::Gap, flight(10..30, &[0b1])), [10]);
    assert_eq!(resends(Loss::Gap, flight(10..30, &[0b1011_0011, 0b10])), [13, 14, 17, 19]);
    assert_eq!(resends(Loss::Gap, flight(13..40, &[0b0101_0110])), []);
    assert_eq!(resends(Loss::Timeout, flight(13..40, &[0b0101_0110])), [13, 14, 17, 19]);
    assert_eq!(resends(Loss::Timeout, flight(38..40, &[])), [38]);
}

#[test]
fn irn_times_out_sooner_with_few_packets_in_flight() {
    let irn = Irn::default().start(&Connection::new(40e9, 1024));
    assert_eq!([3, 4].map(|end| irn.timeout(&flight(0..end, &[])).unwrap().as_micros()), [100, 320]);
}

#[test]
fn a_panic_in_a_plug_in_is_raised_again_on_the_devices_side() {
    struct Faulty;
    impl Controller for Faulty {
        fn on_cnp(&mut self, _now: Time) {
            panic!("on purpose");
        }
    }
    let mut controller =
        CongestionControl::start(&Table::congestion_control(|_: &Connection| Faulty), &Connection::new(1e9, 1024));
    let panic = catch_unwind(AssertUnwindSafe(|| controller.on_cnp(at(0)))).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"the plug-in's algorithm panicked, or did not start"));
}

fn ack(bytes: u64, rtt_micros: u64, is_marked: bool) -> Ack<'static> {
    let mut ack = Ack::default();
    (ack.bytes, ack.rtt) = (bytes, Some(Duration::from_micros(rtt_micros)));
    ack.marked = if is_marked { bytes } else { 0 };
    ack
}

/// At 100 Gb/s and 12 µs its largest window is 225,000 bytes and its target 9 µs.
#[test]
fn nscc_loses_a_packet_at_a_trim_and_moves_by_mark_and_delay_together() {
    let window = |nscc: &dyn Controller| nscc.window() as f64 + 1023.0;
    let start = 225_000.0 - 100.0 * 1024.0;
    // The rise for nine packets: fair, proportional to the 6 µs left to the target, and none.
    for (rtt, is_marked, steps) in [(30, false, 5.0), (15, false, 4.0 * 6.0 / 12.0), (15, true, 0.0)] {
        both_ways(Nscc::default(), 100e9, |nscc| {
            (0..100).for_each(|_| nscc.on_loss(at(0), Loss::Trimmed));
            assert!((window(nscc) - start).abs() <= 1.0);
            (0..9).for_each(|_| nscc.on_ack(at(1), &ack(1024, rtt, is_marked)));
            assert!((window(nscc) - start - steps * 1024.0 * 9216.0 / start).abs() <= 1.0);
        });
    }
}

#[test]
fn nscc_cuts_once_a_round_trip_for_marks_with_a_long_delay() {
    both_ways(Nscc::default(), 100e9, |nscc| {
        (0..2000).for_each(|_| nscc.on_ack(at(1), &ack(1024, 12 + 18, true)));
        (0..8).for_each(|_| nscc.on_ack(at(13), &ack(1, 12 + 18, true)));
        // By 0.8 of the half of the delay that is above the target. The round trip also adds its constant step.
        assert!((nscc.window() as f64 + 1023.0 - (225_000.0 * 0.6 + 0.15 * 1024.0)).abs() <= 1.0);
    });
}

#[test]
fn nscc_adapts_at_once_to_what_a_congested_round_trip_delivered() {
    both_ways(Nscc::default(), 100e9, |nscc| {
        nscc.on_loss(at(0), Loss::Trimmed);
        nscc.on_ack(at(10), &ack(5120, 20, true));
        nscc.on_loss(at(22), Loss::Trimmed);
        assert_eq!(nscc.window() + 1023, 5120);
    });
}

#[test]
fn swift_adds_below_its_target_cuts_once_a_round_trip_above_it_and_paces_below_a_packet() {
    let mut parameters = Swift::default();
    parameters.flow_scaling = Some(Duration::ZERO);
    both_ways(parameters, 100e9, |swift| {
        assert!(swift.window().abs_diff(150_000) <= 1);
        swift.on_ack(at(0), &ack(150_000, 17, false));
        assert!(swift.window().abs_diff(151_024) <= 1);
        (0..2).for_each(|_| swift.on_ack(at(1), &ack(1024, 24, false)));
        assert!(swift.window().abs_diff(120_819) <= 1, "0.8 of the 6 µs in 24 that are above the target");
        assert_eq!(swift.rate(), f64::INFINITY);
        (1..=8).for_each(|round| swift.on_loss(at(100 * round), Loss::Gap));
        assert!((swift.rate() / (8.0 * 120_819.2 / 256.0 / 24e-6) - 1.0).abs() < 1e-6);
    });
}

#[test]
fn swift_allows_a_small_window_a_longer_delay() {
    both_ways(Swift::default(), 100e9, |swift| {
        (1..=8).for_each(|round| swift.on_loss(at(100 * round), Loss::Gap));
        let before = swift.window();
        swift.on_ack(at(1000), &ack(1024, 50, false));
        assert_eq!(swift.window(), before + 1024);
    });
}

#[test]
fn credit_goes_to_busy_senders_in_turn_at_the_lines_rate_and_then_to_idle_ones() {
    let (credit, connection) = (Credit::default(), Connection::new(100e9, 1024));
    for receiver in [credit.start_receiver(&connection), Table::congestion_control(credit).start_receiver(&connection)]
    {
        let (mut receiver, mut arrival) = (receiver.unwrap(), Arrival::default());
        assert!(receiver.initial_credit().abs_diff(225_000) <= 1);
        let almost_full = receiver.initial_credit() as i64 - 100;
        for state in [(0, almost_full, 0), (1, 0, 8192), (2, 1000, 8192), (3, 0, 8192)] {
            (arrival.sender, arrival.credit, arrival.backlog) = state;
            receiver.on_arrival(at(5), &arrival);
        }
        receiver.on_close(3);
        let mut grants = Vec::new();
        while let Some(now) = Some(receiver.deadline()).filter(|&due| due != Time::NEVER) {
            grants.extend(receiver.poll_grant(now).map(|grant| (now.0 - 5000, grant.sender, grant.bytes)));
            assert_eq!(receiver.poll_grant(now), None);
        }
        // Four frames of 1,114 bytes take 356 ns.
        assert_eq!(grants, [(0, 1, 4096), (356, 2, 4096), (712, 1, 4096), (1068, 2, 3096), (1337, 0, 100)]);
    }
}

/// Each check runs on a chooser of 8 paths, itself and through the boundary that a plug-in has.
fn choosers(algorithm: impl LoadBalancing + Copy, check: impl Fn(&mut dyn PathChooser)) {
    let mut connection = Connection::new(100e9, 1024);
    (connection.paths, connection.seed) = (8, 7);
    check(&mut *algorithm.start(&connection));
    check(&mut *LoadBalancing::start(&Table::load_balancing(algorithm), &connection));
}

fn choose(chooser: &mut dyn PathChooser, micros: u64, packets: usize) -> Vec<u16> {
    (0..packets).map(|_| chooser.choose(at(micros))).collect()
}

const GOOD: Outcome = Outcome::Delivered(Duration::ZERO);

#[test]
fn oblivious_spraying_takes_every_path_in_each_round_in_another_order() {
    choosers(Oblivious::default(), |chooser| {
        chooser.on_outcome(at(0), 3, Outcome::Lost);
        let mut rounds = [choose(chooser, 0, 8), choose(chooser, 0, 8)];
        assert_ne!(rounds[0], rounds[1]);
        rounds.iter_mut().for_each(|round| round.sort());
        assert_eq!(rounds, [[0, 1, 2, 3, 4, 5, 6, 7]; 2]);
    });
}

#[test]
fn bitmap_spraying_passes_over_a_path_for_as_many_rounds_as_its_trouble_costs() {
    for (outcome, rounds) in
        [(GOOD, 0), (Outcome::Marked(Duration::ZERO), 1), (Outcome::Trimmed, 4), (Outcome::Lost, 15)]
    {
        choosers(Bitmap::default(), |chooser| {
            chooser.on_outcome(at(0), 3, outcome);
            assert_eq!(
                choose(chooser, 0, 200).iter().position(|&path| path == 3).map(|at| at.min(7 * rounds + 6) / 7),
                Some(rounds)
            );
        });
    }
}

#[test]
fn reps_uses_each_good_path_once_and_after_a_loss_only_those() {
    choosers(Reps::default(), |chooser| {
        for (path, outcome) in [(5, GOOD), (1, Outcome::Marked(Duration::ZERO)), (2, GOOD), (6, GOOD)] {
            chooser.on_outcome(at(0), path, outcome);
        }
        let distinct = |paths: Vec<u16>| Vec::from_iter(std::collections::BTreeSet::from_iter(paths));
        assert_eq!(choose(chooser, 0, 3), [5, 2, 6]);
        assert_eq!(distinct(choose(chooser, 0, 8)).len(), 8);
        chooser.on_outcome(at(0), 2, Outcome::Lost);
        assert_eq!(distinct(choose(chooser, 9_599, 50)), [5, 6]);
        assert_eq!(distinct(choose(chooser, 9_600, 8)).len(), 8);
    });
}

#[test]
fn an_option_splits_into_its_choice_and_its_parameters() {
    let pair = || vec![("g".to_owned(), "1/16".to_owned())];
    for (text, expected) in [
        ("dcqcn", ("dcqcn", vec![])),
        ("dcqcn , g = 1/16,", ("dcqcn", pair())),
        ("/a,b/libx.so", ("/a,b/libx.so", vec![])),
        ("/a,b/libx.so,g=1/16", ("/a,b/libx.so", pair())),
    ] {
        assert_eq!(catalog::split(text), Ok(expected));
    }
}

#[test]
fn credit_slows_down_for_marks_only_where_the_network_is_oversubscribed() {
    for (oversubscription, share) in [(1.0, 1.0_f64), (4.0, 0.225)] {
        let (mut connection, mut arrival) = (Connection::new(100e9, 1024), Arrival::default());
        (connection.oversubscription, arrival.bytes, arrival.is_marked) = (oversubscription, 1024, true);
        let mut receiver = Table::congestion_control(Credit::default()).start_receiver(&connection).unwrap();
        (0..=200).for_each(|micros| receiver.on_arrival(at(micros), &arrival));
        receiver.poll_grant(at(200)).unwrap();
        assert_eq!(receiver.deadline().0, (4.0 * 1114.0 * 0.08 / share).round() as u64);
    }
}
