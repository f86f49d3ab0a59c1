//! Posting and polling. On lanes these take only the locks of their queues, and make no system call unless someone
//! has to be woken.

use std::os::fd::RawFd;

use ferroce_device::handles::{Cq, channel, cq};
use ferroce_engine::{ShortRequest, Sleeper};
use ferroce_provider::{
    ChannelHandle, CqHandle, PostError, QpHandle, RecvWr, Result, SendOp, SendWr, Sge, WorkCompletion,
};
use ferroce_sync::Entry;

use super::strictly::post_send_strictly;
use super::{LinuxHost, none_posted};
use crate::cancel::uninterrupted;
use crate::fault::Call;
use crate::fork;
use crate::nic::Nic;
use crate::strict::ReceiveQueue;
use crate::sync::InCall;

impl LinuxHost {
    /// Runs a call of the engine's data path, and then whatever that has left to the engine.
    #[inline(always)]
    fn on_data_path<T>(&self, call: impl FnOnce() -> T) -> Result<T> {
        self.nic.check_process()?;
        let outcome = InCall::enter().map(|_in_call| call())?;
        if self.data.needs_engine() {
            self.attend();
        }
        Ok(outcome)
    }

    /// If the device has stopped, the next call says so.
    #[inline(never)]
    fn attend(&self) {
        _ = uninterrupted(|| self.nic.with(|_, _| ()));
    }

    /// Whether the device is parallel, and belongs to this process.
    #[inline(always)]
    fn has_fast_path(&self) -> bool {
        self.lane_generation == fork::generation()
    }

    /// Posts a request, if that takes few instructions and succeeds. If not, it changes nothing and returns false.
    ///
    /// # Safety
    ///
    /// As for [`Provider::post_send`](ferroce_provider::Provider::post_send).
    #[inline(always)]
    pub unsafe fn post_send_short(&self, qp: QpHandle, request: &ShortRequest<'_>) -> bool {
        let Some(in_call) = self.has_fast_path().then(Entry::new).flatten() else { return false };
        let is_posted = self.data.post_send_short(qp, request);
        drop(in_call);
        if is_posted && self.data.needs_engine() {
            self.attend();
        }
        is_posted
    }

    /// The same for a receive with one SGE.
    ///
    /// # Safety
    ///
    /// As for [`Provider::post_recv`](ferroce_provider::Provider::post_recv).
    #[inline(always)]
    pub unsafe fn post_recv_short(&self, qp: QpHandle, wr_id: u64, sge: &Sge) -> bool {
        let Some(_in_call) = self.has_fast_path().then(Entry::new).flatten() else { return false };
        self.data.post_recv_short(qp, wr_id, sge)
    }

