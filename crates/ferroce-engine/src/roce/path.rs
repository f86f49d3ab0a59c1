//! Flow control: how much is in flight towards each peer, and whose turn it is.
//!
//! RoCE expects a lossless network, but our peer is a socket buffer. So all reliable QPs towards
//! one process share one window, a [`Path`], and take turns at it. Those that get no answer wait in a line of their
//! own, and send one packet a turn, so that they cannot hold the window against the rest.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use ferroce_provider::Result;
use rustc_hash::FxHashMap;
use slab::Slab;

use super::batching::BatchHistory;
use crate::allocation::{make_room_in, no_memory};
use crate::settings::QPN_SPAN;
use crate::{Settings, Time};

/// What a packet takes in a socket buffer beyond its payload.
const PACKET_OVERHEAD: u32 = 1024;

/// The most that a QP sends in one turn: a 64 KiB message at Ethernet's usual MTU.
pub(crate) const TURN: u32 = 64 * cost(1024);

/// What losses leave of a window: a 64 KiB message at the largest MTU.
const LEAST_WINDOW: u32 = 16 * cost(4096);

/// How long after a loss a silent peer is suspected of another, not of being slow.
const LOSS_MEMORY: Duration = Duration::from_secs(1);

/// What the wait before a probe allows beyond the round trips seen: an ACK may be held for 50 µs.
const PROBE_SLACK: Duration = Duration::from_micros(60);

/// The wait before a tail probe while no round trip has been measured.
const FIRST_TAIL_PROBE: Duration = Duration::from_millis(2);

/// A packet's share of a window.
#[inline]
pub(crate) const fn cost(payload: u32) -> u32 {
    payload + PACKET_OVERHEAD
}

/// A peer process: its address, and the bits that its QP numbers share.
type Destination = (IpAddr, u32);

/// Which of a path's lines a QP waits in, and is charged to.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Standing {
    #[default]
    Answered,
    /// Its peer has not answered, or may well not.
    Silent,
}

#[derive(Default)]
struct Line {
    in_flight: u32,
    /// The QPs that have something to send, in turn.
    waiting: VecDeque<u32>,
    /// Whether it stands in [`Paths::open`].
    listed: bool,
}

/// A QP's permission to send.
pub(crate) struct Turn {
    pub(crate) qp: usize,
    pub(crate) allowance: u32,
    pub(crate) standing: Standing,
}

struct Path {
    destination: Destination,
    users: usize,
    window: u32,
    max_turn: u32,
    /// By [`Standing`].
    lines: [Line; 2],
    /// What is left of the turn of the first that is answered, if a full link cut it short.
    unfinished: u32,
    /// Counts the QPs that have fallen silent, and wraps.
    silences: u8,
    /// Smoothed, and its mean deviation, in nanoseconds.
    round_trip: u64,
    jitter: u64,
    last_loss: Option<Time>,
    /// Until then, silence is probed.
    lossy_until: Time,
    history: BatchHistory,
}

impl Path {
    /// Turns are given whole, since a trickle of packets cannot be sent in batches.
    fn turn(&self) -> u32 {
        self.max_turn.min(self.window / 2).max(1)
    }

    /// The longest that an answer should take.
    #[inline]
    fn patience(&self) -> Duration {
        Duration::from_nanos(2 * (self.round_trip + self.jitter)) + PROBE_SLACK
    }

    fn is_open(&self, standing: Standing) -> bool {
        let line = &self.lines[standing as usize];
        !line.waiting.is_empty()
            && match standing {
                Standing::Answered => {
                    self.unfinished > 0 || line.in_flight == 0 || line.in_flight + self.turn() <= self.window
                }
                // On top of the window, which leaves as much of the peer's buffer again.
                Standing::Silent => line.in_flight <= self.window / 2,
            }
    }

    fn make_room_for_user(&mut self) -> Result<()> {
        let users = self.users + 1;
        self.lines
            .iter_mut()
            .try_for_each(|line| line.waiting.try_reserve(users - line.waiting.len()))
            .map_err(no_memory)
    }
}

pub(crate) struct Paths {
    paths: Slab<Path>,
    by_destination: FxHashMap<Destination, usize>,
    /// The lines that had both room and work when last changed.
    open: VecDeque<(usize, Standing)>,
    max_window: u32,
    hardware: bool,
}

