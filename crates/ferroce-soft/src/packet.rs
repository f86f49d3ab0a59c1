//! A packet on its way out, and what takes it.

use ferroce_dma::guarded;
use ferroce_engine::{Extent, Fault, Payload, Route};
use ferroce_wire::Headers;
use ferroce_wire::icrc::Icrc;

/// A packet that is yet to be built.
#[derive(Clone, Copy)]
pub(crate) struct TxPacket<'a> {
    pub(crate) headers: &'a Headers,
    pub(crate) payload: Payload<'a>,
    /// A bit of the packet to invert after the ICRC is computed.
    pub(crate) flip: Option<u64>,
}

impl TxPacket<'_> {
    #[inline]
    pub(crate) fn packet_len(&self) -> usize {
        self.headers.packet_len(self.payload.size())
    }

    /// Inverts that bit in the built `packet`.
    #[inline]
    pub(crate) fn damage(&self, packet: &mut [u8]) {
        if let Some(bit) = self.flip {
            packet[(bit / 8) as usize] ^= 1 << (bit % 8);
        }
    }
}

/// Where packets go next.
pub(crate) trait Sink {
    fn has_room(&self) -> bool;

    fn push(&mut self, route: &Route, tx_packet: TxPacket<'_>) -> Result<(), Fault>;

    /// Follows the packet just pushed with more of its message, as [`Link::send_more`](ferroce_engine::Link::send_more) says.
    fn push_run(&mut self, _headers: &Headers, _memory: Extent, _mtu: u32) -> u32 {
        0
    }
}

/// Copies `payload` to `bytes`, which has its size. The checksum is of the copy, as the source may be changing.
#[inline]
pub(crate) fn gather(payload: Payload<'_>, mut bytes: &mut [u8], mut icrc: Option<&mut Icrc>) -> Result<(), Fault> {
    match payload {
        Payload::Bytes(source) => {
            bytes.copy_from_slice(source);
            if let Some(icrc) = icrc {
                icrc.update(source);
            }
        }
        Payload::Memory(extents) => {
            for extent in extents {
                let (source, piece) =
                    (extent.addr as *const u8, bytes.split_off_mut(..extent.len as usize).ok_or(Fault)?);
                // SAFETY: the engine names only memory that the program has registered for the device to read, and
                // opening the link has installed the guard.
                let copied = unsafe {
                    match icrc.as_deref_mut() {
                        Some(icrc) => guarded::read_checksummed(source, piece, icrc),
                        None => guarded::read(source, piece),
                    }
                };
                copied.map_err(|_| Fault)?;
            }
        }
    }
    Ok(())
}
