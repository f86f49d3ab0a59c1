//! The headers as they lie in a packet: big-endian and unaligned.

use bytemuck::{Pod, Zeroable};

/// Base transport header.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Bth {
    pub opcode: u8,
    /// Solicited event, MigReq, pad count and header version.
    pub flags: u8,
    pub pkey: [u8; 2],
    /// FECN and BECN. Switches may change this byte, so the ICRC leaves it out.
    pub congestion: u8,
    pub dest_qp: U24,
    pub ack: u8,
    pub psn: U24,
}

impl Bth {
    pub(crate) const SOLICITED: u8 = 0x80;
    pub(crate) const MIGREQ: u8 = 0x40;
    pub(crate) const PAD_SHIFT: u8 = 4;
    pub(crate) const VERSION_MASK: u8 = 0x0f;
    pub(crate) const FECN: u8 = 0x80;
    pub(crate) const BECN: u8 = 0x40;
    pub(crate) const ACK_REQUEST: u8 = 0x80;

    pub(crate) fn pad_count(&self) -> usize {
        usize::from(self.flags >> Self::PAD_SHIFT & 3)
    }
}

/// Datagram extended transport header.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Deth {
    pub qkey: [u8; 4],
    pub reserved: u8,
    pub src_qp: U24,
}

/// The multipath mode's header: a reserved byte, and a [`Sequencing`](crate::multipath::Sequencing).
pub(crate) type SeqEth = [u8; 8];

/// RDMA extended transport header.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Reth {
    pub va: [u8; 8],
    pub rkey: [u8; 4],
    pub dma_len: [u8; 4],
}

/// Atomic extended transport header.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct AtomicEth {
    pub va: [u8; 8],
    pub rkey: [u8; 4],
    pub swap_add: [u8; 8],
    pub compare: [u8; 8],
}

/// ACK extended transport header.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Aeth {
    pub syndrome: u8,
    pub msn: U24,
}

/// Atomic ACK extended transport header: the original value.
pub(crate) type AtomicAckEth = [u8; 8];

/// Immediate data or, in the same place, the invalidate extended transport header.
pub(crate) type ImmDt = [u8; 4];

/// The reserved bytes after the BTH of a congestion notification.
pub(crate) type CnpReserved = [u8; 16];

/// A 24-bit field. Conversion from `u32` drops the top byte.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct U24([u8; 3]);

impl From<u32> for U24 {
    #[inline]
    fn from(value: u32) -> Self {
        let [_, bytes @ ..] = value.to_be_bytes();
        Self(bytes)
    }
}

impl From<U24> for u32 {
    #[inline]
    fn from(U24([high, middle, low]): U24) -> Self {
        Self::from_be_bytes([0, high, middle, low])
    }
}

/// Views the front of `bytes` as a header and moves past it.
#[inline]
pub(crate) fn take<'a, T: Pod>(bytes: &mut &'a [u8]) -> Option<&'a T> {
    bytemuck::try_from_bytes(bytes.split_off(..size_of::<T>())?).ok()
}

/// Writes a header to the front of `buffer` and moves past it.
#[inline]
pub(crate) fn put<T: Pod>(buffer: &mut &mut [u8], header: T) {
    let front = buffer.split_off_mut(..size_of::<T>()).expect("the buffer is shorter than the headers");
    front.copy_from_slice(bytemuck::bytes_of(&header));
}
