//! `ferroce cluster --fabric`: the hosts' RoCE packets cross the simulator's switches, in real time.
//!
//! The hosts' cables then lead to no bridge. The cluster's first process reads every frame from them, and writes it
//! to its destination when the simulator says so.

pub(crate) mod control;
mod defaults;
mod forwarder;
mod packet_socket;
pub(crate) mod summary;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ferroce_sim::Emulation;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use self::control::Server;
pub(super) use self::forwarder::Forwarder;
use self::packet_socket::PacketSocket;
use self::summary::Timing;
use super::directory::Cluster;
use super::host::MOST_HOSTS;
use super::namespaces;
use crate::options::DeviceOptions;

/// What an interface's MTU adds to the path MTU: enough for the headers, and too little for the next path MTU.
const HEADER_ROOM: u32 = 128;

/// A device gives a 64th of the limit on open files to its source ports, and needs 64 for as many paths.
const OPEN_FILES: u64 = 4096;

fn interface_mtu(scenario: &ferroce_lab::Fabric) -> u32 {
    scenario.mtu.bytes() + HEADER_ROOM
}

/// A scenario that has been checked, and that a cluster can be made of.
pub(super) struct Fabric {
    pub hosts: u8,
    /// That of the hosts' interfaces.
    pub mtu: u32,
    emulation: Emulation,
    udp_port: u16,
    timing: Timing,
}

impl Fabric {
    /// Also gives `options` the scenario's defaults.
    pub(super) fn open(source: &Path, options: &mut DeviceOptions) -> Result<Self> {
        let (scenario, device) = (ferroce_lab::Fabric::open(source)?, options.config()?);
        let (name, hosts) = (source.display(), scenario.topology.hosts());
        ensure!(hosts <= MOST_HOSTS.into(), "{name} has {hosts} hosts, and a cluster can have at most {MOST_HOSTS}");
        defaults::apply(&scenario, options).with_context(|| format!("real hosts cannot follow {name}"))?;
        let seed = device.seed.unwrap_or(scenario.seed);
        let mut emulation = Emulation::new(&scenario.topology, &scenario.switches, seed)?;
        scenario.events.iter().try_for_each(|event| emulation.network_mut().schedule(event))?;
        let mtu = interface_mtu(&scenario);
        let frame_time = Duration::from_secs_f64(f64::from(8 * mtu) / defaults::line_rate(&scenario) as f64);
        Ok(Self { hosts: hosts as u8, mtu, emulation, udp_port: device.port, timing: Timing::new(frame_time) })
    }

    /// Plugs the hosts in. This process moves to the switch.
    pub(super) fn connect(self, cluster: &Cluster) -> Result<Forwarder> {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, soft.max(OPEN_FILES).min(hard), hard)?;
        namespaces::enter_switch(cluster)?;
        let socket = PacketSocket::open(self.mtu).context("cannot open a packet socket for the fabric")?;
        let server = Server::listen(cluster.directory()).context("cannot open the fabric's control socket")?;
        Ok(Forwarder::new(cluster.clone(), self.emulation, self.udp_port, self.timing, socket, server))
    }
}
