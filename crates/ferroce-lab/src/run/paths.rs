//! Which links get a trace of their load: the parallel ways out of one node.

use ferroce_sim::{LinkEvent, Network, Node, PortId};

use super::traffic::TRACED;

/// The links between which traffic can choose, at the node where that is worth watching: beside the first event, or
/// else on the way from `sender`. Nothing if there is no choice there.
pub(super) fn choose(network: &Network, events: &[LinkEvent], sender: usize) -> Vec<PortId> {
    let ways = |node: Node| {
        let onward = |&port: &PortId| matches!(network.ends(port), (from, Node::Switch(_)) if from == node);
        network.ports().filter(onward).collect::<Vec<_>>()
    };
    let neighbours = |node: Node| ways(node).into_iter().map(|port| network.ends(port).1);
    // Hosts and lower tiers have the lower numbers, and theirs is the choice.
    let of_events = events.iter().take(1).filter_map(|event| match event.peer {
        Some(peer) if event.one_way => Some((event.node, Some(peer))),
        Some(peer) => Some((event.node.min(peer), Some(event.node.max(peer)))),
        None => Some((neighbours(event.node).min()?, Some(event.node))),
    });
    let of_sender = [Node::Host(sender)].into_iter().chain(neighbours(Node::Host(sender))).map(|node| (node, None));
    let found =
        of_events.chain(of_sender).map(|(node, wanted)| (ways(node), wanted)).find(|(ports, _)| ports.len() > 1);
    let Some((mut ports, wanted)) = found else { return Vec::new() };
    // The event's own link is kept, and then those that lead to the highest tier.
    ports.sort_by_key(|&port| (Some(network.ends(port).1) != wanted, network.ends(port).1 < network.ends(port).0));
    ports.truncate(TRACED);
    ports.sort();
    ports
}
