//! The engine's part in lanes: it opens and accepts them, and serves those that no poller does.

use std::sync::Arc;
use std::time::Duration;

use ferroce_provider::QpHandle;
use ferroce_sync::atomic::Ordering::Relaxed;

use super::Engine;
use crate::data_path::{QueuePair, STEADY_POLLS};
use crate::local::{Closed, Endpoint, Endpoints, Lane, Need, Poller, Segment, Side, Sleeper};
use crate::settings::QPN_SPAN;
use crate::verbs::Pending;
use crate::{Memory, Route, Time};

/// How often the pollers are reviewed. A lane that they stop serving waits for two reviews at most.
const REVIEW_PERIOD: Duration = Duration::from_millis(1);

/// How long pollers are not relied on after a CQ is armed, which says that the program may sleep.
const DISTRUST_AFTER_ARMING: Duration = Duration::from_millis(20);

/// The same after they have left a lane waiting: at first, and at most.
const DISTRUST_AFTER_NEGLECT: (Duration, Duration) = (Duration::from_millis(4), Duration::from_secs(1));

/// Relying on pollers for this long was worth it, even if it ends with a lane left waiting.
const TRUST_PAYS: Duration = Duration::from_millis(10);

/// While lanes are being opened and are scarce, idle ones are given up this often. So idle QPs cost no shared memory.
const SWEEP_PERIOD: Duration = Duration::from_millis(5);

/// The other processes of the host, as the engine's caller knows them.
pub trait Peers {
    /// Whether lanes may stand in for packets with this network header.
    fn is_local(&self, route: &Route) -> bool;

    /// Whether such packets would be for this device, and not another of the host.
    fn is_for_us(&self, _route: &Route) -> bool {
        true
    }

    /// Makes a segment for our requests, and offers it to the process whose QP numbers start with `slot`.
    fn offer_segment(&mut self, slot: u8) -> Option<Offered>;
}

/// A segment that has been offered.
pub struct Offered {
    /// Our side of it.
    pub segment: Box<dyn Segment>,
    /// A name for it, which no other segment ever has.
    pub name: u64,
    /// The responder's side, if the process is this one.
    pub own_responder: Option<Box<dyn Segment>>,
}

/// Whether the program's pollers serve the lanes, or the device's thread must.
pub(super) struct Review {
    pub(super) due: Time,
    /// Whether the pollers are relied on just now.
    is_polled: bool,
    /// From when they may be relied on, and for how long they were not after they last left a lane waiting.
    trusted_from: Time,
    distrust: Duration,
    /// Who is woken by a ready lane, and whether a thread of the program has gone to sleep since the last review.
    sleeper: Sleeper,
    has_slept: bool,
    /// From when idle lanes may be looked for again.
    next_sweep: Time,
    /// The pollers under review.
    pub(super) pollers: Vec<Arc<Poller>>,
}

impl Default for Review {
    fn default() -> Self {
        Self {
            due: Time::NEVER,
            is_polled: false,
            trusted_from: Time(0),
            distrust: DISTRUST_AFTER_NEGLECT.0,
            sleeper: Sleeper::Device,
            has_slept: false,
            next_sweep: Time(0),
            pollers: Vec::new(),
        }
    }
}

impl<M: Memory> Engine<M> {
    /// Whether [`attend`](Self::attend) has anything to do.
    #[inline]
    pub fn needs_attention(&self) -> bool {
        [Pending::Qp, Pending::Lanes, Pending::Overrun].into_iter().any(|kind| self.core().notices.has(kind))
    }

