//! Turns a scenario's `[transport]` into the device options of real hosts.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

use anyhow::Result;
use ferroce::transport::{Oblivious, catalog};
use ferroce_lab::Fabric;
use ferroce_soft::{Config, OPTIONS};
use ferroce_units::{format_rate, format_time};

use crate::options::{DeviceOptions, plain};

/// The least that `--line-rate` takes, and the most that `--base-rtt` does.
const SLOWEST_LINE: u64 = 1_000_000;
const LONGEST_ROUND_TRIP: Duration = Duration::from_secs(1);
/// What two processes and the forwarder add to the fabric's own round trip.
const SOFTWARE_DELAY: Duration = Duration::from_micros(200);

/// The variable of each option that the scenario sets and that is not `given`, with a value that the device accepts.
pub(super) fn of(scenario: &Fabric, given: &DeviceOptions) -> Result<Vec<(&'static str, OsString)>> {
    let line_rate = scenario.topology.host_rates().into_iter().fold(SLOWEST_LINE, u64::max);
    let base_rtt = scenario.topology.base_rtt(super::interface_mtu(scenario).into()) + SOFTWARE_DELAY;
    let mut values = BTreeMap::from([
        ("line-rate", format_rate(line_rate)),
        ("base-rtt", format_time(base_rtt.min(LONGEST_ROUND_TRIP))),
        ("ack-every", scenario.nics.ack_every.to_string()),
        // The scenario may have one path, and the user choose to spray.
        ("paths", scenario.nics.transport.clone().with_multipath(Oblivious::default()).paths().to_string()),
    ]);
    for (key, default) in [("cc", "none"), ("multipath", "none"), ("recovery", "go-back-n")] {
        let choice = scenario.transport_keys.iter().find(|(known, _)| known == key);
        values.insert(key, with_parameters(choice.map_or(default, |(_, choice)| choice), &scenario.transport_keys)?);
    }
    let options = OPTIONS.iter().filter(|option| !given.is_given(option.name));
    let settings = options.filter_map(|option| Some((option, values.remove(option.name)?))).map(|(option, value)| {
        Config::default().set(option.name, &value).map_err(plain)?;
        Ok((option.variable, value.into()))
    });
    settings.collect()
}

/// An algorithm and the keys of its table, as an option takes them: `dcqcn,g=0.01`.
fn with_parameters(choice: &str, keys: &[(String, String)]) -> Result<String> {
    let is_plugin = catalog::is_plugin(choice);
    let name = if is_plugin { catalog::plugin_name(choice)? } else { choice.to_lowercase().replace('_', "-") };
    let parameters = keys.iter().filter_map(|(key, value)| {
        // To a built-in algorithm's table, "40GBps" is bits too.
        let value = if is_plugin { value.clone() } else { value.replace("Bps", "bps") };
        Some(format!(",{}={value}", key.strip_prefix(&name)?.strip_prefix('.')?))
    });
    Ok(choice.to_owned() + &parameters.collect::<String>())
}
