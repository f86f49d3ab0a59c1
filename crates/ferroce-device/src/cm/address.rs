//! Ports, addresses and paths.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ferroce_engine::cm::{Endpoint, Path, UDP_QKEY};
use ferroce_engine::{Time, infiniband};
use ferroce_provider::cm::{CmEvent, CmEventKind, CmId, CmRoute, PortSpace, UdParam};
use ferroce_provider::{Access, AhAttr, Errno, Error, Gid, QpAttr, QpState, Result};

use super::ids::{Id, Stage};
use super::{Service, SharedPorts};
use crate::port::PORT;

const MULTICAST_QP: u32 = 0xff_ffff;

/// As many as a device has groups.
const MAX_JOINS: usize = 8192;

/// A port that this process holds, with the identifiers that are bound to it and the requests that are pending on it.
///
/// A request outlives its listener, and until its handshake ends the process may bind the port again and others may
/// not.
pub(super) struct Binding {
    /// `None` where no other process could want the port.
    _claim: Option<Box<dyn Send>>,
    users: Vec<CmId>,
}

/// `address` with IPv4 out of its mapped form.
fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

/// Linux's error for two identifiers on one port, if they cannot share it.
fn conflict(a: Endpoint, b: Endpoint) -> Option<Errno> {
    let keeps_to_family = |endpoint: Endpoint| endpoint.address.is_ipv4() || endpoint.v6_only;
    let (one, other) = (a.address.ip(), b.address.ip());
    if keeps_to_family(a) && keeps_to_family(b) && one.is_ipv4() != other.is_ipv4() {
        None
    } else if one.is_unspecified() || other.is_unspecified() {
        Some(Errno::EADDRNOTAVAIL)
    } else {
        (one == other).then_some(Errno::EADDRINUSE)
    }
}

impl Id {
    /// Our address, unless that is unknown or a wildcard.
    fn local_ip(&self) -> Option<IpAddr> {
        self.path.map(|path| path.local).or(self.bound).map(|local| local.ip()).filter(|ip| !ip.is_unspecified())
    }

    /// As [`local_ip`](Self::local_ip), for a call that needs the identifier to have a device.
    fn device_ip(&self) -> Result<IpAddr> {
        let why = "the identifier has no device until it is bound to one address, or has resolved one";
        self.local_ip().ok_or_else(|| Errno::EINVAL.because(why))
    }
}

impl Service {
    pub(crate) fn bind(&mut self, ports: Option<&dyn SharedPorts>, id: CmId, address: SocketAddr) -> Result<()> {
        let (entry, mut address) = (self.id(id)?, canonical(address));
        entry.expect(&[Stage::Idle], "bind")?;
        if !address.ip().is_unspecified() && self.nics.of(address.ip()).entry_of(address.ip()).is_none() {
            return Err(not_ours(address.ip()));
        }
        self.check_free(id, address, entry.options.reuse_address)?;
        let space = entry.space as u16;
        if !self.bindings.contains_key(&(space, address.port())) {
            let claim = ports.map(|ports| ports.claim(space, address)).transpose()?;
            address.set_port(match &claim {
                Some((port, _)) => *port,
                None if address.port() == 0 => self.free_port(space)?,
                None => address.port(),
            });
            self.bindings
                .insert((space, address.port()), Binding { _claim: claim.map(|(_, claim)| claim), users: Vec::new() });
        }
        self.bindings.entry((space, address.port())).and_modify(|binding| binding.users.push(id));
        let entry = self.id_mut(id)?;
        (entry.bound, entry.stage) = (Some(address), Stage::Bound);
        Ok(())
    }

    /// The next of Linux's ephemeral ports that no identifier has.
    fn free_port(&mut self, space: u16) -> Result<u16> {
        let range = 32768..=60999;
        let mut ports = range.clone().cycle().skip(self.ephemeral % range.len()).take(range.len());
        let free = ports.find(|&port| {
            self.ephemeral += 1;
            !self.bindings.contains_key(&(space, port))
        });
        free.ok_or_else(|| Errno::EADDRNOTAVAIL.because("every ephemeral connection-manager port is in use"))
    }

