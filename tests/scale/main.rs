//! The soft device at large sizes, on both links. docs/contributing/testing.md has the command.
//!
//! By default each case runs small. `--ignored` runs it at a tenth and at full size, and prints what that took.

mod cases;
mod team;

use std::env;
use std::process::ExitCode;

use anyhow::{Context, Result};
use libtest_mimic::{Arguments, Trial};

use crate::team::{Cost, Member};

#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    /// What a size counts.
    unit: &'static str,
    small: usize,
    full: usize,
    /// How many processes a size takes, and what each of them does.
    processes: fn(usize) -> usize,
    work: fn(&Member, usize) -> Result<()>,
}

const CASES: [Case; 5] = [
    Case { name: "qps", unit: "QPs", small: 100, full: 10_000, processes: |_| 2, work: cases::qps },
    Case { name: "idle", unit: "idle processes", small: 3, full: 254, processes: |size| size, work: |_, _| Ok(()) },
    Case { name: "regions", unit: "regions", small: 300, full: 100_000, processes: |_| 2, work: cases::regions },
    Case { name: "processes", unit: "processes", small: 3, full: 64, processes: |size| size, work: cases::processes },
    Case { name: "message", unit: "MiB", small: 1, full: 1024, processes: |_| 2, work: cases::message },
];

impl Case {
    fn run(&self, link: &str, size: usize) -> Result<Cost> {
        team::run((self.processes)(size), link, self.name, size).with_context(|| format!("{size} {}", self.unit))
    }

    fn measure(&self, link: &str) -> Result<()> {
        let sizes = [self.full / 10, self.full];
        let (tenth, full) = (self.run(link, sizes[0])?, self.run(link, sizes[1])?);
        println!("\n{link}, {} {}: {tenth}", sizes[0], self.unit);
        println!("{link}, {} {}: {full}", sizes[1], self.unit);
        Ok(())
    }
}

fn serve(orders: &str) -> Result<()> {
    let (member, name, size) = Member::join(orders)?;
    let case = CASES.iter().find(|case| case.name == name).context("there is no such case")?;
    (case.work)(&member, size)?;
    member.leave()
}

fn main() -> ExitCode {
    if let Ok(orders) = env::var(team::ORDERS) {
        let Err(error) = serve(&orders) else { return ExitCode::SUCCESS };
        eprintln!("{error:#}");
        return ExitCode::FAILURE;
    }

    let mut trials = Vec::new();
    for case in CASES {
        for link in ["udp", "auto"] {
            let name = |size| format!("{size}::{}::{link}", case.name);
            let failed = |error| format!("{error:#}").into();
            trials.push(Trial::test(name("small"), move || case.run(link, case.small).map(drop).map_err(failed)));
            trials.push(Trial::test(name("full"), move || case.measure(link).map_err(failed)).with_ignored_flag(true));
        }
    }
    // The processor time of all children counts towards the case that is running.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials).exit_code()
}
