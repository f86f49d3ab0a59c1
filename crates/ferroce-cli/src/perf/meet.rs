//! How the two ends find each other: over TCP, or as parent and child.

use std::io::{ErrorKind, stdin};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::sys::socket::{setsockopt, sockopt};

use super::control::Control;
use super::plan::Test;
use crate::output;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The addresses of the TCP connection, which are the best guess at those for RDMA.
#[derive(Clone, Copy)]
pub(super) struct Route {
    pub(super) local: IpAddr,
    pub(super) peer: IpAddr,
}

pub(super) fn listen(address: Option<IpAddr>, port: u16, test: Test) -> Result<(Control, Route)> {
    let listener = match address {
        Some(address) => TcpListener::bind((address, port)),
        None => TcpListener::bind((Ipv6Addr::UNSPECIFIED, port))
            .or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))),
    };
    let listener = listener.map_err(|error| {
        let advice = if error.kind() == ErrorKind::AddrInUse { "; name another with --tcp-port" } else { "" };
        anyhow!("cannot listen on TCP port {port}: {error}{advice}")
    })?;
    output::tell(format_args!("waiting for a {test} client on TCP port {}", listener.local_addr()?.port()));
    greet(listener.accept().context("cannot accept a client")?.0, "client", test)
}

pub(super) fn connect(host: &str, port: u16, test: Test) -> Result<(Control, Route)> {
    let bare = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host);
    let addresses = (bare, port).to_socket_addrs().or_else(|error| host.to_socket_addrs().map_err(|_| error));
    let mut failure = anyhow!("{host} has no address");
    for address in addresses.with_context(|| format!("cannot find the host {host}"))? {
        match TcpStream::connect_timeout(&address, CONNECT_TIMEOUT) {
            Ok(stream) => return greet(stream, "server", test),
            Err(error) => {
                failure = anyhow!("cannot reach {address}: {error}; start `ferroce perf {test} --listen` there first");
            }
        }
    }
    Err(failure)
}

fn greet(stream: TcpStream, role: &str, test: Test) -> Result<(Control, Route)> {
    stream.set_nodelay(true)?;
    // A passive server would otherwise wait for hours on a client whose host has vanished.
    setsockopt(&stream, sockopt::KeepAlive, &true)?;
    setsockopt(&stream, sockopt::TcpKeepIdle, &5)?;
    setsockopt(&stream, sockopt::TcpKeepInterval, &2)?;
    let ip = |address: SocketAddr| address.ip().to_canonical();
    let route = Route { local: ip(stream.local_addr()?), peer: ip(stream.peer_addr()?) };
    Ok((Control::greet(stream, format!("the {role} at {}", route.peer), test)?, route))
}

/// The server that a run with no peer starts for itself. It also ends by itself when our end of its socket closes,
/// however this process ends.
pub(super) struct SecondProcess(Child);

impl SecondProcess {
    /// Starts this program again. `prepare` adds the arguments and variables that choose its device.
    pub(super) fn start(test: Test, prepare: impl FnOnce(&mut Command)) -> Result<(Self, Control)> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["perf", &test.to_string(), "--serve-stdin"]).stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        prepare(&mut command);
        let child = Self(command.spawn().context("cannot start a second process")?);
        // It holds the child's end, which would hide the child's death.
        drop(command);
        Ok((child, Control::greet(ours, "the second process".to_owned(), test)?))
    }

    /// The other side of [`start`](Self::start).
    pub(super) fn greet_parent(test: Test) -> Result<Control> {
        Control::greet(stdin().as_fd().try_clone_to_owned()?, "the first process".to_owned(), test)
    }
}

impl Drop for SecondProcess {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
