//! The completer: turns ACKs, responses and timeouts into completions and retries.

use std::time::Duration;

use ferroce_provider::SendOp;
use ferroce_sync::atomic::Ordering::Relaxed;
use ferroce_transport::Loss;
use ferroce_wire::{Kind, NakCode, Packet, Syndrome};

use super::path::Standing;
use super::requester::{Pace, packet_cost};
use super::{Device, Qp, Timer};
use crate::cause::SendFault;
use crate::verbs::{RNR_FOR_EVER, rnr_wait};
use crate::{Memory, Time, psn};

/// Where timers are exact, how many probes keep their pace. They must slow down for the timeout to come at all.
const STEADY_PROBES: u8 = 16;

impl Qp {
    /// Takes an ACK or a response, and tells whether it was of any use.
    #[inline]
    pub(super) fn handle_response<M: Memory>(&mut self, device: &mut Device<M>, packet: &Packet<'_>) -> bool {
        let headers = &packet.headers;
        let Ok(ahead) = u64::try_from(psn::distance(psn::on_wire(self.requester.unacked), headers.psn)) else {
            return self.on_old_ack(device, headers);
        };
        let psn = self.requester.unacked + ahead;
        let syndrome = (headers.opcode.kind() == Kind::Acknowledge).then_some(headers.syndrome);
        // A sequence NAK names the PSN that the peer expects, which need not have been sent.
        let named = psn < self.requester.highest;
        let expected = psn == self.requester.highest && syndrome == Some(Syndrome::Nak(NakCode::PsnSequence));
        if !self.verbs.can_send() || !(named || expected) || matches!(syndrome, Some(Syndrome::Reserved(_))) {
            return false;
        }

        self.on_answer(device);
        // Whatever else it says, it acknowledges all that came before.
        let is_ack = matches!(syndrome, Some(Syndrome::Ack { .. }));
        if !self.acknowledge(device, psn + u64::from(is_ack)) {
            return false;
        }
        match syndrome {
            None => {
                if let Err(fault) = self.place_response(device, packet) {
                    self.fail_send(device, fault);
                }
            }
            Some(Syndrome::RnrNak { timer }) => self.on_rnr_nak(device, timer),
            Some(Syndrome::Nak(NakCode::PsnSequence)) => {
                self.verbs.counters.others().packet_seq_err += 1;
                self.on_loss(device);
            }
            Some(Syndrome::Nak(code)) => self.fail_send(device, SendFault::Refused(code)),
            Some(_) => {}
        }
        true
    }

    /// Takes all PSNs before `end` as received. False if that stops at a missing response, which
    /// is an implied NAK, or at a failure.
    #[inline]
    fn acknowledge<M>(&mut self, device: &mut Device<M>, end: u64) -> bool {
        let start = self.requester.unacked;
        while self.verbs.can_send()
            && self.requester.unacked < end
            && !self.verbs.sq[self.verbs.sq.head].awaits_response()
        {
            self.advance(device, end.min(self.verbs.sq[self.verbs.sq.head].end_psn()));
        }
        if !self.verbs.can_send() {
            return false;
        }
        if self.requester.unacked > start {
            let took_probe = self.requester.probes > 0 || self.requester.tail_probes > 0;
            self.judge_batches(device, self.requester.unacked - start, took_probe);
            self.on_progress(device);
        }
        if self.requester.unacked < end {
            self.verbs.counters.others().implied_nak_seq_err += u64::from(!self.requester.recovering);
            self.on_loss(device);
            return false;
        }
        true
    }

