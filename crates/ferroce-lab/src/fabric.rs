//! A scenario's network and transport, for traffic that is not the scenario's own.

use std::path::Path;

use ferroce_sim::{LinkEvent, Mtu, NicSpec, SwitchSpec, Topology};

use crate::source::Source;
use crate::{Error, run};

/// All of a scenario but its workloads, which it need not have. It must have one run: no sweep, and no two cases.
///
/// ```
/// use ferroce_lab::Fabric;
/// use ferroce_sim::Simulation;
///
/// let fabric = Fabric::parse(
///     r#"
///     version = 1
///     topology = { kind = "leaf-spine", leaves = 2, spines = 2, hosts_per_leaf = 4 }
///     event = [{ at = "1ms", switch = "s2", up = false }]
///     "#,
/// )?;
/// let mut sim = Simulation::new(&fabric.topology, &fabric.switches, &fabric.nics, fabric.seed)?;
/// fabric.events.iter().try_for_each(|event| sim.network_mut().schedule(event))?;
/// assert_eq!(sim.network().hosts(), 8);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fabric {
    /// `[topology]`, with its links and cables.
    pub topology: Topology,
    /// `[switch]`.
    pub switches: SwitchSpec,
    /// Each `[[event]]`, in the file's order.
    pub events: Vec<LinkEvent>,
    /// `[transport]`, for simulated hosts.
    pub nics: NicSpec,
    /// `transport.mtu`.
    pub mtu: Mtu,
    /// The keys that `[transport]` sets, such as `cc` and `dcqcn.g`, and their values, as the file spells them.
    /// A plug-in's path is absolute.
    pub transport_keys: Vec<(String, String)>,
    /// `seed`.
    pub seed: u64,
}

impl Fabric {
    /// Reads it from a scenario's text.
    pub fn parse(text: &str) -> Result<Self, Error> {
        Self::new(&Source::text(text))
    }

    /// Reads it from the built-in scenario of this name, or else from the file at this path.
    pub fn open(name_or_path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::new(&Source::open(name_or_path.as_ref())?)
    }

    fn new(source: &Source) -> Result<Self, Error> {
        let file = source.read(true)?;
        let spec = file
            .takers(0, false)
            .and(file.takers(1, false))
            .and(file.only_run())
            .map_err(|fault| source.locate(fault))?;
        let (nics, _) = run::hosts(&spec);
        Ok(Self {
            topology: spec.topology,
            switches: spec.switch,
            events: spec.events,
            nics,
            mtu: spec.transport.mtu,
            transport_keys: spec.transport.keys,
            seed: spec.seed,
        })
    }
}
