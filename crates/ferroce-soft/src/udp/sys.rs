//! The system calls of the data path, which no library offers in batches without allocating.
//!
//! They are made directly: libc's wrappers are cancellation points, which costs two locked instructions a call.

use std::io;
use std::mem::{self, MaybeUninit};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::AsRawFd;

use arrayvec::ArrayVec;
use ferroce_engine::Route;
use libc::{SOL_IP, SOL_IPV6, SOL_UDP, c_int, cmsghdr, iovec, mmsghdr};
use socket2::Socket;

use super::buffer::Buffer;

/// The most datagrams in one call to send.
pub(super) const SEND_BATCH: usize = 32;
/// The most datagrams in one call to receive.
const RECEIVE_BATCH: usize = 8;
/// Beyond this, a call costs little beside the copy.
const LONG_DATAGRAM: usize = 8 << 10;
/// Holds any datagram.
const DATAGRAM_BYTES: usize = 1 << 16;

pub(super) fn set_option(socket: &Socket, level: c_int, option: c_int, value: c_int) -> io::Result<()> {
    let size = size_of_val(&value) as libc::socklen_t;
    // SAFETY: the pointer and the size describe `value`.
    let result = unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const value).cast(), size) };
    Ok(nix::Error::result(result).map(drop)?)
}

/// How many datagrams the kernel has dropped on their way into `socket`.
pub(super) fn drops(socket: &Socket) -> u32 {
    let mut counts = [0u32; libc::SK_MEMINFO_DROPS as usize + 1];
    let mut size = size_of_val(&counts) as libc::socklen_t;
    // SAFETY: the pointer and the size describe `counts`, which stays zero if the call fails.
    unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_MEMINFO, (&raw mut counts).cast(), &mut size)
    };
    counts[libc::SK_MEMINFO_DROPS as usize]
}

/// Ancillary data, with room for an address, a hop limit, a traffic class and a segment size.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
struct Control {
    bytes: [u8; 128],
    len: usize,
}

impl Control {
    const EMPTY: Self = Self { bytes: [0; 128], len: 0 };
    const HEADER: usize = size_of::<cmsghdr>();

    #[inline]
    fn push(&mut self, level: c_int, kind: c_int, parts: &[&[u8]]) {
        let mut end = self.len + Self::HEADER;
        for part in parts {
            self.bytes[end..][..part.len()].copy_from_slice(part);
            end += part.len();
        }
        // SAFETY: zeros are a valid `cmsghdr`, and the slice that it is written to has its size.
        unsafe {
            let mut header: cmsghdr = mem::zeroed();
            (header.cmsg_len, header.cmsg_level, header.cmsg_type) = ((end - self.len) as _, level, kind);
            self.bytes[self.len..][..Self::HEADER].as_mut_ptr().cast::<cmsghdr>().write_unaligned(header);
        }
        self.len = end.next_multiple_of(size_of::<usize>());
    }

    /// Each message's level, type and data.
    fn messages(&self) -> impl Iterator<Item = (c_int, c_int, &[u8])> {
        let mut rest = &self.bytes[..self.len];
        std::iter::from_fn(move || {
            // SAFETY: the slice has the size of a `cmsghdr`, for which any bytes are valid.
            let header = unsafe { rest.get(..Self::HEADER)?.as_ptr().cast::<cmsghdr>().read_unaligned() };
            let len: usize = header.cmsg_len as _;
            let data = rest.get(Self::HEADER..len)?;
            rest = rest.get(len.next_multiple_of(size_of::<usize>())..).unwrap_or_default();
            Some((header.cmsg_level, header.cmsg_type, data))
        })
    }
}

/// A `sockaddr_in6`, or a `sockaddr_in` and zeros.
type Name = [u8; size_of::<libc::sockaddr_in6>()];

#[inline]
fn name(address: IpAddr, port: u16) -> Name {
    let mut name = [0; _];
    let family = if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    name[..2].copy_from_slice(&(family as u16).to_ne_bytes());
    name[2..4].copy_from_slice(&port.to_be_bytes());
    match address {
        IpAddr::V4(address) => name[4..8].copy_from_slice(&address.octets()),
        IpAddr::V6(address) => name[8..24].copy_from_slice(&address.octets()),
    }
    name
}

/// A datagram to send, or a GSO batch of them.
pub(super) struct Outgoing<'a> {
    pub(super) bytes: &'a [u8],
    to: Name,
    control: Control,
}

impl<'a> Outgoing<'a> {
    /// Only what differs from the kernel's own choice is spelt out, for each item costs time.
    #[inline]
    pub(super) fn new(route: &Route, port: u16, bytes: &'a [u8], segment: Option<u16>) -> Self {
        let mut control = Control::EMPTY;
        let ifindex = route.ifindex.to_ne_bytes();
        match route.source {
            _ if is_plain_loopback(route) => {}
            IpAddr::V4(source) => control.push(SOL_IP, libc::IP_PKTINFO, &[&ifindex, &source.octets(), &[0; 4]]),
            IpAddr::V6(source) => control.push(SOL_IPV6, libc::IPV6_PKTINFO, &[&source.octets(), &ifindex]),
        }
        let (level, hop_limit, traffic_class) = match route.source {
            IpAddr::V4(_) => (SOL_IP, libc::IP_TTL, libc::IP_TOS),
            IpAddr::V6(_) => (SOL_IPV6, libc::IPV6_HOPLIMIT, libc::IPV6_TCLASS),
        };
        for (kind, value) in [(hop_limit, route.hop_limit), (traffic_class, route.traffic_class)] {
            if value != 0 {
                control.push(level, kind, &[&c_int::from(value).to_ne_bytes()]);
            }
        }
        Self::with(control, (route.destination, port), bytes, segment)
    }

