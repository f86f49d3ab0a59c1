//! Carries out the faults on a device's link. A packet that none of them strikes goes on as it came.

use std::collections::VecDeque;
use std::fmt;
use std::time::Instant;

use ferroce_engine::{Extent, Fault, Payload, Route};
use ferroce_provider::{QpHandle, Result};
use ferroce_wire::Headers;
use ferroce_wire::ethernet::overhead;

use super::Call;
use super::delay_queue::DelayQueue;
use super::flows::{Place, QpFlows, classify, is_final_cm_message};
use super::impairment::{FaultRng, Impairment};
use super::script::{Due, Script};
use super::throttle::Throttle;
use crate::config::Faults;
use crate::config::script::{Action, Class, Scripted};
use crate::findings::{self, Severity};
use crate::packet::{Sink, TxPacket};

/// How far a run of packets is looked ahead: one GSO batch.
const LONGEST_RUN: u32 = 64;
/// Older ones have been sent again by the connection manager, or given up.
const MOST_LOST_FINAL_MESSAGES: usize = 1024;

/// What the link cannot do by itself, and asks of the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NicAction {
    HoldPortDown(bool),
    /// That QP, or all.
    FailQp(Option<QpHandle>),
    MoveGid(u32),
    Reset,
    /// The rate limit or the delay queue has room again. Connection messages and pending ACKs get it before a stream.
    UseRoom,
}

/// The faults that outlast a packet or a call.
#[derive(Default)]
struct Events {
    nic_actions: VecDeque<NicAction>,
    is_port_down: bool,
    /// `None` if it stays down.
    port_returns: Option<Instant>,
}

impl Events {
    fn start(&mut self, action: Action, now: Instant, qp: Option<QpHandle>) {
        self.nic_actions.push_back(match action {
            Action::PortDown(time) => {
                let (end, earlier) = (time.map(|time| now + time), self.port_returns);
                self.port_returns = if self.is_port_down { end.zip(earlier).map(|(a, b)| a.max(b)) } else { end };
                self.is_port_down = true;
                NicAction::HoldPortDown(true)
            }
            Action::QpError => NicAction::FailQp(qp),
            Action::MoveGid(index) => NicAction::MoveGid(index),
            Action::Reset => NicAction::Reset,
            _ => return,
        });
    }
}

/// A port that is down.
struct Void;

impl Sink for Void {
    fn has_room(&self) -> bool {
        true
    }

    fn push(&mut self, _: &Route, _: TxPacket<'_>) -> Result<(), Fault> {
        Ok(())
    }
}

pub(crate) struct Injector {
    pub(crate) flows: QpFlows,
    /// The [final connection messages](is_final_cm_message) whose latest copy a random fault has taken, oldest first.
    pub(crate) lost_final_messages: VecDeque<(Route, Headers, Vec<u8>)>,
    rng: FaultRng,
    script: Script,
    delay_queue: DelayQueue,
    throttle: Option<Throttle>,
    events: Events,
    /// Whether the last packet went straight to the sink, so that the rest of its message can follow it as a run.
    can_run: bool,
    /// While a QP or the process sends its final packets, neither random faults nor the rate limit may stop them.
    is_parting: bool,
}

impl Injector {
    pub(crate) fn new(faults: &Faults, seed: u64, now: Instant) -> Self {
        Self {
            flows: QpFlows::default(),
            lost_final_messages: VecDeque::new(),
            rng: FaultRng::new(faults, seed),
            script: Script::new(&faults.script, now),
            delay_queue: DelayQueue::new(faults.delay),
            throttle: faults.rate.map(|rate| Throttle::new(rate, now)),
            events: Events::default(),
            can_run: false,
            is_parting: false,
        }
    }

    /// Comes before a QP is made or connected, so that its record needs no table to grow.
    pub(crate) fn make_room(&mut self) -> Result<()> {
        self.flows.make_room()
    }

    #[inline]
    pub(crate) fn has_room(&self) -> bool {
        self.is_parting || self.delay_queue.has_room() && self.throttle.as_ref().is_none_or(Throttle::is_open)
    }

    #[inline]
    pub(crate) fn is_port_down(&self) -> bool {
        self.events.is_port_down
    }

