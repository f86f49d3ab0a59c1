//! Tail loss probes: the first loss of a connection is repaired within a few round trips.

use std::time::Duration;

use ferroce_wire::extension::Offer;

use crate::fixture::*;

/// A pair that has lost nothing, and has measured its round trip.
fn warm() -> Pair {
    let mut p = Pair::new(RC);
    p.a.post(0, Write(p.b.remote(0)), 0, 4);
    p.run();
    assert_eq!(p.a.sent(), succeeded([0]));
    p.log.clear();
    p
}

#[test]
fn whatever_is_lost_last_is_repaired_long_before_the_timeout() {
    let requests = |p: &Pair| [Write(p.b.remote(0)), Read(p.b.remote(0))];
    // By the kind of request: who loses which of its packets.
    let losses = [
        (0, A, 2..3),
        (0, A, 1..3),
        (0, A, 0..3),
        (0, B, 0..1),
        (1, A, 0..1),
        (1, B, 2..3),
        (1, B, 1..3),
        (1, B, 0..3),
    ];
    for (kind, from, lost) in losses {
        let mut p = warm();
        p.lose(from, lost.clone());
        p.a.post(1, requests(&p)[kind], 0, 3000);
        p.run_for(Duration::from_micros(500));
        assert_eq!(p.a.sent(), succeeded([1]), "{kind}, {from}, {lost:?}");
        p.assert_same(0, 0, 3000);
    }
}

#[test]
fn a_connections_first_packet_is_probed_after_2_ms() {
    let mut p = Pair::new(RC);
    p.lose(A, [0]);
    p.a.post(1, Write(p.b.remote(0)), 0, 4);
    p.run();
    assert_eq!((p.gaps(), p.a.sent()), (vec![Duration::from_millis(2), 2 * LATENCY], succeeded([1])));
}

#[test]
fn an_atomic_whose_answer_is_lost_is_carried_out_once() {
    let mut p = warm();
    let before = p.b.ram.word(8);
    p.lose(B, [0]);
    p.a.post(1, FetchAdd { remote: p.b.remote(8), add: 5 }, 8, 8);
    p.run_for(Duration::from_micros(500));
    assert_eq!((p.a.sent(), p.a.ram.word(8), p.b.ram.word(8)), (succeeded([1]), before, before.wrapping_add(5)));
}

#[test]
fn a_slow_peer_is_probed_without_a_retransmission_or_a_count_of_trouble() {
    for is_read in [false, true] {
        let mut p = warm();
        p.fate = Box::new(|_| vec![Duration::from_millis(5)]);
        p.a.post(1, if is_read { Read(p.b.remote(0)) } else { Write(p.b.remote(0)) }, 0, 40_000);
        p.run();
        assert_eq!(p.a.sent(), succeeded([1]));
        assert_eq!(p.trace(A, |h| Offer::parse(&h)).into_iter().flatten().collect::<Vec<_>>(), [Offer::empty(); 2]);
        for counters in [p.a.counters(), p.b.counters()] {
            assert_eq!((counters.retransmitted_pkts, counters.duplicate_request, counters.dropped_pkts), (0, 0, 0));
        }
        p.assert_same(0, 0, 40_000);
    }
}