    /// Places a READ's or an atomic's response, whose PSN is the oldest unacknowledged.
    #[inline]
    fn place_response<M: Memory>(&mut self, device: &mut Device<M>, packet: &Packet<'_>) -> Result<(), SendFault> {
        let (index, psn, opcode) = (self.verbs.sq.head, self.requester.unacked, packet.headers.opcode);
        let wqe = &self.verbs.sq[index];
        let number = (psn - wqe.first_psn) as u32;
        let original = packet.headers.original.to_ne_bytes();
        let bytes = match (&wqe.op, opcode.kind()) {
            (SendOp::Read(_) | SendOp::AtomicWrite(..), Kind::ReadResponse) => packet.payload,
            (SendOp::FetchAdd { .. } | SendOp::CompareSwap { .. }, Kind::AtomicAcknowledge) => &original,
            _ => return Err(SendFault::BadResponse(opcode)),
        };
        let (offset, len) = wqe.span(number, 1, self.verbs.mtu);
        if bytes.len() != len as usize {
            return Err(SendFault::ResponseLength { got: bytes.len(), expected: len });
        }
        let ends_part = number + 1 == self.read_part_end(device, wqe, number);
        if ends_part != opcode.position().ends() {
            return Err(SendFault::BadResponse(opcode));
        }

        self.verbs.place_response(&device.core, index, offset, bytes)?;

        // After going back, a late response belongs to a request that is no longer counted.
        self.requester.reads -= u8::from(ends_part && psn < self.requester.next);
        self.advance(device, psn + 1);
        if self.verbs.can_send() {
            self.on_progress(device);
        }
        Ok(())
    }

    /// Moves `unacked` to `end`, within the oldest request.
    #[inline]
    pub(super) fn advance<M>(&mut self, device: &mut Device<M>, end: u64) {
        let requester = &mut self.requester;
        let in_flight = end.min(requester.next) - requester.unacked;
        let (wqe, mtu) = (&self.verbs.sq[self.verbs.sq.head], self.verbs.mtu);
        let delivered = in_flight * u64::from(packet_cost(wqe, mtu));
        self.verbs.longest_passed = self.verbs.longest_passed.max(wqe.length.min(mtu.into()) as u16);
        let delivered = delivered.min(requester.charged.into()) as u32;
        requester.charged -= delivered;
        requester.unacked = end;
        requester.next = requester.next.max(end);
        if let Some(path) = self.path {
            device.paths.on_delivered(path, delivered);
            device.paths.release(path, requester.standing, delivered);
        }
        self.retire(device);
    }

    /// Tells the core how far the peer has come.
    #[inline]
    pub(super) fn retire<M>(&mut self, device: &mut Device<M>) {
        self.verbs.highest = self.verbs.highest.max(self.requester.highest);
        self.verbs.retire(&device.core, self.requester.unacked);
        self.requester.cursor = self.requester.cursor.max(self.verbs.sq.head);
        self.follow_flush(device);
    }

    #[cold]
    fn fail_send<M>(&mut self, device: &mut Device<M>, fault: SendFault) {
        self.verbs.fail_send(&device.core, fault);
        self.follow_flush(device);
    }

    #[inline]
    pub(super) fn on_progress<M>(&mut self, device: &mut Device<M>) {
        let requester = &mut self.requester;
        if let (1, Some(path)) = (requester.probes, self.path) {
            device.paths.on_probe_answered(path, device.now);
        }
        (requester.retries, requester.rnr_retries, requester.probes) = (0, 0, 0);
        (requester.pace, requester.recovering) = (Pace::Open, false);
        (requester.tail_probes, requester.is_tail_probe_due) = (0, false);
        let unacked = requester.unacked;
        if let (Some(path), Some((_, sent))) = (self.path, requester.timed.take_if(|(psn, _)| *psn < unacked)) {
            device.paths.on_round_trip(path, sent, device.now);
        }
        self.timers.stop(Timer::Rnr);
        self.restart_timers(device);
    }

    #[inline]
    fn on_answer<M>(&mut self, device: &mut Device<M>) {
        let (Some(path), requester) = (self.path, &mut self.requester) else { return };
        requester.silences = device.paths.silences(path);
        if std::mem::take(&mut requester.standing) == Standing::Silent {
            device.paths.release(path, Standing::Silent, requester.charged);
            device.paths.charge(path, Standing::Answered, requester.charged);
        }
    }

