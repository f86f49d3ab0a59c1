//! Packets that no sane peer sends, mixed with ordinary work and changes of state.

use std::time::Duration;

use ferroce_testkit::seeded::seeded;
use ferroce_transport::{Credit, Hpcc, Irn, Reps, Transport};
use ferroce_wire::multipath::Sequencing;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::fixture::*;

/// The only memory that `b` has given away: to peers, and for its own requests.
const OPEN: std::ops::Range<usize> = 4096..12_288;

/// All that is not standard, agreed on from the start.
const EXTENDED: Setup = Setup {
    tune: |settings| {
        settings.transport =
            Transport::default().with_congestion_control(Hpcc::default()).with_loss_recovery(Irn::default());
        settings.peers_agree = true;
    },
    ..RC
};

const MULTIPATH: Setup = Setup {
    tune: |settings| {
        settings.transport =
            Transport::default().with_multipath(Reps::default()).with_congestion_control(Credit::default());
        (settings.peers_agree, settings.connects_once) = (true, true);
    },
    ..RC
};

#[derive(Clone, Debug)]
enum Step {
    /// `skew` is from the PSN that `b` expects or, for a response, from the last that it sent.
    Packet {
        headers: Headers,
        skew: i32,
        len: usize,
        true_key: bool,
    },
    Post(usize, usize),
    Receive(usize),
    Enter(QpState),
    Wait(u64),
}

/// Mostly values that get past the first checks, and at times any at all.
fn packets() -> impl Strategy<Value = Step> {
    let opcode = select((0..=255).filter_map(Opcode::from_byte).collect::<Vec<_>>());
    let opcode = prop_oneof![8 => opcode, 1 => Just(Opcode::EXTENDED_ACKNOWLEDGE)];
    let skew = prop_oneof![6 => Just(0), 4 => -4..4, 1 => any::<i32>()];
    let near = select(vec![OPEN.start - 8, OPEN.start, OPEN.start + 1, OPEN.end - 1024, OPEN.end - 8, OPEN.end]);
    let va = prop_oneof![6 => near.prop_map(|offset| BASE + offset as u64), 1 => u64::MAX - 4096.., 1 => any::<u64>()];
    let len = || prop_oneof![6 => select(vec![0, 8, 1024, 2048]), 1 => 0..=4096_usize];
    let dma_len = prop_oneof![6 => len().prop_map(|len| len as u32), 1 => any::<u32>()];
    let syndrome = prop_oneof![select(vec![0x1f, 0x21, 0x60]), any::<u8>()].prop_map(Syndrome::from_byte);
    (opcode, skew, va, len(), dma_len, syndrome, any::<(bool, u32)>(), prop::bool::weighted(0.9)).prop_map(
        |(opcode, skew, va, len, dma_len, syndrome, (ack_request, imm_or_rkey), true_key)| {
            let headers = Headers { va, dma_len, syndrome, ack_request, imm_or_rkey, ..Headers::new(opcode, 0, 0) };
            Step::Packet { headers, skew, len: if opcode.has_payload() { len.min(4096) } else { 0 }, true_key }
        },
    )
}

fn steps() -> impl Strategy<Value = Step> {
    prop_oneof![
        16 => packets(),
        4 => (0..=ONE_SIDED.len(), select(vec![8, 8, 2048, 3000])).prop_map(|(op, len)| Step::Post(op, len)),
        3 => (0..4096_usize).prop_map(Step::Receive),
        1 => select(vec![QpState::SqDrained, QpState::Rts]).prop_map(Step::Enter),
        2 => select(vec![0, 5, 1000, 100_000]).prop_map(Step::Wait),
    ]
}

/// Ends the connection, checks that all of its work completed once and in order, and makes a new one.
fn reconnect(p: &mut Pair, setup: Setup, posted: [u64; 2]) {
    p.b.enter(QpState::Error);
    for (outcomes, count) in [p.b.sent(), p.b.received()].into_iter().zip(posted) {
        assert!(outcomes.iter().map(|outcome| outcome.0).eq(0..count), "{outcomes:?} of {count}");
    }
    [A, B].into_iter().for_each(|side| p.host(side).enter(QpState::Reset));
    p.connect(setup, setup);
}

