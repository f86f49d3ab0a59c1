//! The programs on the hosts: they open each flow in its time, keep it supplied with messages, and close it.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::time::Duration;

use ferroce_sim::{Error, FlowId, FlowOptions, Node, Notice, SendLimits, Simulation};

use super::{bits_a_second, nanos};
use crate::limits;
use crate::report::FlowRow;
use crate::spec::Spec;
use crate::workload::{FlowSpec, Gate, Plan};

const RUNNING: &str = "running";
const STOPPED: &str = "stopped";
pub(super) const COMPLETED: &str = "completed";
pub(super) const FAILED: &str = "failed";
/// Flows whose own rate is kept over time: as many as a plot can tell apart.
pub(super) const TRACED: usize = 8;
/// The token of the alarm for the next start. Any other is the index of a flow to stop.
const START: u64 = u64::MAX;

/// A flow that has started.
struct Progress {
    id: FlowId,
    state: &'static str,
    /// In messages.
    posted: u64,
    completed: u64,
    ideal: Option<Duration>,
    ended: Option<Duration>,
    delivered_in_warmup: u64,
}

pub(super) struct Traffic {
    /// The flows that have yet to start at a set time, in that order.
    pending: VecDeque<FlowSpec>,
    gates: Vec<Gate<FlowSpec>>,
    /// Those that have started, each with its `Progress`.
    flows: Vec<FlowSpec>,
    started: Vec<Progress>,
    open: BTreeSet<usize>,
    /// In the send queues of the open flows.
    slots: u64,
    options: FlowOptions,
    delivered_by_closed: u64,
    /// The sum of the sizes, if every flow has one.
    total: Option<u64>,
    first_failure: Option<String>,
}

impl Traffic {
    pub(super) fn new(spec: &Spec, options: FlowOptions, sim: &mut Simulation) -> Self {
        let mut plan = Plan::default();
        for (stream, workload) in spec.workloads.iter().enumerate() {
            workload.generate(spec.seed, stream as u64, &mut plan);
        }
        let Plan { mut flows, gates } = plan;
        // The sort is stable, so the flows of a ring stay together.
        flows.sort_by_key(|flow| flow.start);
        if let Some(first) = flows.first() {
            sim.wake_at(first.start, START);
        }
        let total = flows.iter().chain(gates.iter().flat_map(|gate| &gate.waiting)).map(|flow| flow.size).sum();
        Self {
            pending: flows.into(),
            gates,
            flows: Vec::new(),
            started: Vec::new(),
            open: BTreeSet::new(),
            slots: 0,
            options,
            delivered_by_closed: 0,
            total,
            first_failure: None,
        }
    }

    /// The error is why the run cannot go on.
    pub(super) fn handle(&mut self, sim: &mut Simulation, notice: Notice) -> Result<(), String> {
        self.react(sim, notice).map_err(|refusal| format!("a host refused a flow: {refusal}"))?;
        let overloaded = |limit, what| Err(format!("more than {limit} {what} at once; the fabric is overloaded"));
        if self.open.len() as f64 > limits::FLOWS_AT_ONCE {
            overloaded(limits::FLOWS_AT_ONCE, "flows were open")
        } else if self.slots as f64 > limits::WRITES_AT_ONCE {
            overloaded(limits::WRITES_AT_ONCE, "WRITEs were posted")
        } else {
            Ok(())
        }
    }

    fn react(&mut self, sim: &mut Simulation, notice: Notice) -> Result<(), Error> {
        match notice {
            Notice::Wake(START) => self.start_due(sim),
            Notice::Wake(index) => self.close(sim, index as usize, STOPPED),
            Notice::Completed { tag, .. } => self.complete(sim, tag as usize),
            Notice::Delivered { tag, .. } => self.fire(sim, self.flows[tag as usize].fires.delivered),
            Notice::Failed { tag, reason, .. } => self.fail(sim, tag as usize, &reason),
            _ => Ok(()),
        }
    }

    fn start_due(&mut self, sim: &mut Simulation) -> Result<(), Error> {
        let due = self.pending.partition_point(|flow| flow.start <= sim.now());
        self.flows.extend(self.pending.drain(..due));
        let opened = self.open_new(sim)?;
        if let Some(next) = self.pending.front() {
            sim.wake_at(next.start, START);
        }
        opened.into_iter().try_for_each(|index| self.supply(sim, index))
    }

    fn fire(&mut self, sim: &mut Simulation, gate: Option<usize>) -> Result<(), Error> {
        let Some(gate) = gate else { return Ok(()) };
        self.flows.extend(self.gates[gate].fire().map(|flow| FlowSpec { start: sim.now(), ..flow }));
        self.open_new(sim)?.try_for_each(|index| self.supply(sim, index))
    }

    fn open_new(&mut self, sim: &mut Simulation) -> Result<Range<usize>, Error> {
        let first = self.started.len();
        for (index, flow) in self.flows.iter().enumerate().skip(first) {
            (self.options.queue_depth, self.options.read) = (flow.depth() as u32, flow.read);
            let id = sim.open_flow(flow.from, flow.to, &self.options)?;
            // A ring's flow waits for others, so what it takes alone says nothing.
            let ideal = flow.size.filter(|_| flow.ring.is_none()).map(|size| sim.ideal_time(id, size)).transpose()?;
            self.started.push(Progress {
                id,
                state: RUNNING,
                posted: 0,
                completed: 0,
                ideal,
                ended: None,
                delivered_in_warmup: 0,
            });
            self.open.insert(index);
            self.slots += flow.depth();
            if let Some(stop) = flow.stop {
                sim.wake_at(stop, index as u64);
            }
            if let (Some(size), Some(_)) = (flow.size, flow.fires.delivered) {
                sim.notify_delivered(id, size, index as u64)?;
            }
        }
        Ok(first..self.started.len())
    }

