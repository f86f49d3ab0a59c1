//! One direction of a link: the queue at its near end, the wire, and the buffer account at its far end.

use std::collections::VecDeque;

use super::frame::{Frame, GAP, LARGEST, SMALLEST};
use crate::rng::Rng;
use crate::{LinkSpec, Node};

/// Events fall on whole nanoseconds, but a wire is booked in picoseconds, so that rounding costs no rate.
pub(super) const PICOS: u64 = 1000;
/// A PFC frame's length.
pub(super) const PAUSE_LEN: u64 = 64;

/// A [`Node`] in four bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum End {
    Host(u16),
    Switch(u16),
}

impl From<Node> for End {
    fn from(node: Node) -> Self {
        match node {
            Node::Host(host) => Self::Host(host as u16),
            Node::Switch(switch) => Self::Switch(switch as u16),
        }
    }
}

impl From<End> for Node {
    fn from(end: End) -> Self {
        match end {
            End::Host(host) => Self::Host(host.into()),
            End::Switch(switch) => Self::Switch(switch.into()),
        }
    }
}

/// Laid out by cache lines: what any packet touches, what one that is sent does, and what one that waits does.
#[repr(C, align(64))]
pub(super) struct Port {
    pub(super) from: End,
    pub(super) to: End,
    /// Whether the far switch wants it paused, and whether that word has arrived.
    pub(super) told_to_pause: bool,
    pub(super) paused: bool,
    /// Whether an event is due when the wire is free.
    pub(super) wake_pending: bool,
    /// Whether a PFC frame waits to be sent, for the link's other direction.
    pub(super) pfc_due: bool,
    pub(super) has_urgent: bool,
    pub(super) down: bool,
    pub(super) tapped: bool,
    /// Whether it is below the rate that the switch's thresholds are for.
    pub(super) slow: bool,
    /// The bytes in `ordinary`.
    pub(super) queue: u64,
    /// When the wire is free, in picoseconds.
    pub(super) free_at: u64,
    /// What the far switch holds of this port's packets: in its shared buffer, and in headroom.
    pub(super) shared: u64,
    pub(super) headroom: u64,
    pub(super) packets: u64,
    pub(super) bytes: u64,

    /// Picoseconds a byte, with 16 bits of fraction.
    pub(super) pace: u64,
    /// In picoseconds.
    pub(super) delay: u64,
    pub(super) loss: f64,
    pub(super) rng: Rng,
    pub(super) ordinary: VecDeque<Frame>,

    /// Up to `queue_changed`.
    pub(super) queue_integral: u128,
    pub(super) queue_changed: u64,
    pub(super) peak_queue: u64,
    urgent: VecDeque<Frame>,
}

pub(super) const fn pace(rate: u64) -> u64 {
    (8_000_000_000_000 << 16) / rate
}

#[inline]
pub(super) fn time_at(pace: u64, len: u64) -> u64 {
    ((u128::from(len + GAP) * u128::from(pace)) >> 16) as u64
}

#[inline]
fn pop_front(queue: &mut VecDeque<Frame>) -> Option<Frame> {
    let frame = queue.pop_front();
    if queue.is_empty() {
        // Back to the ring's start, so that a short queue stays in one cache line.
        queue.clear();
    }
    frame
}

impl Port {
    pub(super) fn new(from: Node, to: Node, link: &LinkSpec, rng: Rng) -> Self {
        Self {
            from: from.into(),
            to: to.into(),
            told_to_pause: false,
            paused: false,
            wake_pending: false,
            pfc_due: false,
            has_urgent: false,
            down: false,
            tapped: false,
            slow: false,
            queue: 0,
            free_at: 0,
            shared: 0,
            headroom: 0,
            packets: 0,
            bytes: 0,
            pace: pace(link.rate),
            delay: link.delay.as_nanos() as u64 * PICOS,
            loss: link.loss,
            rng,
            ordinary: VecDeque::new(),
            queue_integral: 0,
            queue_changed: 0,
            peak_queue: 0,
            urgent: VecDeque::new(),
        }
    }

