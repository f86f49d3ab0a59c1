//! The topology and flow files of HPCC's simulator. As there, whatever follows the counted lines is a comment.

use std::time::Duration;

use ferroce_sim::{LinkSpec, Node, Topology};

use super::TopologyFile;
use super::lines::{Line, Problem, number};
use crate::limits;
use crate::workload::{FlowList, ListedFlow, Start};

const MOST_NODES: usize = limits::HOSTS + Topology::MAX_SWITCHES;

/// The first `count` of `lines`, as `header` announces them.
fn counted<'a>(header: &Line, lines: &'a [Line<'a>], count: usize, what: &str) -> Result<&'a [Line<'a>], Problem> {
    lines
        .get(..count)
        .ok_or_else(|| header.problem(format!("this announces {count} {what}, but the file has {}", lines.len())))
}

pub(super) fn topology(lines: &[Line]) -> Result<TopologyFile, Problem> {
    let header = &lines[0];
    let mut counts = header.columns(&["NODES", "SWITCHES", "LINKS"])?;
    let count = counts.integer("a number of nodes", 3..=MOST_NODES)?;
    let switches = counts.integer("a number of switches", 1..=Topology::MAX_SWITCHES.min(count - 2))?;
    let links = counts.integer("a number of links", 2..=limits::LINKS)?;
    header.ensure(count - switches <= limits::HOSTS, || format!("the limit is {} hosts", limits::HOSTS))?;

    // The switches' numbers may take several lines.
    let (mut is_switch, mut listed, mut rest) = (vec![false; count], 0, &lines[1..]);
    while listed < switches {
        let (line, after) =
            rest.split_first().ok_or_else(|| header.problem("no line with the switches' numbers follows"))?;
        let (mut words, on_line) = (line.words(), line.words().count());
        (listed, rest) = (listed + on_line, after);
        line.ensure(listed <= switches, || {
            format!("expected the numbers of {switches} switches, as line {} says", header.number)
        })?;
        for _ in 0..on_line {
            let switch = words.integer("a switch's number", 0..=count - 1)?;
            line.ensure(!std::mem::replace(&mut is_switch[switch], true), || {
                format!("switch {switch} is listed twice")
            })?;
        }
    }
    let (mut hosts, mut switches) = ((0..).map(Node::Host), (0..).map(Node::Switch));
    let nodes: Vec<_> = is_switch.iter().filter_map(|&is| if is { switches.next() } else { hosts.next() }).collect();

    let mut linked = is_switch;
    let link = |line: &Line| {
        let mut words = line.columns(&["NODE", "NODE", "RATE", "DELAY", "LOSS"])?;
        let (one, other) = (words.integer("a node", 0..=count - 1)?, words.integer("a node", 0..=count - 1)?);
        let (first, second) = (nodes[one].min(nodes[other]), nodes[one].max(nodes[other]));
        line.ensure(one != other, || format!("node {one} cannot be linked to itself"))?;
        line.ensure(matches!(second, Node::Switch(_)), || {
            format!("the hosts {one} and {other} need a switch between them")
        })?;
        (linked[one], linked[other]) = (true, true);
        let rate = words.read("a rate from 1Kbps to 10Tbps, such as 100Gbps", |word| {
            ferroce_units::parse_rate(word).ok().filter(|rate| limits::RATES.contains(rate))
        })?;
        let delay = words.read("a delay up to 1s, such as 1000ns or 0.001ms", |word| {
            ferroce_units::parse_time(word).ok().filter(|&delay| delay <= limits::LINK_DELAY)
        })?;
        let loss = words.read("a loss rate from 0 to 1", |word| number(word).filter(|&loss| loss <= 1.0))?;
        Ok((first, second, LinkSpec::new(rate, delay).loss(loss)))
    };
    let links = counted(header, rest, links, "links")?.iter().map(link).collect::<Result<_, _>>()?;
    match linked.iter().position(|linked| !linked) {
        Some(alone) => {
            Err(header.problem(format!("node {alone} is a host, and none of the links announced here leads to it")))
        }
        None => Ok(TopologyFile { links, nodes }),
    }
}

/// Times count from the first flow, since that simulator's traffic starts at 2 s by custom.
pub(super) fn flows(lines: &[Line]) -> Result<FlowList, Problem> {
    let count = lines[0].columns(&["FLOWS"])?.integer("a number of flows", 1..=limits::FLOWS as usize)?;
    let flow = |line: &Line| {
        let mut words = line.columns(&["SOURCE", "DESTINATION", "PRIORITY", "PORT", "BYTES", "SECONDS"])?;
        let (from, to) = (words.integer("a node", 0..=MOST_NODES)?, words.integer("a node", 0..=MOST_NODES)?);
        words.whole("a priority", 0..=7)?;
        words.whole("a port", 0..=65_535)?;
        let size = words.whole("a size in bytes", 1..=limits::FLOW_BYTES)?;
        let start = words.read("a start in seconds", |word| Duration::try_from_secs_f64(number(word)?).ok())?;
        Ok((start, ListedFlow::new(line.number, from, to, size)))
    };
    let flows: Vec<_> = counted(&lines[0], &lines[1..], count, "flows")?.iter().map(flow).collect::<Result<_, _>>()?;
    let first = flows.iter().map(|(start, _)| *start).min().unwrap_or_default();
    let flows = flows.into_iter().map(|(start, flow)| ListedFlow { start: Start::At(start - first), ..flow });
    Ok(FlowList { flows: flows.collect(), triggers: Vec::new() })
}
