//! Lanes and keys under loom, through the calls that a device makes. `a` is the requester, and `b` the responder.
//!
//! Under loom an entry holds one word, a half of a lane's home one entry, and a block three.

mod host;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ferroce_provider::{QpType, SendOp};
use ferroce_sync::Lock;
use ferroce_sync::model::{Race, explore_race};

use self::host::{Host, connect, settle};

/// Lends each host to its thread.
fn race_hosts(
    race: Race,
    (mut a, mut b): (Box<Host>, Box<Host>),
    in_a: impl FnOnce(&mut Host) + Send + 'static,
    in_b: impl FnOnce(&mut Host) + Send + 'static,
) -> (Box<Host>, Box<Host>) {
    race.run(
        move || {
            in_a(&mut a);
            a
        },
        move || {
            in_b(&mut b);
            b
        },
    )
}

/// Races a host's engine against a thread of its program that polls.
fn race_poller(race: Race, mut host: Box<Host>, with_engine: impl FnOnce(&mut Host) + Send + 'static) -> Box<Host> {
    let program = host.program.clone();
    let with_engine = move || {
        with_engine(&mut host);
        host
    };
    race.run(move || program.serve(), with_engine).1
}

/// A connection that has carried SEND 0. Receives 1 to 3 are posted, and both devices sleep.
fn established(qp_type: QpType, qps: usize) -> (Box<Host>, Box<Host>) {
    establish(connect(qp_type, qps, 16))
}

fn establish((mut a, mut b): (Box<Host>, Box<Host>)) -> (Box<Host>, Box<Host>) {
    b.receive(0, 0..4);
    a.send(0, 0);
    settle(&mut a, &mut b);
    assert_eq!([a.program.completions(), b.program.completions()], [[0], [0]]);
    (a, b)
}

/// The same after SEND 1, from which on the responder's poller watches the lane.
fn watched(qp_type: QpType) -> (Box<Host>, Box<Host>) {
    let (mut a, mut b) = established(qp_type, 1);
    a.send(0, 1);
    b.program.serve();
    b.attend();
    settle(&mut a, &mut b);
    assert_eq!([a.program.completions(), b.program.completions()], [[1], [1]]);
    assert!(b.program.poller.has_lanes());
    (a, b)
}

/// The same after WRITE 2. Both pollers watch the lane, and its next two requests can take the fast path.
fn streaming() -> (Box<Host>, Box<Host>) {
    // The fast path takes only slots of the send queue that have been used before.
    let (mut a, mut b) = establish(connect(QpType::Rc, 1, 2));
    for (op, word) in [(SendOp::Send, 1), (SendOp::Write(b.remote(2)), 2)] {
        a.post(0, op, word, 1);
        for host in [&mut b, &mut a] {
            host.program.serve();
            host.attend();
        }
    }
    assert_eq!([a.program.completions(), b.program.completions()], [vec![1, 2], vec![1]]);
    assert!(a.program.poller.has_lanes() && b.program.poller.has_lanes());
    (a, b)
}

#[test]
fn short_requests_arrive_whole_and_in_order() {
    explore_race(2, |race| {
        let (a, b) = streaming();
        let write = SendOp::Write(b.remote(3));
        let post = move |a: &mut Host| {
            a.post_short(SendOp::Send, 2);
            a.post_short(write, 3);
            a.program.serve();
        };
        let (a, b) = race_hosts(race, (a, b), post, |b| b.program.serve());
        b.program.serve();
        a.program.serve();
        assert_eq!([a.program.completions(), b.program.completions()], [vec![2, 3], vec![2]]);
        assert_eq!(a.ram.words(4), b.ram.words(4));
    });
}

