//! A provider that moves no data, completes only what a test tells it to, and panics at a breach of its contract.
//!
//! It is as unhelpful as the contract allows: it reuses QP numbers and handles at once, and leaves a destroyed QP's
//! completions in the CQ.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use ferroce::raw::*;

pub struct Posted {
    pub wr_id: u64,
    pub signaled: bool,
    /// The regions and address handle that it needs.
    uses: Vec<usize>,
}

#[derive(Default)]
pub struct Object {
    parents: Vec<usize>,
    pub attr: QpAttr,
    cqs: [usize; 2],
    /// The send queue and the receive queue.
    pub queues: [VecDeque<Posted>; 2],
    pub completions: VecDeque<WorkCompletion>,
}

#[derive(Default)]
pub struct State {
    pub objects: BTreeMap<usize, Object>,
    pub gids: Vec<GidEntry>,
    pub port: PortAttr,
    pub device: DeviceAttr,
    pub max_inline: u32,
    /// Makes every destruction fail.
    pub stuck: bool,
    /// How many more requests are accepted.
    pub accepts: Option<usize>,
    /// How often the whole GID table was read.
    pub table_reads: usize,
}

pub struct Mock {
    state: Mutex<State>,
    /// If set, requests complete into this ring as they are posted, with no lock and no checks.
    instant: Option<Box<[AtomicU64; 256]>>,
    head: AtomicUsize,
    tail: AtomicUsize,
}

pub fn gid(index: u32, address: &str) -> GidEntry {
    let mut entry = GidEntry::default();
    (entry.index, entry.gid) = (index, address.parse::<std::net::IpAddr>().unwrap().into());
    entry
}

impl Mock {
    pub fn open(instant: bool) -> (Arc<Self>, ferroce::Device) {
        Self::with(instant, |_| {})
    }

