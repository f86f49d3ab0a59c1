//! The `ferroce` command.

mod cluster;
mod conformance;
mod devices;
mod doctor;
mod env;
mod help;
mod options;
mod output;
mod perf;
mod run;
mod sim;
mod status;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// Userspace RDMA: run, measure and diagnose RDMA programs, with or without a NIC.
#[derive(Parser)]
#[command(name = "ferroce", version)]
enum Command {
    Run(run::Args),
    Env(env::Args),
    Cluster(cluster::Args),
    On(cluster::on::Args),
    Fault(cluster::fault::Args),
    Status(status::Args),
    Perf(perf::Args),
    Devices(devices::Args),
    Doctor(doctor::Args),
    Conformance(conformance::Args),
    Sim(sim::Args),
    Completions(help::Completions),
    Manual(help::Manual),
}

fn main() -> ExitCode {
    ferroce_soft::profile::Profile::decode_files_with(ferroce_text::decode);
    let outcome = match Command::parse() {
        Command::Run(args) => run::main(args),
        Command::Env(args) => env::main(args),
        Command::Cluster(args) => cluster::main(args),
        Command::On(args) => cluster::on::main(args),
        Command::Fault(args) => cluster::fault::main(args),
        Command::Status(args) => status::main(args),
        Command::Perf(args) => perf::main(args),
        Command::Devices(args) => devices::main(args),
        Command::Doctor(args) => doctor::main(args),
        Command::Conformance(args) => conformance::main(args),
        Command::Sim(args) => sim::main(args),
        Command::Completions(args) => help::completions(args, Command::command()),
        Command::Manual(args) => help::manual(args, Command::command()),
    };
    outcome.unwrap_or_else(|error| {
        output::tell(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}
