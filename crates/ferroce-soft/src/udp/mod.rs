//! The link that carries RoCE v2 packets through unprivileged UDP sockets.
//!
//! Nothing here blocks once it is open, and nothing has a thread. The caller watches two descriptors:
//!
//! | When this is readable | Call |
//! |---|---|
//! | [`Rx::socket_fd`] | [`Rx::receive`], until it returns 0 |
//! | [`Rx::control_fd`] | [`Rx::service`], and then [`Tx::flush`](crate::link::Tx::flush) |

mod batch;
mod bind;
mod buffer;
mod dispatch;
mod envelope;
mod filter;
mod groups;
mod gso;
mod outbox;
mod pseudo_header;
mod queues;
mod reader;
mod refusals;
mod rx;
mod socket;
mod sources;
mod splice;
mod sys;
mod zero_copy;

use std::sync::{Arc, Mutex};

use ferroce_provider::{Error, Result};
use ferroce_wire::Kind;

use crate::Config;
use crate::wire::{Alarm, Ports, Wire};
pub use dispatch::Drops;
pub(crate) use gso::GsoSender;
pub(crate) use queues::Posted;
pub(crate) use reader::{Filled, Reader};
pub use rx::{Notice, Rx};
pub(crate) use zero_copy::Ask;

/// Joins the processes on the configured UDP port, and returns the two halves of the link.
pub(crate) fn open(config: &Config) -> Result<(GsoSender, Rx)> {
    ferroce_dma::guarded::install();
    let failed = |error| Error::os("cannot set up a UDP socket", &error);
    let wire = Arc::new(Wire {
        socket: socket::create().map_err(failed)?,
        udp_ports: Arc::new(Ports::new(config.port)),
        alarm: Alarm::new().map_err(failed)?,
        nics: Mutex::new(crate::net::scan(config)?),
        has_outage: false.into(),
    });
    let offload = config.offload && socket::enable_offload(&wire.socket);
    let rx = Rx::new(config, wire.clone())?;
    Ok((GsoSender::new(wire, rx.slot(), offload), rx))
}

/// How many sets of buffers there are, so that a thread finds its own in its processor's cache.
const BUFFER_SETS: usize = 4;

#[inline]
fn own_buffer_set() -> usize {
    nix::sched::sched_getcpu().unwrap_or(0) % BUFFER_SETS
}

/// Whether packets of this kind go from a responder to a requester.
#[inline]
pub(crate) fn is_response(kind: Kind) -> bool {
    matches!(kind, Kind::Acknowledge | Kind::AtomicAcknowledge | Kind::ReadResponse)
}