    #[inline(never)]
    pub(super) fn post_sends(&self, qp: QpHandle, requests: &[SendWr<'_>]) -> Result<(), PostError> {
        if !self.sends_freely {
            return if self.has_atomics {
                self.post_under_lock(qp, requests)
            } else {
                self.post_until_atomic(qp, requests)
            };
        }
        self.on_data_path(|| self.data.post_send(qp, requests)).map_err(none_posted)?
    }

    /// Posts on a device that takes its limits from one without atomics.
    #[cold]
    fn post_until_atomic(&self, qp: QpHandle, requests: &[SendWr<'_>]) -> Result<(), PostError> {
        let is_atomic =
            |request: &SendWr<'_>| matches!(request.op, SendOp::FetchAdd { .. } | SendOp::CompareSwap { .. });
        let Some(posted) = requests.iter().position(is_atomic) else { return self.post_under_lock(qp, requests) };
        self.post_under_lock(qp, &requests[..posted])?;
        self.config.like.require_atomics().map_err(|error| PostError { posted, error })
    }

    #[inline(never)]
    fn post_under_lock(&self, qp: QpHandle, requests: &[SendWr<'_>]) -> Result<(), PostError> {
        let post = |nic: &mut Nic, now| {
            nic.on_call(Call::PostSend, Some(qp)).map_err(none_posted)?;
            match nic.strict.get() {
                Some(strict) => post_send_strictly(strict, &mut nic.engine, now, qp, requests),
                None => nic.engine.post_send(now, qp, requests),
            }
        };
        uninterrupted(|| self.nic.with(post)).map_err(none_posted)?
    }

    #[inline(never)]
    pub(super) fn post_receives(&self, queue: ReceiveQueue, requests: &[RecvWr<'_>]) -> Result<(), PostError> {
        if self.watches_posts {
            return self.post_watched_receives(queue, requests);
        }
        let post = || match queue {
            ReceiveQueue::Own(qp) => self.data.post_recv(qp, requests),
            ReceiveQueue::Shared(srq) => self.data.post_srq_recv(srq, requests),
        };
        self.on_data_path(post).map_err(none_posted)?
    }

    /// Lets scripted faults and strict checks see the call.
    #[inline(never)]
    fn post_watched_receives(&self, queue: ReceiveQueue, requests: &[RecvWr<'_>]) -> Result<(), PostError> {
        let post = |nic: &mut Nic| match queue {
            ReceiveQueue::Own(qp) => {
                nic.on_call(Call::PostRecv, Some(qp)).map_err(none_posted)?;
                nic.engine.post_recv(qp, requests)
            }
            ReceiveQueue::Shared(srq) => {
                nic.on_call(Call::PostSrqRecv, None).map_err(none_posted)?;
                nic.engine.post_srq_recv(srq, requests)
            }
        };
        let posted = uninterrupted(|| {
            if self.is_strict { self.post_receives_strictly(queue, requests, post) } else { self.nic.locked(post) }
        });
        posted.map_err(none_posted)?
    }

    /// Begins a poll, and tells whether it has found nothing and is over. If not, [`poll_each`](Self::poll_each) follows.
    ///
    /// This only reads memory and counts, so a thread may be cancelled or interrupted anywhere in it.
    ///
    /// # Safety
    ///
    /// The handle is a live one of this device's.
    #[inline(always)]
    pub unsafe fn is_poll_empty(&self, handle: CqHandle) -> bool {
        // SAFETY: the caller's promise.
        let Cq { ring, poller, .. } = unsafe { cq(handle) };
        // A forked child does not have the segments.
        self.has_fast_path() && ring.is_empty() && self.data.is_quiet(poller) && !self.nic.is_polled()
    }

    /// As [`poll_each`](Self::poll_each), which has to follow if this returns `None`.
    ///
    /// # Safety
    ///
    /// The handle is a live one of this device's.
    #[inline(always)]
    pub unsafe fn poll_short(
        &self,
        handle: CqHandle,
        most: usize,
        take: impl FnMut(usize, &WorkCompletion),
    ) -> Option<usize> {
        // SAFETY: the caller's promise.
        let Cq { ring, poller, .. } = unsafe { cq(handle) };
        let _in_call = self.has_fast_path().then(Entry::new)??;
        let has_news = !ring.is_empty() || self.data.serve(poller);
        (has_news && !self.data.awaits_write(poller) && !self.data.needs_engine())
            .then(|| ring.poll_short(most, take))?
    }

    /// Shows `take` up to `most` completions, each with its number, and returns how many.
    ///
    /// # Safety
    ///
    /// The handle is a live one of this device's.
    #[inline]
    pub unsafe fn poll_each(
        &self,
        handle: CqHandle,
        most: usize,
        take: impl FnMut(usize, &WorkCompletion),
    ) -> Result<usize> {
        // SAFETY: the caller's promise.
        let cq @ Cq { ring, poller, .. } = unsafe { cq(handle) };
        if self.is_strict {
            return self.poll_strictly(cq, most, take);
        }
        self.nic.check_process()?;
        let mut in_call = InCall::enter()?;
        let is_idle = ring.is_empty() && !self.data.serve(poller);
        if self.data.awaits_write(poller) {
            self.data.await_write(poller);
        }
        // What a failure calls for is done before the program sees it.
        if self.data.needs_engine() || is_idle && (self.data.is_look_due(poller) || self.nic.is_polled()) {
            drop(in_call);
            self.poll_further(cq, is_idle)?;
            in_call = InCall::enter()?;
        }
        let polled = match ring.poll_each(most, take) {
            0 if most > 0 => ring.check_overrun().map(|()| 0),
            count => Ok(count),
        };
        drop(in_call);
        polled
    }

    #[inline(never)]
    fn poll_further(&self, Cq { poller, .. }: &Cq, is_idle: bool) -> Result<()> {
        if is_idle && self.is_parallel && self.data.is_look_due(poller) {
            let cpu = || nix::sched::sched_getcpu().unwrap_or(0) as u32;
            if InCall::enter().map(|_in_call| self.data.look_around(poller, cpu))? {
                std::thread::yield_now();
            }
        }
        if is_idle && !self.has_lanes {
            poller.count_poll();
        }
        if is_idle && self.nic.is_polled() {
            uninterrupted(|| self.nic.poll())?;
        } else if self.data.needs_engine() {
            self.attend();
        }
        Ok(())
    }

    /// Comes before a thread blocks on a channel that it has found empty. If this returns a descriptor, the thread reads
    /// 8 bytes from that instead, and then calls [`end_wait`](Self::end_wait). Peers then wake it, not the device's thread.
    ///
    /// # Safety
    ///
    /// The handle is a live one of this device's.
    pub unsafe fn begin_wait(&self, handle: ChannelHandle) -> Result<Option<RawFd>> {
        // SAFETY: the caller's promise.
        let channel = unsafe { channel(handle) };
        if !self.is_parallel || !channel.blocks() {
            return Ok(None);
        }
        self.nic.expect_sleep(|nic, now| {
            let doorbells =
                nic.segments.doorbells.clone().filter(|_| nic.engine.has_segments() && channel.is_empty())?;
            nic.mailboxes.add_waiter(channel, move || doorbells.ring(Sleeper::Program)).then(|| {
                nic.engine.set_sleeper(now, Sleeper::Program);
                nic.segments.doorbell(Sleeper::Program)
            })?
        })
    }

    /// Follows a [`begin_wait`](Self::begin_wait) that has returned a descriptor.
    pub fn end_wait(&self) -> Result<()> {
        self.nic.expect_sleep(|nic, now| {
            nic.mailboxes.remove_waiter();
            nic.engine.set_sleeper(now, Sleeper::Device);
            nic.engine.serve_lanes();
        })
    }
}
