//! Completion queues.

use ferroce_provider::{CqInit, Errno, Error, EventKind, Result, WcOpcode, WcStatus, WorkCompletion};
use ferroce_sync::atomic::AtomicBool;
use ferroce_sync::atomic::Ordering::Relaxed;
use ferroce_sync::{Guard, Lock};
use rustc_hash::FxHashMap;

use super::{Core, Event};
use crate::allocation::no_memory;

/// Which completion will raise a notification.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Armed {
    No,
    Solicited,
    Any,
}

/// The completions are `queue[head..]`. An emptied queue starts again at the front, so few pages are ever touched.
struct Entries {
    queue: Vec<WorkCompletion>,
    head: usize,
    /// How many completions were pushed before `queue[0]`. A completion's ticket is that count just after it.
    base: u64,
    /// Up to this length of the queue, a push has nothing else to do.
    plain_until: usize,
    capacity: usize,
    armed: Armed,
    has_overrun: bool,
    /// Whether that is only because the device was reset.
    is_lost: bool,
    timestamps: bool,
    /// For each QP that was reset or destroyed, the ticket up to which its completions are void.
    void: FxHashMap<u32, u64>,
}

/// Half as long again as the CQ, so that its entries seldom have to be moved to the front.
fn new_queue(capacity: u32) -> Result<Vec<WorkCompletion>> {
    let mut queue = Vec::new();
    queue.try_reserve_exact(capacity as usize * 3 / 2).map(|()| queue).map_err(no_memory)
}

impl Entries {
    fn len(&self) -> usize {
        self.queue.len() - self.head
    }

    /// Follows any change of what a push has to do.
    fn review(&mut self) {
        let is_plain = self.armed == Armed::No && !self.has_overrun && !self.timestamps;
        self.plain_until = if is_plain { self.capacity } else { 0 };
    }

    /// Moves the completions that are to be kept to the front. The void ones go, in one pass for any number of QPs.
    #[cold]
    fn retain(&mut self, mut keeps: impl FnMut(&WorkCompletion) -> bool) {
        let (mut ticket, consumed, void) = (self.base, self.base + self.head as u64, std::mem::take(&mut self.void));
        self.queue.retain(|completion| {
            ticket += 1;
            ticket > consumed && void.get(&completion.qp_num).is_none_or(|&last| ticket > last) && keeps(completion)
        });
        (self.base, self.head) = (ticket - self.queue.len() as u64, 0);
    }

    fn is_void(&self, place: usize) -> bool {
        self.void.get(&self.queue[place].qp_num).is_some_and(|&last| self.base + (place as u64) < last)
    }

    /// Passes the void completions at the front, and returns how many follow before the next, up to `most`.
    #[cold]
    fn skip_void(&mut self, most: usize) -> usize {
        let is_void = |&place: &usize| self.is_void(place);
        let head = self.head + (self.head..self.queue.len()).take_while(is_void).count();
        let valid = (head..self.queue.len()).take(most).take_while(|place| !is_void(place)).count();
        self.head = head;
        if head + valid == self.queue.len() {
            self.void.clear();
        }
        valid
    }
}

/// A CQ's entries. As with a NIC's, any thread reads them without stopping the device.
#[repr(align(64))]
pub struct CompletionRing {
    entries: Lock<Entries>,
    /// Whether a poll may find something. It changes only under the lock.
    is_pending: AtomicBool,
    pub(crate) index: usize,
    pub(crate) context: u64,
}

impl CompletionRing {
    pub(crate) fn new(index: usize, init: &CqInit, capacity: u32) -> Result<Self> {
        let mut entries = Entries {
            queue: new_queue(capacity)?,
            head: 0,
            base: 0,
            plain_until: 0,
            capacity: capacity as usize,
            armed: Armed::No,
            has_overrun: false,
            is_lost: false,
            timestamps: init.timestamps,
            void: FxHashMap::default(),
        };
        entries.review();
        Ok(Self { entries: Lock::new(entries), is_pending: false.into(), index, context: init.context })
    }

