//! The scenario file, version 1.
//!
//! Every later release must read a version 1 file, and give it the same meaning. A new key may be added, with a
//! default that changes nothing. Anything else needs a new version, read beside this one. `tests/version-1.toml`
//! has every key, and the tests of this module say what it means.

mod events;
mod field;
mod names;
mod sweep;
mod switch;
#[cfg(test)]
mod tests;
mod topology;
mod transport;
mod tree;
mod workload;

use std::collections::BTreeMap;
use std::time::Duration;

use ferroce_sim::Topology;
pub(crate) use names::find_link;
pub(crate) use tree::{FormatError, Result};

use self::field::Field;
use self::sweep::Sweep;
use self::tree::{Node, Value};
use crate::limits;
use crate::report::label;
use crate::spec::{CaptureSpec, Controller, Point, Spec};
use crate::workload::Cost;

const VERSION: u64 = 1;
/// What describes the whole file.
const FILE_KEYS: [&str; 5] = ["version", "name", "description", "case", "sweep"];
/// What a case or a sweep may change.
const RUN_KEYS: [&str; 12] = [
    "seed",
    "duration",
    "warmup",
    "topology",
    "link",
    "trunk",
    "cable",
    "switch",
    "transport",
    "workload",
    "event",
    "capture",
];

/// What reading a run needs beside the file's text.
#[derive(Default)]
pub(crate) struct Context {
    /// Whether only the fabric is wanted, so that the file need have no workload.
    pub(crate) fabric_only: bool,
}

/// A file of which every run is valid, and within the limits.
pub(crate) struct File {
    pub(crate) name: Option<String>,
    pub(crate) description: String,
    base: Node,
    context: Context,
    sweep: Sweep,
    /// Each controller that a run chooses, and a line that does.
    controllers: BTreeMap<&'static str, usize>,
}

impl File {
    pub(crate) fn parse(text: &str, context: Context) -> Result<Self> {
        let mut base = Node::parse(text)?;
        let root = Field::new("", &base);
        // The version comes first, since a later one has keys that this release would call misspelt.
        let version = root.peek("version");
        let number = version.read("1", |text| text.trim().parse::<u64>().ok())?.optional();
        version.ensure(number.is_none_or(|number| number == VERSION), || {
            format!("this release of ferroce reads version {VERSION}, and the file is version {}", number.unwrap_or(0))
        })?;
        root.only(&[&FILE_KEYS[..], &RUN_KEYS].concat())?;
        version.ensure(number.is_some(), || format!("missing; start the file with `version = {VERSION}`"))?;
        let name = root.peek("name").name()?.optional();
        let description = root.peek("description").read("text", |text| Some(text.trim().to_owned()))?.or(String::new());
        let sweep = Sweep::take(&mut base)?;
        for key in FILE_KEYS {
            base.remove(key);
        }
        base.make_list("workload");
        base.make_list("event");
        let mut file = Self { name, description, base, context, sweep, controllers: BTreeMap::new() };
        file.check()?;
        Ok(file)
    }

    fn check(&mut self) -> Result<()> {
        let mut total = Cost::default();
        for index in 0..self.runs() {
            let (_, spec) = self.run(index)?;
            self.controllers.insert(spec.transport.controller.name(), spec.transport.controller_line);
            total += spec.cost;
            let workload = Field::new("", &self.base).peek("workload");
            let within = |count: f64, limit: f64, what: &str| {
                let runs = if index == 0 { "a run has".into() } else { format!("the first {} runs have", index + 1) };
                workload.ensure(count <= limit, || {
                    format!("{runs} about {count:.0} {what}; the limit for all runs together is {limit}")
                })
            };
            within(total.flows, limits::FLOWS, "flows")?;
            within(total.packets, limits::PACKETS, "packets")?;
        }
        Ok(())
    }

    pub(crate) fn runs(&self) -> usize {
        self.sweep.runs()
    }

    /// Whether a controller that a program has `supplied` replaces the file's in every run. It must not where the
    /// runs' labels would then name controllers that did not run.
    pub(crate) fn replaces_controller(&self, supplied: bool) -> Result<bool> {
        let fault = |line, problem: &str| Err(FormatError { line, message: format!("transport.cc: {problem}") });
        match (self.controllers.get(Controller::Custom.name()), self.controllers.values().max()) {
            (Some(&line), _) if !supplied => {
                fault(line, "\"custom\" needs a Rust program that gives ferroce_lab's Scenario::with_controller one")
            }
            (None, Some(&line)) if supplied && self.controllers.len() > 1 => {
                fault(line, "the runs compare controllers, so add a case or a value with \"custom\" for your own")
            }
            (custom, _) => Ok(supplied && custom.is_none()),
        }
    }

