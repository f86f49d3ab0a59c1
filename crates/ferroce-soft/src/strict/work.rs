//! Posts and polls. Each post follows the engine's, with the requests that it has accepted.

use std::time::Duration;

use ferroce_engine::{CompletionRing, Time};
use ferroce_provider::{
    CqHandle, QpHandle, QpType, RecvWr, Result, SendFlags, SendWr, SrqHandle, WcOpcode, WcStatus, WorkCompletion,
};

use super::delay::is_receive;
use super::objects::Qp;
use super::sends::RequestCounts;
use super::{Engine, Strict, violation};
use crate::sync::clock;

/// How long a thread is paused before a receive that may be late: enough for a round trip with all its delays.
const PAUSE: Duration = Duration::from_millis(10);
const PAUSES_OF_A_QP: u32 = 4;
const PAUSES_OF_A_PROCESS: u32 = 50;

/// Where receives are posted.
#[derive(Clone, Copy)]
pub(crate) enum ReceiveQueue {
    Own(QpHandle),
    Shared(SrqHandle),
}

impl Strict {
    /// Comes before the engine's `post_send`, since what that accepts has to be recorded.
    pub(crate) fn before_post_send(&self, engine: &Engine, qp: QpHandle, requests: &[SendWr<'_>]) -> Result<()> {
        // A lane takes such a request at once.
        if requests.iter().any(|request| request.flags.contains(SendFlags::FENCE)) {
            engine.memory().place_until(Time::NEVER);
        }
        self.qps.get(&qp).map_or(Ok(()), |qp| qp.sends.check_memory_for(requests))
    }

    pub(crate) fn post_send(&mut self, engine: &Engine, handle: QpHandle, requests: &[SendWr<'_>]) {
        let Some(qp) = self.qps.get_mut(&handle) else { return };
        qp.agreement.on_post();
        let (cq, counts) = (qp.init.send_cq, qp.sends.post(engine, &mut self.regions, requests));
        self.fences += counts.fenced;
        self.cqs.entry(cq).and_modify(|cq| cq.sends += counts.signaled);
        self.check_room(engine, cq);
    }

    /// How long the caller should wait before it posts receives, as if it had lost the processor.
    ///
    /// If the queue is empty and the peer is free to send, its message then comes first. A correct program only loses
    /// the time, since its peer does not send before it has heard of the receive.
    pub(crate) fn pause_before_receive(&mut self, engine: &Engine, queue: ReceiveQueue) -> Option<Duration> {
        let is_exposed = |qp: &&mut Qp| {
            qp.init.qp_type == QpType::Rc
                && qp.receives == 0
                && qp.pauses < PAUSES_OF_A_QP
                && qp.agreement.peer_may_give_up()
        };
        let qp = match queue {
            _ if self.pauses == PAUSES_OF_A_PROCESS => None,
            ReceiveQueue::Own(qp) => self.qps.get_mut(&qp).filter(is_exposed),
            ReceiveQueue::Shared(srq) if engine.shared_receives(srq) > 0 => None,
            ReceiveQueue::Shared(srq) => self.qps.values_mut().filter(|qp| qp.init.srq == Some(srq)).find(is_exposed),
        }?;
        qp.pauses += 1;
        self.pauses += 1;
        Some(PAUSE)
    }

    pub(crate) fn post_recv(&mut self, engine: &Engine, queue: ReceiveQueue, requests: &[RecvWr<'_>]) {
        for sge in requests.iter().flat_map(|request| request.sg_list) {
            self.regions.check_use(engine, sge.lkey, sge.addr, sge.length, "a receive");
        }
        let cq = match queue {
            ReceiveQueue::Own(qp) => self.qps.get_mut(&qp).map(|qp| {
                qp.receives += requests.len();
                self.cqs.entry(qp.init.recv_cq).and_modify(|cq| cq.receives += requests.len());
                qp.init.recv_cq
            }),
            ReceiveQueue::Shared(srq) => self.srqs.get(&srq).and_then(|cqs| cqs.keys().next().copied()),
        };
        if let Some(cq) = cq {
            self.check_room(engine, cq);
        }
    }

    /// Reports a CQ that cannot hold what is posted. The depths of its queues alone say little: most are never filled.
    pub(super) fn check_room(&mut self, engine: &Engine, cq: CqHandle) {
        let Some(cq) = self.cqs.get_mut(&cq).filter(|cq| !cq.reported) else { return };
        // A shared queue that feeds several CQs may well divide its receives among them.
        let undivided = cq.srqs.iter().filter(|srq| self.srqs.get(srq).is_some_and(|cqs| cqs.len() == 1));
        let receives = cq.receives + undivided.map(|&srq| engine.shared_receives(srq) as usize).sum::<usize>();
        if cq.sends + receives > cq.capacity as usize {
            cq.reported = true;
            let message = format!(
                "a CQ of {} entries is owed completions for {} signaled sends and {receives} receives, so it overruns \
                 if they come before it is polled; make it as large as the queues that it serves",
                cq.capacity, cq.sends
            );
            violation("cq-too-small", message);
        }
    }

    /// Gives the program the completions that have been held long enough, each behind the data that came before it.
    pub(crate) fn poll_cq(
        &mut self,
        now: Time,
        engine: &Engine,
        (cq, ring): (CqHandle, &CompletionRing),
        completions: &mut [WorkCompletion],
    ) -> Result<usize> {
        let Some(&super::Cq { address, timestamps, .. }) = self.cqs.get(&cq) else { return ring.poll(completions) };
        let count = self.delay.poll(now, address, ring, completions)?;
        for completion in &mut completions[..count] {
            engine.memory().place_until(Time(completion.timestamp));
            self.on_completion(engine, completion);
            completion.timestamp *= u64::from(timestamps);
            if completion.status != WcStatus::Success {
                spoil(completion);
            }
        }
        self.regions.report_lost_writes(engine);
        Ok(count)
    }

    /// Holds back no completion that has come, since a program that fails a QP empties its CQ next.
    pub(crate) fn release_completions(&mut self) {
        self.delay.release(clock());
    }

    /// Takes the arming of a CQ. If its mailbox is returned, that is to be notified at once in place of it.
    pub(crate) fn req_notify_cq(&mut self, cq: CqHandle, solicited_only: bool) -> Option<u64> {
        let address = self.cqs.get(&cq)?.address;
        self.delay.on_arming(clock(), address, solicited_only).then_some(address)
    }

    fn on_completion(&mut self, engine: &Engine, completion: &WorkCompletion) {
        let Some(&handle) = self.by_qp_num.get(&completion.qp_num) else { return };
        let Some(qp) = self.qps.get_mut(&handle) else { return };
        let (init, succeeded) = (qp.init, completion.status == WcStatus::Success);
        if !is_receive(completion) {
            qp.check_rnr_naks(engine, handle);
            let counts = if succeeded { qp.sends.complete(engine) } else { qp.sends.cancel() };
            return self.count_out(init.send_cq, counts);
        }
        if qp.receives > 0 {
            qp.receives -= 1;
            self.cqs.entry(init.recv_cq).and_modify(|cq| cq.receives -= 1);
        }
        // A flush is no message: it says that the QP has stopped.
        match completion.status {
            WcStatus::Flushed => qp.sends.stop_watching(),
            _ => qp.sends.on_answer(engine),
        }
    }

    /// The program can see a message from the QP's peer. If it could already, it may have reused its buffers.
    pub(super) fn on_answer(&mut self, engine: &Engine, handle: QpHandle, is_visible: bool) {
        let Some(qp) = self.qps.get_mut(&handle) else { return };
        if is_visible {
            qp.sends.stop_watching();
        }
        qp.sends.on_answer(engine);
    }

    pub(super) fn count_out(&mut self, cq: CqHandle, counts: RequestCounts) {
        self.fences -= counts.fenced;
        self.cqs.entry(cq).and_modify(|cq| cq.sends -= counts.signaled);
    }
}

/// Makes wrong what a failed completion leaves undefined. mlx5 does not write it, so a program finds an earlier one's.
fn spoil(completion: &mut WorkCompletion) {
    completion.opcode = if is_receive(completion) { WcOpcode::Send } else { WcOpcode::Recv };
    completion.byte_len = 0xdead_beef;
}
