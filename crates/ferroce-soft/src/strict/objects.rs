//! The life of CQs, QPs, SRQs and regions. Each call follows the engine's of the same name, if that has succeeded.

use ferroce_engine::Time;
use ferroce_provider::{CqHandle, Mr, MrHandle, MrInit, QpHandle, QpInit, QpState, QpType, Result, SrqHandle};
use rustc_hash::FxHashMap;

use super::sends::Sends;
use super::terms::{Agreement, RNR_FOR_EVER, Terms};
use super::{Engine, Strict, violation};
use crate::memory::make_room_in_map;

pub(super) struct Cq {
    /// Its mailbox.
    pub(super) address: u64,
    pub(super) capacity: u32,
    /// Whether the program has asked for timestamps. The engine always makes them.
    pub(super) timestamps: bool,
    /// The signaled sends, and the receives of its QPs' own queues, that are posted and not yet polled.
    pub(super) sends: usize,
    pub(super) receives: usize,
    /// The shared queues whose receives may complete here.
    pub(super) srqs: Vec<SrqHandle>,
    pub(super) reported: bool,
}

pub(super) struct Qp {
    pub(super) qp_num: u32,
    pub(super) init: QpInit,
    pub(super) sends: Sends,
    /// Those of its own queue that are posted and not yet polled.
    pub(super) receives: usize,
    pub(super) agreement: Agreement,
    /// How often a thread has been paused before it posted a receive.
    pub(super) pauses: u32,
    rnr_naks: u64,
}

impl Qp {
    /// Reports sends that found no receive since the last call, unless the QP would wait for ever.
    pub(super) fn check_rnr_naks(&mut self, engine: &Engine, handle: QpHandle) {
        let Ok(total) = engine.qp_counters(handle).map(|counters| counters.rcvd_rnr_err) else { return };
        let new = total - std::mem::replace(&mut self.rnr_naks, total);
        if let Some(retries) = self.agreement.rnr_retry().filter(|&retries| new > 0 && retries != RNR_FOR_EVER) {
            let message = format!(
                "a send on QP {} reached its peer before the receive for it was posted, and with an rnr_retry of \
                 {retries} only timing decides whether it fails; post receives before the peer can send, or set \
                 rnr_retry to 7",
                self.qp_num
            );
            violation("send-before-receive", message);
        }
    }

    /// Makes the checks that are left when a connection ends.
    pub(super) fn conclude(&mut self, engine: &Engine, handle: QpHandle) {
        self.check_rnr_naks(engine, handle);
        self.agreement.compare();
    }
}

/// How many of a shared queue's QPs complete their receives on each CQ.
pub(super) type Srq = FxHashMap<CqHandle, usize>;

impl Strict {
    /// Comes before the engine makes an object, so that its record needs no table to grow.
    pub(crate) fn make_room(&mut self) -> Result<()> {
        make_room_in_map(&mut self.cqs)?;
        make_room_in_map(&mut self.qps)?;
        make_room_in_map(&mut self.by_qp_num)?;
        make_room_in_map(&mut self.srqs)?;
        self.regions.make_room()
    }

    pub(crate) fn create_cq(&mut self, cq: CqHandle, address: u64, capacity: u32, timestamps: bool) {
        let record = Cq { address, capacity, timestamps, sends: 0, receives: 0, srqs: Vec::new(), reported: false };
        self.cqs.insert(cq, record);
    }

    pub(crate) fn resize_cq(&mut self, engine: &Engine, cq: CqHandle, capacity: u32) {
        self.cqs.entry(cq).and_modify(|cq| cq.capacity = capacity);
        self.check_room(engine, cq);
    }

    pub(crate) fn destroy_cq(&mut self, cq: CqHandle) {
        if let Some(cq) = self.cqs.remove(&cq) {
            self.delay.forget(cq.address);
        }
    }

