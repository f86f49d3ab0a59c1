//! Who owns memory while the device uses it.
//!
//! A post moves the memory into a slot, and names the slot in the `wr_id`. Polling that `wr_id` moves it out again.
//! The program's own identifier rides in the slot, so nothing that it chooses can release a buffer.
//!
//! | `wr_id` of | bit 63 | bits 62 to 24 | bits 23 to 0 |
//! |---|---|---|---|
//! | a QP's own queue | 0 | the request's sequence number | the queue's route in its CQ, never 0 |
//! | a shared receive queue | 1 | the queue's number in this process | the slot |
//!
//! QP numbers play no part, so their reuse cannot matter. A route is reused, but the next queue on it continues the
//! sequence numbers of the last: completions left behind by a destroyed or reset QP name slots that no longer exist.
//!
//! The inlined paths hold memory in `ManuallyDrop`, and pass it to cold functions only by value. Any destructor that
//! could run, even on a panic, takes its address, and so moves it from registers to the stack.

mod batch;
mod error_state;
mod held;
mod ring;
mod routes;
mod set_aside;
mod shared;

pub(crate) use batch::{CHUNK, ReceiveBatch, entries_per_call};
pub(crate) use error_state::ErrorState;
pub(crate) use held::{AddressHandle, Channel, CqCore};
pub(crate) use ring::{Consumer, Producer};
pub(crate) use routes::{Registry, Routes};
pub(crate) use set_aside::SetAside;
pub(crate) use shared::SharedSlots;

use crate::memory::Binding;
use crate::{Local, WcOpcode};

pub(crate) const INDEX_BITS: u32 = 24;
pub(crate) const INDEX_MASK: u64 = (1 << INDEX_BITS) - 1;
pub(crate) const SHARED: u64 = 1 << 63;
pub(crate) const SEQUENCE_MASK: u64 = (SHARED - 1) >> INDEX_BITS;

/// A request in flight.
pub(crate) struct Slot {
    /// The program's identifier.
    pub(crate) id: u64,
    pub(crate) local: Local,
    pub(crate) keep: Option<Keep>,
    /// The length of the local memory.
    pub(crate) len: u32,
    pub(crate) opcode: WcOpcode,
    /// Whether the program gets a completion even if it succeeds.
    pub(crate) report: bool,
}

impl Slot {
    #[inline]
    pub(crate) fn receive(id: u64, local: Local) -> Self {
        Self { id, local, keep: None, len: 0, opcode: WcOpcode::Recv, report: true }
    }
}

/// What else a request needs kept.
pub(crate) enum Keep {
    Path {
        _handle: std::sync::Arc<AddressHandle>,
    },
    Window(Binding),
    /// When it was posted, in nanoseconds, since its latency is measured.
    Start(u64),
}

/// An empty `Vec` for a queue's `len` slots, whose number is the program's choice and may be too large.
pub(crate) fn room_for<T>(len: usize) -> crate::Result<Vec<T>> {
    let mut slots = Vec::new();
    let refusal =
        |_| crate::error::constant_error!(ENOMEM, "memory has run out; make smaller queues, or raise `ulimit -v`");
    slots.try_reserve_exact(len).map(|()| slots).map_err(refusal)
}
