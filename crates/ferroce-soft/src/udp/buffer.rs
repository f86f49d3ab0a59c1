//! Memory for packets, which starts in the middle of a page.
//!
//! The other side of a copy mostly starts at a page boundary. Where the destination's offset in its page is just beyond
//! the source's, the processor takes each load for one of the last stores, and the copy is up to three times slower.

use std::ops::{Deref, DerefMut};

const PAGE: usize = 4096;

/// Zeros at first. It should be so long that the allocator maps it, and untouched pages cost nothing.
pub(super) struct Buffer {
    bytes: Box<[u8]>,
    start: usize,
}

impl Buffer {
    /// It has at least `len` bytes.
    pub(super) fn new(len: usize) -> Self {
        let bytes: Box<[u8]> = vec![0; len + PAGE].into();
        Self { start: (PAGE / 2).wrapping_sub(bytes.as_ptr().addr()) % PAGE, bytes }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[self.start..]
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..]
    }
}
