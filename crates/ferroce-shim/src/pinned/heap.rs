//! Interposes the functions in which glibc's allocator gives pages back, by internal calls that cannot be interposed.
//!
//! A large block has a mapping of its own, which goes with it. One in a heap stays mapped, until this or any later call
//! shrinks the heap. So the devices halt during those that can, and what has gone is found afterwards. Other
//! allocators call the functions in [`maps`](super::maps).
//!
//! # Safety
//!
//! Each function here that takes arguments needs them to suit the one that it interposes.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ferroce_dma::fault_in;
use ferroce_sync::Entry;

use super::chunk::{Chunk, SMALLEST};
use super::registry::{Registry, has_freed};
use super::trim::{self, Reach};
use super::{Deferred, KEPT_ALL, KEPT_NONE, Tracker, early, filter, is_held, page_up, removing_pages};
use crate::errno::{get_errno, set_errno};
use crate::interpose::{Next, Word, interpose};
use crate::lookup::is_glibcs;

/// More than glibc adds to the end of a block.
const PADDING: u64 = 32;

/// Set once memory has been registered, if the allocator that we forward to is glibc's.
static IS_WATCHING: AtomicBool = AtomicBool::new(false);

interpose! {
    release => free;
    resize => realloc;
    shrink => malloc_trim;
}

pub(super) fn start_watching() {
    let [allocate, measure] = ["malloc\0", "malloc_usable_size\0"].map(Next::new);
    // Valgrind replaces glibc's functions where they are, and then a block has just the size that was asked for.
    // SAFETY: the block is measured and freed by the library that made it.
    let has_chunks = || unsafe {
        let block = [allocate.call([1, 0, 0, 0, 0]), 0, 0, 0, 0];
        let size = measure.call(block);
        next::free.call(block);
        size >= SMALLEST && size % 16 == SMALLEST % 16
    };
    IS_WATCHING
        .store([&next::free, &allocate, &measure].map(Next::get).into_iter().all(is_glibcs) && has_chunks(), Relaxed);
}

/// The chunk of `block`, unless freeing it surely leaves all regions alone.
///
/// # Safety
///
/// `block` is null, or allocated.
#[inline]
unsafe fn if_watched(block: Word) -> Option<Chunk> {
    if block == 0 || !IS_WATCHING.load(Relaxed) {
        return None;
    }
    // SAFETY: the caller's promise, and the allocator is glibc's.
    let chunk = unsafe { Chunk::of(block) };
    (filter::may_hold(&chunk.block()) || chunk.mapping().is_some() || has_freed() && chunk.trimmable().is_some())
        .then_some(chunk)
}

#[inline]
unsafe fn release(next: &Next, arguments @ [block, ..]: [Word; 5]) -> Word {
    // SAFETY: the caller's promise.
    unsafe {
        match if_watched(block) {
            None if next.is_found() => next.call(arguments),
            None => release_early(block),
            Some(chunk) => release_watched(chunk, block),
        }
    }
}

#[cold]
fn release_early(block: Word) -> Word {
    if block != 0 && early::keep(ptr::with_exposed_provenance_mut(block)) {
        end_early_phase();
    }
    0
}

#[cold]
unsafe fn resize_early(block: Word, size: Word) -> Word {
    let is_free = block != 0 && size == 0;
    // SAFETY: the caller's promise.
    unsafe {
        let new = if is_free { ptr::null_mut() } else { early::copy(ptr::with_exposed_provenance_mut(block), size) };
        if is_free || !new.is_null() {
            release(&next::free, [block, 0, 0, 0, 0]);
        }
        new.expose_provenance()
    }
}

#[used]
#[unsafe(link_section = ".init_array")]
static END_EARLY_PHASE: extern "C" fn() = end_early_phase;

extern "C" fn end_early_phase() {
    let errno = get_errno();
    next::realloc.get();
    next::free.get();
    // SAFETY: the block was left to us to free.
    early::release_all(|block| _ = unsafe { release(&next::free, [block.expose_provenance(), 0, 0, 0, 0]) });
    set_errno(errno);
}

#[inline(never)]
unsafe fn release_watched(chunk: Chunk, block: Word) -> Word {
    // SAFETY: the caller's promise.
    let pass_on = || unsafe { next::free.call([block, 0, 0, 0, 0]) };
    match (chunk.mapping(), Tracker::get()) {
        (Some(pages), _) => removing_pages(pages, "free", || (pass_on(), KEPT_NONE)),
        (None, None) => pass_on(),
        (None, Some(tracker)) => match Entry::new() {
            Some(entry) => in_heap(tracker, entry, chunk, "free", pass_on),
            None if postpone(tracker, chunk, block) => 0,
            None => pass_on(),
        },
    }
}