#[test]
fn requests_arrive_whole_and_their_room_is_reused_only_after_they_were_read() {
    // The last request goes to a half of the home, or finds that and all blocks full.
    for ahead in [1, 2, 8] {
        explore_race(2, move |race| {
            let (mut a, b) = established(QpType::Rc, 1);
            (1..=ahead).for_each(|word| a.post(0, SendOp::Write(b.remote(word)), word, 1));
            let last = SendOp::Write(b.remote(ahead + 1));
            let (mut a, mut b) = race_hosts(race, (a, b), move |a| a.post(0, last, ahead + 1, 1), Host::step);
            b.run();
            settle(&mut a, &mut b);
            assert_eq!(a.program.completions(), Vec::from_iter(1..=ahead + 1));
            assert_eq!(a.ram.words(ahead as usize + 2), b.ram.words(ahead as usize + 2));
        });
    }
}

#[test]
fn a_response_arrives_whole_and_its_room_is_reused_only_after_it_was_read() {
    /// One more than the responder's blocks hold.
    const WORDS: usize = 7;
    explore_race(2, |race| {
        // Otherwise the ready bit would order the two sides.
        let (mut a, b) = watched(QpType::Rc);
        a.post(0, SendOp::Read(b.remote(0)), 0, WORDS as u32);
        b.program.serve();
        let (mut a, b) = race_hosts(race, (a, b), Host::run, |b| b.program.serve());
        b.program.serve();
        a.run();
        assert_eq!((a.program.completions(), a.ram.words(WORDS)), (vec![0], b.ram.words(WORDS)));
    });
}

#[test]
fn a_responder_never_sleeps_through_a_request() {
    explore_race(2, |race| {
        let (mut a, b) = established(QpType::Rc, 1);
        a.send(0, 1);
        let (mut a, mut b) = race_hosts(race, (a, b), |a| a.send(0, 2), Host::run);
        settle(&mut a, &mut b);
        assert_eq!(b.program.completions(), [1, 2]);
    });
}

#[test]
fn a_requester_never_sleeps_through_an_ack() {
    explore_race(2, |race| {
        let (mut a, mut b) = established(QpType::Rc, 1);
        a.send(0, 1);
        b.run();
        a.send(0, 2);
        let (mut a, mut b) = race_hosts(race, (a, b), Host::run, Host::run);
        settle(&mut a, &mut b);
        assert_eq!(a.program.completions(), [1, 2]);
    });
}

#[test]
fn no_request_is_missed_as_a_lane_stops_being_watched() {
    explore_race(2, |race| {
        let sleep = |b: &mut Host| {
            b.engine.expect_sleep(b.now);
            b.run();
        };
        let (mut a, mut b) = race_hosts(race, watched(QpType::Rc), |a| a.send(0, 2), sleep);
        settle(&mut a, &mut b);
        assert_eq!((b.program.completions(), b.program.poller.has_lanes()), (vec![2], false));
    });
}

#[test]
fn a_watched_lane_has_its_poller_on_the_review_list() {
    explore_race(2, |race| {
        let (mut a, b) = established(QpType::Rc, 1);
        a.send(0, 1);
        let mut b = race_poller(race, b, |b| b.engine.expect_sleep(b.now));
        let (poller, listed) = (&b.program.poller, b.program.data.pollers.0.lock().clone());
        assert!(!poller.has_lanes() || listed.iter().any(|listed| Arc::ptr_eq(listed, poller)));

        // So the device takes over when the program stops polling.
        b.run();
        a.send(0, 2);
        for _ in 0..2 {
            b.time_out();
            b.run();
        }
        assert_eq!(b.program.completions(), [1, 2]);
    });
}

#[test]
fn a_send_succeeds_if_its_receiver_ends_as_soon_as_it_has_seen_it() {
    explore_race(2, |race| {
        let (mut a, mut b) = established(QpType::Rc, 1);
        a.send(0, 1);
        let receiver = b.program.clone();
        let end_on_receipt = move || {
            if receiver.completions() == [1] {
                a.abandon_segment();
                assert_eq!(a.program.completions(), [1]);
            }
        };
        race.run(move || b.step(), end_on_receipt);
    });
}

