//! The provider: each verb is the engine's, under the host's lock unless it posts or polls.

use std::ops::Deref;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use ferroce_engine::Time;
use ferroce_provider::cm::{CmChannel, CmId, ConnectionManager};
use ferroce_provider::{
    AhAttr, AhHandle, AsyncEvent, ChannelHandle, Counters, CqHandle, CqInit, DeviceAttr, Errno, Error, Gid, GidEntry,
    Mr, MrChange, MrHandle, MrInit, Mw, MwHandle, MwType, PdHandle, PortAttr, PostError, Provider, Qp, QpAttr,
    QpFailure, QpHandle, QpInit, QpState, RecvWr, Result, SendWr, SrqAttr, SrqHandle, SrqInit, WorkCompletion,
};

use crate::connections::Connections;
use crate::events::EventQueue;
use crate::handles::{Cq, channel, cq, free_handle, into_handle};
use crate::host::{Host, Nic, Resource};
use crate::mailboxes::{AsyncQueue, Channel, Mailbox};
use crate::memory::{check_pinnable, dmabuf, zeros};
use crate::port::check_port;

/// An open device. Those of one NIC share keys and QP numbers, but each has its own name and asynchronous events.
pub struct Device<H> {
    /// By value, so that the data path reaches it without a load.
    host: H,
    attr: DeviceAttr,
    events: Arc<AsyncQueue>,
    dmabufs: dmabuf::Mappings,
}

impl<H: Host> Device<H> {
    /// Makes a region for requests' own lists, at any address. It gives zeros, and discards what is written to it.
    pub fn alloc_null_mr(&self, pd: PdHandle) -> Result<Mr> {
        let zeros = zeros::address()?;
        self.make(Resource::Mr, |nic| nic.engine().alloc_null_mr(pd, zeros))
    }

    /// As the connection manager's `notify_established`, but returns false if the connection was established already.
    pub fn confirm_connection(&self, id: CmId) -> Result<bool> {
        self.host
            .connection_manager(&self.attr.name)?
            .0
            .with(|nic, now| nic.cm().0.manager.notify_established(now, id))?
    }

    /// Has the trouble of this QP explained in the terms of `rdma_conn_param`, which has set its attributes.
    pub fn note_conn_param(&self, qp_num: u32) {
        _ = self.host.locked(|nic| nic.engine().note_conn_param(qp_num));
    }

    /// The descriptor that is written to make an event channel's readable. Once it is closed, that stays readable.
    pub fn cm_bell(&self, channel: CmChannel) -> Option<RawFd> {
        self.host.locked(|nic| nic.cm().0.queue(channel).ok()?.bell()).ok()?
    }
}

/// A host may have calls of its own, such as shorter ways to post and poll.
impl<H> Deref for Device<H> {
    type Target = H;

    #[inline(always)]
    fn deref(&self) -> &H {
        &self.host
    }
}

impl<H: Host> Device<H> {
    /// Opens the device, which is called `name` in its attributes.
    pub fn open(config: &H::Config, name: &str) -> Result<Self> {
        let (host, attr) = H::open(config, name)?;
        let events = host.event_queue()?;
        host.locked(|nic| {
            nic.mailboxes().add_device(&events);
            nic.on_open(name);
        })?;
        Ok(Self { host, attr, events, dmabufs: dmabuf::Mappings::default() })
    }

    fn check_present(&self) -> Result<()> {
        if self.is_lost() { Err(Error::device_lost()) } else { Ok(()) }
    }

