//! The benchmark's parts: which figures each has, and their targets.
//!
//! A part measures its own floors and peers, so every ratio comes from one run.

use clap::ValueEnum;

use crate::figure::Carrier::{Shm, Tcp};
use crate::figure::{BANDWIDTH, Build, Carrier, Condition, Cost, Device, Figure, LATENCY, Metric, Program};
use crate::figure::{CPU_TIME, INSTRUCTIONS, RATE, RESENT, TIME, bytes};
use crate::target::Relation;
use crate::target::Target::{self, AtLeast, AtMost, Below, Never};

/// How far a time, and a rate, may fall behind the baseline's.
const NO_LONGER: Target = AtMost(1.1);
const NO_SLOWER: Target = AtLeast(0.9);

const LINKS: [&str; 2] = ["udp", "auto"];
const BULK: u32 = 64 << 10;
const BULK_PROGRAMS: [&str; 3] = ["ib_write_bw", "ib_read_bw", "ib_send_bw"];
const RATE_PROGRAMS: [&str; 2] = ["ib_write_bw", "ib_send_bw"];
const SIZES: [u32; 6] = [8, 128, 1 << 10, 8 << 10, BULK, 1 << 20];
const QP_COUNTS: [u32; 6] = [1, 4, 16, 64, 256, 1024];

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Part {
    /// Instructions for a message and for an empty poll
    Instructions,
    /// The same-host link, against the floors, UCX over shared memory and qperf
    Shm,
    /// Two threads over one
    Threads,
    /// The wire, against the floors
    Udp,
    /// The wire against UCX over TCP, on loopback and on a veth at MTU 1500
    Tcp,
    /// Latency, bandwidth and message rate against size, beside UCX and libfabric
    Sizes,
    /// Bandwidth with 1 to 1,024 QPs
    Qps,
    /// Veth at MTU 1500, a stock socket buffer, 1% loss, and packets sent again
    Conditions,
    /// Idle QPs, registration and start-up
    Costs,
    /// Starting a cluster, and leaving it idle
    Cluster,
    /// Eight spinning processes on two cores
    Crowd,
    /// The simulator's time for a scenario
    Sim,
    /// Beside Soft-RoCE in an emulated guest
    Guest,
}

/// A line of a part's table.
pub(crate) struct Row {
    pub(crate) label: String,
    pub(crate) ours: Figure,
    /// In each round, the greatest of these counts. Empty if the figure stands alone.
    pub(crate) against: Vec<Figure>,
    pub(crate) relation: Relation,
    pub(crate) target: Option<Target>,
}

/// A plot, and the table of its points.
pub(crate) struct Chart {
    pub(crate) file: &'static str,
    pub(crate) title: &'static str,
    pub(crate) x_label: &'static str,
    pub(crate) xs: &'static [u32],
    pub(crate) x_text: fn(u32) -> String,
    pub(crate) logarithmic: bool,
    /// Each has a name, and a figure for every x.
    pub(crate) series: Vec<(String, Vec<Figure>)>,
}

#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) rows: Vec<Row>,
    pub(crate) charts: Vec<Chart>,
}

impl Plan {
    pub(crate) fn figures(&self) -> impl Iterator<Item = Figure> {
        let rows = self.rows.iter().flat_map(|row| [row.ours].into_iter().chain(row.against.iter().copied()));
        let series = self.charts.iter().flat_map(|chart| &chart.series);
        rows.chain(series.flat_map(|(_, figures)| figures.iter().copied()))
    }

    /// Drops the comparisons with a build that is not at hand. A figure that then has no line stands alone.
    pub(crate) fn without(&mut self, build: Build) {
        for row in self.rows.iter_mut().filter(|row| row.against.len() > 1) {
            row.against.retain(|figure| figure.run.build != build);
        }
        let needs_it = |row: &Row| row.against.iter().any(|figure| figure.run.build == build);
        let kept: Vec<_> = self.rows.iter().filter(|row| !needs_it(row)).map(|row| row.ours).collect();
        self.rows.retain(|row| !needs_it(row) || !kept.contains(&row.ours));
        for row in self.rows.iter_mut().filter(|row| needs_it(row)) {
            (row.against, row.target) = (Vec::new(), None);
        }
    }

    fn add(&mut self, ours: Figure, against: &[Figure], target: impl Into<Option<Target>>) -> &mut Row {
        let (label, index) = (ours.run.to_string(), self.rows.len());
        self.rows.push(Row { label, ours, against: against.into(), relation: Relation::Ratio, target: target.into() });
        &mut self.rows[index]
    }

