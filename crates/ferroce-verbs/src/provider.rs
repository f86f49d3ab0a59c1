//! The provider trait over libibverbs.
//!
//! A handle is an address: of the C object, or of our wrapper for a CQ, a QP or a window. Every
//! `unsafe` block here rests on the trait's rule that callers pass live handles of this device.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use ferroce_abi::*;
use ferroce_provider::cm::ConnectionManager;
use ferroce_provider::*;

use crate::cm::VerbsCm;
use crate::cq::Cq;
use crate::device::VerbsDevice;
use crate::post::{self, Window};
use crate::qp::QueuePair;
use crate::sys::{self, EventFd, Explain, c_size, context_pointer, created, driver_op, found_event, lock, status};
use crate::{explain, sysfs};

/// Calls a function of libibverbs, with arguments that the trait's caller vouches for.
macro_rules! call {
    ($device:ident.$function:ident($($argument:expr),*)) => {
        // SAFETY: live handles, and attributes that outlive the call.
        unsafe { ($device.verbs.$function)($($argument),*) }
    };
}

/// # Safety
///
/// `mr` is live.
unsafe fn region(mr: *mut ibv_mr) -> Mr {
    // SAFETY: the caller's promise.
    unsafe { Mr { handle: MrHandle(mr as usize), lkey: (*mr).lkey, rkey: (*mr).rkey } }
}

// SAFETY: the verbs make the same promises about memory and completions. Where a driver is known
// to bend them, `Cq::forget` and `QueuePair::post_send` make up for it.
unsafe impl Provider for VerbsDevice {
    fn query_device(&self) -> Result<DeviceAttr> {
        Ok(self.attr.clone())
    }

    fn query_port(&self, port: u8) -> Result<PortAttr> {
        self.or_lost(self.port(port))
    }