    /// Runs a verb that sends nothing, unless the device is lost. A reset takes the same lock.
    fn if_present<T>(&self, verb: impl FnOnce(&mut H::Nic<'_>) -> Result<T>) -> Result<T> {
        self.host.locked(|nic| self.check_present().and_then(|()| verb(nic)))?
    }

    /// Runs such a verb that makes something, unless the host refuses it or is reset by it.
    fn make<T>(&self, resource: Resource, verb: impl FnOnce(&mut H::Nic<'_>) -> Result<T>) -> Result<T> {
        self.if_present(|nic| nic.admit(resource).and_then(|()| self.check_present()).and_then(|()| verb(nic)))
    }

    /// The QPs of a lost device are in RESET, which is not what the program should hear.
    #[cold]
    fn blame_reset(&self, refused: PostError) -> PostError {
        PostError { error: self.check_present().err().unwrap_or(refused.error), ..refused }
    }

    /// The next event of a queue, after one wait if there is none.
    fn next_event<T: Send + 'static>(
        &self,
        queue: &Arc<EventQueue<T>>,
        timeout: Option<Duration>,
    ) -> Result<Option<T>> {
        self.host.check_process()?;
        let take = || {
            // Read first, so that an event which came before the reset is not missed.
            let is_closed = queue.is_closed();
            queue.pop().map_or(if is_closed { Err(Error::device_lost()) } else { Ok(None) }, |event| Ok(Some(event)))
        };
        match take()? {
            None if self.host.wait(queue, timeout)? => take(),
            event => Ok(event),
        }
    }

    /// Makes an object that has events. `create` gets the `context` to give the engine.
    fn create<T>(
        &self,
        resource: Resource,
        context: u64,
        channel: Option<&Arc<Channel>>,
        create: impl FnOnce(&mut H::Nic<'_>, u64) -> Result<T>,
    ) -> Result<T> {
        self.make(resource, |nic| {
            nic.mailboxes().make_room()?;
            let address = nic.mailboxes().next_address();
            let object = create(nic, address)?;
            nic.mailboxes().add(Mailbox { context, device: self.events.clone(), channel: channel.cloned() });
            Ok(object)
        })
    }

    /// Ends such an object. `destroy` returns the `context` that the engine had.
    fn destroy(&self, destroy: impl FnOnce(&mut H::Nic<'_>, Time) -> Result<u64>) -> Result<()> {
        self.host.with(|nic, now| destroy(nic, now).map(|address| nic.mailboxes().remove(address)))?
    }
}

// SAFETY: the engine checks every access against its keys and its queues, and all accesses happen
// under the lock of a QP. Reset and destruction take that, and deregistration takes those of all QPs that use any key.
// The host has promised to keep to that.
unsafe impl<H: Host> Provider for Device<H> {
    fn query_device(&self) -> Result<DeviceAttr> {
        Ok(self.attr.clone())
    }

    fn query_port(&self, port: u8) -> Result<PortAttr> {
        check_port(port)?;
        self.check_present()?;
        self.host.port_attr()
    }

    fn query_gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        check_port(port)?;
        self.if_present(|nic| Ok(nic.port().table()))
    }

    fn alloc_pd(&self) -> Result<PdHandle> {
        self.make(Resource::Pd, |nic| {
            nic.engine().alloc_pd().inspect(|&pd| nic.engine().note_device_of(pd, &self.attr.name))
        })
    }

    unsafe fn dealloc_pd(&self, pd: PdHandle) -> Result<()> {
        self.host.locked(|nic| nic.engine().dealloc_pd(pd))?
    }

    unsafe fn reg_mr(&self, pd: PdHandle, init: &MrInit) -> Result<Mr> {
        // Looked at outside the lock, but reported only if the request is otherwise valid.
        let pinnable = check_pinnable(init);
        self.make(Resource::Mr, |nic| nic.reg_mr(pd, init, pinnable))
    }

    unsafe fn reg_dmabuf_mr(&self, pd: PdHandle, fd: BorrowedFd<'_>, init: &MrInit) -> Result<Mr> {
        self.host.check_process()?;
        self.dmabufs.add(fd, init, |mapped| self.make(Resource::Mr, |nic| nic.reg_mr(pd, mapped, Ok(()))))
    }

    unsafe fn rereg_mr(&self, mr: MrHandle, change: &MrChange) -> Result<Mr> {
        self.if_present(|nic| nic.rereg_mr(mr, change))
    }

    unsafe fn dereg_mr(&self, mr: MrHandle) -> Result<()> {
        self.host.with(|nic, now| nic.dereg_mr(now, mr))?.map(|()| self.dmabufs.remove(mr))
    }

    unsafe fn alloc_mw(&self, pd: PdHandle, mw_type: MwType) -> Result<Mw> {
        if self.attr.max_mw == 0 {
            return Err(Error::unsupported("memory windows, since its profile has a max_mw of 0"));
        }
        self.make(Resource::Mw, |nic| nic.engine().alloc_mw(pd, mw_type))
    }

    unsafe fn dealloc_mw(&self, mw: MwHandle) -> Result<()> {
        self.host.locked(|nic| {
            nic.engine().memory().place_until(Time::NEVER);
            nic.engine().dealloc_mw(mw)
        })?
    }

    fn create_channel(&self) -> Result<ChannelHandle> {
        let channel = self.host.event_queue::<u64>()?;
        self.host.locked(|nic| self.check_present().map(|()| nic.mailboxes().add_channel(&channel)))??;
        Ok(ChannelHandle(into_handle(channel)))
    }

    unsafe fn destroy_channel(&self, handle: ChannelHandle) -> Result<()> {
        self.host.check_process()?;
        // SAFETY: the handle is live.
        let users = Arc::strong_count(unsafe { channel(handle) }) - 1;
        if users > 0 {
            return Err(Errno::EBUSY.because(format!("CQs still use the channel, {users} in all; destroy them first")));
        }
        // SAFETY: and it ends here.
        unsafe { free_handle::<Arc<Channel>>(handle.0) };
        Ok(())
    }

    unsafe fn channel_fd(&self, handle: ChannelHandle) -> Option<RawFd> {
        // SAFETY: the handle is live.
        unsafe { channel(handle) }.descriptor()
    }

    unsafe fn get_cq_event(&self, handle: ChannelHandle, timeout: Option<Duration>) -> Result<Option<u64>> {
        // SAFETY: the handle is live.
        self.next_event(unsafe { channel(handle) }, timeout)
    }

    unsafe fn create_cq(&self, init: &CqInit) -> Result<(CqHandle, u32)> {
        // SAFETY: the handle is live.
        let channel = init.channel.map(|handle| unsafe { channel(handle) });
        let mut init = *init;
        let (cq, capacity) = self.create(Resource::Cq, init.context, channel, |nic, context| {
            init.context = context;
            let (in_engine, capacity, ring) = nic.create_cq(init)?;
            Ok((Cq { ring, poller: nic.engine().poller(in_engine)?, in_engine }, capacity))
        })?;
        Ok((CqHandle(into_handle(cq)), capacity))
    }

    unsafe fn resize_cq(&self, handle: CqHandle, capacity: u32) -> Result<u32> {
        // SAFETY: the handle is live.
        let cq = unsafe { cq(handle) };
        self.if_present(|nic| nic.resize_cq(cq.in_engine, capacity))
    }

    unsafe fn destroy_cq(&self, handle: CqHandle) -> Result<()> {
        // SAFETY: the handle is live.
        let in_engine = unsafe { cq(handle) }.in_engine;
        self.destroy(|nic, _| nic.destroy_cq(in_engine))?;
        // SAFETY: and it ends here.
        unsafe { free_handle::<Cq>(handle.0) };
        Ok(())
    }

    #[inline]
    unsafe fn poll_cq(&self, handle: CqHandle, completions: &mut [WorkCompletion]) -> Result<usize> {
        // SAFETY: the caller's promise.
        unsafe { self.host.poll_cq(handle, completions) }
    }

    unsafe fn req_notify_cq(&self, handle: CqHandle, solicited_only: bool) -> Result<()> {
        // SAFETY: the handle is live.
        let cq = unsafe { cq(handle) };
        self.check_present()?;
        self.host.expect_sleep(|nic| nic.req_notify_cq(cq.in_engine, solicited_only))?
    }

    unsafe fn create_qp(&self, pd: PdHandle, init: &QpInit) -> Result<Qp> {
        let mut init = *init;
        // SAFETY: the handles are live.
        (init.send_cq, init.recv_cq) = unsafe { (cq(init.send_cq).in_engine, cq(init.recv_cq).in_engine) };
        self.create(Resource::Qp, init.context, None, |nic, context| {
            init.context = context;
            nic.create_qp(&self.attr.name, pd, &init)
        })
    }

    unsafe fn modify_qp(&self, qp: QpHandle, attr: &QpAttr) -> Result<()> {
        if matches!(attr.state, Some(QpState::Reset | QpState::Error)) {
            self.host.await_requests_in_flight(qp)?;
        }
        self.host.with(|nic, now| self.check_present().and_then(|()| nic.modify_qp(now, qp, attr)))?
    }

    unsafe fn query_qp(&self, qp: QpHandle) -> Result<QpAttr> {
        self.if_present(|nic| nic.engine().query_qp(qp))
    }

    unsafe fn destroy_qp(&self, qp: QpHandle) -> Result<()> {
        self.host.await_requests_in_flight(qp)?;
        self.destroy(|nic, now| nic.destroy_qp(now, qp))
    }

    #[inline]
    unsafe fn post_send(&self, qp: QpHandle, requests: &[SendWr<'_>]) -> Result<(), PostError> {
        // SAFETY: the caller's promise.
        unsafe { self.host.post_send(qp, requests) }.map_err(|refused| self.blame_reset(refused))
    }

    #[inline]
    unsafe fn post_recv(&self, qp: QpHandle, requests: &[RecvWr<'_>]) -> Result<(), PostError> {
        // SAFETY: the caller's promise.
        unsafe { self.host.post_recv(qp, requests) }.map_err(|refused| self.blame_reset(refused))
    }

    unsafe fn create_srq(&self, pd: PdHandle, init: &SrqInit) -> Result<(SrqHandle, SrqAttr)> {
        if self.attr.max_srq == 0 {
            return Err(Error::unsupported("shared receive queues, since its profile has a max_srq of 0"));
        }
        let mut init = *init;
        self.create(Resource::Srq, init.context, None, |nic, context| {
            init.context = context;
            nic.create_srq(pd, &init)
        })
    }

    unsafe fn modify_srq(&self, srq: SrqHandle, max_wr: Option<u32>, limit: Option<u32>) -> Result<()> {
        self.if_present(|nic| nic.modify_srq(srq, max_wr, limit))
    }

    unsafe fn query_srq(&self, srq: SrqHandle) -> Result<SrqAttr> {
        self.if_present(|nic| nic.engine().query_srq(srq))
    }

    unsafe fn destroy_srq(&self, srq: SrqHandle) -> Result<()> {
        self.destroy(|nic, _| nic.destroy_srq(srq))
    }

    unsafe fn post_srq_recv(&self, srq: SrqHandle, requests: &[RecvWr<'_>]) -> Result<(), PostError> {
        self.check_present().map_err(|error| PostError { posted: 0, error })?;
        // SAFETY: the caller's promise.
        unsafe { self.host.post_srq_recv(srq, requests) }
    }

    unsafe fn create_ah(&self, pd: PdHandle, attr: &AhAttr) -> Result<AhHandle> {
        self.make(Resource::Ah, |nic| {
            let route = nic.port().resolve(attr)?;
            nic.engine().create_ah(pd, route)
        })
    }

    unsafe fn destroy_ah(&self, ah: AhHandle) -> Result<()> {
        self.host.locked(|nic| nic.engine().destroy_ah(ah))?
    }

    unsafe fn attach_mcast(&self, qp: QpHandle, group: Gid, lid: u16) -> Result<()> {
        self.make(Resource::McastAttachment, |nic| {
            let group = nic.port().group(group, lid)?;
            nic.attach_mcast(qp, group)
        })
    }

    unsafe fn detach_mcast(&self, qp: QpHandle, group: Gid, lid: u16) -> Result<()> {
        self.host.locked(|nic| {
            let group = nic.port().group(group, lid)?;
            if nic.engine().detach_mcast(qp, group)? {
                nic.leave_group(group);
            }
            Ok(())
        })?
    }

    fn async_fd(&self) -> Option<RawFd> {
        self.events.descriptor()
    }

    fn get_async_event(&self, timeout: Option<Duration>) -> Result<Option<AsyncEvent>> {
        self.next_event(&self.events, timeout)
    }

    fn is_lost(&self) -> bool {
        self.events.is_closed()
    }

    fn connection_manager(&self) -> Result<Arc<dyn ConnectionManager>> {
        let (host, devices) = self.host.connection_manager(&self.attr.name)?;
        Ok(Arc::new(Connections { host, devices }))
    }

    fn virtual_time(&self) -> Option<Duration> {
        self.host.virtual_time()
    }

    fn simulation(&self) -> Option<&dyn ferroce_provider::Simulation> {
        self.host.simulation()
    }

    fn replayable_psn(&self) -> Option<u32> {
        self.host.replayable_psn()
    }

    fn counters(&self) -> Result<Counters> {
        self.host.locked(|nic| nic.counters())
    }

    unsafe fn qp_counters(&self, qp: QpHandle) -> Result<Counters> {
        self.host.locked(|nic| nic.engine().qp_counters(qp))?
    }

    unsafe fn explain_failure(&self, qp: QpHandle) -> Option<String> {
        self.host.locked(|nic| nic.explain_failure(qp)).ok()?
    }

    unsafe fn query_failure(&self, qp: QpHandle) -> Option<QpFailure> {
        self.host.locked(|nic| nic.query_failure(qp)).ok()?
    }
}