    /// Whether a poll would find nothing.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        !self.is_pending.load(Relaxed)
    }

    /// Moves the oldest completions to the front of `completions`, and returns how many.
    ///
    /// A CQ that has overrun gives what it holds, and from then on an error.
    #[inline]
    pub fn poll(&self, completions: &mut [WorkCompletion]) -> Result<usize> {
        match self.poll_each(completions.len(), |index, completion| completions[index] = *completion) {
            0 if !completions.is_empty() => self.check_overrun().map(|()| 0),
            count => Ok(count),
        }
    }

    /// Shows `take` up to `most` completions, each with its number, and returns how many. If that is none,
    /// [`check_overrun`](Self::check_overrun) follows.
    #[inline(always)]
    pub fn poll_each(&self, most: usize, mut take: impl FnMut(usize, &WorkCompletion)) -> usize {
        if self.is_empty() {
            return 0;
        }
        let (entries, mut count) = (&mut *self.entries.lock(), 0);
        loop {
            let is_plain = entries.void.is_empty();
            let valid = if is_plain { most - count } else { entries.skip_void(most - count) };
            let before = count;
            for completion in entries.queue[entries.head..].iter().take(valid) {
                take(count, completion);
                count += 1;
            }
            entries.head += count - before;
            if is_plain || valid == 0 {
                break;
            }
        }
        if entries.head == entries.queue.len() {
            self.start_again(entries);
        }
        count
    }

    /// As [`poll_each`](Self::poll_each), unless the CQ is locked, has overrun or holds void completions.
    #[inline(always)]
    pub fn poll_short(&self, most: usize, mut take: impl FnMut(usize, &WorkCompletion)) -> Option<usize> {
        let mut entries = self.entries.try_lock().filter(|entries| entries.void.is_empty() && !entries.has_overrun)?;
        let held = entries.queue.get(entries.head..)?;
        let (count, is_all) = (held.len().min(most), held.len() <= most);
        for (index, completion) in held[..count].iter().enumerate() {
            take(index, completion);
        }
        entries.head += count;
        if is_all {
            self.start_again(&mut entries);
        }
        Some(count)
    }

    #[inline(always)]
    fn start_again(&self, entries: &mut Entries) {
        entries.base += std::mem::take(&mut entries.head) as u64;
        entries.queue.clear();
        self.is_pending.store(entries.has_overrun, Relaxed);
    }

    /// Fails if the CQ has overrun, and has given all that it held.
    #[inline(always)]
    pub fn check_overrun(&self) -> Result<()> {
        if self.is_empty() { Ok(()) } else { self.check_overrun_locked() }
    }

    #[cold]
    fn check_overrun_locked(&self) -> Result<()> {
        let entries = self.entries.lock();
        if entries.is_lost {
            return Err(Error::device_lost());
        }
        if entries.has_overrun && entries.len() == 0 {
            return Err(Errno::EOVERFLOW.because(format!(
                "this CQ of {} entries overran; make it as large as the queues that it serves, or poll it sooner",
                entries.capacity
            )));
        }
        Ok(())
    }

    /// Makes it useless, as an overrun does, but with the error of a device that was reset.
    pub(crate) fn lose(&self) {
        let mut entries = self.entries.lock();
        (entries.has_overrun, entries.is_lost) = (true, true);
        entries.review();
        self.is_pending.store(true, Relaxed);
    }

    /// Like [`poll`](Self::poll), but leaves the completions that are not ready, in their order. It visits every entry.
    pub fn poll_ready(
        &self,
        completions: &mut [WorkCompletion],
        mut is_ready: impl FnMut(&WorkCompletion) -> bool,
    ) -> usize {
        let mut count = 0;
        self.entries.lock().retain(|entry| {
            let slot = completions.get_mut(count).filter(|_| is_ready(entry));
            slot.map(|slot| (*slot, count) = (*entry, count + 1)).is_none()
        });
        count
    }

    /// How many completions it can hold.
    pub fn capacity(&self) -> u32 {
        self.entries.lock().capacity as u32
    }

    /// How many completions have ever left the queue.
    pub(crate) fn consumed(&self) -> u64 {
        let entries = self.entries.lock();
        entries.base + entries.head as u64
    }

    /// How many completions a poll would find, and whether all are of sends that have succeeded.
    pub(crate) fn count_held(&self) -> (usize, bool) {
        let entries = self.entries.lock();
        let held = || (entries.head..entries.queue.len()).filter(|&place| !entries.is_void(place));
        let is_plain = |entry: &WorkCompletion| {
            entry.status == WcStatus::Success && !matches!(entry.opcode, WcOpcode::Recv | WcOpcode::RecvWriteImm)
        };
        (held().count(), held().all(|place| is_plain(&entries.queue[place])))
    }

    pub(crate) fn armed(&self) -> Armed {
        self.entries.lock().armed
    }

    /// Locks it for pushing. Nothing that is pushed can be polled until the result is dropped.
    #[inline(always)]
    pub(super) fn producer(&self) -> Producer<'_> {
        Producer { ring: self, entries: self.entries.lock() }
    }

    /// The same, unless it is locked.
    #[inline(always)]
    pub(super) fn try_producer(&self) -> Option<Producer<'_>> {
        Some(Producer { ring: self, entries: self.entries.try_lock()? })
    }

    pub(crate) fn arm(&self, armed: Armed) {
        let mut entries = self.entries.lock();
        entries.armed = entries.armed.max(armed);
        entries.review();
    }

    pub(crate) fn resize(&self, capacity: u32) -> Result<()> {
        let (mut resized, mut entries) = (new_queue(capacity)?, self.entries.lock());
        entries.retain(|_| true);
        let held = entries.len();
        if held > capacity as usize {
            return Err(Errno::EINVAL.because(format!("the CQ holds {held} completions, which do not fit {capacity}")));
        }
        resized.append(&mut entries.queue);
        (entries.queue, entries.capacity) = (resized, capacity as usize);
        entries.review();
        Ok(())
    }

    /// Drops the completions of a QP that is reset or destroyed, as a NIC's library does.
    /// The entries are only marked, so that this costs nothing for those of other QPs.
    pub(super) fn purge(&self, qp_num: u32) {
        let mut entries = self.entries.lock();
        if entries.void.len() >= entries.len() || entries.void.try_reserve(1).is_err() {
            entries.retain(|completion| completion.qp_num != qp_num);
        } else {
            let produced = entries.base + entries.queue.len() as u64;
            entries.void.insert(qp_num, produced);
        }
    }
}

