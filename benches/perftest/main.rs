//! Unmodified perftest under `ferroce run`, against what the machine allows and against UCX, libfabric and Soft-RoCE.
//!
//! Timings on a shared machine drift by the minute, so each round measures every figure next to those that it is held
//! against, and the tables give the median of the rounds' ratios.
//!
//! Run with `cargo bench --bench perftest`.

mod cluster;
mod figure;
mod host;
mod page;
mod parts;
mod plot;
mod programs;
mod report;
mod samples;
mod target;
mod tools;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum, value_parser};

use figure::{Build, Figure, Program};
use host::{Host, output_of};
use parts::{Part, Plan};
use programs::{Rig, find};
use samples::Samples;

/// Emulation is about this many times slower.
const GUEST_SLOWDOWN: u32 = 50;

/// Measure the soft device against its targets.
#[derive(Parser)]
struct Args {
    /// The parts to measure [default: all]
    parts: Vec<Part>,
    /// Take fewer rounds, and leave out the guest unless it is named
    #[arg(long)]
    quick: bool,
    /// Put the tables and plots of those parts into docs/performance.md
    #[arg(long, conflicts_with_all = ["only", "shorten"])]
    write: bool,
    /// Measure only the lines whose first column contains this; repeat it for more
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// How many times to measure each figure [default: 3 to 9, by part]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// Divide every count by this, to try the benchmark out
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=1000))]
    shorten: u32,
    /// Measure this binary instead of building one
    #[arg(long, value_name = "PATH")]
    ferroce: Option<PathBuf>,
    /// Run this other build of ferroce in the same rounds, and give ratios to it
    #[arg(long, value_name = "PATH")]
    baseline: Option<PathBuf>,
    /// Run this ucx_perftest as well as the one on the PATH
    #[arg(long, value_name = "PATH")]
    second_ucx: Option<PathBuf>,
    /// Set when we run ourselves in the guest.
    #[arg(long, hide = true)]
    in_guest: bool,
    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

impl Args {
    fn plan(&self, part: Part) -> Plan {
        let mut plan = part.plan();
        for (build, path) in [(Build::Baseline, &self.baseline), (Build::SecondUcx, &self.second_ucx)] {
            if path.is_none() {
                plan.without(build);
            }
        }
        // Targets are for those who work on ferroce.
        if self.write {
            plan.rows.iter_mut().for_each(|row| row.target = None);
        }
        if !self.only.is_empty() {
            let text = |label: &str| label.replace('`', "");
            plan.rows.retain(|row| self.only.iter().any(|wanted| text(&row.label).contains(&text(wanted))));
            plan.charts.clear();
        }
        plan
    }

    fn rounds(&self, part: Part) -> u32 {
        self.rounds.unwrap_or(part.rounds(self.quick))
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    let mut parts = if args.parts.is_empty() { Part::value_variants().to_vec() } else { args.parts.clone() };
    if args.quick && args.parts.is_empty() {
        parts.retain(|&part| part != Part::Guest);
    }
    parts.retain(|&part| args.plan(part).figures().next().is_some());
    ensure!(!parts.is_empty(), "no line's first column contains {}", args.only.join(" or "));
    // cargo runs a benchmark in its package's directory, not in the caller's.
    std::env::set_current_dir(tools::in_repository("."))?;
    let ferroce = args.ferroce.clone().map_or_else(tools::build_ferroce, Ok)?;

    let docs = if args.write { tools::in_repository("docs") } else { PathBuf::from(env!("CARGO_TARGET_TMPDIR")) };
    if args.in_guest {
        let rig = Rig::new(&ferroce, Host::guest(), args.shorten * GUEST_SLOWDOWN)?;
        print!("{}", measure(&args, &rig, Part::Guest, &docs)?);
        return Ok(());
    }
    let mut rig = Rig::new(&ferroce, Host::new()?, args.shorten)?;
    rig.baseline = args.baseline.as_deref().map(find).transpose()?;
    rig.second_ucx = args.second_ucx.as_deref().map(find).transpose()?;
    tools::compile_into(rig.directory.path(), args.shorten)?;

    let mut failed = Vec::new();
    for part in parts {
        let (name, start) = (part.name(), Instant::now());
        let block = if part == Part::Guest { boot_guest(&args, &rig)? } else { measure(&args, &rig, part, &docs)? };
        println!("\n## {name} ({} s)\n\n{block}", start.elapsed().as_secs());
        if args.write && part.is_documented() {
            let path = docs.join("performance.md");
            let page = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
            fs::write(&path, page::with_block(&page, &name, &block)?)?;
        }
        if block.contains(report::FAILED) {
            failed.push(name);
        }
    }
    ensure!(failed.is_empty(), "runs failed in: {}", failed.join(", "));
    Ok(())
}

/// Returns the part's Markdown, and leaves its plots under `docs`.
fn measure(args: &Args, rig: &Rig, part: Part, docs: &Path) -> Result<String> {
    let (plan, rounds) = (args.plan(part), args.rounds(part));
    let samples = Samples::take(rig, &plan, rounds);
    for chart in &plan.charts {
        let file = docs.join(report::PLOTS).join(chart.file).with_extension("svg");
        fs::create_dir_all(docs.join(report::PLOTS))?;
        chart.draw(&samples, &file)?;
        eprintln!("drew {}", file.display());
    }
    let place = if args.in_guest { "in one **emulated** guest, so only the ratios mean anything:" } else { "on" };
    let mut method = format!("Interleaved rounds: {rounds}, {place} {}.", report::machine());
    for (build, name) in [(Build::Usual, "UCX"), (Build::SecondUcx, "The second UCX")] {
        if plan.figures().any(|Figure { run, .. }| run.build == build && matches!(run.program, Program::Ucx { .. })) {
            method += &rig.ucx_version(build).map(|version| format!(" {name} is {version}.")).unwrap_or_default();
        }
    }
    Ok(report::block(&plan, &samples, &method))
}

fn boot_guest(args: &Args, rig: &Rig) -> Result<String> {
    let rxe_vm = tools::in_repository("tests/tools/rxe-vm");
    // The first use downloads a kernel, which cannot be done from inside a namespace.
    output_of(Command::new(&rxe_vm).arg("--prepare"))?;
    let rounds = args.rounds(Part::Guest);
    let mut command = rig.host.command(rounds.saturating_mul(300), rxe_vm);
    command.env_remove("RXE_VM_ACCEL").args(["--cpus", "2", "--"]).arg(std::env::current_exe()?);
    command.args(["guest", "--in-guest", &format!("--rounds={rounds}"), &format!("--shorten={}", args.shorten)]);
    output_of(command.args(args.only.iter().map(|text| format!("--only={text}"))).arg("--ferroce").arg(&rig.ferroce))
}
