//! Multicast groups. Attaching a QP tells only the device, so a membership also has a part that tells the network.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use socket2::{Domain, InterfaceIndexOrAddress, Socket, Type};

use crate::raw::cm::{CmChannel, CmEventKind, CmId, ConnectionManager, PortSpace};
use crate::waiting::Deadline;
use crate::{Destination, Device, DeviceKind, Errno, Error, Gid, GidType, Result, UdQp};

/// The QP number that stands for all members of a group.
const MULTICAST_QP: u32 = 0xff_ffff;

/// How long a subnet manager may take to answer.
const JOIN_TIMEOUT: Duration = Duration::from_secs(30);

/// A group that a QP is attached to. The network is told to forget it when this is dropped.
pub(super) struct Membership {
    pub(super) group: Gid,
    pub(super) lid: u16,
    _igmp: Option<Socket>,
    _join: Option<ManagedJoin>,
}

struct ManagedJoin {
    device: Device,
    cm: Arc<dyn ConnectionManager>,
    channel: CmChannel,
    id: Option<CmId>,
}

impl Drop for ManagedJoin {
    fn drop(&mut self) {
        self.device.context().release(|_| {
            self.id.map_or(Ok(()), |id| self.cm.destroy_id(id))?;
            // SAFETY: its descriptor was lent to nobody.
            unsafe { self.cm.destroy_channel(self.channel) }
        });
    }
}

impl UdQp {
    /// The way to all members of a multicast group that share our Q_Key. Sending needs no membership.
    ///
    /// On RoCE, `group` is an IP multicast address and `lid` is 0. On InfiniBand both come from the subnet manager.
    pub fn group(&self, group: Gid, lid: u16) -> Result<Destination> {
        check_group(group.to_ip())?;
        self.open(self.origin().path(self.endpoint.gid, group, lid, true)?, MULTICAST_QP, self.endpoint.qkey)
    }

    /// Starts to receive the datagrams of a [`group`](Self::group), until [`leave`](Self::leave) or the QP's end.
    ///
    /// On RoCE v2 it tells the switches, by IGMP or MLD. On InfiniBand the port must have joined the group at the
    /// subnet manager already, which [`subscribe`](Self::subscribe) sees to.
    ///
    /// ```
    /// use std::net::IpAddr;
    /// use std::time::Duration;
    /// use ferroce::{Device, GRH_LEN, QpOptions, Request};
    ///
    /// let device = Device::builder().device("soft").free_port().open()?;
    /// let (pd, mut cq) = (device.alloc_pd()?, device.create_cq(16)?);
    /// let (mut member, mut sender) = (pd.ud_qp(&cq, &QpOptions::new())?, pd.ud_qp(&cq, &QpOptions::new())?);
    /// let group = IpAddr::from([239, 1, 2, 3]).into();
    /// member.join(group, 0)?;
    /// member.recv(pd.alloc(GRH_LEN + 1024)?, 1)?;
    /// sender.post(Request::send_inline(b"hello").to(&sender.group(group, 0)?).unsignaled())?;
    /// assert_eq!(cq.wait(Duration::from_secs(60))?.data(), b"hello");
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    #[doc(alias = "ibv_attach_mcast")]
    pub fn join(&mut self, group: Gid, lid: u16) -> Result<()> {
        check_group(group.to_ip())?;
        // The soft device has sockets of its own.
        let needs_igmp = self.pd.device().kind() == DeviceKind::Hardware && self.endpoint.gid_type == GidType::RoceV2;
        let interface = needs_igmp.then(|| self.origin().locate(self.endpoint.gid)).transpose()?;
        let igmp = interface.map(|entry| announce(group.to_ip(), entry.ifindex)).transpose()?;
        self.attach(Membership { group, lid, _igmp: igmp, _join: None })
    }

