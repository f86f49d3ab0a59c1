//! Flow control. A side sends only into receives that the peer has posted, so the peer never answers "not ready", and
//! only as much as the peer's program is willing to leave unread. Every message returns what is owed of both.

use super::header::{Header, Kind};
use crate::cm::queue::cost;

/// Fewer receives than this would have messages that only return credits answer each other for ever.
pub(super) const MIN_RECEIVES: u32 = 4;

#[derive(Debug)]
pub(super) struct Credits {
    /// What the peer has granted us. The window may fall below zero by one message.
    receives: u32,
    window: i64,
    /// What we have yet to tell the peer of.
    owed_receives: u32,
    owed_window: u32,
    /// Our own sizes, and how much of the window the peer has used as far as it knows.
    depth: u32,
    size: u32,
    used: u64,
}

impl Credits {
    /// The peer's greeting takes one receive without asking, and ours one of the peer's.
    pub(super) fn new(depth: u32, size: u32) -> Self {
        Self { receives: 1, window: 0, owed_receives: depth - 1, owed_window: size, depth, size, used: size.into() }
    }

    /// The last receive is kept for a message that returns some, or else both sides could be left with none.
    pub(super) fn allow(&self, kind: Kind) -> bool {
        let is_last_allowed = matches!(kind, Kind::Credit | Kind::Hello) && self.owed_receives > 0;
        self.receives > u32::from(!is_last_allowed) && (self.window > 0 || !kind.uses_window())
    }

    /// Whether so much is owed that it should not wait for another message.
    pub(super) fn are_due(&self) -> bool {
        self.owed_receives >= self.depth / 2 || self.owed_window >= self.size.div_ceil(2)
    }

    /// Pays for a message of `len` bytes that is [allowed](Self::allow), and returns its header.
    pub(super) fn spend(&mut self, kind: Kind, call: u32, len: usize) -> Header {
        self.receives -= 1;
        if kind.uses_window() {
            self.window -= cost(len) as i64;
        }
        self.used -= u64::from(self.owed_window);
        let (receives, window) = (std::mem::take(&mut self.owed_receives), std::mem::take(&mut self.owed_window));
        Header { kind, receives, window, call }
    }

    /// Takes in a message of `len` bytes, whose receive has been posted again. False if the peer had no right to it.
    pub(super) fn receive(&mut self, header: Header, len: usize) -> bool {
        self.receives = self.receives.saturating_add(header.receives);
        self.window = self.window.saturating_add(header.window.into());
        self.owed_receives = self.owed_receives.saturating_add(1);
        if !header.kind.uses_window() {
            return true;
        }
        let had_room = self.used < self.size.into();
        self.used += cost(len) as u64;
        had_room
    }

    /// Notes that the program has read a message of `len` bytes.
    pub(super) fn free(&mut self, len: usize) {
        self.owed_window = self.owed_window.saturating_add(cost(len).try_into().unwrap_or(u32::MAX));
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    struct Side {
        credits: Credits,
        posted: u32,
        unsent: usize,
        /// On their way to this side, and unread by it.
        arriving: VecDeque<Header>,
        unread: usize,
    }

    const LEN: usize = 100;

    /// Has a side send, take in or read one message. False if it cannot.
    fn step([side, peer]: [&mut Side; 2], action: u8) -> bool {
        let sendable = [(Kind::Data, side.unsent > 0), (Kind::Credit, side.credits.are_due())];
        match (action, sendable.into_iter().find(|&(kind, wanted)| wanted && side.credits.allow(kind))) {
            (0, Some((kind, _))) => {
                side.unsent -= usize::from(kind == Kind::Data);
                peer.posted = peer.posted.checked_sub(1).expect("the peer has a receive");
                peer.arriving.push_back(side.credits.spend(kind, 0, LEN));
            }
            (1, _) if !side.arriving.is_empty() => {
                let header = side.arriving.pop_front().unwrap();
                assert!(side.credits.receive(header, LEN));
                (side.posted, side.unread) = (side.posted + 1, side.unread + usize::from(header.kind == Kind::Data));
            }
            (2, _) if side.unread > 0 => {
                side.unread -= 1;
                side.credits.free(LEN);
            }
            _ => return false,
        }
        true
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn no_order_of_events_overruns_stalls_or_chatters(
            sizes in [(MIN_RECEIVES..9, 1..2000u32, 0..40usize), (MIN_RECEIVES..9, 1..2000u32, 0..40usize)],
            schedule in prop::collection::vec((any::<bool>(), 0..3u8), 0..400),
        ) {
            let [mut a, mut b] = sizes.map(|(depth, size, unsent)| {
                Side { credits: Credits::new(depth, size), posted: depth - 1, unsent, arriving: [].into(), unread: 0 }
            });
            a.arriving.push_back(b.credits.spend(Kind::Hello, 0, LEN));
            b.arriving.push_back(a.credits.spend(Kind::Hello, 0, LEN));
            let mut act = |first, action| step(if first { [&mut a, &mut b] } else { [&mut b, &mut a] }, action);
            schedule.into_iter().for_each(|(first, action)| _ = act(first, action));
            let falls_quiet = (0..10_000).any(|_| !(0..6).any(|choice| act(choice < 3, choice % 3)));
            prop_assert!(falls_quiet);
            prop_assert_eq!((a.unsent, b.unsent), (0, 0));
        }
    }
}
