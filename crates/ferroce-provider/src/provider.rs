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
/// In the methods' examples, `device` has the objects `pd` and `cq`, and `addr` is that of 4096 spare bytes. `qp` and
/// `peer` are connected RC QPs on `cq`, which notifies `channel` and whose next completion `next()` waits for. The
/// documentation of `ferroce::raw` has whole programs. This is the start of an implementation:
///
/// ```
/// # use ferroce_provider::*;
/// # use std::time::Duration;
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/stub.rs"));
/// struct Unplugged;
///
/// // SAFETY: it touches no memory, and completes no request.
/// unsafe impl Provider for Unplugged {
///     fn query_port(&self, port: u8) -> Result<PortAttr> {
///         match port {
///             1 => Ok(PortAttr::default()),
///             _ => Err(Errno::EINVAL.because(format!("there is no port {port}"))),
///         }
///     }
///
///     // And the other required methods.
/// #   the_other_required_methods!();
/// }
///
/// # fn main() {
/// assert_eq!(Unplugged.query_port(1).unwrap().state, PortState::Down);
/// assert_eq!(Unplugged.counters().unwrap_err().errno(), Errno::EOPNOTSUPP);
/// # }
/// ```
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
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// let attr = device.query_device()?;
    /// assert!(attr.ports >= 1 && attr.max_qp_wr >= 128);
    /// # Ok(()) }).unwrap();
    /// ```
    fn query_device(&self) -> Result<DeviceAttr>;

    /// The state of `port`, counted from 1.
    ///
    /// ```
    /// use ferroce_provider::PortState;
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// assert_eq!(device.query_port(1)?.state, PortState::Active);
    /// assert!(device.query_port(0).is_err());
    /// # Ok(()) }).unwrap();
    /// ```
    fn query_port(&self, port: u8) -> Result<PortAttr>;

    /// The filled entries of `port`'s GID table, by rising index.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// let gids = device.query_gids(1)?;
    /// assert!(gids.iter().any(|entry| entry.gid.to_ip().is_ipv4()));
    /// # Ok(()) }).unwrap();
    /// ```
    fn query_gids(&self, port: u8) -> Result<Vec<GidEntry>>;

    /// The entry at one index of that table, if it is filled. [`GidEntry::foreign`] need not be set.
    fn query_gid(&self, port: u8, index: u32) -> Result<Option<GidEntry>> {
        Ok(self.query_gids(port)?.into_iter().find(|entry| entry.index == index))
    }

    /// Makes a protection domain.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// let other = device.alloc_pd()?;
    /// assert_ne!(other, pd);
    /// # Ok(()) }).unwrap();
    /// ```
    fn alloc_pd(&self) -> Result<PdHandle>;

    /// Ends a protection domain; `EBUSY` while anything belongs to it.
    ///
    /// ```
    /// use ferroce_provider::{Errno, SrqInit};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// // SAFETY: each handle is used only while it is live.
    /// unsafe {
    ///     let (srq, _) = device.create_srq(pd, &SrqInit::new(16, 1))?;
    ///     assert_eq!(device.dealloc_pd(pd).unwrap_err().errno(), Errno::EBUSY);
    ///     device.destroy_srq(srq)?;
    ///     device.dealloc_pd(pd)?;
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn dealloc_pd(&self, pd: PdHandle) -> Result<()>;

    /// Registers memory.
    ///
    /// ```
    /// use ferroce_provider::{Access, MrInit};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// let mut bytes = vec![0u8; 4096];
    /// let addr = bytes.as_mut_ptr().expose_provenance() as u64;
    /// // SAFETY: the domain is live, and `bytes` is left alone while it is registered.
    /// unsafe {
    ///     let mr = device.reg_mr(pd, &MrInit::new(addr, 4096, Access::LOCAL_WRITE | Access::REMOTE_WRITE))?;
    ///     device.dereg_mr(mr.handle)?;
    ///     // Peers may write only what the device may.
    ///     assert!(device.reg_mr(pd, &MrInit::new(addr, 4096, Access::REMOTE_WRITE)).is_err());
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Safety
    ///
    /// Until it is deregistered, the device may read the memory and, as the rights allow, write
    /// it: at any time where peers have rights, and otherwise for posted requests. The caller
    /// must hold no Rust reference that this would violate, and must not free the memory.
    unsafe fn reg_mr(&self, pd: PdHandle, init: &MrInit) -> Result<Mr>;

    /// Registers part of a dma-buf, such as GPU memory. The duties are [`reg_mr`](Self::reg_mr)'s.
    ///
    /// ```
    /// use std::os::fd::AsFd;
    /// use ferroce_provider::{Access, Errno, MrInit};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// # let dmabuf = std::fs::File::options().read(true).write(true).open("/dev/zero")?;
    /// // SAFETY: the handles are live, and the CPU does not touch the buffer.
    /// unsafe {
    ///     match device.reg_dmabuf_mr(pd, dmabuf.as_fd(), &MrInit::new(0, 4096, Access::LOCAL_WRITE)) {
    ///         Ok(mr) => device.dereg_mr(mr.handle)?,
    ///         Err(error) => assert_eq!(error.errno(), Errno::EOPNOTSUPP), // not every device can
    ///     }
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn reg_dmabuf_mr(&self, _pd: PdHandle, _fd: BorrowedFd<'_>, _init: &MrInit) -> Result<Mr> {
        Err(Error::unsupported("dma-buf registration"))
    }

    /// Changes a region; its keys may change too. The duties are [`reg_mr`](Self::reg_mr)'s.
    /// After any failure but `EOPNOTSUPP`, the region may only be deregistered.
    ///
    /// ```
    /// use ferroce_provider::{Access, MrChange, MrInit};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// let (other, mut change) = (device.alloc_pd()?, MrChange::default());
    /// change.pd = Some(other);
    /// // SAFETY: the handles are live, and nothing else uses the memory.
    /// unsafe {
    ///     let mr = device.reg_mr(pd, &MrInit::new(addr, 4096, Access::LOCAL_WRITE))?;
    ///     device.rereg_mr(mr.handle, &change)?;
    ///     assert!(device.dealloc_pd(pd).is_ok() && device.dealloc_pd(other).is_err());
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn rereg_mr(&self, _mr: MrHandle, _change: &MrChange) -> Result<Mr> {
        Err(Error::unsupported("re-registration"))
    }

    /// Ends a region. Once this succeeds, the device never touches the memory through it again.
    ///
    /// ```
    /// use ferroce_provider::{Access, MrInit};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// // SAFETY: the handles are live, and nothing else uses the memory.
    /// unsafe {
    ///     let mr = device.reg_mr(pd, &MrInit::new(addr, 4096, Access::LOCAL_WRITE))?;
    ///     device.dereg_mr(mr.handle)?;
    ///     assert!(device.dealloc_pd(pd).is_ok()); // nothing belongs to it any more
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn dereg_mr(&self, mr: MrHandle) -> Result<()>;

    /// Makes an unbound memory window.
    ///
    /// ```
    /// use ferroce_provider::MwType;
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// // SAFETY: the domain is live.
    /// unsafe {
    ///     let (first, second) = (device.alloc_mw(pd, MwType::Type1)?, device.alloc_mw(pd, MwType::Type2)?);
    ///     assert_ne!(first.rkey >> 8, second.rkey >> 8); // binds change only the low byte
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn alloc_mw(&self, _pd: PdHandle, _mw_type: MwType) -> Result<Mw> {
        Err(Error::unsupported("memory windows"))
    }

    /// Ends a memory window, bound or not.
    ///
    /// ```
    /// use ferroce_provider::MwType;
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// // SAFETY: each handle is used only while it is live.
    /// unsafe {
    ///     let mw = device.alloc_mw(pd, MwType::Type2)?;
    ///     device.dealloc_mw(mw.handle)?;
    ///     assert!(device.dealloc_pd(pd).is_ok()); // nothing belongs to it any more
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn dealloc_mw(&self, _mw: MwHandle) -> Result<()> {
        Err(Error::unsupported("memory windows"))
    }

    /// Makes a completion channel.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// let channel = device.create_channel()?;
    /// // SAFETY: the channel is live.
    /// assert_eq!(unsafe { device.get_cq_event(channel, Some(Duration::ZERO)) }?, None);
    /// # Ok(()) }).unwrap();
    /// ```
    fn create_channel(&self) -> Result<ChannelHandle>;

    /// Ends a completion channel; `EBUSY` while a CQ uses it.
    ///
    /// ```
    /// use ferroce_provider::{CqInit, Errno};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// let (channel, mut init) = (device.create_channel()?, CqInit::new(16));
    /// init.channel = Some(channel);
    /// // SAFETY: each handle is used only while it is live.
    /// unsafe {
    ///     let (cq, _) = device.create_cq(&init)?;
    ///     assert_eq!(device.destroy_channel(channel).unwrap_err().errno(), Errno::EBUSY);
    ///     device.destroy_cq(cq)?;
    ///     device.destroy_channel(channel)?;
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn destroy_channel(&self, channel: ChannelHandle) -> Result<()>;

    /// The channel's descriptor, if the provider has descriptors. It lives as long as the channel.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// let channel = device.create_channel()?;
    /// // SAFETY: the channel is live.
    /// let fd = unsafe { device.channel_fd(channel) }; // for an event loop
    /// assert!(fd.is_some() && fd != device.async_fd());
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn channel_fd(&self, _channel: ChannelHandle) -> Option<RawFd> {
        None
    }

    /// Waits for a notification, and returns the `context` of the CQ that it is for.
    ///
    /// ```
    /// use ferroce_provider::{Remote, SendFlags, SendOp, SendWr};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/pair.rs"))(|device, qp, peer, cq, channel, next, timeout| {
    /// let empty = SendWr::new(1, SendOp::Write(Remote::default()), &[], SendFlags::SIGNALED);
    /// // SAFETY: the handles are live, and the request has no memory.
    /// unsafe {
    ///     device.req_notify_cq(cq, false)?;
    ///     device.post_send(qp, &[empty])?;
    ///     assert_eq!(device.get_cq_event(channel, Some(timeout))?, Some(7)); // the context of `cq`
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn get_cq_event(&self, channel: ChannelHandle, timeout: Option<Duration>) -> Result<Option<u64>>;

    /// Makes a completion queue, and returns it with its real capacity.
    ///
    /// ```
    /// use ferroce_provider::CqInit;
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// // SAFETY: it names no channel.
    /// let (cq, capacity) = unsafe { device.create_cq(&CqInit::new(100)) }?;
    /// assert!(capacity >= 100);
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn create_cq(&self, init: &CqInit) -> Result<(CqHandle, u32)>;

    /// Changes a CQ's capacity, keeping its completions, and returns the real capacity.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// // SAFETY: the CQ is live.
    /// assert!(unsafe { device.resize_cq(cq, 1000) }? >= 1000);
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn resize_cq(&self, _cq: CqHandle, _capacity: u32) -> Result<u32> {
        Err(Error::unsupported("resizing a CQ"))
    }

    /// Holds a notification back until `count` completions have come, or `microseconds` have passed since the first.
    unsafe fn moderate_cq(&self, _cq: CqHandle, _count: u16, _microseconds: u16) -> Result<()> {
        Err(Error::unsupported("CQ moderation"))
    }

    /// Ends a completion queue; `EBUSY` while a QP uses it.
    ///
    /// ```
    /// use ferroce_provider::Errno;
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/pair.rs"))(|device, qp, peer, cq, channel, next, timeout| {
    /// // SAFETY: each handle is used only while it is live.
    /// unsafe {
    ///     assert_eq!(device.destroy_cq(cq).unwrap_err().errno(), Errno::EBUSY);
    ///     device.destroy_qp(qp)?;
    ///     device.destroy_qp(peer)?;
    ///     device.destroy_cq(cq)?;
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn destroy_cq(&self, cq: CqHandle) -> Result<()>;

    /// Moves the oldest completions to the front of `completions`, and returns how many.
    ///
    /// ```
    /// use ferroce_provider::{Remote, SendFlags, SendOp, SendWr, WcStatus, WorkCompletion};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/pair.rs"))(|device, qp, peer, cq, channel, next, timeout| {
    /// let empty = SendWr::new(1, SendOp::Write(Remote::default()), &[], SendFlags::SIGNALED);
    /// let mut completions = [WorkCompletion::default(); 16];
    /// // SAFETY: the handles are live, and the request has no memory.
    /// unsafe {
    ///     assert_eq!(device.poll_cq(cq, &mut completions)?, 0);
    ///     device.post_send(qp, &[empty])?;
    ///     while device.poll_cq(cq, &mut completions)? == 0 {}
    /// }
    /// assert_eq!((completions[0].wr_id, completions[0].status), (1, WcStatus::Success));
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn poll_cq(&self, cq: CqHandle, completions: &mut [WorkCompletion]) -> Result<usize>;

    /// Asks for one notification, at the next completion or the next solicited or failed one.
    ///
    /// ```
    /// use std::time::Duration;
    /// use ferroce_provider::{Remote, SendFlags, SendOp, SendWr, WcStatus};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/pair.rs"))(|device, qp, peer, cq, channel, next, timeout| {
    /// let empty = SendWr::new(1, SendOp::Write(Remote::default()), &[], SendFlags::SIGNALED);
    /// // SAFETY: the handles are live, and the request has no memory.
    /// unsafe {
    ///     device.req_notify_cq(cq, true)?;
    ///     device.post_send(qp, &[empty])?;
    ///     assert_eq!(next().status, WcStatus::Success); // neither solicited nor failed
    ///     assert_eq!(device.get_cq_event(channel, Some(Duration::ZERO))?, None);
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn req_notify_cq(&self, cq: CqHandle, solicited_only: bool) -> Result<()>;

    /// Makes a queue pair, in the RESET state.
    ///
    /// ```
    /// use ferroce_provider::{QpCaps, QpInit, QpType};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// let caps = QpCaps { max_send_wr: 100, max_send_sge: 1, ..QpCaps::default() };
    /// // SAFETY: the handles are live.
    /// let qp = unsafe { device.create_qp(pd, &QpInit::new(QpType::Rc, cq, cq, caps)) }?;
    /// assert!(qp.caps.max_send_wr >= 100);
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn create_qp(&self, pd: PdHandle, init: &QpInit) -> Result<Qp>;

    /// Changes a QP's state and attributes, wholly or not at all.
    ///
    /// ```
    /// use ferroce_provider::{QpAttr, QpState};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/pair.rs"))(|device, qp, peer, cq, channel, next, timeout| {
    /// // SAFETY: the QP is live.
    /// unsafe {
    ///     assert!(device.modify_qp(qp, &QpAttr::to_state(QpState::Init)).is_err()); // the way back is through RESET
    ///     device.modify_qp(qp, &QpAttr::to_state(QpState::Reset))?;
    ///     assert_eq!(device.query_qp(qp)?.state, Some(QpState::Reset));
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn modify_qp(&self, qp: QpHandle, attr: &QpAttr) -> Result<()>;

    /// A QP's state, and the attributes that have a value in it.
    ///
    /// ```
    /// use ferroce_provider::QpState;
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/pair.rs"))(|device, qp, peer, cq, channel, next, timeout| {
    /// // SAFETY: the handles are live.
    /// let (ours, theirs) = unsafe { (device.query_qp(qp)?, device.query_qp(peer)?) };
    /// assert_eq!((ours.state, ours.path_mtu), (Some(QpState::Rts), theirs.path_mtu));
    /// # Ok(()) }).unwrap();
    /// ```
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
    ///
    /// ```
    /// use ferroce_provider::{QpCaps, QpInit, QpType};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// // SAFETY: each handle is used only while it is live.
    /// unsafe {
    ///     let qp = device.create_qp(pd, &QpInit::new(QpType::Rc, cq, cq, QpCaps::default()))?;
    ///     device.destroy_qp(qp.handle)?;
    ///     assert!(device.destroy_cq(cq).is_ok()); // nothing uses it any more
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn destroy_qp(&self, qp: QpHandle) -> Result<()>;

    /// Posts requests in order, up to the first that is refused.
    ///
    /// ```
    /// use ferroce_provider::{Remote, SendFlags, SendOp, SendWr, WcStatus};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/pair.rs"))(|device, qp, peer, cq, channel, next, timeout| {
    /// let write = |wr_id, flags| SendWr::new(wr_id, SendOp::Write(Remote::default()), &[], flags);
    /// // SAFETY: the QP is live, and the requests have no memory.
    /// unsafe { device.post_send(qp, &[write(1, SendFlags::empty()), write(2, SendFlags::SIGNALED)]) }?;
    /// let completion = next();
    /// assert_eq!((completion.wr_id, completion.status), (2, WcStatus::Success));
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Safety
    ///
    /// Until a request completes, no `&mut` may cover the memory that it gathers, no reference at
    /// all the memory that it scatters to, and its address handle must live. Inline data must be readable.
    /// Binding a window gives peers rights, with the duties of [`reg_mr`](Self::reg_mr).
    unsafe fn post_send(&self, qp: QpHandle, requests: &[SendWr<'_>]) -> Result<(), PostError>;

    /// Posts receives in order, up to the first that is refused.
    ///
    /// ```
    /// use ferroce_provider::{RecvWr, SendFlags, SendOp, SendWr, WcOpcode};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/pair.rs"))(|device, qp, peer, cq, channel, next, timeout| {
    /// // SAFETY: the QPs are live, and the requests have no memory.
    /// unsafe {
    ///     device.post_recv(qp, &[RecvWr { wr_id: 1, sg_list: &[] }])?;
    ///     device.post_send(peer, &[SendWr::new(2, SendOp::SendWithImm(42), &[], SendFlags::empty())])?;
    /// }
    /// let completion = next();
    /// assert_eq!((completion.wr_id, completion.opcode, completion.imm_or_rkey), (1, WcOpcode::Recv, 42));
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// # Safety
    ///
    /// Until a receive completes, no reference may cover its buffer.
    unsafe fn post_recv(&self, qp: QpHandle, requests: &[RecvWr<'_>]) -> Result<(), PostError>;

    /// Makes a shared receive queue, and returns it with its real sizes.
    ///
    /// ```
    /// use ferroce_provider::SrqInit;
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// // SAFETY: the domain is live.
    /// let (srq, attr) = unsafe { device.create_srq(pd, &SrqInit::new(100, 2)) }?;
    /// assert!(attr.max_wr >= 100 && attr.max_sge >= 2);
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn create_srq(&self, _pd: PdHandle, _init: &SrqInit) -> Result<(SrqHandle, SrqAttr)> {
        Err(Error::unsupported("shared receive queues"))
    }

    /// Changes a shared receive queue's depth, arms its limit, or both.
    ///
    /// ```
    /// use ferroce_provider::{RecvWr, SrqInit};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// // SAFETY: the handles are live, and the receives have no memory.
    /// unsafe {
    ///     let (srq, _) = device.create_srq(pd, &SrqInit::new(16, 1))?;
    ///     device.post_srq_recv(srq, &[RecvWr { wr_id: 0, sg_list: &[] }; 16])?;
    ///     device.modify_srq(srq, None, Some(4))?;
    ///     assert_eq!(device.query_srq(srq)?.limit, 4);
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn modify_srq(&self, _srq: SrqHandle, _max_wr: Option<u32>, _limit: Option<u32>) -> Result<()> {
        Err(Error::unsupported("shared receive queues"))
    }

    /// A shared receive queue's sizes and limit.
    ///
    /// ```
    /// use ferroce_provider::SrqInit;
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// // SAFETY: the handles are live.
    /// unsafe {
    ///     let (srq, granted) = device.create_srq(pd, &SrqInit::new(16, 1))?;
    ///     assert_eq!(device.query_srq(srq)?, granted);
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn query_srq(&self, _srq: SrqHandle) -> Result<SrqAttr> {
        Err(Error::unsupported("shared receive queues"))
    }

    /// Ends a shared receive queue; `EBUSY` while a QP uses it.
    ///
    /// ```
    /// use ferroce_provider::{Errno, QpCaps, QpInit, QpType, SrqInit};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// let mut init = QpInit::new(QpType::Rc, cq, cq, QpCaps::default());
    /// // SAFETY: each handle is used only while it is live.
    /// unsafe {
    ///     let (srq, _) = device.create_srq(pd, &SrqInit::new(16, 1))?;
    ///     init.srq = Some(srq);
    ///     let qp = device.create_qp(pd, &init)?;
    ///     assert_eq!(device.destroy_srq(srq).unwrap_err().errno(), Errno::EBUSY);
    ///     device.destroy_qp(qp.handle)?;
    ///     device.destroy_srq(srq)?;
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn destroy_srq(&self, _srq: SrqHandle) -> Result<()> {
        Err(Error::unsupported("shared receive queues"))
    }

    /// As [`post_recv`](Self::post_recv), to a shared queue. These complete in any order.
    ///
    /// ```
    /// use ferroce_provider::{Errno, RecvWr, SrqInit};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// // SAFETY: the handles are live, and the receives have no memory.
    /// unsafe {
    ///     let (srq, attr) = device.create_srq(pd, &SrqInit::new(16, 1))?;
    ///     let too_many = vec![RecvWr { wr_id: 0, sg_list: &[] }; attr.max_wr as usize + 1];
    ///     let refused = device.post_srq_recv(srq, &too_many).unwrap_err();
    ///     assert_eq!((refused.posted, refused.error.errno()), (attr.max_wr as usize, Errno::ENOMEM));
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn post_srq_recv(&self, _srq: SrqHandle, _requests: &[RecvWr<'_>]) -> Result<(), PostError> {
        Err(PostError { posted: 0, error: Error::unsupported("shared receive queues") })
    }

    /// Makes an address handle, for datagrams.
    ///
    /// ```
    /// use ferroce_provider::{AhAttr, GlobalRoute};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// let own = &device.query_gids(1)?[0];
    /// let (mut path, mut route) = (AhAttr::default(), GlobalRoute::default());
    /// (route.dgid, route.sgid_index, route.hop_limit) = (own.gid, own.index as u8, 64);
    /// path.port = 1;
    /// // SAFETY: the domain is live.
    /// unsafe {
    ///     assert!(device.create_ah(pd, &path).is_err()); // RoCE needs the route
    ///     path.grh = Some(route);
    ///     assert!(device.create_ah(pd, &path).is_ok());
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn create_ah(&self, _pd: PdHandle, _attr: &AhAttr) -> Result<AhHandle> {
        Err(Error::unsupported("datagrams"))
    }

    /// Ends an address handle.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// # let own = &device.query_gids(1)?[0];
    /// # let mut path = ferroce_provider::AhAttr::default();
    /// # let mut route = ferroce_provider::GlobalRoute::default();
    /// # (route.dgid, route.sgid_index, route.hop_limit) = (own.gid, own.index as u8, 64);
    /// # (path.port, path.grh) = (1, Some(route));
    /// // SAFETY: each handle is used only while it is live.
    /// unsafe {
    ///     let ah = device.create_ah(pd, &path)?;
    ///     device.destroy_ah(ah)?;
    ///     assert!(device.dealloc_pd(pd).is_ok()); // nothing belongs to it any more
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn destroy_ah(&self, _ah: AhHandle) -> Result<()> {
        Err(Error::unsupported("datagrams"))
    }

    /// Has a UD QP receive a multicast group's datagrams. `lid` matters on InfiniBand only.
    ///
    /// ```
    /// use std::net::IpAddr;
    /// use ferroce_provider::{Errno, Gid, QpCaps, QpInit, QpType};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// let group = Gid::from(IpAddr::from([239, 1, 2, 3]));
    /// // SAFETY: the handles are live.
    /// unsafe {
    ///     let qp = device.create_qp(pd, &QpInit::new(QpType::Ud, cq, cq, QpCaps::default()))?.handle;
    ///     device.attach_mcast(qp, group, 0)?;
    ///     assert_eq!(device.destroy_qp(qp).unwrap_err().errno(), Errno::EBUSY); // until it is detached
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn attach_mcast(&self, _qp: QpHandle, _group: Gid, _lid: u16) -> Result<()> {
        Err(Error::unsupported("multicast"))
    }

    /// Undoes [`attach_mcast`](Self::attach_mcast).
    ///
    /// ```
    /// use std::net::IpAddr;
    /// use ferroce_provider::{Gid, QpCaps, QpInit, QpType};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// let group = Gid::from(IpAddr::from([239, 1, 2, 3]));
    /// // SAFETY: the handles are live.
    /// unsafe {
    ///     let qp = device.create_qp(pd, &QpInit::new(QpType::Ud, cq, cq, QpCaps::default()))?.handle;
    ///     device.attach_mcast(qp, group, 0)?;
    ///     device.detach_mcast(qp, group, 0)?;
    ///     assert!(device.detach_mcast(qp, group, 0).is_err());
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn detach_mcast(&self, _qp: QpHandle, _group: Gid, _lid: u16) -> Result<()> {
        Err(Error::unsupported("multicast"))
    }

    /// The descriptor for asynchronous events, if the provider has descriptors.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// let fd = device.async_fd(); // for an event loop
    /// assert!(fd.is_some());
    /// # Ok(()) }).unwrap();
    /// ```
    fn async_fd(&self) -> Option<RawFd> {
        None
    }

    /// Waits for an asynchronous event. Those of an object go when it is destroyed.
    ///
    /// ```
    /// use ferroce_provider::{EventKind, QpAttr, QpState};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/pair.rs"))(|device, qp, peer, cq, channel, next, timeout| {
    /// let mut drain = QpAttr::to_state(QpState::SqDrained);
    /// drain.sqd_notify = Some(true);
    /// // SAFETY: the QP is live.
    /// unsafe { device.modify_qp(qp, &drain) }?;
    /// assert_eq!(device.get_async_event(Some(timeout))?.map(|event| event.kind), Some(EventKind::SqDrained));
    /// # Ok(()) }).unwrap();
    /// ```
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
    ///
    /// ```
    /// use ferroce_provider::cm::PortSpace;
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// let cm = device.connection_manager()?;
    /// let id = cm.create_id(cm.create_channel()?, PortSpace::Tcp)?;
    /// assert_eq!(cm.route(id)?.peer, None);
    /// # Ok(()) }).unwrap();
    /// ```
    fn connection_manager(&self) -> Result<Arc<dyn ConnectionManager>> {
        Err(Error::unsupported("the connection manager"))
    }

    /// The time, if the device lives in a simulation. Every timeout then counts in that time.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/device.rs"))(|device, pd, cq, addr| {
    /// assert_eq!(device.virtual_time(), None); // it lives by the real clock
    /// # Ok(()) }).unwrap();
    /// ```
    fn virtual_time(&self) -> Option<Duration> {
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
    ///
    /// ```
    /// use ferroce_provider::{Remote, SendFlags, SendOp, SendWr};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/pair.rs"))(|device, qp, peer, cq, channel, next, timeout| {
    /// let empty = SendWr::new(1, SendOp::Write(Remote::default()), &[], SendFlags::SIGNALED);
    /// // SAFETY: the QP is live, and the request has no memory.
    /// unsafe { device.post_send(qp, &[empty]) }?;
    /// next();
    /// assert_eq!(device.counters()?.rx_write_requests, 1);
    /// # Ok(()) }).unwrap();
    /// ```
    fn counters(&self) -> Result<Counters> {
        Err(Error::unsupported("counters"))
    }

    /// One QP's counts since it was created.
    ///
    /// ```
    /// use ferroce_provider::{Remote, SendFlags, SendOp, SendWr};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/pair.rs"))(|device, qp, peer, cq, channel, next, timeout| {
    /// let empty = SendWr::new(1, SendOp::Write(Remote::default()), &[], SendFlags::SIGNALED);
    /// // SAFETY: the handles are live, and the request has no memory.
    /// unsafe {
    ///     device.post_send(qp, &[empty])?;
    ///     next();
    ///     assert_eq!(device.qp_counters(qp)?.rx_write_requests, 0);
    ///     assert_eq!(device.qp_counters(peer)?.rx_write_requests, 1);
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn qp_counters(&self, _qp: QpHandle) -> Result<Counters> {
        Err(Error::unsupported("counters per QP"))
    }

    /// Why a QP is in an error state, in one sentence, if the provider knows more than the status.
    ///
    /// ```
    /// use ferroce_provider::{SendFlags, SendOp, SendWr, Sge, WcStatus};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/pair.rs"))(|device, qp, peer, cq, channel, next, timeout| {
    /// let unregistered = [Sge { addr: 0x1000, length: 8, lkey: 0xbad }];
    /// // SAFETY: the QP is live, and the key gives the device no memory.
    /// unsafe {
    ///     assert_eq!(device.explain_failure(qp), None);
    ///     device.post_send(qp, &[SendWr::new(1, SendOp::Send, &unregistered, SendFlags::SIGNALED)])?;
    ///     assert_eq!(next().status, WcStatus::LocalProtection);
    ///     assert!(device.explain_failure(qp).is_some());
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    unsafe fn explain_failure(&self, _qp: QpHandle) -> Option<String> {
        None
    }

    /// What [`explain_failure`](Self::explain_failure) says, in parts. The safe API prefers this, since it can then
    /// name the request by the program's own id.
    unsafe fn query_failure(&self, _qp: QpHandle) -> Option<QpFailure> {
        None
    }
}
