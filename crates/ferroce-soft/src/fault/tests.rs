use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::time::{Duration, Instant};

use ferroce_engine::{Extent, Fault, Payload, Route};
use ferroce_provider::{AhAttr, GlobalRoute, Qp, QpAttr, QpCaps, QpHandle, QpState};
use ferroce_wire::{Extra, Headers, Kind, MAX_PACKET_LEN, Opcode, Position, Transport, cm, icrc};

use super::delay_queue::MOST_HELD;
use super::flows::Place;
use super::impairment::FaultRng;
use super::*;
use crate::Config;
use crate::packet::{Sink, TxPacket};

const HERE: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
pub(crate) const ROUTE: Route =
    Route { source: HERE, destination: HERE, ifindex: 0, traffic_class: 0, hop_limit: 0, source_port: 0 };
const ALL: &str = "loss=5%,reorder=5%,duplicate=5%,corrupt=5%";
const MTU: u32 = 256;
const WRITE: Opcode = Opcode::new(Transport::Rc, Kind::Write, Position::Middle, Extra::None).unwrap();
const READ_RESPONSE: Opcode = Opcode::new(Transport::Rc, Kind::ReadResponse, Position::Only, Extra::None).unwrap();
const PSN_MASK: u32 = 0xff_ffff;
pub(crate) const DREQ: u8 = 0x15;

