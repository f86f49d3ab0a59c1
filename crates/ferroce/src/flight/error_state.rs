//! Why a request failed.

use std::sync::Mutex;

use crate::usage::Histogram;
use crate::{Device, Errno, Error, ErrorKind, QpType, WcOpcode, WcStatus, lock, raw};

/// Why a QP has failed, and its latency, between one reset and the next. Pollers share it,
/// since completions can outlive both.
pub(crate) struct ErrorState {
    device: Device,
    pub(crate) qp_type: QpType,
    pub(crate) latency: Histogram,
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    /// Set only while the QP exists.
    handle: Option<raw::QpHandle>,
    /// The failure that the flushes after it are due to.
    cause: Option<Error>,
}

impl ErrorState {
    pub(crate) fn new(device: &Device, qp_type: QpType) -> Self {
        Self { device: device.clone(), qp_type, latency: Histogram::default(), inner: Mutex::default() }
    }

    /// Counts the latency of a request that was posted at `start`, for the QP and for its device.
    pub(crate) fn record(&self, start: u64) {
        let context = self.device.context();
        let nanoseconds = context.nanoseconds().saturating_sub(start);
        self.latency.record(nanoseconds);
        context.meters.latency.record(nanoseconds);
    }

    /// Starts to ask the provider about this QP or, with `None`, stops.
    ///
    /// # Safety
    ///
    /// The handle is the device's, and is withdrawn before the QP is destroyed.
    pub(crate) unsafe fn set_handle(&self, handle: Option<raw::QpHandle>) {
        lock(&self.inner).handle = handle;
    }

    /// Records why the program is failing the QP or, with `None`, that the QP has recovered.
    pub(crate) fn set_cause(&self, cause: Option<&str>) {
        let mut inner = lock(&self.inner);
        inner.cause = cause.map(|cause| {
            inner.cause.take().unwrap_or_else(|| Error::of_kind(ErrorKind::Flushed, Errno::EIO, cause.to_owned()))
        });
    }

    /// The provider's account of the QP's failure, or else the first that was polled.
    pub(crate) fn cause(&self) -> Option<Error> {
        let inner = lock(&self.inner);
        self.account(&inner).or_else(|| inner.cause.clone())
    }

    fn query(&self, inner: &Inner) -> Option<raw::QpFailure> {
        // SAFETY: the lock keeps the handle from being withdrawn.
        unsafe { self.device.as_raw().query_failure(inner.handle?) }
    }

    /// All that a provider without `query_failure` has to say.
    fn sentence(&self, inner: &Inner) -> Option<String> {
        // SAFETY: the lock keeps the handle from being withdrawn.
        unsafe { self.device.as_raw().explain_failure(inner.handle?) }
    }

    fn account(&self, inner: &Inner) -> Option<Error> {
        let failure = self.query(inner);
        let reason = failure.as_ref().map(|failure| describe(failure, None)).or_else(|| self.sentence(inner))?;
        let polled = inner.cause.as_ref();
        Some(
            match failure.and_then(|failure| failure.send).map(|send| send.status).or(polled.and_then(Error::status)) {
                Some(status) => Error::completion(status, 0, reason),
                None => Error::of_kind(polled.map_or(ErrorKind::RequestFailed, Error::kind), Errno::EIO, reason),
            },
        )
    }

    /// The error for a failed completion whose `wr_id` and `opcode` are already the program's.
    #[cold]
    pub(crate) fn explain(&self, wc: &raw::WorkCompletion) -> Error {
        let mut inner = lock(&self.inner);
        let request = format!("{} {} on QP {}", wc.opcode, wc.wr_id, wc.qp_num);
        let failed = |reason| Error::completion(wc.status, wc.vendor_err, reason);
        let reason = if wc.status == WcStatus::Flushed {
            let cause = inner.cause.clone().or_else(|| self.account(&inner));
            let unknown = "the QP is in the error state; an earlier completion or an async event has the cause";
            format!("{request} was flushed: {}", cause.as_ref().map_or(unknown, Error::reason))
        } else {
            match self.query(&inner) {
                Some(failure) if is_due_to(wc, &failure) => {
                    return inner.cause.insert(failed(describe(&failure, Some(wc)))).clone();
                }
                failure => {
                    let why = failure.is_none().then(|| self.sentence(&inner)).flatten();
                    let why = why.as_deref().unwrap_or(likely_cause(wc));
                    inner.cause = Some(failed(format!("{request} failed first, with {}: {why}", wc.status)));
                    format!("{request} failed: {why}")
                }
            }
        };
        failed(reason)
    }
}