    #[inline]
    pub(super) fn push(&mut self, now: u64, frame: Frame) {
        if frame.urgent {
            self.urgent.push_back(frame);
            self.has_urgent = true;
        } else {
            self.ordinary.push_back(frame);
            self.set_queue(now, self.queue + u64::from(frame.len));
        }
    }

    /// The next frame that may be sent.
    #[inline]
    pub(super) fn pop(&mut self, now: u64) -> Option<Frame> {
        if self.has_urgent {
            self.has_urgent = self.urgent.len() > 1;
            return pop_front(&mut self.urgent);
        }
        if self.paused || self.queue == 0 {
            return None;
        }
        let frame = pop_front(&mut self.ordinary)?;
        self.set_queue(now, self.queue - u64::from(frame.len));
        Some(frame)
    }

    /// The frame that is first in line.
    #[inline]
    pub(super) fn front(&self) -> Option<&Frame> {
        if self.has_urgent { self.urgent.front() } else { self.ordinary.front() }
    }

    /// Takes back the ordinary frame that came last.
    pub(super) fn pop_last(&mut self, now: u64) -> Option<Frame> {
        let frame = self.ordinary.pop_back()?;
        self.set_queue(now, self.queue - u64::from(frame.len));
        Some(frame)
    }

    pub(super) fn urgent_frames(&self) -> u64 {
        self.urgent.len() as u64
    }

    /// About how many bytes wait, in both classes.
    pub(super) fn backlog(&self) -> u64 {
        self.queue + self.urgent_frames() * SMALLEST
    }

    /// A frame that is on the wire keeps its time.
    pub(super) fn set_rate(&mut self, rate: u64) {
        self.pace = pace(rate);
    }

    #[inline]
    fn set_queue(&mut self, now: u64, bytes: u64) {
        self.queue_integral += u128::from(self.queue) * u128::from(now - self.queue_changed);
        (self.queue_changed, self.peak_queue, self.queue) = (now, self.peak_queue.max(bytes), bytes);
    }

    /// How many picoseconds a frame keeps the wire.
    #[inline]
    pub(super) fn time_for(&self, len: u64) -> u64 {
        time_at(self.pace, len)
    }

    #[inline]
    pub(super) fn is_busy(&self, now: u64) -> bool {
        self.wake_pending || self.free_at > now * PICOS
    }

    /// Books the wire for a frame, and returns when its last bit leaves, in picoseconds.
    #[inline]
    pub(super) fn book(&mut self, now: u64, len: u64) -> u64 {
        let follows_on = self.free_at + PICOS > now * PICOS;
        self.free_at = if follows_on { self.free_at } else { now * PICOS } + self.time_for(len);
        self.free_at
    }

    #[inline]
    pub(super) fn can_send(&self) -> bool {
        self.pfc_due || self.has_urgent || self.queue > 0 && !self.paused
    }

    /// All that can arrive after a pause is decided: the frame that caused it, the PFC frame, a round trip, and a
    /// frame under way at each end.
    pub(super) fn needed_headroom(&self) -> u64 {
        let round_trip = (u128::from(2 * (self.delay + 2 * PICOS)) << 16) / u128::from(self.pace);
        round_trip as u64 + 3 * (LARGEST + GAP) + PAUSE_LEN + GAP
    }
}

/// What a port seldom needs. Times are in nanoseconds.
#[derive(Clone, Default)]
pub(super) struct PortCounters {
    pub(super) rate: u64,
    pub(super) drops: u64,
    pub(super) trims: u64,
    pub(super) lost: u64,
    pub(super) marks: u64,
    pub(super) pauses: u64,
    /// Of the pauses that have ended.
    pub(super) paused: u64,
    pub(super) paused_at: u64,
    /// What the last PFC frame for this port said, and when it arrives.
    pub(super) announced: bool,
    pub(super) heard_at: u64,
}
