//! The engine: the objects of a device, and how packets and time reach its QPs.
//!
//! Its verbs match the [`Provider`](ferroce_provider::Provider) methods of their names, errno included.

mod cq;
mod datagram;
mod explain;
mod inspect;
mod lanes;
mod memory;
mod qp;
mod scheduler;
mod srq;
mod status;
mod survey;
mod timers;

use std::net::IpAddr;
use std::sync::Arc;

use ferroce_provider::{Counters, Mtu, QpState};
use ferroce_sync::atomic::Ordering::Relaxed;
use ferroce_transport::Hop;
use ferroce_wire::{MULTICAST_QPN, Packet};
use rand::rngs::StdRng;
use rand::{RngCore, SeedableRng};
use rustc_hash::FxHashMap;
use slab::Slab;

use self::cq::Cq;
use self::lanes::Review;
pub use self::lanes::{Offered, Peers};
use self::scheduler::Scheduler;
pub use self::status::CqStatus;
pub use self::survey::{Prospect, Starved, Unpolled};
use crate::data_path::{DataPath, QueuePair};
use crate::verbs::{self, Core, Event, Pending};
use crate::{Delivery, Link, Memory, Origin, Route, Settings, Time, roce};

/// One RDMA device. The [crate's page](crate) says how to drive it.
pub struct Engine<M> {
    data: Arc<DataPath<M>>,
    scheduler: Scheduler<M>,
    review: Review,
    /// The places that are taken in the tables of QPs and SRQs.
    qps: Slab<()>,
    srqs: Slab<()>,
    by_qp_num: FxHashMap<u32, u32>,
    cqs: Slab<Cq>,
    /// How many objects each protection domain holds.
    pds: Slab<usize>,
    groups: FxHashMap<IpAddr, Vec<usize>>,
    /// Whether requests filled the link before the replies last time.
    replies_first: bool,
    random: StdRng,
    /// Counts up from a random start, so that a successor in our slot seldom has our QP numbers.
    next_serial: u64,
    regions: u32,
    windows: u32,
    /// The counts of destroyed QPs, and of packets for none.
    counters: Counters,
}

impl<M: Memory> Engine<M> {
    /// A device with no objects yet.
    pub fn new(settings: Settings, memory: M) -> Self {
        let (mut random, core) = (StdRng::from_seed(settings.seed), Arc::new(Core::new(&settings, memory)));
        Self {
            data: Arc::new(DataPath::new(core.clone(), settings.lanes)),
            scheduler: Scheduler::new(roce::Device::new(core, settings)),
            review: Review::default(),
            qps: Slab::new(),
            srqs: Slab::new(),
            by_qp_num: FxHashMap::default(),
            cqs: Slab::new(),
            pds: Slab::new(),
            groups: FxHashMap::default(),
            replies_first: false,
            next_serial: random.next_u32().into(),
            random,
            regions: 0,
            windows: 0,
            counters: Counters::default(),
        }
    }

    /// The way to post and poll without the engine.
    pub fn data_path(&self) -> &Arc<DataPath<M>> {
        &self.data
    }

    #[inline]
    fn core(&self) -> &Core<M> {
        &self.scheduler.device.core
    }

    fn settings(&self) -> &Settings {
        &self.scheduler.device.settings
    }

    /// Follows a change of the port's active MTU.
    pub fn set_port_mtu(&mut self, mtu: Mtu) {
        self.core().port_mtu.store(mtu.bytes(), Relaxed);
    }

    /// Does something to a QP, and then puts it in line for whatever it needs.
    #[inline(always)]
    fn visit<R>(&mut self, index: usize, call: impl FnOnce(&mut QueuePair, &mut roce::Device<M>) -> R) -> Option<R> {
        let scheduler = &mut self.scheduler;
        let outcome = self.data.qps.with(index, |pair| {
            pair.roce.follow_flush(&mut scheduler.device);
            let outcome = call(pair, &mut scheduler.device);
            scheduler.schedule(pair);
            outcome
        });
        self.follow_overruns();
        outcome
    }

    /// Looks at a QP.
    fn look<R>(&self, index: usize, call: impl FnOnce(&mut verbs::Qp) -> R) -> Option<R> {
        self.data.qps.with(index, |pair| call(&mut pair.roce.verbs))
    }

    /// Something of each QP that has any.
    fn look_at_all<R>(&self, call: impl Fn(&verbs::Qp) -> Option<R>) -> impl Iterator<Item = R> {
        self.qps.iter().filter_map(move |(index, ())| self.look(index, |qp| call(qp))?)
    }

    #[inline(always)]
    fn follow_overruns(&mut self) {
        if self.core().notices.has(Pending::Overrun) {
            self.fail_overrun_qps();
        }
    }

    #[cold]
    fn fail_overrun_qps(&mut self) {
        while let Some(cq) = self.core().notices.take_overrun() {
            let Some(Cq { ring, .. }) = self.cqs.get(cq) else { continue };
            for (index, ()) in &self.qps {
                self.data.qps.with(index, |pair| {
                    let qp = &mut pair.roce.verbs;
                    if qp.completes_on(cq) && !matches!(qp.state(), QpState::Reset | QpState::Error) {
                        qp.fail_for_overrun(&self.data.core, ring);
                        self.scheduler.schedule(pair);
                    }
                });
            }
        }
    }

    /// Takes a packet whose ICRC is right. What it calls for is sent by the next
    /// [`poll_transmit`](Self::poll_transmit), so that one ACK answers a whole batch.
    pub fn handle_packet(&mut self, now: Time, route: &Route, packet: &Packet<'_>) {
        self.handle_packet_with_telemetry(now, route, packet, &[]);
    }