    /// Joins the group with this IP address through the connection manager, on either link layer, and returns the way
    /// to it. `local` is the address of the port's network interface, which on InfiniBand is its IPoIB interface.
    ///
    /// Linux does not join IPv6 groups this way on RoCE v2; use [`join`](Self::join) for those. To
    /// [`leave`](Self::leave), give the destination's [`gid`](Destination::gid) and [`lid`](Destination::lid).
    #[doc(alias = "rdma_join_multicast")]
    pub fn subscribe(&mut self, group: IpAddr, local: IpAddr) -> Result<Destination> {
        check_group(group)?;
        let (device, cm) = (self.pd.device().clone(), self.provider.connection_manager()?);
        let channel = cm.create_channel()?;
        let mut join = ManagedJoin { device, cm: Arc::clone(&cm), channel, id: None };
        let id = *join.id.insert(cm.create_id(channel, PortSpace::Udp)?);
        cm.bind(id, (local, 0).into())?;
        if self.pd.device().kind() == DeviceKind::Hardware {
            let route = cm.route(id)?;
            if (route.device.as_deref(), route.port) != (Some(self.pd.device().name()), self.port) {
                return Err(Error::new(Errno::EADDRNOTAVAIL, format!("{local} is not an address of the QP's port")));
            }
        }
        cm.join_multicast(id, (group, 0).into())?;

        let fail = |errno, why| Error::new(errno, format!("cannot join {group}: {why}"));
        let event = Deadline::after(&self.provider, Some(JOIN_TIMEOUT)).wait(|time| cm.get_event(channel, time))?;
        let event = event.ok_or_else(|| fail(Errno::ETIMEDOUT, "the subnet manager did not answer"))?;
        let joined = event.ud.filter(|_| event.kind == CmEventKind::MulticastJoin);
        let Some((found, route)) = joined.and_then(|found| Some((found, found.av.grh?))) else {
            return Err(fail(Errno(event.status.saturating_abs()), "the subnet manager refused"));
        };
        let destination = self.open(found.av, found.qp_num, found.qkey)?;
        self.attach(Membership { group: route.dgid, lid: found.av.dlid, _igmp: None, _join: Some(join) })?;
        Ok(destination)
    }

    fn attach(&mut self, membership: Membership) -> Result<()> {
        let Membership { group, lid, .. } = membership;
        match self.groups.iter_mut().find(|joined| (joined.group, joined.lid) == (group, lid)) {
            Some(joined) => joined._join = joined._join.take().or(membership._join),
            None => {
                // SAFETY: the handle is live.
                unsafe { self.provider.attach_mcast(self.handle, group, lid) }?;
                self.groups.push(membership);
            }
        }
        Ok(())
    }

    /// Undoes [`join`](Self::join) or [`subscribe`](Self::subscribe).
    #[doc(alias("ibv_detach_mcast", "rdma_leave_multicast"))]
    pub fn leave(&mut self, group: Gid, lid: u16) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { self.provider.detach_mcast(self.handle, group, lid) }?;
        self.groups.retain(|joined| (joined.group, joined.lid) != (group, lid));
        Ok(())
    }
}

/// A socket that has the kernel keep an interface in `group`. It has no port, and so receives nothing.
fn announce(group: IpAddr, ifindex: u32) -> Result<Socket> {
    let socket = Socket::new(Domain::for_address((group, 0).into()), Type::DGRAM, None).and_then(|socket| {
        match group {
            IpAddr::V4(group) => socket.join_multicast_v4_n(&group, &InterfaceIndexOrAddress::Index(ifindex)),
            IpAddr::V6(group) => socket.join_multicast_v6(&group, ifindex),
        }
        .map(|()| socket)
    });
    socket.map_err(|error| Error::os(&format!("cannot join {group} on the port's network interface"), &error))
}

fn check_group(group: IpAddr) -> Result<()> {
    if group.is_multicast() { Ok(()) } else { Err(Error::invalid(format!("{group} is not a multicast address"))) }
}
