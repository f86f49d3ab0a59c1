//! What a simulation tells of its flows.

use std::time::Duration;

use ferroce_provider::Counters;
use ferroce_wire::{Extra, Headers, Kind, Opcode, Position, Transport};

use super::flow::{End, Slot};
use super::{FlowId, RoundTrip, SendLimits, Simulation};
use crate::network::frame::FRAMING;
use crate::{Error, PortId, nic};

impl Simulation {
    /// How many of a flow's bytes the receiver has placed. Each counts once, however often it was sent.
    pub fn delivered(&self, flow: FlowId) -> u64 {
        self.meter.0.borrow().flows.get(flow.0).map_or(0, |(delivered, _)| *delivered)
    }

    /// The sum of both QPs' counts, also after the flow is closed.
    pub fn flow_counters(&self, flow: FlowId) -> Counters {
        let mut sum = Counters::default();
        match self.flows.get(flow.0) {
            Some(Slot::Open(flow)) => {
                for end in [flow.sender, flow.receiver] {
                    sum += self.hosts[end.host].nic.engine.qp_counters(end.qp).unwrap_or_default();
                }
            }
            Some(Slot::Closed(counters)) => sum = **counters,
            None => {}
        }
        sum
    }

    /// The window and the rate that the sender's controller sets now. A closed flow has neither.
    pub fn send_limits(&self, flow: FlowId) -> SendLimits {
        let sending =
            self.open(flow).ok().and_then(|flow| self.hosts[flow.sender.host].nic.engine.sending(flow.sender.qp));
        let (window, rate) = sending.unzip();
        SendLimits { window: window.filter(|&window| window < u64::MAX), rate: rate.filter(|rate| rate.is_finite()) }
    }

    /// The ports that a flow's data takes, from the sender's own on. If its packets take several paths, this is one.
    pub fn path(&self, flow: FlowId) -> Result<Vec<PortId>, Error> {
        self.open(flow).map(|flow| self.path_between(flow.sender, flow.receiver).collect())
    }

    fn path_between(&self, from: End, to: End) -> impl Iterator<Item = PortId> {
        self.network.path(from.host, to.host, nic::entropy(to.qp_num))
    }

    /// How long a message of this flow would take, up to its last ACK, alone on the fabric and at the line's rate.
    /// It counts standard packets, without telemetry. If they may take several paths, it counts those together as fast
    /// as the slower host.
    pub fn ideal_time(&self, flow: FlowId, bytes: u64) -> Result<Duration, Error> {
        let flow = self.open(flow)?;
        let mtu = u64::from(flow.options.mtu.bytes());
        let packets = bytes.div_ceil(mtu).max(1);
        let frame_len = |opcode, payload: u64| Headers::new(opcode, 0, 0).packet_len(payload as usize) + FRAMING;
        let data = |packet: u64| {
            let position = Position::new(packet == 0, packet + 1 == packets);
            let opcode = Opcode::new(
                Transport::Rc,
                if flow.options.read { Kind::ReadResponse } else { Kind::Write },
                position,
                Extra::None,
            );
            frame_len(opcode.expect("RC has both for every position"), (bytes - packet * mtu).min(mtu))
        };
        let mut train = vec![(data(0), 1)];
        train.extend((packets > 2).then(|| (data(1), packets - 2)));
        train.extend((packets > 1).then(|| (data(packets - 1), 1)));
        let request =
            Opcode::new(Transport::Rc, Kind::ReadRequest, Position::Only, Extra::None).filter(|_| flow.options.read);
        let back = [(frame_len(request.unwrap_or(Opcode::RC_ACKNOWLEDGE), 0), 1)];
        let sprayed = self.network.is_adaptive() || self.hosts[flow.sender.host].sprays;
        let [one, other] = [flow.sender, flow.receiver].map(|end| self.network.line_rate(end.host));
        let least_rate = if sprayed { one.min(other) } else { 1 };
        Ok(self.network.transit(self.path_between(flow.sender, flow.receiver), &train, least_rate)
            + self.network.transit(self.path_between(flow.receiver, flow.sender), &back, least_rate))
    }

    /// Measures the round trips of the flows that are opened from now on: one for each ACK that answers a WRITE packet
    /// sent only once, and in the multipath mode for each data packet whose first copy arrives. They
    /// pile up until [`take_round_trips`](Self::take_round_trips).
    pub fn record_round_trips(&mut self) {
        self.round_trips.on = true;
    }

    /// The round trips measured since the last call, oldest first.
    pub fn take_round_trips(&mut self) -> impl Iterator<Item = RoundTrip> {
        self.round_trips.samples.drain(..)
    }
}
