//! Data arrives whole, on a clean link and on a bad one.

use ferroce_provider::*;

use crate::fixture::{Pair, pattern};

const SLOT: usize = 96 << 10;

/// WRITEs, READs back, SENDs and counts, several requests deep, and returns the requester's counts.
fn exchange(pair: &Pair, rounds: usize) -> Counters {
    let Pair { a, b, .. } = pair;
    for round in 0..rounds {
        let len = 1 + round * 7919 % SLOT;
        let data = pattern(round, len);
        a.store(0, &data);
        pair.post_recv(b, 9, b.sge(SLOT, SLOT));
        pair.post(a, 1, SendOp::Write(b.remote(0)), a.sge(0, len));
        pair.post(a, 2, SendOp::Read(b.remote(0)), a.sge(SLOT, len));
        pair.post(a, 3, SendOp::FetchAdd { remote: b.remote(2 * SLOT), add: 1 }, a.sge(2 * SLOT, 8));
        pair.post(a, 4, SendOp::Send, a.sge(0, len));
        (1..=4).for_each(|wr_id| pair.expect(a, wr_id));
        pair.expect(b, 9);
        assert!(a.load(SLOT, len) == data && b.load(SLOT, len) == data, "wrong bytes in round {round}");
        assert_eq!(a.load(2 * SLOT, 8), (round as u64).to_ne_bytes());
    }
    pair.counters(a)
}

#[test]
fn with_and_without_offload() {
    for offload in ["on", "off"] {
        let pair = Pair::new(3 * SLOT, &[("offload", offload)]);
        let counters = exchange(&pair, 30);
        assert!(counters.sent_pkts > 2000, "{counters:?}");
        assert_eq!((counters.packet_seq_err, pair.device.counters().unwrap().rx_icrc_encapsulated), (0, 0));
    }
}

#[test]
fn over_a_seeded_lossy_link() {
    let pair = Pair::new(3 * SLOT, &[("fault", "loss=2%,reorder=2%,duplicate=1%,corrupt=1%"), ("seed", "7")]);
    let (requester, responder) = (exchange(&pair, 20), pair.counters(&pair.b));
    assert!(requester.retransmitted_pkts > 0 && requester.packet_seq_err > 0, "{requester:?}");
    assert!(responder.duplicate_request > 0 && responder.dropped_pkts > 0, "{responder:?}");
    assert!(pair.device.counters().unwrap().rx_icrc_encapsulated > 0);
}

#[test]
fn the_device_keeps_the_counts_of_destroyed_qps() {
    let pair = Pair::new(3 * SLOT, &[]);
    let sent = exchange(&pair, 2).sent_pkts + pair.counters(&pair.b).sent_pkts;
    for end in [&pair.a, &pair.b] {
        unsafe { pair.device.destroy_qp(end.qp.handle) }.unwrap();
    }
    assert!(pair.device.counters().unwrap().sent_pkts >= sent);
}

/// Each thread's poll may send or read the other's packets. One that overtook another would draw a NAK.
#[test]
fn threads_that_send_and_read_side_by_side_keep_each_qps_packets_in_order() {
    let pair = &Pair::new(2 * SLOT, &[("link", "udp")]);
    std::thread::scope(|scope| {
        for (from, to) in [(&pair.a, &pair.b), (&pair.b, &pair.a)] {
            scope.spawn(move || {
                for round in 0..150 {
                    let len = 1 + round * 7919 % SLOT;
                    let data = pattern(round, len);
                    from.store(0, &data);
                    (0..4).for_each(|wr_id| pair.post(from, wr_id, SendOp::Write(to.remote(SLOT)), from.sge(0, len)));
                    (0..4).for_each(|wr_id| pair.expect(from, wr_id));
                    assert!(to.load(SLOT, len) == data, "wrong bytes in round {round}");
                }
            });
        }
    });
    let counters = pair.device.counters().unwrap();
    assert_eq!((counters.out_of_sequence, counters.rx_icrc_encapsulated), (0, 0), "{counters:?}");
}

#[test]
fn threads_share_one_device() {
    let pair = &Pair::new(4096, &[]);
    std::thread::scope(|scope| {
        for (from, to) in [(&pair.a, &pair.b), (&pair.b, &pair.a)] {
            scope.spawn(move || {
                for round in 0..500u64 {
                    pair.post(from, round, SendOp::FetchAdd { remote: to.remote(64), add: 1 }, from.sge(0, 8));
                    pair.expect(from, round);
                    assert_eq!(from.load(0, 8), round.to_ne_bytes());
                }
            });
        }
    });
}
