//! The network as a NIC sees it: one link, or several that act as a bond.

use arrayvec::ArrayVec;

use super::Network;
use super::frame::Frame;
use crate::{Routing, Topology};

/// A NIC learns a packet's link only once it is built. So that one busy link does not leave the others idle, it
/// builds ahead until so many bytes wait at one.
const BOND_BACKLOG: u64 = 64 << 10;

impl Network {
    /// The sum of the rates of a host's links.
    pub(crate) fn line_rate(&self, host: usize) -> u64 {
        if self.routes.has_several_links(host) {
            return self.routes.bond(host).map(|port| self.counters[port].rate).sum();
        }
        self.counters[self.routes.host_port(host)].rate
    }

    /// Queues a frame at its host's port.
    #[inline]
    pub(crate) fn inject(&mut self, host: usize, frame: Frame) {
        let port = match self.routes.has_several_links(host) {
            false => self.routes.host_port(host),
            true => self.choose_uplink(host, &frame),
        };
        self.enqueue(port, frame);
    }

    #[inline(never)]
    fn choose_uplink(&self, host: usize, frame: &Frame) -> usize {
        match self.spec.routing {
            Routing::Ecmp => self.routes.first(frame.flow()),
            Routing::Adaptive => self.least_loaded(&self.routes.first_hops(host, frame.destination), frame) as usize,
        }
    }

    /// Whether a host may build a packet. If not, a [`Call::Ready`](super::Call::Ready) will come when it may.
    #[inline]
    pub(crate) fn claim_wire(&mut self, host: usize) -> bool {
        if self.routes.has_several_links(host) {
            return self.claim_bond(host);
        }
        let port = self.routes.host_port(host);
        let busy = self.ports[port].is_busy(self.now());
        if busy {
            self.wake_when_free(port);
        }
        !busy
    }

    #[inline(never)]
    fn claim_bond(&mut self, host: usize) -> bool {
        let now = self.now();
        let mut busy: ArrayVec<_, { Topology::MAX_HOST_LINKS }> = self.routes.bond(host).collect();
        let (links, backed_up) = (busy.len(), busy.iter().any(|&port| self.ports[port].backlog() >= BOND_BACKLOG));
        busy.retain(|port| self.ports[*port].is_busy(now));
        if busy.len() < links && !backed_up {
            return true;
        }
        busy.into_iter().for_each(|port| self.wake_when_free(port));
        false
    }

    /// The bytes that wait at a host, if all its links are paused. A [`Call::Ready`](super::Call::Ready) will come
    /// when that ends.
    #[inline]
    pub(crate) fn held_back(&self, host: usize) -> Option<u64> {
        let held = |port: usize| self.ports[port].paused.then_some(self.ports[port].queue);
        if self.routes.has_several_links(host) {
            return self.routes.bond(host).map(held).sum();
        }
        held(self.routes.host_port(host))
    }
}