    /// Fails if another identifier of this process is in the way of `id` at `address`.
    fn check_free(&self, id: CmId, address: SocketAddr, shares: bool) -> Result<()> {
        let wanted = self.id(id)?.endpoint(address);
        let users = self.bindings.get(&(wanted.space as u16, address.port())).map_or(&[][..], |binding| &binding.users);
        for &other in users.iter().filter(|&&other| other != id) {
            let other = self.id(other)?;
            let is_shared = shares && other.options.reuse_address && other.stage != Stage::Listening;
            if let Some(held) = other.bound.filter(|_| !is_shared)
                && let Some(errno) = conflict(wanted, other.endpoint(held))
            {
                return Err(errno.because(format!("another identifier of this process is bound to {held}")));
            }
        }
        Ok(())
    }

    pub(crate) fn unbind(&mut self, id: CmId) {
        let Some(key) = self.binding_key(id) else { return };
        let Some(binding) = self.bindings.get_mut(&key) else { return };
        binding.users.retain(|&user| user != id);
        if binding.users.is_empty() {
            self.bindings.remove(&key);
        }
    }

    /// Ends the identifiers of our own NIC, which was reset. As on Linux, a listener on a wildcard lives on.
    pub fn remove_device(&mut self, now: Time) {
        let is_ours = |entry: &Id| entry.local_ip().is_some_and(|ip| std::ptr::eq(self.nics.of(ip), self.nics.own()));
        let doomed = self.ids.iter().filter(|(_, entry)| is_ours(entry) && entry.stage != Stage::Removed);
        for id in doomed.map(|(&number, _)| CmId(number)).collect::<Vec<_>>() {
            self.manager.destroy(now, id);
            self.unbind(id);
            // The identifier is live, so neither fails.
            _ = self.deliver(CmEvent::new(CmEventKind::DeviceRemoval, id));
            _ = self.id_mut(id).map(|entry| entry.stage = Stage::Removed);
        }
    }

    /// Keeps a request's port ours even if its listener goes, since the client's repeats find us by that port.
    pub(crate) fn hold_port(&mut self, request: CmId) {
        if let Some(binding) = self.binding_key(request).and_then(|key| self.bindings.get_mut(&key)) {
            binding.users.push(request);
        }
    }

    /// Undoes [`hold_port`](Self::hold_port), if `id` is a request.
    pub(crate) fn release_port(&mut self, id: CmId) {
        if self.id(id).is_ok_and(|entry| entry.bound.is_none()) {
            self.unbind(id);
        }
    }

    fn binding_key(&self, id: CmId) -> Option<(u16, u16)> {
        let entry = self.ids.get(&id.0)?;
        Some((entry.space as u16, entry.bound.or(entry.path.map(|path| path.local))?.port()))
    }

    /// The address that `id` is bound to, which becomes `default` if it has none yet.
    fn bound_or(&mut self, ports: Option<&dyn SharedPorts>, id: CmId, default: SocketAddr) -> Result<SocketAddr> {
        if self.id(id)?.stage == Stage::Idle {
            self.bind(ports, id, default)?;
        }
        Ok(self.id(id)?.bound.unwrap_or(default))
    }

