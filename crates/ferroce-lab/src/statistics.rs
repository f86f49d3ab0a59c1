//! Distributions and fairness.

use hdrhistogram::Histogram;
use serde::Serialize;

/// A distribution in a few figures. Percentiles are values that occurred: the nearest rank.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Spread {
    /// The arithmetic mean.
    pub mean: f64,
    /// The median.
    pub p50: f64,
    /// The 95th percentile.
    pub p95: f64,
    /// The 99th percentile.
    pub p99: f64,
    /// The largest value.
    pub max: f64,
    /// The value at each half per cent, for plots.
    #[serde(skip)]
    pub(crate) curve: Vec<f64>,
}

impl Spread {
    const STEPS: u64 = 200;

    /// `ranked` gives the value of a rank from 1 to `count`.
    fn new(count: u64, mean: f64, ranked: impl Fn(u64) -> f64) -> Option<Self> {
        let at = |step: u64| ranked((count * step).div_ceil(Self::STEPS).max(1));
        let curve: Vec<f64> = (count > 0).then(|| (0..=Self::STEPS).map(at).collect())?;
        Some(Self { mean, p50: curve[100], p95: curve[190], p99: curve[198], max: curve[200], curve })
    }

    pub(crate) fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<f64> = values.collect();
        values.sort_by(f64::total_cmp);
        let mean = values.iter().sum::<f64>() / values.len() as f64;
        Self::new(values.len() as u64, mean, |rank| values[rank as usize - 1])
    }

    /// Several distributions as one, in which each has the same weight.
    pub(crate) fn pooled(mut parts: Vec<Self>) -> Option<Self> {
        if parts.len() == 1 { parts.pop() } else { Self::of(parts.into_iter().flat_map(|part| part.curve)) }
    }

    /// For samples of something whose exact maximum is known.
    pub(crate) fn with_max(mut self, max: f64) -> Self {
        for value in self.curve.iter_mut().chain([&mut self.mean, &mut self.p50, &mut self.p95, &mut self.p99]) {
            *value = value.min(max);
        }
        Self { max, ..self }
    }

    /// For values too many to keep.
    pub(crate) fn of_histogram(values: &Histogram<u64>) -> Option<Self> {
        let ranked = |rank| values.value_at_quantile((rank as f64 - 0.5) / values.len() as f64) as f64;
        Self::new(values.len(), values.mean(), ranked)
    }
}

/// Jain's index: 1 when all rates are equal, and 1/n when one of n has everything.
pub(crate) fn fairness(rates: &[f64]) -> Option<f64> {
    let (sum, squares) = rates.iter().fold((0.0, 0.0), |(sum, squares), rate| (sum + rate, squares + rate * rate));
    (rates.len() > 1 && squares > 0.0).then(|| (sum * sum / (rates.len() as f64 * squares)).min(1.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_the_nearest_rank() {
        let spread = Spread::of((1..=20).rev().map(f64::from)).unwrap();
        assert_eq!([spread.mean, spread.p50, spread.p95, spread.p99, spread.max], [10.5, 10.0, 19.0, 20.0, 20.0]);
        let mut histogram = Histogram::new(3).unwrap();
        (1..=20).for_each(|value| histogram.record(value).unwrap());
        assert_eq!(Spread::of_histogram(&histogram).unwrap().curve, spread.curve);
        assert_eq!(Spread::of([].into_iter()), None);
    }

    #[test]
    fn fairness_spans_one_nth_to_one() {
        assert_eq!(fairness(&[5.0, 5.0]), Some(1.0));
        assert_eq!(fairness(&[8.0, 0.0, 0.0, 0.0]), Some(0.25));
        assert_eq!(fairness(&[0.0, 0.0]), None);
    }
}
