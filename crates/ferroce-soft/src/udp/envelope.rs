//! A packet's network header, for the times that it travels between processes without one.

use std::net::{IpAddr, Ipv4Addr};

use bytemuck::{Pod, Zeroable};
use ferroce_engine::Route;
use ferroce_provider::Gid;

/// The group on the loopback interface that carries every multicast packet to this host's processes, in an envelope.
///
/// The packet's own group would not do: IPv6 multicast has no route through that interface, and programs send to IPv6
/// groups from IPv4 GIDs.
pub(super) const LOCAL_GROUP: Ipv4Addr = Ipv4Addr::new(239, 255, 47, 91);

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Envelope {
    source: [u8; 16],
    destination: [u8; 16],
    ifindex: [u8; 4],
    traffic_class: u8,
    hop_limit: u8,
    reserved: [u8; 2],
}

const _: () = assert!(size_of::<Envelope>() + ferroce_wire::MAX_PACKET_LEN <= crate::host::MAX_MESSAGE);

impl Envelope {
    pub(crate) fn new(route: &Route) -> Self {
        Self {
            source: Gid::from(route.source).0,
            destination: Gid::from(route.destination).0,
            ifindex: route.ifindex.to_be_bytes(),
            traffic_class: route.traffic_class,
            hop_limit: route.hop_limit,
            reserved: [0; 2],
        }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }

    /// Splits a message into its route and its packet.
    pub(crate) fn open(message: &[u8]) -> Option<(Route, &[u8])> {
        let (envelope, packet) = message.split_at_checked(size_of::<Self>())?;
        let envelope: &Self = bytemuck::from_bytes(envelope);
        let [source, destination]: [IpAddr; 2] = [envelope.source, envelope.destination].map(|gid| Gid(gid).to_ip());
        let Self { traffic_class, hop_limit, .. } = *envelope;
        let ifindex = u32::from_be_bytes(envelope.ifindex);
        Some((Route { source, destination, ifindex, traffic_class, hop_limit, source_port: 0 }, packet))
    }
}
