//! What both ends of a lane have: the way in which they wait for the other.

use std::sync::Arc;

use ferroce_sync::atomic::Ordering::{Relaxed, SeqCst};
use ferroce_sync::atomic::{AtomicU64, fence};

use super::{Endpoint, Lane, LaneId, Poller};

/// The pollers of a QP's send CQ, and of its receive CQ if that is another.
pub(super) struct Pollers {
    pub(super) send: Arc<Poller>,
    pub(super) recv: Option<Arc<Poller>>,
}

/// What an end is waiting for: `word` to be other than `seen`, of which the other side tells if `interest` is set.
#[derive(Clone, Copy)]
pub(super) struct Wait {
    pub(super) word: &'static AtomicU64,
    pub(super) seen: u64,
    pub(super) interest: u64,
}

pub(super) struct End {
    pub(super) endpoint: Arc<Endpoint>,
    pub(super) lane: Lane,
    /// Its place with each of the [`Pollers`], while they watch it.
    places: Option<[u8; 2]>,
    /// Whether it has had news since the last review.
    pub(super) is_active: bool,
}

impl End {
    pub(super) fn new(endpoint: Arc<Endpoint>, lane: Lane, id: LaneId) -> Self {
        endpoint.occupy(&lane, id);
        Self { endpoint, lane, places: None, is_active: false }
    }

    #[inline(always)]
    pub(super) fn is_watched(&self) -> bool {
        self.places.is_some()
    }

    /// Has the pollers watch it from its next [`wait`](Self::wait) on. False if they do already, or have no room.
    pub(super) fn watch(&mut self, pollers: &Pollers, id: LaneId) -> bool {
        let Some(send) = self.places.is_none().then(|| pollers.send.add(id)).flatten() else { return false };
        match pollers.recv.as_ref().map_or(Some(0), |recv| recv.add(id)) {
            Some(recv) => self.places = Some([send, recv]),
            None => pollers.send.remove(send),
        }
        self.is_watched()
    }

    /// Whether the pollers would find that it has to be served.
    pub(super) fn has_news(&self, pollers: &Pollers) -> bool {
        self.places.is_some_and(|[send, _]| pollers.send.watch(send).has_changed())
    }

    pub(super) fn unwatch(&mut self, pollers: &Pollers) {
        if let Some([send, recv]) = self.places.take() {
            pollers.send.remove(send);
            pollers.recv.iter().for_each(|poller| poller.remove(recv));
        }
    }

    /// Makes sure that the lane is served again when it has to be. True if that is now, and the device may be asleep.
    #[inline(always)]
    pub(super) fn wait(&self, pollers: &Pollers, wait: Wait) -> bool {
        !self.watch_for(pollers, wait.word, wait.seen) && self.set_interest(wait)
    }

    /// Has the pollers look for `word` to be other than `seen`. False if they do not watch the lane.
    #[inline(always)]
    pub(super) fn watch_for(&self, pollers: &Pollers, word: &'static AtomicU64, seen: u64) -> bool {
        let Some([send, recv]) = self.places else { return false };
        pollers.send.watch(send).set(word, seen);
        if let Some(poller) = &pollers.recv {
            poller.watch(recv).set(word, seen);
        }
        true
    }

    #[inline(never)]
    fn set_interest(&self, Wait { word, seen, interest }: Wait) -> bool {
        if word.load(Relaxed) == seen && self.lane.interests().load(Relaxed) & interest != interest {
            self.lane.interests().fetch_or(interest, Relaxed);
            // Either the other side sees the interest once it has stored, or we see the store.
            fence(SeqCst);
        }
        word.load(Relaxed) != seen && self.endpoint.notify_self(&self.lane)
    }
}
