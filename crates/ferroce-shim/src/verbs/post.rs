//! Posting lists of work requests. Nothing here allocates unless it fails.

use std::ffi::c_int;

use arrayvec::ArrayVec;
use ferroce_abi::*;
use ferroce_provider::{
    Access, Bind, Errno, PostError, Provider, QpType, RecvWr, Remote, Result, SendFlags, SendOp, SendWr, Sge,
    UdDestination, next_rkey,
};
use ferroce_soft::ShortRequest;

use super::address::Ah;
use super::memory::{Mr, Mw};
use super::qp::Qp;
use super::srq::Srq;
use crate::call::{self, input, require};
use crate::explain::Verb;

/// The most requests that go to the provider in one call.
pub(super) const BATCH: usize = 64;

/// Converts a list in batches and posts each. On a failure, `bad` gets the first request that was not posted.
///
/// # Safety
///
/// `first` is null or starts a valid list, whose links `next` reads; `bad` is null or writable.
#[inline(never)]
unsafe fn post_list<C, R>(
    verb: Verb,
    first: *mut C,
    bad: *mut *mut C,
    next: impl Fn(*mut C) -> *mut C,
    convert: impl Fn(*mut C) -> Result<R>,
    post: impl Fn(&[R]) -> Result<(), PostError>,
) -> c_int {
    let mut unposted = first;
    let errno = verb.errno_of_post(post_batches(&mut unposted, next, convert, post));
    if errno != 0 {
        // SAFETY: the caller's promise.
        let _ = unsafe { call::output(bad, unposted) };
    }
    errno
}

#[inline]
fn post_batches<C, R>(
    unposted: &mut *mut C,
    next: impl Fn(*mut C) -> *mut C,
    convert: impl Fn(*mut C) -> Result<R>,
    post: impl Fn(&[R]) -> Result<(), PostError>,
) -> Result<()> {
    while !unposted.is_null() {
        let (mut batch, mut end, mut refusal) = (ArrayVec::<R, BATCH>::new(), *unposted, Ok(()));
        while !end.is_null() && !batch.is_full() && refusal.is_ok() {
            refusal = convert(end).map(|request| {
                batch.push(request);
                end = next(end);
            });
        }
        if !batch.is_empty() {
            post(&batch).map_err(|PostError { posted, error }| {
                *unposted = (0..posted).fold(*unposted, |request, _| next(request));
                error
            })?;
        }
        *unposted = end;
        refusal?;
    }
    Ok(())
}

/// # Safety
///
/// The window and the region are null or alive.
pub(super) unsafe fn bind(qp: &Qp, mw: *mut ibv_mw, rkey: u32, info: &ibv_mw_bind_info) -> Result<SendOp> {
    // SAFETY: the caller's promise.
    let (window, region) = unsafe { (Mw::of(mw)?, Mr::of(info.mr).ok()) };
    let ours = window.c_context() == qp.c_context() && region.is_none_or(|region| region.c_context() == qp.c_context());
    require(ours, Errno::EINVAL, "the QP, the window and the region are of different contexts")?;
    Ok(SendOp::BindWindow(Bind {
        mw: **window,
        rkey,
        mr: region.map(|region| region.handle()),
        addr: info.addr,
        length: info.length,
        access: Access::from_bits_truncate(info.mw_access_flags),
    }))
}

/// # Safety
///
/// The address handle is null or alive.
#[inline]
pub(super) unsafe fn destination(qp: &Qp, ah: *mut ibv_ah, qp_num: u32, qkey: u32) -> Result<UdDestination> {
    require(!ah.is_null(), Errno::EINVAL, "a SEND on a UD QP needs an address handle")?;
    // SAFETY: the caller's promise.
    let path = unsafe { Ah::of(ah) }?;
    require(path.c_context() == qp.c_context(), Errno::EINVAL, "the address handle is of another context")?;
    Ok(UdDestination { ah: **path, qp_num, qkey })
}

