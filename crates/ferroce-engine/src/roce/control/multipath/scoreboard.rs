//! The packets that the peer has not acknowledged, and which of them are lost.
//!
//! Paths overtake each other, so a gap means nothing. A packet is lost if it was trimmed, or if it is overdue while
//! one that left no earlier has arrived. If none has, the peer may only be slow, so a single packet is sent again.

use std::collections::VecDeque;
use std::time::Duration;

use ferroce_wire::multipath::{Arrival, Sack, TRANSMISSIONS, WINDOW};
use ferroce_wire::{Opcode, Syndrome};

use crate::{Settings, Time, psn};

/// The least timeout, in base round trips: room for a full queue at each hop.
const LEAST_ROUND_TRIPS: u32 = 8;
/// On real sockets a timer is no more exact than this.
const LEAST_SOFT_TIMEOUT: Duration = Duration::from_millis(1);
/// The longest round trip seen fades by this part at each later one.
const PEAK_DECAY: u64 = 256;
/// After so many silences in a row, only the peer or the QP's own timeout revives the stream.
const MOST_SILENCES: u8 = 32;
/// A packet is tried at least so often within the QP's own timeout, as several paths in a row may have failed.
const TRIES: u64 = 4;
/// Stands for the QP's `timeout` while that is unset or endless: 67 ms.
const USUAL_EXPONENT: u8 = 14;

/// What it takes to build a packet again. Its payload stays in the program's memory.
#[derive(Clone, Copy)]
pub(super) enum Content {
    Request {
        index: u64,
        psn: u64,
    },
    /// A response or a NAK. `word` is the address of its data, or an atomic's result.
    Reply {
        opcode: Opcode,
        psn: u32,
        syndrome: Syndrome,
        msn: u32,
        rkey: u32,
        word: u64,
    },
    /// A packet that only takes its number, and draws a SACK.
    Empty,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    InFlight,
    Lost,
    Delivered,
}

#[derive(Clone, Copy)]
pub(super) struct Record {
    pub(super) content: Content,
    pub(super) len: u16,
    pub(super) path: u16,
    /// 0 while an offer has gone in its place.
    pub(super) transmissions: u32,
    sent: Time,
    state: State,
}

/// What an arrival has shown of a packet's latest transmission.
pub(super) struct News {
    /// The payload that is newly known to be delivered.
    pub(super) bytes: u64,
    /// Its path and round trip, unless it had been given up or sent again.
    pub(super) trip: Option<(u16, Duration)>,
}

pub(super) struct Scoreboard {
    /// From the first packet that the peer lacks, whose number is `first`.
    records: VecDeque<Record>,
    first: u64,
    /// The numbers to send again. Those that have arrived after all are passed over.
    queue: VecDeque<u64>,
    pub(super) in_flight: Tally,
    pub(super) lost: Tally,
    /// When to look for lost packets. It may be early.
    pub(super) deadline: Time,

    /// The departure of the latest packet that has arrived.
    answered: Option<Time>,
    silences: u8,
    last_silence: Time,
    least_timeout: u64,
    longest_timeout: u64,
    peak_rtt: u64,
    /// The number, transmission and departure of some packets given up. One that arrives teaches a longer timeout.
    given_up: [(u32, u8, Time); 8],
    /// The SACK that should come next, and whether one has been missed since a bitmap was read.
    serial: u16,
    has_missed: bool,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub(super) packets: u32,
    pub(super) bytes: u64,
}

impl Tally {
    fn add(&mut self, len: u16) {
        (self.packets, self.bytes) = (self.packets + 1, self.bytes + u64::from(len));
    }

    fn remove(&mut self, len: u16) {
        (self.packets, self.bytes) = (self.packets - 1, self.bytes - u64::from(len));
    }
}

