//! What only lanes promise. Each case runs with the device's thread serving them, and with pollers.

use std::time::Duration;

use ferroce_provider::{Qp, UdDestination};

use crate::fixture::*;

const HOUR: Duration = Duration::from_secs(3600);

/// More than a lane holds.
const LONG: usize = 400_000;

fn on_lanes(setup: Setup, case: impl Fn(Setup)) {
    let mixed = Serving { polling: 50, laziness: 50, posts_short: true, seed: 1 };
    for serving in [Serving::BY_DEVICE, Serving::BY_POLLERS, mixed] {
        println!("{serving:?}");
        case(Setup { lanes: Some(serving), ..setup });
    }
}

/// A pair whose lane from `a` to `b` has carried a WRITE.
fn established(setup: Setup) -> Pair {
    let mut pair = Pair::new(setup);
    write(&mut pair, 8);
    pair
}

#[track_caller]
fn write(pair: &mut Pair, len: usize) {
    pair.a.post(99, Write(pair.b.remote(SIZE - len)), SIZE - len, len);
    pair.run();
    assert_eq!(pair.a.sent(), succeeded([99]));
    pair.assert_same(SIZE - len, SIZE - len, len);
}

/// Connects two more QPs, and returns them.
fn add_qps(pair: &mut Pair, setup: Setup) -> [Qp; 2] {
    pair.add_qps(setup);
    [pair.a.qp, pair.b.qp]
}

#[test]
fn a_peer_that_does_not_run_for_an_hour_never_times_out() {
    on_lanes(Setup { timeout: 1, retry_cnt: 0, ..RC }, |setup| {
        for mut pair in [Pair::new(setup), established(setup)] {
            pair.b.recv(0, 0, LONG);
            pair.b.is_stopped = true;
            pair.a.post(1, Send, 0, LONG);
            pair.a.post(2, Read(pair.b.remote(0)), LONG, LONG);
            pair.run_for(HOUR);
            assert_eq!((pair.a.sent(), pair.a.state()), (vec![], QpState::Rts));
            pair.b.is_stopped = false;
            pair.run();
            assert_eq!((pair.a.sent(), pair.b.received()), (succeeded([1, 2]), succeeded([0])));
            pair.assert_same(LONG, 0, LONG);
            assert_eq!(pair.log.len(), 0);
        }
    });
}

#[test]
fn a_peer_that_becomes_ready_late_gets_one_request_as_packets_and_the_rest_by_lane() {
    on_lanes(RC, |setup| {
        let mut pair = Pair::unconnected(setup, setup);
        pair.a.connect(&setup, pair.b.qp.qp_num);
        (0..3).for_each(|wr_id| pair.a.post(wr_id, Write(pair.b.remote(0)), 0, 8));
        pair.run_for(2 * TIMEOUT);
        assert_eq!(pair.a.sent(), []);
        pair.b.connect(&setup, pair.a.qp.qp_num);
        pair.run();
        assert_eq!(pair.a.sent(), succeeded(0..3));
        write(&mut pair, LONG);
        assert!(!pair.log.is_empty() && pair.psns(A).iter().all(|&psn| psn == 0), "{:?}", pair.psns(A));
    });
}

#[test]
fn a_peer_that_has_failed_and_is_reset_gets_a_lane_again() {
    on_lanes(RC, |setup| {
        let mut pair = Pair::new(setup);
        pair.b.enter(QpState::Error);
        pair.a.post(0, Write(pair.b.remote(0)), 0, 8);
        pair.run_for(2 * TIMEOUT);
        pair.b.enter(QpState::Reset);
        pair.b.connect(&setup, pair.a.qp.qp_num);
        pair.run();
        assert_eq!(pair.a.sent(), succeeded([0]));
        pair.log.clear();
        write(&mut pair, LONG);
        assert_eq!(pair.log.len(), 0);
    });
}

