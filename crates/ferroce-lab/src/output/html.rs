//! The report as one page, which has no script and loads nothing.

use html_escape::encode_text;

use super::plot::Plot;
use super::table::{self, Column};
use super::{compare, traces};
use crate::{Report, Run};

/// How every page starts, by which a later run knows that it may replace it.
pub(super) const HEAD: &str = "<!DOCTYPE html>\n<!-- ferroce sim report -->\n";
/// Runs that get plots of their own, at about 50 KB each.
const PLOTTED_RUNS: usize = 40;
/// More than any page has.
pub(super) const MOST_FIGURES: usize = 500;

/// The page, and each of its figures as an SVG file.
pub(super) fn page(report: &Report) -> (String, Vec<String>) {
    let (runs, mut figures) = (&report.runs, Figures::default());
    let mut body = paragraph("conditions", &table::conditions(runs));
    body += &paragraph("description", &report.description);
    body.extend(table::troubles(runs).iter().map(|trouble| paragraph("trouble", trouble)));
    body += "<h2>Results</h2>\n";
    body.extend(table::tables(runs).iter().map(|columns| table(columns, runs.len())));
    let seeds = "Each value is the mean over the seeds. A whisker spans the least and the greatest.";
    body += &figures.section(
        "Across the runs",
        compare::averages_seeds(runs).then_some(seeds),
        compare::across_the_sweep(runs),
    );
    let classes =
        "Each point holds a twentieth of the completed flows or more, and stands at the largest of their sizes.";
    body += &figures.section("By flow size", Some(classes), compare::slowdown_by_size(runs));
    body += &figures.section("Distributions", None, compare::distributions(runs));
    body += "<h2>Over time</h2>\n";
    body.extend(runs.iter().take(PLOTTED_RUNS).enumerate().map(|(index, run)| figures.of_run(index, run, runs.len())));
    if runs.len() > PLOTTED_RUNS {
        body += &paragraph("note", &format!("These are the first {PLOTTED_RUNS} runs. series.csv has them all."));
    }
    let page = format!(
        "{HEAD}<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>{name}</title>\n<style>\n{style}</style>\n</head>\n<body>\n<h1>{name}</h1>\n{body}\
         <h2>Scenario</h2>\n<pre>{source}</pre>\n<p class=\"note\">ferroce {version}</p>\n</body>\n</html>\n",
        name = encode_text(&report.name),
        style = include_str!("report.css"),
        source = encode_text(&report.source),
        version = env!("CARGO_PKG_VERSION"),
    );
    (page, figures.0)
}

fn paragraph(class: &str, text: &str) -> String {
    format!("<p class=\"{class}\">{}</p>\n", encode_text(text))
}

fn table(columns: &[Column], rows: usize) -> String {
    let row = |tag: &str, text: &dyn Fn(&Column) -> &String| {
        let cell = |column: &Column| {
            let class = if column.names { " class=\"name\"" } else { "" };
            format!("<{tag}{class}>{}</{tag}>", encode_text(text(column)))
        };
        format!("<tr>{}</tr>\n", columns.iter().map(cell).collect::<String>())
    };
    let body: String = (0..rows).map(|index| row("td", &|column| &column.cells[index])).collect();
    format!("<div class=\"scroll\"><table>\n{}{body}</table></div>\n", row("th", &|column| &column.heading))
}

/// The SVG of each figure so far, which are numbered through the page.
#[derive(Default)]
struct Figures(Vec<String>);

impl Figures {
    fn add(&mut self, plots: Vec<Plot>) -> Option<String> {
        let figure = |plot: &Plot| {
            self.0.push(plot.svg());
            let (number, title) = (self.0.len(), encode_text(&plot.title));
            format!("<figure><figcaption><span>{number}</span> {title}</figcaption>{}</figure>\n", self.0[number - 1])
        };
        let figures: String = plots.iter().filter(|plot| !plot.is_empty()).map(figure).collect();
        (!figures.is_empty()).then(|| format!("<div class=\"plots\">\n{figures}</div>\n"))
    }

    fn section(&mut self, title: &str, note: Option<&str>, plots: Vec<Plot>) -> String {
        let note = note.map_or(String::new(), |note| paragraph("note", note));
        self.add(plots).map_or(String::new(), |figures| format!("<h2>{title}</h2>\n{note}{figures}"))
    }

    fn of_run(&mut self, index: usize, run: &Run, runs: usize) -> String {
        let capture = run.detail.capture.as_ref().map_or(String::new(), |capture| {
            paragraph("note", &format!("{} holds the link {}.", super::capture_name(index), capture.link))
        });
        let title = [format!("Run {}", index + 1), run.label()].join(": ");
        format!(
            "<details{}><summary>{}</summary>\n{}{capture}</details>\n",
            if runs <= 4 || index == 0 { " open" } else { "" },
            encode_text(title.trim_end_matches(": ")),
            self.add(traces::over_time(run)).unwrap_or_default(),
        )
    }
}
