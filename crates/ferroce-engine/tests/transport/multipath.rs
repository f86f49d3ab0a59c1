//! The multipath mode: what it sends, what it sends again, and what a program can see of that.

use std::cell::RefCell;
use std::collections::HashSet;
use std::time::Duration;

use ferroce_engine::{Settings, Time};
use ferroce_transport::*;

use crate::fixture::*;

fn spraying(algorithm: impl LoadBalancing) -> Transport {
    Transport::default().with_multipath(algorithm).with_paths(16)
}

const OFFERING: Setup = Setup { tune: |settings| settings.transport = spraying(Oblivious::default()), ..RC };
const AGREED: Setup = Setup {
    tune: |settings| {
        (settings.transport, settings.peers_agree, settings.connects_once) =
            (spraying(Oblivious::default()), true, true)
    },
    ..RC
};
/// The least wait for a SACK: eight of the default base round trip.
const OVERDUE: Duration = Duration::from_micros(1600);

/// A request of each kind that moves ten packets of data, and the side that sends them.
const TRANSFERS: [(OneSided, usize); 2] = [(Write, A), (Read, B)];
const LEN: usize = 10 * 1024;

fn data_sent_by(p: &Pair, from: usize) -> impl Iterator<Item = &Datagram> {
    p.sent_by(from).filter(|datagram| datagram.packet().payload.len() == 1024)
}

fn start(setup: Setup, op: OneSided) -> Pair {
    let mut p = Pair::new(setup);
    p.a.post(1, op(p.b.remote(0)), 0, LEN);
    p
}

/// The number of the data packet at `index` among all of its sender's: a READ's responses come behind a SACK.
fn nth(from: usize, index: usize) -> [usize; 1] {
    [index + usize::from(from == B)]
}

#[test]
fn each_packet_of_a_write_or_a_read_takes_a_path_of_its_own() {
    for (op, from) in TRANSFERS {
        let mut p = start(OFFERING, op);
        p.run();
        assert_eq!(p.a.sent(), succeeded([1]));
        p.assert_same(0, 0, LEN);
        let ports: HashSet<_> = data_sent_by(&p, from).map(|datagram| datagram.route.source_port).collect();
        assert!(ports.len() == 10 && ports.iter().all(|&port| port >= 0xc000), "{ports:x?}");
        assert!(data_sent_by(&p, from).all(|datagram| datagram.route.is_ecn_capable()));
        assert_eq!(p.host(from).counters().retransmitted_pkts, 0);
    }
}

#[test]
fn a_standard_peer_sees_only_standard_packets() {
    for (a, b) in [(OFFERING, RC), (RC, OFFERING)] {
        let mut p = Pair::unequal(a, b);
        p.a.post(1, Write(p.b.remote(0)), 0, LEN);
        p.b.post(2, Read(p.a.remote(LEN)), LEN, LEN);
        p.run_briefly();
        assert_eq!((p.a.sent(), p.b.sent()), (succeeded([1]), succeeded([2])));
        p.assert_same(0, 0, 2 * LEN);
        assert!(p.log.iter().all(|datagram| !datagram.packet().headers.opcode.is_extension()));
    }
}

#[test]
fn packets_of_an_earlier_connection_do_not_disturb_the_next() {
    for steps in 0..6 {
        let mut p = start(OFFERING, Read);
        p.run();
        let stale = std::mem::take(&mut p.log);
        [A, B].into_iter().for_each(|side| p.host(side).enter(QpState::Reset));
        p.connect(OFFERING, OFFERING);
        p.a.sent();
        p.a.post(2, Write(p.b.remote(LEN)), LEN, LEN);
        p.a.post(3, Read(p.b.remote(2 * LEN)), 2 * LEN, LEN);
        p.run_for(steps * LATENCY);
        stale.iter().for_each(|datagram| p.deliver(datagram));
        p.run_briefly();
        assert_eq!(p.a.sent(), succeeded([2, 3]));
        p.assert_same(0, 0, 3 * LEN);
    }
}

#[test]
fn middle_packets_are_placed_as_they_come_and_the_last_one_last() {
    for (op, from) in TRANSFERS {
        let mut p = start(AGREED, op);
        p.disturb(from, nth(from, 2), &[10 * LATENCY]);
        p.run();
        let stores = Vec::from_iter(p.host(1 - from).ram.stores().iter().map(|(at, _)| at / 1024));
        assert_eq!(stores, [0, 1, 3, 4, 5, 6, 7, 8, 2, 9]);
        assert_eq!((p.a.sent(), data_sent_by(&p, from).count()), (succeeded([1]), 10));
    }
}

