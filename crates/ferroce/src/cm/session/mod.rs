//! Flow control on top of a connection: sessions of messages and calls, and byte streams.

mod credits;
mod endpoint;
mod header;
mod message;
mod protocol;
mod stream;

use std::sync::Arc;

use endpoint::{TAKE_ALL, layers, sending};
pub use message::Message;
pub(super) use protocol::Protocol;
pub use stream::Stream;

use super::connection::Claim;
use super::queue::Interest;
use super::state::State;
use crate::waiting::{Mode, block_on};
use crate::{Connection, Exposed, Result};

/// Messages and calls over a [`Connection`], with flow control by credits. Both ends need one.
///
/// A sender waits in the library until the peer has room, so the network carries no retries for a slow reader. A call
/// is a message that gets one reply, and any number may be open at once, in either direction. Replies never wait behind
/// unread messages. A call can lend the peer memory for one-sided transfers, and can be cancelled at any moment.
///
/// Clones are the same session. The peer is [probed](crate::ConnectionOptions::peer_timeout) when it is silent, by
/// default so that its death is noticed within 10 s. When the last clone is dropped, what is queued is still sent, for
/// up to the [`linger`](crate::ConnectionOptions::linger) time: the drop waits for that if the latest send was a
/// blocking one, and otherwise leaves it to the background.
///
/// ```
/// use ferroce::{ConnectionOptions, Device, Request, Session};
///
/// let pd = Device::builder().device("soft").free_port().open()?.alloc_pd()?;
/// let options = ConnectionOptions::new().pd(&pd);
/// let mut listener = options.listen("127.0.0.1:0")?;
/// let address = listener.local_addr();
/// let server = std::thread::spawn(move || {
///     let session = Session::new(listener.accept()?)?;
///     let connection = session.connection();
///     while let Some(call) = session.recv()? {
///         let Some(remote) = call.remote() else { continue };
///         let text = connection.execute(Request::read(connection.pd().alloc(remote.len)?, remote))?.into_buf()?;
///         let count = text.iter().filter(|byte| call.contains(byte)).count();
///         call.reply(count.to_string().as_bytes())?;
///     }
///     ferroce::Result::<()>::Ok(())
/// });
///
/// let session = Session::new(options.connect(address)?)?;
/// let text = pd.expose_shared("a long text ".repeat(100_000))?;
/// assert_eq!(session.call_with(b"aeiou", &text)?.data(), b"300000");
/// session.close()?;
/// server.join().unwrap()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[doc(alias("rpc", "credits"))]
pub struct Session(Arc<Handle>);

struct Handle(Connection);

impl Drop for Handle {
    fn drop(&mut self) {
        endpoint::finish_on_drop(&self.0);
    }
}

crate::debug_as!(Session, |session| { connection: session.connection() });

impl Session {
    /// Takes over the messages of a connection, of which none may be unread or on its way. It does not wait for the
    /// peer. The connection's [timeout](Connection::set_timeout) becomes the session's.
    ///
    /// A message holds up to 16 bytes less than the smaller [`max_message`](crate::ConnectionOptions::max_message) of
    /// the two ends, and a call that lends memory 40 less.
    pub fn new(connection: Connection) -> Result<Self> {
        endpoint::take_over(&connection, false).map(|()| Self(Arc::new(Handle(connection))))
    }

    /// The connection, for its addresses and domain, and for READs, WRITEs and atomics.
    pub fn connection(&self) -> &Connection {
        &self.0.0
    }

    /// Queues a copy of `data` as one message, and waits only if the peer has no room for those before it.
    pub fn send(&self, data: &[u8]) -> Result<()> {
        block_on(self.send_in(data, Mode::Blocking))
    }

    /// The next message or call, or `None` once the peer has closed or dropped its session and all has been read.
    /// Any other end of the connection is an error.
    pub fn recv(&self) -> Result<Option<Message>> {
        block_on(self.recv_in(Mode::Blocking))
    }

    /// Sends `data`, and waits for the peer's [reply](Message::reply). Fails with `ECANCELED` if the peer drops the
    /// call without one.
    pub fn call(&self, data: &[u8]) -> Result<Message> {
        block_on(self.call_in(data, None, Mode::Blocking))
    }

