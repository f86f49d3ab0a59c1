//! Keeps the kernel handing each process its own packets.
//!
//! The kernel numbers the sockets on a port in joining order, moves the last into the place of one that closes, and
//! tells nobody. So a member learns its index by probes, which the program sends to the index that they name. A probe
//! for an index past the end goes to anyone, so whoever gets probe `i` has an index of at most `i`; and as an index only
//! ever falls, the least probe seen is always a true bound. Once the posted bounds are distinct and below the number
//! of members, they are exact.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::lock_registry::{LockRegistry, Record, Subject};
use super::program;
use crate::wire::Wire;

/// Stands for the index of a member that has seen no probe yet.
const UNKNOWN: u32 = u32::MAX;
/// The wait after the first check that leaves a doubt. It doubles each time.
const FIRST_RETRY: Duration = Duration::from_millis(1);
/// A doubt can last as long as another process is stopped, and an idle device must fall silent.
const RETRIES: u32 = 11;
/// How many checks probe only the indexes that no member has posted.
const VACANT_TRIES: u32 = 3;
/// The least time between checks that a timeout sets off.
const SUSPICION_INTERVAL: Duration = Duration::from_millis(100);

/// The other processes on the port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Company {
    None,
    /// They may have yet to bind their sockets.
    Joiners,
    Members,
}

#[derive(Debug)]
pub(super) struct Steering {
    locks: Arc<LockRegistry>,
    /// What we have posted.
    record: Record,
    /// Slots whose connection has closed. Their socket and records may take a moment longer.
    leaving: Vec<u8>,
    next_check: Option<Instant>,
    retries: u32,
    last_suspicion: Option<Instant>,
}

impl Steering {
    /// Announces a member that is about to bind its socket.
    pub(super) fn new(locks: Arc<LockRegistry>, slot: u8) -> io::Result<Self> {
        let record = Record { key: UNKNOWN, slot };
        locks.post(Subject::Member, record)?;
        Ok(Self { locks, record, leaving: Vec::new(), next_check: None, retries: 0, last_suspicion: None })
    }

    pub(super) fn company(&self) -> Company {
        // The known indexes come first.
        match self.locks.read(Subject::Member).iter().find(|member| member.slot != self.record.slot) {
            None => Company::None,
            Some(Record { key: UNKNOWN, .. }) => Company::Joiners,
            Some(_) => Company::Members,
        }
    }

    /// Starts to look for our index, now that the socket is bound.
    pub(super) fn start(&mut self, wire: &Wire) {
        if self.locks.read(Subject::Member) == [self.record] {
            self.on_probe(0, wire);
        } else {
            self.check(wire, false);
        }
    }

    pub(super) fn on_probe(&mut self, index: u32, wire: &Wire) {
        let record = Record { key: index, ..self.record };
        if index < self.record.key && self.locks.post(Subject::Member, record).is_ok() {
            self.locks.withdraw(Subject::Member, std::mem::replace(&mut self.record, record));
            self.install(wire);
        }
    }

    /// Only a member whose index has ceased to exist has moved. So the others spend nothing on the `members` left.
    pub(super) fn on_exit(&mut self, slot: u8, members: u32) {
        if self.record.key >= members {
            self.leaving.push(slot);
            (self.next_check, self.retries) = (Some(Instant::now()), 0);
        }
    }

    /// Packets seem to go astray.
    pub(super) fn on_suspicion(&mut self, wire: &Wire) {
        if self.last_suspicion.is_none_or(|last| last.elapsed() >= SUSPICION_INTERVAL) {
            self.last_suspicion = Some(Instant::now());
            if self.locks.read(Subject::Member) != [Record { key: 0, ..self.record }] {
                self.retries = 0;
                self.check(wire, true);
            }
        }
    }

    /// Makes the check that is due, and sets the alarm for the next.
    pub(super) fn on_alarm(&mut self, wire: &Wire) {
        match self.next_check {
            Some(due) if due <= Instant::now() => self.check(wire, false),
            Some(due) => wire.alarm.set(due),
            None => {}
        }
    }

    fn check(&mut self, wire: &Wire, thorough: bool) {
        let members = self.locks.read(Subject::Member);
        self.leaving.retain(|&slot| members.iter().any(|member| member.slot == slot));
        let placed = members.iter().filter(|member| member.key != UNKNOWN).count() as u32;
        let shared = members.iter().any(|member| member.key == self.record.key && member.slot != self.record.slot);
        let doubtful = self.record.key >= placed || shared;

        // Without the program, probes would land anywhere and prove nothing.
        if (doubtful || thorough) && self.install(wire) {
            // A probe wakes the member that gets it, so the first ones go only where nobody claims to be.
            let is_vacant = |index: &u32| members.binary_search_by_key(index, |member| member.key).is_err();
            let probes_all = thorough || self.retries >= VACANT_TRIES;
            (0..members.len() as u32)
                .filter(|index| probes_all || is_vacant(index))
                .for_each(|index| wire.probe(index));
        }
        self.next_check = None;
        if (doubtful || !self.leaving.is_empty()) && self.retries < RETRIES {
            let due = Instant::now() + FIRST_RETRY * (1 << self.retries);
            (self.next_check, self.retries) = (Some(due), self.retries + 1);
            wire.alarm.set(due);
        } else {
            self.leaving.clear();
        }
    }

    /// Gives the kernel a program for what the registry says. Where it refuses, forwarding does all the work.
    pub(super) fn install(&self, wire: &Wire) -> bool {
        let read = || (self.locks.read(Subject::Member), self.locks.read(Subject::Listening));
        let mut records = read();
        // If the registry changed meanwhile, we may have overwritten a newer program.
        for _ in 0..4 {
            let placed = records.0.partition_point(|member| member.key != UNKNOWN);
            if program::steering(&records.0[..placed], &records.1).steer(&wire.socket).is_err() {
                return false;
            }
            if std::mem::replace(&mut records, read()) == records {
                break;
            }
        }
        true
    }
}

impl Drop for Steering {
    /// A claim may keep the registry open for longer.
    fn drop(&mut self) {
        self.locks.withdraw(Subject::Member, self.record);
    }
}
