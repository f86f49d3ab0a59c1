//! What is measured as time passes: queues, round trips and rates.
//!
//! A run's length is not known beforehand, so sampling starts fast and halves its pace whenever the series is full.

use std::time::Duration;

use ferroce_sim::{Node, PortId, PortStats, SendLimits, Simulation};
use hdrhistogram::Histogram;

use super::traffic::{TRACED, Traffic};
use super::{bits_a_second, nanos};
use crate::report::{FlowMoment, Moment, PortRow};
use crate::spec::Spec;
use crate::statistics::Spread;

const FIRST_PERIOD: Duration = Duration::from_nanos(250);
/// A run of any length ends with between half of these and all.
const MOST_STRETCHES: usize = 512;
const SAMPLES_A_STRETCH: u32 = 16;
/// Preamble and gap, which a port's byte count leaves out.
const BETWEEN_FRAMES: u64 = 20;

/// A part of the run. The byte counts are totals at its end.
#[derive(Clone, Default)]
struct Stretch {
    end: Duration,
    delivered: u64,
    traced: [u64; TRACED],
    paths: [u64; TRACED],
    /// At its end.
    limits: [SendLimits; TRACED],
    queue_sum: u64,
    queue_max: u64,
    samples: u32,
}

pub(super) struct Gauges {
    period: Duration,
    next_sample: Duration,
    warmup: Duration,
    warm: bool,
    switch_ports: Vec<PortId>,
    /// The ports whose load is kept over time.
    paths: Vec<PortId>,
    stretches: Vec<Stretch>,
    current: Stretch,
    /// Each sample counts for its period.
    queue: Histogram<u64>,
    rtt: Histogram<u64>,
    /// For every port: its counts at the end of the warm-up, with its deepest queue since.
    ports: Vec<PortStats>,
    /// For every port, the highest rate that it has at any time.
    top_rates: Vec<u64>,
    delivered_in_warmup: u64,
}

pub(super) struct Measured {
    pub(super) throughput_bps: f64,
    pub(super) queue: Option<Spread>,
    pub(super) rtt: Option<Spread>,
    pub(super) ports: Vec<PortRow>,
    pub(super) series: Vec<Moment>,
}

impl Gauges {
    pub(super) fn new(sim: &Simulation, spec: &Spec, paths: Vec<PortId>) -> Self {
        let (network, warmup) = (sim.network(), spec.warmup);
        let top_rate = |port| {
            let (from, to) = network.ends(port);
            let nearby = spec.events.iter().filter(|event| event.node == from || event.node == to);
            nearby.filter_map(|event| event.rate).fold(network.link(port).rate, u64::max)
        };
        let histogram = || Histogram::new(3).expect("three digits are a valid precision");
        Self {
            period: FIRST_PERIOD,
            next_sample: FIRST_PERIOD,
            warmup,
            warm: warmup.is_zero(),
            switch_ports: network.ports().filter(|&port| matches!(network.ends(port).0, Node::Switch(_))).collect(),
            paths,
            stretches: Vec::new(),
            current: Stretch::default(),
            queue: histogram(),
            rtt: histogram(),
            ports: vec![PortStats::default(); network.ports().len()],
            top_rates: network.ports().map(top_rate).collect(),
            delivered_in_warmup: 0,
        }
    }

    /// When [`read`](Self::read) must be called next.
    pub(super) fn due(&self) -> Duration {
        if self.warm { self.next_sample } else { self.next_sample.min(self.warmup) }
    }

    /// Takes the measurements that are due, and returns whether they ended a stretch.
    pub(super) fn read(&mut self, sim: &mut Simulation, traffic: &mut Traffic) -> bool {
        self.take_round_trips(sim);
        let sampling = sim.now() == self.next_sample;
        if sampling {
            self.sample_queues(sim);
        }
        if !self.warm && sim.now() == self.warmup {
            self.take_peaks(sim);
            traffic.end_warmup(sim);
            self.ports = sim.network().ports().map(|port| sim.network().port_stats(port)).collect();
            (self.warm, self.delivered_in_warmup) = (true, traffic.delivered(sim));
        }
        let full = self.current.samples == SAMPLES_A_STRETCH;
        if full {
            self.end_stretch(sim, traffic);
        }
        if sampling {
            self.next_sample += self.period;
        }
        full
    }

    fn take_round_trips(&mut self, sim: &mut Simulation) {
        for trip in sim.take_round_trips().filter(|trip| trip.at > self.warmup) {
            record(&mut self.rtt, nanos(trip.time), 1);
        }
    }

    fn sample_queues(&mut self, sim: &Simulation) {
        let deepest = self.switch_ports.iter().map(|&port| sim.network().port_stats(port).queue).max().unwrap_or(0);
        self.current.queue_sum += deepest;
        self.current.samples += 1;
        if self.warm {
            record(&mut self.queue, deepest, nanos(self.period) / nanos(FIRST_PERIOD));
        }
    }

