//! Completion queues.

mod completion;
mod wait;

use std::sync::Arc;
use std::time::Duration;

pub use completion::{Completion, GRH_LEN};

use crate::flight::{Channel, CqCore, Registry, Routes, SHARED, SetAside};
use crate::raw::WorkCompletion;
use crate::{Device, Error, ObjectId, Result, Subject, WcStatus, raw};

/// How many completions one call to the provider fetches.
const BATCH: usize = 32;

/// How to make a [`Cq`].
#[derive(Clone, Debug)]
#[must_use]
pub struct CqOptions {
    init: raw::CqInit,
    notifications: bool,
}

impl CqOptions {
    /// A queue for at least `capacity` completions. Make that the sum of the depths of the queues that it serves:
    /// a CQ that overruns is unusable.
    pub fn new(capacity: u32) -> Self {
        Self { init: raw::CqInit::new(capacity), notifications: true }
    }

    /// Leaves out the completion channel, and so saves a descriptor. Such a CQ can only be polled or spun on.
    pub fn polled_only(self) -> Self {
        Self { notifications: false, ..self }
    }

    /// Has each completion carry a [`timestamp`](Completion::timestamp).
    pub fn timestamps(mut self) -> Self {
        self.init.timestamps = true;
        self
    }

    /// Lets ConnectX poll it without a lock.
    ///
    /// # Safety
    ///
    /// No QP that completes on this CQ is dropped or reset while another thread polls it. Those calls remove the QP's
    /// completions, and only that lock keeps them apart from a poll.
    #[doc(alias = "IBV_CREATE_CQ_ATTR_SINGLE_THREADED")]
    pub unsafe fn single_threaded(mut self) -> Self {
        self.init.single_threaded = true;
        self
    }

    /// The interrupt vector for notifications, below [`comp_vectors`](crate::DeviceAttr::comp_vectors). Default 0.
    pub fn comp_vector(mut self, vector: u32) -> Self {
        self.init.comp_vector = vector;
        self
    }
}

/// A completion queue, which any number of QPs may share. One thread polls it while others post.
///
/// | To wait by | Use |
/// |---|---|
/// | spinning | [`poll`](Self::poll), [`spin`](Self::spin) |
/// | sleeping | [`wait`](Self::wait) |
/// | an event loop | its `mio::event::Source`, with [`poll_or_arm`](Self::poll_or_arm) |
/// | a future | `wait_async`, with the `tokio` feature |
///
/// ```
/// use ferroce::{Device, QpOptions};
///
/// let device = Device::builder().device("soft").free_port().open()?;
/// let (pd, cq, mut peer_cq) = (device.alloc_pd()?, device.create_cq(256)?, device.create_cq(256)?);
/// let (mut qp, mut peer) = (pd.rc_qp(&cq, &QpOptions::new())?, pd.rc_qp(&peer_cq, &QpOptions::new())?);
/// qp.connect(&peer.endpoint())?;
/// peer.connect(&qp.endpoint())?;
/// let pool = pd.pool(8, 64)?;
/// peer.recv_batch(&mut std::iter::from_fn(|| pool.get()).map(|buf| buf.into()).zip(0..).collect())?;
/// for id in 0..8 {
///     qp.send(pd.alloc_from(b"hello")?, id)?;
/// }
///
/// let mut messages = Vec::new();
/// while messages.len() < 8 {
///     peer_cq.poll_batch(&mut messages, 32)?;
/// }
/// assert!(messages.iter().map(|message| message.id()).eq(0..8)); // one queue's requests complete in order
/// # Ok::<(), ferroce::Error>(())
/// ```
#[doc(alias("ibv_cq", "CompletionQueue"))]
pub struct Cq {
    // Before `core`, which closes the descriptor.
    #[cfg(feature = "tokio")]
    watch: crate::waiting::Watch,
    pub(crate) core: Arc<CqCore>,
    provider: Arc<dyn raw::Provider>,
    routes: Routes,
    /// `fetched[next..end]` have left the provider but not reached the program.
    fetched: Box<[WorkCompletion; BATCH]>,
    next: usize,
    end: usize,
    capacity: u32,
}

crate::debug_as!(Cq, |cq| { device: cq.core.device.name(), capacity: cq.capacity });

impl Device {
    /// Makes a completion queue with [`CqOptions::new`].
    #[doc(alias = "ibv_create_cq")]
    pub fn create_cq(&self, capacity: u32) -> Result<Cq> {
        self.create_cq_with(&CqOptions::new(capacity))
    }

    /// Makes a completion queue with options.
    #[doc(alias = "ibv_create_cq_ex")]
    pub fn create_cq_with(&self, options: &CqOptions) -> Result<Cq> {
        Cq::new(self, options)
    }
}

impl Cq {
    pub(crate) fn new(device: &Device, options: &CqOptions) -> Result<Self> {
        let channel = options.notifications.then(|| Channel::new(device)).transpose()?;
        Self::on_channel(device, options, channel.map(Arc::new))
    }

    /// A CQ that notifies `channel`, which is `device`'s. Its events carry the CQ's [`ObjectId`].
    pub(crate) fn on_channel(device: &Device, options: &CqOptions, channel: Option<Arc<Channel>>) -> Result<Self> {
        let provider = Arc::clone(device.as_raw());
        let id = ObjectId::next();
        let mut init = options.init;
        (init.channel, init.context) = (channel.as_ref().map(|channel| channel.handle), id.0);
        // SAFETY: the channel is live, and the CQ holds it.
        let (handle, capacity) = unsafe { provider.create_cq(&init) }?;
        Ok(Self {
            #[cfg(feature = "tokio")]
            watch: Default::default(),
            core: Arc::new(CqCore {
                device: device.clone(),
                handle,
                registry: Registry::default(),
                channel,
                id,
                set_aside: SetAside::new(init.single_threaded),
            }),
            provider,
            routes: Routes::default(),
            fetched: Box::default(),
            next: 0,
            end: 0,
            capacity,
        })
    }

