//! The Linux host of a device: a NIC that the threads of a process share, and the [data path](data_path) beside it.

mod data_path;
mod pages;
mod registry;
mod strictly;

use std::sync::Arc;
use std::time::{Duration, Instant};

use ferroce_device::events::EventQueue;
use ferroce_device::{Device, Host};
use ferroce_engine::{DataPath, ShortRequest, Time};
use ferroce_provider::{
    CqHandle, DeviceAttr, Error, PortAttr, PostError, QpHandle, RecvWr, Result, SendWr, SrqHandle, WorkCompletion,
};

use self::registry::Running;
pub use self::registry::{flush_acks, promise_to_flush_acks};
use crate::cancel::uninterrupted;
use crate::memory::HostMemory;
use crate::nic::Nic;
use crate::profile::Profile;
use crate::strict::ReceiveQueue;
use crate::sync::InCall;
use crate::{Config, findings, fork, identity};

/// How long a QP that is about to stop waits for its peer to take the requests in their lane.
const IN_FLIGHT_PATIENCE: Duration = Duration::from_millis(20);

/// An open soft device. All that a process opens with one configuration share an engine, and so keys and QP numbers.
pub type SoftDevice = Device<LinuxHost>;

/// What a [`SoftDevice`] runs on.
#[derive(Clone)]
pub struct LinuxHost {
    nic: Arc<Running>,
    data: Arc<DataPath<HostMemory>>,
    config: Arc<Config>,
    is_strict: bool,
    has_lanes: bool,
    /// Whether posts and polls serve lanes without the device's lock, which strict checks need.
    is_parallel: bool,
    /// Whether sends need no look from us on that way.
    sends_freely: bool,
    has_atomics: bool,
    /// The process's [generation](fork::generation) if so, and else one that is past.
    lane_generation: u32,
    /// Whether scripted faults or strict checks have to see each post.
    watches_posts: bool,
}

fn none_posted(error: Error) -> PostError {
    PostError { posted: 0, error }
}

impl LinuxHost {
    /// How many more requests a QP's send queue takes now, for callers that post all or nothing.
    pub fn send_queue_room(&self, qp: QpHandle) -> Result<u32> {
        self.nic.check_process()?;
        InCall::enter().and_then(|_in_call| self.data.send_queue_room(qp))
    }

    /// The limits that the device has taken.
    pub fn profile(&self) -> &Profile {
        &self.config.like
    }

    /// How many independent devices the host has.
    pub fn nic_count(&self) -> usize {
        self.config.nic_count()
    }

    /// Brings the counts that other processes see up to date.
    pub fn publish_counts(&self) {
        _ = self.nic.locked(Nic::publish_counts);
    }

    /// Returns once the failures that have completed so far have been reported.
    #[cold]
    pub fn await_explanations(&self) {
        _ = uninterrupted(|| self.nic.with(|_, _| ()));
    }
}

// SAFETY: `nic` and `data` are of one engine, to which `Nic` passes each verb on. A link copies a packet's payload
// as the engine hands it over.
unsafe impl Host for LinuxHost {
    type Config = Config;
    type Nic<'a> = Nic;

    fn open(config: &Config, name: &str) -> Result<(Self, DeviceAttr)> {
        findings::is_quiet();
        let config = Arc::new(config.for_device(name)?);
        let nic = registry::get(&config)?;
        let (attr, data) =
            nic.locked(|nic| (identity::device_attr(&config, name, nic.rx.port()), nic.engine.data_path().clone()))?;
        let (is_strict, has_lanes, watches_posts) =
            (config.strict, config.has_lanes(), config.strict || !config.fault.is_none());
        let is_parallel = has_lanes && !is_strict;
        let lane_generation = fork::generation().wrapping_sub((!is_parallel).into());
        let has_atomics = config.like.require_atomics().is_ok();
        let sends_freely = is_parallel && has_atomics;
        let host = Self {
            nic,
            data,
            config,
            is_strict,
            has_lanes,
            is_parallel,
            sends_freely,
            has_atomics,
            lane_generation,
            watches_posts,
        };
        Ok((host, attr))
    }

    fn with<T>(&self, call: impl FnOnce(&mut Nic, Time) -> T) -> Result<T> {
        self.nic.with(call)
    }

    fn locked<T>(&self, call: impl FnOnce(&mut Nic) -> T) -> Result<T> {
        self.nic.locked(call)
    }

    fn expect_sleep<T>(&self, call: impl FnOnce(&mut Nic) -> T) -> Result<T> {
        self.nic.expect_sleep(|nic, _| call(nic))
    }

    /// An identifier has no device until it is bound, so the first NIC manages the connections of all.
    fn connection_manager(&self, name: &str) -> Result<(Self, Vec<String>)> {
        let names = if self.config.nic_count() > 1 { self.config.names() } else { vec![name.to_owned()] };
        let host = if self.config.nic == 0 { self.clone() } else { Self::open(&self.config, &names[0])?.0 };
        Ok((host, names))
    }

    fn check_process(&self) -> Result<()> {
        self.nic.check_process()
    }

    fn event_queue<T: Send + 'static>(&self) -> Result<Arc<EventQueue<T>>> {
        EventQueue::with_descriptor(true).map(Arc::new)
    }

    fn wait<T: Send + 'static>(&self, queue: &Arc<EventQueue<T>>, timeout: Option<Duration>) -> Result<bool> {
        queue.wait(timeout);
        Ok(timeout != Some(Duration::ZERO))
    }

    fn port_attr(&self) -> Result<PortAttr> {
        self.nic.locked(|nic| identity::port_attr(&self.config.like, nic.rx.port()))
    }

    #[inline]
    unsafe fn post_send(&self, qp: QpHandle, requests: &[SendWr<'_>]) -> Result<(), PostError> {
        match requests {
            // SAFETY: the caller's promise.
            [only] if ShortRequest::of(only).is_some_and(|short| unsafe { self.post_send_short(qp, &short) }) => Ok(()),
            _ => self.post_sends(qp, requests),
        }
    }

    #[inline]
    unsafe fn post_recv(&self, qp: QpHandle, requests: &[RecvWr<'_>]) -> Result<(), PostError> {
        match requests {
            // SAFETY: the caller's promise.
            &[RecvWr { wr_id, sg_list: [sge] }] if unsafe { self.post_recv_short(qp, wr_id, sge) } => Ok(()),
            _ => self.post_receives(ReceiveQueue::Own(qp), requests),
        }
    }

    unsafe fn post_srq_recv(&self, srq: SrqHandle, requests: &[RecvWr<'_>]) -> Result<(), PostError> {
        self.post_receives(ReceiveQueue::Shared(srq), requests)
    }

    #[inline]
    unsafe fn poll_cq(&self, handle: CqHandle, completions: &mut [WorkCompletion]) -> Result<usize> {
        // SAFETY: the handle is live.
        unsafe {
            if self.is_poll_empty(handle) {
                return Ok(0);
            }
            let most = completions.len();
            let mut take = |index, completion: &WorkCompletion| completions[index] = *completion;
            self.poll_short(handle, most, &mut take).map_or_else(|| self.poll_each(handle, most, take), Ok)
        }
    }

    /// Gives a QP's peer a moment to take the requests in their lane. From a NIC they would have left long ago.
    fn await_requests_in_flight(&self, qp: QpHandle) -> Result<()> {
        let until = Instant::now() + IN_FLIGHT_PATIENCE;
        while self.has_lanes && self.nic.with(|nic, _| nic.awaits_peer(qp, Instant::now() >= until))? {
            std::thread::sleep(Duration::from_micros(20));
        }
        Ok(())
    }
}
