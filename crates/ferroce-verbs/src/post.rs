//! Posting work requests. Each batch rings one doorbell. What `builders` does not take is staged on the stack.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::Ordering;

use ferroce_abi::*;
use ferroce_provider::{
    Bind, Errno, Error, PostError, QpAttr, QpState, QpType, RecvWr, Remote, Result, SendOp, SendWr, Sge,
};

use crate::device::{Driver, VerbsDevice};
use crate::qp::QueuePair;
use crate::sys::{Outcome, driver_op, lock, status};
use crate::{builders, explain};

/// The most requests given to the driver at once.
const BATCH: usize = 32;

/// What an [`MwHandle`](ferroce_provider::MwHandle) points to. A bind changes the C window's key,
/// which the library does not lock.
pub(crate) type Window = Mutex<*mut ibv_mw>;

/// Where in a batch the driver stopped, and why.
type Refusal = (usize, Errno);

/// The driver's function for a linked list of requests `W` on a queue `Q`.
type PostFn<Q, W> = Option<unsafe extern "C" fn(*mut Q, *mut W, *mut *mut W) -> c_int>;

/// Stages one to [`BATCH`] requests, each given the address of the next, and hands them to `post`.
/// A failure that names no request has no index.
///
/// # Safety
///
/// `queue` is live, and the requests are fit to be posted to it.
#[inline]
unsafe fn post_list<Q, R, W>(
    post: PostFn<Q, W>,
    queue: *mut Q,
    requests: &[R],
    stage: impl Fn(&R, *mut W) -> W,
) -> Result<(), (Option<usize>, Errno)> {
    let post = driver_op(post).map_err(|errno| (Some(0), errno))?;
    assert!((1..=BATCH).contains(&requests.len()));
    let mut room = MaybeUninit::<[W; BATCH]>::uninit();
    let first = room.as_mut_ptr().cast::<W>();
    let mut bad = first;
    // SAFETY: the list lies within `room` and ends in null; the driver points `bad` into it or nowhere.
    unsafe {
        for (index, request) in requests.iter().enumerate() {
            let next = if index + 1 < requests.len() { first.add(index + 1) } else { ptr::null_mut() };
            first.add(index).write(stage(request, next));
        }
        status(post(queue, first, &mut bad))
            .map_err(|errno| ((!bad.is_null()).then(|| bad.offset_from_unsigned(first)), errno))
    }
}

/// # Safety
///
/// As [`Provider::post_recv`](ferroce_provider::Provider::post_recv), with `post` being `queue`'s driver's.
#[inline]
pub(crate) unsafe fn receives<Q>(
    post: PostFn<Q, ibv_recv_wr>,
    queue: *mut Q,
    requests: &[RecvWr<'_>],
) -> Result<(), Refusal> {
    let stage = |request: &RecvWr<'_>, next| {
        let (sg_list, num_sge) = c_list(request.sg_list);
        ibv_recv_wr { wr_id: request.wr_id, next, sg_list, num_sge }
    };
    for (number, batch) in requests.chunks(BATCH).enumerate() {
        // SAFETY: the caller's promise.
        unsafe { post_list(post, queue, batch, stage) }
            .map_err(|(index, errno)| (number * BATCH + index.unwrap_or(0), errno))?;
    }
    Ok(())
}

impl QueuePair {
    /// # Safety
    ///
    /// As [`Provider::post_send`](ferroce_provider::Provider::post_send).
    #[inline]
    pub(crate) unsafe fn post_send(&self, device: &VerbsDevice, requests: &[SendWr<'_>]) -> Result<(), PostError> {
        // Soft-RoCE refuses these too, but keeps them queued and sends them later.
        if !self.may_send.load(Ordering::Relaxed) && !requests.is_empty() {
            let error = Errno::EINVAL.because(format!("QP {} has not reached RTS, which sends need", self.qp_num));
            return Err(PostError { posted: 0, error });
        }
        let can_build = !requests.is_empty() && requests.iter().all(|request| self.can_build(request));
        // The builders post all or nothing. After a refusal the lists find the request that is to blame.
        // SAFETY: the caller's promise.
        if can_build && unsafe { self.post_built(device, requests) }.is_ok() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.post_lists(device, requests) }
    }

    /// Drivers take a datagram's address on trust.
    #[inline]
    fn can_build(&self, request: &SendWr<'_>) -> bool {
        builders::can_build(self.send_ops_flags, request)
            && (self.qp_type != QpType::Ud || request.destination.is_some())
    }

