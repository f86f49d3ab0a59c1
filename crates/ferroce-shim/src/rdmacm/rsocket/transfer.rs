//! The calls that send and receive.

use std::ffi::{c_int, c_void};

use ferroce_provider::{Error, Result};
use libc::{iovec, msghdr, off_t, sockaddr, socklen_t};

use super::wait::{Patience, when};
use super::{find, store_address};
use crate::call::{array, array_mut, guard, input, lock};

fn patience(flags: c_int) -> Result<Patience> {
    if flags & libc::MSG_OOB != 0 {
        return Err(Error::unsupported("out-of-band data"));
    }
    Ok(if flags & libc::MSG_DONTWAIT == 0 { Patience::Socket } else { Patience::Never })
}

/// The count that a call returns. A failure after some bytes have moved shows in the next call.
fn count(transfer: impl FnOnce(&mut usize) -> Result<()>) -> isize {
    let mut done = 0;
    guard(|| transfer(&mut done).or_else(|error| if done > 0 { Ok(()) } else { Err(error) }))
        .map_or(-1, |()| done as isize)
}

/// Sends to the stream, or to the peer's mappings from `offset` on.
///
/// # Safety
///
/// `parts` points to `len` entries, each of which describes readable memory.
unsafe fn send(fd: c_int, parts: *const iovec, len: impl TryInto<usize>, flags: c_int, offset: Option<u64>) -> isize {
    count(|done| {
        let (socket, patience) = (find(fd)?, patience(flags)?);
        // SAFETY: the caller's promise.
        for part in unsafe { array(parts, len) }? {
            // SAFETY: the caller's promise.
            let mut bytes: &[u8] = unsafe { array(part.iov_base.cast(), part.iov_len) }?;
            while !bytes.is_empty() {
                let offset = offset.map(|offset| offset.wrapping_add(*done as u64));
                let sent = when(&socket, patience, |socket| socket.send(bytes, offset))?;
                (bytes, *done) = (&bytes[sent..], *done + sent);
            }
        }
        Ok(())
    })
}

/// # Safety
///
/// `parts` points to `len` entries, which describe writable memory and do not overlap.
unsafe fn receive(fd: c_int, parts: *const iovec, len: impl TryInto<usize>, flags: c_int) -> isize {
    count(|done| {
        let (socket, patience, consume) = (find(fd)?, patience(flags)?, flags & libc::MSG_PEEK == 0);
        // SAFETY: the caller's promise.
        let mut buffers: Vec<&mut [u8]> = unsafe {
            let parts = array(parts, len)?.iter();
            parts.map(|part| array_mut(part.iov_base.cast(), part.iov_len)).collect::<Result<_>>()?
        };
        while buffers.iter().any(|buffer| !buffer.is_empty()) {
            let mut received = when(&socket, patience, |socket| socket.receive(&mut buffers, consume))?;
            *done += received;
            if received == 0 || !consume || flags & libc::MSG_WAITALL == 0 {
                break;
            }
            for buffer in &mut buffers {
                received -= buffer.split_off_mut(..received.min(buffer.len())).map_or(0, |filled| filled.len());
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_rsend(fd: c_int, bytes: *mut c_void, len: usize, flags: c_int) -> isize {
    // SAFETY: the C contract.
    unsafe { send(fd, &iovec { iov_base: bytes, iov_len: len }, 1, flags, None) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_riowrite(fd: c_int, bytes: *mut c_void, len: usize, offset: off_t, flags: c_int) -> isize {
    // SAFETY: the C contract.
    unsafe { send(fd, &iovec { iov_base: bytes, iov_len: len }, 1, flags, Some(offset as u64)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_rwrite(fd: c_int, bytes: *mut c_void, len: usize) -> isize {
    // SAFETY: the C contract.
    unsafe { ferroce_rsend(fd, bytes, len, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_rwritev(fd: c_int, parts: *const iovec, len: c_int) -> isize {
    // SAFETY: the C contract.
    unsafe { send(fd, parts, len, 0, None) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_rsendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize {
    // SAFETY: the C contract.
    unsafe { guard(|| input(message)).map_or(-1, |message| send(fd, message.msg_iov, message.msg_iovlen, flags, None)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_rrecv(fd: c_int, bytes: *mut c_void, len: usize, flags: c_int) -> isize {
    // SAFETY: the C contract.
    unsafe { receive(fd, &iovec { iov_base: bytes, iov_len: len }, 1, flags) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_rread(fd: c_int, bytes: *mut c_void, len: usize) -> isize {
    // SAFETY: the C contract.
    unsafe { ferroce_rrecv(fd, bytes, len, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_rreadv(fd: c_int, parts: *const iovec, len: c_int) -> isize {
    // SAFETY: the C contract.
    unsafe { receive(fd, parts, len, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_rrecvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize {
    // SAFETY: the C contract.
    unsafe {
        let Ok(&msghdr { msg_iov, msg_iovlen, .. }) = guard(|| input(message)) else { return -1 };
        ((*message).msg_namelen, (*message).msg_controllen, (*message).msg_flags) = (0, 0, 0);
        receive(fd, msg_iov, msg_iovlen, flags)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_rrecvfrom(
    fd: c_int,
    bytes: *mut c_void,
    len: usize,
    flags: c_int,
    address: *mut sockaddr,
    address_len: *mut socklen_t,
) -> isize {
    // SAFETY: the C contract.
    unsafe {
        let received = ferroce_rrecv(fd, bytes, len, flags);
        if received > 0
            && let Ok(peer) = guard(|| lock(&*find(fd)?).peer_address())
        {
            store_address(peer, address, address_len);
        }
        received
    }
}