    /// The oldest completion, if there is one. The error is the CQ's own; a request's is in its [`Completion`].
    ///
    /// Polling is also what frees send-queue slots, and the memory of unsignaled requests and of dropped QPs.
    #[doc(alias = "ibv_poll_cq")]
    #[inline(always)]
    pub fn poll(&mut self) -> Result<Option<Completion>> {
        self.routes.keep_up(&self.core.registry);
        loop {
            if self.next == self.end {
                let count = if self.core.set_aside.is_in_use() {
                    self.core.poll_in_order(&mut *self.fetched)
                } else {
                    // SAFETY: `core` keeps the handle live.
                    unsafe { self.provider.poll_cq(self.core.handle, &mut *self.fetched) }
                }?;
                (self.next, self.end) = (0, count);
                if count == 0 {
                    return Ok(None);
                }
            }
            let wc = &self.fetched[self.next];
            let completion = match self.routes.find(wc.wr_id) {
                Some((queue, 0)) if wc.wr_id & SHARED == 0 => {
                    self.next += 1;
                    // SAFETY: the device completed the request that `find` found.
                    Completion::new(wc, unsafe { queue.pop() }, Some(&queue.error_state))
                }
                _ => self.retire_indirectly().map(Completion::unpacked),
            };
            if let Some(completion) = completion {
                return Ok(Some(completion));
            }
        }
    }

    /// Appends up to `max` of the oldest completions to `completions`, and returns how many.
    ///
    /// A short batch costs one call to the device, where a loop of [`poll`](Self::poll) needs another to find the end.
    /// Reuse the `Vec` to poll without allocating.
    #[doc(alias = "ibv_poll_cq")]
    pub fn poll_batch(&mut self, completions: &mut Vec<Completion>, max: usize) -> Result<usize> {
        let (mut count, mut fresh) = (0, false);
        while count < max {
            fresh |= self.next == self.end;
            match self.poll() {
                Ok(Some(completion)) => completions.push(completion),
                Err(error) if count == 0 => return Err(error),
                // A CQ's failure lasts, so the next call reports it.
                Ok(None) | Err(_) => break,
            }
            count += 1;
            if fresh && self.next == self.end && self.end < BATCH && !self.core.set_aside.is_in_use() {
                break;
            }
        }
        Ok(count)
    }

    /// Takes a step towards a completion that is not simply for the oldest request of a known queue.
    #[inline(never)]
    fn retire_indirectly(&mut self) -> Option<Completion> {
        let wc = self.fetched[self.next];
        if wc.wr_id & SHARED != 0 {
            self.next += 1;
            let (slot, error_state) = self.routes.find_shared(&self.core.registry, wc.wr_id)?.take(&wc)?;
            return Completion::new(&wc, slot, error_state.as_deref());
        }
        if self.routes.find(wc.wr_id).is_none() {
            // The queue is new since this poll began, or else it is gone and the completion is stale.
            self.routes.refresh(&self.core.registry);
            self.next += usize::from(self.routes.find(wc.wr_id).is_none());
            return None;
        }
        // The requests before it had no completion, so those that were unsignaled succeeded.
        let mut implied = WorkCompletion::default();
        (implied.qp_num, implied.timestamp) = (wc.qp_num, wc.timestamp);
        let (queue, earlier) = self.routes.find(wc.wr_id)?;
        (0..earlier).find_map(|_| {
            // SAFETY: the device completed the request that `find` found, and this one is before it.
            let slot = unsafe { queue.pop() };
            // The completion of a signaled request or a receive was lost, and its outcome with it.
            implied.status = if slot.report { WcStatus::General } else { WcStatus::Success };
            Completion::new(&implied, slot, Some(&queue.error_state))
        })
    }

    /// How many completions it holds at most.
    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    /// Changes the capacity to at least `capacity`, keeping the completions that wait.
    #[doc(alias = "ibv_resize_cq")]
    pub fn resize(&mut self, capacity: u32) -> Result<()> {
        // SAFETY: `core` keeps the handle live.
        self.capacity = unsafe { self.provider.resize_cq(self.core.handle, capacity) }?;
        Ok(())
    }

    /// Holds each notification back until `count` completions have come, or `period` has passed since the first, on
    /// devices with [`CQ_MODERATION`](crate::Capabilities::CQ_MODERATION). That trades latency for fewer interrupts.
    #[doc(alias = "ibv_modify_cq")]
    pub fn moderate(&mut self, count: u16, period: Duration) -> Result<()> {
        let too_long = |_| Error::invalid(format!("a period of {period:?} is above the 65 ms that verbs allow"));
        let microseconds = period.as_nanos().div_ceil(1000).try_into().map_err(too_long)?;
        // SAFETY: `core` keeps the handle live.
        Ok(unsafe { self.provider.moderate_cq(self.core.handle, count, microseconds) }?)
    }

    /// How [`Event`](crate::Event)s name it.
    pub fn subject(&self) -> Subject {
        Subject::Cq(self.core.id)
    }

    /// The provider's handle; see [`raw`].
    pub fn as_raw(&self) -> raw::CqHandle {
        self.core.handle
    }

    fn channel(&self) -> Result<raw::ChannelHandle> {
        let channel = self.core.channel.as_ref().map(|channel| channel.handle);
        channel.ok_or_else(|| Error::invalid("a polled-only CQ has no notifications to wait for"))
    }
}
