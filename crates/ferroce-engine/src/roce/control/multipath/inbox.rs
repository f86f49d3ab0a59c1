//! The packets that came before their turn, and the SACKs that tell of them.

use std::collections::VecDeque;

use arrayvec::ArrayVec;
use ferroce_wire::multipath::{Arrival, BITMAP_LEN, MAX_ARRIVALS, MAX_SACK_LEN, Sack, WINDOW};

use crate::psn;
use crate::roce::control::reorder::{Early, Spares};

/// A packet that came early.
pub(super) enum Slot {
    Held(Early),
    /// Its payload is in place, and only its PSN is still to be counted.
    PlacedWrite(u32),
    PlacedResponse(u32),
}

pub(super) struct Inbox {
    /// The first number that has not come. `slots` begins with it.
    expected: u32,
    slots: VecDeque<Option<Slot>>,
    /// Which slots are filled, by their numbers modulo its length.
    bits: [u8; BITMAP_LEN],
    /// What the next SACKs will report.
    arrivals: Vec<Arrival>,
    pub(super) owes_sack: bool,
    serial: u16,
}

fn bit(number: u32) -> (usize, u8) {
    (number as usize / 8 % BITMAP_LEN, 1 << (number % 8))
}

impl Inbox {
    pub(super) fn new(expected: u32) -> Self {
        let (slots, arrivals) = Default::default();
        Self { expected, slots, bits: [0; BITMAP_LEN], arrivals, owes_sack: false, serial: 0 }
    }

    /// Whether a packet with this number can belong to this connection.
    pub(super) fn is_near(&self, number: u32) -> bool {
        psn::distance(self.expected, number).unsigned_abs() as usize <= 2 * WINDOW
    }

    /// How far a packet is ahead of its turn, or `None` if it has come before.
    pub(super) fn lead(&self, number: u32) -> Option<usize> {
        let (lead, (byte, mask)) = (usize::try_from(psn::distance(self.expected, number)).ok()?, bit(number));
        (lead >= WINDOW || self.bits[byte] & mask == 0).then_some(lead)
    }

    /// The bitmap makes up for an arrival that finds no room.
    pub(super) fn report(&mut self, arrival: Arrival) {
        if self.arrivals.len() < WINDOW {
            self.arrivals.push(arrival);
        } else {
            self.serial = self.serial.wrapping_add(1);
        }
    }

    /// Keeps a packet whose [`lead`](Self::lead) is within the window.
    pub(super) fn insert(&mut self, lead: usize, slot: Slot) {
        if self.slots.len() <= lead {
            self.slots.resize_with(lead + 1, || None);
        }
        self.slots[lead] = Some(slot);
        let (byte, mask) = bit(psn::add(self.expected, lead as u32));
        self.bits[byte] |= mask;
    }

    /// Moves past the expected packet, and returns what was kept of it.
    pub(super) fn advance(&mut self) -> Option<Slot> {
        let (byte, mask) = bit(self.expected);
        self.bits[byte] &= !mask;
        self.expected = psn::add(self.expected, 1);
        self.slots.pop_front()?
    }

    /// The expected packet, if it came early.
    pub(super) fn take_due(&mut self) -> Option<Slot> {
        self.slots.front()?.as_ref()?;
        self.advance()
    }

    pub(super) fn clear(&mut self, spares: &mut Spares) {
        for slot in self.slots.drain(..) {
            if let Some(Slot::Held(early)) = slot {
                spares.take_back(early);
            }
        }
        self.bits = [0; BITMAP_LEN];
    }

    /// The payload of the next SACK.
    pub(super) fn take_sack(&mut self, granted: Option<u32>) -> ArrayVec<u8, MAX_SACK_LEN> {
        let count = self.arrivals.len().min(MAX_ARRIVALS);
        self.owes_sack = count < self.arrivals.len();
        let (first, has_bitmap) = (bit(self.expected).0, !self.slots.is_empty() && !self.owes_sack);
        let len = if has_bitmap { (self.expected as usize % 8 + self.slots.len()).div_ceil(8) } else { 0 };
        let bitmap: ArrayVec<_, BITMAP_LEN> = (first..first + len).map(|byte| self.bits[byte % BITMAP_LEN]).collect();
        let (serial, expected, is_continued) = (self.serial, self.expected, self.owes_sack);
        self.serial = serial.wrapping_add(1);
        let mut payload = ArrayVec::new();
        Sack { serial, expected, granted, is_continued, arrivals: &self.arrivals[..count], bitmap: &bitmap }
            .emit(|part| payload.try_extend_from_slice(part).expect("there is room for the longest SACK"));
        self.arrivals.drain(..count);
        payload
    }
}
