//! Posting: checking a request, moving its memory into a slot, and handing it to the provider.

use std::mem::{ManuallyDrop, MaybeUninit};

use super::request::Needs;
use crate::error::constant_error;
use crate::flight::{CHUNK, Keep, Producer, ReceiveBatch, Slot};
use crate::memory::{Direction, Gather};
use crate::raw::{SendFlags, SendWr, Sge};
use crate::{Error, Local, Operations, Qp, QpType, Refused, Request, Result, Transport, WcOpcode, raw};

/// Why the library refuses a request. It is small, and becomes an [`Error`] off the fast path.
#[derive(Clone, Copy)]
enum Refusal {
    NotReady,
    NoReceiveQueue,
    Transport(WcOpcode),
    Undeclared(WcOpcode),
    TooManyPieces { pieces: usize, limit: u32 },
    InlineTooLong(usize),
    RemoteTooShort { len: usize, room: u32 },
}

impl<T: Transport> Qp<T> {
    /// Posts a request. Its memory comes back in its completion, or in the error.
    ///
    /// Fails with `ENOMEM` if the send queue is full, which polling the CQ cures.
    #[doc(alias = "ibv_post_send")]
    #[inline(always)]
    pub fn post(&mut self, request: Request<'_>) -> Result<(), Refused> {
        let request = ManuallyDrop::new(request);
        // SAFETY: the request is not dropped, and just one of `stage` and the error takes its memory.
        let take = || unsafe { std::ptr::read(&request.local) }.rebuilt();
        self.scratch.clear();
        let mut wr = match self.stage(&request, take) {
            Ok(wr) => wr,
            Err(error) => return Err(Refused { error, value: take() }),
        };
        wr.sg_list = &self.scratch;
        // SAFETY: `stage` checked that all is this device's, and the slot keeps it until the device is done.
        // Inline bytes are borrowed for the whole call.
        unsafe { self.provider.post_send(self.handle, std::slice::from_ref(&wr)) }.map_err(|refused| {
            // SAFETY: the provider refused the request.
            Refused { error: refused.error.into(), value: unsafe { self.unstage() } }
        })
    }

    /// Posts requests in order, ringing the doorbell once for up to 64, and removes them from `requests`.
    ///
    /// On an error, the refused request and those after it remain, with their memory. Refill the same `Vec` to post
    /// without allocating.
    #[doc(alias = "ibv_wr_start")]
    pub fn post_batch(&mut self, requests: &mut Vec<Request<'_>>) -> Result<()> {
        let mut posted = 0;
        let result = requests.chunks_mut(CHUNK).try_for_each(|chunk| self.post_chunk(chunk, &mut posted));
        if posted == requests.len() {
            // SAFETY: 0 is within any length. They hold nothing any more, so there is no need for their destructors.
            unsafe { requests.set_len(0) };
        } else {
            requests.drain(..posted);
        }
        result
    }