    /// As [`call`](Self::call), and lends the peer `memory`, which it finds in [`Message::remote`].
    ///
    /// The memory stays registered until the peer answers or the connection ends, even if the call times out and the
    /// program drops it. It is [registered](Exposed::register_in) on this session's device if need be.
    pub fn call_with(&self, data: &[u8], memory: &Exposed) -> Result<Message> {
        block_on(self.call_in(data, Some(memory), Mode::Blocking))
    }

    /// Waits until the peer's device has all that was sent.
    pub fn flush(&self) -> Result<()> {
        block_on(self.flush_in(Mode::Blocking))
    }

    /// Sends what is queued, waits for the replies to the calls of all clones, and [closes](Connection::close) the
    /// connection. Calls of the peer's that have no reply by then fail.
    pub fn close(self) -> Result<()> {
        block_on(endpoint::close(self.connection(), Mode::Blocking))
    }

    /// As [`send`](Self::send). If the future is dropped, the message is not sent.
    #[cfg(feature = "tokio")]
    pub async fn send_async(&self, data: &[u8]) -> Result<()> {
        self.send_in(data, Mode::Tokio).await
    }

    /// As [`recv`](Self::recv). If the future is dropped, the message stays for the next call.
    #[cfg(feature = "tokio")]
    pub async fn recv_async(&self) -> Result<Option<Message>> {
        self.recv_in(Mode::Tokio).await
    }

    /// As [`call`](Self::call). If the future is dropped, the peer may still get the call, and its reply is discarded.
    #[cfg(feature = "tokio")]
    pub async fn call_async(&self, data: &[u8]) -> Result<Message> {
        self.call_in(data, None, Mode::Tokio).await
    }

    /// As [`call_with`](Self::call_with). Dropping the future, and the memory with it, harms nothing.
    #[cfg(feature = "tokio")]
    pub async fn call_with_async(&self, data: &[u8], memory: &Exposed) -> Result<Message> {
        self.call_in(data, Some(memory), Mode::Tokio).await
    }

    /// As [`flush`](Self::flush).
    #[cfg(feature = "tokio")]
    pub async fn flush_async(&self) -> Result<()> {
        self.flush_in(Mode::Tokio).await
    }

    /// As [`close`](Self::close).
    #[cfg(feature = "tokio")]
    pub async fn close_async(self) -> Result<()> {
        endpoint::close(self.connection(), Mode::Tokio).await
    }

    async fn send_in(&self, data: &[u8], mode: Mode) -> Result<()> {
        let send = |state: &mut State, _| sending(state, mode, |protocol, queue| protocol.send(queue, data));
        self.connection().until(mode, &self.connection().deadline(), Interest::Progress, "make room", send).await
    }

    async fn recv_in(&self, mode: Mode) -> Result<Option<Message>> {
        let take = |state: &mut State, _| {
            let (protocol, queue) = layers(state);
            // A server that only replies blocks or not as it receives.
            protocol.blocks = mode == Mode::Blocking;
            protocol.take(queue)
        };
        let connection = self.connection();
        let message = connection.until(mode, &connection.deadline(), Interest::Message, "send a message", take).await?;
        Ok(message.map(|buf| Message::new(buf, self)))
    }

    async fn call_in(&self, data: &[u8], memory: Option<&Exposed>, mode: Mode) -> Result<Message> {
        let (connection, deadline) = (self.connection(), self.connection().deadline());
        let lent = memory.map(|memory| Ok::<_, crate::Error>((memory.span(..)?, memory.register_in(connection.pd())?)));
        let lent = lent.transpose()?;
        let start =
            |state: &mut State, _| sending(state, mode, |protocol, queue| protocol.call(queue, data, lent.as_ref()));
        let call = connection.until(mode, &deadline, Interest::Progress, "start its session", start).await?;
        let cancel = |state: &mut State, call| {
            let (protocol, queue) = layers(state);
            protocol.cancel(queue, call);
        };
        let mut claim = Claim { shared: connection.shared(), key: Some(call), cancel };
        let take = |state: &mut State, ticket| layers(state).0.calls.take(call, ticket).inspect(|_| claim.key = None);
        Ok(Message::new(connection.until(mode, &deadline, Interest::Outcome, "reply", take).await?, self))
    }

    async fn flush_in(&self, mode: Mode) -> Result<()> {
        let connection = self.connection();
        connection.until(mode, &connection.deadline(), Interest::Progress, TAKE_ALL, endpoint::flushed).await
    }
}
