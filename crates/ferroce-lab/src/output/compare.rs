//! The plots that compare runs. Runs that differ only in their seed count as one.

use super::axis::Axis;
use super::plot::{MOST_SERIES, Plot, Series, Style};
use crate::Run;
use crate::scale::Scale;
use crate::statistics::Spread;

const SEED: &str = "seed";
/// A figure with more series than one plot takes is split into at most so many.
const MOST_PARTS: usize = 4;
/// Flows are sorted by size into at most so many classes of equal count.
const SIZE_CLASSES: usize = 20;

type Group<'a> = (String, Vec<&'a Run>);

/// The runs of each name, in the order of the first.
fn group<'a>(runs: impl IntoIterator<Item = &'a Run>, name: impl Fn(&Run) -> String) -> Vec<Group<'a>> {
    let mut groups: Vec<Group> = Vec::new();
    for run in runs {
        let name = name(run);
        match groups.iter_mut().find(|(other, _)| *other == name) {
            Some((_, members)) => members.push(run),
            None => groups.push((name, vec![run])),
        }
    }
    groups
}

fn is_quantity(value: &str) -> bool {
    value.starts_with(|c: char| c.is_ascii_digit() || c == '.')
}

/// A run's name in a legend, without the seed and the key `except`. A name needs no key to explain it.
fn legend(runs: &[Run], run: &Run, except: &str) -> String {
    let varies = |pair: &&(String, String)| runs.iter().any(|other| !other.sweep.contains(pair));
    let shown = run.sweep.iter().filter(|(key, _)| key != SEED && key != except).filter(varies).map(|(key, value)| {
        let speaks =
            !is_quantity(value) && !["true", "false", "none"].contains(&value.as_str()) && !value.starts_with('#');
        if speaks { value.clone() } else { format!("{} = {value}", key.strip_prefix("transport.").unwrap_or(key)) }
    });
    run.case.iter().filter(|_| except != "case").cloned().chain(shown).collect::<Vec<_>>().join(", ")
}

/// One plot for every so many series.
fn split(title: &str, style: Style, [across, up]: [Axis; 2], series: Vec<Series>) -> Vec<Plot> {
    let parts = series.len().div_ceil(MOST_SERIES);
    let (each, mut series) = (series.len().div_ceil(parts.max(1)), series.into_iter());
    let part = |index: usize| Plot {
        title: if parts > 1 { format!("{title} (part {} of {parts})", index + 1) } else { title.into() },
        style,
        across: across.clone(),
        up: up.clone(),
        series: series.by_ref().take(each).collect(),
    };
    (0..parts.min(MOST_PARTS)).map(part).collect()
}

/// Whether [`across_the_sweep`] shows means over seeds.
pub(super) fn averages_seeds(runs: &[Run]) -> bool {
    (2..runs.len()).contains(&group(runs, |run| legend(runs, run, "")).len())
}

/// Figures against the sweep's last key, or else the cases, or else the seed. Names get bars, and quantities lines.
pub(super) fn across_the_sweep(runs: &[Run]) -> Vec<Plot> {
    let value = |run: &Run, key: &str| match key {
        "case" => run.case.clone().unwrap_or_default(),
        _ => run.sweep.iter().find(|(other, _)| other == key).map(|(_, value)| value.clone()).unwrap_or_default(),
    };
    let keys = runs.iter().take(1).flat_map(|run| run.sweep.iter().rev()).map(|(key, _)| key.as_str());
    let labels = |key| Vec::from_iter(group(runs, |run| value(run, key)).into_iter().map(|(label, _)| label));
    let mut axes = keys.filter(|key| *key != SEED).chain(["case", SEED]).map(|key| (key, labels(key)));
    let Some((key, labels)) = axes.find(|(_, labels)| labels.len() > 1) else { return Vec::new() };
    let quantities = !["case", SEED].contains(&key) && labels.iter().all(|label| is_quantity(label));
    let (style, groups) =
        (if quantities { Style::Dots } else { Style::Bars }, group(runs, |run| legend(runs, run, key)));

    let plot = |title: &str, up: Axis, figure: fn(&Run) -> Option<f64>| {
        let series = |(name, members): &Group| {
            let mut series = Series::new(name, []);
            for (index, label) in labels.iter().enumerate() {
                let values: Vec<_> =
                    members.iter().filter(|run| value(run, key) == *label).filter_map(|run| figure(run)).collect();
                let Some(spread) = Spread::of(values.iter().copied()) else { continue };
                series.points.push((index as f64, spread.mean));
                series.ranges.extend((values.len() > 1).then_some((index as f64, spread.curve[0], spread.max)));
            }
            series
        };
        let across = Axis::Labels(if key == "case" { String::new() } else { key.into() }, labels.clone());
        let series: Vec<_> = groups.iter().map(series).collect();
        let spread = Spread::of(series.iter().flat_map(|series| &series.points).map(|point| point.1));
        // On a linear scale, one large value would flatten all the others.
        let up = match (up, spread) {
            (Axis::Linear(name, scale), Some(all)) if (1.0..all.max / 100.0).contains(&all.curve[0]) => {
                Axis::Logarithmic(name, scale)
            }
            (up, _) => up,
        };
        split(title, style, [across, up], series)
    };
    let time = |name| Axis::Linear(name, Scale::NANOSECONDS);
    let plots = [
        plot("Last flow completion", time("completion time"), |run| {
            // A run that left flows unfinished has no last completion.
            Some(run.completion_ns.as_ref().filter(|_| run.completed == run.sized_flows())?.max)
        }),
        plot("Flow completion, p99", time("completion time"), |run| Some(run.completion_ns.as_ref()?.p99)),
        plot("Slowdown, mean", Axis::Linear("slowdown", Scale::FACTOR), |run| Some(run.slowdown.as_ref()?.mean)),
        plot("Throughput", Axis::Linear("throughput", Scale::BITS_A_SECOND), |run| Some(run.throughput_bps)),
        plot("Fairness", Axis::Percent("Jain's index"), |run| Some(run.fairness? * 100.0)),
        plot("Deepest queue, p95", Axis::Linear("queue", Scale::BYTES), |run| Some(run.queue_bytes.as_ref()?.p95)),
        plot("Round-trip time, p99", time("RTT"), |run| Some(run.rtt_ns.as_ref()?.p99)),
    ];
    // Zeros show nothing, and with few flows the 99th percentile is the last completion again.
    let values =
        |plot: &Plot| Vec::from_iter(plot.series.iter().flat_map(|series| &series.points).map(|point| point.1));
    let mut plots =
        Vec::from_iter(plots.into_iter().flatten().filter(|plot| values(plot).iter().any(|&value| value > 0.0)));
    plots.dedup_by_key(|plot| values(plot));
    plots
}