unsafe fn resize(next: &Next, arguments @ [block, size, ..]: [Word; 5]) -> Word {
    if !next.is_found() {
        // SAFETY: the caller's promise.
        return unsafe { resize_early(block, size) };
    }
    // SAFETY: the caller's promise.
    let pass_on = || unsafe { next.call(arguments) };
    // SAFETY: as above.
    let Some((chunk, tracker)) = unsafe { if_watched(block) }.and_then(|chunk| Some((chunk, Tracker::get()?))) else {
        return pass_on();
    };
    let Some(pages) = chunk.mapping() else {
        return match Entry::new() {
            Some(entry) => in_heap(tracker, entry, chunk, "realloc", pass_on),
            // SAFETY: the caller's promise.
            None if size > 0 && may_trim_region(chunk) => unsafe { copy_and_release(chunk, block, size) },
            None => pass_on(),
        };
    };
    let end = (block as u64).saturating_add(size as u64);
    let stays = size > 0 && end.saturating_add(PADDING) <= pages.end;
    let resize = || match pass_on() {
        0 if size > 0 => (0, KEPT_ALL),
        // SAFETY: the block is still allocated.
        same if same == block => (same, unsafe { Chunk::of(block) }.mapping().map_or(KEPT_ALL, |pages| pages.end)),
        moved => (moved, KEPT_NONE),
    };
    // A block that grows may well stay where it is, and must then not seem lost meanwhile.
    let Some(entry) = (!stays && is_held(&pages)).then(Entry::new).flatten() else {
        return removing_pages(if stays { page_up(end)..pages.end } else { pages }, "realloc", resize);
    };
    let kept_until = Cell::new(KEPT_ALL);
    let pass_on = || {
        let (result, kept) = resize();
        kept_until.set(kept);
        result
    };
    with_result(tracker, &entry, pass_on, |registry, call| {
        registry.lose_in(&entry, "realloc", |registry| {
            call();
            registry.intact(&(kept_until.get().clamp(pages.start, pages.end)..pages.end))
        });
    })
}

/// Does what `realloc` does, by a `free` that can be postponed.
unsafe fn copy_and_release(chunk: Chunk, block: Word, size: Word) -> Word {
    let kept = size.min((chunk.block().end - chunk.block().start) as usize);
    // SAFETY: both blocks have `kept` bytes, and the old one is the caller's to free.
    unsafe {
        let new = libc::malloc(size);
        if !new.is_null() {
            new.copy_from_nonoverlapping(ptr::with_exposed_provenance(block), kept);
            release_watched(chunk, block);
        }
        new.expose_provenance()
    }
}

unsafe fn shrink(next: &Next, arguments: [Word; 5]) -> Word {
    // SAFETY: the caller's promise.
    let pass_on = || unsafe { next.call(arguments) };
    let Some((tracker, entry)) = Tracker::get().filter(|_| has_freed()).zip(Entry::new()) else { return pass_on() };
    with_result(tracker, &entry, pass_on, |registry, call| {
        halted(&entry, registry, "malloc_trim", Reach::Anywhere, call)
    })
}

/// Runs a call that frees a chunk in a heap, or a part of it.
fn in_heap(tracker: &Tracker, entry: Entry, chunk: Chunk, by: &'static str, pass_on: impl Fn() -> Word) -> Word {
    let registry = tracker.read(&entry);
    let is_plain = !needs_halt(&registry, chunk)
        && (!registry.holds(&chunk.block()) || registry.in_use(&chunk.block()).is_empty());
    drop(registry);
    if is_plain {
        drop(entry);
        return pass_on();
    }
    with_result(tracker, &entry, pass_on, |registry, call| {
        let freed = registry.in_use(&chunk.block());
        freed.iter().for_each(|part| _ = fault_in(part.clone()));
        registry.note_freed(freed);
        if needs_halt(registry, chunk) { halted(&entry, registry, by, Reach::Tops, call) } else { call() }
    })
}

/// A large chunk has glibc merge the small ones that it has kept apart, so then the heap may shrink anywhere.
fn needs_halt(registry: &Registry, chunk: Chunk) -> bool {
    let freed = registry.freed();
    !freed.is_empty() && chunk.trimmable().is_some_and(|merged| !chunk.is_small() || freed.overlaps(&merged))
}

/// Has `change` make a call, and returns that call's result and `errno`.
fn with_result(
    tracker: &Tracker,
    entry: &Entry,
    pass_on: impl Fn() -> Word,
    change: impl FnOnce(&mut Registry, &mut dyn FnMut()),
) -> Word {
    let (errno, mut outcome) = (get_errno(), None);
    let mut call = || {
        set_errno(errno);
        outcome = Some((pass_on(), get_errno()));
    };
    tracker.change(entry, |registry| change(registry, &mut call));
    outcome.map_or_else(pass_on, |(result, errno)| {
        set_errno(errno);
        result
    })
}

/// Runs `call` with the devices halted. Our locks do not endanger other libraries' hooks within it, which must already
/// cope with running under the arena's lock.
fn halted(entry: &Entry, registry: &mut Registry, by: &'static str, reach: Reach, call: &mut dyn FnMut()) {
    registry.lose_in(entry, by, |registry| trim::observe(registry.freed(), reach, &mut *call));
}

fn may_trim_region(chunk: Chunk) -> bool {
    has_freed() && chunk.trimmable().is_some_and(|merged| filter::may_hold(&merged))
}

/// Keeps a block for now if the heap might shrink without it. That also shields what lies below from later calls.
fn postpone(tracker: &Tracker, chunk: Chunk, block: Word) -> bool {
    let is_needed = |registry: &Registry| chunk.trimmable().is_some_and(|merged| registry.freed().overlaps(&merged));
    may_trim_region(chunk) && tracker.postpone(Deferred::Free(block), is_needed)
}

/// # Safety
///
/// `block` is the caller's to free.
pub(super) unsafe fn free_deferred(entry: &Entry, registry: &mut Registry, block: Word) {
    // SAFETY: the caller's promise.
    halted(entry, registry, "free", Reach::Tops, &mut || _ = unsafe { next::free.call([block, 0, 0, 0, 0]) });
}