    fn compare(&mut self, ours: Figure, against: Figure, target: impl Into<Option<Target>>) -> &mut Row {
        self.add(ours, &[against], target)
    }

    fn compare_with_baseline(&mut self, ours: Figure, target: impl Into<Option<Target>>) -> &mut Row {
        self.compare(ours, ours.by(Build::Baseline), target)
    }

    fn state(&mut self, label: String, ours: Figure, target: impl Into<Option<Target>>) {
        self.add(ours, &[], target).label = label;
    }
}

impl Part {
    pub(crate) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// Whether it is for users, who find it in the manual.
    pub(crate) fn is_documented(self) -> bool {
        !matches!(self, Self::Sim | Self::Crowd | Self::Guest)
    }

    /// A quick run gives most of its rounds to the same-host link.
    pub(crate) fn rounds(self, quick: bool) -> u32 {
        let (usually, quickly) = match self {
            Self::Instructions => (3, 1),
            Self::Shm | Self::Threads => (9, 5),
            Self::Udp | Self::Tcp => (7, 3),
            Self::Costs | Self::Cluster | Self::Qps | Self::Crowd | Self::Sim => (5, 3),
            Self::Sizes | Self::Conditions | Self::Guest => (3, 1),
        };
        if quick { quickly } else { usually }
    }

    pub(crate) fn plan(self) -> Plan {
        let mut plan = Plan::default();
        let fill = match self {
            Self::Instructions => instructions,
            Self::Shm => shm,
            Self::Threads => threads,
            Self::Udp => udp,
            Self::Tcp => tcp,
            Self::Sizes => sizes,
            Self::Qps => qps,
            Self::Conditions => conditions,
            Self::Costs => costs,
            Self::Cluster => cluster,
            Self::Crowd => crowd,
            Self::Sim => sim,
            Self::Guest => guest,
        };
        fill(&mut plan);
        plan
    }
}

fn perftest(link: &'static str, name: &'static str, size: u32) -> Figure {
    Figure::of(Program::Perftest { device: Device::Soft(link), name, size, qps: 1 })
}

fn floor(name: &'static str) -> Figure {
    Figure::of(Program::Floor(name))
}

fn ucx(carrier: Carrier, test: &'static str, size: u32) -> Figure {
    Figure::of(Program::Ucx { carrier, test, size })
}

fn instructions(plan: &mut Plan) {
    let limits: serde_json::Value = include_str!("instruction-limits.json").parse().expect("the limits are JSON");
    for (mode, what) in [("message", "A signaled 8-byte SEND with its receive"), ("empty", "A poll of an empty CQ")] {
        let figure = Figure::of(Program::Instructions(mode)).metric(INSTRUCTIONS);
        plan.state(what.into(), figure, limits[mode].as_f64().map(AtMost));
    }
}

fn shm(plan: &mut Plan) {
    let ours = |name, size| perftest("auto", name, size);
    let beside_ucx = |plan: &mut Plan, ours: Figure, test, size, target: Option<Target>| {
        let theirs = ucx(Shm, test, size).metric(ours.metric);
        plan.compare(ours, theirs, target);
        plan.compare(ours, theirs.by(Build::SecondUcx), None);
    };
    plan.compare(ours("ib_send_lat", 2), floor("message_lat"), AtMost(0.12)).relation = Relation::Excess;
    beside_ucx(plan, ours("ib_send_lat", 2), "tag_lat", 2, None);
    plan.compare(ours("ib_send_lat -e", 2), Figure::of(Program::Qperf), AtMost(1.1));
    plan.compare(ours("ib_write_lat", 2), floor("wake_lat"), AtMost(0.15));
    // The targets of READs, and of streams of WRITEs, sleep.
    plan.compare_with_baseline(ours("ib_read_lat", 2), None);

    let sends = ours("ib_send_bw", 8).metric(RATE);
    beside_ucx(plan, sends, "tag_bw", 8, Some(AtLeast(1.0)));
    plan.compare(sends, floor("message_rate").metric(RATE), None);
    plan.compare_with_baseline(ours("ib_write_bw", 8).metric(RATE), None);

    for name in BULK_PROGRAMS {
        plan.add(ours(name, BULK), &[floor("shm_bw"), floor("cma_bw")], AtLeast(0.9));
        if name == "ib_send_bw" {
            beside_ucx(plan, ours(name, BULK), "tag_bw", BULK, None);
        } else {
            plan.compare_with_baseline(ours(name, BULK), None);
        }
    }
}

