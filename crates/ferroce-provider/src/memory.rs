//! Memory regions and windows.

use crate::{MrHandle, MwHandle, PdHandle};

bitflags::bitflags! {
    /// What may be done to memory. Local reading is always allowed.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Access: u32 {
        /// Receives, and the results of READs and atomics, may land in it.
        const LOCAL_WRITE = 1 << 0;
        /// Peers may WRITE it.
        const REMOTE_WRITE = 1 << 1;
        /// Peers may READ it.
        const REMOTE_READ = 1 << 2;
        /// Peers may run atomics on it.
        const REMOTE_ATOMIC = 1 << 3;
        /// Windows may be bound to it.
        const MW_BIND = 1 << 4;
        /// Peers address it by offset.
        const ZERO_BASED = 1 << 5;
        /// Its pages are found when they are used, not pinned at registration.
        const ON_DEMAND = 1 << 6;
        /// It is made of huge pages; a hint for on-demand regions.
        const HUGETLB = 1 << 7;
        /// Writes to it may land out of order. Devices that cannot do so ignore this.
        const RELAXED_ORDERING = 1 << 20;
    }
}

/// The memory to register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MrInit {
    /// The address of the first byte; for a dma-buf, its offset in the buffer.
    pub addr: u64,
    /// The length in bytes.
    pub length: u64,
    /// The address by which work requests, ours and peers', name the first byte.
    pub iova: u64,
    /// The rights.
    pub access: Access,
}

impl MrInit {
    /// A region that work requests address as the process does.
    pub const fn new(addr: u64, length: u64, access: Access) -> Self {
        Self { addr, length, iova: addr, access }
    }
}

/// What re-registration changes. `None` keeps a property.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MrChange {
    /// A new address and length. The address is also the new iova.
    pub range: Option<(u64, u64)>,
    /// A new protection domain.
    pub pd: Option<PdHandle>,
    /// New rights.
    pub access: Option<Access>,
}

/// A registered region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mr {
    /// Its name in later calls.
    pub handle: MrHandle,
    /// The key for our own scatter/gather entries.
    pub lkey: u32,
    /// The key for peers.
    pub rkey: u32,
}

crate::verbs_enum! {
    /// How a memory window is bound and unbound.
    MwType {
        /// Any QP of the domain serves it. Binding again replaces the binding; length 0 ends it.
        Type1 = 1 => "TYPE_1",
        /// Only the QP that bound it serves it, and it must be invalidated before the next bind.
        Type2 = 2 => "TYPE_2",
    }
}

/// An allocated memory window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mw {
    /// Its name in later calls.
    pub handle: MwHandle,
    /// Its key before the first bind, from which [`next_rkey`] makes the later ones.
    pub rkey: u32,
}

/// The key for a window's next bind: the same window, with the next tag in the low byte.
pub const fn next_rkey(rkey: u32) -> u32 {
    rkey & !0xff | rkey.wrapping_add(1) & 0xff
}
