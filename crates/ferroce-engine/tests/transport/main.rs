//! Two engines in virtual time, joined by a link and by lanes that the test controls.
//!
//! Expected values come from the InfiniBand transport rules, the libibverbs manual and what ConnectX is known to do.

mod acknowledgements;
mod arbitrary;
mod atomics;
mod batches;
mod completion_queues;
mod congestion;
mod datagrams;
mod equivalence;
mod errors;
mod explanations;
mod flow;
mod keys;
mod lanes;
mod messages;
mod model;
mod multipath;
mod posting;
mod probes;
mod reads;
mod recovery;
mod selective;
mod shared_receives;
mod soft_roce;
mod states;
mod throughput;
mod unreliable;
mod windows;

use ferroce_testkit::engine as fixture;
