//! The process that runs the cases. On an untried device one may crash or hang, and the report must survive that.
//!
//! It prints a line for each case that passes or skips, and ends at the first that fails. Whatever else it or the
//! device's library has printed since the last such line is then the account of the failure.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ferroce_conformance::rig::Local;
use ferroce_conformance::{Case, Outcome};

use super::Args;
use super::report::Verdict;
use crate::output;

const PASSED: &str = "@passed";
const SKIPPED: &str = "@skipped ";

/// Four times as long as a case waits for anything.
const LIMIT: Duration = Duration::from_secs(120);

pub(super) fn serve(cases: &[Case], rig: Local) -> Result<ExitCode> {
    nix::sys::prctl::set_pdeathsig(nix::sys::signal::SIGKILL)?;
    let rig = Arc::new(rig);
    for case in cases {
        match case.run(rig.clone())? {
            Outcome::Passed => output::print(&format!("\n{PASSED}\n"))?,
            Outcome::Skipped(gap) => output::print(&format!("\n{SKIPPED}{gap}\n"))?,
        }
    }
    Ok(ExitCode::SUCCESS)
}

pub(super) struct Worker {
    child: Child,
    lines: Receiver<String>,
}

impl Worker {
    /// Starts one for the cases after the first `done`.
    pub(super) fn start(done: usize, args: &Args) -> Result<Self> {
        let (reader, writer) = std::io::pipe()?;
        let child = Command::new(std::env::current_exe()?)
            .args(["conformance", &format!("--worker={done}")])
            .args(args.device.iter().map(|name| format!("--device={name}")))
            .args(args.address.map(|address| format!("--address={address}")))
            .arg("--")
            .args(&args.filter)
            .env("RUST_BACKTRACE", "0")
            .stdin(Stdio::null())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .spawn()
            .context("cannot start the process that runs the cases")?;
        let (sender, lines) = channel();
        std::thread::spawn(move || {
            let mut lines = BufReader::new(reader).split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
        });
        Ok(Self { child, lines })
    }

    /// Waits for the outcome of the next case. After a failure there is no next.
    pub(super) fn next_verdict(&mut self) -> Result<Verdict> {
        let (deadline, mut account) = (Instant::now() + LIMIT, Vec::new());
        loop {
            match self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(line) if line == PASSED => return Ok(Verdict::Passed),
                Ok(line) => match line.strip_prefix(SKIPPED) {
                    Some(gap) => return Ok(Verdict::Skipped(gap.to_owned())),
                    None if line.is_empty() || line.contains("RUST_BACKTRACE") => {}
                    None => account.push(line),
                },
                Err(RecvTimeoutError::Timeout) => {
                    account.push(format!("the case did not end within {} s", LIMIT.as_secs()));
                    break;
                }
                Err(RecvTimeoutError::Disconnected) => {
                    let status = self.child.wait()?;
                    account
                        .extend((status.code().is_none() || account.is_empty()).then(|| format!("ended by {status}")));
                    break;
                }
            }
        }
        Ok(Verdict::Failed(account.join("\n")))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // It is not waited for, since a process that is stuck in a driver may never end.
        let _ = (self.child.kill(), self.child.try_wait());
    }
}
