//! Queue pairs.

use ferroce_provider::{
    AhAttr, Counters, Errno, PdHandle, PostError, Qp as CreatedQp, QpAttr, QpCaps, QpHandle, QpInit, QpState, RecvWr,
    Result, SendWr,
};

use super::Engine;
use crate::allocation::{make_room_in, no_memory};
use crate::data_path::QueuePair;
use crate::local::Lanes;
use crate::settings::{MAX_SGE, QPN_SPAN};
use crate::verbs::limits::{no_such, nothing_posted, post_each, qp_names, room_for, within};
use crate::verbs::{Accessor, Qp};
use crate::{Link, Memory, Route, Time, roce};

impl<M: Memory> Engine<M> {
    /// The place in the table of the QP with this number.
    #[inline]
    pub(super) fn index_of(&self, qp_num: u32) -> Option<usize> {
        self.by_qp_num.get(&qp_num).map(|&index| index as usize)
    }

    /// Makes a queue pair, in the RESET state.
    pub fn create_qp(&mut self, pd: PdHandle, init: &QpInit) -> Result<CreatedQp> {
        self.check_pd(pd)?;
        let cqs = [self.cq(init.send_cq)?, self.cq(init.recv_cq)?];
        let (rings, pollers) = (cqs.map(|cq| cq.ring.clone()), cqs.map(|cq| cq.poller.clone()));
        let srq = init.srq.map(|srq| self.shared_receives_of(srq)).transpose()?;
        let mut init = *init;
        init.caps = self.grant(&init)?;
        room_for("QPs", self.qps.len(), self.settings().limits.max_qp.min(QPN_SPAN))?;

        let base = u32::from(self.settings().slot) * QPN_SPAN;
        let qp_num = loop {
            self.next_serial += 1;
            let qp_num = base + self.next_serial as u32 % QPN_SPAN;
            if !self.by_qp_num.contains_key(&qp_num) {
                break qp_num;
            }
        };
        let index = self.qps.vacant_key();
        let qp = Qp::new(Accessor::new(index, pd.0, self.next_serial), qp_num, &init, rings, srq)?;
        self.by_qp_num.try_reserve(1).map_err(no_memory)?;
        self.scheduler.timers.make_room_for(index).map_err(no_memory)?;
        self.scheduler.unpaced.make_room_for(index).map_err(no_memory)?;
        self.core().keys.make_room_for_reader(index).map_err(no_memory)?;
        self.core().notices.make_room_for_qp(index).map_err(no_memory)?;
        make_room_in(&mut self.qps)?;

        let (roce, lanes) = (roce::Qp::new(&self.scheduler.device, qp), Lanes::new(pollers));
        self.data.qps.insert(index, Box::new(QueuePair { roce, lanes, has_posts: false }));
        self.qps.insert(());
        self.by_qp_num.insert(qp_num, index as u32);
        self.count_uses(index, 1);
        // The rings are a power of two long, which a device's limit need not be.
        let (mut caps, most) = (init.caps, self.settings().limits.max_qp_wr);
        (caps.max_send_wr, caps.max_recv_wr) = (caps.max_send_wr.min(most), caps.max_recv_wr.min(most));
        Ok(CreatedQp { handle: QpHandle(index), qp_num, caps })
    }

    /// Refuses a QP one of whose sizes is beyond the device's limit.
    pub fn check_sizes(&self, init: &QpInit) -> Result<()> {
        self.grant(init).map(drop)
    }

    /// The sizes that a QP gets. Depths go up to a power of two, as on ConnectX.
    fn grant(&self, init: &QpInit) -> Result<QpCaps> {
        let limits = &self.settings().limits;
        let depth = |name, wanted| {
            within(name, wanted, limits.max_qp_wr)
                .map(|()| if wanted == 0 { 0 } else { u32::next_power_of_two(wanted) })
        };
        let sges = |name, wanted| within(name, wanted, limits.max_sge.min(MAX_SGE as u32)).map(|()| wanted.max(1));
        let own_receives = init.srq.is_none();
        let wanted = init.caps;
        within("max_inline_data", wanted.max_inline_data, limits.max_inline_data.unwrap_or(0))?;
        Ok(QpCaps {
            max_send_wr: depth("max_send_wr", wanted.max_send_wr)?,
            max_recv_wr: if own_receives { depth("max_recv_wr", wanted.max_recv_wr)? } else { 0 },
            max_send_sge: sges("max_send_sge", wanted.max_send_sge)?,
            max_recv_sge: if own_receives { sges("max_recv_sge", wanted.max_recv_sge)? } else { 0 },
            max_inline_data: wanted.max_inline_data,
        })
    }

    /// Counts a QP in or out of the objects that must outlive it.
    fn count_uses(&mut self, index: usize, change: isize) {
        let Some((pd, cqs, srq)) = self.look(index, |qp| (qp.accessor.pd(), qp.cqs(), qp.srq)) else { return };
        let count = |users: &mut usize| *users = users.saturating_add_signed(change);
        count(&mut self.pds[pd as usize]);
        cqs.into_iter().for_each(|cq| count(&mut self.cqs[cq].users));
        if let Some(srq) = srq {
            self.core().srqs.with(srq.index as usize, |srq| count(&mut srq.users));
        }
    }

    pub(super) fn qps_that(&self, wanted: impl Fn(&Qp) -> bool) -> Vec<String> {
        qp_names(self.look_at_all(|qp| wanted(qp).then_some(qp.qp_num)))
    }

    pub(super) fn qp<R>(&self, qp: QpHandle, call: impl FnOnce(&mut Qp) -> R) -> Result<R> {
        self.look(qp.0, call).ok_or_else(|| no_such("QP"))
    }

