//! Faults that begin and end while the fabric runs.

use super::frame::Frame;
use super::{Event, Network, PortId, nanos};
use crate::Error;
use crate::error::{check_probability, ensure};

impl Network {
    /// Has one direction of a link lose each packet with this probability from now on.
    ///
    /// ```
    /// use ferroce_sim::*;
    /// use std::time::Duration;
    ///
    /// let star = Topology::star(3, LinkSpec::new(100_000_000_000, Duration::from_micros(1)))?;
    /// let mut sim = Simulation::new(&star, &SwitchSpec::default(), &NicSpec::default(), 1)?;
    /// let flow = sim.open_flow(0, 1, &FlowOptions::default())?;
    ///
    /// let port = sim.network().host_port(0)?;
    /// sim.network_mut().set_loss(port, 0.05)?;
    /// sim.post(flow, 200_000, 0)?;
    /// sim.run_until(Duration::MAX)?;
    /// assert!(sim.flow_counters(flow).retransmitted_pkts > 0);
    /// assert_eq!(sim.delivered(flow), 200_000);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn set_loss(&mut self, port: PortId, loss: f64) -> Result<(), Error> {
        check_probability("a link's loss", loss)?;
        self.ports[port.0].loss = loss;
        Ok(())
    }

    /// Cuts a link in both directions, or mends it. It loses its flows' packets until the switches
    /// [reroute](crate::SwitchSpec::reroute), which by default they never do.
    pub fn set_link_up(&mut self, port: PortId, up: bool) {
        self.ports[port.0].down = !up;
        self.ports[port.0 ^ 1].down = !up;
        if let Some(delay) = self.spec.reroute {
            let converged = Event::Converged { link: port.0 as u32 / 2, up };
            self.event_queue.push(self.now().saturating_add(nanos(delay)), converged);
        }
    }

    /// Lets these hosts reach only each other, until [`heal`](Self::heal). Each call makes one more side.
    /// Packets that are under way are lost too.
    pub fn partition(&mut self, hosts: &[usize]) -> Result<(), Error> {
        hosts.iter().try_for_each(|&host| self.check_host(host))?;
        self.sides.resize(self.hosts(), 0);
        let side = self.sides.iter().max().map_or(0, |last| last + 1);
        hosts.iter().for_each(|&host| self.sides[host] = side);
        Ok(())
    }

    /// Ends all partitions.
    pub fn heal(&mut self) {
        self.sides.clear();
    }

    #[inline]
    pub(super) fn is_cut_off(&self, frame: &Frame) -> bool {
        !self.sides.is_empty() && self.sides[frame.source as usize] != self.sides[frame.destination as usize]
    }

    pub(crate) fn check_host(&self, host: usize) -> Result<(), Error> {
        ensure!(host < self.hosts(), "there is no host {host}: the fabric has {}, from 0", self.hosts());
        Ok(())
    }
}
