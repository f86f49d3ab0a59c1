//! The verbs that concern more than the engine: pinned memory, strict checks, scripted faults and the link.

use std::net::IpAddr;
use std::sync::Arc;

use ferroce_device::Resource;
use ferroce_device::cm::{Service, SharedPorts};
use ferroce_device::mailboxes::Mailboxes;
use ferroce_device::port::Port;
use ferroce_engine::{CompletionRing, Event, Time};
use ferroce_provider::{
    Access, Capabilities, Counters, CqHandle, CqInit, Mr, MrChange, MrHandle, MrInit, PdHandle, Qp, QpAttr, QpFailure,
    QpHandle, QpInit, QpState, QpType, Result, SrqAttr, SrqHandle, SrqInit,
};

use super::{Nic, total_counters};
use crate::fault::{Call, Injector};
use crate::host::{Topic, slot_of};
use crate::memory::check_pinnable;
use crate::profile::{Pinned, Pins, Profile};
use crate::strict::{Engine, Strict};

fn check_paging(like: &Profile, region: &MrInit) -> Result<()> {
    if region.access.contains(Access::ON_DEMAND) {
        like.require(Capabilities::ON_DEMAND_PAGING, "on-demand paging")?;
    }
    Ok(())
}

impl Nic {
    fn if_strict(&mut self, call: impl FnOnce(&mut Strict, &Engine)) {
        if let Some(strict) = self.strict.get() {
            call(strict, &self.engine);
        }
    }

    /// Grows the tables that stand beside the engine's, while the verb that adds to them can still be refused.
    fn make_room(&mut self) -> Result<()> {
        self.strict.get().map_or(Ok(()), Strict::make_room)?;
        self.tx.injector().map_or(Ok(()), Injector::make_room)
    }

    /// All of `modify_qp` but its count for scripted faults.
    pub(super) fn change_qp(&mut self, now: Time, qp: QpHandle, attr: &QpAttr) -> Result<()> {
        if attr.state == Some(QpState::Rtr) {
            self.make_room()?;
        }
        attr.path_mtu.map_or(Ok(()), |mtu| self.like.check_path_mtu(mtu))?;
        self.flush_ack(qp);
        self.engine.modify_qp(now, qp, attr, |av| self.rx.port().resolve(av))?;
        self.on_qp_modified(qp, attr);
        if matches!(attr.state, Some(QpState::Reset | QpState::Error)) {
            self.on_qp_ended();
            self.if_strict(|strict, _| strict.release_completions());
        }
        self.counter_export.on_modify_qp(qp, attr, &self.engine.query_qp(qp)?);

        let Some(terms) = self.strict.get().and_then(|strict| strict.modify_qp(&self.engine, qp)) else {
            return Ok(());
        };
        if attr.path_mtu.is_some() {
            terms.check_port_mtu(self.rx.port().active_mtu());
        }
        match slot_of(terms.peer) {
            _ if !self.engine.ends(qp).is_some_and(|ends| self.rx.port().is_local(ends.peer.1)) => {}
            slot if slot == self.rx.slot() => self.if_strict(|strict, _| strict.on_peer_terms(terms)),
            // If the peer is not there, the first request will time out.
            slot => _ = self.rx.send_control(slot, Topic::Strict, &terms.encode()),
        }
        Ok(())
    }

    fn on_registered(&mut self, mr: &Mr, span: MrInit) {
        self.pins.set(Pinned::Region(mr.handle.0), Pins::of_region(&span));
        self.if_strict(|strict, _| strict.reg_mr(mr, span));
    }

    fn on_deregistered(&mut self, mr: MrHandle) {
        self.pins.set(Pinned::Region(mr.0), 0);
        self.if_strict(|strict, engine| strict.dereg_mr(engine, mr));
    }
}

impl ferroce_device::Nic for Nic {
    fn engine(&mut self) -> &mut Engine {
        &mut self.engine
    }

    fn mailboxes(&mut self) -> &mut Mailboxes {
        &mut self.mailboxes
    }

    fn port(&self) -> &Port {
        self.rx.port()
    }

