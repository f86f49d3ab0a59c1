//! The connection manager's side of a connection.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::task::Waker;
use std::time::Duration;

use super::id::Id;
use crate::raw::cm::{CmEvent, CmEventKind, CmRoute};
use crate::waiting::{Mode, block_on, mio_source};
use crate::{Errno, Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum State {
    /// We accepted, and the client has yet to confirm.
    Accepted,
    Established,
    /// We disconnected, and the peer has yet to answer.
    Closing,
    Closed,
}

/// The addresses and the life of a connection whose QP the program made itself, as it must to share a CQ or a receive
/// queue. [`ConnectionOptions::connect_qp`](crate::ConnectionOptions::connect_qp) and
/// [`Incoming::accept_qp`](crate::Incoming::accept_qp) make one.
///
/// Dropping it disconnects. The end of a link does not touch the QP: [`fail`](crate::Qp::fail) or drop that.
///
/// ```
/// use ferroce::{ConnectionOptions, Device, QpOptions};
///
/// let device = Device::builder().device("soft").free_port().open()?;
/// let (pd, mut cq) = (device.alloc_pd()?, device.create_cq(256)?); // which many clients may share
/// let options = ConnectionOptions::new().pd(&pd);
/// let mut listener = options.listen("127.0.0.1:0")?;
/// let address = listener.local_addr();
/// std::thread::spawn(move || options.connect(address)?.send(b"ping"));
///
/// let mut qp = pd.rc_qp(&cq, &QpOptions::new())?;
/// qp.recv(pd.alloc(4096)?, 1)?;
/// let mut link = listener.request(None)?.accept_qp(&mut qp, &[])?;
/// assert_eq!(cq.wait(None)?.data(), b"ping");
/// link.wait_closed(None)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[doc(alias = "rdma_cm_id")]
pub struct Link {
    id: Id,
    pub(super) state: State,
    /// Whether it ended because the connection manager gave up waiting for the peer.
    unanswered: bool,
    /// Whether it ended because its device was reset or removed.
    pub(super) is_lost: bool,
    local: SocketAddr,
    peer: SocketAddr,
    private_data: Vec<u8>,
}

crate::debug_as!(Link, |link| { local: link.local, peer: link.peer, state: link.state });

/// Our address and the peer's.
pub(super) fn ends(route: &CmRoute) -> Result<(SocketAddr, SocketAddr)> {
    route.local.zip(route.peer).ok_or_else(|| Error::new(Errno::EAFNOSUPPORT, "the connection has no IP addresses"))
}

impl Link {
    pub(super) fn new(id: Id, state: State, route: &CmRoute, private_data: Vec<u8>) -> Result<Self> {
        let (local, peer) = ends(route)?;
        Ok(Self { id, state, unanswered: false, is_lost: false, local, peer, private_data })
    }

    /// Our address.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// What the peer's program sent with its request or its acceptance, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Whether the connection has ended, from either side or by the peer's death. It does not block.
    pub fn is_closed(&mut self) -> Result<bool> {
        self.take_events(None)
    }

    /// As [`is_closed`](Self::is_closed). If the link is a connection's, `waker` is woken at each event from now on.
    pub(super) fn take_events(&mut self, waker: Option<&Waker>) -> Result<bool> {
        let lose = |state: &mut State, is_lost: &mut bool| (*state, *is_lost) = (State::Closed, true);
        while let Some(event) = self.id.try_event(waker).inspect_err(|_| lose(&mut self.state, &mut self.is_lost))? {
            self.handle(&event);
        }
        Ok(self.state >= State::Closing)
    }

    /// Waits until the client is ready too, so that a server that speaks first need not retransmit.
    /// Fails with `ECONNRESET` if the connection has ended, or `ETIMEDOUT`.
    pub fn wait_established(&mut self, timeout: impl Into<Option<Duration>>) -> Result<()> {
        block_on(self.until(State::Established, Mode::Blocking, timeout.into()))
    }

    /// Waits until the peer disconnects, or answers our [`disconnect`](Self::disconnect). Fails with `ETIMEDOUT`
    /// after `timeout`, or once the connection manager has given up on an answer. `None` sets no limit of its own.
    pub fn wait_closed(&mut self, timeout: impl Into<Option<Duration>>) -> Result<()> {
        block_on(self.until(State::Closed, Mode::Blocking, timeout.into()))
    }

    /// As [`wait_closed`](Self::wait_closed). Dropping the future loses nothing.
    #[cfg(feature = "tokio")]
    pub async fn wait_closed_async(&mut self) -> Result<()> {
        self.until(State::Closed, Mode::Tokio, None).await
    }

    /// Ends the connection and tells the peer. If the network loses that message, it is sent again only while the
    /// link exists, so call [`wait_closed`](Self::wait_closed) next unless the peer has a timeout of its own.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(&mut self) {
        // Until the handshake has ended, the manager would do nothing.
        self.assume_established();
        if self.state < State::Closing {
            // This fails only where the handshake never finished; the peer then learns when the identifier goes.
            let told = self.id.device().context().release(|_| self.id.cm().disconnect(self.id.handle));
            self.state = if told { State::Closing } else { State::Closed };
        }
    }

    pub(super) async fn until(&mut self, wanted: State, mode: Mode, timeout: Option<Duration>) -> Result<()> {
        let deadline = self.id.deadline(timeout);
        while self.state != wanted {
            if self.state > wanted {
                return Err(self.closed());
            }
            let Some(event) = self.id.event(mode, &deadline).await? else {
                let awaited = if wanted == State::Closed { "disconnect" } else { "confirm the connection" };
                return Err(Error::new(Errno::ETIMEDOUT, format!("{} did not {awaited} in time", self.peer)));
            };
            self.handle(&event);
        }
        self.ending().unwrap_or(Ok(()))
    }

    /// Whether the peer knows of the end, once the link has closed.
    pub(super) fn ending(&self) -> Option<Result<()>> {
        let unanswered = || format!("{} never answered, and may not know of the end", self.peer);
        (self.state == State::Closed).then(|| match (self.is_lost, self.unanswered) {
            (true, _) => Err(self.closed()),
            (_, true) => Err(Error::new(Errno::ETIMEDOUT, unanswered())),
            _ => Ok(()),
        })
    }

    fn handle(&mut self, event: &CmEvent) {
        use CmEventKind::{ConnectError, DeviceRemoval, Disconnected, Established, Rejected, Unreachable};
        match event.kind {
            Established if self.state == State::Accepted => self.state = State::Established,
            Disconnected | Rejected | Unreachable | ConnectError | DeviceRemoval => {
                // Disconnecting in turn is what answers the peer.
                self.disconnect();
                self.state = State::Closed;
                self.unanswered |= event.status == -Errno::ETIMEDOUT.0;
                self.is_lost |= event.kind == DeviceRemoval;
            }
            _ => {}
        }
    }

    /// Stops waiting for the end of the handshake, as when data has proved the connection.
    pub(super) fn assume_established(&mut self) {
        if self.state == State::Accepted {
            self.state = State::Established;
            // The handshake may have finished meanwhile, and otherwise is retried: neither is a failure.
            let _ = self.id.cm().notify_established(self.id.handle);
        }
    }

    pub(super) fn closed(&self) -> Error {
        if self.is_lost {
            return crate::raw::Error::device_lost().into();
        }
        Error::new(Errno::ECONNRESET, format!("the connection to {} has ended", self.peer))
    }

    pub(super) fn fd(&self) -> Result<RawFd> {
        self.id.fd()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // A client that has yet to confirm is refused when the identifier goes.
        if self.state != State::Accepted {
            self.disconnect();
        }
    }
}

mio_source! {
    /// Readable when [`Link::is_closed`] should be called.
    Link
}