    /// Gives up its share of the window, and its place among the QPs that are answered.
    fn on_silence<M>(&mut self, device: &mut Device<M>) {
        self.release_window(device);
        if let Some(path) = self.path.filter(|_| !device.settings.hardware)
            && std::mem::replace(&mut self.requester.standing, Standing::Silent) == Standing::Answered
        {
            device.paths.on_silence(path);
        }
    }

    /// The wait for an ACK, or `None` for ever.
    #[inline]
    fn ack_timeout<M>(&self, device: &Device<M>) -> Option<Duration> {
        let exponent = self.verbs.attr().timeout.filter(|&exponent| exponent != 0)?;
        Some(Duration::from_nanos(4096 << exponent).max(device.settings.min_ack_timeout))
    }

    /// Starts the waits for the packets in flight afresh, or ends them if there are none.
    #[inline]
    pub(super) fn restart_timers<M>(&mut self, device: &Device<M>) {
        if self.requester.next == self.requester.unacked {
            return [Timer::Ack, Timer::Probe, Timer::Stall].into_iter().for_each(|timer| self.timers.stop(timer));
        }
        let chosen = if self.control.is_some() { self.start_recovery_timeout(device.now) } else { None };
        self.timers.set(Timer::Ack, self.ack_timeout(device).map_or(Time::NEVER, |wait| device.now + wait));
        self.start_probe_timer(device, chosen);
        self.start_stall_timer(device);
    }

    /// `chosen` is the wait that a recovery scheme asks for.
    #[inline]
    fn start_probe_timer<M>(&mut self, device: &Device<M>, chosen: Option<Duration>) {
        let doublings = self.requester.probes.saturating_sub(if device.settings.hardware { STEADY_PROBES } else { 0 });
        let probe = self
            .path
            .and_then(|path| device.paths.probe_delay(path, device.now, chosen))
            .and_then(|delay| delay.checked_mul(1u32.checked_shl(doublings.into())?))
            .or_else(|| self.tail_probe_delay(device))
            .filter(|&delay| Some(delay) < self.ack_timeout(device) && self.verbs.attr().retry_cnt != Some(0));
        self.timers.set(Timer::Probe, probe.map_or(Time::NEVER, |wait| device.now + wait));
    }

    /// Goes back N: all that is unacknowledged will be sent again.
    pub(super) fn rewind<M>(&mut self, device: &mut Device<M>, pace: Pace) {
        self.end_tracking(device);
        let requester = &mut self.requester;
        (requester.next, requester.cursor, requester.has_gone_back) = (requester.unacked, self.verbs.sq.head, true);
        (requester.pace, requester.reads, requester.timed) = (pace, 0, None);
        self.control.iter_mut().for_each(|control| control.on_rewind());
        self.release_window(device);
        self.restart_timers(device);
    }

    pub(super) fn release_window<M>(&mut self, device: &mut Device<M>) {
        if let Some(path) = self.path {
            device.paths.release(path, self.requester.standing, std::mem::take(&mut self.requester.charged));
        }
    }

    /// Uses up one retry, or fails the oldest request with `fault`.
    fn retry<M>(&mut self, device: &mut Device<M>, loss: Loss, fault: SendFault) {
        if self.requester.retries >= self.verbs.attr().retry_cnt.unwrap_or(0) {
            return self.fail_send(device, fault);
        }
        self.requester.retries += 1;
        self.requester.recovering = true;
        if let Some(path) = self.path {
            device.paths.on_loss(path, device.now);
        }
        self.go_back(device, loss);
    }

    fn go_back<M>(&mut self, device: &mut Device<M>, loss: Loss) {
        if loss == Loss::Timeout && self.probe_stream(device.now) {
            return self.restart_timers(device);
        }
        self.tell_of_loss(device, loss);
        // A software peer that is silent is more often slow than deaf.
        self.rewind(device, if loss == Loss::Gap || device.settings.hardware { Pace::Open } else { Pace::OnePacket });
    }

