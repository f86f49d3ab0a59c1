//! A connection that looks after its own QP, CQ and receive buffers.

mod loan;
mod pending;
mod qp;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

pub use loan::Loan;
pub use pending::Pending;
pub use qp::QpRef;

use super::link;
use super::queue::{Interest, Parts};
use super::state::{Shared, State};
use crate::waiting::{Deadline, Mode, Ticket, block_on};
use crate::{Completion, ConnectionOptions, Errno, Error, ErrorKind, Link, Pd, Request, Result, WcStatus};

/// A reliable connection that keeps message boundaries. On the wire it is plain verbs, so the peer may be any program.
///
/// Clones are the same connection, and any number of threads and tasks may use it at once. Requests take effect in
/// the order in which they were submitted, and wait their turn if the send queue is full. Each message goes to one of
/// those who receive.
///
/// It has its own QP and CQ, and keeps receives posted. Dropping the last clone disconnects, and so does a request
/// that fails. A [`Session`](crate::Session) or a [`Stream`](crate::Stream) adds flow control. For one CQ for many
/// peers, connect a QP of your own and hold its [`Link`].
///
/// ```
/// use ferroce::{Access, ConnectionOptions, Device, RemoteRegion, Request};
///
/// let pd = Device::builder().device("soft").free_port().open()?.alloc_pd()?;
/// let options = ConnectionOptions::new().pd(&pd);
/// let table = pd.expose_owned(b"one two six ".to_vec(), Access::REMOTE_READ)?;
/// let mut listener = options.clone().private_data(&table.remote().to_bytes()).listen("127.0.0.1:0")?;
/// let address = listener.local_addr();
/// let server = std::thread::spawn(move || listener.accept()?.recv());
///
/// let client = options.connect(address)?;
/// let remote = RemoteRegion::from_bytes(client.private_data())?;
/// let read = |at| client.submit(Request::read(client.pd().alloc(3)?, remote.slice(at..)?));
/// let (first, last) = (read(0)?, read(8)?); // both are in flight
/// assert_eq!((last.wait()?.data(), first.wait()?.data()), (&b"six"[..], &b"one"[..]));
///
/// client.close()?;
/// assert!(server.join().unwrap()?.is_none());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[doc(alias("rdma_cm_id", "RdmaStream"))]
pub struct Connection {
    handle: Arc<Handle>,
    timeout: Option<Duration>,
}

/// What the clones share. The reactor does not hold it.
struct Handle {
    shared: Arc<Shared>,
    local: SocketAddr,
    peer: SocketAddr,
    private_data: Vec<u8>,
    max_message: usize,
    max_inline: usize,
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.shared.pd.context().in_owning_process() {
            self.shared.release();
        } else {
            // In a forked child, a thread that no longer exists may hold the lock.
            std::mem::forget(Arc::clone(&self.shared));
        }
    }
}

crate::debug_as!(Connection, |connection| { local: connection.local_addr(), peer: connection.peer_addr() });

impl Connection {
    pub(super) fn new(parts: Parts, link: Link, options: &ConnectionOptions) -> Self {
        let (local, peer, private_data) = (link.local_addr(), link.peer_addr(), link.private_data().to_vec());
        let (max_message, max_inline) = (options.max_message, parts.qp.max_inline());
        let shared = Shared::new(parts, link, options);
        Self { handle: Arc::new(Handle { shared, local, peer, private_data, max_message, max_inline }), timeout: None }
    }

    /// The domain in which to register memory for this connection.
    pub fn pd(&self) -> &Pd {
        &self.shared().pd
    }

