//! What sessions put on the wire: SENDs that each start with a header, in big-endian fields.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0 | the [`Kind`] |
//! | 1 to 3 | zero, and ignored |
//! | 4 to 7 | how many receives the sender has posted since its last message |
//! | 8 to 11 | how much of its window the sender's program has freed since then |
//! | 12 to 15 | the number of the call that this is or answers |
//!
//! Each side starts with a [`Hello`], whose header grants the first receives and the whole window.

use crate::Result;
use crate::descriptor::Format;

pub(super) const HEADER_LEN: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Hello = 1,
    /// Nothing but the header.
    Credit,
    Data,
    Call,
    /// A call whose bytes start with a `RemoteRegion`.
    CallWithMemory,
    Reply,
    /// The program dropped the call without an answer.
    NoReply,
    /// No more data or calls follow. Replies may.
    End,
}

impl Kind {
    /// Whether it waits for the program to read it, and so counts against the window.
    pub(super) fn uses_window(self) -> bool {
        matches!(self, Self::Data | Self::Call | Self::CallWithMemory)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Header {
    pub(super) kind: Kind,
    pub(super) receives: u32,
    pub(super) window: u32,
    pub(super) call: u32,
}

impl Header {
    pub(super) fn emit(self, message: &mut [u8]) {
        let words = [(self.kind as u32) << 24, self.receives, self.window, self.call];
        message[..HEADER_LEN].copy_from_slice(words.map(u32::to_be_bytes).as_flattened());
    }

    pub(super) fn parse(message: &[u8]) -> Option<Self> {
        use Kind::*;
        let &[[kind, ..], receives, window, call, ..] = message.as_chunks::<4>().0 else { return None };
        let kinds = [Hello, Credit, Data, Call, CallWithMemory, Reply, NoReply, End];
        let [receives, window, call] = [receives, window, call].map(u32::from_be_bytes);
        Some(Self { kind: kinds.into_iter().find(|&known| known as u8 == kind)?, receives, window, call })
    }
}

const HELLO: Format<{ Hello::LEN }> = Format { name: "the greeting of a session", tag: *b"FSE", version: 1 };

/// What follows the header of a side's first message.
pub(super) struct Hello {
    pub(super) is_stream: bool,
    /// Whether its QP serves WRITEs, and so can be probed.
    pub(super) takes_writes: bool,
    /// The length of the receives that were posted before the session began, and that of later ones.
    pub(super) first_len: u32,
    pub(super) later_len: u32,
}

impl Hello {
    const LEN: usize = 16;

    pub(super) fn to_bytes(&self) -> [u8; Self::LEN] {
        let flags = [self.is_stream.into(), self.takes_writes.into(), 0, 0];
        HELLO.emit(&[&flags, &self.first_len.to_be_bytes(), &self.later_len.to_be_bytes()])
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut fields = HELLO.parse(bytes)?;
        let [is_stream, takes_writes, _, _] = fields.take().map(|flag| flag != 0);
        let (first_len, later_len) = (u32::from_be_bytes(fields.take()), u32::from_be_bytes(fields.take()));
        Ok(Self { is_stream, takes_writes, first_len, later_len })
    }
}
