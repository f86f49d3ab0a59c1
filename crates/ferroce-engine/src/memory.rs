//! The engine's only way to the program's memory.

use ferroce_sync::atomic::AtomicU64;
use ferroce_sync::atomic::Ordering::Relaxed;
use ferroce_wire::Headers;

/// A run of the program's memory, whose key, range and rights have been checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    /// The address of the first byte in the process.
    pub addr: u64,
    /// The length in bytes.
    pub len: u32,
}

impl Extent {
    /// Its whole pieces of `len` bytes, in order.
    #[inline]
    pub fn pieces(self, len: u32) -> impl Iterator<Item = Self> {
        (0..self.len / len).map(move |index| Self { addr: self.addr + u64::from(index * len), len })
    }
}

/// The memory is no longer mapped, or no longer allows the access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault;

/// Carries out the accesses that the engine has allowed.
///
/// A packet's payload is not read here: the [`Link`](crate::Link) gathers it, with its checksum.
pub trait Memory {
    /// Copies a request's inline data, which is in no region.
    fn read(&self, addr: u64, bytes: &mut [u8]) -> Result<(), Fault>;

    /// Places `bytes`, the last of them last. An aligned 1, 2, 4 or 8 bytes are one store.
    fn write(&self, addr: u64, bytes: &[u8]) -> Result<(), Fault>;

    /// Copies registered memory into a lane. An aligned 1, 2, 4 or 8 bytes are one load.
    fn read_to_lane(&self, addr: u64, span: Span<'_>) -> Result<(), Fault> {
        let mut bytes = vec![0; span.len()];
        self.read(addr, &mut bytes).map(|()| span.fill(&bytes))
    }

    /// As [`write`](Self::write), with the bytes in a lane.
    fn write_from_lane(&self, addr: u64, span: Span<'_>) -> Result<(), Fault> {
        self.write(addr, &span.bytes().collect::<Vec<_>>())
    }

    /// The same on the fast path, which a device that [watches requests](Self::on_lane_request) never takes.
    #[inline(always)]
    fn write_short(&self, addr: u64, span: Span<'_>) -> Result<(), Fault> {
        self.write_from_lane(addr, span)
    }

    /// Comes before a request from a lane is carried out, for a caller that watches them as it would packets.
    fn on_lane_request(&self, _qp_num: u32, _headers: &Headers) {}

    /// Adds to an aligned word, and returns its old value.
    fn fetch_add(&self, addr: u64, add: u64) -> Result<u64, Fault>;

    /// Replaces an aligned word if it equals `compare`, and returns its old value.
    fn compare_swap(&self, addr: u64, compare: u64, swap: u64) -> Result<u64, Fault>;
}

/// Bytes in a lane. The process at its other end could be changing them, so they may only be copied.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    words: &'a [AtomicU64],
    offset: usize,
    len: usize,
}

impl<'a> Span<'a> {
    /// The first `len` bytes of `words`, if there are so many.
    #[inline(always)]
    pub(crate) fn new(words: &'a [AtomicU64], len: usize) -> Option<Self> {
        (len <= words.len() * 8).then_some(Self { words, offset: 0, len })
    }

    #[inline(always)]
    pub(crate) fn part(self, at: usize, len: usize) -> Self {
        assert!(at + len <= self.len);
        Self { offset: self.offset + at, len, ..self }
    }

    /// The bytes, which lie within atomics.
    #[inline(always)]
    pub fn as_ptr(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(
            self.words.as_ptr().cast::<u8>().cast_mut().wrapping_add(self.offset),
            self.len,
        )
    }

    /// Its first two words, if it starts with a word and has so many.
    pub(crate) fn first_words(&self) -> Option<[u64; 2]> {
        let words = self.words.first_chunk().filter(|_| self.offset == 0 && self.len >= 16)?;
        Some(words.each_ref().map(|word| word.load(Relaxed)))
    }

    fn bytes(&self) -> impl Iterator<Item = u8> {
        self.words.iter().flat_map(|word| word.load(Relaxed).to_ne_bytes()).skip(self.offset).take(self.len)
    }

    /// Stores as many `bytes` as it is long. The rest of its last word may be overwritten.
    #[inline(always)]
    pub(crate) fn fill(&self, bytes: &[u8]) {
        let (mut words, before) = (self.words[self.offset / 8..].iter(), self.offset % 8);
        let mut bytes = bytes;
        if let Some(word) = (before > 0).then(|| words.next()).flatten() {
            let (mut merged, taken) = (word.load(Relaxed).to_ne_bytes(), bytes.len().min(8 - before));
            merged[before..][..taken].copy_from_slice(&bytes[..taken]);
            word.store(u64::from_ne_bytes(merged), Relaxed);
            bytes = &bytes[taken..];
        }
        let (whole, rest) = bytes.as_chunks();
        whole.iter().zip(&mut words).for_each(|(bytes, word)| word.store(u64::from_ne_bytes(*bytes), Relaxed));
        if let Some(word) = words.next().filter(|_| !rest.is_empty()) {
            word.store(u64::from_le(rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte))), Relaxed);
        }
    }
}

/// A payload that has arrived, in a packet or in a lane.
pub(crate) trait Source: Copy {
    fn len(&self) -> usize;

    /// Places its bytes from `at` on in `extent`.
    fn place(&self, memory: &impl Memory, extent: Extent, at: usize) -> Result<(), Fault>;
}

impl Source for &[u8] {
    #[inline(always)]
    fn len(&self) -> usize {
        <[u8]>::len(self)
    }

    #[inline(always)]
    fn place(&self, memory: &impl Memory, extent: Extent, at: usize) -> Result<(), Fault> {
        memory.write(extent.addr, &self[at..][..extent.len as usize])
    }
}

impl Source for Span<'_> {
    #[inline(always)]
    fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    fn place(&self, memory: &impl Memory, extent: Extent, at: usize) -> Result<(), Fault> {
        memory.write_from_lane(extent.addr, self.part(at, extent.len as usize))
    }
}