#[test]
fn a_peer_that_was_waited_for_in_vain_is_waited_for_again_once_it_has_run() {
    on_lanes(RC, |setup| {
        let mut pair = established(setup);
        let first = pair.a.qp;
        pair.b.is_stopped = true;
        pair.a.post(0, Write(pair.b.remote(0)), 0, 8);
        pair.add_qps(setup);
        pair.a.post(1, Write(pair.b.remote(0)), 0, 8);
        pair.run_briefly();
        let second = pair.a.qp.handle;
        assert!(pair.a.engine.awaits_peer(first.handle, false) && !pair.a.engine.awaits_peer(first.handle, true));
        pair.a.engine.destroy_qp(first.handle).unwrap();
        assert!(!pair.a.engine.awaits_peer(second, false));
        pair.b.is_stopped = false;
        pair.run();
        pair.a.post(2, Write(pair.b.remote(0)), 0, 8);
        assert!(pair.a.engine.awaits_peer(second, false));
    });
}

#[test]
fn requests_that_are_withdrawn_are_never_carried_out() {
    let endings: [fn(&mut Host); 4] = [
        |host| host.enter(QpState::Error),
        |host| host.enter(QpState::Reset),
        |host| host.engine.fail_qp(host.qp.handle),
        |host| _ = host.engine.destroy_qp(host.qp.handle).unwrap(),
    ];
    on_lanes(RC, |setup| {
        for end in endings {
            for mut pair in [Pair::new(setup), established(setup)] {
                pair.b.recv(0, 0, 64);
                pair.b.ram.take_touches();
                pair.b.is_stopped = true;
                pair.a.post(1, Write(pair.b.remote(0)), 0, 64);
                pair.a.post(2, Send, 0, 64);
                pair.a.post(3, fetch_add(pair.b.remote(0)), 0, 8);
                pair.run_briefly();
                end(&mut pair.a);
                pair.b.is_stopped = false;
                pair.run();
                assert!(pair.a.sent().iter().all(|&(_, status)| status == Flushed));
                assert_eq!((pair.b.ram.stores(), pair.b.received(), pair.b.state()), (vec![], vec![], QpState::Rts));
            }
        }
    });
}

#[test]
fn what_a_peer_has_carried_out_succeeds_though_it_is_gone() {
    on_lanes(RC, |setup| {
        let mut pair = established(setup);
        pair.b.recv(0, 0, 64);
        pair.a.post(1, Send, 0, 64);
        pair.a.post(2, Read(pair.b.remote(4096)), 4096, 5000);
        pair.a.is_stopped = true;
        pair.run();
        assert_eq!(pair.b.received(), succeeded([0]));
        (pair.a.is_stopped, pair.b.is_stopped) = (false, true);
        pair.cut();
        pair.a.abandon_segments();
        pair.a.post(3, Send, 0, 64);
        pair.run();
        assert_eq!(pair.a.sent(), [(1, Success), (2, Success), (3, RetryExceeded)]);
        pair.assert_same(4096, 4096, 5000);
    });
}

#[test]
fn what_a_peer_has_sent_arrives_though_it_is_gone() {
    for setup in [RC, UC, UD] {
        on_lanes(setup, |setup| {
            let mut pair = Pair::new(setup);
            for wr_id in 0..100 {
                pair.b.recv(wr_id, 0, 200);
                pair.a.post(wr_id, Send, 0, 64);
            }
            pair.a.is_stopped = true;
            pair.b.abandon_segments();
            pair.run();
            assert_eq!(pair.b.received(), succeeded(0..100));
        });
    }
}

