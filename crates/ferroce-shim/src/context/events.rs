//! Counts the events that a program has read and not acknowledged, since destroying their object waits for those.

use std::collections::HashMap;
use std::sync::{Condvar, Mutex};

use ferroce_provider::Result;

use crate::call::lock;
use crate::explain;

#[derive(Default)]
pub(super) struct Unacknowledged {
    /// By the object's address.
    counts: Mutex<HashMap<u64, Count>>,
    acknowledged: Condvar,
}

/// The events of an object that were read less those that were acknowledged.
#[derive(Default)]
struct Count {
    events: i64,
    is_of_cq: bool,
}

/// Where an event has come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    CompletionChannel,
    Device,
}

impl Unacknowledged {
    pub(super) fn is_unlocked(&self) -> bool {
        self.counts.try_lock().is_ok()
    }

    /// Takes an event, and counts it against the object that `about` names, if any.
    ///
    /// One lock covers both steps, so that a thread that destroys the object cannot slip between them.
    pub(super) fn take<E>(
        &self,
        source: Source,
        take: impl FnOnce() -> Result<Option<E>>,
        about: impl FnOnce(&E) -> Option<u64>,
    ) -> Result<Option<E>> {
        let mut counts = lock(&self.counts);
        let event = take()?;
        if let Some(object) = event.as_ref().and_then(about) {
            let count = counts.entry(object).or_default();
            count.events += 1;
            count.is_of_cq |= source == Source::CompletionChannel;
        }
        Ok(event)
    }

    pub(super) fn acknowledge(&self, source: Source, object: u64, events: u32) {
        let mut counts = lock(&self.counts);
        let count = counts.entry(object).or_default();
        count.events -= i64::from(events);
        count.is_of_cq |= source == Source::CompletionChannel;
        self.acknowledged.notify_all();
    }

    /// Waits until an object's events are acknowledged, each exactly once, as libibverbs does.
    pub(super) fn wait(&self, kind: &str, object: u64) {
        let outstanding = |counts: &HashMap<u64, Count>| counts.get(&object).map_or(0, |count| count.events);
        let describe = |counts: &HashMap<u64, Count>| {
            let is_cq = counts.get(&object).is_some_and(|count| count.is_of_cq);
            let is_opposite =
                |count: &Count| is_cq && count.is_of_cq && count.events.signum() == -outstanding(counts).signum();
            let mistaken = counts.iter().find(|(_, count)| is_opposite(count));
            (format!("{kind} {object:#x}"), mistaken.map(|(&cq, count)| (cq, count.events)))
        };
        explain::await_acknowledgements(&self.acknowledged, lock(&self.counts), outstanding, describe).remove(&object);
    }
}
