//! Completion queues.

use std::ffi::{c_int, c_void};

use ferroce_abi::*;
use ferroce_provider::{CqHandle, CqInit, Errno, Provider, Result, WcStatus, WorkCompletion};

use super::Section;
use super::events::Channel;
use crate::call::{self, require};
use crate::context::Resource;
use crate::explain::Verb;
use crate::object::{Object, Parts, head};

/// Every CQ is an extended one, which begins with a plain one.
pub(crate) type Cq = Object<ibv_cq_ex>;

pub(crate) struct Queue {
    pub handle: CqHandle,
    /// The completion that the `ibv_wc_read_*` functions read.
    pub(super) current: Section<WorkCompletion>,
}

head!(ibv_cq_ex, Queue, cq.context, cq.handle);

impl Cq {
    /// Goes on with a poll that has not turned out [empty](ferroce_soft::SoftDevice::is_poll_empty) at once.
    ///
    /// # Safety
    ///
    /// The CQ is alive.
    #[inline(always)]
    pub(super) unsafe fn poll(&self, most: usize, mut take: impl FnMut(usize, &WorkCompletion)) -> Result<usize> {
        let (provider, mut is_news) = (&self.context().provider, false);
        let mut take = |index, completion: &WorkCompletion| {
            is_news |= !matches!(completion.status, WcStatus::Success | WcStatus::Flushed);
            take(index, completion);
        };
        // SAFETY: the caller's promise.
        let polled = unsafe {
            let short = provider.poll_short(self.handle, most, &mut take);
            short.map_or_else(|| provider.poll_each(self.handle, most, take), Ok)
        };
        if is_news || polled.is_err() {
            // The program may abort at once, while another thread is still printing the explanation.
            provider.await_explanations();
        }
        polled
    }
}

/// Makes a CQ whose C struct starts as `c`, and that keeps the objects in `uses` busy.
///
/// # Safety
///
/// The context and the channel are null or alive.
pub(super) unsafe fn create_cq(
    context: *mut ibv_context,
    mut c: ibv_cq_ex,
    mut init: CqInit,
    uses: Vec<u32>,
) -> Result<*mut ibv_cq_ex> {
    // SAFETY: the caller's promise.
    unsafe {
        Cq::create(context, |context, address| {
            if !c.cq.channel.is_null() {
                init.channel = Some(**Channel::within(c.cq.channel, context)?);
            }
            init.context = address;
            let (handle, capacity) = context.provider.create_cq(&init)?;
            c.cq.cqe = capacity as c_int;
            let private = Queue { handle, current: Section::default() };
            Ok(Parts { c, private, resource: Resource::Cq(handle), uses })
        })
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ferroce_ibv_create_cq(
    context: *mut ibv_context,
    capacity: c_int,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    comp_vector: c_int,
) -> *mut ibv_cq {
    // A negative number becomes one that is too large, and is refused as such.
    let mut init = CqInit::new(capacity as u32);
    init.comp_vector = comp_vector as u32;
    let c = ibv_cq_ex { cq: ibv_cq { channel, cq_context, ..Default::default() }, ..Default::default() };
    // SAFETY: the C contract.
    Verb("ibv_create_cq").pointer(|| unsafe { create_cq(context, c, init, Vec::new()) }).cast()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_ibv_resize_cq(cq: *mut ibv_cq, capacity: c_int) -> c_int {
    // SAFETY: the C contract.
    Verb("ibv_resize_cq").errno(|| unsafe {
        let queue = Cq::checked(cq)?;
        (*cq).cqe = queue.context().provider.resize_cq(queue.handle, capacity as u32)? as c_int;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ferroce_ibv_destroy_cq(cq: *mut ibv_cq) -> c_int {
    // SAFETY: the C contract.
    Verb("ibv_destroy_cq").errno(|| unsafe { Cq::destroy(cq) })
}

pub(crate) unsafe extern "C-unwind" fn poll_cq(cq: *mut ibv_cq, room: c_int, completions: *mut ibv_wc) -> c_int {
    // SAFETY: the C contract.
    unsafe {
        match cq.cast::<Cq>().as_ref() {
            Some(queue) if queue.context().provider.is_poll_empty(queue.handle) => 0,
            _ => call::enter_data_path(cq, room, completions, poll_short),
        }
    }
}

/// # Safety
///
/// The C contract of `ibv_poll_cq`.
#[inline(never)]
unsafe extern "C" fn poll_short(cq: *mut ibv_cq, room: c_int, completions: *mut ibv_wc) -> c_int {
    // SAFETY: the caller's promise: there is room for `room` completions, and no more are asked for.
    call::catch_panic(-libc::EIO, move || unsafe {
        if let Some(queue) = cq.cast::<Cq>().as_ref().filter(|_| room > 0 && !completions.is_null()) {
            let (provider, mut statuses) = (&queue.context().provider, 0);
            let take = |index, completion: &WorkCompletion| {
                statuses |= completion.status as u32;
                completions.add(index).write(completion.into());
            };
            if let Some(count) = provider.poll_short(queue.handle, room as usize, take) {
                if statuses != IBV_WC_SUCCESS {
                    provider.await_explanations();
                }
                return count as c_int;
            }
        }
        poll_long(cq, room, completions)
    })
}

/// # Safety
///
/// The C contract of `ibv_poll_cq`.
#[inline(never)]
unsafe fn poll_long(cq: *mut ibv_cq, room: c_int, completions: *mut ibv_wc) -> c_int {
    // SAFETY: the caller's promise: there is room for `room` completions, and no more are asked for.
    let poll = move || unsafe {
        require(room <= 0 || !completions.is_null(), Errno::EINVAL, "the array of completions is NULL")?;
        Cq::of(cq)?.poll(room.max(0) as usize, |index, completion| completions.add(index).write(completion.into()))
    };
    poll().map_or_else(|error| -call::fail(|| error), |count| count as c_int)
}

pub(crate) unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: the C contract.
    Verb("ibv_req_notify_cq").errno(|| unsafe {
        let queue = Cq::of(cq)?;
        queue.context().provider.req_notify_cq(queue.handle, solicited_only != 0)
    })
}
