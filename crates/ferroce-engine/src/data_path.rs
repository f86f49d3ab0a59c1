//! Posting and polling, under the lock of one QP at a time.
//!
//! Threads with QPs and CQs of their own write no memory in common here. What takes more, such as an event, a timer or a
//! packet, is left as a notice, and the caller then has the [`Engine`](crate::Engine) attend to it.

use std::sync::Arc;

use ferroce_provider::{PostError, QpHandle, QpState, RecvWr, Result, SendWr, Sge, SrqHandle};
use ferroce_sync::atomic::AtomicBool;
use ferroce_sync::atomic::Ordering::Relaxed;
use ferroce_sync::{Lock, Padded};

use crate::local::{Endpoint, Endpoints, Lane, LaneId, Lanes, Poller, Posted, Side};
use crate::table::Table;
use crate::verbs::limits::{no_such, nothing_posted, post_each};
use crate::verbs::{Core, ShortRequest};
use crate::{Memory, roce};

/// A CQ that is polled this often between two reviews is polled steadily.
pub(crate) const STEADY_POLLS: u32 = 16;

/// Once in so many polls, a poller [looks around](DataPath::look_around).
const POLLS_PER_LOOK: u32 = 256;

/// After so many empty polls, and each doubling of that, a poller yields: if a peer shares its core, and in any case.
const YIELD_TO_NEIGHBOUR: u32 = POLLS_PER_LOOK;
const YIELD_TO_ANY: u32 = 8192;

/// How many turns the device's thread gives a lane before it sees to its other work. Nobody waits for it to return.
const TURNS_IN_A_ROW: u32 = 8;

/// How often a poll looks for the answer to a WRITE. That takes some tens of microseconds.
const LOCKSTEP_LOOKS: u32 = 1 << 15;

/// A QP with both of its transports.
#[repr(align(64))]
pub(crate) struct QueuePair {
    pub(crate) roce: roce::Qp,
    pub(crate) lanes: Lanes,
    /// Whether requests for the packet transport have been posted, of which that has not heard.
    pub(crate) has_posts: bool,
}

/// The part of an engine that any thread may use at any time.
pub struct DataPath<M> {
    pub(crate) core: Arc<Core<M>>,
    pub(crate) qps: Table<QueuePair, 512>,
    pub(crate) endpoints: Endpoints,
    /// Whether pollers may watch lanes, and so leave the device's thread asleep.
    pub(crate) trusts_pollers: AtomicBool,
    /// Whether a lane has been used since the engine last cleared this.
    pub(crate) has_traffic: AtomicBool,
    /// Whether a poller has spun, or taken a ready lane, since the engine last cleared this.
    pub(crate) has_polled: AtomicBool,
    /// The CQs that are being polled, as far as is known. All that watch lanes are here.
    pub(crate) pollers: Padded<Lock<Vec<Arc<Poller>>>>,
    /// Lanes that peers have opened, and that no QP has taken yet.
    pub(crate) greeted: Lock<Vec<(Arc<Endpoint>, Lane)>>,
}

impl<M: Memory> DataPath<M> {
    pub(crate) fn new(core: Arc<Core<M>>, has_lanes: bool) -> Self {
        Self {
            core,
            qps: Table::default(),
            endpoints: Endpoints::new(has_lanes),
            trusts_pollers: true.into(),
            has_traffic: false.into(),
            has_polled: false.into(),
            pollers: Padded::default(),
            greeted: Lock::default(),
        }
    }

    /// Whether the caller must now have the engine [attend](crate::Engine::attend) and transmit.
    #[inline(always)]
    pub fn needs_engine(&self) -> bool {
        self.core.notices.has_any()
    }

    /// Posts and sends a request on the fast path. False, with nothing changed, if it needs [`post_send`](Self::post_send).
    #[inline(always)]
    pub fn post_send_short(&self, qp: QpHandle, request: &ShortRequest<'_>) -> bool {
        self.qps.try_with(
            qp.0,
            #[inline(always)]
            |pair| match pair.lanes.post_short(&mut pair.roce.verbs, &self.core, request) {
                Posted::No => false,
                Posted::Watched => true,
                Posted::Unwatched => self.end_unwatched_post(pair),
            },
        ) == Some(true)
    }