    pub(crate) fn listen(&mut self, ports: Option<&dyn SharedPorts>, id: CmId, backlog: u32) -> Result<()> {
        self.id(id)?.expect(&[Stage::Idle, Stage::Bound, Stage::Listening], "listen")?;
        let address = self.bound_or(ports, id, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        self.check_free(id, address, false)?;
        ports.zip(self.binding_key(id)).inspect(|&(ports, (space, port))| ports.listen(space, port));
        self.manager.listen(id, self.id(id)?.endpoint(address), backlog);
        self.id_mut(id)?.stage = Stage::Listening;
        Ok(())
    }

    /// Routing is the host's business, so this needs no time; as on Linux, a missing route fails the call itself.
    pub(crate) fn resolve_addr(
        &mut self,
        ports: Option<&dyn SharedPorts>,
        id: CmId,
        local: Option<SocketAddr>,
        peer: SocketAddr,
    ) -> Result<()> {
        let entry = self.id(id)?;
        entry.expect(&[Stage::Idle, Stage::Bound], "resolve an address")?;
        let (local, mut peer) = (entry.bound.or(local.map(canonical)), canonical(peer));
        let chosen = local.map(|local| local.ip()).filter(|ip| !ip.is_unspecified());
        if peer.ip().is_unspecified() {
            let loopback: IpAddr = if peer.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
            peer.set_ip(chosen.unwrap_or(loopback));
        }
        let source = chosen.map_or_else(|| self.nics.source_for(peer.ip()).map(|entry| entry.gid.to_ip()), Ok)?;
        let mut path = self.path(source, peer)?;
        self.check_reach(&path)?;
        let port = local.map_or(0, |local| local.port());
        path.local.set_port(self.bound_or(ports, id, SocketAddr::new(source, port))?.port());
        let entry = self.id_mut(id)?;
        (entry.path, entry.stage) = (Some(path), Stage::AddrResolved);
        self.deliver(CmEvent::new(CmEventKind::AddrResolved, id))
    }

    fn check_reach(&self, path: &Path) -> Result<()> {
        let (port, peer) = (self.nics.of(path.local.ip()), path.peer.ip());
        let unreachable = |why: &str| Err(Errno::ENETUNREACH.because(format!("cannot reach {peer}: {why}")));
        if port.is_disabled() {
            return unreachable(&format!("`ferroce fault port-down` has taken down the port of {}", path.local.ip()));
        }
        if !port.is_infiniband() {
            return port.resolve(&path.av()).map(drop);
        }
        path.av().grh.map_or(Ok(()), |grh| port.route(&grh).map(drop))?;
        let has_lid = |own| infiniband::address(own, infiniband::lid(peer)).is_some_and(|found| found == peer);
        if !(port.is_local(peer) || peer.is_multicast() || port.ipv4().is_some_and(has_lid)) {
            return unreachable("an InfiniBand subnet holds only the IPv4 addresses that share their first 17 bits");
        }
        Ok(())
    }

    /// The way from `source` to `peer`, with the local port left at 0.
    fn path(&self, source: IpAddr, peer: SocketAddr) -> Result<Path> {
        let found = self.nics.of(source).entry_of(source).zip(self.arrival(source, peer.ip()));
        let (entry, arrival) = found.ok_or_else(|| not_ours(source))?;
        let mut local = SocketAddr::new(source, 0);
        if let SocketAddr::V6(v6) = &mut local
            && v6.ip().is_unicast_link_local()
        {
            v6.set_scope_id(entry.ifindex);
        }
        Ok(Path::new(local, peer, entry.ifindex, arrival))
    }

    pub(crate) fn resolve_route(&mut self, id: CmId) -> Result<()> {
        let mtu = self.id(id)?.local_ip().map_or(self.nics.own(), |ip| self.nics.of(ip)).active_mtu();
        let entry = self.id_mut(id)?;
        entry.expect(&[Stage::AddrResolved], "resolve a route")?;
        if let Some(path) = &mut entry.path {
            (path.mtu, path.traffic_class) = (mtu, entry.options.type_of_service);
            path.ack_timeout = entry.options.ack_timeout.unwrap_or(path.ack_timeout);
        }
        entry.stage = Stage::RouteResolved;
        self.deliver(CmEvent::new(CmEventKind::RouteResolved, id))
    }

    /// `devices` has a name for each NIC.
    pub(crate) fn route(&self, id: CmId, devices: &[String]) -> Result<CmRoute> {
        let entry = self.id(id)?;
        let mut route = CmRoute::default();
        route.local = entry.path.map(|path| path.local).or(entry.bound);
        // libfabric would offer other hosts any address that has a device, and on Linux loopback has none.
        let has_device = |ip: &IpAddr| !ip.is_loopback() || !self.nics.of(*ip).is_open() || entry.path.is_some();
        if let Some(ip) = entry.local_ip().filter(has_device) {
            (route.device, route.port, route.sgid) =
                (devices.get(self.nics.index_of(ip)).cloned(), PORT, self.gid_of(ip));
        }
        if let Some(path) = entry.path {
            (route.peer, route.dgid) = (Some(path.peer), self.gid_of(path.peer.ip()));
            route.mtu = Some(path.mtu).filter(|_| entry.stage != Stage::AddrResolved);
        }
        Ok(route)
    }

    /// All of 127.0.0.0/8 is this host, but QPs send from the one such address that is a GID.
    fn gid_of(&self, ip: IpAddr) -> Gid {
        let port = self.nics.of(ip);
        match port.primary().filter(|_| port.is_local(ip)) {
            primary if port.is_infiniband() => infiniband::gid(primary.unwrap_or(ip)),
            _ => port.entry_of(ip).map_or(ip.into(), |entry| entry.gid),
        }
    }

    /// Turns a path to an IP address into one that a QP takes.
    pub(crate) fn aim_at_gid(&self, av: &mut AhAttr) {
        let Some(grh) = &mut av.grh else { return };
        grh.dgid = self.gid_of(grh.dgid.to_ip());
        if self.nics.own().is_infiniband() {
            let peer = infiniband::address_of_gid(grh.dgid);
            (av.dlid, grh.sgid_index) = (infiniband::lid(peer), 0);
            av.grh.take_if(|_| !peer.is_multicast());
        }
    }

    pub(crate) fn qp_attr(&self, id: CmId, state: QpState) -> Result<QpAttr> {
        let entry = self.id(id)?;
        entry.check_present()?;
        entry.device_ip()?;
        let mut attr = QpAttr::to_state(state);
        match (entry.space, entry.stage, state) {
            (PortSpace::Udp, _, QpState::Init) => {
                (attr.pkey_index, attr.port, attr.qkey) = (Some(0), Some(PORT), Some(UDP_QKEY));
            }
            (PortSpace::Udp, _, QpState::Rtr) => {}
            (PortSpace::Udp, _, QpState::Rts) => attr.sq_psn = Some(0),
            (PortSpace::Tcp, Stage::Requested | Stage::Connected, _) => {
                attr = self.manager.qp_attr(id, state)?;
                attr.timeout = attr.timeout.map(|agreed| entry.options.ack_timeout.unwrap_or(agreed));
                attr.av.iter_mut().for_each(|av| self.aim_at_gid(av));
            }
            (_, _, QpState::Init) => {
                (attr.pkey_index, attr.port, attr.access) = (Some(0), Some(PORT), Some(Access::empty()))
            }
            (_, stage, _) => {
                return Err(Errno::EINVAL.because(format!("no {state} attributes: the identifier {stage}")));
            }
        }
        Ok(attr)
    }

    /// Only describes the group: the device joins it when a QP is attached.
    pub(crate) fn join_multicast(&mut self, id: CmId, group: SocketAddr) -> Result<()> {
        let (entry, group) = (self.id(id)?, canonical(group));
        entry.expect(&[Stage::Bound, Stage::AddrResolved], "join a multicast group")?;
        if entry.space != PortSpace::Udp {
            return Err(Errno::EINVAL.because("only an identifier in the UDP port space can join a multicast group"));
        }
        if !group.ip().is_multicast() {
            return Err(Errno::EINVAL.because(format!("{} is not a multicast address", group.ip())));
        }
        if entry.groups.len() == MAX_JOINS {
            return Err(Errno::ENOMEM.because(format!("an identifier can join {MAX_JOINS} groups at most")).at_limit());
        }
        let mut path = self.path(entry.device_ip()?, group)?;
        path.traffic_class = entry.options.type_of_service;
        let mut event = CmEvent::new(CmEventKind::MulticastJoin, id);
        let ud = event.ud.insert(UdParam::default());
        (ud.av, ud.qp_num, ud.qkey) = (path.av(), MULTICAST_QP, UDP_QKEY);
        self.id_mut(id)?.groups.push(group.ip());
        self.deliver(event)
    }

    pub(crate) fn leave_multicast(&mut self, id: CmId, group: SocketAddr) -> Result<()> {
        let (groups, group) = (&mut self.id_mut(id)?.groups, group.ip().to_canonical());
        let Some(index) = groups.iter().position(|&joined| joined == group) else {
            return Err(Errno::EADDRNOTAVAIL.because(format!("the identifier has not joined {group}")));
        };
        groups.remove(index);
        let group = self.gid_of(group);
        self.withdraw(id, |event| {
            let announced = event.ud.and_then(|ud| ud.av.grh).map(|grh| grh.dgid);
            event.kind == CmEventKind::MulticastJoin && announced == Some(group)
        })?;
        Ok(())
    }
}

fn not_ours(ip: IpAddr) -> Error {
    Errno::EADDRNOTAVAIL.because(format!("{ip} is not an address of the device; `ferroce devices` lists them"))
}
