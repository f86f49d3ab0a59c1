//! The faults' part in the verbs, and in the device's rounds. With none asked for, each of these is one branch.

use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use ferroce_device::port::{PORT, Port};
use ferroce_engine::{Link, Payload, Route, Time};
use ferroce_provider::{EventKind, Qp, QpAttr, QpHandle, QpState, Result};
use ferroce_wire::Headers;

use super::Nic;
use crate::fault::{Call, NicAction};
use crate::findings::{self, Severity};

/// For how long the packets that are held may keep a process from ending.
const DRAIN_PATIENCE: Duration = Duration::from_secs(2);

impl Nic {
    /// Comes first in each verb that a script can name. An error is the verb's outcome.
    #[inline]
    pub(crate) fn on_call(&mut self, call: Call, qp: Option<QpHandle>) -> Result<()> {
        if self.tx.injector().is_none() { Ok(()) } else { self.count_call(call, qp) }
    }

    #[cold]
    fn count_call(&mut self, call: Call, qp: Option<QpHandle>) -> Result<()> {
        let outcome = self.tx.injector().map_or(Ok(()), |injector| injector.on_call(call, qp));
        self.run_fault_actions();
        outcome
    }

    pub(super) fn on_qp_created(&mut self, qp: &Qp) {
        if let Some(injector) = self.tx.injector() {
            injector.flows.on_create(qp);
        }
    }

    pub(super) fn on_qp_modified(&mut self, qp: QpHandle, attr: &QpAttr) {
        if let Some(injector) = self.tx.injector() {
            injector.flows.on_modify(qp, attr, self.engine.ends(qp).map(|ends| ends.peer.1));
            if injector.flows.set_error_due(qp, false) {
                self.fail_qp(qp);
            }
        }
    }

    pub(super) fn on_qp_destroyed(&mut self, qp: QpHandle) {
        if let Some(injector) = self.tx.injector() {
            injector.flows.on_destroy(qp);
        }
    }

    /// Sends a QP's pending ACK before it is changed or destroyed, or the last one again if a random fault has dropped it.
    ///
    /// Nothing would make up for that loss, and a correct program would fail at its end as often as packets are lost.
    pub(super) fn flush_ack(&mut self, qp: QpHandle) {
        let was_parting = self.tx.injector().is_some_and(|injector| injector.set_parting(true));
        self.engine.flush_ack(qp, &mut self.tx);
        let lost = self.tx.injector().and_then(|injector| injector.flows.sender_of(qp)?.lost_ack.take());
        if let Some((route, headers)) = lost {
            self.send_again(&route, &headers, &[]);
        }
        self.tx.injector().map(|injector| injector.set_parting(was_parting));
    }

    /// Turns the faults off before the device's final packets, and repeats those that a random fault has dropped.
    pub(super) fn end_faults(&mut self) {
        let Some(injector) = self.tx.injector() else { return };
        injector.set_parting(true);
        injector.open_up(Instant::now());
        let (qps, final_messages) = (injector.flows.ready_qps(), std::mem::take(&mut injector.lost_final_messages));
        let deadline = Instant::now() + DRAIN_PATIENCE;
        self.drain_delay_queue(deadline);
        qps.into_iter().for_each(|qp| self.flush_ack(qp));
        final_messages.iter().for_each(|(route, headers, mad)| self.send_again(route, headers, mad));
        self.drain_delay_queue(deadline);
    }

    /// The delay queue can hold more than a socket takes at once.
    fn drain_delay_queue(&mut self, deadline: Instant) {
        while self.tx.injector().is_some_and(|injector| injector.holds_packets()) && Instant::now() < deadline {
            self.tx.flush();
            std::thread::yield_now();
        }
    }

    fn send_again(&mut self, route: &Route, headers: &Headers, payload: &[u8]) {
        self.tx.flush();
        if self.tx.has_room() {
            // Bytes of our own cannot fault.
            _ = self.tx.send(route, headers, Payload::Bytes(payload));
        }
    }

    /// Does what the faults have asked for while packets were sent or flushed.
    #[inline]
    pub(super) fn run_fault_actions(&mut self) {
        if self.tx.injector().is_some_and(|injector| injector.has_nic_action()) {
            self.run_all_fault_actions();
        }
    }

    #[cold]
    fn run_all_fault_actions(&mut self) {
        while let Some(nic_action) = self.tx.injector().and_then(|injector| injector.next_nic_action()) {
            match nic_action {
                NicAction::HoldPortDown(is_down) => self.change_port(|port| port.hold_down(is_down)),
                NicAction::MoveGid(index) if self.rx.port().gid(index).is_none() => {
                    let message =
                        format!("--fault move-gid finds no GID at index {index}; `ferroce devices` lists them");
                    findings::report(Severity::Warning, "fault", message);
                }
                NicAction::MoveGid(index) => self.change_port(|port| port.move_gid(index)),
                NicAction::FailQp(Some(qp)) => self.fail_qp(qp),
                NicAction::FailQp(None) => self.fail_ready_qps(),
                NicAction::Reset => self.reset(),
                NicAction::UseRoom => {
                    self.transmit_cm(self.engine.now());
                    self.engine.flush_acks(&mut self.tx);
                }
            }
            // This also sets the alarm for the end of an outage.
            self.tx.flush();
        }
    }

    /// As after a NIC's fatal error: QPs fall silent and flush nothing, and the program must open the device again.
    fn reset(&mut self) {
        let now = self.engine.now();
        self.engine.memory().place_until(Time::NEVER);
        for qp in self.engine.qp_handles() {
            // Every state leads to RESET.
            _ = self.change_qp(now, qp, &QpAttr::to_state(QpState::Reset));
        }
        // Whoever hears of the reset by any way must find the device lost.
        self.mailboxes.announce_reset();
        self.engine.lose_cqs();
        self.cm.remove_device(now);
        self.transmit_cm(now);
    }

    /// A QP in RESET cannot fail, so it does when it leaves that state.
    fn fail_qp(&mut self, qp: QpHandle) {
        if self.engine.query_qp(qp).is_ok_and(|attr| attr.state == Some(QpState::Reset)) {
            self.tx.injector().map(|injector| injector.flows.set_error_due(qp, true));
        } else {
            self.engine.fail_qp(qp);
        }
    }

    fn fail_ready_qps(&mut self) {
        let qps = self.tx.injector().map(|injector| injector.flows.ready_qps()).unwrap_or_default();
        if qps.is_empty() {
            let message = "--fault qp-error finds no QP that has reached RTR; name a later moment";
            findings::report(Severity::Warning, "fault", message.to_owned());
        }
        qps.into_iter().for_each(|qp| self.engine.fail_qp(qp));
    }

    fn change_port(&mut self, change: impl FnOnce(&mut Port) -> ArrayVec<EventKind, 2>) {
        change(self.rx.port_mut()).into_iter().for_each(|kind| self.mailboxes.broadcast(kind, PORT.into()));
        self.cm.follow(self.rx.nics());
    }
}
