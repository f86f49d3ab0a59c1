//! Completion queues.

use std::sync::Arc;

use ferroce_provider::{CqHandle, CqInit, Errno, Result};

use super::Engine;
use crate::Memory;
use crate::allocation::{make_room_in, no_memory};
use crate::local::Poller;
use crate::verbs::limits::{busy, no_such, room_for, within};
use crate::verbs::{Armed, CompletionRing, Standstill};

pub(super) struct Cq {
    pub(super) ring: Arc<CompletionRing>,
    pub(super) poller: Arc<Poller>,
    /// How many queues complete here.
    pub(super) users: usize,
    /// What the surveys have seen of it.
    pub(super) standstill: Standstill,
    pub(super) surveyed_polls: u32,
    pub(super) is_polled: bool,
}

impl<M: Memory> Engine<M> {
    /// Makes a CQ, and returns it with its capacity and the end to poll. `init.channel` is the
    /// caller's business: notifications come as [`Event::Notify`](crate::Event::Notify).
    pub fn create_cq(&mut self, init: &CqInit) -> Result<(CqHandle, u32, Arc<CompletionRing>)> {
        let limits = &self.settings().limits;
        room_for("CQs", self.cqs.len(), limits.max_cq)?;
        within("comp_vector", init.comp_vector, limits.comp_vectors.saturating_sub(1))?;
        let capacity = self.cq_capacity(init.capacity)?;
        let ring = CompletionRing::new(self.cqs.vacant_key(), init, capacity)?;
        for pollers in [&mut *self.data.pollers.0.lock(), &mut self.review.pollers] {
            pollers.try_reserve((self.cqs.len() + 1).saturating_sub(pollers.len())).map_err(no_memory)?;
        }
        make_room_in(&mut self.cqs)?;
        let ring = Arc::new(ring);
        let (poller, standstill, surveyed_polls, is_polled) = Default::default();
        let cq = Cq { ring: ring.clone(), poller, users: 0, standstill, surveyed_polls, is_polled };
        Ok((CqHandle(self.cqs.insert(cq)), capacity, ring))
    }

    /// One less than a power of two, as on ConnectX, where programs come to rely on the slack.
    fn cq_capacity(&self, wanted: u32) -> Result<u32> {
        let limit = self.settings().limits.max_cqe;
        within("a CQ size of", wanted, limit)?;
        if wanted == 0 {
            return Err(Errno::EINVAL.because("a CQ needs room for at least one completion"));
        }
        Ok((u32::MAX >> wanted.leading_zeros()).min(limit))
    }

    pub(super) fn cq(&self, cq: CqHandle) -> Result<&Cq> {
        self.cqs.get(cq.0).ok_or_else(|| no_such("CQ"))
    }

    /// What a CQ's pollers give the [data path](crate::DataPath).
    pub fn poller(&self, cq: CqHandle) -> Result<Arc<Poller>> {
        Ok(self.cq(cq)?.poller.clone())
    }

    /// Changes a CQ's capacity, and returns the new one.
    pub fn resize_cq(&mut self, cq: CqHandle, capacity: u32) -> Result<u32> {
        let capacity = self.cq_capacity(capacity)?;
        self.cq(cq)?.ring.resize(capacity).map(|()| capacity)
    }

    /// Ends an unused CQ, and returns its `context`.
    pub fn destroy_cq(&mut self, cq: CqHandle) -> Result<u64> {
        if self.cq(cq)?.users > 0 {
            return Err(busy("the CQ still serves", self.qps_that(|qp| qp.completes_on(cq.0))));
        }
        // An overrun must not be held against the next CQ in this place.
        self.follow_overruns();
        Ok(self.cqs.remove(cq.0).ring.context)
    }

    /// Has every poll of the present CQs fail, after a reset of the device.
    pub fn lose_cqs(&mut self) {
        self.cqs.iter().for_each(|(_, cq)| cq.ring.lose());
    }

    /// Arms a CQ for one notification.
    pub fn req_notify_cq(&mut self, cq: CqHandle, solicited_only: bool) -> Result<()> {
        self.cq(cq).map(|cq| cq.ring.arm(if solicited_only { Armed::Solicited } else { Armed::Any }))
    }
}
