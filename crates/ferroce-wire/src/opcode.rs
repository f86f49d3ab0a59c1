//! The opcode table: what each BTH opcode means, and which headers follow it.

use core::fmt;

use bitflags::bitflags;

use crate::layout::{Aeth, AtomicAckEth, AtomicEth, Bth, CnpReserved, Deth, ImmDt, Reth, SeqEth};

/// The transport service, from the top three bits of an opcode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Transport {
    /// Reliable connection.
    Rc,
    /// Unreliable connection.
    Uc,
    /// Unreliable datagram.
    Ud,
}

/// The operation that a packet belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// SEND.
    Send,
    /// RDMA WRITE.
    Write,
    /// RDMA READ request.
    ReadRequest,
    /// RDMA READ response.
    ReadResponse,
    /// An ACK or a NAK.
    Acknowledge,
    /// The response to a compare-and-swap or fetch-and-add.
    AtomicAcknowledge,
    /// Atomic compare-and-swap.
    CompareSwap,
    /// Atomic fetch-and-add.
    FetchAdd,
    /// Atomic write: a RETH and eight bytes of payload.
    AtomicWrite,
    /// Congestion notification.
    Cnp,
}

/// Where a packet stands in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Position {
    /// The first of several.
    First,
    /// Neither first nor last.
    Middle,
    /// The last of several.
    Last,
    /// The whole message.
    Only,
}

impl Position {
    /// The position of a packet that does or does not start and end its message.
    #[inline]
    pub const fn new(first: bool, last: bool) -> Self {
        match (first, last) {
            (true, false) => Self::First,
            (false, false) => Self::Middle,
            (false, true) => Self::Last,
            (true, true) => Self::Only,
        }
    }

    /// Whether the packet starts a message.
    #[inline]
    pub const fn starts(self) -> bool {
        matches!(self, Self::First | Self::Only)
    }

    /// Whether the packet ends a message.
    #[inline]
    pub const fn ends(self) -> bool {
        matches!(self, Self::Last | Self::Only)
    }
}

/// What the last packet of a message may carry besides its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Extra {
    /// Nothing.
    None,
    /// Immediate data.
    Immediate,
    /// An R_Key to invalidate.
    Invalidate,
}

bitflags! {
    /// The extension headers of a packet, in wire order but for the last, which comes first.
    #[derive(Clone, Copy)]
    pub(crate) struct Extensions: u8 {
        const DETH = 1;
        const RETH = 1 << 1;
        const ATOMIC_ETH = 1 << 2;
        const AETH = 1 << 3;
        const ATOMIC_ACK_ETH = 1 << 4;
        const IMM_OR_IETH = 1 << 5;
        const CNP_RESERVED = 1 << 6;
        const SEQ_ETH = 1 << 7;
    }
}

impl Extensions {
    const fn when(self, present: bool) -> Self {
        if present { self } else { Self::empty() }
    }

    const fn len(self) -> usize {
        self.contains(Self::DETH) as usize * size_of::<Deth>()
            + self.contains(Self::RETH) as usize * size_of::<Reth>()
            + self.contains(Self::ATOMIC_ETH) as usize * size_of::<AtomicEth>()
            + self.contains(Self::AETH) as usize * size_of::<Aeth>()
            + self.contains(Self::ATOMIC_ACK_ETH) as usize * size_of::<AtomicAckEth>()
            + self.contains(Self::IMM_OR_IETH) as usize * size_of::<ImmDt>()
            + self.contains(Self::CNP_RESERVED) as usize * size_of::<CnpReserved>()
            + self.contains(Self::SEQ_ETH) as usize * size_of::<SeqEth>()
    }
}

/// A BTH opcode that ferroce knows, with its properties. It fits one register, so asking for one costs no look-up.
#[derive(Clone, Copy)]
#[repr(align(8))]
pub struct Opcode {
    byte: u8,
    transport: Transport,
    kind: Kind,
    position: Position,
    extra: Extra,
    extensions: Extensions,
    header_len: u8,
}

const CNP_BYTE: u8 = 0x81;
/// The first of the opcodes that are left to manufacturers.
const EXTENDED_BYTE: u8 = 0xc0;
const SELECTIVE_BYTE: u8 = 0xc1;
/// The top bits of an RC opcode in the multipath mode.
const SEQUENCED: u8 = 0xe0;
const KINDS: usize = Kind::Cnp as usize + 1;

static BY_BYTE: [Option<Opcode>; 256] = {
    let mut table = [None; 256];
    let mut byte = 0;
    while byte < table.len() {
        table[byte] = Opcode::derive(byte as u8);
        byte += 1;
    }
    table
};

