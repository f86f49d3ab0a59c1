//! Shortest paths, and the choice among equal ones. Hosts forward nothing.

use std::collections::VecDeque;

use arrayvec::ArrayVec;
use rustc_hash::FxHashMap;

use super::frame::FlowKey;
use crate::rng::{Rng, Stream, mix};
use crate::{Node, Topology};

/// In place of a port, where no path leads to the destination.
pub(super) const NO_ROUTE: u32 = u32::MAX;
/// In place of a host's switch, if it has several links.
const SEVERAL: u32 = u32::MAX;

/// Where a host is plugged in.
#[derive(Clone, Copy)]
struct Attachment {
    switch: u32,
    /// Hosts that are on the same switches form a rack, and share their routes.
    rack: u32,
    /// The port that leads to the host, on its first link.
    downlink: u32,
}

/// The links in use of a host that has several, in the order of their switches.
#[derive(Clone, Default)]
struct Bond {
    switches: Vec<u32>,
    downlinks: Vec<u32>,
}

/// Equally good ports: a run of `Routes::choices`.
#[derive(Clone, Copy)]
struct Group {
    first: u32,
    count: u32,
    /// In links, to the rack's nearest switch.
    distance: u32,
}

pub(super) struct Routes {
    attachments: Vec<Attachment>,
    bonds: Vec<Bond>,
    /// For each switch and each rack, which of the `groups` leads there. Few differ, which keeps the table small.
    table: Vec<u32>,
    groups: Vec<Group>,
    choices: Vec<u32>,
    racks: usize,
    /// Without these, every tier would split the flows the same way, and most paths would stay empty.
    salts: Vec<u64>,
}

impl Routes {
    /// Routes around the links that have `failed`. A host with no other link keeps those that it has.
    pub(super) fn new(topology: &Topology, failed: &[bool], seed: u64) -> Self {
        let switches = topology.switches;
        let (mut neighbours, mut of_hosts) = (vec![Vec::new(); switches], vec![Vec::new(); topology.hosts()]);
        for (link, (ends, _)) in topology.links.iter().enumerate() {
            let port = 2 * link as u32;
            match *ends {
                [Node::Host(host), Node::Switch(switch)] => of_hosts[host].push((switch as u32, port + 1)),
                [Node::Switch(first), Node::Switch(second)] if !failed[link] => {
                    neighbours[first].push((port, second));
                    neighbours[second].push((port + 1, first));
                }
                _ => {}
            }
        }

        let (mut attachments, mut bonds) = (Vec::new(), vec![Bond::default(); of_hosts.len()]);
        let (mut racks, mut rack_of) = (Vec::new(), FxHashMap::default());
        for (mut links, bond) in of_hosts.into_iter().zip(&mut bonds) {
            let ((switch, downlink), several) = (links[0], links.len() > 1);
            let works = |link: &(u32, u32)| !failed[link.1 as usize / 2];
            if links.iter().any(works) {
                links.retain(works);
            }
            links.sort_unstable();
            let (on, downlinks): (Vec<_>, _) = links.into_iter().unzip();
            let rack = *rack_of.entry(on.clone()).or_insert_with(|| {
                racks.push(on.clone());
                racks.len() as u32 - 1
            });
            attachments.push(Attachment { switch: if several { SEVERAL } else { switch }, rack, downlink });
            if several {
                *bond = Bond { switches: on, downlinks };
            }
        }

        let (mut table, mut choices) = (vec![0; switches * racks.len()], Vec::new());
        let (mut known, mut groups, mut key) = (FxHashMap::<Vec<u32>, _>::default(), Vec::new(), Vec::new());
        for (rack, goals) in racks.iter().enumerate() {
            let distances = distances(&neighbours, goals);
            for (switch, &distance) in distances.iter().enumerate() {
                key.clear();
                key.push(distance);
                key.extend(neighbours[switch].iter().filter(|way| distances[way.1] < distance).map(|way| way.0));
                table[switch * racks.len() + rack] = known.get(&key).copied().unwrap_or_else(|| {
                    groups.push(Group { first: choices.len() as u32, count: key.len() as u32 - 1, distance });
                    choices.extend_from_slice(&key[1..]);
                    known.insert(key.clone(), groups.len() as u32 - 1);
                    groups.len() as u32 - 1
                });
            }
        }
        let salts = (0..switches).map(|switch| Rng::new(seed, Stream::Switch, switch).draw()).collect();
        Self { attachments, bonds, table, groups, choices, racks: racks.len(), salts }
    }

