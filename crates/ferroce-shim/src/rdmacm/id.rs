//! Identifiers: their state, their options, and calls on them under the library's lock.

use std::ffi::{c_int, c_void};
use std::ptr;

use ferroce_abi::*;
use ferroce_provider::cm::{CmEvent, CmId, CmOption, PortSpace};
use ferroce_provider::{Errno, Error, LinkLayer, Result};
use ferroce_soft::infiniband;

use super::addrinfo::Resolved;
use super::channel::Channel;
use super::library::{Library, Objects};
use super::multicast::Membership;
use super::required;
use crate::call::minus_one;
use crate::explain::{Probe, Verb, daemon};
use crate::verbs::DEFAULT_PKEY;

/// A path record's way to say that a value is exact.
const SELECTOR_EXACTLY: u8 = 2;

#[repr(C)]
pub(super) struct Id {
    pub(super) c: rdma_cm_id,
    pub(super) library: &'static Library,
    pub(super) handle: CmId,
    /// It has a channel of its own, and its calls wait for their events.
    pub(super) is_synchronous: bool,
    pub(super) events_reported: u64,
    pub(super) events_acknowledged: u64,
    /// The READ and atomic depths that the peer's request asked for.
    pub(super) asked: (u8, u8),
    /// What `rdma_set_local_ece` has given, and what the peer has sent: each a vendor and its options.
    pub(super) local_ece: (u32, u32),
    pub(super) remote_ece: (u32, u32),
    /// The program has been given `CONNECT_ERROR`, and expects no more.
    pub(super) failed_to_connect: bool,
    /// The QP that a passive endpoint makes for each request.
    pub(super) qp_template: Option<ibv_qp_init_attr>,
    pub(super) memberships: Vec<Membership>,
    /// What `rdma_resolve_addrinfo` has found, until the program takes it.
    pub(super) resolved: Option<Resolved>,
    path: ibv_sa_path_rec,
}

/// Runs a call on an identifier under the library's lock, and reports 0, or -1 with errno.
///
/// # Safety
///
/// `id` is null or live.
pub(super) unsafe fn with_id(id: *mut rdma_cm_id, call: impl FnOnce(&mut Id, &mut Objects) -> Result<()>) -> c_int {
    // SAFETY: the caller's promise.
    minus_one(|| unsafe { lock_and_call(id, call) })
}

/// # Safety
///
/// As for [`with_id`].
unsafe fn lock_and_call<T>(id: *mut rdma_cm_id, call: impl FnOnce(&mut Id, &mut Objects) -> Result<T>) -> Result<T> {
    let library = Library::get()?;
    let mut objects = library.lock();
    // SAFETY: the caller's promise, and the lock.
    let id = required(unsafe { id.cast::<Id>().as_mut() }, "the identifier")?;
    if !ptr::eq(id.library, library) {
        let inherited = || Errno::EINVAL.because("the identifier was made before a fork, and belongs to the parent");
        return Err(daemon::lost_listener(id.c.channel).unwrap_or_else(inherited));
    }
    call(id, &mut objects)
}

/// As [`with_id`], for the function `name`, whose failures are explained to the user.
///
/// # Safety
///
/// As for `with_id`.
pub(super) unsafe fn explained(
    name: &'static str,
    id: *mut rdma_cm_id,
    call: impl FnOnce(&mut Id, &mut Objects) -> Result<()>,
) -> c_int {
    minus_one(|| {
        // SAFETY: the caller's promise.
        let called = unsafe { lock_and_call(id, |id, objects| Ok(Verb(name).watch(call(id, objects)))) };
        // Children disconnect what they have inherited, and ignore that it is not theirs.
        called.or_else(|error| Probe(name).watch(Err(error)))?
    })
}

/// As [`explained`], for a function that is a [`Probe`].
///
/// # Safety
///
/// As for `with_id`.
pub(super) unsafe fn probed(
    name: &'static str,
    id: *mut rdma_cm_id,
    call: impl FnOnce(&mut Id, &mut Objects) -> Result<()>,
) -> c_int {
    // SAFETY: the caller's promise.
    Probe(name).minus_one(|| unsafe { lock_and_call(id, call) })
}