    /// Does what the [data path](crate::DataPath) has left to the engine. Incidents, events and packets may follow.
    pub fn attend(&mut self, now: Time, peers: &mut impl Peers) {
        self.scheduler.device.set_time(now);
        self.follow_overruns();
        if self.core().notices.take_lanes() {
            let greeted = std::mem::take(&mut *self.data.greeted.lock());
            greeted.iter().for_each(|(endpoint, lane)| self.accept(endpoint, *lane, peers));
            if !self.data.pollers.0.lock().is_empty() {
                self.review.due = self.review.due.min(now + REVIEW_PERIOD);
                self.review.is_polled = self.data.trusts_pollers.load(Relaxed);
            }
        }
        // Other threads may add QPs all the while.
        for _ in 0..=self.qps.len() {
            let Some(index) = self.core().notices.take_qp() else { break };
            self.attend_to(index, peers);
        }
    }

    fn attend_to(&mut self, index: usize, peers: &mut impl Peers) {
        let (Self { data, scheduler, .. }, mut has_opened) = (&mut *self, false);
        data.qps.with(index, |pair| {
            let device = &mut scheduler.device;
            pair.roce.follow_flush(device);
            let is_batching = std::mem::take(&mut pair.has_posts)
                && pair.roce.verbs.can_send()
                && !pair.roce.ring_doorbell(device)
                && !pair.lanes.awaits_receive();
            while let Some(Need::Lane(destination)) = pair.send(device) {
                let (slot, is_local) = ((destination.0 / QPN_SPAN) as u8, peers.is_local(&destination.1));
                let lane = is_local.then(|| new_lane(&data.endpoints, slot, peers)).flatten();
                has_opened |= lane.is_some();
                if let Some(need) = pair.lanes.open(&pair.roce.verbs, destination, lane) {
                    pair.take_over(need);
                }
            }
            if !is_batching {
                scheduler.schedule(pair);
            }
        });
        self.follow_overruns();
        if has_opened && self.scheduler.device.now >= self.review.next_sweep {
            self.sweep_lanes();
        }
    }

    /// Frees the lanes of crowded segments that have been idle.
    fn sweep_lanes(&mut self) {
        self.review.next_sweep = self.scheduler.device.now + SWEEP_PERIOD;
        for endpoint in self.data.endpoints.iter().filter(|endpoint| endpoint.is_crowded()) {
            for id in endpoint.owners() {
                self.data.qps.try_with(id.qp(), |pair| pair.lanes.leave_if_idle(&pair.roce.verbs));
            }
        }
    }

    fn accept(&mut self, endpoint: &Arc<Endpoint>, lane: Lane, peers: &impl Peers) {
        let Some(greeting) = endpoint.new_greeting(&lane) else { return };
        // A process must not open a lane in the name of another process's QP.
        let greeting = greeting.filter(|greeting| {
            greeting.src_qp / QPN_SPAN == u32::from(endpoint.slot)
                && peers.is_local(&greeting.route)
                && peers.is_for_us(&greeting.route)
        });
        let accepted = greeting.filter(|_| !endpoint.is_abandoned()).and_then(|greeting| {
            self.visit(self.index_of(greeting.dest_qp)?, |QueuePair { roce, lanes, .. }, device| {
                let id = lanes.accept(&mut roce.verbs, &device.core, (endpoint, lane), &greeting)?;
                lanes.serve(&mut roce.verbs, &device.core, id);
                Ok(())
            })
        });
        self.data.has_traffic.store(true, Relaxed);
        if let Err(why) = accepted.unwrap_or(Err(Closed::Unusable)) {
            endpoint.decline(&lane, why);
        }
    }

    /// Takes the responder's side of a segment that the process in `slot` has offered. False if it cannot.
    pub fn add_segment(&mut self, segment: Box<dyn Segment>, slot: u8, name: u64) -> bool {
        self.data.endpoints.add(Arc::new(Endpoint::new(segment, Side::Responder, slot, name)))
    }

