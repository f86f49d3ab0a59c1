//! A QP's controller, with what the engine measures for it and what it last answered.

use std::collections::VecDeque;
use std::time::Duration;

use arrayvec::ArrayVec;
use ferroce_transport::{Ack, Controller, Hop, MAX_HOPS};
use ferroce_wire::extension::{HopRecord, Report};

use super::pacer::Pacer;
use crate::{Settings, Time};

/// How many packets in flight are timed at once.
const TIMED: usize = 16;

/// A hop whose clock seems to have gone back by so many nanoseconds is in an old report, and has not wrapped.
const OVERTAKEN: std::ops::Range<u32> = 1..50_000_000;

pub(super) struct CcState {
    controller: Box<dyn Controller>,
    /// For the data that we send, and for the data that our READs ask for. Each direction has the whole rate.
    pub(super) pacer: Pacer,
    pub(super) read_pacer: Pacer,
    /// Whether responses come before requests when the pause ends. They take turns.
    pub(super) responses_next: bool,
    pub(super) window: u64,
    deadline: Time,
    /// Whether the deadline waits for an ACK. A software peer that is off its core sends no CNPs either, and a
    /// controller that ran on would take that for a free path.
    unanswered: bool,
    pub(super) hardware: bool,
    /// Payload bytes between `unacked` and `next`, and before `unacked`.
    pub(super) in_flight: u64,
    delivered: u64,
    /// PSNs that asked for an ACK, and when they left.
    timed: VecDeque<(u64, Time)>,
    /// Whether every ACK is to have a round trip, and the latest for those that cannot be timed.
    times_all: bool,
    last_rtt: Duration,
    /// The peer's last report, with the counts in its hops widened so that they do not wrap.
    marked: u32,
    hops: ArrayVec<Hop, MAX_HOPS>,
}

impl CcState {
    pub(super) fn new(controller: Box<dyn Controller>, settings: &Settings, now: Time) -> Self {
        let mut cc = Self {
            controller,
            pacer: Pacer::new(settings),
            read_pacer: Pacer::new(settings),
            responses_next: false,
            window: u64::MAX,
            deadline: Time::NEVER,
            unanswered: false,
            hardware: settings.hardware,
            in_flight: 0,
            delivered: 0,
            timed: VecDeque::with_capacity(TIMED),
            times_all: settings.transport.feedback().round_trips,
            last_rtt: settings.base_rtt,
            marked: 0,
            hops: ArrayVec::new(),
        };
        cc.tell(now, |_| ());
        cc
    }

    /// Gives the controller an event, and takes its answers.
    pub(super) fn tell(&mut self, now: Time, event: impl FnOnce(&mut dyn Controller)) {
        event(&mut *self.controller);
        self.window = self.controller.window();
        self.prepare(now);
        self.deadline = self.controller.deadline().max(now);
    }

    pub(super) fn rate(&self) -> f64 {
        self.controller.rate()
    }

    pub(super) fn deadline(&self) -> Time {
        self.controllers_deadline().min(self.pacer.deadline()).min(self.read_pacer.deadline())
    }

    fn controllers_deadline(&self) -> Time {
        if self.unanswered && self.in_flight > 0 { Time::NEVER } else { self.deadline }
    }

    pub(super) fn handle_timeout(&mut self, now: Time) {
        let due = self.controllers_deadline() <= now;
        self.unanswered |= due && !self.hardware;
        let asked_for = self.controller.deadline();
        self.tell(now, |controller| {
            if due {
                controller.on_deadline(now);
            }
        });
        // A deadline that was not moved on must not come due for ever.
        let is_spent = due && self.controller.deadline() <= asked_for;
        self.deadline = if is_spent { Time::NEVER } else { self.deadline.max(Time(now.0 + 1)) };
    }

    /// Brings the pacers up to date, before they are asked about a packet.
    pub(super) fn prepare(&mut self, now: Time) {
        let rate = self.controller.rate();
        self.pacer.set_rate(now, rate);
        self.read_pacer.set_rate(now, rate);
    }

    pub(super) fn on_sent(&mut self, now: Time, frame_bytes: u64) {
        self.pacer.charge(frame_bytes);
        self.tell(now, |controller| controller.on_sent(now, frame_bytes));
    }

    /// Times a new packet, unless that would crowd the samples into one part of the flight.
    pub(super) fn time(&mut self, now: Time, psn: u64, unacked: u64, asks_for_ack: bool) {
        let spacing = (psn - unacked) / (TIMED as u64 / 2);
        let has_room = || self.timed.len() < TIMED && self.timed.back().is_none_or(|&(last, _)| psn >= last + spacing);
        if self.times_all || asks_for_ack && has_room() {
            self.timed.push_back((psn, now));
        }
    }

    /// After a loss, the wait for an ACK says nothing about the path.
    pub(super) fn forget_times(&mut self) {
        self.timed.clear();
    }

    fn count_ack(&mut self, bytes: u64) -> Ack<'static> {
        (self.delivered, self.unanswered) = (self.delivered + bytes, false);
        let mut ack = Ack::default();
        (ack.bytes, ack.delivered, ack.in_flight) = (bytes, self.delivered, self.in_flight);
        ack
    }

    /// The multipath mode's [`on_ack`](Self::on_ack).
    pub(super) fn on_delivery(&mut self, now: Time, bytes: u64, rtt: Option<Duration>, is_marked: bool) {
        let mut ack = self.count_ack(bytes);
        self.last_rtt = rtt.unwrap_or(self.last_rtt);
        (ack.rtt, ack.marked) = (Some(self.last_rtt), if is_marked { bytes } else { 0 });
        self.tell(now, |controller| controller.on_ack(now, &ack));
    }

    pub(super) fn on_ack(&mut self, now: Time, unacked: u64, bytes: u64, report: Option<&Report<'_>>) {
        let mut ack = self.count_ack(bytes);
        while let Some(&(_, sent)) = self.timed.front().filter(|&&(psn, _)| psn < unacked) {
            ack.rtt = Some(now - sent);
            self.timed.pop_front();
        }
        if self.times_all {
            self.last_rtt = *ack.rtt.get_or_insert(self.last_rtt);
        }
        if let Some(report) = report {
            // A report that was overtaken counts backwards.
            ack.marked = u64::try_from(report.marked.wrapping_sub(self.marked) as i32).unwrap_or(0);
            self.marked = self.marked.wrapping_add(ack.marked as u32);
            let step_back =
                |(last, record): (&Hop, &HopRecord)| (last.time.0 as u32).wrapping_sub(u32::from_be_bytes(record.time));
            if !self.hops.iter().zip(report.hops).map(step_back).any(|nanos| OVERTAKEN.contains(&nanos)) {
                self.take_hops(report);
                ack.hops = &self.hops[..report.hops.len().min(MAX_HOPS)];
            }
        }
        self.controller.on_ack(now, &ack);
        self.tell(now, |_| ());
    }

    fn take_hops(&mut self, report: &Report<'_>) {
        let widen = |last: u64, low| last.wrapping_add(u32::from_be_bytes(low).wrapping_sub(last as u32).into());
        for (index, record) in report.hops.iter().take(MAX_HOPS).enumerate() {
            if index == self.hops.len() {
                self.hops.push(Hop::default());
            }
            let last = self.hops[index];
            let (queue, rate) = (u32::from_be_bytes(record.queue).into(), f32::from_be_bytes(record.rate).into());
            self.hops[index] =
                Hop::new(Time(widen(last.time.0, record.time)), queue, widen(last.sent, record.sent), rate);
        }
    }
}
