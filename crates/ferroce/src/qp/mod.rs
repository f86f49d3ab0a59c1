//! Queue pairs.

mod connected;
mod datagram;
mod domain;
mod endpoint;
mod managed;
mod multicast;
mod options;
mod path;
mod post;
mod request;

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

pub use datagram::Destination;
pub use endpoint::Endpoint;
pub use options::QpOptions;
pub use request::Request;

use crate::flight::{CqCore, ErrorState, Producer, entries_per_call};
use crate::{Counters, Cq, Errno, Error, Latency, ObjectId, Pd, QpAttr, QpCaps, QpState, QpType, Result, Subject, raw};

/// The inline sizes tried in turn when the program names none. NICs do not tell their limit.
const INLINE_SIZES: [u32; 4] = [128, 64, 32, 0];

mod sealed {
    pub trait Sealed: Send + Sync + 'static {}
}

/// A transport service, as a type: [`Rc`], [`Uc`] or [`Ud`].
pub trait Transport: sealed::Sealed {
    /// The same as a value.
    const QP_TYPE: QpType;
}

/// A transport service with one peer: [`Rc`] or [`Uc`].
pub trait Connected: Transport {}

macro_rules! transports {
    ($($name:ident $alias:ident $what:literal,)*) => {$(
        #[doc = concat!("The ", $what, " [`Transport`].")]
        #[derive(Debug)]
        pub enum $name {}

        #[doc = concat!("A [`Qp`] of the ", $what, " transport.")]
        pub type $alias = Qp<$name>;

        impl sealed::Sealed for $name {}

        impl Transport for $name {
            const QP_TYPE: QpType = QpType::$name;
        }
    )*};
}

transports! {
    Rc RcQp "reliable connected",
    Uc UcQp "unreliable connected",
    Ud UdQp "unreliable datagram",
}

impl Connected for Rc {}
impl Connected for Uc {}

/// A queue pair. [`Pd::rc_qp`], [`Pd::uc_qp`] and [`Pd::ud_qp`] make one.
///
/// Dropping it cancels its requests: their completions are discarded, and their memory is freed no later than the
/// CQ's next poll. To get the memory back, [`fail`](Self::fail) the QP and poll first.
///
/// ```
/// use std::time::Duration;
/// use ferroce::{Device, Endpoint, QpOptions, WcStatus};
///
/// let device = Device::builder().device("soft").free_port().open()?;
/// let (pd, mut cq, mut peer_cq) = (device.alloc_pd()?, device.create_cq(64)?, device.create_cq(64)?);
/// let options = QpOptions::new().send_depth(32).recv_depth(32);
/// let (mut qp, mut peer) = (pd.rc_qp(&cq, &options)?, pd.rc_qp(&peer_cq, &options)?);
/// let bytes = peer.endpoint().to_bytes(); // these travel by any means, such as TCP
/// qp.connect(&Endpoint::from_bytes(&bytes)?)?;
/// peer.connect(&qp.endpoint())?;
///
/// peer.recv(pd.alloc(4096)?, 1)?;
/// peer.recv(pd.alloc(4096)?, 2)?;
/// qp.send(pd.alloc_from(b"hello")?, 3)?;
/// assert_eq!(peer_cq.wait(Duration::from_secs(60))?.data(), b"hello");
/// assert_eq!(cq.wait(Duration::from_secs(60))?.id(), 3);
///
/// peer.fail()?; // gives back the second buffer
/// let flushed = peer_cq.wait(Duration::from_secs(60))?;
/// assert_eq!((flushed.id(), flushed.status()), (2, WcStatus::Flushed));
/// # Ok::<(), ferroce::Error>(())
/// ```
#[doc(alias("ibv_qp", "QueuePair"))]
pub struct Qp<T: Transport> {
    provider: Arc<dyn raw::Provider>,
    handle: raw::QpHandle,
    device_id: u64,
    /// Dropped only once the device has let go of their memory.
    queues: ManuallyDrop<Queues>,
    caps: QpCaps,
    can_send: bool,
    can_recv: bool,
    /// How many requests have been posted since the last signaled one.
    unsignaled: u32,
    /// How many more signaled requests come before one whose latency is measured.
    until_sample: u8,
    /// The scatter/gather lists of the requests being posted.
    scratch: Vec<raw::Sge>,
    agreed_inline: u32,
    endpoint: Endpoint,
    port: u8,
    gid_hint: AtomicU32,
    groups: Vec<multicast::Membership>,
    id: ObjectId,
    options: QpOptions,
    pd: Pd,
    transport: PhantomData<T>,
}