#[test]
fn a_closed_lane_hands_over_to_packets_without_loss_or_repetition() {
    on_lanes(RC, |setup| {
        for turns in 0..12 {
            let mut pair = established(setup);
            let before = pair.b.ram.word(LONG);
            pair.b.recv(0, 0, LONG);
            pair.a.post(1, fetch_add(pair.b.remote(LONG)), LONG, 8);
            pair.a.post(2, Send, 0, LONG);
            pair.a.post(3, Read(pair.b.remote(0)), LONG + 8, LONG);
            pair.a.post(4, fetch_add(pair.b.remote(LONG)), LONG, 8);
            pair.run_for(turns * LATENCY);
            pair.b.engine.close_inbound_lanes();
            pair.run();
            assert_eq!((pair.a.sent(), pair.b.received()), (succeeded(1..5), succeeded([0])), "after {turns} turns");
            assert_eq!(pair.b.ram.word(LONG), before.wrapping_add(2));
            pair.assert_same(0, 0, LONG);
            pair.assert_same(LONG + 8, 0, LONG);
        }
    });
}

#[test]
fn stalled_qps_leave_a_block_for_another() {
    on_lanes(RC, |setup| {
        let mut pair = Pair::new(setup);
        // Each would take four blocks, and there are two for each lane.
        for _ in 0..150 {
            pair.add_qps(setup);
            pair.a.post(0, Send, 0, LONG);
        }
        pair.run_briefly();
        pair.add_qps(setup);
        pair.a.post(1, Write(pair.b.remote(LONG)), LONG, LONG);
        pair.run_briefly();
        assert_eq!(pair.a.sent(), succeeded([1]));
        pair.assert_same(LONG, LONG, LONG);
        assert_eq!((pair.segments().len(), pair.log.len()), (1, 0));
    });
}

#[test]
fn stalled_connections_leave_room_for_datagrams() {
    on_lanes(Setup { cq_size: 1000, ..RC }, |setup| {
        let mut pair = Pair::new(setup);
        for _ in 0..150 {
            pair.add_qps(setup);
            pair.a.post(0, Send, 0, LONG);
        }
        pair.run_briefly();
        pair.add_qps(Setup { lanes: setup.lanes, cq_size: 1000, ..UD });
        pair.b.is_stopped = true;
        for wr_id in 0..8 {
            pair.b.recv(wr_id, 0, 1000);
            pair.a.post(wr_id, Send, 0, 256);
            pair.run_briefly();
        }
        pair.b.is_stopped = false;
        pair.run_briefly();
        assert_eq!(pair.b.received(), succeeded(0..8));
    });
}

#[test]
fn more_qps_than_a_segment_has_lanes_take_more_segments() {
    on_lanes(Setup { cq_size: 1000, ..RC }, |setup| {
        let mut pair = Pair::new(setup);
        for index in 0..600 {
            pair.add_qps(setup);
            pair.b.recv(index as u64, 1000 * index, 1000);
            pair.a.post(index as u64, Send, 1000 * index, 1000);
        }
        pair.run();
        for mut completions in [pair.a.sent(), pair.b.received()] {
            completions.sort_by_key(|&(wr_id, _)| wr_id);
            assert_eq!(completions, succeeded(0..600));
        }
        pair.assert_same(0, 0, 600_000);
        assert_eq!((pair.segments().len(), pair.log.len()), (3, 0));
    });
}

#[test]
fn idle_qps_give_their_lanes_to_others_and_take_new_ones() {
    on_lanes(RC, |setup| {
        let mut pair = Pair::new(setup);
        let mut qps = Vec::new();
        for _ in 0..600 {
            qps.push(add_qps(&mut pair, setup));
            write(&mut pair, 5000);
            pair.run_for(Duration::from_millis(1));
        }
        for [a, b] in qps {
            (pair.a.qp, pair.b.qp) = (a, b);
            write(&mut pair, 8);
            pair.run_for(Duration::from_millis(1));
        }
        assert_eq!((pair.segments().len(), pair.log.len()), (1, 0));
    });
}

