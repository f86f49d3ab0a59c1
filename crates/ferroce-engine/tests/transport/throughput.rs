//! Bandwidth in virtual time, over links whose round trip is microseconds: under loss, and with many QPs.

use std::time::Duration;

use ferroce_engine::Time;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::fixture::*;

/// How fast packets go, and how long they then take.
#[derive(Clone, Copy, Debug)]
struct Wire {
    per_packet: Duration,
    per_kib: Duration,
    latency: Duration,
}

const SOCKETS: Wire = Wire {
    per_packet: Duration::from_nanos(200),
    per_kib: Duration::from_nanos(200),
    latency: Duration::from_micros(4),
};
const SHARED_MEMORY: Wire = Wire {
    per_packet: Duration::from_nanos(40),
    per_kib: Duration::from_nanos(60),
    latency: Duration::from_nanos(200),
};

#[derive(Clone, Copy, Debug)]
struct Load {
    setup: Setup,
    op: OneSided,
    size: usize,
    messages: usize,
    qps: usize,
    wire: Wire,
    loss: f64,
}

const BULK: Load = Load {
    setup: Setup { mtu: Mtu::Mtu4096, max_rd_atomic: 16, max_dest_rd_atomic: 16, cq_size: 4000, ..RC },
    op: Write,
    size: 64 << 10,
    messages: 400,
    qps: 1,
    wire: SOCKETS,
    loss: 0.0,
};

impl Load {
    /// Keeps the queues full, as perftest does, and returns the time taken and the packets sent again.
    fn run(self) -> (Duration, u64) {
        let mut p = Pair::new(self.setup);
        let qps = Vec::from_iter((0..self.qps).map(|_| (p.add_qps(self.setup), p.a.qp).1));
        let (mut random, mut free) = (StdRng::seed_from_u64(1), [Time(0); 2]);
        p.fate = Box::new(move |datagram| {
            let busy = self.wire.per_packet + self.wire.per_kib * datagram.packet().payload.len() as u32 / 1024;
            free[datagram.from] = free[datagram.from].max(datagram.at) + busy;
            Vec::from_iter(
                (!random.random_bool(self.loss)).then(|| free[datagram.from] + self.wire.latency - datagram.at),
            )
        });
        let (mut posted, mut done) = (0, 0);
        while done < self.messages {
            while posted < self.messages.min(done + self.qps.max(64)) {
                p.a.qp = qps[posted % self.qps];
                p.a.post(0, (self.op)(p.b.remote(0)), 0, self.size);
                posted += 1;
            }
            assert!(p.step(Time::NEVER), "{self:?} is stuck");
            p.log.clear();
            done += p.a.sent().iter().inspect(|&&(_, status)| assert_eq!(status, Success)).count();
        }
        p.assert_same(0, 0, self.size);
        let counters = [&p.a, &p.b].map(|host| host.engine.counters());
        assert_eq!(counters[0].local_ack_timeout_err, 0, "{self:?} waited for the QP's timeout");
        (p.now() - Time(0), counters[0].retransmitted_pkts + counters[1].retransmitted_pkts)
    }
}

#[test]
fn one_percent_of_loss_leaves_a_quarter_of_the_bandwidth() {
    for wire in [SOCKETS, SHARED_MEMORY] {
        for op in [Write, Read] {
            for (mtu, size, messages, qps) in [
                (Mtu::Mtu4096, 64 << 10, 400, 1),
                (Mtu::Mtu1024, 64 << 10, 100, 1),
                (Mtu::Mtu4096, SIZE, 24, 1),
                (Mtu::Mtu1024, SIZE, 8, 1),
                (Mtu::Mtu4096, 64 << 10, 400, 16),
                (Mtu::Mtu4096, 4096, 4000, 1),
            ] {
                let load = Load { setup: Setup { mtu, ..BULK.setup }, op, size, messages, qps, wire, ..BULK };
                let (clean, lossy) = (load.run().0, Load { loss: 0.01, ..load }.run().0);
                assert!(lossy < 4 * clean, "{load:?} took {lossy:?}, and {clean:?} without loss");
            }
        }
    }
}

#[test]
fn a_thousand_qps_get_the_bandwidth_of_one_and_lose_nothing() {
    for op in [Write, Read] {
        let load = Load { op, size: 16 << 10, messages: 2048, ..BULK };
        let ((one, _), (many, again)) = (load.run(), Load { qps: 1024, ..load }.run());
        assert!(one.as_secs_f64() > 0.95 * many.as_secs_f64() && again == 0, "{one:?}, {many:?}, {again}");
    }
}

#[test]
fn no_lone_message_on_a_lossy_path_waits_for_the_timeout() {
    let (mut p, mut random) = (Pair::new(RC), StdRng::seed_from_u64(1));
    p.fate = Box::new(move |_| Vec::from_iter((!random.random_bool(0.01)).then_some(LATENCY)));
    for wr_id in 0..3000 {
        p.a.post(wr_id, Write(p.b.remote(0)), 0, 8);
        while p.a.sent().is_empty() {
            assert!(p.step(Time::NEVER));
        }
        p.run_for(Duration::from_millis(2));
    }
    assert!(p.a.counters().retransmitted_pkts > 30);
    assert_eq!(p.a.counters().local_ack_timeout_err, 0);
}

/// As with many spinning processes on few cores: now and then nothing moves for several time slices.
#[test]
fn hosts_that_are_often_off_their_processors_use_up_no_retries() {
    let mut p = Pair::new(Setup { timeout: 5, ..RC });
    let (mut random, mut resumes) = (StdRng::seed_from_u64(1), [Time(0); 2]);
    p.fate = Box::new(move |datagram| {
        let resumes = &mut resumes[datagram.from];
        if *resumes <= datagram.at && random.random_bool(0.2) {
            *resumes = datagram.at + Duration::from_millis(random.random_range(1..100));
        }
        Vec::from_iter((!random.random_bool(0.01)).then(|| (*resumes - datagram.at) + LATENCY))
    });
    (0..200).for_each(|wr_id| {
        p.a.post(wr_id, [Write, Read][wr_id as usize % 2](p.b.remote(0)), 0, 5000);
        p.run_for(Duration::from_millis(20));
    });
    p.run();
    assert_eq!(p.a.sent(), succeeded(0..200));
    assert!(p.a.counters().local_ack_timeout_err > 10, "the pauses were too short to prove anything");
}
