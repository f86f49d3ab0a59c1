//! What the engine tells its link: source ports, when not to batch, and which packets have arrived.

use std::time::Duration;

use ferroce_engine::{Batching, Delivery, Origin};

use crate::fixture::*;

const DEEP: Setup = Setup { max_rd_atomic: 16, max_dest_rd_atomic: 16, ..RC };

#[test]
fn source_ports_are_those_of_linux() {
    // Worked out by hand from the formulas in `ib_verbs.h`.
    assert_eq!([7, 0xf_ffff, 0x1_2345].map(ferroce_wire::source_port), [0xc007, 0xffc0, 0xe341]);
    assert_eq!([(17, 18), (0x10_0001, 3)].map(|(a, b)| ferroce_wire::flow_label(a, b)), [306, 0]);

    let mut p = Pair::new(RC);
    p.a.post(1, Write(p.b.remote(0)), 0, 4);
    p.run();
    let [request, ack] = &p.log[..] else { panic!("{:?}", p.log) };
    let label = ferroce_wire::flow_label(request.packet().headers.dest_qp, ack.packet().headers.dest_qp);
    assert_eq!([request.route.source_port, ack.route.source_port], [ferroce_wire::source_port(label); 2]);
}

#[test]
fn a_path_that_drops_batches_soon_gets_single_packets() {
    for is_read in [false, true] {
        let mut p = Pair::new(RC);
        p.fate = Box::new(|datagram| Vec::from_iter((!datagram.is_batched).then_some(LATENCY)));
        for wr_id in 0..200 {
            p.a.post(wr_id, if is_read { Read(p.b.remote(0)) } else { Write(p.b.remote(0)) }, 0, 20_000);
        }
        p.run_for(TIMEOUT);
        assert_eq!(p.a.sent(), succeeded(0..200), "{is_read}");
        p.assert_same(0, 0, 20_000);

        // The path may have changed.
        p.run_for(Duration::from_secs(1));
        p.log.clear();
        p.a.post(0, if is_read { Read(p.b.remote(0)) } else { Write(p.b.remote(0)) }, 0, 20_000);
        p.run_for(2 * LATENCY);
        assert!(p.log.iter().any(|datagram| datagram.is_batched));
    }
}

#[test]
fn random_loss_does_not_end_batching() {
    use rand::{Rng, SeedableRng};
    for is_read in [false, true] {
        let (mut p, mut random) = (Pair::new(RC), rand::rngs::StdRng::seed_from_u64(1));
        p.fate = Box::new(move |_| Vec::from_iter((!random.random_bool(0.02)).then_some(LATENCY)));
        for wr_id in 0..500 {
            p.a.post(wr_id, if is_read { Read(p.b.remote(0)) } else { Write(p.b.remote(0)) }, 0, 8000);
            p.run();
            assert_eq!(p.a.sent(), succeeded([wr_id]));
        }
        // Only tail probes go alone.
        let alone = p.log.iter().filter(|datagram| datagram.batching == Batching::Off).count();
        assert!(alone < 30, "{alone} of {}", p.log.len());
    }
}

/// The origin and PSN of the last packet that a host has sent.
fn last_sent(p: &Pair, from: usize) -> Option<(Origin, u32)> {
    let last = p.sent_by(from).last()?;
    let Batching::Tracked(origin) = last.batching else { return None };
    Some((origin, last.packet().headers.psn))
}

#[test]
fn a_request_has_arrived_once_its_only_copy_is_acknowledged() {
    let run = |disturb: fn(&mut Pair)| {
        let mut p = Pair::new(RC);
        disturb(&mut p);
        p.a.post(1, Write(p.b.remote(0)), 0, 3000);
        p.transmit();
        let (origin, psn) = last_sent(&p, A).unwrap();
        assert_eq!(p.a.engine.delivery(origin, psn), Delivery::Pending);
        p.run();
        assert_eq!(p.a.sent(), succeeded([1]));
        let delivery = p.a.engine.delivery(origin, psn);
        // Nothing that is sent again is tracked.
        assert!(p.sent_by(A).skip(3).all(|datagram| !matches!(datagram.batching, Batching::Tracked(_))));
        p.a.enter(QpState::Reset);
        assert_eq!(p.a.engine.delivery(origin, psn), Delivery::Unknowable);
        delivery
    };
    assert_eq!(run(|_| {}), Delivery::Arrived);
    assert_eq!(run(|p| p.lose(A, [1])), Delivery::Unknowable);
    assert_eq!(run(|p| p.disturb(A, [2], &[Duration::from_millis(20)])), Delivery::Unknowable);
}

#[test]
fn a_response_has_arrived_once_its_read_has_given_up_its_place() {
    let read = |p: &mut Pair| {
        p.a.post(1, Read(p.b.remote(0)), 0, 3000);
        p.run();
    };
    let mut p = Pair::new(DEEP);
    read(&mut p);
    let (origin, psn) = last_sent(&p, B).unwrap();
    for _ in 0..16 {
        assert_eq!(p.b.engine.delivery(origin, psn), Delivery::Pending);
        read(&mut p);
    }
    assert_eq!(p.b.engine.delivery(origin, psn), Delivery::Arrived);

    // Its requester may well have more under way than it should.
    let mut p = Pair::new(RC);
    read(&mut p);
    assert_eq!(last_sent(&p, B), None);
}
