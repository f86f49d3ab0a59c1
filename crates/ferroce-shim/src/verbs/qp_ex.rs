//! The `ibv_wr_*` functions, which build a batch piece by piece and then post it.

use std::ffi::{c_int, c_void};
use std::ops::Range;

use arrayvec::ArrayVec;
use ferroce_abi::*;
use ferroce_provider::{Errno, Error, Provider, QpState, QpType, Remote, Result, SendFlags, SendOp, SendWr, Sge};

use super::post::{BATCH, bind, destination};
use super::qp::Qp;
use super::{Section, cancellable};
use crate::call::{self, array, input, require};
use crate::cancel;
use crate::explain::Verb;

/// The requests since `ibv_wr_start`. Its vectors keep their room, so a steady program never allocates.
#[derive(Default)]
pub(super) struct Batch {
    /// Each request without its list, and where that is in `entries`.
    requests: Vec<(SendWr<'static>, Range<usize>)>,
    /// An inline request has one entry, whose address is an offset in `inline` until the batch is posted.
    entries: Vec<Sge>,
    inline: Vec<u8>,
    /// The first mistake, which only `ibv_wr_complete` can report.
    error: Option<Error>,
}

impl Batch {
    fn last(&mut self) -> Result<&mut (SendWr<'static>, Range<usize>)> {
        self.requests.last_mut().ok_or_else(|| Errno::EINVAL.because("ibv_wr_set_* comes after the operation"))
    }

    /// Makes way for the last request's list. One that it has already goes, so that a batch never outgrows its queue.
    fn clear_list(&mut self) -> Result<()> {
        let (request, place) = self.last()?;
        let (is_inline, place) = (request.flags.contains(SendFlags::INLINE), std::mem::take(place));
        if !place.is_empty() {
            if is_inline {
                self.inline.truncate(self.entries[place.start].addr as usize);
            }
            self.entries.truncate(place.start);
        }
        Ok(())
    }

    fn set_list(&mut self, list: &[Sge], inline: bool) -> Result<()> {
        reserve(&mut self.entries, list.len())?;
        let start = self.entries.len();
        let (request, place) = self.last()?;
        request.flags.set(SendFlags::INLINE, inline);
        *place = start..start + list.len();
        self.entries.extend_from_slice(list);
        Ok(())
    }

