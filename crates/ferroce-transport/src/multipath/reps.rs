//! Spraying that uses good paths again.

use std::collections::VecDeque;
use std::time::Duration;

use super::oblivious::Shuffle;
use crate::{Connection, LoadBalancing, Outcome, PathChooser, Time};

/// REPS, recycled entropy packet spraying: each packet that arrives unmarked lends its path to one later packet, and
/// a packet that finds none tries a path at random.
///
/// After a loss it *freezes*: for a while it tries no new path, which might cross the same failed link. The defaults
/// are uet-htsim's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reps {
    /// How many good paths it remembers: 8.
    pub cache: u16,
    /// How long it stays frozen. `None` is 800 base round trips, which in a data centre is uet-htsim's 10 ms.
    pub freeze: Option<Duration>,
    /// How many packets then try new paths: 16.
    pub explore: u16,
}

impl Default for Reps {
    fn default() -> Self {
        Self { cache: 8, freeze: None, explore: 16 }
    }
}

impl LoadBalancing for Reps {
    fn start(&self, connection: &Connection) -> Box<dyn PathChooser> {
        let (order, good) = (Shuffle::new(connection), VecDeque::with_capacity(self.cache.into()));
        let freeze = self.freeze.unwrap_or(800 * connection.base_rtt);
        Box::new(Chooser { parameters: *self, freeze, order, good, unused: 0, frozen_until: None, to_explore: 0 })
    }
}

struct Chooser {
    parameters: Reps,
    freeze: Duration,
    order: Shuffle,
    /// The latest good paths, oldest first. The last `unused` have not been lent yet.
    good: VecDeque<u16>,
    unused: usize,
    frozen_until: Option<Time>,
    to_explore: u16,
}

impl PathChooser for Chooser {
    fn choose(&mut self, now: Time) -> u16 {
        if self.frozen_until.take_if(|until| *until <= now).is_some() {
            self.to_explore = self.parameters.explore;
        }
        if self.to_explore > 0 {
            self.to_explore -= 1;
        } else if self.unused > 0 {
            self.unused -= 1;
            return self.good[self.good.len() - 1 - self.unused];
        } else if self.frozen_until.is_some() && !self.good.is_empty() {
            self.good.rotate_left(1);
            return self.good[self.good.len() - 1];
        }
        self.order.choose(now)
    }

    fn on_outcome(&mut self, now: Time, path: u16, outcome: Outcome) {
        if outcome.is_good() {
            if self.good.len() >= self.parameters.cache.into() {
                self.good.pop_front();
            }
            self.good.push_back(path);
            self.unused = (self.unused + 1).min(self.good.len());
        } else if outcome == Outcome::Lost {
            // A frozen chooser would otherwise stay on a path that failed after it was last good.
            self.unused -= self.good.iter().rev().take(self.unused).filter(|&&good| good == path).count();
            self.good.retain(|&good| good != path);
            if self.to_explore == 0 {
                self.frozen_until.get_or_insert(now + self.freeze);
            }
        }
    }
}
