//! A QP's lanes, and what becomes of its requests when one is closed.

mod connection;
mod unreliable;

use std::sync::Arc;

use ferroce_provider::{QpState, QpType, SendOp};
use ferroce_sync::atomic::Ordering::Relaxed;
use ferroce_wire::Transport;
use rustc_hash::FxHashMap;
use slab::Slab;

use super::end::{End, Pollers};
use super::inbound::Inbound;
use super::layout::interest;
use super::outbound::{Outbound, Trouble};
use super::short::{Posted, Served};
use super::{Closed, Endpoint, Greeting, Lane, LaneId, Poller, Side};
use crate::verbs::{Core, Qp, ShortRequest};
use crate::{Memory, Route, Time, psn};

/// The key of a connection's own lanes. Those of the others count from 1.
pub(super) const CONNECTION: u32 = 0;

/// How many destinations without a lane a UD QP remembers.
const MOST_WITHOUT_LANE: usize = 4096;

const MOST_PATIENCE: u16 = 512;

/// The hop limit that Linux gives a packet which has none.
const DEFAULT_HOP_LIMIT: u8 = 64;

/// A QP number, and the way there.
type Destination = (u32, Route);

/// What the engine has to do before the oldest request can be sent.
#[derive(Clone, Copy)]
pub(crate) enum Need {
    /// To [open](Lanes::open) a lane, if it can.
    Lane(Destination),
    /// To send this many requests as packets.
    Packets { requests: u64, is_peer_in_doubt: bool },
}

const PACKETS_FOR_GOOD: Need = Need::Packets { requests: u64::MAX, is_peer_in_doubt: false };

/// The lanes of which a QP can have many: all that lead to a UC or UD QP, and a UD QP's to each of its destinations.
#[derive(Default)]
struct Unreliable {
    inbound: Slab<Box<Inbound>>,
    outbound: Slab<(Destination, Box<Outbound>)>,
    /// `None` stands for packets.
    by_destination: FxHashMap<Destination, Option<usize>>,
    latest: usize,
}

pub(crate) struct Lanes {
    pollers: Pollers,
    outbound: Option<Box<Outbound>>,
    inbound: Option<Box<Inbound>>,
    unreliable: Option<Box<Unreliable>>,
    /// Why the connection's lane was closed, until the engine has had packets take over.
    fallback: Option<Closed>,
    /// For how many sweeps the connection's lane may be idle.
    patience: u16,
    /// What the requester is yet to be told. The reason for a refusal reaches it first.
    refusal: Option<Closed>,
    /// When the engine will next look at this QP's timers.
    pub(crate) next_look: Time,
    /// Set when the engine has to see to something else.
    pub(crate) needs_engine: bool,
}

impl Lanes {
    pub(crate) fn new([send, recv]: [Arc<Poller>; 2]) -> Self {
        Self {
            pollers: Pollers { recv: (!Arc::ptr_eq(&send, &recv)).then_some(recv), send },
            outbound: None,
            inbound: None,
            unreliable: None,
            fallback: None,
            patience: 1,
            refusal: None,
            next_look: Time::NEVER,
            needs_engine: false,
        }
    }

    pub(crate) fn pollers(&self) -> impl Iterator<Item = &Arc<Poller>> {
        [&self.pollers.send].into_iter().chain(&self.pollers.recv)
    }

    /// Sends what has been posted, as far as that needs no engine.
    #[inline(always)]
    pub(crate) fn send<M: Memory>(&mut self, qp: &mut Qp, core: &Core<M>) -> Option<Need> {
        let Some(outbound) = &mut self.outbound else { return self.send_without_lane(qp, core) };
        outbound.send(qp, core);
        if !outbound.end.is_watched() && (qp.is_reliable() || outbound.holds_anything()) {
            self.needs_engine |= outbound.end.wait(&self.pollers, outbound.wait(qp));
        }
        None
    }

    /// Posts and sends a request. If it cannot take the fast path, nothing is changed.
    #[inline(always)]
    pub(crate) fn post_short<M: Memory>(&mut self, qp: &mut Qp, core: &Core<M>, request: &ShortRequest<'_>) -> Posted {
        let (true, Some(outbound)) = (qp.has_room(), self.outbound.as_deref_mut()) else { return Posted::No };
        if !outbound.post_short(qp, core, request) {
            return Posted::No;
        }
        if request.remote.is_some() && qp.sq.tail - qp.sq.head == 1 && request.imm.is_none() {
            self.pollers.send.lockstep.on_lone_write();
        }
        if !outbound.end.is_watched() {
            return Posted::Unwatched;
        }
        outbound.end.endpoint.notify_if(&outbound.end.lane, interest::REQUEST);
        Posted::Watched
    }

