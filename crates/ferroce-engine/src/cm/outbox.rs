//! Sends messages no faster than a peer's socket takes them, and repeats requests.
//!
//! A stock socket buffer holds some 160 MADs. So only a window of requests to one address goes
//! unanswered, and answers, which nothing acknowledges, leave in small bursts.

use std::collections::{BTreeMap, BTreeSet, LinkedList, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use ferroce_wire::cm::{self as wire, MAD_LEN, Mad};
use ferroce_wire::{Headers, Opcode};

use super::timing::Backoff;
use crate::{Link, Payload, Route, Time, check_memory};

const WINDOW: usize = 32;
const BURST: usize = 32;
const BURST_INTERVAL: Duration = Duration::from_millis(1);

/// Why an answer is sent. Each cause has room of its own, so that a flood of one displaces no other.
#[derive(Clone, Copy)]
pub(super) enum Cause {
    /// A connection has moved on.
    Progress,
    /// A connection's peer has asked again.
    Repeat,
    /// A message belongs to no connection.
    Stray,
}

impl Cause {
    /// How many answers may wait for one address, and for all. More are dropped; their requests will be repeated.
    const fn limits(self) -> (usize, usize) {
        match self {
            Self::Progress => (16_384, 32_768),
            Self::Repeat => (1024, 8192),
            Self::Stray => (256, 4096),
        }
    }
}

/// How many answers wait, by [`Cause`].
type Counts = [usize; 3];

struct Datagram {
    route: Route,
    bytes: [u8; MAD_LEN],
}

impl Datagram {
    fn send(&self, psn: &mut u32, link: &mut impl Link) {
        let mut headers = Headers::new(Opcode::UD_SEND_ONLY, wire::QP, *psn);
        (headers.qkey, headers.src_qp) = (wire::QKEY, wire::QP);
        *psn = psn.wrapping_add(1);
        // Only the program's memory can fault.
        let _ = link.send(&self.route, &headers, Payload::Bytes(&self.bytes));
    }
}

struct Request {
    datagram: Datagram,
    backoff: Backoff,
    /// When it is next repeated; `None` while it waits for the window.
    repeat_at: Option<Time>,
}

/// The traffic to one address. Requests are named by their connection's ID.
///
/// What can be long is a list, which grows in steps that are small enough for the [reserve](super::reserve).
#[derive(Default)]
struct Peer {
    answers: LinkedList<(Cause, Datagram)>,
    answer_counts: Counts,
    burst: usize,
    burst_ends: Time,
    /// New requests and repeats. They take turns, so that neither starves the other.
    waiting: [LinkedList<u32>; 2],
    /// Requests that may still lie in the peer's socket, with the time when we assume otherwise.
    in_flight: VecDeque<(Time, u32)>,
    repeat_is_next: bool,
}

impl Peer {
    fn next_request(&mut self) -> Option<u32> {
        let first = usize::from(self.repeat_is_next);
        self.repeat_is_next ^= true;
        self.waiting[first].pop_front().or_else(|| self.waiting[1 - first].pop_front())
    }

    /// When a limit lifts. Without one, the peer can be forgotten.
    fn deadline(&self) -> Option<Time> {
        let burst_ends = (self.burst > 0).then_some(self.burst_ends);
        burst_ends.into_iter().chain(self.in_flight.front().map(|&(time, _)| time)).min()
    }
}

#[derive(Default)]
pub(super) struct Outbox {
    requests: BTreeMap<u32, Box<Request>>,
    repeats: BTreeSet<(Time, u32)>,
    peers: BTreeMap<IpAddr, Peer>,
    answer_counts: Counts,
    /// Whether anything has changed since all was sent that could be.
    changed: bool,
    peers_deadline: Option<Time>,
    unpaced: bool,
    psn: u32,
}

impl Outbox {
    /// Sends a message once.
    pub(super) fn answer(&mut self, cause: Cause, (route, mad): (Route, Mad)) {
        let (for_one, for_all) = cause.limits();
        let waiting = self.peers.get(&route.destination).map_or(0, |peer| peer.answer_counts[cause as usize]);
        let is_full = waiting >= for_one || self.answer_counts[cause as usize] >= for_all;
        let must_find_memory = match cause {
            Cause::Progress => false,
            Cause::Repeat => self.answer_counts[cause as usize] >= BURST,
            Cause::Stray => true,
        };
        // The last of the memory is left to the connections that exist.
        if is_full || must_find_memory && check_memory(0).is_err() {
            return;
        }
        let peer = self.peer(route.destination);
        peer.answers.push_back((cause, Datagram { route, bytes: mad.emit() }));
        peer.answer_counts[cause as usize] += 1;
        self.answer_counts[cause as usize] += 1;
    }

    /// Sends a message until it is cancelled, in place of the connection's earlier one.
    pub(super) fn request(&mut self, id: u32, (route, mad): (Route, Mad), backoff: Backoff) {
        self.cancel(id);
        let datagram = Datagram { route, bytes: mad.emit() };
        self.requests.insert(id, Box::new(Request { datagram, backoff, repeat_at: None }));
        self.peer(route.destination).waiting[0].push_back(id);
    }

    /// Notes that the peer has read a request. It is still repeated, since the answer may be lost.
    pub(super) fn acknowledge(&mut self, id: u32) {
        if let Some(request) = self.requests.get(&id) {
            let destination = request.datagram.route.destination;
            self.peer(destination).in_flight.retain(|&(_, other)| other != id);
        }
    }

    pub(super) fn cancel(&mut self, id: u32) {
        self.acknowledge(id);
        if let Some(time) = self.requests.remove(&id).and_then(|request| request.repeat_at) {
            self.repeats.remove(&(time, id));
        }
    }

    /// Lets everything go at once, for a process that is about to end.
    pub(super) fn stop_pacing(&mut self) {
        (self.unpaced, self.changed) = (true, true);
    }

    #[inline]
    pub(super) fn next_deadline(&self) -> Time {
        let repeat = self.repeats.first().map_or(Time::NEVER, |&(time, _)| time);
        repeat.min(self.peers_deadline.unwrap_or(Time::NEVER))
    }

    pub(super) fn handle_timeout(&mut self, now: Time) {
        self.changed |= self.peers_deadline.take_if(|deadline| *deadline <= now).is_some();
    }

    /// Queues one request that is due to be repeated, and tells whether there was one.
    pub(super) fn repeat_next(&mut self, now: Time) -> bool {
        let Some(&(time, id)) = self.repeats.first().filter(|&&(time, _)| time <= now) else { return false };
        self.repeats.remove(&(time, id));
        if let Some(request) = self.requests.get_mut(&id) {
            request.repeat_at = None;
            let destination = request.datagram.route.destination;
            self.peer(destination).waiting[1].push_back(id);
        }
        true
    }

    #[inline]
    pub(super) fn has_changed(&self) -> bool {
        self.changed
    }

    pub(super) fn is_empty(&self) -> bool {
        self.requests.is_empty() && self.repeats.is_empty() && self.peers.is_empty()
    }

    fn peer(&mut self, address: IpAddr) -> &mut Peer {
        self.changed = true;
        self.peers.entry(address).or_default()
    }

    pub(super) fn transmit(&mut self, now: Time, link: &mut impl Link) {
        let (burst, window) = if self.unpaced { (usize::MAX, usize::MAX) } else { (BURST, WINDOW) };
        self.peers.retain(|_, peer| {
            peer.in_flight.retain(|&(until, _)| until > now);
            if peer.burst_ends <= now {
                (peer.burst, peer.burst_ends) = (0, now + BURST_INTERVAL);
            }
            while peer.burst < burst && link.has_room() {
                let Some((cause, answer)) = peer.answers.pop_front() else { break };
                answer.send(&mut self.psn, link);
                peer.burst += 1;
                peer.answer_counts[cause as usize] -= 1;
                self.answer_counts[cause as usize] -= 1;
            }
            // The answers of connections go first, or a DREQ could overtake its connection's RTU.
            let only_strays_wait = peer.answers.len() == peer.answer_counts[Cause::Stray as usize];
            while only_strays_wait && peer.in_flight.len() < window && link.has_room() {
                let Some(id) = peer.next_request() else { break };
                let Some(request) = self.requests.get_mut(&id).filter(|request| request.repeat_at.is_none()) else {
                    continue;
                };
                request.datagram.send(&mut self.psn, link);
                let backoff = &mut request.backoff;
                peer.in_flight.push_back((now + backoff.in_flight, id));
                self.repeats.insert((*request.repeat_at.insert(now + backoff.interval), id));
                backoff.interval = backoff.max_interval.min(2 * backoff.interval);
            }
            peer.deadline().is_some() || !link.has_room()
        });
        self.changed = !link.has_room();
        // A link that is full now need not tell when it has room again.
        let retry = self.changed.then(|| now + BURST_INTERVAL).filter(|_| !self.peers.is_empty());
        self.peers_deadline = self.peers.values().filter_map(Peer::deadline).chain(retry).min();
    }
}