impl Id {
    fn register(c: rdma_cm_id, library: &'static Library, handle: CmId, objects: &mut Objects) -> *mut Self {
        let id = Box::into_raw(Box::new(Self {
            c,
            library,
            handle,
            is_synchronous: false,
            events_reported: 0,
            events_acknowledged: 0,
            asked: (0, 0),
            local_ece: (0, 0),
            remote_ece: (0, 0),
            failed_to_connect: false,
            qp_template: None,
            memberships: Vec::new(),
            resolved: None,
            path: ibv_sa_path_rec::default(),
        }));
        objects.ids.insert(handle, id);
        id
    }

    /// Makes the identifier for a request to this listener.
    pub(super) fn adopt(&self, request: &CmEvent, objects: &mut Objects) -> Result<*mut rdma_cm_id> {
        let rdma_cm_id { channel, context, ps, qp_type, .. } = self.c;
        let c = rdma_cm_id { channel, context, ps, qp_type, ..Default::default() };
        let pointer = Self::register(c, self.library, request.id, objects);
        // SAFETY: it is new, and nobody else has it yet.
        let id = unsafe { &mut *pointer };
        id.asked = (request.conn.responder_resources, request.conn.initiator_depth);
        id.remote_ece = (request.conn.ece_vendor_id, request.conn.ece_options);
        let ready =
            id.refresh_route().and_then(|()| if self.is_synchronous { id.go_synchronous(objects) } else { Ok(()) });
        ready.map(|()| pointer.cast()).inspect_err(|_| {
            objects.ids.remove(&request.id);
            // SAFETY: as above.
            drop(unsafe { Box::from_raw(pointer) });
        })
    }

    fn go_synchronous(&mut self, objects: &mut Objects) -> Result<()> {
        let channel = Channel::create(self.library, objects)?;
        if let Err(error) = self.library.cm.migrate_id(self.handle, Channel::of(channel, objects)?.handle) {
            // SAFETY: the channel is new.
            return unsafe { Channel::destroy(channel, self.library, objects) }.and(Err(error));
        }
        (self.c.channel, self.is_synchronous) = (channel, true);
        Ok(())
    }

    pub(super) fn is_datagram(&self) -> bool {
        self.c.ps == RDMA_PS_UDP
    }

