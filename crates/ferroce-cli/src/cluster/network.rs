//! The cluster's Ethernet: a veth from each NIC to a switch, which has a bridge for each side of a partition.
//!
//! So a partition drops packets silently, and no host loses its carrier. With a fabric there are no bridges.

use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use nix::errno::Errno;

use super::directory::Cluster;
use super::host::{Host, Nic, PREFIX_LEN};
use super::namespaces;
use super::netlink::{Interface, Netlink};

/// Jumbo frames, as RoCE networks have. They allow a path MTU of 4096.
const MTU: u32 = 9000;

const LOOPBACK: u32 = 1;

// Indexes. The lowest are left to the tunnels that some kernels put into every namespace. The two ends of a veth
// must differ, or the kernel takes up to a second to report their carrier.
const FIRST_HOST_END: u32 = 100;
const FIRST_BRIDGE: u32 = 1000;
const FIRST_PORT: u32 = 2000;

const CARRIER_TIMEOUT: Duration = Duration::from_secs(30);

/// The index of the switch's interface that leads to a NIC.
pub(super) fn port_of(Nic(host, number): Nic) -> u32 {
    FIRST_PORT + u32::from(u16::from_be_bytes([number, host.0]))
}

/// The reverse of [`port_of`].
pub(super) fn nic_at(port: u32) -> Option<Nic> {
    let [number, host] = u16::try_from(port.checked_sub(FIRST_PORT)?).ok()?.to_be_bytes();
    Some(Nic(Host(host), number))
}

/// What joins the hosts.
#[derive(Clone, Copy)]
pub(super) enum Wiring {
    Bridge,
    /// It is connected later, and takes single packets of up to this size.
    Fabric {
        mtu: u32,
    },
}

/// Makes every host and its cables. This process is left in the namespaces of the last.
pub(super) fn build(cluster: &Cluster, wiring: Wiring) -> Result<()> {
    let (mtu, gso) = match wiring {
        Wiring::Bridge => (MTU, true),
        Wiring::Fabric { mtu } => (mtu, false),
    };
    let switch_namespace = namespaces::create_switch(cluster)?;
    let switch = Switch(Netlink::open()?);
    for host in cluster.hosts() {
        namespaces::create_host(cluster, host)?;
        let netlink = Netlink::open()?;
        netlink.set_up(LOOPBACK)?;
        for nic in cluster.nics(host) {
            let ours = Interface { index: FIRST_HOST_END + u32::from(nic.1), name: &nic.interface(), mtu, gso };
            let port = Interface { index: port_of(nic), name: &format!("{host}-{}", ours.name), mtu, gso };
            netlink.add_veth(&ours, nic.mac(), &port, switch_namespace.as_fd()).map_err(cannot_make("veth"))?;
            switch.0.set_up(port.index)?;
            configure(&netlink, nic, ours.index, cluster)
                .with_context(|| format!("cannot set up {} of {host}", ours.name))?;
            await_carrier(&netlink, ours.index).and_then(|()| await_carrier(&switch.0, port.index))?;
        }
        if let Wiring::Bridge = wiring {
            switch.put(cluster, host, 0)?;
        }
    }
    Ok(())
}

fn configure(netlink: &Netlink, nic: Nic, index: u32, cluster: &Cluster) -> nix::Result<()> {
    netlink.set_up(index)?;
    netlink.add_address(index, nic.address(), PREFIX_LEN)?;
    // Entries that ARP makes share one table with the whole machine, which 33 hosts would fill. They would also turn
    // a partition into errors, and outlast it. A QP may be connected to any NIC, in whichever subnet.
    let mut others = cluster.hosts().filter(|other| *other != nic.0).flat_map(|other| cluster.nics(other));
    others.try_for_each(|other| netlink.add_neighbour(index, other.address(), other.mac()))
}

fn await_carrier(netlink: &Netlink, index: u32) -> Result<()> {
    let started = Instant::now();
    while !netlink.is_running(index)? {
        ensure!(started.elapsed() < CARRIER_TIMEOUT, "a host's interface has no carrier after {CARRIER_TIMEOUT:?}");
        thread::sleep(Duration::from_micros(100));
    }
    Ok(())
}

fn cannot_make(kind: &'static str) -> impl Fn(Errno) -> anyhow::Error {
    move |errno| match errno {
        Errno::EOPNOTSUPP => {
            anyhow!("a cluster needs {kind} interfaces, which this kernel lacks; `sudo modprobe {kind}`")
        }
        _ => anyhow::Error::new(errno).context(format!("cannot make a {kind} interface")),
    }
}

pub(super) struct Switch(Netlink);

impl Switch {
    /// Moves this process to the switch.
    pub(super) fn enter(cluster: &Cluster) -> Result<Self> {
        namespaces::enter_switch(cluster)?;
        Ok(Self(Netlink::open()?))
    }

    /// Has a host reach those on the same side, and no others. If it is there already, it loses no packet.
    pub(super) fn put(&self, cluster: &Cluster, host: Host, side: u32) -> Result<()> {
        let bridge = Interface { index: FIRST_BRIDGE + side, name: &format!("side{side}"), mtu: MTU, gso: true };
        self.0.add_bridge(&bridge).map_err(cannot_make("bridge"))?;
        let attached = self
            .0
            .set_up(bridge.index)
            .and_then(|()| cluster.nics(host).try_for_each(|nic| self.0.attach(port_of(nic), bridge.index, nic.mac())));
        attached.with_context(|| format!("cannot connect {host} to the switch"))
    }
}
