//! Completion queues.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use ferroce_abi::*;
use ferroce_provider::{Capabilities, CqHandle, CqInit, Errno, Error, Result, WcFlags, WorkCompletion};

use crate::device::{Driver, VerbsDevice};
use crate::explain;
use crate::sys::{Explain, Outcome, c_size, context_pointer, created, driver_op, lock, status};

/// How many completions one call to the driver may return.
const BATCH: usize = 16;

/// How many empty polls pass between looks at the clock, to see whether the device is due a check.
const POLLS_PER_LOOK: u32 = 256;

/// What a [`CqHandle`] points to.
pub(crate) struct Cq {
    pub raw: *mut ibv_cq,
    /// Whether `raw` is an `ibv_cq_ex`, the only kind that has timestamps or is polled without a lock.
    is_extended: bool,
    timestamps: bool,
    /// Counts the polls that found nothing. Losing a count to another thread does no harm.
    empty_polls: AtomicU32,
    /// Whether completions have the kernel's flags, as Soft-RoCE's do, and not libibverbs'.
    kernel_flags: bool,
    /// Completions that [`Cq::forget`] had to take out of the queue. ConnectX's driver removes a
    /// QP's completions by itself, and there polling takes no lock of ours.
    set_aside: Option<Mutex<VecDeque<WorkCompletion>>>,
}

impl Cq {
    /// # Safety
    ///
    /// The handle came from [`Cq::create`], and is not destroyed during `'a`.
    #[inline]
    pub(crate) unsafe fn from_handle<'a>(handle: CqHandle) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*(handle.0 as *const Self) }
    }

    /// # Safety
    ///
    /// The channel in `init` is a live one of `device`.
    pub(crate) unsafe fn create(device: &VerbsDevice, init: &CqInit) -> Result<Box<Self>> {
        if init.timestamps && !device.has(Capabilities::CQ_TIMESTAMPS) {
            return Err(Error::unsupported("completion timestamps"));
        }
        let mut c = ibv_cq_init_attr_ex {
            cqe: init.capacity,
            cq_context: context_pointer(init.context),
            channel: init.channel.map_or(ptr::null_mut(), |channel| channel.0 as _),
            comp_vector: init.comp_vector,
            wc_flags: IBV_WC_STANDARD_FLAGS,
            ..Default::default()
        };
        if init.timestamps {
            c.wc_flags |= IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
        }
        // Other drivers gain nothing, since we poll theirs under a lock of our own.
        let is_lock_free = init.single_threaded && device.mlx5_create_qp.is_some();
        if is_lock_free {
            (c.comp_mask, c.flags) = (IBV_CQ_INIT_ATTR_MASK_FLAGS, IBV_CREATE_CQ_ATTR_SINGLE_THREADED);
        }
        let is_extended = init.timestamps || is_lock_free;
        // SAFETY: the context is open, and the channel is live.
        let raw = unsafe {
            if is_extended {
                driver_op(verbs_get_ctx_op!(device.context, create_cq_ex))
                    .and_then(|create| created(create(device.context, &mut c).cast()))
            } else {
                let create = device.verbs.ibv_create_cq;
                created(create(device.context, c_size(c.cqe), c.cq_context, c.channel, c_size(c.comp_vector)))
            }
        };
        let raw = raw.or_because("create a CQ", |errno| explain::cq(&device.attr, init, errno))?;
        let set_aside = (device.driver() != Driver::ConnectX).then(Mutex::default);
        let kernel_flags = device.driver() == Driver::SoftRoce;
        Ok(Box::new(Self {
            raw,
            is_extended,
            timestamps: init.timestamps,
            empty_polls: 0.into(),
            kernel_flags,
            set_aside,
        }))
    }

    /// # Safety
    ///
    /// The handle is a live one of `device`, and ends here if this succeeds.
    pub(crate) unsafe fn destroy(device: &VerbsDevice, handle: CqHandle) -> Outcome {
        // SAFETY: the caller's promise. A channel outlives its CQs, and the context's mutex guards its count.
        unsafe {
            let raw = Self::from_handle(handle).raw;
            let channel = (*raw).channel;
            let outcome = status((device.verbs.ibv_destroy_cq)(raw));
            device.destroyed(outcome)?;
            // The library goes on counting a CQ that the kernel has taken away, and would never close its channel.
            if outcome.is_err() && !channel.is_null() {
                libc::pthread_mutex_lock(&raw mut (*device.context).mutex);
                (*channel).refcnt -= 1;
                libc::pthread_mutex_unlock(&raw mut (*device.context).mutex);
            }
            drop(Box::from_raw(handle.0 as *mut Self));
        }
        Ok(())
    }

    pub(crate) fn capacity(&self) -> u32 {
        // SAFETY: the queue is live.
        unsafe { (*self.raw).cqe.cast_unsigned() }
    }

    pub(crate) fn moderate(&self, count: u16, microseconds: u16) -> Outcome {
        let moderate = ibv_moderate_cq { cq_count: count, cq_period: microseconds };
        let mut c = ibv_modify_cq_attr { attr_mask: IBV_CQ_ATTR_MODERATE, moderate };
        // SAFETY: the queue is live, and so its context is open.
        unsafe { status(driver_op(verbs_get_ctx_op!((*self.raw).context, modify_cq))?(self.raw, &mut c)) }
    }

    #[inline]
    pub(crate) fn poll(&self, device: &VerbsDevice, completions: &mut [WorkCompletion]) -> Result<usize> {
        match self.take(completions) {
            Ok(0) => {
                let polls = self.empty_polls.load(Ordering::Relaxed).wrapping_add(1);
                self.empty_polls.store(polls, Ordering::Relaxed);
                if polls.is_multiple_of(POLLS_PER_LOOK) { device.check_now_and_then() } else { device.presence.check() }
                    .map(|()| 0)
            }
            Ok(count) => Ok(count),
            Err(errno) => device.or_lost(Err(errno.because("cannot poll a CQ: it overran, or the device failed"))),
        }
    }

    #[inline]
    fn take(&self, completions: &mut [WorkCompletion]) -> Outcome<usize> {
        let Some(set_aside) = &self.set_aside else { return self.poll_driver(completions) };
        let mut set_aside = lock(set_aside);
        if set_aside.is_empty() {
            return self.poll_driver(completions);
        }
        let older = set_aside.len().min(completions.len());
        completions.iter_mut().zip(set_aside.drain(..older)).for_each(|(slot, completion)| *slot = completion);
        // A failure shows again at the next poll, and must not cost these completions.
        Ok(older + self.poll_driver(&mut completions[older..]).unwrap_or(0))
    }

    /// Discards the waiting completions of a QP that was reset or destroyed: they would be taken
    /// for those of its next requests, or of the next QP with its number.
    pub(crate) fn forget(&self, qp_num: u32) {
        let Some(set_aside) = &self.set_aside else { return };
        let mut set_aside = lock(set_aside);
        let mut batch = [WorkCompletion::default(); BATCH];
        // Other QPs may go on filling the queue, but one round of it holds all that is older.
        for _ in 0..=self.capacity() as usize / BATCH {
            let count = self.poll_driver(&mut batch).unwrap_or(0);
            set_aside.extend(&batch[..count]);
            if count < BATCH {
                break;
            }
        }
        set_aside.retain(|completion| completion.qp_num != qp_num);
    }

    #[inline]
    fn poll_driver(&self, completions: &mut [WorkCompletion]) -> Outcome<usize> {
        if self.is_extended {
            return self.poll_extended(completions);
        }
        let mut total = 0;
        for slots in completions.chunks_mut(BATCH) {
            let mut room = MaybeUninit::<[ibv_wc; BATCH]>::uninit();
            let first = room.as_mut_ptr().cast::<ibv_wc>();
            // SAFETY: the queue is live, and the driver fills at most `slots.len()` entries. It
            // leaves members alone that have no meaning, so they are zeroed first.
            let found = unsafe {
                first.write_bytes(0, slots.len());
                let count = driver_op((*(*self.raw).context).ops.poll_cq)?(self.raw, slots.len() as c_int, first);
                match usize::try_from(count) {
                    Ok(count) => std::slice::from_raw_parts(first, count),
                    Err(_) if total > 0 => break,
                    Err(_) => return Err(Errno::EIO),
                }
            };
            slots.iter_mut().zip(found).for_each(|(slot, c)| *slot = self.convert(c));
            total += found.len();
            if found.len() < BATCH {
                break;
            }
        }
        Ok(total)
    }

    #[inline]
    fn convert(&self, c: &ibv_wc) -> WorkCompletion {
        let mut completion = WorkCompletion::from(c);
        // The kernel's bit for an invalidated key is the one that libibverbs has for checksums.
        if self.kernel_flags && c.wc_flags & IBV_WC_IP_CSUM_OK != 0 {
            completion.flags |= WcFlags::WITH_INV;
        }
        completion
    }

    fn poll_extended(&self, completions: &mut [WorkCompletion]) -> Outcome<usize> {
        let Some((first, rest)) = completions.split_first_mut() else { return Ok(0) };
        let cq = self.raw.cast::<ibv_cq_ex>();
        // SAFETY: the queue is live and extended, and is read only between a successful start and the end.
        unsafe {
            let (next, end) = (driver_op((*cq).next_poll)?, driver_op((*cq).end_poll)?);
            match status(driver_op((*cq).start_poll)?(cq, &mut ibv_poll_cq_attr::default())) {
                Err(Errno::ENOENT) => return Ok(0),
                started => started?,
            }
            *first = read_current(cq, self.timestamps);
            let more = rest
                .iter_mut()
                .take_while(|_| next(cq) == 0)
                .map(|slot| *slot = read_current(cq, self.timestamps))
                .count();
            end(cq);
            Ok(1 + more)
        }
    }
}

