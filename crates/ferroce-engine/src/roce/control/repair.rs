//! The requester under a chosen loss recovery: what it is asked, and how single packets are sent again.

use std::time::Duration;

use ferroce_transport::{Flight, Loss, Recovery, Repair};

use crate::roce::Device;
use crate::roce::requester::{Pace, Requester};
use crate::roce::{Qp, Timer};
use crate::settings::frame_bytes;
use crate::{Link, Memory, Time};

/// The most packets sent again in one turn.
const RESENDS_PER_TURN: u32 = 16;

pub(super) struct Repairer {
    recovery: Box<dyn Recovery>,
    pub(super) max_in_flight: u64,
    flight: Flight,
    /// The packet that goes before any new one.
    pub(super) resend: Option<u64>,
    /// When the wait for progress began.
    waiting_since: Time,
    /// Gaps before this PSN belong to a loss that has been counted.
    counted: u64,
}

impl Repairer {
    pub(super) fn new(recovery: Box<dyn Recovery>) -> Self {
        let max_in_flight = recovery.max_in_flight().into();
        Self { recovery, max_in_flight, flight: Flight::default(), resend: None, waiting_since: Time(0), counted: 0 }
    }

    fn follow(&mut self, requester: &Requester) {
        self.flight.set_packets(requester.unacked..requester.next);
    }

    pub(super) fn poll_resend(&mut self, requester: &Requester) {
        self.follow(requester);
        let packets = self.flight.packets();
        let wanted = |psn: &u64| packets.contains(psn);
        self.resend = self.resend.filter(wanted).or_else(|| self.recovery.poll_resend(&self.flight).filter(wanted));
    }

    /// Going back makes all that the peer has reported moot, and after an RNR NAK untrue.
    pub(super) fn forget(&mut self) {
        self.flight.set_held(&[]);
        self.resend = None;
    }
}

impl Qp {
    fn repairer(&mut self) -> Option<(&mut Repairer, &Requester)> {
        Some((self.control.as_mut()?.repairer.as_mut()?, &self.requester))
    }

    /// The scheme's timeout for the packets now in flight, whose wait starts now.
    pub(in crate::roce) fn start_recovery_timeout(&mut self, now: Time) -> Option<Duration> {
        if self.is_multipath() {
            return None;
        }
        let (repairer, requester) = self.repairer()?;
        repairer.waiting_since = now;
        repairer.follow(requester);
        repairer.recovery.timeout(&repairer.flight)
    }

    /// Lets the scheme deal with a silence, and tells whether it did.
    pub(in crate::roce) fn repair_after_silence<M>(&mut self, device: &mut Device<M>) -> bool {
        let Some((repairer, requester)) = self.repairer() else { return false };
        repairer.follow(requester);
        // More packets have left since the wait began, and may have earned a longer one.
        let due = repairer.recovery.timeout(&repairer.flight).map(|timeout| repairer.waiting_since + timeout);
        if let Some(due) = due.filter(|&due| due > device.now) {
            self.timers.set(Timer::Probe, due);
            return true;
        }
        if requester.reads > 0 || !self.repair(device, Loss::Timeout) {
            return false;
        }
        self.requester.probes = self.requester.probes.saturating_add(1);
        self.restart_timers(device);
        true
    }

    /// The peer lacks the packet `unacked`, and holds these later ones.
    pub(super) fn on_held<M>(&mut self, device: &mut Device<M>, held: &[u8]) {
        if let Some((repairer, requester)) = self.repairer() {
            repairer.follow(requester);
            repairer.flight.set_held(held);
        }
        if !self.repair(device, Loss::Gap) {
            self.on_loss(device);
        }
    }

    /// Asks the scheme, and tells whether it repairs the loss selectively.
    fn repair<M>(&mut self, device: &mut Device<M>, loss: Loss) -> bool {
        let Some((repairer, requester)) = self.repairer() else { return false };
        if repairer.recovery.on_loss(device.now, loss, &repairer.flight) != Repair::Selective {
            return false;
        }
        repairer.poll_resend(requester);
        if loss == Loss::Timeout || requester.unacked >= repairer.counted {
            repairer.counted = requester.next;
            self.requester.timed = None;
            self.tell_of_loss(device, loss);
            if let Some(path) = self.path.filter(|_| loss == Loss::Gap) {
                device.paths.on_loss(path, device.now);
            }
        }
        true
    }

    /// These take no turn at the path's window: they have their share of it, and it may be waiting for them.
    pub(in crate::roce) fn send_repairs<M: Memory>(&mut self, device: &mut Device<M>, link: &mut impl Link) {
        if self.is_multipath() {
            return self.spray_repairs(device, link);
        }
        for _ in 0..RESENDS_PER_TURN {
            if !link.has_room() || !self.has_repair() {
                return;
            }
            let Some(psn) = self.repairer().and_then(|(repairer, _)| repairer.resend.take()) else { return };
            self.resend(device, link, psn);
            if let Some((repairer, requester)) = self.repairer() {
                repairer.poll_resend(requester);
            }
        }
    }

    fn resend<M: Memory>(&mut self, device: &mut Device<M>, link: &mut impl Link, psn: u64) {
        let sq = &self.verbs.sq;
        let request = (sq.head..sq.begun).map(|index| &sq[index]).find(|wqe| wqe.end_psn() > psn);
        let before = self.verbs.counters.sent_bytes;
        if request.is_some_and(|wqe| !wqe.awaits_response()) && self.send_again(device, link, psn) {
            let frame_bytes = frame_bytes(1, self.verbs.counters.sent_bytes - before);
            self.with_cc(|cc| {
                cc.forget_times();
                cc.prepare(device.now);
                cc.on_sent(device.now, frame_bytes);
            });
        }
    }

    /// Sends one packet that is in flight again, with a request for an ACK, and tells whether it could.
    fn send_again<M: Memory>(&mut self, device: &mut Device<M>, link: &mut impl Link, psn: u64) -> bool {
        let request = (self.verbs.sq.head..self.verbs.sq.begun).find(|&index| self.verbs.sq[index].end_psn() > psn);
        let Some(request) = request else { return false };
        let Requester { next, cursor, pace, reads, unrequested, .. } = self.requester;
        (self.requester.next, self.requester.cursor, self.requester.reads) = (psn, request, 0);
        self.requester.pace = Pace::Open;
        let sent = self.send_next(device, link, 1, true);
        let requester = &mut self.requester;
        (requester.next, requester.cursor, requester.pace) = (next, cursor, pace);
        (requester.reads, requester.unrequested) = (reads, unrequested);
        if let Err(fault) = sent {
            self.verbs.doom(request, fault);
            self.retire(device);
        }
        sent.is_ok()
    }
}
