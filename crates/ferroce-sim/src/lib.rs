//! A deterministic RoCE fabric in virtual time, under the transport that ferroce runs on real sockets.
//!
//! Describe a [`Topology`] and its switches ([`SwitchSpec`]), and run flows on it with a [`Simulation`], or
//! programs with a `Cluster`. One seed gives one result, bit for bit.
//!
//! ```
//! use std::time::Duration;
//! use ferroce_sim::{FlowOptions, LinkSpec, NicSpec, Notice, Simulation, SwitchSpec, Topology};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let link = LinkSpec::new(100_000_000_000, Duration::from_micros(1));
//! let mut sim = Simulation::new(&Topology::star(2, link)?, &SwitchSpec::default(), &NicSpec::default(), 1)?;
//! let flow = sim.open_flow(0, 1, &FlowOptions::default())?;
//! sim.post(flow, 1_000_000, 7)?;
//! assert!(matches!(sim.run_until(Duration::MAX)?, Some(Notice::Completed { tag: 7, .. })));
//! assert_eq!(sim.now().as_micros(), 90);
//! # Ok(())
//! # }
//! ```
//!
//! In the other examples, `sim` has three hosts on one switch, with such links, and `flow` is from host 0 to host 1.
//! A `cluster` has two.

#![warn(missing_debug_implementations)]

#[cfg(feature = "cluster")]
mod cluster;
mod emulation;
mod error;
mod flows;
mod network;
mod nic;
mod rng;
mod switch;
mod topology;

#[cfg(feature = "cluster")]
pub use cluster::{Cluster, RealTime, Scope, Task, VirtualTime};
pub use emulation::{Delivery, Emulation, RoceFrame};
pub use error::Error;
pub use ferroce_provider::{Counters, Mtu};
pub use ferroce_transport as transport;
pub use flows::{FlowId, FlowOptions, Notice, RoundTrip, SendLimits, Simulation};
pub use network::{Deadlock, LinkEvent, Network, PortId, PortStats, SwitchStats};
pub use nic::NicSpec;
pub use switch::{Ecn, Pfc, Routing, SwitchSpec, Threshold};
pub use topology::{LinkSpec, Node, Topology};
