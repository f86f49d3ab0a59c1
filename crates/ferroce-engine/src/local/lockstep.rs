//! Recognises a ping-pong of WRITEs.
//!
//! Such a program posts a WRITE, polls its completion, and then watches its memory for the answer, calling nothing.
//! The device's thread would have to be woken to place each answer. So the poll waits for the answer before it returns.

use ferroce_sync::atomic::Ordering::Relaxed;
use ferroce_sync::atomic::{AtomicBool, AtomicU32};

/// How many rounds in a row start the waiting. Each wait that gets no answer doubles that.
const ROUNDS: u32 = 2;
const MOST_DOUBLINGS: u32 = 10;

/// After this many more rounds, those waits are forgotten.
const FORGIVING_ROUNDS: u32 = 32;

#[derive(Default)]
pub(crate) struct Lockstep {
    is_waiting: AtomicBool,
    is_answered: AtomicBool,
    rounds: AtomicU32,
    misses: AtomicU32,
}

impl Lockstep {
    /// The program has posted a plain WRITE, and has no other request outstanding on that QP.
    #[inline]
    pub(super) fn on_lone_write(&self) {
        let rounds = if self.is_answered.load(Relaxed) { self.rounds.load(Relaxed).saturating_add(1) } else { 0 };
        let needed = ROUNDS << self.misses.load(Relaxed);
        if rounds == needed + FORGIVING_ROUNDS {
            self.misses.store(0, Relaxed);
        }
        self.rounds.store(rounds, Relaxed);
        self.is_answered.store(false, Relaxed);
        self.is_waiting.store(rounds >= needed, Relaxed);
    }

    /// A plain WRITE of the peer's has been placed.
    #[inline]
    pub(super) fn on_answer(&self) {
        self.is_answered.store(true, Relaxed);
        self.is_waiting.store(false, Relaxed);
    }

    #[inline(always)]
    pub(crate) fn is_waiting(&self) -> bool {
        self.is_waiting.load(Relaxed)
    }

    /// The answer has not come in time.
    pub(crate) fn on_miss(&self) {
        self.misses.store(MOST_DOUBLINGS.min(self.misses.load(Relaxed) + 1), Relaxed);
        self.rounds.store(0, Relaxed);
        self.is_waiting.store(false, Relaxed);
    }
}
