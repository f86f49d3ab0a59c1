//! Requests from their submission to their result: waiting for room, in flight, and cut into parts.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::{Outcomes, Sleepers};
use crate::{Completion, Error, Local, RcQp, Request, Result};

/// The most requests that are held back to be posted together.
const BATCH: usize = 16;

/// Whom a request's result is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::cm) enum Purpose {
    /// The program, under this key of `outcomes`.
    Whole(usize),
    /// The same, once all parts of the transfer have ended.
    Part(usize),
    /// A session's message with bytes of the program's.
    Payload,
    /// Any other request of the library's.
    Control,
}

/// A transfer that goes as several requests.
struct Split {
    local: Local,
    parts_left: usize,
    /// That of the first part that failed, or else of the latest.
    outcome: Option<Result<Completion>>,
}

#[derive(Default)]
pub(in crate::cm) struct Sends {
    /// Requests that wait for room in the send queue. `purposes` has theirs, after those of the requests in flight.
    backlog: VecDeque<Request<'static>>,
    purposes: VecDeque<Purpose>,
    /// Empty between posts.
    batch: Vec<Request<'static>>,
    splits: FxHashMap<usize, Split>,
    pub(in crate::cm) outcomes: Outcomes<Result<Completion>>,
    /// How many `Payload`s the peer has not acknowledged. One that fails stays in the count.
    pub(in crate::cm) payloads: usize,
}

impl Sends {
    pub(in crate::cm) fn is_empty(&self) -> bool {
        self.purposes.is_empty()
    }

    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Whether the backlog should wait for more, to share a doorbell: the program is taking one result after
    /// another, and answering each with a new request.
    #[inline]
    pub(super) fn expects_more(&mut self) -> bool {
        std::mem::take(&mut self.outcomes.more_are_ready) && self.backlog.len() < BATCH
    }

    #[inline(always)]
    pub(super) fn push(&mut self, request: Request<'static>, purpose: Purpose) {
        self.payloads += usize::from(purpose == Purpose::Payload);
        self.backlog.push_back(request);
        self.purposes.push_back(purpose);
    }

    /// Queues a request of the program's, and returns the key of its outcome.
    #[inline(always)]
    pub(super) fn submit(&mut self, request: Request<'static>) -> usize {
        let key = self.outcomes.open();
        self.push(request, Purpose::Whole(key));
        key
    }

    /// As [`submit`](Self::submit), in parts of at most `limit` bytes.
    #[inline(never)]
    pub(super) fn submit_in_parts(&mut self, request: Request<'_>, limit: usize) -> Result<usize> {
        // SAFETY: `splits` keeps the memory until every part has ended, or else retires it.
        let (local, parts) = unsafe { request.split(limit) }?;
        let key = self.outcomes.open();
        self.splits.insert(key, Split { local, parts_left: parts.len(), outcome: None });
        parts.into_iter().for_each(|part| self.push(part, Purpose::Part(key)));
        Ok(key)
    }

    /// Gives up on a request, and withdraws it if it has not been posted.
    pub(super) fn cancel(&mut self, key: usize, sleepers: &mut Sleepers) {
        let in_flight = self.purposes.len() - self.backlog.len();
        if self.outcomes.give_up(key, true)
            && let Some(at) = self.purposes.range(in_flight..).position(|&purpose| purpose == Purpose::Whole(key))
        {
            self.backlog.remove(at);
            self.purposes.remove(in_flight + at);
            self.outcomes.settle(key, Err(Error::invalid("the request was withdrawn")), sleepers);
        }
    }

    /// Posts as much of the backlog as there is room for. Fails if a request of the library's is refused.
    pub(super) fn post(&mut self, qp: &mut RcQp, sleepers: &mut Sleepers) -> Result<()> {
        while let count @ 1.. = self.backlog.len().min(qp.send_room()) {
            if count == self.backlog.len() {
                // Neither conversion allocates, and a backlog that is emptied each time is not moved either.
                self.batch = std::mem::replace(&mut self.backlog, std::mem::take(&mut self.batch).into()).into();
            } else {
                self.batch.extend(self.backlog.drain(..count));
            }
            let Err(error) = qp.post_batch(&mut self.batch) else { continue };
            // The first that is left was refused, and the others go back.
            self.batch.drain(..).skip(1).rev().for_each(|request| self.backlog.push_front(request));
            let purpose = self.purposes.remove(self.purposes.len() - self.backlog.len() - 1);
            match purpose.expect("each request has a purpose") {
                Purpose::Payload | Purpose::Control => return Err(error),
                purpose => self.settle(purpose, Err(error), sleepers),
            }
        }
        Ok(())
    }

    /// Takes the completion of the oldest request. All are signaled, and a send queue completes in order.
    #[inline(always)]
    pub(super) fn complete(&mut self, completion: Completion, sleepers: &mut Sleepers) {
        match self.purposes.pop_front() {
            Some(Purpose::Whole(key)) => self.outcomes.settle(key, Ok(completion), sleepers),
            Some(purpose) => self.settle(purpose, Ok(completion), sleepers),
            None => {}
        }
    }

    fn settle(&mut self, purpose: Purpose, outcome: Result<Completion>, sleepers: &mut Sleepers) {
        match purpose {
            Purpose::Whole(key) => self.outcomes.settle(key, outcome, sleepers),
            Purpose::Part(key) => self.settle_part(key, outcome, sleepers),
            Purpose::Payload => self.payloads -= usize::from(succeeded(&outcome)),
            Purpose::Control => {}
        }
    }

    fn settle_part(&mut self, key: usize, outcome: Result<Completion>, sleepers: &mut Sleepers) {
        let split = self.splits.get_mut(&key).expect("a part has its transfer");
        split.outcome = Some(split.outcome.take().filter(|earlier| !succeeded(earlier)).unwrap_or(outcome));
        split.parts_left -= 1;
        if split.parts_left > 0 {
            return;
        }
        let Some(Split { local, outcome: Some(mut outcome), .. }) = self.splits.remove(&key) else { return };
        let len = if succeeded(&outcome) { local.len() } else { 0 };
        if let Ok(completion) = &mut outcome {
            completion.set_byte_len(len);
            completion.replace_local(local);
        }
        self.outcomes.settle(key, outcome, sleepers);
    }

    /// Fails the requests that have not been posted.
    pub(super) fn fail_backlog(&mut self, error: &Error, sleepers: &mut Sleepers) {
        while self.backlog.pop_back().is_some() {
            let purpose = self.purposes.pop_back().expect("each request has a purpose");
            self.settle(purpose, Err(error.clone()), sleepers);
        }
    }

    /// Fails every request, where no completion will come.
    pub(super) fn fail_all(&mut self, error: &Error, sleepers: &mut Sleepers) {
        self.retire_memory();
        self.fail_backlog(error, sleepers);
        while let Some(purpose) = self.purposes.pop_front() {
            self.settle(purpose, Err(error.clone()), sleepers);
        }
    }

    pub(super) fn has_splits(&self) -> bool {
        !self.splits.is_empty()
    }

    /// Keeps the memory of transfers in parts from being used again, as the device may not have let go of it.
    pub(super) fn retire_memory(&mut self) {
        self.splits.values_mut().for_each(|split| std::mem::take(&mut split.local).retire());
    }
}

fn succeeded(outcome: &Result<Completion>) -> bool {
    outcome.as_ref().is_ok_and(|completion| completion.status() == crate::WcStatus::Success)
}