    /// Ends a segment whose other side is gone, or will not use it. All that it has left there is dealt with first.
    /// Our own requests go on as packets.
    pub fn abandon_segment(&mut self, now: Time, name: u64, peers: &impl Peers) {
        let data = self.data.clone();
        for endpoint in data.endpoints.iter().filter(|endpoint| endpoint.name == name) {
            self.scheduler.device.set_time(now);
            if endpoint.side == Side::Responder {
                endpoint.lanes_in_use().for_each(|lane| self.accept(&endpoint, lane, peers));
            }
            endpoint.abandon();
            data.endpoints.remove(&endpoint);
            self.close_lanes(&endpoint);
        }
    }

    fn close_lanes(&mut self, endpoint: &Endpoint) {
        for id in endpoint.owners() {
            self.visit(id.qp(), |pair, device| {
                // A poller may have closed it meanwhile, and given its place to another.
                if endpoint.owners().any(|owner| owner == id) {
                    pair.lanes.abandon(&mut pair.roce.verbs, &device.core, id);
                }
            });
        }
    }

    /// Closes the lanes that lead here, as when the port has gone down.
    pub fn close_inbound_lanes(&mut self) {
        let data = self.data.clone();
        data.endpoints
            .iter()
            .filter(|endpoint| endpoint.side == Side::Responder)
            .for_each(|endpoint| self.close_lanes(&endpoint));
    }

    /// Whether any lane could be marked ready.
    pub fn has_segments(&self) -> bool {
        self.data.endpoints.iter().next().is_some()
    }

    /// Whether the program has been seen to poll since the last call.
    pub fn take_poll_activity(&mut self) -> bool {
        self.data.has_polled.load(Relaxed) && self.data.has_polled.swap(false, Relaxed)
    }

    /// Serves the lanes that are marked ready, unless pollers do. True if there were any.
    #[inline]
    pub fn serve_lanes(&mut self) -> bool {
        self.has_ready_lanes() && self.data.serve_ready(None) > 0
    }

    /// Whether [`serve_lanes`](Self::serve_lanes) has anything to do.
    #[inline]
    pub fn has_ready_lanes(&self) -> bool {
        !self.review.is_polled && self.data.endpoints.has_ready()
    }

    /// Serves every lane with news, whoever else might. Then a packet or a control message cannot overtake what is in a lane.
    pub fn catch_up(&mut self) {
        self.review.pollers.clone_from(&self.data.pollers.0.lock());
        self.review.pollers.drain(..).for_each(|poller| _ = self.data.serve_watched(&poller));
        self.data.serve_ready(None);
    }

    /// Whether a lane holds requests of this QP's that its responder could all carry out at once. Once it
    /// `is_too_late`, that process is not waited for again until it has run, or it would hold up each of its QPs.
    pub fn awaits_peer(&self, qp: QpHandle, is_too_late: bool) -> bool {
        let awaits = |pair: &mut QueuePair| {
            pair.lanes.in_flight_to(&pair.roce.verbs).is_some_and(|peer| peer.is_worth_waiting_for(is_too_late))
        };
        self.data.qps.with(qp.0, awaits) == Some(true)
    }

    /// Has the next ready lane ring a doorbell, unless pollers serve them. False if one is ready already.
    pub fn prepare_to_sleep(&self) -> bool {
        self.review.is_polled || self.data.endpoints.prepare_to_sleep(self.review.sleeper)
    }

    /// Stops relying on pollers, since the program may go to sleep. [`prepare_to_sleep`](Self::prepare_to_sleep) follows.
    pub fn expect_sleep(&mut self, now: Time) {
        if self.settings().lanes {
            self.distrust(now, DISTRUST_AFTER_ARMING);
        }
    }

    /// Says whom a ready lane wakes from the next [`prepare_to_sleep`](Self::prepare_to_sleep) on. A thread of the
    /// program could be cancelled, so its turn ends by itself within two reviews.
    pub fn set_sleeper(&mut self, now: Time, sleeper: Sleeper) {
        self.review.sleeper = sleeper;
        if sleeper == Sleeper::Program {
            (self.review.has_slept, self.review.due) = (true, self.review.due.min(now + REVIEW_PERIOD));
        }
    }

