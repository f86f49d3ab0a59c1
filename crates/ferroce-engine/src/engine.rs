//! The engine, and how packets and time reach its QPs.

use std::collections::VecDeque;
use std::net::IpAddr;

use ferroce_provider::{AsyncEvent, Counters, EventKind, Mtu, QpState, WorkCompletion};
use ferroce_transport::{Feedback, Hop, MAX_HELD};
use ferroce_wire::extension::Offer;
use ferroce_wire::{MULTICAST_QPN, Packet};
use rand::rngs::StdRng;
use rand::{RngCore, SeedableRng};
use rustc_hash::FxHashMap;
use slab::Slab;

use crate::cq::{Cq, Pushed};
use crate::flow::Flow;
use crate::incident::Incidents;
use crate::keys::Keys;
use crate::qp::{Qp, Spares};
use crate::queue::Srq;
use crate::timers::TimerHeap;
use crate::{Link, Memory, Route, Settings, Time};

/// Something for the program to hear of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// An armed CQ, named by its `context`, has a completion.
    Notify(u64),
    /// An asynchronous event.
    Async(AsyncEvent),
}

pub(crate) struct AddressHandle {
    pub(crate) pd: usize,
    pub(crate) route: Route,
}

/// All of the device that is not a QP; what a QP works with.
pub(crate) struct Device<M> {
    pub(crate) now: Time,
    pub(crate) settings: Settings,
    pub(crate) memory: M,
    pub(crate) keys: Keys,
    pub(crate) cqs: Slab<Cq>,
    pub(crate) srqs: Slab<Srq>,
    pub(crate) ahs: Slab<AddressHandle>,
    pub(crate) flow: Flow,
    pub(crate) events: VecDeque<Event>,
    /// What the chosen transport asks for; the part of it that a peer must agree to; how far beyond a gap it holds.
    pub(crate) feedback: Feedback,
    pub(crate) offer: Offer,
    pub(crate) hold: u32,
    pub(crate) spares: Spares,
    /// What has come in for QPs that report telemetry.
    pub(crate) bytes_in: u64,
    pub(crate) incidents: Incidents,
    pub(crate) holds_acks_for_replies: bool,
    /// CQs that refused a completion, whose QPs have yet to fail.
    overrun: Vec<usize>,
}

impl<M> Device<M> {
    pub(crate) fn raise(&mut self, kind: EventKind, context: u64) {
        self.events.push_back(Event::Async(AsyncEvent::new(kind, context)));
    }

    /// Queues a completion, and returns its place in the CQ's history.
    #[inline]
    pub(crate) fn complete(&mut self, index: usize, completion: WorkCompletion, solicited: bool) -> u64 {
        let cq = &mut self.cqs[index];
        let (pushed, context) = (cq.push(completion, solicited, self.now), cq.context);
        match pushed {
            Pushed::Quietly => {}
            Pushed::Notify => self.events.push_back(Event::Notify(context)),
            Pushed::Overrun { first } => {
                if first {
                    self.raise(EventKind::CqError, context);
                }
                if !self.overrun.contains(&index) {
                    self.overrun.push(index);
                }
            }
        }
        self.cqs[index].produced()
    }
}

/// One RDMA device's transport. The [crate's page](crate) says how to drive it.
pub struct Engine<M> {
    pub(crate) device: Device<M>,
    pub(crate) qps: Slab<Box<Qp>>,
    pub(crate) by_qp_num: FxHashMap<u32, usize>,
    /// How many objects each protection domain holds.
    pub(crate) pds: Slab<usize>,
    pub(crate) groups: FxHashMap<IpAddr, Vec<usize>>,
    /// QPs with packets that no window holds back: replies, and unreliable requests.
    pub(crate) unpaced: VecDeque<usize>,
    /// Whether requests filled the link before them last time.
    unpaced_first: bool,
    pub(crate) timers: TimerHeap,
    pub(crate) random: StdRng,
    /// Counts up from a random start, so that a successor in our slot seldom has our QP numbers.
    pub(crate) next_serial: u64,
    pub(crate) regions: u32,
    pub(crate) windows: u32,
    /// The counts of destroyed QPs, and of packets for none.
    pub(crate) counters: Counters,
}

impl<M: Memory> Engine<M> {
    /// A device with no objects yet.
    pub fn new(settings: Settings, memory: M) -> Self {
        let mut random = StdRng::from_seed(settings.seed);
        let feedback = settings.transport.feedback();
        let hold = settings.transport.loss_recovery().map_or(0, |scheme| scheme.hold().min(MAX_HELD));
        let mut offer = Offer::empty();
        offer.set(Offer::HELD, hold > 0);
        offer.set(Offer::MARKS, feedback.marks);
        offer.set(Offer::TELEMETRY, feedback.telemetry);
        Self {
            device: Device {
                now: Time::default(),
                flow: Flow::new(&settings),
                settings,
                memory,
                keys: Keys::default(),
                cqs: Slab::new(),
                srqs: Slab::new(),
                ahs: Slab::new(),
                events: VecDeque::with_capacity(16),
                feedback,
                offer,
                hold,
                spares: Spares::default(),
                bytes_in: 0,
                incidents: Incidents::default(),
                holds_acks_for_replies: true,
                overrun: Vec::new(),
            },
            qps: Slab::new(),
            by_qp_num: FxHashMap::default(),
            pds: Slab::new(),
            groups: FxHashMap::default(),
            unpaced: VecDeque::new(),
            unpaced_first: false,
            timers: TimerHeap::default(),
            next_serial: random.next_u32().into(),
            random,
            regions: 0,
            windows: 0,
            counters: Counters::default(),
        }
    }

