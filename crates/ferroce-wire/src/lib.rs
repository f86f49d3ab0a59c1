//! RoCEv2 packet formats and the ICRC. Internal to ferroce: nothing here is stable.
//!
//! This crate keeps no state, does not allocate, and panics on no received bytes. A "packet" is the payload of one UDP
//! datagram: the BTH, the extension headers that its [`Opcode`] calls for, the payload, padding to a multiple of four
//! bytes, and the ICRC.

#![no_std]
#![forbid(unsafe_code)]

pub mod cm;
pub mod ethernet;
pub mod extension;
pub mod grh;
mod headers;
pub mod icrc;
mod ip;
mod layout;
pub mod multipath;
mod opcode;
mod packet;
mod syndrome;

pub use headers::Headers;
pub use opcode::{Extra, Kind, Opcode, Position, Transport};
pub use packet::{Packet, ParseError};
pub use syndrome::{NakCode, Syndrome};

/// The UDP destination port of RoCEv2.
pub const UDP_PORT: u16 = 4791;

/// UDP source ports are from here up.
pub const FIRST_SOURCE_PORT: u16 = 0xc000;

/// The UDP source port of a flow label, as Linux's `rdma_flow_label_to_udp_sport` gives it.
pub const fn source_port(flow_label: u32) -> u16 {
    (flow_label & 0x3fff ^ (flow_label & 0xf_c000) >> 14) as u16 | FIRST_SOURCE_PORT
}

/// The flow label of a connection that has chosen none, as Linux's `rdma_calc_flow_label` gives it.
pub const fn flow_label(local_qp: u32, remote_qp: u32) -> u32 {
    let mut product = local_qp as u64 * remote_qp as u64;
    product ^= product >> 20;
    product ^= product >> 40;
    product as u32 & 0xf_ffff
}

/// The DSCP that a switch gives a packet whose payload it has cut off. The packet keeps its transport headers.
pub const TRIMMED_DSCP: u8 = 63;

/// The length of the invariant CRC that ends every packet.
pub const ICRC_LEN: usize = 4;

/// The most that [`Opcode::header_len`] returns: a BTH and an AtomicETH, in the multipath mode.
pub const MAX_HEADER_LEN: usize =
    size_of::<layout::Bth>() + size_of::<layout::SeqEth>() + size_of::<layout::AtomicEth>();

/// The largest path MTU.
pub const MAX_PAYLOAD_LEN: usize = 4096;

/// The longest packet: an RDMA WRITE Only with Immediate at the largest path MTU, in the multipath mode.
pub const MAX_PACKET_LEN: usize = size_of::<layout::Bth>()
    + size_of::<layout::SeqEth>()
    + size_of::<layout::Reth>()
    + size_of::<layout::ImmDt>()
    + MAX_PAYLOAD_LEN
    + ICRC_LEN;

/// The destination QP number of every multicast packet.
pub const MULTICAST_QPN: u32 = 0xff_ffff;

/// How many zero bytes follow a payload of this length.
#[inline]
pub const fn pad_len(payload_len: usize) -> usize {
    payload_len.wrapping_neg() % 4
}
