//! One process's end of a segment.
//!
//! A lane's news reaches its other side in up to three steps. A poller that watches the lane needs none. Otherwise that
//! side has set its interest in the lane, and gets a ready bit. If it is asleep as well, its doorbell is rung.

use std::sync::Arc;

use ferroce_sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use ferroce_sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};
use ferroce_sync::{Lock, Padded, Watch};

use super::LaneId;
use super::layout::{BLOCK_LINES, Closed, Greeting, LANES, Lane, Line, SEGMENT_BYTES, Side, Status, signal};

/// Two for each process that can share a port, and as many again for those with thousands of QPs.
const MOST_ENDPOINTS: usize = if cfg!(loom) { 4 } else { 1024 };

/// Who is to be woken in a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sleeper {
    /// The device's own thread.
    Device = 0,
    /// A thread of the program's that waits for a completion.
    Program = 2,
}

/// Stands in a side's word for the sleeper when nobody need be woken. A new segment's 0 wakes the device.
const AWAKE: u64 = 1;

/// Memory that is shared with another process, or with this one, and the doorbell of that.
pub trait Segment: Send + Sync {
    /// [`SEGMENT_BYTES`] on a page boundary, zeroed at first. Once this object is dropped, the words may change in any
    /// way, but stay readable.
    fn words(&self) -> &'static [AtomicU64];

    /// Wakes someone on the other side.
    fn wake(&self, sleeper: Sleeper);
}

/// How many blocks a stream may hold, and how many of its side's spares may be lent before it gets none.
#[derive(Clone, Copy)]
pub(super) struct Quota {
    pub(super) blocks: usize,
    spares: u32,
}

impl Quota {
    /// A connection waits for room, so it leaves most spares to datagrams, which would be dropped.
    pub(super) const CONNECTION: Self = Self { blocks: 4, spares: 128 };
    pub(super) const DATAGRAMS: Self = Self { blocks: 128, spares: u32::MAX };
}

/// What an endpoint has to give out.
#[derive(Default)]
struct Supply {
    /// Blocks that have been given back, and how many were ever lent. The last one back is the likeliest to be cached.
    free: Vec<u32>,
    touched: u32,
    /// How many blocks are lent to lanes that already had one.
    spares_lent: u32,
    /// Lanes that this side has left, each with its blocks, which the other side may still be reading.
    left: Vec<(u16, Vec<u32>)>,
    /// The same for lane numbers as for blocks.
    free_lanes: Vec<u16>,
    lanes_touched: u16,
    /// Whether the responder was waited for in vain, and has closed no lane since.
    is_stalled: bool,
}

impl Supply {
    fn take_back(&mut self, blocks: Vec<u32>) {
        self.spares_lent -= (blocks.len() as u32).saturating_sub(1);
        self.free.extend(blocks);
    }
}

pub(crate) struct Endpoint {
    segment: Box<dyn Segment>,
    pub(super) lines: &'static [Line],
    pub(crate) side: Side,
    /// The top byte of the QP numbers at the other side, and the host's name for the segment.
    pub(crate) slot: u8,
    pub(crate) name: u64,
    /// Set once the other side is gone, or will not use the segment.
    is_abandoned: AtomicBool,
    /// The [`LaneId`] at this side of each lane, or 0.
    owners: Box<[AtomicU64]>,
    supply: Padded<Lock<Supply>>,
}

impl Endpoint {
    pub(crate) fn new(segment: Box<dyn Segment>, side: Side, slot: u8, name: u64) -> Self {
        let (lines, _) = segment.words()[..SEGMENT_BYTES / 8].as_chunks();
        let supply = Supply { free: Vec::with_capacity(LANES + side.spare_blocks() as usize), ..Supply::default() };
        let (owners, supply) = ((0..LANES).map(|_| AtomicU64::new(0)).collect(), Padded(Lock::new(supply)));
        Self { segment, lines, side, slot, name, is_abandoned: false.into(), owners, supply }
    }

