//! Taps: packets as the Ethernet frames that they would be. Only here are headers encoded and checksums computed.

use std::net::SocketAddr;
use std::time::Duration;

use ferroce_wire::{UDP_PORT, ethernet, icrc};
use rustc_hash::FxHashMap;

use super::frame::{Frame, Pool};
use super::{Network, PortId};

/// The priority that RoCE has by custom, and the only one that is paused here.
const LOSSLESS_PRIORITY: usize = 3;

const MAC_CONTROL: u16 = 0x8808;

type Observer = Box<dyn FnMut(Duration, &[u8]) + Send>;

#[derive(Default)]
pub(super) struct Taps {
    observers: FxHashMap<usize, Observer>,
    bytes: Vec<u8>,
}

impl Network {
    /// Shows `observer` each frame as it starts to leave by a port, with the time: RoCEv2 with a right ICRC, and PFC.
    /// Frames come without their check sequence or telemetry, and a [`Simulation`](crate::Simulation)'s payloads are zeros.
    /// This replaces the port's last observer.
    ///
    /// ```
    /// use ferroce_sim::*;
    /// use std::time::Duration;
    ///
    /// let star = Topology::star(3, LinkSpec::new(100_000_000_000, Duration::from_micros(1)))?;
    /// let mut sim = Simulation::new(&star, &SwitchSpec::default(), &NicSpec::default(), 1)?;
    /// let flow = sim.open_flow(0, 1, &FlowOptions::default())?;
    ///
    /// let (sender, frames) = std::sync::mpsc::channel();
    /// let port = sim.network().host_port(0)?;
    /// sim.network_mut().tap(port, move |_time, frame| _ = sender.send(frame.to_vec()));
    /// sim.post(flow, 8, 0)?;
    /// sim.run_until(Duration::MAX)?;
    /// assert_eq!(frames.try_recv()?[36..38], 4791u16.to_be_bytes()); // the UDP destination port
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn tap(&mut self, port: PortId, observer: impl FnMut(Duration, &[u8]) + Send + 'static) {
        self.ports[port.0].tapped = true;
        self.taps.observers.insert(port.0, Box::new(observer));
    }

    /// Drops a port's observer.
    pub fn untap(&mut self, port: PortId) {
        self.ports[port.0].tapped = false;
        self.taps.observers.remove(&port.0);
    }
}

/// A locally administered address for each port.
fn mac(port: usize) -> [u8; 6] {
    let [a, b, c, d] = (port as u32).to_be_bytes();
    [2, 0, a, b, c, d]
}

impl Taps {
    #[cold]
    pub(super) fn show(&mut self, port: usize, now: u64, pool: &Pool, frame: Frame) {
        let ((route, packet, _), entropy) = (pool.open(&frame), frame.entropy);
        let packet_len = packet.headers.packet_len(packet.payload.len());
        let (macs, source) = ([mac(port ^ 1), mac(port)], SocketAddr::new(route.source, entropy));
        let headers =
            ethernet::headers(macs, source, route.destination, route.traffic_class, route.hop_limit, packet_len);
        self.bytes.clear();
        self.bytes.extend(headers);
        let start = self.bytes.len();
        self.bytes.resize(start + packet_len, 0);
        let datagram = &mut self.bytes[start..];
        let header_len = packet.headers.emit(packet.payload.len(), datagram);
        datagram[header_len..][..packet.payload.len()].copy_from_slice(packet.payload);
        icrc::PseudoHeader::new(source, SocketAddr::new(route.destination, UDP_PORT)).seal(0, datagram);
        self.finish(port, now);
    }

    /// An IEEE 802.1Qbb frame: the longest pause, or none.
    #[cold]
    pub(super) fn show_pause(&mut self, port: usize, now: u64, on: bool) {
        const PFC_OPCODE: u16 = 0x0101;
        let mut words = [0u16; 23];
        (words[0], words[1]) = (PFC_OPCODE, 1 << LOSSLESS_PRIORITY);
        words[2 + LOSSLESS_PRIORITY] = if on { u16::MAX } else { 0 };
        self.bytes.clear();
        self.bytes.extend([0x01, 0x80, 0xc2, 0, 0, 0x01].into_iter().chain(mac(port)).chain(MAC_CONTROL.to_be_bytes()));
        self.bytes.extend(words.into_iter().flat_map(u16::to_be_bytes));
        self.finish(port, now);
    }

    fn finish(&mut self, port: usize, now: u64) {
        if let Some(observer) = self.observers.get_mut(&port) {
            observer(Duration::from_nanos(now), &self.bytes);
        }
    }
}