    /// Follows a change of the port's active MTU.
    pub fn set_port_mtu(&mut self, mtu: Mtu) {
        self.device.settings.port_mtu = mtu;
    }

    /// Whether the ACKs of the packets that come next may wait for the program's reply, as at first.
    #[inline]
    pub fn hold_acks_for_replies(&mut self, holds: bool) {
        self.device.holds_acks_for_replies = holds;
    }

    /// Takes a packet whose ICRC is right. What it calls for is sent by the next
    /// [`poll_transmit`](Self::poll_transmit), so that one ACK answers a whole batch.
    pub fn handle_packet(&mut self, now: Time, route: &Route, packet: &Packet<'_>) {
        self.handle_packet_with_telemetry(now, route, packet, &[]);
    }

    /// The same, with the records that switches have added to the packet on its way.
    pub fn handle_packet_with_telemetry(&mut self, now: Time, route: &Route, packet: &Packet<'_>, hops: &[Hop]) {
        self.device.now = now;
        let mut members = 0;
        if route.destination.is_multicast() {
            let addressed = packet.headers.dest_qp == MULTICAST_QPN;
            while addressed && let Some(&qp) = self.groups.get(&route.destination).and_then(|qps| qps.get(members)) {
                self.deliver(qp, route, packet, hops);
                members += 1;
            }
        } else if let Some(&qp) = self.by_qp_num.get(&packet.headers.dest_qp) {
            return self.deliver(qp, route, packet, hops);
        }
        if members == 0 {
            self.counters.rcvd_pkts += 1;
            self.counters.dropped_pkts += 1;
        }
    }

    #[inline]
    fn deliver(&mut self, qp: usize, route: &Route, packet: &Packet<'_>, hops: &[Hop]) {
        self.qps[qp].handle_packet(&mut self.device, route, packet, hops);
        self.schedule(qp);
    }

    /// When to call [`handle_timeout`](Self::handle_timeout). It may turn out to have nothing to do.
    #[inline]
    pub fn poll_timeout(&self) -> Time {
        self.timers.earliest()
    }

    /// Runs the timers that are due, and tells whether a peer failed to answer in time.
    pub fn handle_timeout(&mut self, now: Time) -> bool {
        self.device.now = now;
        let mut unanswered = false;
        while let Some(index) = self.timers.pop_due(now) {
            if let Some(qp) = self.qps.get_mut(index) {
                let timeouts = qp.counters.local_ack_timeout_err;
                qp.handle_timeout(&mut self.device);
                unanswered |= qp.counters.local_ack_timeout_err > timeouts;
                self.schedule(index);
            }
        }
        unanswered
    }

    /// Whether [`poll_transmit`](Self::poll_transmit) has anything to do.
    #[inline]
    pub fn wants_to_transmit(&self) -> bool {
        !self.unpaced.is_empty() || self.device.flow.has_turn()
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
        self.device.now = now;
        if !std::mem::take(&mut self.unpaced_first) {
            self.poll_requests(link);
        }
        if !self.unpaced.is_empty() {
            self.unpaced_first = !link.has_room();
            self.poll_replies(now, link);
        }
        self.wants_to_transmit() && link.has_room()
    }

    /// Gives `link` one reliable QP's turn of requests, if any is waiting.
    #[inline]
    fn poll_requests(&mut self, link: &mut impl Link) {
        let Some((index, allowance)) = self.device.flow.next_turn() else { return };
        self.qps[index].take_paced_turn(&mut self.device, link, allowance);
        self.schedule(index);
    }

    /// Gives `link` one QP's turn of what no window holds back, and tells whether any was waiting: CNPs, ACKs,
    /// responses, selective retransmissions and unreliable requests.
    #[inline]
    pub fn poll_replies(&mut self, now: Time, link: &mut impl Link) -> bool {
        self.device.now = now;
        let Some(index) = self.unpaced.pop_front() else { return false };
        self.qps[index].take_unpaced_turn(&mut self.device, link);
        self.schedule(index);
        true
    }

    /// Whether [`poll_event`](Self::poll_event) has one.
    #[inline]
    pub fn has_event(&self) -> bool {
        !self.device.events.is_empty()
    }

    /// The next event, oldest first.
    #[inline]
    pub fn poll_event(&mut self) -> Option<Event> {
        self.device.events.pop_front()
    }

    /// The device's counts, those of destroyed QPs included.
    pub fn counters(&self) -> Counters {
        let mut total = self.counters;
        self.qps.iter().for_each(|(_, qp)| total += qp.counters);
        total
    }

    /// Sends every ACK that is owed, as before the process ends.
    pub fn settle_acks(&mut self, link: &mut impl Link) {
        self.qps.iter_mut().for_each(|(_, qp)| qp.send_owed_ack(link));
    }

    /// Puts a QP in line for whatever it now needs. Ends everything that is done to a QP.
    #[inline(always)]
    pub(crate) fn schedule(&mut self, index: usize) {
        let qp = &mut self.qps[index];
        if qp.claim_unpaced_turn() {
            self.unpaced.push_back(index);
        }
        if let Some(path) = qp.claim_paced_turn() {
            self.device.flow.enqueue(path, index);
        }
        self.timers.wake_by(index, qp.timers.earliest());
        if !self.device.overrun.is_empty() {
            self.fail_overrun_qps();
        }
    }

    #[cold]
    fn fail_overrun_qps(&mut self) {
        while let Some(cq) = self.device.overrun.pop() {
            for (_, qp) in &mut self.qps {
                if qp.completes_on(cq) && !matches!(qp.state, QpState::Reset | QpState::Error) {
                    qp.fail_for_overrun(&mut self.device, cq);
                }
            }
        }
    }
}
