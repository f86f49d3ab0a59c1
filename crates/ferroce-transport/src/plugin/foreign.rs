//! The device's side of the boundary.

use std::ffi::c_void;
use std::time::Duration;

use super::{ABSENT, Answers, Event, Part, RawAck, RawConnection, RawHop, RawOutcome, Slice, Table, nanos};
use crate::*;

impl CongestionControl for &'static Table {
    fn start(&self, connection: &Connection) -> Box<dyn Controller> {
        Foreign::start(self, Part::Controller, connection)
    }

    fn feedback(&self) -> Feedback {
        let Table { cnp_interval, ack_interval, marks, telemetry, round_trips, credits, .. } = **self;
        let cnp_interval = if cnp_interval == ABSENT { Duration::MAX } else { Duration::from_nanos(cnp_interval) };
        Feedback { cnp_interval, ack_interval: ack_interval.try_into().ok(), marks, telemetry, round_trips, credits }
    }

    fn start_receiver(&self, connection: &Connection) -> Option<Box<dyn Receiver>> {
        self.credits.then(|| Foreign::start(self, Part::Receiver, connection) as _)
    }
}

impl LoadBalancing for &'static Table {
    fn start(&self, connection: &Connection) -> Box<dyn PathChooser> {
        Foreign::start(self, Part::Chooser, connection)
    }
}

/// A plug-in's controller, receiver or chooser.
struct Foreign {
    table: &'static Table,
    /// Null if starting it failed.
    instance: *mut c_void,
    answers: Answers,
}

// SAFETY: what it owns is `Send`.
unsafe impl Send for Foreign {}

impl Foreign {
    fn start(table: &'static Table, part: Part, connection: &Connection) -> Box<Self> {
        let &Connection { line_rate, mtu, base_rtt, oversubscription, paths, seed } = connection;
        let connection = RawConnection { line_rate, base_rtt: nanos(base_rtt), oversubscription, seed, mtu, paths };
        // SAFETY: only `Table::new` makes a table, and it pairs the function with the pointer.
        let instance = unsafe { (table.start)(table.algorithm, part, &connection) };
        let mut foreign = Box::new(Self { table, instance, answers: Answers::default() });
        foreign.tell(&Event::Start);
        foreign
    }

    fn tell(&mut self, event: &Event<'_>) {
        // SAFETY: the instance is this table's, and has not been ended.
        let told = unsafe { (self.table.tell)(self.instance, event, &mut self.answers) };
        assert!(told, "the plug-in's algorithm panicked, or did not start");
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        // SAFETY: the instance is this table's, and is not used again.
        unsafe { (self.table.end)(self.instance) }
    }
}

impl Controller for Foreign {
    fn window(&self) -> u64 {
        self.answers.bytes
    }

    fn rate(&self) -> f64 {
        self.answers.rate
    }

    fn deadline(&self) -> Time {
        Time(self.answers.deadline)
    }

    fn on_sent(&mut self, Time(now): Time, bytes: u64) {
        self.tell(&Event::Sent { now, bytes });
    }

    fn on_ack(&mut self, Time(now): Time, ack: &Ack<'_>) {
        let &Ack { bytes, delivered, in_flight, rtt, marked, hops } = ack;
        let mut path = [RawHop::default(); MAX_HOPS];
        path.iter_mut().zip(hops).for_each(|(raw, hop)| *raw = RawHop(hop.time.0, hop.queue, hop.sent, hop.rate));
        let (rtt, hops) = (rtt.map_or(ABSENT, nanos), Slice::new(&path[..hops.len().min(MAX_HOPS)]));
        self.tell(&Event::Ack { now, ack: RawAck { bytes, delivered, in_flight, rtt, marked, hops } });
    }

    fn on_cnp(&mut self, Time(now): Time) {
        self.tell(&Event::Cnp { now });
    }

    fn on_loss(&mut self, Time(now): Time, loss: Loss) {
        self.tell(&Event::Loss { now, loss });
    }

    fn on_deadline(&mut self, Time(now): Time) {
        self.tell(&Event::Deadline { now });
    }
}

impl Receiver for Foreign {
    fn initial_credit(&self) -> u64 {
        self.answers.bytes
    }

    fn on_arrival(&mut self, Time(now): Time, &arrival: &Arrival) {
        self.tell(&Event::Arrival { now, arrival });
    }

    fn on_close(&mut self, sender: usize) {
        self.tell(&Event::Close { sender });
    }

    fn poll_grant(&mut self, Time(now): Time) -> Option<Grant> {
        self.tell(&Event::PollGrant { now });
        self.answers.has_grant.then_some(self.answers.grant)
    }

    fn deadline(&self) -> Time {
        Time(self.answers.deadline)
    }
}

impl PathChooser for Foreign {
    fn choose(&mut self, Time(now): Time) -> u16 {
        self.tell(&Event::Choose { now });
        self.answers.path
    }

    fn on_outcome(&mut self, Time(now): Time, path: u16, outcome: Outcome) {
        let outcome = match outcome {
            Outcome::Delivered(rtt) => RawOutcome::Delivered(nanos(rtt)),
            Outcome::Marked(rtt) => RawOutcome::Marked(nanos(rtt)),
            Outcome::Trimmed => RawOutcome::Trimmed,
            Outcome::Lost => RawOutcome::Lost,
        };
        self.tell(&Event::Outcome { now, path, outcome });
    }
}
