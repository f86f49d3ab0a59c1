//! Completion channels and asynchronous events.

use std::ffi::{c_int, c_void};
use std::os::fd::RawFd;
use std::ptr;
use std::time::Duration;

use ferroce_abi::*;
use ferroce_provider::{ChannelHandle, Errno, Provider, Result};

use crate::call::{self, require};
use crate::context::{self, Context, Resource, Source};
use crate::explain::{Probe, Verb};
use crate::object::{Object, Parts, head};

pub(crate) type Channel = Object<ibv_comp_channel>;

head!(ibv_comp_channel, ChannelHandle, context);

const AT_ONCE: Option<Duration> = Some(Duration::ZERO);

/// How often one call lets a peer wake it: for an ACK, say, and for the reply. A signal that comes while the thread is
/// awake does not end the call, so under other traffic it must soon wait for its own channel alone.
const DOORBELL_WAITS: u32 = 2;

/// A completion channel, as a thread that blocks on it knows it. Another thread may destroy it meanwhile.
#[derive(Clone, Copy)]
struct Awaited {
    context: *const Context,
    id: u32,
    handle: ChannelHandle,
    fd: RawFd,
}

#[derive(Clone, Copy)]
enum Found {
    /// An event of the CQ at this address.
    Event(u64),
    Nothing,
    /// Nothing, and the thread is to wait on the device's doorbell.
    Doorbell(RawFd),
    Destroyed,
}

impl Awaited {
    /// Runs `call` if the channel still exists, and keeps it from being destroyed meanwhile.
    fn visit(self, was_on_doorbell: bool, call: impl FnOnce(&Context) -> Result<Found>) -> Result<Found> {
        let Some(context) = context::find_open(self.context) else { return Ok(Found::Destroyed) };
        if was_on_doorbell {
            context.provider.end_wait()?;
        }
        match context.objects().resource(self.id) {
            Some(&mut Resource::Channel(handle)) if handle == self.handle => call(&context),
            _ => Ok(Found::Destroyed),
        }
    }

    fn look(self, was_on_doorbell: bool, may_use_doorbell: bool) -> Result<Found> {
        // SAFETY: the channel is alive during a visit.
        self.visit(was_on_doorbell, |context| unsafe {
            let take = || context.provider.get_cq_event(self.handle, AT_ONCE);
            Ok(match context.take_event(Source::CompletionChannel, take, |&address| Some(address))? {
                Some(address) => Found::Event(address),
                None if may_use_doorbell => {
                    context.provider.begin_wait(self.handle)?.map_or(Found::Nothing, Found::Doorbell)
                }
                None => Found::Nothing,
            })
        })
    }

    /// Blocks until there is an event, and returns its CQ's address. `None` is a failure, with `errno` set.
    fn next_event(self) -> Option<u64> {
        let (mut doorbell_waits, mut was_on_doorbell) = (0, false);
        loop {
            let found = call::guard(|| self.look(was_on_doorbell, doorbell_waits < DOORBELL_WAITS)).ok()?;
            was_on_doorbell = matches!(found, Found::Doorbell(_));
            doorbell_waits += u32::from(was_on_doorbell);
            let has_woken = match found {
                Found::Event(address) => return Some(address),
                Found::Nothing => call::wait_readable(self.fd),
                Found::Doorbell(fd) => call::wait_for_count(fd),
                // With a NIC the read would block for ever.
                Found::Destroyed => call::pause() == 0,
            };
            if !has_woken {
                _ = call::guard(|| self.visit(was_on_doorbell, |_| Ok(Found::Nothing)));
                return None;
            }
        }
    }
}