    /// For a socket that has been set up for the route.
    #[inline]
    pub(super) fn bare(destination: (IpAddr, u16), bytes: &'a [u8], segment: Option<u16>) -> Self {
        Self::with(Control::EMPTY, destination, bytes, segment)
    }

    #[inline(always)]
    fn with(mut control: Control, (address, port): (IpAddr, u16), bytes: &'a [u8], segment: Option<u16>) -> Self {
        if let Some(segment) = segment {
            control.push(SOL_UDP, libc::UDP_SEGMENT, &[&segment.to_ne_bytes()]);
        }
        Self { bytes, to: name(address, port), control }
    }
}

/// Whether the route is from the loopback address to itself, where the kernel picks the right source unasked.
#[inline]
pub(super) fn is_plain_loopback(route: &Route) -> bool {
    route.source == route.destination && (route.source == Ipv4Addr::LOCALHOST || route.source == Ipv6Addr::LOCALHOST)
}

/// Returns how many were sent. An error is the first one's.
pub(super) fn send(socket: &Socket, batch: &[Outgoing<'_>]) -> io::Result<usize> {
    let fd = socket.as_raw_fd();
    if let [Outgoing { bytes, to, control: Control { len: 0, .. } }] = batch {
        // SAFETY: the pointers and lengths describe `bytes` and `to`, which the call only reads.
        let sent =
            unsafe { libc::syscall(libc::SYS_sendto, fd, bytes.as_ptr(), bytes.len(), 0, to.as_ptr(), to.len()) };
        return Ok(nix::Error::result(sent).map(|_| 1)?);
    }
    let mut vectors: ArrayVec<iovec, SEND_BATCH> = ArrayVec::new();
    vectors.extend(batch.iter().map(|one| iovec { iov_base: one.bytes.as_ptr() as _, iov_len: one.bytes.len() }));
    let mut headers: ArrayVec<mmsghdr, SEND_BATCH> = ArrayVec::new();
    for (one, vector) in batch.iter().zip(&mut vectors) {
        let control = std::ptr::slice_from_raw_parts_mut(one.control.bytes.as_ptr().cast_mut(), one.control.len);
        headers.push(header(one.to.as_ptr() as _, one.to.len() as _, vector, control));
    }
    // SAFETY: the headers point into `batch` and `vectors`, which outlive the call and which it only reads.
    let sent = unsafe {
        match &mut headers[..] {
            [only] => libc::syscall(libc::SYS_sendmsg, fd, &raw const only.msg_hdr, 0).min(1),
            all => libc::syscall(libc::SYS_sendmmsg, fd, all.as_mut_ptr(), all.len(), 0),
        }
    };
    Ok(nix::Error::result(sent)? as usize)
}

/// Begins a datagram with its addresses and options. The bytes that the socket is given next end it.
pub(super) fn send_head(socket: &Socket, Outgoing { to, control, .. }: &Outgoing<'_>) -> io::Result<()> {
    let empty = &mut iovec { iov_base: std::ptr::null_mut(), iov_len: 0 };
    let control = std::ptr::slice_from_raw_parts_mut(control.bytes.as_ptr().cast_mut(), control.len);
    let header = header(to.as_ptr() as _, to.len() as _, empty, control).msg_hdr;
    // SAFETY: the header points at `to`, `control` and `empty`, which outlive the call and which it only reads.
    let sent = unsafe { libc::syscall(libc::SYS_sendmsg, socket.as_raw_fd(), &raw const header, libc::MSG_MORE) };
    Ok(nix::Error::result(sent).map(drop)?)
}

fn header(name: *mut libc::c_void, name_len: libc::socklen_t, vector: &mut iovec, control: *mut [u8]) -> mmsghdr {
    // SAFETY: zeros are a valid `mmsghdr`.
    let mut header: mmsghdr = unsafe { mem::zeroed() };
    let message = &mut header.msg_hdr;
    (message.msg_name, message.msg_namelen) = (name, name_len);
    (message.msg_iov, message.msg_iovlen) = (vector, 1);
    (message.msg_control, message.msg_controllen) = (control.cast(), control.len() as _);
    header
}

/// A datagram as it was received, or a GSO batch of them.
pub(super) struct Incoming<'a> {
    pub(super) route: Route,
    pub(super) bytes: &'a [u8],
    /// The length of each packet but the last. Never zero.
    pub(super) segment: usize,
}

struct Slot {
    len: usize,
    name: Name,
    control: Control,
    /// What those two say: the route and the length of a packet.
    decoded: Option<(Route, usize)>,
}

