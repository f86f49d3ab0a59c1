//! Which device and address a connection takes.

use std::net::SocketAddr;

use crate::device::gid;
use crate::raw::cm::CmRoute;
use crate::{Device, DeviceKind, Errno, Error, LinkLayer, Result};

/// The device that `route` leads through, if that is not `device`.
pub(super) fn elsewhere<'a>(device: &Device, route: &'a CmRoute) -> Option<&'a str> {
    // A soft NIC may have several names, of which a route gives the first.
    let has_address = || device.gids(route.port).is_ok_and(|table| table.iter().any(|entry| entry.gid == route.sgid));
    route
        .device
        .as_deref()
        .filter(|&name| name != device.name() && !(device.kind() == DeviceKind::Soft && has_address()))
}

pub(super) fn check_device(device: &Device, route: &CmRoute) -> Result<()> {
    elsewhere(device, route).map_or(Ok(()), |name| {
        Err(Error::new(Errno::ENODEV, format!("the route leads through {name}, not {}", device.name())))
    })
}

/// `address`, or for a loopback address the NIC's own: the loopback interface belongs to no NIC.
pub(super) fn reachable(device: &Device, address: SocketAddr) -> Result<SocketAddr> {
    let ip = address.ip().to_canonical();
    if device.kind() != DeviceKind::Hardware || !ip.is_loopback() {
        return Ok(address);
    }
    let mut table = device.gids(device.port())?;
    table.retain(|entry| entry.gid.to_ip().is_ipv4() == ip.is_ipv4());
    let own = gid::choose(&table, LinkLayer::Ethernet, None, None).map_err(|_| {
        let (name, family) = (device.name(), if ip.is_ipv4() { "IPv4" } else { "IPv6" });
        let reason = format!("{name} has no {family} GID to stand for {ip}; use the address of its network interface");
        Error::new(Errno::EADDRNOTAVAIL, reason)
    })?;
    Ok(SocketAddr::new(own.gid.to_ip(), address.port()))
}
