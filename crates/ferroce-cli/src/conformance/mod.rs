//! `ferroce conformance`.

mod report;
mod worker;

use std::net::IpAddr;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use ferroce::{Device, DeviceBuilder};
use ferroce_conformance::Case;
use ferroce_conformance::rig::Local;
use indicatif::{ProgressBar, ProgressStyle};

use self::report::{Report, Verdict};
use crate::output;

/// Check that a device does what ferroce expects of it, and print a report to paste into a bug
///
/// It needs one active port and no second host: each case opens the device twice and connects the two. It changes no
/// setting of the host. The exit status is 0 if no case failed, and 1 otherwise.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Run only the cases whose names contain this, such as rc:: or multicast
    filter: Option<String>,
    /// The device, such as mlx5_0 or mlx5_0:2 for its second port; by default the best there is
    #[arg(long, short, value_name = "NAME", env = "FERROCE_DEVICE")]
    device: Option<String>,
    /// On InfiniBand, the address of the port's IPoIB interface; without it the connection manager's cases skip
    #[arg(long, value_name = "IP")]
    address: Option<IpAddr>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Print the names of the cases, and run none
    #[arg(long, conflicts_with = "json")]
    list: bool,
    /// Be the process that runs the cases, after skipping this many
    #[arg(long, hide = true)]
    worker: Option<usize>,
}

impl Args {
    fn cases(&self) -> Result<Vec<Case>> {
        let (all, filter) = (ferroce_conformance::all(), self.filter.as_deref().unwrap_or_default());
        let chosen: Vec<_> = all.iter().filter(|case| case.name().contains(filter)).copied().collect();
        if chosen.is_empty() {
            let mut groups: Vec<_> = all.iter().map(Case::group).collect();
            groups.dedup();
            bail!("no case's name contains {filter:?}; --list prints them, and the groups are {}", groups.join(", "));
        }
        Ok(chosen)
    }

    /// The soft device gets a UDP port of its own, so that it meets no other program.
    fn builder(&self) -> Result<DeviceBuilder> {
        let builder = Device::builder().device(self.device.as_deref().unwrap_or("auto"));
        let has_port = std::env::var_os("FERROCE_PORT").is_some_and(|port| !port.is_empty());
        Ok(if has_port { builder } else { builder.port(ferroce_soft::free_port()?) })
    }
}

pub(crate) fn main(args: Args) -> Result<ExitCode> {
    let cases = args.cases()?;
    if args.list {
        output::print(&cases.iter().map(|case| case.name() + "\n").collect::<String>())?;
        return Ok(ExitCode::SUCCESS);
    }
    let builder = args.builder()?;
    if let Some(done) = args.worker {
        return worker::serve(cases.get(done..).unwrap_or_default(), Local { builder, ipoib_address: args.address });
    }

    let mut report = Report::new(&builder.open().context("cannot open the device")?)?;
    let mut progress = Progress::new(&cases, report.device_name())?;
    while report.len() < cases.len() {
        let mut worker = worker::Worker::start(report.len(), &args)?;
        for case in &cases[report.len()..] {
            progress.begin(case);
            let verdict = worker.next_verdict()?;
            let has_ended = matches!(verdict, Verdict::Failed(_));
            if has_ended {
                progress.tell(&format!("{} failed", case.name()));
            }
            report.add(case.name(), verdict);
            if has_ended {
                break;
            }
        }
    }
    progress.bar.finish_and_clear();
    output::print(&if args.json { serde_json::to_string_pretty(&report)? + "\n" } else { report.to_string() })?;
    Ok(if report.has_failures() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// A bar on a terminal, and elsewhere a line for each group.
struct Progress {
    bar: ProgressBar,
    begun: usize,
    total: usize,
    group: &'static str,
}

impl Progress {
    fn new(cases: &[Case], device: &str) -> Result<Self> {
        let style = ProgressStyle::with_template("{prefix} {bar:24} {pos}/{len} {wide_msg}")?;
        let bar = ProgressBar::new(cases.len() as u64).with_style(style).with_prefix(device.to_owned());
        Ok(Self { bar, begun: 0, total: cases.len(), group: "" })
    }

    fn begin(&mut self, case: &Case) {
        if std::mem::replace(&mut self.group, case.group()) != case.group() && self.bar.is_hidden() {
            self.tell(&format!("{} of {} done; now {}", self.begun, self.total, case.group()));
        }
        self.bar.set_position(self.begun as u64);
        self.bar.set_message(case.name());
        self.begun += 1;
    }

    fn tell(&self, line: &str) {
        self.bar.suspend(|| output::tell(line));
    }
}
