//! The axes of plots: their ranges, ticks and units.

use std::ops::Range;

use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, Ranged, ValueFormatter};
use plotters::coord::types::RangedCoordf64;

use crate::scale::{Scale, digits};

/// Labels past this many are thinned out.
const MOST_LABELS: usize = 12;

#[derive(Clone)]
pub(super) enum Axis {
    /// From zero, in the unit that suits the largest value.
    Linear(&'static str, Scale),
    Logarithmic(&'static str, Scale),
    /// From 0 to 100.
    Percent(&'static str),
    /// The values 0, 1, 2 and so on stand for these labels.
    Labels(String, Vec<String>),
}

/// An axis that has seen its values.
#[derive(Clone)]
pub(super) struct Fitted {
    pub(super) title: String,
    pub(super) ticks: Vec<(f64, String)>,
    /// What 1 on a tick stands for. Without it, the axis is logarithmic, and each tick names its own unit.
    unit: Option<f64>,
    scale: Scale,
    range: Range<f64>,
}

/// Without trailing zeros.
fn short(value: f64) -> String {
    digits(value).parse::<f64>().unwrap_or(value).to_string()
}

fn with_unit(value: f64, scale: Scale) -> String {
    let (unit, worth) = scale.unit(value);
    format!("{} {}", short(value / worth), typeset(unit)).trim_end().to_owned()
}

fn typeset(unit: &str) -> &str {
    if unit == "us" { "µs" } else { unit }
}

impl Fitted {
    /// A value as this axis would label it.
    pub(super) fn show(&self, value: f64) -> String {
        self.unit.map_or_else(|| with_unit(value, self.scale), |unit| short(value / unit))
    }
}

impl Axis {
    /// `room` is the factor by which the axis goes past the largest value.
    pub(super) fn fit(&self, values: impl Iterator<Item = f64>, room: f64) -> Fitted {
        let (least, most) = values.fold((f64::MAX, 1.0), |(least, most), value| (value.min(least), value.max(most)));
        let linear = |title, most: f64, unit: f64| {
            let ticks = RangedCoordf64::from(0.0..most * room).key_points(8);
            let ticks = ticks.into_iter().map(|tick| (tick, short(tick / unit))).collect();
            Fitted { title, ticks, unit: Some(unit), scale: Scale::FACTOR, range: 0.0..most * room }
        };
        match self {
            Self::Linear(name, scale) => match scale.unit(most) {
                ("", _) => linear(name.to_string(), most, 1.0),
                (unit, worth) => linear(format!("{name} ({})", typeset(unit)), most, worth),
            },
            Self::Percent(name) => linear(format!("{name} (%)"), 100.0, 1.0),
            Self::Logarithmic(name, scale) => {
                let least = least.clamp(1.0, most);
                let steps: &[f64] = if most / least < 200.0 { &[1.0, 2.0, 5.0] } else { &[1.0] };
                let marks: Vec<_> =
                    (0..16).flat_map(|power| steps.iter().map(move |step| step * 10f64.powi(power))).collect();
                let marks = &marks[marks.partition_point(|&mark| mark <= (least / room).max(1.0)) - 1..];
                let end = (marks[0] * (most / marks[0]).powf(room)).max(marks[0] * steps.get(1).unwrap_or(&10.0));
                let marks = &marks[..marks.partition_point(|&mark| mark <= end)];
                let ticks = marks
                    .iter()
                    .step_by(marks.len().div_ceil(9))
                    .map(|&mark| (mark, with_unit(mark, *scale)))
                    .collect();
                Fitted { title: name.to_string(), ticks, unit: None, scale: *scale, range: marks[0]..end }
            }
            Self::Labels(name, labels) => {
                let ticks = labels.iter().enumerate().step_by(labels.len().div_ceil(MOST_LABELS));
                let ticks = ticks.map(|(index, label)| (index as f64, label.clone())).collect();
                Fitted {
                    title: name.clone(),
                    ticks,
                    unit: Some(1.0),
                    scale: Scale::FACTOR,
                    range: -0.5..labels.len() as f64 - 0.5,
                }
            }
        }
    }
}

impl Ranged for Fitted {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (from, to): (i32, i32)) -> i32 {
        let place = |value: f64| if self.unit.is_none() { value.max(self.range.start).ln() } else { value };
        let part = (place(*value) - place(self.range.start)) / (place(self.range.end) - place(self.range.start));
        from + (f64::from(to - from) * part).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        self.ticks.iter().map(|(tick, _)| *tick).take(hint.max_num_points()).collect()
    }

    fn range(&self) -> Range<f64> {
        self.range.clone()
    }
}

impl ValueFormatter<f64> for Fitted {
    fn format_ext(&self, value: &f64) -> String {
        self.ticks.iter().find(|(tick, _)| tick == value).map_or(String::new(), |(_, label)| label.clone())
    }
}
