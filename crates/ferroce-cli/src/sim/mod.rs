//! `ferroce sim`.

mod progress;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use ferroce_lab::{Outcome, Report, Scenario};

use self::progress::Progress;
use crate::output;

/// The exit status when there are no results.
const NO_RESULTS: u8 = 2;

/// Run an experiment on a simulated fabric, in virtual time.
///
/// The hosts run the transport of the soft device. One seed gives one result.
#[derive(clap::Args)]
#[command(arg_required_else_help = true)]
#[command(
    after_help = "Exit status: 0 when every run finished, 1 when one deadlocked, was stopped or had a flow fail, \
                        2 when the scenario is wrong or a file cannot be written."
)]
pub(crate) struct Args {
    /// A built-in scenario, or a file
    #[arg(value_name = "NAME|FILE.toml", required_unless_present = "list")]
    scenario: Option<PathBuf>,
    /// List the built-in scenarios
    #[arg(long, exclusive = true)]
    list: bool,
    /// Print the scenario's file and run nothing, to start one of your own
    #[arg(long, conflicts_with_all = ["set", "seed", "json", "out"])]
    show: bool,
    /// Change a key, or sweep it over several values, such as transport.cc=dcqcn,./libmine.so
    #[arg(long, value_name = "KEY=VALUE[,VALUE...]")]
    set: Vec<String>,
    /// Use this seed in place of the scenario's
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    /// Also write an HTML report with plots, CSV files and a pcap of each run
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The link in the pcap, such as h0-s0 [default: the scenario's, or that of the first flow's receiver]
    #[arg(long, value_name = "LINK", requires = "out")]
    capture: Option<String>,
}

pub(crate) fn main(args: Args) -> anyhow::Result<ExitCode> {
    Ok(run(&args).unwrap_or_else(|error| {
        output::tell(format_args!("{error:#}"));
        NO_RESULTS.into()
    }))
}

fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let Some(source) = &args.scenario else { return list() };
    if args.show {
        return output::print(Scenario::open(source)?.source()).map(|()| ExitCode::SUCCESS);
    }
    let report = progress::show(|progress| simulate(source, args, progress))?;
    // Whichever of the two fails, the other still has the results.
    let printed = output::print(&if args.json { report.to_json() } else { format!("{report}\n") });
    if let Some(directory) = &args.out {
        report.write_to(directory)?;
        output::tell(format_args!("wrote {}, with SVG, CSV and pcap files", directory.join("report.html").display()));
    }
    let well = report.runs.iter().all(|run| run.outcome == Outcome::Finished && run.failed == 0);
    printed.map(|()| if well { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn list() -> anyhow::Result<ExitCode> {
    let width = Scenario::builtin_names().map(str::len).max().unwrap_or(0);
    let line = |name| Ok(format!("{name:width$}  {}\n", Scenario::builtin(name)?.description()));
    output::print(&Scenario::builtin_names().map(line).collect::<anyhow::Result<String>>()?)?;
    Ok(ExitCode::SUCCESS)
}

fn simulate(source: &Path, args: &Args, progress: &Progress) -> Result<Report, ferroce_lab::Error> {
    let mut scenario = Scenario::open_with(source, &args.set)?;
    if let Some(seed) = args.seed {
        scenario = scenario.with_seed(seed)?;
    }
    if let Some(directory) = &args.out {
        scenario = scenario.with_capture(args.capture.as_deref())?;
        Report::prepare(directory)?;
    }
    progress.start_running();
    scenario.run_with_progress(|part| progress.running(part))
}
