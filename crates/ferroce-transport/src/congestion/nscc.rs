//! NSCC's sender.

use std::time::Duration;

use crate::{Ack, CongestionControl, Connection, Controller, Feedback, Loss, Time};

/// NSCC, Ultra Ethernet's sender-based congestion control: a window that follows marks and queueing delay together.
///
/// | | Delay below the target | Above it |
/// |---|---|---|
/// | unmarked | rises in proportion to the difference | rises by a fair step |
/// | marked | stays, since another path may do | falls in proportion, once a round trip |
///
/// Under heavy congestion *quick adapt* sets the window to what the last round trip delivered. Everything is scaled
/// to [`Connection::line_rate`] and [`Connection::base_rtt`]. The defaults are uet-htsim's.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Nscc {
    /// The queueing delay to aim at. `None` is three quarters of the base round trip.
    pub target_delay: Option<Duration>,
    /// The first and largest window, in bandwidth-delay products: 1.5.
    pub max_window: f64,
    /// The strength of a cut: 0.8.
    pub gamma: f64,
    /// Quick adapt acts only if a round trip delivered less than this part of the largest window: 1/8.
    pub quick_adapt_gate: f64,
}

impl Default for Nscc {
    fn default() -> Self {
        Self { target_delay: None, max_window: 1.5, gamma: 0.8, quick_adapt_gate: 0.125 }
    }
}

/// The steps are given for a network of 100 Gb/s and 12 µs. All times here are in seconds.
const REFERENCE_RTT: f64 = 12e-6;
const REFERENCE_BDP: f64 = 150e3;
/// In packets for each window acknowledged: the fair step, that of a delay one reference round trip below the
/// target, and what each round trip adds in any case.
const FAIR_STEP: f64 = 5.0;
const PROPORTIONAL_STEP: f64 = 4.0;
const CONSTANT_STEP: f64 = 0.15;
/// On a path without queues the window grows by this part of what is acknowledged.
const FAST_GAIN: f64 = 0.25;
const DELAY_WEIGHT: f64 = 0.0125;
/// Rises are gathered, and applied after so many packets.
const PACKETS_TO_ADJUST: f64 = 8.0;

impl CongestionControl for Nscc {
    fn start(&self, connection: &Connection) -> Box<dyn Controller> {
        let network_rtt = connection.base_rtt.as_secs_f64();
        let mut sender = Sender {
            parameters: *self,
            mtu: connection.mtu.into(),
            bytes_a_second: connection.line_rate / 8.0,
            network_rtt,
            target: self.target_delay.map_or(0.75 * network_rtt, |target| target.as_secs_f64()),
            scale: connection.bdp() / REFERENCE_BDP,
            base_rtt: network_rtt,
            ..Sender::default()
        };
        (sender.window, sender.in_flight) = (sender.max_window(), sender.max_window());
        Box::new(sender)
    }

    fn feedback(&self) -> Feedback {
        let (cnp_interval, ack_interval) = (Duration::MAX, Some(0));
        Feedback { cnp_interval, ack_interval, marks: true, round_trips: true, ..Feedback::default() }
    }
}

#[derive(Default)]
struct Sender {
    parameters: Nscc,
    mtu: f64,
    bytes_a_second: f64,
    network_rtt: f64,
    target: f64,
    scale: f64,
    /// The least round trip seen, or the network's.
    base_rtt: f64,
    window: f64,
    in_flight: f64,
    average_delay: f64,
    last_cut: f64,
    /// The rise that is yet to be applied, times the window; the bytes that earned it; and the last constant step.
    rise: f64,
    acknowledged: f64,
    last_step: f64,
    /// The bytes acknowledged since a queue was last seen.
    undelayed: f64,
    is_rising_fast: bool,
    quick: QuickAdapt,
}

#[derive(Default)]
struct QuickAdapt {
    period_end: Option<f64>,
    delivered: f64,
    has_lost: bool,
    /// What was in flight at the last reset. Its congestion has been acted on.
    to_ignore: f64,
}

impl Sender {
    fn max_window(&self) -> f64 {
        (self.parameters.max_window * self.base_rtt * self.bytes_a_second).max(self.mtu)
    }

    fn set_window(&mut self, window: f64) {
        self.window = window.clamp(self.mtu, self.max_window());
    }

