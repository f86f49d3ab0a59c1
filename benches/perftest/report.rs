//! A part's results, in Markdown.

use std::fs::read_to_string;

use crate::figure::{Build, Figure};
use crate::parts::{Chart, Plan, Row};
use crate::samples::Samples;
use crate::target::{Relation, Summary, greatest, rounded};

/// Stands for a figure whose run failed.
pub(crate) const FAILED: &str = "**failed**";
/// The plots' directory, beside the page.
pub(crate) const PLOTS: &str = "performance";

pub(crate) fn block(plan: &Plan, samples: &Samples, method: &str) -> String {
    let mut sections = Vec::new();
    if !plan.rows.is_empty() {
        sections.push(rows(&plan.rows, samples));
    }
    for chart in &plan.charts {
        sections.push(format!("![{}]({PLOTS}/{}.svg)\n", chart.title, chart.file));
        sections.push(points(chart, samples));
    }
    sections.push(format!("{method}\n"));
    sections.join("\n")
}

/// Leaves out the columns that no line uses.
fn table(head: Vec<String>, body: &[Vec<String>]) -> String {
    let used = |column: &usize| body.iter().any(|cells| !cells[*column].is_empty());
    let columns: Vec<_> = (0..head.len()).filter(used).collect();
    let line = |cells: &Vec<String>| {
        format!("| {} |\n", columns.iter().map(|&column| cells[column].as_str()).collect::<Vec<_>>().join(" | "))
    };
    format!("{}{}|\n{}", line(&head), "|---".repeat(columns.len()), body.iter().map(line).collect::<String>())
}

fn median_and_range(summary: Option<Summary>, unit: &str) -> String {
    let Some(Summary { least, median, most }) = summary else { return FAILED.into() };
    let range = if least == most { String::new() } else { format!(" ({} to {})", rounded(least), rounded(most)) };
    format!("{}{range}", format!("{} {unit}", rounded(median)).trim_end())
}

fn name_of_peer(row: &Row) -> Option<String> {
    match &row.against[..] {
        [] => None,
        [one] if *one == row.ours.by(Build::Baseline) => Some("baseline".into()),
        [one] => Some(one.run.to_string()),
        [one, other] if *other == one.by(Build::SecondUcx) => Some(format!("the faster {}", one.run)),
        several => {
            let names: Vec<_> = several.iter().map(|figure| figure.run.to_string()).collect();
            Some(format!("the greater of {}", names.join(" and ")))
        }
    }
}

fn rows(rows: &[Row], samples: &Samples) -> String {
    let cells = |(index, row): (usize, &Row)| {
        let (ours, unit) = (samples.get(row.ours), row.ours.metric.unit);
        let against = greatest(&row.against.iter().map(|&figure| samples.rounds(figure)).collect::<Vec<_>>());
        let related = row.relation.between(samples.rounds(row.ours), &against);
        let (relation, target_unit) = match row.relation {
            Relation::Ratio => (related.map(|ratio| format!("{:.2}", ratio.median)), String::new()),
            Relation::Excess => {
                (related.map(|excess| format!("{:+.3} {unit}", excess.median)), format!(" {unit} more"))
            }
        };
        let verdict = row.target.map(|target| {
            let verdict = match if row.against.is_empty() { ours } else { related } {
                Some(judged) if target.is_met(judged) => "met",
                None if ours.is_some() => "**unknown**",
                _ => "**missed**",
            };
            format!("{target}{target_unit}: {verdict}")
        });
        let repeated = index > 0 && rows[index - 1].ours == row.ours;
        let cells = [
            (!repeated).then(|| row.label.clone()),
            (!repeated).then(|| median_and_range(ours, unit)),
            name_of_peer(row),
            row.against.first().map(|_| median_and_range(Summary::of(&against), unit)),
            relation,
            verdict,
        ];
        cells.map(Option::unwrap_or_default).into()
    };
    let head = ["Figure", "Median (range)", "Against", "Median (range)", "Ratio", "Target"];
    table(head.map(String::from).into(), &rows.iter().enumerate().map(cells).collect::<Vec<_>>())
}

fn points(chart: &Chart, samples: &Samples) -> String {
    let head = [chart.y_label()].into_iter().chain(chart.xs.iter().map(|&x| (chart.x_text)(x)));
    let text = |figure: &Figure| samples.get(*figure).map_or(FAILED.into(), |summary| rounded(summary.median));
    let cells =
        |(name, figures): &(String, Vec<Figure>)| [name.clone()].into_iter().chain(figures.iter().map(text)).collect();
    table(head.collect(), &chart.series.iter().map(cells).collect::<Vec<_>>())
}

pub(crate) fn machine() -> String {
    let cpuinfo = read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let sysctl = |name| read_to_string(format!("/proc/sys/{name}")).unwrap_or_else(|_| "unknown".into());
    format!(
        "{} × {}, Linux {}, `rmem_max` {}",
        std::thread::available_parallelism().map_or(1, usize::from),
        model.map_or(std::env::consts::ARCH, |(_, name)| name),
        sysctl("kernel/osrelease").trim().split(['-', '+']).next().unwrap_or_default(),
        sysctl("net/core/rmem_max").trim(),
    )
}