impl Paths {
    pub(crate) fn new(settings: &Settings) -> Self {
        let &Settings { window: max_window, hardware, .. } = settings;
        Self { paths: Slab::new(), by_destination: FxHashMap::default(), open: VecDeque::new(), max_window, hardware }
    }

    /// Whether packets cost less in batches.
    #[inline]
    pub(crate) fn are_batched(&self) -> bool {
        !self.hardware
    }

    /// How many packets one READ request asks for. Responses are not acknowledged, so a longer
    /// READ is paced by asking for it in parts.
    pub(crate) fn read_packets(&self, mtu: u32) -> u32 {
        1 << (self.max_window / 2 / cost(mtu)).max(1).ilog2()
    }

    fn destination(&self, address: IpAddr, qp_num: u32) -> Destination {
        // A NIC goes round its QPs whatever their peers, so there each has a path of its own.
        (address, if self.hardware { qp_num } else { qp_num / QPN_SPAN })
    }

    /// Grows the tables for a [`join`](Self::join), while the change that calls for it can still be refused.
    pub(crate) fn make_room_for(&mut self, address: IpAddr, qp_num: u32) -> Result<()> {
        if let Some(&index) = self.by_destination.get(&self.destination(address, qp_num)) {
            return self.paths[index].make_room_for_user();
        }
        self.by_destination.try_reserve(1).map_err(no_memory)?;
        self.open.try_reserve(2 * (self.paths.len() + 1) - self.open.len()).map_err(no_memory)?;
        make_room_in(&mut self.paths)
    }

    pub(crate) fn join(&mut self, address: IpAddr, qp_num: u32) -> usize {
        let destination = self.destination(address, qp_num);
        let index = *self.by_destination.entry(destination).or_insert_with(|| {
            self.paths.insert(Path {
                destination,
                users: 0,
                window: self.max_window,
                max_turn: if self.hardware { 1 } else { TURN },
                lines: Default::default(),
                unfinished: 0,
                silences: 0,
                round_trip: 0,
                jitter: 0,
                last_loss: None,
                lossy_until: Time(0),
                history: BatchHistory::default(),
            })
        });
        let path = &mut self.paths[index];
        path.users += 1;
        path.lines.iter_mut().for_each(|line| line.waiting.reserve(path.users - line.waiting.len()));
        index
    }

    /// `waiting` is the QP, if it is in line for a turn.
    pub(crate) fn leave(&mut self, index: usize, waiting: Option<usize>) {
        let path = &mut self.paths[index];
        if let Some(qp) = waiting {
            path.lines.iter_mut().for_each(|line| line.waiting.retain(|&other| other as usize != qp));
        }
        path.users -= 1;
        if path.users == 0 {
            self.by_destination.remove(&self.paths.remove(index).destination);
            self.open.retain(|&(other, _)| other != index);
        }
    }

    #[inline]
    pub(crate) fn enqueue(&mut self, index: usize, standing: Standing, qp: usize) {
        self.paths[index].lines[standing as usize].waiting.push_back(qp as u32);
        self.list(index, standing);
    }

    /// Lets a QP go on with its turn when the link has room. Only the turn's last packet asks for
    /// an ACK, so turns left unfinished could close the window with no ACK on its way.
    pub(crate) fn resume_later(&mut self, index: usize, qp: usize, left: u32) {
        let path = &mut self.paths[index];
        path.lines[Standing::Answered as usize].waiting.push_front(qp as u32);
        path.unfinished = left;
        self.list(index, Standing::Answered);
    }

    #[inline]
    fn list(&mut self, index: usize, standing: Standing) {
        let path = &mut self.paths[index];
        if !path.lines[standing as usize].listed && path.is_open(standing) {
            path.lines[standing as usize].listed = true;
            self.open.push_back((index, standing));
        }
    }

    #[inline]
    pub(crate) fn has_turn(&self) -> bool {
        !self.open.is_empty()
    }

    /// The QP that sends next, and how much it may. Its [`charge`](Self::charge) ends the turn.
    #[inline]
    pub(crate) fn next_turn(&mut self) -> Option<Turn> {
        loop {
            let (index, standing) = self.open.pop_front()?;
            let path = &mut self.paths[index];
            path.lines[standing as usize].listed = false;
            if path.is_open(standing) {
                let allowance = match standing {
                    Standing::Silent => 1,
                    Standing::Answered if path.unfinished > 0 => std::mem::take(&mut path.unfinished),
                    Standing::Answered => path.turn(),
                };
                let qp = path.lines[standing as usize].waiting.pop_front()? as usize;
                return Some(Turn { qp, allowance, standing });
            }
        }
    }

