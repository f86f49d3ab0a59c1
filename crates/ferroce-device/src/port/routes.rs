//! Which packets may come in and go out, and from which address.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

use ferroce_engine::Route;
use ferroce_provider::{AhAttr, Errno, Error, GidEntry, GlobalRoute, Result};

use super::{Address, Port, check_port, is_scoped};

use crate::descriptors::above_standard;

impl Port {
    /// The entry to send to `destination` from.
    pub fn source_for(&self, destination: IpAddr) -> Result<&GidEntry> {
        let destination = destination.to_canonical();
        if let Some(entry) = self.entry_of(destination) {
            return Ok(entry);
        }
        if let Some(entry) = self.gids.first().filter(|_| self.others.iter().any(|other| other.ip == destination)) {
            return Ok(entry);
        }
        let name = self.interface_name();
        let unreachable = |why| Errno::ENETUNREACH.because(format!("cannot reach {destination}: {why}"));
        if self.is_local(destination) {
            return Err(unreachable("the loopback interface is down; run `ip link set lo up`".to_owned()));
        }
        if !destination.is_multicast() {
            self.check_open(destination)?;
        }
        let mut ours = self.addresses.iter().filter(|address| address.ifindex == self.ifindex());
        let source = if destination.is_multicast() {
            ours.clone().find(|address| address.ip.is_ipv4() == destination.is_ipv4()).or(ours.next())
        } else if is_scoped(destination) {
            ours.find(|address| is_scoped(address.ip))
        } else if let Some(neighbour) = self.neighbour_address(destination) {
            Some(neighbour)
        } else {
            let routed = routed_source(destination).map_err(|error| unreachable(format!("no route: {error}")))?;
            let elsewhere = || unreachable(format!("the route to it starts at {routed}, which is not on --net {name}"));
            Some(ours.find(|address| address.ip == routed).ok_or_else(elsewhere)?)
        };
        let entry = source.and_then(|address| self.entry_of(address.ip));
        entry.ok_or_else(|| unreachable(format!("{name} has no address of that kind")))
    }

    /// The interface's address in the subnet of `destination`.
    pub(super) fn neighbour_address(&self, destination: IpAddr) -> Option<&Address> {
        self.addresses.iter().find(|address| address.ifindex == self.ifindex() && address.subnet_has(destination))
    }

    /// The network header for an address vector.
    pub fn resolve(&self, av: &AhAttr) -> Result<Route> {
        check_port(av.port)?;
        if self.is_infiniband() {
            return self.route_by_lid(av);
        }
        let no_grh = "this port is Ethernet, so set is_global, dgid and sgid_index; a LID is not an address here";
        let path = av.grh.as_ref().ok_or_else(|| Errno::EINVAL.because(no_grh))?;
        self.route(path).map_err(|error| self.advise_gid(path, error))
    }

    /// Adds to the refusal of a path the source GID that would have served, if there is one.
    #[cold]
    fn advise_gid(&self, path: &GlobalRoute, error: Error) -> Error {
        let better = self.source_for(path.dgid.to_ip()).ok().filter(|entry| {
            let mut path = *path;
            path.sgid_index = entry.index as u8;
            self.route(&path).is_ok()
        });
        let Some(entry) = better else { return error };
        error.errno().because(format!(
            "{}; use sgid_index {}, which is {}",
            error.reason(),
            entry.index,
            entry.gid.to_ip()
        ))
    }

    /// The network header for `path`, or why no packet could take it.
    pub fn route(&self, path: &GlobalRoute) -> Result<Route> {
        let Some(entry) = self.gid(path.sgid_index.into()) else {
            let index = path.sgid_index;
            return Err(Errno::EINVAL.because(format!("GID index {index} is empty; `ferroce devices` lists the GIDs")));
        };
        let route = Route {
            source: entry.gid.to_ip(),
            destination: path.dgid.to_ip(),
            ifindex: entry.ifindex,
            traffic_class: path.traffic_class,
            hop_limit: path.hop_limit,
            source_port: if path.flow_label == 0 { 0 } else { ferroce_wire::source_port(path.flow_label) },
        };
        if !route.destination.is_multicast() {
            self.egress(&route)?;
        }
        Ok(route)
    }

    /// The interface to name to the kernel for a unicast packet, or 0 for none; or why it may not be sent.
    pub fn egress(&self, route: &Route) -> Result<u32> {
        let Route { source, destination, .. } = *route;
        if destination.is_unspecified() {
            return Err(Errno::EINVAL.because("the peer's GID is zero; RoCE needs it in the global route"));
        }
        let owner = self.owner(destination, route.ifindex);
        if owner.is_none() {
            self.check_open(destination)?;
        }
        if source.is_ipv4() != destination.is_ipv4() {
            let why = format!("GID {source} cannot reach {destination}: both ends need GIDs of the same IP version");
            return Err(Errno::EINVAL.because(why));
        }
        match owner {
            Some(owner) if is_scoped(destination) => Ok(owner),
            Some(_) if is_scoped(source) => Ok(route.ifindex),
            // Given an interface that lacks the address, IPv4 would look for it on that link.
            Some(_) => Ok(0),
            None if self.is_on_interface(source) => Ok(self.ifindex()),
            None => Err(Errno::ENETUNREACH.because(format!(
                "GID {source} cannot reach {destination}: it is not an address of --net {}",
                self.interface_name()
            ))),
        }
    }

    /// Whether a multicast packet goes to the network as well as to this host's processes.
    pub fn multicast_leaves(&self, route: &Route) -> bool {
        self.is_open() && self.is_on_interface(route.source) && route.source.is_ipv4() == route.destination.is_ipv4()
    }

    /// Whether a received packet may be looked at. The socket's filter has dropped those that forge a local source.
    #[inline]
    pub fn admits(&self, route: &Route) -> bool {
        self.owner(route.source, route.ifindex).is_some() || (self.is_open() && route.ifindex == self.ifindex())
    }

    fn is_on_interface(&self, ip: IpAddr) -> bool {
        self.addresses.iter().any(|address| address.ip == ip && address.ifindex == self.ifindex())
    }

    fn check_open(&self, destination: IpAddr) -> Result<(), Error> {
        if self.is_open() {
            return Ok(());
        }
        Err(Errno::ENETUNREACH.because(format!(
            "{destination} is not an address of this host, and the device is closed to other hosts; \
             open it with --net IFACE (FERROCE_NET)"
        )))
    }
}

/// The source address that the routing table gives. Connecting a UDP socket sends nothing.
fn routed_source(destination: IpAddr) -> io::Result<IpAddr> {
    let any: IpAddr = if destination.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = above_standard(|| UdpSocket::bind((any, 0)))?;
    socket.connect((destination, ferroce_wire::UDP_PORT))?;
    Ok(socket.local_addr()?.ip())
}
