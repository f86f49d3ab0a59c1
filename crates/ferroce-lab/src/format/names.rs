//! The names of hosts, switches and links: `h0`, `s0` and `h0-s0`.

use ferroce_sim::{Node, Topology};

use crate::error::printable;

/// One of so many hosts and switches.
pub(super) fn parse_node(name: &str, hosts: usize, switches: usize) -> Option<Node> {
    match name.trim().to_lowercase().split_at_checked(1)? {
        ("h", host) => host.parse().ok().filter(|&host| host < hosts).map(Node::Host),
        ("s", switch) => switch.parse().ok().filter(|&switch| switch < switches).map(Node::Switch),
        _ => None,
    }
}

pub(super) fn parse_link(name: &str, hosts: usize, switches: usize) -> Option<[Node; 2]> {
    let (one, other) = name.split_once('-')?;
    Some([parse_node(one, hosts, switches)?, parse_node(other, hosts, switches)?])
}

/// The two nodes in a link's name, in the name's order, or what is wrong with the name.
pub(super) fn ends(name: &str, topology: &Topology) -> Result<[Node; 2], String> {
    parse_link(name, topology.hosts(), topology.switches()).ok_or_else(|| {
        let (name, hosts, switches) = (printable(name), topology.hosts() - 1, topology.switches() - 1);
        format!("\"{name}\" is no link; join two of h0 to h{hosts} and s0 to s{switches}, as in \"h0-s0\"")
    })
}

/// The same, if a link joins them.
pub(super) fn linked_ends(name: &str, topology: &Topology) -> Result<[Node; 2], String> {
    let [one, other] = ends(name, topology)?;
    let both_ways = topology.links().flat_map(|(first, second, _)| [(first, second), (second, first)]);
    let neighbours: Vec<_> = both_ways.filter(|(near, _)| *near == one).map(|(_, far)| far).collect();
    if neighbours.contains(&other) {
        return Ok([one, other]);
    }
    let names: Vec<_> = neighbours.iter().map(Node::to_string).collect();
    Err(format!("{one} has no link to {other}; it is linked to {}", printable(&names.join(", "))))
}

/// The same, in an order that does not depend on the name's.
pub(crate) fn find_link(name: &str, topology: &Topology) -> Result<[Node; 2], String> {
    linked_ends(name, topology).map(|[one, other]| [one.min(other), one.max(other)])
}
