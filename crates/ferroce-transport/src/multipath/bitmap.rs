//! Spraying that passes over congested paths.

use super::oblivious::Shuffle;
use crate::{Connection, LoadBalancing, Outcome, PathChooser, Time};

/// Bitmap spraying: goes round the paths as [`Oblivious`](crate::Oblivious) does, but a path that has shown trouble
/// misses some turns. The defaults are uet-htsim's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Bitmap {
    /// The turns that a mark costs: 1.
    pub mark_penalty: u8,
    /// The turns that a trimmed packet costs: 4.
    pub trim_penalty: u8,
    /// The turns that a lost packet costs, and the most that a path can owe: 15.
    pub max_penalty: u8,
}

impl Default for Bitmap {
    fn default() -> Self {
        Self { mark_penalty: 1, trim_penalty: 4, max_penalty: 15 }
    }
}

impl LoadBalancing for Bitmap {
    fn start(&self, connection: &Connection) -> Box<dyn PathChooser> {
        let penalties = vec![0; connection.paths.max(1).into()];
        Box::new(Chooser { parameters: *self, order: Shuffle::new(connection), penalties })
    }
}

struct Chooser {
    parameters: Bitmap,
    order: Shuffle,
    penalties: Vec<u8>,
}

impl PathChooser for Chooser {
    fn choose(&mut self, now: Time) -> u16 {
        let mut path = self.order.choose(now);
        let Some(less) = self.penalties[usize::from(path)].checked_sub(1) else { return path };
        // Only one penalty falls for each packet, or a run of bad paths would be forgiven all at once.
        self.penalties[usize::from(path)] = less;
        for _ in 0..self.penalties.len() {
            path = self.order.choose(now);
            if self.penalties[usize::from(path)] == 0 {
                break;
            }
        }
        path
    }

    fn on_outcome(&mut self, _now: Time, path: u16, outcome: Outcome) {
        let Bitmap { mark_penalty, trim_penalty, max_penalty } = self.parameters;
        let more = match outcome {
            Outcome::Delivered(_) => return,
            Outcome::Marked(_) => mark_penalty,
            Outcome::Trimmed => trim_penalty,
            Outcome::Lost => max_penalty,
        };
        if let Some(penalty) = self.penalties.get_mut(usize::from(path)) {
            *penalty = penalty.saturating_add(more).min(max_penalty);
        }
    }
}