    /// Follows [`Posted::Unwatched`].
    pub(crate) fn end_unwatched_post(&mut self, qp: &Qp) {
        if let Some(outbound) = &mut self.outbound {
            outbound.end_turn(outbound.requests.published.wrapping_sub(1));
            self.needs_engine |= outbound.end.wait(&self.pollers, outbound.wait(qp));
        }
    }

    /// Takes an ACK on the connection's watched lane on the fast path. False if that has to be [served](Self::serve).
    #[inline(always)]
    pub(crate) fn collect_short(&mut self, qp: &mut Qp) -> bool {
        let Some(outbound) = self.outbound.as_deref_mut() else { return false };
        outbound.end.is_watched()
            && outbound.collect_short(qp)
            && outbound.end.watch_for(&self.pollers, outbound.end.lane.status_word(), outbound.status.0)
    }

    /// The same for requests on the watched lane from its peer.
    #[inline(always)]
    pub(crate) fn execute_short<M: Memory>(&mut self, qp: &mut Qp, core: &Core<M>) -> bool {
        let Some(inbound) = self.inbound.as_deref_mut().filter(|inbound| inbound.end.is_watched()) else {
            return false;
        };
        match inbound.serve_short(qp, core, self.outbound.as_deref()) {
            Served::Nothing => return false,
            Served::Sends => {}
            Served::Writes => self.pollers.send.lockstep.on_answer(),
        }
        inbound.end.watch_for(&self.pollers, inbound.requests.next_word(), 0);
        inbound.notify();
        true
    }

    /// Follows the program's own call of [`send`](Self::send).
    #[inline(always)]
    pub(crate) fn on_posted(&self, qp: &Qp) {
        if qp.sq.tail - qp.sq.head == 1 && matches!(qp.sq[qp.sq.head].op, SendOp::Write(_)) {
            self.pollers.send.lockstep.on_lone_write();
        }
    }

    #[inline(never)]
    fn send_without_lane<M: Memory>(&mut self, qp: &mut Qp, core: &Core<M>) -> Option<Need> {
        if let Some(why) = self.fallback {
            // If one request is acknowledged, the peer has become ready, and a new lane is worth a try.
            let requests = if qp.is_reliable() && why != Closed::Mismatched { 1 } else { u64::MAX };
            return Some(Need::Packets { requests, is_peer_in_doubt: why != Closed::Mismatched });
        }
        while qp.may_send(qp.sq.head, false, 0) {
            if let Some(peer) = &qp.peer {
                return Some(Need::Lane((peer.qp_num, peer.route)));
            }
            match self.send_datagram(qp, core) {
                Ok(None) => {}
                Ok(need) => return need,
                Err(fault) => {
                    qp.doom(qp.sq.head, fault);
                    qp.retire(core, qp.unacked());
                }
            }
        }
        None
    }

    /// The packet transport has taken over as [asked](Need::Packets).
    pub(crate) fn on_taken_over(&mut self) {
        self.fallback = None;
    }

    /// Opens the lane that is [needed](Need::Lane). Without one, it returns what is needed instead, if anything.
    pub(crate) fn open(
        &mut self,
        qp: &Qp,
        destination: Destination,
        lane: Option<(Arc<Endpoint>, Lane)>,
    ) -> Option<Need> {
        let (dest_qp, mut route) = destination;
        route.hop_limit = if route.hop_limit == 0 { DEFAULT_HOP_LIMIT } else { route.hop_limit };
        let psn = psn::on_wire(qp.unacked());
        let greeting = Greeting { route, transport: qp.transport(), src_qp: qp.qp_num, dest_qp, psn, mtu: qp.mtu };
        let open = |key, (endpoint, lane)| {
            let id = LaneId::new(qp.index(), Side::Requester, key);
            Outbound::open(endpoint, lane, id, &greeting, qp.sq.head)
        };
        if qp.qp_type != QpType::Ud {
            self.outbound = lane.map(|lane| open(CONNECTION, lane));
            return self.outbound.is_none().then_some(PACKETS_FOR_GOOD);
        }
        let Unreliable { outbound, by_destination, .. } = &mut **self.unreliable.get_or_insert_default();
        if by_destination.len() >= outbound.len() + MOST_WITHOUT_LANE {
            by_destination.retain(|_, key| key.is_some());
        }
        let key = lane.map(|lane| outbound.insert((destination, open(outbound.vacant_key() as u32 + 1, lane))));
        by_destination.insert(destination, key);
        None
    }

