//! The figures as tables, which the terminal and the page both show.

use std::fmt;

use unicode_width::UnicodeWidthStr;

use crate::scale::{Scale, digits};
use crate::statistics::Spread;
use crate::{Outcome, Report, Run};

pub(super) struct Column {
    pub(super) heading: String,
    pub(super) cells: Vec<String>,
    /// Whether it names the run, and is not a figure.
    pub(super) names: bool,
}

type Pick = (&'static str, fn(&Spread) -> f64);

const MEAN: Pick = ("mean", |spread| spread.mean);
const P50: Pick = ("p50", |spread| spread.p50);
const P95: Pick = ("p95", |spread| spread.p95);
const P99: Pick = ("p99", |spread| spread.p99);
const MAX: Pick = ("max", |spread| spread.max);
pub(super) const PICKS: [Pick; 5] = [MEAN, P50, P95, P99, MAX];

struct Builder<'a> {
    runs: &'a [Run],
    columns: Vec<Column>,
}

impl<'a> Builder<'a> {
    fn new(runs: &'a [Run]) -> Self {
        let mut table = Self { runs, columns: Vec::new() }.column("case", |run| run.case.clone());
        for (key, _) in runs.iter().take(1).flat_map(|run| &run.sweep) {
            table = table.column(key, |run| Some(run.sweep.iter().find(|(other, _)| other == key)?.1.clone()));
        }
        table.columns.iter_mut().for_each(|column| column.names = true);
        table
    }

    /// Adds a column, unless no run has a value for it.
    fn column(mut self, heading: &str, cell: impl Fn(&Run) -> Option<String>) -> Self {
        let cells: Vec<_> = self.runs.iter().map(cell).collect();
        if cells.iter().any(Option::is_some) {
            let cells = cells.into_iter().map(|cell| cell.unwrap_or_else(|| "-".into())).collect();
            self.columns.push(Column { heading: heading.into(), cells, names: false });
        }
        self
    }

    fn spread(self, name: &str, of: fn(&Run) -> &Option<Spread>, picks: &[Pick], show: impl Fn(f64) -> String) -> Self {
        picks.iter().enumerate().fold(self, |table, (index, (pick, value))| {
            let heading = if index == 0 { format!("{name} {pick}") } else { pick.to_string() };
            table.column(&heading, |run| of(run).as_ref().map(|spread| show(value(spread))))
        })
    }
}

pub(super) fn tables(runs: &[Run]) -> Vec<Vec<Column>> {
    let time = |value| Scale::NANOSECONDS.show(value);
    let rate = |value| Some(Scale::BITS_A_SECOND.show(value));
    let (lossy, trimming) = (runs.iter().any(|run| run.lost > 0), runs.iter().any(|run| run.trims > 0));
    let traffic = Builder::new(runs)
        .column("throughput", |run| rate(run.throughput_bps))
        .column("busiest link", |run| rate(run.link_bps))
        .column("fairness", |run| run.fairness.map(|index| format!("{index:.3}")))
        .column("pauses", |run| Some(run.pauses.to_string()))
        .column("drops", |run| Some(run.drops.to_string()))
        .column("trims", |run| trimming.then(|| run.trims.to_string()))
        .column("lost", |run| lossy.then(|| run.lost.to_string()))
        .column("resent", |run| Some(run.retransmits.to_string()));
    let delay = Builder::new(runs)
        .spread("queue", |run| &run.queue_bytes, &[P50, P95, P99, MAX], |value| Scale::BYTES.show(value))
        .spread("RTT", |run| &run.rtt_ns, &[MEAN, P50, P99], time);
    let mut tables = vec![traffic.columns, delay.columns];
    if runs.iter().any(|run| run.sized_flows() > 0) {
        let flows = Builder::new(runs)
            .column("flows done", |run| Some(format!("{}/{}", run.completed, run.sized_flows())))
            .spread("completion", |run| &run.completion_ns, &PICKS, time)
            .spread("slowdown", |run| &run.slowdown, &[MEAN, P99], digits);
        tables.push(flows.columns);
    }
    tables.retain(|columns| columns.iter().any(|column| !column.names));
    tables
}

/// What went wrong in the runs, a sentence each.
pub(super) fn troubles(runs: &[Run]) -> Vec<String> {
    let mut troubles = Vec::new();
    for run in runs {
        let (label, time) = (run.label(), Scale::NANOSECONDS.show(run.time_ns as f64));
        let which = if label.is_empty() { label } else { format!(" ({label})") };
        match &run.outcome {
            Outcome::Finished => {}
            Outcome::Deadlock(reason) => troubles.push(format!("Deadlock at {time}{which}: {reason}")),
            Outcome::Stopped(reason) => troubles.push(format!("Stopped at {time}{which}: {reason}")),
        }
        if let Some(reason) = &run.first_failure {
            troubles.push(format!("{} of {} flows failed{which}; the first: {reason}", run.failed, run.flows));
        }
    }
    troubles
}

/// `3 runs, dcqcn, seed 1`, without what differs between the runs.
pub(super) fn conditions(runs: &[Run]) -> String {
    let common =
        |of: &dyn Fn(&Run) -> String| runs.first().map(of).filter(|first| runs.iter().all(|run| of(run) == *first));
    let parts = [
        (runs.len() > 1).then(|| format!("{} runs", runs.len())),
        common(&|run| format!("{} of virtual time", Scale::NANOSECONDS.show(run.time_ns as f64))),
        common(&|run| format!("controller {}", run.controller)),
        common(&|run| run.multipath.clone()).filter(|name| name != "none").map(|name| format!("multipath {name}")),
        common(&|run| format!("seed {}", run.seed)),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

pub(crate) fn text(report: &Report, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    write!(f, "{}: {}", report.name, conditions(&report.runs))?;
    for columns in tables(&report.runs) {
        let width = |column: &Column| column.cells.iter().chain([&column.heading]).map(|cell| cell.width()).max();
        let widths: Vec<_> = columns.iter().filter_map(width).collect();
        writeln!(f)?;
        for row in 0..=report.runs.len() {
            let cells = columns.iter().zip(&widths).map(|(column, width)| {
                let cell = row.checked_sub(1).map_or(&column.heading, |row| &column.cells[row]);
                let padding = " ".repeat(width - cell.width());
                if column.names { format!("{cell}{padding}") } else { format!("{padding}{cell}") }
            });
            write!(f, "\n{}", cells.collect::<Vec<_>>().join("  "))?;
        }
    }
    for (index, trouble) in troubles(&report.runs).iter().enumerate() {
        write!(f, "{}\n{trouble}", if index == 0 { "\n" } else { "" })?;
    }
    Ok(())
}