#[test]
fn lanes_and_blocks_are_used_again() {
    on_lanes(RC, |setup| {
        let mut pair = Pair::new(setup);
        for round in 0..300 {
            pair.add_qps(setup);
            // It ends at any point of the transfers, and at either end first.
            pair.a.post(0, Read(pair.b.remote(0)), 0, 300);
            pair.a.post(1, Write(pair.b.remote(0)), 0, 300);
            pair.a.post(2, Send, 0, 80_000);
            pair.run_for(round % 7 * LATENCY);
            for side in if round % 2 == 0 { [A, B] } else { [B, A] } {
                let host = pair.host(side);
                host.engine.destroy_qp(host.qp.handle).unwrap();
                pair.run_for(round % 3 * LATENCY);
            }
            pair.run();
        }
        let [segment] = &pair.segments()[..] else { panic!("the lanes ran out") };
        // A block has 17 pages.
        assert!(segment.pages_in_use() <= 6 * 17, "{} pages are in use", segment.pages_in_use());
    });
}

#[test]
fn datagrams_for_a_stopped_peer_are_dropped_and_counted_once_the_lane_is_full() {
    const SENT: u64 = 2500;
    on_lanes(Setup { cq_size: 4000, caps: QpCaps { max_recv_wr: 4096, ..UD.caps }, ..UD }, |setup| {
        let mut pair = Pair::new(setup);
        (0..=SENT).for_each(|wr_id| pair.b.recv(wr_id, 0, 4200));
        pair.b.is_stopped = true;
        for wr_id in 0..SENT {
            pair.a.post(wr_id, SendWithImm(wr_id as u32), 0, 4096);
            assert_eq!(pair.a.sent(), succeeded([wr_id]));
        }
        pair.b.is_stopped = false;
        pair.run();
        let (arrived, dropped) = (pair.b.recv_cq.drain(), pair.a.counters().dropped_pkts);
        assert!(arrived.iter().map(|completion| u64::from(completion.imm_or_rkey)).eq(0..SENT - dropped));
        assert!((1..SENT / 2).contains(&dropped), "{dropped} were dropped");
        pair.a.post(0, Send, 0, 4096);
        pair.run();
        assert_eq!((pair.b.received().len(), pair.log.len()), (1, 0));
    });
}

#[test]
fn datagrams_reach_a_new_qp_after_some_were_sent_to_one_that_is_gone() {
    on_lanes(UD, |setup| {
        let mut pair = Pair::new(setup);
        pair.b.engine.destroy_qp(pair.b.qp.handle).unwrap();
        pair.b.create_qp(&setup);
        pair.b.connect(&setup, pair.a.qp.qp_num);
        let gone = pair.a.destination.unwrap();
        for wr_id in 0..3 {
            pair.b.recv(wr_id, 0, 200);
            for destination in [gone, UdDestination { qp_num: pair.b.qp.qp_num, ..gone }] {
                pair.a.destination = Some(destination);
                pair.a.post(wr_id, Send, 0, 64);
            }
            pair.run();
            assert_eq!((pair.a.sent(), pair.b.received()), (succeeded([wr_id; 2]), succeeded([wr_id])));
        }
    });
}

#[test]
fn destroying_a_qp_leaves_the_completions_of_others_in_order() {
    on_lanes(RC, |setup| {
        let mut pair = Pair::new(setup);
        let qps = [(); 3].map(|()| add_qps(&mut pair, setup));
        for wr_id in 0..30 {
            [pair.a.qp, pair.b.qp] = qps[wr_id as usize % 3];
            pair.b.recv(wr_id, 0, 64);
            pair.a.post(wr_id, Send, 0, 64);
            pair.run();
        }
        pair.a.engine.destroy_qp(qps[1][A].handle).unwrap();
        pair.b.engine.destroy_qp(qps[1][B].handle).unwrap();
        // Its successor takes its place in the engine.
        pair.add_qps(setup);
        pair.b.recv(30, 0, 64);
        pair.a.post(30, Send, 0, 64);
        pair.run();
        let left = succeeded((0..=30).filter(|wr_id| wr_id % 3 != 1));
        assert_eq!((pair.a.sent(), pair.b.received()), (left.clone(), left));
    });
}