fn threads(plan: &mut Plan) {
    for (link, size, metric, ratio) in
        [("auto", 8, RATE, 1.8), ("auto", BULK, BANDWIDTH, 1.7), ("udp", 8, RATE, 1.3), ("udp", BULK, BANDWIDTH, 1.3)]
    {
        let with = |threads| Figure::of(Program::SelfSend { link, threads, size }).metric(metric);
        plan.compare(with(2), with(1), AtLeast(ratio));
    }
    plan.compare(floor("two_sender_bw"), floor("one_sender_bw"), None);
}

fn udp(plan: &mut Plan) {
    let ours = |name, size| perftest("udp", name, size);
    plan.compare(ours("ib_send_lat", 2), floor("udp_lat"), AtMost(1.55));
    plan.compare(ours("ib_send_lat", 2), floor("roce_lat"), None);
    plan.compare_with_baseline(ours("ib_send_lat", 2), NO_LONGER);
    for (name, target) in [("ib_write_lat", Some(AtMost(1.5))), ("ib_read_lat", None)] {
        plan.compare(ours(name, 2), floor("wake_lat"), target);
        plan.compare_with_baseline(ours(name, 2), NO_LONGER);
    }
    for name in BULK_PROGRAMS {
        plan.compare(ours(name, BULK), floor("udp_gso_bw"), AtLeast(0.7));
        if name != "ib_send_bw" {
            plan.compare(ours(name, BULK), floor("two_batch_bw"), None);
        }
        plan.compare_with_baseline(ours(name, BULK), NO_SLOWER);
    }
    plan.compare(ours("ib_send_bw", 8 << 10), ours("ib_send_bw", BULK), AtLeast(0.7));
    for name in RATE_PROGRAMS {
        plan.compare(ours(name, 8).metric(RATE), floor("udp_rate").metric(RATE), None);
        plan.compare_with_baseline(ours(name, 8).metric(RATE), NO_SLOWER);
    }
}

fn tcp(plan: &mut Plan) {
    for condition in [Condition::Loopback, Condition::Veth] {
        let theirs =
            |test, size| [Build::Usual, Build::SecondUcx].map(|build| ucx(Tcp, test, size).by(build).under(condition));
        for figure in theirs("tag_lat", 2) {
            let target = (condition == Condition::Veth).then_some(AtMost(1.0));
            plan.compare(perftest("udp", "ib_send_lat", 2).under(condition), figure, target);
        }
        for size in SIZES {
            plan.add(perftest("udp", "ib_send_bw", size).under(condition), &theirs("tag_bw", size), AtLeast(1.0));
        }
    }
}

fn sizes(plan: &mut Plan) {
    let mut chart = |file, title, metric, xs: &'static [u32], program, test| {
        let line = |name: String, figure: &dyn Fn(u32) -> Figure| {
            (name, xs.iter().map(|&x| figure(x).metric(metric)).collect())
        };
        let mut series = Vec::new();
        for (link, carrier) in LINKS.into_iter().zip([Tcp, Shm]) {
            // libfabric's only tool keeps one message in flight.
            let caveat = if metric == LATENCY { "" } else { ", ping-pong" };
            let libfabric = |size| Figure::of(Program::Libfabric { carrier, size });
            series.push(line(Device::Soft(link).to_string(), &|size| perftest(link, program, size)));
            series.push(line(format!("UCX {carrier}"), &|size| ucx(carrier, test, size)));
            series.push(line(format!("libfabric {carrier}{caveat}"), &libfabric));
        }
        plan.charts.push(Chart { file, title, x_label: "Size", xs, x_text: bytes, logarithmic: true, series });
    };
    chart("latency", "SEND latency", LATENCY, &SIZES, "ib_send_lat", "tag_lat");
    chart("bandwidth", "SEND bandwidth", BANDWIDTH, &SIZES, "ib_send_bw", "tag_bw");
    chart("message-rate", "SEND message rate", RATE, &SIZES[..4], "ib_send_bw", "tag_bw");
}

