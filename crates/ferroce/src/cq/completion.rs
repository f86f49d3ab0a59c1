//! The outcome of a request.

use std::mem::ManuallyDrop;

use crate::flight::{ErrorState, Keep, Slot};
use crate::raw::{WcFlags, WorkCompletion};
use crate::{Buf, Error, Local, QpType, Result, WcOpcode, WcStatus};

/// The bytes at the front of every received datagram that hold its network header. Add them to each receive buffer.
pub const GRH_LEN: usize = 40;

/// The outcome of a request, with its memory.
#[doc(alias("ibv_wc", "WorkCompletion", "CQE"))]
#[derive(Debug)]
#[must_use = "a completion may be a failure, and holds the request's memory"]
pub struct Completion {
    wc: WorkCompletion,
    local: Local,
    error: Option<Box<Error>>,
    datagram: bool,
}

impl Completion {
    /// Joins what the device reports to what was posted. `None` if the program asked not to hear of it.
    #[inline(always)]
    pub(super) fn new(wc: &WorkCompletion, slot: Slot, error_state: Option<&ErrorState>) -> Option<Self> {
        if wc.status != WcStatus::Success || slot.keep.is_some() || !slot.report {
            return Self::unusual(wc, Slot { local: slot.local.rebuilt(), ..slot }, error_state).map(Self::unpacked);
        }
        Some(Self::succeeded(wc, slot, error_state))
    }

    #[inline(always)]
    fn succeeded(wc: &WorkCompletion, slot: Slot, error_state: Option<&ErrorState>) -> Self {
        let mut slot = ManuallyDrop::new(slot);
        let mut wc = *wc;
        let mut datagram = false;
        wc.wr_id = slot.id;
        if slot.opcode == WcOpcode::Recv {
            slot.local.set_received(if wc.opcode == WcOpcode::Recv { wc.byte_len as usize } else { 0 });
            datagram = error_state.is_some_and(|error_state| error_state.qp_type == QpType::Ud);
        } else {
            (wc.opcode, wc.byte_len, wc.flags) = (slot.opcode, slot.len, WcFlags::empty());
        }
        // SAFETY: the slot is not dropped, and its `keep` is empty.
        Self { wc, local: unsafe { std::ptr::read(&slot.local) }, error: None, datagram }
    }

    #[inline(never)]
    fn unusual(wc: &WorkCompletion, mut slot: Slot, error_state: Option<&ErrorState>) -> Option<Self> {
        let succeeded = wc.status == WcStatus::Success;
        match (slot.keep.take(), wc.status) {
            // A bind needs no answer from the peer, so one that was flushed, or not heard of, may have taken effect.
            (Some(Keep::Window(binding)), WcStatus::Success | WcStatus::Flushed | WcStatus::General) => {
                binding.settle(&slot.local, succeeded);
            }
            (Some(Keep::Start(start)), WcStatus::Success) => error_state.into_iter().for_each(|qp| qp.record(start)),
            _ => {}
        }
        if succeeded {
            return slot.report.then(|| Self::succeeded(wc, slot, error_state));
        }
        if slot.opcode == WcOpcode::Recv {
            slot.local.set_received(0);
        }
        // A failure leaves the other fields undefined.
        let mut clean = WorkCompletion::default();
        (clean.wr_id, clean.opcode) = (slot.id, slot.opcode);
        (clean.status, clean.qp_num, clean.vendor_err) = (wc.status, wc.qp_num, wc.vendor_err);
        Some(Self { wc: clean, local: slot.local, error: Some(explain(clean, error_state)), datagram: false })
    }

    /// The same, copied out of the place where a call that was not inlined returned it.
    #[inline(always)]
    pub(super) fn unpacked(self) -> Self {
        let Self { wc, local, error, datagram } = self;
        Self { wc, local: local.rebuilt(), error, datagram }
    }

    /// Exchanges its memory, where a connection has copied a message or cut up a transfer.
    pub(crate) fn replace_local(&mut self, local: Local) -> Local {
        std::mem::replace(&mut self.local, local)
    }

    pub(crate) fn set_byte_len(&mut self, len: usize) {
        self.wc.byte_len = len.try_into().unwrap_or(u32::MAX);
    }

