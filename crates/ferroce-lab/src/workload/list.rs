//! Flows that a file lists one by one, and the triggers by which the end of one starts others.

use std::collections::VecDeque;
use std::time::Duration;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct FlowList {
    pub(crate) flows: Vec<ListedFlow>,
    pub(crate) triggers: Vec<Trigger>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ListedFlow {
    pub(crate) line: usize,
    pub(crate) from: usize,
    pub(crate) to: usize,
    pub(crate) size: u64,
    /// The size of its messages, if the file chooses that.
    pub(crate) message: Option<u64>,
    pub(crate) start: Start,
    pub(crate) fires: Fires,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Start {
    At(Duration),
    Trigger(usize),
}

/// The triggers that a flow fires.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Fires {
    /// When the receiver has its last byte.
    pub(crate) delivered: Option<usize>,
    /// When the sender knows that.
    pub(crate) completed: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Trigger {
    /// Starts all of its flows once it has fired so often.
    AllAfter(u64),
    /// Starts the next of its flows each time.
    OneEach,
}

/// A trigger in a run, with the flows that still wait for it.
pub(crate) struct Gate<T> {
    trigger: Trigger,
    fired: u64,
    pub(crate) waiting: VecDeque<T>,
}

impl<T> Gate<T> {
    pub(crate) fn new(trigger: Trigger) -> Self {
        Self { trigger, fired: 0, waiting: VecDeque::new() }
    }

    /// The flows that start now.
    pub(crate) fn fire(&mut self) -> impl Iterator<Item = T> {
        self.fired += 1;
        let count = match self.trigger {
            Trigger::AllAfter(needed) if self.fired < needed => 0,
            Trigger::AllAfter(_) => self.waiting.len(),
            Trigger::OneEach => self.waiting.len().min(1),
        };
        self.waiting.drain(..count)
    }
}

impl ListedFlow {
    pub(crate) fn new(line: usize, from: usize, to: usize, size: u64) -> Self {
        Self { line, from, to, size, message: None, start: Start::At(Duration::ZERO), fires: Fires::default() }
    }
}

impl FlowList {
    /// The first flow that would still wait when all others have ended.
    pub(crate) fn never_started(&self) -> Option<&ListedFlow> {
        let (mut gates, mut started): (Vec<_>, _) =
            (self.triggers.iter().copied().map(Gate::new).collect(), Vec::new());
        for flow in &self.flows {
            match flow.start {
                Start::At(_) => started.push(flow),
                Start::Trigger(gate) => gates[gate].waiting.push_back(flow),
            }
        }
        while let Some(flow) = started.pop() {
            for gate in [flow.fires.delivered, flow.fires.completed].into_iter().flatten() {
                started.extend(gates[gate].fire());
            }
        }
        gates.into_iter().flat_map(|gate| gate.waiting).min_by_key(|flow| flow.line)
    }
}
