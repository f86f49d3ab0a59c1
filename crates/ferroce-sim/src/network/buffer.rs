//! A switch's shared buffer, and the PFC that protects it.

use super::port::{PAUSE_LEN, PICOS};
use super::{Event, Network};

/// The bytes that a switch holds.
#[derive(Clone, Default)]
pub(super) struct Buffer {
    pub(super) shared: u64,
    /// With the headroom.
    pub(super) total: u64,
    pub(super) peak: u64,
}

impl Network {
    /// Finds room for a frame, pausing its sender if that is scarce. False if it must be dropped.
    #[inline(always)]
    pub(super) fn admit(&mut self, switch: usize, ingress: usize, egress: usize, len: u64) -> bool {
        let spec = &self.spec;
        let free = spec.buffer - self.buffers[switch].shared;
        if self.queue_limit(egress, free).is_some_and(|limit| self.ports[egress].queue + len > limit) {
            return false;
        }
        let port = &self.ports[ingress];
        let within_limit = spec.ingress_limit.is_none_or(|limit| port.shared + port.headroom + len <= limit);
        let shared = len <= free && spec.pfc.is_none_or(|pfc| port.shared + len <= pfc.threshold.bytes(free));
        let fits = shared
            || spec
                .pfc
                .is_some_and(|pfc| port.headroom + len <= pfc.headroom.unwrap_or_else(|| port.needed_headroom()));
        let admitted = fits && within_limit;
        // With none of its packets here, no departure would ever end the pause.
        if !shared && spec.pfc.is_some() && !port.told_to_pause && (admitted || port.shared > 0) {
            self.send_pause(ingress, true);
        }
        if admitted {
            let (buffer, port) = (&mut self.buffers[switch], &mut self.ports[ingress]);
            if shared {
                port.shared += len;
                buffer.shared += len;
            } else {
                port.headroom += len;
            }
            buffer.total += len;
            buffer.peak = buffer.peak.max(buffer.total);
        }
        admitted
    }

    /// Frees a frame's room, headroom first.
    #[inline(always)]
    pub(super) fn release(&mut self, switch: usize, ingress: usize, len: u64) {
        let (buffer, port) = (&mut self.buffers[switch], &mut self.ports[ingress]);
        let shared = len.saturating_sub(port.headroom);
        port.headroom -= len - shared;
        port.shared -= shared;
        buffer.shared -= shared;
        buffer.total -= len;
        if port.told_to_pause {
            self.resume_if_drained(switch, ingress);
        }
    }

    pub(super) fn resume_if_drained(&mut self, switch: usize, ingress: usize) {
        let (Some(pfc), port) = (self.spec.pfc, &self.ports[ingress]) else { return };
        let threshold = pfc.threshold.bytes(self.spec.buffer - self.buffers[switch].shared);
        if port.headroom == 0 && port.shared <= threshold.saturating_sub(pfc.resume_offset) {
            self.send_pause(ingress, false);
        }
    }

    /// The word goes back along the link next after the frame under way. By then only the latest counts.
    fn send_pause(&mut self, port: usize, on: bool) {
        self.ports[port].told_to_pause = on;
        self.ports[port ^ 1].pfc_due = on != self.counters[port].announced;
        if self.ports[port ^ 1].pfc_due {
            if self.ports[port ^ 1].is_busy(self.now()) {
                self.wake_when_free(port ^ 1);
            } else {
                self.transmit_pause(port ^ 1);
            }
        }
    }

    /// Puts a PFC frame on a free wire. It is never lost.
    pub(super) fn transmit_pause(&mut self, index: usize) {
        let (now, on) = (self.now(), self.ports[index ^ 1].told_to_pause);
        let (port, counters) = (&mut self.ports[index], &mut self.counters[index ^ 1]);
        port.pfc_due = false;
        (counters.announced, counters.heard_at) = (on, (port.book(now, PAUSE_LEN) + port.delay).div_ceil(PICOS));
        if port.tapped {
            self.taps.show_pause(index, now, on);
        }
        self.event_queue.push(counters.heard_at, Event::Pause { port: index as u32 ^ 1, on });
    }

    pub(super) fn obey_pause(&mut self, port: usize, on: bool) {
        let (now, counters) = (self.event_queue.now(), &mut self.counters[port]);
        self.ports[port].paused = on;
        if on {
            counters.pauses += 1;
            counters.paused_at = now;
            self.start_watchdog();
        } else {
            counters.paused += now - counters.paused_at;
        }
    }
}
