//! What can be measured: runs of programs, and the figures that each gives.

use std::fmt;

/// The device under perftest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Device {
    /// ferroce, with this value of `--link`.
    Soft(&'static str),
    SoftRoce,
}

/// What carries the messages of UCX or libfabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Carrier {
    Tcp,
    Shm,
}

/// What a run is up against.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Condition {
    Loopback,
    /// Two network namespaces, joined at MTU 1500.
    Veth,
    /// Socket buffers capped at a stock kernel's 208 KiB.
    StockBuffer,
    /// Each side loses 1% of the packets that it sends.
    Loss,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Program {
    /// A figure of floor.c or message-floor.c.
    Floor(&'static str),
    Perftest {
        device: Device,
        /// The program, and any options of its own.
        name: &'static str,
        size: u32,
        qps: u32,
    },
    Ucx {
        carrier: Carrier,
        test: &'static str,
        size: u32,
    },
    Libfabric {
        carrier: Carrier,
        size: u32,
    },
    /// qperf's `tcp_lat`, in which both sides sleep.
    Qperf,
    /// A mode of self-send.c, under callgrind.
    Instructions(&'static str),
    /// self-send.c's rate.
    SelfSend {
        link: &'static str,
        threads: u32,
        size: u32,
    },
    /// `ferroce sim` on a built-in scenario.
    Sim(&'static str),
    /// A mode of costs.c.
    Costs {
        link: &'static str,
        mode: Cost,
    },
    /// `ferroce run -- true`.
    Start {
        link: &'static str,
    },
    /// `ferroce cluster -- true`, with so many hosts.
    Cluster(u32),
    /// A cluster of so many hosts, whose command waits.
    IdleCluster(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cost {
    Idle,
    Register,
    Crowd,
}

/// Which installation of ferroce or UCX runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Build {
    Usual,
    /// The ferroce of `--baseline`.
    Baseline,
    /// The UCX of `--second-ucx`.
    SecondUcx,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Run {
    pub(crate) program: Program,
    pub(crate) build: Build,
    pub(crate) condition: Condition,
}

/// One of the values that a run gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Metric {
    pub(crate) name: &'static str,
    pub(crate) unit: &'static str,
}

pub(crate) const LATENCY: Metric = Metric { name: "latency", unit: "µs" };
pub(crate) const BANDWIDTH: Metric = Metric { name: "bandwidth", unit: "Gb/s" };
pub(crate) const RATE: Metric = Metric { name: "rate", unit: "M/s" };
/// The share of both sides' packets that were sent again.
pub(crate) const RESENT: Metric = Metric { name: "resent", unit: "%" };
pub(crate) const INSTRUCTIONS: Metric = Metric { name: "instructions", unit: "" };
pub(crate) const TIME: Metric = Metric { name: "time", unit: "ms" };
pub(crate) const CPU_TIME: Metric = Metric { name: "cpu", unit: "ms" };

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Figure {
    pub(crate) run: Run,
    pub(crate) metric: Metric,
}

impl Figure {
    /// The latency of a program whose name says so, and otherwise the bandwidth.
    pub(crate) fn of(program: Program) -> Self {
        let metric = if program.measures_latency() { LATENCY } else { BANDWIDTH };
        Self { run: Run { program, build: Build::Usual, condition: Condition::Loopback }, metric }
    }

    pub(crate) fn metric(self, metric: Metric) -> Self {
        Self { metric, ..self }
    }

    pub(crate) fn by(self, build: Build) -> Self {
        Self { run: Run { build, ..self.run }, ..self }
    }

    pub(crate) fn under(self, condition: Condition) -> Self {
        Self { run: Run { condition, ..self.run }, ..self }
    }
}

impl Program {
    pub(crate) fn measures_latency(self) -> bool {
        match self {
            Self::Floor(name) | Self::Perftest { name, .. } | Self::Ucx { test: name, .. } => name.contains("_lat"),
            Self::Libfabric { .. } | Self::Qperf => true,
            _ => false,
        }
    }
}

pub(crate) fn bytes(size: u32) -> String {
    match size.trailing_zeros() {
        20.. => format!("{} MiB", size >> 20),
        10.. => format!("{} KiB", size >> 10),
        _ => format!("{size} B"),
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Soft(link) => write!(f, "ferroce {link}"),
            Self::SoftRoce => f.write_str("Soft-RoCE"),
        }
    }
}

impl fmt::Display for Carrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "TCP",
            Self::Shm => "shm",
        })
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.build {
            Build::Usual => "",
            Build::Baseline => "baseline ",
            Build::SecondUcx => "second ",
        })?;
        match self.program {
            Program::Floor(name) => write!(f, "`{name}`"),
            Program::Perftest { device, name, size, qps: 1 } => write!(f, "{device} `{name}` {}", bytes(size)),
            Program::Perftest { device, name, size, qps } => write!(f, "{device} `{name}` {}, {qps} QPs", bytes(size)),
            Program::Ucx { carrier, test, size } => write!(f, "UCX {carrier} `{test}` {}", bytes(size)),
            Program::Libfabric { carrier, size } => write!(f, "libfabric {carrier} `fi_pingpong` {}", bytes(size)),
            Program::Qperf => f.write_str("qperf `tcp_lat` 2 B"),
            Program::Instructions(mode) => write!(f, "ferroce auto `self-send {mode}`"),
            Program::SelfSend { link, threads: 1, size } => write!(f, "ferroce {link} `self-send` {}", bytes(size)),
            Program::SelfSend { link, threads, size } => {
                write!(f, "ferroce {link} `self-send` {}, {threads} threads", bytes(size))
            }
            Program::Sim(scenario) => write!(f, "`ferroce sim {scenario}`"),
            Program::Costs { link, mode } => write!(f, "ferroce {link} {mode:?}"),
            Program::Start { link } => write!(f, "`ferroce run --link {link} -- true`"),
            Program::Cluster(hosts) => write!(f, "`ferroce cluster --hosts {hosts} -- true`"),
            Program::IdleCluster(hosts) => write!(f, "{hosts} idle hosts"),
        }?;
        f.write_str(match self.condition {
            Condition::Loopback => "",
            Condition::Veth => ", veth",
            Condition::StockBuffer => ", stock buffer",
            Condition::Loss => ", 1% loss",
        })
    }
}
