//! Work requests.

use crate::{Access, AhHandle, MrHandle, MwHandle, WcOpcode};

/// A scatter/gather entry: one piece of a local buffer. Laid out as `ibv_sge`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Sge {
    /// The first byte, as its region addresses it. For inline data, its address in the process.
    pub addr: u64,
    /// The length in bytes.
    pub length: u32,
    /// The region's local key; ignored for inline data.
    pub lkey: u32,
}

/// A place in a peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    /// The address, as the peer's region counts.
    pub addr: u64,
    /// The key of the peer's region or window.
    pub rkey: u32,
}

/// What a memory window is to show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bind {
    /// The window.
    pub mw: MwHandle,
    /// Its new key. For a type 1 window this must be [`next_rkey`](crate::next_rkey) of the last.
    pub rkey: u32,
    /// The region; `None` only with length 0, which unbinds a type 1 window.
    pub mr: Option<MrHandle>,
    /// The first byte, as the region addresses it.
    pub addr: u64,
    /// The length in bytes.
    pub length: u64,
    /// The remote rights, and optionally [`Access::ZERO_BASED`].
    pub access: Access,
}

/// What a send request does. Immediates and operands are in host order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SendOp {
    /// Fills the peer's next receive.
    Send,
    /// A SEND whose completion at the peer carries this immediate.
    SendWithImm(u32),
    /// A SEND that also invalidates the peer's window with this key.
    SendWithInvalidate(u32),
    /// Writes the peer's memory.
    Write(Remote),
    /// A WRITE that also uses up a receive, whose completion carries this immediate.
    WriteWithImm(Remote, u32),
    /// Reads the peer's memory.
    Read(Remote),
    /// Adds to an aligned 64-bit word, and returns its old value.
    FetchAdd {
        /// The word.
        remote: Remote,
        /// The amount.
        add: u64,
    },
    /// Replaces an aligned 64-bit word if it has a given value, and returns its old value.
    CompareSwap {
        /// The word.
        remote: Remote,
        /// The value that it must have.
        compare: u64,
        /// Its new value.
        swap: u64,
    },
    /// Stores these bytes in an aligned word, all at once. It has no gather list.
    AtomicWrite(Remote, [u8; 8]),
    /// Binds a window of either type.
    BindWindow(Bind),
    /// Invalidates our own type 2 window with this key.
    LocalInvalidate(u32),
}

impl SendOp {
    /// The opcode of this request's completion.
    #[inline]
    pub const fn wc_opcode(&self) -> WcOpcode {
        match self {
            Self::Send | Self::SendWithImm(_) | Self::SendWithInvalidate(_) => WcOpcode::Send,
            Self::Write(_) | Self::WriteWithImm(..) => WcOpcode::Write,
            Self::Read(_) => WcOpcode::Read,
            Self::FetchAdd { .. } => WcOpcode::FetchAdd,
            Self::CompareSwap { .. } => WcOpcode::CompareSwap,
            Self::AtomicWrite(..) => WcOpcode::AtomicWrite,
            Self::BindWindow(_) => WcOpcode::BindWindow,
            Self::LocalInvalidate(_) => WcOpcode::LocalInvalidate,
        }
    }
}

bitflags::bitflags! {
    /// Options of a send request.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct SendFlags: u32 {
        /// It waits until earlier READs and atomics have completed.
        const FENCE = 1 << 0;
        /// It has a completion even if it succeeds.
        const SIGNALED = 1 << 1;
        /// It wakes a peer that waits for solicited completions only.
        const SOLICITED = 1 << 2;
        /// Its data is copied during the post, and needs no region.
        const INLINE = 1 << 3;
    }
}

/// Where a datagram goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UdDestination {
    /// The path.
    pub ah: AhHandle,
    /// The peer's QP, or `0xff_ffff` for a multicast group.
    pub qp_num: u32,
    /// The peer's Q_Key. With the top bit set, our own QP's is sent instead.
    pub qkey: u32,
}

/// A request for a send queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SendWr<'a> {
    /// A value of the caller's, returned in the completion.
    pub wr_id: u64,
    /// What to do.
    pub op: SendOp,
    /// The local buffer.
    pub sg_list: &'a [Sge],
    /// Options.
    pub flags: SendFlags,
    /// The destination, on a UD QP.
    pub destination: Option<UdDestination>,
}

impl<'a> SendWr<'a> {
    /// A request for a connected QP.
    #[inline]
    pub const fn new(wr_id: u64, op: SendOp, sg_list: &'a [Sge], flags: SendFlags) -> Self {
        Self { wr_id, op, sg_list, flags, destination: None }
    }
}

/// A request for a receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecvWr<'a> {
    /// A value of the caller's, returned in the completion.
    pub wr_id: u64,
    /// The buffer to fill.
    pub sg_list: &'a [Sge],
}
