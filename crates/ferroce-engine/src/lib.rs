//! A NIC as a function: the InfiniBand transport, without sockets, clocks, threads or entropy.
//!
//! This crate is internal to ferroce, and its interface may change in any release.
//!
//! An [`Engine`] takes verbs calls, packets ([`Engine::handle_packet`]) and the time
//! ([`Engine::handle_timeout`]). It gives packets ([`Engine::poll_transmit`]), its next deadline
//! ([`Engine::poll_timeout`]), events ([`Engine::poll_event`]) and completions
//! ([`CompletionRing::poll`]). It reaches the program's memory only through [`Memory`] and [`Link`].
//!
//! One thread at a time has the engine. Its [`DataPath`] is for all threads at once, and needs no more than that for
//! QPs whose peers are on this host.
//!
//! | Module | Which is | And uses |
//! |---|---|---|
//! | `verbs` | the core: queues, keys, checks, completions | |
//! | `roce` | the transport that sends packets | `verbs` |
//! | `local` | the transport that sends whole messages through shared memory | `verbs` |
//! | `data_path` | post and poll | all three |
//! | `engine` | objects, timers, and the choice of transport | all four |
//! | [`cm`] | the connection manager | none of them |

#![forbid(unsafe_code)]

mod allocation;
mod cause;
pub mod cm;
mod data_path;
mod ecn;
mod engine;
mod incident;
pub mod infiniband;
mod link;
mod local;
mod memory;
#[cfg(all(test, loom))]
mod models;
mod psn;
mod roce;
mod settings;
mod table;
mod verbs;

pub use allocation::{check_memory, make_room_in};
pub use data_path::DataPath;
pub use engine::{CqStatus, Engine, Offered, Peers, Prospect, Starved, Unpolled};
pub use ferroce_transport::{self as transport, Time};
pub use incident::{Blame, Ends, Incident, IncidentKind, Wait};
pub use link::{BATCH_BYTES, BATCH_PACKETS, Batching, Delivery, Link, Origin, Payload, Route};
pub use local::{Poller, SEGMENT_BYTES, Segment, Side, Sleeper};
pub use memory::{Extent, Fault, Memory, Span};
pub use settings::{FRAME_OVERHEAD, MAX_MESSAGE, Settings};
pub use verbs::limits::room_for;
pub use verbs::{CompletionRing, Event, Holdup, QpStatus, ShortRequest};
