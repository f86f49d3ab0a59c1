//! Changes of state and attributes that the program asks for.

use ferroce_provider::{AhAttr, DeviceAttr, Errno, QpAttr, QpState, Result};

use super::limits::within;
use super::notes::Notes;
use super::{Core, Peer, Qp};
use crate::cause::Failure;
use crate::{Route, psn};

/// The attributes as the device keeps them. Like a NIC, it cuts some to their width without a word.
fn checked(mut attr: QpAttr, limits: &DeviceAttr) -> Result<QpAttr> {
    let at_most = |name, value: Option<u32>, limit| value.map_or(Ok(()), |value| within(name, value, limit));
    if let Some(port) = attr.port.filter(|port| !(1..=limits.ports).contains(port)) {
        return Err(
            Errno::EINVAL.because(format!("there is no port {port}; this device has {}, counted from 1", limits.ports))
        );
    }
    at_most("pkey_index", attr.pkey_index.map(u32::from), 0)?;
    at_most("dest_qp_num", attr.dest_qp_num, psn::MASK)?;
    at_most("max_rd_atomic", attr.max_rd_atomic.map(u32::from), limits.max_qp_init_rd_atom.into())?;
    at_most("max_dest_rd_atomic", attr.max_dest_rd_atomic.map(u32::from), limits.max_qp_rd_atom.into())?;

    // mlx5 and rxe keep a depth's logarithm, so a peer that has agreed to 3 may send 4.
    let depths =
        [(&mut attr.max_rd_atomic, limits.max_qp_init_rd_atom), (&mut attr.max_dest_rd_atomic, limits.max_qp_rd_atom)];
    for (depth, most) in depths {
        *depth =
            depth.map(|depth| if depth == 0 { 0 } else { depth.checked_next_power_of_two().unwrap_or(most).min(most) });
    }
    for psn in [&mut attr.rq_psn, &mut attr.sq_psn].into_iter().flatten() {
        *psn &= psn::MASK;
    }
    for count in [&mut attr.retry_cnt, &mut attr.rnr_retry].into_iter().flatten() {
        *count &= 7;
    }
    for exponent in [&mut attr.timeout, &mut attr.min_rnr_timer].into_iter().flatten() {
        *exponent &= 31;
    }
    Ok(attr)
}

impl Qp {
    /// Checks a change, and returns the attributes as they will be kept, with the route of a new address vector.
    pub(crate) fn check_change(
        &self,
        attr: &QpAttr,
        limits: &DeviceAttr,
        resolve: impl FnOnce(&AhAttr) -> Result<Route>,
    ) -> Result<(QpAttr, Option<Route>)> {
        let (from, to) = (self.state, attr.state.unwrap_or(self.state));
        attr.check_transition(self.qp_type, from)?;
        if let Some(believed) = attr.cur_state.filter(|&believed| believed != from) {
            return Err(Errno::EINVAL.because(format!("the QP is in {from}, not in {believed}")));
        }
        if (from, to) == (QpState::SqDrained, QpState::SqDrained) && self.sq.head < self.sq.begun {
            return Err(Errno::EBUSY.because("the send queue is still draining; wait for IBV_EVENT_SQ_DRAINED"));
        }
        let attr = checked(*attr, limits)?;
        let route = attr.av.as_ref().map(resolve).transpose()?;
        if let Some(group) = route.map(|route| route.destination).filter(|address| address.is_multicast()) {
            return Err(Errno::EINVAL.because(format!("{group} is a multicast group, which only a UD QP can send to")));
        }
        Ok((attr, route))
    }

    /// Makes a change that has been [checked](Self::check_change).
    pub(crate) fn change<M>(&mut self, core: &Core<M>, attr: &QpAttr, route: Option<Route>) {
        self.attr.sqd_notify = None;
        self.attr.update(attr);
        if let Some(route) = route {
            let qp_num = self.attr.dest_qp_num.unwrap_or(0);
            (self.peer, self.both_qp_nums) = (Some(Peer { route, qp_num }), [self.qp_num, qp_num]);
        }
        if let Some(mtu) = attr.path_mtu {
            self.mtu = mtu.bytes();
        }
        if let Some(psn) = attr.rq_psn {
            self.expected = psn;
        }
        if let Some(psn) = attr.sq_psn.map(u64::from) {
            (self.unacked, self.highest, self.posted) = (psn, psn, psn);
        }
        match attr.state.unwrap_or(self.state) {
            QpState::Reset => self.reset(),
            state if state == self.state => {}
            QpState::Error => self.enter_error(core, Failure::Asked),
            state => {
                (self.state, self.failure) = (state, None);
                // An empty send queue has drained already.
                self.retire(core, self.unacked);
            }
        }
    }

    /// Back to how it was created. Its work, and its completions not yet polled, vanish.
    pub(crate) fn reset(&mut self) {
        if self.state != QpState::Reset {
            self.send_cq.purge(self.qp_num);
            self.recv_cq.purge(self.qp_num);
        }
        (self.state, self.attr, self.peer, self.failure) = (QpState::Reset, QpAttr::default(), None, None);
        (self.notes, self.was_flushed, self.longest_passed) = (Notes::default(), false, 0);
        self.sq.clear();
        (self.doomed, self.unacked, self.highest, self.posted) = (None, 0, 0, 0);
        self.rq.clear();
        (self.receive.is_taken, self.expected, self.message, self.is_established) = (false, 0, None, false);
    }

    pub(crate) fn query(&self) -> QpAttr {
        let mut attr = self.attr;
        (attr.state, attr.cur_state) = (Some(self.state), Some(self.state));
        attr.sq_psn = attr.sq_psn.map(|_| psn::on_wire(self.highest));
        attr.rq_psn = attr.rq_psn.map(|_| self.expected);
        attr
    }
}
