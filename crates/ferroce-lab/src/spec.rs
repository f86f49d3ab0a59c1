//! One run, as the format describes it and the simulator needs it.

use std::time::Duration;

use ferroce_provider::Mtu;
use ferroce_sim::{LinkEvent, Node, SwitchSpec, Topology};
use ferroce_transport::catalog::Named;
use ferroce_transport::{CongestionControl, LoadBalancing, Transport};

use crate::workload::{Cost, Workload};

/// A run's place among those of its scenario.
pub(crate) struct Point {
    pub(crate) case: Option<String>,
    pub(crate) values: Vec<(String, String)>,
}

#[derive(Debug)]
pub(crate) struct Spec {
    pub(crate) seed: u64,
    /// Without one, the run ends with its last flow.
    pub(crate) duration: Option<Duration>,
    pub(crate) warmup: Duration,
    pub(crate) topology: Topology,
    pub(crate) switch: SwitchSpec,
    pub(crate) events: Vec<LinkEvent>,
    pub(crate) transport: TransportSpec,
    pub(crate) workloads: Vec<Workload>,
    pub(crate) capture: CaptureSpec,
    pub(crate) cost: Cost,
}

#[derive(Debug)]
pub(crate) struct TransportSpec {
    pub(crate) transport: Transport,
    /// One for each of `ROLES`.
    pub(crate) choices: [Choice; 2],
    /// The longest timeout that the file gives its loss recovery.
    pub(crate) patience: Duration,
    pub(crate) mtu: Mtu,
    pub(crate) ack_every: u64,
    /// The table as the file spells it, but for the absolute paths of plug-ins.
    pub(crate) keys: Vec<(String, String)>,
}

/// A choice of algorithm that a Rust program can make in the file's place.
pub(crate) struct Role {
    pub(crate) key: &'static str,
    pub(crate) plural: &'static str,
    /// Of `Scenario`.
    pub(crate) method: &'static str,
}

pub(crate) const ROLES: [Role; 2] = [
    Role { key: "transport.cc", plural: "controllers", method: "with_controller" },
    Role { key: "transport.multipath", plural: "load balancers", method: "with_multipath" },
];

/// The name by which a file leaves the choice to the program.
pub(crate) const CUSTOM: &str = "custom";

#[derive(Clone, Debug)]
pub(crate) struct Choice {
    pub(crate) name: String,
    pub(crate) line: usize,
    /// Whether a sweep shows this name, and not what the file wrote.
    pub(crate) relabel: bool,
}

/// The algorithms of a program's that one run takes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Supplied<'a> {
    pub(crate) controller: Option<&'a Named<dyn CongestionControl>>,
    pub(crate) balancer: Option<&'a Named<dyn LoadBalancing>>,
}

#[derive(Debug)]
pub(crate) struct CaptureSpec {
    /// Without one, the link of the first flow's receiver.
    pub(crate) link: Option<[Node; 2]>,
    pub(crate) start: Duration,
    pub(crate) packets: u64,
}
