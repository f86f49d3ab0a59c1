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
    /// What 1 on a tick stands for.
    pub(super) unit: f64,
    range: Range<f64>,
    logarithmic: bool,
}

/// Without trailing zeros.
pub(super) fn short(value: f64) -> String {
    digits(value).parse::<f64>().unwrap_or(value).to_string()
}

impl Axis {
    /// `room` is the factor by which a linear axis goes past the largest value.
    pub(super) fn fit(&self, values: impl Iterator<Item = f64>, room: f64) -> Fitted {
        let (least, most) = values.fold((f64::MAX, 1.0), |(least, most), value| (value.min(least), value.max(most)));
        let linear = |title, most: f64, unit: f64| {
            let ticks = RangedCoordf64::from(0.0..most * room).key_points(8);
            let ticks = ticks.into_iter().map(|tick| (tick, short(tick / unit))).collect();
            Fitted { title, ticks, unit, range: 0.0..most * room, logarithmic: false }
        };
        match self {
            Self::Linear(name, scale) => match scale.unit(most) {
                ("", _) => linear(name.to_string(), most, 1.0),
                (unit, worth) => linear(format!("{name} ({unit})"), most, worth),
            },
            Self::Percent(name) => linear(format!("{name} (%)"), 100.0, 1.0),
            Self::Logarithmic(name, scale) => {
                let least = least.clamp(1.0, most);
                let steps: &[f64] = if most / least < 200.0 { &[1.0, 2.0, 5.0] } else { &[1.0] };
                let marks: Vec<_> =
                    (0..16).flat_map(|power| steps.iter().map(move |step| step * 10f64.powi(power))).collect();
                let first = marks.partition_point(|&mark| mark <= least) - 1;
                let last = marks.partition_point(|&mark| mark < most).clamp(first + 1, marks.len() - 1);
                let tick = |&mark: &f64| {
                    let (unit, worth) = scale.unit(mark);
                    (mark, format!("{} {unit}", short(mark / worth)).trim_end().to_owned())
                };
                let ticks = marks[first..=last].iter().step_by((last - first).div_ceil(8)).map(tick).collect();
                Fitted {
                    title: name.to_string(),
                    ticks,
                    unit: 1.0,
                    range: marks[first]..marks[last],
                    logarithmic: true,
                }
            }
            Self::Labels(name, labels) => {
                let ticks = labels.iter().enumerate().step_by(labels.len().div_ceil(MOST_LABELS));
                let ticks = ticks.map(|(index, label)| (index as f64, label.clone())).collect();
                Fitted {
                    title: name.clone(),
                    ticks,
                    unit: 1.0,
                    range: -0.5..labels.len() as f64 - 0.5,
                    logarithmic: false,
                }
            }
        }
    }
}

impl Ranged for Fitted {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (from, to): (i32, i32)) -> i32 {
        let place = |value: f64| if self.logarithmic { value.max(self.range.start).ln() } else { value };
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