    /// Changes a QP, wholly or not at all. `resolve` turns a new address vector into a route.
    pub fn modify_qp(
        &mut self,
        now: Time,
        qp: QpHandle,
        attr: &QpAttr,
        resolve: impl FnOnce(&AhAttr) -> Result<Route>,
    ) -> Result<()> {
        self.scheduler.device.set_time(now);
        attr.max_dest_rd_atomic.map_or(Ok(()), |depth| self.check_responder_resources(qp, depth))?;
        let modified = self.visit(qp.0, |QueuePair { roce, lanes, .. }, device| {
            lanes.catch_up(&mut roce.verbs, &device.core);
            lanes.follow(&mut roce.verbs);
            roce.follow_flush(device);
            let (attr, route) = roce.verbs.check_change(attr, &device.settings.limits, resolve)?;
            roce.make_room_for(device, &attr, route)?;
            if route.is_some() || matches!(attr.state, Some(QpState::Reset | QpState::Error)) {
                lanes.withdraw();
            }
            roce.change(device, &attr, route);
            Ok(())
        });
        modified.unwrap_or_else(|| Err(no_such("QP")))
    }

    /// Refuses `depth` responder resources for `qp` if the other QPs have left fewer.
    fn check_responder_resources(&self, qp: QpHandle, depth: u8) -> Result<()> {
        let (most, each) = (self.settings().max_res_rd_atom, self.settings().limits.max_qp_rd_atom);
        // On most devices every QP can have its most, and then none need be counted.
        if depth > each || self.qps.len() * usize::from(each) <= most as usize {
            return Ok(());
        }
        let depth_of = |qp: &Qp| qp.attr().max_dest_rd_atomic.map(u32::from);
        let others = self.look_at_all(depth_of).sum::<u32>() - self.qp(qp, |qp| depth_of(qp))?.unwrap_or(0);
        if others + u32::from(depth) > most {
            let why = format!(
                "max_dest_rd_atomic {depth}, with the {others} of other QPs, exceeds this device's max_res_rd_atom of {most}"
            );
            return Err(Errno::ENOMEM.because(why).at_limit());
        }
        Ok(())
    }

    /// Sends a QP's pending ACK, if any. Call it before the QP is stopped or destroyed: the
    /// program may have seen the message already, and then the peer must not time out on it.
    pub fn flush_ack(&mut self, qp: QpHandle, link: &mut impl Link) {
        self.data.qps.with(qp.0, |pair| pair.roce.flush_ack(link));
    }

    /// Every QP.
    pub fn qp_handles(&self) -> Vec<QpHandle> {
        self.qps.iter().map(|(index, ())| QpHandle(index)).collect()
    }

    /// A QP's state and attributes.
    pub fn query_qp(&self, qp: QpHandle) -> Result<QpAttr> {
        self.qp(qp, |qp| qp.query())
    }

    /// The window and the rate that a QP's controller sets, if it has one.
    pub fn sending(&self, qp: QpHandle) -> Option<(u64, f64)> {
        self.data.qps.with(qp.0, |pair| pair.roce.sending())?
    }

    /// Whether any QP exists.
    pub fn has_qps(&self) -> bool {
        !self.qps.is_empty()
    }

    /// A QP's counts since it was created.
    pub fn qp_counters(&self, qp: QpHandle) -> Result<Counters> {
        self.qp(qp, |qp| qp.counters.all())
    }

    /// Fails a QP as a fault of the device would, unless it is unknown, in RESET or has failed already.
    pub fn fail_qp(&mut self, qp: QpHandle) {
        self.visit(qp.0, |pair, device| {
            if !matches!(pair.roce.verbs.state(), QpState::Reset | QpState::Error) {
                pair.lanes.withdraw();
                pair.roce.verbs.fail_on_purpose(&device.core);
            }
        });
    }

    /// Ends a queue pair, and returns its `context`.
    pub fn destroy_qp(&mut self, qp: QpHandle) -> Result<u64> {
        let groups = self.qp(qp, |qp| qp.groups)?;
        if groups > 0 {
            return Err(Errno::EBUSY.because(format!("the QP is still in {groups} multicast groups; detach it first")));
        }
        self.count_uses(qp.0, -1);
        self.qps.remove(qp.0);
        let QueuePair { roce, lanes, .. } = &mut *self.data.qps.remove(qp.0).ok_or_else(|| no_such("QP"))?;
        lanes.close(&mut roce.verbs);
        roce.verbs.reset();
        roce.reset(&mut self.scheduler.device);
        self.by_qp_num.remove(&roce.verbs.qp_num);
        self.counters += roce.verbs.counters.all();
        Ok(roce.verbs.context)
    }

    /// Posts requests in order, up to the first that is refused.
    #[inline]
    pub fn post_send(&mut self, now: Time, qp: QpHandle, requests: &[SendWr<'_>]) -> Result<(), PostError> {
        let scheduler = &mut self.scheduler;
        scheduler.device.set_time(now);
        let outcome = self.data.qps.with(qp.0, |pair| {
            let (core, qp) = (&*scheduler.device.core, &mut pair.roce.verbs);
            let outcome = post_each(requests, |request| qp.post_send(core, request));
            if !qp.end_posts(core) || !pair.roce.has_turn() || pair.roce.ring_doorbell(&scheduler.device) {
                scheduler.schedule(pair);
            }
            outcome
        });
        self.follow_overruns();
        outcome.unwrap_or_else(|| Err(nothing_posted("QP")))
    }

    /// Posts receives in order, up to the first that is refused.
    #[inline]
    pub fn post_recv(&mut self, qp: QpHandle, requests: &[RecvWr<'_>]) -> Result<(), PostError> {
        let outcome = self.data.post_recv(qp, requests);
        self.follow_overruns();
        outcome
    }
}