#[test]
fn a_later_write_to_the_same_place_waits_for_an_earlier_one() {
    let mut p = start(AGREED, Write);
    p.a.post(2, Write(p.b.remote(0)), LEN, LEN);
    p.lose(A, [4]);
    p.run();
    assert_eq!(p.a.sent(), succeeded([1, 2]));
    p.assert_same(LEN, 0, LEN);
}

#[test]
fn only_the_lost_packet_is_sent_again_even_if_it_is_the_last() {
    for (op, from) in TRANSFERS {
        for lost in [0, 4, 9] {
            let mut p = start(AGREED, op);
            p.lose(from, nth(from, lost));
            p.run_for(OVERDUE + 6 * LATENCY);
            assert_eq!((p.a.sent(), data_sent_by(&p, from).count()), (succeeded([1]), 11));
            p.assert_same(0, 0, LEN);
        }
    }
}

#[test]
fn a_trimmed_packet_is_sent_again_within_a_round_trip() {
    for (op, from) in TRANSFERS {
        let mut p = start(AGREED, op);
        p.lose(from, nth(from, 3));
        p.run_for(3 * LATENCY / 2);
        let trimmed = data_sent_by(&p, from).nth(3).unwrap().trimmed();
        p.deliver(&trimmed);
        p.run_for(3 * LATENCY);
        assert_eq!((p.a.sent(), data_sent_by(&p, from).count()), (succeeded([1]), 11));
        p.assert_same(0, 0, LEN);
    }
}

#[test]
fn the_ordinary_mode_takes_a_trimmed_packet_for_a_lost_one() {
    let irn = Setup { tune: |it| it.transport = Transport::default().with_loss_recovery(Irn::default()), ..RC };
    for (setup, (op, from)) in [RC, irn].into_iter().flat_map(|setup| TRANSFERS.map(|transfer| (setup, transfer))) {
        let mut p = start(setup, op);
        while data_sent_by(&p, from).next().is_none() {
            p.transmit();
            if from == B && data_sent_by(&p, from).next().is_none() {
                p.step(Time::NEVER);
            }
        }
        let trimmed = data_sent_by(&p, from).next().unwrap().trimmed();
        p.deliver(&trimmed);
        p.run();
        assert_eq!(p.a.sent(), succeeded([1]));
        p.assert_same(0, 0, LEN);
    }
}

#[test]
fn a_lost_sack_is_made_up_for_by_the_next() {
    let mut p = Pair::new(AGREED);
    p.lose(A, [0]);
    p.lose(B, [0]);
    for id in 0..3 {
        p.a.post(id, Write(p.b.remote(0)), 0, 1024);
        p.run_for(LATENCY);
    }
    p.run();
    assert_eq!((p.a.sent(), p.psns(A)), (succeeded(0..3), vec![0, 1, 2, 0]));
}

#[test]
fn a_slow_peer_draws_single_probes_and_a_dead_one_fails_the_request() {
    let mut p = start(AGREED, Write);
    p.cut();
    p.run_for(7 * OVERDUE);
    assert_eq!(data_sent_by(&p, A).count(), 10 + 3);
    p.run();
    assert_eq!((p.a.sent(), p.a.counters().local_ack_timeout_err), (vec![(1, RetryExceeded)], 8));
}

#[test]
fn a_refusal_reaches_the_requester_behind_the_responses_before_it_though_both_are_lost() {
    let mut p = start(AGREED, Read);
    p.a.post(2, Write(Remote { rkey: 1, ..p.b.remote(0) }), 0, 8);
    // A response, and the NAK.
    p.lose(B, [3, 11]);
    p.run_briefly();
    assert_eq!((p.b.state(), p.b.counters().retransmitted_pkts), (QpState::Error, 2));
    assert_eq!(p.a.sent(), [(1, Success), (2, RemoteAccess)]);
    p.assert_same(0, 0, LEN);
}

