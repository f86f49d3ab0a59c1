//! The error states: the failed request completes first, then all else is flushed in order.

use ferroce_provider::{EventKind, QpState, SendOp, WcOpcode, WcStatus};

use super::{CompletionRing, Core, Qp, SendWqe};
use crate::cause::{Failure, Posted, RequestFault, SendFault};
use crate::{IncidentKind, psn};

impl Qp {
    /// Fails the oldest send request.
    #[cold]
    pub(crate) fn fail_send<M>(&mut self, core: &Core<M>, fault: SendFault) {
        let failure = Failure::Send { request: self.oldest_request(), psn: psn::on_wire(self.unacked), fault };
        self.record(core, failure);
        self.end_send(core, fault.status());
        if self.is_reliable() {
            return self.enter_error(core, failure);
        }
        self.state = QpState::SqError;
        self.flush_sends(core);
    }

    pub(super) fn oldest_request(&self) -> Posted {
        let SendWqe { wr_id, op, length, .. } = self.sq[self.sq.head];
        let target = match op {
            SendOp::Write(remote) | SendOp::WriteWithImm(remote, _) | SendOp::Read(remote) => Some(remote),
            SendOp::FetchAdd { remote, .. } | SendOp::CompareSwap { remote, .. } => Some(remote),
            _ => None,
        };
        Posted { wr_id: self.shown(wr_id), opcode: op.wc_opcode(), length, target }
    }

    /// Keeps the first failure, which is the cause of all that follows. It comes before any completion, so that
    /// whoever polls one finds the incident.
    fn record<M>(&mut self, core: &Core<M>, mut failure: Failure) {
        if self.failure.is_some() {
            return;
        }
        if let Some(fault) = failure.key_fault() {
            core.keys.read().date(fault, core.now());
        }
        (self.failure, self.notes.flushed) = (Some(Box::new(failure)), 0);
        if let Some(blame) = failure.blame() {
            self.note(core, IncidentKind::Failed(blame));
        }
    }

    /// A request is posted only to be flushed. That is reported, unless an earlier flush was.
    #[cold]
    pub(super) fn note_late_post<M>(&self, core: &Core<M>, wr_id: u64) {
        if self.notes.flushed == 0 && self.failure().is_some_and(|failure| failure.blame().is_some()) {
            self.note(core, IncidentKind::Flushed(wr_id));
        }
    }

    /// Refuses the peer's request. Telling the peer is the transport's part.
    #[cold]
    pub(crate) fn fail_request<M>(&mut self, core: &Core<M>, fault: RequestFault) {
        self.record(core, Failure::Request(fault));
        self.counters.others().resp_remote_access_errors += u64::from(fault.status() == WcStatus::LocalAccess);
        self.counters.others().resp_local_length_error += u64::from(fault.status() == WcStatus::LocalLength);
        if self.receive.is_taken {
            self.end_receive(core, fault.status());
        } else {
            core.notices.raise(fault.event(), self.context);
        }
        self.enter_error(core, Failure::Request(fault));
    }

    pub(crate) fn completes_on(&self, cq: usize) -> bool {
        self.cqs().contains(&cq)
    }

    pub(crate) fn fail_for_overrun<M>(&mut self, core: &Core<M>, cq: &CompletionRing) {
        core.notices.raise(EventKind::QpFatal, self.context);
        self.enter_error(core, Failure::CqOverrun { cq: cq.index, capacity: cq.capacity() });
    }

    pub(crate) fn fail_on_purpose<M>(&mut self, core: &Core<M>) {
        core.notices.raise(EventKind::QpFatal, self.context);
        self.enter_error(core, Failure::Injected);
    }

    pub(super) fn enter_error<M>(&mut self, core: &Core<M>, failure: Failure) {
        self.state = QpState::Error;
        self.record(core, failure);
        self.flush_sends(core);
        self.flush_receives(core);
        if self.srq.is_some() {
            core.notices.raise(EventKind::QpLastWqeReached, self.context);
        }
    }

    pub(super) fn flush_sends<M>(&mut self, core: &Core<M>) {
        while self.sq.head < self.sq.tail {
            self.end_send(core, WcStatus::Flushed);
        }
        (self.sq.begun, self.unacked, self.posted) = (self.sq.tail, self.highest, self.highest);
        (self.doomed, self.was_flushed) = (None, true);
    }

    pub(super) fn flush_receives<M>(&mut self, core: &Core<M>) {
        self.end_receive(core, WcStatus::Flushed);
        while self.rq.len() > 0 {
            self.rq.take(&mut self.receive);
            self.end_receive(core, WcStatus::Flushed);
        }
    }

    /// A failed request has a completion even if it is not signaled.
    fn end_send<M>(&mut self, core: &Core<M>, status: WcStatus) {
        let wqe = &self.sq[self.sq.head];
        let mut completion = self.completion(wqe.wr_id, status);
        completion.opcode = wqe.opcode;
        let ticket = self.send_cq.producer().push(core, completion, false);
        self.sq.pop(ticket);
        let counters = self.counters.others();
        counters.req_cqe_error += 1;
        match status {
            WcStatus::Flushed => {
                counters.req_cqe_flush_error += 1;
                self.notes.flushed = self.notes.flushed.saturating_add(1);
            }
            WcStatus::RemoteAccess => counters.req_remote_access_errors += 1,
            WcStatus::RemoteInvalidRequest => counters.req_remote_invalid_request += 1,
            WcStatus::RetryExceeded => counters.retry_exceeded_err += 1,
            WcStatus::RnrRetryExceeded => counters.retry_rnr_exceeded_err += 1,
            _ => {}
        }
    }

    fn end_receive<M>(&mut self, core: &Core<M>, status: WcStatus) {
        if std::mem::take(&mut self.receive.is_taken) {
            let mut completion = self.completion(self.receive.wr_id, status);
            completion.opcode = WcOpcode::Recv;
            self.recv_cq.producer().push(core, completion, false);
            self.counters.others().resp_cqe_error += 1;
            if status == WcStatus::Flushed {
                self.counters.others().resp_cqe_flush_error += 1;
                self.notes.flushed = self.notes.flushed.saturating_add(1);
            }
        }
    }
}