    fn cm(&mut self) -> (&mut Service, Option<&dyn SharedPorts>) {
        (&mut self.cm, Some(&self.rx))
    }

    fn catch_up(&mut self, now: Time) {
        self.drain_socket(now);
        self.service(now);
    }

    fn on_open(&mut self, device: &str) {
        self.counter_export.on_open(device);
    }

    fn admit(&mut self, resource: Resource) -> Result<()> {
        let call = match resource {
            Resource::Pd => Call::AllocPd,
            Resource::Mr => Call::RegMr,
            Resource::Mw => Call::AllocMw,
            Resource::Cq => Call::CreateCq,
            Resource::Qp => Call::CreateQp,
            Resource::Srq => Call::CreateSrq,
            Resource::Ah => Call::CreateAh,
            Resource::McastAttachment => Call::AttachMcast,
        };
        self.on_call(call, None)?;
        self.cm.refill_reserve()?;
        self.make_room()
    }

    fn reg_mr(&mut self, pd: PdHandle, init: &MrInit, pinnable: Result<()>) -> Result<Mr> {
        let span = self.engine.check_region(*init)?;
        check_paging(&self.like, &span)?;
        self.pins.check("this region", Pins::of_region(&span))?;
        pinnable?;
        let mr = self.engine.reg_mr(pd, init)?;
        self.on_registered(&mr, span);
        Ok(mr)
    }

    fn rereg_mr(&mut self, old: MrHandle, change: &MrChange) -> Result<Mr> {
        self.make_room()?;
        let mut changed = None;
        let mr = self.engine.rereg_mr(old, change, |span| {
            changed = Some(*span);
            check_paging(&self.like, span)?;
            // The kernel pins the new range before it lets go of the old.
            self.pins.check("this region", change.range.map_or(0, |_| Pins::of_region(span)))?;
            check_pinnable(span)
        })?;
        self.on_deregistered(old);
        changed.inspect(|&span| self.on_registered(&mr, span));
        Ok(mr)
    }

    fn dereg_mr(&mut self, now: Time, mr: MrHandle) -> Result<()> {
        self.engine.dereg_mr_at(Some(now), mr).map(|()| self.on_deregistered(mr))
    }

    fn create_cq(&mut self, mut init: CqInit) -> Result<(CqHandle, u32, Arc<CompletionRing>)> {
        let timestamps = init.timestamps;
        if timestamps {
            self.like.require(Capabilities::CQ_TIMESTAMPS, "completion timestamps")?;
        }
        init.timestamps |= self.strict.is_on();
        let (cq, capacity, ring) = self.engine.create_cq(&init)?;
        self.pins
            .add("this CQ", Pinned::Cq(cq.0), Pins::of_cq(capacity))
            .inspect_err(|_| _ = self.engine.destroy_cq(cq))?;
        self.if_strict(|strict, _| strict.create_cq(cq, init.context, capacity, timestamps));
        Ok((cq, capacity, ring))
    }

    fn resize_cq(&mut self, cq: CqHandle, wanted: u32) -> Result<u32> {
        self.pins.check("the resized CQ", Pins::of_cq(wanted))?;
        let capacity = self.engine.resize_cq(cq, wanted)?;
        self.pins.set(Pinned::Cq(cq.0), Pins::of_cq(capacity));
        self.if_strict(|strict, engine| strict.resize_cq(engine, cq, capacity));
        Ok(capacity)
    }

    fn destroy_cq(&mut self, cq: CqHandle) -> Result<u64> {
        let context = self.engine.destroy_cq(cq)?;
        self.pins.set(Pinned::Cq(cq.0), 0);
        self.if_strict(|strict, _| strict.destroy_cq(cq));
        Ok(context)
    }

    fn req_notify_cq(&mut self, cq: CqHandle, solicited_only: bool) -> Result<()> {
        match self.strict.get().and_then(|strict| strict.req_notify_cq(cq, solicited_only)) {
            Some(address) => self.mailboxes.deliver(Event::Notify(address)),
            None => self.engine.req_notify_cq(cq, solicited_only)?,
        }
        Ok(())
    }

