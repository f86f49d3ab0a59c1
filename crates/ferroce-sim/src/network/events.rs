//! Changes to links at set times, and the rerouting that follows a failure.

use std::time::Duration;

use super::routes::Routes;
use super::{Event, Network, PortId, nanos};
use crate::topology::no_link;
use crate::{Error, Node};

/// A change to some links at a set time. What is `None` stays as it is.
///
/// ```
/// use ferroce_sim::*;
/// use std::time::Duration;
///
/// let star = Topology::star(3, LinkSpec::new(100_000_000_000, Duration::from_micros(1)))?;
/// let mut sim = Simulation::new(&star, &SwitchSpec::default(), &NicSpec::default(), 1)?;
/// let flow = sim.open_flow(0, 1, &FlowOptions::default())?;
///
/// let mut slower = LinkEvent::between(Duration::from_micros(10), Node::Host(1), Node::Switch(0));
/// slower.rate = Some(10_000_000_000);
/// sim.network_mut().schedule(&slower)?;
/// sim.post(flow, 1_000_000, 0)?;
/// sim.run_until(Duration::MAX)?;
/// assert!(sim.now() > Duration::from_micros(750)); // in place of 90
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct LinkEvent {
    /// When it happens, from the fabric's start.
    pub at: Duration,
    /// One end of the links.
    pub node: Node,
    /// Their other end. Without one, they are all links of `node`.
    pub peer: Option<Node>,
    /// Whether they work.
    pub up: Option<bool>,
    /// Their new rate, in bits a second.
    pub rate: Option<u64>,
    /// Their new probability of losing a packet.
    pub loss: Option<f64>,
    /// Whether `rate` and `loss` change only for what `node` sends. A link always fails in both directions.
    pub one_way: bool,
}

impl LinkEvent {
    /// An event for all links of a switch or host, which changes nothing yet.
    pub const fn around(at: Duration, node: Node) -> Self {
        Self { at, node, peer: None, up: None, rate: None, loss: None, one_way: false }
    }

    /// An event for the links between two nodes, which changes nothing yet.
    pub const fn between(at: Duration, node: Node, peer: Node) -> Self {
        Self { peer: Some(peer), ..Self::around(at, node) }
    }
}

impl Network {
    /// Has an event happen at its time. One whose time has come happens at once.
    pub fn schedule(&mut self, event: &LinkEvent) -> Result<(), Error> {
        let Some(&port) = self.ports_of(event).first() else {
            let alone = || Error(format!("{} has no links", event.node));
            return Err(event.peer.map_or_else(alone, |peer| no_link(event.node, peer)));
        };
        let mut link = self.link(port);
        (link.rate, link.loss) = (event.rate.unwrap_or(link.rate), event.loss.unwrap_or(link.loss));
        link.check()?;
        if nanos(event.at) <= self.now() {
            self.apply(event);
        } else {
            self.event_queue.push(nanos(event.at), Event::Change(self.changes.insert(*event) as u32));
        }
        Ok(())
    }

    fn ports_of(&self, event: &LinkEvent) -> Vec<PortId> {
        let concerned = |(from, to)| from == event.node && event.peer.is_none_or(|peer| peer == to);
        self.ports().filter(|&port| concerned(self.ends(port))).collect()
    }

    #[cold]
    pub(super) fn apply(&mut self, event: &LinkEvent) {
        for port in self.ports_of(event) {
            for index in [port.0, port.0 ^ usize::from(!event.one_way)] {
                if let Some(rate) = event.rate {
                    self.set_rate(index, rate);
                }
                self.ports[index].loss = event.loss.unwrap_or(self.ports[index].loss);
            }
            if let Some(up) = event.up {
                self.set_link_up(port, up);
            }
        }
    }

    pub(super) fn set_rate(&mut self, port: usize, rate: u64) {
        self.counters[port].rate = rate;
        self.ports[port].set_rate(rate);
        self.ports[port].slow = self.spec.full_rate.is_some_and(|full| rate < full);
    }

    /// The routing protocol learns of a link's state. Links that change together cost one computation of routes.
    #[cold]
    pub(super) fn converge(&mut self, link: usize, up: bool) {
        self.failed[link] = !up;
        if !std::mem::replace(&mut self.reroute_pending, true) {
            self.event_queue.push(self.now(), Event::Reroute);
        }
    }

    #[cold]
    pub(super) fn reroute(&mut self) {
        self.reroute_pending = false;
        self.routes = Routes::new(&self.topology, &self.failed, self.seed);
        // A host may have been waiting for the link that has now left its bond.
        for host in (0..self.hosts()).filter(|&host| self.routes.has_several_links(host)) {
            self.event_queue.push(self.event_queue.now(), Event::Call(super::Call::Ready { host: host as u16 }));
        }
    }
}
