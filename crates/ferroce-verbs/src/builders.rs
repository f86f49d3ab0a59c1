//! Posting through `ibv_wr_*`, which builds each request straight in the send queue.

use std::ffi::c_void;

use ferroce_abi::*;
use ferroce_provider::{Errno, SendFlags, SendOp, SendWr};

use crate::sys::{Outcome, driver_op, status};

/// Whether a QP that was made with `send_ops_flags` takes `request` this way.
#[inline]
pub(crate) fn can_build(send_ops_flags: u64, request: &SendWr<'_>) -> bool {
    let needed = match request.op {
        SendOp::AtomicWrite(..) => return send_ops_flags & IBV_QP_EX_WITH_ATOMIC_WRITE != 0,
        SendOp::Send => IBV_QP_EX_WITH_SEND,
        SendOp::SendWithImm(_) => IBV_QP_EX_WITH_SEND_WITH_IMM,
        SendOp::SendWithInvalidate(_) => IBV_QP_EX_WITH_SEND_WITH_INV,
        SendOp::Write(_) => IBV_QP_EX_WITH_RDMA_WRITE,
        SendOp::WriteWithImm(..) => IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM,
        SendOp::Read(_) => IBV_QP_EX_WITH_RDMA_READ,
        // Soft-RoCE's builders skip the check of alignment that its `ibv_post_send` makes.
        SendOp::FetchAdd { remote, .. } if remote.addr % 8 == 0 => IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD,
        SendOp::CompareSwap { remote, .. } if remote.addr % 8 == 0 => IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP,
        _ => return false,
    };
    // Soft-RoCE's builder for a longer list miscounted its length until rdma-core's commit 406cd2ad0, in 2026.
    let fewest = usize::from(request.flags.contains(SendFlags::INLINE));
    send_ops_flags & needed != 0 && (fewest..=1).contains(&request.sg_list.len())
}

/// Posts all of `batch` or, unless only the doorbell fails, none.
///
/// # Safety
///
/// `qp` is live, [`can_build`] holds for each request, and they are fit to be posted. On a UD QP, and only there,
/// `is_datagram` is set and each has a destination.
#[inline]
pub(crate) unsafe fn post(qp: *mut ibv_qp_ex, batch: &[SendWr<'_>], is_datagram: bool) -> Outcome {
    // SAFETY: the caller's promise. The QP is ours from the start to the completion or the abort.
    unsafe {
        let (complete, abort) = (driver_op((*qp).wr_complete)?, driver_op((*qp).wr_abort)?);
        driver_op((*qp).wr_start)?(qp);
        batch.iter().try_for_each(|request| build(qp, request, is_datagram)).inspect_err(|_| abort(qp))?;
        status(complete(qp))
    }
}

/// # Safety
///
/// As for [`post`], between its start and its completion.
#[inline(always)]
unsafe fn build(qp: *mut ibv_qp_ex, request: &SendWr<'_>, is_datagram: bool) -> Outcome {
    macro_rules! wr {
        ($function:ident($($argument:expr),*)) => { driver_op((*qp).$function)?(qp $(, $argument)*) };
    }
    // SAFETY: the caller's promise.
    unsafe {
        ((*qp).wr_id, (*qp).wr_flags) = (request.wr_id, request.flags.bits());
        match request.op {
            SendOp::Send => wr!(wr_send()),
            SendOp::SendWithImm(imm) => wr!(wr_send_imm(imm.to_be())),
            SendOp::SendWithInvalidate(rkey) => wr!(wr_send_inv(rkey)),
            SendOp::Write(at) => wr!(wr_rdma_write(at.rkey, at.addr)),
            SendOp::WriteWithImm(at, imm) => wr!(wr_rdma_write_imm(at.rkey, at.addr, imm.to_be())),
            SendOp::Read(at) => wr!(wr_rdma_read(at.rkey, at.addr)),
            SendOp::FetchAdd { remote, add } => wr!(wr_atomic_fetch_add(remote.rkey, remote.addr, add)),
            SendOp::CompareSwap { remote, compare, swap } => {
                wr!(wr_atomic_cmp_swp(remote.rkey, remote.addr, compare, swap));
            }
            SendOp::AtomicWrite(at, bytes) => {
                (*qp).wr_flags = (request.flags - SendFlags::INLINE).bits();
                wr!(wr_atomic_write(at.rkey, at.addr, bytes.as_ptr().cast()));
                return Ok(());
            }
            _ => return Err(Errno::EOPNOTSUPP),
        }
        if let Some(to) = request.destination.filter(|_| is_datagram) {
            wr!(wr_set_ud_addr(to.ah.0 as _, to.qp_num, to.qkey));
        }
        match request.sg_list {
            [only] if request.flags.contains(SendFlags::INLINE) => {
                wr!(wr_set_inline_data(only.addr as *mut c_void, only.length as usize));
            }
            [only] => wr!(wr_set_sge(only.lkey, only.addr, only.length)),
            list => wr!(wr_set_sge_list(list.len(), list.as_ptr().cast())),
        }
    }
    Ok(())
}
