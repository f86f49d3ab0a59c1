//! A segment: the memory that a requesting process shares with a responding one, in lines of 64 bytes.
//!
//! | Lines | Hold |
//! |---|---|
//! | 2 × 2 | for each side, which lanes have news for it and whether it sleeps |
//! | 256 × 8 | the lanes: a control line, a status line, and a small buffer, its *home*, for each of their two streams |
//! | 640 × 1,088 | blocks for requests, which the requester lends to its lanes |
//! | 320 × 1,088 | blocks for responses, which the responder lends |

use std::net::{IpAddr, Ipv6Addr};

use ferroce_sync::atomic::AtomicU64;
use ferroce_sync::atomic::Ordering::{Acquire, Relaxed, Release};
use ferroce_wire::{NakCode, Transport};

use crate::Route;

pub(super) type Line = [AtomicU64; 8];

pub(super) const LINE_BYTES: usize = 64;

/// Loom tracks every atomic, so its segments are tiny.
pub(super) const LANES: usize = if cfg!(loom) { 2 } else { 256 };
const LANE_LINES: u32 = 8;
const FIRST_LANE: u32 = 8;

/// A message of 64 KiB fits one, with the headers of its pieces.
pub(super) const BLOCK_LINES: u32 = if cfg!(loom) { 4 } else { 1088 };
const FIRST_BLOCK: u32 = if cfg!(loom) { 24 } else { (FIRST_LANE + LANES as u32 * LANE_LINES).next_multiple_of(64) };

/// How many blocks each side has beyond one for every lane.
const SPARE_BLOCKS: [u32; 2] = if cfg!(loom) { [1, 1] } else { [384, 64] };

/// The size of a segment. Only the pages that are used cost memory.
pub const SEGMENT_BYTES: usize = Side::Responder.blocks().end as usize * LINE_BYTES;

/// A process's part in a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// It has made the segment, and sends its requests through it.
    Requester = 0,
    /// It carries them out.
    Responder = 1,
}

impl Side {
    #[inline(always)]
    pub(super) const fn other(self) -> Self {
        match self {
            Self::Requester => Self::Responder,
            Self::Responder => Self::Requester,
        }
    }

    pub(super) const fn spare_blocks(self) -> u32 {
        SPARE_BLOCKS[self as usize]
    }

    /// The lines of the blocks that this side writes.
    pub(super) const fn blocks(self) -> std::ops::Range<u32> {
        let start = match self {
            Self::Requester => FIRST_BLOCK,
            Self::Responder => Self::Requester.blocks().end,
        };
        start..start + (LANES as u32 + self.spare_blocks()) * BLOCK_LINES
    }

    /// The line through which this side is notified.
    #[inline(always)]
    pub(super) const fn signals(self) -> usize {
        2 * self as usize
    }
}

/// The words of a side's line of signals. A bit of the summary stands for each word of ready bits that has any.
pub(super) mod signal {
    pub(crate) const SUMMARY: usize = 0;
    pub(crate) const READY: usize = 1;
    pub(crate) const SLEEPER: usize = 5;
    /// The processor that the side last polled on, counted from 1.
    pub(crate) const CPU: usize = 6;
}

/// Bits of a lane's word of interests. Who sets one is notified once, by whoever clears it.
pub(super) mod interest {
    pub(crate) const STATUS: u64 = 1;
    pub(crate) const REQUEST: u64 = 2;
    pub(crate) const ROOM: u64 = 4;
}

/// Stands in a lane's control word once the requester has left.
pub(super) const WITHDRAWN: u64 = 1 << 32;

/// Why the responder has closed a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Closed {
    /// Its QP is not ready, is gone or has failed, or the lane is damaged.
    Unusable,
    /// Its QP takes requests, but has another peer, PSN or MTU.
    Mismatched,
    /// It had no receive for as long as the requester would try.
    NoReceive,
    Refused(NakCode),
}

/// All that the responder tells the requester, in one word. The count of entries is the ACK.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Status(pub(super) u64);

impl Status {
    const OPEN: u8 = 1;
    pub(super) const NEW: Self = Self::open(0, 0, 0);

    /// `responses` and `rnr_naks` are counts that wrap.
    #[inline(always)]
    pub(super) const fn open(consumed: u32, responses: u16, rnr_naks: u8) -> Self {
        Self(consumed as u64 | (responses as u64) << 32 | (rnr_naks as u64) << 48 | (Self::OPEN as u64) << 56)
    }

    #[inline(always)]
    pub(super) fn with_consumed(self, consumed: u32) -> Self {
        Self(self.0 >> 32 << 32 | u64::from(consumed))
    }

    pub(super) fn close(self, why: Closed) -> Self {
        let state = match why {
            Closed::Unusable => 2,
            Closed::NoReceive => 4,
            Closed::Refused(code) => 4 + code as u64,
            Closed::Mismatched => 8,
        };
        Self(self.0 << 8 >> 8 | state << 56)
    }

    #[inline(always)]
    pub(super) fn consumed(self) -> u32 {
        self.0 as u32
    }

    #[inline(always)]
    pub(super) fn responses(self) -> u16 {
        (self.0 >> 32) as u16
    }