    /// The identifier that the request was posted with.
    #[doc(alias = "wr_id")]
    #[inline]
    pub fn id(&self) -> u64 {
        self.wc.wr_id
    }

    /// How it ended.
    #[inline]
    pub fn status(&self) -> WcStatus {
        self.wc.status
    }

    /// Nothing if it succeeded, or else an error that names the status and the cause.
    #[inline]
    pub fn result(&self) -> Result<()> {
        self.error.as_deref().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// What kind of request it was, also after a failure.
    #[inline]
    pub fn opcode(&self) -> WcOpcode {
        self.wc.opcode
    }

    /// The local QP.
    #[inline]
    pub fn qp_num(&self) -> u32 {
        self.wc.qp_num
    }

    /// The bytes moved, or 0 after a failure. A received datagram counts its [`GRH_LEN`] bytes of header.
    #[inline]
    pub fn byte_len(&self) -> usize {
        self.wc.byte_len as usize
    }

    /// The immediate that came with a received message.
    #[doc(alias = "imm_data")]
    #[inline]
    pub fn imm(&self) -> Option<u32> {
        self.wc.flags.contains(WcFlags::WITH_IMM).then_some(self.wc.imm_or_rkey)
    }

    /// The key that a received message invalidated.
    pub fn invalidated_rkey(&self) -> Option<u32> {
        self.wc.flags.contains(WcFlags::WITH_INV).then_some(self.wc.imm_or_rkey)
    }

    /// The QP that sent a received datagram.
    pub fn source_qp(&self) -> Option<u32> {
        (self.datagram && self.error.is_none()).then_some(self.wc.src_qp)
    }

    /// The device's clock at completion, in ticks of [`clock_khz`](crate::DeviceAttr::clock_khz), or 0 unless the CQ
    /// has [`timestamps`](crate::CqOptions::timestamps).
    pub fn timestamp(&self) -> u64 {
        self.wc.timestamp
    }

    /// The value that a successful fetch-add or compare-swap found, if its memory was a [`Buf`].
    pub fn old_value(&self) -> Option<u64> {
        let atomic = matches!(self.wc.opcode, WcOpcode::FetchAdd | WcOpcode::CompareSwap) && self.error.is_none();
        Some(u64::from_ne_bytes(*self.data().first_chunk().filter(|_| atomic)?))
    }

    /// The bytes of the request's one [`Buf`] or [`Frozen`](crate::Frozen), without a datagram's header. Empty for
    /// other memory.
    #[inline]
    pub fn data(&self) -> &[u8] {
        let skip = if self.datagram { GRH_LEN } else { 0 };
        self.local.bytes().and_then(|bytes| bytes.get(skip..)).unwrap_or_default()
    }

    /// The request's memory.
    #[inline]
    pub fn local(&self) -> &Local {
        &self.local
    }

    /// Takes the request's memory, whether it succeeded or not.
    #[inline]
    pub fn into_local(self) -> Local {
        self.local
    }

    /// Takes the [`Buf`] of a request that succeeded. To keep the buffer of one that failed, use
    /// [`into_local`](Self::into_local).
    #[inline(always)]
    pub fn into_buf(self) -> Result<Buf> {
        match (self.error, self.local.rebuilt()) {
            (None, Local::Buf(buf)) => Ok(buf),
            (error, local) => Err(no_buf(error, local.rebuilt())),
        }
    }

    /// All that the provider reported, with the program's identifier as `wr_id`.
    pub fn as_raw(&self) -> &WorkCompletion {
        &self.wc
    }
}

#[cold]
fn no_buf(error: Option<Box<Error>>, _local: Local) -> Error {
    error.map_or_else(|| Error::invalid("the request's memory was not one Buf; use into_local"), |error| *error)
}

#[cold]
fn explain(wc: WorkCompletion, error_state: Option<&ErrorState>) -> Box<Error> {
    Box::new(match error_state {
        Some(error_state) => error_state.explain(&wc),
        None => {
            let reason = format!("{} {} failed on QP {}, which is gone", wc.opcode, wc.wr_id, wc.qp_num);
            Error::completion(wc.status, wc.vendor_err, reason)
        }
    })
}
