//! Serves the lanes of which a UC or UD QP can have many.

use super::{Lanes, Need};
use crate::Memory;
use crate::cause::SendFault;
use crate::local::Closed;
use crate::local::inbound::{Receipts, Stop};
use crate::verbs::{Core, Qp, Refusal};

impl Lanes {
    pub(super) fn send_datagram<M: Memory>(&mut self, qp: &mut Qp, core: &Core<M>) -> Result<Option<Need>, SendFault> {
        let index = qp.sq.head;
        qp.begin(core, index)?;
        qp.headers(index, ferroce_wire::Position::Only)?;
        let (route, qp_num, qkey) = qp.destination(core, index)?;
        let (destination, lanes) = ((qp_num, *route), self.unreliable.get_or_insert_default());
        if lanes.outbound.get(lanes.latest).is_none_or(|(known, _)| *known != destination) {
            match lanes.by_destination.get(&destination) {
                Some(&Some(key)) => lanes.latest = key,
                Some(None) => {
                    let is_alike = |later: &u64| qp.sq[*later].destination == qp.sq[index].destination;
                    let requests = (index..qp.sq.tail).take_while(is_alike).count() as u64;
                    return Ok(Some(Need::Packets { requests, is_peer_in_doubt: false }));
                }
                None => return Ok(Some(Need::Lane(destination))),
            }
        }
        let (_, outbound) = &mut lanes.outbound[lanes.latest];
        outbound.send_datagram(qp, core, qkey)?;
        if !outbound.end.is_watched() && outbound.holds_anything() {
            self.needs_engine |= outbound.end.wait(&self.pollers, outbound.wait(qp));
        }
        Ok(None)
    }

    #[inline(never)]
    pub(super) fn serve_unreliable<M: Memory>(&mut self, qp: &mut Qp, core: &Core<M>, key: usize) -> bool {
        let Some(lanes) = self.unreliable.as_mut().map(|lanes| &mut lanes.inbound) else { return false };
        let (Some(inbound), mut receipts) = (lanes.get_mut(key), Receipts::new()) else { return false };
        let stop = inbound.serve_unreliable(qp, core, &mut receipts);
        let is_news = inbound.acknowledge();
        if !receipts.is_empty() {
            qp.deliver(core, &receipts);
        }
        if is_news {
            inbound.notify();
        }
        match stop {
            Stop::Refused(fault) => qp.drop_message(core, Refusal::Fault(fault)),
            Stop::Closed => {
                lanes.remove(key).close(&self.pollers, Closed::Unusable);
                return false;
            }
            _ => {}
        }
        self.needs_engine |= inbound.end.wait(&self.pollers, inbound.wait(&stop));
        !matches!(stop, Stop::Empty)
    }

    #[inline(never)]
    pub(super) fn serve_datagram_lane<M: Memory>(&mut self, qp: &mut Qp, core: &Core<M>, key: usize) {
        let Some((_, outbound)) = self.unreliable.as_mut().and_then(|lanes| lanes.outbound.get_mut(key)) else {
            return;
        };
        if outbound.collect(qp, core).is_err() {
            return self.close_datagram_lane(qp, key);
        }
        outbound.shrink();
        self.needs_engine |= outbound.end.wait(&self.pollers, outbound.wait(qp));
    }

    pub(super) fn close_datagram_lane(&mut self, qp: &mut Qp, key: usize) {
        let Some(lanes) = &mut self.unreliable else { return };
        if let Some((destination, outbound)) = lanes.outbound.try_remove(key) {
            if outbound.unread() > 0 {
                qp.counters.others().dropped_pkts += 1;
            }
            outbound.close(&self.pollers);
            lanes.by_destination.insert(destination, None);
        }
    }
}
