//! One packet(7) socket for all interfaces of a network namespace.
//!
//! It receives through a mapped ring. `net.core.rmem_max` would hold a socket buffer to less than the hosts may send
//! at once, and the ring also tells when each frame was sent.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, SystemTime};
use std::{mem, slice};

use libc::{c_int, sockaddr_ll, socklen_t, tpacket2_hdr};
use memmap2::{MmapOptions, MmapRaw};
use nix::errno::Errno;
use socket2::{Domain, Protocol, SockAddr, SockAddrStorage, Socket, Type};

const RING_BYTES: usize = 32 << 20;
/// The kernel allocates a ring in blocks, which no slot may straddle.
const BLOCK_BYTES: usize = 128 << 10;
/// What a slot holds beside the IP packet: the kernel's headers, padding, and the Ethernet header.
const SLOT_OVERHEAD: usize = 128;

/// A `virtio_net_hdr`, which says where the kernel has left a checksum for the interface to fill in.
pub(super) type Offload = [u8; 10];
pub(super) const NO_OFFLOAD: Offload = [0; _];

pub(super) struct PacketSocket {
    socket: Socket,
    ring: MmapRaw,
    slot_bytes: usize,
    next_slot: usize,
    dropped: u64,
}

pub(super) struct Received {
    pub interface: u32,
    pub time: SystemTime,
    pub offload: Offload,
}

impl PacketSocket {
    /// No interface may have a larger MTU, or pass on GSO batches.
    pub(super) fn open(mtu: u32) -> io::Result<Self> {
        let all = Protocol::from(c_int::from((libc::ETH_P_ALL as u16).to_be()));
        let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), Some(all))?;
        let slot_bytes = (mtu as usize + SLOT_OVERHEAD).next_multiple_of(libc::TPACKET_ALIGNMENT);
        let blocks = RING_BYTES / BLOCK_BYTES;
        let layout = libc::tpacket_req {
            tp_block_size: BLOCK_BYTES as _,
            tp_block_nr: blocks as _,
            tp_frame_size: slot_bytes as _,
            tp_frame_nr: (BLOCK_BYTES / slot_bytes * blocks) as _,
        };
        set_option(&socket, libc::PACKET_VERSION, libc::tpacket_versions::TPACKET_V2 as c_int)?;
        set_option(&socket, libc::PACKET_VNET_HDR, 1 as c_int)?;
        set_option(&socket, libc::PACKET_RX_RING, layout)?;
        let ring = MmapOptions::new().len(RING_BYTES).map_raw(&socket)?;
        Ok(Self { socket, ring, slot_bytes, next_slot: 0, dropped: 0 })
    }

    /// Puts the next frame in place of `frame`, if one has come.
    pub(super) fn receive(&mut self, frame: &mut Vec<u8>) -> Option<Received> {
        let per_block = BLOCK_BYTES / self.slot_bytes;
        let start = self.next_slot / per_block * BLOCK_BYTES + self.next_slot % per_block * self.slot_bytes;
        let slot = self.ring.as_mut_ptr().wrapping_add(start);
        // SAFETY: the slot is within the mapping and aligned, and starts with this word.
        let status = unsafe { AtomicU32::from_ptr(slot.cast()) };
        if status.load(Ordering::Acquire) & libc::TP_STATUS_USER == 0 {
            return None;
        }
        // SAFETY: the kernel has filled the slot, which starts with these two headers, and leaves it alone until the
        // status is reset.
        let (header, address, bytes) = unsafe {
            let address = slot.add(size_of::<tpacket2_hdr>().next_multiple_of(libc::TPACKET_ALIGNMENT));
            let bytes = slice::from_raw_parts(slot, self.slot_bytes);
            (slot.cast::<tpacket2_hdr>().read(), address.cast::<sockaddr_ll>().read(), bytes)
        };
        let (before, rest) = bytes.split_at(header.tp_mac.into());
        rest[..header.tp_snaplen as usize].clone_into(frame);
        let offload = *before.last_chunk().unwrap_or(&NO_OFFLOAD);
        status.store(libc::TP_STATUS_KERNEL, Ordering::Release);
        self.next_slot = (self.next_slot + 1) % (per_block * (RING_BYTES / BLOCK_BYTES));
        let time = SystemTime::UNIX_EPOCH + Duration::new(header.tp_sec.into(), header.tp_nsec);
        Some(Received { interface: address.sll_ifindex as u32, time, offload })
    }

    /// As on a cable, the frame is lost if the other end is down.
    pub(super) fn send(&self, interface: u32, offload: &Offload, frame: &[u8]) {
        let mut storage = SockAddrStorage::zeroed();
        // SAFETY: the storage is large enough for any address, and is given the family and length of this one.
        let address = unsafe {
            let link = storage.view_as::<sockaddr_ll>();
            (link.sll_family, link.sll_ifindex) = (libc::AF_PACKET as _, interface as _);
            SockAddr::new(storage, size_of::<sockaddr_ll>() as socklen_t)
        };
        _ = self.socket.send_to_vectored(&[IoSlice::new(offload), IoSlice::new(frame)], &address);
    }

    /// How many frames have found the ring full.
    pub(super) fn dropped(&mut self) -> io::Result<u64> {
        let mut counts = libc::tpacket_stats { tp_packets: 0, tp_drops: 0 };
        let (fd, mut len) = (self.socket.as_raw_fd(), mem::size_of_val(&counts) as socklen_t);
        // SAFETY: the pointer and the length describe `counts`.
        Errno::result(unsafe {
            libc::getsockopt(fd, libc::SOL_PACKET, libc::PACKET_STATISTICS, (&raw mut counts).cast(), &mut len)
        })?;
        // Reading resets the kernel's count.
        self.dropped += u64::from(counts.tp_drops);
        Ok(self.dropped)
    }
}

impl AsFd for PacketSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn set_option<T>(socket: &Socket, option: c_int, value: T) -> nix::Result<()> {
    let (fd, len) = (socket.as_raw_fd(), size_of::<T>() as socklen_t);
    // SAFETY: the pointer and the length describe `value`.
    Errno::result(unsafe { libc::setsockopt(fd, libc::SOL_PACKET, option, (&raw const value).cast(), len) }).map(drop)
}
