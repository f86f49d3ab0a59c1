//! The processes of a run, as the conductor sees them.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::options::Options;
use crate::tally::{Count, Tally};
use crate::{leaks, node};

pub(crate) struct Member {
    child: Child,
    seat: usize,
    /// The sessions that it has dialed and got running.
    pub(crate) running: u64,
    unanswered: usize,
    is_killed: bool,
    has_ended: bool,
}

pub(crate) struct Cast<'a> {
    options: &'a Options,
    port: u16,
    /// Every node's home, working and temporary directory.
    home: TempDir,
    shared_files: Vec<PathBuf>,
    /// All that were ever started.
    members: Vec<Member>,
    /// A member's index and its next line, or `None` at its end.
    sender: Sender<(usize, Option<String>)>,
    receiver: Receiver<(usize, Option<String>)>,
    pub(crate) tally: Tally,
}

impl<'a> Cast<'a> {
    pub(crate) fn new(options: &'a Options) -> Result<Self> {
        let (port, home) = (ferroce_soft::free_port()?, TempDir::with_prefix("ferroce-soak-")?);
        let ((sender, receiver), tally) = (channel(), Tally::default());
        Ok(Self { options, port, home, shared_files: Vec::new(), members: Vec::new(), sender, receiver, tally })
    }

    /// The latest node in `seat`.
    pub(crate) fn at(&mut self, seat: usize) -> &mut Member {
        self.members.iter_mut().rfind(|member| member.seat == seat).expect("the seat has been filled")
    }

    pub(crate) fn pid(&mut self, seat: usize) -> u32 {
        self.at(seat).child.id()
    }

    pub(crate) fn start(&mut self, seat: usize) -> Result<()> {
        let index = self.members.len();
        // This name still leads to the running program after a rebuild.
        let mut command = Command::new("/proc/self/exe");
        command.arg(node::FLAG).args([self.port.into(), seat, index].map(|number| number.to_string()));
        command.args(self.options.arguments().split(' '));
        command.current_dir(&self.home).stdin(Stdio::piped()).stdout(Stdio::piped());
        for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"FERROCE_")) {
            command.env_remove(name);
        }
        command.envs(["HOME", "TMPDIR", "XDG_RUNTIME_DIR", "XDG_CACHE_HOME"].map(|name| (name, self.home.path())));
        let mut child = command.env("FERROCE_QUIET", "on").env("GLIBC_TUNABLES", leaks::TUNABLES).spawn()?;
        let (output, sender) = (BufReader::new(child.stdout.take().expect("it is piped")), self.sender.clone());
        std::thread::spawn(move || {
            output.lines().map_while(Result::ok).map(Some).chain([None]).try_for_each(|line| sender.send((index, line)))
        });
        self.members.push(Member { child, seat, running: 0, unanswered: 1, is_killed: false, has_ended: false });
        Ok(())
    }

    pub(crate) fn order(&mut self, seat: usize, order: &str) {
        let member = self.at(seat);
        member.unanswered += 1;
        // If it has failed, the end of its output says so.
        _ = member.child.stdin.as_mut().map(|input| input.write_all(format!("{order}\n").as_bytes()));
    }

    pub(crate) fn signal(&mut self, seat: usize, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.pid(seat).try_into()?), signal)?)
    }

    pub(crate) fn kill(&mut self, seat: usize) -> Result<()> {
        self.note_files(seat);
        self.at(seat).is_killed = true;
        self.signal(seat, Signal::SIGKILL)
    }

    /// Has a node exit, whatever it is doing.
    pub(crate) fn dismiss(&mut self, seat: usize) -> Result<()> {
        self.note_files(seat);
        self.at(seat).child.stdin = None;
        self.signal(seat, Signal::SIGCONT)
    }

    fn note_files(&mut self, seat: usize) {
        let files = leaks::shared_files(self.pid(seat));
        self.shared_files.extend(files);
    }

    /// Takes in the nodes' reports until `end`.
    pub(crate) fn listen_until(&mut self, end: Instant) -> Result<()> {
        while Instant::now() < end {
            self.hear(end.saturating_duration_since(Instant::now()))?;
        }
        Ok(())
    }

    pub(crate) fn wait(&mut self, what: &str, is_done: impl Fn(&mut Self) -> bool) -> Result<()> {
        // Longer than a node's, whose own complaint says more.
        let (start, patience) = (Instant::now(), 2 * self.options.patience);
        while !is_done(self) {
            ensure!(start.elapsed() < patience, "hang: waited {patience:?} for {what}");
            self.hear(patience.saturating_sub(start.elapsed()))?;
        }
        Ok(())
    }

    /// Waits until every order is carried out, and every node that was to end has.
    pub(crate) fn catch_up(&mut self) -> Result<()> {
        let is_idle = |member: &Member| member.unanswered == 0 && !member.is_killed && member.child.stdin.is_some();
        let is_late = |member: &&Member| !member.has_ended && !is_idle(member);
        self.wait("the nodes to obey", |cast| !cast.members.iter().any(|member| is_late(&member))).with_context(|| {
            let late = self.members.iter().filter(is_late).map(|member| (member.seat, member.unanswered));
            format!("the seats that are waited for, and their unanswered orders, are {:?}", Vec::from_iter(late))
        })
    }

    fn hear(&mut self, timeout: Duration) -> Result<()> {
        let Ok((index, line)) = self.receiver.recv_timeout(timeout) else { return Ok(()) };
        let member = &mut self.members[index];
        match line.as_deref() {
            Some(node::DONE) => member.unanswered -= 1,
            Some(counts) => {
                let before = self.tally[Count::Running];
                self.tally.add(counts)?;
                member.running += self.tally[Count::Running] - before;
            }
            None => {
                let was_dismissed = member.child.stdin.is_none();
                let status = member.child.wait()?;
                member.has_ended = true;
                let is_as_planned =
                    if member.is_killed { status.code().is_none() } else { was_dismissed && status.success() };
                ensure!(is_as_planned, "node {} ended with {status}", member.seat);
            }
        }
        Ok(())
    }

    /// Fails if the nodes that have ended left a file.
    pub(crate) fn check_files(&self) -> Result<()> {
        let at_home = fs::read_dir(&self.home)?.flatten().map(|entry| entry.path());
        if let Some(file) = at_home.chain(self.shared_files.iter().filter(|file| file.exists()).cloned()).next() {
            bail!("leak: {} was left behind", file.display());
        }
        Ok(())
    }
}

impl Drop for Cast<'_> {
    fn drop(&mut self) {
        self.members.iter_mut().for_each(|member| _ = member.child.kill());
        self.members.iter_mut().for_each(|member| _ = member.child.wait());
    }
}
