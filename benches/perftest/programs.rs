//! Running each program, and reading its figures.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use tempfile::TempDir;

use crate::cluster;
use crate::figure::{BANDWIDTH, CPU_TIME, INSTRUCTIONS, LATENCY, RATE, RESENT, TIME};
use crate::figure::{Build, Carrier, Condition, Cost, Device, Program, Run};
use crate::host::{Host, output_of};
use crate::target::Summary;
use crate::tools::{COSTS, FLOOR, MESSAGE_FLOOR, SELF_SEND, STOCK_BUFFER};

const SECONDS_PER_RUN: u32 = 60;
const RECALIBRATIONS: u32 = 4;
/// Soft-RoCE has the usual one in the guest.
const ROCE_PORT: &str = "--port=4792";
const SIDES: [&str; 2] = ["server", "client"];

/// A run's values, by the names of their metrics.
pub(crate) type Values = Vec<(String, f64)>;

/// Where the programs run.
pub(crate) struct Rig {
    pub(crate) ferroce: PathBuf,
    pub(crate) baseline: Option<PathBuf>,
    /// A `ucx_perftest`, with its `ucx_info` beside it.
    pub(crate) second_ucx: Option<PathBuf>,
    /// Holds our C programs, and the reports of the latest run.
    pub(crate) directory: TempDir,
    pub(crate) shorten: u32,
    veth: OnceCell<[Host; 2]>,
    pub(crate) host: Host,
    runs: std::cell::Cell<u16>,
}

impl Rig {
    pub(crate) fn new(ferroce: &Path, host: Host, shorten: u32) -> Result<Self> {
        Ok(Self {
            ferroce: find(ferroce)?,
            baseline: None,
            second_ucx: None,
            directory: TempDir::new()?,
            shorten,
            veth: OnceCell::new(),
            host,
            runs: 0.into(),
        })
    }

    pub(crate) fn measure(&self, run: Run) -> Result<Values> {
        match run.program {
            Program::Floor(name) => self.floor(name),
            Program::Perftest { device, name, size, qps } => self.perftest(run, device, name, size, qps),
            Program::Ucx { carrier, test, size } => self.ucx(run, carrier, test, size),
            Program::Libfabric { carrier, size } => self.libfabric(run, carrier, size),
            Program::Qperf => self.qperf(run),
            Program::Instructions(mode) => self.instructions(run, mode),
            Program::SelfSend { link, threads, size } => self.self_send(run, link, threads, size),
            Program::Sim(scenario) => self.time(run, &["sim", scenario, "--json"], 9),
            Program::Costs { link, mode } => self.costs(run, link, mode),
            Program::Start { link } => self.time(run, &["run", "--link", link, "--", "true"], 21),
            Program::Cluster(hosts) => self.time(run, &["cluster", "--hosts", &hosts.to_string(), "--", "true"], 3),
            Program::IdleCluster(hosts) => {
                Ok(vec![(CPU_TIME.name.into(), cluster::idle_cpu_time(&self.ferroce, hosts)?.as_secs_f64() * 1e3)])
            }
        }
    }

    fn ferroce_of(&self, run: Run) -> &Path {
        self.baseline.as_deref().filter(|_| run.build == Build::Baseline).unwrap_or(&self.ferroce)
    }

    fn ucx_perftest(&self, build: Build) -> &Path {
        self.second_ucx.as_deref().filter(|_| build == Build::SecondUcx).unwrap_or(Path::new("ucx_perftest"))
    }

    pub(crate) fn ucx_version(&self, build: Build) -> Option<String> {
        let text = output_of(Command::new(self.ucx_perftest(build).with_file_name("ucx_info")).arg("-v")).ok()?;
        text.lines().next()?.split_whitespace().last().map(String::from)
    }

