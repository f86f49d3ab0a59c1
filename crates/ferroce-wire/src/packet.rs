//! Parsing of received packets.

use core::fmt;

use crate::layout::{Bth, take};
use crate::{Headers, ICRC_LEN, Opcode};

/// A well-formed packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet<'a> {
    /// The transport headers.
    pub headers: Headers,
    /// The payload, without padding.
    pub payload: &'a [u8],
}

impl<'a> Packet<'a> {
    /// Parses the payload of a UDP datagram. The ICRC must be there, but is not checked: that needs the addresses.
    #[inline(always)]
    pub fn parse(datagram: &'a [u8]) -> Result<Self, ParseError> {
        let truncated = ParseError::Truncated { len: datagram.len() };
        let (mut rest, _icrc) = datagram.split_last_chunk::<ICRC_LEN>().ok_or(truncated)?;
        let bth: &Bth = take(&mut rest).ok_or(truncated)?;
        let version = bth.flags & Bth::VERSION_MASK;
        if version != 0 {
            return Err(ParseError::Version(version));
        }
        let opcode = Opcode::from_byte(bth.opcode).ok_or(ParseError::UnknownOpcode(bth.opcode))?;
        let headers = Headers::parse(opcode, bth, &mut rest).ok_or(truncated)?;
        if rest.len() % 4 != 0 {
            return Err(ParseError::Unaligned { len: datagram.len() });
        }
        if !rest.is_empty() && !opcode.has_payload() {
            return Err(ParseError::UnexpectedPayload(opcode));
        }
        let payload_len = rest.len().checked_sub(bth.pad_count()).ok_or(truncated)?;
        Ok(Self { headers, payload: &rest[..payload_len] })
    }
}

/// Why a datagram is not a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ParseError {
    /// The datagram is too short for its headers, padding and ICRC.
    Truncated {
        /// Its length.
        len: usize,
    },
    /// The datagram is not padded to a multiple of four bytes.
    Unaligned {
        /// Its length.
        len: usize,
    },
    /// The transport header version is not 0.
    Version(u8),
    /// The opcode is reserved or not implemented.
    UnknownOpcode(u8),
    /// Bytes follow the headers of an opcode that has no payload.
    UnexpectedPayload(Opcode),
}

impl fmt::Display for ParseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Truncated { len } => write!(f, "{len} bytes are too few for the headers, padding and ICRC"),
            Self::Unaligned { len } => write!(f, "the packet's length, {len}, is not a multiple of 4"),
            Self::Version(version) => write!(f, "the transport header version is {version}, not 0"),
            Self::UnknownOpcode(byte) => write!(f, "opcode {byte:#04x} is reserved or not supported"),
            Self::UnexpectedPayload(opcode) => write!(f, "{opcode} must have no payload"),
        }
    }
}

impl core::error::Error for ParseError {}
