//! Processes that exchange verified traffic while they are killed, stopped and given faults.
//!
//! The [`conductor`] starts this same program as each [`node`]. Two nodes hold a [`session`] of one or more
//! [`connection`]s, and tell each other over a [`line`], which does not pass the device, what the device should
//! have done.
//!
//! A run fails for:
//! - a wrong byte in a message, READ or atomic, or a change to a deregistered region;
//! - a completion that is lost, doubled or out of order, also in a flush;
//! - an error whose peer has neither died nor announced it, or whose status does not fit;
//! - a connection to a dead peer that neither fails nor disconnects, or any wait beyond `--patience`;
//! - threads, mappings, descriptors, memory or files that a survivor has gained when it is at rest.

mod cast;
mod conductor;
mod connection;
mod leaks;
mod line;
mod node;
mod options;
mod plan;
mod random;
mod session;
mod setup;
mod tally;
mod tap;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

use crate::options::{Load, Options};

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let outcome = match arguments.first() {
        Some(first) if first == node::FLAG => node::run(&arguments[1..]),
        Some(first) if Options::has(first) => conductor::run(&Options::read(&arguments)),
        None if std::env::var_os(options::MINUTES).is_some() => conductor::run(&Options::read(&[])),
        // Filters and flags that `cargo test` hands to every target.
        _ => return brief_runs(),
    };
    outcome.inspect_err(|error| eprintln!("error: {error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn brief_runs() -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads = Some(1);
    let runs = [
        (Load::Churn, "udp", true),
        (Load::Churn, "auto", true),
        (Load::Churn, "auto", false),
        (Load::Server, "auto", true),
    ];
    let trials = runs.map(|(load, link, faults)| {
        let run =
            move || Ok(conductor::run(&Options::brief(load, link, faults)).map_err(|error| format!("{error:#}"))?);
        Trial::test(format!("soak::{}_{link}{}", load.name(), if faults { "" } else { "_without_faults" }), run)
    });
    libtest_mimic::run(&arguments, trials.into()).exit_code()
}
