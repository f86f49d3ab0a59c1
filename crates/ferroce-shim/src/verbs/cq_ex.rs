//! Extended completion queues, which are read one field at a time, and the clock of their timestamps.

use std::ffi::c_int;

use ferroce_abi::*;
use ferroce_provider::{CqInit, Errno, WorkCompletion};

use super::cancellable;
use super::cq::{Cq, create_cq};
use super::domain::Pd;
use crate::call::{self, require};
use crate::cancel;
use crate::context::Context;
use crate::explain::Verb;

const TIMESTAMPS: u64 = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;

/// The completion that the program is looking at.
///
/// # Safety
///
/// This thread is between a successful `ibv_start_poll` and `ibv_end_poll` on `cq`.
unsafe fn current(cq: *mut ibv_cq_ex) -> WorkCompletion {
    // SAFETY: the caller's promise.
    unsafe { Cq::of(cq).map(|queue| *queue.current.state()).unwrap_or_default() }
}

/// A reader of one field of the current completion, as `ibv_wc` has it.
macro_rules! reader {
    ($field:ident -> $type:ty) => {{
        unsafe extern "C" fn read(cq: *mut ibv_cq_ex) -> $type {
            // SAFETY: the C contract.
            ibv_wc::from(&unsafe { current(cq) }).$field.into()
        }
        Some(read)
    }};
}

pub(super) unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attr: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    // SAFETY: the C contract. Members that older structs lack are read only if `comp_mask` names them.
    Verb("ibv_create_cq_ex").pointer(|| unsafe {
        require(!attr.is_null(), Errno::EINVAL, "a CQ needs attributes")?;
        let (mask, fields) = ((*attr).comp_mask, (*attr).wc_flags);
        let known = IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD;
        require(mask & !known == 0, Errno::EINVAL, "comp_mask has an unknown bit")?;
        let offered = fields & !(IBV_WC_STANDARD_FLAGS | TIMESTAMPS) == 0;
        require(offered, Errno::EOPNOTSUPP, "completions have no VLAN, flow tag or tag-matching fields")?;
        if mask & IBV_CQ_INIT_ATTR_MASK_FLAGS != 0 {
            let offered = (*attr).flags & !IBV_CREATE_CQ_ATTR_SINGLE_THREADED == 0;
            require(offered, Errno::EOPNOTSUPP, "the only CQ flag is IBV_CREATE_CQ_ATTR_SINGLE_THREADED")?;
        }
        let mut uses = Vec::new();
        if mask & IBV_CQ_INIT_ATTR_MASK_PD != 0 {
            let domain = Pd::within((*attr).parent_domain, Context::of(context)?)?.kept_busy();
            uses.push(domain.ok_or_else(|| Errno::EINVAL.because("parent_domain is a plain protection domain"))?);
        }

        let mut init = CqInit::new((*attr).cqe);
        (init.comp_vector, init.timestamps) = ((*attr).comp_vector, fields & TIMESTAMPS != 0);
        let c = ibv_cq_ex {
            cq: ibv_cq { channel: (*attr).channel, cq_context: (*attr).cq_context, ..Default::default() },
            start_poll: cancellable!(start_poll, *mut ibv_cq_ex, *mut ibv_poll_cq_attr),
            next_poll: Some(next_poll),
            end_poll: cancellable!(end_poll, *mut ibv_cq_ex),
            read_opcode: reader!(opcode -> u32),
            read_vendor_err: reader!(vendor_err -> u32),
            read_byte_len: reader!(byte_len -> u32),
            read_imm_data: reader!(imm_data -> u32),
            read_qp_num: reader!(qp_num -> u32),
            read_src_qp: reader!(src_qp -> u32),
            read_wc_flags: reader!(wc_flags -> u32),
            read_slid: reader!(slid -> u32),
            read_sl: reader!(sl -> u8),
            read_dlid_path_bits: reader!(dlid_path_bits -> u8),
            read_completion_ts: Some(read_timestamp),
            read_completion_wallclock_ns: Some(read_wall_clock),
            ..Default::default()
        };
        create_cq(context, c, init, uses)
    })
}

