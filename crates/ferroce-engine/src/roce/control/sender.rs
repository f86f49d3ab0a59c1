//! The requester under control: when its next packet may leave, and what the answers show.

use std::time::Duration;

use ferroce_provider::SendOp;
use ferroce_wire::extension::Report;
use ferroce_wire::{Headers, NakCode, Opcode, Packet, Syndrome};

use super::Control;
use super::cc::CcState;
use crate::cause::SendFault;
use crate::roce::Device;
use crate::roce::requester::Requester;
use crate::roce::{Qp, send};
use crate::settings::frame_bytes;
use crate::{Link, Memory, Payload, Time, psn};

/// How often a peer is asked to agree, before it is taken to be a standard one.
const OFFERS: u8 = 4;

/// Where pauses are exact, the longest that they may put off the request for an ACK. The timeouts are running.
const ACK_DELAY: Duration = Duration::from_micros(50);

#[derive(Default)]
pub(super) struct Sender {
    /// Offers still to be made, the PSN that the last one went before, and whether that has left too.
    offers: u8,
    offered: Option<(u64, bool)>,
    /// The payload sent since an ACK was last asked for, and when that was.
    unrequested: u64,
    requested: Time,
}

impl Sender {
    pub(super) fn new(must_offer: bool) -> Self {
        Self { offers: if must_offer { OFFERS } else { 0 }, ..Self::default() }
    }

    /// An offer is repeated if the packet behind it was lost, or was answered with a standard ACK.
    fn takes_offer(&mut self, requester: &Requester) -> bool {
        let due = self.offers > 0
            && self.offered.is_none_or(|(psn, followed)| requester.unacked > psn || followed && requester.next <= psn);
        self.offers -= u8::from(due);
        self.offered = if due { Some((requester.next, false)) } else { self.offered.map(|(psn, _)| (psn, true)) };
        due
    }
}

impl Control {
    /// Whether the windows would be full with so much more in flight.
    fn is_full(&self, requester: &Requester, packets: u64, bytes: u64) -> bool {
        let packets = requester.next - requester.unacked + packets;
        self.repairer.as_ref().is_some_and(|repairer| packets >= repairer.max_in_flight)
            || self.cc.as_ref().is_some_and(|cc| cc.in_flight + bytes >= cc.window)
    }
}

impl Qp {
    /// Whether the next request packet may leave. A full window lets one more through if no ACK is on its way.
    #[inline(never)]
    pub(in crate::roce) fn is_permitted(&self, control: &Control) -> bool {
        if let Some(multipath) = &control.multipath {
            return self.may_spray_request(control, multipath);
        }
        let requester = &self.requester;
        let must_wait = |cc: &CcState| {
            cc.pacer.is_paused()
                || cc.responses_next && self.replies.has_responses()
                || cc.read_pacer.is_paused() && matches!(self.verbs.sq[requester.cursor].op, SendOp::Read(_))
        };
        !control.cc.as_ref().is_some_and(must_wait)
            && !control.must_resend()
            && (requester.next == requester.unacked || requester.unrequested > 0 || !control.is_full(requester, 0, 0))
    }

    /// The data that the next packet carries or asks for, and what that takes on a link.
    fn next_size<M>(&self, device: &Device<M>) -> (u64, u64) {
        let wqe = &self.verbs.sq[self.requester.cursor];
        let packet = (self.requester.next - wqe.first_psn) as u32;
        let psns = if matches!(wqe.op, SendOp::Read(_)) { self.read_part_end(device, wqe, packet) - packet } else { 1 };
        let bytes = wqe.span(packet, psns, self.verbs.mtu).1.into();
        (bytes, frame_bytes(psns.into(), bytes))
    }

