//! What a switch does with a frame that arrives: it picks a port, and queues, trims or drops the frame.

use super::Network;
use super::frame::{Frame, LARGEST};
use super::port::PICOS;
use super::routes::NO_ROUTE;
use crate::Routing;
use crate::rng::mix;

impl Network {
    /// `hashed` is ECMP's choice.
    #[inline(always)]
    pub(super) fn forward(&mut self, switch: usize, hashed: u32, frame: Frame) {
        let egress = match self.spec.routing {
            Routing::Ecmp => hashed,
            Routing::Adaptive => self.least_loaded(self.routes.next_hops(switch, frame.destination), &frame),
        };
        if egress == NO_ROUTE {
            return self.lose(frame.ingress as usize, &frame);
        }
        let egress = egress as usize;
        if frame.urgent && frame.is_trimmed() {
            self.queue_header(egress, frame);
        } else if frame.urgent || self.admit(switch, frame.ingress as usize, egress, frame.len.into()) {
            self.enqueue(egress, frame);
        } else if self.spec.trim {
            self.overflow(switch, egress, frame);
        } else {
            self.drop_frame(egress, &frame);
        }
    }

    /// The port that would have sent the frame soonest. One that is paused, or whose own link is down, comes last.
    #[inline(never)]
    pub(super) fn least_loaded(&self, ports: &[u32], frame: &Frame) -> u32 {
        let now = self.now() * PICOS;
        let wait = |&&index: &&u32| {
            let port = &self.ports[index as usize];
            (port.down, port.paused, port.free_at.max(now) + port.time_for(port.queue + u64::from(frame.len)))
        };
        // Of equals the first wins, so the search starts at a random one.
        let draw = mix(now ^ u64::from(frame.ingress) << 40);
        let (before, after) = ports.split_at(draw as usize % ports.len().max(1));
        after.iter().chain(before).min_by_key(wait).copied().unwrap_or(NO_ROUTE)
    }

    /// Trims the frame or, as often, the last one in the queue. Otherwise senders fall into step, and one always loses.
    #[inline(never)]
    fn overflow(&mut self, switch: usize, egress: usize, frame: Frame) {
        let (now, port) = (self.event_queue.now(), &mut self.ports[egress]);
        if port.ordinary.back().is_some_and(|last| last.len >= frame.len)
            && port.rng.chance(0.5)
            && let Some(last) = port.pop_last(now)
        {
            self.release(switch, last.ingress as usize, last.len.into());
            self.trim(egress, last);
            if self.admit(switch, frame.ingress as usize, egress, frame.len.into()) {
                return self.enqueue(egress, frame);
            }
        }
        self.trim(egress, frame);
    }

    fn trim(&mut self, egress: usize, mut frame: Frame) {
        if self.pool.trim(&mut frame) {
            self.counters[egress].trims += 1;
            self.queue_header(egress, frame);
        } else {
            self.drop_frame(egress, &frame);
        }
    }

    /// Trimmed frames go first, and may take twice the room of the others.
    fn queue_header(&mut self, egress: usize, frame: Frame) {
        let limit = self.queue_limit(egress, self.spec.buffer).unwrap_or(self.spec.buffer);
        if self.ports[egress].urgent_frames() * u64::from(frame.len) >= limit.saturating_mul(2) {
            return self.drop_frame(egress, &frame);
        }
        self.enqueue(egress, frame);
    }

    fn drop_frame(&mut self, egress: usize, frame: &Frame) {
        self.counters[egress].drops += 1;
        self.pool.remove(frame);
    }

    /// The most that may wait at a port, with so many bytes of the buffer free.
    #[inline(always)]
    pub(super) fn queue_limit(&self, port: usize, free: u64) -> Option<u64> {
        let limit = self.spec.queue_limit?.bytes(free);
        Some(if self.ports[port].slow { ((limit as f64 * self.share(port)) as u64).max(LARGEST) } else { limit })
    }

    /// A slow port's part of the rate that the thresholds are for.
    pub(super) fn share(&self, port: usize) -> f64 {
        self.spec.full_rate.map_or(1.0, |full| self.counters[port].rate as f64 / full as f64)
    }
}
