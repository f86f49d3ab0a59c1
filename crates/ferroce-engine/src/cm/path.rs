//! The two ends of a connection.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use ferroce_provider::{AhAttr, GlobalRoute, Mtu};
use ferroce_wire::cm::{Mad, Message};

use super::timing;
use crate::Route;

pub(super) const HOP_LIMIT: u8 = 64;
pub(super) const PORT: u8 = 1;

/// The way to a peer. IPv4 addresses are never in mapped form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    /// Our address and port.
    pub local: SocketAddr,
    /// The peer's.
    pub peer: SocketAddr,
    /// The interface, as in a [`Route`].
    pub ifindex: u32,
    /// The index of our address in the GID table.
    pub gid_index: u8,
    /// Whether the peer is on this host, and so a ferroce process.
    pub on_host: bool,
    /// The payload of a full packet.
    pub mtu: Mtu,
    /// DSCP and ECN.
    pub traffic_class: u8,
    /// The `timeout` attribute of both QPs.
    pub ack_timeout: u8,
}

impl Path {
    /// A path between two addresses, from the port that `arrival` describes.
    pub fn new(local: SocketAddr, peer: SocketAddr, ifindex: u32, arrival: Arrival) -> Self {
        let Arrival { gid_index, on_host, mtu } = arrival;
        Self { local, peer, ifindex, gid_index, on_host, mtu, traffic_class: 0, ack_timeout: timing::ACK_TIMEOUT }
    }

    /// The address vector of a QP on this path.
    pub fn av(&self) -> AhAttr {
        let mut grh = GlobalRoute::default();
        grh.dgid = self.peer.ip().into();
        grh.sgid_index = self.gid_index;
        grh.hop_limit = HOP_LIMIT;
        grh.traffic_class = self.traffic_class;
        let mut av = AhAttr::default();
        av.port = PORT;
        av.grh = Some(grh);
        av
    }

    pub(super) fn route(&self) -> Route {
        Route {
            source: self.local.ip(),
            destination: self.peer.ip(),
            ifindex: self.ifindex,
            traffic_class: self.traffic_class,
            hop_limit: HOP_LIMIT,
            source_port: 0,
        }
    }
}

/// What the port knows about a pair of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival {
    /// The index of our address in the GID table.
    pub gid_index: u8,
    /// Whether the other address is this host's too.
    pub on_host: bool,
    /// The largest MTU between them.
    pub mtu: Mtu,
}

/// Where a received message came from.
pub(super) struct Origin {
    pub(super) route: Route,
    pub(super) arrival: Arrival,
    pub(super) transaction: u64,
}

impl Origin {
    /// The way back.
    pub(super) fn path(&self, local_port: u16, peer_port: u16) -> Path {
        let Route { source, destination, ifindex, .. } = self.route;
        let scoped = |address, port| match address {
            IpAddr::V6(v6) if v6.is_unicast_link_local() => SocketAddrV6::new(v6, port, 0, ifindex).into(),
            _ => SocketAddr::new(address, port),
        };
        Path::new(scoped(destination, local_port), scoped(source, peer_port), ifindex, self.arrival)
    }

    /// An answer that belongs to no connection, with its route.
    pub(super) fn reply(&self, message: impl Into<Message>) -> (Route, Mad) {
        (self.path(0, 0).route(), Mad { transaction: self.transaction, message: message.into() })
    }
}
