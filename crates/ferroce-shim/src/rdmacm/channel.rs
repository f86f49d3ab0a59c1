//! Event channels, and waiting on them.

use std::ffi::c_int;
use std::ptr;

use ferroce_abi::{RDMA_CM_EVENT_REJECTED, rdma_cm_event, rdma_cm_id, rdma_event_channel};
use ferroce_provider::cm::CmChannel;
use ferroce_provider::{Errno, Error, Result};

use super::event;
use super::id::{Id, with_id};
use super::library::{Library, Objects};
use super::required;
use crate::call::{self, minus_one};

unsafe extern "C-unwind" {
    /// Declared here because cancelling a thread unwinds out of it.
    fn pause() -> c_int;
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Channel {
    c: rdma_event_channel,
    pub(super) handle: CmChannel,
    library: &'static Library,
}

impl Channel {
    pub(super) fn create(library: &'static Library, objects: &mut Objects) -> Result<*mut rdma_event_channel> {
        let handle = library.cm.create_channel()?;
        let fd = library.cm.channel_fd(handle).ok_or_else(|| Error::unsupported("pollable connection events"))?;
        objects.channels.insert(handle);
        Ok(Box::into_raw(Box::new(Self { c: rdma_event_channel { fd }, handle, library })).cast())
    }

    /// A copy of the channel, which must be this process's.
    ///
    /// # Safety
    ///
    /// `channel` is null, or came from [`create`](Self::create) and has not been destroyed.
    pub(super) unsafe fn of(channel: *mut rdma_event_channel) -> Result<Self> {
        // SAFETY: the caller's promise.
        let channel = *required(unsafe { channel.cast::<Self>().as_ref() }, "the event channel")?;
        if !ptr::eq(channel.library, Library::get()?) {
            return Err(Errno::EINVAL.because("the event channel belongs to the parent process"));
        }
        Ok(channel)
    }

    /// Ends the channel, and as closing it would in the kernel, the connections that still use it.
    ///
    /// # Safety
    ///
    /// As for [`of`](Self::of). The channel is not used again.
    pub(super) unsafe fn destroy(pointer: *mut rdma_event_channel, objects: &mut Objects) -> Result<()> {
        // SAFETY: the caller's promise.
        let Self { handle, library, .. } = unsafe { Self::of(pointer) }?;
        // SAFETY: the caller is done with the channel, and so with its descriptor.
        let destroy = || unsafe { library.cm.destroy_channel(handle) };
        if destroy().is_err() {
            // SAFETY: listed identifiers are live, and `objects` proves the lock.
            objects.ids.retain(
                |&handle, &mut id| unsafe { (*id).c.channel } != pointer || library.cm.destroy_id(handle).is_err(),
            );
            destroy()?;
        }
        objects.channels.remove(&handle);
        // SAFETY: it came from `Box::into_raw`.
        drop(unsafe { Box::from_raw(pointer.cast::<Self>()) });
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn ferroce_rdma_create_event_channel() -> *mut rdma_event_channel {
    call::pointer(|| Library::get().and_then(|library| Channel::create(library, &mut library.lock())))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_rdma_destroy_event_channel(channel: *mut rdma_event_channel) {
    // SAFETY: the C contract.
    minus_one(|| unsafe { Channel::destroy(channel, &mut Library::get()?.lock()) });
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C-unwind" fn ferroce_rdma_get_cm_event(
    channel: *mut rdma_event_channel,
    out: *mut *mut rdma_cm_event,
) -> c_int {
    let mut copy = None;
    minus_one(|| {
        required(ptr::NonNull::new(out), "the place for the event")?;
        // SAFETY: the C contract.
        unsafe { Channel::of(channel) }.map(|channel| copy = Some(channel))
    });
    let Some(Channel { c, handle, library }) = copy else { return -1 };
    let is_open = || call::guard(|| Ok(library.lock().channels.contains(&handle))) == Ok(true);
    while is_open() {
        let mut found = None;
        if minus_one(|| event::take(library, handle).map(|event| found = event)) < 0 {
            return -1;
        }
        if let Some(event) = found {
            // SAFETY: the C contract.
            unsafe { out.write(event) };
            return 0;
        }
        if !call::wait_readable(c.fd) && is_open() {
            return -1;
        }
    }
    // rping destroys its channel under a waiting thread, which in the kernel sleeps on.
    // SAFETY: it has no arguments.
    unsafe { pause() }
}

/// Ends a call whose outcome is an event. A synchronous identifier waits for that, and keeps it.
///
/// # Safety
///
/// If `started` is 0, `id` is live.
pub(super) unsafe fn complete(id: *mut rdma_cm_id, started: c_int) -> c_int {
    let acknowledge = |id: &mut Id, _: &mut _| {
        id.acknowledge_own_event();
        Ok(())
    };
    // SAFETY: the caller's promise. Only the thread that uses a synchronous identifier touches its event.
    unsafe {
        if started != 0 || !(*id.cast::<Id>()).is_synchronous {
            return started;
        }
        if with_id(id, acknowledge) < 0 || ferroce_rdma_get_cm_event((*id).channel, &raw mut (*id).event) < 0 {
            return -1;
        }
        let event = &*(*id).event;
        minus_one(|| outcome(event))
    }
}

/// The result of a synchronous call that ended with `event`.
pub(super) fn outcome(event: &rdma_cm_event) -> Result<()> {
    match (event.event, event.status) {
        (_, 0) => Ok(()),
        (RDMA_CM_EVENT_REJECTED, 8) => Err(Errno::ECONNREFUSED.because("nobody listens at that address and port")),
        (RDMA_CM_EVENT_REJECTED, why) => {
            Err(Errno::ECONNREFUSED.because(format!("the peer refused, for reason {why}")))
        }
        (kind, why) => Err(Errno(why.abs()).because(format!("the call ended with {:?}", event::name(kind)))),
    }
}
