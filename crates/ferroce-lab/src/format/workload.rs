//! `[[workload]]`

use std::time::Duration;

use ferroce_sim::Node;

use super::context::Context;
use super::field::Field;
use super::tree::{Result, Value, canonical};
use crate::error::{printable, suggest};
use crate::limits;
use crate::scale::Scale;
use crate::workload::{self, Pairs, Pattern, Sizes, Start, Workload};

/// Each kind, and the keys that it has besides `kind`, `start` and `operation`.
const KINDS: [(&str, &[&str]); 6] = [
    ("incast", &["senders", "receiver", "size", "connections", "stagger", "stop", "message", "outstanding"]),
    ("permutation", &["hosts", "shift", "size", "connections", "stagger", "stop", "message", "outstanding"]),
    ("all-to-all", &["hosts", "size", "connections", "stagger", "stop", "message", "outstanding"]),
    ("ring-allreduce", &["hosts", "size"]),
    ("poisson", &["hosts", "load", "sizes", "stop", "message", "outstanding"]),
    ("file", &["path", "message", "outstanding"]),
];

/// What the rest of the scenario tells a workload.
pub(super) struct Setting<'a> {
    /// The rate of each host's links together.
    pub(super) rates: &'a [u64],
    /// The node of each number, if the topology is from a file of HPCC's simulator.
    pub(super) nodes: &'a [Node],
    pub(super) context: &'a Context,
    pub(super) duration: Option<Duration>,
}

pub(super) fn read(table: &Field, setting: &Setting) -> Result<Workload> {
    let kind = table.kind(&["kind", "start", "operation"], &KINDS)?;
    let [start_key, stop_key] = ["start", "stop"].map(|key| table.peek(key));
    let start = start_key.time()?.or(Duration::ZERO);
    start_key.ensure(setting.duration.is_none_or(|end| start < end), || "must be less than duration".into())?;
    let mut stop = stop_key.time()?.optional();
    stop_key.ensure(stop.is_none_or(|stop| start < stop), || "must be after start".into())?;
    let end = stop.into_iter().chain(setting.duration).min();
    let pattern = match kind {
        "ring-allreduce" => ring_allreduce(table, setting)?,
        "file" => listed(&table.peek("path"), setting, start)?,
        "poisson" => {
            stop_key.ensure(end.is_some(), || "missing; Poisson arrivals need a stop, or a duration".into())?;
            stop = end;
            poisson(table, setting)?
        }
        _ => fixed(table, kind, setting, end.map(|end| end - start))?,
    };
    let message = table.peek("message").size(1..=limits::MESSAGE_BYTES)?.or(1 << 20);
    let outstanding = table.peek("outstanding").whole(1..=1024)?.or(16);
    let read = table.peek("operation").choice(&["write", "read"])?.or("write") == "read";
    Ok(Workload { pattern, start, stop, message, outstanding, read })
}

fn fixed(table: &Field, kind: &str, setting: &Setting, lasts: Option<Duration>) -> Result<Pattern> {
    let count = setting.rates.len();
    let pairs = if kind == "incast" {
        let receiver = host(&table.peek("receiver"), count)?.unwrap_or(count - 1);
        let key = table.peek("senders");
        let senders = hosts(&key, 1, (0..count).filter(|&host| host != receiver).collect(), count)?;
        key.ensure(!senders.contains(&receiver), || format!("h{receiver} is the receiver"))?;
        Pairs::Incast { senders, receiver }
    } else if kind == "permutation" {
        let hosts = members(table, setting)?;
        Pairs::Permutation { shift: table.peek("shift").count(1..=hosts.len() - 1)?.optional(), hosts }
    } else {
        Pairs::AllToAll { hosts: members(table, setting)? }
    };
    let [size_key, stagger_key] = ["size", "stagger"].map(|key| table.peek(key));
    let size = size_key.size(1..=limits::FLOW_BYTES)?.optional();
    size_key.ensure(size.is_some() || lasts.is_some(), || {
        "missing; flows without a size never end, so give a size, a stop or the scenario's duration".into()
    })?;
    let stagger = stagger_key.time()?.or(Duration::ZERO);
    let last = stagger * (pairs.count() - 1) as u32;
    stagger_key.ensure(last < lasts.unwrap_or(limits::TIME), || {
        format!("the last flow would start {} in, after the end", Scale::NANOSECONDS.show(last.as_nanos() as f64))
    })?;
    Ok(Pattern::Fixed { pairs, connections: table.peek("connections").count(1..=10_000)?.or(1), size, stagger })
}

fn ring_allreduce(table: &Field, setting: &Setting) -> Result<Pattern> {
    let (hosts, key) = (members(table, setting)?, table.peek("size"));
    let size = key.size(1..=limits::FLOW_BYTES)?.required()?;
    let fits = workload::ring(hosts.len(), size).1 <= limits::MESSAGE_BYTES;
    key.ensure(fits, || "each host's part is one WRITE, so the limit is 1GiB a host".into())?;
    Ok(Pattern::RingAllreduce { hosts, size })
}

