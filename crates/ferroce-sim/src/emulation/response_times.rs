//! How long hosts take to answer. A NIC needs about a microsecond, and a process that waits for a core far longer.

use std::time::Duration;

use ferroce_wire::{Headers, Kind, Syndrome, Transport};
use rustc_hash::FxHashMap;

use crate::network::frame::Frame;

/// A response does not name the QP that sends it, so it is matched to requests by a PSN that is at most this far off.
const PSN_DISTANCE: i32 = 4096;

/// The requests from one host that another has got since it last answered that host.
struct Unanswered {
    last_psn: u32,
    count: u64,
    /// The sum of their times of arrival.
    arrivals: u128,
}

#[derive(Default)]
pub(super) struct ResponseTimes {
    /// By responder and requester.
    unanswered: FxHashMap<(u16, u16), Unanswered>,
    count: u64,
    sum: u128,
}

/// How far `psn` is ahead of `other`, in 24 bits.
fn distance(psn: u32, other: u32) -> i32 {
    (psn.wrapping_sub(other) << 8) as i32 >> 8
}

impl ResponseTimes {
    pub(super) fn on_arrival(&mut self, now: u64, frame: &Frame, headers: &Headers) {
        let kind = headers.opcode.kind();
        let wants_answer = kind == Kind::ReadRequest || headers.ack_request && !super::is_response(kind);
        if !wants_answer || headers.opcode.transport() != Transport::Rc {
            return;
        }
        let none = || Unanswered { last_psn: headers.psn, count: 0, arrivals: 0 };
        let waiting = self.unanswered.entry((frame.destination, frame.source)).or_insert_with(none);
        // After a loss the responder is rightly silent, until the requester goes back.
        if (-PSN_DISTANCE..=0).contains(&distance(headers.psn, waiting.last_psn)) {
            *waiting = none();
        }
        (waiting.last_psn, waiting.count) = (headers.psn, waiting.count + 1);
        waiting.arrivals += u128::from(now);
    }

    pub(super) fn on_send(&mut self, now: u64, frame: &Frame, headers: &Headers) {
        if super::is_response(headers.opcode.kind())
            && let Some(waiting) = self.unanswered.remove(&(frame.source, frame.destination))
            && matches!(headers.syndrome, Syndrome::Ack { .. })
            && distance(headers.psn, waiting.last_psn).abs() <= PSN_DISTANCE
        {
            self.count += waiting.count;
            self.sum += u128::from(waiting.count) * u128::from(now) - waiting.arrivals;
        }
    }

    pub(super) fn mean(&self) -> Duration {
        Duration::from_nanos((self.sum / u128::from(self.count.max(1))) as u64)
    }
}
