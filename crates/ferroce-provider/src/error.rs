//! Failed calls: the errno that a NIC's library gives, and why.

use std::borrow::Cow;
use std::{fmt, io};

/// The result of a provider call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A C error number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Errno(pub i32);

macro_rules! errnos {
    ($($name:ident)*) => {
        impl Errno {
            $(#[doc = concat!("`", stringify!($name), "`")]
            pub const $name: Self = Self(libc::$name);)*

            fn name(self) -> Option<&'static str> {
                match self {
                    $(Self::$name => Some(stringify!($name)),)*
                    _ => None,
                }
            }
        }
    };
}

errnos! {
    EACCES EADDRINUSE EADDRNOTAVAIL EAFNOSUPPORT EAGAIN EBUSY ECANCELED ECONNREFUSED ECONNRESET EEXIST EFAULT
    EHOSTUNREACH EINTR EINVAL EIO EMFILE ENETDOWN ENETUNREACH ENODATA ENODEV ENOENT ENOMEM ENOSPC
    ENOSYS ENOTCONN EOPNOTSUPP EOVERFLOW EPERM EPIPE EPROTO ETIMEDOUT
}

impl Errno {
    /// An error with this number, and `reason` as its explanation.
    pub fn because(self, reason: impl Into<Cow<'static, str>>) -> Error {
        Error { errno: self, reason: reason.into(), class: Class::Plain }
    }
}

impl fmt::Display for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => f.write_str(name),
            None => write!(f, "errno {}", self.0),
        }
    }
}

/// A failed call. Make one with [`Errno::because`].
///
/// ```
/// use ferroce_provider::{Errno, Error};
///
/// let error: Error = Errno::ENOMEM.because("the send queue is full");
/// assert_eq!((error.errno(), error.reason()), (Errno::ENOMEM, "the send queue is full"));
/// assert_eq!(error.to_string(), "the send queue is full (ENOMEM)");
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    errno: Errno,
    reason: Cow<'static, str>,
    class: Class,
}

/// What an errno alone does not tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Class {
    Plain,
    Limit,
    DeviceLost,
}

impl Error {
    /// The error for a verb that the device does not have.
    pub fn unsupported(what: &str) -> Self {
        Errno::EOPNOTSUPP.because(format!("this device does not support {what}"))
    }

    /// An operating-system error met while `doing` something, as in "cannot open a socket".
    pub fn os(doing: &str, error: &io::Error) -> Self {
        let errno = Errno(error.raw_os_error().unwrap_or(libc::EIO));
        let remedy = match errno.0 {
            libc::EMFILE => "; raise `ulimit -n`",
            libc::EFBIG => "; raise `ulimit -f`",
            _ => "",
        };
        errno.because(format!("{doing}: {error}{remedy}"))
    }

    /// The error of every call on a device that [is lost](crate::Provider::is_lost). Its errno is `EIO`, as in Linux.
    pub fn device_lost() -> Self {
        let reason = "the device was reset or removed; drop its objects and open it again";
        Self { class: Class::DeviceLost, ..Errno::EIO.because(reason) }
    }

    /// Whether [`device_lost`](Self::device_lost) made it.
    pub fn is_device_lost(&self) -> bool {
        self.class == Class::DeviceLost
    }

    /// Marks this as a limit that was met. Correct programs meet limits, to find them or to fill a queue.
    ///
    /// Internal to ferroce, whose C libraries hold back their explanation of such an error.
    #[doc(hidden)]
    #[must_use]
    pub fn at_limit(self) -> Self {
        Self { class: Class::Limit, ..self }
    }

    /// Whether [`at_limit`](Self::at_limit) marked it. Internal to ferroce.
    #[doc(hidden)]
    pub fn is_limit(&self) -> bool {
        self.class == Class::Limit
    }

    /// The number that the C call would report.
    pub fn errno(&self) -> Errno {
        self.errno
    }

    /// The cause, in one sentence.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.reason, self.errno)
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(Self::from_raw_os_error(error.errno.0).kind(), error)
    }
}

/// A batch of work requests that was posted only in part.
///
/// ```
/// use ferroce_provider::{Errno, PostError, RecvWr};
///
/// let batch = [1, 2, 3].map(|wr_id| RecvWr { wr_id, sg_list: &[] });
/// let refused = PostError { posted: 2, error: Errno::ENOMEM.because("the receive queue is full") };
/// assert_eq!(batch[refused.posted].wr_id, 3); // post again from here
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PostError {
    /// How many requests were accepted; also the index of the one that was refused.
    pub posted: usize,
    /// Why it was refused.
    pub error: Error,
}

impl fmt::Display for PostError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "work request {} of the batch was refused: {}", self.posted, self.error)
    }
}

impl std::error::Error for PostError {}
