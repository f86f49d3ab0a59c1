//! A private connection between each two processes on a port: it carries [`Message`]s, and closes when either ends.
//!
//! Each process listens on an abstract Unix address named after its slot. Holding that address is what owns the slot.
//! Whoever connects first sends a greeting, with its slot and its UDP port.

use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferroce_provider::Error;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{ControlMessage, MsgFlags, getsockopt, sendmsg, sockopt::PeerCredentials};
use slab::Slab;
use socket2::{Domain, SockAddr, Socket, Type};

use super::message::{self, Connection, Message, Topic};
use crate::findings::{self, Severity};
use crate::fork::Guarded;
use crate::wire::Ports;

/// The mesh uses the tokens from this one up.
pub(crate) const FIRST_TOKEN: usize = 8;
const LISTENER: Token = Token(FIRST_TOKEN);
const FIRST_PEER: usize = FIRST_TOKEN + 1;

/// How every listener's name begins.
const NAME: &str = "ferroce/1/";

/// How much may wait for a process that is slow or stopped. The kernel lowers it to `net.core.wmem_max`.
const BACKLOG_BYTES: usize = 1 << 20;
/// How many messages of one peer are read before the others get their turn.
const TURN: usize = 256;
/// A greeting that names no slot, and asks for a new look at the ports. Hanging up answers it.
/// With a file it is an *inquiry*, and asks for the device's status in that file.
const RESCAN: u8 = 0;
/// How long the processes are waited for that have been asked to rescan. One that is stopped looks when it goes on.
const RESCAN_PATIENCE: Duration = Duration::from_secs(2);
/// Two for each slot. Other users cannot use up our descriptors with more.
const MOST_UNTRUSTED: usize = 512;

#[derive(Debug)]
struct Peer {
    socket: Guarded<Socket>,
    connection: Connection,
    /// Unknown until its first message, if it was the one to connect.
    slot: Option<u8>,
    /// Unknown until it says, which it does only if that differs from ours or it was the one to connect.
    udp_port: Option<u16>,
    /// Whether it is known to have lost its slot. What it has sent so far is still read.
    is_closing: bool,
}

impl Peer {
    fn holds(&self, slot: u8) -> bool {
        self.slot == Some(slot) && !self.is_closing
    }

    fn close(&mut self) {
        self.is_closing = true;
        _ = self.socket.shutdown(Shutdown::Both);
    }
}

#[derive(Debug)]
pub(super) struct Mesh {
    listener: Guarded<Socket>,
    peers: Slab<Peer>,
    registry: Guarded<Registry>,
    udp_ports: Arc<Ports>,
    slot: u8,
    uid: libc::uid_t,
    /// How many connections there have been.
    serial: u64,
    /// Whether a connection could not be accepted. No new event will come for it.
    has_backlog: bool,
    pub(super) rescan_requests: Vec<Guarded<Socket>>,
    pub(super) inquiries: Vec<(Guarded<Socket>, OwnedFd)>,
}

