//! Typed reading of the tree. Opening a table names all of its keys, so that no key goes unread.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::tree::{FormatError, Node, Result, Value, canonical, join};
use crate::error::suggest;
use crate::limits;
use crate::scale::Scale;

/// A key, which the file may or may not have.
#[derive(Clone)]
pub(super) struct Field<'a> {
    path: String,
    /// The key's line, or that of the table which lacks it.
    line: usize,
    node: Option<&'a Node>,
}

/// A field's value if it has one, with what to say if it must.
pub(super) struct Read<T> {
    value: Option<T>,
    missing: FormatError,
}

impl<T> Read<T> {
    pub(super) fn optional(self) -> Option<T> {
        self.value
    }

    pub(super) fn or(self, default: T) -> T {
        self.value.unwrap_or(default)
    }

    pub(super) fn required(self) -> Result<T> {
        self.value.ok_or(self.missing)
    }

    pub(super) fn map<U>(self, change: impl FnOnce(T) -> U) -> Read<U> {
        Read { value: self.value.map(change), missing: self.missing }
    }

    /// Changes a default in place.
    pub(super) fn set(self, target: &mut T) {
        if let Some(value) = self.value {
            *target = value;
        }
    }
}

impl<'a> Field<'a> {
    pub(super) fn new(path: &str, node: &'a Node) -> Self {
        Self { path: path.to_owned(), line: node.line, node: Some(node) }
    }

