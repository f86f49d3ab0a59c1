//! Tells a server that daemonizes after `rdma_listen` that its listener has stayed behind.
//!
//! Most children want nothing of their parent's listener, so only one that reads its channel gets the
//! explanation. A child that polls first would never get that far. So children close the channel's writing end, and
//! their descriptor becomes readable when the parent ends.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::process;
use std::sync::Mutex;

use ferroce_abi::rdma_event_channel;
use ferroce_provider::{Errno, Error};
use ferroce_soft::findings::lock_at_exit;
use ferroce_soft::fork::Guarded;

/// A child reads its copy of the parent's list. It does not wait for the lock, which may have been held at the fork.
static LISTENING: Mutex<Vec<Listening>> = Mutex::new(Vec::new());

/// A channel that has had a listener.
struct Listening {
    channel: usize,
    pid: u32,
    address: SocketAddr,
    _writer: Option<Guarded<RawFd>>,
}

/// `writer` is the writing end of the channel's descriptor.
pub(crate) fn on_listen(channel: *mut rdma_event_channel, writer: RawFd, address: SocketAddr) {
    on_channel_end(channel);
    if let Some(mut listening) = lock_at_exit(&LISTENING) {
        let _writer = Guarded::new(|| Ok(writer)).ok();
        listening.push(Listening { channel: channel.addr(), pid: process::id(), address, _writer });
    }
}

pub(crate) fn on_channel_end(channel: *mut rdma_event_channel) {
    if let Some(mut listening) = lock_at_exit(&LISTENING) {
        listening.retain(|known| known.channel != channel.addr());
    }
}

/// The error for a channel that had a listener in the process from which this one was forked.
pub(crate) fn lost_listener(channel: *mut rdma_event_channel) -> Option<Error> {
    let listening = lock_at_exit(&LISTENING)?;
    let is_inherited = |known: &&Listening| known.channel == channel.addr() && known.pid != process::id();
    let Listening { pid, address, .. } = listening.iter().find(is_inherited)?;
    Some(Errno::EINVAL.because(format!(
        "the listener on {address} stayed in process {pid} when that forked, and ends with it; fork or daemonize \
         first, and then create the event channel and listen"
    )))
}
