//! Addresses: GIDs, and the path to a peer.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

/// A global identifier. On RoCE v2 it is an IP address, with IPv4 mapped into IPv6.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The IP address that this GID stands for on RoCE v2.
    pub fn to_ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }
}

impl From<IpAddr> for Gid {
    fn from(address: IpAddr) -> Self {
        Self(match address {
            IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
            IpAddr::V6(v6) => v6.octets(),
        })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gid({self})")
    }
}

crate::verbs_enum! {
    /// The protocol that a GID is used with.
    #[derive(Default)]
    GidType {
        /// InfiniBand.
        InfiniBand = 0 => "IB",
        /// RoCE v1, which is not routable.
        RoceV1 = 1 => "ROCE_V1",
        /// RoCE v2, over UDP.
        #[default]
        RoceV2 = 2 => "ROCE_V2",
    }
}

/// A filled entry of a port's GID table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidEntry {
    /// The position in the table, which may have holes.
    pub index: u32,
    /// The GID.
    pub gid: Gid,
    /// Its protocol.
    pub gid_type: GidType,
    /// The index of its network interface, or 0 if it has none.
    pub ifindex: u32,
    /// Whether that interface is in another network namespace. Linux lists the entries of all.
    pub foreign: bool,
}

/// The routed part of a path. RoCE always needs it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GlobalRoute {
    /// The peer's GID.
    pub dgid: Gid,
    /// The index of our own GID.
    pub sgid_index: u8,
    /// The 20-bit flow label.
    pub flow_label: u32,
    /// The IP time to live.
    pub hop_limit: u8,
    /// The IP traffic class: DSCP and ECN.
    pub traffic_class: u8,
}

/// The path to a peer: an address vector.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AhAttr {
    /// The local port, counted from 1.
    pub port: u8,
    /// The routed part; `None` addresses by LID alone.
    pub grh: Option<GlobalRoute>,
    /// The peer's LID, on InfiniBand.
    pub dlid: u16,
    /// The service level.
    pub sl: u8,
    /// The low bits of our own LID.
    pub src_path_bits: u8,
    /// An `ibv_rate` limit, or 0 for none.
    pub static_rate: u8,
}
