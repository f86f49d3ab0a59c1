//! What a fabric has done, and whether it has kept to real time. The fields' names are those of the JSON.

use std::time::Duration;

use ferroce_sim::{Delivery, Emulation};
use ferroce_soft::findings::{self, Severity};
use indicatif::DecimalBytes;
use serde::{Deserialize, Serialize};

use crate::output;

/// How much longer than in the simulator a packet's way or a round trip may take, on average, in a faithful run.
const TOLERANCE: f64 = 0.1;

/// The simulator's time beside the clock's.
#[derive(Default)]
pub(super) struct Timing {
    /// How long the largest frame takes at the rate to which the devices are held.
    frame_time: Duration,
    packets: u64,
    last_arrival: Duration,
    /// Summed over the packets, as is `lateness`.
    transit: Duration,
    lateness: Duration,
    worst_lateness: Duration,
    /// Packets that their host had no room for.
    pub overflowed: u64,
}

impl Timing {
    pub(super) fn new(frame_time: Duration) -> Self {
        Self { frame_time, ..Self::default() }
    }

    pub(super) fn add(&mut self, delivery: &Delivery, now: Duration) {
        let lateness = now.saturating_sub(delivery.arrived);
        (self.packets, self.last_arrival) = (self.packets + 1, delivery.arrived);
        self.transit += delivery.arrived - delivery.sent;
        self.lateness += lateness;
        self.worst_lateness = self.worst_lateness.max(lateness);
    }
}

#[derive(Default, Deserialize, Serialize)]
pub(crate) struct Summary {
    /// From the first packet's start to the last one's arrival.
    time_ns: u64,
    delivered: u64,
    kept_up: bool,
    mean_transit_ns: u64,
    mean_lateness_ns: u64,
    max_lateness_ns: u64,
    /// From a request's arrival to its host's answer, less the wait for one frame, which a NIC may have too.
    mean_response_ns: u64,
    /// Frames that were lost before the simulator had them.
    overflowed: u64,
    deadlock: Option<String>,
    /// Each direction of each link.
    links: Vec<Link>,
}

#[derive(Deserialize, Serialize)]
struct Link {
    from: String,
    to: String,
    rate_bps: u64,
    packets: u64,
    bytes: u64,
    peak_queue_bytes: u64,
    drops: u64,
    lost: u64,
    marks: u64,
    trims: u64,
    pauses: u64,
}

const EVENTS: [&str; 5] = ["drops", "lost", "marks", "trims", "pauses"];

impl Link {
    /// In the order of [`EVENTS`].
    fn events(&self) -> [u64; 5] {
        [self.drops, self.lost, self.marks, self.trims, self.pauses]
    }
}

impl Summary {
    /// `unread` counts the frames that the socket had no room for.
    pub(super) fn new(emulation: &Emulation, timing: &Timing, unread: u64) -> Self {
        let network = emulation.network();
        let link = |port| {
            let ((from, to), stats) = (network.ends(port), network.port_stats(port));
            Link {
                from: from.to_string(),
                to: to.to_string(),
                rate_bps: network.link(port).rate,
                packets: stats.packets,
                bytes: stats.bytes,
                peak_queue_bytes: stats.peak_queue,
                drops: stats.drops,
                lost: stats.lost,
                marks: stats.marks,
                trims: stats.trims,
                pauses: stats.pauses,
            }
        };
        let mean = |sum: Duration| (sum.as_nanos() / u128::from(timing.packets.max(1))) as u64;
        let mut summary = Self {
            time_ns: timing.last_arrival.as_nanos() as u64,
            delivered: timing.packets,
            kept_up: false,
            mean_transit_ns: mean(timing.transit),
            mean_lateness_ns: mean(timing.lateness),
            max_lateness_ns: timing.worst_lateness.as_nanos() as u64,
            mean_response_ns: emulation.mean_response_time().saturating_sub(timing.frame_time).as_nanos() as u64,
            overflowed: timing.overflowed + unread,
            deadlock: network.deadlock().map(ToString::to_string),
            links: network.ports().map(link).collect(),
        };
        summary.kept_up = summary.distortion().is_none();
        summary
    }