#[test]
fn a_shared_receive_goes_to_a_qp_that_waits_though_one_before_it_is_gone() {
    on_lanes(Setup { srq: true, ..RC }, |setup| {
        let mut pair = Pair::new(setup);
        let qps = [0, 1].map(|wr_id| {
            let qps = add_qps(&mut pair, setup);
            pair.a.post(wr_id, Send, 0, 64);
            pair.run_briefly();
            qps
        });
        pair.a.engine.destroy_qp(qps[0][A].handle).unwrap();
        pair.b.engine.destroy_qp(qps[0][B].handle).unwrap();
        pair.b.recv(7, 0, 64);
        pair.run_briefly();
        assert_eq!((pair.a.sent(), pair.b.received()), (succeeded([1]), succeeded([7])));
    });
}

#[test]
fn a_segment_cannot_speak_for_another_process() {
    for setup in [RC, UC, UD] {
        on_lanes(setup, |setup| {
            let mut pair = Pair::new(setup);
            pair.cut();
            pair.b.recv(0, 0, 200);
            pair.a.post(1, Send, 0, 64);
            pair.b.take_offers_from(9);
            pair.run();
            assert_eq!((pair.b.received(), pair.b.ram.stores()), (vec![], vec![]));
        });
    }
}

/// A pair that has just exchanged small messages, so that its keys are cached and its pollers watch the lanes.
fn warm(setup: Setup) -> Pair {
    let mut pair = Pair::new(Setup { lanes: Some(Serving::BY_POLLERS), ..setup });
    for side in [A, B, A, B] {
        let target = pair.host(1 - side).remote(64);
        pair.host(1 - side).recv(0, 0, 64);
        pair.host(side).post(1, Send, 128, 8);
        pair.host(side).post(2, Write(target), 128, 8);
        pair.run_for(10 * LATENCY);
        assert_eq!((pair.host(side).sent(), pair.host(1 - side).received()), (succeeded([1, 2]), succeeded([0])));
    }
    (pair.a.short_sends, pair.b.short_receives) = (0, 0);
    pair
}

#[test]
fn small_messages_of_every_length_take_the_short_path_through_many_blocks() {
    let mut pair = warm(RC);
    for round in 0..2048 {
        let (len, from, to) = (1 + round % 256, 1000 + round, SIZE / 2 + round * 256);
        let (wr_id, target) = (round as u64, pair.b.remote(to));
        let op = [Send, SendWithImm(7), Write(target), WriteWithImm(target, 7)][round / 256 % 4];
        let inline = if round < 1024 { SendFlags::empty() } else { SendFlags::INLINE };
        let receives = Vec::from_iter((!matches!(op, Write(_))).then_some(wr_id));
        receives.iter().for_each(|&wr_id| pair.b.recv(wr_id, to, len));
        pair.a.try_post(wr_id, op, &[pair.a.sge(from, len)], SendFlags::SIGNALED | inline).unwrap();
        pair.run_for(10 * LATENCY);
        assert_eq!((pair.a.sent(), pair.b.received()), (succeeded([wr_id]), succeeded(receives)));
        pair.assert_same(from, to, len);
    }
    // One that has to move to another block takes the slow path.
    assert!(pair.a.short_sends > 1900, "only {} were short", pair.a.short_sends);
    assert_eq!(pair.b.short_receives, 1536);
}

#[test]
fn the_short_path_refuses_a_key_that_has_ended() {
    let cases = [(A, false, LocalProtection), (B, false, RemoteOperation), (B, true, RemoteAccess)];
    for (side, is_write, status) in cases {
        let mut pair = warm(RC);
        let op = if is_write { Write(pair.b.remote(0)) } else { Send };
        let host = pair.host(side);
        host.engine.dereg_mr(host.mr.handle).unwrap();
        host.ram.take_touches();
        pair.b.recv(0, 0, 64);
        pair.a.post(1, op, 128, 8);
        pair.run();
        assert_eq!((pair.a.sent(), pair.host(side).ram.take_touches().len()), (vec![(1, status)], 0));
    }
}
