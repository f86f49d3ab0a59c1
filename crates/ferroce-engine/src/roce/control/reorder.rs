//! Packets that came early, kept until the gap before them is filled.

use std::collections::VecDeque;

use ferroce_wire::{Headers, Packet};

use crate::allocation::check_memory;
use crate::psn;

/// The most packets that all of a device's QPs hold together: 16 MiB at the largest MTU.
const DEVICE_LIMIT: usize = 4096;

pub(super) struct Early {
    pub(super) headers: Headers,
    pub(super) payload: Vec<u8>,
}

/// A device's buffers for early packets. They are made as losses call for them, and then used again.
#[derive(Default)]
pub(crate) struct Spares {
    buffers: Vec<Vec<u8>>,
    lent: usize,
}

impl Spares {
    /// A copy of the packet, unless the device holds its most, or the memory is not there.
    pub(super) fn lend(&mut self, packet: &Packet<'_>) -> Option<Early> {
        let len = packet.payload.len();
        if self.buffers.last().is_none_or(|buffer| buffer.capacity() < len) {
            // Taking a buffer back cannot fail.
            self.buffers.try_reserve(self.lent + 1).ok()?;
            check_memory(len).ok()?;
        }
        self.lent = Some(self.lent + 1).filter(|&lent| lent <= DEVICE_LIMIT)?;
        let mut payload = self.buffers.pop().unwrap_or_default();
        packet.payload.clone_into(&mut payload);
        Some(Early { headers: packet.headers, payload })
    }

    pub(super) fn take_back(&mut self, early: Early) {
        self.lent -= 1;
        self.buffers.push(early.payload);
    }
}

#[derive(Default)]
pub(super) struct ReorderBuffer {
    /// In order of PSN, and all beyond the one expected.
    packets: VecDeque<Early>,
}

impl ReorderBuffer {
    pub(super) fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    /// Tells whether the packet is now held.
    pub(super) fn insert(&mut self, spares: &mut Spares, packet: &Packet<'_>) -> bool {
        let place = self.packets.binary_search_by(|held| psn::distance(packet.headers.psn, held.headers.psn).cmp(&0));
        let Err(place) = place else { return true };
        let early = self.packets.try_reserve(1).ok().and_then(|()| spares.lend(packet));
        early.map(|early| self.packets.insert(place, early)).is_some()
    }

    /// The first packet, unless a gap remains before it.
    pub(super) fn take_due(&mut self, expected: u32) -> Option<Early> {
        self.packets.front().filter(|early| psn::distance(expected, early.headers.psn) <= 0)?;
        self.packets.pop_front()
    }

    pub(super) fn clear(&mut self, spares: &mut Spares) {
        self.packets.drain(..).for_each(|early| spares.take_back(early));
    }

    /// Marks the packets in a bitmap that starts after `expected`, and returns the part of it that is used.
    pub(super) fn bitmap<'a>(&self, expected: u32, bitmap: &'a mut [u8]) -> &'a [u8] {
        let mut used = 0;
        for early in &self.packets {
            let bit = (psn::distance(expected, early.headers.psn) - 1) as usize;
            if let Some(byte) = bitmap.get_mut(bit / 8) {
                *byte |= 1 << (bit % 8);
                used = bit / 8 + 1;
            }
        }
        &bitmap[..used]
    }
}
