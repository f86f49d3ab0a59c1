//! One run: the traffic of a [`Spec`] on the simulator, under measurement.

mod capture;
mod gauges;
mod paths;
mod traffic;

use std::time::Duration;

use ferroce_sim::{Error, FlowOptions, NicSpec, Simulation};

use self::capture::Recorder;
use self::gauges::Gauges;
use self::traffic::Traffic;
use crate::limits;
use crate::report::{Detail, Outcome, PortRow, Run};
use crate::spec::{Point, Spec};
use crate::statistics::{Spread, fairness};

/// `capture_bytes` is the most that the capture may hold, if there is to be one.
pub(crate) fn simulate(
    point: Point,
    spec: &Spec,
    capture_bytes: Option<usize>,
    progress: &mut dyn FnMut(f64),
) -> Result<Run, Error> {
    let (nic, flow_options) = hosts(spec);
    let mut sim = Simulation::new(&spec.topology, &spec.switch, &nic, spec.seed)?;
    spec.events.iter().try_for_each(|event| sim.network_mut().schedule(event))?;
    sim.record_round_trips();
    let mut traffic = Traffic::new(spec, flow_options, &mut sim);
    let (sender, receiver) = traffic.first_ends();
    let paths = paths::choose(sim.network(), &spec.events, sender);
    let path_names =
        paths.iter().map(|&port| sim.network().ends(port)).map(|(from, to)| format!("{from} to {to}")).collect();
    let mut gauges = Gauges::new(&sim, spec, paths);
    let recorder = capture_bytes.map(|room| Recorder::attach(&mut sim, &spec.capture, receiver, room));
    let recorder = recorder.transpose()?;

    let end = spec.duration.unwrap_or(limits::TIME);
    let outcome = loop {
        if let Some(outcome) = ending(spec, &traffic, &sim) {
            break outcome;
        }
        match sim.run_until(gauges.due().min(end)) {
            Ok(Some(notice)) => {
                if let Err(refusal) = traffic.handle(&mut sim, notice) {
                    break Outcome::Stopped(refusal);
                }
            }
            Ok(None) => {
                if let Some(recorder) = &recorder {
                    recorder.steer(&mut sim);
                }
                if gauges.read(&mut sim, &mut traffic) {
                    progress(traffic.part_done(&sim).max(sim.now().div_duration_f64(end)));
                }
            }
            Err(deadlock) => break Outcome::Deadlock(deadlock.to_string()),
        }
    };

    let measured = gauges.finish(&mut sim, &traffic);
    let flows = traffic.rows(&sim, spec.warmup);
    let count = |state| flows.iter().filter(|flow| flow.state == state).count() as u64;
    let counted = || flows.iter().filter(|flow| flow.start_ns >= nanos(spec.warmup));
    let rates: Vec<_> =
        flows.iter().filter(|flow| traffic.competes(flow.flow)).filter_map(|flow| flow.throughput_bps).collect();
    let sum = |of: fn(&PortRow) -> u64| measured.ports.iter().map(of).sum();
    Ok(Run {
        case: point.case,
        sweep: point.values,
        seed: spec.seed,
        controller: spec.transport.choices[0].name.clone(),
        multipath: spec.transport.choices[1].name.clone(),
        outcome,
        time_ns: nanos(sim.now()),
        flows: flows.len() as u64,
        completed: count(traffic::COMPLETED),
        failed: count(traffic::FAILED),
        first_failure: traffic.first_failure(),
        throughput_bps: measured.throughput_bps,
        link_bps: measured.ports.iter().map(|port| port.link_bps).fold(0.0, f64::max),
        fairness: fairness(&rates),
        queue_bytes: measured.queue,
        rtt_ns: measured.rtt,
        completion_ns: Spread::of(counted().filter_map(|flow| Some(flow.completion_ns? as f64))),
        slowdown: Spread::of(counted().filter_map(|flow| flow.slowdown)),
        packets: flows.iter().map(|flow| flow.packets).sum(),
        retransmits: flows.iter().map(|flow| flow.retransmits).sum(),
        drops: sum(|port| port.drops),
        trims: sum(|port| port.trims),
        lost: sum(|port| port.lost),
        marks: sum(|port| port.marks),
        pauses: sum(|port| port.pauses),
        detail: Detail {
            flows,
            ports: measured.ports,
            series: measured.series,
            traced: traffic.traced_names(),
            paths: path_names,
            warmup_ns: nanos(spec.warmup),
            capture: recorder.map(Recorder::finish),
        },
    })
}

/// How the run has ended, if it has.
fn ending(spec: &Spec, traffic: &Traffic, sim: &Simulation) -> Option<Outcome> {
    let now = sim.now();
    let stopped = |reason: String| Some(Outcome::Stopped(reason));
    if traffic.is_over() && now.is_zero() {
        stopped("no flow arrived; raise the load, or the time".into())
    } else if traffic.is_over() && now <= spec.warmup {
        stopped("every flow ended during the warm-up, so nothing was measured".into())
    } else if traffic.is_over() || spec.duration == Some(now) {
        Some(Outcome::Finished)
    } else if now == limits::TIME {
        stopped("flows were still under way, and that is the limit of virtual time".into())
    } else if sim.network().packets_under_way() > limits::PACKETS_AT_ONCE {
        stopped(format!("more than {} packets were on wires and in queues at once", limits::PACKETS_AT_ONCE))
    } else {
        None
    }
}

pub(crate) fn hosts(spec: &Spec) -> (NicSpec, FlowOptions) {
    // No path has more links than half of the largest ring, and a host's at each end.
    let links = (spec.topology.switches() + 1).min(limits::RING_SWITCHES / 2 + 2) as u32;
    let round_trip = 2 * links * spec.topology.links().map(|(.., link)| link.delay).max().unwrap_or_default();
    let spec = &spec.transport;
    let (mut nic, mut flow) = (NicSpec::default(), FlowOptions::default());
    (nic.transport, nic.ack_every) = (spec.transport.clone(), spec.ack_every as u32);
    // The QP's own timer, 4.096 us times a power of two, must outlast the scenario's timeout and its paths.
    flow.timeout = (14..31).find(|power| 4096 << power > spec.patience.max(2 * round_trip).as_nanos()).unwrap_or(31);
    (flow.mtu, flow.retry_count) = (spec.mtu, 7);
    (nic, flow)
}

fn nanos(time: Duration) -> u64 {
    time.as_nanos() as u64
}

fn bits_a_second(bytes: u64, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { (bytes as f64 * 8.0 / time.as_secs_f64()).round() }
}
