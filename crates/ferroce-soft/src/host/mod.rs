//! Many processes on one UDP port, with no daemon.
//!
//! Each process has a slot, which is the top byte of its QP numbers and communication IDs. The kernel steers packets
//! by that byte (`steering`), and whoever gets another's packet forwards it (`mesh`), so steering need only be fast, not
//! right. All that the processes know of each other (`lock_registry`) is held by the kernel and ends with its owner.
//!
//! The processes of one user are *members* of the port. Those of other users are *guests*, which
//! have slots too, but no part in the steering.

mod claim;
mod lock_registry;
mod mesh;
mod message;
mod program;
mod random;
mod steering;

use std::io;
use std::ops::RangeInclusive;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferroce_provider::{Errno, Error, Result};
use ferroce_wire::Packet;
use ferroce_wire::cm::{self, Mad, Reason, Recipient, Rej};
use mio::{Registry, Token};
use socket2::Socket;

use crate::fork::Guarded;
use crate::wire::{Ports, Wire};
pub use claim::Claim;
use claim::Claims;
use lock_registry::{LockRegistry, Record, Subject};
use mesh::Mesh;
pub(crate) use mesh::{FIRST_TOKEN, inquire, parse_address};
pub(crate) use message::Connection;
pub use message::{MAX_MESSAGE, Message, Topic};
use random::from_random_start;
pub(crate) use random::random;
pub(crate) use steering::Company;
use steering::Steering;

/// Slot 0 would hold the special QPs, and 255 the multicast one.
const SLOTS: RangeInclusive<u16> = 1..=254;

/// Stands for the owner of a packet that does not say whose it is, and that only its owner will recognise.
const EVERY_SLOT: u8 = 255;

/// How soon a connection that there was no descriptor for is accepted again.
const ACCEPT_RETRY: Duration = Duration::from_millis(10);

/// The slot that a QP number belongs to.
#[inline]
pub const fn slot_of(qp: u32) -> u8 {
    (qp >> 16) as u8
}

#[inline]
pub(crate) fn is_slot(slot: u8) -> bool {
    SLOTS.contains(&slot.into())
}

/// What became of a packet for another process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Forwarded {
    Sent,
    /// The process is there, but too far behind.
    Lost,
    /// No other process is known to own it.
    NoSuchProcess,
}

/// This process among the others on the port.
#[derive(Debug)]
pub(crate) struct Host {
    locks: Arc<LockRegistry>,
    claims: Arc<Claims>,
    /// `None` for a guest.
    steering: Option<Steering>,
    mesh: Mesh,
    /// Slots that have ended, and that our caller has not been told of.
    exited: Vec<u8>,
}