    pub(crate) fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
    }

    pub(crate) fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Relaxed)
    }

    #[inline(always)]
    fn signals(&self, side: Side) -> &'static Line {
        &self.lines[side.signals()]
    }

    /// Follows a store that the other side may be waiting for. It notifies that side if it has this interest.
    #[inline(always)]
    pub(super) fn notify_if(&self, lane: &Lane, interest: u64) {
        // Either the other side sees the store once it has set its interest, or we see the interest.
        fence(SeqCst);
        if lane.interests().load(Relaxed) & interest != 0 {
            self.take_interest(lane, interest);
        }
    }

    #[inline(never)]
    fn take_interest(&self, lane: &Lane, interest: u64) {
        if lane.interests().fetch_and(!interest, Relaxed) & interest != 0 {
            self.notify(lane);
        }
    }

    pub(super) fn notify(&self, lane: &Lane) {
        let sleeper = &self.signals(self.side.other())[signal::SLEEPER];
        if self.set_ready(self.side.other(), lane) {
            match sleeper.swap(AWAKE, Relaxed) {
                AWAKE => {}
                word if word == Sleeper::Program as u64 => self.segment.wake(Sleeper::Program),
                _ => self.segment.wake(Sleeper::Device),
            }
        }
    }

    /// Has this side come back to a lane. True if it is asleep, so that the caller must see to that.
    pub(super) fn notify_self(&self, lane: &Lane) -> bool {
        self.set_ready(self.side, lane)
    }

    /// True if that side is asleep.
    fn set_ready(&self, side: Side, lane: &Lane) -> bool {
        let (signals, word) = (self.signals(side), usize::from(lane.number) / 64);
        signals[signal::READY + word].fetch_or(1 << (lane.number % 64), Release);
        signals[signal::SUMMARY].fetch_or(1 << word, Release);
        // Either a side that goes to sleep sees the bits, or we see that it sleeps.
        fence(SeqCst);
        signals[signal::SLEEPER].load(Relaxed) != AWAKE
    }

    /// Clears the ready bits, and calls `serve` for each of their lanes, with its owner if it has one.
    #[inline]
    pub(crate) fn take_ready(&self, mut serve: impl FnMut(Lane, Option<LaneId>)) {
        let signals = self.signals(self.side);
        let summary = signals[signal::SUMMARY].swap(0, AcqRel);
        for word in (0..LANES.div_ceil(64)).filter(|word| summary >> word & 1 != 0) {
            let mut bits = signals[signal::READY + word].swap(0, AcqRel);
            while bits != 0 {
                let number = (64 * word + bits.trailing_zeros() as usize) % LANES;
                bits &= bits - 1;
                serve(Lane::new(self.lines, number), LaneId::unpack(self.owners[number].load(Acquire)));
            }
        }
    }

    /// Whether the other side has yet to look at a lane that we have marked ready.
    pub(crate) fn is_waiting_for_peer(&self) -> bool {
        self.signals(self.side.other())[signal::SUMMARY].load(Relaxed) != 0
    }

    pub(crate) fn set_cpu(&self, cpu: u32) {
        let word = &self.signals(self.side)[signal::CPU];
        if word.load(Relaxed) != u64::from(cpu) + 1 {
            word.store(u64::from(cpu) + 1, Relaxed);
        }
    }

    pub(crate) fn is_peer_on(&self, cpu: u32) -> bool {
        self.signals(self.side.other())[signal::CPU].load(Relaxed) == u64::from(cpu) + 1
    }

    /// The lanes that the requester has ever opened.
    pub(crate) fn lanes_in_use(&self) -> impl Iterator<Item = Lane> {
        // A requester uses a lane only once it has used all before it.
        (0..LANES).map(|number| Lane::new(self.lines, number)).take_while(|lane| lane.status() != Status(0))
    }

    pub(crate) fn owners(&self) -> impl Iterator<Item = LaneId> {
        self.owners.iter().filter_map(|owner| LaneId::unpack(owner.load(Acquire)))
    }

    /// A lane for the requester to open, if one is free.
    pub(crate) fn new_lane(&self) -> Option<Lane> {
        let mut supply = self.supply.0.lock();
        self.reap(&mut supply);
        let number = supply.free_lanes.pop().or_else(|| {
            let number = Some(supply.lanes_touched).filter(|&touched| usize::from(touched) < LANES)?;
            supply.lanes_touched += 1;
            Some(number)
        })?;
        Some(Lane::new(self.lines, number.into()))
    }

    /// Whether the requester has used so many of its lanes that another segment may soon be needed.
    pub(crate) fn is_crowded(&self) -> bool {
        self.side == Side::Requester && usize::from(self.supply.0.lock().lanes_touched) > LANES * 3 / 4
    }

    /// Takes back the lanes that both sides have left.
    fn reap(&self, supply: &mut Supply) {
        let is_closed = |(number, _): &(u16, _)| !Lane::new(self.lines, usize::from(*number)).status().is_open();
        while let Some(index) = supply.left.iter().position(is_closed) {
            let (number, blocks) = supply.left.swap_remove(index);
            supply.take_back(blocks);
            supply.free_lanes.push(number);
            supply.is_stalled = false;
        }
    }

    /// Whether the responder is worth waiting for. If it `is_too_late`, it is not until it has shown that it runs.
    pub(crate) fn is_worth_waiting_for(&self, is_too_late: bool) -> bool {
        let mut supply = self.supply.0.lock();
        self.reap(&mut supply);
        supply.is_stalled |= is_too_late;
        !supply.is_stalled
    }

    /// Deals with news on one of the requester's lanes that has no owner any more.
    pub(crate) fn on_orphan(&self) {
        self.reap(&mut self.supply.0.lock());
    }

    pub(super) fn occupy(&self, lane: &Lane, owner: LaneId) {
        // That the lane is open again shows that the requester is done with its earlier responses.
        let mut supply = self.supply.0.lock();
        if let Some(index) = supply.left.iter().position(|(number, _)| *number == lane.number) {
            let (_, blocks) = supply.left.swap_remove(index);
            supply.take_back(blocks);
        }
        self.owners[usize::from(lane.number)].store(owner.pack(), Release);
    }

    /// Leaves a lane, as the responder with its last status.
    pub(super) fn leave(&self, lane: &Lane, blocks: Vec<u32>, closed: Option<Status>) {
        // Between the two stores the lane looks like a new one, so both are made under the lock.
        let mut supply = self.supply.0.lock();
        self.owners[usize::from(lane.number)].store(0, Release);
        closed.into_iter().for_each(|status| lane.set_status(status));
        if self.side == Side::Requester || !blocks.is_empty() {
            supply.left.push((lane.number, blocks));
        }
    }

    /// The [greeting](Lane::greeting) of a lane that no QP has taken since it was opened.
    pub(crate) fn new_greeting(&self, lane: &Lane) -> Option<Option<Greeting>> {
        let _no_lane_is_closing = self.supply.0.lock();
        (self.owners[usize::from(lane.number)].load(Acquire) == 0).then(|| lane.greeting())?
    }

    /// Closes a lane that the responder has not taken.
    pub(crate) fn decline(&self, lane: &Lane, why: Closed) {
        lane.set_status(Status::NEW.close(why));
        self.notify(lane);
    }

    /// The first line of a block. A lane that has none always gets one, so stalled lanes hold up no other.
    pub(super) fn borrow(&self, is_first: bool, quota: Quota) -> Option<u32> {
        let mut supply = self.supply.0.lock();
        if !is_first && supply.spares_lent >= self.side.spare_blocks().min(quota.spares) {
            return None;
        }
        supply.spares_lent += u32::from(!is_first);
        supply.free.pop().or_else(|| {
            supply.touched += 1;
            Some(self.side.blocks().start + (supply.touched - 1) * BLOCK_LINES)
        })
    }

    pub(super) fn give_back(&self, block: u32, is_last: bool) {
        let mut supply = self.supply.0.lock();
        supply.spares_lent -= u32::from(!is_last);
        supply.free.push(block);
    }
}

