//! When a packet may leave, on which path, and how it is built again.

use ferroce_provider::Access;
use ferroce_wire::extension::Offer;
use ferroce_wire::multipath::{Sequencing, WINDOW};
use ferroce_wire::{Headers, NakCode, Opcode, Syndrome};

use super::Multipath;
use super::scoreboard::{Content, Record};
use crate::cause::SendFault;
use crate::roce::control::Control;
use crate::roce::replies::{NO_CREDITS, PendingAck};
use crate::roce::requester::Requester;
use crate::roce::{Device, Qp, send};
use crate::settings::frame_bytes;
use crate::{Extent, Fault, Link, Memory, Payload, Route, Time, psn};

/// The most responses, and the most repeated packets, in one turn.
const PACKETS_PER_TURN: usize = 32;

/// NAKs and empty packets exceed the window, up to this many packets in all.
const MOST_RECORDS: usize = 2 * WINDOW;

/// Makes one packet of the ordinary mode into one of the stream.
struct Stamp<'a, L> {
    link: &'a mut L,
    number: u64,
    transmission: u32,
    path: u16,
    source_port: u16,
    spent: u64,
    backlog: u64,
    /// What goes in the packet's place.
    offer: Option<Headers>,
    /// The headers and the payload's length of the packet that was taken.
    taken: Option<(Headers, u16)>,
}

impl<L: Link> Link for Stamp<'_, L> {
    fn has_room(&self) -> bool {
        self.taken.is_none()
    }

    #[inline]
    fn send(&mut self, route: &Route, headers: &Headers, payload: Payload<'_>) -> Result<(), Fault> {
        let (route, len) = (&Route { source_port: self.source_port, ..*route }, payload.size() as u16);
        if let Some(offer) = &self.offer {
            self.link.send(route, offer, Payload::EMPTY)?;
        } else {
            let (number, spent) = (psn::on_wire(self.number), self.spent + u64::from(len));
            let sequencing = Sequencing::new(number, self.transmission as u8, spent, self.backlog);
            self.link.send(route, &Headers { opcode: headers.opcode.sequenced(), sequencing, ..*headers }, payload)?;
        }
        self.taken = Some((*headers, len));
        Ok(())
    }
}

fn reply(headers: &Headers, rkey: u32, word: u64) -> Content {
    let &Headers { opcode, psn, syndrome, msn, .. } = headers;
    Content::Reply { opcode, psn, syndrome, msn, rkey, word }
}

impl Control {
    /// Whether the window, the rate and the credit let a packet leave.
    #[inline]
    fn is_open(&self, multipath: &Multipath) -> bool {
        let in_flight = multipath.scoreboard.in_flight;
        let fits = || in_flight.packets == 0 || self.cc.as_ref().is_none_or(|cc| in_flight.bytes < cc.window);
        !self.is_paused() && (multipath.is_forced || !multipath.balance.is_exhausted() && fits())
    }

    #[inline]
    pub(in crate::roce::control) fn may_spray(&self, multipath: &Multipath) -> bool {
        let (scoreboard, most) = (&multipath.scoreboard, if multipath.is_agreed { WINDOW } else { 1 });
        scoreboard.lost.packets == 0 && scoreboard.len() < most && self.is_open(multipath)
    }
}

impl Qp {
    #[inline]
    pub(in crate::roce::control) fn may_spray_request(&self, control: &Control, multipath: &Multipath) -> bool {
        control.may_spray(multipath) && !(multipath.responses_next && self.replies.has_responses())
    }

    /// Whether the stream has packets of its own to send: a SACK, a lost packet, or an empty one.
    #[inline]
    pub(in crate::roce::control) fn has_upkeep(&self, control: &Control, multipath: &Multipath) -> bool {
        multipath.inbox.owes_sack
            || multipath.scoreboard.lost.packets > 0 && control.is_open(multipath)
            || self.needs_empty_packet(multipath)
    }

    #[inline]
    fn needs_empty_packet(&self, multipath: &Multipath) -> bool {
        let balance = &multipath.balance;
        (multipath.must_probe || balance.is_exhausted() && !balance.has_asked && self.backlog(multipath) > 0)
            && (multipath.is_agreed || multipath.scoreboard.len() == 0)
            && multipath.scoreboard.len() < MOST_RECORDS
    }

    /// At most what is waiting to be sent.
    fn backlog(&self, multipath: &Multipath) -> u64 {
        let requests = if self.verbs.can_send() { self.verbs.posted().saturating_sub(self.requester.next) } else { 0 };
        let packets = requests + self.replies.unsent_packets();
        multipath.scoreboard.lost.bytes + packets * u64::from(self.verbs.mtu)
    }

