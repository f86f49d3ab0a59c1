//! `ferroce perf`: latency and bandwidth between two processes, on the safe API.

mod adapter;
mod client;
mod connection;
mod control;
mod meet;
mod memory;
mod pattern;
mod plan;
mod results;
mod server;
mod table;

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::value_parser;
use ferroce::{DeviceKind, Errno};
use ferroce_soft::{Config, OPTIONS, free_port};

use crate::options::{DeviceOptions, plain};
use crate::output;
use adapter::Adapter;
use client::Measurement;
use control::{Control, Message};
use meet::SecondProcess;
use plan::{ATOMIC_SIZE, Limit, MAX_DEPTH, Plan, Sizes, Test};
use results::Report;
use table::Progress;

/// Measure RDMA latency or bandwidth
///
/// With neither --listen nor --peer, it starts a second process on this host to measure against.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("pair").args(["listen", "peer"]))]
pub(crate) struct Args {
    test: Test,
    /// The device: a name such as mlx5_0 or mlx5_0:2, or hardware, soft or auto [env: FERROCE_DEVICE]
    #[arg(short, long, value_name = "NAME")]
    device: Option<String>,
    /// This end's address on the device [default: that of the TCP connection, or else the device's first]
    #[arg(long, value_name = "IP")]
    address: Option<IpAddr>,
    /// Wait, on IP or on all addresses, for one client, which decides what is measured
    #[arg(long, value_name = "IP", require_equals = true, conflicts_with = "Workload")]
    listen: Option<Option<IpAddr>>,
    /// Measure against the `ferroce perf --listen` on HOST
    #[arg(long, value_name = "HOST")]
    peer: Option<String>,
    /// The TCP port on which the two ends meet
    #[arg(long, value_name = "N", default_value_t = 18515, requires = "pair")]
    tcp_port: u16,
    /// Be the second process of a run with no peer.
    #[arg(long, hide = true)]
    serve_stdin: bool,
    #[command(flatten)]
    workload: Workload,
    #[command(flatten)]
    options: DeviceOptions,
}

