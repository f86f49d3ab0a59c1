//! Decides what becomes of each received packet: delivered, forwarded or dropped.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use ferroce_device::port::Nics;
use ferroce_engine::Route;
use ferroce_wire::{Kind, Opcode, Packet, cm};

use super::envelope::{Envelope, LOCAL_GROUP};
use super::groups::Groups;
use super::is_response;
use super::pseudo_header::PseudoHeaderCache;
use super::reader::is_possible;
use super::sys::Incoming;
use crate::host::{Forwarded, Host, Message};
use crate::wire::{PROBE_QP, Wire};

/// Packets that never reached the engine, by cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Drops {
    /// The ICRC was wrong.
    pub icrc: u64,
    /// The ICRC was right, but the headers made no sense.
    pub malformed: u64,
    /// They came from another host, and not through the interface of `--net`.
    pub closed: u64,
    /// The latest of those, with the port that it asked for if it was a connection request.
    pub last_closed: Option<(Route, Option<u16>)>,
    /// They were for a process that has ended or is too far behind, or for an address that is not ours.
    pub undeliverable: u64,
    /// The kernel dropped them, mostly for a full socket buffer. A batch counts once.
    pub kernel: u64,
}

impl Drops {
    /// The sum over all causes.
    pub fn total(&self) -> u64 {
        self.icrc + self.malformed + self.closed + self.undeliverable + self.kernel
    }
}

/// Applies this process's own rules to a packet that is for it.
pub(super) struct Gate {
    pub(super) nics: Nics,
    pub(super) drops: Drops,
}

impl Gate {
    #[inline]
    fn admit(&mut self, route: &Route, packet: &Packet<'_>, deliver: &mut impl FnMut(&Route, &Packet<'_>)) {
        let is_multicast = route.destination.is_multicast();
        let port = if is_multicast { self.nics.own() } else { self.nics.of(route.destination) };
        // One connection manager serves all NICs.
        let is_for_us = is_multicast || self.nics.is_own(route.destination) || packet.headers.dest_qp == cm::QP;
        if !port.admits(route) {
            self.turn_away(route, packet);
        } else if is_for_us && !port.is_disabled() {
            deliver(route, packet);
        } else {
            self.drops.undeliverable += 1;
        }
    }

    /// Another user could send from any of this host's addresses, but must not pass for another host.
    fn believes(&self, envelope: &Route, is_trusted: bool) -> bool {
        is_trusted || self.nics.own().is_local(envelope.source)
    }

    #[cold]
    fn turn_away(&mut self, route: &Route, packet: &Packet<'_>) {
        let port = match (packet.headers.dest_qp, cm::recipient(packet.payload)) {
            (cm::QP, cm::Recipient::Port { port, .. }) => Some(port),
            _ => None,
        };
        (self.drops.closed, self.drops.last_closed) = (self.drops.closed + 1, Some((*route, port)));
    }

    /// Takes a packet that another process has checked and forwarded.
    pub(super) fn on_forwarded(&mut self, message: &Message<'_>, deliver: &mut impl FnMut(&Route, &Packet<'_>)) {
        match Envelope::open(message.bytes).map(|(route, bytes)| (route, Packet::parse(bytes))) {
            Some((route, _)) if !self.believes(&route, message.connection.is_trusted) => self.drops.closed += 1,
            Some((route, Ok(packet))) => self.admit(&route, &packet, deliver),
            _ => self.drops.malformed += 1,
        }
    }
}

pub(super) struct Dispatcher {
    pub(super) wire: Arc<Wire>,
    pub(super) host: Host,
    pub(super) gate: Gate,
    pub(super) groups: Groups,
    pub(super) pseudo_headers: PseudoHeaderCache,
    pub(super) forwarded: u64,
}

impl Dispatcher {
    #[inline]
    pub(super) fn on_datagram(
        &mut self,
        datagram: &Incoming<'_>,
        is_checked: bool,
        deliver: &mut impl FnMut(&Route, &Packet<'_>),
    ) {
        let route = &datagram.route;
        let source = SocketAddr::new(route.source, route.source_port);
        let is_from_us = source == self.wire.ourselves();
        let is_looped = route.destination == LOCAL_GROUP && route.source == Ipv4Addr::LOCALHOST;
        let ports = &self.wire.udp_ports;
        // Every port gets the same copy of a multicast packet, with one ICRC.
        let (from, to) = if is_looped { (ports.shared, ports.shared) } else { (source.port(), ports.own()) };
        let ends = ((route.source, from).into(), (route.destination, to).into());
        let pseudo_header = (!is_checked || is_looped).then(|| *self.pseudo_headers.get(ends.0, ends.1));

        for (place, bytes) in packets(datagram) {
            let looped = if is_looped { Envelope::open(bytes) } else { None };
            let looped = looped.filter(|(route, _)| self.gate.believes(route, is_from_us));
            let (route, bytes) = looped.as_ref().map_or((route, bytes), |(route, bytes)| (route, *bytes));

            if let Some(pseudo_header) = &pseudo_header
                && !pseudo_header.verify_expecting(place, bytes).is_some_and(|id| is_possible(id, source, &self.wire))
            {
                self.gate.drops.icrc += 1;
                continue;
            }
            let Ok(packet) = Packet::parse(bytes) else {
                self.gate.drops.malformed += 1;
                continue;
            };
            if route.destination.is_multicast() {
                // Every process has a copy of its own, also those that did not ask for one.
                if self.groups.contains(route.destination) {
                    self.gate.admit(route, &packet, deliver);
                }
            } else if !self.gate.nics.own().is_local(route.destination) {
                self.gate.drops.undeliverable += 1;
            } else if packet.headers.dest_qp == PROBE_QP && is_from_us {
                self.host.on_probe(packet.headers.psn, &self.wire);
            } else if self.host.owner(&packet).is_none_or(|slot| self.forward(slot, route, bytes, &packet)) {
                self.gate.admit(route, &packet, deliver);
            }
        }
    }

    /// Returns whether the packet is ours to answer after all.
    #[cold]
    fn forward(&mut self, slot: u8, route: &Route, bytes: &[u8], packet: &Packet<'_>) -> bool {
        match self.host.forward(slot, [Envelope::new(route).bytes(), bytes], &self.wire) {
            Forwarded::Sent => self.forwarded += 1,
            // Our connection manager's refusal tells the sender that nobody is there.
            Forwarded::NoSuchProcess if packet.headers.dest_qp == cm::QP => return true,
            Forwarded::NoSuchProcess | Forwarded::Lost => self.gate.drops.undeliverable += 1,
        }
        false
    }
}

/// A batch's packets, each with its place, which is most likely its IP ID. They come in order, except that an ACK
/// which rides behind a single request comes first.
///
/// It is behind only because it is shorter. The peer made it first, and programs expect their send to complete before
/// the reply to it arrives.
#[inline]
fn packets<'a>(datagram: &Incoming<'a>) -> impl Iterator<Item = (u16, &'a [u8])> {
    let Incoming { bytes, segment, .. } = *datagram;
    let kind = |packet: &[u8]| Opcode::from_byte(*packet.first()?).map(Opcode::kind);
    let (first, second) = bytes.split_at(segment.min(bytes.len()));
    let is_ack = second.len() <= segment && kind(second) == Some(Kind::Acknowledge);
    let swaps = is_ack && kind(first).is_some_and(|kind| !is_response(kind));
    let (ack, rest) = if swaps { (Some((1, second)), first) } else { (None, bytes) };
    ack.into_iter().chain((0..=u16::MAX).zip(rest.chunks(segment)))
}
