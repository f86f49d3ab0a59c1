//! Sets up the sockets.

use std::io;
use std::net::IpAddr;

use libc::{SOL_IP, SOL_IPV6, SOL_UDP};
use socket2::{Domain, Socket, Type};

use super::sys::set_option;
use crate::bpf::Program;
use crate::fork::Guarded;

/// What each socket buffer asks for. The kernel lowers it to `net.core.rmem_max` or `wmem_max`.
const BUFFER_BYTES: usize = 32 << 20;

fn open(domain: Domain) -> io::Result<Guarded<Socket>> {
    let socket = Guarded::new(|| Socket::new(domain, Type::DGRAM.nonblocking(), None))?;
    // The ICRC covers the IP ID. With this, and never connected, the socket sends ID 0 and Don't Fragment.
    set_option(&socket, SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO)?;
    if domain == Domain::IPV6 {
        set_option(&socket, SOL_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_DO)?;
    }
    socket.set_send_buffer_size(BUFFER_BYTES)?;
    Ok(socket)
}

/// All that a sending socket is set up with, but its port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct IpOptions {
    pub(super) source: IpAddr,
    /// The interface to leave by. This and the next two are the kernel's choice if 0.
    pub(super) egress: u32,
    pub(super) hop_limit: u8,
    pub(super) traffic_class: u8,
}

/// An unbound socket that drops whatever is sent to it.
pub(super) fn create_for_sending(options: &IpOptions) -> io::Result<Guarded<Socket>> {
    let (domain, level, names) = match options.source {
        IpAddr::V4(_) => (Domain::IPV4, SOL_IP, [libc::IP_UNICAST_IF, libc::IP_TTL, libc::IP_TOS]),
        IpAddr::V6(_) => (Domain::IPV6, SOL_IPV6, [libc::IPV6_UNICAST_IF, libc::IPV6_UNICAST_HOPS, libc::IPV6_TCLASS]),
    };
    let socket = open(domain)?;
    let values = [options.egress.to_be() as libc::c_int, options.hop_limit.into(), options.traffic_class.into()];
    for (name, value) in names.into_iter().zip(values).filter(|&(_, value)| value != 0) {
        set_option(&socket, level, name, value)?;
    }
    let mut drop_all = Program::default();
    drop_all.return_value(0);
    drop_all.filter(&socket)?;
    Ok(socket)
}

/// The socket that receives: unbound, and for both IP versions, or for IPv4 where the kernel has no IPv6.
pub(super) fn create() -> io::Result<Guarded<Socket>> {
    let socket = match open(Domain::IPV6) {
        Ok(socket) => {
            socket.set_only_v6(false)?;
            set_option(&socket, SOL_IPV6, libc::IPV6_RECVPKTINFO, 1)?;
            socket.set_multicast_loop_v6(false)?;
            socket
        }
        Err(_) => {
            let socket = open(Domain::IPV4)?;
            set_option(&socket, SOL_IP, libc::IP_PKTINFO, 1)?;
            socket
        }
    };
    report_ip_header(&socket, true, true)?;
    socket.set_multicast_loop_v4(false)?;
    socket.set_recv_buffer_size(BUFFER_BYTES)?;
    socket.set_reuse_port(true)?;

    // Take IPv4 groups that only other processes have joined. Where a group has a single taker, Linux hands its
    // packets to any member of that socket's reuseport group instead.
    socket.set_multicast_all_v4(true)?;

    // Older kernels lack these, and we manage without.
    _ = socket.set_multicast_all_v6(false);
    // NICs and Soft-RoCE send no UDP checksum, not even over IPv6.
    _ = set_option(&socket, SOL_UDP, libc::UDP_NO_CHECK6_RX, 1);
    Ok(socket)
}

/// Has the kernel tell each datagram's hop limit and traffic class, or spares it that.
pub(super) fn report_ip_header(socket: &Socket, hop_limit: bool, traffic_class: bool) -> io::Result<()> {
    let ipv4 = [(SOL_IP, libc::IP_RECVTTL, hop_limit), (SOL_IP, libc::IP_RECVTOS, traffic_class)];
    let ipv6 = [(SOL_IPV6, libc::IPV6_RECVHOPLIMIT, hop_limit), (SOL_IPV6, libc::IPV6_RECVTCLASS, traffic_class)];
    let ipv6 = if socket.domain()? == Domain::IPV6 { &ipv6[..] } else { &[] };
    ipv4.iter().chain(ipv6).try_for_each(|&(level, option, wanted)| set_option(socket, level, option, wanted.into()))
}

/// Turns on receiving in GSO batches, and returns whether the kernel can send them.
pub(super) fn enable_offload(socket: &Socket) -> bool {
    _ = set_option(socket, SOL_UDP, libc::UDP_GRO, 1);
    set_option(socket, SOL_UDP, libc::UDP_SEGMENT, 0).is_ok()
}