    /// The same, with the records that switches have added to the packet on its way.
    pub fn handle_packet_with_telemetry(&mut self, now: Time, route: &Route, packet: &Packet<'_>, hops: &[Hop]) {
        self.scheduler.device.set_time(now);
        let mut members = 0;
        if route.destination.is_multicast() {
            let addressed = packet.headers.dest_qp == MULTICAST_QPN;
            while addressed && let Some(&qp) = self.groups.get(&route.destination).and_then(|qps| qps.get(members)) {
                self.deliver(qp, route, packet, hops);
                members += 1;
            }
        } else if let Some(qp) = self.index_of(packet.headers.dest_qp) {
            return self.deliver(qp, route, packet, hops);
        }
        if members == 0 {
            self.counters.rcvd_pkts += 1;
            self.counters.dropped_pkts += 1;
        }
    }

    #[inline]
    fn deliver(&mut self, qp: usize, route: &Route, packet: &Packet<'_>, hops: &[Hop]) {
        self.visit(qp, |pair, device| pair.roce.handle_packet(device, route, packet, hops));
    }

    /// When to call [`handle_timeout`](Self::handle_timeout). It may turn out to have nothing to do.
    #[inline]
    pub fn poll_timeout(&self) -> Time {
        self.scheduler.timers.earliest().min(self.review.due).min(self.scheduler.device.grantor.deadline)
    }

    /// Runs the timers that are due, and tells whether a peer failed to answer in time.
    pub fn handle_timeout(&mut self, now: Time) -> bool {
        self.scheduler.device.set_time(now);
        let mut unanswered = false;
        while let Some(index) = self.scheduler.timers.pop_due(now) {
            self.visit(index, |QueuePair { roce, lanes, .. }, device| {
                let timeouts = roce.verbs.counters.timeouts();
                roce.handle_timeout(device);
                unanswered |= roce.verbs.counters.timeouts() > timeouts;
                if lanes.deadline() <= now {
                    lanes.serve_inbound(&mut roce.verbs, &device.core);
                }
            });
        }
        while let Some(grant) = self.scheduler.device.grantor.poll(now) {
            if self.qps.contains(grant.sender) {
                self.visit(grant.sender, |pair, _| pair.roce.grant(grant.bytes));
            }
        }
        if self.review.due <= now {
            self.review_pollers(now);
        }
        unanswered
    }

    /// Whether [`poll_transmit`](Self::poll_transmit) has anything to do.
    #[inline]
    pub fn wants_to_transmit(&self) -> bool {
        !self.scheduler.unpaced.is_empty() || self.scheduler.device.paths.has_turn()
    }

    /// Gives `link` packets until it is full, or nothing more may be sent yet.
    pub fn poll_transmit(&mut self, now: Time, link: &mut impl Link) {
        while self.poll_transmit_turn(now, link) {}
    }

    /// Gives `link` one QP's turn of requests and one of replies, and tells whether to go on.
    ///
    /// If the link has room for only one of them, they take it in turn.
    #[inline]
    pub fn poll_transmit_turn(&mut self, now: Time, link: &mut impl Link) -> bool {
        self.scheduler.device.set_time(now);
        // A link that has no room for either, as under a rate limit, must not change whose turn it is.
        if !self.scheduler.unpaced.is_empty() && !link.has_room() {
            return false;
        }
        if !std::mem::take(&mut self.replies_first)
            && let Some(turn) = self.scheduler.device.paths.next_turn()
        {
            self.visit(turn.qp, |pair, device| pair.roce.take_paced_turn(device, link, &turn));
        }
        if !self.scheduler.unpaced.is_empty() {
            self.replies_first = !link.has_room();
            self.poll_replies(now, link);
        }
        self.wants_to_transmit() && link.has_room()
    }

    /// Gives `link` one QP's turn of what no window holds back, and tells whether any was waiting: CNPs, ACKs,
    /// responses, selective retransmissions and unreliable requests. A lane's NAK leaves here too.
    #[inline]
    pub fn poll_replies(&mut self, now: Time, link: &mut impl Link) -> bool {
        self.scheduler.device.set_time(now);
        let Some(index) = self.scheduler.unpaced.pop() else { return false };
        self.visit(index, |pair, device| {
            pair.lanes.send_refusal(&mut pair.roce.verbs);
            pair.roce.take_unpaced_turn(device, link);
        });
        true
    }

    /// Whether [`poll_event`](Self::poll_event) has one.
    #[inline]
    pub fn has_event(&self) -> bool {
        self.core().notices.has(Pending::Event)
    }

    /// The next event, oldest first.
    #[inline]
    pub fn poll_event(&mut self) -> Option<Event> {
        self.core().notices.take_event()
    }

    /// The device's counts, those of destroyed QPs included.
    pub fn counters(&self) -> Counters {
        let mut total = self.counters;
        self.look_at_all(|qp| Some(qp.counters.all())).for_each(|counters| total += counters);
        total
    }

    /// What has become of the packets from `origin`, up to `psn`.
    pub fn delivery(&self, origin: Origin, psn: u32) -> Delivery {
        let ask = |index| self.data.qps.with(index, |pair| pair.roce.delivery(&self.scheduler.device, origin, psn));
        self.index_of(origin.qp_num).and_then(ask).unwrap_or(Delivery::Unknowable)
    }

    /// Sends every ACK that is pending, as before the process ends.
    pub fn flush_acks(&mut self, link: &mut impl Link) {
        for (index, ()) in &self.qps {
            self.data.qps.with(index, |pair| pair.roce.flush_ack(link));
        }
    }
}
