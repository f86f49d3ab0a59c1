//! Events that belong to no request.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::{EventKind, raw};

/// Names a QP, CQ or shared receive queue. Unlike a QP number, it is never reused within a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ObjectId(pub(crate) u64);

impl ObjectId {
    pub(crate) fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// What an [`Event`] is about. Compare it with an object's `subject()`, or use it as a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Subject {
    /// The whole device.
    Device,
    /// A port, counted from 1.
    Port(u8),
    /// A [`Qp`](crate::Qp).
    Qp(ObjectId),
    /// A [`Cq`](crate::Cq).
    Cq(ObjectId),
    /// An [`Srq`](crate::Srq).
    Srq(ObjectId),
}

/// An asynchronous event, from [`Device::wait_event`](crate::Device::wait_event).
///
/// ```
/// use std::time::Duration;
/// use ferroce::{Device, ErrorKind, EventKind};
///
/// let builder = Device::builder().device("soft").free_port();
/// let device = builder.clone().fault("reset@create_cq:1").open()?;
/// assert_eq!(device.create_cq(16).unwrap_err().kind(), ErrorKind::DeviceLost);
/// let event = device.wait_event(Duration::from_secs(60))?.expect("an event");
/// assert_eq!(event.kind, EventKind::DeviceFatal);
/// let device = builder.open()?; // and make its objects anew
/// device.create_cq(16)?;
/// # Ok::<(), ferroce::Error>(())
/// ```
#[doc(alias = "ibv_async_event")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// What happened.
    pub kind: EventKind,
    /// To what.
    pub subject: Subject,
}

impl Event {
    pub(super) fn new(raw::AsyncEvent { kind, element, .. }: raw::AsyncEvent) -> Self {
        use EventKind::*;
        let subject = match kind {
            CqError => Subject::Cq(ObjectId(element)),
            SrqError | SrqLimitReached => Subject::Srq(ObjectId(element)),
            QpFatal | QpRequestError | QpAccessError | CommEstablished | SqDrained | PathMigrated
            | PathMigrationError | QpLastWqeReached => Subject::Qp(ObjectId(element)),
            PortActive | PortError | LidChange | PkeyChange | SmChange | ClientReregister | GidChange => {
                Subject::Port(element as u8)
            }
            _ => Subject::Device,
        };
        Self { kind, subject }
    }
}