#[derive(clap::Args)]
#[command(next_help_heading = "What to measure")]
struct Workload {
    /// Message sizes, such as 64K or 8,1K..1M [default: 2..1M for bandwidth, 2..64K for latency]
    #[arg(short, long, value_name = "N", value_parser = Sizes::parse)]
    size: Option<Sizes>,
    /// How many messages of each size to measure, in place of a time
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    iters: Option<u64>,
    /// How long to measure each size [default: 1, or 0.1 with several sizes]
    #[arg(short = 'D', long, value_name = "SECONDS", value_parser = plan::parse_seconds, conflicts_with = "iters")]
    duration: Option<Duration>,
    /// The most requests in flight in a bandwidth test
    #[arg(short = 't', long, value_name = "N", default_value_t = 128)]
    #[arg(value_parser = value_parser!(u32).range(1..=MAX_DEPTH.into()))]
    depth: u32,
    /// The largest path MTU to use [default: the ports']
    #[arg(short, long, value_name = "N")]
    #[arg(value_parser = PossibleValuesParser::new(["256", "512", "1024", "2048", "4096"]).try_map(|n| n.parse::<u32>()))]
    mtu: Option<u32>,
    /// Give every message its own contents, and check each byte that arrives
    #[arg(long)]
    verify: bool,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn main(args: Args) -> Result<ExitCode> {
    let (test, mut config) = (args.test, args.options.config()?);
    if args.serve_stdin {
        let served = SecondProcess::greet_parent(test)
            .and_then(|mut control| control.reporting(|control| server::serve(&args.open(&config)?, control, test)));
        // The first process prints the error.
        return Ok(if served.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }

    let sizes = args.workload.sizes(test)?;
    config.begin_run().map_err(plain)?;
    if let Some(address) = args.listen {
        let mut adapter = args.open(&config)?;
        let (mut control, route) = meet::listen(address, args.tcp_port, test)?;
        let messages = control.reporting(|control| {
            adapter.follow(route)?;
            server::serve(&adapter, control, test)
        })?;
        output::tell(format_args!("served {messages} requests from {}, which has the results", route.peer));
    } else if let Some(host) = &args.peer {
        let mut adapter = args.open(&config)?;
        let (mut control, route) = meet::connect(host, args.tcp_port, test)?;
        control.reporting(|control| {
            adapter.follow(route)?;
            args.workload.measure(test, &sizes, &adapter, control)
        })?;
    } else {
        let adapter = args.open_on_any_port(&mut config)?;
        let (_server, mut control) = SecondProcess::start(test, |command| {
            command.envs(config.to_env());
            command.args(args.device.iter().map(|name| format!("--device={name}")));
            command.args(args.address.map(|address| format!("--address={address}")));
        })?;
        args.workload.measure(test, &sizes, &adapter, &mut control)?;
    }
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn open(&self, config: &Config) -> Result<Adapter> {
        let adapter = Adapter::open(self.device.as_deref(), self.address, config)?;
        let device = adapter.device();
        if device.kind() != DeviceKind::Soft {
            // Variables may be meant for other programs, but a flag must not be ignored.
            let without_flags = Config::from_env()?.to_env();
            let mut settings = OPTIONS.iter().zip(self.options.config()?.to_env());
            if let Some((option, _)) = settings.find(|(_, setting)| !without_flags.contains(setting)) {
                bail!("--{} is for the soft device, not for {}; add --device soft", option.name, device.name());
            }
        }
        Ok(adapter)
    }

    /// Both ends are ours, so any UDP port will do, unless the user has named one.
    fn open_on_any_port(&self, config: &mut Config) -> Result<Adapter> {
        let named = self.options.is_given("port");
        match self.open(config) {
            Err(error) if !named && error.downcast_ref().map(ferroce::Error::errno) == Some(Errno::EADDRINUSE) => {
                let taken = std::mem::replace(&mut config.port, free_port()?);
                output::tell(format_args!("UDP port {taken} is taken, so this run uses {}", config.port));
                self.open(config)
            }
            opened => opened,
        }
    }
}

impl Workload {
    fn sizes(&self, test: Test) -> Result<Vec<usize>> {
        let default = match test {
            Test::AtomicLat => Sizes(vec![ATOMIC_SIZE]),
            _ => Sizes::sweep(2, if test.is_bandwidth() { 1 << 20 } else { 1 << 16 }),
        };
        let Sizes(sizes) = self.size.clone().unwrap_or(default);
        ensure!(test != Test::AtomicLat || sizes == [ATOMIC_SIZE], "an atomic is always {ATOMIC_SIZE} bytes long");
        Ok(sizes)
    }

    fn measure(&self, test: Test, sizes: &[usize], adapter: &Adapter, control: &mut Control) -> Result<()> {
        let time = self.duration.unwrap_or(Duration::from_millis(if sizes.len() == 1 { 1000 } else { 100 }));
        let limit = self.iters.map_or(Limit::Time(time), Limit::Iterations);
        let verify = self.verify.then(|| RandomState::new().hash_one(()));

        let (mut progress, mut last_path, mut results) = (Progress::new(sizes.len()), None, Vec::new());
        for (index, &size) in sizes.iter().enumerate() {
            let plan = Plan { test, size, depth: self.depth, mtu: self.mtu, verify };
            let (measurement, path) = Measurement::connect(adapter, control, plan)?;
            if index == 0 && !self.json {
                progress.show_above(&table::heading(test, &path))?;
            }
            progress.begin(index, size);
            let row = measurement.run(limit, &mut progress)?;
            if !self.json {
                progress.show_above(&table::row(test, &row))?;
            }
            results.push(row);
            last_path = Some(path);
        }
        drop(progress);
        control.send(&Message::Done)?;

        let report = Report { test, path: last_path.context("no size to measure")?, verified: self.verify, results };
        if self.json {
            output::print(&(serde_json::to_string_pretty(&report)? + "\n"))
        } else {
            output::show(&table::summary(&report))
        }
    }
}
