//! Plots as SVG, each whole with its axes and legend, so that it can leave the page.

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use unicode_width::UnicodeWidthStr;

use super::axis::{Axis, Fitted};

/// Okabe and Ito's colours, which colour-blind readers can tell apart, with grey for their yellow.
const COLOURS: [RGBColor; 8] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
    RGBColor(153, 153, 153),
];
pub(super) const MOST_SERIES: usize = COLOURS.len();

// In pixels. Text is not measured, since the reader's browser chooses the font.
const WIDTH: i32 = 540;
const LEFT: i32 = 76;
const RIGHT: i32 = 28;
const CHART_HEIGHT: i32 = 250;
const TEXT_HEIGHT: i32 = 16;
const CHARACTER_WIDTH: i32 = 7;
const FONT: (&str, i32) = ("sans-serif", 16);

#[derive(Default)]
pub(super) struct Series {
    pub(super) name: String,
    pub(super) points: Vec<(f64, f64)>,
    /// The least and the greatest value behind a point that is a mean: `(x, least, greatest)`.
    pub(super) ranges: Vec<(f64, f64, f64)>,
}

impl Series {
    pub(super) fn new(name: &str, points: impl IntoIterator<Item = (f64, f64)>) -> Self {
        Self { name: name.into(), points: points.into_iter().collect(), ranges: Vec::new() }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Style {
    Lines,
    /// Lines with a dot at each point.
    Dots,
    Bars,
}

pub(super) struct Plot {
    pub(super) title: String,
    pub(super) style: Style,
    pub(super) across: Axis,
    pub(super) up: Axis,
    pub(super) series: Vec<Series>,
}

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

impl Plot {
    pub(super) fn lines(title: &str, across: Axis, up: Axis, series: Vec<Series>) -> Self {
        Self { title: title.into(), style: Style::Lines, across, up, series }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.series.iter().all(|series| series.points.is_empty())
    }

    pub(super) fn svg(&self) -> String {
        let points = || self.series.iter().flat_map(|series| &series.points);
        let tops = self.series.iter().flat_map(|series| &series.ranges).map(|range| range.2);
        let across = self.across.fit(points().map(|point| point.0), 1.02);
        let up =
            self.up.fit(points().map(|point| point.1).chain(tops), if self.style == Style::Bars { 1.1 } else { 1.03 });
        let room = (WIDTH - LEFT - RIGHT) / CHARACTER_WIDTH / across.ticks.len().max(1) as i32;
        let room = if matches!(self.across, Axis::Labels(..)) { room.max(5) as usize } else { usize::MAX };
        let labels: Vec<_> = across.ticks.iter().map(|(tick, label)| (*tick, wrap(label, room))).collect();
        let title_top =
            CHART_HEIGHT + 10 + TEXT_HEIGHT * labels.iter().map(|label| label.1.len()).max().unwrap_or(1) as i32;
        let legend = self.legend(title_top + TEXT_HEIGHT + 6);
        let height = legend.last().map_or(title_top, |entry| entry.0.1) + TEXT_HEIGHT + 4;

        let mut svg = String::new();
        let area = SVGBackend::with_string(&mut svg, (WIDTH as u32, height as u32)).into_drawing_area();
        let drawn = self.draw(&area, &across, &up, &labels).and_then(|()| {
            text(&area, &across.title, ((WIDTH + LEFT - RIGHT) / 2, title_top), HPos::Center)?;
            for ((x, y), name, colour) in legend {
                let half = if self.style == Style::Bars { 5 } else { 1 };
                area.draw(&Rectangle::new([(x, y + 6 - half), (x + 16, y + 7 + half)], colour.filled()))?;
                text(&area, &name, (x + 22, y), HPos::Left)?;
            }
            area.present()
        });
        drawn.expect("drawing into memory cannot fail");
        drop(area);
        svg
    }

    /// Each name with its place, in rows from `top` down.
    fn legend(&self, top: i32) -> Vec<((i32, i32), String, RGBColor)> {
        let (mut x, mut y, mut entries) = (LEFT, top, Vec::new());
        for (series, colour) in self.series.iter().zip(COLOURS) {
            if !series.name.is_empty() && !series.points.is_empty() {
                let name = cut(&series.name, ((WIDTH - LEFT - 22) / CHARACTER_WIDTH) as usize);
                let capitals = name.chars().filter(|c| c.is_uppercase()).count();
                let width = 22 + (name.width() + capitals / 2) as i32 * CHARACTER_WIDTH;
                if x + width > WIDTH {
                    (x, y) = (LEFT, y + TEXT_HEIGHT + 2);
                }
                entries.push(((x, y), name, colour));
                x += width + 14;
            }
        }
        entries
    }

    fn draw(&self, area: &Area, across: &Fitted, up: &Fitted, labels: &[(f64, Vec<String>)]) -> Drawn {
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area.split_vertically(CHART_HEIGHT + 6).0)
            .margin_top(10)
            .margin_left(4)
            .margin_right(RIGHT)
            .x_label_area_size(6)
            .y_label_area_size(LEFT - 4)
            .build_cartesian_2d(across.clone(), up.clone())?;
        let mut mesh = chart.configure_mesh();
        if self.style == Style::Bars {
            mesh.disable_x_mesh();
        }
        mesh.max_light_lines(0)
            .bold_line_style(RGBColor(228, 228, 228))
            .axis_style(RGBColor(110, 110, 110))
            .label_style(FONT)
            .x_labels(across.ticks.len())
            .y_labels(up.ticks.len())
            .x_label_formatter(&|_| String::new())
            .y_desc(&up.title)
            .draw()?;
        for (tick, lines) in labels {
            for (row, line) in lines.iter().enumerate() {
                let place = (chart.backend_coord(&(*tick, 0.0)).0, CHART_HEIGHT + 9 + TEXT_HEIGHT * row as i32);
                text(area, line, place, HPos::Center)?;
            }
        }

        let count = self.series.len() as f64;
        let bars: usize = self.series.iter().map(|series| series.points.len()).sum();
        let width = if self.style == Style::Bars { (0.8 / count).min(0.5) } else { 0.0 };
        for (index, (series, colour)) in self.series.iter().zip(COLOURS).enumerate() {
            let shift = (index as f64 - (count - 1.0) / 2.0) * width;
            if self.style == Style::Bars {
                let bar = |&(x, y): &(f64, f64)| [(x + shift - 0.46 * width, 0.0), (x + shift + 0.46 * width, y)];
                // Alone, each bar has the colour of its run's line in the other plots.
                let own = |x: f64| COLOURS.get(x as usize).filter(|_| count == 1.0 && labels.len() <= MOST_SERIES);
                let bar = |point: &(f64, f64)| Rectangle::new(bar(point), own(point.0).unwrap_or(&colour).filled());
                chart.draw_series(series.points.iter().map(bar))?;
                for (x, y) in series.points.iter().filter(|_| bars <= 14) {
                    let top = series.ranges.iter().find(|range| range.0 == *x).map_or(*y, |range| range.2);
                    let (x, top) = chart.backend_coord(&(x + shift, top));
                    text(area, &up.show(*y), (x, top - TEXT_HEIGHT), HPos::Center)?;
                }
            } else {
                let line = LineSeries::new(series.points.iter().copied(), colour.filled().stroke_width(2));
                chart.draw_series(line.point_size(if self.style == Style::Dots { 3 } else { 0 }))?;
            }
            for &(x, least, greatest) in &series.ranges {
                let [(x, bottom), (_, top)] = [least, greatest].map(|y| chart.backend_coord(&(x + shift, y)));
                let whisker = [(x - 3, top), (x + 3, top), (x, top), (x, bottom), (x - 3, bottom), (x + 3, bottom)];
                area.draw(&PathElement::new(
                    whisker,
                    if self.style == Style::Bars { RGBColor(60, 60, 60) } else { colour },
                ))?;
            }
        }
        Ok(())
    }
}

fn text(area: &Area, text: &str, top: (i32, i32), align: HPos) -> Drawn {
    area.draw_text(text, &TextStyle::from(FONT).pos(Pos::new(align, VPos::Top)), top)
}

fn cut(text: &str, room: usize) -> String {
    let fits = |&(end, _): &(usize, char)| text[..end].width() < room;
    match text.char_indices().take_while(fits).last() {
        Some((end, _)) if text.width() > room => format!("{}…", &text[..end]),
        _ => text.to_owned(),
    }
}

/// Up to three lines, broken after spaces and hyphens.
fn wrap(label: &str, room: usize) -> Vec<String> {
    let mut lines = vec![String::new()];
    for word in label.split_inclusive([' ', '-', '/']) {
        let (count, last) = (lines.len(), lines.len() - 1);
        if count == 3 || lines[last].is_empty() || lines[last].width() + word.trim_end().width() <= room {
            lines[last] += word;
        } else {
            lines.push(word.to_owned());
        }
    }
    lines.iter().map(|line| cut(line.trim_end(), room)).collect()
}
