//! What the network shows of itself.

use std::time::Duration;

use super::Network;
use super::frame::FlowKey;
use super::port::{End, PICOS, pace, time_at};
use super::routes::NO_ROUTE;
use crate::topology::no_link;
use crate::{Deadlock, Error, LinkSpec, Node};

/// One direction of a link, with the queue in front of it. It means nothing to a fabric of another shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortId(pub(super) usize);

impl PortId {
    /// The link's other direction.
    #[must_use]
    pub fn reverse(self) -> Self {
        Self(self.0 ^ 1)
    }
}

/// A port's state, and its counts since the start. Bytes are those of Ethernet frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct PortStats {
    /// The bytes that wait now, without the frame that is being sent.
    pub queue: u64,
    /// The most that ever waited.
    pub peak_queue: u64,
    /// The queue summed over every nanosecond. Its growth divided by the time is the exact mean.
    pub queue_integral: u128,
    /// Packets sent.
    pub packets: u64,
    /// Bytes sent.
    pub bytes: u64,
    /// Packets for this port that the switch had no room for.
    pub drops: u64,
    /// Packets for this port that the switch cut down to their headers.
    pub trims: u64,
    /// Packets sent, and lost to the link, to a partition, or for want of a route or a host with their address.
    pub lost: u64,
    /// Packets that it marked with ECN.
    pub marks: u64,
    /// How often the far end paused it.
    pub pauses: u64,
    /// How long it has been paused in all.
    pub paused: Duration,
}

/// A switch's buffer, and the sums over its ports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct SwitchStats {
    /// The bytes that it holds now, headroom included.
    pub buffered: u64,
    /// The most that it ever held.
    pub peak_buffered: u64,
    /// Packets that it dropped.
    pub drops: u64,
    /// Packets that it trimmed.
    pub trims: u64,
    /// Packets that it marked.
    pub marks: u64,
    /// How often it paused a neighbour.
    pub pauses: u64,
}

impl Network {
    /// How many hosts there are.
    #[inline]
    pub fn hosts(&self) -> usize {
        self.routes.hosts()
    }

    /// Every port, in a fixed order.
    pub fn ports(&self) -> impl ExactSizeIterator<Item = PortId> + use<> {
        (0..self.ports.len()).map(PortId)
    }

    /// The port by which `from` sends to its neighbour `to`.
    pub fn port(&self, from: Node, to: Node) -> Result<PortId, Error> {
        self.ports().find(|&port| self.ends(port) == (from, to)).ok_or_else(|| no_link(from, to))
    }

    /// The port by which a host sends, or the first of them. Its [`reverse`](PortId::reverse) leads to the host.
    pub fn host_port(&self, host: usize) -> Result<PortId, Error> {
        self.check_host(host).map(|()| PortId(self.routes.host_port(host)))
    }

    /// A port's sender and receiver.
    pub fn ends(&self, port: PortId) -> (Node, Node) {
        let port = &self.ports[port.0];
        (port.from.into(), port.to.into())
    }

    /// A port's rate, delay and present loss.
    pub fn link(&self, port: PortId) -> LinkSpec {
        let (rate, port) = (self.counters[port.0].rate, &self.ports[port.0]);
        LinkSpec::new(rate, Duration::from_nanos(port.delay / PICOS)).loss(port.loss)
    }

    /// A port's state and counts.
    pub fn port_stats(&self, port: PortId) -> PortStats {
        let (now, counters, port) = (self.now(), &self.counters[port.0], &self.ports[port.0]);
        PortStats {
            queue: port.queue,
            peak_queue: port.peak_queue,
            queue_integral: port.queue_integral + u128::from(port.queue) * u128::from(now - port.queue_changed),
            packets: port.packets,
            bytes: port.bytes,
            drops: counters.drops,
            trims: counters.trims,
            lost: counters.lost,
            marks: counters.marks,
            pauses: counters.pauses,
            paused: Duration::from_nanos(counters.paused + if port.paused { now - counters.paused_at } else { 0 }),
        }
    }

    /// A switch's buffer and counts, if there is such a switch.
    pub fn switch_stats(&self, switch: usize) -> Option<SwitchStats> {
        let buffer = self.buffers.get(switch)?;
        let mut stats = SwitchStats { buffered: buffer.total, peak_buffered: buffer.peak, ..SwitchStats::default() };
        for port in self.ports().filter(|&port| self.ends(port).0 == Node::Switch(switch)) {
            stats.drops += self.counters[port.0].drops;
            stats.trims += self.counters[port.0].trims;
            stats.marks += self.counters[port.0].marks;
            stats.pauses += self.counters[port.reverse().0].pauses;
        }
        Some(stats)
    }

    /// Starts every peak afresh from the present, as after a warm-up.
    pub fn reset_peaks(&mut self) {
        self.ports.iter_mut().for_each(|port| port.peak_queue = port.queue);
        self.buffers.iter_mut().for_each(|buffer| buffer.peak = buffer.total);
    }

    /// The deadlock that has stopped the fabric, if one has.
    pub fn deadlock(&self) -> Option<&Deadlock> {
        self.deadlock.as_ref()
    }

    /// How many packets are in queues or on wires now. Each takes about 200 bytes of memory, and its payload.
    pub fn packets_under_way(&self) -> usize {
        self.pool.in_use()
    }

    /// How often a packet has been put on a link.
    pub fn hops(&self) -> u64 {
        self.ports.iter().map(|port| port.packets).sum()
    }

    /// The ports that ECMP gives a flow, as far as a route leads.
    pub(crate) fn path(&self, source: usize, destination: usize, entropy: u16) -> impl Iterator<Item = PortId> {
        let flow = FlowKey { source: source as u16, destination: destination as u16, entropy };
        let next = move |&port: &usize| match self.ports[port].to {
            End::Switch(switch) => {
                Some(self.routes.next(switch.into(), flow)).filter(|&next| next != NO_ROUTE).map(|next| next as usize)
            }
            End::Host(_) => None,
        };
        std::iter::successors(Some(self.routes.first(flow)), next).map(PortId)
    }

    /// How long a train of frames takes along an idle path. The train is runs of a length and a count.
    /// No link counts as slower than `least_rate`.
    pub(crate) fn transit(
        &self,
        path: impl Iterator<Item = PortId>,
        train: &[(usize, u64)],
        least_rate: u64,
    ) -> Duration {
        let ports: Vec<_> = path.map(|port| &self.ports[port.0]).collect();
        // When each port has sent the frames so far, leaving out the links' delays.
        let mut sent = vec![0u128; ports.len()];
        for &(len, count) in train {
            let times: Vec<_> =
                ports.iter().map(|port| u128::from(time_at(port.pace.min(pace(least_rate)), len as u64))).collect();
            // The run's first frame waits at some port; from there on, the slowest port sets the pace.
            let through = |from: usize, to: usize| {
                let times = &times[from..=to];
                times.iter().sum::<u128>() + times.iter().max().unwrap_or(&0) * u128::from(count - 1)
            };
            sent =
                (0..ports.len()).filter_map(|to| (0..=to).map(|from| sent[from] + through(from, to)).max()).collect();
        }
        let picos = sent.last().unwrap_or(&0) + ports.iter().map(|port| u128::from(port.delay)).sum::<u128>();
        Duration::from_nanos(u64::try_from(picos / u128::from(PICOS)).unwrap_or(u64::MAX))
    }
}
