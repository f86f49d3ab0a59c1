//! Noticing a peer that has gone without a word.

use std::time::Duration;

/// Looks four times in each `timeout`. After one quiet quarter it asks for a probe, which has two more to be answered.
pub(super) struct Keepalive {
    pub(super) timeout: Duration,
    pub(super) next_look: Duration,
    /// How many looks ago the unanswered probe was sent.
    probe_age: Option<u8>,
}

pub(super) enum Action {
    Wait,
    Probe,
    GiveUp,
}

impl Keepalive {
    pub(super) fn new(timeout: Duration, now: Duration) -> Self {
        Self { timeout, next_look: now.saturating_add(timeout / 4), probe_age: None }
    }

    /// `heard` is whether anything succeeded since the last look. Requests in flight need no probe, as their QP gives
    /// up by itself, and one behind them could not tell a dead peer from a slow reader.
    pub(super) fn look(&mut self, now: Duration, heard: bool, is_idle: bool) -> Action {
        self.next_look = now.saturating_add(self.timeout / 4);
        let (probe_age, action) = match self.probe_age {
            _ if heard => (None, Action::Wait),
            None if is_idle => (Some(0), Action::Probe),
            None => (None, Action::Wait),
            Some(0) => (Some(1), Action::Wait),
            Some(_) => (None, Action::GiveUp),
        };
        self.probe_age = probe_age;
        action
    }
}

/// The QP's `timeout` with which `retries` repeats end within half of `limit`, and no more than the usual 537 ms.
pub(super) fn ack_timeout(limit: Duration, retries: u8) -> u8 {
    let units = limit.as_nanos() / 2 / (u128::from(retries) + 1) / 4096;
    units.checked_ilog2().unwrap_or(0).clamp(1, 17) as u8
}