/// Indexed by transport, kind, position and extra.
static BY_MEANING: [[[[Option<Opcode>; 3]; 4]; KINDS]; 3] = {
    let mut table = [[[[None; 3]; 4]; KINDS]; 3];
    let mut byte = 0;
    while byte < EXTENDED_BYTE as usize {
        if let Some(op) = BY_BYTE[byte] {
            table[op.transport as usize][op.kind as usize][op.position as usize][op.extra as usize] = Some(op);
        }
        byte += 1;
    }
    table
};

impl Opcode {
    /// An ACK or a NAK.
    pub const RC_ACKNOWLEDGE: Self = Self::derive(0x11).unwrap();
    /// The response to an atomic request.
    pub const RC_ATOMIC_ACKNOWLEDGE: Self = Self::derive(0x12).unwrap();
    /// A datagram without immediate data.
    pub const UD_SEND_ONLY: Self = Self::derive(0x64).unwrap();
    /// A congestion notification. It may be meant for a QP of any type; the table files it under [`Transport::Rc`].
    pub const CNP: Self = Self::derive(CNP_BYTE).unwrap();

    /// An ACK or a NAK with a [`Report`](crate::extension::Report) as its payload. It is not standard.
    pub const EXTENDED_ACKNOWLEDGE: Self = Self::derive(EXTENDED_BYTE).unwrap();

    /// An ACK with a [`Sack`](crate::multipath::Sack) as its payload. It is not standard.
    pub const SELECTIVE_ACKNOWLEDGE: Self = Self::derive(SELECTIVE_BYTE).unwrap();

    /// The opcode with this meaning, if there is one. Kinds that never span packets are [`Position::Only`].
    #[inline]
    pub const fn new(transport: Transport, kind: Kind, position: Position, extra: Extra) -> Option<Self> {
        BY_MEANING[transport as usize][kind as usize][position as usize][extra as usize]
    }

    /// The opcode with this number, unless it is reserved or not implemented (RD, XRC, FLUSH).
    #[inline]
    pub const fn from_byte(byte: u8) -> Option<Self> {
        BY_BYTE[byte as usize]
    }

    /// Whether it is one that only ferroce knows.
    #[inline]
    pub const fn is_extension(self) -> bool {
        self.byte >= EXTENDED_BYTE
    }

    /// Whether it belongs to the [multipath](crate::multipath) mode.
    #[inline]
    pub const fn is_multipath(self) -> bool {
        self.byte >= SELECTIVE_BYTE
    }

    /// The multipath mode's form of an RC opcode. Any other stays as it is.
    #[inline]
    pub fn sequenced(self) -> Self {
        Self::from_byte(self.byte | SEQUENCED).filter(|_| self.byte & SEQUENCED == 0).unwrap_or(self)
    }

    /// The reverse of [`sequenced`](Self::sequenced).
    #[inline]
    pub fn standard(self) -> Self {
        Self::from_byte(self.byte & !SEQUENCED).filter(|_| self.byte >= SEQUENCED).unwrap_or(self)
    }

    /// The first byte of the BTH.
    #[inline]
    pub const fn byte(self) -> u8 {
        self.byte
    }

    /// The transport service.
    #[inline]
    pub const fn transport(self) -> Transport {
        self.transport
    }

    /// The operation.
    #[inline]
    pub const fn kind(self) -> Kind {
        self.kind
    }

    /// The packet's place in its message.
    #[inline]
    pub const fn position(self) -> Position {
        self.position
    }

    /// Whether the packet carries immediate data or a key to invalidate.
    #[inline]
    pub const fn extra(self) -> Extra {
        self.extra
    }

    /// The length of the BTH and all extension headers. A CNP's 16 reserved bytes count as a header.
    #[inline]
    pub const fn header_len(self) -> usize {
        self.header_len as usize
    }

    /// Whether a payload may follow the headers.
    #[inline]
    pub const fn has_payload(self) -> bool {
        matches!(self.kind, Kind::Send | Kind::Write | Kind::ReadResponse | Kind::AtomicWrite)
            || matches!(self.byte, EXTENDED_BYTE | SELECTIVE_BYTE)
    }

    #[inline]
    pub(crate) const fn has(self, extension: Extensions) -> bool {
        self.extensions.contains(extension)
    }

