//! A host that only moves flows: memory without contents, and one CQ for all its QPs.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use ferroce_engine::{CompletionRing, Fault, Memory, Settings, Time};
use ferroce_provider::{
    Access, AhAttr, CqHandle, CqInit, GlobalRoute, MrInit, PdHandle, Qp, QpAttr, QpCaps, QpHandle, QpInit, QpState,
    QpType, Result,
};

use super::FlowOptions;
use crate::network::Network;
use crate::nic::{self, Nic, Ram};
use crate::{Error, NicSpec};

/// Memory that keeps only how much each flow has delivered. An address has the flow's number in its upper half.
#[derive(Clone, Default)]
pub(super) struct Meter(pub(super) Rc<RefCell<Totals>>);

#[derive(Default)]
pub(super) struct Totals {
    /// For each flow: its bytes, and the number of them that somebody waits for.
    pub(super) flows: Vec<(u64, u64)>,
    /// The flows that have just got there.
    pub(super) reached: Vec<usize>,
}

impl Meter {
    pub(super) fn address(flow: usize) -> u64 {
        (flow as u64) << 32
    }
}

impl Ram for Meter {
    const HAS_CONTENTS: bool = false;
}

/// No payload is carried, so only placing data is no fault.
impl Memory for Meter {
    fn read(&self, _: u64, _: &mut [u8]) -> Result<(), Fault> {
        Err(Fault)
    }

    #[inline]
    fn write(&self, addr: u64, bytes: &[u8]) -> Result<(), Fault> {
        let (totals, flow) = (&mut *self.0.borrow_mut(), (addr >> 32) as usize);
        let (delivered, awaited) = totals.flows.get_mut(flow).ok_or(Fault)?;
        *delivered += bytes.len() as u64;
        if *delivered >= *awaited {
            *awaited = u64::MAX;
            totals.reached.push(flow);
        }
        Ok(())
    }

    fn fetch_add(&self, _: u64, _: u64) -> Result<u64, Fault> {
        Err(Fault)
    }

    fn compare_swap(&self, _: u64, _: u64, _: u64) -> Result<u64, Fault> {
        Err(Fault)
    }
}

pub(super) struct Host {
    pub(super) nic: Nic<Meter>,
    pub(super) completions: Arc<CompletionRing>,
    /// Of a region over all memory.
    pub(super) key: u32,
    /// The requests that have yet to complete, for which the CQ must have room.
    pub(super) outstanding: u32,
    /// Whether its flows each take several paths.
    pub(super) sprays: bool,
    capacity: u32,
    cq: CqHandle,
    pd: PdHandle,
}

const RIGHTS: Access = Access::LOCAL_WRITE.union(Access::REMOTE_WRITE).union(Access::REMOTE_READ);

impl Host {
    pub(super) fn new(
        network: &Network,
        host: usize,
        spec: &NicSpec,
        alike: bool,
        seed: u64,
        meter: &Meter,
    ) -> Result<Self, Error> {
        let mut nic = Nic::new(network, host, spec, alike, seed, meter.clone())?;
        let pd = nic.engine.alloc_pd()?;
        let key = nic.engine.reg_mr(pd, &MrInit::new(0, u64::MAX, RIGHTS))?.lkey;
        let (cq, capacity, completions) = nic.engine.create_cq(&CqInit::new(1))?;
        Ok(Self { nic, completions, key, outstanding: 0, sprays: spec.transport.paths() > 1, capacity, cq, pd })
    }

    pub(super) fn create_qp(&mut self, depth: u32) -> Result<Qp> {
        let caps = QpCaps { max_send_wr: depth, max_recv_wr: 0, max_send_sge: 1, max_recv_sge: 1, max_inline_data: 0 };
        self.nic.engine.create_qp(self.pd, &QpInit::new(QpType::Rc, self.cq, self.cq, caps))
    }

    /// Takes a QP from RESET to RTS. `hosts` are this one and the peer.
    pub(super) fn connect(
        &mut self,
        now: Time,
        qp: QpHandle,
        hosts: (usize, usize),
        peer: u32,
        options: &FlowOptions,
    ) -> Result<()> {
        let [mut init, mut rtr, mut rts] = [QpState::Init, QpState::Rtr, QpState::Rts].map(QpAttr::to_state);
        let mut av = AhAttr::default();
        (av.port, av.grh) = (1, Some(GlobalRoute::default()));
        (init.pkey_index, init.port, init.access) = (Some(0), Some(1), Some(RIGHTS));
        (rtr.av, rtr.path_mtu, rtr.dest_qp_num, rtr.rq_psn) = (Some(av), Some(options.mtu), Some(peer), Some(0));
        let reads = Some(if options.read { Settings::default_limits().max_qp_rd_atom } else { 0 });
        (rtr.max_dest_rd_atomic, rtr.min_rnr_timer) = (reads, Some(0));
        (rts.sq_psn, rts.max_rd_atomic, rts.rnr_retry) = (Some(0), reads, Some(0));
        (rts.timeout, rts.retry_cnt) = (Some(options.timeout), Some(options.retry_count));
        let route = nic::route(hosts.0, hosts.1);
        [init, rtr, rts].iter().try_for_each(|attr| self.nic.engine.modify_qp(now, qp, attr, |_| Ok(route)))
    }

    pub(super) fn make_room_for_completion(&mut self) -> Result<()> {
        if self.outstanding == self.capacity {
            self.capacity = self.nic.engine.resize_cq(self.cq, self.capacity + 1)?;
        }
        Ok(())
    }
}