    #[inline(never)]
    fn end_unwatched_post(&self, pair: &mut QueuePair) -> bool {
        pair.lanes.end_unwatched_post(&pair.roce.verbs);
        self.end_turn(pair);
        true
    }

    /// The same for a receive with one SGE. It leaves nothing to the engine.
    #[inline(always)]
    pub fn post_recv_short(&self, qp: QpHandle, wr_id: u64, sge: &Sge) -> bool {
        self.qps.try_with(
            qp.0,
            #[inline(always)]
            |pair| pair.lanes.is_between_requests() && pair.roce.verbs.post_recv_short(wr_id, sge),
        ) == Some(true)
    }

    /// Posts requests in order, up to the first that is refused, and sends those that a lane takes.
    #[inline(always)]
    pub fn post_send(&self, qp: QpHandle, requests: &[SendWr<'_>]) -> Result<(), PostError> {
        let post = |pair: &mut QueuePair| {
            let (core, qp) = (&*self.core, &mut pair.roce.verbs);
            let outcome = post_each(requests, |request| qp.post_send(core, request));
            if qp.end_posts(core) {
                pair.has_posts = pair.roce.has_turn();
                let qp = &mut pair.roce.verbs;
                if pair.has_posts || pair.lanes.send(qp, core).is_some() {
                    pair.lanes.needs_engine = true;
                }
                pair.lanes.on_posted(qp);
            }
            self.end_turn(pair);
            outcome
        };
        self.qps.with(qp.0, post).unwrap_or_else(|| Err(nothing_posted("QP")))
    }

    /// How many more requests the send queue takes now.
    pub fn send_queue_room(&self, qp: QpHandle) -> Result<u32> {
        self.qps.with(qp.0, |pair| pair.roce.verbs.send_queue_room()).ok_or_else(|| no_such("QP"))
    }

    /// Posts receives in order, up to the first that is refused.
    #[inline(always)]
    pub fn post_recv(&self, qp: QpHandle, requests: &[RecvWr<'_>]) -> Result<(), PostError> {
        let post = |pair: &mut QueuePair| {
            let outcome = post_each(requests, |request| pair.roce.verbs.post_recv(&self.core, request));
            if pair.lanes.awaits_receive() {
                self.resume(pair);
            }
            outcome
        };
        self.qps.with(qp.0, post).unwrap_or_else(|| Err(nothing_posted("QP")))
    }

    /// Posts receives to an SRQ in order, up to the first that is refused.
    pub fn post_srq_recv(&self, srq: SrqHandle, requests: &[RecvWr<'_>]) -> Result<(), PostError> {
        let srqs = &self.core.srqs;
        let posted =
            srqs.with(srq.0, |srq| (post_each(requests, |request| srq.queue.post(request, 0)), srq.waiting.len()));
        let (outcome, waiting) = posted.ok_or_else(|| nothing_posted("SRQ"))?;
        let next = || srqs.with(srq.0, |srq| (srq.queue.len() > 0).then(|| srq.waiting.pop_front()))??;
        for qp in std::iter::from_fn(next).take(waiting) {
            self.qps.with(qp, |pair| {
                pair.roce.verbs.waits_for_srq = false;
                self.resume(pair);
            });
        }
        outcome
    }

    /// Goes on with a request that has been waiting for a receive.
    #[inline(never)]
    fn resume(&self, pair: &mut QueuePair) {
        if pair.roce.verbs.state() != QpState::Error {
            pair.lanes.serve_inbound(&mut pair.roce.verbs, &self.core);
            self.end_turn(pair);
        }
    }

    /// Follows every call on a QP here. Only the fast paths on a watched lane skip it, and leave it to the next review.
    #[inline(always)]
    pub(crate) fn end_turn(&self, pair: &mut QueuePair) {
        if pair.lanes.needs_engine | pair.roce.verbs.was_flushed | !self.has_traffic.load(Relaxed) {
            self.leave_notice(pair);
        }
    }

    #[cold]
    fn leave_notice(&self, pair: &mut QueuePair) {
        self.has_traffic.store(true, Relaxed);
        pair.lanes.needs_engine = false;
        self.core.notices.add_qp(pair.roce.verbs.index());
    }

    /// The name of the device on which the region or window with this key was made.
    pub fn device_of(&self, key: u32) -> Option<Arc<str>> {
        self.core.keys.read().device_of(key)
    }

    /// Counts a poll, and tells whether it need do nothing but read its CQ. This takes no lock.
    #[inline(always)]
    pub fn is_quiet(&self, poller: &Poller) -> bool {
        let polls = poller.polls.load(Relaxed).wrapping_add(1);
        poller.polls.store(polls, Relaxed);
        !(polls.is_multiple_of(POLLS_PER_LOOK) || poller.has_news() || self.endpoints.has_ready())
    }

    /// Serves the lanes that a CQ's pollers watch, and those that are marked ready. True if there were any.
    #[inline(always)]
    pub fn serve(&self, poller: &Arc<Poller>) -> bool {
        let mut has_served = self.serve_watched(poller);
        if self.endpoints.has_ready() {
            self.on_poll();
            has_served |= self.serve_ready(Some(poller)) > 0;
        }
        if has_served {
            // The count keeps its distance to the next look around, which yields by the polls since this one.
            let polls = (poller.polls.load(Relaxed) | (POLLS_PER_LOOK - 1)).wrapping_add(1);
            poller.polls.store(polls, Relaxed);
            poller.polls_at_work.store(polls, Relaxed);
        }
        has_served
    }

    #[inline(always)]
    pub(crate) fn serve_watched(&self, poller: &Poller) -> bool {
        poller.serve_each(
            #[inline(always)]
            |id| {
                // Each fast path is a function of its own, whose values all fit in registers.
                let is_served = id.is_connection(Side::Requester) && self.collect_short(id.qp())
                    || id.is_connection(Side::Responder) && self.execute_short(id.qp());
                if !is_served {
                    self.serve_lane(id);
                }
            },
        )
    }

    #[inline(never)]
    fn collect_short(&self, qp: usize) -> bool {
        self.qps.try_with(
            qp,
            #[inline(always)]
            |pair| pair.lanes.collect_short(&mut pair.roce.verbs),
        ) == Some(true)
    }

    #[inline(never)]
    fn execute_short(&self, qp: usize) -> bool {
        self.qps.try_with(
            qp,
            #[inline(always)]
            |pair| pair.lanes.execute_short(&mut pair.roce.verbs, &self.core),
        ) == Some(true)
    }

    #[inline(never)]
    fn serve_lane(&self, id: LaneId) {
        self.qps.with(id.qp(), |pair| {
            pair.lanes.serve(&mut pair.roce.verbs, &self.core, id);
            self.end_turn(pair);
        });
    }

    /// Serves the lanes that are marked ready, and returns how many.
    #[inline(never)]
    pub(crate) fn serve_ready(&self, by: Option<&Arc<Poller>>) -> u32 {
        let (is_trusted, mut turns) = (self.trusts_pollers.load(Relaxed), 0);
        let in_a_row = if by.is_some() { 1 } else { TURNS_IN_A_ROW };
        if let Some(poller) = by.filter(|poller| is_trusted && !poller.is_listed.load(Relaxed)) {
            self.list(poller);
        }
        for endpoint in self.endpoints.ready() {
            endpoint.take_ready(|lane, owner| {
                turns += 1;
                match owner {
                    Some(id) => _ = self.qps.with(id.qp(), |pair| self.serve_unwatched(pair, id, is_trusted, in_a_row)),
                    None if endpoint.side == Side::Requester => endpoint.on_orphan(),
                    None => self.on_greeting(&endpoint, lane),
                }
            });
        }
        turns
    }

    fn serve_unwatched(&self, pair: &mut QueuePair, id: LaneId, is_trusted: bool, turns: u32) {
        // The lane comes first. Then a review that finds it keeps its pollers on the list.
        if is_trusted && pair.lanes.pollers().any(|poller| poller.is_listed.load(Relaxed)) && pair.lanes.watch(id) {
            pair.lanes.pollers().for_each(|poller| self.list(poller));
        }
        _ = (0..turns).find(|_| !pair.lanes.serve(&mut pair.roce.verbs, &self.core, id));
        self.end_turn(pair);
    }

    fn on_poll(&self) {
        if !self.has_polled.load(Relaxed) {
            self.has_polled.store(true, Relaxed);
        }
    }

    #[cold]
    fn on_greeting(&self, endpoint: &Arc<Endpoint>, lane: Lane) {
        if lane.greeting().is_some() {
            self.greeted.lock().push((endpoint.clone(), lane));
            self.core.notices.add_lanes();
        }
    }

    #[cold]
    fn list(&self, poller: &Arc<Poller>) {
        let mut pollers = self.pollers.0.lock();
        if !poller.is_listed.swap(true, Relaxed) {
            // It passes its first review, which may come at once.
            poller.polls_at_review.store(poller.polls.load(Relaxed).wrapping_sub(STEADY_POLLS), Relaxed);
            pollers.push(poller.clone());
            self.core.notices.add_lanes();
        }
    }

    /// Whether a poll should [await a WRITE](Self::await_write) before it returns completions.
    #[inline(always)]
    pub fn awaits_write(&self, poller: &Poller) -> bool {
        poller.lockstep.is_waiting()
    }

    /// Serves lanes for a moment, until the peer's answer to a WRITE has been placed.
    #[inline(never)]
    pub fn await_write(&self, poller: &Arc<Poller>) {
        for _ in 0..LOCKSTEP_LOOKS {
            if !poller.lockstep.is_waiting() || self.needs_engine() {
                return;
            }
            self.serve(poller);
        }
        poller.lockstep.on_miss();
    }

    /// Whether a poll that has found nothing should [look around](Self::look_around).
    #[inline(always)]
    pub fn is_look_due(&self, poller: &Poller) -> bool {
        poller.polls.load(Relaxed).is_multiple_of(POLLS_PER_LOOK)
    }

    /// Serves the lanes of CQs that nobody polls just now, since what this poller waits for may depend on them. Then it
    /// tells whether the poller, which runs on `cpu`, should give that to a peer that it is waiting for.
    #[cold]
    pub fn look_around(&self, poller: &Arc<Poller>, cpu: impl FnOnce() -> u32) -> bool {
        self.on_poll();
        // The lock is let go for each, as it comes after that of a QP.
        for other in (0..).map_while(|place| self.pollers.0.try_lock()?.get(place).cloned()) {
            let polls = other.polls.load(Relaxed);
            if !Arc::ptr_eq(&other, poller) && other.has_news() && other.polls_at_visit.swap(polls, Relaxed) == polls {
                self.serve_watched(&other);
            }
        }
        let idle = poller.polls.load(Relaxed).wrapping_sub(poller.polls_at_work.load(Relaxed));
        if !idle.is_power_of_two() || idle < YIELD_TO_NEIGHBOUR {
            return false;
        }
        // Lanes are watched only for as long as they have had news of late.
        let is_in_exchange = poller.has_lanes() || poller.polls_at_work.load(Relaxed) != 0 && idle <= YIELD_TO_ANY;
        let (cpu, mut yields) = (cpu(), is_in_exchange && idle >= YIELD_TO_ANY);
        for endpoint in self.endpoints.iter() {
            endpoint.set_cpu(cpu);
            let is_neighbour = endpoint.is_peer_on(cpu);
            yields |= is_in_exchange && is_neighbour
                || endpoint.is_waiting_for_peer() && (is_neighbour || idle >= YIELD_TO_ANY);
        }
        yields
    }
}
