//! Two processes with an engine each, of which one sends requests to the other through a lane.

use std::iter::from_fn;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};

use ferroce_provider::{
    Access, AhAttr, CqInit, GlobalRoute, Mr, MrInit, Mtu, Qp, QpAttr, QpCaps, QpInit, QpState, QpType, RecvWr, Remote,
    SendFlags, SendOp, SendWr, Sge, WcStatus, WorkCompletion,
};
use ferroce_sync::atomic::Ordering::{Acquire, Release};
use ferroce_sync::atomic::{AtomicBool, AtomicU64};
use ferroce_sync::model::Plain;

use crate::{
    CompletionRing, DataPath, Engine, Fault, Memory, Offered, Peers, Poller, Route, SEGMENT_BYTES, Segment, Settings,
    ShortRequest, Sleeper, Span, Time,
};

/// The length of each process's memory, which starts at address 0.
const WORDS: usize = 16;
const RIGHTS: Access = Access::LOCAL_WRITE.union(Access::REMOTE_WRITE).union(Access::REMOTE_READ);
const SEGMENT_NAME: u64 = 1;

/// The one segment, and a doorbell for each side.
struct Shared {
    words: &'static [AtomicU64],
    /// A payload is copied as plain memory is, so each line has a stand-in for that.
    lines: Vec<Plain>,
    doorbells: [AtomicBool; 2],
}

impl Shared {
    fn touch(&self, span: Span<'_>) {
        let word = (span.as_ptr().addr() - self.words.as_ptr().addr()) / size_of::<AtomicU64>();
        self.lines[word / 8].touch();
    }
}

#[derive(Clone)]
struct Mapping {
    shared: Arc<Shared>,
    side: usize,
}

impl Segment for Mapping {
    fn words(&self) -> &'static [AtomicU64] {
        self.shared.words
    }

    fn wake(&self, _: Sleeper) {
        self.shared.doorbells[1 - self.side].swap(true, Release);
    }
}

impl Peers for Mapping {
    fn is_local(&self, _: &Route) -> bool {
        true
    }

    fn offer_segment(&mut self, _: u8) -> Option<Offered> {
        Some(Offered { segment: Box::new(self.clone()), name: SEGMENT_NAME, own_responder: None })
    }
}

/// A process's memory, or `None` once the program has freed it. Loom does not know this mutex.
struct Bytes(Mutex<Option<Vec<u8>>>, Plain);

impl Bytes {
    fn with<R>(&self, call: impl FnOnce(&mut [u8]) -> R) -> R {
        self.1.touch();
        call(self.0.lock().unwrap().as_mut().expect("an access to memory that was freed"))
    }
}

impl Memory for Bytes {
    fn read(&self, addr: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        self.with(|memory| bytes.copy_from_slice(&memory[addr as usize..][..bytes.len()]));
        Ok(())
    }

    fn write(&self, addr: u64, bytes: &[u8]) -> Result<(), Fault> {
        self.with(|memory| memory[addr as usize..][..bytes.len()].copy_from_slice(bytes));
        Ok(())
    }

    fn fetch_add(&self, _: u64, _: u64) -> Result<u64, Fault> {
        Err(Fault)
    }

    fn compare_swap(&self, _: u64, _: u64, _: u64) -> Result<u64, Fault> {
        Err(Fault)
    }
}

/// The same, with its copies to and from lanes checked for races.
#[derive(Clone)]
pub(super) struct Ram(Arc<Bytes>, Arc<Shared>);

impl Ram {
    pub(super) fn words(&self, count: usize) -> Vec<u8> {
        self.0.with(|memory| memory[..8 * count].to_vec())
    }

    pub(super) fn free(&self) {
        self.0.1.touch();
        *self.0.0.lock().unwrap() = None;
    }
}

impl Memory for Ram {
    fn read(&self, addr: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        self.0.read(addr, bytes)
    }

    fn write(&self, addr: u64, bytes: &[u8]) -> Result<(), Fault> {
        self.0.write(addr, bytes)
    }

    fn read_to_lane(&self, addr: u64, span: Span<'_>) -> Result<(), Fault> {
        self.1.touch(span);
        self.0.read_to_lane(addr, span)
    }

