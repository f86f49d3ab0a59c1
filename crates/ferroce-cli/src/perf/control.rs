//! The conversation between the two ends, in lines of JSON.
//!
//! Both say `Hello`. For each size the client says `Start` and the server `Ready`; then, after the RDMA traffic, `Stop`
//! and `Stopped`. The client ends with `Done`. Either may say `Failed` at any time.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Error, Result, anyhow, bail, ensure};
use ferroce_doctor::report::printable;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::{Deserialize, Serialize};

use super::plan::{Plan, Test};

const VERSION: u32 = 1;
const LONGEST_LINE: u64 = 1 << 16;
const HELLO_SECONDS: u16 = 20;

/// Its form must never change, so that any two releases can tell that they differ.
#[derive(Serialize, Deserialize)]
struct Hello {
    ferroce_perf: u32,
    test: String,
}

/// One end's QP and memory.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct End {
    pub(super) device: String,
    /// Where the device sends and receives RoCE v2.
    pub(super) udp_port: u16,
    pub(super) endpoint: Vec<u8>,
    pub(super) region: Vec<u8>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Message {
    Start(Plan, End),
    Ready(End),
    /// Asks for a look at the WRITEs that have landed since the last one, up to this count.
    Check(u64),
    Checked,
    /// The client has sent this many messages, and sends no more.
    Stop(u64),
    /// With the server's retransmissions, if it counts them.
    Stopped(Option<u64>),
    Done,
    Failed(String),
}

pub(super) struct Control {
    stream: BufReader<File>,
    /// What to call the other end in errors.
    peer: String,
}

impl Control {
    /// Greets the other end over a connected socket, and makes sure that it runs the same test.
    pub(super) fn greet(socket: impl Into<OwnedFd>, peer: String, test: Test) -> Result<Self> {
        let mut control = Self { stream: BufReader::new(File::from(socket.into())), peer };
        control.write(&Hello { ferroce_perf: VERSION, test: test.to_string() })?;
        let answered = control.readable((HELLO_SECONDS * 1000).into());
        let peer = control.peer.clone();
        ensure!(answered, "{peer} said nothing for {HELLO_SECONDS} s; is it `ferroce perf`?");
        let Ok(hello) = serde_json::from_slice::<Hello>(&control.line()?) else {
            bail!("{peer} is not `ferroce perf`; to measure against perftest, use `ferroce run -- ib_write_bw`");
        };
        let version = hello.ferroce_perf;
        ensure!(version == VERSION, "{peer} speaks version {version} of this test and we {VERSION}; use one release");
        let theirs = printable(&hello.test);
        ensure!(theirs == test.to_string(), "the ends disagree: {peer} runs {theirs}, and this end {test}");
        Ok(control)
    }

    pub(super) fn send(&mut self, message: &Message) -> Result<()> {
        // An end that has gone may have said why.
        self.write(message).map_err(|error| if self.has_message() { self.unexpected() } else { error })
    }

    /// The next message. `Failed` becomes an error.
    pub(super) fn receive(&mut self) -> Result<Message> {
        match serde_json::from_slice(&self.line()?) {
            Ok(Message::Failed(why)) => bail!("{} failed: {}", self.peer, printable(&why)),
            Ok(message) => Ok(message),
            Err(error) => bail!("{} sent a malformed message: {}", self.peer, printable(&error.to_string())),
        }
    }

    pub(super) fn ask(&mut self, message: &Message) -> Result<Message> {
        self.send(message)?;
        self.receive()
    }

    /// Whether the other end has said something or hung up.
    pub(super) fn has_message(&self) -> bool {
        self.readable(PollTimeout::ZERO)
    }

    /// The error for a message from an end that should have been silent.
    pub(super) fn unexpected(&mut self) -> Error {
        self.receive().map_or_else(|error| error, |message| self.out_of_turn(&message))
    }

    pub(super) fn out_of_turn(&self, message: &Message) -> Error {
        anyhow!("{} spoke out of turn: {message:?}", self.peer)
    }

    /// Runs one end, and tells the other why if it fails.
    pub(super) fn reporting<T>(&mut self, run: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        run(self).inspect_err(|error| {
            let _ = self.write(&Message::Failed(format!("{error:#}")));
        })
    }

    fn readable(&self, timeout: PollTimeout) -> bool {
        let mut socket = [PollFd::new(self.stream.get_ref().as_fd(), PollFlags::POLLIN)];
        !self.stream.buffer().is_empty() || poll(&mut socket, timeout).is_ok_and(|ready| ready > 0)
    }

    fn write(&mut self, value: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(value)? + "\n";
        self.stream.get_mut().write_all(line.as_bytes()).map_err(|error| self.lost(error))
    }

    fn line(&mut self) -> Result<Vec<u8>> {
        let mut line = Vec::new();
        match (&mut self.stream).take(LONGEST_LINE).read_until(b'\n', &mut line) {
            Ok(0) => Err(self.lost("it hung up")),
            Ok(_) => Ok(line),
            Err(error) => Err(self.lost(error)),
        }
    }

    fn lost(&self, why: impl std::fmt::Display) -> Error {
        anyhow!("{} went away before the test was over: {why}", self.peer)
    }
}
