//! Memory that is set aside when a connection begins, because none of its later steps can be refused.

use ferroce_provider::Result;

use crate::allocation::{check_memory, no_memory};

/// More than a connection's waiting messages, timers and events ever take together.
const PER_CONNECTION: usize = 2 << 10;
/// So few connections are served by what [`check_memory`] keeps free.
const FEW: usize = 16;
/// Enough for an allocator to grow its heap by one step.
const BLOCK: usize = 256 << 10;

/// Blocks that are never written, so they cost addresses but no pages.
#[derive(Default)]
pub(super) struct Reserve(Vec<Vec<u8>>);

const fn blocks_for(connections: usize) -> usize {
    (connections.saturating_sub(FEW) * PER_CONNECTION).div_ceil(BLOCK)
}

impl Reserve {
    /// Fails unless it can hold the memory for that many connections.
    pub(super) fn fill(&mut self, connections: usize) -> Result<()> {
        while self.0.len() < blocks_for(connections) {
            check_memory(BLOCK)?;
            let mut block = Vec::new();
            block.try_reserve_exact(BLOCK).map_err(no_memory)?;
            self.0.push(block);
        }
        Ok(())
    }

    /// Frees what that many connections do not need, and more if a step would otherwise find no memory.
    pub(super) fn draw(&mut self, connections: usize) {
        self.0.truncate(blocks_for(connections));
        while !self.0.is_empty() && check_memory(0).is_err() {
            self.0.pop();
        }
    }
}
