//! Completion queues and what they hold.

use crate::ChannelHandle;

/// How to make a completion queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CqInit {
    /// The least number of completions that it must hold.
    pub capacity: u32,
    /// Where its notifications go.
    pub channel: Option<ChannelHandle>,
    /// The interrupt vector for those notifications.
    pub comp_vector: u32,
    /// Whether to fill [`WorkCompletion::timestamp`].
    pub timestamps: bool,
    /// A value of the caller's, returned with this queue's notifications and async events.
    pub context: u64,
    /// Lets the provider poll it without a lock. The caller promises that while one thread polls it, no other polls or
    /// resizes it, resets or destroys one of its QPs, or posts to a full queue that completes on it.
    pub single_threaded: bool,
}

impl CqInit {
    /// A queue that is only polled.
    pub const fn new(capacity: u32) -> Self {
        Self { capacity, channel: None, comp_vector: 0, timestamps: false, context: 0, single_threaded: false }
    }
}

crate::verbs_enum! {
    /// How a work request ended.
    #[derive(Default)]
    WcStatus {
        /// It was carried out.
        #[default]
        Success = 0 => "SUCCESS",
        /// The message does not fit the receive buffer, or is too long to send.
        LocalLength = 1 => "LOC_LEN_ERR",
        /// The QP cannot carry out this request.
        LocalQpOperation = 2 => "LOC_QP_OP_ERR",
        /// A local buffer is outside its region, or lacks the right key or rights.
        LocalProtection = 4 => "LOC_PROT_ERR",
        /// It was cancelled because the QP is in the error state.
        Flushed = 5 => "WR_FLUSH_ERR",
        /// A window could not be bound or invalidated.
        MwBind = 6 => "MW_BIND_ERR",
        /// The peer's answer does not match the request.
        BadResponse = 7 => "BAD_RESP_ERR",
        /// A WRITE with immediate was refused for its key, range or rights.
        LocalAccess = 8 => "LOC_ACCESS_ERR",
        /// The peer found the request invalid.
        RemoteInvalidRequest = 9 => "REM_INV_REQ_ERR",
        /// The peer refused the key, range or rights.
        RemoteAccess = 10 => "REM_ACCESS_ERR",
        /// The peer failed for a reason of its own.
        RemoteOperation = 11 => "REM_OP_ERR",
        /// The peer never answered.
        RetryExceeded = 12 => "RETRY_EXC_ERR",
        /// The peer never had a receive posted.
        RnrRetryExceeded = 13 => "RNR_RETRY_EXC_ERR",
        /// The peer aborted the request.
        RemoteAborted = 16 => "REM_ABORT_ERR",
        /// The device failed.
        Fatal = 19 => "FATAL_ERR",
        /// The response timed out.
        ResponseTimeout = 20 => "RESP_TIMEOUT_ERR",
        /// Any other failure.
        General = 21 => "GENERAL_ERR",
    }
}

crate::verbs_enum! {
    /// The kind of work that completed.
    #[derive(Default)]
    WcOpcode {
        /// A SEND of any form.
        #[default]
        Send = 0 => "SEND",
        /// A WRITE, with or without an immediate.
        Write = 1 => "RDMA_WRITE",
        /// A READ.
        Read = 2 => "RDMA_READ",
        /// A compare-swap.
        CompareSwap = 3 => "COMP_SWAP",
        /// A fetch-add.
        FetchAdd = 4 => "FETCH_ADD",
        /// A window bind.
        BindWindow = 5 => "BIND_MW",
        /// A local invalidate.
        LocalInvalidate = 6 => "LOCAL_INV",
        /// An atomic WRITE.
        AtomicWrite = 9 => "ATOMIC_WRITE",
        /// A receive, filled by a SEND.
        Recv = 128 => "RECV",
        /// A receive, used up by a WRITE with immediate.
        RecvWriteImm = 129 => "RECV_RDMA_WITH_IMM",
    }
}

bitflags::bitflags! {
    /// Which optional parts a completion has.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct WcFlags: u32 {
        /// The first 40 bytes of the buffer hold the packet's network header.
        const GRH = 1 << 0;
        /// `imm_or_rkey` is an immediate.
        const WITH_IMM = 1 << 1;
        /// `imm_or_rkey` is the key that the message invalidated.
        const WITH_INV = 1 << 3;
    }
}

/// The outcome of a work request.
///
/// After a failure only `wr_id`, `status`, `qp_num` and `vendor_err` are meaningful.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct WorkCompletion {
    /// The request's identifier.
    pub wr_id: u64,
    /// The device's clock at completion, if the queue has timestamps.
    pub timestamp: u64,
    /// How it ended.
    pub status: WcStatus,
    /// What it was.
    pub opcode: WcOpcode,
    /// Which optional parts are present.
    pub flags: WcFlags,
    /// The bytes received or read.
    pub byte_len: u32,
    /// The immediate, in host order, or the invalidated key; see `flags`.
    pub imm_or_rkey: u32,
    /// The local QP.
    pub qp_num: u32,
    /// The sender's QP, for a datagram.
    pub src_qp: u32,
    /// The vendor's own code for a failure.
    pub vendor_err: u32,
    /// The sender's LID, for a datagram on InfiniBand.
    pub slid: u16,
    /// The service level of a datagram; on RoCE, ConnectX and the soft device give its kind here.
    pub sl: u8,
    /// The low bits of the LID that a datagram was sent to.
    pub dlid_path_bits: u8,
}
