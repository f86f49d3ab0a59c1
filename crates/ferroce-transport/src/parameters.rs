//! An algorithm's parameters, as a user wrote them.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use ferroce_units::{format_rate, format_size, format_time};

/// The parameters that an option or a scenario gives to an algorithm.
///
/// Each method reads one, and gives `None` if the user left it out. A parameter that the algorithm never asks for is
/// reported to the user as unknown, so ask for all of them every time.
///
/// ```
/// use ferroce_transport::Parameters;
///
/// let mut parameters = Parameters::new([("gain", "1/16"), ("burst", "0")]);
/// assert_eq!(parameters.number("gain", 0.0..=1.0), Ok(Some(0.0625)));
/// assert_eq!(parameters.number("step", 0.0..=1.0), Ok(None));
/// let error = parameters.count("burst", 1..=64_u32).unwrap_err();
/// assert_eq!(error.to_string(), r#"burst: "0" is not a whole number from 1 to 64"#);
/// ```
#[derive(Clone, Debug, Default)]
pub struct Parameters {
    given: Vec<(String, String)>,
    known: Vec<String>,
}

/// What is wrong with a choice of algorithm.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ParameterError {
    /// The parameter at fault, if it is one.
    pub key: Option<String>,
    /// The cause.
    pub message: String,
}

impl ParameterError {
    /// A fault of the parameter `key`.
    pub fn new(key: &str, message: impl Into<String>) -> Self {
        Self { key: Some(key.into()), message: message.into() }
    }

    pub(crate) fn general(message: String) -> Self {
        Self { key: None, message }
    }
}

impl fmt::Display for ParameterError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.key.iter().try_for_each(|key| write!(f, "{key}: "))?;
        f.write_str(&self.message)
    }
}

impl std::error::Error for ParameterError {}

pub(crate) type Result<T> = std::result::Result<T, ParameterError>;

impl Parameters {
    /// Parameters with these keys and values.
    pub fn new<'a>(given: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        Self { given: given.into_iter().map(|(key, value)| (key.into(), value.into())).collect(), known: Vec::new() }
    }

    /// Any text.
    pub fn text(&mut self, key: &str) -> Option<&str> {
        if !self.known.iter().any(|known| known == key) {
            self.known.push(key.into());
        }
        self.given.iter().find(|(given, _)| given == key).map(|(_, value)| &**value)
    }

    /// A number, such as `1.5`, `20%` or `1/256`.
    pub fn number(&mut self, key: &str, range: RangeInclusive<f64>) -> Result<Option<f64>> {
        self.read(key, "a number", range, f64::to_string, |text| ferroce_units::parse_fraction(text).ok())
    }

    /// A whole number.
    pub fn count<T>(&mut self, key: &str, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: PartialOrd + fmt::Display + std::str::FromStr,
    {
        self.read(key, "a whole number", range, T::to_string, |text| text.trim().parse().ok())
    }

    /// Bytes, such as `4096` or `64KiB`.
    pub fn size(&mut self, key: &str, range: RangeInclusive<u64>) -> Result<Option<u64>> {
        self.read(key, "a size", range, |&size| format_size(size), |text| ferroce_units::parse_size(text).ok())
    }

    /// Bits a second, such as `40Gbps`.
    pub fn rate(&mut self, key: &str, range: RangeInclusive<f64>) -> Result<Option<f64>> {
        let parse = |text: &str| Some(ferroce_units::parse_rate(text).ok()? as f64);
        self.read(key, "a rate", range, |&rate| format_rate(rate as u64), parse)
    }

    /// A time, such as `50us`.
    pub fn time(&mut self, key: &str, range: RangeInclusive<Duration>) -> Result<Option<Duration>> {
        self.read(key, "a time", range, |&time| format_time(time), |text| ferroce_units::parse_time(text).ok())
    }

    fn read<T: PartialOrd>(
        &mut self,
        key: &str,
        what: &str,
        range: RangeInclusive<T>,
        show: impl Fn(&T) -> String,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(text) = self.text(key) else { return Ok(None) };
        let (least, most) = (show(range.start()), show(range.end()));
        let wrong = || ParameterError::new(key, format!("{text:?} is not {what} from {least} to {most}"));
        parse(text).filter(|value| range.contains(value)).map(Some).ok_or_else(wrong)
    }

    /// Lets `make` read them, and refuses those that it did not ask for.
    pub(crate) fn apply<T>(mut self, name: &str, make: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let made = make(&mut self)?;
        for (index, (key, _)) in self.given.iter().enumerate() {
            let problem = if self.given[..index].iter().any(|(earlier, _)| earlier == key) {
                "it is given twice".into()
            } else if self.known.is_empty() {
                format!("unknown key; {name} has no parameters")
            } else if !self.known.contains(key) {
                format!("unknown key; {name} has {}", self.known.join(", "))
            } else {
                continue;
            };
            return Err(ParameterError::new(key, problem));
        }
        Ok(made)
    }
}
