//! The scenario file, version 1.
//!
//! Every later release must read a version 1 file, and give it the same meaning. A new key may be added, with a
//! default that changes nothing. Anything else needs a new version, read beside this one. `tests/version-1.toml`
//! has every key of the first release, and the tests of this module say what it means. `tests/lab` does that for the
//! later keys.

mod context;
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

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ferroce_sim::Topology;
pub(crate) use names::find_link;
pub(crate) use tree::{FormatError, Result, SETTING};

pub(crate) use self::context::Context;
use self::field::Field;
use self::sweep::Sweep;
use self::tree::{Node, Value};
use crate::limits;
use crate::report::label;
use crate::spec::{CUSTOM, CaptureSpec, Choice, Point, ROLES, Spec, Supplied};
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

/// A file of which every run is valid, and within the limits.
pub(crate) struct File {
    pub(crate) name: Option<String>,
    pub(crate) description: String,
    base: Node,
    context: Context,
    sweep: Sweep,
    /// What each run chooses for the `ROLES`.
    choices: Vec<[Choice; 2]>,
}

impl File {
    pub(crate) fn parse(text: &str, settings: &[String], context: Context) -> Result<Self> {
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
        let sweep = Sweep::take(&mut base, settings)?;
        for key in FILE_KEYS {
            base.remove(key);
        }
        base.make_list("workload");
        base.make_list("event");
        let mut file = Self { name, description, base, context, sweep, choices: Vec::new() };
        file.context.plugins = file.plugins()?;
        file.check()?;
        Ok(file)
    }

    /// Any run may have the table of a plug-in that only another chooses.
    fn plugins(&self) -> Result<BTreeMap<String, String>> {
        let (mut names, runs) =
            (BTreeMap::new(), (0..self.runs()).filter_map(|index| self.sweep.run(&self.base, index).1.ok()));
        for tree in [self.base.clone()].into_iter().chain(runs) {
            transport::find_plugins(&Field::new("", &tree).peek("transport"), &self.context, &mut names)?;
        }
        Ok(names)
    }

    fn check(&mut self) -> Result<()> {
        let mut total = Cost::default();
        for index in 0..self.runs() {
            let (_, spec) = self.run(index, &Supplied::default())?;
            self.choices.push(spec.transport.choices);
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

    /// For each run, whether it takes the algorithms that a program has `supplied` for one of the `ROLES`: those runs
    /// that ask for them, or else all. But not where their labels would then name algorithms that did not run.
    pub(crate) fn takers(&self, role: usize, supplied: bool) -> Result<Vec<bool>> {
        let (choices, role) = (self.choices.iter().map(|choices| &choices[role]), &ROLES[role]);
        let fault = |line, problem: String| Err(FormatError { line, message: format!("{}: {problem}", role.key) });
        let compares = choices.clone().map(|choice| &choice.name).collect::<BTreeSet<_>>().len() > 1;
        match (choices.clone().find(|choice| choice.name == CUSTOM), choices.clone().map(|choice| choice.line).max()) {
            (Some(custom), _) if !supplied => fault(
                custom.line,
                format!("\"custom\" needs a Rust program that gives ferroce_lab's Scenario::{} one", role.method),
            ),
            (None, Some(line)) if supplied && compares => fault(
                line,
                format!("the runs compare {}, so add a case or a value with \"custom\" for your own", role.plural),
            ),
            (custom, _) => Ok(choices.map(|choice| supplied && (custom.is_none() || choice.name == CUSTOM)).collect()),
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
        if self.runs() > 1 {
            Err(FormatError { line: self.sweep.line(), message })
        } else {
            Ok(self.run(0, &Supplied::default())?.1)
        }
    }

    /// Runs are read when they are needed, since a thousand large topologies would fill the memory.
    pub(crate) fn run(&self, index: usize, supplied: &Supplied) -> Result<(Point, Spec)> {
        let (point, tree) = self.sweep.run(&self.base, index);
        match tree.and_then(|tree| read_run(&tree, &self.context, supplied)) {
            Ok(spec) => Ok((point, spec)),
            // A fault that the file has without its cases and sweep belongs to no one run.
            Err(fault) if read_run(&self.base, &self.context, supplied).is_err_and(|plain| plain == fault) => {
                Err(fault)
            }
            Err(FormatError { line, message }) => Err(FormatError {
                line,
                message: format!("{message} (in the run {})", label(point.case.as_deref(), &point.values)),
            }),
        }
    }
}

fn read_run(tree: &Node, context: &Context, supplied: &Supplied) -> Result<Spec> {
    let [seed, duration, warmup_key, topology, link, trunk, cable, switch, transport, workload, event, capture] =
        Field::new("", tree).table(RUN_KEYS)?;
    let seed = seed.whole(0..=u64::MAX)?.or(1);
    let duration = duration.period()?.optional();
    let warmup = warmup_key.time()?.or(Duration::ZERO);
    warmup_key.ensure(warmup.is_zero() || duration.is_some_and(|end| warmup < end), || {
        "needs a duration that is longer".into()
    })?;
    let (topology, nodes) = topology::read(&topology, [&link, &trunk, &cable], context)?;
    let transport = transport::read(&transport, context, supplied)?;
    let (switch, events) = (switch::read(&switch, &topology, &transport)?, events::read(&event, &topology, duration)?);

    let rates = topology.host_rates();
    let (setting, fastest) = (
        workload::Setting { rates: &rates, nodes: &nodes, duration, context },
        rates.iter().copied().max().unwrap_or(0),
    );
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
