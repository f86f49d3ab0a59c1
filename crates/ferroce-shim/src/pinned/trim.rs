//! Finds the freed, registered pages that glibc has given back to the kernel in a call.
//!
//! Whether it unmaps them or only drops them, they are no longer resident. So they are faulted in beforehand.

use ferroce_dma::{fault_in, is_resident, page_size};
use rangemap::RangeSet;

use super::registry::parts;
use super::{Addresses, common, page_down};

/// A thread's heap is one aligned span of this size.
const HEAP_BYTES: u64 = 64 << 20;

/// Where a call may take pages.
#[derive(Clone, Copy)]
pub(super) enum Reach {
    /// From the top of any heap downwards.
    Tops,
    Anywhere,
}

/// Runs `call`, and returns what it has taken of `freed`.
pub(super) fn observe(freed: &RangeSet<u64>, reach: Reach, call: impl FnOnce()) -> Vec<Addresses> {
    // Allocated beforehand, since that might make a heap grow again.
    let mut gone = Vec::<Addresses>::with_capacity(16);
    let mut watched: Vec<_> = match reach {
        Reach::Tops => tops(freed),
        Reach::Anywhere => freed.iter().cloned().collect(),
    };
    watched.retain(|part| fault_in(part.clone()) && is_resident(page_down(part.end - 1)));

    call();

    let is_gone = |&page: &u64| !is_resident(page);
    let mut note = |page: u64| match gone.last_mut() {
        Some(above) if (page..=page + page_size()).contains(&above.start) => above.start = page,
        _ => gone.push(page..page + page_size()),
    };
    for part in watched.iter().rev() {
        match reach {
            Reach::Anywhere => descend(part.clone()).filter(is_gone).for_each(&mut note),
            Reach::Tops => {
                let below = freed.iter().rev().map(|lower| common(lower, &(0..part.end)));
                below.filter(|lower| !lower.is_empty()).flat_map(descend).take_while(is_gone).for_each(&mut note);
            }
        }
    }
    // One heap's descent may have run into the next.
    RangeSet::from_iter(gone).iter().flat_map(|pages| parts(freed, pages)).collect()
}

/// The last byte of `freed` in each heap, in order.
fn tops(freed: &RangeSet<u64>) -> Vec<Addresses> {
    let (mut tops, mut end) = (Vec::new(), u64::MAX);
    while freed.first().is_some_and(|lowest| lowest.start < end)
        && let Some(part) = freed.overlapping(&(0..end)).next_back()
    {
        let last = part.end.min(end) - 1;
        tops.insert(0, last..last + 1);
        end = last - last % HEAP_BYTES;
    }
    tops
}

/// The pages of `range`, from the last to the first.
fn descend(range: Addresses) -> impl Iterator<Item = u64> {
    (range.start / page_size()..range.end.div_ceil(page_size())).rev().map(|page| page * page_size())
}
