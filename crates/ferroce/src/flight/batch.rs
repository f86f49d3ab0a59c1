//! Requests that go to the provider in one call.

use arrayvec::ArrayVec;

use crate::raw::{RecvWr, Sge};

/// The most requests handed to the provider in one call.
pub(crate) const CHUNK: usize = 64;

/// The most scatter/gather entries that one call stages for a queue, the first request that does not fit included.
pub(crate) fn entries_per_call(depth: u32, max_sge: u32) -> usize {
    max_sge as usize * CHUNK.min(depth as usize + 1)
}

/// Receives whose scatter lists lie one after another in a `Vec`, which may move until the last is added.
#[derive(Default)]
pub(crate) struct ReceiveBatch(ArrayVec<(u64, usize), CHUNK>);

impl ReceiveBatch {
    /// Adds a receive whose entries end at index `end`.
    pub(crate) fn push(&mut self, wr_id: u64, end: usize) {
        self.0.push((wr_id, end));
    }

    pub(crate) fn requests<'a>(&self, entries: &'a [Sge]) -> ArrayVec<RecvWr<'a>, CHUNK> {
        let mut start = 0;
        let request = |&(wr_id, end)| RecvWr { wr_id, sg_list: &entries[std::mem::replace(&mut start, end)..end] };
        self.0.iter().map(request).collect()
    }
}
