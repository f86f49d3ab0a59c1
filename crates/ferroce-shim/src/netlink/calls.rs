//! Interposes libc's socket functions. Each calls libc first, and returns at once for nearly all other sockets.
//!
//! Threads are cancelled in these, so nothing with a destructor is alive during libc's call.
//!
//! # Safety
//!
//! Each function here needs arguments that suit the one that it interposes.

use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;

use ferroce_provider::{Errno, Error, Result};

use super::{nldev, socket};
use crate::call;
use crate::interpose::{Next, Word, interpose};

type Arguments = [Word; 6];

const FAILED: Word = Word::MAX;

interpose! {
    @with [a b c d e f]
    open => socket;
    send_buffer => send sendto;
    send_message => sendmsg;
    receive => recv __recv_chk;
    receive_from => recvfrom;
    receive_message => recvmsg;
}

unsafe fn open(next: &Next, mut arguments @ [family, _, protocol, ..]: Arguments) -> Word {
    let is_rdma = (family as c_int, protocol as c_int) == (libc::AF_NETLINK, libc::NETLINK_RDMA);
    if is_rdma {
        arguments[2] = socket::PROTOCOL as Word;
    }
    // SAFETY: the caller's promise.
    let fd = unsafe { next.call_six(arguments) };
    if !is_rdma || (fd as c_int) < 0 {
        return fd;
    }
    // SAFETY: the descriptor is new, and the program does not have it yet.
    let adopted = call::guard(|| unsafe {
        let adopted = socket::adopt(descriptor(fd)).inspect_err(|_| _ = libc::close(fd as c_int));
        adopted.map_err(|error| Error::os("cannot prepare a netlink socket", &error))
    });
    adopted.map_or(FAILED, |()| fd)
}

/// # Safety
///
/// The kernel has just taken `fd` for a socket.
unsafe fn descriptor<'a>(fd: Word) -> BorrowedFd<'a> {
    // SAFETY: the caller's promise.
    unsafe { BorrowedFd::borrow_raw(fd as c_int) }
}

/// Passes a send on. If the kernel refuses it as one on a socket of ours, this answers what `gather` returns.
///
/// By then the kernel has read the whole request, so its pointers are good.
#[inline]
unsafe fn send_any(next: &Next, arguments: Arguments, gather: impl FnOnce() -> Result<Vec<u8>> + Copy) -> Word {
    let errno = call::get_errno();
    // SAFETY: the caller's promise.
    let sent = unsafe { next.call_six(arguments) };
    if sent != FAILED || call::get_errno() != libc::ECONNREFUSED {
        return sent;
    }
    call::set_errno(errno);
    let answered = call::guard(|| {
        // SAFETY: only a socket gives that error.
        let fd = unsafe { descriptor(arguments[0]) };
        call::require(socket::is_ours(fd), Errno(libc::ECONNREFUSED), "the socket is another")?;
        let requests = gather()?;
        socket::reply(fd, |port| nldev::answer(&requests, port)).map_err(|error| Error::os("cannot reply", &error))?;
        Ok(requests.len())
    });
    answered.unwrap_or(FAILED)
}

unsafe fn send_buffer(next: &Next, arguments @ [_, buffer, length, ..]: Arguments) -> Word {
    // SAFETY: the caller's promise.
    unsafe { send_any(next, arguments, move || Ok(call::array(buffer as *const u8, length)?.to_vec())) }
}

unsafe fn send_message(next: &Next, arguments @ [_, header, ..]: Arguments) -> Word {
    // SAFETY: the caller's promise.
    unsafe {
        send_any(next, arguments, move || {
            let header = call::input(header as *const libc::msghdr)?;
            let parts = call::array(header.msg_iov, header.msg_iovlen)?.iter();
            let parts = parts.map(|part| call::array(part.iov_base.cast::<u8>(), part.iov_len));
            Ok(parts.collect::<Result<Vec<_>>>()?.concat())
        })
    }
}

#[inline]
unsafe fn receive(next: &Next, arguments: Arguments) -> Word {
    // SAFETY: the caller's promise.
    let received = unsafe { next.call_six(arguments) };
    if received != FAILED && socket::has_backlog() {
        _ = call::guard(|| {
            // SAFETY: the call has succeeded.
            socket::refill(unsafe { descriptor(arguments[0]) });
            Ok(())
        });
    }
    received
}

unsafe fn receive_from(next: &Next, arguments @ [fd, _, _, _, sender, length]: Arguments) -> Word {
    // SAFETY: the caller's promise. The kernel has written both, unless the first is null.
    unsafe {
        let received = receive(next, arguments);
        if received != FAILED && sender != 0 {
            name_the_kernel(fd, sender as _, *(length as *const libc::socklen_t));
        }
        received
    }
}

unsafe fn receive_message(next: &Next, arguments @ [fd, header, ..]: Arguments) -> Word {
    // SAFETY: the caller's promise. The kernel has read the header.
    unsafe {
        let received = receive(next, arguments);
        if received != FAILED {
            let header = &*(header as *const libc::msghdr);
            name_the_kernel(fd, header.msg_name, header.msg_namelen);
        }
        received
    }
}

/// Careful programs drop a reply that is not from port 0.
///
/// # Safety
///
/// A receive on `fd` has just succeeded, and has found that the address at `sender` has `length` bytes.
#[inline]
unsafe fn name_the_kernel(fd: Word, sender: *mut c_void, length: libc::socklen_t) {
    if sender.is_null() || length as usize != size_of::<libc::sockaddr_nl>() {
        return;
    }
    _ = call::guard(|| {
        // SAFETY: the caller's promise. The port is replaced only where the kernel has had room to write it.
        unsafe {
            let (fd, port) = (descriptor(fd), &raw mut (*sender.cast::<libc::sockaddr_nl>()).nl_pid);
            if socket::is_ours(fd) && socket::port(fd).is_ok_and(|own| own == port.read_unaligned()) {
                port.write_unaligned(socket::KERNEL);
            }
        }
        Ok(())
    });
}
