//! What the runs of a scenario measured.

use serde::{Serialize, Serializer};

use crate::statistics::Spread;

/// The results of a scenario. `Display` gives the tables that `ferroce sim` prints.
///
/// ```
/// let scenario = ferroce_lab::Scenario::parse(
///     "version = 1\nduration = '50us'\ntopology = { kind = 'star', hosts = 3 }\nworkload = { kind = 'incast' }",
/// )?;
///
/// use ferroce_lab::Report;
///
/// let report: Report = scenario.run()?;
/// println!("{report}");
/// assert_eq!(report.runs.len(), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The scenario's name.
    pub name: String,
    /// What the scenario says of itself.
    pub description: String,
    /// Every case at every point of the sweep, in the file's order.
    pub runs: Vec<Run>,
    #[serde(skip)]
    pub(crate) source: String,
}

/// One simulation. Rates and distributions leave out the warm-up; counts include it.
#[derive(Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Run {
    /// The name of its `[[case]]`.
    pub case: Option<String>,
    /// Each key of the sweep, and its value as the file spells it. A plug-in, or `custom`, has its own name.
    #[serde(serialize_with = "as_map")]
    pub sweep: Vec<(String, String)>,
    /// The seed, which with the scenario decides all the rest.
    pub seed: u64,
    /// The congestion controller's name.
    pub controller: String,
    /// The load balancer's name, or `none`.
    pub multipath: String,
    /// How it ended.
    #[serde(flatten)]
    pub outcome: Outcome,
    /// The virtual time at which it ended.
    pub time_ns: u64,
    /// Flows that started.
    pub flows: u64,
    /// Flows whose last byte was acknowledged.
    pub completed: u64,
    /// Flows whose QP went into error.
    pub failed: u64,
    /// Why the first of them did.
    pub first_failure: Option<String>,
    /// Payload that reached the receivers in order, over all flows.
    pub throughput_bps: f64,
    /// What the busiest link carried in one direction, with headers, gaps and retransmissions.
    pub link_bps: f64,
    /// Jain's index of the flows' rates, if there are several. Poisson flows are left out.
    pub fairness: Option<f64>,
    /// The deepest queue of any switch. The maximum is exact, and the rest is sampled.
    pub queue_bytes: Option<Spread>,
    /// Round-trip times, as the senders saw them.
    pub rtt_ns: Option<Spread>,
    /// Completion times of the flows that have a size.
    pub completion_ns: Option<Spread>,
    /// Those times, each divided by what the flow takes alone.
    pub slowdown: Option<Spread>,
    /// Packets that the hosts sent, of all kinds.
    pub packets: u64,
    /// Packets that were sent again.
    pub retransmits: u64,
    /// Packets for which a switch had no room.
    pub drops: u64,
    /// Packets that a switch cut down to their headers.
    pub trims: u64,
    /// Packets lost to a lossy or failed link, or for want of a route.
    pub lost: u64,
    /// Packets that a switch marked with ECN.
    pub marks: u64,
    /// PFC pauses that the switches sent.
    pub pauses: u64,
    #[serde(skip)]
    pub(crate) detail: Detail,
}

/// How a run ended.
///
/// ```
/// use ferroce_lab::{Outcome, Scenario};
///
/// let report = Scenario::builtin("deadlock")?.run()?;
/// assert!(matches!(&report.runs[0].outcome, Outcome::Deadlock(reason) if reason.contains("s0")));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "outcome", content = "reason", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Outcome {
    /// The duration was over, or every flow had ended.
    Finished,
    /// The switches paused each other for good. The text names them.
    Deadlock(String),
    /// The run met a limit, or had nothing to measure. The text says which.
    Stopped(String),
}

/// What only the files show.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Detail {
    pub(crate) flows: Vec<FlowRow>,
    pub(crate) ports: Vec<PortRow>,
    pub(crate) series: Vec<Moment>,
    /// The sender and receiver of each flow that has a rate in `series`.
    pub(crate) traced: Vec<String>,
    /// The ends of each link that has a load in `series`.
    pub(crate) paths: Vec<String>,
    pub(crate) warmup_ns: u64,
    pub(crate) capture: Option<Capture>,
}

impl Detail {
    /// Those that started after the warm-up.
    pub(crate) fn measured_flows(&self) -> impl Iterator<Item = &FlowRow> {
        self.flows.iter().filter(|flow| flow.start_ns >= self.warmup_ns)
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Capture {
    pub(crate) link: String,
    pub(crate) pcap: Vec<u8>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub(crate) struct FlowRow {
    pub(crate) flow: usize,
    pub(crate) from: String,
    pub(crate) to: String,
    pub(crate) size_bytes: Option<u64>,
    pub(crate) start_ns: u64,
    pub(crate) state: &'static str,
    pub(crate) completion_ns: Option<u64>,
    pub(crate) slowdown: Option<f64>,
    pub(crate) delivered_bytes: u64,
    pub(crate) throughput_bps: Option<f64>,
    pub(crate) packets: u64,
    pub(crate) retransmits: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub(crate) struct PortRow {
    pub(crate) from: String,
    pub(crate) to: String,
    pub(crate) link_bps: f64,
    pub(crate) queue_mean_bytes: f64,
    pub(crate) queue_max_bytes: u64,
    pub(crate) packets: u64,
    pub(crate) drops: u64,
    pub(crate) lost: u64,
    pub(crate) marks: u64,
    pub(crate) pauses: u64,
    pub(crate) paused_ns: u64,
    pub(crate) trims: u64,
}

/// One stretch of a run, which ends at `time_ns`.
#[derive(Debug, PartialEq)]
pub(crate) struct Moment {
    pub(crate) time_ns: u64,
    pub(crate) throughput_bps: f64,
    pub(crate) queue_mean_bytes: f64,
    pub(crate) queue_max_bytes: u64,
    pub(crate) flows: Vec<FlowMoment>,
    pub(crate) paths_bps: Vec<f64>,
}

/// What a flow delivered in a stretch, and what its controller allowed at the end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub(crate) struct FlowMoment {
    pub(crate) throughput_bps: f64,
    pub(crate) window_bytes: Option<u64>,
    pub(crate) rate_bps: Option<f64>,
}

fn as_map<S: Serializer>(pairs: &[(String, String)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pairs.iter().map(|(key, value)| (key, value)))
}

impl Report {
    /// The report as one JSON object, with a `version`.
    pub fn to_json(&self) -> String {
        #[derive(Serialize)]
        struct Versioned<'a> {
            version: u32,
            #[serde(flatten)]
            report: &'a Report,
        }
        serde_json::to_string_pretty(&Versioned { version: 1, report: self }).expect("all keys are strings") + "\n"
    }
}

impl Run {
    /// How many of its flows have a size, and so an end.
    pub(crate) fn sized_flows(&self) -> u64 {
        self.detail.flows.iter().filter(|flow| flow.size_bytes.is_some()).count() as u64
    }

    /// What sets it apart from the other runs, such as `IRN, link.loss = 1%`.
    pub(crate) fn label(&self) -> String {
        label(self.case.as_deref(), &self.sweep)
    }
}

pub(crate) fn label(case: Option<&str>, sweep: &[(String, String)]) -> String {
    let values = sweep.iter().map(|(key, value)| format!("{key} = {value}"));
    case.map(String::from).into_iter().chain(values).collect::<Vec<_>>().join(", ")
}
