//! Takes the peer's stream, and hands it to the responder and the completer in order.

use ferroce_provider::{QpState, SendOp};
use ferroce_wire::extension::Offer;
use ferroce_wire::multipath::{Arrival, WINDOW};
use ferroce_wire::{Headers, Kind, Opcode, Packet, Position, Syndrome};

use super::inbox::Slot;
use crate::roce::replies::PendingAck;
use crate::roce::requester::Pace;
use crate::roce::{Device, Qp};
use crate::{Memory, Route, psn};

impl Qp {
    /// Tells whether the packet was of any use, or gives `None` if it is for the ordinary mode.
    pub(in crate::roce::control) fn handle_multipath<M: Memory>(
        &mut self,
        device: &mut Device<M>,
        route: &Route,
        packet: &Packet<'_>,
    ) -> Option<bool> {
        let (multipath, opcode) = (self.multipath()?, packet.headers.opcode);
        let nonce = Offer::multipath_nonce(&packet.headers);
        if opcode.kind() == Kind::Cnp {
            return None;
        }
        if !opcode.is_multipath() && nonce.is_none() {
            if multipath.is_known {
                return Some(false);
            }
            self.fall_back(device);
            return None;
        }
        (multipath.is_known, multipath.now) = (true, device.now);
        multipath.scoreboard.on_heard(device.now);
        let used = if opcode == Opcode::SELECTIVE_ACKNOWLEDGE {
            self.on_sack(device, packet)
        } else {
            multipath.inbox.owes_sack = true;
            if let Some(nonce) = nonce {
                multipath.inbox.report(Arrival::of_offer(nonce));
                multipath.paths.for_sacks = multipath.paths.for_sacks.wrapping_add(1);
                // Our own offer goes with the answer, so that the first reply need not wait.
                multipath.must_probe |= !multipath.is_agreed && multipath.scoreboard.len() == 0;
            }
            let used = nonce.is_some() || self.on_sequenced(device, route, packet);
            self.queue_ack(PendingAck::Ack);
            used
        };
        self.acknowledge_executed(device);
        self.follow_deadlines();
        Some(used)
    }

    /// The peer is a standard one. The request that waited behind the offer has never left.
    #[cold]
    fn fall_back<M>(&mut self, device: &mut Device<M>) {
        self.control.iter_mut().for_each(|control| control.multipath = None);
        self.requester.highest = self.requester.unacked;
        self.rewind(device, Pace::Open);
        self.follow_deadlines();
    }

    fn on_sequenced<M: Memory>(&mut self, device: &mut Device<M>, route: &Route, packet: &Packet<'_>) -> bool {
        let (header, is_trimmed, sender) =
            (packet.headers.sequencing, self.is_trimmed(route, packet), self.verbs.index());
        let packet =
            &Packet { headers: Headers { opcode: packet.headers.opcode.standard(), ..packet.headers }, ..*packet };
        let Some(multipath) = self.multipath().filter(|it| it.inbox.is_near(header.number())) else { return false };
        if let Some(account) = &mut multipath.account {
            let mut arrival = account.arrival(header, route, packet.payload.len(), is_trimmed);
            arrival.sender = sender;
            device.grantor.tell(|receiver| receiver.on_arrival(device.now, &arrival));
        }

        let arrival = |is_trimmed| Arrival::new(header, route.is_marked(), is_trimmed);
        match multipath.inbox.lead(header.number()) {
            None => {
                // It was sent again because our SACKs did not get through, as like as not.
                multipath.paths.for_sacks = multipath.paths.for_sacks.wrapping_add(1);
                multipath.inbox.report(arrival(false));
                self.verbs.counters.others().duplicate_request += 1;
                false
            }
            Some(WINDOW..) => false,
            Some(_) if is_trimmed => {
                multipath.inbox.report(arrival(true));
                false
            }
            Some(0) => {
                multipath.inbox.report(arrival(false));
                multipath.inbox.advance();
                let used = self.hand_up(device, route, packet);
                self.hand_up_early(device, route);
                used
            }
            Some(lead) => {
                let slot = self.place_early(device, packet).or_else(|| device.spares.lend(packet).map(Slot::Held));
                // Without a buffer its payload is as good as trimmed.
                let is_kept = slot.is_some();
                if let Some(multipath) = self.multipath() {
                    multipath.inbox.report(arrival(!is_kept));
                    slot.into_iter().for_each(|slot| multipath.inbox.insert(lead, slot));
                }
                is_kept
            }
        }
    }