/// A connection message whose fields are all zero.
pub(crate) fn blank_mad(attribute: u8) -> [u8; cm::MAD_LEN] {
    let mut mad = [0; _];
    mad[..4].copy_from_slice(&[1, 7, 2, 3]);
    mad[17] = attribute;
    mad
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Sent {
    qp: u32,
    psn: u32,
    flip: Option<u64>,
}

#[derive(Default)]
struct Wire {
    sent: Vec<Sent>,
    in_runs: u32,
    copied: u32,
}

impl Sink for Wire {
    fn has_room(&self) -> bool {
        true
    }

    fn push(&mut self, _: &Route, TxPacket { headers, payload, flip }: TxPacket<'_>) -> Result<(), Fault> {
        self.copied += u32::from(matches!(payload, Payload::Bytes(_)));
        self.sent.push(Sent { qp: headers.dest_qp, psn: headers.psn, flip });
        Ok(())
    }

    fn push_run(&mut self, headers: &Headers, memory: Extent, mtu: u32) -> u32 {
        assert_eq!(self.sent.last(), Some(&Sent { qp: headers.dest_qp, psn: headers.psn, flip: None }));
        // As a GSO batch that is nearly full would.
        let taken = (memory.len / mtu).min(50);
        self.sent.extend((1..=taken).map(|step| Sent { qp: headers.dest_qp, psn: headers.psn + step, flip: None }));
        self.in_runs += taken;
        taken
    }
}

struct Bench {
    injector: Injector,
    wire: Wire,
    now: Instant,
}

impl Bench {
    fn new(faults: &str, seed: u64) -> Self {
        ferroce_dma::guarded::install();
        let (mut config, now) = (Config::default(), Instant::now());
        config.set("fault", faults).unwrap();
        Self { injector: Injector::new(&config.fault, seed, now), wire: Wire::default(), now }
    }

    /// Makes a QP, and connects it to the QP with the number of its handle.
    fn connect(&mut self, peer: u32) {
        let handle = QpHandle(peer as usize);
        self.injector.flows.on_create(&Qp { handle, qp_num: peer + 1, caps: QpCaps::default() });
        let (mut attr, mut av, mut grh) = (QpAttr::to_state(QpState::Rtr), AhAttr::default(), GlobalRoute::default());
        grh.dgid = HERE.into();
        av.grh = Some(grh);
        (attr.av, attr.dest_qp_num) = (Some(av), Some(peer));
        self.injector.flows.on_modify(handle, &attr, attr.av.and_then(|av| av.grh).map(|grh| grh.dgid.to_ip()));
    }

    fn send(&mut self, opcode: Opcode, qp: u32, psn: u32) {
        static DATA: [u8; MTU as usize] = [0; _];
        let (headers, now) = (&Headers::new(opcode, qp, psn & PSN_MASK), self.now);
        let payload = Payload::Memory(&[Extent { addr: DATA.as_ptr() as u64, len: MTU }]);
        self.injector.send(|| now, &ROUTE, TxPacket { headers, payload, flip: None }, &mut self.wire).unwrap();
    }

    fn send_mad(&mut self, attribute: u8) {
        let (headers, now, mad) = (&Headers::new(Opcode::UD_SEND_ONLY, cm::QP, 0), self.now, blank_mad(attribute));
        let tx_packet = TxPacket { headers, payload: Payload::Bytes(&mad), flip: None };
        self.injector.send(|| now, &ROUTE, tx_packet, &mut self.wire).unwrap();
    }

    fn write(&mut self, psns: Range<u32>) -> &mut Self {
        psns.for_each(|psn| self.send(WRITE, 9, psn));
        self
    }

    /// As the engine sends a long message, for as long as there is room. Returns the next PSN.
    fn write_in_runs(&mut self, Range { start: mut psn, end }: Range<u32>) -> u32 {
        while psn < end && self.injector.has_room() {
            self.send(WRITE, 9, psn);
            let (headers, rest) = (Headers::new(WRITE, 9, psn), (end - psn - 1) * MTU);
            psn += 1 + self.injector.send_more(&ROUTE, &headers, Extent { addr: 0, len: rest }, MTU, &mut self.wire);
        }
        psn
    }

    /// Releases what is due, moves the clock on to the next time that something is, and tells whether there is one.
    fn step(&mut self) -> bool {
        self.injector.release(self.now, &mut self.wire).map(|due| self.now = due).is_some()
    }

    fn psns(&self) -> Vec<u32> {
        self.wire.sent.iter().map(|sent| sent.psn).collect()
    }

    fn nic_actions(&mut self) -> Vec<NicAction> {
        std::iter::from_fn(|| self.injector.next_nic_action()).collect()
    }
}

fn stream(faults: &str, count: u32) -> Vec<Sent> {
    std::mem::take(&mut Bench::new(faults, 1).write(0..count).wire.sent)
}

#[test]
fn each_fault_strikes_as_often_as_asked() {
    let about = |count: usize, expected: usize| assert!(count.abs_diff(expected) < expected / 5, "{count}");
    about(50_000 - stream("loss=0.5%", 50_000).len(), 250);
    about(stream("duplicate=5%", 10_000).windows(2).filter(|pair| pair[0] == pair[1]).count(), 500);
    about(stream("corrupt=5%", 10_000).iter().filter(|sent| sent.flip.is_some()).count(), 500);
    about(stream("reorder=5%", 10_000).windows(2).filter(|pair| pair[0].psn > pair[1].psn).count(), 500);
    assert_eq!(stream("loss=100%", 100), []);
}

#[test]
fn a_seed_picks_the_same_packets_whatever_the_numbers_and_the_timing() {
    let run = |seed, qp: u32, first_psn: u32, is_disturbed: bool| {
        let mut bench = Bench::new("loss=5%,duplicate=5%,corrupt=5%", seed);
        (0..2).for_each(|other| bench.connect(qp + other));
        let mut firsts = Vec::new();
        for position in 0..500 {
            if is_disturbed {
                bench.send(WRITE, qp + 1, position);
                bench.send(Opcode::RC_ACKNOWLEDGE, qp, position);
                (0..position % 3).for_each(|back| bench.send(WRITE, qp, first_psn + position - 1 - back));
            }
            bench.wire.sent.clear();
            bench.send(WRITE, qp, first_psn + position);
            firsts.extend(bench.wire.sent.iter().map(|sent| (position, sent.flip)));
        }
        firsts
    };
    assert_eq!(run(7, 100, 5, false), run(7, 5000, PSN_MASK - 200, true));
    assert_ne!(run(7, 100, 5, false), run(8, 100, 5, false));
}

/// Users keep seeds in their tests and bug reports.
#[test]
fn a_seed_means_the_same_in_every_release() {
    let mut bench = Bench::new("loss=5%", 7);
    bench.connect(9);
    let sent = bench.write(0..100).psns();
    assert_eq!((0..100).filter(|psn| !sent.contains(psn)).collect::<Vec<_>>(), [27, 52, 62, 73]);
}

#[test]
fn a_lost_packet_gets_a_new_chance_each_time() {
    let mut bench = Bench::new("loss=50%", 1);
    (0..1000).for_each(|_| _ = bench.write(0..1));
    assert!((400..600).contains(&bench.psns().len()));
}

#[test]
fn spared_packets_go_uncopied_in_runs_and_meet_the_same_fate() {
    for (faults, least_in_runs, most_copied) in [("loss=1%", 9500, 0), (ALL, 5000, 600)] {
        let mut bench = Bench::new(faults, 1);
        bench.write_in_runs(0..10_000);
        let Wire { sent, in_runs, copied } = bench.wire;
        assert!(
            sent == stream(faults, 10_000) && in_runs >= least_in_runs && copied <= most_copied,
            "{in_runs} {copied}"
        );
    }
}

#[test]
fn the_icrc_catches_every_bit_that_is_flipped() {
    let ends = ["192.0.2.1:4791", "192.0.2.2:4791"].map(|end| end.parse::<SocketAddr>().unwrap());
    let (flow, rng) = (icrc::PseudoHeader::new(ends[0], ends[1]), FaultRng::new(&Config::default().fault, 1));
    let drawn = |position| rng.bit(Place { flow: 0, position, is_repeat: false }, 20) / 8;
    let bytes: std::collections::BTreeSet<_> = (0..1000).map(drawn).collect();
    assert!(bytes.into_iter().eq((0..20).filter(|&byte| byte != 4)));

    // A receiver solves for the IPv4 ID. Whether a bit can pass for another ID depends only on its distance from it.
    let mut packet = vec![0; MAX_PACKET_LEN];
    flow.seal(0, &mut packet);
    for bit in (0..8 * MAX_PACKET_LEN).filter(|bit| bit / 8 != 4) {
        packet[bit / 8] ^= 1 << (bit % 8);
        assert_eq!(flow.verify(&packet), None, "bit {bit}");
        packet[bit / 8] ^= 1 << (bit % 8);
    }
}

#[test]
fn held_packets_leave_in_order_when_due() {
    let mut bench = Bench::new("delay=2ms,reorder=100%", 1);
    let (start, mut steps) = (bench.write(0..3).now, Vec::new());
    while bench.step() {
        steps.push((bench.psns().len(), (bench.now - start).as_millis()));
    }
    assert_eq!((steps, bench.psns()), (vec![(0, 1), (0, 2), (2, 3)], vec![1, 0, 2]));
}

#[test]
fn a_long_delay_holds_the_engine_back_instead_of_growing() {
    let mut bench = Bench::new("delay=10s", 1);
    assert_eq!(bench.write_in_runs(0..100_000), MOST_HELD as u32);
    bench.injector.open_up(bench.now);
    assert!(!bench.step() && bench.psns().into_iter().eq(0..MOST_HELD as u32));
}

#[test]
fn the_rate_limit_counts_whole_frames_and_loses_none() {
    const FRAME_BITS: u32 = 8 * (42 + 12 + MTU + 4);
    for (rate, bits_per_second) in [("100kbps", 1e5), ("100Mbps", 1e8)] {
        let mut bench = Bench::new(&format!("rate={rate}"), 1);
        // Time without traffic is not saved up.
        bench.now += Duration::from_secs(60);
        let (start, mut psn) = (bench.now, 0);
        while psn < 100_000 {
            bench.injector.release(bench.now, &mut bench.wire);
            psn = bench.write_in_runs(psn..100_000);
            bench.step();
            // The timer is late.
            bench.now += Duration::from_millis(5);
        }
        let share = f64::from(psn * FRAME_BITS) / (bench.now - start).as_secs_f64() / bits_per_second;
        assert!((0.99..1.01).contains(&share) && bench.psns().len() == 100_000, "{rate}: {share}");
    }
}

#[test]
fn a_script_counts_first_transmissions_of_its_class() {
    let mut bench = Bench::new("drop@write:2-3,duplicate@write:4,reorder@write:5,corrupt@read-response:1", 1);
    bench.write(10..12).write(10..12).send(Opcode::RC_ACKNOWLEDGE, 9, 0);
    bench.write(12..17).send(READ_RESPONSE, 9, 99);
    assert_eq!(bench.psns(), [10, 10, 11, 0, 13, 13, 15, 14, 16, 99]);
    assert!(bench.wire.sent.iter().all(|sent| sent.flip.is_some() == (sent.psn == 99)));
    assert_eq!(Bench::new("drop@packet:3-", 1).write(0..2).write(1..4).write(0..4).psns(), [0, 1, 1]);
}

#[test]
fn a_doomed_qp_sends_no_more_and_the_others_do() {
    let mut bench = Bench::new("qp-error@write:3", 1);
    [9, 20].into_iter().for_each(|peer| bench.connect(peer));
    bench.write(0..5).send(WRITE, 20, 77);
    assert_eq!((bench.psns(), bench.nic_actions()), (vec![0, 1, 77], vec![NicAction::FailQp(Some(QpHandle(9)))]));
}

#[test]
fn outages_that_overlap_end_with_the_last() {
    let mut bench = Bench::new("port-down=1ms@3ms,port-down=200ms@write:2,move-gid=3@1s", 1);
    let (start, mut story) = (bench.write(0..3).now, Vec::new());
    loop {
        let (time, goes_on) = ((bench.now - start).as_millis() as u32, bench.step());
        story.extend(bench.write(time + 3..time + 4).nic_actions().into_iter().map(|nic_action| (time, nic_action)));
        if !goes_on {
            break;
        }
    }
    let [down, up] = [true, false].map(NicAction::HoldPortDown);
    assert_eq!(story, [(0, down), (3, down), (200, up), (1000, NicAction::MoveGid(3))]);
    assert_eq!(bench.psns(), [0, 203, 1003]);
}

#[test]
fn a_pause_saves_up_two_milliseconds_and_a_duplicate_is_paid_for() {
    // A frame takes 10 us.
    for faults in ["rate=251.2Mbps", "rate=251.2Mbps,duplicate=100%"] {
        let (mut bench, mut psn) = (Bench::new(faults, 1), 0);
        bench.now += Duration::from_millis(15);
        // The engine sends before the link is flushed.
        for _ in 0..3 {
            psn = bench.write_in_runs(psn..100_000);
            bench.injector.release(bench.now, &mut bench.wire);
        }
        assert!((200..=202).contains(&bench.psns().len()), "{faults}: {}", bench.psns().len());
    }
}

#[test]
fn the_device_hears_first_of_new_room() {
    for faults in ["rate=1Mbps", "delay=1s"] {
        let mut bench = Bench::new(faults, 1);
        bench.write_in_runs(0..100_000);
        assert!(bench.step() && bench.nic_actions().is_empty());
        bench.step();
        assert_eq!(bench.nic_actions(), [NicAction::UseRoom], "{faults}");
    }
}

#[test]
fn held_packets_that_fall_due_in_an_outage_are_lost() {
    let mut bench = Bench::new("delay=10ms,port-down=4ms@11ms", 1);
    for psn in 0..4 {
        bench.write(psn..psn + 1).now += Duration::from_millis(2);
    }
    while bench.step() {}
    assert_eq!(bench.psns(), [0, 3]);
}

#[test]
fn what_chance_alone_has_taken_is_kept_for_the_end() {
    let keeps_ack = |faults| {
        let mut bench = Bench::new(faults, 1);
        bench.connect(9);
        bench.send(Opcode::RC_ACKNOWLEDGE, 9, 0);
        bench.write(0..1).injector.flows.sender_of(QpHandle(9)).unwrap().lost_ack.is_some()
    };
    let scripts = ["loss=100%,drop@write:1", "loss=100%,duplicate@ack:1", "loss=100%,drop@ack:1"];
    assert_eq!(scripts.map(keeps_ack), [true, true, false]);

    let [rej, rtu, dreq, drep, sidr_rep] = [0x12, 0x14, DREQ, 0x16, 0x18];
    let mut bench = Bench::new("loss=100%,drop@cm-dreq:2", 1);
    [rtu, rej, dreq, drep, rej, dreq, sidr_rep].into_iter().for_each(|attribute| bench.send_mad(attribute));
    let kept: Vec<_> = bench.injector.lost_final_messages.iter().map(|(.., mad)| mad[17]).collect();
    assert_eq!(kept, [rtu, drep, rej, sidr_rep]);
}

#[test]
fn a_flow_that_was_silent_for_millions_of_psns_goes_on() {
    let ack = Opcode::RC_ACKNOWLEDGE;
    for (rare, common, faults) in [(READ_RESPONSE, ack, "drop@read-response:2"), (ack, READ_RESPONSE, "drop@ack:2")] {
        for silence in [9 << 20, 15 << 20, 25 << 20] {
            let mut bench = Bench::new(faults, 1);
            bench.send(rare, 9, 0);
            (1..silence).step_by(1 << 16).for_each(|psn| bench.send(common, 9, psn));
            bench.wire.sent.clear();
            (0..2).for_each(|_| bench.send(rare, 9, silence));
            assert_eq!(bench.psns().len(), 1, "{faults} after {silence}");
        }
    }
}
