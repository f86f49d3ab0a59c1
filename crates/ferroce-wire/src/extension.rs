//! What ferroce adds to RoCEv2, between QPs that have both agreed to it.
//!
//! A requester makes an [`Offer`] in a standard packet. Only a responder that has had one sends [`Report`]s, as the
//! payload of [`Opcode::EXTENDED_ACKNOWLEDGE`].

use bitflags::bitflags;
use bytemuck::{Pod, Zeroable};

use crate::layout::take;
use crate::{Extra, Headers, Kind, Opcode, Position, Transport};

const VERSION: u8 = 1;

bitflags! {
    /// What a requester is willing to be told.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Offer: u32 {
        /// Which packets beyond a gap the responder holds.
        const HELD = 1;
        /// How many bytes came marked CE.
        const MARKS = 1 << 1;
        /// The state of the ports on the way.
        const TELEMETRY = 1 << 2;
        /// Everything, in the [multipath](crate::multipath) mode.
        const MULTIPATH = 1 << 3;
    }
}

impl Offer {
    const OPCODE: Opcode = Opcode::new(Transport::Rc, Kind::Write, Position::Only, Extra::None).unwrap();
    const ADDRESS: u64 = u64::from_be_bytes(*b"ferroce\x01");
    /// So far behind that no disagreement about the first PSN makes it a new request.
    const BEHIND: u32 = 1 << 22;

    /// An empty WRITE with an old PSN, which any other responder takes for a duplicate and only acknowledges.
    pub fn headers(self, dest_qp: u32, next_psn: u32) -> Headers {
        let psn = next_psn.wrapping_sub(Self::BEHIND) & 0xff_ffff;
        Headers { va: Self::ADDRESS, rkey: self.bits(), ack_request: true, ..Headers::new(Self::OPCODE, dest_qp, psn) }
    }

    /// An offer of the multipath mode. Its answer repeats the 24 bits of `nonce`.
    pub fn multipath(dest_qp: u32, next_psn: u32, nonce: u32) -> Headers {
        Headers { rkey: nonce << 8 | Self::MULTIPATH.bits(), ..Self::MULTIPATH.headers(dest_qp, next_psn) }
    }

    /// The nonce, if the packet is such an offer.
    #[inline]
    pub fn multipath_nonce(headers: &Headers) -> Option<u32> {
        Self::parse(headers)?.contains(Self::MULTIPATH).then_some(headers.rkey >> 8)
    }

    /// The offer in a duplicate request, if it is one.
    pub fn parse(headers: &Headers) -> Option<Self> {
        ((headers.opcode, headers.va, headers.dma_len) == (Self::OPCODE, Self::ADDRESS, 0))
            .then(|| Self::from_bits_truncate(headers.rkey))
    }
}

/// One port's state, big-endian. The counts wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct HopRecord {
    /// Nanoseconds.
    pub time: [u8; 4],
    /// Bytes queued.
    pub queue: [u8; 4],
    /// Bytes ever sent.
    pub sent: [u8; 4],
    /// Bits a second, as an IEEE 754 number.
    pub rate: [u8; 4],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Front {
    version: u8,
    hops: u8,
    reserved: [u8; 2],
    marked: [u8; 4],
}

/// What an extended ACK says beyond its AETH.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Report<'a> {
    /// The payload bytes that ever came marked CE. It wraps.
    pub marked: u32,
    /// The way of the latest request packet: at most 255 hops.
    pub hops: &'a [HopRecord],
    /// With a sequence NAK, the packets held. The lowest bit of the first byte is the one after the NAK's PSN.
    pub held: &'a [u8],
}

impl<'a> Report<'a> {
    /// The length of a report with so many hops and bytes of bitmap.
    pub const fn len(hops: usize, held: usize) -> usize {
        size_of::<Front>() + hops * size_of::<HopRecord>() + held
    }

    /// Its bytes, in parts.
    pub fn emit(&self, mut put: impl FnMut(&[u8])) {
        let front = Front {
            version: VERSION,
            hops: self.hops.len() as u8,
            reserved: [0; 2],
            marked: self.marked.to_be_bytes(),
        };
        put(bytemuck::bytes_of(&front));
        put(bytemuck::cast_slice(self.hops));
        put(self.held);
    }

    /// `None` if the payload is cut short, or of another version.
    pub fn parse(mut payload: &'a [u8]) -> Option<Self> {
        let front = take::<Front>(&mut payload).filter(|front| front.version == VERSION)?;
        let (hops, held) = payload.split_at_checked(usize::from(front.hops) * size_of::<HopRecord>())?;
        Some(Self { marked: u32::from_be_bytes(front.marked), hops: bytemuck::try_cast_slice(hops).ok()?, held })
    }
}
