//! The devices that the suite runs on.

use std::net::IpAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::Result;
use ferroce::Device;
use ferroce::transport::{Credit, Nscc, Oblivious, Reps, Transport};
use ferroce_conformance::Case;
use ferroce_conformance::rig::{Local, Rig};
use ferroce_sim::{Cluster, LinkEvent, LinkSpec, NicSpec, Node, RealTime, SwitchSpec, Threshold, Topology};

/// The value of a variable that is set and not empty.
pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

#[derive(Clone, Copy)]
pub(crate) enum Target {
    /// The device that `FERROCE_DEVICE` names.
    Named,
    /// The soft device, under this name and with these options.
    Soft(&'static str, &'static [(&'static str, &'static str)]),
    Simulated,
    SimulatedInRealTime,
    /// The multipath mode on the simulator, with these algorithms, over [`hostile_fabric`].
    Multipath(&'static str, fn(Transport) -> Transport),
}

impl Target {
    /// Those that run unless a device is named.
    pub(crate) const DEFAULT: &[Self] = &[
        Self::Soft("udp", &[("link", "udp")]),
        Self::Soft("auto", &[("link", "auto")]),
        Self::Soft("infiniband", &[("link-layer", "infiniband")]),
        Self::Simulated,
        Self::SimulatedInRealTime,
        Self::Soft("multipath", &[("multipath", "reps"), ("cc", "nscc"), ("fault", "loss=2%,reorder=10%")]),
        Self::Multipath("reps", |it| it.with_multipath(Reps::default()).with_congestion_control(Nscc::default())),
        Self::Multipath("credit", |it| {
            it.with_multipath(Oblivious::default()).with_congestion_control(Credit::default())
        }),
    ];

    /// Whether a case can pass here. Where packets are lost on purpose, those of unreliable QPs cannot.
    pub(crate) fn suits(self, case: &Case) -> bool {
        let is_unreliable = matches!(case.group(), "uc" | "ud")
            || ["datagram", "unreliable"].iter().any(|word| case.name().contains(word));
        !(is_unreliable && matches!(self, Self::Soft("multipath", _) | Self::Multipath(..)))
    }

    /// What the names of its cases start with.
    pub(crate) fn prefix(self) -> String {
        match self {
            Self::Named => String::new(),
            Self::Soft(name, _) => format!("soft-{name}::"),
            Self::Simulated => "sim-virtual::".into(),
            Self::SimulatedInRealTime => "sim-real-time::".into(),
            Self::Multipath(name, _) => format!("sim-multipath-{name}::"),
        }
    }

    /// The rig for one case, with a fabric of its own if that is simulated.
    pub(crate) fn rig(self) -> Result<Arc<dyn Rig>> {
        let link = LinkSpec::new(100_000_000_000, Duration::from_micros(1));
        let (topology, switches, nics) =
            (Topology::dumbbell(1, 1, link, link)?, SwitchSpec::default(), NicSpec::default());
        Ok(match self {
            Self::Named => {
                let name = variable("FERROCE_DEVICE").unwrap_or_default();
                match name.strip_prefix("stand-in:") {
                    Some(name) => Arc::new(StandIn(name.to_owned(), ipoib_address()?)),
                    None => Arc::new(local(&name, &[])?),
                }
            }
            Self::Soft(_, options) => Arc::new(local("soft", options)?),
            Self::Simulated => Arc::new(Virtual(Cluster::new(&topology, &switches, &nics, 1)?)),
            Self::SimulatedInRealTime => Arc::new(Paced(Cluster::in_real_time(&topology, &switches, &nics, 1)?)),
            Self::Multipath(_, choose) => Arc::new(Virtual(hostile_fabric(choose(Transport::default()))?)),
        })
    }
}

/// Two hosts, and four spines between them. One spine is slow and trims, one loses packets, and one's link fails.
fn hostile_fabric(transport: Transport) -> Result<Cluster> {
    let link = LinkSpec::new(100_000_000_000, Duration::from_micros(1));
    let (mut switches, mut nics) = (SwitchSpec::default(), NicSpec::default());
    (switches.trim, switches.pfc, switches.queue_limit) = (true, None, Some(Threshold::Static(20_000)));
    // The connection manager has one path, so the switches must reroute in the end.
    (switches.reroute, nics.transport) = (Some(Duration::from_millis(200)), transport);
    let cluster = Cluster::new(&Topology::leaf_spine(2, 4, 1, link, link)?, &switches, &nics, 1)?;
    let [mut slow, mut lossy, mut failed] =
        [2, 3, 4].map(|spine| LinkEvent::around(Duration::ZERO, Node::Switch(spine)));
    (slow.rate, lossy.loss) = (Some(5_000_000_000), Some(0.05));
    (failed.at, failed.peer, failed.up) = (Duration::from_micros(3), Some(Node::Switch(0)), Some(false));
    cluster.with_network(|network| [slow, lossy, failed].iter().try_for_each(|event| network.schedule(event)))?;
    Ok(cluster)
}

fn ipoib_address() -> Result<Option<IpAddr>> {
    Ok(variable("FERROCE_TEST_ADDRESS").map(|text| text.parse()).transpose()?)
}

fn local(name: &str, options: &[(&str, &str)]) -> Result<Local> {
    static FREE_PORT: LazyLock<u16> = LazyLock::new(|| ferroce_soft::free_port().expect("a free UDP port"));
    let builder = options.iter().fold(Device::builder().device(name), |it, (name, value)| it.option(name, value));
    let builder = if variable("FERROCE_PORT").is_some() { builder } else { builder.port(*FREE_PORT) };
    Ok(Local { builder, ipoib_address: ipoib_address()? })
}

/// The hardware provider, over the libraries of `ferroce run`.
struct StandIn(String, Option<IpAddr>);

impl Rig for StandIn {
    fn open(&self, _host: usize) -> Result<Device> {
        Ok(Device::from_provider(Arc::new(ferroce_verbs::VerbsDevice::open_even_stand_in(&self.0)?))?)
    }

    fn ipoib_address(&self) -> Option<IpAddr> {
        self.1
    }
}

struct Paced(Cluster<RealTime>);

impl Rig for Paced {
    fn open(&self, host: usize) -> Result<Device> {
        Ok(self.0.device(host)?)
    }
}

struct Virtual(Cluster);

impl Rig for Virtual {
    fn open(&self, host: usize) -> Result<Device> {
        Ok(self.0.device(host)?)
    }

    fn now(&self) -> Duration {
        self.0.now()
    }

    fn sleep(&self, time: Duration) {
        self.0.sleep(time).expect("the fabric runs");
    }

    fn together(&self, there: Box<dyn FnOnce() + Send + '_>, here: Box<dyn FnOnce() + '_>) {
        self.0.scope(|scope| {
            let there = scope.spawn(there);
            here();
            there.join();
        });
    }
}