    /// Whether others wait behind the QP whose turn it is.
    #[inline]
    pub(crate) fn is_contended(&self, index: usize) -> bool {
        !self.paths[index].lines[Standing::Answered as usize].waiting.is_empty()
    }

    /// A number that changes whenever a QP falls silent.
    #[inline]
    pub(crate) fn silences(&self, index: usize) -> u8 {
        self.paths[index].silences
    }

    pub(crate) fn on_silence(&mut self, index: usize) {
        self.paths[index].silences = self.paths[index].silences.wrapping_add(1);
    }

    /// How much the QP whose turn it is may send without asking for an ACK. Only a lone sender may
    /// leave any: the unrequested ACKs of many could close the window for good.
    #[inline]
    pub(crate) fn ack_interval(&self, index: usize) -> u32 {
        if self.is_contended(index) { 0 } else { self.paths[index].window / 4 }
    }

    #[inline]
    pub(crate) fn charge(&mut self, index: usize, standing: Standing, cost: u32) {
        self.paths[index].lines[standing as usize].in_flight += cost;
        self.list(index, standing);
    }

    #[inline]
    pub(crate) fn release(&mut self, index: usize, standing: Standing, cost: u32) {
        self.paths[index].lines[standing as usize].in_flight -= cost;
        self.list(index, standing);
    }

    /// Widens the window again, by one large packet for each window that arrives.
    #[inline]
    pub(crate) fn on_delivered(&mut self, index: usize, delivered: u32) {
        let path = &mut self.paths[index];
        if path.window < self.max_window {
            let growth = u64::from(delivered) * u64::from(cost(4096)) / u64::from(path.window);
            path.window = (u64::from(path.window) + growth).min(self.max_window.into()) as u32;
        }
    }

    #[inline]
    pub(crate) fn on_round_trip(&mut self, index: usize, sent: Time, now: Time) {
        let sample = now.0.saturating_sub(sent.0);
        let Path { round_trip: smoothed, jitter, .. } = &mut self.paths[index];
        *jitter = *jitter - *jitter / 4 + smoothed.abs_diff(sample) / 4;
        *smoothed = if *smoothed == 0 { sample } else { *smoothed - *smoothed / 8 + sample / 8 };
    }

    /// Halves the window, once per round trip: go-back-N wastes all of it at each loss.
    pub(crate) fn on_loss(&mut self, index: usize, now: Time) {
        let path = &mut self.paths[index];
        if !self.hardware && path.last_loss.is_none_or(|last| now - last >= Duration::from_nanos(path.round_trip)) {
            path.window = (path.window / 2).max(LEAST_WINDOW.min(self.max_window));
            (path.last_loss, path.lossy_until) = (Some(now), now + LOSS_MEMORY);
        }
    }

    /// A peer that answers the first probe was not slow. Where every loss is a last packet, nothing else shows them.
    #[cold]
    pub(crate) fn on_probe_answered(&mut self, index: usize, now: Time) {
        self.paths[index].lossy_until = now + LOSS_MEMORY;
    }

    /// The silence after which a packet is sent again: on a path that has been losing some, or as `chosen`.
    #[inline]
    pub(crate) fn probe_delay(&self, index: usize, now: Time, chosen: Option<Duration>) -> Option<Duration> {
        if self.hardware {
            return chosen.map(|delay| delay.max(Duration::from_nanos(1)));
        }
        let path = &self.paths[index];
        match chosen {
            Some(delay) => Some(delay.max(path.patience())),
            None => (now < path.lossy_until).then(|| path.patience()),
        }
    }

    /// The same on a path that has lost none, where the peer is more likely to be slow.
    #[inline]
    pub(crate) fn tail_probe_delay(&self, index: usize) -> Duration {
        let path = &self.paths[index];
        if path.round_trip == 0 { FIRST_TAIL_PROBE } else { 2 * path.patience() }
    }

    #[inline]
    pub(super) fn history(&self, index: usize) -> &BatchHistory {
        &self.paths[index].history
    }

    pub(super) fn history_mut(&mut self, index: usize) -> &mut BatchHistory {
        &mut self.paths[index].history
    }
}
