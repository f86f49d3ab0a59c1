//! `ferroce doctor`.

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, bail};
use ferroce_doctor::probe::{self, Channel, Listener};
use ferroce_doctor::report::printable;
use ferroce_doctor::{Facts, Report, diagnose, host, input, snapshot};
use ferroce_soft::{Config, SoftDevice};

use crate::options::{DeviceOptions, plain};
use crate::output;

/// The exit status when there is no verdict.
const UNREADABLE: u8 = 2;

/// Find out why RDMA does not work, and the command that fixes it.
///
/// It walks the stack from the adapter up and ends with a real transfer. It needs no root and changes nothing.
#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 when some port is usable or nothing shows a fault, 1 when RDMA cannot work, \
                        2 when the input cannot be read.")]
#[command(group = clap::ArgGroup::new("source").args(["file", "root", "listen", "peer"]))]
#[command(group = clap::ArgGroup::new("pair").args(["listen", "peer"]).conflicts_with("snapshot"))]
pub(crate) struct Args {
    /// Judge a snapshot, or pasted logs and output of tools such as ibstat, ibv_devinfo, dmesg and NCCL; - is standard input
    file: Option<PathBuf>,
    /// Judge a copy of a host's sysfs
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Also save the facts, for `ferroce doctor FILE` on another machine
    #[arg(long, value_name = "FILE")]
    snapshot: Option<PathBuf>,
    /// Print the report as JSON, with stable codes
    #[arg(long)]
    json: bool,
    /// Wait for one --peer, on IP or on all addresses
    #[arg(long, value_name = "IP", require_equals = true, help_heading = "Two hosts")]
    listen: Option<Option<IpAddr>>,
    /// Test against the --listen on HOST
    #[arg(long, value_name = "HOST", help_heading = "Two hosts")]
    peer: Option<String>,
    /// The TCP port on which the two exchange their facts
    #[arg(long, value_name = "N", default_value_t = 18517, requires = "pair", help_heading = "Two hosts")]
    tcp_port: u16,
    /// The device to test: soft, NAME or NAME:PORT [default: FERROCE_DEVICE, or the one that the connection uses]
    #[arg(long, value_name = "NAME", requires = "pair", help_heading = "Two hosts")]
    device: Option<String>,
    #[command(flatten)]
    soft: DeviceOptions,
}

pub(crate) fn main(args: Args) -> anyhow::Result<ExitCode> {
    Ok(ExitCode::from(run(&args).unwrap_or_else(|error| {
        // File names and a peer's errors may hold control characters, as a paste may.
        let lines: Vec<String> = format!("{error:#}").lines().map(printable).collect();
        output::tell(lines.join("\n"));
        UNREADABLE
    })))
}

fn run(args: &Args) -> anyhow::Result<u8> {
    crate::run::environment::leave_libraries().context("cannot start again outside the run's libraries")?;
    let report = if args.listen.is_some() || args.peer.is_some() {
        two_hosts(args)?
    } else {
        let hosts = facts(args)?;
        if let Some(path) = &args.snapshot {
            let [facts] = hosts.as_slice() else {
                bail!("a snapshot holds one host, and the input has {}", hosts.len())
            };
            if path == Path::new("-") {
                output::print(&snapshot::write(facts))?;
                return Ok(diagnose(&hosts).exit_status());
            }
            save(path, facts)?;
        }
        diagnose(&hosts)
    };
    output::show(&if args.json { report.to_json() } else { report.to_string() })?;
    Ok(report.exit_status())
}

fn facts(args: &Args) -> anyhow::Result<Vec<Facts>> {
    let cannot_read = |path: &Path| format!("cannot read {}", path.display());
    match (&args.file, &args.root) {
        (Some(path), _) if path == Path::new("-") => {
            if io::stdin().is_terminal() {
                output::tell("paste the output, then press Ctrl-D on an empty line");
            }
            input::read(io::stdin().lock()).context("cannot read standard input")
        }
        (Some(path), _) if path.is_dir() => bail!("{} is a directory; for a copy of sysfs, use --root", path.display()),
        (Some(path), _) => {
            input::read(File::open(path).with_context(|| cannot_read(path))?).with_context(|| cannot_read(path))
        }
        (None, Some(root)) => Ok(vec![host::copied(root).with_context(|| cannot_read(root))?]),
        (None, None) => Ok(vec![probe::this_host(&soft_config(args)?)]),
    }
}

struct Soft(Config);

impl probe::SoftDevice for Soft {
    fn is_called(&self, name: &str) -> bool {
        self.0.names().iter().any(|known| known == name)
    }

    fn net(&self) -> Option<&str> {
        self.0.interfaces().next()
    }

    fn udp_port(&self) -> u16 {
        self.0.port
    }

    fn open(&self, net: Option<&str>) -> ferroce::Result<ferroce::Device> {
        let mut config = self.0.clone();
        // The test is of one device's way to the wire.
        (config.net, config.nics, config.link_layer) =
            (net.map(str::to_owned), None, Some(ferroce::LinkLayer::Ethernet));
        ferroce::Device::from_provider(Arc::new(SoftDevice::open(&config, &config.names()[0])?))
    }
}

fn soft_config(args: &Args) -> anyhow::Result<Soft> {
    let mut config = args.soft.config()?;
    config.begin_run().map_err(plain)?;
    Ok(Soft(config))
}

fn save(path: &Path, facts: &Facts) -> anyhow::Result<()> {
    // `--snapshot paste.txt` is an easy slip for someone who means to read that file.
    if fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() > 0)
        && !File::open(path).is_ok_and(snapshot::is_one)
    {
        bail!("{} exists and is not a snapshot; choose another name", path.display());
    }
    fs::write(path, snapshot::write(facts)).with_context(|| format!("cannot write {}", path.display()))
}

fn two_hosts(args: &Args) -> anyhow::Result<Report> {
    let (soft, port) = (soft_config(args)?, args.tcp_port);
    let channel = match &args.peer {
        Some(host) => Channel::connect(host, port).with_context(|| {
            format!("cannot reach `ferroce doctor --listen` on {host}; start it first, and let TCP port {port} through")
        })?,
        None => {
            let listener = Listener::bind(args.listen.flatten(), port)
                .with_context(|| format!("cannot listen on TCP port {port}, which --tcp-port changes"))?;
            output::tell(format_args!("waiting on TCP port {} for `ferroce doctor --peer HOST`", listener.port()?));
            listener.accept(|from, error| output::tell(format_args!("ignoring {from}: {error}")))?
        }
    };
    let device = args.device.clone().or_else(|| std::env::var("FERROCE_DEVICE").ok()).unwrap_or_default();
    probe::with_peer(channel, &device, &soft).context("the test broke off")
}
