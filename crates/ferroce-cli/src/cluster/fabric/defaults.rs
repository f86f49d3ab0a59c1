//! Turns a scenario's `[transport]` into the device options of real hosts.

use std::ffi::OsString;

use anyhow::{Context, Result};
use ferroce_lab::Fabric;
use ferroce_soft::{Config, OPTIONS};
use ferroce_units::format_rate;

use crate::options::{DeviceOptions, plain};

/// The least that `--line-rate` takes.
const SLOWEST_LINE: u64 = 1_000_000;

/// The variable of each option that is not `given`, with a value that the device accepts.
pub(super) fn of(scenario: &Fabric, given: &DeviceOptions) -> Result<Vec<(&'static str, OsString)>> {
    let line_rate = scenario.topology.host_rates().into_iter().fold(SLOWEST_LINE, u64::max);
    let mut options =
        vec![("line-rate".into(), format_rate(line_rate)), ("ack-every".into(), scenario.nics.ack_every.to_string())];
    options.extend(choices(&scenario.transport_keys));
    let variable = |(name, value): (String, String)| {
        Config::default().set(&name, &value).map_err(plain)?;
        let option = OPTIONS.iter().find(|option| option.name == name);
        Ok((option.with_context(|| format!("there is no option --{name}"))?.variable, value.into()))
    };
    options.into_iter().filter(|(name, _)| !given.is_given(name)).map(variable).collect()
}

/// Each plain key is an option of the same name. The table of the algorithm that it chooses has that one's parameters.
fn choices(keys: &[(String, String)]) -> impl Iterator<Item = (String, String)> {
    let is_option = |key: &str| !key.contains('.') && !["mtu", "ack_every"].contains(&key);
    keys.iter().filter(move |(key, _)| is_option(key)).map(|(key, choice)| {
        let table = format!("{choice}.");
        let parameters = keys.iter().filter_map(|(key, value)| Some(format!(",{}={value}", key.strip_prefix(&table)?)));
        (key.replace('_', "-"), choice.clone() + &parameters.collect::<String>())
    })
}