/// A UC or UD QP goes on receiving after a send has failed, and a receive may then fail for a reason of its own.
fn is_due_to(wc: &raw::WorkCompletion, failure: &raw::QpFailure) -> bool {
    failure.send.is_none_or(|send| (send.opcode, send.status) == (wc.opcode, wc.status))
}

/// A failure in one sentence. `wc` is the completion that it caused, if that is at hand.
fn describe(failure: &raw::QpFailure, wc: Option<&raw::WorkCompletion>) -> String {
    let peer = failure.peer.map(|(qp_num, address)| format!("connected to QP {qp_num} at {address}, "));
    let id = wc.map(|wc| format!(" with id {}", wc.wr_id)).unwrap_or_default();
    let extent = failure.send.and_then(|raw::FailedSend { length, remote, .. }| {
        let (raw::Remote { addr, rkey }, bytes) = (remote?, if length == 1 { "byte" } else { "bytes" });
        Some(format!(" ({length} {bytes} at {addr:#x}, rkey {rkey:#x})"))
    });
    let outcome = failure.send.map(|send| (send.opcode, send.status)).or(wc.map(|wc| (wc.opcode, wc.status)));
    let request = outcome
        .map(|(opcode, status)| format!("the {opcode}{id}{} failed with {status}: ", extent.unwrap_or_default()));
    format!("on QP {}, {}{}{}", failure.qp_num, peer.unwrap_or_default(), request.unwrap_or_default(), failure.reason)
}

/// What a status most often means, for providers that know no more than a NIC does.
fn likely_cause(wc: &raw::WorkCompletion) -> &'static str {
    match wc.status {
        WcStatus::LocalLength if wc.opcode == WcOpcode::Recv => {
            "the message is longer than the receive buffer (a datagram needs 40 bytes more), or the path MTUs differ"
        }
        WcStatus::LocalLength => "the message is longer than the port allows; a datagram must fit one MTU",
        WcStatus::LocalQpOperation => "the QP cannot carry out this kind of request",
        WcStatus::LocalProtection => {
            "the local memory belongs to another protection domain than the QP, or is to be filled without LOCAL_WRITE"
        }
        WcStatus::MwBind => {
            "the memory lacks MW_BIND or the rights that the window grants, the domains differ, \
             or a type 2 window was not invalidated first"
        }
        WcStatus::BadResponse => "the peer's answer does not match the request",
        WcStatus::LocalAccess => "a peer's WRITE with immediate had the wrong key, range or rights",
        WcStatus::RemoteInvalidRequest => {
            "the peer's receive buffer is too small, its QP does not allow this operation, an atomic is not 8-byte \
             aligned, or the ends disagree on MTU or read depth"
        }
        WcStatus::RemoteAccess => {
            "the peer refused the key, range or rights; its memory may be dropped, or in another protection domain"
        }
        WcStatus::RemoteOperation => {
            "the peer failed for a reason of its own, such as a receive buffer it cannot write"
        }
        WcStatus::RetryExceeded => {
            "the peer never answered; its QP is gone, failed or not connected yet, or the network drops these packets"
        }
        WcStatus::RnrRetryExceeded => "the peer had no receive posted; a WRITE with immediate needs one too",
        WcStatus::RemoteAborted => "the peer aborted the request",
        WcStatus::ResponseTimeout => "the response did not come in time",
        WcStatus::General => "its completion was lost, as when a CQ overruns, or the device failed",
        _ => "the device failed; the kernel log may say why",
    }
}