/// The buffers that the socket is read into.
pub(super) struct Inbox {
    /// For all slots.
    bytes: Buffer,
    slots: Box<[Slot; RECEIVE_BATCH]>,
    filled: usize,
    /// How many calls in a row have brought something.
    streak: u8,
}

impl Inbox {
    pub(super) fn new() -> Self {
        let slot = |_| Slot { len: 0, name: [0; _], control: Control::EMPTY, decoded: None };
        Self {
            bytes: Buffer::new(RECEIVE_BATCH * DATAGRAM_BYTES),
            slots: Box::new(std::array::from_fn(slot)),
            filled: 0,
            streak: 0,
        }
    }

    /// Makes one call that does not wait, and returns the number of datagrams.
    #[inline]
    pub(super) fn fill(&mut self, socket: &Socket) -> usize {
        // Where datagrams come singly, looking for a second would only delay the first. And long GSO batches
        // are best read into one buffer, which stays in the cache.
        let wanted = if self.streak >= 2 && self.slots[0].len <= LONG_DATAGRAM { RECEIVE_BATCH } else { 1 };
        let mut vectors = [const { MaybeUninit::<iovec>::uninit() }; RECEIVE_BATCH];
        let mut headers: ArrayVec<mmsghdr, RECEIVE_BATCH> = ArrayVec::new();
        let buffers = self.bytes.chunks_exact_mut(DATAGRAM_BYTES);
        for ((slot, buffer), vector) in self.slots[..wanted].iter_mut().zip(buffers).zip(&mut vectors) {
            let vector = vector.write(iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() });
            let name_len = slot.name.len() as libc::socklen_t;
            headers.push(header(slot.name.as_mut_ptr().cast(), name_len, vector, &raw mut slot.control.bytes));
        }
        let (fd, flags, no_timeout) = (socket.as_raw_fd(), libc::MSG_DONTWAIT, std::ptr::null_mut::<libc::timespec>());
        // SAFETY: the headers point into `bytes`, `slots` and `vectors`, which outlive the call, and give their true sizes.
        let count = unsafe {
            match &mut headers[..] {
                [only] => {
                    let len = libc::syscall(libc::SYS_recvmsg, fd, &raw mut only.msg_hdr, flags);
                    only.msg_len = len as _;
                    (len >= 0).into()
                }
                all => libc::syscall(libc::SYS_recvmmsg, fd, all.as_mut_ptr(), all.len(), flags, no_timeout),
            }
        };
        self.filled = count.max(0) as usize;
        self.streak = if self.filled == 0 { 0 } else { self.streak.saturating_add(1) };
        for (slot, header) in self.slots.iter_mut().zip(&headers[..self.filled]) {
            (slot.len, slot.control.len) = (header.msg_len as usize, header.msg_hdr.msg_controllen as _);
            slot.decoded = slot.decode();
        }
        self.filled
    }

    /// What the last [`fill`](Self::fill) brought.
    #[inline]
    pub(super) fn datagrams(&self) -> impl Iterator<Item = Incoming<'_>> {
        self.slots[..self.filled].iter().zip(self.bytes.chunks_exact(DATAGRAM_BYTES)).filter_map(|(slot, buffer)| {
            slot.decoded.map(|(route, segment)| Incoming { route, bytes: &buffer[..slot.len], segment })
        })
    }
}

impl Slot {
    fn decode(&self) -> Option<(Route, usize)> {
        let source = match c_int::from(u16::from_ne_bytes(field(&self.name, 0)?)) {
            libc::AF_INET => IpAddr::from(field::<4>(&self.name, 4)?),
            _ => IpAddr::from(field::<16>(&self.name, 8)?).to_canonical(),
        };
        let destination = Ipv4Addr::UNSPECIFIED.into();
        let mut route = Route { source, destination, ifindex: 0, traffic_class: 0, hop_limit: 0, source_port: 0 };
        let mut segment = self.len;
        for (level, kind, data) in self.control.messages() {
            let number = |offset| field(data, offset).map(u32::from_ne_bytes);
            match (level, kind) {
                (SOL_IP, libc::IP_PKTINFO) => {
                    (route.ifindex, route.destination) = (number(0)?, field::<4>(data, 8)?.into())
                }
                (SOL_IPV6, libc::IPV6_PKTINFO) => {
                    (route.ifindex, route.destination) =
                        (number(16)?, IpAddr::from(field::<16>(data, 0)?).to_canonical());
                }
                (SOL_IP, libc::IP_TTL) | (SOL_IPV6, libc::IPV6_HOPLIMIT) => route.hop_limit = number(0)? as u8,
                (SOL_IP, libc::IP_TOS) => route.traffic_class = *data.first()?,
                (SOL_IPV6, libc::IPV6_TCLASS) => route.traffic_class = number(0)? as u8,
                (SOL_UDP, libc::UDP_GRO) => segment = number(0)? as usize,
                _ => {}
            }
        }
        route.source_port = u16::from_be_bytes(field(&self.name, 2)?);
        Some((route, segment.max(1)))
    }
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}
