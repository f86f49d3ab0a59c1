//! The fabric's loop. RoCE frames enter the simulator at the time at which they were sent, and leave it when the
//! clock has reached the time of their arrival. All other frames pass at once.
//!
//! So when this process runs late, the switches still queue, mark and drop as they should, and only deliveries slip.

use std::os::fd::AsFd;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use ferroce_sim::{Emulation, RoceFrame};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::prctl;

use super::control::{Request, Server};
use super::packet_socket::{NO_OFFLOAD, PacketSocket, Received};
use super::summary::{Summary, Timing};
use crate::cluster::directory::Cluster;
use crate::cluster::host::Nic;
use crate::cluster::network::{nic_at, port_of};
use crate::output;

/// How late the kernel may wake us. Its default, 50 µs, is several packets at 1 Gb/s.
const TIMER_SLACK_NS: libc::c_ulong = 5_000;

pub(in crate::cluster) struct Forwarder {
    cluster: Cluster,
    emulation: Emulation,
    udp_port: u16,
    socket: PacketSocket,
    server: Server,
    /// For each host, its side of the partitions.
    sides: Vec<u32>,
    /// The simulator's time 0. That is the first RoCE packet, so that events do not depend on how programs start.
    start: Option<Instant>,
    timing: Timing,
}

impl Forwarder {
    pub(super) fn new(
        cluster: Cluster,
        emulation: Emulation,
        udp_port: u16,
        timing: Timing,
        socket: PacketSocket,
        server: Server,
    ) -> Self {
        let sides = cluster.hosts().map(|_| 0).collect();
        Self { cluster, emulation, udp_port, socket, server, sides, start: None, timing }
    }

    /// Returns only if it cannot go on.
    pub(in crate::cluster) fn run(mut self) -> Result<()> {
        prctl::set_timerslack(TIMER_SLACK_NS)?;
        let mut frame = Vec::new();
        loop {
            let has_request = self.sleep()?;
            let (now, wall_clock) = (Instant::now(), SystemTime::now());
            while let Some(received) = self.socket.receive(&mut frame) {
                let age = wall_clock.duration_since(received.time);
                self.forward(&frame, &received, now - *age.as_ref().unwrap_or(&Duration::ZERO));
                // The hosts may never pause, and the rest of the loop must have its turn.
                if age.is_err() {
                    break;
                }
            }
            self.deliver_until(now);
            while has_request && let Some((request, answer)) = self.server.next_request() {
                answer.send(self.obey(request));
            }
        }
    }

    /// Waits for a frame, a request or the simulator's next event. Returns whether the server has work.
    fn sleep(&self) -> Result<bool> {
        let due = self.start.zip(self.emulation.next_event()).map(|(start, time)| start + time);
        let timeout = due.map(|due| due.saturating_duration_since(Instant::now()).into());
        let descriptors = [self.socket.as_fd()].into_iter().chain(self.server.descriptors());
        let mut watched: Vec<_> = descriptors.map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN)).collect();
        match ppoll(&mut watched, timeout, None) {
            Ok(_) | Err(Errno::EINTR) => Ok(watched[1..].iter().any(|one| one.any() == Some(true))),
            Err(errno) => Err(errno).context("cannot wait for frames"),
        }
    }

    fn forward(&mut self, frame: &[u8], received: &Received, sent: Instant) {
        let (Some(sender), Some(&mac)) = (nic_at(received.interface), frame.first_chunk()) else { return };
        let roce = RoceFrame::parse(frame, self.udp_port);
        if roce.is_some() {
            self.start.get_or_insert(sent);
            self.deliver_until(sent);
        }
        let side = |nic: Nic| self.sides.get(usize::from(nic.0.0));
        for receiver in self.cluster.addressed_by(mac).filter(|&nic| nic != sender && side(nic) == side(sender)) {
            match &roce {
                None => self.socket.send(port_of(receiver), &received.offload, frame),
                Some(_) if self.emulation.network().deadlock().is_some() => {}
                Some(roce) => {
                    let [from, to] = [sender, receiver].map(|nic| nic.0.0.into());
                    let taken = self.emulation.send(from, to, roce, port_of(receiver).into());
                    self.timing.overflowed += u64::from(taken.is_err());
                }
            }
        }
    }

    fn deliver_until(&mut self, limit: Instant) {
        let Some(start) = self.start.filter(|_| self.emulation.network().deadlock().is_none()) else { return };
        loop {
            match self.emulation.run_until(limit.saturating_duration_since(start)) {
                Ok(Some(delivery)) => {
                    self.timing.add(&delivery, start.elapsed());
                    self.socket.send(delivery.tag as u32, &NO_OFFLOAD, delivery.frame);
                }
                Ok(None) => return,
                // Said at once, since the programs may now wait for ever.
                Err(deadlock) => return output::tell(format_args!("{deadlock}; no RoCE packet passes any more")),
            }
        }
    }

    fn obey(&mut self, request: Request) -> Result<Summary> {
        match request {
            Request::Summary => {}
            Request::Sides(sides) => self.sides = sides,
            Request::Link { name, up } => self.set_links(&name, up)?,
        }
        Ok(Summary::new(&self.emulation, &self.timing, self.socket.dropped()?))
    }

    fn set_links(&mut self, name: &str, up: bool) -> Result<()> {
        let network = self.emulation.network_mut();
        let is_named = |(from, to)| [format!("{from}"), format!("{from}-{to}")].contains(&name.to_lowercase());
        let ports: Vec<_> = network.ports().filter(|&port| is_named(network.ends(port))).collect();
        let (host, switch) = network.ends(network.host_port(0)?);
        ensure!(
            !ports.is_empty(),
            "the fabric has no link or switch {name:?}; name one as the scenario does, such as {host}-{switch} or {switch}"
        );
        ports.into_iter().for_each(|port| network.set_link_up(port, up));
        Ok(())
    }
}
