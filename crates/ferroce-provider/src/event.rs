//! Events that belong to no work request.

crate::verbs_enum! {
    /// What an asynchronous event reports.
    EventKind {
        /// A CQ overran and is unusable.
        CqError = 0 => "CQ_ERR",
        /// A QP failed in a way that no completion reports.
        QpFatal = 1 => "QP_FATAL",
        /// A QP failed on a peer's invalid request.
        QpRequestError = 2 => "QP_REQ_ERR",
        /// A QP failed on a peer's wrong key, range or rights.
        QpAccessError = 3 => "QP_ACCESS_ERR",
        /// A QP in RTR got its first packet.
        CommEstablished = 4 => "COMM_EST",
        /// A QP in SQD has no send in progress any more.
        SqDrained = 5 => "SQ_DRAINED",
        /// A QP moved to its alternate path.
        PathMigrated = 6 => "PATH_MIG",
        /// A QP could not move to its alternate path.
        PathMigrationError = 7 => "PATH_MIG_ERR",
        /// The device failed.
        DeviceFatal = 8 => "DEVICE_FATAL",
        /// A port came up.
        PortActive = 9 => "PORT_ACTIVE",
        /// A port went down.
        PortError = 10 => "PORT_ERR",
        /// A port's LID changed.
        LidChange = 11 => "LID_CHANGE",
        /// A port's partition keys changed.
        PkeyChange = 12 => "PKEY_CHANGE",
        /// A port's subnet manager changed.
        SmChange = 13 => "SM_CHANGE",
        /// A shared receive queue failed.
        SrqError = 14 => "SRQ_ERR",
        /// A shared receive queue fell below its limit, which is now disarmed.
        SrqLimitReached = 15 => "SRQ_LIMIT_REACHED",
        /// A failed QP will take no more from its shared receive queue.
        QpLastWqeReached = 16 => "QP_LAST_WQE_REACHED",
        /// The subnet manager asks clients to register again.
        ClientReregister = 17 => "CLIENT_REREGISTER",
        /// A port's GID table changed.
        GidChange = 18 => "GID_CHANGE",
    }
}

/// An asynchronous event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AsyncEvent {
    /// What happened.
    pub kind: EventKind,
    /// To what: the `context` of the QP, CQ or SRQ, the number of the port, or 0 for the device.
    pub element: u64,
}

impl AsyncEvent {
    /// An event of `kind` on `element`.
    pub const fn new(kind: EventKind, element: u64) -> Self {
        Self { kind, element }
    }
}
