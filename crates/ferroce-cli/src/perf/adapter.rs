//! The device that an end measures, and the address that it uses there.

use std::net::IpAddr;

use anyhow::{Result, bail};
use ferroce::{Device, DeviceKind, GidType, Pd};
use ferroce_doctor::host::interface_with;
use ferroce_soft::Config;

use super::meet::Route;
use crate::devices::builder;

pub(super) struct Adapter {
    pub(super) pd: Pd,
    /// `None` leaves the choice to the library.
    pub(super) address: Option<IpAddr>,
    pub(super) udp_port: u16,
    closed: bool,
}

impl Adapter {
    pub(super) fn open(name: Option<&str>, address: Option<IpAddr>, config: &Config) -> ferroce::Result<Self> {
        let builder = builder(config);
        let device = if let Some(name) = name { builder.device(name) } else { builder }.open()?;
        let soft = device.kind() == DeviceKind::Soft;
        let udp_port = if soft { config.port } else { Config::default().port };
        Ok(Self { pd: device.alloc_pd()?, address, udp_port, closed: soft && config.net.is_none() })
    }

    pub(super) fn device(&self) -> &Device {
        self.pd.device()
    }

    /// Sends RDMA the way that TCP went, if the device has that address and none was named.
    pub(super) fn follow(&mut self, Route { local, peer }: Route) -> Result<()> {
        if self.closed && !peer.is_loopback() && interface_with(peer).is_none() {
            let interface = interface_with(local).unwrap_or_else(|| "IFACE".to_owned());
            bail!("the soft device at {local} is closed to other hosts, such as {peer}; add --net {interface}");
        }
        let gids = self.device().gids(self.device().port())?;
        if gids.iter().any(|entry| entry.gid_type == GidType::RoceV2 && entry.gid.to_ip() == local) {
            self.address.get_or_insert(local);
        }
        Ok(())
    }
}
