//! The window that the QPs towards one peer share.

use std::time::Duration;

use crate::fixture::*;

const WINDOW: u32 = 200_000;
const NARROW: Setup = Setup { window: Some(WINDOW), ..RC };

#[test]
fn many_qps_together_keep_within_the_window_and_all_finish() {
    for (op, carrier) in [(Write as OneSided, A), (Read, B)] {
        let mut p = Pair::new(NARROW);
        for wr_id in 0..100 {
            p.add_qps(NARROW);
            p.a.post(wr_id, op(p.b.remote(0)), 0, 20_000);
        }
        p.run_for(LATENCY);
        let in_flight: usize = p.sent_by(carrier).map(|datagram| datagram.packet().payload.len()).sum();
        assert!((1..=WINDOW as usize).contains(&in_flight), "{in_flight}");
        p.run_briefly();
        let mut done = p.a.sent();
        done.sort_by_key(|&(wr_id, _)| wr_id);
        assert_eq!((done, p.a.engine.counters().retransmitted_pkts), (succeeded(0..100), 0));
    }
}

#[test]
fn a_message_longer_than_the_window_needs_no_timeout_however_little_the_link_takes() {
    for link_room in [1, 3, 16, 64, usize::MAX] {
        for op in [Write, Read] {
            let mut p = Pair::new(Setup { link_room, ..NARROW });
            p.a.post(1, op(p.b.remote(0)), 0, SIZE);
            p.run_briefly();
            assert_eq!(p.a.sent(), succeeded([1]), "{link_room} packets at a time");
            p.assert_same(0, 0, SIZE);
        }
    }
}

#[test]
fn a_link_that_cuts_every_qps_turn_short_causes_no_timeout() {
    for link_room in [1, 2, 7] {
        let mut p = Pair::new(Setup { link_room, ..NARROW });
        for _ in 0..120 {
            p.add_qps(NARROW);
            p.a.post(0, Write(p.b.remote(0)), 0, 9000);
        }
        p.run_briefly();
        assert_eq!(p.a.sent(), succeeded([0; 120]));
    }
}

#[test]
fn a_small_message_overtakes_another_qps_long_one() {
    let mut p = Pair::new(NARROW);
    p.a.post(1, Write(p.b.remote(0)), 0, SIZE);
    p.add_qps(NARROW);
    p.a.post(2, Write(p.b.remote(0)), 0, 8);
    p.run();
    assert_eq!(p.a.sent(), succeeded([2, 1]));
}

#[test]
fn a_qp_that_is_stuck_or_gone_gives_its_share_back() {
    let endings: [fn(&mut Host); 4] = [
        |_| {},
        |host| host.enter(QpState::Error),
        |host| host.enter(QpState::Reset),
        |host| _ = host.engine.destroy_qp(host.qp.handle).unwrap(),
    ];
    for end in endings {
        let mut p = Pair::new(NARROW);
        let healthy = p.a.qp;
        p.add_qps(Setup { timeout: 0, ..NARROW });
        p.b.enter(QpState::Error);
        p.a.post(1, Write(p.b.remote(0)), 0, SIZE);
        p.transmit();
        end(&mut p.a);
        p.a.qp = healthy;
        p.a.post(2, Write(p.b.remote(0)), 0, SIZE);
        p.run();
        assert_eq!(p.a.sent().last(), Some(&(2, Success)));
    }
}

#[test]
fn hundreds_of_dead_qps_delay_a_healthy_one_by_one_stall_at_most() {
    const DEAD: usize = 300;
    let mut p = Pair::new(NARROW);
    let healthy = p.a.qp;
    for _ in 0..DEAD {
        p.add_qps(NARROW);
        p.b.enter(QpState::Error);
        p.a.post(0, Write(p.b.remote(0)), 0, SIZE);
    }
    p.a.qp = healthy;
    let mut failed = 0;
    // The first has to wait until the window's first holders are found silent. The rest wait for nothing.
    for (len, millis) in [(8, 35)].into_iter().chain([(SIZE, 2), (8, 1), (30_000, 2)].repeat(20)) {
        p.a.post(1, Write(p.b.remote(0)), 0, len);
        p.run_for(Duration::from_millis(millis));
        let done = p.a.sent();
        assert!(done.contains(&(1, Success)), "{len} bytes");
        failed += done.len() - 1;
        p.run_for(Duration::from_millis(7));
    }
    p.run();
    assert_eq!(failed + p.a.sent().len(), DEAD);
}

#[test]
fn small_requests_posted_behind_unacknowledged_ones_all_leave() {
    let mut p = Pair::new(RC);
    for wr_id in 0..200 {
        p.a.post(wr_id, Write(p.b.remote(0)), 0, 8);
        p.run_for(LATENCY / 7);
    }
    p.run_briefly();
    assert_eq!(p.a.sent(), succeeded(0..200));
}

#[test]
fn requests_get_their_turn_beside_responses_on_a_link_that_is_often_full() {
    struct Trickle(usize, Vec<ferroce_wire::Kind>);
    impl ferroce_engine::Link for Trickle {
        fn has_room(&self) -> bool {
            self.0 > 0
        }

        fn send(
            &mut self,
            _: &ferroce_engine::Route,
            headers: &ferroce_wire::Headers,
            _: ferroce_engine::Payload<'_>,
        ) -> Result<(), ferroce_engine::Fault> {
            self.0 -= 1;
            self.1.push(headers.opcode.kind());
            Ok(())
        }
    }
    let mut p = Pair::new(RC);
    p.b.post(1, Read(p.a.remote(0)), 0, 50_000);
    p.transmit();
    let request = p.sent_by(B).next().unwrap().clone();
    p.deliver(&request);
    p.a.post(2, Write(p.b.remote(0)), 0, 8);
    let (now, mut link) = (p.now(), Trickle(0, Vec::new()));
    for room in [0, 1, 0, 1, 0, 1] {
        link.0 = room;
        p.a.engine.poll_transmit(now, &mut link);
    }
    assert!(link.1.contains(&ferroce_wire::Kind::Write) && link.1.contains(&ferroce_wire::Kind::ReadResponse));
}