impl Scoreboard {
    /// Until the peer has answered, `first` only serves to recognise its answer.
    pub(super) fn new(settings: &Settings, first: u32) -> Self {
        let least = if settings.hardware { Duration::from_nanos(1) } else { LEAST_SOFT_TIMEOUT };
        Self {
            records: VecDeque::new(),
            first: first.into(),
            queue: VecDeque::new(),
            in_flight: Tally::default(),
            lost: Tally::default(),
            deadline: Time::NEVER,
            answered: None,
            silences: 0,
            last_silence: Time(0),
            least_timeout: (LEAST_ROUND_TRIPS * settings.base_rtt).max(least).as_nanos() as u64,
            longest_timeout: 0,
            peak_rtt: 0,
            given_up: [(u32::MAX, 0, Time(0)); 8],
            serial: 0,
            has_missed: false,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.records.len()
    }

    pub(super) fn next_number(&self) -> u64 {
        self.first + self.records.len() as u64
    }

    pub(super) fn follow_qp_timeout(&mut self, exponent: Option<u8>) {
        self.longest_timeout = (4096 << exponent.filter(|&exponent| exponent != 0).unwrap_or(USUAL_EXPONENT)) / TRIES;
    }

    /// The wait for a packet's SACK, doubled so many times.
    pub(super) fn timeout(&self, doublings: u8) -> Duration {
        let timeout = self.least_timeout.max(2 * self.peak_rtt).saturating_mul(1 << doublings);
        Duration::from_nanos(timeout.min(self.longest_timeout).max(self.least_timeout))
    }

    /// Forgets every packet, and keeps the numbering.
    pub(super) fn clear(&mut self) {
        self.first = self.next_number();
        self.records.clear();
        self.queue.clear();
        (self.in_flight, self.lost, self.deadline) = (Tally::default(), Tally::default(), Time::NEVER);
    }

    /// Notes a new packet, or one that [`take_lost`](Self::take_lost) gave.
    pub(super) fn on_sent(
        &mut self,
        now: Time,
        number: u64,
        content: Content,
        len: u16,
        path: u16,
        transmissions: u32,
    ) {
        let record = Record { content, len, path, transmissions, sent: now, state: State::InFlight };
        match self.records.get_mut((number - self.first) as usize) {
            Some(old) => *old = record,
            None => self.records.push_back(record),
        }
        self.in_flight.add(len);
        self.deadline = self.deadline.min(now + self.timeout(0));
    }

    /// The next packet to send again. The caller must do so.
    pub(super) fn take_lost(&mut self) -> Option<(u64, Record)> {
        loop {
            let number = self.queue.pop_front()?;
            let record = number.checked_sub(self.first).and_then(|index| self.records.get(index as usize));
            if let Some(&record) = record.filter(|record| record.state == State::Lost) {
                self.lost.remove(record.len);
                return Some((number, record));
            }
        }
    }

    fn lose(&mut self, index: usize) {
        let record = &mut self.records[index];
        record.state = State::Lost;
        self.in_flight.remove(record.len);
        self.lost.add(record.len);
        self.queue.push_back(self.first + index as u64);
    }

    /// Returns the payload that was not yet known to be delivered.
    fn deliver(&mut self, index: usize) -> u64 {
        let record = &mut self.records[index];
        match std::mem::replace(&mut record.state, State::Delivered) {
            State::InFlight => self.in_flight.remove(record.len),
            State::Lost => self.lost.remove(record.len),
            State::Delivered => return 0,
        }
        record.len.into()
    }

    /// What an offer carries, and its answer repeats.
    pub(super) fn nonce(&self) -> u32 {
        psn::on_wire(self.first)
    }

    /// The peer expects `first`, so the packets that waited behind the offer may go.
    pub(super) fn release_withheld(&mut self, first: u32) {
        self.first = first.into();
        self.queue.clear();
        self.queue.extend(self.first..self.first + self.records.len() as u64);
        self.records.iter_mut().for_each(|record| record.state = State::Lost);
        let in_flight = std::mem::take(&mut self.in_flight);
        (self.lost.packets, self.lost.bytes) =
            (self.lost.packets + in_flight.packets, self.lost.bytes + in_flight.bytes);
    }

    /// Whether a SACK can be of this connection, and recent enough to matter.
    pub(super) fn is_near(&self, sack: &Sack<'_>) -> bool {
        (-(WINDOW as i32)..=self.records.len() as i32).contains(&psn::distance(psn::on_wire(self.first), sack.expected))
    }

    /// The peer is there. After a silence, what it has left unanswered can now be judged.
    pub(super) fn on_heard(&mut self, now: Time) {
        if std::mem::take(&mut self.silences) > 0 {
            self.deadline = now;
        }
    }

    fn index_of(&self, number: u32) -> Option<usize> {
        usize::try_from(psn::distance(psn::on_wire(self.first), number)).ok()
    }

    fn sample(&mut self, sent: Time, now: Time) {
        self.answered = self.answered.max(Some(sent));
        self.peak_rtt = (self.peak_rtt - self.peak_rtt / PEAK_DECAY).max(now.0.saturating_sub(sent.0));
    }

    pub(super) fn on_arrival(&mut self, now: Time, arrival: Arrival) -> News {
        let index = self.index_of(arrival.number()).filter(|&index| index < self.records.len());
        let latest = index.map(|index| &self.records[index]).filter(|record| {
            record.state == State::InFlight && record.transmissions as u8 % TRANSMISSIONS == arrival.transmission()
        });
        let latest = latest.map(|record| (record.path, record.sent));
        if let Some((_, sent)) = latest {
            self.sample(sent, now);
        } else if let given_up = &mut self.given_up[arrival.number() as usize % 8]
            && (given_up.0, given_up.1) == (arrival.number(), arrival.transmission())
        {
            let sent = std::mem::replace(given_up, (u32::MAX, 0, now)).2;
            self.sample(sent, now);
        }
        let mut bytes = 0;
        match index {
            Some(index) if !arrival.is_trimmed() => bytes = self.deliver(index),
            Some(index) if latest.is_some() => self.lose(index),
            _ => {}
        }
        News { bytes, trip: latest.map(|(path, sent)| (path, now - sent)) }
    }

    /// Takes what a SACK says beyond its arrivals, and returns the payload whose arrivals were never heard of.
    pub(super) fn on_summary(&mut self, sack: &Sack<'_>) -> u64 {
        self.has_missed |= std::mem::replace(&mut self.serial, sack.serial.wrapping_add(1)) != sack.serial;
        let end = self.index_of(sack.expected).filter(|&end| end <= self.records.len() && !sack.is_continued);
        let Some(end) = end else { return 0 };
        let mut bytes = (0..end).map(|index| self.deliver(index)).sum();
        self.records.drain(..end);
        self.first += end as u64;
        if std::mem::take(&mut self.has_missed) {
            let skipped = self.first as usize % 8;
            // The first has not arrived, whatever a bitmap says.
            for index in 1..self.records.len().min((8 * sack.bitmap.len()).saturating_sub(skipped)) {
                if sack.bitmap[(index + skipped) / 8] >> ((index + skipped) % 8) & 1 == 1 {
                    bytes += self.deliver(index);
                }
            }
        }
        bytes
    }

    fn give_up(&mut self, index: usize) -> u16 {
        let (Record { path, transmissions, sent, .. }, number) =
            (self.records[index], psn::on_wire(self.first + index as u64));
        self.given_up[number as usize % 8] = (number, transmissions as u8 % TRANSMISSIONS, sent);
        self.lose(index);
        path
    }

    /// Gives up the packets that are overdue, and tells `on_lost` their paths. True if that was for a silence.
    ///
    /// If `is_urgent`, a silence has lasted long enough whatever its length.
    pub(super) fn expire(&mut self, now: Time, is_urgent: bool, mut on_lost: impl FnMut(u16)) -> bool {
        let (timeout, mut unanswered) = (self.timeout(0), None);
        self.deadline = Time::NEVER;
        for index in 0..self.records.len() {
            match self.records[index] {
                Record { state: State::Lost | State::Delivered, .. } => {}
                Record { sent, .. } if Some(sent) > self.answered => {
                    unanswered = Some(unanswered.unwrap_or((sent, index)).min((sent, index)));
                }
                Record { sent, .. } if sent + timeout <= now => on_lost(self.give_up(index)),
                Record { sent, .. } => self.deadline = self.deadline.min(sent + timeout),
            }
        }
        let Some((sent, index)) = unanswered else { return false };
        let is_silent = is_urgent || self.end_of_silence(sent) <= now;
        if is_silent {
            (self.silences, self.last_silence) = ((self.silences + 1).min(MOST_SILENCES), now);
            on_lost(self.give_up(index));
        }
        self.deadline = self.deadline.min(self.end_of_silence(sent));
        is_silent
    }

    fn end_of_silence(&self, sent: Time) -> Time {
        if self.silences == MOST_SILENCES {
            Time::NEVER
        } else {
            sent.max(self.last_silence) + self.timeout(self.silences)
        }
    }
}
