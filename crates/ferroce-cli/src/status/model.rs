//! What `ferroce status` shows. The names of the fields are those of `--json`, and of a device's answer.

use std::net::IpAddr;

use ferroce_provider::{QpState, QpType};
use ferroce_soft::roster::Row;
use serde::{Deserialize, Serialize};

use crate::cluster::fabric::summary::Summary;

#[derive(Serialize)]
pub(super) struct Status {
    pub(super) processes: Vec<Process>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) fabrics: Vec<Summary>,
}

#[derive(Serialize)]
pub(super) struct Process {
    pub(super) pid: u32,
    pub(super) name: String,
    pub(super) host: Option<String>,
    pub(super) stopped: bool,
    /// Why it has not answered, if it is not stopped.
    pub(super) error: Option<String>,
    pub(super) devices: Vec<Device>,
    /// The inode of its network namespace.
    #[serde(skip)]
    pub(super) network: u64,
}

impl Process {
    /// As in "process 42 (rping) on host1".
    pub(super) fn title(&self) -> String {
        let host = self.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
        format!("process {} ({}){host}", self.pid, self.name)
    }
}

/// What is optional here and in [`Qp`] is unknown for a process that has not answered.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Device {
    pub(super) name: Option<String>,
    pub(super) address: Option<IpAddr>,
    pub(super) port_state: Option<String>,
    pub(super) counters: Option<Traffic>,
    pub(super) rates: Option<Traffic>,
    pub(super) listeners: Vec<Listener>,
    pub(super) handshakes: Vec<String>,
    pub(super) qps: Vec<Qp>,
    pub(super) cqs: Vec<Cq>,
}

/// Counts, or counts a second.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct Traffic {
    pub(super) sent_bytes: u64,
    pub(super) rcvd_bytes: u64,
    pub(super) sent_pkts: u64,
    pub(super) rcvd_pkts: u64,
    pub(super) retransmitted_pkts: u64,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Listener {
    pub(super) address: String,
    pub(super) port_space: String,
}

#[derive(Default, Deserialize, Serialize)]
pub(super) struct Qp {
    pub(super) qp_num: u32,
    #[serde(rename = "type")]
    pub(super) qp_type: String,
    pub(super) state: String,
    pub(super) peer: Option<Peer>,
    pub(super) send_cq: Option<u32>,
    pub(super) recv_cq: Option<u32>,
    pub(super) sends: Option<u64>,
    pub(super) receives: Option<u64>,
    pub(super) has_srq: Option<bool>,
    pub(super) counters: Option<Traffic>,
    pub(super) rates: Option<Traffic>,
    pub(super) waits_for: Option<String>,
    pub(super) waiting: Option<String>,
}

impl From<&Row> for Qp {
    fn from(row: &Row) -> Self {
        Self {
            qp_num: row.qp_num,
            qp_type: QpType::from_raw(row.qp_type.into()).map_or("?", QpType::name).into(),
            state: QpState::from_raw(row.state.into()).map_or("?", QpState::name).into(),
            peer: (row.dest_qp_num != 0).then_some(Peer { qp_num: row.dest_qp_num, address: None, pid: None }),
            ..Self::default()
        }
    }
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct Peer {
    pub(super) qp_num: u32,
    pub(super) address: Option<IpAddr>,
    /// Of the process that has that QP, if it is listed.
    pub(super) pid: Option<u32>,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Cq {
    pub(super) number: u32,
    pub(super) capacity: u32,
    pub(super) unpolled: u64,
    pub(super) armed: String,
    pub(super) has_channel: bool,
    pub(super) has_sleeper: bool,
    pub(super) waiting: Option<String>,
}
