//! Hosts, switches and the links between them.

mod paths;

use std::fmt;
use std::time::Duration;

use crate::Error;
use crate::error::{check_probability, ensure};

/// A host or a switch. Each kind is counted from 0, in the order of creation, and shown as `h0` or `s0`.
///
/// ```
/// use ferroce_sim::Node;
///
/// assert_eq!(format!("{}-{}", Node::Host(3), Node::Switch(0)), "h3-s0");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Node {
    /// A machine with one NIC, which may have several links.
    Host(usize),
    /// A switch.
    Switch(usize),
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host(index) => write!(f, "h{index}"),
            Self::Switch(index) => write!(f, "s{index}"),
        }
    }
}

/// A full-duplex link, alike in both directions.
///
/// ```
/// use std::time::Duration;
/// use ferroce_sim::LinkSpec;
///
/// let link = LinkSpec::new(40_000_000_000, Duration::from_micros(2)).loss(0.001);
/// assert_eq!((link.rate, link.loss), (40_000_000_000, 0.001));
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct LinkSpec {
    /// Bits a second, from 1 kb/s to 10 Tb/s.
    pub rate: u64,
    /// The time that a bit takes from end to end, up to 10 s.
    pub delay: Duration,
    /// The probability that a packet is lost on it.
    pub loss: f64,
}

impl LinkSpec {
    /// A link that loses nothing.
    pub const fn new(rate: u64, delay: Duration) -> Self {
        Self { rate, delay, loss: 0.0 }
    }

    /// The same link, losing each packet with this probability.
    #[must_use]
    pub const fn loss(self, loss: f64) -> Self {
        Self { loss, ..self }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let Self { rate, delay, loss } = *self;
        ensure!((1000..=10u64.pow(13)).contains(&rate), "a link's rate is from 1 kb/s to 10 Tb/s, not {rate} b/s");
        ensure!(delay <= Duration::from_secs(10), "a link's delay is at most 10 s, not {delay:?}");
        check_probability("a link's loss", loss)
    }
}

/// The shape of a fabric. Packets take shortest paths, and a flow's hash chooses among equal ones.
///
/// ```
/// use std::time::Duration;
/// use ferroce_sim::{LinkSpec, Topology};
///
/// let link = LinkSpec::new(100_000_000_000, Duration::from_micros(1));
/// let mut line = Topology::new();
/// for _ in 0..3 {
///     let switch = line.add_switch()?;
///     line.add_host(switch, link)?;
/// }
/// line.connect(0, 1, link)?;
/// line.connect(1, 2, link)?;
/// assert_eq!((line.hosts(), line.switches(), line.links().len()), (3, 3, 5));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Topology {
    /// How many links each has.
    hosts: Vec<usize>,
    pub(crate) switches: usize,
    /// A host is always the first end.
    pub(crate) links: Vec<([Node; 2], LinkSpec)>,
}

impl Topology {
    /// The most hosts in one fabric.
    ///
    /// ```
    /// use std::time::Duration;
    /// use ferroce_sim::{LinkSpec, Topology};
    ///
    /// let link = LinkSpec::new(100_000_000_000, Duration::from_micros(1));
    /// assert!(Topology::star(Topology::MAX_HOSTS + 1, link).is_err());
    /// ```
    pub const MAX_HOSTS: usize = 1 << 16;
    /// The most switches in one fabric: those of the largest fat tree.
    ///
    /// ```
    /// use ferroce_sim::Topology;
    ///
    /// let mut topology = Topology::new();
    /// while topology.add_switch().is_ok() {}
    /// assert_eq!(topology.switches(), Topology::MAX_SWITCHES);
    /// ```
    pub const MAX_SWITCHES: usize = 5120;
    /// The most links of one host.
    pub const MAX_HOST_LINKS: usize = 16;

