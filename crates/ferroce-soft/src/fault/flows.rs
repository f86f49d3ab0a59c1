//! Where a packet stands among all that the device sends, in terms that do not change from run to run.
//!
//! QP numbers and first PSNs are random, and timing decides how QPs interleave, which packets are acknowledged and how
//! many are sent again. So a QP is known by its rank in the order of creation, and a packet by the distance of its PSN
//! from the first. Retransmissions are counted apart, and shift nothing.

use std::net::IpAddr;

use ferroce_engine::{Payload, Route};
use ferroce_provider::{Qp, QpAttr, QpHandle, QpState, Result};
use ferroce_wire::cm::{self, Mad, Message};
use ferroce_wire::{Headers, Kind, Syndrome, Transport};
use rustc_hash::FxHashMap;

use super::impairment::mix;
use crate::config::script::Class;
use crate::memory::make_room_in_map;

/// How many PSNs a flow may fall behind. From twice as many on, a new PSN would look like an old one.
const LONGEST_LAG: u64 = 1 << 22;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) flow: u64,
    /// Among the flow's first transmissions, or else among its retransmissions.
    pub(super) position: u64,
    pub(super) is_repeat: bool,
}

/// One QP's requests, or its responses, or its ACKs, or its other packets.
#[derive(Clone, Copy)]
pub(super) struct QpFlow {
    id: u64,
    first_psn: Option<u32>,
    /// The first position that has not been sent.
    next: u64,
    repeats: u64,
}

impl QpFlow {
    /// Takes note of a packet that uses up `psns` PSNs.
    #[inline]
    pub(super) fn advance(&mut self, psn: u32, psns: u32) -> Place {
        self.first_psn.get_or_insert(psn);
        let Some(ahead) = self.distance_to(psn) else {
            self.repeats += 1;
            return Place { flow: self.id, position: self.repeats, is_repeat: true };
        };
        let position = self.next + ahead;
        self.next = position + u64::from(psns);
        Place { flow: self.id, position, is_repeat: false }
    }

    /// Takes note of a PSN that another flow has used, out of the same sequence.
    #[inline]
    fn keep_up_with(&mut self, psn: u32) {
        self.next += self.distance_to(psn).map_or(0, |ahead| ahead.saturating_sub(LONGEST_LAG));
    }

    /// From the first position that has not been sent. `None` if `psn` is before it, or the flow has not begun.
    #[inline]
    fn distance_to(&self, psn: u32) -> Option<u64> {
        let expected = self.first_psn?.wrapping_add(self.next as u32);
        u64::try_from((psn.wrapping_sub(expected) << 8) as i32 >> 8).ok()
    }

    /// Takes note of a packet whose PSN does not tell it from others.
    fn count(&mut self) -> Place {
        self.advance(self.next as u32, 1)
    }
}

/// What a packet shows of who sends it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Key {
    /// The QP that is connected to this one.
    Peer(IpAddr, u32),
    Datagram(u32),
    /// The connection manager, for this class of message.
    Manager(u8),
}

impl Key {
    #[inline]
    fn of(route: &Route, headers: &Headers, class: Class) -> Self {
        match headers.opcode.transport() {
            _ if headers.dest_qp == cm::QP => Self::Manager(class as u8),
            Transport::Ud => Self::Datagram(headers.src_qp),
            _ => Self::Peer(route.destination, headers.dest_qp),
        }
    }
}

/// A QP from RTR on, or the connection manager.
pub(crate) struct Sender {
    pub(super) qp: Option<QpHandle>,
    flows: [QpFlow; 4],
    mtu: u32,
    /// A scripted error is on its way to the QP, and nothing may leave meanwhile.
    pub(super) is_doomed: bool,
    /// The latest acknowledgement, if a random fault has kept it from the peer.
    pub(crate) lost_ack: Option<(Route, Headers)>,
}

const REQUESTS: usize = 0;
const RESPONSES: usize = 1;
const ACKS: usize = 2;
const OTHERS: usize = 3;

impl Sender {
    fn new(qp: Option<QpHandle>, identity: [u64; 2]) -> Self {
        let id = mix(mix(identity[0]) ^ identity[1]);
        let flows =
            std::array::from_fn(|flow| QpFlow { id: mix(id ^ flow as u64), first_psn: None, next: 0, repeats: 0 });
        Self { qp, flows, mtu: u32::MAX, is_doomed: false, lost_ack: None }
    }

    #[inline]
    pub(super) fn flow(&mut self, class: Class) -> &mut QpFlow {
        &mut self.flows[match class {
            Class::Send | Class::Write | Class::ReadRequest | Class::AtomicRequest => REQUESTS,
            Class::ReadResponse | Class::AtomicResponse => RESPONSES,
            Class::Ack => ACKS,
            _ => OTHERS,
        }]
    }

    #[inline]
    pub(super) fn place(&mut self, headers: &Headers, class: Class) -> Place {
        let psns = if class == Class::ReadRequest { headers.dma_len.div_ceil(self.mtu).max(1) } else { 1 };
        match class {
            Class::Ack => self.flows[RESPONSES].keep_up_with(headers.psn),
            Class::ReadResponse | Class::AtomicResponse => self.flows[ACKS].keep_up_with(headers.psn),
            _ => {}
        }
        if matches!(class, Class::Nak | Class::Cnp) || headers.opcode.transport() == Transport::Ud {
            self.flow(class).count()
        } else {
            self.flow(class).advance(headers.psn, psns)
        }
    }
}

struct Member {
    qp_num: u32,
    rank: u64,
    /// How often it has been brought to RTR. A second connection should not meet the first one's faults.
    lives: u64,
    key: Option<Key>,
    /// A scripted error has met it in RESET.
    is_error_due: bool,
}