    fn file(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Enough messages for some tenths of a second.
    fn messages(&self, run: Run, size: u32) -> u64 {
        let (most, volume): (u64, u64) = match run.program {
            program if program.measures_latency() => (20_000, 256 << 20),
            Program::Ucx { carrier: Carrier::Tcp, .. } => (40_000, 1 << 30),
            _ if run.condition == Condition::Loss => (500_000, 512 << 20),
            Program::Perftest { device: Device::Soft("udp"), .. } => (500_000, 1 << 30),
            _ => (2_000_000, 2 << 30),
        };
        (most.min(volume / u64::from(size)) / u64::from(self.shorten)).max(5)
    }

    /// Runs a server and a client, which `command` makes from a host, a side's name and a TCP port.
    /// The client gets the server's address as well, and then `last`.
    fn pair(&self, run: Run, last: &[&str], command: impl Fn(&Host, &str, u16) -> Command) -> Result<String> {
        if run.condition == Condition::Veth && self.veth.get().is_none() {
            let _ = self.veth.set(self.host.veth()?);
        }
        let veth = self.veth.get().filter(|_| run.condition == Condition::Veth);
        let [server, client] = veth.map_or([&self.host; 2], <[Host; 2]>::each_ref);
        // The last run's port may still be in TIME_WAIT.
        let port = 10_000 + self.runs.replace((self.runs.get() + 1) % 10_000);
        let mut call = command(client, SIDES[1], port);
        call.arg(server.address).args(last);
        server.serve(command(server, SIDES[0], port), port, call)
    }

    /// `ferroce run`, to which more options can be added.
    fn ferroce_run(&self, run: Run, host: &Host, link: &str) -> Command {
        let mut command = host.command(SECONDS_PER_RUN, self.ferroce_of(run));
        command.args(["run", "--link", link, ROCE_PORT]);
        command
    }

    fn floor(&self, name: &str) -> Result<Values> {
        let program = if name.starts_with("message_") { MESSAGE_FLOOR } else { FLOOR };
        let mut floor = self.host.command(SECONDS_PER_RUN, self.file(program));
        let line = output_of(floor.arg(name)).context("the floor failed; it needs two idle cores")?;
        let metric = match line.split_whitespace().last() {
            Some("us") => LATENCY,
            Some("Mpps") => RATE,
            _ => BANDWIDTH,
        };
        Ok(vec![(metric.name.into(), last_in_column(&line, 1)?)])
    }

    fn perftest(&self, run: Run, device: Device, name: &str, size: u32, qps: u32) -> Result<Values> {
        let latency = run.program.measures_latency();
        let iterations = (self.messages(run, size) / u64::from(qps)).max(5);
        let command = |host: &Host, side: &str, port| {
            let mut command = match device {
                Device::Soft(link) => {
                    let mut command = self.ferroce_run(run, host, link);
                    match run.condition {
                        Condition::Loopback => &mut command,
                        Condition::Veth => command.args(["--net", host.interface]),
                        Condition::StockBuffer => command.env("LD_PRELOAD", self.file(STOCK_BUFFER)),
                        Condition::Loss => command.arg("--fault=loss=1%"),
                    };
                    command.args(["--expect-traffic", "--report"]).arg(self.file(side));
                    command.arg("--").args(name.split(' '));
                    command
                }
                Device::SoftRoce => {
                    let mut command = host.command(SECONDS_PER_RUN, name);
                    command.arg("--gid-index=1");
                    command
                }
            };
            command.args(["--CPU-freq", &format!("--port={port}")]);
            command.args([format!("--size={size}"), format!("--iters={iterations}")]);
            if !latency {
                command.args(["--noPeak", &format!("--qp={qps}")]);
            }
            command
        };
        let mut table = self.pair(run, &[], command)?;
        // perftest prints `inf` if it could not calibrate its clock, as often happens under emulation.
        for _ in 0..RECALIBRATIONS {
            if table.split_whitespace().any(|word| word == "inf") {
                table = self.pair(run, &[], command)?;
            }
        }
        // The typical latency and the message rate share a column.
        let value = last_in_column(table.split_once("#bytes").map_or("", |(_, rows)| rows), 4)?;
        let mut values = if latency { vec![(LATENCY.name.into(), value)] } else { throughput(value, size) };
        if device == Device::Soft("udp") {
            let sent = self.count("sent_pkts")?;
            ensure!(sent > 0.0, "no packet crossed the device");
            values.push((RESENT.name.into(), 100.0 * self.count("retransmitted_pkts")? / sent));
        }
        Ok(values)
    }

    /// The sum over both sides' reports.
    fn count(&self, counter: &str) -> Result<f64> {
        let read = |side| {
            let report: serde_json::Value = serde_json::from_slice(&std::fs::read(self.file(side))?)?;
            report["counters"][counter].as_f64().with_context(|| format!("the report has no {counter}"))
        };
        SIDES.into_iter().map(read).sum()
    }

    fn ucx(&self, run: Run, carrier: Carrier, test: &str, size: u32) -> Result<Values> {
        let messages = self.messages(run, size);
        let table = self.pair(run, &[], |host, _, port| {
            let mut command = host.command(SECONDS_PER_RUN, self.ucx_perftest(run.build));
            command.env("UCX_TLS", carrier.to_string().to_lowercase()).env("UCX_NET_DEVICES", host.interface);
            command.args(["-f", "-t", test, "-p", &port.to_string(), "-s", &size.to_string()]);
            command.args(["-n", &messages.to_string(), "-w", &messages.div_ceil(10).to_string()]);
            // Tests without this prefix use one transport directly.
            if !test.starts_with("tag_") {
                command.args(["-x", "tcp", "-d", host.interface, "-D", "zcopy"]);
            }
            command
        })?;
        if run.program.measures_latency() {
            return Ok(vec![(LATENCY.name.into(), last_in_column(&table, 1)?)]);
        }
        Ok(throughput(last_in_column(&table, 7)? / 1e6, size))
    }

    fn libfabric(&self, run: Run, carrier: Carrier, size: u32) -> Result<Values> {
        let table = self.pair(run, &[], |host, side, port| {
            let mut command = host.command(SECONDS_PER_RUN, "fi_pingpong");
            command.args(match carrier {
                Carrier::Tcp => ["-p", "tcp", "-e", "msg"],
                Carrier::Shm => ["-p", "shm", "-e", "rdm"],
            });
            command.args([if side == SIDES[0] { "-B" } else { "-P" }, &port.to_string()]);
            command.args(["-S", &size.to_string(), "-I", &self.messages(run, size).to_string()]);
            command
        })?;
        let microseconds = last_in_column(&table, 6)?;
        Ok([vec![(LATENCY.name.into(), microseconds)], throughput(microseconds.recip(), size)].concat())
    }

    fn qperf(&self, run: Run) -> Result<Values> {
        let lines = self.pair(
            run,
            &["--time", "1", "--msg_size", "2", "--unify_units", "tcp_lat", "quit"],
            |host, _, port| {
                let mut command = host.command(SECONDS_PER_RUN, "qperf");
                command.args(["--listen_port", &port.to_string()]);
                command
            },
        )?;
        // `latency = 5120 ns`
        Ok(vec![(LATENCY.name.into(), last_in_column(&lines, 2)? / 1e3)])
    }

    fn instructions(&self, run: Run, mode: &str) -> Result<Values> {
        let (count, profile) = ((2000 / self.shorten).max(1), self.file("callgrind.out"));
        let mut command = self.ferroce_run(run, &self.host, "auto");
        command.args(["--", "valgrind", "--tool=callgrind", "--quiet", "--fair-sched=yes", "--toggle-collect=counted"]);
        command.args(["--dump-after=counted", "--combine-dumps=yes"]);
        command.arg(format!("--callgrind-out-file={}", profile.display()));
        output_of(command.arg(self.file(SELF_SEND)).args([mode, &count.to_string()]))?;
        let profile = std::fs::read_to_string(profile)?;
        let batches = profile.lines().filter_map(|line| line.strip_prefix("totals: ")?.parse::<u32>().ok());
        let least = batches.filter(|&total| total > 0).min().context("callgrind has counted nothing")?;
        Ok(vec![(INSTRUCTIONS.name.into(), f64::from(least / count))])
    }

    fn self_send(&self, run: Run, link: &str, threads: u32, size: u32) -> Result<Values> {
        let mut command = self.ferroce_run(run, &self.host, link);
        command.arg("--").arg(self.file(SELF_SEND)).arg("rate");
        command.args([threads, size, 300_u32.div_ceil(self.shorten)].map(|number| number.to_string()));
        Ok(throughput(last_in_column(&output_of(&mut command)?, 0)?, size))
    }

    fn costs(&self, run: Run, link: &str, mode: Cost) -> Result<Values> {
        let shortened = |count: u32| count.div_ceil(self.shorten);
        let arguments = match mode {
            Cost::Idle => format!("idle {} {}", shortened(10_000), shortened(1000)),
            Cost::Register => "register 1024".into(),
            Cost::Crowd => format!("crowd 4 {}", shortened(2000)),
        };
        let mut command = self.ferroce_run(run, &self.host, link);
        let lines = output_of(command.arg("--").arg(self.file(COSTS)).args(arguments.split(' ')))?;
        let value = |line: &str| line.split_once(' ').and_then(|(name, text)| Some((name.into(), text.parse().ok()?)));
        lines.lines().map(value).collect::<Option<_>>().with_context(|| format!("cannot read:\n{lines}"))
    }

    /// The median time and the mean CPU time of a ferroce command that sends no packet.
    ///
    /// It runs outside the namespace, since entering that would be timed too.
    fn time(&self, run: Run, arguments: &[&str], repeats: u32) -> Result<Values> {
        let time = |_| {
            let start = Instant::now();
            output_of(Command::new(self.ferroce_of(run)).args(arguments))?;
            Ok(start.elapsed().as_secs_f64() * 1e3)
        };
        let before = cpu_millis_of_children()?;
        let times = (0..repeats).map(time).collect::<Result<Vec<_>>>()?;
        let cpu = (CPU_TIME.name.into(), (cpu_millis_of_children()? - before) / f64::from(repeats));
        Ok(Summary::of(&times).map(|times| (TIME.name.into(), times.median)).into_iter().chain([cpu]).collect())
    }
}

fn cpu_millis_of_children() -> Result<f64> {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    Ok((usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e3)
}

pub(crate) fn find(program: &Path) -> Result<PathBuf> {
    program.canonicalize().with_context(|| format!("cannot find {}", program.display()))
}

fn throughput(millions_a_second: f64, size: u32) -> Values {
    let gigabits = millions_a_second * f64::from(size) * 8e-3;
    vec![(RATE.name.into(), millions_a_second), (BANDWIDTH.name.into(), gigabits)]
}

fn last_in_column(table: &str, column: usize) -> Result<f64> {
    let number = |row: &str| row.split_whitespace().nth(column)?.parse().ok();
    let value = table.lines().rev().find_map(number).filter(|value: &f64| value.is_finite() && *value > 0.0);
    value.with_context(|| format!("no result in:\n{table}"))
}
