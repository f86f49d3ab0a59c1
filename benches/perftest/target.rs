//! Summing up rounds, and judging them.

use std::fmt;

/// The values of a figure's rounds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Summary {
    pub(crate) least: f64,
    pub(crate) median: f64,
    pub(crate) most: f64,
}

impl Summary {
    pub(crate) fn of(values: &[f64]) -> Option<Self> {
        let mut sorted = values.to_vec();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len().checked_sub(1)?;
        let median = sorted[last / 2].midpoint(sorted[last.div_ceil(2)]);
        Some(Self { least: sorted[0], median, most: sorted[last] })
    }
}

/// For each round, the greatest of the figures' values.
pub(crate) fn greatest(figures: &[&[f64]]) -> Vec<f64> {
    let rounds = figures.iter().map(|values| values.len()).min().unwrap_or(0);
    (0..rounds).map(|round| figures.iter().map(|values| values[round]).fold(f64::MIN, f64::max)).collect()
}

/// How a figure is held against another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Relation {
    Ratio,
    Excess,
}

impl Relation {
    /// Relates the values within each round, since the machine's speed changes between rounds.
    pub(crate) fn between(self, ours: &[f64], against: &[f64]) -> Option<Summary> {
        let relate = |(ours, against): (&f64, &f64)| match self {
            Self::Ratio => ours / against,
            Self::Excess => ours - against,
        };
        Summary::of(&ours.iter().zip(against).map(relate).collect::<Vec<_>>())
    }
}

/// Three significant digits, but no more than three decimals.
pub(crate) fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().take_while(|&&limit| value != 0.0 && value.abs() < limit).count();
    format!("{value:.decimals$}")
}

/// A bound on the median of a relation, or of a figure that stands alone.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Target {
    AtLeast(f64),
    AtMost(f64),
    Below(f64),
    /// Zero in every round.
    Never,
}

impl Target {
    pub(crate) fn is_met(self, summary: Summary) -> bool {
        let value = summary.median;
        match self {
            Self::AtLeast(bound) => value >= bound,
            Self::AtMost(bound) => value <= bound,
            Self::Below(bound) => value < bound,
            Self::Never => summary.most == 0.0,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtLeast(bound) => write!(f, "≥ {bound}"),
            Self::AtMost(bound) => write!(f, "≤ {bound}"),
            Self::Below(bound) => write!(f, "< {bound}"),
            Self::Never => f.write_str("never"),
        }
    }
}
