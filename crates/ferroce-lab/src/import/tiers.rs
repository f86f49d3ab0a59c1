//! htsim's topology files: a Clos network of two or three tiers, by the radix of each.

use std::collections::BTreeMap;
use std::time::Duration;

use ferroce_sim::{LinkSpec, Node, Topology};

use super::TopologyFile;
use super::lines::{Line, Problem};
use crate::error::{printable, suggest};
use crate::limits;

const HEADER_KEYS: [&str; 4] = ["nodes", "tiers", "podsize", "tier"];
/// Oversubscription follows from the radixes. uet-htsim replaces the queue sizes, as `[switch]` does here.
const TIER_KEYS: [&str; 10] = [
    "downlink_speed_gbps",
    "downlink_latency_ns",
    "switch_latency_ns",
    "radix_down",
    "radix_up",
    "bundle",
    "oversubscribed",
    "queue_down",
    "queue_up",
    "tier",
];

/// The header, or one tier: each key with its value and its line.
struct Section<'a> {
    first: Line<'a>,
    values: BTreeMap<String, (usize, Line<'a>)>,
}

impl Section<'_> {
    fn optional(&self, key: &str) -> Option<usize> {
        self.values.get(key).map(|(value, _)| *value)
    }

    fn required(&self, key: &str) -> Result<usize, Problem> {
        let missing = || self.first.problem(format!("{key} is missing from the section that starts here"));
        let (value, line) = self.values.get(key).ok_or_else(missing)?;
        line.ensure(*value > 0, || format!("{key} cannot be 0")).map(|()| *value)
    }

    fn ensure(&self, key: &str, holds: bool, cause: impl FnOnce() -> String) -> Result<(), Problem> {
        self.values.get(key).map_or(self.first, |(_, line)| *line).ensure(holds, cause)
    }

    /// How often `part` goes into the value of `key`.
    fn divide(&self, key: &str, part: usize, what: &str) -> Result<usize, Problem> {
        let value = self.required(key)?;
        self.ensure(key, value.is_multiple_of(part), || format!("{key} is {value}, no multiple of {what}, {part}"))?;
        Ok(value / part)
    }

    fn bundle(&self) -> Result<usize, Problem> {
        self.optional("bundle").map_or(Ok(1), |_| self.required("bundle"))
    }

    /// The link from this tier down to `below`. Switches take no time here, so each of a switch's links gets half.
    fn downlink(&self, below: Option<&Self>) -> Result<LinkSpec, Problem> {
        let switches = [Some(self), below].into_iter().filter_map(|tier| tier?.optional("switch_latency_ns"));
        let delay = Duration::from_nanos((self.required("downlink_latency_ns")? + switches.sum::<usize>() / 2) as u64);
        self.ensure("downlink_latency_ns", delay <= limits::LINK_DELAY, || "the limit is 1 s".into())?;
        let rate = self.required("downlink_speed_gbps")? as u64 * 1_000_000_000;
        self.ensure("downlink_speed_gbps", limits::RATES.contains(&rate), || "the limit is 10 Tb/s".into())?;
        Ok(LinkSpec::new(rate, delay))
    }

    /// Checks that the tier's switches have one bundle for each of so many below.
    fn serves(&self, count: usize, what: &str) -> Result<(), Problem> {
        let (radix, bundle) = (self.required("radix_down")?, self.bundle()?);
        self.ensure("radix_down", radix == count * bundle, || {
            format!("radix_down is {radix}, but {count} {what} with a bundle of {bundle} each need {}", count * bundle)
        })
    }
}

