//! Tail loss probes. A lost last packet or ACK has no successor to reveal it, and the timeout is far off.
//!
//! So after a short silence the requester sends an empty duplicate, which any responder answers with what it has got. Data
//! is sent again only if that answer shows a loss, so a peer that was merely slow costs no retransmission.

use std::time::Duration;

use ferroce_wire::extension::Offer;
use ferroce_wire::{Headers, Opcode, Syndrome};

use super::{Device, Qp, send};
use crate::{Link, Payload, psn};

/// A peer that answers neither is left to the timeout.
const TAIL_PROBES: u8 = 2;

impl Qp {
    /// The silence after which a probe is sent.
    #[inline]
    pub(super) fn tail_probe_delay<M>(&self, device: &Device<M>) -> Option<Duration> {
        let (path, sent) = (self.path?, self.requester.tail_probes);
        let applies = sent < TAIL_PROBES && self.requester.probes == 0 && self.control.is_none();
        (applies && !device.settings.hardware).then(|| device.paths.tail_probe_delay(path) * (1 << (2 * sent)))
    }

    /// The probe is an offer of no extension.
    pub(super) fn send_tail_probe(&mut self, link: &mut impl Link) {
        let (requester, true) = (&mut self.requester, link.has_room()) else { return };
        (requester.is_tail_probe_due, requester.has_probed) = (false, true);
        if let Some(peer) = self.verbs.peer.as_ref().filter(|_| requester.next > requester.unacked) {
            let probe = Offer::empty().headers(peer.qp_num, psn::on_wire(requester.unacked));
            // With no payload there is nothing that could fault.
            _ = send(link, &mut self.verbs.counters, &peer.route, &probe, Payload::EMPTY);
        }
    }

    /// Takes an ACK of what was acknowledged before, and tells whether it may be the answer to a probe.
    #[cold]
    pub(super) fn on_old_ack<M>(&mut self, device: &mut Device<M>, headers: &Headers) -> bool {
        let requester = &self.requester;
        let is_ack = headers.opcode == Opcode::RC_ACKNOWLEDGE && matches!(headers.syndrome, Syndrome::Ack { .. });
        if !is_ack || !requester.has_probed {
            return false;
        }
        // The answer names the last PSN that the peer has got, but for those of READs and atomics.
        let is_current = psn::add(headers.psn, 1) == psn::on_wire(requester.unacked) || requester.reads > 0;
        if is_current && requester.tail_probes > 0 && self.verbs.can_send() {
            self.on_loss(device);
        }
        true
    }
}

/// Whether a duplicate request is a probe, and so no sign of trouble.
pub(super) fn is_probe(headers: &Headers) -> bool {
    Offer::parse(headers).is_some_and(|offer| offer.is_empty())
}