crate::debug_as!(Qp[T: Transport], |qp| { qp_type: T::QP_TYPE, qp_num: qp.qp_num(), device: qp.pd.device().name() });

/// A QP's slots from one reset to the next.
struct Queues {
    send: Producer,
    recv: Producer,
    error_state: Arc<ErrorState>,
}

impl Queues {
    fn new(cqs: [&Arc<CqCore>; 2], qp_type: QpType, caps: &QpCaps) -> Result<Self> {
        let error_state = Arc::new(ErrorState::new(&cqs[0].device, qp_type));
        let send = Producer::attach(cqs[0], caps.max_send_wr, &error_state)?;
        let recv = Producer::attach(cqs[1], caps.max_recv_wr, &error_state)?;
        let meters = &cqs[0].device.context().meters;
        meters.sends.add(send.gauge());
        meters.receives.add(recv.gauge());
        Ok(Self { send, recv, error_state })
    }
}

impl<T: Transport> Qp<T> {
    /// A QP in INIT or, for datagrams, in RTS.
    pub(crate) fn new(pd: &Pd, cq: &Cq, options: &QpOptions) -> Result<Self> {
        let mut qp = Self::in_reset(pd, cq, options)?;
        qp.start()?;
        Ok(qp)
    }

    fn in_reset(pd: &Pd, cq: &Cq, options: &QpOptions) -> Result<Self> {
        let (device, device_id) = (pd.device(), pd.context().id);
        let cqs = [&cq.core, options.recv_cq.as_ref().unwrap_or(&cq.core)];
        let srq = options.srq.as_ref();
        if cqs.iter().any(|cq| cq.device.context().id != device_id) || srq.is_some_and(|q| q.device_id() != device_id) {
            return Err(Error::invalid("a QP's domain, CQs and shared receive queue must belong to one Device"));
        }
        path::check_ranges(options)?;
        let port = options.port.unwrap_or(device.port());
        let endpoint = path::local_endpoint(device, T::QP_TYPE, port, options)?;
        let mut caps = QpCaps {
            max_send_wr: options.send_depth,
            max_recv_wr: if srq.is_some() { 0 } else { options.recv_depth },
            max_send_sge: options.send_sge.max(1),
            max_recv_sge: if srq.is_some() { 0 } else { options.recv_sge.max(1) },
            max_inline_data: 0,
        };
        let id = ObjectId::next();
        let mut init = raw::QpInit::new(T::QP_TYPE, cqs[0].handle, cqs[1].handle, caps);
        (init.srq, init.context) = (srq.map(crate::Srq::as_raw), id.0);
        // The provider sees slot numbers, not the program's ids.
        init.opaque_wr_ids = true;
        init.send_ops_flags = Some(options.operations.send_ops_flags(T::QP_TYPE, device.attr().capabilities));
        // Posting takes `&mut self`.
        init.single_threaded = options.thread_domain;
        if srq.is_some() {
            cqs[1].expect_set_aside();
        }
        let created = create(pd, init, options.max_inline)?;
        // Devices round the sizes up, each in its own way. Holding to those asked for keeps programs portable.
        caps.max_inline_data = options.max_inline.unwrap_or(created.caps.max_inline_data.min(INLINE_SIZES[0]));
        let queues = Queues::new(cqs, T::QP_TYPE, &caps).inspect_err(|_| {
            // SAFETY: the handle is ours, and nothing else has seen it.
            pd.context().release(|provider| unsafe { provider.destroy_qp(created.handle) });
        })?;
        let qp = Self {
            provider: Arc::clone(device.as_raw()),
            handle: created.handle,
            device_id,
            queues: ManuallyDrop::new(queues),
            caps,
            can_send: false,
            can_recv: false,
            unsignaled: 0,
            until_sample: 0,
            scratch: Vec::with_capacity(
                entries_per_call(caps.max_send_wr, caps.max_send_sge)
                    .max(entries_per_call(caps.max_recv_wr, caps.max_recv_sge)),
            ),
            agreed_inline: caps.max_inline_data,
            endpoint: Endpoint { qp_num: created.qp_num, max_inline: caps.max_inline_data, ..endpoint },
            port,
            gid_hint: u32::MAX.into(),
            groups: Vec::new(),
            id,
            options: options.clone(),
            pd: pd.clone(),
            transport: PhantomData,
        };
        qp.watch();
        Ok(qp)
    }

