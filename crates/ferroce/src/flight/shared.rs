//! The slots of a shared receive queue.

use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use slab::Slab;

use super::{ErrorState, INDEX_BITS, INDEX_MASK, SHARED, Slot};
use crate::error::constant_error;
use crate::usage::Gauge;
use crate::{Local, QpType, Result, WcStatus, lock, raw};

/// The receives in flight. They complete in any order, on any thread, so they take a lock where a QP's own do not.
pub(crate) struct SharedSlots {
    pub(crate) number: u64,
    pub(crate) state: Mutex<State>,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) slots: Slab<Slot>,
    /// By QP number, which is good enough for explanations and decides nothing about memory.
    error_states: FxHashMap<u32, Arc<ErrorState>>,
    /// That of any UD QP that it serves or has served.
    datagrams: Option<Arc<ErrorState>>,
    serves_connections: bool,
}

impl SharedSlots {
    /// Moves `local` into a slot, and returns the `wr_id` that names it.
    pub(crate) fn insert(&self, id: u64, local: &mut Local) -> Result<u64> {
        let slots = &mut lock(&self.state).slots;
        if slots.vacant_key() as u64 > INDEX_MASK {
            return Err(constant_error!(
                QueueFull,
                ENOMEM,
                "the shared receive queue already holds 16,777,216 buffers"
            ));
        }
        Ok(SHARED | self.number << INDEX_BITS | slots.insert(Slot::receive(id, std::mem::take(local))) as u64)
    }

    /// Takes back the memory of a receive that the provider refused.
    pub(crate) fn remove(&self, wr_id: u64) -> Local {
        lock(&self.state).slots.remove((wr_id & INDEX_MASK) as usize).local
    }

    /// The receive that `wc` completes, and its QP where the completion depends on that.
    ///
    /// A slot is emptied only by its own completion, and queue numbers are not reused, so none can be stale.
    pub(crate) fn take(&self, wc: &raw::WorkCompletion) -> Option<(Slot, Option<Arc<ErrorState>>)> {
        let mut state = lock(&self.state);
        let slot = state.slots.try_remove((wc.wr_id & INDEX_MASK) as usize)?;
        let succeeded = wc.status == WcStatus::Success;
        if succeeded && state.datagrams.is_none() {
            return Some((slot, None));
        }
        // If the QP is gone, it still matters whether its message begins with a datagram's header.
        let is_datagram = succeeded && (!state.serves_connections || wc.flags.contains(raw::WcFlags::GRH));
        Some((slot, state.error_states.get(&wc.qp_num).or(state.datagrams.as_ref().filter(|_| is_datagram)).cloned()))
    }

    pub(crate) fn add_qp(&self, qp_num: u32, error_state: &Arc<ErrorState>) {
        let mut state = lock(&self.state);
        match error_state.qp_type {
            QpType::Ud => state.datagrams = Some(Arc::clone(error_state)),
            _ => state.serves_connections = true,
        }
        state.error_states.insert(qp_num, Arc::clone(error_state));
    }

    pub(crate) fn remove_qp(&self, qp_num: u32) {
        lock(&self.state).error_states.remove(&qp_num);
    }
}

impl Gauge for SharedSlots {
    fn level(&self) -> u64 {
        lock(&self.state).slots.len() as u64
    }
}
