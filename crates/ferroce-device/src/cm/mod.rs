//! The connection manager of a device.
//!
//! The protocol is the engine's [`Manager`]. A [`Service`] adds what belongs to the host: identifiers and their
//! channels (`ids`), ports and addresses (`address`).

mod address;
pub(crate) mod ids;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use ferroce_engine::cm::{Arrival, Identity, Manager, Outcomes};
use ferroce_engine::{Link, Route, Time};
use ferroce_provider::Result;
use ferroce_wire::Packet;

use crate::port::Nics;

/// The connection manager's ports of a host on which other processes may want them too.
pub trait SharedPorts {
    /// Takes the port of `address`, or a free one for 0. Returns its number, and what gives it back when dropped.
    fn claim(&self, space: u16, address: SocketAddr) -> Result<(u16, Box<dyn Send>)>;

    /// Has the requests for a claimed port steered straight to us. Otherwise they come by way of any process.
    fn listen(&self, space: u16, port: u16);
}

/// A device's connection manager, with its identifiers and ports.
pub struct Service {
    pub(crate) manager: Manager,
    /// A copy, since the link's own is borrowed while it delivers packets. One service serves all NICs.
    nics: Nics,
    ids: BTreeMap<usize, ids::Id>,
    channels: BTreeMap<usize, ids::Channel>,
    /// By port space and number.
    bindings: BTreeMap<(u16, u16), address::Binding>,
    /// Whether its channels have descriptors.
    descriptors: bool,
    /// How many ephemeral ports it has tried, where it picks them itself.
    ephemeral: usize,
    /// Whether an event has come to a channel since [`take_news`](Self::take_news).
    has_news: bool,
}

impl Service {
    /// A service on `nics`, whose channels have `descriptors` or not.
    pub fn new(nics: Nics, identity: Identity, seed: u64, descriptors: bool) -> Self {
        let (ids, channels, bindings) = Default::default();
        Self {
            manager: Manager::new(identity, seed),
            nics,
            ids,
            channels,
            bindings,
            descriptors,
            ephemeral: 0,
            has_news: false,
        }
    }

    /// Sets memory aside for ending connections, while a verb can still be refused.
    pub fn refill_reserve(&mut self) -> Result<()> {
        self.manager.refill_reserve()
    }

    /// Takes over the changes to the ports.
    pub fn follow(&mut self, nics: &Nics) {
        self.nics.clone_from(nics);
    }

    /// Takes a packet for QP 1.
    pub fn handle_packet(&mut self, now: Time, route: &Route, packet: &Packet<'_>) {
        if let Some(arrival) = self.arrival(route.destination, route.source) {
            self.manager.handle_packet(now, route, arrival, packet);
        }
    }

    /// Ends the connections to the process that had `slot`.
    pub fn handle_process_exit(&mut self, now: Time, slot: u8) {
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

    /// Whether [`flush`](Self::flush) has anything to do.
    #[inline]
    pub fn has_output(&self) -> bool {
        self.manager.has_output()
    }

    /// The next process whose end [`handle_process_exit`](Self::handle_process_exit) should be told of.
    pub fn poll_watch(&mut self) -> Option<u8> {
        self.manager.poll_watch()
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

    /// Whether an event has come to a channel since the last call, for a host whose channels have no descriptors.
    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    /// What has become of connections since the last call, which comes before [`flush`](Self::flush).
    pub fn take_outcomes(&mut self) -> Outcomes {
        self.manager.take_outcomes()
    }

    /// The protocol's state, to look at.
    pub fn manager(&self) -> &Manager {
        &self.manager
    }

    /// Ends all connections.
    pub fn shutdown(&mut self, now: Time) {
        self.manager.shutdown(now);
    }

    /// `None` if `local` is not in the GID table.
    fn arrival(&self, local: IpAddr, peer: IpAddr) -> Option<Arrival> {
        let port = self.nics.of(local);
        let gid_index = port.entry_of(local)?.index.try_into().ok()?;
        Some(Arrival { gid_index, on_host: port.is_local(peer), mtu: port.active_mtu() })
    }
}
