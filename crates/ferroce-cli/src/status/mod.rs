//! `ferroce status`: what the user's processes have on the soft device, and what each queue waits for.

mod gather;
mod model;
mod peers;
mod rates;
mod text;
mod visit;

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, poll};

use self::model::Status;
use self::rates::Meter;
use crate::cluster::fabric::control;
use crate::output;

const WATCH_PERIOD_MS: u16 = 1000;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

/// Show your processes' QPs and CQs on the soft device, and what each waits for
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print the status as JSON; with --watch, one line for each look
    #[arg(long)]
    json: bool,
    /// Look once a second, and show rates
    #[arg(long)]
    watch: bool,
}

pub(crate) fn main(Args { json, watch }: Args) -> Result<ExitCode> {
    let mut meter = Meter::default();
    loop {
        let (now, mut processes) = (Instant::now(), gather::processes());
        peers::link(&mut processes);
        meter.measure(&mut processes, now);
        let fabrics = control::summaries(processes.iter().map(|process| process.pid));
        let status = Status { processes, fabrics };
        output::print(&match (json, watch) {
            (true, true) => serde_json::to_string(&status)? + "\n",
            (true, false) => serde_json::to_string_pretty(&status)? + "\n",
            (false, true) if io::stdout().is_terminal() => CLEAR_SCREEN.to_owned() + &text::render(&status),
            (false, true) => text::render(&status) + "\n",
            (false, false) => text::render(&status),
        })?;
        if !watch || !pause_while_read() {
            return Ok(ExitCode::SUCCESS);
        }
    }
}

/// Waits for the next look. False if the reader of our output has gone.
fn pause_while_read() -> bool {
    !matches!(poll(&mut [PollFd::new(io::stdout().as_fd(), PollFlags::empty())], WATCH_PERIOD_MS), Ok(1..))
}