    /// # Safety
    ///
    /// The requests meet the duties of `Provider::post_send`.
    unsafe fn post(&mut self, qp: &Qp) -> Result<()> {
        self.error.take().map_or(Ok(()), Err)?;
        // SAFETY: the QP is alive.
        let ibv_qp { state, qp_num, .. } = unsafe { &(*qp.c()).qp_base };
        if let Some(state) = QpState::from_raw(*state).filter(|_| *state < IBV_QPS_RTS && !self.requests.is_empty()) {
            return Err(
                Errno::EINVAL.because(format!("QP {qp_num} is in {state}; sends need RTS, so connect it first"))
            );
        }
        // A batch is posted whole or not at all. One request needs no look ahead for that.
        let count = self.requests.len();
        let fits = count <= 1 || count <= qp.context().provider.send_queue_room(qp.handle)? as usize;
        let full =
            "the send queue has no room for the whole batch; slots are freed only when a signaled completion is polled";
        require(fits, Errno::ENOMEM, full).map_err(Error::at_limit)?;
        if count > 1 {
            self.requests.iter().try_for_each(|(request, place)| check(qp, request, place.len()))?;
        }
        for (_, place) in self.requests.iter().filter(|(request, _)| request.flags.contains(SendFlags::INLINE)) {
            self.entries[place.clone()].iter_mut().for_each(|entry| entry.addr += self.inline.as_ptr() as u64);
        }
        for requests in self.requests.chunks(BATCH) {
            let mut batch = ArrayVec::<_, BATCH>::new();
            batch.extend(requests.iter().map(|(request, place)| {
                let mut request = *request;
                request.sg_list = &self.entries[place.clone()];
                request
            }));
            // SAFETY: the caller's promise.
            unsafe { qp.context().provider.post_send(qp.handle, &batch) }.map_err(|refused| refused.error)?;
        }
        Ok(())
    }
}

/// What else the device would refuse, after it had taken the requests before this one.
#[inline]
fn check(qp: &Qp, request: &SendWr<'_>, sges: usize) -> Result<()> {
    let is_inline = request.flags.contains(SendFlags::INLINE);
    match request.op {
        SendOp::Read(_) | SendOp::FetchAdd { .. } | SendOp::CompareSwap { .. } if is_inline => {
            Err(Errno::EINVAL.because("only a SEND or a WRITE can be inline"))
        }
        SendOp::Read(_) if sges > 1 && sges > qp.context().device.max_sge_rd as usize => {
            let limit = qp.context().device.max_sge_rd;
            Err(Errno::ENOMEM.because(format!("a READ of {sges} SGEs exceeds this device's max_sge_rd of {limit}")))
        }
        SendOp::Send | SendOp::SendWithImm(_) | SendOp::SendWithInvalidate(_) if qp.qp_type == QpType::Ud => {
            require(request.destination.is_some(), Errno::EINVAL, "a SEND on a UD QP needs ibv_wr_set_ud_addr")
        }
        _ => Ok(()),
    }
}

#[inline]
fn within(count: usize, things: &str, limit: u32, name: &str) -> Result<()> {
    if count > limit as usize {
        return Err(
            Errno::ENOMEM.because(format!("{count} {things} were given, but the QP was created with {name} {limit}"))
        );
    }
    Ok(())
}

#[inline]
fn reserve<T>(part: &mut Vec<T>, more: usize) -> Result<()> {
    part.try_reserve(more).map_err(|_| Errno::ENOMEM.because("there is no memory for so large a batch"))
}

/// Takes one step in building the batch, unless an earlier one has failed.
///
/// # Safety
///
/// This thread is between `ibv_wr_start` and the batch's end on `qp`.
#[inline]
unsafe fn step(qp: *mut ibv_qp_ex, step: impl FnOnce(&Qp, &mut Batch) -> Result<()>) {
    // SAFETY: the caller's promise.
    if let Ok((qp, batch)) = unsafe { with_batch(qp).map(|(qp, batch)| (qp, batch.state())) }
        && batch.error.is_none()
    {
        batch.error = step(qp, batch).err();
    }
}

/// Defines the functions that begin a request, each from the operation that it stands for.
macro_rules! operations {
    ($($name:ident($($argument:ident: $type:ty),*) $pair:pat => $op:expr;)*) => {$(
        unsafe extern "C" fn $name(qp: *mut ibv_qp_ex, $($argument: $type),*) {
            // SAFETY: the C contract.
            unsafe {
                step(qp, |pair, batch| {
                    within(batch.requests.len() + 1, "requests", pair.caps.max_send_wr, "max_send_wr")?;
                    let flags = SendFlags::from_bits_truncate((*qp).wr_flags) - SendFlags::INLINE;
                    let $pair = pair;
                    reserve(&mut batch.requests, 1)?;
                    batch.requests.push((SendWr::new((*qp).wr_id, $op, &[], flags), 0..0));
                    Ok(())
                })
            }
        }
    )*};
}

operations! {
    send() _ => SendOp::Send;
    send_imm(immediate: u32) _ => SendOp::SendWithImm(u32::from_be(immediate));
    send_inv(rkey: u32) _ => SendOp::SendWithInvalidate(rkey);
    write(rkey: u32, addr: u64) _ => SendOp::Write(Remote { addr, rkey });
    write_imm(rkey: u32, addr: u64, immediate: u32) _ => SendOp::WriteWithImm(Remote { addr, rkey }, u32::from_be(immediate));
    read(rkey: u32, addr: u64) _ => SendOp::Read(Remote { addr, rkey });
    fetch_add(rkey: u32, addr: u64, add: u64) _ => SendOp::FetchAdd { remote: Remote { addr, rkey }, add };
    compare_swap(rkey: u32, addr: u64, compare: u64, swap: u64) _ =>
        SendOp::CompareSwap { remote: Remote { addr, rkey }, compare, swap };
    atomic_write(rkey: u32, addr: u64, word: *const c_void) _ =>
        SendOp::AtomicWrite(Remote { addr, rkey }, *input(word.cast())?);
    local_inv(rkey: u32) _ => SendOp::LocalInvalidate(rkey);
    bind_mw(mw: *mut ibv_mw, rkey: u32, info: *const ibv_mw_bind_info) pair => bind(pair, mw, rkey, input(info)?)?;
}

/// The functions of a QP of this type, if it has all the operations that are `wanted`.
pub(super) fn functions(qp_type: QpType, wanted: u64) -> Result<ibv_qp_ex> {
    const DATAGRAM: u64 = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    const CONNECTED: u64 = DATAGRAM
        | IBV_QP_EX_WITH_RDMA_WRITE
        | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
        | IBV_QP_EX_WITH_LOCAL_INV
        | IBV_QP_EX_WITH_BIND_MW
        | IBV_QP_EX_WITH_SEND_WITH_INV;
    const RELIABLE: u64 = CONNECTED
        | IBV_QP_EX_WITH_RDMA_READ
        | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
        | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD
        | IBV_QP_EX_WITH_ATOMIC_WRITE;
    let offered = match qp_type {
        QpType::Rc => RELIABLE,
        QpType::Uc => CONNECTED,
        _ => DATAGRAM,
    };
    if wanted & !offered != 0 {
        return Err(Errno::EOPNOTSUPP.because(format!("a {qp_type} QP lacks send_ops_flags {:#x}", wanted & !offered)));
    }
    Ok(ibv_qp_ex {
        wr_send: Some(send),
        wr_send_imm: Some(send_imm),
        wr_send_inv: Some(send_inv),
        wr_rdma_write: Some(write),
        wr_rdma_write_imm: Some(write_imm),
        wr_rdma_read: Some(read),
        wr_atomic_fetch_add: Some(fetch_add),
        wr_atomic_cmp_swp: Some(compare_swap),
        wr_atomic_write: Some(atomic_write),
        wr_local_inv: Some(local_inv),
        wr_bind_mw: Some(bind_mw),
        wr_set_ud_addr: Some(set_ud_addr),
        wr_set_sge: Some(set_sge),
        wr_set_sge_list: Some(set_sge_list),
        wr_set_inline_data: Some(set_inline_data),
        wr_set_inline_data_list: Some(set_inline_data_list),
        wr_start: cancellable!(start, *mut ibv_qp_ex),
        wr_complete: cancellable!(complete, *mut ibv_qp_ex),
        wr_abort: cancellable!(abort, *mut ibv_qp_ex),
        ..Default::default()
    })
}

unsafe extern "C" fn set_ud_addr(qp: *mut ibv_qp_ex, ah: *mut ibv_ah, qp_num: u32, qkey: u32) {
    // SAFETY: the C contract.
    unsafe {
        step(qp, |qp, batch| {
            batch.last()?.0.destination = Some(destination(qp, ah, qp_num, qkey)?);
            Ok(())
        })
    }
}

unsafe extern "C" fn set_sge(qp: *mut ibv_qp_ex, lkey: u32, addr: u64, length: u32) {
    // SAFETY: the C contract.
    unsafe { set_sge_list(qp, 1, &ibv_sge { addr, length, lkey }) }
}

unsafe extern "C" fn set_sge_list(qp: *mut ibv_qp_ex, count: usize, list: *const ibv_sge) {
    // SAFETY: the C contract.
    unsafe {
        step(qp, |qp, batch| {
            within(count, "SGEs", qp.caps.max_send_sge, "max_send_sge")?;
            batch.clear_list()?;
            batch.set_list(array(list.cast(), count)?, false)
        })
    }
}

unsafe extern "C" fn set_inline_data(qp: *mut ibv_qp_ex, addr: *mut c_void, length: usize) {
    // SAFETY: the C contract.
    unsafe { set_inline_data_list(qp, 1, &ibv_data_buf { addr, length }) }
}

/// The data is copied now, as the program may reuse its buffers before it completes the batch.
unsafe extern "C" fn set_inline_data_list(qp: *mut ibv_qp_ex, count: usize, list: *const ibv_data_buf) {
    // SAFETY: the C contract.
    unsafe {
        step(qp, |qp, batch| {
            batch.clear_list()?;
            let (list, offset) = (array(list, count)?, batch.inline.len());
            let length = list.iter().fold(0_usize, |sum, piece| sum.saturating_add(piece.length));
            within(length, "inline bytes", qp.caps.max_inline_data, "max_inline_data")?;
            reserve(&mut batch.inline, length)?;
            for piece in list {
                batch.inline.extend_from_slice(array(piece.addr.cast::<u8>(), piece.length)?);
            }
            batch.set_list(&[Sge { addr: offset as u64, length: length as u32, lkey: 0 }], true)
        })
    }
}

/// # Safety
///
/// The QP is null or alive.
#[inline]
unsafe fn with_batch<'a>(qp: *mut ibv_qp_ex) -> Result<(&'a Qp, &'a Section<Batch>)> {
    // SAFETY: the caller's promise.
    let qp = unsafe { Qp::of(qp) }?;
    Ok((qp, qp.batch.as_ref().ok_or_else(|| Errno::EINVAL.because("this QP was created without send_ops_flags"))?))
}