    /// As [`send_next`](Self::send_next), one packet at a time, and with the controller told.
    #[inline(never)]
    pub(in crate::roce) fn send_controlled<M: Memory>(
        &mut self,
        device: &mut Device<M>,
        link: &mut impl Link,
        left: u32,
    ) -> Result<u32, SendFault> {
        let (now, psn, is_new) = (device.now, self.requester.next, self.requester.next == self.requester.highest);
        if self.verbs.sq[self.requester.cursor].packets == 0 {
            return self.send_next(device, link, left, false);
        }
        if self.is_multipath() {
            return self.spray_request(device, link);
        }
        let (bytes, frames) = self.next_size(device);
        let is_read = matches!(self.verbs.sq[self.requester.cursor].op, SendOp::Read(_));
        let (outward, inward) = if is_read { (frame_bytes(1, 0), frames) } else { (frames, 0) };
        let (Some(control), Some(peer), requester) = (&mut self.control, &self.verbs.peer, &self.requester) else {
            return self.send_next(device, link, left, false);
        };
        if control.sender.takes_offer(requester) {
            let offer = device.offer.headers(peer.qp_num, psn::on_wire(requester.unacked));
            // With no payload there is nothing that could fault.
            let _ = send(link, &mut self.verbs.counters, &peer.route, &offer, Payload::EMPTY);
            return Ok(0);
        }

        let mut pause = None;
        if let Some(cc) = &mut control.cc {
            cc.in_flight = if psn == requester.unacked { 0 } else { cc.in_flight };
            cc.prepare(now);
            pause = cc.pacer.pause_after(outward);
        }
        let sender = &control.sender;
        let asks = control.is_full(requester, 1, bytes)
            || device.feedback.ack_interval.is_some_and(|interval| sender.unrequested + bytes >= interval.into())
            || pause.is_some_and(|pause| !device.settings.hardware || now + pause > sender.requested + ACK_DELAY);
        let cost = self.send_next(device, link, left, asks)?;

        let (asked, unacked) = (self.requester.unrequested == 0, self.requester.unacked);
        if let Some(Control { sender, .. }) = self.control.as_deref_mut() {
            (sender.unrequested, sender.requested) =
                if asked { (0, now) } else { (sender.unrequested + bytes, sender.requested) };
        }
        self.with_cc(|cc| {
            cc.in_flight += bytes;
            if is_new {
                cc.time(now, psn, unacked, asked);
            }
            if is_read {
                cc.read_pacer.charge(inward);
            }
            cc.responses_next |= pause.is_some();
            cc.on_sent(now, outward);
        });
        Ok(cost)
    }

    /// As [`handle_response`](Self::handle_response), with the controller and the recovery scheme told.
    pub(super) fn handle_feedback<M: Memory>(&mut self, device: &mut Device<M>, packet: &Packet<'_>) -> bool {
        let (mut headers, mut report) = (packet.headers, None);
        if headers.opcode == Opcode::EXTENDED_ACKNOWLEDGE {
            report = Report::parse(packet.payload).filter(|_| !device.offer.is_empty());
            let Some(control) = self.control.as_mut().filter(|_| report.is_some()) else { return false };
            (control.sender.offers, headers.opcode) = (0, Opcode::RC_ACKNOWLEDGE);
        }
        let held = report.map_or(&[][..], |report| report.held);
        let selective =
            !held.is_empty() && headers.syndrome == Syndrome::Nak(NakCode::PsnSequence) && self.requester.reads == 0;
        if selective {
            // The completer takes what it acknowledges, and the scheme takes the gap.
            headers = Headers { psn: psn::before(headers.psn), syndrome: Syndrome::Ack { credits: 0 }, ..headers };
        }

        let (request, start) = (self.verbs.sq.head, self.requester.unacked);
        let used = self.handle_response(device, &Packet { headers, payload: packet.payload });
        if !self.verbs.can_send() {
            return used;
        }
        let Requester { unacked, next, .. } = self.requester;
        let gap = selective && packet.headers.psn == psn::on_wire(unacked) && unacked < next;
        if unacked > start || gap {
            let bytes = self.bytes_between(request, start, unacked);
            self.with_cc(|cc| {
                cc.in_flight = if next == unacked { 0 } else { cc.in_flight.saturating_sub(bytes) };
                if gap {
                    cc.forget_times();
                }
                cc.on_ack(device.now, unacked, bytes, report.as_ref());
            });
        }
        if gap {
            self.verbs.counters.others().packet_seq_err += 1;
            self.on_held(device, held);
        } else if let Some(repairer) = self.control.as_mut().and_then(|control| control.repairer.as_mut()) {
            repairer.poll_resend(&self.requester);
        }
        used || gap || report.is_some()
    }

    /// The payload of the PSNs from `start`, which is in `request`, to `end`. No post has reused their slots yet.
    fn bytes_between(&self, request: u64, start: u64, end: u64) -> u64 {
        let requests =
            (request..self.verbs.sq.tail).map(|index| &self.verbs.sq[index]).take_while(|wqe| wqe.first_psn < end);
        let bytes = requests.map(|wqe| {
            let offset = |psn: u64| (psn.saturating_sub(wqe.first_psn) * u64::from(self.verbs.mtu)).min(wqe.length);
            offset(end) - offset(start)
        });
        bytes.sum()
    }
}