    fn create_qp(&mut self, device: &str, pd: PdHandle, init: &QpInit) -> Result<Qp> {
        if init.qp_type == QpType::Ud {
            self.rx.report_ip_header(true, true)?;
        }
        self.engine.check_sizes(init)?;
        self.like.check_send_queue(init)?;
        let qp = self.engine.create_qp(pd, init)?;
        let pinned = self.pins.add("this QP", Pinned::Qp(qp.handle.0), Pins::of_qp(&qp.caps));
        pinned.inspect_err(|_| _ = self.engine.destroy_qp(qp.handle))?;
        self.on_qp_created(&qp);
        self.if_strict(|strict, _| strict.create_qp(qp.handle, qp.qp_num, init));
        self.counter_export.on_create_qp(device, &qp, init.qp_type);
        Ok(qp)
    }

    fn modify_qp(&mut self, now: Time, qp: QpHandle, attr: &QpAttr) -> Result<()> {
        self.on_call(Call::ModifyQp, Some(qp))?;
        self.change_qp(now, qp, attr)
    }

    fn destroy_qp(&mut self, now: Time, qp: QpHandle) -> Result<u64> {
        if self.strict.is_on() {
            // The peer's terms may still be unread.
            self.service(now);
            self.if_strict(|strict, engine| strict.conclude_qp(engine, qp));
        }
        self.flush_ack(qp);
        let counters = self.engine.qp_counters(qp)?;
        let context = self.engine.destroy_qp(qp)?;
        self.counter_export
            .on_destroy_qp(now, qp, counters, || total_counters(&self.engine, &self.rx, &self.mailboxes));
        self.on_qp_destroyed(qp);
        self.on_qp_ended();
        if !self.engine.has_qps() {
            self.tx.release_descriptors();
        }
        self.pins.set(Pinned::Qp(qp.0), 0);
        self.if_strict(|strict, engine| strict.destroy_qp(engine, qp));
        Ok(context)
    }

    fn create_srq(&mut self, pd: PdHandle, init: &SrqInit) -> Result<(SrqHandle, SrqAttr)> {
        let (srq, attr) = self.engine.create_srq(pd, init)?;
        let pinned = self.pins.add("this SRQ", Pinned::Srq(srq.0), Pins::of_srq(&attr));
        pinned.inspect_err(|_| _ = self.engine.destroy_srq(srq)).map(|()| (srq, attr))
    }

    fn modify_srq(&mut self, srq: SrqHandle, max_wr: Option<u32>, limit: Option<u32>) -> Result<()> {
        let attr = self.engine.query_srq(srq)?;
        if max_wr.is_some() {
            self.like.require(Capabilities::SRQ_RESIZE, "resizing of SRQs")?;
        }
        let resized = max_wr.map(|max_wr| Pins::of_srq(&SrqAttr { max_wr, ..attr }));
        self.pins.check("the resized SRQ", resized.unwrap_or(0))?;
        self.engine.modify_srq(srq, max_wr, limit)?;
        resized.inspect(|&bytes| self.pins.set(Pinned::Srq(srq.0), bytes));
        Ok(())
    }

    fn destroy_srq(&mut self, srq: SrqHandle) -> Result<u64> {
        self.engine.destroy_srq(srq).inspect(|_| self.pins.set(Pinned::Srq(srq.0), 0))
    }

    fn attach_mcast(&mut self, qp: QpHandle, group: IpAddr) -> Result<()> {
        self.engine.attach_mcast(qp, group, || self.rx.join(group))
    }

    fn leave_group(&mut self, group: IpAddr) {
        self.rx.leave(group);
    }

    fn counters(&mut self) -> Counters {
        total_counters(&self.engine, &self.rx, &self.mailboxes)
    }

    fn query_failure(&mut self, qp: QpHandle) -> Option<QpFailure> {
        let mut failure = self.engine.query_failure(qp)?;
        failure.reason = self.with_link_trouble(qp, failure.reason);
        Some(failure)
    }

    fn explain_failure(&mut self, qp: QpHandle) -> Option<String> {
        Some(self.with_link_trouble(qp, self.engine.explain_failure(qp)?))
    }
}