unsafe extern "C-unwind" fn start(qp: *mut ibv_qp_ex) {
    cancel::begin_section();
    // SAFETY: the C contract.
    unsafe { enter(qp) }
}

unsafe extern "C-unwind" fn complete(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: the C contract.
    let errno = unsafe { post_and_leave(qp) };
    cancel::end_section();
    errno
}

unsafe extern "C-unwind" fn abort(qp: *mut ibv_qp_ex) {
    // SAFETY: the C contract.
    unsafe { leave(qp) };
    cancel::end_section();
}

/// These three are functions of their own, since a cancellation would abort in a frame that has something to drop.
#[inline(never)]
unsafe extern "C" fn enter(qp: *mut ibv_qp_ex) {
    // SAFETY: the C contract.
    let _ = unsafe { with_batch(qp) }.map(|(_, batch)| batch.enter());
}

#[inline(never)]
unsafe extern "C" fn post_and_leave(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: the C contract.
    unsafe {
        let errno = call::guard_data_path(libc::EIO, || {
            Verb("ibv_wr_complete").errno_of_post(with_batch(qp).and_then(|(qp, batch)| batch.state().post(qp)))
        });
        leave(qp);
        errno
    }
}

#[inline(never)]
unsafe extern "C" fn leave(qp: *mut ibv_qp_ex) {
    // SAFETY: the C contract: the batch has been started.
    unsafe {
        let Ok((_, section)) = with_batch(qp) else { return };
        let batch = section.state();
        batch.requests.clear();
        batch.entries.clear();
        batch.inline.clear();
        batch.error = None;
        section.leave();
    }
}
