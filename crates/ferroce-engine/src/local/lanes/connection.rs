//! Serves the two lanes of a connection, and closes one that fails.

use super::Lanes;
use crate::Memory;
use crate::cause::SendFault;
use crate::local::Closed;
use crate::local::inbound::{Receipts, Stop};
use crate::local::outbound::Trouble;
use crate::verbs::{Core, Qp};

impl Lanes {
    #[inline(never)]
    pub(super) fn serve_outbound<M: Memory>(&mut self, qp: &mut Qp, core: &Core<M>) {
        if let Err(trouble) = self.collect(qp, core) {
            self.on_trouble(qp, core, trouble);
        }
        let Some(outbound) = &mut self.outbound else { return };
        if outbound.has_more(qp) {
            outbound.send(qp, core);
        } else if !outbound.end.is_watched() {
            outbound.shrink();
        }
        self.needs_engine |= outbound.end.wait(&self.pollers, outbound.wait(qp));
    }

    #[inline(never)]
    pub(super) fn collect<M: Memory>(&mut self, qp: &mut Qp, core: &Core<M>) -> Result<(), Trouble> {
        self.outbound.as_mut().map_or(Ok(()), |outbound| outbound.collect(qp, core))
    }

    #[cold]
    pub(super) fn on_trouble<M>(&mut self, qp: &mut Qp, core: &Core<M>, trouble: Trouble) {
        let Some(outbound) = self.outbound.take() else { return };
        outbound.close(&self.pollers);
        self.needs_engine = true;
        let fault = match trouble {
            _ if !qp.is_reliable() || !qp.can_send() || qp.sq.head == qp.sq.begun => None,
            Trouble::Failed(fault) => Some(fault),
            Trouble::Closed(Closed::Refused(code)) => Some(SendFault::Refused(code)),
            Trouble::Closed(Closed::NoReceive) => Some(SendFault::NotReady(qp.attr().rnr_retry.unwrap_or(0) + 1)),
            Trouble::Closed(_) => None,
        };
        match (fault, trouble) {
            (Some(fault), _) => qp.fail_send(core, fault),
            (None, Trouble::Closed(why)) => self.fallback = Some(why),
            (None, Trouble::Failed(_)) => self.fallback = Some(Closed::Unusable),
        }
    }

    /// Gives the lane from a reliable QP's peer one turn. True if it has more to do at once.
    #[inline(never)]
    pub(crate) fn serve_inbound<M: Memory>(&mut self, qp: &mut Qp, core: &Core<M>) -> bool {
        let Some(inbound) = self.inbound.as_mut().filter(|_| qp.can_receive()) else { return false };
        let mut receipts = Receipts::new();
        let stop = inbound.serve(qp, core, &mut receipts);
        let goes_on = match stop {
            Stop::NoReceive(rnr_retry) => inbound.on_no_receive(qp, core, rnr_retry),
            Stop::Refused(_) | Stop::Closed => false,
            _ => true,
        };
        inbound.end_turn(qp, &stop);
        // Once the program has seen a message, its sender must succeed, however this process ends.
        qp.counters.sent_pkts += u64::from(inbound.has_plain_ack());
        let is_news = inbound.acknowledge();
        if std::mem::take(&mut inbound.has_written) {
            self.pollers.send.lockstep.on_answer();
        }
        if !receipts.is_empty() {
            // As on a NIC, a request completes before the reply to it.
            if qp.sq.head < qp.sq.begun && !qp.has_doomed() {
                self.deliver_after_acks(qp, core, &receipts);
            } else {
                qp.deliver(core, &receipts);
            }
        }
        let Some(inbound) = &mut self.inbound else { return false };
        if is_news {
            inbound.notify();
        }
        if !goes_on {
            self.end_inbound(qp, core, stop);
            return false;
        }
        self.needs_engine |=
            inbound.end.wait(&self.pollers, inbound.wait(&stop)) || inbound.deadline() < self.next_look;
        matches!(stop, Stop::Turn)
    }

    #[inline(never)]
    pub(super) fn deliver_after_acks<M: Memory>(&mut self, qp: &mut Qp, core: &Core<M>, receipts: &Receipts) {
        let collected = self.collect(qp, core);
        qp.deliver(core, receipts);
        match collected {
            Ok(()) => self.serve_outbound(qp, core),
            Err(trouble) => self.on_trouble(qp, core, trouble),
        }
    }

    #[cold]
    pub(super) fn end_inbound<M>(&mut self, qp: &mut Qp, core: &Core<M>, stop: Stop) {
        match stop {
            Stop::Refused(fault) if qp.can_receive() => {
                self.refusal = Some(fault.nak().map_or(Closed::Unusable, Closed::Refused));
                qp.fail_request(core, fault);
            }
            Stop::NoReceive(_) => self.close_inbound(qp, Closed::NoReceive),
            _ => self.close_inbound(qp, Closed::Unusable),
        }
    }

    pub(super) fn close_inbound(&mut self, qp: &mut Qp, why: Closed) {
        if let Some(inbound) = self.inbound.take() {
            inbound.close(&self.pollers, self.refusal.take().unwrap_or(why));
            qp.abandon_message();
        }
    }
}