    /// Takes a lane that a peer has opened, if its packets would be carried out and acknowledged.
    pub(crate) fn accept<M: Memory>(
        &mut self,
        qp: &mut Qp,
        core: &Core<M>,
        (endpoint, lane): (&Arc<Endpoint>, Lane),
        greeting: &Greeting,
    ) -> Result<LaneId, Closed> {
        let id = |key| LaneId::new(qp.index(), Side::Responder, key);
        if greeting.transport != qp.transport() {
            return Err(Closed::Unusable);
        }
        if greeting.transport != Transport::Rc {
            let lanes = &mut self.unreliable.get_or_insert_default().inbound;
            let id = id(lanes.vacant_key() as u32 + 1);
            lanes.insert(Inbound::accept(endpoint.clone(), lane, id, greeting));
            return Ok(id);
        }
        let id = id(CONNECTION);
        let Greeting { route, src_qp, .. } = *greeting;
        let is_peer = qp.peer.is_some_and(|peer| {
            (peer.qp_num, peer.route.destination, peer.route.source) == (src_qp, route.source, route.destination)
        });
        if is_peer {
            // The peer has left its earlier lane, if it had one.
            self.serve_inbound(qp, core);
        }
        if !qp.can_receive() {
            return Err(Closed::Unusable);
        }
        if !(is_peer && self.inbound.is_none() && (qp.expected, qp.mtu) == (greeting.psn, greeting.mtu)) {
            return Err(Closed::Mismatched);
        }
        self.inbound = Some(Inbound::accept(endpoint.clone(), lane, id, greeting));
        Ok(id)
    }

    fn end(&mut self, id: LaneId) -> Option<(&mut End, &Pollers)> {
        let (unreliable, key) = (self.unreliable.as_mut(), (id.key() as usize).wrapping_sub(1));
        let end = match (id.side(), id.key()) {
            (Side::Requester, CONNECTION) => &mut self.outbound.as_mut()?.end,
            (Side::Responder, CONNECTION) => &mut self.inbound.as_mut()?.end,
            (Side::Requester, _) => &mut unreliable?.outbound.get_mut(key)?.1.end,
            (Side::Responder, _) => &mut unreliable?.inbound.get_mut(key)?.end,
        };
        Some((end, &self.pollers))
    }

    /// Has the pollers watch a lane, once it has been served again. False if they do already, or have no room.
    pub(crate) fn watch(&mut self, id: LaneId) -> bool {
        self.end(id).is_some_and(|(end, pollers)| end.watch(pollers, id))
    }

    /// Reviews a lane that `poller` watches. It stays so only if it has had news, and is polled steadily.
    /// True if it has been left waiting.
    pub(crate) fn review<M: Memory>(&mut self, qp: &mut Qp, core: &Core<M>, id: LaneId, poller: &Arc<Poller>) -> bool {
        let is_polled = self.pollers().any(|poller| poller.is_steady.load(Relaxed));
        // Both pollers watch it, and it is reviewed once.
        let Some((end, pollers)) = self.end(id).filter(|(_, pollers)| Arc::ptr_eq(&pollers.send, poller)) else {
            return false;
        };
        let has_news = end.has_news(pollers);
        if is_polled && (std::mem::take(&mut end.is_active) || has_news) {
            return false;
        }
        end.unwatch(pollers);
        self.serve(qp, core, id);
        has_news
    }

    /// Gives a lane one turn. True if it has more to do at once.
    #[inline(never)]
    pub(crate) fn serve<M: Memory>(&mut self, qp: &mut Qp, core: &Core<M>, id: LaneId) -> bool {
        match (id.side(), id.key()) {
            (Side::Responder, CONNECTION) => return self.serve_inbound(qp, core),
            (Side::Requester, CONNECTION) => self.serve_outbound(qp, core),
            (Side::Responder, key) => return self.serve_unreliable(qp, core, key as usize - 1),
            (Side::Requester, key) => self.serve_datagram_lane(qp, core, key as usize - 1),
        }
        false
    }

    /// Whether no request from the peer is waiting for anything. It takes fewer instructions than the next.
    #[inline(always)]
    pub(crate) fn is_between_requests(&self) -> bool {
        self.inbound.as_ref().is_none_or(|inbound| inbound.is_between_requests)
    }