#[test]
fn memory_that_has_gone_is_not_read_for_a_repeated_packet() {
    for ((op, from), status) in TRANSFERS.into_iter().zip([LocalProtection, RemoteAccess]) {
        let mut p = start(AGREED, op);
        p.lose(from, nth(from, 4));
        p.run_for(4 * LATENCY);
        let host = p.host(from);
        host.engine.dereg_mr(host.mr.handle).unwrap();
        p.run_briefly();
        assert_eq!((p.a.sent(), data_sent_by(&p, from).count()), (vec![(1, status)], 10));
    }
}

#[test]
fn reps_and_bitmap_avoid_paths_that_have_failed() {
    let lost_with = |tune| {
        let mut p = Pair::new(Setup { tune, ..RC });
        let is_dead = |datagram: &Datagram| datagram.from == A && datagram.route.source_port.is_multiple_of(4);
        p.fate = Box::new(move |datagram| if is_dead(datagram) { vec![] } else { vec![LATENCY] });
        for id in 0..100 {
            p.a.post(id, Write(p.b.remote(0)), 0, LEN);
            p.run();
            assert_eq!(p.a.sent(), succeeded([id]));
        }
        data_sent_by(&p, A).filter(|datagram| is_dead(datagram)).count()
    };
    let oblivious = lost_with(OFFERING.tune);
    let bitmap = lost_with(|settings| settings.transport = spraying(Bitmap::default()));
    let reps = lost_with(|settings| settings.transport = spraying(Reps::default()));
    // A quarter of all that is sent, for 1,000 packets to arrive.
    assert!((320..345).contains(&oblivious), "{oblivious}");
    assert!(bitmap < oblivious / 5 && reps < oblivious / 5, "{bitmap} and {reps}");
}

#[test]
fn credit_holds_a_sender_to_the_receivers_rate_though_grants_are_lost() {
    let setup = Setup {
        tune: |settings| {
            settings.transport = Transport::default().with_congestion_control(Credit::default());
            (settings.line_rate, settings.base_rtt, settings.peers_agree) = (4e9, 2 * LATENCY, true);
            settings.connects_once = true;
        },
        ..RC
    };
    for (op, from) in TRANSFERS {
        for lost in [0..0, 20..26] {
            let mut p = Pair::new(setup);
            p.lose(1 - from, lost.clone());
            p.a.post(1, op(p.b.remote(0)), 0, 200 * 1024);
            p.run();
            assert_eq!((p.a.sent(), p.a.counters().local_ack_timeout_err), (succeeded([1]), 0));
            // All but the first credit of 7,500 bytes, with 90 bytes of overhead in each packet.
            let expected = Duration::from_secs_f64((200.0 - 7.3) * 1114.0 * 8.0 / 4e9);
            let ratio = (data_sent_by(&p, from).last().unwrap().at - Time(0)).div_duration_f64(expected);
            assert!(ratio > 0.98 && (ratio < 1.15 || !lost.is_empty()), "{ratio}");
        }
    }
}

thread_local!(static ROUND_TRIPS: RefCell<Vec<Option<Duration>>> = RefCell::default());

struct Timing;

impl Controller for Timing {
    fn on_ack(&mut self, _: Time, ack: &Ack<'_>) {
        ROUND_TRIPS.with_borrow_mut(|heard| heard.push(ack.rtt));
    }
}

impl CongestionControl for Timing {
    fn start(&self, _: &Connection) -> Box<dyn Controller> {
        Box::new(Self)
    }

    fn feedback(&self) -> Feedback {
        let mut feedback = Feedback::default();
        (feedback.round_trips, feedback.ack_interval) = (true, Some(0));
        feedback
    }
}

#[test]
fn a_controller_that_asks_gets_a_round_trip_with_every_ack_in_either_mode() {
    fn timed(settings: &mut Settings, transport: Transport) {
        (settings.transport, settings.hardware, settings.peers_agree) =
            (transport.with_congestion_control(Timing), true, true);
    }
    for tune in [|it: &mut _| timed(it, Transport::default()), |it: &mut _| timed(it, spraying(Reps::default()))] {
        let mut p = Pair::new(Setup { tune, ..RC });
        p.fate = Box::new(|_| vec![20 * LATENCY]);
        p.lose(A, [240]);
        for id in 0..250 {
            p.a.post(id, Write(p.b.remote(0)), 0, 1024);
            p.run_for(LATENCY);
        }
        p.run();
        let heard = ROUND_TRIPS.take();
        assert!(heard.len() > 200 && heard.iter().all(|&rtt| rtt == Some(40 * LATENCY)), "{heard:?}");
    }
}
