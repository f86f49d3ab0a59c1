//! Tail loss probes. A lost last packet or ACK has no successor to reveal it, and the timeout is far off.
//!
//! So after a short silence the last packet is sent again, as in TCP (RFC 8985). That repairs its loss, or draws the NAK
//! for an earlier one. If the peer was only slow, it costs one duplicate.

use std::time::Duration;

use super::requester::{Pace, Requester};
use super::{Device, Qp};
use crate::{Link, Memory};

/// A peer that answers neither is left to the timeout.
const TAIL_PROBES: u8 = 2;

impl Qp {
    /// The silence after which the last packet is sent again.
    #[inline]
    pub(super) fn tail_probe_delay<M>(&self, device: &Device<M>) -> Option<Duration> {
        let (path, sent) = (self.path?, self.requester.tail_probes);
        let applies = sent < TAIL_PROBES && self.requester.probes == 0 && self.control.is_none();
        (applies && !device.settings.hardware).then(|| device.paths.tail_probe_delay(path) * (1 << (2 * sent)))
    }

    /// Takes no turn at the path's window: the packet has its share of it.
    pub(super) fn send_tail_probe<M: Memory>(&mut self, device: &mut Device<M>, link: &mut impl Link) {
        if !link.has_room() {
            return;
        }
        self.requester.is_tail_probe_due = false;
        if self.requester.next > self.requester.unacked && self.verbs.can_send() {
            self.end_tracking(device);
            self.send_again(device, link, self.requester.next - 1);
        }
    }

    /// Sends one packet that is in flight again, with a request for an ACK, and tells whether it could.
    pub(super) fn send_again<M: Memory>(&mut self, device: &mut Device<M>, link: &mut impl Link, psn: u64) -> bool {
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