/// Calls `attempt` until it delivers an event, and between calls waits on the descriptor that it returns.
fn deliver(attempt: impl Fn() -> Result<Option<RawFd>> + Copy) -> c_int {
    loop {
        match call::guard(attempt) {
            Ok(None) => return 0,
            Ok(Some(fd)) if call::wait_readable(fd) => {}
            _ => return -1,
        }
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ferroce_ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
    // SAFETY: the C contract, and the channel has just been made.
    Verb("ibv_create_comp_channel").pointer(|| unsafe {
        Channel::create(context, |context, _| {
            let handle = context.provider.create_channel()?;
            let c = ibv_comp_channel { fd: context.provider.channel_fd(handle).unwrap_or(-1), ..Default::default() };
            Ok(Parts { c, private: handle, resource: Resource::Channel(handle), uses: Vec::new() })
        })
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ferroce_ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    // SAFETY: the C contract.
    Verb("ibv_destroy_comp_channel").errno(|| unsafe { Channel::destroy(channel) })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C-unwind" fn ferroce_ibv_get_cq_event(
    channel: *mut ibv_comp_channel,
    cq: *mut *mut ibv_cq,
    cq_context: *mut *mut c_void,
) -> c_int {
    // SAFETY: the C contract.
    let awaited = Probe("ibv_get_cq_event").guard(|| unsafe {
        require(!cq.is_null() && !cq_context.is_null(), Errno::EINVAL, "a result's place is NULL")?;
        let owner = Channel::of(channel)?;
        owner.context().require_own()?;
        Ok(Awaited { context: owner.context(), id: owner.id, handle: **owner, fd: (*channel).fd })
    });
    let Some(address) = awaited.ok().and_then(Awaited::next_event) else { return -1 };
    let notified = ptr::with_exposed_provenance_mut::<ibv_cq>(address as usize);
    // SAFETY: the C contract. An event's CQ is not freed until the event is acknowledged.
    unsafe { (*cq, *cq_context) = (notified, (*notified).cq_context) };
    0
}

/// Acknowledges events of a CQ, QP or SRQ, each of which begins with its context.
///
/// # Safety
///
/// `object` is null, or one of these and alive.
unsafe fn acknowledge(source: Source, object: *mut c_void, events: u32) {
    let _ = call::guard(|| {
        // SAFETY: the caller's promise.
        unsafe { Context::of(*call::input(object.cast::<*mut ibv_context>())?) }
            .and_then(|context| context.acknowledge(source, object.addr() as u64, events))
    });
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ferroce_ibv_ack_cq_events(cq: *mut ibv_cq, events: u32) {
    // SAFETY: the C contract.
    unsafe { acknowledge(Source::CompletionChannel, cq.cast(), events) }
}

/// Whether events of this type are about a CQ, QP or SRQ, and not about a port or the device.
fn names_an_object(event_type: u32) -> bool {
    matches!(event_type, IBV_EVENT_CQ_ERR..=IBV_EVENT_PATH_MIG_ERR | IBV_EVENT_SRQ_ERR..=IBV_EVENT_QP_LAST_WQE_REACHED)
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C-unwind" fn ferroce_ibv_get_async_event(
    context: *mut ibv_context,
    event: *mut ibv_async_event,
) -> c_int {
    // SAFETY: the C contract.
    deliver(|| unsafe {
        require(!event.is_null(), Errno::EINVAL, "the event's place is NULL")?;
        let owner = Context::of(context)?;
        let take = || owner.provider.get_async_event(AT_ONCE);
        let taken = owner
            .take_event(Source::Device, take, |taken| names_an_object(taken.kind as u32).then_some(taken.element))?;
        let Some(taken) = taken else { return Ok(Some((*context).async_fd)) };
        let mut delivered = ibv_async_event { event_type: taken.kind as u32, ..Default::default() };
        if names_an_object(delivered.event_type) {
            delivered.element.wq = ptr::with_exposed_provenance_mut(taken.element as usize);
        } else {
            delivered.element.port_num = taken.element as c_int;
        }
        event.write(delivered);
        Ok(None)
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ferroce_ibv_ack_async_event(event: *mut ibv_async_event) {
    // SAFETY: the C contract; the type says which member of the union is set.
    unsafe {
        if let Some(event) = event.as_ref().filter(|event| names_an_object(event.event_type)) {
            acknowledge(Source::Device, event.element.wq, 1);
        }
    }
}