/// A device's endpoints. Only the holder of the engine adds and removes them.
pub(crate) struct Endpoints {
    /// The summary of each one's ready bits.
    summaries: Option<Box<[Watch; MOST_ENDPOINTS]>>,
    endpoints: Box<[Lock<Option<Arc<Endpoint>>>]>,
    /// No place from this one on is taken.
    len: AtomicUsize,
}

impl Endpoints {
    pub(crate) fn new(has_any: bool) -> Self {
        let places = 0..if has_any { MOST_ENDPOINTS - 1 } else { 0 };
        let summaries = has_any.then(|| Box::new(std::array::from_fn(|_| Watch::default())));
        Self { summaries, endpoints: places.map(|_| Lock::default()).collect(), len: 0.into() }
    }

    /// Whether both sides of one more segment would fit.
    pub(crate) fn has_room(&self) -> bool {
        self.endpoints.iter().filter(|taken| taken.lock().is_none()).nth(1).is_some()
    }

    /// False if there are too many.
    pub(crate) fn add(&self, endpoint: Arc<Endpoint>) -> bool {
        let Some(place) = self.endpoints.iter().position(|taken| taken.lock().is_none()) else { return false };
        let summary = &endpoint.signals(endpoint.side)[signal::SUMMARY];
        *self.endpoints[place].lock() = Some(endpoint);
        self.summaries.iter().for_each(|summaries| summaries[place].set(summary, 0));
        self.len.fetch_max(place + 1, Release);
        true
    }

