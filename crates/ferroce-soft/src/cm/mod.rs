//! The connection manager on the soft device.
//!
//! The protocol is the engine's [`Manager`]. A [`Service`] adds what belongs to the host: identifiers and their
//! channels (`ids`), ports and addresses (`address`). `calls` puts the provider's trait on it.

mod address;
mod calls;
mod ids;

use std::collections::BTreeMap;
use std::net::IpAddr;

use ferroce_engine::cm::{Arrival, Identity, Manager};
use ferroce_engine::{Link, Route, Time};
use ferroce_provider::Result;
use ferroce_wire::Packet;

pub use self::calls::{Access, open};
use crate::link::Tx;
use crate::net::Port;
use crate::udp::Rx;
use crate::{Config, identity};

/// A device's connection manager, with its identifiers and ports.
pub struct Service {
    manager: Manager,
    /// A copy, since the link's own is borrowed while it delivers packets.
    port: Port,
    ids: BTreeMap<usize, ids::Id>,
    channels: BTreeMap<usize, ids::Channel>,
    /// By port space and number.
    bindings: BTreeMap<(u16, u16), address::Binding>,
    /// Whether its channels have descriptors.
    descriptors: bool,
    /// How many ephemeral ports it has tried, where it picks them itself.
    ephemeral: usize,
}

impl Service {
    pub(crate) fn new(config: &Config, rx: &Rx, seed: u64) -> Self {
        let port = rx.port().clone();
        let device = identity::device_attr_like(&config.like, config.names().first().map_or("", |name| name), &port);
        let identity = Identity { slot: rx.slot(), guid: device.guid, ack_delay: device.local_ca_ack_delay };
        Self::on(port, identity, seed, true)
    }

    /// A service on `port`, whose channels have `descriptors` or not.
    pub fn on(port: Port, identity: Identity, seed: u64, descriptors: bool) -> Self {
        let (ids, channels, bindings) = Default::default();
        Self { manager: Manager::new(identity, seed), port, ids, channels, bindings, descriptors, ephemeral: 0 }
    }

    pub(crate) fn refill_reserve(&mut self) -> Result<()> {
        self.manager.refill_reserve()
    }

    pub(crate) fn follow(&mut self, port: &Port) {
        self.port.clone_from(port);
    }

    /// Takes a packet for QP 1.
    pub fn handle_packet(&mut self, now: Time, route: &Route, packet: &Packet<'_>) {
        if let Some(arrival) = self.arrival(route.destination, route.source) {
            self.manager.handle_packet(now, route, arrival, packet);
        }
    }

    pub(crate) fn handle_process_exit(&mut self, now: Time, slot: u8) {
        self.manager.handle_process_exit(now, slot);
    }

    /// When to call [`handle_timeout`](Self::handle_timeout).
    #[inline]
    pub fn poll_timeout(&self) -> Time {
        self.manager.poll_timeout()
    }

    /// Does what has become due.
    pub fn handle_timeout(&mut self, now: Time) {
        self.manager.handle_timeout(now);
    }

    /// Sends what is due, delivers events, and tells whether there was any. Every poll of an empty CQ comes here.
    #[inline]
    pub(crate) fn poll_transmit(&mut self, tx: &mut Tx, rx: &mut Rx) -> bool {
        self.manager.has_output().then(|| self.take_output(tx, rx)).is_some()
    }

    #[cold]
    fn take_output(&mut self, tx: &mut Tx, rx: &mut Rx) {
        while let Some(slot) = self.manager.poll_watch() {
            rx.watch(slot);
        }
        self.flush(tx);
    }

    /// Delivers events and sends what is due, and tells whether there was any of either.
    pub fn flush(&mut self, link: &mut impl Link) -> bool {
        // Whoever shares the host with other processes has taken these first.
        while self.manager.poll_watch().is_some() {}
        let had_output = self.manager.has_output();
        self.deliver_events();
        self.manager.poll_transmit(link);
        had_output
    }

    pub(crate) fn shutdown(&mut self, now: Time) {
        self.manager.shutdown(now);
    }

    /// `None` if `local` is not in the GID table.
    fn arrival(&self, local: IpAddr, peer: IpAddr) -> Option<Arrival> {
        let gid_index = self.port.entry_of(local)?.index.try_into().ok()?;
        Some(Arrival { gid_index, on_host: self.port.is_local(peer), mtu: self.port.active_mtu() })
    }
}
