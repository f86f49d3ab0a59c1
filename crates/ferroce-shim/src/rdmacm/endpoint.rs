//! Endpoints: synchronous identifiers made in one call from address information.

use std::ffi::c_int;
use std::ptr;

use ferroce_abi::*;
use ferroce_provider::{Errno, Error};

use super::address::{ferroce_rdma_bind_addr, ferroce_rdma_resolve_addr, ferroce_rdma_resolve_route};
use super::channel::{ferroce_rdma_get_cm_event, outcome};
use super::id::*;
use super::queues::{ferroce_rdma_destroy_qp, ferroce_rdma_destroy_srq};
use super::required;
use crate::call::minus_one;
use crate::explain::Probe;

const RESOLVE_TIMEOUT_MS: c_int = 2000;

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn ferroce_rdma_create_ep(
    out: *mut *mut rdma_cm_id,
    info: *const rdma_addrinfo,
    pd: *mut ibv_pd,
    attr: *mut ibv_qp_init_attr,
) -> c_int {
    let mut id = ptr::null_mut();
    // SAFETY: the C contract; the new identifier is ours until it is stored in `out`.
    unsafe {
        let checked = Probe("rdma_create_ep").minus_one(|| {
            required(out.as_mut(), "the place for the identifier")?;
            let info = required(info.as_ref(), "the address information")?;
            let natural = if info.ai_port_space as u32 == RDMA_PS_UDP { IBV_QPT_UD } else { IBV_QPT_RC };
            if info.ai_qp_type as u32 != natural {
                return Err(Error::unsupported("endpoints other than RC in RDMA_PS_TCP and UD in RDMA_PS_UDP"));
            }
            if let Some(attr) = attr.as_mut() {
                attr.qp_type = natural;
            }
            Ok(())
        });
        if checked < 0
            || ferroce_rdma_create_id(ptr::null_mut(), &mut id, ptr::null_mut(), (*info).ai_port_space as u32) < 0
        {
            return -1;
        }
        let info = &*info;
        let is_ready = if info.ai_flags & RAI_PASSIVE != 0 {
            let remember = |id: &mut Id, _: &mut _| {
                id.c.pd = if pd.is_null() { id.c.pd } else { pd };
                id.qp_template = attr.as_ref().copied();
                Ok(())
            };
            ferroce_rdma_bind_addr(id, info.ai_src_addr) == 0 && with_id(id, remember) == 0
        } else {
            ferroce_rdma_resolve_addr(id, info.ai_src_addr, info.ai_dst_addr, RESOLVE_TIMEOUT_MS) == 0
                && ferroce_rdma_resolve_route(id, RESOLVE_TIMEOUT_MS) == 0
                && probed("rdma_create_ep", id, |id, _| {
                    attr.as_mut().map_or(Ok(()), |attr| id.create_plain_qp(pd, attr))
                }) == 0
        };
        if !is_ready {
            return discard(id);
        }
        out.write(id);
    }
    0
}

/// Destroys an endpoint after a failed call, and reports that call's errno.
unsafe fn discard(id: *mut rdma_cm_id) -> c_int {
    // SAFETY: the caller's promise. A call that succeeds leaves errno alone.
    unsafe { ferroce_rdma_destroy_ep(id) };
    -1
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_rdma_destroy_ep(id: *mut rdma_cm_id) {
    // SAFETY: the C contract.
    unsafe {
        if id.as_ref().is_some_and(|id| !id.qp.is_null()) {
            ferroce_rdma_destroy_qp(id);
        }
        ferroce_rdma_destroy_srq(id);
        ferroce_rdma_destroy_id(id);
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn ferroce_rdma_get_request(listener: *mut rdma_cm_id, out: *mut *mut rdma_cm_id) -> c_int {
    let (mut event, mut template) = (ptr::null_mut(), None);
    // SAFETY: the C contract; the event and its new identifier are ours until stored.
    unsafe {
        let checked = probed("rdma_get_request", listener, |listener, _| {
            required(out.as_mut(), "the place for the identifier")?;
            if !listener.is_synchronous {
                return Err(Errno::EINVAL.because("a listener with an event channel gets its requests there"));
            }
            template = listener.qp_template;
            listener.acknowledge_own_event();
            Ok(())
        });
        if checked < 0 || ferroce_rdma_get_cm_event((*listener).channel, &mut event) < 0 {
            return -1;
        }
        let id = (*event).id;
        (*id).event = event;
        if (*event).event != RDMA_CM_EVENT_CONNECT_REQUEST {
            return minus_one(|| {
                outcome(&*event).and(Err(Errno::EINVAL.because("the event is not a connect request")))
            });
        }
        if probed("rdma_get_request", id, |id, _| {
            template.map_or(Ok(()), |mut attr| id.create_plain_qp((*listener).pd, &mut attr))
        }) < 0
        {
            return discard(id);
        }
        out.write(id);
    }
    0
}