    pub fn with(instant: bool, change: impl FnOnce(&mut State)) -> (Arc<Self>, ferroce::Device) {
        let mut state = State { gids: vec![gid(3, "10.0.0.1")], max_inline: 256, ..State::default() };
        (state.port.state, state.port.active_mtu) = (PortState::Active, Mtu::Mtu4096);
        (state.device.ports, state.device.max_qp_rd_atom, state.device.max_qp_init_rd_atom) = (2, 16, 16);
        change(&mut state);
        let instant = instant.then(|| Box::new([const { AtomicU64::new(0) }; 256]));
        let mock = Arc::new(Self { state: Mutex::new(state), instant, head: 0.into(), tail: 0.into() });
        (Arc::clone(&mock), ferroce::Device::from_provider(mock).unwrap())
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    /// Carries out the oldest send request of a QP, if there is one.
    pub fn complete_send(&self, qp: QpHandle, status: WcStatus) -> bool {
        let mut state = self.state();
        let Some(posted) = state.get(qp.0).queues[0].pop_front() else { return false };
        if posted.signaled || status != WcStatus::Success {
            state.report(qp, 0, &posted, status, 0);
        }
        true
    }

    /// Has `qp` use the receive at `position` of `queue`, which is the QP or a shared queue.
    pub fn complete_recv(&self, qp: QpHandle, queue: usize, position: usize, len: u32) -> bool {
        let mut state = self.state();
        let Some(posted) = state.get(queue).queues[1].remove(position) else { return false };
        state.report(qp, 1, &posted, WcStatus::Success, len);
        true
    }

    fn create(&self, parents: Vec<usize>) -> usize {
        let mut state = self.state();
        assert!(parents.iter().all(|parent| state.objects.contains_key(parent)), "a parent is gone");
        let handle = (1..).find(|handle| !state.objects.contains_key(handle)).unwrap();
        state.objects.insert(handle, Object { parents, ..Object::default() });
        handle
    }

    fn destroy(&self, handle: usize) -> Result<()> {
        let mut state = self.state();
        if state.stuck {
            return Err(Errno::EIO.because("the device is stuck"));
        }
        for object in state.objects.values() {
            assert!(!object.parents.contains(&handle), "object {handle} went before its child");
            assert!(!object.queues.iter().flatten().any(|wr| wr.uses.contains(&handle)), "{handle} went while in use");
        }
        state.objects.remove(&handle).expect("destroyed twice");
        Ok(())
    }

    #[inline]
    fn post<W>(&self, to: usize, queue: usize, wrs: &[W], id: fn(&W) -> u64, describe: fn(&W) -> Posted) -> Posting {
        if let Some(ring) = &self.instant {
            let tail = self.tail.load(Relaxed);
            wrs.iter().enumerate().for_each(|(at, wr)| ring[(tail + at) % ring.len()].store(id(wr), Relaxed));
            self.tail.store(tail + wrs.len(), Relaxed);
            return Ok(());
        }
        let mut state = self.state();
        for (posted, wr) in wrs.iter().enumerate() {
            if state.accepts == Some(0) {
                return Err(PostError { posted, error: Errno::EPERM.because("the test refuses it") });
            }
            state.accepts = state.accepts.map(|left| left - 1);
            state.get(to).queues[queue].push_back(describe(wr));
        }
        Ok(())
    }

    fn post_receives(&self, to: usize, wrs: &[RecvWr<'_>]) -> Posting {
        self.post(to, 1, wrs, |wr| wr.wr_id, |wr| Posted { wr_id: wr.wr_id, signaled: true, uses: keys(wr.sg_list) })
    }
}

type Posting = Result<(), PostError>;

fn keys(list: &[Sge]) -> Vec<usize> {
    assert!(list.iter().all(|sge| sge.length > 0), "ConnectX reads a length of 0 as 2 GiB");
    list.iter().map(|sge| sge.lkey as usize).collect()
}

impl State {
    pub fn get(&mut self, handle: usize) -> &mut Object {
        self.objects.get_mut(&handle).expect("the handle is stale")
    }

    fn report(&mut self, qp: QpHandle, queue: usize, posted: &Posted, status: WcStatus, len: u32) {
        let mut wc = WorkCompletion::default();
        (wc.wr_id, wc.status, wc.qp_num, wc.byte_len) = (posted.wr_id, status, qp.0 as u32, len);
        wc.opcode = if queue == 1 { WcOpcode::Recv } else { WcOpcode::Send };
        let cq = self.get(qp.0).cqs[queue];
        self.get(cq).completions.push_back(wc);
    }
}

macro_rules! destructors {
    ($($name:ident $handle:ty,)*) => {$(
        unsafe fn $name(&self, handle: $handle) -> Result<()> {
            self.destroy(handle.0)
        }
    )*};
}

// SAFETY: it touches no memory, and completes each request at most once, in order.
unsafe impl Provider for Mock {
    destructors! {
        dealloc_pd PdHandle, dereg_mr MrHandle, dealloc_mw MwHandle, destroy_channel ChannelHandle,
        destroy_cq CqHandle, destroy_qp QpHandle, destroy_srq SrqHandle, destroy_ah AhHandle,
    }

    fn query_device(&self) -> Result<DeviceAttr> {
        Ok(self.state().device.clone())
    }

    fn query_port(&self, _: u8) -> Result<PortAttr> {
        Ok(self.state().port.clone())
    }

    fn query_gids(&self, _: u8) -> Result<Vec<GidEntry>> {
        self.state().table_reads += 1;
        Ok(self.state().gids.clone())
    }

    fn query_gid(&self, _: u8, index: u32) -> Result<Option<GidEntry>> {
        Ok(self.state().gids.iter().find(|entry| entry.index == index).cloned())
    }

    fn alloc_pd(&self) -> Result<PdHandle> {
        Ok(PdHandle(self.create(vec![])))
    }

    unsafe fn reg_mr(&self, pd: PdHandle, init: &MrInit) -> Result<Mr> {
        let handle = self.create(vec![pd.0]);
        self.state().get(handle).attr.access = Some(init.access);
        Ok(Mr { handle: MrHandle(handle), lkey: handle as u32, rkey: handle as u32 })
    }

    unsafe fn reg_dmabuf_mr(&self, pd: PdHandle, _: std::os::fd::BorrowedFd<'_>, init: &MrInit) -> Result<Mr> {
        // SAFETY: the mock touches no memory.
        unsafe { self.reg_mr(pd, init) }
    }

    unsafe fn alloc_mw(&self, pd: PdHandle, _: MwType) -> Result<Mw> {
        Ok(Mw { handle: MwHandle(self.create(vec![pd.0])), rkey: 0x100 })
    }

    fn create_channel(&self) -> Result<ChannelHandle> {
        Ok(ChannelHandle(self.create(vec![])))
    }

    unsafe fn get_cq_event(&self, _: ChannelHandle, _: Option<Duration>) -> Result<Option<u64>> {
        Ok(None)
    }

    unsafe fn create_cq(&self, init: &CqInit) -> Result<(CqHandle, u32)> {
        Ok((CqHandle(self.create(init.channel.iter().map(|channel| channel.0).collect())), init.capacity))
    }

    unsafe fn poll_cq(&self, cq: CqHandle, into: &mut [WorkCompletion]) -> Result<usize> {
        if let Some(ring) = &self.instant {
            let head = self.head.load(Relaxed);
            let count = into.len().min(self.tail.load(Relaxed) - head);
            for (at, wc) in into[..count].iter_mut().enumerate() {
                *wc = WorkCompletion::default();
                wc.wr_id = ring[(head + at) % ring.len()].load(Relaxed);
            }
            self.head.store(head + count, Relaxed);
            return Ok(count);
        }
        let mut state = self.state();
        let completions = &mut state.get(cq.0).completions;
        Ok(into.iter_mut().map_while(|wc| completions.pop_front().map(|next| *wc = next)).count())
    }

    unsafe fn req_notify_cq(&self, _: CqHandle, _: bool) -> Result<()> {
        Ok(())
    }

    unsafe fn create_qp(&self, pd: PdHandle, init: &QpInit) -> Result<Qp> {
        if init.caps.max_inline_data > self.state().max_inline {
            return Err(Errno::EINVAL.because("too much inline data"));
        }
        let cqs = [init.send_cq.0, init.recv_cq.0];
        let handle = self.create([pd.0].into_iter().chain(cqs).chain(init.srq.map(|srq| srq.0)).collect());
        self.state().get(handle).cqs = cqs;
        Ok(Qp { handle: QpHandle(handle), qp_num: handle as u32, caps: init.caps })
    }

    unsafe fn modify_qp(&self, qp: QpHandle, attr: &QpAttr) -> Result<()> {
        let mut state = self.state();
        let qp = state.get(qp.0);
        qp.attr.update(attr);
        if attr.state == Some(QpState::Reset) {
            qp.queues = Default::default();
        }
        Ok(())
    }

    unsafe fn query_qp(&self, qp: QpHandle) -> Result<QpAttr> {
        Ok(self.state().get(qp.0).attr)
    }

    unsafe fn post_send(&self, qp: QpHandle, wrs: &[SendWr<'_>]) -> Posting {
        let describe = |wr: &SendWr<'_>| {
            let mut uses = keys(wr.sg_list);
            uses.extend(wr.destination.map(|to| to.ah.0));
            if let SendOp::BindWindow(bind) = wr.op {
                uses.extend([bind.mw.0, bind.mr.unwrap().0]);
            }
            Posted { wr_id: wr.wr_id, signaled: wr.flags.contains(SendFlags::SIGNALED), uses }
        };
        self.post(qp.0, 0, wrs, |wr| wr.wr_id, describe)
    }

    unsafe fn post_recv(&self, qp: QpHandle, wrs: &[RecvWr<'_>]) -> Posting {
        self.post_receives(qp.0, wrs)
    }

    unsafe fn create_srq(&self, pd: PdHandle, init: &SrqInit) -> Result<(SrqHandle, SrqAttr)> {
        Ok((SrqHandle(self.create(vec![pd.0])), SrqAttr { max_wr: init.max_wr, max_sge: init.max_sge, limit: 0 }))
    }

    unsafe fn post_srq_recv(&self, srq: SrqHandle, wrs: &[RecvWr<'_>]) -> Posting {
        self.post_receives(srq.0, wrs)
    }

    unsafe fn create_ah(&self, pd: PdHandle, _: &AhAttr) -> Result<AhHandle> {
        Ok(AhHandle(self.create(vec![pd.0])))
    }

    fn get_async_event(&self, _: Option<Duration>) -> Result<Option<AsyncEvent>> {
        Ok(None)
    }
}
