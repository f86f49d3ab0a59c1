//! The syntax of the `fault` option.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use ferroce_units::parse_rate_within;
use ferroce_units::{format_rate, format_time};

use super::script::Scripted;
use super::values::time_up_to;
use super::{Odds, Parsed, items, keyword, tidy};

const FORMS: &str = "the forms are loss=1%, reorder=1%, duplicate=1%, corrupt=0.1%, delay=200us, rate=1Gbps, \
                     drop@read-response:2, fail@reg_mr:5, port-down=200ms@1s, qp-error@send:10, reset@1s \
                     and move-gid@1s";
const MAX_DELAY: Duration = Duration::from_secs(10);
const RATES: RangeInclusive<u64> = 1_000..=1_000_000_000_000;

/// What is done to a device on purpose.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Faults {
    /// The odds that a packet is dropped.
    pub(crate) loss: Odds,
    /// The odds that a packet is overtaken by the next.
    pub(crate) reorder: Odds,
    /// The odds that a packet is sent twice.
    pub(crate) duplicate: Odds,
    /// The odds that one bit of a packet is flipped.
    pub(crate) corrupt: Odds,
    /// How long every packet is held back.
    pub(crate) delay: Duration,
    /// The most bits sent per second.
    pub(crate) rate: Option<u64>,
    pub(crate) script: Vec<Scripted>,
}

impl Faults {
    /// Whether the device is left alone.
    pub fn is_none(&self) -> bool {
        *self == Self::default()
    }

    /// Whether the seed matters.
    pub(crate) fn is_random(&self) -> bool {
        self.odds().next().is_some()
    }

    fn odds(&self) -> impl Iterator<Item = (&str, Odds)> {
        [("loss", self.loss), ("reorder", self.reorder), ("duplicate", self.duplicate), ("corrupt", self.corrupt)]
            .into_iter()
            .filter(|&(_, odds)| odds != Odds::NEVER)
    }

    /// Whether the unscripted fault called `name` is in force.
    fn has(&self, name: &str) -> bool {
        match name {
            "delay" => !self.delay.is_zero(),
            "rate" => self.rate.is_some(),
            _ => self.odds().any(|(known, _)| known == name),
        }
    }

    /// Adds the faults that `text` lists. One that is in force already is refused.
    pub(super) fn add(&mut self, text: &str) -> Parsed {
        if ["none", "off"].iter().any(|word| text.eq_ignore_ascii_case(word)) {
            *self = Self::default();
            return Ok(());
        }
        if items(text).next().is_none() {
            return Err(format!("no fault is named; {FORMS}"));
        }
        for (place, item) in items(text).enumerate() {
            if place > 0 && item.starts_with(|c: char| c.is_ascii_digit()) {
                return Err(format!(
                    "{item:?} is not a fault: commas separate faults, so write decimals with a point, and name \
                     the fault again for another packet"
                ));
            }
            self.add_one(item).map_err(|why| format!("in {item:?}, {why}"))?;
        }
        Ok(())
    }

    fn add_one(&mut self, item: &str) -> Parsed {
        let (fault, when) = item.split_once('@').map_or((item, None), |(fault, when)| (fault, Some(tidy(when))));
        let (name, value) = fault.split_once('=').map_or((fault, None), |(name, value)| (name, Some(tidy(value))));
        let name = keyword(name);
        if let Some(scripted) = Scripted::parse(&name, value, when)? {
            if !self.script.contains(&scripted) {
                self.script.push(scripted);
            }
            return Ok(());
        }
        if self.has(&name) {
            return Err(format!("{name} is given twice"));
        }
        if value.is_some_and(|value| value.contains('=')) {
            return Err("put a comma between two faults".to_owned());
        }
        let value = value.unwrap_or_default();
        let set = match &*name {
            "loss" => Odds::parse(value).map(|odds| self.loss = odds),
            "reorder" => Odds::parse(value).map(|odds| self.reorder = odds),
            "duplicate" => Odds::parse(value).map(|odds| self.duplicate = odds),
            "corrupt" => Odds::parse(value).map(|odds| self.corrupt = odds),
            "delay" | "rate" if when.is_some() => Err(format!("{name} holds for every packet, and takes no @")),
            "delay" => time_up_to(value, MAX_DELAY).map(|delay| self.delay = delay),
            "rate" => parse_rate_within(value, RATES).map(|rate| self.rate = Some(rate)),
            _ => Err(format!("{name:?} is not a fault")),
        };
        set.map_err(|why| format!("{why}; {FORMS}"))
    }
}

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts: Vec<_> = self.odds().map(|(name, odds)| format!("{name}={odds}")).collect();
        parts.extend((!self.delay.is_zero()).then(|| format!("delay={}", format_time(self.delay))));
        parts.extend(self.rate.map(|rate| format!("rate={}", format_rate(rate))));
        parts.extend(self.script.iter().map(Scripted::to_string));
        f.write_str(&parts.join(","))
    }
}
