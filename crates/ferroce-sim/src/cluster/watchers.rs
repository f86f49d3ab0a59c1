//! Wakers that wait for a host's next event: those of futures, and of the reactors that serve connections.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;

#[derive(Default)]
pub(super) struct Watchers {
    /// Each host's, with the earliest time that one of them asked for. They are all woken together.
    by_host: BTreeMap<usize, (u64, Vec<Waker>)>,
    by_time: BTreeSet<(u64, usize)>,
    /// To be woken, without the world's lock, before anything else happens.
    pub(super) due: Vec<Waker>,
    /// Whether that is going on.
    pub(super) are_running: bool,
}

impl Watchers {
    pub(super) fn add(&mut self, host: usize, waker: &Waker, until: u64) {
        let (earliest, wakers) = self.by_host.entry(host).or_insert((u64::MAX, Vec::new()));
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
        if until < *earliest {
            self.by_time.remove(&(std::mem::replace(earliest, until), host));
            self.by_time.insert((until, host));
        }
    }

    pub(super) fn fire(&mut self, host: usize) {
        if let Some((earliest, wakers)) = self.by_host.remove(&host) {
            self.by_time.remove(&(earliest, host));
            self.due.extend(wakers);
        }
    }

    pub(super) fn fire_due(&mut self, now: u64) {
        while let Some(&(_, host)) = self.by_time.first().filter(|first| first.0 <= now) {
            self.fire(host);
        }
    }

    pub(super) fn next_deadline(&self) -> u64 {
        self.by_time.first().map_or(u64::MAX, |first| first.0)
    }
}
