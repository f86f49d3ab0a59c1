//! `ferroce cluster`: several hosts on one machine, for an ordinary user.
//!
//! This process builds the hosts, moves to the first, and then does what `ferroce run` does. There is no daemon:
//! [`on`] and [`fault`] enter the namespaces themselves, by capabilities that every process of the cluster inherits.

mod directory;
pub(crate) mod fabric;
pub(crate) mod fault;
mod host;
mod init;
mod launchers;
mod mounts;
mod namespaces;
mod netlink;
mod network;
pub(crate) mod on;
mod privilege;
mod resolver;

use std::path::PathBuf;
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use ferroce_soft::partition::{self, CLUSTER_VARIABLE};
use nix::sys::stat::{Mode, umask};

use self::directory::Cluster;
use self::fabric::control::{Client, Request};
use self::fabric::{Fabric, Forwarder};
use self::host::{Host, MOST_HOSTS, MOST_NICS, Nic};
use self::init::Init;
use self::network::Wiring;
use crate::output;
use crate::run::cache::{CACHE_VARIABLE, Libraries};
use crate::run::{self, Enclosure};

/// Run a command on the first of several hosts, each with its own network and software device
#[derive(clap::Args)]
#[group(id = "cluster")]
#[command(group = clap::ArgGroup::new("size").args(["hosts", "fabric"]).required(true))]
pub(crate) struct Args {
    /// How many hosts to make, up to 254; they are called host0, host1 and so on
    #[arg(long, value_name = "N", value_parser = parse_size, allow_negative_numbers = true)]
    hosts: Option<u8>,

    /// Make the hosts of this scenario, a file or a built-in one, and send their RoCE packets through its switches
    #[arg(long, value_name = "SCENARIO")]
    fabric: Option<PathBuf>,

    #[command(flatten)]
    run: run::Args,
}

fn parse_size(text: &str) -> Result<u8, String> {
    let size = text.parse().ok().filter(|size| (1..=MOST_HOSTS).contains(size));
    size.ok_or_else(|| format!("a cluster has from 1 to {MOST_HOSTS} hosts; give their number"))
}

pub(crate) fn main(mut args: Args) -> Result<ExitCode> {
    ensure!(
        Cluster::find().is_none(),
        "this is a cluster already, and cannot hold another; `ferroce on` reaches its hosts"
    );
    let fabric = args.fabric.map(|source| Fabric::open(&source, args.run.device_options())).transpose()?;
    let hosts = fabric.as_ref().map(|fabric| fabric.hosts).or(args.hosts).context("give --hosts or --fabric")?;
    let (nics, quiet) = (args.run.device_options().config()?.nic_count(), args.run.is_quiet());
    ensure!(
        usize::from(hosts) * nics <= MOST_NICS,
        "{hosts} hosts with {nics} NICs each are more than the {MOST_NICS} NICs that a cluster can have"
    );
    // The cache is a place of our own, with a path that the loader and the launchers can take.
    let directory = Libraries::install()?.directory.join("cluster");
    fs::create_dir_all(&directory).with_context(|| format!("cannot make {}", directory.display()))?;

    privilege::gain(fabric.is_some())?;
    // Root's commands may become other users, who must read /etc/hosts too.
    let users_mask = umask(Mode::S_IWGRP | Mode::S_IWOTH);
    let (init, control) = build(directory.clone(), hosts, nics.try_into()?, fabric).map_err(privilege::advise)?;
    umask(users_mask);
    let end = move || {
        let summary = control.map(|control| control.ask(&Request::Summary));
        drop(init);
        let summary = summary?.inspect_err(|error| output::tell(format_args!("{error:#}"))).ok()?;
        summary.conclude(quiet);
        serde_json::to_value(summary).ok()
    };
    run::launch(args.run, Some(Enclosure { directory, end: Box::new(end) }))
}

/// Makes the hosts, and gives this process the place and the environment that the command is to inherit.
fn build(directory: PathBuf, size: u8, nics: u8, fabric: Option<Fabric>) -> Result<(Init, Option<Client>)> {
    mounts::detach()?;
    let cluster = Cluster::create(directory, size, nics)?;
    network::build(&cluster, fabric.as_ref().map_or(Wiring::Bridge, |fabric| Wiring::Fabric { mtu: fabric.mtu }))?;
    partition::write(cluster.directory(), &[]).context("cannot list the partitions")?;
    resolver::configure(&cluster)?;

    let own = [
        (CLUSTER_VARIABLE, cluster.directory().into()),
        // So the files of the hosts' devices go with the cluster, and their counters start at 0.
        (CACHE_VARIABLE, cluster.path("cache").into()),
        ("FERROCE_NET", cluster.nics(Host(0)).map(Nic::interface).collect::<Vec<_>>().join(",").into()),
    ];
    let variables = launchers::variables(&cluster)?.into_iter().chain(own);
    let forwarder = fabric.map(|fabric| fabric.connect(&cluster)).transpose()?;
    // Connecting takes `/proc/self`, which this process is about to lose.
    let control = forwarder.as_ref().map(|_| Client::connect(cluster.directory())).transpose()?;
    // SAFETY: this process has started no thread.
    let init = unsafe {
        variables.for_each(|(name, value)| env::set_var(name, value));
        Init::start(|| forwarder.map_or(Ok(()), Forwarder::run))?
    };
    namespaces::enter_host(&cluster, Host(0))?;
    privilege::hand_down()?;
    Ok((init, control))
}