    /// Lets pollers ask about this QP.
    fn watch(&self) {
        // SAFETY: `drop` and `modify` withdraw the handle.
        unsafe { self.queues.error_state.set_handle(Some(self.handle)) };
        if let Some(srq) = &self.options.srq {
            self.queues.recv.cq().registry.attach_shared(srq.slots());
            srq.slots().add_qp(self.qp_num(), &self.queues.error_state);
        }
    }

    /// Comes before a reset or destruction, which removes the QP's completions from its CQs. Those of a shared queue's
    /// receives are set aside, or their buffers would never come back.
    fn rescue_shared_receives(&self) {
        if self.options.srq.is_some() {
            let stop = || {
                self.queues.error_state.set_cause(Some("the program dropped or reset the QP"));
                // SAFETY: the handle is live. A QP that refuses this is in RESET or on a lost device, and takes no more.
                _ = unsafe { self.provider.modify_qp(self.handle, &QpAttr::to_state(QpState::Error)) };
            };
            self.queues.recv.cq().set_aside_around(stop);
        }
    }

    fn unwatch(&self) {
        // SAFETY: there is no handle to vouch for.
        unsafe { self.queues.error_state.set_handle(None) };
        if let Some(srq) = &self.options.srq {
            srq.slots().remove_qp(self.qp_num());
        }
    }

    fn origin(&self) -> path::Origin<'_> {
        let Self { port, endpoint, options, gid_hint, .. } = self;
        path::Origin { device: self.pd.device(), port: *port, endpoint, options, gid_hint }
    }

    /// What a peer needs to reach this QP.
    pub fn endpoint(&self) -> Endpoint {
        self.endpoint
    }

    /// Its number, as in [`Completion::qp_num`](crate::Completion::qp_num).
    #[inline]
    pub fn qp_num(&self) -> u32 {
        self.endpoint.qp_num
    }

    /// Its protection domain.
    pub fn pd(&self) -> &Pd {
        &self.pd
    }

    /// The sizes of its queues: those asked for, even where the device gave more.
    pub fn caps(&self) -> QpCaps {
        self.caps
    }

    /// The longest inline message. Once connected to an [`Endpoint`], the longest that both ends can send.
    pub fn max_inline(&self) -> usize {
        self.agreed_inline as usize
    }

    /// Its state, as the device has it now.
    pub fn state(&self) -> Result<QpState> {
        Ok(self.query()?.state.unwrap_or_default())
    }

    /// Its attributes, as the device has them now.
    #[doc(alias = "ibv_query_qp")]
    pub fn query(&self) -> Result<QpAttr> {
        // SAFETY: the handle is live.
        Ok(unsafe { self.provider.query_qp(self.handle) }?)
    }

    /// Changes its state and attributes by hand, as `ibv_modify_qp` does. A move to RESET cancels its requests, as
    /// dropping it would.
    #[doc(alias = "ibv_modify_qp")]
    pub fn modify(&mut self, attr: &QpAttr) -> Result<()> {
        let cqs = [self.queues.send.cq(), self.queues.recv.cq()];
        let fresh =
            (attr.state == Some(QpState::Reset)).then(|| Queues::new(cqs, T::QP_TYPE, &self.caps)).transpose()?;
        if fresh.is_some() {
            self.rescue_shared_receives();
        }
        // SAFETY: the handle is live, and no attribute gives the device more memory.
        unsafe { self.provider.modify_qp(self.handle, attr) }?;
        if let Some(fresh) = fresh {
            self.unwatch();
            let _cancelled = std::mem::replace(&mut *self.queues, fresh);
            self.unsignaled = 0;
            self.watch();
        }
        self.endpoint.qkey = attr.qkey.unwrap_or(self.endpoint.qkey);
        self.port = attr.port.unwrap_or(self.port);
        let Some(state) = attr.state else { return Ok(()) };
        self.can_send = !matches!(state, QpState::Reset | QpState::Init | QpState::Rtr);
        self.can_recv = state != QpState::Reset && self.options.srq.is_none();
        if state == QpState::Rts {
            self.queues.error_state.set_cause(None);
        }
        Ok(())
    }

    /// Moves it to the error state, so that every request in flight completes, flushed, with its memory.
    pub fn fail(&mut self) -> Result<()> {
        self.fail_because("the program moved the QP to the error state")
    }

    pub(crate) fn fail_because(&mut self, cause: &str) -> Result<()> {
        if self.state()? != QpState::Error {
            self.queues.error_state.set_cause(Some(cause));
        }
        self.modify(&QpAttr::to_state(QpState::Error))
    }

    /// Lets the sends in progress finish and holds back the rest (the SQD state). An
    /// [`SqDrained`](crate::EventKind::SqDrained) event follows. ConnectX does not have this state.
    pub fn drain(&mut self) -> Result<()> {
        let mut attr = QpAttr::to_state(QpState::SqDrained);
        attr.sqd_notify = Some(true);
        self.modify(&attr)
    }

    /// Sends again after [`drain`](Self::drain), or after a send failed on an unreliable QP (the SQE state).
    pub fn resume(&mut self) -> Result<()> {
        self.modify(&QpAttr::to_state(QpState::Rts))
    }

    /// Makes it as new, in any state, cancelling its requests as dropping it would. It keeps its number, but has a
    /// new [`endpoint`](Self::endpoint).
    pub fn reset(&mut self) -> Result<()> {
        let Endpoint { qp_num, max_inline, .. } = self.endpoint;
        let endpoint = path::local_endpoint(self.pd.device(), T::QP_TYPE, self.port, &self.options)?;
        self.modify(&QpAttr::to_state(QpState::Reset))?;
        (self.endpoint, self.agreed_inline) = (Endpoint { qp_num, max_inline, ..endpoint }, max_inline);
        self.start()
    }

    /// Moves from RESET as far as is possible without a peer.
    fn start(&mut self) -> Result<()> {
        self.modify(&self.origin().init())?;
        if T::QP_TYPE == QpType::Ud {
            let mut rts = QpAttr::to_state(QpState::Rts);
            rts.sq_psn = Some(self.endpoint.psn);
            self.modify(&QpAttr::to_state(QpState::Rtr))?;
            self.modify(&rts)?;
        }
        Ok(())
    }

    /// Why it is in an error state, if that is known. The error has the [`status`](Error::status) of the request that
    /// failed first, if one did.
    pub fn failure(&self) -> Option<Error> {
        self.queues.error_state.cause()
    }

    /// How many send requests have been posted, and not yet been seen to complete.
    pub fn requests_in_flight(&self) -> usize {
        self.caps.max_send_wr as usize - self.send_room()
    }

    /// How long its send requests have taken since it was made or reset. Datagrams are not measured.
    pub fn latency(&self) -> Latency {
        self.queues.error_state.latency.snapshot()
    }

    /// Its packet counts. NICs keep none per QP, and fail with `EOPNOTSUPP`.
    pub fn counters(&self) -> Result<Counters> {
        // SAFETY: the handle is live.
        Ok(unsafe { self.provider.qp_counters(self.handle) }?)
    }

    /// How [`Event`](crate::Event)s name it.
    pub fn subject(&self) -> Subject {
        Subject::Qp(self.id)
    }

    /// The provider's handle; see [`raw`].
    pub fn as_raw(&self) -> raw::QpHandle {
        self.handle
    }
}