    fn query_gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        self.or_lost(self.gids(port))
    }

    fn query_gid(&self, port: u8, index: u32) -> Result<Option<GidEntry>> {
        self.or_lost(self.gid(port, index))
    }

    fn alloc_pd(&self) -> Result<PdHandle> {
        let pd = created(call!(self.ibv_alloc_pd(self.context))).or_cannot("allocate a PD");
        Ok(PdHandle(self.or_lost(pd)? as usize))
    }

    unsafe fn dealloc_pd(&self, pd: PdHandle) -> Result<()> {
        let busy = "it still holds regions, windows, queues or address handles";
        self.destroyed(status(call!(self.ibv_dealloc_pd(pd.0 as _)))).or_if("free a PD", Errno::EBUSY, busy)
    }

    unsafe fn reg_mr(&self, pd: PdHandle, init: &MrInit) -> Result<Mr> {
        let MrInit { addr, length, iova, access, .. } = *init;
        let mr = created(call!(self.ibv_reg_mr_iova2(pd.0 as _, addr as _, length as usize, iova, access.bits())));
        let mr = mr.or_because("register memory", |errno| explain::registration(&self.attr, length, access, errno));
        // SAFETY: it was just made.
        self.or_lost(mr).map(|mr| unsafe { region(mr) })
    }

    unsafe fn reg_dmabuf_mr(&self, pd: PdHandle, fd: BorrowedFd<'_>, init: &MrInit) -> Result<Mr> {
        let MrInit { addr: offset, length, iova, access, .. } = *init;
        let mr = call!(self.ibv_reg_dmabuf_mr(pd.0 as _, offset, length as usize, iova, fd.as_raw_fd(), access.bits()));
        let mr = created(mr).or_because("register a dma-buf", |errno| match errno {
            Errno::EOPNOTSUPP | Errno(libc::EPROTONOSUPPORT) => Some("this driver or kernel cannot import one".into()),
            _ if offset % 4096 != iova % 4096 => Some("the iova and the offset must lie alike within a page".into()),
            _ => explain::registration(&self.attr, length, access, errno),
        });
        // SAFETY: it was just made.
        self.or_lost(mr).map(|mr| unsafe { region(mr) })
    }

    unsafe fn rereg_mr(&self, mr: MrHandle, change: &MrChange) -> Result<Mr> {
        let flags = change.range.map_or(0, |_| IBV_REREG_MR_CHANGE_TRANSLATION)
            | change.pd.map_or(0, |_| IBV_REREG_MR_CHANGE_PD)
            | change.access.map_or(0, |_| IBV_REREG_MR_CHANGE_ACCESS);
        let ((addr, length), access) = (change.range.unwrap_or_default(), change.access.unwrap_or_default());
        let pd = change.pd.map_or(0, |pd| pd.0);
        let code = call!(self.ibv_rereg_mr(mr.0 as _, flags, pd as _, addr as _, length as usize, access.bits()));
        // The new region works even if the old pages could not be given back to `fork`.
        let outcome = if matches!(code, 0 | IBV_REREG_MR_ERR_DO_FORK_OLD) { Ok(()) } else { Err(sys::errno()) };
        let outcome = outcome.or_because("re-register memory", |errno| match errno {
            Errno::EOPNOTSUPP => Some("this device cannot; deregister it and register it again".into()),
            _ => explain::registration(&self.attr, change.range.map_or(1, |_| length), access, errno),
        });
        // SAFETY: a live handle.
        self.or_lost(outcome).map(|()| unsafe { region(mr.0 as _) })
    }

    unsafe fn dereg_mr(&self, mr: MrHandle) -> Result<()> {
        self.destroyed(status(call!(self.ibv_dereg_mr(mr.0 as _)))).or_because("deregister memory", |errno| {
            matches!(errno, Errno::EBUSY | Errno::EINVAL).then(|| "a window is still bound to it".into())
        })
    }

    unsafe fn alloc_mw(&self, pd: PdHandle, mw_type: MwType) -> Result<Mw> {
        // SAFETY: a live handle, and then a window that was just made.
        unsafe {
            let mw =
                driver_op((*self.context).ops.alloc_mw).and_then(|alloc| created(alloc(pd.0 as _, mw_type as u32)));
            let mw =
                self.or_lost(mw.or_if("allocate a window", Errno::EOPNOTSUPP, "this device has none of that type"))?;
            Ok(Mw { handle: MwHandle(Box::into_raw(Box::new(Window::new(mw))) as usize), rkey: (*mw).rkey })
        }
    }

    unsafe fn dealloc_mw(&self, mw: MwHandle) -> Result<()> {
        let window = mw.0 as *mut Window;
        // SAFETY: a live handle, whose box is freed only once the window is gone.
        unsafe {
            let raw = *lock(&*window);
            self.destroyed(driver_op((*self.context).ops.dealloc_mw).and_then(|free| status(free(raw))))
                .or_cannot("free a window")?;
            drop(Box::from_raw(window));
        }
        Ok(())
    }

    fn create_channel(&self) -> Result<ChannelHandle> {
        let channel = created(call!(self.ibv_create_comp_channel(self.context))).and_then(|channel| {
            // SAFETY: it was just made.
            let flags = unsafe { EventFd::new((*channel).fd) }.set_nonblocking();
            flags.map(|()| channel).inspect_err(|_| _ = call!(self.ibv_destroy_comp_channel(channel)))
        });
        Ok(ChannelHandle(self.or_lost(channel.or_cannot("create a completion channel"))? as usize))
    }

    unsafe fn destroy_channel(&self, channel: ChannelHandle) -> Result<()> {
        let outcome = status(call!(self.ibv_destroy_comp_channel(channel.0 as _)));
        outcome.or_if("destroy a completion channel", Errno::EBUSY, "a CQ still uses it")
    }

    unsafe fn channel_fd(&self, channel: ChannelHandle) -> Option<RawFd> {
        // SAFETY: a live handle.
        Some(unsafe { (*(channel.0 as *mut ibv_comp_channel)).fd })
    }

    unsafe fn get_cq_event(&self, channel: ChannelHandle, timeout: Option<Duration>) -> Result<Option<u64>> {
        let channel = channel.0 as *mut ibv_comp_channel;
        // SAFETY: a live handle.
        self.next_event(unsafe { EventFd::new((*channel).fd) }, timeout, || {
            let (mut cq, mut context) = (ptr::null_mut(), ptr::null_mut());
            Ok(found_event(call!(self.ibv_get_cq_event(channel, &mut cq, &mut context)))?.then(|| {
                call!(self.ibv_ack_cq_events(cq, 1));
                context.addr() as u64
            }))
        })
    }

    unsafe fn create_cq(&self, init: &CqInit) -> Result<(CqHandle, u32)> {
        // SAFETY: live handles.
        let cq = self.or_lost(unsafe { Cq::create(self, init) })?;
        let capacity = cq.capacity();
        Ok((CqHandle(Box::into_raw(cq) as usize), capacity))
    }

    unsafe fn resize_cq(&self, cq: CqHandle, capacity: u32) -> Result<u32> {
        // SAFETY: a live handle.
        let cq = unsafe { Cq::from_handle(cq) };
        let outcome = status(call!(self.ibv_resize_cq(cq.raw, c_size(capacity)))).or_because("resize a CQ", |errno| {
            let too_small = || (errno == Errno::EINVAL).then(|| format!("it holds more than {capacity} completions"));
            explain::cq(&self.attr, &CqInit::new(capacity), errno).or_else(too_small)
        });
        self.or_lost(outcome).map(|()| cq.capacity())
    }

    unsafe fn moderate_cq(&self, cq: CqHandle, count: u16, microseconds: u16) -> Result<()> {
        if !self.has(Capabilities::CQ_MODERATION) {
            return Err(Error::unsupported("CQ moderation"));
        }
        // SAFETY: a live handle.
        let outcome = unsafe { Cq::from_handle(cq) }.moderate(count, microseconds);
        self.or_lost(outcome.or_if(
            "moderate a CQ",
            Errno::EINVAL,
            "the count or the period is above the device's limit",
        ))
    }

    unsafe fn destroy_cq(&self, cq: CqHandle) -> Result<()> {
        // SAFETY: a live handle.
        unsafe { Cq::destroy(self, cq) }.or_if("destroy a CQ", Errno::EBUSY, "a QP still uses it")
    }

    #[inline]
    unsafe fn poll_cq(&self, cq: CqHandle, completions: &mut [WorkCompletion]) -> Result<usize> {
        // SAFETY: a live handle.
        unsafe { Cq::from_handle(cq) }.poll(self, completions)
    }

    unsafe fn req_notify_cq(&self, cq: CqHandle, solicited_only: bool) -> Result<()> {
        // SAFETY: a live handle.
        let outcome = unsafe {
            let cq = Cq::from_handle(cq).raw;
            driver_op((*self.context).ops.req_notify_cq).and_then(|arm| status(arm(cq, solicited_only.into())))
        };
        self.or_lost(outcome.or_cannot("arm a CQ")).and(self.presence.check())
    }

    unsafe fn create_qp(&self, pd: PdHandle, init: &QpInit) -> Result<Qp> {
        // SAFETY: live handles.
        let qp = self.or_lost(unsafe { QueuePair::create(self, pd.0 as _, init) })?;
        Ok(Qp { qp_num: qp.qp_num, caps: qp.caps, handle: QpHandle(Box::into_raw(qp) as usize) })
    }

    unsafe fn modify_qp(&self, qp: QpHandle, attr: &QpAttr) -> Result<()> {
        // SAFETY: a live handle.
        self.or_lost(unsafe { QueuePair::from_handle(qp) }.modify(self, attr))
    }

    unsafe fn query_qp(&self, qp: QpHandle) -> Result<QpAttr> {
        // SAFETY: a live handle.
        self.or_lost(unsafe { QueuePair::from_handle(qp) }.query(self))
    }

    unsafe fn query_ece(&self, qp: QpHandle) -> Result<Ece> {
        let mut c = ibv_ece::default();
        status(call!(self.ibv_query_ece(QueuePair::from_handle(qp).raw, &mut c))).or_cannot("query ECE options")?;
        Ok(Ece { vendor_id: c.vendor_id, options: c.options })
    }

    unsafe fn set_ece(&self, qp: QpHandle, Ece { vendor_id, options }: Ece) -> Result<()> {
        let mut c = ibv_ece { vendor_id, options, comp_mask: 0 };
        status(call!(self.ibv_set_ece(QueuePair::from_handle(qp).raw, &mut c))).or_cannot("set ECE options")
    }

    unsafe fn destroy_qp(&self, qp: QpHandle) -> Result<()> {
        // SAFETY: a live handle.
        let outcome = unsafe { QueuePair::destroy(self, qp) };
        outcome.or_if("destroy a QP", Errno::EBUSY, "it is still attached to a multicast group")
    }

    #[inline]
    unsafe fn post_send(&self, qp: QpHandle, requests: &[SendWr<'_>]) -> Result<(), PostError> {
        // SAFETY: live handles, and the caller's promise about the buffers.
        unsafe { QueuePair::from_handle(qp).post_send(self, requests) }
    }

    #[inline]
    unsafe fn post_recv(&self, qp: QpHandle, requests: &[RecvWr<'_>]) -> Result<(), PostError> {
        // SAFETY: a live handle.
        let qp = unsafe { QueuePair::from_handle(qp) };
        if qp.has_srq && !requests.is_empty() {
            let error = Errno::EINVAL.because("this QP takes its receives from a shared queue; post them there");
            return Err(PostError { posted: 0, error });
        }
        // SAFETY: the caller's promise about the buffers.
        unsafe { post::receives((*self.context).ops.post_recv, qp.raw, requests) }.map_err(|(posted, errno)| {
            PostError { posted, error: errno.because(explain::receive(qp.caps.max_recv_sge, &requests[posted], errno)) }
        })
    }

    unsafe fn create_srq(&self, pd: PdHandle, init: &SrqInit) -> Result<(SrqHandle, SrqAttr)> {
        let SrqInit { max_wr, max_sge, context, .. } = *init;
        let attr = ibv_srq_attr { max_wr, max_sge, srq_limit: 0 };
        let mut c = ibv_srq_init_attr { srq_context: context_pointer(context), attr };
        let srq = created(call!(self.ibv_create_srq(pd.0 as _, &mut c)))
            .or_because("create an SRQ", |errno| explain::srq(&self.attr, max_wr, max_sge, errno));
        Ok((SrqHandle(self.or_lost(srq)? as usize), (&c.attr).into()))
    }

    unsafe fn modify_srq(&self, srq: SrqHandle, max_wr: Option<u32>, limit: Option<u32>) -> Result<()> {
        if max_wr.is_some() && !self.has(Capabilities::SRQ_RESIZE) {
            return Err(Error::unsupported("resizing a shared receive queue"));
        }
        let mask = max_wr.map_or(0, |_| IBV_SRQ_MAX_WR) | limit.map_or(0, |_| IBV_SRQ_LIMIT);
        let mut c = ibv_srq_attr { max_wr: max_wr.unwrap_or(0), max_sge: 0, srq_limit: limit.unwrap_or(0) };
        let outcome =
            status(call!(self.ibv_modify_srq(srq.0 as _, &mut c, mask))).or_because("modify an SRQ", |errno| {
                let too_small =
                    || (errno == Errno::EINVAL).then(|| "its depth must cover its limit and its receives".into());
                explain::srq(&self.attr, max_wr.unwrap_or(0), 0, errno).or_else(too_small)
            });
        self.or_lost(outcome)
    }

    unsafe fn query_srq(&self, srq: SrqHandle) -> Result<SrqAttr> {
        let mut c = ibv_srq_attr::default();
        self.or_lost(status(call!(self.ibv_query_srq(srq.0 as _, &mut c))).or_cannot("query an SRQ"))?;
        Ok((&c).into())
    }

    unsafe fn destroy_srq(&self, srq: SrqHandle) -> Result<()> {
        self.destroyed(status(call!(self.ibv_destroy_srq(srq.0 as _)))).or_if(
            "destroy an SRQ",
            Errno::EBUSY,
            "a QP still uses it",
        )
    }

    #[inline]
    unsafe fn post_srq_recv(&self, srq: SrqHandle, requests: &[RecvWr<'_>]) -> Result<(), PostError> {
        // SAFETY: a live handle, and the caller's promise about the buffers.
        unsafe {
            post::receives((*self.context).ops.post_srq_recv, srq.0 as _, requests).map_err(|(posted, errno)| {
                let max_sge = self.query_srq(srq).map_or(u32::MAX, |attr| attr.max_sge);
                PostError { posted, error: errno.because(explain::receive(max_sge, &requests[posted], errno)) }
            })
        }
    }

    unsafe fn create_ah(&self, pd: PdHandle, attr: &AhAttr) -> Result<AhHandle> {
        let ah = created(call!(self.ibv_create_ah(pd.0 as _, &mut attr.into())));
        let ah = ah.or_because("create an address handle", |errno| {
            let path = || explain::path(&self.port(attr.port).ok()?, &self.gids(attr.port).ok()?, attr, errno);
            explain::port(&self.attr, attr.port).or_else(path)
        });
        Ok(AhHandle(self.or_lost(ah)? as usize))
    }

    unsafe fn destroy_ah(&self, ah: AhHandle) -> Result<()> {
        self.destroyed(status(call!(self.ibv_destroy_ah(ah.0 as _)))).or_cannot("destroy an address handle")
    }

    unsafe fn attach_mcast(&self, qp: QpHandle, group: Gid, lid: u16) -> Result<()> {
        let outcome = status(call!(self.ibv_attach_mcast(QueuePair::from_handle(qp).raw, &group.into(), lid)));
        let cause = "it takes a UD QP, and a multicast GID and LID";
        self.or_lost(outcome.or_if(&format!("attach to {group}"), Errno::EINVAL, cause))
    }

    unsafe fn detach_mcast(&self, qp: QpHandle, group: Gid, lid: u16) -> Result<()> {
        let outcome =
            self.destroyed(status(call!(self.ibv_detach_mcast(QueuePair::from_handle(qp).raw, &group.into(), lid))));
        outcome.or_if(&format!("detach from {group}"), Errno::EINVAL, "the QP is not attached to it")
    }

    fn async_fd(&self) -> Option<RawFd> {
        // SAFETY: the context is open.
        Some(unsafe { (*self.context).async_fd })
    }

    fn get_async_event(&self, timeout: Option<Duration>) -> Result<Option<AsyncEvent>> {
        self.next_event(self.async_events(), timeout, || self.read_async_event())
    }

    fn is_lost(&self) -> bool {
        self.look_for_loss()
    }

    fn connection_manager(&self) -> Result<Arc<dyn ConnectionManager>> {
        let fresh = VerbsCm::new()?;
        Ok(self.cm.get_or_init(|| Arc::new(fresh)).clone())
    }

    fn counters(&self) -> Result<Counters> {
        sysfs::counters(&self.directory).ok_or_else(|| Error::unsupported("counters"))
    }
}
