//! Swift's sender.

use std::time::Duration;

use crate::{Ack, CongestionControl, Connection, Controller, Feedback, Loss, Time};

/// Swift (Kumar et al., SIGCOMM 2020): a window that holds the round trip at a target, and paces below one packet.
///
/// It uses only standard RoCEv2. This is its fabric window, with flow scaling; it has no endpoint window, and does
/// not scale by hops. The steps are those of the Swift in htsim.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Swift {
    /// The round trip that a large window aims at. `None` is one and a half base round trips.
    pub base_target: Option<Duration>,
    /// The most that the target rises as the window shrinks from 100 packets to 0.1. `None` is five times `base_target`.
    pub flow_scaling: Option<Duration>,
    /// The packets that a round trip below the target adds: 1.
    pub additive_step: f64,
    /// The strength of a cut: 0.8.
    pub beta: f64,
    /// The most that one cut takes, and what a loss does: 0.5.
    pub max_cut: f64,
}

impl Default for Swift {
    fn default() -> Self {
        Self { base_target: None, flow_scaling: None, additive_step: 1.0, beta: 0.8, max_cut: 0.5 }
    }
}

/// In packets.
const MIN_WINDOW: f64 = 0.001;
const SCALED_WINDOWS: [f64; 2] = [0.1, 100.0];
/// So many timeouts in a row take the window to its least.
const TIMEOUTS_TO_RESET: u32 = 5;

impl CongestionControl for Swift {
    fn start(&self, connection: &Connection) -> Box<dyn Controller> {
        let (mtu, rtt) = (f64::from(connection.mtu), connection.base_rtt);
        let base_target = self.base_target.unwrap_or(rtt * 3 / 2).as_secs_f64();
        let range = self.flow_scaling.map_or(5.0 * base_target, |range| range.as_secs_f64());
        // More than this cannot be in flight without exceeding every target.
        let max_window = ((base_target + range) * connection.line_rate / 8.0 / mtu).max(1.0);
        let window = (connection.bdp() / mtu).clamp(1.0, max_window);
        Box::new(Sender {
            parameters: *self,
            mtu,
            base_target,
            range,
            max_window,
            window,
            rtt,
            last_cut: None,
            timeouts: 0,
        })
    }

    fn feedback(&self) -> Feedback {
        Feedback { cnp_interval: Duration::MAX, ack_interval: Some(0), round_trips: true, ..Feedback::default() }
    }
}

struct Sender {
    parameters: Swift,
    mtu: f64,
    /// In seconds.
    base_target: f64,
    range: f64,
    /// In packets.
    max_window: f64,
    window: f64,
    rtt: Duration,
    last_cut: Option<Time>,
    timeouts: u32,
}

impl Sender {
    /// A queue grows with the square root of the number of flows, which a small window betrays.
    fn target(&self) -> f64 {
        let [least, most] = SCALED_WINDOWS.map(|window| window.sqrt().recip());
        self.base_target + self.range * ((self.window.sqrt().recip() - most) / (least - most)).clamp(0.0, 1.0)
    }

    fn cut(&mut self, now: Time, part: f64) {
        if self.last_cut.is_none_or(|last| now - last >= self.rtt) {
            self.window = (self.window * (1.0 - part.min(self.parameters.max_cut))).max(MIN_WINDOW);
            self.last_cut = Some(now);
        }
    }
}

impl Controller for Sender {
    fn window(&self) -> u64 {
        (self.window * self.mtu) as u64
    }

    fn rate(&self) -> f64 {
        if self.window < 1.0 { 8.0 * self.window * self.mtu / self.rtt.as_secs_f64() } else { f64::INFINITY }
    }

    fn on_ack(&mut self, now: Time, ack: &Ack<'_>) {
        (self.rtt, self.timeouts) = (ack.rtt.unwrap_or(self.rtt), 0);
        let (delay, target) = (self.rtt.as_secs_f64(), self.target());
        if delay < target {
            let rise = self.parameters.additive_step * ack.bytes as f64 / self.mtu / self.window.max(1.0);
            self.window = (self.window + rise).min(self.max_window);
        } else {
            self.cut(now, self.parameters.beta * (delay - target) / delay);
        }
    }

    fn on_loss(&mut self, now: Time, loss: Loss) {
        self.timeouts = if loss == Loss::Timeout { self.timeouts.saturating_add(1) } else { 0 };
        if self.timeouts >= TIMEOUTS_TO_RESET {
            self.window = MIN_WINDOW;
        }
        self.cut(now, 1.0);
    }
}