    /// One seed for a sweep of seeds would give equal runs under different labels.
    pub(crate) fn check_seed_is_free(&self) -> Result<()> {
        let message = "sweep.seed: the file sweeps the seed, so no other can be given".into();
        self.sweep.line_of("seed").map_or(Ok(()), |line| Err(FormatError { line, message }))
    }

    /// A fabric stands alone, so the file must have one run.
    pub(crate) fn only_run(&self) -> Result<Spec> {
        let message =
            format!("the cases and the sweep make {} runs, and a fabric is that of one; remove them", self.runs());
        if self.runs() > 1 { Err(FormatError { line: self.sweep.line(), message }) } else { Ok(self.run(0)?.1) }
    }

    /// Runs are read when they are needed, since a thousand large topologies would fill the memory.
    pub(crate) fn run(&self, index: usize) -> Result<(Point, Spec)> {
        let (point, tree) = self.sweep.run(&self.base, index);
        match tree.and_then(|tree| read_run(&tree, &self.context)) {
            Ok(spec) => Ok((point, spec)),
            // A fault that the file has without its cases and sweep belongs to no one run.
            Err(fault) if read_run(&self.base, &self.context).is_err_and(|plain| plain == fault) => Err(fault),
            Err(FormatError { line, message }) => Err(FormatError {
                line,
                message: format!("{message} (in the run {})", label(point.case.as_deref(), &point.values)),
            }),
        }
    }
}

fn read_run(tree: &Node, context: &Context) -> Result<Spec> {
    let [seed, duration, warmup_key, topology, link, trunk, cable, switch, transport, workload, event, capture] =
        Field::new("", tree).table(RUN_KEYS)?;
    let seed = seed.whole(0..=u64::MAX)?.or(1);
    let duration = duration.period()?.optional();
    let warmup = warmup_key.time()?.or(Duration::ZERO);
    warmup_key.ensure(warmup.is_zero() || duration.is_some_and(|end| warmup < end), || {
        "needs a duration that is longer".into()
    })?;
    let topology = topology::read(&topology, &link, &trunk, &cable)?;
    let transport = transport::read(&transport)?;
    let (switch, events) = (switch::read(&switch, &topology, &transport)?, events::read(&event, &topology, duration)?);

    let rates = topology.host_rates();
    let (setting, fastest) = (workload::Setting { rates: &rates, duration }, rates.iter().copied().max().unwrap_or(0));
    let (tables, mut workloads, mut cost) = (workload.items(), Vec::new(), Cost::default());
    workload.ensure(context.fabric_only || !tables.is_empty(), || {
        "missing; add a [[workload]] such as kind = \"incast\"".into()
    })?;
    workload.ensure(tables.len() <= limits::WORKLOADS, || format!("the limit is {} workloads", limits::WORKLOADS))?;
    for table in tables {
        let workload = workload::read(&table, &setting)?;
        cost += workload.cost(duration.unwrap_or(limits::TIME), fastest, transport.mtu.bytes().into());
        table.ensure(cost.flows_at_once <= limits::FLOWS_AT_ONCE, || {
            format!("{} flows would be open at once; the limit is {}", cost.flows_at_once, limits::FLOWS_AT_ONCE)
        })?;
        table.ensure(cost.flows_of_a_host <= limits::FLOWS_OF_A_HOST, || {
            format!("one host could have {} flows; the limit is {}", cost.flows_of_a_host, limits::FLOWS_OF_A_HOST)
        })?;
        table.ensure(cost.writes_at_once <= limits::WRITES_AT_ONCE, || {
            let (writes, limit) = (cost.writes_at_once, limits::WRITES_AT_ONCE);
            format!("{writes} WRITEs would be posted at once; the limit is {limit}, so lower outstanding")
        })?;
        workloads.push(workload);
    }
    let capture = read_capture(&capture, &topology, duration)?;
    Ok(Spec { seed, duration, warmup, topology, switch, events, transport, workloads, capture, cost })
}

fn read_capture(table: &Field, topology: &Topology, duration: Option<Duration>) -> Result<CaptureSpec> {
    let [link_key, start_key, packets] = table.table(["link", "start", "packets"])?;
    let link = match link_key.value() {
        None => None,
        Some(Value::Text(name)) => Some(find_link(name, topology).map_err(|problem| link_key.fault(problem))?),
        Some(_) => return Err(link_key.expected("a link such as \"h0-s0\"")),
    };
    let start = start_key.time()?.or(Duration::ZERO);
    start_key.ensure(duration.is_none_or(|end| start < end), || "must be less than duration".into())?;
    Ok(CaptureSpec { link, start, packets: packets.whole(1..=1_000_000)?.or(5_000) })
}