/// A CQ that is locked for pushing.
pub(super) struct Producer<'a> {
    ring: &'a CompletionRing,
    entries: Guard<'a, Entries>,
}

impl Producer<'_> {
    /// As [`push`](Self::push), unless that would have to notify, stamp the time or make room.
    #[inline(always)]
    pub(super) fn push_short(&mut self, completion: WorkCompletion) -> Option<u64> {
        let Entries { queue, base, plain_until, .. } = &mut *self.entries;
        // The second condition follows from the first, but spares the code that would let the queue grow.
        if queue.len() >= *plain_until || queue.len() == queue.capacity() {
            return None;
        }
        queue.push(completion);
        let ticket = *base + queue.len() as u64;
        self.ring.is_pending.store(true, Relaxed);
        Some(ticket)
    }

    /// Undoes a [`push_short`](Self::push_short).
    #[inline(always)]
    pub(super) fn pop(&mut self) {
        self.entries.queue.pop();
    }

    /// Queues a completion, and returns its ticket.
    #[inline(always)]
    pub(super) fn push<M>(&mut self, core: &Core<M>, completion: WorkCompletion, is_solicited: bool) -> u64 {
        let entries = &mut *self.entries;
        self.ring.is_pending.store(true, Relaxed);
        if entries.queue.len() < entries.plain_until {
            entries.queue.push(completion);
        } else if let Some(timestamp) =
            prepare(self.ring, entries, core, is_solicited || completion.status != WcStatus::Success)
        {
            let mut stamped = completion;
            stamped.timestamp = timestamp;
            entries.queue.push(stamped);
        }
        entries.base + entries.queue.len() as u64
    }
}

/// Does all that a push calls for, and returns its timestamp, unless the CQ overruns.
#[inline(never)]
fn prepare<M>(ring: &CompletionRing, entries: &mut Entries, core: &Core<M>, is_urgent: bool) -> Option<u64> {
    let has_void = entries.len() >= entries.capacity && !entries.void.is_empty();
    if has_void || entries.head > 0 && entries.queue.len() == entries.queue.capacity() {
        entries.retain(|_| true);
    }
    if entries.has_overrun || entries.len() >= entries.capacity {
        if !std::mem::replace(&mut entries.has_overrun, true) {
            core.notices.raise(EventKind::CqError, ring.context);
        }
        core.notices.add_overrun(ring.index);
    } else if entries.armed == Armed::Any || entries.armed == Armed::Solicited && is_urgent {
        entries.armed = Armed::No;
        core.notices.add_event(Event::Notify(ring.context));
    }
    entries.review();
    (!entries.has_overrun).then(|| if entries.timestamps { core.now().0 } else { 0 })
}
