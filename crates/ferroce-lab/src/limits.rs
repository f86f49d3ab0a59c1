//! The sizes past which a scenario is refused before anything runs. A release may raise them, never lower them.

use std::ops::RangeInclusive;
use std::time::Duration;

pub(crate) const FILE_BYTES: u64 = 1 << 20;
/// A topology, traffic or size file of another simulator.
pub(crate) const IMPORT_BYTES: u64 = 256 << 20;
/// Cases times the points of the sweep.
pub(crate) const RUNS: usize = 1_000;
pub(crate) const HOSTS: usize = 8_192;
/// The largest fat tree within `HOSTS`.
pub(crate) const FAT_TREE_K: usize = 32;
/// A packet must cross half the ring within its hop limit.
pub(crate) const RING_SWITCHES: usize = 64;
/// Leaves, or spines.
pub(crate) const TIER_SWITCHES: usize = 512;
pub(crate) const LINKS: usize = 200_000;
/// Bits a second.
pub(crate) const RATES: RangeInclusive<u64> = 1_000..=10_000_000_000_000;
pub(crate) const LINK_DELAY: Duration = Duration::from_secs(1);
pub(crate) const EVENTS: usize = 1_000;
pub(crate) const CABLES: usize = 1_000;
pub(crate) const WORKLOADS: usize = 1_000;
/// Flows of one run that start together. Each holds two QPs.
pub(crate) const FLOWS_AT_ONCE: f64 = 100_000.0;
/// A NIC has 65,536 QP numbers.
pub(crate) const FLOWS_OF_A_HOST: f64 = 60_000.0;
/// On wires and in queues, where each costs real memory.
pub(crate) const PACKETS_AT_ONCE: usize = 5_000_000;
/// Over the open flows. Each takes a slot in a send queue.
pub(crate) const WRITES_AT_ONCE: f64 = 2_000_000.0;
/// Flows of all runs. Each keeps a row of results.
pub(crate) const FLOWS: f64 = 5_000_000.0;
/// Data packets of all runs, without retransmissions: some hours of one core.
pub(crate) const PACKETS: f64 = 1e10;
/// Virtual time. It also ends a run that has no duration and never finishes.
pub(crate) const TIME: Duration = Duration::from_secs(60);
/// Of a switch. A queued packet costs real memory.
pub(crate) const BUFFER_BYTES: u64 = 1_000_000_000;
pub(crate) const FLOW_BYTES: u64 = 1_000_000_000_000;
pub(crate) const MESSAGE_BYTES: u64 = 1 << 30;
/// The captures of all runs, which wait in memory. Each run has an equal part.
pub(crate) const CAPTURE_BYTES: usize = 500_000_000;
