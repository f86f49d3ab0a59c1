//! How other processes reach a running fabric: one request and one answer, as JSON, over a socket in the cluster's
//! directory.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Error, Result};
use ferroce_soft::partition::CLUSTER_VARIABLE;
use serde::{Deserialize, Serialize};

use super::summary::Summary;

const SOCKET: &str = "fabric";
/// Holds any request.
const REQUEST_BYTES: usize = 4096;
/// How long a client that has stopped reading may hold the fabric up.
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

/// Each is answered with a [`Summary`], or with what is wrong with it.
#[derive(Deserialize, Serialize)]
pub(in crate::cluster) enum Request {
    Summary,
    /// A number for each host. Only those with the same reach each other.
    Sides(Vec<u32>),
    /// For a link such as `s0-s2`, or for all links of a node such as `s2`.
    Link {
        name: String,
        up: bool,
    },
}

/// Calls `open` with a path of the socket that fits an address, however long the directory's is.
fn by_short_path<T>(directory: &Path, open: impl FnOnce(String) -> io::Result<T>) -> io::Result<T> {
    let directory = File::open(directory)?;
    open(format!("/proc/self/fd/{}/{SOCKET}", directory.as_raw_fd()))
}

pub(in crate::cluster) fn has_fabric(directory: &Path) -> bool {
    directory.join(SOCKET).exists()
}

pub(in crate::cluster) struct Client(UnixStream);

impl Client {
    pub(in crate::cluster) fn connect(directory: &Path) -> Result<Self> {
        by_short_path(directory, UnixStream::connect).map(Self).context("cannot reach the fabric")
    }

    pub(in crate::cluster) fn ask(mut self, request: &Request) -> Result<Summary> {
        let mut answer = Vec::new();
        self.0.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        let sent = self.0.write_all(&serde_json::to_vec(request)?);
        sent.and_then(|()| self.0.read_to_end(&mut answer)).context("the fabric does not answer")?;
        let answer: Result<_, String> = serde_json::from_slice(&answer).context("the fabric does not answer")?;
        answer.map_err(Error::msg)
    }
}

/// The fabrics of the clusters that these processes, or this one, are in.
pub(crate) fn summaries(pids: impl Iterator<Item = u32>) -> Vec<Summary> {
    let directories = pids.chain([std::process::id()]).filter_map(cluster_of);
    // Each cluster's directory is a file system of its own.
    let distinct: BTreeMap<_, _> = directories.filter_map(|path| Some((path.metadata().ok()?.dev(), path))).collect();
    distinct.values().flat_map(|directory| Client::connect(directory)?.ask(&Request::Summary)).collect()
}

/// The directory of a process's cluster, by a path that works outside the cluster too.
fn cluster_of(pid: u32) -> Option<PathBuf> {
    let (environment, prefix) = (fs::read(format!("/proc/{pid}/environ")).ok()?, format!("{CLUSTER_VARIABLE}=/"));
    let directory = environment.split(|&byte| byte == 0).find_map(|entry| entry.strip_prefix(prefix.as_bytes()))?;
    Some(Path::new(&format!("/proc/{pid}/root")).join(OsStr::from_bytes(directory)))
}

/// It never waits for a request, since packets would wait too.
pub(super) struct Server {
    listener: UnixListener,
    clients: Vec<UnixStream>,
}

impl Server {
    pub(super) fn listen(directory: &Path) -> io::Result<Self> {
        let listener = by_short_path(directory, UnixListener::bind)?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, clients: Vec::new() })
    }

    /// When one is readable, [`next_request`](Self::next_request) has work.
    pub(super) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.clients.iter().map(AsFd::as_fd).chain([self.listener.as_fd()])
    }

    pub(super) fn next_request(&mut self) -> Option<(Request, Answer)> {
        while let Ok((client, _)) = self.listener.accept() {
            self.clients.extend(client.set_nonblocking(true).map(|()| client));
        }
        let mut bytes = [0; REQUEST_BYTES];
        // A request is one short write, so it comes whole.
        let (index, read) = self
            .clients
            .iter_mut()
            .map(|client| client.read(&mut bytes))
            .enumerate()
            .find(|(_, read)| !read.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock))?;
        let client = self.clients.swap_remove(index);
        Some((serde_json::from_slice(&bytes[..read.ok()?]).ok()?, Answer(client)))
    }
}

pub(super) struct Answer(UnixStream);

impl Answer {
    /// A client that has gone is no concern of the fabric's.
    pub(super) fn send(mut self, answer: Result<Summary>) {
        let text = serde_json::to_vec(&answer.map_err(|error| format!("{error:#}"))).unwrap_or_default();
        let prepared = self.0.set_nonblocking(false).and_then(|()| self.0.set_write_timeout(Some(WRITE_TIMEOUT)));
        _ = prepared.and_then(|()| self.0.write_all(&text));
    }
}
