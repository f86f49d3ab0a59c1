//! The plots of one run over time.

use super::axis::Axis;
use super::plot::{Plot, Series};
use crate::Run;
use crate::report::Moment;
use crate::scale::Scale;

/// In less time than this, a flow's or a path's rate is a count of a few packets, and mostly noise.
const RATE_WINDOW_NS: u64 = 16_000;
const LEAST_POINTS: usize = 12;

pub(super) fn over_time(run: &Run) -> Vec<Plot> {
    let detail = &run.detail;
    let line = |name: &str, value: &dyn Fn(&Moment) -> Option<f64>| {
        Series::new(name, detail.series.iter().filter_map(|moment| Some((moment.time_ns as f64, value(moment)?))))
    };
    let each = |names: &[String], value: fn(&Moment, usize) -> Option<f64>| {
        names.iter().enumerate().map(|(index, name)| line(name, &|moment| value(moment, index))).collect()
    };
    let step = detail.series.first().map_or(1, |first| RATE_WINDOW_NS / first.time_ns.max(1)) as usize;
    let step = step.min(detail.series.len() / LEAST_POINTS).max(1);
    let smooth = |lines: Vec<Series>| {
        let mean = |points: &[(f64, f64)]| {
            (points[points.len() - 1].0, points.iter().map(|point| point.1).sum::<f64>() / points.len() as f64)
        };
        lines.iter().map(|line| Series::new(&line.name, line.points.chunks(step).map(mean))).collect()
    };
    let plot = |title: &str, name, scale, series| {
        Plot::lines(title, Axis::Linear("time", Scale::NANOSECONDS), Axis::Linear(name, scale), series)
    };
    let (flows, rate) = (&detail.traced[..], Scale::BITS_A_SECOND);
    let which = match flows.len() {
        1 if detail.flows.len() == 1 => "the flow".into(),
        1 => "the first flow".into(),
        count if count < detail.flows.len() => format!("the first {count} flows"),
        _ => "each flow".into(),
    };
    let queues = vec![
        line("max", &|moment| Some(moment.queue_max_bytes as f64)),
        line("mean", &|moment| Some(moment.queue_mean_bytes)),
    ];
    let several = if detail.flows.len() > 1 { flows } else { &[] };
    vec![
        plot("Throughput of all flows", "throughput", rate, vec![line("", &|moment| Some(moment.throughput_bps))]),
        plot("Deepest queue", "queue", Scale::BYTES, queues),
        plot(
            &format!("Throughput of {which}"),
            "throughput",
            rate,
            smooth(each(several, |moment, flow| Some(moment.flows[flow].throughput_bps))),
        ),
        plot(
            &format!("Window of {which}"),
            "window",
            Scale::BYTES,
            each(flows, |moment, flow| Some(moment.flows[flow].window_bytes? as f64)),
        ),
        plot(&format!("Rate limit of {which}"), "rate", rate, each(flows, |moment, flow| moment.flows[flow].rate_bps)),
        plot(
            "Load on each path",
            "load",
            rate,
            smooth(each(&detail.paths, |moment, path| Some(moment.paths_bps[path]))),
        ),
    ]
}
