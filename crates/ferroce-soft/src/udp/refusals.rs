//! What is done when the kernel does not take a datagram.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use ferroce_engine::Route;
use ferroce_provider::{Errno, Error};

use super::outbox::Outbox;
use crate::wire::Wire;

/// How soon a full socket buffer is tried again.
pub(super) const RETRY: Duration = Duration::from_micros(100);
/// How many destinations' failures are remembered, and for how long.
const FAILURES: (usize, Duration) = (16, Duration::from_secs(10));

pub(super) struct Refusals {
    /// Whether packets may leave in GSO batches.
    pub(super) offload: bool,
    failures: VecDeque<(IpAddr, Instant, Error)>,
}

impl Refusals {
    pub(super) fn new(offload: bool) -> Self {
        Self { offload, failures: VecDeque::new() }
    }

    /// Sends or drops all that waits. If the socket has no room, it sets the alarm and returns false.
    pub(super) fn empty(&mut self, outbox: &mut Outbox, wire: &Wire) -> bool {
        while let Some(batch) = outbox.batches.front() {
            let is_trial = batch.is_split && batch.next_len() == batch.segment;
            match outbox.send_some(&wire.socket) {
                // Only now is it clear that the kernel objected to offload, and not to the packets.
                Ok(()) => self.offload &= !is_trial,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    wire.alarm.set(Instant::now() + RETRY);
                    return false;
                }
                Err(error) => self.on_refusal(outbox, &error),
            }
        }
        true
    }

    #[cold]
    fn on_refusal(&mut self, outbox: &mut Outbox, error: &io::Error) {
        let batch = &mut outbox.batches[0];
        let errno = error.raw_os_error().unwrap_or(libc::EIO);
        if batch.next_len() > batch.segment && [libc::EIO, libc::EINVAL].contains(&errno) {
            return batch.split(&mut outbox.buffer);
        }
        let (Route { source, destination, .. }, len) = (batch.route, batch.segment);
        let why = match errno {
            libc::EMSGSIZE => format!(
                "a packet of {len} bytes and its IP and UDP headers exceed the MTU of the path to {destination}; \
                 lower the path MTU or raise the interface's"
            ),
            libc::EPERM => format!("this host's firewall dropped a packet to {destination}"),
            _ => format!("cannot send from {source} to {destination}: {error}"),
        };
        self.remember(destination, Errno(errno).because(why));
        outbox.advance();
    }

    #[cold]
    pub(super) fn remember(&mut self, destination: IpAddr, error: Error) {
        self.failures.retain(|(known, ..)| *known != destination);
        self.failures.truncate(FAILURES.0 - 1);
        self.failures.push_front((destination, Instant::now(), error));
    }

    pub(super) fn last_failure(&self, destination: IpAddr) -> Option<Error> {
        let (_, time, error) = self.failures.iter().find(|(known, ..)| *known == destination)?;
        (time.elapsed() < FAILURES.1).then(|| error.clone())
    }
}
