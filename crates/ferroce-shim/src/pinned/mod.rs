//! Keeps requests away from what is mapped where a region's pages were.
//!
//! A NIC pins pages, and the soft device follows addresses. So this library interposes the functions that take
//! pages away, and tells the device first. The data path knows nothing of it.
//!
//! | Module | Is |
//! |---|---|
//! | [`filter`] | the lock-free check that lets nearly all calls through |
//! | [`registry`] | the registered addresses, and the devices to tell |
//! | [`maps`] | `munmap` and its kin, whose arguments say what they take |
//! | [`heap`] | `free` and its kin, in which glibc makes such calls unseen |
//! | [`early`] | the same, before this library has been initialised |
//! | [`chunk`], [`trim`] | which frees can shrink a heap, and what they took |
//! | [`sanitizer`], [`libraries`] | the same for a sanitizer's `free`, and for `dlclose` |
//! | [`allocator`] | where our own memory comes from |
//!
//! The registry's lock comes before a device's. A thread without a new [`Entry`] may hold either, or another that their
//! holders wait for. So it leaves its work as a [`Deferred`], to the next call that has one.

mod allocator;
mod chunk;
mod early;
mod filter;
mod heap;
mod libraries;
mod maps;
mod registry;
mod sanitizer;
mod trim;

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::sync::{OnceLock, PoisonError, RwLock, RwLockReadGuard};

use crossbeam_queue::ArrayQueue;
use ferroce_dma::page_size;
use ferroce_provider::{Access, MrInit};
use ferroce_soft::{LinuxHost, fork};
use ferroce_sync::Entry;

use self::registry::Registry;
use crate::contain;
use crate::interpose::Word;

type Addresses = Range<u64>;

const MAX_DEFERRED: usize = 64;

/// Work that its thread could not wait for.
enum Deferred {
    /// The named function has taken these pages.
    Loss(Addresses, &'static str),
    /// This block of glibc's is yet to be freed.
    Free(Word),
}

static HAS_DEFERRED: AtomicBool = AtomicBool::new(false);

/// What one process has registered.
struct Tracker {
    generation: u32,
    pid: u32,
    registry: RwLock<Registry>,
    deferred: ArrayQueue<Deferred>,
    /// A forked child starts afresh, since this lock may have been held.
    in_child: OnceLock<Box<Tracker>>,
}

impl Tracker {
    /// Where this process's tracker is kept. Unlike `PerProcess`, it is found without a system call or an allocation.
    fn place() -> &'static OnceLock<Box<Self>> {
        static FIRST: OnceLock<Box<Tracker>> = OnceLock::new();
        let mut place = &FIRST;
        while let Some(parent) = place.get().filter(|tracker| tracker.generation != fork::generation()) {
            place = &parent.in_child;
        }
        place
    }

    /// A child's generation changes only in our fork handler. Another's may run first, and `_Fork` runs none.
    fn get() -> Option<&'static Self> {
        Self::place().get().map(|tracker| &**tracker).filter(|tracker| tracker.pid == std::process::id())
    }

    fn read(&self, _: &Entry) -> RwLockReadGuard<'_, Registry> {
        self.registry.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `change` on a registry that is up to date. It cannot be cancelled, and leaves `errno` alone.
    fn change<T>(&self, entry: &Entry, change: impl FnOnce(&mut Registry) -> T) -> Option<T> {
        let change = || {
            let mut registry = self.registry.write().unwrap_or_else(PoisonError::into_inner);
            for deferred in std::iter::from_fn(|| self.deferred.pop()).take(self.deferred.len()) {
                match deferred {
                    Deferred::Loss(range, by) => drop(registry.lose(entry, &range, by)),
                    // SAFETY: the block was left to us to free.
                    Deferred::Free(block) => unsafe { heap::free_deferred(entry, &mut registry, block) },
                }
            }
            // Cleared only now, so that a thread that is about to register waits for this one.
            HAS_DEFERRED.swap(false, AcqRel);
            HAS_DEFERRED.fetch_or(!self.deferred.is_empty(), Release);
            Ok(change(&mut registry))
        };
        let changed = contain::guard(change, || {});
        changed.ok()
    }

    /// Leaves work for later, unless the registry is free and says that there is none. Returns whether it has.
    fn postpone(&self, deferred: Deferred, is_needed: impl FnOnce(&Registry) -> bool) -> bool {
        let is_left = self.registry.try_read().map_or(true, |registry| is_needed(&registry))
            && self.deferred.push(deferred).is_ok();
        HAS_DEFERRED.fetch_or(is_left, Release);
        is_left
    }
}

