//! The slots of one work queue: filled by the thread that posts, emptied by the thread that polls.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use super::{CqCore, ErrorState, INDEX_BITS, Keep, SEQUENCE_MASK, Slot, room_for};
use crate::sync::AtomicU64;
use crate::usage::Gauge;
use crate::{Local, Result};

/// Gives each end's counter a cache line of its own.
#[repr(align(64))]
struct Counter(AtomicU64);

/// The slots numbered `head..tail` are full, and the rest empty.
struct Ring {
    head: Counter,
    tail: Counter,
    /// A power of two long.
    slots: Box<[UnsafeCell<MaybeUninit<Slot>>]>,
}

// SAFETY: the one `Producer` touches only empty slots, and the one `Consumer` only full ones. `Slot` is `Send`.
unsafe impl Sync for Ring {}
// Each counter moves in one step, so a panic leaves the ring consistent.
impl std::panic::RefUnwindSafe for Ring {}

impl Ring {
    #[inline(always)]
    fn slot(&self, sequence: u64) -> *mut Slot {
        // SAFETY: the length is a power of two, so the masked index is below it.
        unsafe { self.slots.get_unchecked(sequence as usize & (self.slots.len() - 1)) }.get().cast()
    }
}

impl Gauge for Ring {
    fn level(&self) -> u64 {
        let head = self.head.0.load(Ordering::Acquire);
        self.tail.0.load(Ordering::Acquire).saturating_sub(head)
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        for sequence in self.head.0.load(Ordering::Relaxed)..self.tail.0.load(Ordering::Relaxed) {
            // SAFETY: the slot is full, and both ends are gone.
            let slot = unsafe { self.slot(sequence).read() };
            if let Some(Keep::Window(binding)) = slot.keep {
                binding.settle(&slot.local, false);
            }
        }
    }
}

/// The posting end. Dropping it lets the memory in flight be freed, so the device must have let go of that first.
pub(crate) struct Producer {
    ring: Arc<Ring>,
    cq: Arc<CqCore>,
    route: u32,
    depth: u64,
    tail: u64,
    /// A value that `ring.head` once had, to keep the other thread's cache line out of most posts.
    head: u64,
}

/// The polling end.
pub(crate) struct Consumer {
    ring: Arc<Ring>,
    head: u64,
    pub(crate) error_state: Arc<ErrorState>,
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.cq.registry.detach(self.route, self.tail);
    }
}

impl Producer {
    /// A queue for `depth` requests that complete on `cq`.
    pub(crate) fn attach(cq: &Arc<CqCore>, depth: u32, error_state: &Arc<ErrorState>) -> Result<Self> {
        let len = (depth as usize).next_power_of_two();
        let mut slots = room_for(len)?;
        slots.resize_with(len, || UnsafeCell::new(MaybeUninit::uninit()));
        let slots = slots.into_boxed_slice();
        let (route, start) = cq.registry.reserve()?;
        let ring = Arc::new(Ring { head: Counter(start.into()), tail: Counter(start.into()), slots });
        cq.registry
            .attach(route, Consumer { ring: Arc::clone(&ring), head: start, error_state: Arc::clone(error_state) });
        Ok(Self { ring, cq: Arc::clone(cq), route, depth: depth.into(), tail: start, head: start })
    }

    pub(crate) fn cq(&self) -> &Arc<CqCore> {
        &self.cq
    }

    pub(crate) fn gauge(&self) -> Weak<dyn Gauge> {
        Arc::<Ring>::downgrade(&self.ring)
    }

    /// How many slots are empty.
    #[inline]
    pub(crate) fn room(&self) -> usize {
        (self.depth - (self.tail - self.ring.head.0.load(Ordering::Acquire))) as usize
    }

    #[inline(always)]
    pub(crate) fn is_full(&mut self) -> bool {
        if self.tail - self.head == self.depth {
            self.head = self.ring.head.0.load(Ordering::Acquire);
        }
        self.tail - self.head == self.depth
    }

    /// Fills the next slot and returns its `wr_id`. This must come before the post, which may complete at once.
    ///
    /// # Safety
    ///
    /// [`is_full`](Self::is_full) has just said no.
    #[inline(always)]
    pub(crate) unsafe fn push(&mut self, slot: Slot) -> u64 {
        let sequence = self.tail;
        // SAFETY: fewer than `depth` slots are full, so this one is empty, and the consumer has finished with it.
        unsafe {
            let to = self.ring.slot(sequence);
            let Slot { id, local, keep, len, opcode, report } = slot;
            (&raw mut (*to).local).write(local);
            (&raw mut (*to).keep).write(keep);
            ((*to).id, (*to).len, (*to).opcode, (*to).report) = (id, len, opcode, report);
        }
        self.tail += 1;
        self.ring.tail.0.store(self.tail, Ordering::Release);
        (sequence & SEQUENCE_MASK) << INDEX_BITS | u64::from(self.route)
    }

    /// Takes back the latest slot.
    ///
    /// # Safety
    ///
    /// The device did not accept its request, so that no completion can name it.
    pub(crate) unsafe fn pop(&mut self) -> Slot {
        self.tail -= 1;
        self.ring.tail.0.store(self.tail, Ordering::Release);
        // SAFETY: the slot is full, and the consumer goes no further than a completion leads it.
        unsafe { self.ring.slot(self.tail).read() }
    }
}

impl Consumer {
    /// How many full slots come before the one that `wr_id` names, or `None` if that one is not full.
    #[inline(always)]
    pub(crate) fn position(&self, wr_id: u64) -> Option<u64> {
        let position = (wr_id >> INDEX_BITS).wrapping_sub(self.head) & SEQUENCE_MASK;
        (position < self.ring.tail.0.load(Ordering::Acquire) - self.head).then_some(position)
    }

    /// Empties the oldest slot.
    ///
    /// # Safety
    ///
    /// [`position`](Self::position) has just found a `wr_id` that the device completed.
    #[inline(always)]
    pub(crate) unsafe fn pop(&mut self) -> Slot {
        let from = self.ring.slot(self.head);
        // SAFETY: that request's slot is full, so the oldest is; a queue completes in order, so the device is done.
        let slot = unsafe {
            let Slot { id, len, opcode, report, .. } = *from;
            let (local, keep) = (Local::read(&raw const (*from).local), (&raw const (*from).keep).read());
            Slot { id, local, keep, len, opcode, report }
        };
        self.head += 1;
        self.ring.head.0.store(self.head, Ordering::Release);
        slot
    }
}