fn poisson(table: &Field, setting: &Setting) -> Result<Pattern> {
    let hosts = members(table, setting)?;
    let load = table.peek("load").factor()?.required()?;
    let sizes = sizes(&table.peek("sizes"), setting.context)?;
    let bits_a_second = hosts.iter().map(|&host| setting.rates[host] as f64).sum::<f64>();
    Ok(Pattern::Poisson { flows_a_second: load * bits_a_second / 8.0 / sizes.mean(), hosts, sizes })
}

fn listed(key: &Field, setting: &Setting, start: Duration) -> Result<Pattern> {
    let path = setting.context.path(key)?;
    let file = setting.context.files.traffic(&path).map_err(|problem| key.fault(problem))?;
    let (mut list, hosts) = (file.list.clone(), setting.rates.len());
    let host = |number: usize| match setting.nodes.get(number).filter(|_| file.names_nodes) {
        Some(Node::Host(host)) => Ok(*host),
        Some(Node::Switch(_)) => Err(format!("node {number} is a switch")),
        None if number < hosts => Ok(number),
        None => Err(format!("the topology has {hosts} hosts, and none with the number {number}")),
    };
    for flow in &mut list.flows {
        let line = flow.line;
        let fault = |problem| key.fault(format!("{}:{line}: {problem}", printable(&path.to_string_lossy())));
        if flow.from == flow.to {
            return Err(fault(format!("a flow needs two hosts, but both ends are {}", flow.from)));
        }
        if matches!(flow.start, Start::At(time) if time.saturating_add(start) >= limits::TIME) {
            return Err(fault(format!("the flow starts after {:?}, the limit of virtual time", limits::TIME)));
        }
        (flow.from, flow.to) = (host(flow.from).map_err(fault)?, host(flow.to).map_err(fault)?);
    }
    Ok(Pattern::Listed(list))
}

fn sizes(key: &Field, context: &Context) -> Result<Sizes> {
    const POINTS: &str = "points of a cumulative distribution, such as [[\"1KB\", \"50%\"], [\"1MB\", \"100%\"]]";
    let size = |field: &Field| field.size(1..=limits::FLOW_BYTES)?.required();
    match key.value() {
        None => return Err(key.expected(&format!("one size, a name such as \"web-search\", a file, or {POINTS}"))),
        Some(value @ Value::Text(text)) if ferroce_units::parse_size(text).is_err() => {
            let is_number = text.trim_start().starts_with(|c: char| c.is_ascii_digit());
            let path = context.path(key)?;
            return match Sizes::named(&canonical(text)) {
                Some(named) => Ok(named),
                None if path.is_file() || !is_number && text.contains(['.', '/']) => {
                    context.files.sizes(&path).map(|sizes| Sizes::clone(&sizes)).map_err(|problem| key.fault(problem))
                }
                None if is_number => size(key).map(|bytes| Sizes(vec![(bytes, 1.0)])),
                None => Err(key.fault(format!("unknown value {value}; {}", suggest(text, "names", &Sizes::names())))),
            };
        }
        Some(Value::List(_)) => {}
        Some(_) => return Ok(Sizes(vec![(size(key)?, 1.0)])),
    }
    let mut points: Vec<(u64, f64)> = Vec::new();
    for item in key.items() {
        let [bytes, share] = &item.items()[..] else { return Err(item.expected(POINTS)) };
        let point = (size(bytes)?, share.fraction()?.required()?);
        let rises = points.last().is_none_or(|last| last.0 <= point.0 && last.1 <= point.1);
        item.ensure(rises, || "the distribution is cumulative, so neither sizes nor shares may fall".into())?;
        points.push(point);
    }
    key.ensure(points.last().is_some_and(|last| last.1 == 1.0), || "the last share must be 100%".into())?;
    Ok(Sizes(points))
}

fn members(table: &Field, setting: &Setting) -> Result<Vec<usize>> {
    hosts(&table.peek("hosts"), 2, (0..setting.rates.len()).collect(), setting.rates.len())
}

/// A list of names, or how many to take of `candidates`, or all of those.
fn hosts(key: &Field, least: usize, mut candidates: Vec<usize>, count: usize) -> Result<Vec<usize>> {
    let most = candidates.len();
    if !matches!(key.value(), Some(Value::List(_))) {
        let what = format!("a number of hosts from {least} to {most}, or a list such as [\"h0\", \"h1\"]");
        let wanted = key.read(&what, |text| text.parse().ok().filter(|wanted| (least..=most).contains(wanted)))?;
        candidates.truncate(wanted.or(most));
        return Ok(candidates);
    }
    let (mut hosts, mut named) = (Vec::new(), vec![false; count]);
    for item in key.items() {
        let host = host(&item, count)?.unwrap_or_default();
        item.ensure(!std::mem::replace(&mut named[host], true), || format!("h{host} is listed twice"))?;
        hosts.push(host);
    }
    key.ensure(hosts.len() >= least, || format!("must list {least} or more hosts"))?;
    Ok(hosts)
}

fn host(key: &Field, count: usize) -> Result<Option<usize>> {
    let number = |text: &str| text.trim().strip_prefix(['h', 'H'])?.parse().ok().filter(|&host| host < count);
    Ok(key.read(&format!("a host from \"h0\" to \"h{}\"", count - 1), number)?.optional())
}