    fn write_from_lane(&self, addr: u64, span: Span<'_>) -> Result<(), Fault> {
        self.1.touch(span);
        self.0.write_from_lane(addr, span)
    }

    fn fetch_add(&self, addr: u64, add: u64) -> Result<u64, Fault> {
        self.0.fetch_add(addr, add)
    }

    fn compare_swap(&self, addr: u64, compare: u64, swap: u64) -> Result<u64, Fault> {
        self.0.compare_swap(addr, compare, swap)
    }
}

/// What a thread of the program has: a CQ, and no engine.
#[derive(Clone)]
pub(super) struct Program {
    pub(super) data: Arc<DataPath<Ram>>,
    pub(super) poller: Arc<Poller>,
    ring: Arc<CompletionRing>,
}

impl Program {
    pub(super) fn serve(&self) {
        self.data.serve(&self.poller);
    }

    /// The `wr_id`s in the CQ, all of which must have succeeded. This serves no lane.
    pub(super) fn completions(&self) -> Vec<u64> {
        let mut completion = [WorkCompletion::default()];
        from_fn(|| (self.ring.poll(&mut completion).unwrap() == 1).then_some(completion[0]))
            .inspect(|completion| assert_eq!(completion.status, WcStatus::Success))
            .map(|completion| completion.wr_id)
            .collect()
    }
}

pub(super) struct Host {
    pub(super) engine: Engine<Ram>,
    pub(super) program: Program,
    pub(super) ram: Ram,
    pub(super) mr: Mr,
    pub(super) qps: Vec<Qp>,
    pub(super) now: Time,
    mapping: Mapping,
}

/// The requester and the responder, with `qps` connections between them.
pub(super) fn connect(qp_type: QpType, qps: usize, max_send_wr: u32) -> (Box<Host>, Box<Host>) {
    let shared = Arc::new(Shared {
        words: Vec::leak((0..SEGMENT_BYTES / 8).map(|_| AtomicU64::new(0)).collect()),
        lines: (0..SEGMENT_BYTES / 64).map(|_| Plain::default()).collect(),
        doorbells: Default::default(),
    });
    let [mut a, mut b] =
        [0, 1].map(|side| Host::new(Mapping { shared: shared.clone(), side }, qp_type, qps, max_send_wr));
    for index in 0..qps {
        a.connect(index, qp_type, b.qps[index].qp_num);
        b.connect(index, qp_type, a.qps[index].qp_num);
    }
    assert!(b.engine.add_segment(Box::new(b.mapping.clone()), 1, SEGMENT_NAME));
    (a, b)
}

/// Runs each device's thread for as long as its doorbell rings, and no longer.
pub(super) fn settle(a: &mut Host, b: &mut Host) {
    while a.run_if_woken() | b.run_if_woken() {}
}

impl Host {
    fn new(mapping: Mapping, qp_type: QpType, qps: usize, max_send_wr: u32) -> Box<Self> {
        let side = mapping.side as u8;
        let bytes = (0..8 * WORDS as u8).map(|at| at | side << 7).collect();
        let ram = Ram(Arc::new(Bytes(Mutex::new(Some(bytes)), Plain::default())), mapping.shared.clone());
        let mut settings = Settings::new(1 + side, [side; 32]);
        settings.lanes = true;
        let mut engine = Engine::new(settings, ram.clone());
        let pd = engine.alloc_pd().unwrap();
        let mr = engine.reg_mr(pd, &MrInit::new(0, 8 * WORDS as u64, RIGHTS)).unwrap();
        let (cq, _, ring) = engine.create_cq(&CqInit::new(15)).unwrap();
        let caps = QpCaps { max_send_wr, max_recv_wr: 4, max_send_sge: 1, max_recv_sge: 1, max_inline_data: 0 };
        let qps = (0..qps).map(|_| engine.create_qp(pd, &QpInit::new(qp_type, cq, cq, caps)).unwrap()).collect();
        let program = Program { data: engine.data_path().clone(), poller: engine.poller(cq).unwrap(), ring };
        Box::new(Self { engine, program, ram, mr, qps, now: Time(1), mapping })
    }

