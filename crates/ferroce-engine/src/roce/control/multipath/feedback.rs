//! What SACKs and silence show: to the chooser of paths, to the controller, and to the completer.

use ferroce_transport::{Loss, Outcome};
use ferroce_wire::multipath::{Arrival, Sack};
use ferroce_wire::{Headers, Opcode, Packet};

use super::Multipath;
use super::scoreboard::News;
use crate::roce::control::Control;
use crate::roce::{Device, Qp};
use crate::{Memory, Time, psn};

/// The wait for credit doubles so often, since in a large incast a sender's turn comes seldom.
const MOST_REMINDERS: u8 = 6;

impl Multipath {
    /// Whether nothing is in flight, and only a grant can change that.
    fn awaits_credit(&self) -> bool {
        self.scoreboard.in_flight.packets == 0 && self.balance.is_exhausted() && self.balance.has_asked
    }
}

impl Qp {
    pub(super) fn on_sack<M>(&mut self, device: &Device<M>, packet: &Packet<'_>) -> bool {
        let (now, Some(sack)) = (device.now, Sack::parse(packet.payload)) else { return false };
        let Some(Control { multipath: Some(multipath), cc, .. }) = self.control.as_deref_mut() else { return false };
        if !multipath.is_agreed && sack.arrivals.contains(&Arrival::of_offer(multipath.scoreboard.nonce())) {
            multipath.is_agreed = true;
            multipath.scoreboard.release_withheld(sack.expected);
        }
        if !multipath.is_agreed || !multipath.scoreboard.is_near(&sack) {
            return false;
        }
        for &arrival in sack.arrivals {
            let News { bytes, trip } = multipath.scoreboard.on_arrival(now, arrival);
            if let (Some(chooser), Some((path, rtt))) = (&mut multipath.paths.chooser, trip) {
                let outcome = match (arrival.is_trimmed(), arrival.is_marked()) {
                    (true, _) => Outcome::Trimmed,
                    (false, true) => Outcome::Marked(rtt),
                    (false, false) => Outcome::Delivered(rtt),
                };
                chooser.on_outcome(now, path, outcome);
            }
            match (&mut *cc, trip) {
                (Some(cc), Some(_)) if arrival.is_trimmed() => {
                    cc.tell(now, |controller| controller.on_loss(now, Loss::Trimmed));
                }
                (Some(cc), _) if bytes > 0 || trip.is_some() => {
                    cc.in_flight = multipath.scoreboard.in_flight.bytes;
                    cc.on_delivery(now, bytes, trip.map(|(_, rtt)| rtt), arrival.is_marked());
                }
                _ => {}
            }
        }
        if let (bytes @ 1.., Some(cc)) = (multipath.scoreboard.on_summary(&sack), cc) {
            cc.in_flight = multipath.scoreboard.in_flight.bytes;
            cc.on_delivery(now, bytes, None, false);
        }

        multipath.balance.on_sack(sack.granted);
        if multipath.awaits_credit() {
            multipath.scoreboard.deadline = now + multipath.scoreboard.timeout(multipath.balance.reminders);
        } else if multipath.scoreboard.in_flight.packets == 0 {
            multipath.scoreboard.deadline = Time::NEVER;
        }
        let unacked = self.requester.unacked;
        if let Ok(ahead) = u64::try_from(psn::distance(psn::on_wire(unacked), packet.headers.psn))
            && unacked + ahead < self.requester.highest
        {
            multipath.executed = multipath.executed.max(unacked + ahead + 1);
        }
        true
    }

    /// Acknowledges what the peer has carried out, up to a response that is still on its way.
    pub(super) fn acknowledge_executed<M: Memory>(&mut self, device: &mut Device<M>) {
        let Some(executed) = self.multipath().map(|multipath| multipath.executed) else { return };
        if executed <= self.requester.unacked {
            return;
        }
        let sq = &self.verbs.sq;
        let mut requests = (sq.head..sq.begun).map(|index| &sq[index]).take_while(|wqe| wqe.first_psn < executed);
        let end = requests.find(|wqe| wqe.awaits_response()).map_or(executed, |wqe| wqe.first_psn);
        if end > self.requester.unacked {
            let headers = Headers::new(Opcode::RC_ACKNOWLEDGE, 0, psn::on_wire(end - 1));
            self.handle_response(device, &Packet { headers, payload: &[] });
        }
    }

    /// Looks for lost packets if it is time to, or if it `is_urgent`.
    pub(in crate::roce::control) fn detect_losses(&mut self, now: Time, is_urgent: bool) {
        let has_failed = !self.verbs.can_receive();
        let Some(Control { multipath: Some(multipath), cc, .. }) = self.control.as_deref_mut() else { return };
        if multipath.scoreboard.deadline > now && !is_urgent {
            return;
        }
        if has_failed && !multipath.is_known {
            return multipath.scoreboard.clear();
        }
        let (is_agreed, chooser, mut has_lost) = (multipath.is_agreed, &mut multipath.paths.chooser, false);
        let is_silent = multipath.scoreboard.expire(now, is_urgent, |path| {
            has_lost = is_agreed;
            chooser.iter_mut().filter(|_| is_agreed).for_each(|chooser| chooser.on_outcome(now, path, Outcome::Lost));
        });
        multipath.is_forced |= is_silent;
        // The grant may have been lost, or the packets that showed our credit spent.
        if multipath.awaits_credit() {
            let balance = &mut multipath.balance;
            (balance.has_asked, balance.reminders) = (false, (balance.reminders + 1).min(MOST_REMINDERS));
        }
        if let Some(cc) = cc.as_mut().filter(|_| has_lost) {
            cc.in_flight = multipath.scoreboard.in_flight.bytes;
            cc.tell(now, |controller| controller.on_loss(now, if is_silent { Loss::Timeout } else { Loss::Gap }));
        }
    }

    /// Acts on the QP's own timeout, and tells whether that spares going back N.
    ///
    /// It does unless the peer has every packet and has still not carried them out.
    pub(in crate::roce) fn probe_stream(&mut self, now: Time) -> bool {
        let awaits_response = self.requester.reads > 0;
        let Some(multipath) = self.multipath() else { return false };
        if multipath.scoreboard.len() == 0 {
            multipath.must_probe = awaits_response;
            return awaits_response;
        }
        multipath.is_forced = true;
        self.detect_losses(now, true);
        self.follow_deadlines();
        true
    }
}
