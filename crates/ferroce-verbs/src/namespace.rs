//! Which GIDs are this network namespace's. In a container with a macvlan interface, the table has the host's too.

use std::net::IpAddr;

use ferroce_provider::{GidEntry, GidType};
use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::if_nametoindex;

/// Marks the entries whose interface is not here with that address. Indexes alone repeat between namespaces.
pub(crate) fn mark_foreign(table: &mut [GidEntry]) {
    // A table of one interface leaves nothing to choose, which spares most hosts the look-up.
    if table.iter().all(|entry| entry.ifindex == table[0].ifindex) {
        return;
    }
    let Ok(ours) = getifaddrs() else { return };
    let in_table = |address: &IpAddr| table.iter().any(|entry| entry.gid.to_ip() == *address);
    let ours: Vec<_> = ours
        .filter_map(|entry| {
            let address = address_of(&entry).filter(in_table)?;
            // An IPv4 address may have a label, such as eth0:1.
            Some((if_nametoindex(entry.interface_name.split(':').next()?).ok()?, address))
        })
        .collect();
    for entry in table.iter_mut().filter(|entry| entry.gid_type != GidType::InfiniBand) {
        entry.foreign = match entry.gid.to_ip() {
            // The GID that is made from the MAC address exists whether or not the interface has it as an address.
            IpAddr::V6(address) if address.is_unicast_link_local() => !ours.iter().any(|own| own.0 == entry.ifindex),
            address => !ours.contains(&(entry.ifindex, address)),
        };
    }
}

fn address_of(entry: &InterfaceAddress) -> Option<IpAddr> {
    let address = entry.address.as_ref()?;
    address.as_sockaddr_in().map(|v4| v4.ip().into()).or(address.as_sockaddr_in6().map(|v6| v6.ip().into()))
}
