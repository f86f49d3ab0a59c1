//! `[topology]`, `[link]`, `[trunk]` and `[cable]`.

use std::collections::BTreeMap;
use std::time::Duration;

use ferroce_sim::{Error, LinkSpec, Node, Topology};

use super::context::Context;
use super::field::Field;
use super::names::{ends, find_link, parse_link};
use super::tree::{Result, Value};
use crate::import::Link;
use crate::limits;

const KINDS: [(&str, &[&str]); 7] = [
    ("star", &["hosts"]),
    ("dumbbell", &["left", "right"]),
    ("fat-tree", &["k"]),
    ("ring", &["switches", "hosts_per_switch"]),
    ("leaf-spine", &["leaves", "spines", "hosts_per_leaf"]),
    ("graph", &["links"]),
    ("file", &["path"]),
];

/// The topology, and the node of each number if it is from a file of HPCC's simulator.
pub(super) fn read(
    table: &Field,
    [link, trunk, cables]: [&Field; 3],
    context: &Context,
) -> Result<(Topology, Vec<Node>)> {
    let (plane, nodes) = match table.kind(&["kind", "planes"], &KINDS)? {
        "file" => from_file(&table.peek("path"), link, trunk, context)?,
        kind => (of_kind(table, kind, link, trunk)?, Vec::new()),
    };
    Ok((change_cables(cables, add_planes(&table.peek("planes"), plane)?)?, nodes))
}

/// What `[link]` and `[trunk]` give replaces the file's.
fn from_file(key: &Field, link: &Field, trunk: &Field, context: &Context) -> Result<(Topology, Vec<Node>)> {
    let file = context.files.topology(&context.path(key)?).map_err(|problem| key.fault(problem))?;
    let (mut links, mut last) = (file.links.clone(), None);
    for (first, _, spec) in &mut links {
        // Most links are like the one before.
        let before = (matches!(first, Node::Switch(_)), *spec);
        *spec = match last {
            Some((known, changed)) if known == before => changed,
            _ if before.0 => read_link(trunk, read_link(link, *spec)?)?,
            _ => read_link(link, *spec)?,
        };
        last = Some((before, *spec));
    }
    Ok((of_any_links(links).map_err(|problem| key.fault(problem))?, file.nodes.clone()))
}

fn of_kind(table: &Field, kind: &str, link: &Field, trunk: &Field) -> Result<Topology> {
    let link = read_link(link, LinkSpec::new(100_000_000_000, Duration::from_micros(1)))?;
    trunk.ensure(kind != "star" || !trunk.is_given(), || "a star has no links between switches".into())?;
    let trunk = read_link(trunk, link)?;
    let count = |key: &str, range| table.peek(key).count(range)?.required();
    let built = match kind {
        "star" => Topology::star(count("hosts", 2..=limits::HOSTS)?, link),
        "dumbbell" => {
            let left = count("left", 1..=limits::HOSTS - 1)?;
            Topology::dumbbell(left, count("right", 1..=limits::HOSTS - left)?, link, trunk)
        }
        "fat-tree" => {
            let what = format!("an even number of ports from 2 to {}", limits::FAT_TREE_K);
            let fits = |k: &usize| k.is_multiple_of(2) && (2..=limits::FAT_TREE_K).contains(k);
            Topology::fat_tree(table.peek("k").read(&what, |k| k.parse().ok().filter(fits))?.required()?, link, trunk)
        }
        "ring" => {
            let switches = count("switches", 3..=limits::RING_SWITCHES)?;
            ring(switches, table.peek("hosts_per_switch").count(1..=limits::HOSTS / switches)?.or(1), link, trunk)
        }
        "leaf-spine" => {
            let (leaves, spines) =
                (count("leaves", 2..=limits::TIER_SWITCHES)?, count("spines", 1..=limits::TIER_SWITCHES)?);
            Topology::leaf_spine(leaves, spines, count("hosts_per_leaf", 1..=limits::HOSTS / leaves)?, link, trunk)
        }
        _ => Ok(graph(&table.peek("links"), link, trunk)?),
    };
    built.map_err(|error| table.fault(error.to_string()))
}

fn ring(switches: usize, hosts: usize, link: LinkSpec, trunk: LinkSpec) -> Result<Topology, Error> {
    let mut ring = Topology::new();
    for _ in 0..switches {
        let switch = ring.add_switch()?;
        (0..hosts).try_for_each(|_| ring.add_host(switch, link).map(drop))?;
    }
    (0..switches).try_for_each(|switch| ring.connect(switch, (switch + 1) % switches, trunk))?;
    Ok(ring)
}