    /// Whether it counts as an ACK packet. On the wire, a response needs none.
    #[inline(always)]
    pub(super) fn acknowledges_since(self, earlier: Self) -> bool {
        self.consumed() != earlier.consumed() && self.responses() == earlier.responses()
    }

    #[inline(always)]
    pub(super) fn rnr_naks(self) -> u8 {
        (self.0 >> 48) as u8
    }

    #[inline(always)]
    pub(super) fn is_open(self) -> bool {
        (self.0 >> 56) as u8 == Self::OPEN
    }

    pub(super) fn closed(self) -> Option<Closed> {
        Some(match (self.0 >> 56) as u8 {
            Self::OPEN => return None,
            4 => Closed::NoReceive,
            5 => Closed::Refused(NakCode::InvalidRequest),
            6 => Closed::Refused(NakCode::RemoteAccess),
            7 => Closed::Refused(NakCode::RemoteOperation),
            8 => Closed::Mismatched,
            _ => Closed::Unusable,
        })
    }
}

/// What a requester says of a new lane. It has all that the first packet would have, and what that would imply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Greeting {
    pub(crate) route: Route,
    pub(crate) transport: Transport,
    pub(crate) src_qp: u32,
    pub(crate) dest_qp: u32,
    pub(crate) psn: u32,
    pub(crate) mtu: u32,
}

/// The fixed lines of one lane.
#[derive(Clone, Copy)]
pub(crate) struct Lane {
    control: &'static Line,
    status: &'static AtomicU64,
    pub(super) number: u16,
}

impl Lane {
    /// `number` is below [`LANES`].
    pub(super) fn new(lines: &'static [Line], number: usize) -> Self {
        let first = FIRST_LANE as usize + number * LANE_LINES as usize;
        // Some processors fetch lines in pairs, so the two that different sides write are in different ones.
        Self { control: &lines[first], status: &lines[first + 2][0], number: number as u16 }
    }

    /// The first line of each half of the home of the stream that `writer` writes, and the length of a half.
    pub(super) fn home(&self, writer: Side) -> ([u32; 2], u32) {
        let first = FIRST_LANE + u32::from(self.number) * LANE_LINES;
        match writer {
            Side::Requester => ([first + 4, first + 6], 2),
            Side::Responder => ([first + 1, first + 3], 1),
        }
    }

    /// The requester's count of the responses that it has taken, and [`WITHDRAWN`].
    #[inline(always)]
    pub(super) fn control(&self) -> &'static AtomicU64 {
        &self.control[0]
    }

    #[inline(always)]
    pub(super) fn interests(&self) -> &'static AtomicU64 {
        &self.control[1]
    }

    #[inline(always)]
    pub(super) fn status_word(&self) -> &'static AtomicU64 {
        self.status
    }

    #[inline(always)]
    pub(super) fn status(&self) -> Status {
        Status(self.status.load(Acquire))
    }

    #[inline(always)]
    pub(super) fn set_status(&self, status: Status) {
        self.status.store(status.0, Release);
    }

    /// Opens the lane, whose streams have been emptied.
    pub(super) fn greet(&self, greeting: &Greeting) {
        let &Greeting { route, transport, src_qp, dest_qp, psn, mtu } = greeting;
        let [source, destination] = [route.source, route.destination].map(|address| match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
            IpAddr::V6(address) => address.to_bits(),
        });
        let details = [transport as u8, route.traffic_class, route.hop_limit, mtu.ilog2() as u8];
        let words = [
            0,
            interest::STATUS | interest::REQUEST,
            source as u64,
            (source >> 64) as u64,
            destination as u64,
            (destination >> 64) as u64,
            u64::from(src_qp) << 32 | u64::from(dest_qp),
            u64::from(psn) << 32 | u64::from(u32::from_le_bytes(details)),
        ];
        self.control.iter().zip(words).for_each(|(shared, word)| shared.store(word, Relaxed));
        self.set_status(Status::NEW);
    }

    /// The greeting of a lane that is open. `Some(None)` if it makes no sense.
    pub(crate) fn greeting(&self) -> Option<Option<Greeting>> {
        if !self.status().is_open() {
            return None;
        }
        let words = self.control.each_ref().map(|word| word.load(Relaxed));
        let [source, destination] = [2, 4]
            .map(|at| Ipv6Addr::from_bits(u128::from(words[at + 1]) << 64 | u128::from(words[at])).to_canonical());
        let [transport, traffic_class, hop_limit, mtu] = (words[7] as u32).to_le_bytes();
        let transport =
            [Transport::Rc, Transport::Uc, Transport::Ud].into_iter().find(|&known| known as u8 == transport);
        let is_sound = (8..=12).contains(&mtu) && source.is_ipv4() == destination.is_ipv4();
        Some(transport.filter(|_| is_sound).map(|transport| Greeting {
            route: Route { source, destination, ifindex: 0, traffic_class, hop_limit, source_port: 0 },
            transport,
            src_qp: (words[6] >> 32) as u32,
            dest_qp: words[6] as u32,
            psn: (words[7] >> 32) as u32,
            mtu: 1 << mtu,
        }))
    }
}
