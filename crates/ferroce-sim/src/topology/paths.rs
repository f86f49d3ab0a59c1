//! What follows from a topology as a whole: who reaches whom, and how fast.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::{Node, Topology};
use crate::Error;
use crate::error::ensure;

impl Topology {
    /// Whether it has hosts, and each can reach every other. A fabric is built only from one that passes.
    ///
    /// ```
    /// use std::time::Duration;
    /// use ferroce_sim::{LinkSpec, Topology};
    ///
    /// let link = LinkSpec::new(100_000_000_000, Duration::from_micros(1));
    /// let mut islands = Topology::star(2, link)?;
    /// let apart = islands.add_switch()?;
    /// islands.add_host(apart, link)?;
    /// assert!(islands.check().is_err());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn check(&self) -> Result<(), Error> {
        ensure!(self.hosts() > 0, "a fabric needs at least one host");
        // Switches that reach each other get one root.
        let mut parents: Vec<_> = (0..self.switches).collect();
        let root = |parents: &mut [usize], mut switch: usize| {
            while parents[switch] != switch {
                parents[switch] = parents[parents[switch]];
                switch = parents[switch];
            }
            switch
        };
        for (ends, _) in &self.links {
            if let [Node::Switch(first), Node::Switch(second)] = *ends {
                let [first, second] = [first, second].map(|switch| root(&mut parents, switch));
                parents[first] = second;
            }
        }
        let mut roots = vec![Vec::new(); self.hosts()];
        for (ends, _) in &self.links {
            if let [Node::Host(host), Node::Switch(switch)] = *ends {
                roots[host].push(root(&mut parents, switch));
            }
        }
        let mut seen = BTreeMap::<&[usize], usize>::new();
        for (host, own) in roots.iter().enumerate() {
            if !seen.contains_key(&own[..]) {
                if let Some((_, other)) = seen.iter().find(|(theirs, _)| !theirs.iter().any(|root| own.contains(root)))
                {
                    return Err(Error(format!("no path leads from h{other} to h{host}")));
                }
                seen.insert(own, host);
            }
        }
        Ok(())
    }

    /// The sum of the rates of each host's links.
    pub fn host_rates(&self) -> Vec<u64> {
        let mut rates = vec![0; self.hosts()];
        for (ends, link) in &self.links {
            if let Node::Host(host) = ends[0] {
                rates[host] += link.rate;
            }
        }
        rates
    }

    /// The rate of the fastest link that any host has.
    pub fn host_link_rate(&self) -> u64 {
        let of_hosts = self.links.iter().filter(|(ends, _)| matches!(ends[0], Node::Host(_)));
        of_hosts.map(|(_, link)| link.rate).max().unwrap_or(0)
    }

    /// The round trip between the hosts that are most links apart, of a frame of so many bytes and its ACK, with no
    /// queue and each link at [`host_link_rate`](Self::host_link_rate). In a graph without symmetry it is an estimate.
    ///
    /// ```
    /// use std::time::Duration;
    /// use ferroce_sim::{LinkSpec, Topology};
    ///
    /// let link = LinkSpec::new(100_000_000_000, Duration::from_micros(1));
    /// assert_eq!(Topology::fat_tree(4, link, link)?.base_rtt(4150).as_nanos(), 14_022);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn base_rtt(&self, frame: u64) -> Duration {
        const ACK: u64 = 64;
        let (links, delay) = self.farthest_from(self.farthest_from(0).0).1;
        2 * delay + Duration::from_nanos(links * (frame + ACK) * 8_000_000_000 / self.host_link_rate().max(1))
    }

    /// The most by which the hosts of one switch can exceed its links to other switches, and at least 1.
    pub(crate) fn oversubscription(&self) -> f64 {
        let mut rates = vec![(0, 0); self.switches];
        for (ends, link) in &self.links {
            match *ends {
                [Node::Switch(first), Node::Switch(second)] => {
                    [first, second].into_iter().for_each(|switch| rates[switch].1 += link.rate);
                }
                [Node::Host(_), Node::Switch(switch)] => rates[switch].0 += link.rate,
                _ => {}
            }
        }
        let ratios = rates.iter().filter(|(_, up)| *up > 0).map(|&(down, up)| down as f64 / up as f64);
        ratios.fold(1.0, f64::max)
    }

    /// The host that is farthest from this one, with the links and the delay between them.
    fn farthest_from(&self, host: usize) -> (usize, (u64, Duration)) {
        let (mut neighbours, mut frontier) = (vec![Vec::new(); self.switches], VecDeque::new());
        for (ends, link) in &self.links {
            match *ends {
                [Node::Switch(first), Node::Switch(second)] => {
                    neighbours[first].push((second, link.delay));
                    neighbours[second].push((first, link.delay));
                }
                [own, Node::Switch(switch)] if own == Node::Host(host) => frontier.push_back((switch, (1, link.delay))),
                _ => {}
            }
        }
        let mut ways = vec![None; self.switches];
        while let Some((switch, (links, delay))) = frontier.pop_front() {
            if ways[switch].is_none() {
                ways[switch] = Some((links, delay));
                frontier.extend(neighbours[switch].iter().map(|&(next, more)| (next, (links + 1, delay + more))));
            }
        }
        let mut nearest: Vec<Option<(u64, Duration)>> = vec![None; self.hosts()];
        for (ends, link) in &self.links {
            if let [Node::Host(other), Node::Switch(switch)] = *ends
                && let Some((links, delay)) = ways[switch].filter(|_| other != host)
            {
                nearest[other] = nearest[other].into_iter().chain([(links + 1, delay + link.delay)]).min();
            }
        }
        let reached = nearest.into_iter().enumerate().filter_map(|(other, way)| Some((other, way?)));
        reached.max_by_key(|(_, way)| *way).unwrap_or_default()
    }
}
