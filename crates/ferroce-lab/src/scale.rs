//! Figures for people to read, in the unit that suits them.

/// Three significant digits, or all that stand before the point.
pub(crate) fn digits(value: f64) -> String {
    let decimals = if value == 0.0 { 0.0 } else { 2.0 - (value.abs() * 1.0005).log10().floor() };
    format!("{value:.*}", decimals.clamp(0.0, 9.0) as usize)
}

/// A scale for one kind of quantity: its units, each a thousand times the one before.
#[derive(Clone, Copy)]
pub(crate) struct Scale(&'static [&'static str]);

impl Scale {
    pub(crate) const BITS_A_SECOND: Self = Self(&["b/s", "Kb/s", "Mb/s", "Gb/s", "Tb/s"]);
    pub(crate) const NANOSECONDS: Self = Self(&["ns", "us", "ms", "s"]);
    pub(crate) const BYTES: Self = Self(&["B", "KB", "MB", "GB", "TB"]);
    pub(crate) const FACTOR: Self = Self(&[""]);

    /// The unit that suits `value`, and its worth.
    pub(crate) fn unit(self, value: f64) -> (&'static str, f64) {
        let step = (1..self.0.len()).take_while(|&step| value >= 0.9995 * 1e3f64.powi(step as i32)).count();
        (self.0[step], 1e3f64.powi(step as i32))
    }

    /// `39.2 Gb/s`
    pub(crate) fn show(self, value: f64) -> String {
        match self.unit(value) {
            (unit, 1.0) => format!("{value:.0} {unit}"),
            (unit, worth) => format!("{} {unit}", digits(value / worth)),
        }
    }

    /// As a scenario would write it: `1.5KB`.
    pub(crate) fn write(self, value: u64) -> String {
        let (unit, worth) = self.unit(value as f64);
        format!("{}{}", value as f64 / worth, unit.replace("b/s", "bps"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_have_three_digits() {
        assert_eq!(Scale::BITS_A_SECOND.show(39.216e9), "39.2 Gb/s");
        assert_eq!(Scale::BYTES.show(999_900.0), "1.00 MB");
        assert_eq!(Scale::BYTES.show(0.0), "0 B");
        assert_eq!(Scale::NANOSECONDS.show(99_990.0), "100 us");
        assert_eq!(Scale::BITS_A_SECOND.write(2_500_000_000), "2.5Gbps");
    }
}