    /// Copies what is known of the addresses and the path to where the program reads it.
    pub(super) fn refresh_route(&mut self) -> Result<()> {
        let route = self.library.cm.route(self.handle)?;
        let addr = &mut self.c.route.addr;
        for (storage, address) in [(&mut addr.src_storage, route.local), (&mut addr.dst_storage, route.peer)] {
            *storage = address.map_or(*storage, |address| to_sockaddr(address).0);
        }
        let Some(device) = self.library.device(&route) else { return Ok(()) };
        let (sgid, dgid) = (route.sgid.into(), route.dgid.into());
        addr.ibaddr = rdma_ib_addr { sgid, dgid, pkey: DEFAULT_PKEY };
        if self.c.verbs.is_null() {
            (self.c.verbs, self.c.pd, self.c.port_num) = (device.context, device.pd, route.port);
        }
        if let Some(mtu) = route.mtu {
            let is_infiniband = device.provider.query_port(route.port)?.link_layer == LinkLayer::InfiniBand;
            let lid = |gid| if is_infiniband { infiniband::lid(infiniband::address_of_gid(gid)).to_be() } else { 0 };
            self.path = ibv_sa_path_rec {
                sgid,
                dgid,
                slid: lid(route.sgid),
                dlid: lid(route.dgid),
                hop_limit: 64,
                reversible: 1,
                numb_path: 1,
                pkey: DEFAULT_PKEY,
                mtu: mtu as u8,
                mtu_selector: SELECTOR_EXACTLY,
                rate_selector: SELECTOR_EXACTLY,
                packet_life_time: 16,
                packet_life_time_selector: SELECTOR_EXACTLY,
                ..Default::default()
            };
            (self.c.route.path_rec, self.c.route.num_paths) = (&raw mut self.path, 1);
        }
        Ok(())
    }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn ferroce_rdma_create_id(
    channel: *mut rdma_event_channel,
    out: *mut *mut rdma_cm_id,
    context: *mut c_void,
    ps: u32,
) -> c_int {
    // SAFETY: the C contract; a channel or identifier made here is ours alone.
    Verb("rdma_create_id").minus_one(|| unsafe {
        let (library, out) = (Library::get()?, required(out.as_mut(), "the place for the identifier")?);
        let space = PortSpace::from_raw(ps).ok_or_else(|| match ps {
            RDMA_PS_IB | RDMA_PS_IPOIB => Error::unsupported("InfiniBand port spaces; use RDMA_PS_TCP or RDMA_PS_UDP"),
            _ => Errno::EINVAL.because(format!("{ps:#x} is not a port space")),
        })?;
        let (mut objects, is_synchronous) = (library.lock(), channel.is_null());
        let channel = if is_synchronous { Channel::create(library, &mut objects)? } else { channel };
        let handle = library.cm.create_id(Channel::of(channel, &objects)?.handle, space);
        if handle.is_err() && is_synchronous {
            Channel::destroy(channel, library, &mut objects)?;
        }
        let qp_type = if space == PortSpace::Udp { IBV_QPT_UD } else { IBV_QPT_RC };
        let c = rdma_cm_id { channel, context, ps, qp_type, ..Default::default() };
        let id = Id::register(c, library, handle?, &mut objects);
        (*id).is_synchronous = is_synchronous;
        *out = id.cast();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn ferroce_rdma_destroy_id(id: *mut rdma_cm_id) -> c_int {
    let end = |id: &mut Id, objects: &mut Objects| {
        id.acknowledge_own_event();
        // It is gone already if its channel was destroyed first.
        objects.ids.remove(&id.handle).map_or(Ok(()), |_| id.library.cm.destroy_id(id.handle))
    };
    // SAFETY: the C contract. Once unlisted and acknowledged, the identifier is ours alone.
    unsafe {
        if with_id(id, end) < 0 {
            return -1;
        }
        let id = id.cast::<Id>();
        (*id).library.await_acknowledgements(id);
        let id = Box::from_raw(id);
        minus_one(|| {
            if id.is_synchronous { Channel::destroy(id.c.channel, id.library, &mut id.library.lock()) } else { Ok(()) }
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_rdma_migrate_id(id: *mut rdma_cm_id, channel: *mut rdma_event_channel) -> c_int {
    // SAFETY: the C contract; a synchronous identifier's channel is its own.
    unsafe {
        let moved = explained("rdma_migrate_id", id, |id, objects| {
            if channel.is_null() && !id.is_synchronous {
                return id.go_synchronous(objects);
            }
            id.library.cm.migrate_id(id.handle, Channel::of(channel, objects)?.handle)?;
            let old = std::mem::replace(&mut id.c.channel, channel);
            if old != channel && std::mem::take(&mut id.is_synchronous) {
                id.acknowledge_own_event();
                Channel::destroy(old, id.library, objects)?;
            }
            Ok(())
        });
        if moved == 0 {
            (*id.cast::<Id>()).library.await_acknowledgements(id.cast());
        }
        moved
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_rdma_set_option(
    id: *mut rdma_cm_id,
    level: c_int,
    name: c_int,
    value: *const c_void,
    len: usize,
) -> c_int {
    unsafe fn read<T>(value: *const c_void, len: usize) -> Result<T> {
        if value.is_null() || len != size_of::<T>() {
            return Err(Errno::EINVAL.because(format!("that option's value has {} bytes, not {len}", size_of::<T>())));
        }
        // SAFETY: the C contract.
        Ok(unsafe { value.cast::<T>().read_unaligned() })
    }
    // SAFETY: the C contract.
    unsafe {
        explained("rdma_set_option", id, |id, _| {
            let option = match (level, name) {
                (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS) => CmOption::TypeOfService(read(value, len)?),
                (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR) => CmOption::ReuseAddr(read::<c_int>(value, len)? != 0),
                (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY) => CmOption::V6Only(read::<c_int>(value, len)? != 0),
                (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT) => CmOption::AckTimeout(read(value, len)?),
                (RDMA_OPTION_IB, RDMA_OPTION_IB_PATH) => return Err(Error::unsupported("InfiniBand path records")),
                _ => return Err(Errno::ENOSYS.because(format!("there is no option {name} at level {level}"))),
            };
            id.library.cm.set_option(id.handle, option)
        })
    }
}
