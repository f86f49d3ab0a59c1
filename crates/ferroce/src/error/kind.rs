//! The classes of error that a program treats differently.

use std::io;

use crate::{Errno, WcStatus};

/// What went wrong, to match on. [`Error::errno`](crate::Error::errno) and [`Error::status`](crate::Error::status)
/// have the exact value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is wrong, or the object is in the wrong state for the call.
    InvalidInput,
    /// The device cannot do this.
    Unsupported,
    /// The process lacks a right that the call needs.
    PermissionDenied,
    /// The object is still in use.
    Busy,
    /// A send or receive queue has no free slot. Polling its CQ frees some.
    QueueFull,
    /// Memory, the memlock limit, descriptors or the device's objects have run out.
    OutOfResources,
    /// A wait ran out.
    TimedOut,
    /// There is no such device, or no library to drive it.
    NoDevice,
    /// The device was reset or removed. Drop its objects, and open it again.
    DeviceLost,
    /// The port is not active.
    PortDown,
    /// Something else listens on that port.
    AddrInUse,
    /// The device does not have that address.
    AddrNotAvailable,
    /// There is no route to the peer, or it never acknowledged a request.
    Unreachable,
    /// The peer refused the connection; see [`Error::rejection`](crate::Error::rejection).
    Rejected,
    /// The connection has ended.
    Disconnected,
    /// The peer refused a request's key, range or rights.
    RemoteAccess,
    /// A request was cancelled because its QP is in the error state.
    Flushed,
    /// A request completed with any other failed status.
    RequestFailed,
    /// None of these. Later releases may give such an error a kind of its own.
    Other,
}

impl ErrorKind {
    pub(super) const fn of_errno(errno: Errno) -> Self {
        match errno {
            Errno::EINVAL | Errno::EFAULT | Errno::EAFNOSUPPORT => Self::InvalidInput,
            Errno::EOPNOTSUPP => Self::Unsupported,
            Errno::EACCES | Errno::EPERM => Self::PermissionDenied,
            Errno::EBUSY => Self::Busy,
            Errno::ENOMEM | Errno::ENOSPC | Errno::EMFILE | Errno::EOVERFLOW => Self::OutOfResources,
            Errno::ETIMEDOUT => Self::TimedOut,
            Errno::ENODEV | Errno::ENOSYS => Self::NoDevice,
            Errno::ENETDOWN => Self::PortDown,
            Errno::EADDRINUSE => Self::AddrInUse,
            Errno::EADDRNOTAVAIL => Self::AddrNotAvailable,
            Errno::EHOSTUNREACH | Errno::ENETUNREACH => Self::Unreachable,
            Errno::ECONNREFUSED => Self::Rejected,
            Errno::ECONNRESET | Errno::ENOTCONN | Errno::EPIPE => Self::Disconnected,
            _ => Self::Other,
        }
    }

    pub(super) const fn of_status(status: WcStatus) -> Self {
        match status {
            WcStatus::Flushed => Self::Flushed,
            WcStatus::RemoteAccess => Self::RemoteAccess,
            WcStatus::RetryExceeded => Self::Unreachable,
            _ => Self::RequestFailed,
        }
    }

    /// The kind of `io::Error` for an error of this kind with `errno`.
    pub(super) fn to_io(self, errno: Errno) -> io::ErrorKind {
        match (self, errno) {
            (Self::DeviceLost, _) => io::ErrorKind::NetworkDown,
            (Self::Unreachable, Errno::EIO) => io::ErrorKind::HostUnreachable,
            (Self::Flushed, _) => io::ErrorKind::ConnectionAborted,
            (Self::RemoteAccess, _) => io::ErrorKind::PermissionDenied,
            _ => io::Error::from_raw_os_error(errno.0).kind(),
        }
    }
}
