//! The software RoCEv2 provider of ferroce: the engine on real memory, sockets and threads.
//!
//! This crate is internal to ferroce: its interface may change in any release. It decides no
//! protocol behaviour. From the program down, a request passes through
//!
//! | Module | Which is |
//! |---|---|
//! | `device` | the [`Host`](ferroce_device::Host) under a [`SoftDevice`], with its data path |
//! | `progress` | the lock, the background thread, and the pollers that stand in for it |
//! | `nic` | the engine and the connection manager, joined to the link |
//! | [`link`] | faults and captures of packets |
//! | [`udp`] | the wire, which [`host`] shares among processes and `net` keeps addresses for |
//! | `shm` | the memory and the doorbells of the engine's lanes, between processes of one host |

pub mod background;
mod bpf;
pub mod cache;
mod cancel;
pub mod capture;
pub mod config;
mod counter_export;
mod device;
mod fault;
pub mod fork;
pub mod host;
mod identity;
pub mod inquiry;
pub mod link;
mod net;
mod netns;
mod nic;
mod outage;
mod packet;
pub mod partition;
pub mod profile;
mod progress;
mod run;
mod shm;
mod strict;
mod sync;
pub mod transport;
pub mod udp;
mod wire;

pub use config::{Config, OPTIONS, RUN_VARIABLE, free_port};
pub use counter_export::{roster, shared_counters};
pub use device::{LinuxHost, SoftDevice, flush_acks, promise_to_flush_acks};
use ferroce_device::lock;
pub use ferroce_device::{descriptors, file_limit, findings, memory};
pub use ferroce_engine::{ShortRequest, infiniband};
pub use identity::{Description, describe};

/// Checks of the private parsers, for the targets in `fuzz/`.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use crate::nic::explain::fuzzing::check_control_message;
    pub use crate::strict::fuzzing::check_terms;
}
