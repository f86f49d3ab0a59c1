//! What the host's firewall would do with a RoCE v2 packet, worked out from its rules.

mod iptables;
mod nft;

use std::collections::{BTreeMap, HashMap};

use super::tree::Tree;
use super::{ask, kernel};
use crate::facts::{ANY_INTERFACE, Facts, Firewall};

const ROCE_PORT: u16 = 4791;
/// A port that no rule is likely to name, to tell "TCP 4791 is opened" from "all TCP is open".
const OTHER_PORT: u16 = 47_913;

/// The first packet of a flow, as far as it is known.
#[derive(Clone, Copy)]
struct Packet<'a> {
    protocol: &'static str,
    port: u16,
    interface: &'a str,
    inbound: bool,
    ipv6: bool,
    /// Whether connection tracking sees it.
    tracked: bool,
}

impl Packet<'_> {
    fn state(&self) -> &'static str {
        if self.tracked { "new" } else { "untracked" }
    }
}

enum Action {
    /// Hides the packet from connection tracking, and goes on.
    Untrack,
    Accept,
    Drop,
    Return,
    Jump(String),
    Goto(String),
}

/// A rule as it bears on one packet. One that cannot match is left out.
struct Rule {
    /// Whether it matches for sure, and not just for some source, rate or mark.
    certain: bool,
    action: Action,
}

#[derive(Default)]
struct Chain {
    /// Whether the packet enters this chain by itself and, if so, whether its policy is to accept.
    policy: Option<bool>,
    /// Whether it comes before connection tracking.
    raw: bool,
    rules: Vec<Rule>,
}

/// Chains by their table and name.
type Chains = HashMap<String, Chain>;

/// What a chain may do with a packet.
#[derive(Clone, Copy, Default)]
struct Outcomes {
    accepted: bool,
    dropped: bool,
    returned: bool,
    untracked: bool,
}

#[derive(Default)]
struct Ruleset {
    nft: Vec<serde_json::Value>,
    outline: nft::Outline,
    /// The output of iptables-save and ip6tables-save.
    iptables: [String; 2],
}

/// The verdict for each interface of a port, and for any other. It is empty if the rules cannot be read.
pub(super) fn read(tree: &Tree, facts: &Facts) -> BTreeMap<String, Firewall> {
    let Some(ruleset) = ruleset(tree, facts.kernel.as_deref()) else { return BTreeMap::new() };
    let ports = facts.ports().filter_map(|(_, port)| {
        let gid = port.best_gid()?.1;
        Some((gid.interface.as_deref()?, gid.ip().is_ipv6()))
    });
    ports.chain([(ANY_INTERFACE, false)]).map(|(name, ipv6)| (name.to_owned(), ruleset.judge(name, ipv6))).collect()
}

/// The verdict for one of this host's interfaces.
pub(crate) fn on_interface(kernel: Option<&str>, interface: &str, ipv6: bool) -> Option<Firewall> {
    Some(ruleset(&Tree::live(), kernel)?.judge(interface, ipv6))
}

fn ruleset(tree: &Tree, release: Option<&str>) -> Option<Ruleset> {
    let mut ruleset = Ruleset::default();
    // Asking would load the module, and without it there are no rules to ask for.
    let unloaded = !tree.exists("sys/module/nf_tables")
        && release.is_some_and(|release| kernel::is_loadable(tree, release, "nf_tables"));
    if !unloaded {
        ruleset.nft = nft::parse(&ask("nft", &["-j", "list", "ruleset"])?)?;
        ruleset.outline = nft::Outline::parse(&ask("nft", &["-t", "list", "ruleset"])?);
    }
    for (text, tool, tables) in [(0, "iptables", "ip_tables_names"), (1, "ip6tables", "ip6_tables_names")] {
        let tables = format!("proc/net/{tables}");
        if tree.exists(&tables) && !tree.bytes(&tables)?.is_empty() {
            ruleset.iptables[text] =
                ask(&format!("{tool}-legacy-save"), &[]).or_else(|| ask(&format!("{tool}-save"), &[]))?;
        }
        // nft cannot show the inside of the matches that iptables-nft makes.
        if nft::has_iptables_rules(&ruleset.nft, text == 1) {
            ruleset.iptables[text] += &ask(&format!("{tool}-nft-save"), &[])?;
        }
    }
    Some(ruleset)
}

