//! The trait that a device implements.

use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use crate::cm::ConnectionManager;
use crate::{
    AhAttr, AhHandle, AsyncEvent, ChannelHandle, Counters, CqHandle, CqInit, DeviceAttr, Ece, Error, Gid, GidEntry, Mr,
    MrChange, MrHandle, MrInit, Mw, MwHandle, MwType, PdHandle, PortAttr, PostError, Qp, QpAttr, QpFailure, QpHandle,
    QpInit, RecvWr, Result, SendWr, SrqAttr, SrqHandle, SrqInit, WorkCompletion,
};

/// An open RDMA device, in the terms of the verbs: addresses, lengths and keys.
///
/// Any thread may call any method at any time. Optional verbs default to `EOPNOTSUPP`, and new
/// methods will have defaults too. A method that waits takes a timeout, where `None` is for ever
/// and zero does not block; it may return `Ok(None)` early, as after a signal. Events need no
/// acknowledgement. A descriptor is readable while an event waits; callers only poll it.
///
/// The documentation of `ferroce::raw` has whole programs.
///
/// # Safety
///
/// **Callers** of the `unsafe` methods promise that every handle, also inside an argument, came
/// from this provider and is not destroyed before the call returns, and that all objects are
/// destroyed or leaked before the provider is dropped. Further duties stand with each method.
///
/// **Implementors** promise that the device touches the program's memory only
/// - within a registered region, as far as that region's rights or a bound window's allow;
/// - for a work request, within its scatter/gather list, and not after its completion (or a later
///   one of the same send queue) has been polled, or its QP has been reset or destroyed;
/// - for inline data, by reading it during the post;
///
/// and also that
/// - a request completes at most once, with its own `wr_id` and `qp_num`, in queue order;
/// - the requests of a batch from [`PostError::posted`] on are never carried out, and never complete;
/// - a descriptor, the [connection manager](Self::connection_manager)'s too, is open as long as its channel or device;
/// - they make no Rust reference to registered memory, which peers and the program may change at any time.
#[allow(clippy::missing_safety_doc, reason = "the trait states the contract that all methods share")]
pub unsafe trait Provider: Send + Sync + 'static {
    /// The device's identity and limits.
    fn query_device(&self) -> Result<DeviceAttr>;

    /// The state of `port`, counted from 1.
    fn query_port(&self, port: u8) -> Result<PortAttr>;

    /// The filled entries of `port`'s GID table, by rising index.
    fn query_gids(&self, port: u8) -> Result<Vec<GidEntry>>;

    /// The entry at one index of that table, if it is filled. [`GidEntry::foreign`] need not be set.
    fn query_gid(&self, port: u8, index: u32) -> Result<Option<GidEntry>> {
        Ok(self.query_gids(port)?.into_iter().find(|entry| entry.index == index))
    }

    /// Makes a protection domain.
    fn alloc_pd(&self) -> Result<PdHandle>;

    /// Ends a protection domain; `EBUSY` while anything belongs to it.
    unsafe fn dealloc_pd(&self, pd: PdHandle) -> Result<()>;

    /// Registers memory.
    ///
    /// # Safety
    ///
    /// Until it is deregistered, the device may read the memory and, as the rights allow, write
    /// it: at any time where peers have rights, and otherwise for posted requests. The caller
    /// must hold no Rust reference that this would violate, and must not free the memory.
    unsafe fn reg_mr(&self, pd: PdHandle, init: &MrInit) -> Result<Mr>;

    /// Registers part of a dma-buf, such as GPU memory. The duties are [`reg_mr`](Self::reg_mr)'s.
    unsafe fn reg_dmabuf_mr(&self, _pd: PdHandle, _fd: BorrowedFd<'_>, _init: &MrInit) -> Result<Mr> {
        Err(Error::unsupported("dma-buf registration"))
    }

    /// Changes a region; its keys may change too. The duties are [`reg_mr`](Self::reg_mr)'s.
    /// After any failure but `EOPNOTSUPP`, the region may only be deregistered.
    unsafe fn rereg_mr(&self, _mr: MrHandle, _change: &MrChange) -> Result<Mr> {
        Err(Error::unsupported("re-registration"))
    }

    /// Ends a region. Once this succeeds, the device never touches the memory through it again.
    unsafe fn dereg_mr(&self, mr: MrHandle) -> Result<()>;

    /// Makes an unbound memory window.
    unsafe fn alloc_mw(&self, _pd: PdHandle, _mw_type: MwType) -> Result<Mw> {
        Err(Error::unsupported("memory windows"))
    }

    /// Ends a memory window, bound or not.
    unsafe fn dealloc_mw(&self, _mw: MwHandle) -> Result<()> {
        Err(Error::unsupported("memory windows"))
    }

    /// Makes a completion channel.
    fn create_channel(&self) -> Result<ChannelHandle>;

    /// Ends a completion channel; `EBUSY` while a CQ uses it.
    unsafe fn destroy_channel(&self, channel: ChannelHandle) -> Result<()>;

    /// The channel's descriptor, if the provider has descriptors. It lives as long as the channel.
    unsafe fn channel_fd(&self, _channel: ChannelHandle) -> Option<RawFd> {
        None
    }

    /// Waits for a notification, and returns the `context` of the CQ that it is for.
    unsafe fn get_cq_event(&self, channel: ChannelHandle, timeout: Option<Duration>) -> Result<Option<u64>>;

    /// Makes a completion queue, and returns it with its real capacity.
    unsafe fn create_cq(&self, init: &CqInit) -> Result<(CqHandle, u32)>;

    /// Changes a CQ's capacity, keeping its completions, and returns the real capacity.
    unsafe fn resize_cq(&self, _cq: CqHandle, _capacity: u32) -> Result<u32> {
        Err(Error::unsupported("resizing a CQ"))
    }

    /// Holds a notification back until `count` completions have come, or `microseconds` have passed since the first.
    unsafe fn moderate_cq(&self, _cq: CqHandle, _count: u16, _microseconds: u16) -> Result<()> {
        Err(Error::unsupported("CQ moderation"))
    }

    /// Ends a completion queue; `EBUSY` while a QP uses it.
    unsafe fn destroy_cq(&self, cq: CqHandle) -> Result<()>;

    /// Moves the oldest completions to the front of `completions`, and returns how many.
    unsafe fn poll_cq(&self, cq: CqHandle, completions: &mut [WorkCompletion]) -> Result<usize>;

    /// Asks for one notification, at the next completion or the next solicited or failed one.
    unsafe fn req_notify_cq(&self, cq: CqHandle, solicited_only: bool) -> Result<()>;

    /// Makes a queue pair, in the RESET state.
    unsafe fn create_qp(&self, pd: PdHandle, init: &QpInit) -> Result<Qp>;

    /// Changes a QP's state and attributes, wholly or not at all.
    unsafe fn modify_qp(&self, qp: QpHandle, attr: &QpAttr) -> Result<()>;

    /// A QP's state, and the attributes that have a value in it.
    unsafe fn query_qp(&self, qp: QpHandle) -> Result<QpAttr>;

    /// The vendor's options that a QP offers or, after [`set_ece`](Self::set_ece) and a modification, has accepted.
    unsafe fn query_ece(&self, _qp: QpHandle) -> Result<Ece> {
        Err(Error::unsupported("ECE"))
    }

    /// Gives a QP its peer's options, which take effect at its next modification.
    unsafe fn set_ece(&self, _qp: QpHandle, _ece: Ece) -> Result<()> {
        Err(Error::unsupported("ECE"))
    }

    /// Ends a queue pair. Its requests, and its completions not yet polled, may vanish.
    unsafe fn destroy_qp(&self, qp: QpHandle) -> Result<()>;

    /// Posts requests in order, up to the first that is refused.
    ///
    /// # Safety
    ///
    /// Until a request completes, no `&mut` may cover the memory that it gathers, no reference at
    /// all the memory that it scatters to, and its address handle must live. Inline data must be readable.
    /// Binding a window gives peers rights, with the duties of [`reg_mr`](Self::reg_mr).
    unsafe fn post_send(&self, qp: QpHandle, requests: &[SendWr<'_>]) -> Result<(), PostError>;

    /// Posts receives in order, up to the first that is refused.
    ///
    /// # Safety
    ///
    /// Until a receive completes, no reference may cover its buffer.
    unsafe fn post_recv(&self, qp: QpHandle, requests: &[RecvWr<'_>]) -> Result<(), PostError>;

    /// Makes a shared receive queue, and returns it with its real sizes.
    unsafe fn create_srq(&self, _pd: PdHandle, _init: &SrqInit) -> Result<(SrqHandle, SrqAttr)> {
        Err(Error::unsupported("shared receive queues"))
    }

    /// Changes a shared receive queue's depth, arms its limit, or both.
    unsafe fn modify_srq(&self, _srq: SrqHandle, _max_wr: Option<u32>, _limit: Option<u32>) -> Result<()> {
        Err(Error::unsupported("shared receive queues"))
    }

    /// A shared receive queue's sizes and limit.
    unsafe fn query_srq(&self, _srq: SrqHandle) -> Result<SrqAttr> {
        Err(Error::unsupported("shared receive queues"))
    }

    /// Ends a shared receive queue; `EBUSY` while a QP uses it.
    unsafe fn destroy_srq(&self, _srq: SrqHandle) -> Result<()> {
        Err(Error::unsupported("shared receive queues"))
    }

    /// As [`post_recv`](Self::post_recv), to a shared queue. These complete in any order.
    unsafe fn post_srq_recv(&self, _srq: SrqHandle, _requests: &[RecvWr<'_>]) -> Result<(), PostError> {
        Err(PostError { posted: 0, error: Error::unsupported("shared receive queues") })
    }

    /// Makes an address handle, for datagrams.
    unsafe fn create_ah(&self, _pd: PdHandle, _attr: &AhAttr) -> Result<AhHandle> {
        Err(Error::unsupported("datagrams"))
    }

    /// Ends an address handle.
    unsafe fn destroy_ah(&self, _ah: AhHandle) -> Result<()> {
        Err(Error::unsupported("datagrams"))
    }

    /// Has a UD QP receive a multicast group's datagrams. `lid` matters on InfiniBand only.
    unsafe fn attach_mcast(&self, _qp: QpHandle, _group: Gid, _lid: u16) -> Result<()> {
        Err(Error::unsupported("multicast"))
    }

    /// Undoes [`attach_mcast`](Self::attach_mcast).
    unsafe fn detach_mcast(&self, _qp: QpHandle, _group: Gid, _lid: u16) -> Result<()> {
        Err(Error::unsupported("multicast"))
    }

    /// The descriptor for asynchronous events, if the provider has descriptors.
    fn async_fd(&self) -> Option<RawFd> {
        None
    }

    /// Waits for an asynchronous event. Those of an object go when it is destroyed.
    fn get_async_event(&self, timeout: Option<Duration>) -> Result<Option<AsyncEvent>>;

    /// Whether the device was reset or removed since it was opened. This may cost a system call.
    ///
    /// A lost device touches no memory, completes no more requests, and stays lost. Destroying an object succeeds.
    /// Polls and waits may yield what had come before, and then fail with [`Error::device_lost`], as other calls do at
    /// once; a post may also succeed and do nothing. Descriptors are readable or in error (`POLLERR`) from then on.
    fn is_lost(&self) -> bool {
        false
    }

    /// The device's connection manager.
    fn connection_manager(&self) -> Result<Arc<dyn ConnectionManager>> {
        Err(Error::unsupported("the connection manager"))
    }

    /// The time, if the device lives in a simulation. Every timeout then counts in that time.
    fn virtual_time(&self) -> Option<Duration> {
        None
    }

    /// How futures and connections wait, if the device has a [`virtual_time`](Self::virtual_time).
    fn simulation(&self) -> Option<&dyn crate::Simulation> {
        None
    }

    /// A first PSN for a QP, if the device must choose it so that a run can be replayed. By default it is random.
    ///
    /// Internal to ferroce, for its simulator.
    #[doc(hidden)]
    fn replayable_psn(&self) -> Option<u32> {
        None
    }

    /// The device's counts, those of destroyed QPs included.
    fn counters(&self) -> Result<Counters> {
        Err(Error::unsupported("counters"))
    }

    /// One QP's counts since it was created.
    unsafe fn qp_counters(&self, _qp: QpHandle) -> Result<Counters> {
        Err(Error::unsupported("counters per QP"))
    }

    /// Why a QP is in an error state, in one sentence, if the provider knows more than the status.
    unsafe fn explain_failure(&self, _qp: QpHandle) -> Option<String> {
        None
    }

    /// What [`explain_failure`](Self::explain_failure) says, in parts. The safe API prefers this, since it can then
    /// name the request by the program's own id.
    unsafe fn query_failure(&self, _qp: QpHandle) -> Option<QpFailure> {
        None
    }
}