impl Mesh {
    /// Takes the first of `slots` that is free.
    pub(super) fn new(
        udp_ports: &Arc<Ports>,
        slots: impl Iterator<Item = u8>,
        registry: &Registry,
    ) -> io::Result<Option<Self>> {
        let listener = new_socket()?;
        for slot in slots {
            match listener.bind(&address(udp_ports.shared, slot)?) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => continue,
                result => result?,
            }
            listener.listen(libc::SOMAXCONN)?;
            registry.register(&mut SourceFd(&listener.as_raw_fd()), LISTENER, Interest::READABLE)?;
            let (registry, uid) = (Guarded::new(|| registry.try_clone())?, nix::unistd::geteuid().as_raw());
            return Ok(Some(Self {
                listener,
                peers: Slab::new(),
                registry,
                udp_ports: udp_ports.clone(),
                slot,
                uid,
                serial: 0,
                has_backlog: false,
                rescan_requests: Vec::new(),
                inquiries: Vec::new(),
            }));
        }
        Ok(None)
    }

    pub(super) fn slot(&self) -> u8 {
        self.slot
    }

    /// Connects to the holders of `slots`, and so tells them our port.
    pub(super) fn meet(&mut self, slots: impl Iterator<Item = u8>) {
        // A refusal leaves a socket as it was. After any other failure, the connection is tried again when needed.
        let mut unused = None;
        for slot in slots {
            let Some(socket) = unused.take().or_else(|| new_socket().ok()) else { return };
            match self.connect(&socket, slot) {
                Ok(()) => _ = self.greet(socket, slot),
                Err(_) => unused = Some(socket),
            }
        }
    }

    /// The connection to `slot`, made now if there is none. `ConnectionRefused` means that nobody has the slot.
    pub(super) fn reach(&mut self, slot: u8) -> io::Result<(&Socket, Connection)> {
        let key = match self.peers.iter().find(|(_, peer)| peer.holds(slot)) {
            Some((key, _)) => key,
            None => {
                let socket = new_socket()?;
                self.connect(&socket, slot)?;
                self.greet(socket, slot)?
            }
        };
        Ok((&self.peers[key].socket, self.peers[key].connection))
    }

    fn connect(&self, socket: &Socket, slot: u8) -> io::Result<()> {
        socket.connect(&address(self.udp_ports.shared, slot)?)
    }

    fn greet(&mut self, socket: Guarded<Socket>, slot: u8) -> io::Result<usize> {
        let (key, [high, low]) = (self.adopt(socket, Some(slot))?, self.udp_ports.own().to_be_bytes());
        self.peers[key].socket.send_with_flags(&[self.slot, high, low], libc::MSG_NOSIGNAL)?;
        Ok(key)
    }

    /// The slots of the other processes, each once.
    pub(super) fn slots(&self) -> impl Iterator<Item = u8> + use<> {
        let mut is_held = [false; 256];
        self.peers.iter().filter_map(|(_, peer)| peer.slot).for_each(|slot| is_held[usize::from(slot)] = true);
        is_held[usize::from(self.slot)] = false;
        (0..=u8::MAX).filter(move |&slot| is_held[usize::from(slot)])
    }

    /// How many processes share our UDP port, as far as we have heard.
    pub(super) fn members(&self) -> u32 {
        1 + self.slots().filter(|&slot| self.udp_ports.of(slot) == self.udp_ports.own()).count() as u32
    }

    pub(super) fn is_open(&self, connection: Connection) -> bool {
        self.peers.iter().any(|(_, peer)| peer.connection == connection)
    }

    pub(super) fn send(
        &mut self,
        slot: u8,
        topic: Topic,
        [head, rest]: [&[u8]; 2],
        files: &[RawFd],
    ) -> io::Result<Connection> {
        let (tag, rights) = ([topic as u8], [ControlMessage::ScmRights(files)]);
        let (parts, rights) = ([&tag, head, rest].map(IoSlice::new), &rights[..files.len().min(1)]);
        let (socket, connection) = self.reach(slot)?;
        if !connection.is_trusted && !topic.is_public() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        sendmsg::<()>(socket.as_raw_fd(), &parts, rights, MsgFlags::MSG_NOSIGNAL, None)?;
        Ok(connection)
    }

    /// Accepts the connections that wait, and tells whether it could.
    pub(super) fn accept(&mut self) -> bool {
        let flags = libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        let error = loop {
            match Guarded::new(|| Ok(self.listener.accept4(flags)?.0)) {
                Ok(socket) => _ = self.adopt(socket, None),
                Err(error) => break error,
            }
        };
        // Without a free descriptor the call fails even if nobody waits.
        let is_waiting = error.kind() != io::ErrorKind::WouldBlock
            && poll(&mut [PollFd::new(self.listener.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) != Ok(0);
        if is_waiting && !self.has_backlog {
            let error = Error::os("another process cannot reach this one, and its requests may time out", &error);
            findings::report(Severity::Warning, "exhausted", error.reason());
        }
        self.has_backlog = is_waiting;
        !is_waiting
    }

    pub(super) fn has_backlog(&self) -> bool {
        self.has_backlog
    }

    /// The tokens of the peers that have yet to say who they are.
    pub(super) fn strangers(&self) -> Vec<Token> {
        self.peers.iter().filter(|(_, peer)| peer.slot.is_none()).map(|(key, _)| Token(FIRST_PEER + key)).collect()
    }

    /// Handles an event on one of our tokens. Returns the slot of a process that has ended.
    pub(super) fn handle(
        &mut self,
        token: Token,
        buffer: &mut [u8],
        mut deliver: impl FnMut(Message<'_>),
    ) -> Option<u8> {
        if token == LISTENER {
            self.accept();
            return None;
        }
        let key = token.0 - FIRST_PEER;
        for _ in 0..TURN {
            let Peer { socket, connection, slot, .. } = self.peers.get(key)?;
            match message::receive(socket, buffer) {
                Ok((0, _)) => return self.remove(key),
                Ok((len, files)) => match (*slot, Topic::from_byte(buffer[0]), &buffer[1..len]) {
                    (None, ..) if buffer[0] == RESCAN => self.on_rescan_request(key, files.into_iter().next()),
                    (None, _, port) => self.on_greeting(key, buffer[0], port),
                    (Some(_), Some(Topic::Port), port) => self.on_port(key, port),
                    (Some(slot), Some(topic), bytes) if connection.is_trusted || topic.is_public() => {
                        deliver(Message { slot, connection: *connection, socket, topic, bytes, files })
                    }
                    // A later version may have more to say.
                    _ => {}
                },
                // The peer died with messages unread. What it sent is still to come, and then the end.
                Err(error) if error.kind() == io::ErrorKind::ConnectionReset => {}
                Err(_) => return None,
            }
        }
        // Registering again raises a new event for the rest.
        let fd = self.peers.get(key)?.socket.as_raw_fd();
        _ = self.registry.reregister(&mut SourceFd(&fd), token, Interest::READABLE);
        None
    }

    fn on_rescan_request(&mut self, key: usize, file: Option<OwnedFd>) {
        let Peer { socket, connection, .. } = self.peers.remove(key);
        match file {
            None => self.rescan_requests.push(socket),
            // The status quotes keys and addresses.
            Some(file) => self.inquiries.extend(connection.is_trusted.then_some((socket, file))),
        }
    }

    fn on_greeting(&mut self, key: usize, slot: u8, port: &[u8]) {
        let connection = self.peers[key].connection;
        // Anyone may connect and name any slot, so another user's word is checked against the slot's address.
        match if connection.is_trusted { Ok(connection) } else { self.holder(slot) } {
            Ok(holder) if holder.shares_owner(connection) => {
                let is_former = |peer: &Peer| peer.holds(slot) && !peer.connection.shares_owner(connection);
                self.peers.iter_mut().filter(|(_, peer)| is_former(peer)).for_each(|(_, peer)| peer.close());
            }
            // It has ended already, and may have left messages.
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => self.peers[key].close(),
            _ => return drop(self.peers.remove(key)),
        }
        self.peers[key].slot = Some(slot);
        self.on_port(key, port);
        if self.udp_ports.of(slot) != self.udp_ports.own() {
            let [high, low] = self.udp_ports.own().to_be_bytes();
            _ = self.peers[key].socket.send_with_flags(&[Topic::Port as u8, high, low], libc::MSG_NOSIGNAL);
        }
    }

    /// Who listens on the address of `slot`.
    fn holder(&mut self, slot: u8) -> io::Result<Connection> {
        let socket = new_socket()?;
        self.connect(&socket, slot)?;
        self.identify(&socket)
    }

    fn on_port(&mut self, key: usize, port: &[u8]) {
        self.peers[key].udp_port = port.first_chunk().copied().map(u16::from_be_bytes);
        self.peers[key].slot.inspect(|&slot| self.publish_port(slot));
    }

    fn publish_port(&self, slot: u8) {
        let mut holders = self.peers.iter().filter(|(_, peer)| peer.holds(slot));
        self.udp_ports.set(slot, holders.find_map(|(_, peer)| peer.udp_port));
    }

    fn identify(&mut self, socket: &Socket) -> io::Result<Connection> {
        let credentials = getsockopt(socket, PeerCredentials)?;
        let (pid, uid) = (credentials.pid(), credentials.uid());
        self.serial += 1;
        Ok(Connection { serial: self.serial, pid, uid, is_trusted: uid == self.uid || uid == 0 })
    }

    fn adopt(&mut self, socket: Guarded<Socket>, slot: Option<u8>) -> io::Result<usize> {
        let connection = self.identify(&socket)?;
        let untrusted = || self.peers.iter().filter(|(_, peer)| !peer.connection.is_trusted).count();
        if slot.is_none() && !connection.is_trusted && untrusted() >= MOST_UNTRUSTED {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        socket.set_send_buffer_size(BACKLOG_BYTES)?;
        let token = Token(FIRST_PEER + self.peers.vacant_key());
        self.registry.register(&mut SourceFd(&socket.as_raw_fd()), token, Interest::READABLE)?;
        Ok(self.peers.insert(Peer { socket, connection, slot, udp_port: None, is_closing: false }))
    }

    fn remove(&mut self, key: usize) -> Option<u8> {
        let Peer { connection: Connection { pid, .. }, slot, .. } = self.peers.remove(key);
        self.publish_port(slot?);
        // Two processes that start together connect to each other twice.
        slot.filter(|_| !self.peers.iter().any(|(_, peer)| (peer.connection.pid, peer.slot) == (pid, slot)))
    }
}

/// Has the holders of `slots` look at their ports again, and waits until they have.
pub(super) fn request_rescan(udp_port: u16, slots: impl Iterator<Item = u8>) {
    let request_rescan = |slot| {
        let socket = new_socket()?;
        socket.connect(&address(udp_port, slot)?)?;
        socket.send_with_flags(&[RESCAN], libc::MSG_NOSIGNAL).map(|_| socket)
    };
    let (sockets, until): (Vec<_>, _) = (slots.flat_map(request_rescan).collect(), Instant::now() + RESCAN_PATIENCE);
    for socket in sockets {
        let left = PollTimeout::try_from(until.saturating_duration_since(Instant::now())).unwrap_or(PollTimeout::ZERO);
        _ = poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], left);
    }
}

/// Asks the holder of `slot` to write its status into `file`, and then to hang up on `socket`.
pub(crate) fn inquire(socket: &Socket, udp_port: u16, slot: u8, file: BorrowedFd<'_>) -> io::Result<()> {
    socket.connect(&address(udp_port, slot)?)?;
    let (parts, files) = ([IoSlice::new(&[RESCAN])], [file.as_raw_fd()]);
    sendmsg::<()>(socket.as_raw_fd(), &parts, &[ControlMessage::ScmRights(&files)], MsgFlags::MSG_NOSIGNAL, None)?;
    Ok(())
}

/// The UDP port and the slot in the name of an [`address`].
pub(crate) fn parse_address(name: &str) -> Option<(u16, u8)> {
    let (udp_port, slot) = name.strip_prefix(NAME)?.split_once('/')?;
    udp_port.parse().ok().zip(slot.parse().ok())
}

fn new_socket() -> io::Result<Guarded<Socket>> {
    Guarded::new(|| Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None))
}

/// The name has no user in it, since QP numbers are the host's.
fn address(udp_port: u16, slot: u8) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0{NAME}{udp_port}/{slot}"))
}