    /// The clock is read only if the packet is held or starts an event.
    pub(crate) fn send(
        &mut self,
        clock: impl Fn() -> Instant,
        route: &Route,
        tx_packet: TxPacket<'_>,
        sink: &mut impl Sink,
    ) -> Result<(), Fault> {
        let (headers, class) = (tx_packet.headers, classify(tx_packet.headers, tx_packet.payload));
        let sender = self.flows.sender(route, headers, class);
        let place = sender.place(headers, class);
        let mut impairment = if self.is_parting { Impairment::default() } else { self.rng.impairment(place) };
        let mut is_taken_by_chance = impairment.never_arrives();
        if self.script.counts_packets() {
            self.script.on_packet(class, place.is_repeat, |Due { scripted, is_first }| {
                if is_first {
                    let Headers { opcode, psn, dest_qp, .. } = headers;
                    announce(scripted, format_args!(" at the {opcode} with PSN {psn} for QP {dest_qp}"));
                }
                is_taken_by_chance &= !matches!(scripted.action, Action::Drop | Action::Corrupt);
                sender.is_doomed |= scripted.action == Action::QpError && sender.qp.is_some();
                impairment.is_lost |= scripted.action == Action::Drop;
                impairment.is_reordered |= scripted.action == Action::Reorder;
                impairment.is_duplicated |= scripted.action == Action::Duplicate;
                impairment.is_corrupted |= scripted.action == Action::Corrupt;
                self.events.start(scripted.action, clock(), sender.qp);
            });
        }
        impairment.is_lost |= sender.is_doomed || self.events.is_port_down;
        if matches!(class, Class::Ack | Class::Nak) {
            sender.lost_ack = is_taken_by_chance.then_some((*route, *headers));
        } else if let Payload::Bytes(mad) = tx_packet.payload
            && is_final_cm_message(class, mad)
        {
            self.lost_final_messages.retain(|(.., known)| known != mad);
            self.lost_final_messages.extend(is_taken_by_chance.then(|| (*route, *headers, mad.to_vec())));
            if self.lost_final_messages.len() > MOST_LOST_FINAL_MESSAGES {
                self.lost_final_messages.pop_front();
            }
        }
        if let Some(throttle) = &mut self.throttle {
            throttle.charge(
                1 + u32::from(impairment.is_duplicated && !impairment.is_lost),
                overhead(route.source, route.destination) + tx_packet.packet_len(),
            );
        }
        self.can_run = impairment.is_spared() && self.delay_queue.is_clear(place.flow);
        if self.can_run {
            sink.push(route, tx_packet)
        } else {
            self.mistreat(clock, place, impairment, route, tx_packet, sink)
        }
    }

    fn mistreat(
        &mut self,
        clock: impl Fn() -> Instant,
        place: Place,
        impairment: Impairment,
        route: &Route,
        mut tx_packet: TxPacket<'_>,
        sink: &mut impl Sink,
    ) -> Result<(), Fault> {
        if !impairment.is_spared() {
            let Headers { opcode, psn, dest_qp, .. } = tx_packet.headers;
            tracing::debug!(target: "ferroce::faults", %opcode, psn, dest_qp, place.is_repeat, ?impairment);
        }
        tx_packet.flip = impairment.is_corrupted.then(|| self.rng.bit(place, tx_packet.packet_len()));
        // Of two in a row, the second is the one that overtakes.
        let steps_aside = impairment.is_reordered && !self.delay_queue.has_stepped_aside(place.flow);
        let copies = if impairment.is_lost { 0 } else { 1 + u8::from(impairment.is_duplicated) };
        (0..copies).try_for_each(|_| match steps_aside {
            true => self.delay_queue.step_aside(clock(), place.flow, route, tx_packet),
            false => self.delay_queue.send(&clock, place.flow, route, tx_packet, sink),
        })
    }