#[test]
fn a_short_send_succeeds_if_its_receiver_ends_as_soon_as_it_has_seen_it() {
    explore_race(2, |race| {
        let (mut a, b) = streaming();
        a.post_short(SendOp::Send, 2);
        let receiver = b.program.clone();
        let end_on_receipt = move || {
            if receiver.completions() == [2] {
                a.abandon_segment();
                assert_eq!(a.program.completions(), [2]);
            }
        };
        race.run(move || b.program.serve(), end_on_receipt);
    });
}

#[test]
fn no_request_is_begun_once_its_lane_has_been_withdrawn() {
    explore_race(2, |race| {
        let (mut a, b) = streaming();
        let before = b.ram.words(4);
        a.post_short(SendOp::Write(b.remote(3)), 3);
        let flag = Arc::new(Lock::new(false));
        let is_destroyed = flag.clone();
        let destroy = move |a: &mut Host| {
            a.engine.destroy_qp(a.qps[0].handle).unwrap();
            *flag.lock() = true;
        };
        let serve = move |b: &mut Host| {
            let is_late = *is_destroyed.lock();
            b.program.serve();
            assert!(!is_late || b.ram.words(4) == before);
        };
        let (_a, mut b) = race_hosts(race, (a, b), destroy, serve);
        b.program.serve();
        b.attend();
        assert!(!b.program.poller.has_lanes(), "the responder has kept the lane");
    });
}

#[test]
fn a_lane_is_opened_anew_only_after_both_sides_have_left_it() {
    static WAS_REUSED: AtomicBool = AtomicBool::new(false);
    explore_race(2, |race| {
        let (mut a, b) = established(QpType::Rc, 2);
        b.receive(1, [5]);
        a.engine.destroy_qp(a.qps[0].handle).unwrap();
        let (mut a, mut b) = race_hosts(race, (a, b), |a| a.send(1, 5), Host::run);
        settle(&mut a, &mut b);
        assert_eq!([a.program.completions(), b.program.completions()], [[5], [5]]);
        WAS_REUSED.fetch_or(a.program.data.endpoints.iter().all(|end| end.lanes_in_use().count() == 1), Relaxed);
    });
    assert!(WAS_REUSED.load(Relaxed));
}

#[test]
fn a_lane_that_a_poller_is_closing_is_not_taken_for_a_new_one() {
    explore_race(2, |race| {
        let (mut a, b) = watched(QpType::Uc);
        a.send(0, 2);
        a.engine.destroy_qp(a.qps[0].handle).unwrap();
        let mut b = race_poller(race, b, |b| {
            b.engine.catch_up();
            b.attend();
        });
        b.run();
        assert_eq!((b.program.completions(), b.engine.counters().dropped_pkts), (vec![2], 0));
    });
}

#[test]
fn nothing_touches_a_region_once_its_deregistration_has_returned() {
    for is_cached in [false, true] {
        explore_race(2, move |race| {
            let (mut a, mut b) = connect(QpType::Rc, 1, 16);
            // An empty WRITE opens the lane, and needs no key.
            a.post(0, SendOp::Write(b.remote(0)), 0, is_cached.into());
            settle(&mut a, &mut b);
            a.post(0, SendOp::Write(b.remote(1)), 1, 1);
            let b = race_poller(race, b, |b| {
                b.engine.dereg_mr(b.mr.handle).unwrap();
                b.ram.free();
            });
            a.post(0, SendOp::Write(b.remote(2)), 2, 1);
            b.program.serve();
        });
    }
}

#[test]
fn no_short_write_touches_a_region_once_its_deregistration_has_returned() {
    explore_race(2, |race| {
        let (mut a, b) = streaming();
        a.post_short(SendOp::Write(b.remote(3)), 3);
        let b = race_poller(race, b, |b| {
            b.engine.dereg_mr(b.mr.handle).unwrap();
            b.ram.free();
        });
        a.post_short(SendOp::Write(b.remote(4)), 4);
        b.program.serve();
    });
}
