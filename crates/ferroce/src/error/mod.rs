//! Errors: the errno or completion status that a NIC gives, and the cause.

mod kind;

use std::borrow::Cow;
use std::{fmt, io};

pub use kind::ErrorKind;

use crate::{Errno, WcStatus, raw};

/// The result of a call into ferroce.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed call or work request.
///
/// ```
/// use std::time::Duration;
/// use ferroce::{Access, Device, ErrorKind, QpOptions, WcStatus};
///
/// let device = Device::builder().device("soft").free_port().open()?;
/// let (pd, mut cq) = (device.alloc_pd()?, device.create_cq(16)?);
/// let (mut qp, mut peer) = (pd.rc_qp(&cq, &QpOptions::new())?, pd.rc_qp(&cq, &QpOptions::new())?);
/// qp.connect(&peer.endpoint())?;
/// peer.connect(&qp.endpoint())?;
///
/// let read_only = pd.expose(8, Access::REMOTE_READ)?;
/// qp.write(pd.alloc(8)?, read_only.remote(), 1)?;
/// let error = cq.wait(Duration::from_secs(60))?.result().unwrap_err();
/// assert_eq!((error.kind(), error.status()), (ErrorKind::RemoteAccess, Some(WcStatus::RemoteAccess)));
/// assert!(error.reason().contains("REMOTE_WRITE"));
/// # Ok::<(), ferroce::Error>(())
/// ```
#[derive(Clone)]
pub struct Error(Repr);

/// Two words, so that results travel in registers.
#[derive(Clone)]
enum Repr {
    Constant(&'static Cause),
    Boxed(Box<Cause>),
}

#[derive(Clone)]
pub(crate) struct Cause {
    kind: ErrorKind,
    errno: Errno,
    reason: Cow<'static, str>,
    detail: Detail,
}

impl Cause {
    pub(crate) const fn constant(errno: Errno, reason: &'static str) -> Self {
        Self::constant_of(ErrorKind::of_errno(errno), errno, reason)
    }

    pub(crate) const fn constant_of(kind: ErrorKind, errno: Errno, reason: &'static str) -> Self {
        Self { kind, errno, reason: Cow::Borrowed(reason), detail: Detail::None }
    }
}

/// An error that costs no allocation, for what is ordinary on the data path: a full queue, a wait that ran out.
macro_rules! constant_error {
    ($errno:ident, $reason:literal) => {{
        static CAUSE: $crate::error::Cause = $crate::error::Cause::constant($crate::Errno::$errno, $reason);
        $crate::Error::constant(&CAUSE)
    }};
    ($kind:ident, $errno:ident, $reason:literal) => {{
        static CAUSE: $crate::error::Cause =
            $crate::error::Cause::constant_of($crate::ErrorKind::$kind, $crate::Errno::$errno, $reason);
        $crate::Error::constant(&CAUSE)
    }};
}
pub(crate) use constant_error;

crate::debug_as!(Error, |error| { kind: error.kind(), errno: format_args!("{}", error.errno()), message: error.to_string() });

#[derive(Clone)]
enum Detail {
    None,
    Completion { status: WcStatus, vendor_err: u32 },
    Rejected(Rejection),
}

/// Why a peer refused a connection; see [`Error::rejection`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rejection {
    /// The InfiniBand reason, such as [`NO_LISTENER`](Self::NO_LISTENER) or [`BY_PROGRAM`](Self::BY_PROGRAM).
    ///
    /// The soft device also gives 3 if its table of connections is full, 4 if it stopped waiting, 9 if the request was
    /// not for RC, 10 if a QP is still in another connection, 12 if the request's GIDs are not its packet's addresses,
    /// as behind NAT, and 26 if the client's MTU is larger than its own.
    pub reason: u16,
    /// What the peer's program gave to [`Incoming::reject`](crate::Incoming::reject), padded with zeros.
    pub private_data: Vec<u8>,
}

impl Rejection {
    /// Nothing listens on that port.
    pub const NO_LISTENER: u16 = 8;
    /// The peer's program refused, or ended during the handshake.
    pub const BY_PROGRAM: u16 = 28;
}

impl Error {
    pub(crate) fn new(errno: Errno, reason: impl Into<Cow<'static, str>>) -> Self {
        Self::of_kind(ErrorKind::of_errno(errno), errno, reason)
    }

    /// An error whose kind does not follow from its errno.
    pub(crate) fn of_kind(kind: ErrorKind, errno: Errno, reason: impl Into<Cow<'static, str>>) -> Self {
        Self::detailed(kind, errno, reason.into(), Detail::None)
    }

    fn detailed(kind: ErrorKind, errno: Errno, reason: Cow<'static, str>, detail: Detail) -> Self {
        Self(Repr::Boxed(Box::new(Cause { kind, errno, reason, detail })))
    }

    pub(crate) fn constant(cause: &'static Cause) -> Self {
        Self(Repr::Constant(cause))
    }

    fn cause(&self) -> &Cause {
        match &self.0 {
            Repr::Constant(cause) => cause,
            Repr::Boxed(cause) => cause,
        }
    }

    pub(crate) fn invalid(reason: impl Into<Cow<'static, str>>) -> Self {
        Self::new(Errno::EINVAL, reason)
    }

    pub(crate) fn os(doing: &str, error: &io::Error) -> Self {
        raw::Error::os(doing, error).into()
    }

    pub(crate) fn completion(status: WcStatus, vendor_err: u32, reason: String) -> Self {
        Self::detailed(
            ErrorKind::of_status(status),
            Errno::EIO,
            reason.into(),
            Detail::Completion { status, vendor_err },
        )
    }

    pub(crate) fn rejected(rejection: Rejection, reason: String) -> Self {
        Self::detailed(ErrorKind::Rejected, Errno::ECONNREFUSED, reason.into(), Detail::Rejected(rejection))
    }

    /// What went wrong, to match on.
    pub fn kind(&self) -> ErrorKind {
        self.cause().kind
    }

    /// The peer's reason and private data, if this is a connection that it refused.
    pub fn rejection(&self) -> Option<&Rejection> {
        match &self.cause().detail {
            Detail::Rejected(rejection) => Some(rejection),
            _ => None,
        }
    }

    /// The number that the C call would report. A failed work request has `EIO`, and a wait that ran out `ETIMEDOUT`.
    pub fn errno(&self) -> Errno {
        self.cause().errno
    }

    /// The status, if this is a work request that completed in error.
    pub fn status(&self) -> Option<WcStatus> {
        match self.cause().detail {
            Detail::Completion { status, .. } => Some(status),
            _ => None,
        }
    }

    /// What failed and why, in words.
    pub fn reason(&self) -> &str {
        &self.cause().reason
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.cause().detail {
            Detail::Completion { status, vendor_err: 0 } => write!(f, "{} ({status})", self.reason()),
            Detail::Completion { status, vendor_err } => {
                write!(f, "{} ({status}, vendor error {vendor_err:#x})", self.reason())
            }
            _ => write!(f, "{} ({})", self.reason(), self.errno()),
        }
    }
}

impl std::error::Error for Error {}

impl From<raw::Error> for Error {
    #[cold]
    fn from(error: raw::Error) -> Self {
        let kind = if error.is_device_lost() { ErrorKind::DeviceLost } else { ErrorKind::of_errno(error.errno()) };
        Self::of_kind(kind, error.errno(), error.reason().to_owned())
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind().to_io(error.errno()), error)
    }
}