/// Reads only the members that the opcode uses: programs leave the others unset, and old ones lack some.
///
/// # Safety
///
/// `wr` is a valid request that outlives the result.
#[inline]
unsafe fn send_request<'a>(qp: &Qp, wr: *mut ibv_send_wr) -> Result<SendWr<'a>> {
    // SAFETY: the caller's promise.
    unsafe {
        let target = &raw const (*wr).wr;
        let remote = || Remote { addr: (*target).rdma.remote_addr, rkey: (*target).rdma.rkey };
        let word = || Remote { addr: (*target).atomic.remote_addr, rkey: (*target).atomic.rkey };
        let op = match (*wr).opcode {
            IBV_WR_SEND => SendOp::Send,
            IBV_WR_SEND_WITH_IMM => SendOp::SendWithImm(u32::from_be((*wr).imm_data)),
            IBV_WR_SEND_WITH_INV => SendOp::SendWithInvalidate((*wr).imm_data),
            IBV_WR_RDMA_WRITE => SendOp::Write(remote()),
            IBV_WR_RDMA_WRITE_WITH_IMM => SendOp::WriteWithImm(remote(), u32::from_be((*wr).imm_data)),
            IBV_WR_RDMA_READ => SendOp::Read(remote()),
            IBV_WR_ATOMIC_FETCH_AND_ADD => SendOp::FetchAdd { remote: word(), add: (*target).atomic.compare_add },
            IBV_WR_ATOMIC_CMP_AND_SWP => SendOp::CompareSwap {
                remote: word(),
                compare: (*target).atomic.compare_add,
                swap: (*target).atomic.swap,
            },
            IBV_WR_LOCAL_INV => SendOp::LocalInvalidate((*wr).imm_data),
            IBV_WR_BIND_MW => bind(qp, (*wr).bind_mw.mw, (*wr).bind_mw.rkey, &(*wr).bind_mw.bind_info)?,
            opcode => return Err(Errno::EINVAL.because(format!("ibv_post_send has no opcode {opcode}"))),
        };
        let sg_list = match op {
            SendOp::LocalInvalidate(_) | SendOp::BindWindow(_) => &[],
            _ => call::array((*wr).sg_list.cast(), (*wr).num_sge)?,
        };
        let mut request = SendWr::new((*wr).wr_id, op, sg_list, SendFlags::from_bits_truncate((*wr).send_flags));
        if qp.qp_type == QpType::Ud && matches!(op, SendOp::Send | SendOp::SendWithImm(_)) {
            let ibv_send_wr_ud { ah, remote_qpn, remote_qkey } = (*target).ud;
            request.destination = Some(destination(qp, ah, remote_qpn, remote_qkey)?);
        }
        Ok(request)
    }
}

pub(crate) unsafe extern "C-unwind" fn post_send(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    const VERB: Verb = Verb("ibv_post_send");

    #[inline(never)]
    unsafe extern "C" fn post(qp: *mut ibv_qp, first: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr) -> c_int {
        // SAFETY: the C contract.
        call::catch_panic(libc::EIO, move || unsafe {
            let Some(qp) = qp.cast::<Qp>().as_ref() else { return libc::EINVAL };
            if post_short(qp, first) {
                return VERB.errno_of_post(Ok(()));
            }
            let post = move |batch: &[_]| qp.context().provider.post_send(qp.handle, batch);
            post_list(VERB, first, bad, |wr| (*wr).next, move |wr| send_request(qp, wr), post)
        })
    }
    // SAFETY: the C contract.
    unsafe { call::enter_data_path(qp, first, bad, post) }
}

/// Posts a lone SEND or WRITE with one SGE, if the device takes it on the fast path.
///
/// # Safety
///
/// The C contract of `ibv_post_send`.
#[inline(always)]
unsafe fn post_short(qp: &Qp, wr: *mut ibv_send_wr) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        if wr.is_null() || !(*wr).next.is_null() || (*wr).num_sge != 1 || (*wr).sg_list.is_null() {
            return false;
        }
        // Each kind of plain SEND has code of its own, in which the rest is constant.
        match (*wr).opcode {
            IBV_WR_SEND if (*wr).send_flags & IBV_SEND_INLINE == 0 => {
                qp.context().provider.post_send_short(qp.handle, &plain_send(wr))
            }
            IBV_WR_SEND => post_inline_send(qp, wr),
            _ => post_other_short(qp, wr),
        }
    }
}

/// # Safety
///
/// `wr` is a valid request with one SGE, and outlives the result.
#[inline(always)]
unsafe fn plain_send<'a>(wr: *mut ibv_send_wr) -> ShortRequest<'a> {
    // SAFETY: the caller's promise.
    unsafe {
        let (sge, flags) = (&*(*wr).sg_list.cast::<Sge>(), SendFlags::from_bits_truncate((*wr).send_flags));
        ShortRequest { wr_id: (*wr).wr_id, remote: None, imm: None, sge, flags }
    }
}