    pub(super) fn hosts(&self) -> usize {
        self.attachments.len()
    }

    /// The port of a host's first link.
    #[inline]
    pub(super) fn host_port(&self, host: usize) -> usize {
        self.attachments[host].downlink as usize ^ 1
    }

    #[inline]
    pub(super) fn has_several_links(&self, host: usize) -> bool {
        self.attachments[host].switch == SEVERAL
    }

    /// The ports that a host with several links has in use.
    pub(super) fn bond(&self, host: usize) -> impl Iterator<Item = usize> {
        self.bonds[host].downlinks.iter().map(|&downlink| downlink as usize ^ 1)
    }

    /// Those of them that are nearest to `destination`.
    pub(super) fn first_hops(&self, host: usize, destination: u16) -> ArrayVec<u32, { Topology::MAX_HOST_LINKS }> {
        let (bond, rack) = (&self.bonds[host], self.attachments[destination as usize].rack);
        let distance = |&switch: &u32| self.group(switch as usize, rack).distance;
        let nearest = bond.switches.iter().map(distance).min();
        let links = bond.switches.iter().zip(&bond.downlinks);
        links.filter(|link| Some(distance(link.0)) == nearest).map(|link| link.1 ^ 1).collect()
    }

    #[inline(always)]
    fn group(&self, switch: usize, rack: u32) -> Group {
        self.groups[self.table[switch * self.racks + rack as usize] as usize]
    }

    /// The ports of a switch that are on a shortest path to `destination`.
    #[inline(always)]
    pub(super) fn next_hops(&self, switch: usize, destination: u16) -> &[u32] {
        let attachment = &self.attachments[destination as usize];
        if attachment.switch as usize == switch {
            return std::slice::from_ref(&attachment.downlink);
        }
        let Group { first, count, distance } = self.group(switch, attachment.rack);
        if distance == 0 {
            let Bond { switches, downlinks } = &self.bonds[destination as usize];
            let place = |switch| switches.partition_point(|&other| (other as usize) < switch);
            return &downlinks[place(switch)..place(switch + 1)];
        }
        &self.choices[first as usize..][..count as usize]
    }

    /// The port by which ECMP sends a flow out of a switch, or [`NO_ROUTE`].
    #[inline(always)]
    pub(super) fn next(&self, switch: usize, flow: FlowKey) -> u32 {
        by_hash(self.next_hops(switch, flow.destination), flow, self.salts[switch])
    }

    /// The port by which a flow leaves its host.
    pub(super) fn first(&self, flow: FlowKey) -> usize {
        match flow.source.into() {
            host if self.has_several_links(host) => by_hash(&self.first_hops(host, flow.destination), flow, 0) as usize,
            host => self.host_port(host),
        }
    }
}

#[inline(always)]
fn by_hash(ports: &[u32], flow: FlowKey, salt: u64) -> u32 {
    let key = u64::from(flow.source) << 40 | u64::from(flow.destination) << 16 | u64::from(flow.entropy);
    let choice = ((mix(key ^ salt) >> 32) * ports.len() as u64) >> 32;
    ports.get(choice as usize).copied().unwrap_or(NO_ROUTE)
}

fn distances(neighbours: &[Vec<(u32, usize)>], goals: &[u32]) -> Vec<u32> {
    let mut distances = vec![u32::MAX; neighbours.len()];
    let mut frontier: VecDeque<_> = goals.iter().map(|&goal| goal as usize).collect();
    frontier.iter().for_each(|&goal| distances[goal] = 0);
    while let Some(switch) = frontier.pop_front() {
        for &(_, next) in &neighbours[switch] {
            if distances[next] == u32::MAX {
                distances[next] = distances[switch] + 1;
                frontier.push_back(next);
            }
        }
    }
    distances
}