impl Host {
    /// Takes a slot. Bind the socket next, and then call [`start`](Self::start).
    pub(crate) fn join(udp_ports: &Arc<Ports>, registry: &Registry) -> Result<Self> {
        let udp_port = udp_ports.shared;
        let failed = |error| Error::os(&format!("cannot join the processes on UDP port {udp_port}"), &error);
        let locks = Arc::new(LockRegistry::open(udp_port).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Error::os("the soft device needs /proc to be mounted", &error),
            _ => failed(error),
        })?);

        // While a process has yet to hear that a slot ended, it would take a new holder for the old one.
        let slots = || from_random_start(SLOTS).map(|slot| slot as u8);
        let unwatched = slots().filter(|&slot| !locks.has(Subject::Watched, slot.into()));
        let Some(mesh) = Mesh::new(udp_ports, unwatched.chain(slots()), registry).map_err(failed)? else {
            let why = format!("UDP port {udp_port} is shared by {} processes already; use another --port", SLOTS.end());
            return Err(Errno::EBUSY.because(why));
        };
        let steering = Some(Steering::new(locks.clone(), mesh.slot()).map_err(failed)?);
        Ok(Self { claims: Claims::new(locks.clone(), mesh.slot()), locks, steering, mesh, exited: Vec::new() })
    }

    /// Meets the others, now that the socket has a port.
    pub(crate) fn start(&mut self, wire: &Wire) {
        self.steering.take_if(|_| wire.udp_ports.is_guest());
        let own = self.slot();
        self.mesh.meet(SLOTS.map(|slot| slot as u8).filter(|&slot| slot != own));
        self.steering.iter_mut().for_each(|steering| steering.start(wire));
    }

    #[inline]
    pub(crate) fn slot(&self) -> u8 {
        self.mesh.slot()
    }

    /// Who else is on the port, before [`start`](Self::start).
    pub(crate) fn company(&self) -> Company {
        self.steering.as_ref().map_or(Company::Members, Steering::company)
    }

    /// The slot of the other process that `packet` is for, if it is for another, or [`EVERY_SLOT`].
    #[inline]
    pub(crate) fn owner(&self, packet: &Packet<'_>) -> Option<u8> {
        let slot = match packet.headers.dest_qp {
            cm::QP => match cm::recipient(packet.payload) {
                Recipient::Slot(slot) => slot,
                Recipient::Port { space, port } => {
                    self.locks.sole_owner(Subject::Listening, claim::key(space, port))?
                }
                Recipient::Anyone => return is_withdrawal(packet.payload).then_some(EVERY_SLOT),
            },
            qp => slot_of(qp),
        };
        (slot != self.slot() && is_slot(slot)).then_some(slot)
    }

    pub(crate) fn forward(&mut self, slot: u8, message: [&[u8]; 2], wire: &Wire) -> Forwarded {
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset};
        if slot == EVERY_SLOT {
            for slot in self.mesh.slots() {
                // A server that misses it is told again when it accepts.
                _ = self.mesh.send(slot, Topic::Stray, message, &[]);
            }
            return Forwarded::NoSuchProcess;
        }
        let outcome = match self.mesh.send(slot, Topic::Stray, message, &[]).map_err(|error| error.kind()) {
            Ok(_) => Forwarded::Sent,
            Err(ConnectionRefused | ConnectionReset | BrokenPipe) => return Forwarded::NoSuchProcess,
            Err(_) => Forwarded::Lost,
        };
        if wire.udp_ports.of(slot) == wire.udp_ports.own() {
            self.resteer(wire);
        }
        outcome
    }

    pub(crate) fn send_control(
        &mut self,
        slot: u8,
        topic: Topic,
        bytes: &[u8],
        files: &[RawFd],
    ) -> io::Result<Connection> {
        self.mesh.send(slot, topic, [bytes, &[]], files)
    }

    /// Tells the others not to offer lanes.
    pub(crate) fn keep_to_packets(&self) {
        // Without the record they are refused one by one.
        _ = self.locks.post(Subject::WireOnly, Record { key: self.slot().into(), slot: self.slot() });
    }

    /// Whether the process in `slot` has said so.
    pub(crate) fn keeps_to_packets(&self, slot: u8) -> bool {
        self.locks.has(Subject::WireOnly, slot.into())
    }

    /// The connection to the process in `slot`, made now if there is none.
    pub(crate) fn reach(&mut self, slot: u8) -> io::Result<(&Socket, Connection)> {
        self.mesh.reach(slot)
    }

    pub(crate) fn is_open(&self, connection: Connection) -> bool {
        self.mesh.is_open(connection)
    }

    pub(crate) fn on_probe(&mut self, index: u32, wire: &Wire) {
        self.steering.iter_mut().for_each(|steering| steering.on_probe(index, wire));
    }

    pub(crate) fn resteer(&mut self, wire: &Wire) {
        self.steering.iter_mut().for_each(|steering| steering.on_suspicion(wire));
    }

    /// Handles an event on a token from [`FIRST_TOKEN`] up, and passes on the messages of others.
    pub(crate) fn handle(&mut self, token: Token, buffer: &mut [u8], deliver: impl FnMut(Message<'_>)) {
        if let Some(slot) = self.mesh.handle(token, buffer, deliver) {
            let members = self.mesh.members();
            self.steering.iter_mut().for_each(|steering| steering.on_exit(slot, members));
            self.exited.push(slot);
        }
    }

    /// Reads the connections that are new. A process that has ended may have left its last messages on a second one.
    pub(crate) fn catch_up(&mut self, buffer: &mut [u8], mut deliver: impl FnMut(Message<'_>)) {
        self.mesh.accept();
        for token in self.mesh.strangers() {
            self.handle(token, buffer, &mut deliver);
        }
    }

    pub(crate) fn on_alarm(&mut self, wire: &Wire) {
        self.steering.iter_mut().for_each(|steering| steering.on_alarm(wire));
        if self.mesh.has_backlog() && !self.mesh.accept() {
            wire.alarm.set(Instant::now() + ACCEPT_RETRY);
        }
    }

    /// Whether someone waits for us to look at the ports again.
    pub(crate) fn is_rescan_requested(&self) -> bool {
        !self.mesh.rescan_requests.is_empty()
    }

    pub(crate) fn answer_rescan_requests(&mut self) {
        self.mesh.rescan_requests.clear();
    }

    /// Someone who has asked for the status, and the file for it. Dropping the socket says that it is written.
    pub(crate) fn next_inquiry(&mut self) -> Option<(Guarded<Socket>, OwnedFd)> {
        self.mesh.inquiries.pop()
    }

    pub(crate) fn has_exits(&self) -> bool {
        !self.exited.is_empty()
    }

    /// A slot whose process has ended.
    pub(crate) fn next_exit(&mut self) -> Option<u8> {
        let slot = self.exited.pop()?;
        self.exited.retain(|&other| other != slot);
        self.locks.withdraw(Subject::Watched, Record { key: slot.into(), slot: self.slot() });
        Some(slot)
    }

    pub(crate) fn watch(&mut self, slot: u8, wire: &Wire) {
        if slot == self.slot() {
            return;
        }
        _ = self.locks.post(Subject::Watched, Record { key: slot.into(), slot: self.slot() });
        if self.mesh.reach(slot).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused) {
            self.exited.push(slot);
            wire.alarm.set(Instant::now());
        }
    }

    pub(crate) fn claim_port(&self, space: u16, port: u16, is_wildcard: bool) -> Result<Claim> {
        self.claims.claim(space, port, is_wildcard)
    }

    /// The host's listeners, each by its port space, port and slot.
    pub(crate) fn listeners(&self) -> impl Iterator<Item = (u16, u16, u8)> + use<> {
        self.locks
            .read(Subject::Listening)
            .into_iter()
            .map(|Record { key, slot }| ((key >> 16) as u16, key as u16, slot))
    }

    pub(crate) fn listen(&self, space: u16, port: u16, wire: &Wire) {
        if self.claims.listen(space, port).is_some_and(|listeners| listeners <= program::MOST_LISTENERS) {
            self.steering.iter().for_each(|steering| _ = steering.install(wire));
        }
    }
}

/// Has every process on `udp_port` look at its ports again, and waits until those that run have.
pub(crate) fn request_rescan(udp_port: u16) {
    mesh::request_rescan(udp_port, SLOTS.map(|slot| slot as u8));
}

/// Whether a client gives up with this message. Until the server has answered, it names neither a slot nor a port.
#[cold]
fn is_withdrawal(mad: &[u8]) -> bool {
    Mad::parse(mad).is_ok_and(|mad| matches!(mad.message, cm::Message::Rej(Rej { reason: Reason::TIMEOUT, .. })))
}