/// The slowdown of the flows in each class of sizes, at the class's largest size.
pub(super) fn slowdown_by_size(runs: &[Run]) -> Vec<Plot> {
    let classes = |(name, members): Group| {
        let flows = members.iter().flat_map(|run| run.detail.measured_flows());
        let mut flows: Vec<_> = flows.filter_map(|flow| flow.size_bytes.zip(flow.slowdown)).collect();
        flows.sort_by_key(|(size, _)| *size);
        let (least, mut rest, mut classes) = (flows.len().div_ceil(SIZE_CLASSES), &flows[..], Vec::new());
        while let Some(&(largest, _)) = rest.get(least.saturating_sub(1)).or(rest.last()) {
            let class;
            (class, rest) = rest.split_at(rest.partition_point(|(size, _)| *size <= largest));
            classes
                .extend(Spread::of(class.iter().map(|(_, slowdown)| *slowdown)).map(|spread| (largest as f64, spread)));
        }
        (name, classes)
    };
    let groups: Vec<_> = group(runs, |run| legend(runs, run, "")).into_iter().map(classes).collect();
    if groups.iter().all(|(_, classes)| classes.len() < 2) {
        return Vec::new();
    }
    let plot = |title, pick: fn(&Spread) -> f64| {
        let series = groups
            .iter()
            .map(|(name, classes)| Series::new(name, classes.iter().map(|(size, spread)| (*size, pick(spread)))));
        let axes = [Axis::Logarithmic("flow size", Scale::BYTES), Axis::Logarithmic("slowdown", Scale::FACTOR)];
        split(title, Style::Dots, axes, series.collect())
    };
    let plots = [
        plot("Slowdown by flow size, median", |spread| spread.p50),
        plot("Slowdown by flow size, p99", |spread| spread.p99),
    ];
    plots.into_iter().flatten().collect()
}

/// Cumulative distributions.
pub(super) fn distributions(runs: &[Run]) -> Vec<Plot> {
    let groups = group(runs, |run| legend(runs, run, ""));
    let plot = |title: &str, name, scale, counted, of: fn(&Run) -> Option<Spread>| {
        let pooled = |(_, members): &Group| Spread::pooled(members.iter().filter_map(|run| of(run)).collect());
        let spreads: Vec<_> = groups.iter().map(pooled).collect();
        // On a linear scale, a long tail would press all the rest against the axis.
        let most = spreads.iter().flatten().map(|spread| spread.max).fold(0.0, f64::max);
        let wide = spreads.iter().flatten().any(|spread| spread.p50 > 0.0 && most > 12.0 * spread.p50);
        let series = groups.iter().zip(&spreads).map(|((name, _), spread)| {
            let curve = spread.iter().flat_map(|spread| &spread.curve).enumerate();
            Series::new(
                name,
                curve.map(|(step, &value)| (value, step as f64 / 2.0)).filter(|point| !wide || point.0 > 0.0),
            )
        });
        let across = if wide { Axis::Logarithmic(name, scale) } else { Axis::Linear(name, scale) };
        split(title, Style::Lines, [across, Axis::Percent(counted)], series.collect())
    };
    let plots = [
        plot("Flow completion", "completion time", Scale::NANOSECONDS, "flows", |run| run.completion_ns.clone()),
        plot("Slowdown", "slowdown", Scale::FACTOR, "flows", |run| run.slowdown.clone()),
        plot("Round-trip time", "RTT", Scale::NANOSECONDS, "samples", |run| run.rtt_ns.clone()),
        plot("Deepest queue", "queue", Scale::BYTES, "time", |run| run.queue_bytes.clone()),
        plot("Load on the links between switches", "mean load", Scale::BITS_A_SECOND, "links", |run| {
            let trunks = run.detail.ports.iter().filter(|port| port.from.starts_with('s') && port.to.starts_with('s'));
            Spread::of(trunks.map(|port| port.link_bps)).filter(|_| !run.detail.paths.is_empty())
        }),
    ];
    plots.into_iter().flatten().collect()
}
