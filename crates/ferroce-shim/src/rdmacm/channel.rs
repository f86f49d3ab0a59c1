//! Event channels, and waiting on them.

use std::ffi::{c_int, c_uint};
use std::ptr;

use ferroce_abi::{RDMA_CM_EVENT_REJECTED, rdma_cm_event, rdma_cm_id, rdma_event_channel};
use ferroce_provider::cm::CmChannel;
use ferroce_provider::{Errno, Error, Result};

use super::event;
use super::id::{Id, with_id};
use super::library::{Library, Objects};
use super::required;
use crate::call::{self, minus_one};
use crate::explain::{Probe, Verb, daemon};

/// How long a wait on a destroyed channel puts off its failure. Programs destroy the channel of their event thread on
/// the way out, and count on being gone before that thread notices. Our exit takes longer than librdmacm's.
const SECONDS_TO_EXIT: c_uint = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Channel {
    pointer: *mut rdma_event_channel,
    fd: c_int,
    pub(super) handle: CmChannel,
}

impl Channel {
    pub(super) fn create(library: &Library, objects: &mut Objects) -> Result<*mut rdma_event_channel> {
        let handle = library.cm.create_channel()?;
        let fd = library.cm.channel_fd(handle).ok_or_else(|| Error::unsupported("pollable connection events"))?;
        let pointer = Box::into_raw(Box::new(rdma_event_channel { fd }));
        objects.channels.insert(pointer, Self { pointer, fd, handle });
        Ok(pointer)
    }

    /// Goes by the address alone, as another thread may have freed what is there.
    pub(super) fn of(pointer: *mut rdma_event_channel, objects: &Objects) -> Result<Self> {
        objects.channels.get(&pointer).copied().ok_or_else(unknown)
    }

    pub(super) fn is_open(self, objects: &Objects) -> bool {
        objects.channels.get(&self.pointer) == Some(&self)
    }

    /// Ends the channel, and as closing it would in the kernel, the connections that still use it.
    ///
    /// # Safety
    ///
    /// The channel's struct and descriptor are not used again.
    pub(super) unsafe fn destroy(
        pointer: *mut rdma_event_channel,
        library: &Library,
        objects: &mut Objects,
    ) -> Result<()> {
        let handle = Self::of(pointer, objects)?.handle;
        daemon::on_channel_end(pointer);
        // SAFETY: the caller is done with the channel, and so with its descriptor.
        let destroy = || unsafe { library.cm.destroy_channel(handle) };
        if destroy().is_err() {
            // SAFETY: listed identifiers are live, and `objects` proves the lock.
            objects.ids.retain(
                |&handle, &mut id| unsafe { (*id).c.channel } != pointer || library.cm.destroy_id(handle).is_err(),
            );
            destroy()?;
        }
        objects.channels.remove(&pointer);
        // SAFETY: it came from `Box::into_raw`.
        drop(unsafe { Box::from_raw(pointer) });
        Ok(())
    }
}

fn unknown() -> Error {
    Errno::EINVAL.because("the event channel has been destroyed, is NULL, or was made before a fork")
}

#[unsafe(no_mangle)]
extern "C" fn ferroce_rdma_create_event_channel() -> *mut rdma_event_channel {
    let create = || Library::get().and_then(|library| Channel::create(library, &mut library.lock()));
    Probe("rdma_create_event_channel").guard(create).unwrap_or(ptr::null_mut())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_rdma_destroy_event_channel(channel: *mut rdma_event_channel) {
    // SAFETY: the C contract.
    minus_one(|| Library::get().and_then(|library| unsafe { Channel::destroy(channel, library, &mut library.lock()) }));
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C-unwind" fn ferroce_rdma_get_cm_event(
    channel: *mut rdma_event_channel,
    out: *mut *mut rdma_cm_event,
) -> c_int {
    let Ok((library, channel)) = call::guard(|| {
        required(ptr::NonNull::new(out), "the place for the event")?;
        let library = Library::get()?;
        let own = Channel::of(channel, &library.lock()).ok();
        match own.is_none().then(|| daemon::lost_listener(channel)).flatten() {
            Some(lost) => Verb("rdma_get_cm_event").watch(Err(lost)),
            None => Ok((library, own)),
        }
    }) else {
        return -1;
    };
    let Some(channel) = channel else {
        call::sleep(SECONDS_TO_EXIT);
        return Verb("rdma_get_cm_event").minus_one(|| Err(unknown()));
    };
    let is_open = || call::guard(|| Ok(channel.is_open(&library.lock()))) == Ok(true);
    while is_open() {
        let mut found = None;
        if minus_one(|| event::take(library, channel).map(|event| found = event)) < 0 {
            return -1;
        }
        if let Some(event) = found {
            // SAFETY: the C contract.
            unsafe { out.write(event) };
            return 0;
        }
        if !call::wait_readable(channel.fd) && is_open() {
            return -1;
        }
    }
    // With a NIC, a thread whose channel is destroyed while it waits blocks for ever.
    call::pause()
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
