//! Spraying without feedback.

use crate::{Connection, LoadBalancing, PathChooser, Time};

/// Oblivious spraying: uses every path once, and then again in another order, whatever becomes of the packets.
///
/// It keeps sending on a path that has failed, and so loses that share of its packets until the switches reroute.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Oblivious {}

impl LoadBalancing for Oblivious {
    fn start(&self, connection: &Connection) -> Box<dyn PathChooser> {
        Box::new(Shuffle::new(connection))
    }
}

/// Yields one random permutation of the paths after another.
pub(super) struct Shuffle {
    paths: Vec<u16>,
    next: usize,
    random: u64,
}

impl Shuffle {
    pub(super) fn new(connection: &Connection) -> Self {
        let paths = (0..connection.paths.max(1)).collect();
        Self { paths, next: 0, random: connection.seed }
    }

    /// A number below `bound`, from a linear congruential generator with Knuth's constants. Its high bits are good.
    fn draw(&mut self, bound: usize) -> usize {
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (((self.random >> 32) * bound as u64) >> 32) as usize
    }
}

impl PathChooser for Shuffle {
    fn choose(&mut self, _now: Time) -> u16 {
        // One step of Fisher and Yates's shuffle.
        let (next, count) = (self.next, self.paths.len());
        let other = next + self.draw(count - next);
        self.paths.swap(next, other);
        self.next = if next + 1 == count { 0 } else { next + 1 };
        self.paths[next]
    }
}