    fn post_chunk(&mut self, requests: &mut [Request<'_>], posted: &mut usize) -> Result<()> {
        self.scratch.clear();
        let mut wrs = [const { MaybeUninit::<SendWr<'_>>::uninit() }; CHUNK];
        // Where each request's entries end in `scratch`, which may move until the last is staged.
        let mut ends = [0u32; CHUNK];
        let mut count = 0;
        let checked = requests.iter_mut().try_for_each(|request| {
            // SAFETY: `stage` takes the memory last, and only if it succeeds; the request then forgets it at once.
            wrs[count].write(self.stage(request, || unsafe { Local::read(&request.local) })?);
            std::mem::forget(std::mem::take(&mut request.local));
            ends[count] = self.scratch.len() as u32;
            count += 1;
            Ok(())
        });
        // SAFETY: the first `count` were written.
        let wrs = unsafe { std::slice::from_raw_parts_mut(wrs.as_mut_ptr().cast::<SendWr<'_>>(), count) };
        let mut start = 0;
        for (wr, &end) in wrs.iter_mut().zip(&ends) {
            wr.sg_list = &self.scratch[std::mem::replace(&mut start, end) as usize..end as usize];
        }
        // SAFETY: as in `post`.
        let result = if wrs.is_empty() { Ok(()) } else { unsafe { self.provider.post_send(self.handle, wrs) } };
        if let Err(refused) = result {
            for request in requests[refused.posted..count].iter_mut().rev() {
                // SAFETY: the provider accepted only the requests before these.
                request.local = unsafe { self.unstage() };
            }
            *posted += refused.posted;
            return Err(refused.error.into());
        }
        *posted += count;
        checked
    }

    /// Takes back the memory of the request staged last.
    ///
    /// # Safety
    ///
    /// The provider refused that request.
    #[cold]
    unsafe fn unstage(&mut self) -> Local {
        // It may have been the one that was due to be signaled.
        self.unsignaled = self.caps.max_send_wr;
        // SAFETY: the caller's promise.
        unsafe { self.queues.send.pop() }.local
    }

    /// Checks a request and, if it is good, has `take` move its memory into the next slot.
    /// The scatter/gather list of the result is left for the caller to take from the end of `scratch`.
    #[inline(always)]
    fn stage(&mut self, request: &Request<'_>, take: impl FnOnce() -> Local) -> Result<SendWr<'static>> {
        let opcode = request.opcode;
        if !request.suits(T::QP_TYPE) {
            return Err(self.explain(Refusal::Transport(opcode)));
        }
        // ConnectX's library does not check this, and the request may not fit its slot.
        if !self.options.operations.contains(Operations::of(opcode)) {
            return Err(self.explain(Refusal::Undeclared(opcode)));
        }
        if !self.can_send {
            return Err(self.explain(Refusal::NotReady));
        }
        let len = self.describe(request)?;
        if self.queues.send.is_full() {
            return Err(constant_error!(QueueFull, ENOMEM, "the send queue is full; polling its CQ frees slots"));
        }
        let (mut flags, unsignaled) = (request.flags, self.unsignaled);
        // A buffer that waited for a later completion would never come back if the QP failed or fell idle.
        if request.local.must_return() {
            flags |= SendFlags::SIGNALED;
        }
        let report = flags.contains(SendFlags::SIGNALED);
        let keep = match (request.needs, T::QP_TYPE) {
            (Needs::Repair(why), _) => return Err(misuse(why)),
            (Needs::Path(destination), QpType::Ud) => Some(destination.keep(self.device_id).map_err(misuse)?),
            (_, QpType::Ud) => return Err(misuse("a datagram needs a destination; use Request::to")),
            (Needs::Path(_), _) => return Err(misuse("a connected QP sends only to its peer")),
            (Needs::Window((binding, _)), _) => Some(Keep::Window(binding.clone())),
            (Needs::Nothing, _) if report && self.is_sample_due() => Some(Keep::Start(self.pd.context().nanoseconds())),
            (Needs::Nothing, _) => None,
        };
        // Only a completion frees slots, so one is due well before they run out.
        if unsignaled >= self.caps.max_send_wr / 2 {
            flags |= SendFlags::SIGNALED;
        }
        self.unsignaled = if flags.contains(SendFlags::SIGNALED) { 0 } else { unsignaled + 1 };
        // SAFETY: the queue is not full.
        let wr_id = unsafe { self.queues.send.push(Slot { id: request.id, local: take(), keep, len, opcode, report }) };
        let mut wr = SendWr::new(wr_id, request.op(), &[], flags);
        if let (Needs::Path(destination), QpType::Ud) = (request.needs, T::QP_TYPE) {
            wr.destination = Some(destination.as_raw());
        }
        Ok(wr)
    }

    #[inline(always)]
    fn is_sample_due(&mut self) -> bool {
        let left = self.until_sample.checked_sub(1);
        self.until_sample = left.unwrap_or(crate::usage::SAMPLE_PERIOD - 1);
        left.is_none()
    }

    /// Appends the request's scatter/gather list to `scratch`, and returns the bytes that it moves.
    #[inline(always)]
    fn describe(&mut self, request: &Request<'_>) -> Result<u32> {
        let (direction, inline_limit) = (request.direction(), self.caps.max_inline_data as usize);
        let start = self.scratch.len();
        let len = match request.opcode {
            WcOpcode::BindWindow => 0,
            WcOpcode::AtomicWrite => 8,
            _ if request.bytes.is_empty() => self.gather(&request.local, direction, self.caps.max_send_sge)? as usize,
            _ => {
                let addr = request.bytes.as_ptr().expose_provenance() as u64;
                self.scratch.push(Sge { addr, length: request.bytes.len() as u32, lkey: 0 });
                request.bytes.len()
            }
        };
        let atomic = matches!(request.opcode, WcOpcode::FetchAdd | WcOpcode::CompareSwap);
        if atomic && (len != 8 || self.scratch.len() - start != 1) {
            return Err(misuse("the local memory of an atomic must be one piece of 8 bytes"));
        }
        if direction == Direction::Inline && len > inline_limit {
            return Err(self.explain(Refusal::InlineTooLong(len)));
        }
        if len > request.room as usize {
            return Err(self.explain(Refusal::RemoteTooShort { len, room: request.room }));
        }
        Ok(len as u32)
    }

    /// Appends up to `limit` entries for `local` to `scratch`, and returns their length.
    #[inline(always)]
    fn gather(&mut self, local: &Local, direction: Direction, limit: u32) -> Result<u32> {
        let start = self.scratch.len();
        let len = Gather { device_id: self.device_id, direction }.entries(local, &mut self.scratch).map_err(misuse)?;
        match (local, self.scratch.len() - start) {
            (Local::List(_), pieces) if pieces > limit as usize => {
                Err(self.explain(Refusal::TooManyPieces { pieces, limit }))
            }
            _ => Ok(len),
        }
    }

    /// Posts a receive. A [`Buf`](crate::Buf) takes up to its capacity, and comes back with the length that arrived.
    ///
    /// Pass `()` for a receive that only takes an immediate. Fails with `ENOMEM` if the receive queue is full.
    #[doc(alias = "ibv_post_recv")]
    #[inline(always)]
    pub fn recv(&mut self, local: impl Into<Local>, id: u64) -> Result<(), Refused> {
        let local = ManuallyDrop::new(local.into());
        self.scratch.clear();
        let checked = self.check_recv(&local);
        let local = ManuallyDrop::into_inner(local).rebuilt();
        if let Err(error) = checked {
            return Err(Refused { error, value: local });
        }
        let queue: &mut Producer = &mut self.queues.recv;
        // SAFETY: `check_recv` found the queue not full.
        let wr = raw::RecvWr { wr_id: unsafe { queue.push(Slot::receive(id, local)) }, sg_list: &self.scratch };
        // SAFETY: the memory is this device's and writable, and the slot keeps it until the device is done.
        unsafe { self.provider.post_recv(self.handle, std::slice::from_ref(&wr)) }
            // SAFETY: the provider refused the request.
            .map_err(|refused| Refused { error: refused.error.into(), value: unsafe { queue.pop() }.local })
    }

    /// Posts receives, each with its identifier, ringing the doorbell once for up to 64, and removes them from
    /// `receives`. On an error, the refused receive and those after it remain, with their memory.
    #[doc(alias = "ibv_post_recv")]
    pub fn recv_batch(&mut self, receives: &mut Vec<(Local, u64)>) -> Result<()> {
        let mut posted = 0;
        let result = receives.chunks_mut(CHUNK).try_for_each(|chunk| self.recv_chunk(chunk, &mut posted));
        receives.drain(..posted);
        result
    }

    fn recv_chunk(&mut self, receives: &mut [(Local, u64)], posted: &mut usize) -> Result<()> {
        self.scratch.clear();
        let mut batch = ReceiveBatch::default();
        let checked = receives.iter_mut().try_for_each(|(local, id)| {
            self.check_recv(local)?;
            // SAFETY: `check_recv` found the queue not full.
            let wr_id = unsafe { self.queues.recv.push(Slot::receive(*id, std::mem::take(local))) };
            batch.push(wr_id, self.scratch.len());
            Ok(())
        });
        let wrs = batch.requests(&self.scratch);
        // SAFETY: as in `recv`.
        let result = if wrs.is_empty() { Ok(()) } else { unsafe { self.provider.post_recv(self.handle, &wrs) } };
        if let Err(refused) = result {
            for (local, _) in receives[refused.posted..wrs.len()].iter_mut().rev() {
                // SAFETY: the provider accepted only the receives before these.
                *local = unsafe { self.queues.recv.pop() }.local;
            }
            *posted += refused.posted;
            return Err(refused.error.into());
        }
        *posted += wrs.len();
        checked
    }

    /// Checks a receive, and appends its scatter list to `scratch`.
    #[inline(always)]
    fn check_recv(&mut self, local: &Local) -> Result<()> {
        if !self.can_recv {
            return Err(self.explain(if self.options.srq.is_some() {
                Refusal::NoReceiveQueue
            } else {
                Refusal::NotReady
            }));
        }
        if self.queues.recv.is_full() {
            return Err(constant_error!(QueueFull, ENOMEM, "the receive queue is full; polling its CQ frees slots"));
        }
        self.gather(local, Direction::Receive, self.caps.max_recv_sge).map(drop)
    }

    /// How many more requests the send queue takes now.
    #[inline]
    pub fn send_room(&self) -> usize {
        self.queues.send.room()
    }

    /// How many more receives the QP's own queue takes now.
    #[inline]
    pub fn recv_room(&self) -> usize {
        self.queues.recv.room()
    }

    #[cold]
    fn explain(&self, refusal: Refusal) -> Error {
        let qp_num = self.qp_num();
        match refusal {
            Refusal::NoReceiveQueue => Error::invalid(format!("QP {qp_num} takes its receives from a shared queue")),
            Refusal::NotReady => Error::invalid(match self.state() {
                Ok(state) => format!("QP {qp_num} is in {state}; receives need INIT, and sends a connected QP in RTS"),
                Err(_) => format!("QP {qp_num} is not connected"),
            }),
            Refusal::Transport(opcode) => Error::invalid(format!("a {} QP cannot do this {opcode}", T::QP_TYPE)),
            Refusal::Undeclared(opcode) => {
                Error::invalid(format!("{opcode} is not among the operations that QP {qp_num} was made for"))
            }
            Refusal::TooManyPieces { pieces, limit } => {
                Error::invalid(format!("the request has {pieces} pieces, but QP {qp_num} was made for {limit}"))
            }
            Refusal::InlineTooLong(len) => Error::invalid(format!(
                "{len} bytes exceed the {} that QP {qp_num} can send inline",
                self.caps.max_inline_data
            )),
            Refusal::RemoteTooShort { len, room } => {
                Error::invalid(format!("the request moves {len} bytes, but the remote region has {room}"))
            }
        }
    }
}

#[cold]
fn misuse(why: &'static str) -> Error {
    Error::invalid(why)
}
