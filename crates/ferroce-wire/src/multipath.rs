//! The packets of the multipath mode, which only QPs that have both [offered](crate::extension::Offer) it exchange.
//!
//! Each direction of a connection is one numbered stream of requests, responses and NAKs. Those have an RC opcode with
//! the top three bits set, and a [`Sequencing`] header behind the BTH. A [`Sack`] tells which have arrived.

use bytemuck::{Pod, Zeroable};

use crate::layout::{U24, take};

/// How far beyond the first missing packet a receiver keeps track.
pub const WINDOW: usize = 1016;

/// The most bytes in a [`Sack`]'s bitmap.
pub const BITMAP_LEN: usize = WINDOW / 8 + 1;

/// The most arrivals in one [`Sack`], which then fits the least MTU.
pub const MAX_ARRIVALS: usize = 29;

/// The longest [`Sack`].
pub const MAX_SACK_LEN: usize = size_of::<Front>() + MAX_ARRIVALS * size_of::<Arrival>() + BITMAP_LEN;

/// Transmissions of one packet are counted modulo this.
pub const TRANSMISSIONS: u8 = 16;

const SPENT_UNIT: u64 = 256;
const BACKLOG_UNIT: u64 = 4096;
const BACKLOG_BITS: u32 = 12;

/// A packet's place in its stream, and its sender's need of credit. On the wire a zero byte precedes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Sequencing {
    number: [u8; 3],
    spent: [u8; 2],
    transmission_and_backlog: [u8; 2],
}

impl Sequencing {
    /// What packets without this header have.
    pub const NONE: Self = Self { number: [0; 3], spent: [0; 2], transmission_and_backlog: [0; 2] };

    /// `spent` is all payload that was ever sent, this packet's included, and `backlog` what waits behind it.
    #[inline]
    pub fn new(number: u32, transmission: u8, spent: u64, backlog: u64) -> Self {
        let backlog = backlog.div_ceil(BACKLOG_UNIT).min((1 << BACKLOG_BITS) - 1) as u16;
        Self {
            number: bytemuck::cast(U24::from(number)),
            spent: ((spent / SPENT_UNIT) as u16).to_be_bytes(),
            transmission_and_backlog: (u16::from(transmission % TRANSMISSIONS) << BACKLOG_BITS | backlog).to_be_bytes(),
        }
    }

    /// Counts the stream's packets in 24 bits, from where the answer to the offer said.
    #[inline]
    pub fn number(self) -> u32 {
        bytemuck::cast::<_, U24>(self.number).into()
    }

    /// Counts this packet's transmissions from 1.
    #[inline]
    pub fn transmission(self) -> u8 {
        (u16::from_be_bytes(self.transmission_and_backlog) >> BACKLOG_BITS) as u8
    }

    /// What the sender has spent, rounded down, given an `earlier` such figure. `None` if that one is newer.
    #[inline]
    pub fn spent(self, earlier: u64) -> Option<u64> {
        let step = u16::from_be_bytes(self.spent).wrapping_sub((earlier / SPENT_UNIT) as u16) as i16;
        Some(earlier + u64::try_from(step).ok()? * SPENT_UNIT)
    }

    /// What it has yet to send, rounded up.
    #[inline]
    pub fn backlog(self) -> u64 {
        u64::from(u16::from_be_bytes(self.transmission_and_backlog) % (1 << BACKLOG_BITS)) * BACKLOG_UNIT
    }
}

/// One packet that has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Arrival {
    flags: u8,
    number: [u8; 3],
}

impl Arrival {
    const MARKED: u8 = 0x80;
    const TRIMMED: u8 = 0x40;

    /// The arrival of the packet with this header.
    #[inline]
    pub fn new(packet: Sequencing, is_marked: bool, is_trimmed: bool) -> Self {
        let flags = (u8::from(is_marked) * Self::MARKED) | (u8::from(is_trimmed) * Self::TRIMMED);
        Self { flags: flags | packet.transmission(), number: packet.number }
    }

    /// The answer to an offer: the trimmed transmission 0 of the packet whose number is the offer's nonce.
    pub fn of_offer(nonce: u32) -> Self {
        Self::new(Sequencing::new(nonce, 0, 0, 0), false, true)
    }

    /// As in [`Sequencing::number`].
    #[inline]
    pub fn number(self) -> u32 {
        bytemuck::cast::<_, U24>(self.number).into()
    }

    /// As in [`Sequencing::transmission`].
    #[inline]
    pub fn transmission(self) -> u8 {
        self.flags % TRANSMISSIONS
    }

    /// Whether it came marked CE.
    #[inline]
    pub fn is_marked(self) -> bool {
        self.flags & Self::MARKED != 0
    }

    /// Whether it came without its payload, which makes this a NACK.
    #[inline]
    pub fn is_trimmed(self) -> bool {
        self.flags & Self::TRIMMED != 0
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Front {
    flags: u8,
    expected: U24,
    granted: [u8; 4],
    serial: [u8; 2],
    reserved: u8,
    arrivals: u8,
}

/// The payload of [`Opcode::SELECTIVE_ACKNOWLEDGE`](crate::Opcode::SELECTIVE_ACKNOWLEDGE). Its BTH names the last
/// request PSN that has been carried out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sack<'a> {
    /// Counts the SACKs, so that a lost one shows.
    pub serial: u16,
    /// The first packet that has not come.
    pub expected: u32,
    /// All credit ever given, in bytes that wrap. `None` if the peer needs none.
    pub granted: Option<u32>,
    /// Whether more arrivals follow in another SACK.
    pub is_continued: bool,
    /// The packets that came since the last SACK.
    pub arrivals: &'a [Arrival],
    /// The later packets that have come. The lowest bit of the first byte is `expected`, rounded down to 8.
    pub bitmap: &'a [u8],
}

impl<'a> Sack<'a> {
    const GRANTS: u8 = 0x80;
    const CONTINUED: u8 = 0x40;

    /// Its bytes, in parts.
    #[inline]
    pub fn emit(&self, mut put: impl FnMut(&[u8])) {
        put(bytemuck::bytes_of(&Front {
            flags: (u8::from(self.granted.is_some()) * Self::GRANTS) | (u8::from(self.is_continued) * Self::CONTINUED),
            expected: self.expected.into(),
            granted: self.granted.unwrap_or(0).to_be_bytes(),
            serial: self.serial.to_be_bytes(),
            reserved: 0,
            arrivals: self.arrivals.len() as u8,
        }));
        put(bytemuck::cast_slice(self.arrivals));
        put(self.bitmap);
    }

    /// `None` if the payload is cut short.
    #[inline]
    pub fn parse(mut payload: &'a [u8]) -> Option<Self> {
        let front = take::<Front>(&mut payload)?;
        let (arrivals, bitmap) = payload.split_at_checked(usize::from(front.arrivals) * size_of::<Arrival>())?;
        Some(Self {
            serial: u16::from_be_bytes(front.serial),
            expected: front.expected.into(),
            granted: (front.flags & Self::GRANTS != 0).then_some(u32::from_be_bytes(front.granted)),
            is_continued: front.flags & Self::CONTINUED != 0,
            arrivals: bytemuck::try_cast_slice(arrivals).ok()?,
            bitmap,
        })
    }
}
