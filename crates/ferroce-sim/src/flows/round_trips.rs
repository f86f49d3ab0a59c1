//! Round-trip times, measured at the sender's port and so alike for every controller.

use std::collections::VecDeque;
use std::time::Duration;

use ferroce_wire::multipath::{Sack, WINDOW};
use ferroce_wire::{Headers, Kind, Packet, Syndrome};
use rustc_hash::FxHashMap;

use super::FlowId;

/// The time from a packet's first bit leaving to its ACK's last bit arriving.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct RoundTrip {
    /// Whose packet it was.
    pub flow: FlowId,
    /// When the ACK came.
    pub at: Duration,
    /// How long that took.
    pub time: Duration,
}

/// A host and a QP number.
pub(super) type Address = (usize, u32);

struct Stopwatch {
    flow: FlowId,
    /// The packets that asked for an ACK and were sent only once, and when.
    pending: VecDeque<(u32, u64)>,
    /// In the multipath mode: when each of the packets before `fresh` was first sent.
    stream: VecDeque<u64>,
    /// The first PSN, or number in the stream, that was never sent.
    fresh: u32,
}

#[derive(Default)]
pub(super) struct RoundTrips {
    pub(super) on: bool,
    pub(super) samples: Vec<RoundTrip>,
    /// By the receiving QP, which is what a request names; and that by the sending QP, which is what an ACK names.
    watches: FxHashMap<Address, Stopwatch>,
    receivers: FxHashMap<Address, Address>,
}

/// Whether one 24-bit PSN comes before another.
fn precedes(first: u32, second: u32) -> bool {
    ((first.wrapping_sub(second) << 8) as i32) < 0
}

impl RoundTrips {
    pub(super) fn watch(&mut self, flow: FlowId, sender: Address, receiver: Address) {
        self.receivers.insert(sender, receiver);
        self.watches.insert(receiver, Stopwatch { flow, pending: VecDeque::new(), stream: VecDeque::new(), fresh: 0 });
    }

    pub(super) fn forget(&mut self, sender: Address) {
        if let Some(receiver) = self.receivers.remove(&sender) {
            self.watches.remove(&receiver);
        }
    }

    pub(super) fn on_sent(&mut self, now: u64, destination: u16, headers: &Headers) {
        let Some(watch) = self.watches.get_mut(&(destination as usize, headers.dest_qp)) else { return };
        if headers.opcode != headers.opcode.standard() {
            let number = headers.sequencing.number();
            if !precedes(number, watch.fresh) {
                watch.fresh = number + 1;
                watch.stream.push_back(now);
            }
            return;
        }
        if headers.opcode.kind() != Kind::Write {
            return;
        }
        if precedes(headers.psn, watch.fresh) {
            // No later ACK tells which copy it answers.
            return watch.pending.clear();
        }
        watch.fresh = headers.psn + 1;
        if headers.ack_request {
            watch.pending.push_back((headers.psn, now));
        }
    }

    pub(super) fn on_ack(&mut self, now: u64, host: usize, Packet { headers, payload }: &Packet) {
        let receiver = self.receivers.get(&(host, headers.dest_qp));
        let Some(Stopwatch { flow, pending, stream, fresh }) =
            receiver.and_then(|receiver| self.watches.get_mut(receiver))
        else {
            return;
        };
        let mut sample = |sent: u64| {
            let [at, time] = [now, now - sent].map(Duration::from_nanos);
            self.samples.push(RoundTrip { flow: *flow, at, time });
        };
        if !headers.opcode.is_multipath() {
            while matches!(headers.syndrome, Syndrome::Ack { .. })
                && let Some(&(psn, sent)) = pending.front().filter(|first| !precedes(headers.psn, first.0))
            {
                pending.pop_front();
                if psn == headers.psn {
                    sample(sent);
                }
            }
        } else if let Some(sack) = Sack::parse(payload) {
            let age = |number: u32| (fresh.wrapping_sub(number) & 0xff_ffff) as usize;
            for arrival in sack.arrivals.iter().filter(|arrival| arrival.transmission() == 1 && !arrival.is_trimmed()) {
                if let Some(&sent) = stream.len().checked_sub(age(arrival.number())).and_then(|place| stream.get(place))
                {
                    sample(sent);
                }
            }
            // SACKs overtake each other, so one on a long path may yet tell of packets that this one covers.
            stream.drain(..stream.len().saturating_sub(age(sack.expected) + WINDOW));
        }
    }
}
