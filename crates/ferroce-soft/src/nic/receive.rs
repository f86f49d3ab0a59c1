//! From the link to the engine and the connection manager.

use std::time::Duration;

use ferroce_device::cm;
use ferroce_device::port::PORT;
use ferroce_engine::{Engine, Route, Time};
use ferroce_provider::PortState;
use ferroce_wire::{Kind, Packet};

use super::Nic;
use super::burst::burst;
use crate::host::Topic;
use crate::link::Tx;
use crate::memory::HostMemory;
use crate::strict::Checks;
use crate::udp::{Filled, Notice, Rx};

/// For how long after a datagram more are expected, so that pollers spend a system call on looking for them.
const WIRE_STAYS_BUSY: Duration = Duration::from_millis(100);

/// How many bursts of responses go before a request that could overtake them: about half a megabyte.
const BURSTS_FOR_READS: usize = 8;

#[derive(Clone, Copy)]
enum Datagrams {
    InSocket,
    /// A poller has read them, without the device's lock.
    Read(Filled),
}

impl Nic {
    /// Whether [`receive`](Self::receive) reads the socket unasked. If not, someone has to watch it.
    #[inline]
    pub(crate) fn polls_socket(&self, now: Time) -> bool {
        now < self.wire_busy_until
    }

    /// Serves the lanes and reads the socket once, and tells whether that brought anything.
    #[inline]
    pub(crate) fn receive(&mut self, now: Time) -> bool {
        let reads = self.is_socket_ready || self.polls_socket(now);
        self.receive_from(now, reads.then_some(Datagrams::InSocket))
    }

    /// The same for a poller, which has tried to read ahead.
    #[inline]
    pub(crate) fn receive_read(&mut self, now: Time, filled: Option<Filled>) -> bool {
        self.receive_from(now, filled.map(Datagrams::Read))
    }

    #[inline]
    fn receive_from(&mut self, now: Time, datagrams: Option<Datagrams>) -> bool {
        let received = self.engine.serve_lanes() | datagrams.is_some_and(|from| self.take_datagrams(now, from));
        if received {
            self.on_traffic(now);
        }
        received
    }

    fn take_datagrams(&mut self, now: Time, from: Datagrams) -> bool {
        let Self { engine, cm, tx, rx, strict, wire_busy_until, .. } = self;
        let mut dispatch = RxDispatch::new(now, engine, cm, tx, strict);
        let deliver = |route: &Route, packet: &Packet<'_>| {
            // The connection manager uses UDP even if the connection does not.
            if packet.headers.dest_qp != ferroce_wire::cm::QP {
                *wire_busy_until = (now + WIRE_STAYS_BUSY).max(*wire_busy_until);
            }
            dispatch.take(route, packet);
        };
        match from {
            Datagrams::Read(filled) => rx.take_read(filled, deliver) > 0,
            Datagrams::InSocket => {
                let count = rx.receive(deliver);
                self.is_socket_ready &= count > 0;
                count > 0
            }
        }
    }

    /// Deals with the other processes of the host, and with the interfaces.
    pub(crate) fn service(&mut self, now: Time) {
        let Self { engine, cm, tx, rx, segments, strict, mailboxes, inbox, .. } = self;
        let (mut exited, were_up) = (Vec::new(), ports_up(rx));
        let mut dispatch = RxDispatch::new(now, engine, cm, tx, strict);
        rx.service(|notice| match notice {
            Notice::Packet(route, packet) => dispatch.take(route, packet),
            Notice::Lanes(message) => segments.on_message(dispatch.engine, message),
            Notice::ProcessExited(slot) => exited.push(slot),
            Notice::Control { topic: Topic::Strict, bytes, .. } => dispatch.strict.on_peer_terms(bytes),
            Notice::Control { slot, topic: Topic::Explanation, bytes } => inbox.receive(slot, bytes),
            Notice::Control { .. } => {}
            Notice::PortChanged(kind) => mailboxes.broadcast(kind, PORT.into()),
        });
        engine.set_port_mtu(rx.port().active_mtu());
        // A lane's sender may be on any of the host's NICs.
        if rx.port().state() != PortState::Active || were_up & !ports_up(rx) != 0 {
            engine.close_inbound_lanes();
        }
        cm.follow(rx.nics());
        rx.host_mut().answer_rescan_requests();
        // A process's last messages come before the news of its end.
        segments.settle(now, engine, rx);
        exited.into_iter().for_each(|slot| cm.handle_process_exit(now, slot));
        self.answer_inquiries();
    }
}

/// A bit for each NIC whose port is active.
fn ports_up(rx: &Rx) -> u32 {
    rx.nics().all().iter().fold(0, |bits, port| bits << 1 | u32::from(port.state() == PortState::Active))
}

/// Hands one batch of packets to those whom they are for.
struct RxDispatch<'a> {
    now: Time,
    engine: &'a mut Engine<HostMemory>,
    cm: &'a mut cm::Service,
    tx: &'a mut Tx,
    strict: &'a mut Checks,
    read_pending: bool,
}

impl<'a> RxDispatch<'a> {
    #[inline]
    fn new(
        now: Time,
        engine: &'a mut Engine<HostMemory>,
        cm: &'a mut cm::Service,
        tx: &'a mut Tx,
        strict: &'a mut Checks,
    ) -> Self {
        Self { now, engine, cm, tx, strict, read_pending: false }
    }

    #[inline]
    fn take(&mut self, route: &Route, packet: &Packet<'_>) {
        if !self.tx.admit(route, packet) {
            return;
        }
        let is_for_cm = packet.headers.dest_qp == ferroce_wire::cm::QP;
        if is_for_cm {
            // The end of a connection must not overtake its last message.
            self.engine.catch_up();
            self.strict.follow_lanes(self.engine);
        }
        self.strict.on_packet(self.now, self.engine, packet);
        if is_for_cm {
            return self.cm.handle_packet(self.now, route, packet);
        }
        match packet.headers.opcode.kind() {
            Kind::ReadRequest => self.read_pending = true,
            Kind::Acknowledge | Kind::AtomicAcknowledge | Kind::ReadResponse | Kind::Cnp => {}
            // Without a fence a later request may overtake a READ. On a NIC that is rare, and a batch would make it the rule.
            _ if std::mem::take(&mut self.read_pending) => self.answer_reads(),
            _ => {}
        }
        self.engine.handle_packet(self.now, route, packet);
    }

    #[inline(never)]
    fn answer_reads(&mut self) {
        for _ in 0..BURSTS_FOR_READS {
            burst(self.engine, self.tx, self.now);
        }
    }
}