    pub(crate) fn remove(&self, endpoint: &Arc<Endpoint>) {
        for (place, summary) in self.endpoints.iter().zip(self.summaries()) {
            if place.lock().take_if(|taken| Arc::ptr_eq(taken, endpoint)).is_some() {
                summary.clear();
            }
        }
        let last = self.endpoints[..self.summaries().len()].iter().rposition(|taken| taken.lock().is_some());
        self.len.store(last.map_or(0, |last| last + 1), Release);
    }

    #[inline(always)]
    fn summaries(&self) -> &[Watch] {
        self.summaries.as_ref().map_or(&[], |summaries| &summaries[..self.len.load(Acquire) % MOST_ENDPOINTS])
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Arc<Endpoint>> {
        self.endpoints[..self.summaries().len()].iter().filter_map(|place| place.lock().clone())
    }

    #[inline(always)]
    pub(crate) fn has_ready(&self) -> bool {
        // Most processes have one peer, so its two endpoints need no loop. A free place is never ready.
        let Some([first, second, ..]) = self.summaries.as_deref() else { return false };
        if first.is_nonzero() || second.is_nonzero() {
            return true;
        }
        if self.len.load(Relaxed) <= 2 {
            return false;
        }
        // An iterator's `any` may become a call, for which every poll would save registers.
        for summary in self.summaries() {
            if summary.is_nonzero() {
                return true;
            }
        }
        false
    }

    /// Those with ready bits.
    #[inline(always)]
    pub(crate) fn ready(&self) -> impl Iterator<Item = Arc<Endpoint>> {
        let places = self.summaries().iter().enumerate().filter(|(_, summary)| summary.is_nonzero());
        places.filter_map(|(place, _)| self.endpoints[place].lock().clone())
    }

    /// Has the next ready bit wake `sleeper`. False if one is set already, for which nobody may be woken.
    pub(crate) fn prepare_to_sleep(&self, sleeper: Sleeper) -> bool {
        for place in &self.endpoints[..self.summaries().len()] {
            let word = place.lock().as_ref().map(|endpoint| &endpoint.signals(endpoint.side)[signal::SLEEPER]);
            if let Some(word) = word.filter(|word| word.load(Relaxed) != sleeper as u64) {
                word.store(sleeper as u64, Relaxed);
            }
        }
        fence(SeqCst);
        !self.has_ready()
    }
}