fn sections<'a>(lines: &[Line<'a>]) -> Result<(Section<'a>, Vec<Section<'a>>), Problem> {
    let (mut header, mut tiers) = (Section { first: lines[0], values: BTreeMap::new() }, BTreeMap::new());
    let (mut section, mut keys) = (&mut header, &HEADER_KEYS[..]);
    for line in lines {
        let word = line.words().next().unwrap_or_default();
        let key = word.to_lowercase();
        line.ensure(keys.contains(&key.as_str()), || {
            format!("unknown key \"{}\"; {}", printable(word), suggest(word, "keys", keys))
        })?;
        let mut words = line.columns(&[word, "NUMBER"])?;
        words.next();
        if key == "tier" {
            let tier = words.integer("a tier", 0..=2)?;
            line.ensure(!tiers.contains_key(&tier), || format!("tier {tier} is described twice"))?;
            (section, keys) =
                (tiers.entry(tier).or_insert(Section { first: *line, values: BTreeMap::new() }), &TIER_KEYS);
        } else {
            let earlier = section.values.insert(key, (words.integer("a whole number", 0..=1 << 30)?, *line));
            line.ensure(earlier.is_none(), || format!("{word} is given twice"))?;
        }
    }
    let count = header.required("tiers")?;
    header.ensure("tiers", (2..=3).contains(&count), || format!("expected 2 or 3 tiers, found {count}"))?;
    header.ensure("tiers", tiers.keys().copied().eq(0..count), || {
        format!("{count} tiers need the sections \"Tier 0\" to \"Tier {}\", and no other", count - 1)
    })?;
    Ok((header, tiers.into_values().collect()))
}

/// Switches are numbered as in htsim, tier after tier.
pub(super) fn read(lines: &[Line]) -> Result<TopologyFile, Problem> {
    let (header, tiers) = sections(lines)?;
    let (edge, middle, top) = (&tiers[0], &tiers[1], tiers.get(2));
    let hosts = header.required("nodes")?;
    header.ensure("nodes", hosts <= limits::HOSTS, || format!("the limit is {} hosts", limits::HOSTS))?;
    edge.ensure("bundle", edge.bundle()? == 1, || "hosts have one link; for more, set topology.planes".into())?;
    let (pods, per_leaf) =
        (header.divide("nodes", header.required("podsize")?, "podsize")?, edge.required("radix_down")?);
    header.ensure("podsize", top.is_some() || pods == 1, || {
        "two tiers are one pod, so podsize must equal nodes".into()
    })?;
    let pod_leaves = header.divide("podsize", per_leaf, "tier 0's radix_down")?;
    let pod_spines = edge.divide("radix_up", middle.bundle()?, "tier 1's bundle")?;
    middle.serves(pod_leaves, "switches of a pod's tier 0")?;
    let (leaves, spines) = (pods * pod_leaves, pods * pod_spines);
    let (cores_each, core_bundle) = match top {
        Some(top) => top
            .serves(pods, "pods")
            .and_then(|()| Ok((middle.divide("radix_up", top.bundle()?, "tier 2's bundle")?, top.bundle()?)))?,
        None => (0, 0),
    };
    let switches = leaves + spines + pod_spines * cores_each;
    header.ensure("nodes", switches <= Topology::MAX_SWITCHES, || {
        format!("the tiers have {switches} switches; the limit is {}", Topology::MAX_SWITCHES)
    })?;
    let count = hosts + leaves * pod_spines * middle.bundle()? + spines * cores_each * core_bundle;
    header.ensure("nodes", count <= limits::LINKS, || {
        format!("the tiers have {count} links; the limit is {}", limits::LINKS)
    })?;

    let link = edge.downlink(None)?;
    let mut links: Vec<_> = (0..hosts).map(|host| (Node::Host(host), Node::Switch(host / per_leaf), link)).collect();
    let mut connect = |lower, upper, link, bundle| {
        links.extend(std::iter::repeat_n((Node::Switch(lower), Node::Switch(upper), link), bundle))
    };
    let (link, bundle) = (middle.downlink(Some(edge))?, middle.bundle()?);
    for leaf in 0..leaves {
        (0..pod_spines).for_each(|up| connect(leaf, leaves + leaf / pod_leaves * pod_spines + up, link, bundle));
    }
    if let Some(top) = top {
        let link = top.downlink(Some(middle))?;
        for spine in 0..spines {
            let core = |up| leaves + spines + spine % pod_spines + up * pod_spines;
            (0..cores_each).for_each(|up| connect(leaves + spine, core(up), link, core_bundle));
        }
    }
    Ok(TopologyFile { links, nodes: Vec::new() })
}
