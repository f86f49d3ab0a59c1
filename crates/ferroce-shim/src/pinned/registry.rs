//! The registered addresses, and the devices to tell when their pages go.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ferroce_soft::LinuxHost;
use ferroce_sync::Entry;
use rangemap::{RangeMap, RangeSet};

use super::{Addresses, common, filter};

static HAS_FREED: AtomicBool = AtomicBool::new(false);

/// Whether [`Registry::freed`] has anything.
#[inline]
pub(super) fn has_freed() -> bool {
    HAS_FREED.load(Relaxed)
}

#[derive(Default)]
pub(super) struct Registry {
    /// Each with the number of its regions.
    devices: Vec<(LinuxHost, usize)>,
    /// How many regions have each address.
    regions: RangeMap<u64, u32>,
    /// The addresses at which some region still has its pages.
    intact: RangeSet<u64>,
    /// Those of them that glibc has got back, and may drop in any later `free`.
    freed: RangeSet<u64>,
    /// Whether the devices have records of losses.
    has_lost: bool,
}

/// What a loss has taken out of the registry.
pub(super) struct Lost {
    intact: Vec<Addresses>,
    freed: Vec<Addresses>,
}

impl Registry {
    pub(super) fn add(&mut self, device: &LinuxHost, range: Addresses) {
        match self.devices.iter_mut().find(|(known, _)| known.is_same(device)) {
            Some((_, regions)) => *regions += 1,
            None => self.devices.push((device.clone(), 1)),
        }
        let shared = self.counts(&range);
        self.regions.insert(range.clone(), 1);
        self.regions.extend(shared.into_iter().map(|(part, regions)| (part, regions + 1)));
        filter::add(&range);
        self.intact.insert(range);
    }

    pub(super) fn remove(&mut self, entry: &Entry, device: &LinuxHost, range: Addresses) {
        let Some(index) = self.devices.iter().position(|(known, _)| known.is_same(device)) else { return };
        filter::remove(&range);
        for (part, regions) in self.counts(&range) {
            if regions > 1 {
                self.regions.insert(part, regions - 1);
                continue;
            }
            if self.has_lost {
                self.devices.iter().for_each(|(device, _)| device.forget_pages(entry, part.clone()));
            }
            self.unmark(&part);
            self.regions.remove(part);
        }
        self.devices[index].1 -= 1;
        self.devices.retain(|&(_, regions)| regions > 0);
        self.has_lost &= !self.devices.is_empty();
    }

    fn counts(&self, range: &Addresses) -> Vec<(Addresses, u32)> {
        self.regions.overlapping(range).map(|(part, &regions)| (common(part, range), regions)).collect()
    }

    fn unmark(&mut self, range: &Addresses) {
        self.intact.remove(range.clone());
        self.freed.remove(range.clone());
        HAS_FREED.store(!self.freed.is_empty(), Relaxed);
    }

    /// Whether a region has pages in `range`.
    pub(super) fn holds(&self, range: &Addresses) -> bool {
        !range.is_empty() && self.intact.overlaps(range)
    }

    pub(super) fn freed(&self) -> &RangeSet<u64> {
        &self.freed
    }

    /// The parts of `range` in which a region has pages.
    pub(super) fn intact(&self, range: &Addresses) -> Vec<Addresses> {
        parts(&self.intact, range)
    }

    /// The registered parts of `range` that are not yet known to be freed.
    pub(super) fn in_use(&self, range: &Addresses) -> Vec<Addresses> {
        let parts = parts(&self.intact, range);
        parts.iter().flat_map(|part| self.freed.gaps(part)).collect()
    }

    pub(super) fn note_freed(&mut self, parts: impl IntoIterator<Item = Addresses>) {
        self.freed.extend(parts);
        HAS_FREED.store(!self.freed.is_empty(), Relaxed);
    }

    /// Takes `range` from all regions. Once this returns, no device touches it.
    pub(super) fn lose(&mut self, entry: &Entry, range: &Addresses, by: &'static str) -> Lost {
        let lost = Lost { intact: parts(&self.intact, range), freed: parts(&self.freed, range) };
        if !lost.intact.is_empty() {
            self.lose_in(entry, by, |_| lost.intact.clone());
        }
        lost
    }

    /// Runs `call` once, while no device touches registered memory, and takes what it returns from all regions.
    pub(super) fn lose_in(&mut self, entry: &Entry, by: &'static str, mut call: impl FnMut(&Self) -> Vec<Addresses>) {
        fn halt(
            devices: &[(LinuxHost, usize)],
            (entry, by): (&Entry, &'static str),
            call: &mut dyn FnMut() -> Vec<Addresses>,
        ) -> Vec<Addresses> {
            let [(first, _), others @ ..] = devices else { return call() };
            first.lose_pages(entry, by, &mut || halt(others, (entry, by), call))
        }
        for range in halt(&self.devices, (entry, by), &mut || call(self)) {
            self.unmark(&range);
            self.has_lost = true;
        }
    }

    /// Undoes a loss below the address `until`.
    pub(super) fn regain(&mut self, entry: &Entry, lost: Lost, until: u64) {
        let kept = |parts: Vec<Addresses>| parts.into_iter().map(|part| common(&part, &(0..until)));
        for part in kept(lost.intact).filter(|part| !part.is_empty()) {
            // A region may have ended meanwhile.
            for (part, _) in self.counts(&part) {
                self.devices.iter().for_each(|(device, _)| device.regain_pages(entry, part.clone()));
                self.intact.insert(part);
            }
        }
        let freed: Vec<_> = kept(lost.freed).flat_map(|part| parts(&self.intact, &part)).collect();
        self.note_freed(freed);
    }
}

/// What `set` has of `range`.
pub(super) fn parts(set: &RangeSet<u64>, range: &Addresses) -> Vec<Addresses> {
    set.overlapping(range).map(|part| common(part, range)).filter(|part| !part.is_empty()).collect()
}
