//! librdmacm's interface, over the first device's [`ConnectionManager`](ferroce_provider::cm::ConnectionManager).
//!
//! A function that may wait for an event is `C-unwind` and holds nothing meanwhile, because programs
//! cancel threads there.

mod address;
mod addrinfo;
mod channel;
mod connect;
mod endpoint;
mod event;
mod id;
mod library;
mod multicast;
mod queues;
mod rsocket;

use std::ffi::c_int;
use std::net::SocketAddr;

use ferroce_provider::{Errno, Result};

use crate::call;
use crate::explain::EXPLAINED;

/// Takes the result of one of our own verbs, which has given its reason already.
fn verb(errno: c_int) -> Result<()> {
    if errno == 0 { Ok(()) } else { Err(Errno(errno).because(EXPLAINED)) }
}

/// As [`verb`], for one that makes an object.
fn made<T>(object: *mut T) -> Result<*mut T> {
    if object.is_null() { Err(Errno(call::get_errno()).because(EXPLAINED)) } else { Ok(object) }
}

/// An argument that the manual does not allow to be null.
fn required<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| Errno::EINVAL.because(format!("{name} is null")))
}

/// An IPv4 or IPv6 address.
///
/// # Safety
///
/// `address` is null, or readable for the length of its family's addresses.
unsafe fn ip_address(address: *const libc::sockaddr) -> Result<SocketAddr> {
    // SAFETY: the caller's promise.
    let address = unsafe { ferroce_abi::read_sockaddr(address) };
    address.ok_or_else(|| Errno::EINVAL.because("the address is null, or neither AF_INET nor AF_INET6"))
}