/// The addresses that a NIC would pin for a region.
fn addresses(region: &MrInit) -> Option<Addresses> {
    (region.length > 0 && !region.access.contains(Access::ON_DEMAND)).then(|| region.addr..region.addr + region.length)
}

/// Notes a region that `device` has registered.
pub(crate) fn add(device: &LinuxHost, region: &MrInit) {
    let (Some(range), Some(entry)) = (addresses(region), Entry::new()) else { return };
    if Tracker::get().is_none() {
        // They take the loader's lock, whose holder may be waiting for the initialisation below.
        heap::start_watching();
        sanitizer::start_watching();
    }
    let tracker = Tracker::place().get_or_init(|| {
        let (generation, deferred) = (fork::generation(), ArrayQueue::new(MAX_DEFERRED));
        Box::new(Tracker {
            generation,
            pid: std::process::id(),
            registry: RwLock::default(),
            deferred,
            in_child: OnceLock::new(),
        })
    });
    tracker.change(&entry, |registry| registry.add(device, range));
}

/// Notes that such a region has ended.
pub(crate) fn remove(device: &LinuxHost, region: &MrInit) {
    if let (Some(range), Some(tracker), Some(entry)) = (addresses(region), Tracker::get(), Entry::new()) {
        tracker.change(&entry, |registry| registry.remove(&entry, device, range));
    }
}

/// Does what other calls have had to leave. It goes before a registration, which an earlier loss must not concern.
#[inline]
pub(crate) fn catch_up() {
    if HAS_DEFERRED.load(Relaxed)
        && let (Some(tracker), Some(entry)) = (Tracker::get(), Entry::new())
    {
        tracker.change(&entry, |_| ());
    }
}

/// Whether a region is known to have pages in `range`. It allocates nothing.
fn is_held(range: &Addresses) -> bool {
    filter::may_hold(range)
        && Tracker::get().zip(Entry::new()).is_some_and(|(tracker, entry)| tracker.read(&entry).holds(range))
}

/// Runs a call of the function `by`, which may take the pages of `ranges`. With its result, the call tells up to which
/// address they have stayed after all.
///
/// They are lost beforehand, so that no lock is held meanwhile: the next interposer may well deregister memory.
fn removing_each(ranges: &[Addresses], by: &'static str, call: impl FnOnce() -> (Word, u64)) -> Word {
    catch_up();
    let Some(tracker) = ranges.iter().any(filter::may_hold).then(Tracker::get).flatten() else { return call().0 };
    let lost = match Entry::new() {
        Some(entry) if !ranges.iter().any(|range| tracker.read(&entry).holds(range)) => None,
        Some(entry) => {
            tracker.change(&entry, |registry| ranges.iter().map(|range| registry.lose(&entry, range, by)).collect())
        }
        None => {
            // Left before the call, since afterwards another thread may map and register these addresses.
            for range in ranges {
                tracker.postpone(Deferred::Loss(range.clone(), by), |registry| registry.holds(range));
            }
            None
        }
    };
    let (result, kept_until) = call();
    if let Some::<(Vec<_>, _)>((lost, entry)) = lost.filter(|_| kept_until != KEPT_NONE).zip(Entry::new()) {
        tracker.change(&entry, |registry| lost.into_iter().for_each(|lost| registry.regain(&entry, lost, kept_until)));
    }
    result
}

/// As [`removing_each`], for one range.
fn removing_pages(range: Addresses, by: &'static str, call: impl FnOnce() -> (Word, u64)) -> Word {
    removing_each(&[range], by, call)
}

/// What a call has kept, if it takes either everything or nothing.
const KEPT_ALL: u64 = u64::MAX;
const KEPT_NONE: u64 = 0;

fn page_down(addr: u64) -> u64 {
    addr - addr % page_size()
}

fn page_up(addr: u64) -> u64 {
    page_down(addr.saturating_add(page_size() - 1))
}

fn common(one: &Addresses, other: &Addresses) -> Addresses {
    one.start.max(other.start)..one.end.min(other.end)
}