    fn connect(&mut self, index: usize, qp_type: QpType, peer: u32) {
        let [mut init, mut rtr, mut rts] = [QpState::Init, QpState::Rtr, QpState::Rts].map(QpAttr::to_state);
        let mut av = AhAttr::default();
        (av.port, av.grh) = (1, Some(GlobalRoute::default()));
        (init.pkey_index, init.port, init.access, rts.sq_psn) = (Some(0), Some(1), Some(RIGHTS), Some(0));
        (rtr.av, rtr.path_mtu, rtr.dest_qp_num, rtr.rq_psn) = (Some(av), Some(Mtu::Mtu1024), Some(peer), Some(0));
        if qp_type == QpType::Rc {
            (rtr.max_dest_rd_atomic, rtr.min_rnr_timer, rts.max_rd_atomic) = (Some(1), Some(1), Some(1));
            (rts.timeout, rts.retry_cnt, rts.rnr_retry) = (Some(14), Some(7), Some(7));
        }
        let address = Ipv4Addr::LOCALHOST.into();
        let route = Route {
            source: address,
            destination: address,
            ifindex: 0,
            traffic_class: 0,
            hop_limit: 64,
            source_port: 0,
        };
        for attr in [init, rtr, rts] {
            self.engine.modify_qp(self.now, self.qps[index].handle, &attr, |_| Ok(route)).unwrap();
        }
    }

    fn sge(&self, word: u64, words: u32) -> [Sge; 1] {
        [Sge { addr: 8 * word, length: 8 * words, lkey: self.mr.lkey }]
    }

    pub(super) fn remote(&self, word: u64) -> Remote {
        Remote { addr: 8 * word, rkey: self.mr.rkey }
    }

    /// Posts a request for `words` words from `word` on, which is also its `wr_id`.
    pub(super) fn post(&mut self, qp: usize, op: SendOp, word: u64, words: u32) {
        let sges = self.sge(word, words);
        self.program.data.post_send(self.qps[qp].handle, &[SendWr::new(word, op, &sges, SendFlags::SIGNALED)]).unwrap();
        self.attend();
    }

    /// The same for one word, which must take the fast path.
    pub(super) fn post_short(&mut self, op: SendOp, word: u64) {
        let sge = self.sge(word, 1);
        let request = ShortRequest::of(&SendWr::new(word, op, &sge, SendFlags::SIGNALED)).unwrap();
        assert!(self.program.data.post_send_short(self.qps[0].handle, &request));
        self.attend();
    }

    pub(super) fn send(&mut self, qp: usize, word: u64) {
        self.post(qp, SendOp::Send, word, 1);
    }

    /// Posts a receive for each of these words.
    pub(super) fn receive(&self, qp: usize, words: impl IntoIterator<Item = u64>) {
        for word in words {
            let request = RecvWr { wr_id: word, sg_list: &self.sge(word, 1) };
            self.program.data.post_recv(self.qps[qp].handle, &[request]).unwrap();
        }
    }

    /// Does what the data path has left to the engine.
    pub(super) fn attend(&mut self) {
        if self.program.data.needs_engine() {
            self.engine.attend(self.now, &mut self.mapping);
        }
    }

    /// One round of the device's thread.
    pub(super) fn step(&mut self) {
        self.engine.serve_lanes();
        self.attend();
    }

    fn take_doorbell(&self) -> bool {
        self.mapping.shared.doorbells[self.mapping.side].swap(false, Acquire)
    }

    /// The device's thread, from its waking until it blocks.
    pub(super) fn run(&mut self) {
        self.take_doorbell();
        self.step();
        while self.engine.needs_attention() || !self.engine.prepare_to_sleep() || self.take_doorbell() {
            self.step();
        }
    }

    fn run_if_woken(&mut self) -> bool {
        self.take_doorbell().then(|| self.run()).is_some()
    }

    /// Lets the engine's next timeout pass, if it has one.
    pub(super) fn time_out(&mut self) {
        if self.engine.poll_timeout() != Time::NEVER {
            self.now = self.now.max(self.engine.poll_timeout());
            self.engine.handle_timeout(self.now);
        }
    }

    pub(super) fn abandon_segment(&mut self) {
        self.engine.abandon_segment(self.now, SEGMENT_NAME, &self.mapping);
    }
}