    /// Its QP, for its attributes and counters.
    pub fn qp(&self) -> QpRef<'_> {
        QpRef(self)
    }

    /// Our address.
    #[doc(alias = "rdma_get_local_addr")]
    pub fn local_addr(&self) -> SocketAddr {
        self.handle.local
    }

    /// The peer's address.
    #[doc(alias = "rdma_get_peer_addr")]
    pub fn peer_addr(&self) -> SocketAddr {
        self.handle.peer
    }

    /// What the peer's program sent with its request or its acceptance, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.handle.private_data
    }

    /// Whether the connection has ended. Messages that arrived before can still be read.
    pub fn is_closed(&self) -> bool {
        self.shared().with(|state| !state.queue.is_open())
    }

    /// Has later calls on this handle, and on clones made from it, fail with `ETIMEDOUT` after this long. By default
    /// they wait for ever. The connection stays usable, and a request that timed out may still take effect.
    pub fn set_timeout(&mut self, timeout: impl Into<Option<Duration>>) {
        self.timeout = timeout.into();
    }

    /// Sends a copy of `data` as one message, and waits until the peer's device has it.
    ///
    /// Fails with `ECONNRESET` if the connection ends first, though the message may have arrived.
    #[doc(alias = "rdma_post_send")]
    pub fn send(&self, data: &[u8]) -> Result<()> {
        block_on(self.send_in(data, Mode::Blocking))
    }

    /// The next message, whose bytes are its [`data`](Completion::data), or `None` once the connection has ended and
    /// all that came before has been read.
    #[doc(alias = "rdma_get_recv_comp")]
    pub fn recv(&self) -> Result<Option<Completion>> {
        block_on(self.recv_in(Mode::Blocking))
    }

    /// Runs any request, such as a READ or an atomic, and waits for its completion, which may be a failure.
    /// After an error, the request's memory is freed once the device is done with it.
    #[doc(alias("rdma_post_read", "rdma_post_write"))]
    pub fn execute(&self, request: Request<'_>) -> Result<Completion> {
        block_on(self.execute_in(request, Mode::Blocking))
    }

    /// Starts a request and returns at once, so that one thread or task can have many in flight.
    ///
    /// A READ or WRITE that is longer than the device takes goes in parts, and completes once, with all its memory.
    /// Memory of another device is registered on this one at its first use. Memory of another domain of this device,
    /// and exposed memory that is not [registered here](crate::Exposed::register_in), are refused with `EINVAL`.
    #[inline]
    pub fn submit(&self, request: Request<'_>) -> Result<Pending> {
        Ok(Pending::new(self.clone(), self.start(request)?))
    }

    /// As [`send`](Self::send). If the future is dropped, the message is sent whole or not at all.
    #[cfg(feature = "tokio")]
    pub async fn send_async(&self, data: &[u8]) -> Result<()> {
        self.send_in(data, Mode::Tokio).await
    }

    /// As [`recv`](Self::recv). If the future is dropped, the message stays for the next call.
    #[cfg(feature = "tokio")]
    pub async fn recv_async(&self) -> Result<Option<Completion>> {
        self.recv_in(Mode::Tokio).await
    }

    /// As [`execute`](Self::execute). If the future is dropped, the request runs whole or not at all.
    #[cfg(feature = "tokio")]
    pub async fn execute_async(&self, request: Request<'_>) -> Result<Completion> {
        self.execute_in(request, Mode::Tokio).await
    }

    /// Ends the connection at once and tells the peer. Requests in flight fail, and messages that have arrived can
    /// still be read.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(&self) -> Result<()> {
        self.shared().with(|state| state.queue.disconnect("the program disconnected"))
    }

    /// Lets the requests of all clones finish, disconnects, and waits until the peer has answered. Dropping does not
    /// wait, so a peer may miss that end if a packet is lost.
    ///
    /// Fails with `ETIMEDOUT` after the [timeout](Self::set_timeout), or if the connection manager gives up. Fails at
    /// once if the connection has already found its peer unreachable.
    pub fn close(self) -> Result<()> {
        block_on(self.close_in(Mode::Blocking, &self.deadline()))
    }

    /// As [`close`](Self::close).
    #[cfg(feature = "tokio")]
    pub async fn close_async(self) -> Result<()> {
        self.close_in(Mode::Tokio, &self.deadline()).await
    }

    pub(super) async fn close_in(&self, mode: Mode, deadline: &Deadline) -> Result<()> {
        // A client can be told only once it has confirmed.
        let finished = self.until(mode, deadline, Interest::Progress, "let our requests finish", |state, _| {
            let State { queue, .. } = state;
            let is_idle = queue.link.state != link::State::Accepted && queue.sends.outcomes.are_settled();
            (is_idle || !queue.is_open()).then_some(Ok(()))
        });
        let finished = finished.await;
        finished.and(self.disconnect())?;
        let answered = |state: &mut State, _| {
            // A peer that has stopped answering would only keep us until the connection manager gives up.
            let unreachable = || state.queue.ending().err().filter(|error| error.kind() == ErrorKind::Unreachable);
            state.queue.link.ending().or_else(|| unreachable().map(Err))
        };
        self.until(mode, deadline, Interest::Progress, "disconnect", answered).await
    }

    async fn send_in(&self, data: &[u8], mode: Mode) -> Result<()> {
        let (len, limit) = (data.len(), self.handle.max_message);
        if len > limit {
            return Err(Error::invalid(format!("{len} bytes exceed the connection's max_message of {limit}")));
        }
        let key = self.shared().with(|state| {
            check_plain(state)?;
            let request = Request::send(state.queue.buffers.copy(data)?);
            state.queue.submit(if len <= self.handle.max_inline { request.inline() } else { request }, len)
        })?;
        match self.outcome(key, mode).await? {
            sent if sent.status() == WcStatus::Flushed => Err(self.shared().with(|state| state.queue.ended())),
            sent => sent.result(),
        }
    }

    async fn recv_in(&self, mode: Mode) -> Result<Option<Completion>> {
        let next = |state: &mut State, _| match check_plain(state).and_then(|()| state.queue.take_message()) {
            Ok(None) => state.queue.is_drained().then(|| state.queue.ending().map(|()| None)),
            message => Some(message),
        };
        self.until(mode, &self.deadline(), Interest::Message, "send a message", next).await
    }

    async fn execute_in(&self, request: Request<'_>, mode: Mode) -> Result<Completion> {
        self.outcome(self.start(request)?, mode).await
    }

    /// Queues a request, and returns the key of its outcome.
    #[inline(always)]
    fn start(&self, request: Request<'_>) -> Result<usize> {
        let len = request.local().admit(self.pd())?;
        self.shared().with(|state| {
            if state.protocol.is_some() && request.takes_receive() {
                check_plain(state)?;
            }
            state.queue.submit(request, len)
        })
    }

    /// Waits for a request, which is cancelled if the wait is.
    async fn outcome(&self, key: usize, mode: Mode) -> Result<Completion> {
        let mut claim = Claim { shared: self.shared(), key: Some(key), cancel: |state, key| state.queue.cancel(key) };
        let take =
            |state: &mut State, ticket| state.queue.sends.outcomes.take(key, ticket).inspect(|_| claim.key = None);
        self.until(mode, &self.deadline(), Interest::Outcome, TAKE_REQUEST, take).await
    }

    /// Waits until `ready`. The error for a timeout says that the peer did not do the `awaited` thing.
    pub(super) async fn until<T>(
        &self,
        mode: Mode,
        deadline: &Deadline,
        interest: Interest,
        awaited: &str,
        ready: impl FnMut(&mut State, Ticket) -> Option<Result<T>>,
    ) -> Result<T> {
        self.shared().until(mode, deadline, interest, ready).await?.unwrap_or_else(|| Err(self.timed_out(awaited)))
    }

    #[cold]
    fn timed_out(&self, awaited: &str) -> Error {
        let is_full = self.shared().with(|state| state.queue.inbox.cost() >= state.queue.max_unread);
        let hint = if is_full { "; it may be waiting for us to read, as max_unread is reached" } else { "" };
        Error::new(Errno::ETIMEDOUT, format!("{} did not {awaited} in time{hint}", self.peer_addr()))
    }

    #[inline]
    pub(super) fn shared(&self) -> &Shared {
        &self.handle.shared
    }

    pub(super) fn deadline(&self) -> Deadline {
        Deadline::after(self.pd().device().as_raw(), self.timeout)
    }
}

const TAKE_REQUEST: &str = "take the request";

/// The key of an outcome that has not been taken yet. Dropping it runs `cancel`.
pub(super) struct Claim<'a> {
    pub(super) shared: &'a Shared,
    pub(super) key: Option<usize>,
    pub(super) cancel: fn(&mut State, usize),
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            self.shared.with(|state| (self.cancel)(state, key));
        }
    }
}

pub(super) fn check_plain(state: &State) -> Result<()> {
    match state.protocol {
        Some(_) => Err(Error::invalid("a Session or a Stream has taken over this connection's messages")),
        None => Ok(()),
    }
}
