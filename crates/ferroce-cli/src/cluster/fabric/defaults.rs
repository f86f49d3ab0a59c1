//! Turns a scenario's `[transport]` and its hosts' links into the device options of real hosts.

use std::time::Duration;

use anyhow::Result;
use ferroce::transport::{Oblivious, catalog};
use ferroce_lab::Fabric;
use ferroce_sim::Node;
use ferroce_units::{format_rate, format_time};

use crate::options::DeviceOptions;

/// What both `--line-rate` and `--fault rate` take.
const SLOWEST_LINE: u64 = 1_000_000;
const FASTEST_LINE: u64 = 1_000_000_000_000;
/// The most that `--base-rtt` takes.
const LONGEST_ROUND_TRIP: Duration = Duration::from_secs(1);
/// What two processes and the forwarder add to the fabric's own round trip.
const SOFTWARE_DELAY: Duration = Duration::from_micros(200);

/// Sets the options that the user has not, and checks that the device accepts them.
pub(super) fn apply(scenario: &Fabric, options: &mut DeviceOptions) -> Result<()> {
    let line_rate = format_rate(line_rate(scenario));
    // A NIC decides what to send next only when its link is free. A device that ran a window ahead of the link would
    // have its later requests and repairs wait behind all of that.
    options.add_default_fault(&format!("rate={line_rate}"))?;
    options.set_default("line-rate", line_rate);
    let base_rtt = scenario.topology.base_rtt(super::interface_mtu(scenario).into()) + SOFTWARE_DELAY;
    options.set_default("base-rtt", format_time(base_rtt.min(LONGEST_ROUND_TRIP)));
    options.set_default("ack-every", scenario.nics.ack_every.to_string());
    // Without a load balancing a transport has one path, but the user may choose one.
    let spraying = scenario.nics.transport.clone().with_multipath(Oblivious::default());
    options.set_default("paths", spraying.paths().to_string());
    for (key, default) in [("cc", "none"), ("multipath", "none"), ("recovery", "go-back-n")] {
        let choice = scenario.transport_keys.iter().find(|(known, _)| known == key);
        options.set_default(key, with_parameters(choice.map_or(default, |(_, it)| it), &scenario.transport_keys)?);
    }
    options.config().map(drop)
}

/// The highest rate that a host has at any time.
pub(super) fn line_rate(scenario: &Fabric) -> u64 {
    let is_host = |node| matches!(node, Node::Host(_));
    let of_hosts = scenario.events.iter().filter(|event| is_host(event.node) || event.peer.is_none_or(is_host));
    let rates = of_hosts.filter_map(|event| event.rate).chain(scenario.topology.host_rates());
    rates.fold(SLOWEST_LINE, u64::max).min(FASTEST_LINE)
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