    /// As [`Link::send_more`](ferroce_engine::Link::send_more). The run stops before the first packet that is struck.
    pub(crate) fn send_more(
        &mut self,
        route: &Route,
        headers: &Headers,
        memory: Extent,
        mtu: u32,
        sink: &mut impl Sink,
    ) -> u32 {
        if !self.can_run || self.script.counts_packets() {
            return 0;
        }
        let (class, frame_len) = (
            classify(headers, Payload::EMPTY),
            overhead(route.source, route.destination) + headers.packet_len(mtu as usize),
        );
        let flow = self.flows.sender(route, headers, class).flow(class);
        let room = self.throttle.as_ref().map_or(u32::MAX, |throttle| throttle.room(frame_len));
        let psns = |count| (1..=count).map(|step| headers.psn.wrapping_add(step));

        let mut ahead = *flow;
        let most = (memory.len / mtu).min(room).min(LONGEST_RUN);
        let spared =
            psns(most).take_while(|&psn| self.rng.impairment(ahead.advance(psn, 1)).is_spared()).count() as u32;
        let taken = if spared == 0 { 0 } else { sink.push_run(headers, Extent { len: spared * mtu, ..memory }, mtu) };
        psns(taken).for_each(|psn| _ = flow.advance(psn, 1));
        if let Some(throttle) = &mut self.throttle {
            throttle.charge(taken, frame_len);
        }
        taken
    }

    /// Whether [`release`](Self::release) can have anything to do.
    #[inline]
    pub(crate) fn is_timed(&self) -> bool {
        !self.delay_queue.is_empty()
            || self.throttle.is_some()
            || self.script.deadline().or(self.events.port_returns).is_some()
    }

    /// Does what is due, and returns when to call again.
    pub(crate) fn release(&mut self, now: Instant, sink: &mut impl Sink) -> Option<Instant> {
        self.can_run = false;
        let (had_room, returned) = (self.has_room(), self.events.port_returns.take_if(|due| *due <= now));
        if let Some(returned) = returned {
            self.delay_queue.release(returned, &mut Void);
            self.events.is_port_down = false;
            self.events.nic_actions.push_back(NicAction::HoldPortDown(false));
        }
        while let Some(scripted) = self.script.pop_due(now) {
            announce(&scripted, format_args!(""));
            self.events.start(scripted.action, now, None);
        }
        if self.events.is_port_down {
            self.delay_queue.release(now, &mut Void);
        } else if returned.is_none() {
            // The NIC hears of the port's return by an action, which ends with another call.
            self.delay_queue.release(now, sink);
        }
        let resumes = self.throttle.as_mut().and_then(|throttle| throttle.refill(now));
        if !had_room && self.has_room() {
            self.events.nic_actions.push_back(NicAction::UseRoom);
        }
        [self.delay_queue.deadline(), resumes, self.script.deadline(), self.events.port_returns]
            .into_iter()
            .flatten()
            .min()
    }

    pub(crate) fn holds_packets(&self) -> bool {
        !self.delay_queue.is_empty()
    }

    /// Counts a call, before it is carried out.
    pub(crate) fn on_call(&mut self, call: Call, qp: Option<QpHandle>) -> Result<()> {
        let mut outcome = Ok(());
        self.script.on_call(call, |Due { scripted, is_first }| match scripted.action {
            Action::Fail(errno) => outcome = Err(errno.because(format!("--fault {scripted} has made this call fail"))),
            action if is_first => {
                announce(scripted, format_args!(""));
                self.events.start(action, Instant::now(), qp);
            }
            _ => {}
        });
        outcome
    }

    #[inline]
    pub(crate) fn has_nic_action(&self) -> bool {
        !self.events.nic_actions.is_empty()
    }

    pub(crate) fn next_nic_action(&mut self) -> Option<NicAction> {
        self.events.nic_actions.pop_front()
    }

    /// Returns whether it was so before.
    pub(crate) fn set_parting(&mut self, is_parting: bool) -> bool {
        std::mem::replace(&mut self.is_parting, is_parting)
    }

    /// Gives up the packets that it holds at the next [`release`](Self::release), and holds no more.
    pub(crate) fn open_up(&mut self, now: Instant) {
        self.delay_queue.open_up(now);
    }
}

fn announce(scripted: &Scripted, place: fmt::Arguments<'_>) {
    let message = format!("--fault {scripted} strikes in process {}{place}", std::process::id());
    findings::report(Severity::Note, "fault", message);
}