    /// The peer missed the packet `unacked`, or we missed its response.
    pub(super) fn on_loss<M>(&mut self, device: &mut Device<M>) {
        if !self.requester.recovering && self.requester.unacked < self.requester.highest {
            self.retry(device, Loss::Gap, SendFault::Lost(self.requester.retries));
        }
    }

    pub(super) fn on_ack_timeout<M>(&mut self, device: &mut Device<M>) {
        self.verbs.counters.others().local_ack_timeout_err += 1;
        self.verbs.note_timeout(&device.core);
        // The time for guessing early is over.
        self.requester.probes = u8::MAX;
        let port = device.core.port_mtu.load(Relaxed);
        let fault = if self.verbs.mtu > port && self.verbs.sq[self.verbs.sq.head].length > port.into() {
            SendFault::Oversize { path: self.verbs.mtu, port }
        } else {
            SendFault::NoAnswer {
                tries: self.requester.retries + 1,
                timeout: self.ack_timeout(device).unwrap_or_default(),
            }
        };
        self.on_silence(device);
        self.retry(device, Loss::Timeout, fault);
    }

    /// A lost last packet, ACK or NAK has no successor to reveal it, and the timeout is far off.
    pub(super) fn on_probe_timeout<M>(&mut self, device: &mut Device<M>) {
        // That mode has timers of its own.
        if self.is_multipath() {
            return;
        }
        let is_lossy = self.path.is_some_and(|path| device.paths.probe_delay(path, device.now, None).is_some());
        if let Some(delay) = self.tail_probe_delay(device).filter(|_| !is_lossy) {
            // Round trips grow as a burst fills the queues, and may have earned a longer wait by now.
            if let Some(due) = self.requester.timed.map(|(_, sent)| sent + delay).filter(|&due| due > device.now) {
                return self.timers.set(Timer::Probe, due);
            }
            (self.requester.tail_probes, self.requester.is_tail_probe_due) = (self.requester.tail_probes + 1, true);
            self.start_probe_timer(device, None);
        } else if !self.repair_after_silence(device) {
            self.requester.probes += 1;
            self.go_back(device, Loss::Timeout);
        }
    }

    pub(super) fn on_stall<M>(&mut self, device: &mut Device<M>) {
        // A new packet draws a NAK if the old ones were lost; with timeout 0 nothing else would.
        self.requester.pace = Pace::OnePacket;
        self.on_silence(device);
        if let Some(deadline) = self.verbs.note_stall(&device.core) {
            self.timers.set(Timer::Stall, deadline);
        }
    }

    pub(super) fn start_stall_timer<M>(&mut self, device: &Device<M>) {
        if !device.settings.min_ack_timeout.is_zero() {
            self.timers.set(Timer::Stall, device.now + device.settings.min_ack_timeout);
        }
    }

    fn on_rnr_nak<M>(&mut self, device: &mut Device<M>, code: u8) {
        self.verbs.counters.others().rcvd_rnr_err += 1;
        if self.timers.is_running(Timer::Rnr) {
            return;
        }
        let (requester, allowed) = (&mut self.requester, self.verbs.attr().rnr_retry.unwrap_or(0));
        if allowed != RNR_FOR_EVER {
            if requester.rnr_retries >= allowed {
                let tries = requester.rnr_retries + 1;
                return self.fail_send(device, SendFault::NotReady(tries));
            }
            requester.rnr_retries += 1;
        }
        // The peer is alive, and what it dropped behind this packet was not lost.
        (requester.retries, requester.probes, requester.recovering) = (0, 0, true);
        self.rewind(device, Pace::Waiting);
        if allowed == RNR_FOR_EVER {
            self.verbs.note_endless_rnr(&device.core);
        }
        self.timers.set(Timer::Rnr, device.now + rnr_wait(code));
    }

    pub(super) fn on_rnr_timeout(&mut self) {
        self.requester.pace = Pace::OnePacket;
    }
}