    fn distrust(&mut self, now: Time, duration: Duration) {
        self.review.trusted_from = self.review.trusted_from.max(now + duration);
        if self.data.trusts_pollers.swap(false, Relaxed) {
            self.review_pollers(now);
        }
    }

    /// Relieves the pollers that no longer poll steadily, and has all stop watching lanes that have gone quiet.
    pub(super) fn review_pollers(&mut self, now: Time) {
        let (data, review) = (&self.data, &mut self.review);
        let is_trusted = now >= review.trusted_from;
        data.trusts_pollers.store(is_trusted, Relaxed);
        review.pollers.clone_from(&data.pollers.0.lock());
        let (mut is_polled, mut is_neglected) = (false, false);
        for poller in &review.pollers {
            let polls = poller.polls.load(Relaxed);
            let is_steady =
                is_trusted && polls.wrapping_sub(poller.polls_at_review.swap(polls, Relaxed)) >= STEADY_POLLS;
            poller.is_steady.store(is_steady, Relaxed);
            is_polled |= is_steady;
        }
        for poller in review.pollers.drain(..) {
            for id in poller.lanes() {
                // A QP that is locked is being served.
                data.qps.try_with(id.qp(), |pair| {
                    is_neglected |= pair.lanes.review(&mut pair.roce.verbs, &data.core, id, &poller);
                    data.end_turn(pair);
                });
            }
        }
        is_neglected |= review.is_polled && !is_polled && data.endpoints.has_ready();

        let mut pollers = data.pollers.0.lock();
        pollers.retain(|poller| {
            let stays = poller.is_steady.load(Relaxed) || poller.has_lanes();
            poller.is_listed.store(stays, Relaxed);
            stays
        });
        if !std::mem::take(&mut review.has_slept) {
            review.sleeper = Sleeper::Device;
        }
        review.due = match (pollers.is_empty() && review.sleeper == Sleeper::Device, is_trusted) {
            (false, _) => now + REVIEW_PERIOD,
            (true, false) => review.trusted_from,
            (true, true) => Time::NEVER,
        };
        review.is_polled = is_polled;
        drop(pollers);

        // Some programs poll until they must be served, and then watch their memory.
        if is_neglected && is_trusted {
            let (least, most) = DISTRUST_AFTER_NEGLECT;
            let distrust = if now - review.trusted_from >= TRUST_PAYS { least } else { most.min(review.distrust * 2) };
            review.distrust = distrust;
            self.distrust(now, distrust);
        }
    }

    /// Whether a lane has been used since this was last [cleared](Self::clear_lane_traffic).
    #[inline]
    pub fn has_lane_traffic(&self) -> bool {
        self.data.has_traffic.load(Relaxed)
    }

    /// Has the next use of a lane leave a notice.
    pub fn clear_lane_traffic(&mut self) {
        self.data.has_traffic.store(false, Relaxed);
    }
}

/// A free lane to the process in `slot`, in a new segment if need be.
fn new_lane(endpoints: &Endpoints, slot: u8, peers: &mut impl Peers) -> Option<(Arc<Endpoint>, Lane)> {
    let with_lane = |endpoint: Arc<Endpoint>| endpoint.new_lane().map(|lane| (endpoint, lane));
    let mut known = endpoints.iter().filter(|endpoint| (endpoint.side, endpoint.slot) == (Side::Requester, slot));
    known.find_map(with_lane).or_else(|| {
        let Offered { segment, name, own_responder } = endpoints.has_room().then(|| peers.offer_segment(slot))??;
        if let Some(responder) = own_responder {
            endpoints.add(Arc::new(Endpoint::new(responder, Side::Responder, slot, name)));
        }
        let endpoint = Arc::new(Endpoint::new(segment, Side::Requester, slot, name));
        endpoints.add(endpoint.clone()).then(|| with_lane(endpoint))?
    })
}