    pub(crate) fn create_qp(&mut self, qp: QpHandle, qp_num: u32, init: &QpInit) {
        let (sends, agreement) = (Sends::new(qp_num, init.signal_all), Agreement::default());
        self.qps.insert(qp, Qp { qp_num, init: *init, sends, receives: 0, agreement, pauses: 0, rnr_naks: 0 });
        self.by_qp_num.insert(qp_num, qp);
        if let (Some(srq), Some(cq)) = (init.srq, self.cqs.get_mut(&init.recv_cq)) {
            let users = self.srqs.entry(srq).or_default().entry(init.recv_cq).or_default();
            *users += 1;
            cq.srqs.extend((*users == 1).then_some(srq));
        }
    }

    /// Returns what a peer in another process of the host should be told.
    pub(crate) fn modify_qp(&mut self, engine: &Engine, handle: QpHandle) -> Option<Terms> {
        let (qp, attr) = (self.qps.get_mut(&handle)?, engine.query_qp(handle).ok()?);
        match attr.state? {
            QpState::Reset if qp.agreement.is_connected() => {
                qp.check_rnr_naks(engine, handle);
                qp.agreement = Agreement::default();
                self.forget_work(engine, handle);
            }
            QpState::Reset => self.forget_work(engine, handle),
            QpState::Error => {
                qp.sends.stop_watching();
                engine.memory().place_until(Time::NEVER);
            }
            _ if qp.init.qp_type == QpType::Ud => {}
            _ => {
                let terms = Terms::of(qp.qp_num, &attr)?;
                qp.agreement.set(terms);
                return Some(terms);
            }
        }
        None
    }

    /// Comes before the engine's call, which may yet fail.
    pub(crate) fn conclude_qp(&mut self, engine: &Engine, handle: QpHandle) {
        self.qps.entry(handle).and_modify(|qp| qp.conclude(engine, handle));
    }

    pub(crate) fn destroy_qp(&mut self, engine: &Engine, handle: QpHandle) {
        self.forget_work(engine, handle);
        let Some(Qp { qp_num, init, .. }) = self.qps.remove(&handle) else { return };
        self.by_qp_num.remove(&qp_num);
        if let Some((srq, cqs)) = init.srq.and_then(|srq| Some((srq, self.srqs.get_mut(&srq)?))) {
            cqs.entry(init.recv_cq).and_modify(|users| *users -= 1);
            if cqs.get(&init.recv_cq) == Some(&0) {
                cqs.remove(&init.recv_cq);
                self.cqs.entry(init.recv_cq).and_modify(|cq| cq.srqs.retain(|&other| other != srq));
            }
        }
    }

    /// The QP's work has vanished, and its buffers are the program's again.
    fn forget_work(&mut self, engine: &Engine, handle: QpHandle) {
        engine.memory().place_until(Time::NEVER);
        let Some(qp) = self.qps.get_mut(&handle) else { return };
        let (init, sends, receives) = (qp.init, qp.sends.cancel(), std::mem::take(&mut qp.receives));
        self.cqs.entry(init.recv_cq).and_modify(|cq| cq.receives -= receives);
        self.count_out(init.send_cq, sends);
    }

    pub(crate) fn reg_mr(&mut self, mr: &Mr, span: MrInit) {
        self.regions.insert(mr, span);
    }

    /// Keeps the promise that nothing touches the memory afterwards.
    pub(crate) fn dereg_mr(&mut self, engine: &Engine, mr: MrHandle) {
        engine.memory().place_until(Time::NEVER);
        self.regions.report_lost_writes(engine);
        let Some(key) = self.regions.remove(mr) else { return };
        for (&handle, qp) in self.qps.iter_mut().filter(|(_, qp)| !qp.sends.is_empty()) {
            match engine.query_qp(handle).ok().and_then(|attr| attr.state) {
                Some(QpState::Rts | QpState::SqDrained) => {
                    qp.sends.on_deregistration(key, engine.unfinished_sends(handle))
                }
                _ => qp.sends.stop_watching(),
            }
        }
    }
}
