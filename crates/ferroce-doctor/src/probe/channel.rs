//! The TCP connection on which two hosts exchange their facts, one line of JSON at a time.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::sys::socket::{self, MsgFlags};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The version of the conversation. A release that changes it must still speak this one.
const VERSION: u32 = 1;
const MAX_LINE: u64 = 1 << 20;
/// TCP never merges records, and ones this small get through a path with a wrong MTU, which the test must find.
const SEGMENT: usize = 200;
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the peer needs for any one step.
const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Serialize, Deserialize)]
struct Greeting {
    ferroce_doctor_peer: u32,
}

/// Waits for a `--peer`.
pub struct Listener(TcpListener);

impl Listener {
    /// Listens on `address`, or on all of the host's. Port 0 takes a free one.
    pub fn bind(address: Option<IpAddr>, port: u16) -> io::Result<Self> {
        let all = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
        let addresses = address.as_ref().map_or(&all[..], std::slice::from_ref);
        let addresses: Vec<SocketAddr> = addresses.iter().map(|address| SocketAddr::new(*address, port)).collect();
        TcpListener::bind(addresses.as_slice()).map(Self)
    }

    /// The TCP port.
    pub fn port(&self) -> io::Result<u16> {
        Ok(self.0.local_addr()?.port())
    }

    /// The first caller that is a doctor. `stranger` hears of each that is not, such as a port scanner.
    pub fn accept(&self, mut stranger: impl FnMut(IpAddr, io::Error)) -> io::Result<Channel> {
        loop {
            let (stream, from) = self.0.accept()?;
            match Channel::greet(stream, false) {
                Ok(channel) => return Ok(channel),
                Err(error) => stranger(from.ip().to_canonical(), error),
            }
        }
    }
}

/// A connection to the doctor on another host.
pub struct Channel {
    stream: BufReader<TcpStream>,
    pub(super) local: IpAddr,
    pub(super) peer: IpAddr,
    /// Whether this end called, and so goes first.
    pub(super) caller: bool,
}

impl Channel {
    /// Calls the doctor that listens on `host`.
    pub fn connect(host: &str, port: u16) -> io::Result<Self> {
        let mut outcome = Err(ErrorKind::AddrNotAvailable.into());
        for address in (host.trim_matches(['[', ']']), port).to_socket_addrs()? {
            outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, GREETING_TIMEOUT));
        }
        Self::greet(outcome?, true)
    }

    fn greet(stream: TcpStream, caller: bool) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(TIMEOUT))?;
        stream.set_read_timeout(Some(if caller { 3 * GREETING_TIMEOUT } else { GREETING_TIMEOUT }))?;
        let (local, peer) = (stream.local_addr()?.ip().to_canonical(), stream.peer_addr()?.ip().to_canonical());
        let mut channel = Self { stream: BufReader::new(stream), local, peer, caller };
        match channel.exchange(&Greeting { ferroce_doctor_peer: VERSION })?.ferroce_doctor_peer {
            // A later release speaks the older version when it hears ours.
            VERSION.. => channel.stream.get_ref().set_read_timeout(Some(TIMEOUT)).map(|()| channel),
            _ => Err(not_a_doctor()),
        }
    }

    /// Sends `ours`, and returns what the peer sent at the same point.
    pub(super) fn exchange<T: Serialize + DeserializeOwned>(&mut self, ours: &T) -> io::Result<T> {
        let mut line = serde_json::to_vec(ours)?;
        line.push(b'\n');
        for segment in line.chunks(SEGMENT) {
            socket::send(self.stream.get_ref().as_raw_fd(), segment, MsgFlags::MSG_EOR | MsgFlags::MSG_NOSIGNAL)?;
        }
        line.clear();
        match self.stream.by_ref().take(MAX_LINE).read_until(b'\n', &mut line) {
            Ok(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "the other end hung up")),
            Ok(_) => serde_json::from_slice(&line).map_err(|_| not_a_doctor()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                Err(io::Error::new(ErrorKind::TimedOut, "the other end fell silent"))
            }
            Err(error) => Err(error),
        }
    }
}

fn not_a_doctor() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "the other end is not `ferroce doctor`")
}
