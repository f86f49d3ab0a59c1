//! Receiver credits.

use std::collections::VecDeque;
use std::time::Duration;

use crate::{Arrival, CongestionControl, Connection, Controller, Feedback, Grant, Receiver, Time};

/// Receiver credits, after Ultra Ethernet's RCCC: a receiver gives out its port's rate to its senders in turn.
///
/// That ends an incast within a round trip. In an oversubscribed network it also lowers the rate while packets come
/// marked or trimmed from further away, so the switch before it should not mark. It implies the multipath mode. The defaults are uet-htsim's.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Credit {
    /// The credit that a sender starts with and can hold, in bandwidth-delay products: 1.5.
    pub max_window: f64,
    /// The packets in one grant: 4.
    pub quantum: u32,
    /// The least part of the line's rate that it gives out. `None` is 0.9 over [`Connection::oversubscription`], or 1
    /// where there is none.
    pub min_share: Option<f64>,
    /// The share of marked packets above which the rate falls: 0.3.
    pub target_marks: f64,
    /// The strength of that cut: 0.5.
    pub beta: f64,
    /// The part of the line's rate that a rise adds. It doubles while nothing is marked: 0.01.
    pub additive_step: f64,
}

impl Default for Credit {
    fn default() -> Self {
        Self { max_window: 1.5, quantum: 4, min_share: None, target_marks: 0.3, beta: 0.5, additive_step: 0.01 }
    }
}

/// What a multipath packet takes on a link beyond its payload.
const OVERHEAD: f64 = 90.0;
/// A port that has been less busy than this did not do the trimming.
const SATURATED: f64 = 0.9;

impl CongestionControl for Credit {
    fn start(&self, _connection: &Connection) -> Box<dyn Controller> {
        struct Unlimited;
        impl Controller for Unlimited {}
        Box::new(Unlimited)
    }

    fn feedback(&self) -> Feedback {
        Feedback { cnp_interval: Duration::MAX, credits: true, ..Feedback::default() }
    }

    fn start_receiver(&self, connection: &Connection) -> Option<Box<dyn Receiver>> {
        let mtu = f64::from(connection.mtu);
        let least = if connection.oversubscription > 1.0 { 0.9 / connection.oversubscription } else { 1.0 };
        Some(Box::new(Scheduler {
            parameters: *self,
            max_credit: (self.max_window * connection.bdp()).max(mtu) as i64,
            quantum: i64::from(self.quantum.max(1)) * i64::from(connection.mtu),
            nanos_a_byte: 8e9 / connection.line_rate * (mtu + OVERHEAD) / mtu,
            base_rtt: connection.base_rtt,
            senders: Vec::new(),
            lines: Default::default(),
            next_grant: Time(0),
            share: Share { value: 1.0, least: self.min_share.unwrap_or(least), ..Share::default() },
        }))
    }
}

/// Senders with a backlog are served first. The others are refilled, so that their next message need not ask.
const BUSY: usize = 0;
const IDLE: usize = 1;

#[derive(Clone, Copy, Default)]
struct Sender {
    owed: i64,
    line: usize,
    /// Which lines it stands in. It leaves one that it no longer belongs to when its turn comes.
    is_listed: [bool; 2],
}

struct Scheduler {
    parameters: Credit,
    max_credit: i64,
    quantum: i64,
    nanos_a_byte: f64,
    base_rtt: Duration,
    senders: Vec<Sender>,
    lines: [VecDeque<usize>; 2],
    next_grant: Time,
    share: Share,
}

/// The part of the line's rate that is given out, and the marks that steer it.
#[derive(Default)]
struct Share {
    value: f64,
    least: f64,
    /// What has come since the last revision.
    bytes: u64,
    packets: u32,
    marked: u32,
    trimmed: u32,
    average: f64,
    rises: i32,
    revised: Time,
}

impl Share {
    fn revise(&mut self, parameters: &Credit, load: f64) {
        let [marked, packets, trimmed] = [&mut self.marked, &mut self.packets, &mut self.trimmed].map(std::mem::take);
        let trimmed_elsewhere =
            if load < SATURATED { f64::from(trimmed) / f64::from((packets + trimmed).max(1)) } else { 0.0 };
        self.average = (self.average + f64::from(marked) / f64::from(packets.max(1))) / 2.0;
        let excess = self.average - parameters.target_marks;
        if excess > 0.0 || trimmed_elsewhere > 0.0 {
            (self.value, self.rises) =
                ((self.value - trimmed_elsewhere) * (1.0 - excess.max(0.0) * parameters.beta), 0);
        } else {
            self.value += parameters.additive_step * if marked == 0 { 2f64.powi(self.rises) } else { 1.0 };
            self.rises = (self.rises + 1).min(32);
        }
        self.value = self.value.max(self.least).min(1.0);
    }
}

impl Scheduler {
    fn list(&mut self, index: usize) {
        let sender = &mut self.senders[index];
        if sender.owed > 0 && !std::mem::replace(&mut sender.is_listed[sender.line], true) {
            self.lines[sender.line].push_back(index);
        }
    }
}

impl Receiver for Scheduler {
    fn initial_credit(&self) -> u64 {
        self.max_credit as u64
    }

    fn on_arrival(&mut self, now: Time, arrival: &Arrival) {
        let period = now - self.share.revised;
        if period >= self.base_rtt * 3 / 2 {
            let load = std::mem::take(&mut self.share.bytes) as f64 * self.nanos_a_byte / period.as_nanos() as f64;
            self.share.revise(&self.parameters, load);
            self.share.revised = now;
        }
        self.share.trimmed += u32::from(arrival.is_trimmed);
        if arrival.bytes > 0 {
            self.share.bytes += arrival.bytes;
            self.share.packets += 1;
            self.share.marked += u32::from(arrival.is_marked);
        }

        // Time spent waiting for a late timer is made up for, but not time in which nobody wanted credit.
        if self.deadline() == Time::NEVER {
            self.next_grant = self.next_grant.max(now);
        }
        self.senders.resize(self.senders.len().max(arrival.sender + 1), Sender::default());
        let sender = &mut self.senders[arrival.sender];
        let (line, wanted) = match arrival.backlog as i64 {
            0 => (IDLE, self.max_credit),
            backlog => (BUSY, backlog.min(self.max_credit)),
        };
        (sender.line, sender.owed) = (line, wanted - arrival.credit);
        self.list(arrival.sender);
    }

    fn on_close(&mut self, sender: usize) {
        if let Some(sender) = self.senders.get_mut(sender) {
            sender.owed = 0;
        }
    }

    fn poll_grant(&mut self, now: Time) -> Option<Grant> {
        while now >= self.next_grant {
            let line = if self.lines[BUSY].is_empty() { IDLE } else { BUSY };
            let index = self.lines[line].pop_front()?;
            let sender = &mut self.senders[index];
            sender.is_listed[line] = false;
            if sender.line == line && sender.owed > 0 {
                let bytes = sender.owed.min(self.quantum);
                sender.owed -= bytes;
                self.list(index);
                let pause = bytes as f64 * self.nanos_a_byte / self.share.value;
                self.next_grant = self.next_grant + Duration::from_nanos(pause.round() as u64);
                return Some(Grant::new(index, bytes as u64));
            }
        }
        None
    }

    fn deadline(&self) -> Time {
        if self.lines.iter().all(VecDeque::is_empty) { Time::NEVER } else { self.next_grant }
    }
}