fn graph(key: &Field, link: LinkSpec, trunk: LinkSpec) -> Result<Topology> {
    let mut links = Vec::new();
    for item in key.items() {
        let what = format!("a link such as \"h0-s0\" or \"s0-s1\", with hosts up to h{}", limits::HOSTS - 1);
        let parse = |name: &str| parse_link(name, limits::HOSTS, Topology::MAX_SWITCHES);
        let [one, other] = item.read(&what, parse)?.required()?;
        let (first, second) = (one.min(other), one.max(other));
        item.ensure(first != second, || format!("{first} cannot be linked to itself"))?;
        item.ensure(matches!(second, Node::Switch(_)), || format!("{first} and {second} need a switch between them"))?;
        links.push((first, second, if matches!(first, Node::Host(_)) { link } else { trunk }));
    }
    if links.is_empty() {
        return Err(key.expected("a list of links, such as [\"h0-s0\", \"h1-s0\"]"));
    }
    of_any_links(links).map_err(|problem| key.fault(problem))
}

/// The topology with these links, in whatever order they come, if traffic can run on it.
fn of_any_links(mut links: Vec<Link>) -> Result<Topology, String> {
    links.sort_by_key(|&(first, ..)| first);
    let topology = of_links(links)?;
    if topology.hosts() < 2 {
        return Err("a fabric needs two hosts or more".into());
    }
    topology.check().map_err(|error| error.to_string())?;
    Ok(topology)
}

/// The hosts' first links must come in the hosts' order.
fn of_links(links: impl IntoIterator<Item = Link>) -> Result<Topology, String> {
    let mut topology = Topology::new();
    for (first, second, link) in links {
        let Node::Switch(switch) = second else { unreachable!("a host is the first end of its link") };
        let last = if let Node::Switch(other) = first { other.max(switch) } else { switch };
        (topology.switches()..=last)
            .try_for_each(|_| topology.add_switch().map(drop))
            .map_err(|error| error.to_string())?;
        let added = match first {
            Node::Switch(other) => topology.connect(other, switch, link),
            Node::Host(host) if host < topology.hosts() => topology.attach(host, switch, link),
            Node::Host(host) if host == topology.hosts() => topology.add_host(switch, link).map(drop),
            Node::Host(_) => {
                return Err(format!("h{} has no link; hosts count from h0 without a gap", topology.hosts()));
            }
        };
        added.map_err(|error| format!("{first}-{second}: {error}"))?;
    }
    Ok(topology)
}

/// Copies of all switches and links, side by side under the same hosts.
fn add_planes(key: &Field, plane: Topology) -> Result<Topology> {
    let planes = key.count(1..=Topology::MAX_HOST_LINKS)?.or(1);
    let (links, limit) = (planes * plane.links().len(), limits::LINKS);
    key.ensure(links <= limit, || format!("the fabric would have {links} links; the limit is {limit}"))?;
    if planes == 1 {
        return Ok(plane);
    }
    let moved = |node, index: usize| match node {
        Node::Switch(switch) => Node::Switch(index * plane.switches() + switch),
        host => host,
    };
    let copy =
        |index| plane.links().map(move |(first, second, link)| (moved(first, index), moved(second, index), link));
    of_links((0..planes).flat_map(copy)).map_err(|problem| key.fault(problem))
}

fn read_link(table: &Field, mut link: LinkSpec) -> Result<LinkSpec> {
    let [rate, delay, loss] = table.table(["rate", "delay", "loss"])?;
    rate.rate()?.set(&mut link.rate);
    delay.time_in(Duration::ZERO..=limits::LINK_DELAY)?.set(&mut link.delay);
    loss.fraction()?.set(&mut link.loss);
    Ok(link)
}

/// Builds the topology anew, since looking up each cable among all links, in every run, could take minutes.
fn change_cables(cables: &Field, old: Topology) -> Result<Topology> {
    let entries = match cables.value() {
        None => return Ok(old),
        Some(Value::Table(entries)) => entries,
        Some(_) => return Err(cables.expected("tables named after links, such as [cable.h0-s0]")),
    };
    cables.ensure(entries.len() <= limits::CABLES, || format!("the limit is {} cables", limits::CABLES))?;
    let mut changes = BTreeMap::new();
    for (name, _) in entries {
        let cable = cables.peek(name);
        let [one, other] = ends(name, &old).map_err(|problem| cable.fault(problem))?;
        let earlier = changes.insert([one.min(other), one.max(other)], (name, cable.clone()));
        cable.ensure(earlier.is_none(), || "an earlier cable is the same link".into())?;
    }
    let (mut links, mut unused) = (Vec::new(), changes.clone());
    for (first, second, link) in old.links() {
        let ends = [first.min(second), first.max(second)];
        links.push((first, second, changes.get(&ends).map_or(Ok(link), |(_, cable)| read_link(cable, link))?));
        unused.remove(&ends);
    }
    unused
        .into_values()
        .try_for_each(|(name, cable)| find_link(name, &old).map(drop).map_err(|why| cable.fault(why)))?;
    of_links(links).map_err(|problem| cables.fault(problem))
}