fn qps(plan: &mut Plan) {
    let mut series = Vec::new();
    for device in LINKS.map(Device::Soft) {
        let with = |qps| Figure::of(Program::Perftest { device, name: "ib_write_bw", size: BULK, qps });
        let is_udp = device == Device::Soft("udp");
        plan.compare(with(1024), with(1), AtLeast(if is_udp { 0.7 } else { 0.8 }));
        if is_udp {
            plan.state(format!("{}: sent again", with(1024).run), with(1024).metric(RESENT), Below(0.1));
        } else {
            plan.compare(with(1024), floor("spread_bw"), None);
        }
        series.push((device.to_string(), QP_COUNTS.map(with).into()));
    }
    let (title, x_text) = ("Bandwidth of 64 KiB WRITEs", |qps: u32| qps.to_string());
    plan.charts.push(Chart { file: "qps", title, x_label: "QPs", xs: &QP_COUNTS, x_text, logarithmic: false, series });
}

fn conditions(plan: &mut Plan) {
    use Condition::{Loopback, Loss, StockBuffer, Veth};
    let write = perftest("udp", "ib_write_bw", BULK);
    plan.compare(write.under(Veth), write, None);
    plan.compare(write.under(StockBuffer), write, None);
    for name in ["ib_write_bw", "ib_read_bw"] {
        // Faults act on packets, so they take the default link to UDP.
        let lossy = perftest("auto", name, BULK).under(Loss);
        plan.compare_with_baseline(lossy, None);
        plan.compare(lossy, perftest("udp", name, BULK), AtLeast(0.2));
    }
    for figure in [Loopback, Veth, StockBuffer].map(|condition| write.under(condition)) {
        plan.state(format!("{}: sent again", figure.run), figure.metric(RESENT), Below(0.1));
    }
}

fn cost(link: &'static str, mode: Cost, name: &'static str, unit: &'static str) -> Figure {
    Figure::of(Program::Costs { link, mode }).metric(Metric { name, unit })
}

fn costs(plan: &mut Plan) {
    for link in LINKS {
        let mut state = |what, figure, target| plan.state(format!("{}, {what}", Device::Soft(link)), figure, target);
        let idle = |name, unit| cost(link, Cost::Idle, name, unit);
        state("10,000 idle QPs: each, without queues", idle("memory", "KiB"), Some(AtMost(2.0)));
        state("10,000 idle QPs: each, with one-entry queues", idle("with_queues", "KiB"), None);
        state("10,000 idle QPs: added to an active one's latency", idle("slowdown", "%"), Some(Below(5.0)));
        state("10,000 idle QPs: share of a core", idle("cpu", "%"), Some(Below(0.1)));
        let register = |name, unit| cost(link, Cost::Register, name, unit);
        state("registering 1 GiB: time", register("time", "ms"), None);
        state("registering 1 GiB: touched", register("touched", "pages"), Some(Never));
        state("registering 1 GiB: added to the process", register("memory", "KiB"), None);
        state("`ferroce run -- true`", Figure::of(Program::Start { link }).metric(TIME), Some(Below(10.0)));
    }
}

fn cluster(plan: &mut Plan) {
    for (hosts, target) in [(4, Some(Below(300.0))), (64, Some(Below(3000.0))), (254, None)] {
        let start = Figure::of(Program::Cluster(hosts));
        plan.add(start.metric(TIME), &[], target);
        plan.state("its CPU time".into(), start.metric(CPU_TIME), None);
    }
    plan.state("64 idle hosts: CPU time in 2 s".into(), Figure::of(Program::IdleCluster(64)).metric(CPU_TIME), Never);
}

fn crowd(plan: &mut Plan) {
    for link in LINKS {
        let label = |what| format!("{}, four pairs: {what}", Device::Soft(link));
        let figure = |name, unit| cost(link, Cost::Crowd, name, unit);
        plan.compare_with_baseline(figure("trips", "/s"), NO_SLOWER).label = label("the slowest one's round trips");
        plan.compare_with_baseline(figure("stall", "ms"), NO_LONGER).label = label("the longest round trip");
        plan.state(label("those with a failed request"), figure("errors", ""), Never);
    }
}

fn sim(plan: &mut Plan) {
    plan.compare_with_baseline(Figure::of(Program::Sim("incast")).metric(TIME), NO_LONGER);
}

fn guest(plan: &mut Plan) {
    for (name, size, metric) in
        [("ib_send_lat", 2, LATENCY), ("ib_write_bw", BULK, BANDWIDTH), ("ib_write_bw", 8, RATE)]
    {
        let on = |device| Figure::of(Program::Perftest { device, name, size, qps: 1 }).metric(metric);
        for link in LINKS {
            plan.compare(on(Device::Soft(link)), on(Device::SoftRoce), None);
        }
    }
}