    /// The flows before and after this one in its ring.
    fn neighbours(&self, index: usize) -> Option<(usize, usize)> {
        let (place, hosts) = self.flows[index].ring?;
        Some((index - place + (place + hosts - 1) % hosts, index - place + (place + 1) % hosts))
    }

    fn supply(&mut self, sim: &mut Simulation, index: usize) -> Result<(), Error> {
        let received = self.neighbours(index).map_or(u64::MAX, |(before, _)| self.started[before].completed + 1);
        let (flow, progress) = (&self.flows[index], &mut self.started[index]);
        let allowed = flow.messages().min(progress.completed + flow.outstanding).min(received);
        while progress.state == RUNNING && progress.posted < allowed {
            let left = flow.size.map_or(u64::MAX, |size| size - progress.posted * flow.message);
            sim.post(progress.id, left.min(flow.message), index as u64)?;
            progress.posted += 1;
        }
        Ok(())
    }

    fn complete(&mut self, sim: &mut Simulation, index: usize) -> Result<(), Error> {
        self.started[index].completed += 1;
        if self.started[index].completed == self.flows[index].messages() {
            self.close(sim, index, COMPLETED)?;
            self.fire(sim, self.flows[index].fires.completed)?;
        }
        self.supply(sim, index)?;
        self.neighbours(index).map_or(Ok(()), |(_, after)| self.supply(sim, after))
    }

    fn fail(&mut self, sim: &mut Simulation, index: usize, reason: &str) -> Result<(), Error> {
        if self.first_failure.is_none() {
            self.first_failure = Some(format!("{}: {reason}", self.name(index)));
        }
        self.close(sim, index, FAILED)?;
        // The rest of a ring would wait for ever.
        let (place, hosts) = self.flows[index].ring.unwrap_or_default();
        (index - place..index - place + hosts).try_for_each(|other| self.close(sim, other, STOPPED))
    }

    fn close(&mut self, sim: &mut Simulation, index: usize, state: &'static str) -> Result<(), Error> {
        if !self.open.remove(&index) {
            return Ok(());
        }
        let progress = &mut self.started[index];
        (progress.state, progress.ended) = (state, Some(sim.now()));
        self.slots -= self.flows[index].depth();
        self.delivered_by_closed += sim.delivered(progress.id);
        sim.close_flow(progress.id)
    }

    pub(super) fn is_over(&self) -> bool {
        self.open.is_empty() && self.pending.is_empty()
    }

    /// Bytes, over all flows.
    pub(super) fn delivered(&self, sim: &Simulation) -> u64 {
        self.delivered_by_closed + self.open.iter().map(|&index| sim.delivered(self.started[index].id)).sum::<u64>()
    }

    pub(super) fn delivered_by_traced(&self, sim: &Simulation) -> [u64; TRACED] {
        std::array::from_fn(|index| self.started.get(index).map_or(0, |progress| sim.delivered(progress.id)))
    }

    pub(super) fn limits_of_traced(&self, sim: &Simulation) -> [SendLimits; TRACED] {
        std::array::from_fn(|index| {
            self.started.get(index).map(|progress| sim.send_limits(progress.id)).unwrap_or_default()
        })
    }

    pub(super) fn part_done(&self, sim: &Simulation) -> f64 {
        self.total.map_or(0.0, |total| self.delivered(sim) as f64 / total.max(1) as f64)
    }

    pub(super) fn end_warmup(&mut self, sim: &Simulation) {
        self.started.iter_mut().for_each(|progress| progress.delivered_in_warmup = sim.delivered(progress.id));
    }

    fn name(&self, index: usize) -> String {
        format!("{} to {}", Node::Host(self.flows[index].from), Node::Host(self.flows[index].to))
    }

    /// Only the first flows, and only while they compete: a few of many short ones would show nothing.
    pub(super) fn traced_names(&self) -> Vec<String> {
        let traced = (0..self.started.len().min(TRACED)).take_while(|&index| self.competes(index));
        traced.map(|index| self.name(index)).collect()
    }

    pub(super) fn competes(&self, index: usize) -> bool {
        self.flows[index].competes
    }

    /// The first flow's sender and receiver, before it starts.
    pub(super) fn first_ends(&self) -> (usize, usize) {
        self.pending.front().map_or((0, 0), |flow| (flow.from, flow.to))
    }

    pub(super) fn first_failure(&self) -> Option<String> {
        self.first_failure.clone()
    }

    pub(super) fn rows(&self, sim: &Simulation, warmup: Duration) -> Vec<FlowRow> {
        let row = |(index, (flow, progress)): (usize, (&FlowSpec, &Progress))| {
            let completion = progress.ended.filter(|_| progress.state == COMPLETED).map(|ended| ended - flow.start);
            let measured = progress.ended.unwrap_or(sim.now()).saturating_sub(flow.start.max(warmup));
            let (delivered, counters) = (sim.delivered(progress.id), sim.flow_counters(progress.id));
            FlowRow {
                flow: index,
                from: Node::Host(flow.from).to_string(),
                to: Node::Host(flow.to).to_string(),
                size_bytes: flow.size,
                start_ns: nanos(flow.start),
                state: progress.state,
                completion_ns: completion.map(nanos),
                slowdown: completion.zip(progress.ideal).map(|(took, ideal)| took.div_duration_f64(ideal)),
                delivered_bytes: delivered,
                throughput_bps: (!measured.is_zero())
                    .then(|| bits_a_second(delivered - progress.delivered_in_warmup, measured)),
                packets: counters.sent_pkts,
                retransmits: counters.retransmitted_pkts,
            }
        };
        self.flows.iter().zip(&self.started).enumerate().map(row).collect()
    }
}