    #[inline]
    unsafe fn post_built(&self, device: &VerbsDevice, requests: &[SendWr<'_>]) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe { builders::post(self.extended, requests, self.qp_type == QpType::Ud) }
            .or_else(|errno| self.unless_queued(device, errno))
    }

    /// The outcome of a post that has failed without saying whether it queued the requests.
    ///
    /// Soft-RoCE's doorbell is a system call, which follows the queueing and fails, for one, once the process has
    /// changed its credentials. The library's own refusals have other errnos.
    #[cold]
    fn unless_queued(&self, device: &VerbsDevice, errno: Errno) -> Outcome {
        let is_refusal = matches!(errno, Errno::EINVAL | Errno::ENOMEM | Errno::ENOSPC | Errno::EOPNOTSUPP);
        if is_refusal || device.driver() != Driver::SoftRoce {
            return Err(errno);
        }
        self.flush(device);
        Ok(())
    }

    /// Follows a failed doorbell. The requests are queued, so their buffers are the device's until they are flushed.
    fn flush(&self, device: &VerbsDevice) {
        let _ = self.modify(device, &QpAttr::to_state(QpState::Error));
    }

    unsafe fn post_lists(&self, device: &VerbsDevice, requests: &[SendWr<'_>]) -> Result<(), PostError> {
        let mut posted = 0;
        while let rest @ [next, ..] = &requests[posted..] {
            let plain = rest.iter().take(BATCH).take_while(|request| self.is_plain(request)).count();
            // SAFETY: the caller's promise.
            unsafe {
                if plain == 0 {
                    self.post_alone(device, next).map_err(|error| PostError { posted, error })?;
                } else if let Err((index, errno)) = self.post_batch(device, &rest[..plain]) {
                    return Err(PostError { posted: posted + index, error: self.refused(&rest[index], errno) });
                }
            }
            posted += plain.max(1);
        }
        Ok(())
    }

    /// Whether `request` can go into a list as it is. Drivers take a datagram's address on trust.
    #[inline]
    fn is_plain(&self, request: &SendWr<'_>) -> bool {
        match self.qp_type {
            QpType::Ud => request.destination.is_some() && matches!(request.op, SendOp::Send | SendOp::SendWithImm(_)),
            _ => opcode(&request.op).is_some(),
        }
    }

    #[inline]
    unsafe fn post_batch(&self, device: &VerbsDevice, batch: &[SendWr<'_>]) -> Result<(), Refusal> {
        let datagram = self.qp_type == QpType::Ud;
        // SAFETY: the caller's promise.
        unsafe { self.post_staged(device, batch, |request, next| stage(request, next, datagram)) }
    }

    #[inline]
    unsafe fn post_staged<R>(
        &self,
        device: &VerbsDevice,
        batch: &[R],
        stage: impl Fn(&R, *mut ibv_send_wr) -> ibv_send_wr,
    ) -> Result<(), Refusal> {
        // SAFETY: the caller's promise.
        match unsafe { post_list((*device.context).ops.post_send, self.raw, batch, stage) } {
            Ok(()) => Ok(()),
            Err((Some(index), errno)) => Err((index, errno)),
            Err((None, _)) => {
                self.flush(device);
                Ok(())
            }
        }
    }

    /// Posts or refuses a request that is not plain.
    #[inline(never)]
    unsafe fn post_alone(&self, device: &VerbsDevice, request: &SendWr<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        let outcome = unsafe {
            match request.op {
                SendOp::Send | SendOp::SendWithImm(_) => {
                    return Err(Errno::EINVAL.because("a datagram needs a destination"));
                }
                _ if self.qp_type == QpType::Ud => return Err(Errno::EINVAL.because("a UD QP can only SEND")),
                SendOp::BindWindow(bind) => self.bind(device, request, &bind),
                SendOp::AtomicWrite(..) if self.can_build(request) => {
                    self.post_built(device, std::slice::from_ref(request))
                }
                op => return Err(Error::unsupported(&format!("{} on {} QPs", op.wc_opcode(), self.qp_type))),
            }
        };
        outcome.map_err(|errno| self.refused(request, errno))
    }

    unsafe fn bind(&self, device: &VerbsDevice, request: &SendWr<'_>, bind: &Bind) -> Outcome {
        // SAFETY: the caller promises live handles, and the lock makes the window's key ours to change.
        unsafe {
            let window = lock(&*(bind.mw.0 as *const Window));
            let mw = *window;
            // Soft-RoCE's library reads the region's key even to unbind, where the kernel ignores it.
            let mut no_region = ibv_mr { pd: (*mw).pd, ..Default::default() };
            let mr = match bind.mr {
                Some(mr) => mr.0 as *mut ibv_mr,
                None if bind.length != 0 || (*mw).type_ != IBV_MW_TYPE_1 => return Err(Errno::EINVAL),
                None if device.driver() == Driver::SoftRoce => &raw mut no_region,
                None => ptr::null_mut(),
            };
            if !mr.is_null() && (*mr).pd != (*mw).pd {
                return Err(Errno::EPERM);
            }
            let (wr_id, send_flags) = (request.wr_id, request.flags.bits());
            let bind_info =
                ibv_mw_bind_info { mr, addr: bind.addr, length: bind.length, mw_access_flags: bind.access.bits() };
            if (*mw).type_ == IBV_MW_TYPE_1 {
                // The driver counts on from this key, which a failed bind has left one too far.
                (*mw).rkey = bind.rkey & !0xff | bind.rkey.wrapping_sub(1) & 0xff;
                let post = driver_op((*device.context).ops.bind_mw)?;
                let posted = status(post(self.raw, mw, &mut ibv_mw_bind { wr_id, send_flags, bind_info }));
                return posted.or_else(|errno| self.unless_queued(device, errno));
            }
            let bind_mw = ibv_send_wr_bind_mw { mw, rkey: bind.rkey, bind_info };
            let c = ibv_send_wr { wr_id, opcode: IBV_WR_BIND_MW, send_flags, bind_mw, ..Default::default() };
            self.post_staged(device, &[c], |c, _| *c).map_err(|(_, errno)| errno)?;
            (*mw).rkey = bind.rkey;
        }
        Ok(())
    }

    #[cold]
    fn refused(&self, request: &SendWr<'_>, errno: Errno) -> Error {
        errno.because(explain::send(&self.caps, request, errno))
    }
}

/// The opcode of a request that `ibv_send_wr` can carry in any list.
#[inline]
fn opcode(op: &SendOp) -> Option<u32> {
    Some(match op {
        SendOp::Send => IBV_WR_SEND,
        SendOp::SendWithImm(_) => IBV_WR_SEND_WITH_IMM,
        SendOp::SendWithInvalidate(_) => IBV_WR_SEND_WITH_INV,
        SendOp::Write(_) => IBV_WR_RDMA_WRITE,
        SendOp::WriteWithImm(..) => IBV_WR_RDMA_WRITE_WITH_IMM,
        SendOp::Read(_) => IBV_WR_RDMA_READ,
        SendOp::FetchAdd { .. } => IBV_WR_ATOMIC_FETCH_AND_ADD,
        SendOp::CompareSwap { .. } => IBV_WR_ATOMIC_CMP_AND_SWP,
        SendOp::LocalInvalidate(_) => IBV_WR_LOCAL_INV,
        _ => return None,
    })
}

#[inline]
fn stage(request: &SendWr<'_>, next: *mut ibv_send_wr, datagram: bool) -> ibv_send_wr {
    let (sg_list, num_sge) = c_list(request.sg_list);
    let (wr_id, opcode, send_flags) = (request.wr_id, opcode(&request.op).unwrap_or(0), request.flags.bits());
    let mut c = ibv_send_wr { wr_id, next, sg_list, num_sge, opcode, send_flags, ..Default::default() };
    c.imm_data = match request.op {
        SendOp::SendWithImm(imm) | SendOp::WriteWithImm(_, imm) => imm.to_be(),
        SendOp::SendWithInvalidate(rkey) | SendOp::LocalInvalidate(rkey) => rkey,
        _ => 0,
    };
    let atomic =
        |at: Remote, compare_add, swap| ibv_send_wr_atomic { remote_addr: at.addr, compare_add, swap, rkey: at.rkey };
    match (request.op, request.destination) {
        (SendOp::Write(at) | SendOp::WriteWithImm(at, _) | SendOp::Read(at), _) => {
            c.wr.rdma = ibv_send_wr_rdma { remote_addr: at.addr, rkey: at.rkey };
        }
        (SendOp::FetchAdd { remote, add }, _) => c.wr.atomic = atomic(remote, add, 0),
        (SendOp::CompareSwap { remote, compare, swap }, _) => c.wr.atomic = atomic(remote, compare, swap),
        (_, Some(to)) if datagram => {
            c.wr.ud = ibv_send_wr_ud { ah: to.ah.0 as _, remote_qpn: to.qp_num, remote_qkey: to.qkey };
        }
        _ => {}
    }
    c
}

/// A scatter/gather list as C takes it. Drivers only read it.
#[inline]
fn c_list(list: &[Sge]) -> (*mut ibv_sge, c_int) {
    (list.as_ptr().cast_mut().cast(), list.len().try_into().unwrap_or(c_int::MAX))
}