impl Ruleset {
    fn judge(&self, interface: &str, ipv6: bool) -> Firewall {
        let packet = Packet { protocol: "udp", port: ROCE_PORT, interface, inbound: true, ipv6, tracked: true };
        let tcp = |port| self.passes(Packet { protocol: "tcp", port, ..packet });
        match (self.passes(packet), self.passes(Packet { inbound: false, ..packet })) {
            (Some(false), _) if tcp(ROCE_PORT) != Some(false) && tcp(OTHER_PORT) == Some(false) => Firewall::TcpOnly,
            (Some(false), _) | (_, Some(false)) => Firewall::Blocked,
            (Some(true), Some(true)) => Firewall::Open,
            _ => Firewall::Depends,
        }
    }

    /// Whether `packet` gets through every chain that it enters; `None` if that depends on what is not known.
    fn passes(&self, packet: Packet<'_>) -> Option<bool> {
        let (chains, mut walked) = (self.chains(packet), HashMap::new());
        let raw = chains.iter().filter(|(_, chain)| chain.raw && chain.policy.is_some());
        let tracked = all(raw.map(|(name, _)| {
            let outcomes = walk(&chains, name, Until::Untracked, &mut walked);
            if outcomes.untracked { (!outcomes.accepted && !outcomes.returned).then_some(false) } else { Some(true) }
        }));
        let passes = |tracked| self.passes_as(Packet { tracked, ..packet });
        tracked.map_or_else(|| passes(true).filter(|passed| passes(false) == Some(*passed)), passes)
    }

    fn chains(&self, packet: Packet<'_>) -> Chains {
        let mut chains = nft::chains(&self.nft, &self.outline, packet);
        chains.extend(iptables::chains(&self.iptables[usize::from(packet.ipv6)], packet));
        chains
    }

    fn passes_as(&self, packet: Packet<'_>) -> Option<bool> {
        let chains = self.chains(packet);
        let mut walked = HashMap::new();
        all(chains.iter().filter_map(|(name, chain)| {
            let accepts = chain.policy?;
            let outcomes = walk(&chains, name, Until::Verdict, &mut walked);
            let (accepted, dropped) =
                (outcomes.accepted || outcomes.returned && accepts, outcomes.dropped || outcomes.returned && !accepts);
            Some((accepted != dropped).then_some(accepted))
        }))
    }
}

/// "And", where `None` is "perhaps".
fn all(conditions: impl IntoIterator<Item = Option<bool>>) -> Option<bool> {
    let mut result = Some(true);
    for condition in conditions {
        match condition {
            Some(false) => return Some(false),
            None => result = None,
            Some(true) => {}
        }
    }
    result
}

/// Where a walk through the rules ends.
#[derive(Clone, Copy, PartialEq)]
enum Until {
    Verdict,
    Untracked,
}

fn walk<'a>(chains: &'a Chains, name: &'a str, until: Until, walked: &mut HashMap<&'a str, Outcomes>) -> Outcomes {
    let nothing = Outcomes::default();
    if let Some(outcomes) = walked.get(name) {
        return *outcomes;
    }
    walked.insert(name, Outcomes { returned: true, ..nothing });
    let (mut outcomes, mut reaches_end) = (nothing, true);
    for rule in chains.get(name).iter().flat_map(|chain| &chain.rules) {
        let (outcome, goes_on) = match &rule.action {
            Action::Untrack if until == Until::Verdict => continue,
            Action::Untrack => (Outcomes { untracked: true, ..nothing }, false),
            Action::Accept => (Outcomes { accepted: true, ..nothing }, false),
            Action::Drop => (Outcomes { dropped: true, ..nothing }, false),
            Action::Return => (Outcomes { returned: true, ..nothing }, false),
            Action::Goto(target) => (walk(chains, target, until, walked), false),
            Action::Jump(target) => {
                let inner = walk(chains, target, until, walked);
                (Outcomes { returned: false, ..inner }, inner.returned)
            }
        };
        outcomes.accepted |= outcome.accepted;
        outcomes.dropped |= outcome.dropped;
        outcomes.returned |= outcome.returned;
        outcomes.untracked |= outcome.untracked;
        if rule.certain && !goes_on {
            reaches_end = false;
            break;
        }
    }
    outcomes.returned |= reaches_end;
    walked.insert(name, outcomes);
    outcomes
}

#[cfg(test)]
mod kernel_tests;
#[cfg(test)]
mod tests;
