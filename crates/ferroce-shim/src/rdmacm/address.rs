//! Gives an identifier its addresses: binding, listening, and resolving a peer.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::ptr;
use std::time::Duration;

use ferroce_abi::*;
use ferroce_provider::{Errno, Error};
use libc::{sockaddr, sockaddr_storage};

use super::channel::{Channel, complete};
use super::id::{Id, explained, probed};
use super::ip_address;
use crate::explain::{self, daemon};

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn ferroce_rdma_bind_addr(id: *mut rdma_cm_id, address: *const sockaddr) -> c_int {
    // SAFETY: the C contract.
    unsafe {
        let bind = |id: &mut Id, _: &mut _| {
            // Programs try one address or port after another.
            id.library.cm.bind(id.handle, ip_address(address)?).map_err(Error::at_limit)?;
            id.refresh_route()
        };
        // Libraries find their interfaces by binding each address of the host. The device has all but these.
        match read_sockaddr(address) {
            Some(SocketAddr::V6(scoped)) if scoped.ip().is_unicast_link_local() => probed("rdma_bind_addr", id, bind),
            _ => explained("rdma_bind_addr", id, bind),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_rdma_listen(id: *mut rdma_cm_id, backlog: c_int) -> c_int {
    let backlog = backlog.try_into().unwrap_or(0);
    // SAFETY: the C contract.
    unsafe {
        explained("rdma_listen", id, |id, objects| {
            id.library.cm.listen(id.handle, backlog)?;
            id.refresh_route()?;
            let channel = Channel::of(id.c.channel, objects)?.handle;
            let writer = id.library.providers().next().and_then(|provider| provider.cm_bell(channel));
            if let Some((writer, address)) = writer.zip(id.library.cm.route(id.handle)?.local) {
                daemon::on_listen(id.c.channel, writer, address);
            }
            explain::on_setup_done();
            Ok(())
        })
    }
}

fn milliseconds(timeout: c_int) -> Duration {
    Duration::from_millis(timeout.try_into().unwrap_or(0))
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C-unwind" fn ferroce_rdma_resolve_addr(
    id: *mut rdma_cm_id,
    local: *const sockaddr,
    peer: *const sockaddr,
    timeout: c_int,
) -> c_int {
    // SAFETY: the C contract.
    unsafe {
        let started = explained("rdma_resolve_addr", id, |id, _| {
            let local = (!local.is_null()).then(|| ip_address(local)).transpose()?;
            let peer = ip_address(peer)?;
            // Programs try one address after another. Only a device that is closed to other hosts is reported at once.
            let hold = |error: Error| if error.errno() == Errno::ENETUNREACH { error } else { error.at_limit() };
            id.library.cm.resolve_addr(id.handle, local, peer, milliseconds(timeout)).map_err(hold)?;
            id.c.route.addr.dst_storage = to_sockaddr(peer).0;
            Ok(())
        });
        complete(id, started)
    }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C-unwind" fn ferroce_rdma_resolve_route(id: *mut rdma_cm_id, timeout: c_int) -> c_int {
    // SAFETY: the C contract.
    unsafe {
        complete(
            id,
            explained("rdma_resolve_route", id, |id, _| id.library.cm.resolve_route(id.handle, milliseconds(timeout))),
        )
    }
}

/// The port in network order, or 0 before there is an address.
fn port_of(address: &sockaddr_storage) -> u16 {
    // SAFETY: the storage is large enough for any family.
    unsafe { read_sockaddr(ptr::from_ref(address).cast()) }.map_or(0, |address| address.port().to_be())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_rdma_get_src_port(id: *const rdma_cm_id) -> u16 {
    // SAFETY: the C contract.
    port_of(unsafe { &(*id).route.addr.src_storage })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_rdma_get_dst_port(id: *const rdma_cm_id) -> u16 {
    // SAFETY: the C contract.
    port_of(unsafe { &(*id).route.addr.dst_storage })
}
