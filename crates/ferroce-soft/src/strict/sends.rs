//! The requests of one send queue that the program does not yet know to be complete.
//!
//! It learns of a request by its completion or a later one. A later message from the peer counts too. That is not the
//! letter of the rule, but RPC libraries rely on it, and no NIC can make it go wrong if the message is the reply.

use std::collections::VecDeque;
use std::ops::Range;

use ferroce_engine::check_memory;
use ferroce_provider::{Result, SendFlags, SendOp, SendWr, WcOpcode};
use ferroce_wire::icrc::Icrc;

use super::regions::Regions;
use super::{Engine, violation};
use crate::memory::stage::Mark;

struct Request {
    wr_id: u64,
    opcode: WcOpcode,
    flags: SendFlags,
    /// Its local buffer, with the key of each piece.
    pieces: Vec<(u32, Range<u64>)>,
    /// What it has to send, as that was when it was posted.
    contents: Option<(Icrc, Mark)>,
}

impl Request {
    fn digest(&self, engine: &Engine) -> Option<Icrc> {
        if self.pieces.iter().any(|(key, range)| engine.has_lost_pages(*key, range.clone())) {
            return None;
        }
        let mut digest = Icrc::default();
        self.pieces.iter().try_for_each(|(_, range)| engine.memory().checksum(range.clone(), &mut digest)).ok()?;
        Some(digest)
    }

    /// Checks the buffer for the last time.
    fn settle(&mut self, engine: &Engine, qp_num: u32) {
        if let Some((posted, mark)) = self.contents.take() {
            let has_landed = || self.pieces.iter().any(|(_, range)| engine.memory().stage().has_written(mark, range));
            match self.digest(engine) {
                // A program may send from where it receives.
                Some(digest) if digest == posted || has_landed() => {}
                Some(_) => self.report("send-buffer-changed", qp_num, "was changed or freed", ", or post it inline"),
                None => self.report("send-buffer-unmapped", qp_num, "was freed and unmapped", ""),
            }
        }
    }

    fn stop_watching(&mut self) {
        (self.pieces, self.contents) = (Vec::new(), None);
    }

    fn report(&self, kind: &'static str, qp_num: u32, fate: &str, or_else: &str) {
        let Self { wr_id, opcode, flags, pieces, .. } = self;
        let length: u64 = pieces.iter().map(|(_, range)| range.end - range.start).sum();
        let addr = pieces.first().map_or(0, |(_, range)| range.start);
        let completion = match flags.contains(SendFlags::SIGNALED) {
            true => "its completion",
            false => "the completion of a later, signaled request",
        };
        violation(
            kind,
            format!(
                "the buffer of the {opcode} with wr_id {wr_id} on QP {qp_num} ({length} bytes at {addr:#x}) {fate} \
                 while the request was outstanding; a NIC may use it at any time until then, so first poll \
                 {completion}{or_else}"
            ),
        );
    }
}

/// How many requests there are of the kinds that others count.
#[derive(Clone, Copy, Default)]
pub(super) struct RequestCounts {
    pub(super) signaled: usize,
    pub(super) fenced: usize,
}

impl RequestCounts {
    fn count(&mut self, flags: SendFlags) {
        self.signaled += usize::from(flags.contains(SendFlags::SIGNALED));
        self.fenced += usize::from(flags.contains(SendFlags::FENCE));
    }
}

pub(super) struct Sends {
    qp_num: u32,
    signal_all: bool,
    requests: VecDeque<Request>,
    /// How many at the front the peer may have answered.
    answered: usize,
}

impl Sends {
    pub(super) fn new(qp_num: u32, signal_all: bool) -> Self {
        Self { qp_num, signal_all, requests: VecDeque::new(), answered: 0 }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// Fails unless there is memory to [`post`](Self::post) them all.
    pub(super) fn check_memory_for(&self, requests: &[SendWr<'_>]) -> Result<()> {
        let len = self.requests.len() + requests.len();
        let queue = if len > self.requests.capacity() { 3 * len * size_of::<Request>() } else { 0 };
        let pieces: usize = requests.iter().map(|request| request.sg_list.len().next_power_of_two().max(4)).sum();
        check_memory(queue + pieces * size_of::<(u32, Range<u64>)>())
    }

    /// Adds requests that the engine has accepted.
    pub(super) fn post(&mut self, engine: &Engine, regions: &mut Regions, requests: &[SendWr<'_>]) -> RequestCounts {
        let mut counts = RequestCounts::default();
        for &SendWr { wr_id, op, sg_list, mut flags, .. } in requests {
            flags.set(SendFlags::SIGNALED, self.signal_all || flags.contains(SendFlags::SIGNALED));
            let mut request = Request { wr_id, opcode: op.wc_opcode(), flags, pieces: Vec::new(), contents: None };
            let has_no_buffer = flags.contains(SendFlags::INLINE)
                || matches!(op, SendOp::BindWindow(_) | SendOp::LocalInvalidate(_) | SendOp::AtomicWrite(..));
            if !has_no_buffer {
                let pieces = sg_list.iter().filter_map(|sge| {
                    Some((sge.lkey, regions.check_use(engine, sge.lkey, sge.addr, sge.length, "a send request")?))
                });
                request.pieces = pieces.collect();
                if matches!(request.opcode, WcOpcode::Send | WcOpcode::Write) {
                    request.contents = request.digest(engine).map(|digest| (digest, engine.memory().stage().mark()));
                }
            }
            counts.count(flags);
            self.requests.push_back(request);
        }
        counts
    }

    /// Ends the requests that a successful completion stands for.
    pub(super) fn complete(&mut self, engine: &Engine) -> RequestCounts {
        let mut counts = RequestCounts::default();
        while counts.signaled == 0
            && let Some(mut request) = self.requests.pop_front()
        {
            request.settle(engine, self.qp_num);
            self.answered = self.answered.saturating_sub(1);
            counts.count(request.flags);
        }
        counts
    }

    /// Ends all requests, which have failed or been dropped.
    pub(super) fn cancel(&mut self) -> RequestCounts {
        let mut counts = RequestCounts::default();
        self.requests.drain(..).for_each(|request| counts.count(request.flags));
        self.answered = 0;
        counts
    }

    /// Gives the program back the buffers that the peer may have answered. A request whose ACK was lost is among them.
    pub(super) fn on_answer(&mut self, engine: &Engine) {
        self.requests.range_mut(self.answered..).for_each(|request| request.settle(engine, self.qp_num));
        self.answered = self.requests.len();
    }

    /// Gives the program back all buffers, unchecked.
    pub(super) fn stop_watching(&mut self) {
        self.requests.iter_mut().for_each(Request::stop_watching);
    }

    /// Reports the oldest request that still needs the region with `key`, if there is one.
    ///
    /// A finished request is not reported if it has been answered, or if there is no completion to wait for.
    pub(super) fn on_deregistration(&mut self, key: u32, unfinished: usize) {
        let last_signaled = self.requests.iter().rposition(|request| request.flags.contains(SendFlags::SIGNALED));
        let (finished, mut reported) = (self.requests.len().saturating_sub(unfinished), false);
        for (index, request) in self.requests.iter_mut().enumerate() {
            if request.pieces.iter().any(|&(piece, _)| piece == key) {
                if !reported && (index >= finished || index >= self.answered && Some(index) <= last_signaled) {
                    let fate = format!("lost its region, whose key {key:#x} was deregistered");
                    request.report("region-deregistered", self.qp_num, &fate, ", or destroy the QP");
                    reported = true;
                }
                request.stop_watching();
            }
        }
    }
}