    fn hand_up<M: Memory>(&mut self, device: &mut Device<M>, route: &Route, packet: &Packet<'_>) -> bool {
        match (packet.headers.opcode.kind(), packet.headers.syndrome) {
            // An empty packet. SACKs acknowledge.
            (Kind::Acknowledge, Syndrome::Ack { .. }) => true,
            (Kind::Acknowledge | Kind::AtomicAcknowledge | Kind::ReadResponse, _) => {
                self.handle_response(device, packet)
            }
            _ => self.handle_request(device, route, packet),
        }
    }

    /// Hands up the packets that were waiting for the one just taken.
    fn hand_up_early<M: Memory>(&mut self, device: &mut Device<M>, route: &Route) {
        while let Some(slot) = self.multipath().and_then(|multipath| multipath.inbox.take_due()) {
            match slot {
                Slot::Held(early) => {
                    self.hand_up(device, route, &Packet { headers: early.headers, payload: &early.payload });
                    device.spares.take_back(early);
                }
                Slot::PlacedWrite(psn) if psn == self.verbs.expected => self.verbs.pass_placed(),
                Slot::PlacedResponse(psn) if psn == psn::on_wire(self.requester.unacked) => {
                    self.advance(device, self.requester.unacked + 1);
                    self.on_progress(device);
                }
                _ => {}
            }
        }
    }

    /// Places a middle packet of the WRITE or the READ in progress. One that fails a check waits, and fails in its turn.
    fn place_early<M: Memory>(&mut self, device: &Device<M>, packet: &Packet<'_>) -> Option<Slot> {
        let (Headers { opcode, psn, .. }, mtu) = (packet.headers, self.verbs.mtu);
        if opcode.position() != Position::Middle || packet.payload.len() != mtu as usize {
            return None;
        }
        if opcode.kind() == Kind::Write {
            let lead = psn::distance(self.verbs.expected, psn).try_into().ok()?;
            return self.verbs.place_ahead(&device.core, lead, packet.payload).then_some(Slot::PlacedWrite(psn));
        }
        let (index, unacked) = (self.verbs.sq.head, self.requester.unacked);
        let wanted = unacked + u64::try_from(psn::distance(psn::on_wire(unacked), psn)).ok()?;
        if opcode.kind() != Kind::ReadResponse || !self.verbs.can_send() || wanted >= self.requester.next {
            return None;
        }
        let wqe = &self.verbs.sq[index];
        // The first packet has the whole buffer checked.
        let is_under_way = matches!(wqe.op, SendOp::Read(_)) && unacked > wqe.first_psn && wanted < wqe.end_psn();
        let number = is_under_way.then(|| (wanted - wqe.first_psn) as u32)?;
        if number + 1 == self.read_part_end(device, wqe, number) {
            return None;
        }
        self.verbs.place_response(&device.core, index, number * mtu, packet.payload).ok()?;
        Some(Slot::PlacedResponse(psn))
    }

    /// A QP that has failed still takes SACKs: its peer needs the replies before the NAK, and the NAK.
    #[cold]
    pub(in crate::roce) fn handle_sack_in_error<M>(&mut self, device: &Device<M>, route: &Route, packet: &Packet<'_>) {
        if packet.headers.opcode == Opcode::SELECTIVE_ACKNOWLEDGE
            && self.verbs.state() == QpState::Error
            && self.verbs.peer.is_some_and(|peer| peer.route.destination == route.source)
            && let Some(multipath) = self.multipath()
        {
            multipath.scoreboard.on_heard(device.now);
            self.on_sack(device, packet);
            self.follow_deadlines();
        }
    }
}
