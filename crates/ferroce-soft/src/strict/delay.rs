//! Holds completions and notifications back.
//!
//! A completion stays in its CQ, where it takes its room, and its timestamp tells when the program may have it. Only
//! the order within one work queue is promised, so receives overtake sends.

use std::collections::VecDeque;
use std::time::Duration;

use ferroce_engine::{CompletionRing, Time};
use ferroce_provider::{Result, WcOpcode, WorkCompletion};
use rustc_hash::FxHashSet;

/// A send waits for longer than two receives, so that its reply comes first.
const RECEIVE_HOLD: Duration = Duration::from_micros(250);
const SEND_HOLD: Duration = Duration::from_millis(1);

/// Holding everything would make a long run a hundred times slower. So this many messages are held in a row, and then
/// one for each [`EARNED_IN`] that passes, in bursts that are [`REST`] apart.
const BURST: u32 = 500;
const EARNED_IN: Duration = Duration::from_millis(20);
const REST: Duration = Duration::from_millis(200);

pub(super) fn is_receive(completion: &WorkCompletion) -> bool {
    matches!(completion.opcode, WcOpcode::Recv | WcOpcode::RecvWriteImm)
}

/// CQs are named by the addresses of their mailboxes.
#[derive(Default)]
pub(super) struct Delay {
    /// When the budget for holding messages will be full again.
    repaid: Time,
    rest_until: Time,
    /// Completions up to this time are held no longer.
    released: Time,
    notifications: VecDeque<(Time, u64)>,
    /// The CQs whose latest poll was refused a completion.
    withheld: FxHashSet<u64>,
}

impl Delay {
    pub(super) fn is_on(&self, now: Time) -> bool {
        now >= self.rest_until
    }

    /// Counts a message that may have been held.
    pub(super) fn spend(&mut self, now: Time) {
        if self.is_on(now) {
            self.repaid = self.repaid.max(now) + EARNED_IN;
            if self.repaid >= now + EARNED_IN * BURST {
                self.rest_until = now + REST;
            }
        }
    }

    /// Holds nothing from now on.
    pub(super) fn end(&mut self) {
        self.rest_until = Time::NEVER;
    }

    pub(super) fn release(&mut self, now: Time) {
        self.released = self.released.max(now);
    }

    pub(super) fn poll(
        &mut self,
        now: Time,
        address: u64,
        ring: &CompletionRing,
        completions: &mut [WorkCompletion],
    ) -> Result<usize> {
        let (mut count, mut withheld) = (0, false);
        if self.is_on(now) {
            count = ring.poll_ready(completions, |completion| {
                let arrived = Time(completion.timestamp);
                let hold = if is_receive(completion) { RECEIVE_HOLD } else { SEND_HOLD };
                let is_ready = arrived <= self.released || arrived + hold <= now;
                withheld |= !is_ready;
                is_ready
            });
        }
        if withheld {
            self.withheld.insert(address);
        } else {
            self.withheld.remove(&address);
        }
        if count == 0 && !withheld {
            count = ring.poll(completions)?;
        }
        (0..count).for_each(|_| self.spend(now));
        Ok(count)
    }

    pub(super) fn holds_notification(&mut self, now: Time, address: u64) -> bool {
        if self.is_on(now) {
            self.notifications.push_back((now + RECEIVE_HOLD, address));
        } else {
            self.on_notification(now, address);
        }
        self.is_on(now)
    }

    pub(super) fn deadline(&self) -> Time {
        self.notifications.front().map_or(Time::NEVER, |&(due, _)| due)
    }

    pub(super) fn due_notification(&mut self, now: Time) -> Option<u64> {
        let (_, address) = (self.deadline() <= now).then(|| self.notifications.pop_front())??;
        self.on_notification(now, address);
        Some(address)
    }

    /// A program that is woken must find what woke it.
    fn on_notification(&mut self, now: Time, address: u64) {
        self.release(now);
        self.withheld.remove(&address);
    }

    /// Takes the arming of a CQ, and tells whether to notify at once in place of it. The engine would not: for it the
    /// held completions came before the call, but for the program they come after.
    pub(super) fn on_arming(&mut self, now: Time, address: u64, solicited_only: bool) -> bool {
        self.release(now);
        let notify = !solicited_only && self.withheld.contains(&address);
        if notify {
            self.forget(address);
        }
        notify
    }

    pub(super) fn forget(&mut self, address: u64) {
        self.withheld.remove(&address);
        self.notifications.retain(|&(_, other)| other != address);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_is_held_for_a_small_part_of_its_time() {
        let (mut delay, mut now, mut held) = (Delay::default(), Time(1), Vec::new());
        while now < Time(1) + Duration::from_secs(60) {
            let is_held = delay.is_on(now);
            delay.spend(now);
            now = now + if is_held { SEND_HOLD } else { Duration::from_micros(100) };
            held.push(is_held);
        }
        assert!(held[..BURST as usize].iter().all(|&held| held));
        let count = held.iter().filter(|&&held| held).count();
        assert!((3400..3600).contains(&count), "{count} were held");
    }

    #[test]
    fn nothing_is_held_after_the_end() {
        let mut delay = Delay::default();
        delay.end();
        (0..2 * BURST).for_each(|_| delay.spend(Time(1)));
        assert!(!delay.is_on(Time(1) + 2 * REST));
    }
}
