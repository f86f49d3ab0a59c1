//! How switches buffer, mark and pause. All sizes are bytes of Ethernet frames.

use std::time::Duration;

use crate::Error;
use crate::error::{check_probability, ensure};

/// What all switches of a fabric are like. The default has 32 MiB and PFC, and marks nothing.
///
/// ```
/// use std::time::Duration;
/// use ferroce_sim::{FlowOptions, LinkSpec, NicSpec, Simulation, SwitchSpec, Topology};
///
/// let mut lossy = SwitchSpec::default();
/// (lossy.buffer, lossy.pfc) = (20_000, None);
///
/// let star = Topology::star(3, LinkSpec::new(100_000_000_000, Duration::from_micros(1)))?;
/// let mut sim = Simulation::new(&star, &lossy, &NicSpec::default(), 1)?;
/// for sender in [0, 1] {
///     let flow = sim.open_flow(sender, 2, &FlowOptions::default())?;
///     sim.post(flow, 1_000_000, 0)?;
/// }
/// sim.run_until(Duration::from_micros(20))?;
/// assert!(sim.network().switch_stats(0).unwrap().drops > 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct SwitchSpec {
    /// The buffer that a switch's ports share. PFC's headroom comes on top.
    pub buffer: u64,
    /// The most that a switch holds of what came in by one port, headroom included.
    pub ingress_limit: Option<u64>,
    /// The most that waits to leave by one port. It drops or trims packets even under PFC.
    pub queue_limit: Option<Threshold>,
    /// ECN marking.
    pub ecn: Option<Ecn>,
    /// Priority flow control.
    pub pfc: Option<Pfc>,
    /// Whether ACKs and NAKs travel as CNPs always do: first in every queue, never paused, and in no buffer's count.
    /// They then overtake READ responses, which the requester takes for a loss.
    pub ack_priority: bool,
    /// Whether an RC packet that finds no room loses only its payload. Its headers go on with the DSCP
    /// [`TRIMMED_DSCP`](ferroce_wire::TRIMMED_DSCP), first in every queue.
    pub trim: bool,
    /// The rate that `queue_limit` and `ecn` are for. A slower port has them in proportion, and so the same delays.
    pub full_rate: Option<u64>,
    /// The choice among equally short paths.
    pub routing: Routing,
    /// How long after a link fails or recovers the routes follow. By default they never do.
    pub reroute: Option<Duration>,
}

/// How a switch, or a host with several links, chooses among equally short paths.
///
/// ```
/// use ferroce_sim::{Routing, SwitchSpec};
///
/// assert_eq!(SwitchSpec::default().routing, Routing::Ecmp);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Routing {
    /// By a hash of both hosts and the UDP source port.
    #[default]
    Ecmp,
    /// For each packet, the port that would send it soonest. That reorders a flow's packets.
    Adaptive,
}

impl Default for SwitchSpec {
    fn default() -> Self {
        let pfc = Some(Pfc::new(Threshold::Dynamic(0.125)));
        Self {
            buffer: 32 << 20,
            ingress_limit: None,
            queue_limit: None,
            ecn: None,
            pfc,
            ack_priority: false,
            trim: false,
            full_rate: None,
            routing: Routing::Ecmp,
            reroute: None,
        }
    }
}

impl SwitchSpec {
    pub(crate) fn check(&self) -> Result<(), Error> {
        ensure!(self.buffer > 0, "a switch's buffer cannot be empty");
        for threshold in [self.queue_limit, self.pfc.map(|pfc| pfc.threshold)] {
            if let Some(Threshold::Dynamic(alpha)) = threshold {
                ensure!(alpha > 0.0 && alpha.is_finite(), "a dynamic threshold's factor is above 0, not {alpha}");
            }
        }
        if let Some(Ecn { kmin, kmax, pmax, .. }) = self.ecn {
            ensure!(kmin <= kmax, "ECN's kmin ({kmin} bytes) is above its kmax ({kmax} bytes)");
            check_probability("ECN's pmax", pmax)?;
        }
        Ok(())
    }
}