    fn take_peaks(&mut self, sim: &mut Simulation) {
        let network = sim.network();
        for (port, kept) in network.ports().zip(&mut self.ports) {
            let peak = network.port_stats(port).peak_queue;
            kept.peak_queue = kept.peak_queue.max(peak);
            if matches!(network.ends(port).0, Node::Switch(_)) {
                self.current.queue_max = self.current.queue_max.max(peak);
            }
        }
        sim.network_mut().reset_peaks();
    }

    fn end_stretch(&mut self, sim: &mut Simulation, traffic: &Traffic) {
        self.take_peaks(sim);
        let (end, delivered, traced) = (sim.now(), traffic.delivered(sim), traffic.delivered_by_traced(sim));
        let sent = |path| self.paths.get(path).map_or(0, |&port| wire_bytes(&sim.network().port_stats(port)));
        let (paths, limits) = (std::array::from_fn(sent), traffic.limits_of_traced(sim));
        self.stretches.push(Stretch { end, delivered, traced, paths, limits, ..std::mem::take(&mut self.current) });
        if self.stretches.len() == MOST_STRETCHES {
            self.stretches = self.stretches.chunks(2).map(|pair| pair[0].followed_by(&pair[1])).collect();
            self.period *= 2;
        }
    }

    pub(super) fn finish(mut self, sim: &mut Simulation, traffic: &Traffic) -> Measured {
        self.take_round_trips(sim);
        // The rest is too short for a rate of its own.
        if let Some(last) = self.stretches.pop() {
            self.current = last.followed_by(&self.current);
        }
        self.end_stretch(sim, traffic);
        let time = sim.now().saturating_sub(self.warmup);
        let ports = sim.network().ports().zip(&self.ports).zip(&self.top_rates);
        let ports = ports.map(|((port, kept), &top_rate)| port_row(sim, port, kept, time, top_rate));
        let of_switches =
            sim.network().ports().zip(&self.ports).filter(|(port, _)| self.switch_ports.binary_search(port).is_ok());
        let deepest = of_switches.map(|(_, kept)| kept.peak_queue).max().unwrap_or(0);
        Measured {
            throughput_bps: bits_a_second(traffic.delivered(sim) - self.delivered_in_warmup, time),
            queue: Spread::of_histogram(&self.queue).map(|spread| spread.with_max(deepest as f64)),
            rtt: Spread::of_histogram(&self.rtt),
            ports: ports.collect(),
            series: self.series(traffic.traced_names().len()),
        }
    }

    fn series(&self, traced: usize) -> Vec<Moment> {
        let start = Stretch::default();
        let moment = |(before, stretch): (&Stretch, &Stretch)| {
            let rate = |from: u64, to: u64| bits_a_second(to - from, stretch.end - before.end);
            let flow = |flow: usize| FlowMoment {
                throughput_bps: rate(before.traced[flow], stretch.traced[flow]),
                window_bytes: stretch.limits[flow].window,
                rate_bps: stretch.limits[flow].rate.map(f64::round),
            };
            Moment {
                time_ns: nanos(stretch.end),
                throughput_bps: rate(before.delivered, stretch.delivered),
                queue_mean_bytes: (stretch.queue_sum as f64 / f64::from(stretch.samples.max(1))).round(),
                queue_max_bytes: stretch.queue_max,
                flows: (0..traced).map(flow).collect(),
                paths_bps: (0..self.paths.len()).map(|path| rate(before.paths[path], stretch.paths[path])).collect(),
            }
        };
        [&start].into_iter().chain(&self.stretches).zip(&self.stretches).map(moment).collect()
    }
}

impl Stretch {
    fn followed_by(&self, next: &Self) -> Self {
        let (queue_sum, samples) = (self.queue_sum + next.queue_sum, self.samples + next.samples);
        Self { queue_sum, samples, queue_max: self.queue_max.max(next.queue_max), ..*next }
    }
}

fn record(histogram: &mut Histogram<u64>, value: u64, count: u64) {
    histogram.record_n(value, count).expect("the histogram grows to hold any time or queue");
}

fn wire_bytes(stats: &PortStats) -> u64 {
    stats.bytes + stats.packets * BETWEEN_FRAMES
}

fn port_row(sim: &Simulation, port: PortId, kept: &PortStats, time: Duration, top_rate: u64) -> PortRow {
    let network = sim.network();
    let ((from, to), now) = (network.ends(port), network.port_stats(port));
    let bytes = wire_bytes(&now) - wire_bytes(kept);
    PortRow {
        from: from.to_string(),
        to: to.to_string(),
        // A frame counts from its first bit, so the last one may not have left yet.
        link_bps: bits_a_second(bytes, time).min(top_rate as f64),
        queue_mean_bytes: (now.queue_integral - kept.queue_integral).checked_div(time.as_nanos()).unwrap_or(0) as f64,
        queue_max_bytes: kept.peak_queue,
        packets: now.packets,
        drops: now.drops,
        trims: now.trims,
        lost: now.lost,
        marks: now.marks,
        pauses: now.pauses,
        paused_ns: nanos(now.paused),
    }
}