    /// A fabric with nothing in it yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Hosts on one switch.
    ///
    /// ```
    /// use std::time::Duration;
    /// use ferroce_sim::{LinkSpec, Topology};
    ///
    /// let star = Topology::star(8, LinkSpec::new(100_000_000_000, Duration::from_micros(1)))?;
    /// assert_eq!((star.hosts(), star.switches()), (8, 1));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn star(hosts: usize, link: LinkSpec) -> Result<Self, Error> {
        let mut star = Self::new();
        star.add_rack(hosts, link)?;
        Ok(star)
    }

    /// The first `left` hosts on switch 0, `right` more on switch 1, and one link between the switches.
    ///
    /// ```
    /// use std::time::Duration;
    /// use ferroce_sim::{LinkSpec, Topology};
    ///
    /// let link = |rate| LinkSpec::new(rate, Duration::from_micros(1));
    /// let dumbbell = Topology::dumbbell(4, 2, link(100_000_000_000), link(10_000_000_000))?;
    /// assert_eq!((dumbbell.hosts(), dumbbell.switches()), (6, 2));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn dumbbell(left: usize, right: usize, edge: LinkSpec, bottleneck: LinkSpec) -> Result<Self, Error> {
        let mut dumbbell = Self::new();
        let (left, right) = (dumbbell.add_rack(left, edge)?, dumbbell.add_rack(right, edge)?);
        dumbbell.connect(left, right, bottleneck)?;
        Ok(dumbbell)
    }

    /// Three tiers of `k`-port switches over k³/4 hosts, whose own links are `edge`.
    ///
    /// The k²/2 edge switches come first, then as many for aggregation, then the k²/4 of the core.
    ///
    /// ```
    /// use std::time::Duration;
    /// use ferroce_sim::{LinkSpec, Topology};
    ///
    /// let link = LinkSpec::new(100_000_000_000, Duration::from_micros(1));
    /// let tree = Topology::fat_tree(4, link, link)?;
    /// assert_eq!((tree.hosts(), tree.switches()), (16, 20));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn fat_tree(k: usize, edge: LinkSpec, core: LinkSpec) -> Result<Self, Error> {
        ensure!(k.is_multiple_of(2) && (2..=64).contains(&k), "a fat tree's k is even, from 2 to 64, not {k}");
        let (mut tree, half) = (Self::new(), k / 2);
        let tier = k * half;
        for _ in 0..tier {
            tree.add_rack(half, edge)?;
        }
        tree.switches += tier + half * half;
        for switch in 0..tier {
            let (pod, place) = (switch / half, switch % half);
            for up in 0..half {
                tree.connect(switch, tier + pod * half + up, core)?;
                tree.connect(tier + switch, 2 * tier + place * half + up, core)?;
            }
        }
        Ok(tree)
    }

    /// Two tiers: `leaves` switches with so many hosts each, then `spines` switches that are linked to every leaf.
    ///
    /// ```
    /// use std::time::Duration;
    /// use ferroce_sim::{LinkSpec, Topology};
    ///
    /// let link = LinkSpec::new(100_000_000_000, Duration::from_micros(1));
    /// let four_to_one = Topology::leaf_spine(4, 2, 8, link, link)?;
    /// assert_eq!((four_to_one.hosts(), four_to_one.switches()), (32, 6));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn leaf_spine(
        leaves: usize,
        spines: usize,
        hosts_per_leaf: usize,
        edge: LinkSpec,
        trunk: LinkSpec,
    ) -> Result<Self, Error> {
        ensure!(leaves > 0 && spines > 0, "a leaf-spine needs at least one leaf and one spine");
        let mut fabric = Self::new();
        (0..leaves).try_for_each(|_| fabric.add_rack(hosts_per_leaf, edge).map(drop))?;
        for _ in 0..spines {
            let spine = fabric.add_switch()?;
            (0..leaves).try_for_each(|leaf| fabric.connect(leaf, spine, trunk))?;
        }
        Ok(fabric)
    }

    fn add_rack(&mut self, hosts: usize, link: LinkSpec) -> Result<usize, Error> {
        ensure!(hosts > 0, "a switch of this topology needs at least one host");
        let switch = self.add_switch()?;
        (0..hosts).try_for_each(|_| self.add_host(switch, link).map(drop))?;
        Ok(switch)
    }

    /// Adds a switch, and returns its number.
    ///
    /// ```
    /// use ferroce_sim::Topology;
    ///
    /// let mut topology = Topology::new();
    /// assert_eq!((topology.add_switch()?, topology.add_switch()?), (0, 1));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn add_switch(&mut self) -> Result<usize, Error> {
        ensure!(self.switches < Self::MAX_SWITCHES, "a fabric has at most {} switches", Self::MAX_SWITCHES);
        self.switches += 1;
        Ok(self.switches - 1)
    }

    /// Adds a host on a switch, and returns its number.
    ///
    /// ```
    /// use std::time::Duration;
    /// use ferroce_sim::{LinkSpec, Topology};
    ///
    /// let link = LinkSpec::new(100_000_000_000, Duration::from_micros(1));
    /// let mut star = Topology::star(2, link)?;
    /// assert_eq!(star.add_host(0, link.loss(0.01))?, 2);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn add_host(&mut self, switch: usize, link: LinkSpec) -> Result<usize, Error> {
        let host = self.hosts();
        ensure!(host < Self::MAX_HOSTS, "a fabric has at most {} hosts", Self::MAX_HOSTS);
        self.add_link(Node::Host(host), switch, link)?;
        self.hosts.push(1);
        Ok(host)
    }

    /// Gives a host one more link. Its NIC spreads packets over its links as a switch does, and forwards nothing.
    ///
    /// ```
    /// use std::time::Duration;
    /// use ferroce_sim::{LinkSpec, Topology};
    ///
    /// let link = LinkSpec::new(100_000_000_000, Duration::from_micros(1));
    /// let mut planes = Topology::star(2, link)?;
    /// let second = planes.add_switch()?;
    /// (0..2).try_for_each(|host| planes.attach(host, second, link))?;
    /// assert_eq!((planes.hosts(), planes.links().len()), (2, 4));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn attach(&mut self, host: usize, switch: usize, link: LinkSpec) -> Result<(), Error> {
        ensure!(host < self.hosts(), "there is no host {host}: the fabric has {}, from 0", self.hosts());
        ensure!(self.hosts[host] < Self::MAX_HOST_LINKS, "a host has at most {} links", Self::MAX_HOST_LINKS);
        self.add_link(Node::Host(host), switch, link)?;
        self.hosts[host] += 1;
        Ok(())
    }

    /// Links two switches, also if they are linked already.
    ///
    /// ```
    /// use std::time::Duration;
    /// use ferroce_sim::{LinkSpec, Node, Topology};
    ///
    /// let link = LinkSpec::new(100_000_000_000, Duration::from_micros(1));
    /// let mut topology = Topology::star(2, link)?;
    /// let spine = topology.add_switch()?;
    /// topology.connect(0, spine, link)?;
    /// assert_eq!(topology.links().last(), Some((Node::Switch(0), Node::Switch(1), link)));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn connect(&mut self, first: usize, second: usize, link: LinkSpec) -> Result<(), Error> {
        ensure!(first != second, "switch {first} cannot be linked to itself");
        self.check_switch(first)?;
        self.add_link(Node::Switch(first), second, link)
    }

    fn add_link(&mut self, from: Node, switch: usize, link: LinkSpec) -> Result<(), Error> {
        self.check_switch(switch)?;
        link.check()?;
        self.links.push(([from, Node::Switch(switch)], link));
        Ok(())
    }

    fn check_switch(&self, switch: usize) -> Result<(), Error> {
        ensure!(switch < self.switches, "there is no switch {switch}: the fabric has {}, from 0", self.switches);
        Ok(())
    }

    /// Replaces the link between two nodes.
    ///
    /// ```
    /// use std::time::Duration;
    /// use ferroce_sim::{LinkSpec, Node, Topology};
    ///
    /// let link = LinkSpec::new(100_000_000_000, Duration::from_micros(1));
    /// let mut star = Topology::star(2, link)?;
    /// star.set_link(Node::Host(1), Node::Switch(0), link.loss(0.01))?;
    /// assert!(star.links().map(|(.., link)| link.loss).eq([0.0, 0.01]));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn set_link(&mut self, first: Node, second: Node, link: LinkSpec) -> Result<(), Error> {
        link.check()?;
        let found = self.links.iter_mut().find(|(ends, _)| *ends == [first, second] || *ends == [second, first]);
        found.ok_or_else(|| no_link(first, second))?.1 = link;
        Ok(())
    }

    /// Every link with its ends, in the order of creation.
    pub fn links(&self) -> impl ExactSizeIterator<Item = (Node, Node, LinkSpec)> {
        self.links.iter().map(|&([first, second], link)| (first, second, link))
    }

    /// How many hosts it has.
    pub fn hosts(&self) -> usize {
        self.hosts.len()
    }

    /// How many switches it has.
    pub fn switches(&self) -> usize {
        self.switches
    }
}

pub(crate) fn no_link(first: Node, second: Node) -> Error {
    Error(format!("there is no link between {first} and {second}"))
}