#[derive(Default)]
pub(crate) struct QpFlows {
    senders: FxHashMap<Key, Sender>,
    qps: FxHashMap<usize, Member>,
    created: u64,
}

impl QpFlows {
    /// A sender that no verb has announced is known by the order in which it appears.
    #[inline]
    pub(super) fn sender(&mut self, route: &Route, headers: &Headers, class: Class) -> &mut Sender {
        let key = Key::of(route, headers, class);
        self.senders.entry(key).or_insert_with(|| match key {
            Key::Manager(class) => Sender::new(None, [0, class.into()]),
            _ => {
                self.created += 1;
                Sender::new(None, [self.created, 0])
            }
        })
    }

    pub(super) fn make_room(&mut self) -> Result<()> {
        make_room_in_map(&mut self.qps)?;
        make_room_in_map(&mut self.senders)
    }

    pub(crate) fn on_create(&mut self, qp: &Qp) {
        self.created += 1;
        self.qps.insert(
            qp.handle.0,
            Member { qp_num: qp.qp_num, rank: self.created, lives: 0, key: None, is_error_due: false },
        );
    }

    pub(crate) fn on_modify(&mut self, qp: QpHandle, attr: &QpAttr, peer: Option<IpAddr>) {
        if matches!(attr.state, Some(QpState::Reset | QpState::Rtr)) {
            self.disconnect(qp);
        }
        let Some(member) = self.qps.get_mut(&qp.0).filter(|_| attr.state == Some(QpState::Rtr)) else { return };
        let key = peer.zip(attr.dest_qp_num).map_or(Key::Datagram(member.qp_num), |(ip, qp_num)| Key::Peer(ip, qp_num));
        let mut sender = Sender::new(Some(qp), [member.rank, member.lives]);
        // How much the first ACK covers depends on timing.
        sender.flows[ACKS].first_psn = attr.rq_psn;
        sender.mtu = attr.path_mtu.map_or(sender.mtu, |mtu| mtu.bytes());
        (member.key, member.lives) = (Some(key), member.lives + 1);
        self.senders.insert(key, sender);
    }

    pub(crate) fn on_destroy(&mut self, qp: QpHandle) {
        self.disconnect(qp);
        self.qps.remove(&qp.0);
    }

    fn disconnect(&mut self, qp: QpHandle) {
        let key = self.qps.get_mut(&qp.0).and_then(|member| member.key.take());
        // Another QP may have been connected to the same peer since.
        if let Some(key) = key.filter(|key| self.senders.get(key).is_some_and(|sender| sender.qp == Some(qp))) {
            self.senders.remove(&key);
        }
    }

    /// Returns whether it was so before.
    pub(crate) fn set_error_due(&mut self, qp: QpHandle, is_due: bool) -> bool {
        self.qps.get_mut(&qp.0).is_some_and(|member| std::mem::replace(&mut member.is_error_due, is_due))
    }

    pub(crate) fn sender_of(&mut self, qp: QpHandle) -> Option<&mut Sender> {
        self.senders.get_mut(&self.qps.get(&qp.0)?.key?)
    }

    /// The QPs that have reached RTR, oldest first.
    pub(crate) fn ready_qps(&self) -> Vec<QpHandle> {
        let mut qps: Vec<_> = self.qps.iter().filter(|(_, member)| member.key.is_some()).collect();
        qps.sort_by_key(|(_, member)| member.rank);
        qps.into_iter().map(|(&handle, _)| QpHandle(handle)).collect()
    }
}

/// The narrowest class that a packet is in.
#[inline]
pub(super) fn classify(headers: &Headers, payload: Payload<'_>) -> Class {
    match (headers.opcode.kind(), payload) {
        (_, Payload::Bytes(mad)) if headers.dest_qp == cm::QP => classify_mad(mad),
        (Kind::Send, _) => Class::Send,
        (Kind::Write | Kind::AtomicWrite, _) => Class::Write,
        (Kind::ReadRequest, _) => Class::ReadRequest,
        (Kind::ReadResponse, _) => Class::ReadResponse,
        (Kind::CompareSwap | Kind::FetchAdd, _) => Class::AtomicRequest,
        (Kind::AtomicAcknowledge, _) => Class::AtomicResponse,
        (Kind::Acknowledge, _) if matches!(headers.syndrome, Syndrome::Ack { .. }) => Class::Ack,
        (Kind::Acknowledge, _) => Class::Nak,
        (Kind::Cnp, _) => Class::Cnp,
    }
}

/// Whether a packet is a connection message that can be a correct program's last, and that its peer waits for.
#[inline]
pub(super) fn is_final_cm_message(class: Class, payload: &[u8]) -> bool {
    match class {
        Class::CmRtu | Class::CmRej | Class::CmDreq | Class::CmDrep => true,
        Class::CmRep => Mad::parse(payload).is_ok_and(|mad| matches!(mad.message, Message::SidrRep(_))),
        _ => false,
    }
}

#[cold]
fn classify_mad(mad: &[u8]) -> Class {
    match Mad::parse(mad).map(|mad| mad.message) {
        Ok(Message::Req(_) | Message::SidrReq(_)) => Class::CmReq,
        Ok(Message::Rep(_) | Message::SidrRep(_)) => Class::CmRep,
        Ok(Message::Rtu(_)) => Class::CmRtu,
        Ok(Message::Rej(_)) => Class::CmRej,
        Ok(Message::Dreq(_)) => Class::CmDreq,
        Ok(Message::Drep(_)) => Class::CmDrep,
        _ => Class::Any,
    }
}