    pub(super) fn value(&self) -> Option<&'a Value> {
        self.node.map(|node| &node.value)
    }

    pub(super) fn line(&self) -> usize {
        self.line
    }

    pub(super) fn is_given(&self) -> bool {
        self.node.is_some()
    }

    pub(super) fn fault(&self, problem: impl AsRef<str>) -> FormatError {
        FormatError { line: self.line, message: format!("{}: {}", self.path, problem.as_ref()) }
    }

    pub(super) fn ensure(&self, holds: bool, problem: impl FnOnce() -> String) -> Result<()> {
        if holds { Ok(()) } else { Err(self.fault(problem())) }
    }

    pub(super) fn expected(&self, what: &str) -> FormatError {
        match self.value() {
            Some(value) => self.fault(format!("expected {what}, found {value}")),
            None => self.fault(format!("missing; expected {what}")),
        }
    }

    /// One key of this table, before the others are known.
    pub(super) fn peek(&self, key: &str) -> Self {
        let node = self.node.and_then(|node| node.get(key));
        Self { path: join(&self.path, key), line: node.map_or(self.line, |node| node.line), node }
    }

    /// Refuses this table if it has a key other than `keys`.
    pub(super) fn only(&self, keys: &[&str]) -> Result<()> {
        match self.value() {
            None => Ok(()),
            Some(Value::Table(entries)) => match entries.iter().find(|(key, _)| !keys.contains(&key.as_str())) {
                Some((key, _)) => Err(self.peek(key).fault(format!("unknown key; {}", suggest(key, "keys", keys)))),
                None => Ok(()),
            },
            Some(_) => Err(self.expected(&format!("a table with the keys {}", keys.join(", ")))),
        }
    }

    /// All keys of this table. A table that is absent is an empty one.
    pub(super) fn table<const N: usize>(&self, keys: [&str; N]) -> Result<[Self; N]> {
        self.only(&keys)?;
        Ok(keys.map(|key| self.peek(key)))
    }

    /// The `kind` of this table, whose keys are then `common` and those of that kind.
    pub(super) fn kind(&self, common: &[&str], kinds: &[(&'static str, &[&str])]) -> Result<&'static str> {
        let names: Vec<_> = kinds.iter().map(|(name, _)| *name).collect();
        let kind = self.peek("kind").choice(&names)?;
        // Without a kind, any kind's keys pass, so that a misspelt `kind` is what gets reported.
        let mut keys = common.to_vec();
        for (_, own) in kinds.iter().filter(|(name, _)| kind.value.is_none_or(|kind| kind == *name)) {
            keys.extend(own.iter().filter(|key| !keys.contains(key)).collect::<Vec<_>>());
        }
        self.only(&keys)?;
        kind.required()
    }

    /// Each value in this table and in those within it, with its dotted key, as the file spells them.
    pub(super) fn flatten(&self) -> Vec<(String, String)> {
        let Some(Value::Table(entries)) = self.value() else { return Vec::new() };
        let flat = |(key, node): &(String, Node)| match &node.value {
            Value::Text(text) | Value::Number(text) => vec![(key.clone(), text.trim().to_owned())],
            Value::Switch(on) => vec![(key.clone(), on.to_string())],
            _ => self.peek(key).flatten().into_iter().map(|(inner, value)| (format!("{key}.{inner}"), value)).collect(),
        };
        entries.iter().flat_map(flat).collect()
    }

    /// The items of a list. A single value is a list of one.
    pub(super) fn items(&self) -> Vec<Self> {
        let item = |node: &'a Node| Self::new(&self.path, node);
        match self.value() {
            Some(Value::List(items)) => items.iter().map(item).collect(),
            _ => self.node.into_iter().map(item).collect(),
        }
    }

    /// Reads a string or a number with `parse`, whose `None` means that it is not `what`.
    pub(super) fn read<T>(&self, what: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<Read<T>> {
        let value = match self.value() {
            None => None,
            Some(Value::Text(text) | Value::Number(text)) => Some(parse(text).ok_or_else(|| self.expected(what))?),
            Some(_) => return Err(self.expected(what)),
        };
        Ok(Read { value, missing: self.expected(what) })
    }

    pub(super) fn whole(&self, range: RangeInclusive<u64>) -> Result<Read<u64>> {
        let what = format!("a whole number from {} to {}", range.start(), range.end());
        self.read(&what, |text| text.trim().parse().ok().filter(|number| range.contains(number)))
    }

    pub(super) fn count(&self, range: RangeInclusive<usize>) -> Result<Read<usize>> {
        Ok(self.whole(*range.start() as u64..=*range.end() as u64)?.map(|number| number as usize))
    }

    pub(super) fn rate(&self) -> Result<Read<u64>> {
        let what = "a rate from 1Kbps to 10Tbps, such as \"40Gbps\" (bps, Kbps, Mbps, Gbps, Tbps: always bits)";
        // In format 1, letter case is free even here: "40GBps" is bits.
        let parse = |text: &str| ferroce_units::parse_rate(&text.replace("Bps", "bps")).ok();
        self.read(what, |text| parse(text).filter(|rate| limits::RATES.contains(rate)))
    }

    pub(super) fn time_in(&self, range: RangeInclusive<Duration>) -> Result<Read<Duration>> {
        let [from, to] = [range.start(), range.end()].map(|time| Scale::NANOSECONDS.write(time.as_nanos() as u64));
        let what = format!("a time from {from} to {to}, such as \"2us\" (ns, us, ms, s)");
        self.read(&what, |text| ferroce_units::parse_time(text).ok().filter(|time| range.contains(time)))
    }

    pub(super) fn time(&self) -> Result<Read<Duration>> {
        self.time_in(Duration::ZERO..=limits::TIME)
    }

    /// A time that something waits or lasts, and so is not zero.
    pub(super) fn period(&self) -> Result<Read<Duration>> {
        self.time_in(Duration::from_micros(1)..=limits::TIME)
    }

    pub(super) fn size(&self, range: RangeInclusive<u64>) -> Result<Read<u64>> {
        let [from, to] = [range.start(), range.end()].map(|&bytes| Scale::BYTES.write(bytes));
        let what = format!("a size from {from} to {to}, such as \"200KB\" (B, KB, MB, GB, KiB, MiB, GiB)");
        self.read(&what, |text| ferroce_units::parse_size(text).ok().filter(|size| range.contains(size)))
    }

    pub(super) fn fraction(&self) -> Result<Read<f64>> {
        let what = "a fraction from 0 to 1, such as 0.01, \"1%\" or \"1/256\"";
        self.read(what, |text| ferroce_units::parse_fraction(text).ok().filter(|&fraction| fraction <= 1.0))
    }

    /// A fraction that something is multiplied or divided by, and so is not zero.
    pub(super) fn factor(&self) -> Result<Read<f64>> {
        let what = "a fraction above 0 and up to 1, such as 0.7, \"70%\" or \"1/256\"";
        self.read(what, |text| {
            ferroce_units::parse_fraction(text).ok().filter(|&fraction| fraction > 0.0 && fraction <= 1.0)
        })
    }

    /// Text that is shown on terminals and in reports.
    pub(super) fn name(&self) -> Result<Read<String>> {
        let fits = |text: &str| (1..=100).contains(&text.chars().count()) && !text.contains(char::is_control);
        self.read("1 to 100 characters on one line", |text| fits(text).then(|| text.to_owned()))
    }

    /// One of `names`, in any letter case and with `_` or `-`.
    pub(super) fn choice(&self, names: &[&'static str]) -> Result<Read<&'static str>> {
        let find = |text: &str| names.iter().copied().find(|name| *name == canonical(text));
        if let Some(value @ Value::Text(text)) = self.value()
            && find(text).is_none()
        {
            return Err(self.fault(format!("unknown value {value}; {}", suggest(text, "values", names))));
        }
        self.read(&format!("one of {}", names.join(", ")), find)
    }

    pub(super) fn switch(&self, default: bool) -> Result<bool> {
        match self.value() {
            None => Ok(default),
            Some(Value::Switch(on)) => Ok(*on),
            Some(_) => Err(self.expected("true or false")),
        }
    }

    /// The keys of a feature that is `false`, `true` or a table of settings, if it is on.
    pub(super) fn feature<const N: usize>(&self, default: bool, keys: [&str; N]) -> Result<Option<[Self; N]>> {
        match self.value() {
            Some(Value::Table(_)) => self.table(keys).map(Some),
            None | Some(Value::Switch(_)) => Ok(self.switch(default)?.then(|| keys.map(|key| self.peek(key)))),
            Some(_) => Err(self.expected(&format!("true, false or a table with the keys {}", keys.join(", ")))),
        }
    }
}
