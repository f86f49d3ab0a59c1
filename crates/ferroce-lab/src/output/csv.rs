//! The CSV files. Each row starts with the number of its run, which `summary.csv` describes.

use std::fs::File;
use std::path::Path;

use csv::{Reader, Writer, WriterBuilder};
use serde::Serialize;

use super::table::PICKS;
use crate::report::Detail;
use crate::{Error, Outcome, Report, Run};

pub(super) const FILES: [&str; 6] = ["summary.csv", "flows.csv", "ports.csv", "series.csv", "rates.csv", "paths.csv"];

#[derive(Serialize)]
struct Number {
    run: usize,
}

#[derive(Default, Serialize)]
struct SeriesRow {
    time_ns: u64,
    throughput_bps: f64,
    queue_mean_bytes: f64,
    queue_max_bytes: u64,
}

#[derive(Default, Serialize)]
struct RateRow {
    time_ns: u64,
    flow: usize,
}

#[derive(Default, Serialize)]
struct PathRow<'a> {
    time_ns: u64,
    link: &'a str,
    link_bps: f64,
}

pub(super) fn write(report: &Report, directory: &Path) -> Result<(), Error> {
    let [summary, flows, ports, series, rates, paths] = FILES.map(|name| directory.join(name));
    save(&summary, |file| {
        report.runs.iter().enumerate().try_for_each(|(index, run)| {
            let (headings, cells): (Vec<_>, Vec<_>) = summarise(&report.name, index, run).into_iter().unzip();
            if index == 0 {
                file.write_record(headings)?;
            }
            file.write_record(cells)
        })
    })?;
    rows(report, &flows, |detail| detail.flows.iter().cloned())?;
    rows(report, &ports, |detail| detail.ports.iter().cloned())?;
    rows(report, &series, |detail| {
        detail.series.iter().map(|moment| SeriesRow {
            time_ns: moment.time_ns,
            throughput_bps: moment.throughput_bps,
            queue_mean_bytes: moment.queue_mean_bytes,
            queue_max_bytes: moment.queue_max_bytes,
        })
    })?;
    rows(report, &rates, |detail| {
        detail.series.iter().flat_map(|moment| {
            let row = |(flow, &figures)| (RateRow { time_ns: moment.time_ns, flow }, figures);
            moment.flows.iter().enumerate().map(row)
        })
    })?;
    rows(report, &paths, |detail| {
        detail.series.iter().flat_map(|moment| {
            detail.paths.iter().zip(&moment.paths_bps).map(|(link, &link_bps)| PathRow {
                time_ns: moment.time_ns,
                link,
                link_bps,
            })
        })
    })
}

fn save(path: &Path, fill: impl FnOnce(&mut Writer<File>) -> csv::Result<()>) -> Result<(), Error> {
    let mut file = WriterBuilder::new().has_headers(false).from_path(path).map_err(Error::writing(path))?;
    fill(&mut file).map_err(Error::writing(path))?;
    file.flush().map_err(Error::writing(path))
}

fn rows<'a, R, I>(report: &'a Report, path: &Path, of: impl Fn(&'a Detail) -> I) -> Result<(), Error>
where
    R: Serialize + Default,
    I: IntoIterator<Item = R>,
{
    save(path, |file| {
        // A writer takes its headings from the first row, and there may be none.
        let mut sample = Writer::from_writer(Vec::new());
        sample.serialize((Number { run: 0 }, R::default()))?;
        sample.flush()?;
        file.write_record(Reader::from_reader(sample.get_ref().as_slice()).headers()?)?;
        report.runs.iter().enumerate().try_for_each(|(index, run)| {
            of(&run.detail).into_iter().try_for_each(|row| file.serialize((Number { run: index + 1 }, row)))
        })
    })
}

/// Keeps a spreadsheet from taking a name for a formula.
fn text(name: &str) -> String {
    if name.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{name}") } else { name.to_owned() }
}

fn summarise(scenario: &str, index: usize, run: &Run) -> Vec<(String, String)> {
    let mut cells = Vec::new();
    let mut add = |heading: &str, cell: String| cells.push((heading.to_owned(), cell));
    let number = |value: Option<f64>| value.map(|value| value.to_string()).unwrap_or_default();
    add("run", (index + 1).to_string());
    add("scenario", text(scenario));
    add("case", text(run.case.as_deref().unwrap_or_default()));
    run.sweep.iter().filter(|(key, _)| key != "seed").for_each(|(key, value)| add(key, text(value)));
    add("seed", run.seed.to_string());
    add("controller", text(&run.controller));
    let outcome = match run.outcome {
        Outcome::Finished => "finished",
        Outcome::Deadlock(_) => "deadlock",
        Outcome::Stopped(_) => "stopped",
    };
    add("outcome", outcome.into());
    add("throughput_bps", run.throughput_bps.to_string());
    add("link_bps", run.link_bps.to_string());
    add("fairness", number(run.fairness));
    let counts = [
        ("time_ns", run.time_ns),
        ("flows", run.flows),
        ("completed", run.completed),
        ("failed", run.failed),
        ("packets", run.packets),
        ("retransmits", run.retransmits),
        ("drops", run.drops),
        ("lost", run.lost),
        ("marks", run.marks),
        ("pauses", run.pauses),
    ];
    counts.into_iter().for_each(|(heading, count)| add(heading, count.to_string()));
    let spreads = [
        ("queue", "_bytes", &run.queue_bytes),
        ("rtt", "_ns", &run.rtt_ns),
        ("completion", "_ns", &run.completion_ns),
        ("slowdown", "", &run.slowdown),
    ];
    for (name, unit, spread) in spreads {
        for (pick, value) in PICKS {
            add(&format!("{name}_{pick}{unit}"), number(spread.as_ref().map(value)));
        }
    }
    add("multipath", text(&run.multipath));
    add("trims", run.trims.to_string());
    cells
}
