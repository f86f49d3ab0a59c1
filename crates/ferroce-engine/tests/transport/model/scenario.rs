//! What the model draws at random.

use std::collections::HashMap;
use std::time::Duration;

use ferroce_engine::Settings;
use ferroce_provider::QpType;
use ferroce_transport::{Bitmap, Credit, Dcqcn, Hpcc, Irn, Nscc, Oblivious, Reps, Swift, Timely, Transport};
use ferroce_wire::extension::Offer;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use rand::rngs::StdRng;
use rand::{Rng as _, SeedableRng};

use crate::fixture::*;

const LONGEST: usize = 9000;
const MOST_ACTIONS: usize = 30;

/// On lanes: more than two pieces, and than a block. Memory has room for fewer of those.
const LONGEST_ON_LANES: usize = 72_000;
const MOST_LONG_ACTIONS: usize = 3;

#[derive(Clone, Debug)]
pub(super) struct Scenario {
    pub setup: Setup,
    /// One connection, or pair of UD QPs, for each.
    pub connections: Vec<QpType>,
    /// How many receives a queue is filled up to, now and then.
    pub stock: usize,
    /// The longest message, and how many receives for such both sides may have posted in all.
    pub longest: usize,
    pub most_receives: usize,
    pub faults: Faults,
    pub actions: Vec<Action>,
}