unsafe extern "C-unwind" fn start_poll(cq: *mut ibv_cq_ex, attr: *mut ibv_poll_cq_attr) -> c_int {
    cancel::begin_section();
    // SAFETY: the C contract.
    let outcome = unsafe { first_poll(cq, attr) };
    if outcome != 0 {
        cancel::end_section();
    }
    outcome
}

/// A function of its own, since a cancellation would abort in a frame that has something to drop.
#[inline(never)]
unsafe extern "C" fn first_poll(cq: *mut ibv_cq_ex, attr: *mut ibv_poll_cq_attr) -> c_int {
    // SAFETY: the C contract, under which a failed start is not followed by an end.
    unsafe {
        let Ok(queue) = Cq::of(cq) else { return libc::EINVAL };
        if attr.as_ref().is_some_and(|attr| attr.comp_mask != 0) {
            return libc::EINVAL;
        }
        queue.current.enter();
        let outcome = next_poll(cq);
        if outcome != 0 {
            queue.current.leave();
        }
        outcome
    }
}

/// Takes one completion at a time: one taken early would be hidden from notifications and `ibv_poll_cq`.
unsafe extern "C" fn next_poll(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the C contract: polling has started.
    let poll = || unsafe {
        let queue = Cq::of(cq)?;
        let current = queue.current.state();
        if queue.context().provider.is_poll_empty(queue.handle) || queue.poll(1, |_, polled| *current = *polled)? == 0 {
            return Ok(libc::ENOENT);
        }
        ((*cq).wr_id, (*cq).status) = (current.wr_id, current.status as u32);
        Ok(0)
    };
    call::guard_data_path(libc::EIO, || poll().unwrap_or_else(|error| call::fail(|| error)))
}

unsafe extern "C-unwind" fn end_poll(cq: *mut ibv_cq_ex) {
    // SAFETY: the C contract.
    unsafe { leave(cq) };
    cancel::end_section();
}

#[inline(never)]
unsafe extern "C" fn leave(cq: *mut ibv_cq_ex) {
    // SAFETY: the C contract: polling has started.
    let _ = unsafe { Cq::of(cq).map(|queue| queue.current.leave()) };
}

unsafe extern "C" fn read_timestamp(cq: *mut ibv_cq_ex) -> u64 {
    // SAFETY: the C contract.
    unsafe { current(cq) }.timestamp
}

unsafe extern "C" fn read_wall_clock(cq: *mut ibv_cq_ex) -> u64 {
    // SAFETY: the C contract.
    unsafe { current(cq) }.timestamp.wrapping_add(wall_clock_lead())
}

/// How far the wall clock is ahead of the monotonic one. The coarse clocks give that exactly, as they tick together;
/// the fine ones would add the time between two readings, and let timestamps run backwards.
fn wall_clock_lead() -> u64 {
    loop {
        let (tick, wall) = (nanoseconds(libc::CLOCK_MONOTONIC_COARSE), nanoseconds(libc::CLOCK_REALTIME_COARSE));
        if tick == nanoseconds(libc::CLOCK_MONOTONIC_COARSE) {
            return wall.wrapping_sub(tick);
        }
    }
}

fn nanoseconds(clock: libc::clockid_t) -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live `timespec`.
    unsafe { libc::clock_gettime(clock, &mut now) };
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// The device's clock is the monotonic one. Like ConnectX, we give all its ticks in `tv_nsec`.
pub(super) unsafe extern "C" fn query_rt_values(_context: *mut ibv_context, values: *mut ibv_values_ex) -> c_int {
    // SAFETY: the C contract.
    call::errno(|| unsafe {
        let comp_mask = call::input(values)?.comp_mask;
        require(comp_mask & !IBV_VALUES_MASK_RAW_CLOCK == 0, Errno::EINVAL, "comp_mask has an unknown bit")?;
        let raw_clock = libc::timespec { tv_sec: 0, tv_nsec: nanoseconds(libc::CLOCK_MONOTONIC) as _ };
        call::output(values, ibv_values_ex { comp_mask, raw_clock })
    })
}
