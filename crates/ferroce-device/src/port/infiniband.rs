//! The port as it is on the InfiniBand link layer: one GID, and paths by LID.

use std::net::{IpAddr, Ipv4Addr};

use ferroce_engine::{Route, infiniband};
use ferroce_provider::{AhAttr, Errno, Gid, GidEntry, GidType, LinkLayer, PortAttr, Result};

use super::Port;

/// As a ConnectX has. The subnet manager fills only the first.
const GID_TABLE_LEN: u32 = 8;

impl Port {
    /// Whether it is on that link layer.
    #[inline]
    pub fn is_infiniband(&self) -> bool {
        self.link_layer == LinkLayer::InfiniBand
    }

    /// The address from which its LID, GID and GUID derive.
    pub fn ipv4(&self) -> Option<Ipv4Addr> {
        match self.primary()? {
            IpAddr::V4(address) => Some(address),
            IpAddr::V6(_) => None,
        }
    }

    pub(super) fn add_infiniband(&self, attr: &mut PortAttr) {
        attr.gid_table_len = GID_TABLE_LEN;
        if let Some(address) = self.ipv4() {
            (attr.lid, attr.sm_lid) = (infiniband::lid(address.into()), infiniband::MANAGER_LID);
        }
    }

    pub(super) fn infiniband_entry(&self) -> Option<GidEntry> {
        let mut entry = GidEntry::default();
        (entry.gid, entry.gid_type) = (infiniband::gid(self.ipv4()?.into()), GidType::InfiniBand);
        Some(entry)
    }

    /// The IP group that stands for a multicast GID.
    pub(crate) fn group(&self, gid: Gid, lid: u16) -> Result<IpAddr> {
        if !self.is_infiniband() {
            return Ok(gid.to_ip());
        }
        if !infiniband::MULTICAST_LIDS.contains(&lid) {
            return Err(
                Errno::EINVAL.because(format!("on InfiniBand a group's LID is from 0xc000 to 0xfffe, not {lid:#x}"))
            );
        }
        Ok(infiniband::address_of_gid(gid))
    }

    pub(super) fn route_by_lid(&self, av: &AhAttr) -> Result<Route> {
        let invalid = |why: String| Errno::EINVAL.because(why);
        let no_address = || format!("the port has no LID, since {} has no IPv4 address", self.interface_name());
        let own = self.ipv4().ok_or_else(|| invalid(no_address()))?;
        let destination = match av.grh {
            Some(grh) if grh.sgid_index != 0 => {
                return Err(invalid(format!(
                    "GID index {} is empty; this port is InfiniBand, and has only GID 0",
                    grh.sgid_index
                )));
            }
            Some(grh) if grh.dgid.to_ip().is_multicast() => self.group(grh.dgid, av.dlid)?,
            _ => infiniband::address(own, av.dlid).map(IpAddr::V4).ok_or_else(|| {
                invalid(format!(
                    "no port has LID {}; this port is InfiniBand, so set dlid to the lid of the peer's port",
                    av.dlid
                ))
            })?,
        };
        let expected = infiniband::gid(destination);
        if let Some(grh) = av.grh.filter(|grh| !destination.is_multicast() && grh.dgid != expected) {
            return Err(invalid(format!(
                "the port with LID {} has GID {expected}, not the dgid {}",
                av.dlid, grh.dgid
            )));
        }
        let (traffic_class, hop_limit) = av.grh.map_or((0, infiniband::NO_GRH), |grh| {
            (grh.traffic_class, grh.hop_limit + u8::from(grh.hop_limit == infiniband::NO_GRH))
        });
        Ok(Route { source: own.into(), destination, ifindex: self.ifindex(), traffic_class, hop_limit, source_port: 0 })
    }
}