#[derive(Clone, Debug)]
pub(super) struct Action {
    pub connection: Index,
    pub side: usize,
    pub work: Work,
    pub len: usize,
    /// Where the buffer is split in two SGEs, if it is.
    pub cut: Option<Index>,
    pub flags: SendFlags,
    /// How long the network runs before the next action.
    pub pause: Duration,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Work {
    Send,
    SendWithImm,
    Write,
    WriteWithImm,
    Read,
    FetchAdd,
    CompareSwap {
        matches: bool,
    },
    AtomicWrite,
    /// The READ must see the WRITE.
    WriteThenRead,
    /// The READ must not see the fenced WRITE.
    ReadThenWrite,
    /// The peer binds a window; we write it, read it and invalidate it.
    Window,
    /// The QP spends the pause in SQD.
    Drain,
}

/// Percentages.
#[derive(Clone, Copy, Debug)]
pub(super) struct Faults {
    pub loss: u32,
    pub duplicate: u32,
    pub reorder: u32,
    /// After so many packets a link fails for good, and with it one path in four.
    pub failure: Option<u32>,
    seed: u64,
}

impl Faults {
    /// A packet is lost or delayed at most twice, so that no correct engine can run out of retries.
    pub(super) fn fate(self) -> impl FnMut(&Datagram) -> Vec<Duration> {
        let (mut random, mut harmed) = (StdRng::seed_from_u64(self.seed), HashMap::new());
        let mut packets = 0;
        move |datagram| {
            packets += 1;
            let headers = datagram.packet().headers;
            // A connection with one path would not survive.
            let is_sprayed = headers.opcode.is_multipath() || Offer::parse(&headers) == Some(Offer::MULTIPATH);
            if self.failure.is_some_and(|after| packets > after) && is_sprayed && datagram.route.source_port % 4 == 1 {
                return Vec::new();
            }
            let answers =
                matches!(headers.opcode.kind(), Kind::Acknowledge | Kind::AtomicAcknowledge | Kind::ReadResponse);
            let harm: &mut u8 = harmed.entry((headers.dest_qp, headers.psn, answers)).or_default();
            // From a few places in the queue to beyond the ACK timeout.
            let late = LATENCY + Duration::from_micros(1 << random.random_range(0..18));
            let mut happens = |percent| random.random_ratio(percent, 100);
            let mut delays = match () {
                () if *harm < 2 && happens(self.loss) => vec![],
                () if *harm < 2 && happens(self.reorder) => vec![late],
                () => vec![LATENCY],
            };
            *harm += u8::from(delays != [LATENCY]);
            delays.extend(happens(self.duplicate).then_some(late));
            delays
        }
    }
}

/// Half are the default.
fn transports() -> impl Strategy<Value = fn(&mut Settings)> {
    fn irn() -> Transport {
        Transport::default().with_loss_recovery(Irn::default())
    }
    let chosen: Vec<fn(&mut Settings)> = vec![
        |settings| settings.transport = irn(),
        |settings| {
            let mut narrow = Irn::default();
            narrow.max_in_flight = 2 + u32::from(settings.slot) * 3;
            settings.transport = Transport::default().with_loss_recovery(narrow);
        },
        // Only one end has chosen it.
        |settings| settings.transport = if settings.slot == 1 { irn() } else { Transport::default() },
        |settings| (settings.transport, settings.line_rate) = (irn().with_congestion_control(Hpcc::default()), 1e9),
        |settings| {
            (settings.transport, settings.line_rate) =
                (Transport::default().with_congestion_control(Timely::default()), 1e9);
        },
        |settings| {
            (settings.transport, settings.line_rate) = (irn().with_congestion_control(Dcqcn::default()), 10e9);
            (settings.hardware, settings.peers_agree, settings.ack_every) = (true, true, Some(3));
        },
    ];
    prop_oneof![Just(RC.tune), select(chosen)]
}

fn setups() -> impl Strategy<Value = Setup> {
    let mtu = select(vec![Mtu::Mtu256, Mtu::Mtu512, Mtu::Mtu1024, Mtu::Mtu2048, Mtu::Mtu4096]);
    let psn = prop_oneof![0xff_ff80..=0xff_ffff_u32, 0..=0xff_ffff_u32];
    let window = select(vec![None, Some(4000), Some(20_000), Some(200_000)]);
    let link_room = select(vec![usize::MAX, 1, 5]);
    (mtu, psn, select(vec![1, 2, 16]), window, link_room, 1..14_u8, any::<[bool; 2]>(), transports()).prop_map(
        |(mtu, psn, depth, window, link_room, min_rnr_timer, [srq, textbook], tune)| Setup {
            max_rd_atomic: depth,
            max_dest_rd_atomic: depth,
            mtu,
            psn,
            window,
            link_room,
            min_rnr_timer,
            srq,
            textbook,
            tune,
            ..RC
        },
    )
}

fn actions(longest: usize) -> impl Strategy<Value = Action> {
    let work = select(vec![
        Work::Send,
        Work::SendWithImm,
        Work::Write,
        Work::WriteWithImm,
        Work::Read,
        Work::FetchAdd,
        Work::CompareSwap { matches: true },
        Work::CompareSwap { matches: false },
        Work::AtomicWrite,
        Work::WriteThenRead,
        Work::ReadThenWrite,
        Work::Window,
        Work::Drain,
    ]);
    let edges = [32, 33, 96, 256, 512, 1024, 4096, 8192, 32_768, 32_769, 65_536];
    let len =
        prop_oneof![0..=16_usize, select(Vec::from_iter(edges.into_iter().filter(|&len| len <= longest))), 0..=longest];
    let flags = any::<u32>().prop_map(SendFlags::from_bits_truncate);
    let pause = select(vec![0, 0, 0, 0, 1, 5, 12, 500]).prop_map(Duration::from_micros);
    (any::<Index>(), A..=B, work, len, any::<Option<Index>>(), flags, pause).prop_map(
        |(connection, side, work, len, cut, flags, pause)| Action { connection, side, work, len, cut, flags, pause },
    )
}

fn scenarios(longest: usize, most_actions: usize, most_receives: usize) -> impl Strategy<Value = Scenario> {
    let connections = vec(select(vec![QpType::Rc, QpType::Rc, QpType::Rc, QpType::Uc, QpType::Ud]), 1..=3);
    let percent = || select(vec![0, 0, 3, 20]);
    let faults = (percent(), percent(), percent(), any::<u64>().no_shrink())
        .prop_map(|(loss, duplicate, reorder, seed)| Faults { loss, duplicate, reorder, failure: None, seed });
    (setups(), connections, select(vec![MOST_ACTIONS, 1, 3]), faults, vec(actions(longest), 1..=most_actions)).prop_map(
        move |(setup, connections, stock, faults, actions)| Scenario {
            setup,
            connections,
            stock,
            longest,
            most_receives,
            faults,
            actions,
        },
    )
}

pub(super) fn with_packets() -> impl Strategy<Value = Scenario> {
    scenarios(LONGEST, MOST_ACTIONS, 2 * MOST_ACTIONS)
}

pub(super) fn with_multipath() -> impl Strategy<Value = Scenario> {
    fn reps() -> Transport {
        Transport::default().with_multipath(Reps::default())
    }
    fn slow(settings: &mut Settings, transport: Transport) {
        (settings.transport, settings.line_rate, settings.base_rtt) = (transport, 2e9, 2 * LATENCY);
    }
    let chosen: Vec<fn(&mut Settings)> = vec![
        |settings| settings.transport = reps(),
        |settings| slow(settings, Transport::default().with_multipath(Oblivious::default()).with_paths(8)),
        |settings| slow(settings, reps().with_congestion_control(Nscc::default())),
        |settings| slow(settings, reps().with_congestion_control(Credit::default())),
        |settings| slow(settings, reps().with_congestion_control(Swift::default()).with_loss_recovery(Irn::default())),
        // Only one end gives credit.
        |settings| match settings.slot {
            1 => slow(settings, reps().with_congestion_control(Credit::default())),
            _ => slow(settings, reps()),
        },
        |settings| {
            slow(
                settings,
                Transport::default().with_multipath(Bitmap::default()).with_congestion_control(Nscc::default()),
            );
            (settings.hardware, settings.peers_agree, settings.ack_every) = (true, true, Some(1));
            settings.connects_once = true;
        },
        // Only one end has chosen it.
        |settings| settings.transport = if settings.slot == 1 { reps() } else { Transport::default() },
    ];
    (with_packets(), select(chosen), any::<Option<u8>>()).prop_map(|(scenario, tune, failure)| Scenario {
        setup: Setup { tune, ..scenario.setup },
        faults: Faults { failure: failure.map(|after| u32::from(after) / 4), ..scenario.faults },
        ..scenario
    })
}

pub(crate) fn servings() -> impl Strategy<Value = Serving> {
    (select(vec![0, 10, 60, 100]), select(vec![0, 30, 80]), any::<bool>(), any::<u64>().no_shrink())
        .prop_map(|(polling, laziness, posts_short, seed)| Serving { polling, laziness, posts_short, seed })
}

fn on_lanes(scenario: Scenario, serving: Serving) -> Scenario {
    Scenario {
        setup: Setup { lanes: Some(serving), tune: RC.tune, ..scenario.setup },
        faults: Faults { loss: 0, duplicate: 0, reorder: 0, failure: None, seed: 0 },
        ..scenario
    }
}

pub(super) fn with_lanes() -> impl Strategy<Value = Scenario> {
    (prop_oneof![with_packets(), scenarios(LONGEST_ON_LANES, MOST_LONG_ACTIONS, 8)], servings())
        .prop_map(|(scenario, serving)| on_lanes(scenario, serving))
}

/// Mostly small SENDs and WRITEs between pollers, with a few other requests among them.
pub(super) fn with_short_requests() -> impl Strategy<Value = Scenario> {
    let work = select(vec![Work::Send, Work::SendWithImm, Work::Write, Work::WriteWithImm]);
    let short = (actions(256), work).prop_map(|(action, work)| Action {
        work,
        cut: None,
        flags: action.flags - SendFlags::FENCE,
        ..action
    });
    let actions = vec(prop_oneof![6 => short, 1 => actions(LONGEST)], MOST_ACTIONS / 2..=MOST_ACTIONS);
    (with_packets(), actions, servings()).prop_map(|(scenario, actions, serving)| {
        let serving = Serving { polling: serving.polling.max(60), posts_short: true, ..serving };
        on_lanes(Scenario { connections: vec![QpType::Rc], actions, ..scenario }, serving)
    })
}
