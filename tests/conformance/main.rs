//! Runs the cases of `ferroce-conformance` on every kind of soft and simulated device, or on the one that
//! `FERROCE_DEVICE` names. It adds the cases that do not belong in `ferroce conformance`.

mod allocation;
mod endurance;
mod interface;
mod process;
mod targets;

use std::process::ExitCode;

use anyhow::Result;
use ferroce_conformance::{Case, Outcome};
use libtest_mimic::{Arguments, Completion, Trial};

use crate::targets::{Target, variable};

fn trial(target: Target, case: Case) -> Trial {
    let run = move || match target.rig().and_then(|rig| case.run(rig)) {
        Ok(Outcome::Passed) => Ok(Completion::Completed),
        Ok(Outcome::Skipped(gap)) => Ok(Completion::ignored_with(gap)),
        Err(error) => Err(format!("{error:?}").into()),
    };
    Trial::ignorable_test(target.prefix() + &case.name(), run).with_ignored_flag(case.group() == "endurance")
}

fn describe(target: Target) -> Result<String> {
    let device = target.rig()?.open(0)?;
    Ok(format!("{} ({:?}, firmware {:?})", device.name(), device.kind(), device.attr().firmware))
}

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    // Cases count the process's descriptors and share multicast groups.
    arguments.test_threads = Some(1);
    let is_named = variable("FERROCE_DEVICE").is_some();
    let targets = if is_named { &[Target::Named] } else { Target::DEFAULT };
    if !arguments.list {
        match describe(targets[0]) {
            Ok(device) => eprintln!("testing {device}"),
            Err(error) => {
                eprintln!("error: {error:#}");
                return ExitCode::FAILURE;
            }
        }
    }
    let mut cases = [&ferroce_conformance::all(), allocation::CASES, endurance::CASES, process::CASES].concat();
    let is_reset = variable("FERROCE_FAULT").is_some_and(|faults| faults.contains("reset"));
    cases.retain(|case| is_reset || !case.name().starts_with("process::a_reset"));
    let mut trials = Vec::new();
    for &target in targets {
        let has_interface = interface::name().is_some() && matches!(target, Target::Named | Target::Soft(..));
        let own = if has_interface { interface::CASES } else { &[] };
        trials.extend(cases.iter().chain(own).filter(|case| target.suits(case)).map(|&case| trial(target, case)));
    }
    // An older name of `auto`, for which one case will do.
    let first_of_rc = cases.iter().find(|case| case.group() == "rc").filter(|_| !is_named);
    trials.extend(first_of_rc.map(|&case| trial(Target::Soft("rings", &[("link", "rings")]), case)));
    libtest_mimic::run(&arguments, trials).exit_code()
}
