//! `ferroce fault`: breaks and mends a cluster's network, or a device's port, while programs run.

use std::fs::File;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use ferroce_soft::Config;
use ferroce_soft::findings::{self, Severity};
use ferroce_soft::partition::{self, Partition};

use super::directory::Cluster;
use super::fabric::control::{self, Client, Request};
use super::host::Host;
use super::network::Switch;
use super::{namespaces, privilege};
use crate::options::plain;

/// Break or mend the network of the cluster, or a port of the run
#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    fault: Fault,
}

#[derive(clap::Subcommand)]
enum Fault {
    /// Cut these hosts off from all others, for RDMA and TCP alike
    Partition {
        /// Their names or addresses; they still reach each other
        #[arg(value_name = "HOST[,HOST...]")]
        hosts: String,
    },
    /// End all partitions
    Heal,
    /// Take a device's port down, which stops its RDMA and not TCP
    PortDown(Port),
    /// Bring it up again
    PortUp(Port),
    /// Cut a link of the cluster's fabric, or all links of a switch
    LinkDown(Links),
    /// Mend them again
    LinkUp(Links),
}

#[derive(clap::Args)]
struct Links {
    /// A link such as s0-s2, or a switch such as s2
    #[arg(value_name = "LINK|SWITCH")]
    name: String,
}

#[derive(clap::Args)]
struct Port {
    /// The device's name; in a cluster, it is on this host unless one is named
    #[arg(value_name = "[HOST:]DEVICE")]
    device: String,
}

pub(crate) fn main(Args { fault }: Args) -> Result<ExitCode> {
    let note = match fault {
        Fault::Partition { hosts } => change_partitions(Some(&hosts))?,
        Fault::Heal => change_partitions(None)?,
        Fault::PortDown(Port { device }) => change_port(&device, true)?,
        Fault::PortUp(Port { device }) => change_port(&device, false)?,
        Fault::LinkDown(Links { name }) => change_links(name, false)?,
        Fault::LinkUp(Links { name }) => change_links(name, true)?,
    };
    findings::record(Severity::Note, "fault", note);
    Ok(ExitCode::SUCCESS)
}

/// Returns what has been done.
fn change_port(port: &str, is_down: bool) -> Result<String> {
    let config = Config::from_env().map_err(plain)?;
    ensure!(
        config.is_in_run(),
        "a port can be changed only from within a run; call this from the COMMAND of `ferroce run` or `ferroce cluster`"
    );
    let (host, device) = port.split_once(':').map_or((None, port), |(host, device)| (Some(host), device));
    if let Some(host) = host {
        let cluster = Cluster::require("fault ... HOST:DEVICE")?;
        let host = cluster.host(host)?;
        privilege::require("fault")?;
        namespaces::enter_host(&cluster, host)?;
    }
    config.set_port_down(device, is_down).map_err(plain)?;
    Ok(format!("the port of {port} is {}", if is_down { "down" } else { "up" }))
}

/// Returns what has been done.
fn change_links(name: String, up: bool) -> Result<String> {
    let cluster = Cluster::require("fault")?;
    ensure!(
        control::has_fabric(cluster.directory()),
        "only a cluster that has a --fabric has links to cut; `ferroce fault partition` cuts hosts off in any"
    );
    let note = format!("{name} is {}", if up { "up" } else { "down" });
    Client::connect(cluster.directory())?.ask(&Request::Link { name, up }).map(|_| note)
}

/// Cuts off `hosts`, or heals. Returns what has been done.
fn change_partitions(hosts: Option<&str>) -> Result<String> {
    let cluster = Cluster::require("fault")?;
    privilege::require("fault")?;
    let (switch, directory) = (Switch::enter(&cluster)?, cluster.directory());
    let _turn = File::open(directory).and_then(|file| file.lock().map(|()| file)).context("cannot lock the cluster")?;
    let rewire = |partitions: &[Partition]| {
        let mut sides = sides(cluster.hosts(), partitions).into_iter();
        if control::has_fabric(directory) {
            Client::connect(directory)?.ask(&Request::Sides(sides.map(|(_, side)| side).collect())).map(drop)
        } else {
            sides.try_for_each(|(host, side)| switch.put(&cluster, host, side))
        }
    };
    let publish =
        |partitions: &[Partition]| partition::write(directory, partitions).context("cannot list the partitions");

    // A partition is listed for as long as it may drop a packet.
    Ok(match hosts {
        Some(hosts) => {
            let new = parse(&cluster, hosts)?;
            let note = format!("a partition has cut off {}", new.hosts);
            let mut partitions = partition::read(directory).context("cannot read the list of partitions")?;
            partitions.push(new);
            publish(&partitions).and_then(|()| rewire(&partitions))?;
            note
        }
        None => {
            rewire(&[]).and_then(|()| publish(&[]))?;
            "all partitions are healed".into()
        }
    })
}

fn parse(cluster: &Cluster, list: &str) -> Result<Partition> {
    let named = list.split(',').map(|name| cluster.host(name.trim())).collect::<Result<Vec<_>>>()?;
    let (inside, outside): (Vec<_>, Vec<_>) = cluster.hosts().partition(|host| named.contains(host));
    ensure!(!outside.is_empty(), "a partition of {list} has no host on its other side; name those of one side only");
    let hosts = inside.iter().map(Host::to_string).collect::<Vec<_>>().join(",");
    Ok(Partition {
        hosts,
        addresses: inside.iter().flat_map(|&host| cluster.nics(host)).map(|nic| nic.address().into()).collect(),
    })
}

/// Numbers the sides, such that two hosts share one unless a partition lies between them.
///
/// A further partition moves only hosts that it names, and none needlessly: a move loses packets.
fn sides(hosts: impl Iterator<Item = Host>, partitions: &[Partition]) -> Vec<(Host, u32)> {
    let mut sides: Vec<_> = hosts.map(|host| (host, 0)).collect();
    let mut count = 1;
    for partition in partitions {
        let is_named = |host: Host| partition.addresses.contains(&host.address().into());
        let before = 0..count;
        for old in before {
            let (named, rest): (Vec<_>, Vec<_>) =
                sides.iter_mut().filter(|(_, side)| *side == old).partition(|(host, _)| is_named(*host));
            if !named.is_empty() && !rest.is_empty() {
                named.into_iter().for_each(|(_, side)| *side = count);
                count += 1;
            }
        }
    }
    sides
}