    /// Ends a run: prints the totals, and records what went wrong as findings.
    pub(in crate::cluster) fn conclude(&self, quiet: bool) {
        if !quiet {
            output::tell(self.totals());
        }
        if let Some(deadlock) = &self.deadlock {
            findings::record(Severity::Error, "pfc-deadlock", deadlock);
        }
        // Also when quiet, since the run's figures are wrong.
        if let Some(distortion) = self.distortion() {
            output::tell(&distortion);
            findings::record(Severity::Warning, "slow-fabric", distortion);
        }
    }

    /// The totals, and a table of the links that have been used.
    pub(crate) fn lines(&self) -> Vec<String> {
        let mut lines = vec![self.totals()];
        lines.extend(self.distortion().into_iter().chain(self.deadlock.clone()));
        let mut row = |[link, sent, load, queue]: [&str; 4], events: [String; 5]| {
            let events = events.map(|count| format!("{count:>8}")).concat();
            lines.push(format!("  {link:<14}{sent:>10}{load:>6}{queue:>12}{events}"));
        };
        let mut used = self.links.iter().filter(|link| link.packets > 0).peekable();
        if used.peek().is_some() {
            row(["link", "sent", "load", "peak queue"], EVENTS.map(String::from));
        }
        for link in used {
            let capacity = link.rate_bps as f64 / 8.0 * Duration::from_nanos(self.time_ns).as_secs_f64();
            let load = format!("{:.0}%", (link.bytes as f64 / capacity).min(1.0) * 100.0);
            let [sent, queue] = [link.bytes, link.peak_queue_bytes].map(|bytes| DecimalBytes(bytes).to_string());
            let name = format!("{} -> {}", link.from, link.to);
            row([&name, &sent, &load, &queue], link.events().map(|count| count.to_string()));
        }
        lines
    }

    fn totals(&self) -> String {
        if self.links.iter().all(|link| link.packets == 0) {
            return "no RoCE packet has entered the fabric".into();
        }
        let sum = |index: usize| self.links.iter().map(|link| link.events()[index]).sum::<u64>();
        let events: Vec<_> = EVENTS.iter().enumerate().map(|(index, name)| format!("{name} {}", sum(index))).collect();
        let verdict = if self.kept_up { "; the machine kept up" } else { "" };
        let (packets, time) = (self.delivered, Duration::from_nanos(self.time_ns));
        format!("the fabric delivered {packets} packets in {time:.1?} ({}){verdict}", events.join(", "))
    }

    fn distortion(&self) -> Option<String> {
        let [transit, lateness, worst, response] =
            [self.mean_transit_ns, self.mean_lateness_ns, self.max_lateness_ns, self.mean_response_ns]
                .map(Duration::from_nanos);
        let advice = "lower the scenario's rates, raise its delays or its MTU, or free a core";
        let cause = if self.overflowed > 0 {
            let advice = "free a core, or send less UD and UC over a slow or paused link";
            format!("{} frames were lost before they reached a link; {advice}", self.overflowed)
        } else if lateness > transit.mul_f64(TOLERANCE) {
            format!(
                "packets that take {transit:.1?} on average came {lateness:.1?} late, at worst {worst:.1?}; {advice}"
            )
        } else if response > transit.mul_f64(2.0 * TOLERANCE) {
            format!("hosts needed {response:.1?} on average to answer packets that take {transit:.1?}; {advice}")
        } else {
            return None;
        };
        Some(format!("the machine could not keep up with the fabric, so this run is distorted: {cause}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_is_distorted_by_late_packets_by_slow_hosts_or_by_one_lost_frame() {
        let is_distorted = |mean_lateness_ns, mean_response_ns, overflowed| {
            let summary = Summary { mean_lateness_ns, mean_response_ns, overflowed, ..Summary::default() };
            Summary { mean_transit_ns: 1000, ..summary }.distortion().is_some()
        };
        assert!(!is_distorted(99, 199, 0));
        assert!(is_distorted(101, 0, 0) && is_distorted(0, 201, 0) && is_distorted(0, 0, 1));
    }
}