    /// Chooses the path of a new packet or of a `lost` one. A packet that `is_in_backlog` does not count itself.
    fn stamp<'a, L>(
        &mut self,
        now: Time,
        link: &'a mut L,
        lost: Option<(u64, &Record)>,
        is_in_backlog: bool,
    ) -> Option<Stamp<'a, L>> {
        let backlog = self.backlog(self.control.as_ref()?.multipath.as_ref()?);
        let (peer, multipath) = (self.verbs.peer.as_ref()?, self.control.as_mut()?.multipath.as_mut()?);
        multipath.scoreboard.follow_qp_timeout(self.verbs.attr().timeout);
        let (path, unacked) = (multipath.paths.choose(now), psn::on_wire(self.requester.unacked));
        let (number, earlier) =
            lost.map_or((multipath.scoreboard.next_number(), 0), |(number, record)| (number, record.transmissions));
        Some(Stamp {
            link,
            number,
            transmission: earlier.saturating_add(multipath.is_agreed.into()),
            path,
            source_port: multipath.paths.route(&peer.route, path).source_port,
            spent: multipath.balance.spent,
            backlog: backlog.saturating_sub(if is_in_backlog { self.verbs.mtu.into() } else { 0 }),
            offer: (!multipath.is_agreed).then(|| Offer::multipath(peer.qp_num, unacked, multipath.scoreboard.nonce())),
            taken: None,
        })
    }

    /// Notes the packet that `stamp` took, if it took one.
    fn record<L>(&mut self, now: Time, stamp: &Stamp<'_, L>, content: Content) {
        let Some((_, len)) = stamp.taken else { return };
        let Some(Control { multipath: Some(multipath), cc, .. }) = self.control.as_deref_mut() else { return };
        multipath.scoreboard.on_sent(now, stamp.number, content, len, stamp.path, stamp.transmission);
        multipath.is_forced &= matches!(content, Content::Empty);
        if stamp.offer.is_some() {
            self.verbs.counters.sent_bytes -= u64::from(len);
        } else {
            multipath.balance.spent += u64::from(len);
            multipath.balance.has_asked = stamp.backlog > 0;
            if let Some(cc) = cc {
                cc.in_flight = multipath.scoreboard.in_flight.bytes;
                cc.prepare(now);
                cc.on_sent(now, frame_bytes(1, u64::from(len) + 8));
            }
        }
        self.follow_deadlines();
    }

    /// As [`send_next`](Self::send_next), for a request that has packets.
    pub(in crate::roce::control) fn spray_request<M: Memory>(
        &mut self,
        device: &mut Device<M>,
        link: &mut impl Link,
    ) -> Result<u32, SendFault> {
        let content = Content::Request { index: self.requester.cursor, psn: self.requester.next };
        let Some(mut stamp) = self.stamp(device.now, link, None, true) else { return Ok(1) };
        let cost = self.send_next(device, &mut stamp, 1, true)?;
        self.record(device.now, &stamp, content);
        self.multipath().into_iter().for_each(|multipath| multipath.responses_next = true);
        Ok(cost)
    }

    /// As [`send_replies`](Self::send_replies).
    pub(in crate::roce) fn spray_replies<M>(&mut self, device: &mut Device<M>, link: &mut impl Link) {
        self.send_sacks(link);
        for _ in 0..PACKETS_PER_TURN {
            let next = self.replies.next_response(self.verbs.mtu);
            let Some((index, rkey, word)) = next.filter(|_| link.has_room() && !self.are_responses_paused()) else {
                break;
            };
            let Some(mut stamp) = self.stamp(device.now, link, None, true) else { break };
            match (self.send_response(device, &mut stamp, index, 1), stamp.taken) {
                (Err(fault), _) => self.abandon_response(device, index, fault),
                (Ok(_), Some((headers, _))) => self.record(device.now, &stamp, reply(&headers, rkey, word)),
                (Ok(_), None) => break,
            }
            self.multipath().into_iter().for_each(|multipath| multipath.responses_next = false);
        }
        self.multipath().into_iter().for_each(|multipath| multipath.now = device.now);
        self.flush_ack(link);
    }

    /// Sends the SACKs that are owed, and then a pending NAK, in the stream and behind the responses.
    pub(in crate::roce) fn spray_pending_ack(&mut self, link: &mut impl Link) {
        self.send_sacks(link);
        let Some(&mut Multipath { now, ref inbox, ref scoreboard, .. }) = self.multipath() else { return };
        let (owes_sack, has_room) = (inbox.owes_sack, scoreboard.len() < MOST_RECORDS);
        let may_refuse = link.has_room() && !self.replies.has_responses();
        let is_due = |pending: &mut PendingAck| if *pending == PendingAck::Ack { !owes_sack } else { may_refuse };
        if let Some(pending) = self.replies.pending_ack.take_if(is_due)
            && let Some(headers) = self.ack_headers(pending).filter(|_| pending != PendingAck::Ack && has_room)
            && let Some(mut stamp) = self.stamp(now, link, None, false)
        {
            self.send_bare(&mut stamp, &headers);
            self.record(now, &stamp, reply(&headers, 0, 0));
        }
    }

    fn send_bare(&mut self, link: &mut impl Link, headers: &Headers) {
        if let Some(peer) = &self.verbs.peer {
            let headers = Headers { dest_qp: peer.qp_num, ..*headers };
            // With no payload there is nothing that could fault.
            let _ = send(link, &mut self.verbs.counters, &peer.route, &headers, Payload::EMPTY);
        }
    }

    fn send_sacks(&mut self, link: &mut impl Link) {
        let multipath = self.control.as_mut().and_then(|control| control.multipath.as_mut());
        let (Some(multipath), Some(peer)) = (multipath, &self.verbs.peer) else { return };
        while multipath.inbox.owes_sack && link.has_room() {
            let payload = multipath.inbox.take_sack(multipath.account.as_ref().map(|account| account.granted as u32));
            let mut headers =
                Headers::new(Opcode::SELECTIVE_ACKNOWLEDGE, peer.qp_num, psn::before(self.verbs.expected));
            (headers.syndrome, headers.msn) = (NO_CREDITS, self.responder.msn);
            let mut route = multipath.paths.route(&peer.route, multipath.paths.for_sacks % multipath.paths.count);
            route.make_ecn_incapable();
            // The engine's own bytes cannot fault.
            let _ = send(link, &mut self.verbs.counters, &route, &headers, Payload::Bytes(&payload));
        }
    }

    /// Sends lost packets again, and an empty one if the peer must hear from us.
    pub(in crate::roce::control) fn spray_repairs<M: Memory>(&mut self, device: &mut Device<M>, link: &mut impl Link) {
        for _ in 0..PACKETS_PER_TURN {
            let Some(control @ Control { multipath: Some(multipath), .. }) = self.control.as_deref() else { return };
            let (is_open, needs_empty) = (control.is_open(multipath), self.needs_empty_packet(multipath));
            let Some(multipath) = self.multipath().filter(|_| link.has_room()) else { return };
            if is_open && let Some((number, record)) = multipath.scoreboard.take_lost() {
                self.repeat(device, link, number, &record);
            } else if needs_empty {
                multipath.must_probe = false;
                let Some(mut stamp) = self.stamp(device.now, link, None, false) else { return };
                self.send_bare(&mut stamp, &Headers::new(Opcode::RC_ACKNOWLEDGE, 0, 0));
                self.record(device.now, &stamp, Content::Empty);
            } else {
                return;
            }
        }
    }

    /// Where a packet cannot be built again, an empty one takes its number, or the peer would wait for ever.
    fn repeat<M: Memory>(&mut self, device: &mut Device<M>, link: &mut impl Link, number: u64, record: &Record) {
        let Some(mut stamp) = self.stamp(device.now, link, Some((number, record)), false) else { return };
        let (mut content, mut doomed) = (record.content, None);
        match content {
            Content::Request { index, psn } if self.verbs.can_send() && psn >= self.requester.unacked => {
                doomed = self.repeat_request(device, &mut stamp, index, psn).err().map(|fault| (index, fault));
            }
            Content::Reply { opcode, psn, syndrome, msn, rkey, word } => {
                let mut headers = Headers { syndrome, msn, original: word, ..Headers::new(opcode, 0, psn) };
                if record.len > 0 && !self.repeat_data(device, &mut stamp, &headers, (rkey, word, record.len.into())) {
                    // The READ may have completed, and then the peer ignores this.
                    (headers.opcode, headers.syndrome) = (Opcode::RC_ACKNOWLEDGE, Syndrome::Nak(NakCode::RemoteAccess));
                    content = reply(&headers, 0, 0);
                }
                if stamp.has_room() {
                    self.send_bare(&mut stamp, &headers);
                }
            }
            _ => {}
        }
        if stamp.has_room() {
            content = Content::Empty;
            self.send_bare(&mut stamp, &Headers::new(Opcode::RC_ACKNOWLEDGE, 0, 0));
        }
        self.verbs.counters.others().retransmitted_pkts += u64::from(record.transmissions > 0);
        self.record(device.now, &stamp, content);
        if let Some((index, fault)) = doomed.filter(|_| !self.verbs.has_doomed()) {
            self.verbs.doom(index, fault);
            self.retire(device);
        }
    }

    fn repeat_request<M: Memory>(
        &mut self,
        device: &mut Device<M>,
        link: &mut impl Link,
        index: u64,
        psn: u64,
    ) -> Result<(), SendFault> {
        let requester = std::mem::replace(&mut self.requester, Requester::starting_at(psn, index));
        let sent = self.send_next(device, link, 1, true);
        self.requester = requester;
        sent.map(drop)
    }

    /// Reads a response's memory again, and tells whether it still may be.
    fn repeat_data<M>(
        &mut self,
        device: &Device<M>,
        link: &mut impl Link,
        headers: &Headers,
        source: (u32, u64, u32),
    ) -> bool {
        let Some(peer) = &self.verbs.peer else { return false };
        let (headers, counters) = (Headers { dest_qp: peer.qp_num, ..*headers }, &mut self.verbs.counters);
        let send_from =
            |addr| send(link, counters, &peer.route, &headers, Payload::Memory(&[Extent { addr, len: source.2 }]));
        self.verbs.accessor.remote(&device.core.keys, source, Access::REMOTE_READ, send_from).is_ok()
    }
}
