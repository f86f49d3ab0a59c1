//! One run, as the format describes it and the simulator needs it.

use std::time::Duration;

use ferroce_provider::Mtu;
use ferroce_sim::{LinkEvent, Node, SwitchSpec, Topology};
use ferroce_transport::{Dcqcn, GoBackN, Hpcc, Irn, Timely};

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
    pub(crate) controller: Controller,
    /// Where the file chooses it.
    pub(crate) controller_line: usize,
    pub(crate) recovery: Recovery,
    pub(crate) mtu: Mtu,
    pub(crate) ack_every: u64,
    /// The table as the file spells it.
    pub(crate) keys: Vec<(String, String)>,
}

#[derive(Debug)]
pub(crate) enum Controller {
    None,
    Dcqcn(Dcqcn),
    Timely(Timely),
    Hpcc(Hpcc),
    /// The one that a Rust program supplies.
    Custom,
}

#[derive(Debug)]
pub(crate) enum Recovery {
    GoBackN(GoBackN),
    Irn(Irn),
}

#[derive(Debug)]
pub(crate) struct CaptureSpec {
    /// Without one, the link of the first flow's receiver.
    pub(crate) link: Option<[Node; 2]>,
    pub(crate) start: Duration,
    pub(crate) packets: u64,
}

impl Controller {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Dcqcn(_) => "dcqcn",
            Self::Timely(_) => "timely",
            Self::Hpcc(_) => "hpcc",
            Self::Custom => "custom",
        }
    }
}