/// # Safety
///
/// A poll of `cq` has started, and stands at a completion.
unsafe fn read_current(cq: *mut ibv_cq_ex, has_timestamp: bool) -> WorkCompletion {
    macro_rules! read {
        ($function:ident) => {
            // SAFETY: the caller's promise.
            unsafe { (*cq).$function.map_or(0, |read| read(cq)) }
        };
    }
    // SAFETY: the caller's promise.
    let (wr_id, status) = unsafe { ((*cq).wr_id, (*cq).status) };
    let mut c = ibv_wc { wr_id, status, qp_num: read!(read_qp_num), ..Default::default() };
    if status != IBV_WC_SUCCESS {
        c.vendor_err = read!(read_vendor_err);
        return (&c).into();
    }
    c.opcode = read!(read_opcode);
    c.wc_flags = read!(read_wc_flags);
    c.byte_len = read!(read_byte_len);
    if c.wc_flags & (IBV_WC_WITH_IMM | IBV_WC_WITH_INV) != 0 {
        c.imm_data = read!(read_imm_data);
    }
    if c.opcode & IBV_WC_RECV != 0 {
        c.src_qp = read!(read_src_qp);
        c.slid = read!(read_slid) as u16;
        c.sl = read!(read_sl);
        c.dlid_path_bits = read!(read_dlid_path_bits);
    }
    let mut completion = WorkCompletion::from(&c);
    if has_timestamp {
        completion.timestamp = read!(read_completion_ts);
    }
    completion
}