/// A port's share of the buffer.
///
/// ```
/// use std::time::Duration;
/// use ferroce_sim::{FlowOptions, LinkSpec, NicSpec, Simulation, SwitchSpec, Threshold, Topology};
///
/// let mut switches = SwitchSpec::default();
/// switches.queue_limit = Some(Threshold::Static(20_000));
///
/// let star = Topology::star(3, LinkSpec::new(100_000_000_000, Duration::from_micros(1)))?;
/// let mut sim = Simulation::new(&star, &switches, &NicSpec::default(), 1)?;
/// for sender in [0, 1] {
///     let flow = sim.open_flow(sender, 2, &FlowOptions::default())?;
///     sim.post(flow, 1_000_000, 0)?;
/// }
/// sim.run_until(Duration::from_micros(20))?;
/// assert!(sim.network().port_stats(sim.network().host_port(2)?.reverse()).peak_queue <= 20_000);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Threshold {
    /// So many bytes.
    Static(u64),
    /// This factor times the part of the buffer that is free.
    Dynamic(f64),
}

impl Threshold {
    #[inline]
    pub(crate) fn bytes(self, free: u64) -> u64 {
        match self {
            Self::Static(bytes) => bytes,
            Self::Dynamic(alpha) => (alpha * free as f64) as u64,
        }
    }
}

/// Random early marking, by the queue that an ECN-capable packet leaves behind as it departs.
///
/// ```
/// use std::time::Duration;
/// use ferroce_sim::transport::{Dcqcn, Transport};
/// use ferroce_sim::{Ecn, FlowOptions, LinkSpec, NicSpec, Simulation, SwitchSpec, Topology};
///
/// let (mut switches, mut nics) = (SwitchSpec::default(), NicSpec::default());
/// switches.ecn = Some(Ecn::new(5_000, 20_000, 0.01));
/// nics.transport = Transport::default().with_congestion_control(Dcqcn::default()); // makes data ECN-capable
///
/// let star = Topology::star(3, LinkSpec::new(100_000_000_000, Duration::from_micros(1)))?;
/// let mut sim = Simulation::new(&star, &switches, &nics, 1)?;
/// for sender in [0, 1] {
///     let flow = sim.open_flow(sender, 2, &FlowOptions::default())?;
///     sim.post(flow, 1_000_000, 0)?;
/// }
/// sim.run_until(Duration::from_micros(20))?;
/// assert!(sim.network().switch_stats(0).unwrap().marks > 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Ecn {
    /// Up to this queue no packet is marked.
    pub kmin: u64,
    /// Above this queue every packet is.
    pub kmax: u64,
    /// The probability at `kmax`, to which it rises evenly from `kmin`.
    pub pmax: f64,
    /// Whether ports that lead to hosts mark too, as by default. Receiver credits see to those queues themselves.
    pub last_hop: bool,
}

impl Ecn {
    /// Marking with these parameters.
    pub const fn new(kmin: u64, kmax: u64, pmax: f64) -> Self {
        Self { kmin, kmax, pmax, last_hop: true }
    }

    #[inline]
    pub(crate) fn probability(&self, queue: u64) -> f64 {
        if queue <= self.kmin {
            0.0
        } else if queue > self.kmax {
            1.0
        } else {
            self.pmax * (queue - self.kmin) as f64 / (self.kmax - self.kmin) as f64
        }
    }
}

/// Priority flow control: a switch pauses the neighbour of whose packets it holds too many.
///
/// ```
/// use std::time::Duration;
/// use ferroce_sim::{FlowOptions, LinkSpec, NicSpec, Pfc, Simulation, SwitchSpec, Threshold, Topology};
///
/// let mut switches = SwitchSpec::default();
/// switches.pfc = Some(Pfc::new(Threshold::Static(20_000)));
///
/// let star = Topology::star(3, LinkSpec::new(100_000_000_000, Duration::from_micros(1)))?;
/// let mut sim = Simulation::new(&star, &switches, &NicSpec::default(), 1)?;
/// for sender in [0, 1] {
///     let flow = sim.open_flow(sender, 2, &FlowOptions::default())?;
///     sim.post(flow, 1_000_000, 0)?;
/// }
/// sim.run_until(Duration::from_micros(20))?;
/// let stats = sim.network().switch_stats(0).unwrap();
/// assert!(stats.pauses > 0 && stats.drops == 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Pfc {
    /// A packet that would take its ingress port past this, or finds the buffer full, sends the pause (XOFF).
    pub threshold: Threshold,
    /// How far below the threshold the port must drain to resume (XON).
    pub resume_offset: u64,
    /// Each port's room for what arrives once it has sent a pause. `None` is enough for its link.
    pub headroom: Option<u64>,
}

impl Pfc {
    /// Pauses at `threshold`, resumes 3,000 bytes below it, and has the headroom to drop nothing.
    pub const fn new(threshold: Threshold) -> Self {
        Self { threshold, resume_offset: 3000, headroom: None }
    }
}