    fn note_delay(&mut self, delay: f64) {
        self.average_delay += DELAY_WEIGHT * (delay - self.average_delay);
    }

    /// Tells whether it has dealt with the event.
    fn quick_adapt(&mut self, now: f64, is_congested: bool, delay: f64) -> bool {
        let gate = self.parameters.quick_adapt_gate * self.max_window();
        let mut is_done = is_congested && self.quick.to_ignore > 0.0;
        if !is_done && self.quick.period_end.is_none_or(|end| now > end) {
            let QuickAdapt { period_end, delivered, has_lost, .. } = self.quick;
            is_done = period_end.is_some() && (has_lost || delay > 4.0 * self.target) && delivered < gate;
            if is_done {
                self.set_window(delivered);
                (self.quick.to_ignore, self.quick.has_lost) = (self.in_flight, false);
            }
            (self.quick.delivered, self.quick.period_end) = (0.0, Some(now + self.base_rtt + self.target));
        }
        if is_done {
            (self.rise, self.acknowledged) = (0.0, 0.0);
        }
        is_done
    }

    fn rise_below_target(&mut self, bytes: f64, delay: f64) {
        let has_no_queue = delay < self.network_rtt / 12.0;
        self.undelayed = if has_no_queue { self.undelayed + bytes } else { 0.0 };
        self.is_rising_fast = has_no_queue && (self.is_rising_fast || self.undelayed > self.window);
        if self.is_rising_fast {
            self.set_window(self.window + FAST_GAIN * self.scale * bytes);
        } else {
            self.rise += PROPORTIONAL_STEP * self.mtu * self.scale * bytes * (self.target - delay) / REFERENCE_RTT;
        }
    }

    fn cut(&mut self, now: f64) {
        (self.is_rising_fast, self.undelayed) = (false, 0.0);
        if self.average_delay > self.target && now - self.last_cut > self.base_rtt {
            let excess = (self.average_delay - self.target) / self.average_delay;
            self.set_window(self.window * (1.0 - self.parameters.gamma * excess).max(0.5));
            self.last_cut = now;
        }
    }

    fn adjust(&mut self, now: f64) {
        let is_new_round = now - self.last_step > self.network_rtt;
        if is_new_round || self.acknowledged > PACKETS_TO_ADJUST * self.mtu {
            let step = if is_new_round { CONSTANT_STEP * self.mtu * self.scale } else { 0.0 };
            self.set_window(self.window + self.rise / self.window + step);
            (self.rise, self.acknowledged) = (0.0, 0.0);
            self.last_step = if is_new_round { now } else { self.last_step };
        }
    }
}

fn seconds(time: Time) -> f64 {
    time.0 as f64 * 1e-9
}

impl Controller for Sender {
    /// NSCC sends a packet only if all of it fits.
    fn window(&self) -> u64 {
        (self.window - self.mtu) as u64 + 1
    }

    fn on_ack(&mut self, now: Time, ack: &Ack<'_>) {
        let (now, bytes, is_marked) = (seconds(now), ack.bytes as f64, ack.marked > 0);
        self.in_flight = ack.in_flight as f64;
        self.acknowledged += bytes;
        self.quick.delivered += bytes;
        self.quick.to_ignore -= bytes;

        let rtt = ack.rtt.map_or(self.base_rtt + self.average_delay, |rtt| rtt.as_secs_f64());
        self.base_rtt = self.base_rtt.min(rtt);
        let delay = rtt - self.base_rtt;
        // A long delay without a mark is of a queue that has since drained.
        self.note_delay(if !is_marked && delay > self.target { self.base_rtt / 4.0 } else { delay });
        if self.quick_adapt(now, is_marked, delay) {
            return;
        }
        match (is_marked, delay < self.target) {
            (false, true) => self.rise_below_target(bytes, delay),
            (false, false) => self.rise += FAIR_STEP * self.mtu * self.scale * bytes,
            (true, true) => {}
            (true, false) => self.cut(now),
        }
        self.set_window(self.window);
        self.adjust(now);
    }

    fn on_loss(&mut self, now: Time, _loss: Loss) {
        // The packet met a full queue, which holds one round trip's worth.
        self.note_delay(self.network_rtt);
        self.quick.to_ignore -= self.mtu;
        self.quick.has_lost = true;
        if !self.quick_adapt(seconds(now), true, 0.0) {
            self.set_window(self.window - self.mtu);
        }
    }
}
