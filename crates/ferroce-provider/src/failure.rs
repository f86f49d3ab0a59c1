//! Why a queue pair is in an error state.

use std::net::IpAddr;

use crate::{Remote, WcOpcode, WcStatus};

/// What put a QP into an error state, in parts from which the caller can word a message of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpFailure {
    /// The QP's number.
    pub qp_num: u32,
    /// The number and address of the QP that it is connected to.
    pub peer: Option<(u32, IpAddr)>,
    /// The send request that failed, if that was the cause.
    pub send: Option<FailedSend>,
    /// The cause and its remedy, as a clause for people. It repeats none of the other fields.
    pub reason: String,
}

impl QpFailure {
    /// The failure of a QP without a peer, for which no send request is to blame.
    pub fn new(qp_num: u32, reason: impl Into<String>) -> Self {
        Self { qp_num, peer: None, send: None, reason: reason.into() }
    }
}

/// The send request behind a [`QpFailure`]. Its `wr_id` is in the completion that has its status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FailedSend {
    /// Its operation.
    pub opcode: WcOpcode,
    /// The status of its completion.
    pub status: WcStatus,
    /// The bytes that it was to move.
    pub length: u64,
    /// The peer's memory that it names.
    pub remote: Option<Remote>,
}

impl FailedSend {
    /// A request that names none of the peer's memory.
    pub const fn new(opcode: WcOpcode, status: WcStatus, length: u64) -> Self {
        Self { opcode, status, length, remote: None }
    }
}