    const fn derive(byte: u8) -> Option<Self> {
        let (transport, (kind, position, extra)) = match (byte >> 5, operation(byte & 0x1f)) {
            _ if byte == CNP_BYTE => (Transport::Rc, (Kind::Cnp, Position::Only, Extra::None)),
            _ if matches!(byte, EXTENDED_BYTE | SELECTIVE_BYTE) => {
                (Transport::Rc, (Kind::Acknowledge, Position::Only, Extra::None))
            }
            (0 | 7, Some(op)) => (Transport::Rc, op),
            (1, Some(op @ (Kind::Send | Kind::Write, _, Extra::None | Extra::Immediate))) => (Transport::Uc, op),
            (3, Some(op @ (Kind::Send, Position::Only, Extra::None | Extra::Immediate))) => (Transport::Ud, op),
            _ => return None,
        };
        let extensions = match kind {
            Kind::Send => Extensions::DETH.when(matches!(transport, Transport::Ud)),
            Kind::Write | Kind::ReadRequest | Kind::AtomicWrite => Extensions::RETH.when(position.starts()),
            Kind::ReadResponse | Kind::Acknowledge => Extensions::AETH.when(!matches!(position, Position::Middle)),
            Kind::AtomicAcknowledge => Extensions::AETH.union(Extensions::ATOMIC_ACK_ETH),
            Kind::CompareSwap | Kind::FetchAdd => Extensions::ATOMIC_ETH,
            Kind::Cnp => Extensions::CNP_RESERVED,
        }
        .union(Extensions::IMM_OR_IETH.when(!matches!(extra, Extra::None)))
        .union(Extensions::SEQ_ETH.when(byte >= SEQUENCED));
        let header_len = (size_of::<Bth>() + extensions.len()) as u8;
        Some(Self { byte, transport, kind, position, extra, extensions, header_len })
    }
}

/// The meaning of an opcode's low five bits, which all transports share.
const fn operation(code: u8) -> Option<(Kind, Position, Extra)> {
    use Position::{First, Last, Middle, Only};
    const MESSAGE: [(Position, Extra); 6] = [
        (First, Extra::None),
        (Middle, Extra::None),
        (Last, Extra::None),
        (Last, Extra::Immediate),
        (Only, Extra::None),
        (Only, Extra::Immediate),
    ];
    const SINGLE: (Position, Extra) = (Only, Extra::None);
    let code = code as usize;
    let (kind, (position, extra)) = match code {
        0x00..=0x05 => (Kind::Send, MESSAGE[code]),
        0x06..=0x0b => (Kind::Write, MESSAGE[code - 0x06]),
        0x0c => (Kind::ReadRequest, SINGLE),
        0x0d..=0x10 => (Kind::ReadResponse, ([First, Middle, Last, Only][code - 0x0d], Extra::None)),
        0x11 => (Kind::Acknowledge, SINGLE),
        0x12 => (Kind::AtomicAcknowledge, SINGLE),
        0x13 => (Kind::CompareSwap, SINGLE),
        0x14 => (Kind::FetchAdd, SINGLE),
        0x16 => (Kind::Send, (Last, Extra::Invalidate)),
        0x17 => (Kind::Send, (Only, Extra::Invalidate)),
        0x1d => (Kind::AtomicWrite, SINGLE),
        _ => return None,
    };
    Some((kind, position, extra))
}

impl PartialEq for Opcode {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.byte == other.byte
    }
}

impl Eq for Opcode {}

impl fmt::Display for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let transport = match self.transport {
            Transport::Rc if self.is_multipath() => "Multipath RC",
            Transport::Rc => "RC",
            Transport::Uc => "UC",
            Transport::Ud => "UD",
        };
        let kind = match self.kind {
            Kind::Send => "SEND",
            Kind::Write => "RDMA WRITE",
            Kind::ReadRequest => "RDMA READ Request",
            Kind::ReadResponse => "RDMA READ Response",
            Kind::Acknowledge if self.byte == EXTENDED_BYTE => "Extended Acknowledge",
            Kind::Acknowledge if self.byte == SELECTIVE_BYTE => "Selective Acknowledge",
            Kind::Acknowledge => "Acknowledge",
            Kind::AtomicAcknowledge => "Atomic Acknowledge",
            Kind::CompareSwap => "CmpSwap",
            Kind::FetchAdd => "FetchAdd",
            Kind::AtomicWrite => "ATOMIC WRITE",
            Kind::Cnp => return f.write_str("CNP"),
        };
        write!(f, "{transport} {kind}")?;
        if matches!(self.kind, Kind::Send | Kind::Write | Kind::ReadResponse) {
            write!(f, " {:?}", self.position)?;
        }
        match self.extra {
            Extra::None => Ok(()),
            extra => write!(f, " with {extra:?}"),
        }
    }
}

impl fmt::Debug for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({:#04x})", self.byte)
    }
}