/// # Safety
///
/// The C contract of `ibv_post_send`, for a lone inline SEND with one SGE.
#[inline(never)]
unsafe fn post_inline_send(qp: &Qp, wr: *mut ibv_send_wr) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        let request = plain_send(wr);
        let flags = request.flags | SendFlags::INLINE;
        qp.context().provider.post_send_short(qp.handle, &ShortRequest { flags, ..request })
    }
}

/// # Safety
///
/// The C contract of `ibv_post_send`, for a lone request with one SGE.
#[inline(never)]
unsafe fn post_other_short(qp: &Qp, wr: *mut ibv_send_wr) -> bool {
    // SAFETY: the caller's promise. Only the members that the opcode uses are read.
    unsafe {
        let remote = || Some(Remote { addr: (*wr).wr.rdma.remote_addr, rkey: (*wr).wr.rdma.rkey });
        let imm = || Some(u32::from_be((*wr).imm_data));
        let (remote, imm) = match (*wr).opcode {
            IBV_WR_SEND_WITH_IMM => (None, imm()),
            IBV_WR_RDMA_WRITE => (remote(), None),
            IBV_WR_RDMA_WRITE_WITH_IMM => (remote(), imm()),
            _ => return false,
        };
        qp.context().provider.post_send_short(qp.handle, &ShortRequest { remote, imm, ..plain_send(wr) })
    }
}

/// # Safety
///
/// The C contract of `ibv_post_recv`.
#[inline]
unsafe fn post_receives(
    verb: Verb,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
    post: impl Fn(&[RecvWr<'_>]) -> Result<(), PostError>,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let convert = |wr: *mut ibv_recv_wr| {
            Ok(RecvWr { wr_id: (*wr).wr_id, sg_list: call::array((*wr).sg_list.cast(), (*wr).num_sge)? })
        };
        post_list(verb, first, bad, |wr| (*wr).next, convert, post)
    }
}

pub(crate) unsafe extern "C-unwind" fn post_recv(
    qp: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    const VERB: Verb = Verb("ibv_post_recv");

    #[inline(never)]
    unsafe extern "C" fn post(qp: *mut ibv_qp, first: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> c_int {
        // SAFETY: the C contract.
        call::catch_panic(libc::EIO, move || unsafe {
            let Some(qp) = qp.cast::<Qp>().as_ref() else { return libc::EINVAL };
            if let Some(&ibv_recv_wr { wr_id, next, sg_list, num_sge: 1 }) = first.as_ref()
                && let Some(sge) = sg_list.cast::<Sge>().as_ref().filter(|_| next.is_null())
                && qp.context().provider.post_recv_short(qp.handle, wr_id, sge)
            {
                return VERB.errno_of_post(Ok(()));
            }
            post_receives(VERB, first, bad, move |batch| qp.context().provider.post_recv(qp.handle, batch))
        })
    }
    // SAFETY: the C contract.
    unsafe { call::enter_data_path(qp, first, bad, post) }
}

pub(crate) unsafe extern "C-unwind" fn post_srq_recv(
    srq: *mut ibv_srq,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the C contract.
    call::guard_data_path(libc::EIO, move || unsafe {
        let Ok(srq) = Srq::of(srq) else { return libc::EINVAL };
        post_receives(Verb("ibv_post_srq_recv"), first, bad, |batch| srq.context().provider.post_srq_recv(**srq, batch))
    })
}

/// Binds a type 1 window, whose next key the library chooses.
pub(crate) unsafe extern "C" fn bind_mw(qp: *mut ibv_qp, mw: *mut ibv_mw, request: *mut ibv_mw_bind) -> c_int {
    // SAFETY: the C contract.
    Verb("ibv_bind_mw").errno(|| unsafe {
        let (qp, request, rkey) = (Qp::of(qp)?, input(request)?, next_rkey(input(mw)?.rkey));
        let zero_based = request.bind_info.mw_access_flags & IBV_ACCESS_ZERO_BASED != 0;
        require(!zero_based, Errno::EINVAL, "a type 1 window cannot be zero-based")?;
        let flags = SendFlags::from_bits_truncate(request.send_flags);
        let request = SendWr::new(request.wr_id, bind(qp, mw, rkey, &request.bind_info)?, &[], flags);
        qp.context().provider.post_send(qp.handle, &[request]).map_err(|refused| refused.error)?;
        (*mw).rkey = rkey;
        Ok(())
    })
}