    /// Whether a receive that has been posted may be awaited.
    #[inline(always)]
    pub(crate) fn awaits_receive(&self) -> bool {
        self.deadline() != Time::NEVER
    }

    /// When to [serve the inbound lane](Self::serve_inbound), whatever happens.
    #[inline(always)]
    pub(crate) fn deadline(&self) -> Time {
        self.inbound.as_ref().filter(|_| self.refusal.is_none()).map_or(Time::NEVER, |inbound| inbound.deadline())
    }

    /// The endpoint of the connection's lane, if that has requests of ours which the responder could carry out.
    pub(crate) fn in_flight_to(&self, qp: &Qp) -> Option<&Endpoint> {
        self.outbound.as_ref().filter(|outbound| outbound.is_in_flight(qp)).map(|outbound| &*outbound.end.endpoint)
    }

    /// Closes a lane whose other side will do no more, once all that it has done is dealt with.
    pub(crate) fn abandon<M: Memory>(&mut self, qp: &mut Qp, core: &Core<M>, id: LaneId) {
        // More turns than the fullest lane needs.
        _ = (0..1 << 16).find(|_| !self.serve(qp, core, id));
        match (id.side(), id.key()) {
            (Side::Requester, CONNECTION) => self.on_trouble(qp, core, Trouble::Closed(Closed::Unusable)),
            (Side::Responder, CONNECTION) => self.close_inbound(qp, Closed::Unusable),
            (Side::Requester, key) => self.close_datagram_lane(qp, key as usize - 1),
            (Side::Responder, key) => {
                let lane = self.unreliable.as_mut().and_then(|lanes| lanes.inbound.try_remove(key as usize - 1));
                lane.into_iter().for_each(|inbound| inbound.close(&self.pollers, Closed::Unusable));
            }
        }
    }

    /// Carries out what has arrived, as a NIC would have before the program's next call.
    pub(crate) fn catch_up<M: Memory>(&mut self, qp: &mut Qp, core: &Core<M>) {
        const MOST_TURNS: usize = 256;
        _ = (0..MOST_TURNS).find(|_| !self.serve_inbound(qp, core));
        self.serve_outbound(qp, core);
        let keys: Vec<_> = self.unreliable.iter().flat_map(|lanes| lanes.inbound.iter().map(|(key, _)| key)).collect();
        keys.into_iter().for_each(|key| _ = (0..MOST_TURNS).find(|_| !self.serve_unreliable(qp, core, key)));
    }

    /// Withdraws the requests of a connection that is about to end, or to take another way.
    pub(crate) fn withdraw(&mut self) {
        self.outbound.take().into_iter().for_each(|outbound| outbound.close(&self.pollers));
        self.fallback = None;
    }

    /// Leaves the connection's lane if that has been idle for enough calls. The next request opens another.
    pub(crate) fn leave_if_idle(&mut self, qp: &Qp) {
        if self.outbound.as_mut().is_some_and(|outbound| outbound.count_idleness(qp) >= self.patience) {
            self.withdraw();
            // A QP that takes its turn among thousands must not open a lane for every request.
            self.patience = self.patience.saturating_mul(8).min(MOST_PATIENCE);
        }
    }

    /// Follows a flush or a reset. True if a refusal is yet to be [sent](Self::send_refusal).
    pub(crate) fn follow(&mut self, qp: &mut Qp) -> bool {
        match &mut self.outbound {
            Some(outbound) if qp.state() == QpState::SqError => outbound.restart(qp),
            _ if qp.can_receive() => {}
            _ => {
                self.withdraw();
                if self.refusal.is_some() && qp.state() == QpState::Error {
                    return true;
                }
                self.close_inbound(qp, Closed::Unusable);
            }
        }
        false
    }

    pub(crate) fn send_refusal(&mut self, qp: &mut Qp) {
        if self.refusal.is_some() {
            self.close_inbound(qp, Closed::Unusable);
        }
    }

    /// Closes all, as the QP is destroyed.
    pub(crate) fn close(&mut self, qp: &mut Qp) {
        self.withdraw();
        self.close_inbound(qp, Closed::Unusable);
        let Unreliable { inbound, outbound, .. } = *self.unreliable.take().unwrap_or_default();
        inbound.into_iter().for_each(|(_, lane)| lane.close(&self.pollers, Closed::Unusable));
        outbound.into_iter().for_each(|(_, (_, lane))| lane.close(&self.pollers));
    }
}
