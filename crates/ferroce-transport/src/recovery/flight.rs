//! What a sender knows of its unacknowledged packets.

use std::ops::Range;

/// How far beyond a gap a receiver can hold packets.
///
/// ```
/// use ferroce_transport::{Flight, MAX_HELD};
///
/// let mut flight = Flight::default();
/// flight.set_packets(0..5000);
/// flight.set_held(&[0xff; 500]); // a longer report is cut
/// assert_eq!(flight.last_held(), Some(MAX_HELD.into()));
/// ```
pub const MAX_HELD: u32 = 1024;

/// A QP's unacknowledged packets. They are numbered like PSNs, but never wrap.
///
/// ```
/// use ferroce_transport::Flight;
///
/// let mut flight = Flight::default();
/// flight.set_packets(10..20);
/// flight.set_held(&[0b101]); // the peer holds 11 and 13
/// let missing = flight.packets().filter(|&packet| Some(packet) < flight.last_held() && !flight.is_held(packet));
/// assert!(missing.eq([10, 12]));
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Flight {
    packets: Range<u64>,
    /// The packet that the first bit of `held` stands for.
    base: u64,
    held: [u64; MAX_HELD as usize / 64],
}

impl Flight {
    /// From the first unacknowledged packet to the next that will be sent.
    #[inline]
    pub fn packets(&self) -> Range<u64> {
        self.packets.clone()
    }

    /// Whether the peer has reported that it holds this packet, beyond a gap.
    pub fn is_held(&self, packet: u64) -> bool {
        let bit = packet.wrapping_sub(self.base);
        self.packets.contains(&packet) && bit < MAX_HELD.into() && self.held[bit as usize / 64] >> (bit % 64) & 1 == 1
    }

    /// The last packet that the peer holds.
    pub fn last_held(&self) -> Option<u64> {
        let word = self.held.iter().rposition(|&word| word != 0)?;
        Some(self.base + 64 * word as u64 + u64::from(self.held[word].ilog2()))
            .filter(|last| self.packets.contains(last))
    }

    /// Sets [`packets`](Self::packets). This is for the device, and for tests.
    #[inline]
    pub fn set_packets(&mut self, packets: Range<u64>) {
        self.packets = packets;
    }

    /// Replaces the peer's report. This is for the device, and for tests.
    ///
    /// The lowest bit of the first byte stands for the packet after the first unacknowledged one.
    ///
    /// ```
    /// use ferroce_transport::Flight;
    ///
    /// let mut flight = Flight::default();
    /// flight.set_packets(10..20);
    /// flight.set_held(&[0b10]);
    /// assert_eq!(flight.last_held(), Some(12));
    /// ```
    pub fn set_held(&mut self, bitmap: &[u8]) {
        (self.base, self.held) = (self.packets.start + 1, Default::default());
        for (index, &byte) in bitmap.iter().take(MAX_HELD as usize / 8).enumerate() {
            self.held[index / 8] |= u64::from(byte) << (index % 8 * 8);
        }
    }
}
