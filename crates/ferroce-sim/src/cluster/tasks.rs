//! Whose turn it is. One task runs at a time, and the next is chosen by virtual time alone.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Condvar};
use std::thread::{self, ThreadId};

use ferroce_provider::{Errno, Error, Result};

/// So many polls in a row find nothing at no cost, which keeps those before a sleep out of every measured time.
const FREE_POLLS: u32 = 16;
/// What a further one takes, in nanoseconds.
const POLL_TIME: u64 = 100;
/// A poll takes at least this part of the time that polls have been in vain, so that a long spin is soon over.
const SPIN_DIVISOR: u64 = 1024;

/// What ends a wait before its time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Interest {
    Nothing,
    /// A host has an event, on any channel.
    Events(usize),
    /// A host's NIC has done anything.
    Activity(usize),
    /// A task has ended.
    End(usize),
    /// A task's own waker has been woken.
    Unpark(usize),
    /// Any wakers have run.
    Wakers,
}

#[derive(Default)]
pub(super) struct Task {
    pub(super) thread: Option<ThreadId>,
    pub(super) turn: Arc<Condvar>,
    /// The task whose scope it belongs to.
    parent: Option<usize>,
    wait: Option<(u64, Interest)>,
    /// Why its wait could not go on.
    pub(super) failure: Option<Error>,
    /// Whether it is to unwind at its next wait.
    pub(super) aborted: bool,
    pub(super) ended: bool,
    /// Whether its waker has been woken since it last parked.
    pub(super) unparked: bool,
    empty_polls: u32,
    spinning_since: Option<u64>,
}

pub(super) struct Tasks {
    pub(super) tasks: Vec<Task>,
    pub(super) running: usize,
    pub(super) ready: VecDeque<usize>,
    by_time: BTreeSet<(u64, usize)>,
    by_interest: BTreeSet<(Interest, usize)>,
}

impl Tasks {
    /// The calling thread is the first task.
    pub(super) fn new() -> Self {
        let (ready, by_time, by_interest) = Default::default();
        let tasks = vec![Task { thread: Some(thread::current().id()), ..Task::default() }];
        Self { tasks, running: 0, ready, by_time, by_interest }
    }

    /// The calling task.
    pub(super) fn current(&self) -> Result<usize> {
        if self.tasks[self.running].thread != Some(thread::current().id()) {
            return Err(Errno::EPERM.because(
                "in virtual time, only the thread that made the cluster and the tasks of Cluster::scope may wait or \
                 poll; other threads need Cluster::in_real_time",
            ));
        }
        Ok(self.running)
    }

    /// Adds a task, which runs after those that are ready now.
    pub(super) fn add(&mut self, parent: usize) -> usize {
        self.tasks.push(Task { parent: Some(parent), aborted: self.tasks[parent].aborted, ..Task::default() });
        self.ready.push_back(self.tasks.len() - 1);
        self.tasks.len() - 1
    }

    pub(super) fn park(&mut self, task: usize, until: u64, interest: Interest) {
        self.tasks[task].wait = Some((until, interest));
        self.by_time.insert((until, task));
        self.by_interest.insert((interest, task));
    }

    fn unpark(&mut self, task: usize) {
        if let Some((until, interest)) = self.tasks[task].wait.take() {
            self.by_time.remove(&(until, task));
            self.by_interest.remove(&(interest, task));
            self.ready.push_back(task);
        }
    }

    pub(super) fn wake(&mut self, interest: Interest) {
        while let Some(&(_, task)) = self.by_interest.range((interest, 0)..=(interest, usize::MAX)).next() {
            self.unpark(task);
        }
    }

    pub(super) fn next_deadline(&self) -> u64 {
        self.by_time.first().map_or(u64::MAX, |first| first.0)
    }

    pub(super) fn wake_due(&mut self, now: u64) {
        while let Some(&(_, task)) = self.by_time.first().filter(|first| first.0 <= now) {
            self.unpark(task);
        }
    }

    /// Ends every wait on the fabric with an error. Those who wait for a task see it end.
    pub(super) fn fail_all(&mut self, error: &Error) {
        for task in 0..self.tasks.len() {
            if self.tasks[task].wait.is_some_and(|wait| !matches!(wait.1, Interest::End(_))) {
                self.tasks[task].failure = Some(error.clone());
                self.unpark(task);
            }
        }
    }

    /// Has a task unwind, and all that it has started. A child comes after its parent.
    pub(super) fn abort(&mut self, first: usize) {
        let mut doomed = BTreeSet::new();
        for task in first..self.tasks.len() {
            if task == first || self.tasks[task].parent.is_some_and(|parent| doomed.contains(&parent)) {
                doomed.insert(task);
                self.tasks[task].aborted = true;
                self.unpark(task);
            }
        }
    }

    /// Notes a poll that found nothing, and returns the nanoseconds that it takes.
    pub(super) fn poll_time(&mut self, task: usize, now: u64) -> u64 {
        let task = &mut self.tasks[task];
        if task.empty_polls < FREE_POLLS {
            task.empty_polls += 1;
            return 0;
        }
        POLL_TIME.max((now - *task.spinning_since.get_or_insert(now)) / SPIN_DIVISOR)
    }

    /// Notes that the running task has found something, or has `slept`.
    pub(super) fn stop_spinning(&mut self, slept: bool) {
        let task = &mut self.tasks[self.running];
        task.spinning_since = None;
        if slept {
            task.empty_polls = 0;
        }
    }
}
