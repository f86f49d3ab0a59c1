//! How the transport follows a QP's changes of state, and takes requests over from a lane.

use ferroce_provider::{QpAttr, QpState, Result};

use super::replies::Replies;
use super::requester::{Pace, Requester};
use super::responder::Responder;
use super::{Device, Qp, Timers};
use crate::Route;
use crate::allocation::check_memory;

impl Qp {
    /// Grows the tables for a change, while it can still be refused.
    pub(crate) fn make_room_for<M>(&self, device: &mut Device<M>, attr: &QpAttr, route: Option<Route>) -> Result<()> {
        let Some(route) = route.filter(|_| self.verbs.is_reliable()) else { return Ok(()) };
        device
            .paths
            .make_room_for(route.destination, attr.dest_qp_num.or(self.verbs.attr().dest_qp_num).unwrap_or(0))?;
        check_memory(0)
    }

    /// Makes a change that the core has checked.
    pub(crate) fn change<M>(&mut self, device: &mut Device<M>, attr: &QpAttr, route: Option<Route>) {
        let before = self.verbs.state();
        let remote_qp = attr.dest_qp_num.or(self.verbs.attr().dest_qp_num).unwrap_or(0);
        let route = route.map(|route| device.with_source_port(route, self.verbs.qp_num, remote_qp));
        self.verbs.change(&device.core, attr, route);
        if let Some(peer) = route.and(self.verbs.peer) {
            self.leave_path(device);
            self.path = self.verbs.is_reliable().then(|| device.paths.join(peer.route.destination, peer.qp_num));
            self.start_control(device);
        }
        if let Some(psn) = attr.sq_psn {
            self.requester = Requester::starting_at(psn.into(), self.verbs.sq.tail);
        }
        // Where there are lanes, most QPs never see a packet.
        if let Some(depth) = attr.max_dest_rd_atomic.filter(|_| !device.settings.lanes) {
            self.replies.reserve(depth);
        }
        self.follow_flush(device);
        match self.verbs.state() {
            QpState::Reset => self.reset(device),
            state if state == before => {}
            QpState::Error => {
                self.replies.forget_responses();
                self.abandon_stream();
            }
            _ => self.ask_for_missing_ack(device),
        }
    }

    fn leave_path<M>(&mut self, device: &mut Device<M>) {
        device.epoch += u64::from(self.has_sent());
        self.release_window(device);
        if let Some(path) = self.path.take() {
            device.paths.leave(path, std::mem::take(&mut self.in_paced_line).then_some(self.verbs.index()));
        }
    }

    pub(crate) fn reset<M>(&mut self, device: &mut Device<M>) {
        self.leave_path(device);
        self.stop_control(device);
        (self.requester, self.responder, self.replies) =
            (Requester::default(), Responder::default(), Replies::default());
        (self.timers, self.limit) = (Timers::STOPPED, device.first_limit());
    }

    /// Drops what is held of requests that the core has flushed.
    #[inline]
    pub(crate) fn follow_flush<M>(&mut self, device: &mut Device<M>) {
        if self.verbs.was_flushed {
            self.on_flushed(device);
        }
    }

    #[cold]
    fn on_flushed<M>(&mut self, device: &mut Device<M>) {
        self.verbs.was_flushed = false;
        device.epoch += u64::from(self.has_sent());
        self.release_window(device);
        self.requester = Requester::starting_at(self.verbs.highest, self.verbs.sq.head);
        if self.verbs.state() == QpState::Error {
            self.timers = Timers::STOPPED;
            self.discard_held(device);
        }
    }

    fn has_sent(&self) -> bool {
        self.verbs.counters.sent_pkts > 0
    }

    /// Whether the oldest request, or else the next, goes as packets.
    #[inline(always)]
    pub(crate) fn has_turn(&self) -> bool {
        self.verbs.sq.head < self.limit
    }

    /// Sends the requests from the oldest up to `limit`. If the peer `is_in_doubt`, one packet goes first.
    pub(crate) fn take_over(&mut self, limit: u64, is_in_doubt: bool) {
        (self.requester, self.limit) = (Requester::starting_at(self.verbs.unacked(), self.verbs.sq.head), limit);
        if is_in_doubt && self.verbs.is_reliable() {
            self.requester.pace = Pace::OnePacket;
        }
    }
}