/// Creates the provider's QP, with the inline size that was asked for or else the best that the device takes.
fn create(pd: &Pd, mut init: raw::QpInit, max_inline: Option<u32>) -> Result<raw::Qp> {
    let mut sizes = max_inline.as_ref().map_or(&INLINE_SIZES[..], std::slice::from_ref);
    loop {
        (init.caps.max_inline_data, sizes) = (sizes[0], &sizes[1..]);
        // SAFETY: the handles are live and of this device, and the QP holds their owners.
        match unsafe { pd.provider().create_qp(pd.as_raw(), &init) } {
            Err(error) if error.errno() == Errno::EINVAL && !sizes.is_empty() => {}
            result => return Ok(result?),
        }
    }
}

impl<T: Transport> Drop for Qp<T> {
    fn drop(&mut self) {
        let destroyed = self.pd.context().release(|provider| {
            self.rescue_shared_receives();
            self.unwatch();
            for &multicast::Membership { group, lid, .. } in &self.groups {
                // SAFETY: the handle is live. If this fails, so does the destruction.
                let _ = unsafe { provider.detach_mcast(self.handle, group, lid) };
            }
            // SAFETY: the handle is ours, and pollers no longer use it.
            unsafe { provider.destroy_qp(self.handle) }
        });
        if destroyed {
            // SAFETY: this is the only place that drops them.
            unsafe { ManuallyDrop::drop(&mut self.queues) };
        } else {
            // The QP lives on in the device, and so must all that it can reach.
            std::mem::forget((self.options.clone(), self.pd.clone()));
        }
    }
}
