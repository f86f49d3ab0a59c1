//! The order in which a host's packets get onto its link.
//!
//! A NIC builds each packet as it leaves. The soft device sends in bursts, and does not hear of pauses, so in one
//! queue a QP would hold up all others, and the ACKs for them, for as long as a whole window takes to send.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use ferroce_wire::{Headers, Kind, Opcode};
use rustc_hash::FxHashMap;

use crate::network::frame::Frame;

/// Packets that must stay in order: the requests for one QP, or the responses. In the multipath mode they are one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Stream {
    host: u16,
    qp: u32,
    is_response: bool,
}

#[derive(Default)]
pub(super) struct SendQueues {
    acknowledgements: VecDeque<Frame>,
    /// None is empty.
    streams: FxHashMap<Stream, VecDeque<Frame>>,
    turns: VecDeque<Stream>,
    /// Emptied queues, for their allocations.
    spare: Vec<VecDeque<Frame>>,
    bytes: u64,
}

impl SendQueues {
    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Gives an urgent frame back unless it must wait: the port sends those first, even while it is paused.
    pub(super) fn push(&mut self, frame: Frame, headers: &Headers) -> Option<Frame> {
        let (opcode, kind) = (headers.opcode, headers.opcode.kind());
        let is_unordered = kind == Kind::Cnp || opcode == Opcode::SELECTIVE_ACKNOWLEDGE;
        let is_response = super::is_response(kind) && !opcode.is_multipath();
        let stream = Stream { host: frame.destination, qp: headers.dest_qp, is_response };
        match self.streams.entry(stream) {
            // An ACK that overtook a READ response would say that the response was lost.
            Entry::Occupied(mut earlier) if !is_unordered => earlier.get_mut().push_back(frame),
            _ if frame.urgent => return Some(frame),
            _ if matches!(kind, Kind::Acknowledge | Kind::AtomicAcknowledge) => self.acknowledgements.push_back(frame),
            entry => {
                entry.or_insert_with(|| self.spare.pop().unwrap_or_default()).push_back(frame);
                self.turns.push_back(stream);
            }
        }
        self.bytes += u64::from(frame.len);
        None
    }

    pub(super) fn pop(&mut self) -> Option<Frame> {
        let frame = self.acknowledgements.pop_front().or_else(|| self.take_turn())?;
        self.bytes -= u64::from(frame.len);
        Some(frame)
    }

    fn take_turn(&mut self) -> Option<Frame> {
        let stream = self.turns.pop_front()?;
        let queue = self.streams.get_mut(&stream)?;
        let frame = queue.pop_front();
        if queue.is_empty() {
            self.spare.extend(self.streams.remove(&stream));
        } else {
            self.turns.push_back(stream);
        }
        frame
    }
}