proptest! {
    #![proptest_config(seeded(340))]

    #[test]
    fn nothing_panics_is_lost_or_lands_outside_the_region(
        setup in select(vec![RC, RC, Setup { psn: 0xff_fffe, max_dest_rd_atomic: 1, link_room: 1, ..RC }, EXTENDED, EXTENDED, MULTIPATH, MULTIPATH, UC, UD]),
        peer_answers: bool,
        steps in vec(steps(), 0..120),
    ) {
        let mut p = Pair::new(setup);
        if !peer_answers {
            p.cut();
        }
        p.b.engine.dereg_mr(p.b.mr.handle).unwrap();
        p.b.mr = p.b.register(OPEN.start, OPEN.len(), RIGHTS);
        let (mut posted, mut number) = ([0; 2], 0);
        let is_multipath = p.b.engine.sending(p.b.qp.handle).is_some_and(|(window, _)| window == u64::MAX);
        for step in steps {
            match step {
                Step::Packet { headers, skew, len, true_key } => {
                    let attr = p.b.query();
                    let base = match headers.opcode.kind() {
                        Kind::Acknowledge | Kind::AtomicAcknowledge | Kind::ReadResponse => {
                            attr.sq_psn.map(|next| next.wrapping_sub(1))
                        }
                        _ => attr.rq_psn,
                    };
                    let psn = base.unwrap_or(0).wrapping_add_signed(skew);
                    let rkey = if true_key { p.b.mr.rkey } else { headers.imm_or_rkey };
                    // As a report it has the right version, up to 11 hops, and noise for all else.
                    let noise = p.a.ram.get(headers.imm_or_rkey as usize % (SIZE / 2), len);
                    let mut payload = [&[1, headers.imm_or_rkey as u8 % 12], &noise[..]].concat();
                    let mut headers = headers;
                    if is_multipath {
                        // Each pair of packets comes in the wrong order, and a SACK is of the first few packets.
                        headers.sequencing = Sequencing::new(number ^ 1, 1, headers.va, headers.dma_len.into());
                        headers.opcode = if headers.opcode == Opcode::EXTENDED_ACKNOWLEDGE {
                            let (near, far) = (headers.imm_or_rkey as u8 % 4, headers.dma_len as u8);
                            payload.splice(..0, [far, 0, 0, near, 0, 0, far, 0, 0, near, 0, 1, far | 1, 0, 0, near]);
                            Opcode::SELECTIVE_ACKNOWLEDGE
                        } else {
                            number += 1;
                            headers.opcode.sequenced()
                        };
                    }
                    p.inject(A, Headers { psn, rkey, qkey: QKEY, ..headers }, &payload[..len]);
                }
                Step::Post(op, len) => {
                    let op = ONE_SIDED.get(op).map_or(Send, |(op, _)| op(p.a.remote(0)));
                    p.b.post(posted[0], op, OPEN.start, len);
                    p.transmit();
                    posted[0] += 1;
                }
                Step::Receive(len) => {
                    p.b.recv(posted[1], OPEN.end - len, len);
                    posted[1] += 1;
                }
                Step::Enter(state) => _ = p.b.modify(&QpAttr::to_state(state)),
                Step::Wait(micros) => p.run_for(Duration::from_micros(micros)),
            }
            if p.b.state() == QpState::Error {
                p.transmit();
                reconnect(&mut p, setup, std::mem::take(&mut posted));
                number = 0;
            }
        }
        reconnect(&mut p, setup, posted);
        for Touch { addr, len, is_store } in p.b.ram.take_touches() {
            let offset = addr.wrapping_sub(BASE) as usize;
            prop_assert!(OPEN.contains(&offset) && offset + len <= OPEN.end, "{len} bytes at {addr:#x}, store: {is_store}");
        }
    }
}
