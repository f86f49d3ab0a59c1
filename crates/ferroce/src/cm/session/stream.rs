//! A connection as a stream of bytes.

use std::io::{self, IoSlice};

use super::endpoint::{self, TAKE_ALL, layers, sending};
use super::header::HEADER_LEN;
use crate::cm::queue::Interest;
use crate::cm::state::State;
use crate::waiting::{Mode, Ticket, block_on};
use crate::{Buf, Connection, Result};

/// A stream of bytes over a [`Connection`], for code that expects a TCP stream. Both ends need one.
///
/// It has `Read` and `Write`, also by reference, so that one thread can read while another writes. With the `tokio`
/// feature it has `AsyncRead` and `AsyncWrite`, which `tokio::io::split` takes apart. Blocking calls obey the
/// connection's [timeout](Connection::set_timeout).
///
/// A write is sent at once if the peer has room, and a flush waits until the peer's device has everything. A read
/// returns 0 once the peer has shut down, closed or dropped its stream; any other end of the connection is an error.
/// Probes and dropping work as for a [`Session`](crate::Session).
///
/// ```
/// use std::io::{self, Write};
/// use ferroce::{ConnectionOptions, Device, Stream};
///
/// let pd = Device::builder().device("soft").free_port().open()?.alloc_pd()?;
/// let options = ConnectionOptions::new().pd(&pd);
/// let mut listener = options.listen("127.0.0.1:0")?;
/// let address = listener.local_addr();
/// std::thread::spawn(move || {
///     let stream = Stream::new(listener.accept()?)?;
///     io::copy(&mut &stream, &mut &stream)
/// });
///
/// let mut stream = Stream::new(options.connect(address)?)?;
/// write!(stream, "{} bytes", 1 << 20)?;
/// stream.finish()?;
/// assert_eq!(io::read_to_string(stream)?, "1048576 bytes");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[doc(alias("rsocket", "TcpStream"))]
pub struct Stream {
    connection: Connection,
    unread: std::sync::Mutex<Unread>,
    /// The places of the async reader and writer among the connection's waiters.
    reader: Ticket,
    writer: Ticket,
}

/// The message that is being read, and how far that has come.
type Unread = Option<(Buf, usize)>;

crate::debug_as!(Stream, |stream| { connection: stream.connection });

impl Stream {
    /// Takes over the messages of a connection, of which none may be unread or on its way. It does not wait for the
    /// peer. Bytes go in messages of 32 KiB, or of [`max_message`](crate::ConnectionOptions::max_message) if that is
    /// more.
    pub fn new(connection: Connection) -> Result<Self> {
        endpoint::take_over(&connection, true)?;
        Ok(Self { connection, unread: None.into(), reader: Ticket::default(), writer: Ticket::default() })
    }

    /// The connection, for its addresses and domain, and for READs, WRITEs and atomics.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// As [`Connection::set_timeout`], for the blocking calls.
    pub fn set_timeout(&mut self, timeout: impl Into<Option<std::time::Duration>>) {
        self.connection.set_timeout(timeout);
    }

    /// Flushes, and ends the writing half: the peer reads 0 after the last byte. `AsyncWrite` calls this a shutdown.
    #[doc(alias = "shutdown")]
    pub fn finish(&self) -> Result<()> {
        self.block(Interest::Progress, TAKE_ALL, endpoint::finished)
    }

    /// Finishes, and [closes](Connection::close) the connection.
    pub fn close(self) -> Result<()> {
        block_on(endpoint::close(&self.connection, Mode::Blocking))
    }

    /// As [`close`](Self::close).
    #[cfg(feature = "tokio")]
    pub async fn close_async(self) -> Result<()> {
        endpoint::close(&self.connection, Mode::Tokio).await
    }

    fn block<T>(
        &self,
        interest: Interest,
        awaited: &str,
        ready: impl FnMut(&mut State, Ticket) -> Option<Result<T>>,
    ) -> Result<T> {
        block_on(self.connection.until(Mode::Blocking, &self.connection.deadline(), interest, awaited, ready))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.connection.pd().context().in_owning_process() {
            self.connection.shared().leave(&mut self.reader, Interest::Message);
            self.connection.shared().leave(&mut self.writer, Interest::Progress);
            endpoint::finish_on_drop(&self.connection);
        }
    }
}

/// Gives `take` up to `room` bytes, once there are any or the stream has ended. Returns how many.
fn read(state: &mut State, unread: &mut Unread, room: usize, mut take: impl FnMut(&[u8])) -> Option<Result<usize>> {
    let (protocol, queue) = layers(state);
    let mut count = 0;
    while count < room {
        let (buf, at) = match unread {
            Some(unread) => unread,
            // An end or an error is for the next call to report.
            None if count > 0 && !protocol.has_unread() => break,
            None => match protocol.take(queue)? {
                Ok(Some(buf)) => unread.insert((buf, HEADER_LEN)),
                Err(error) if count == 0 => return Some(Err(error)),
                _ => break,
            },
        };
        let len = (buf.len() - *at).min(room - count);
        take(&buf[*at..][..len]);
        (*at, count) = (*at + len, count + len);
        unread.take_if(|(buf, at)| *at == buf.len());
    }
    Some(Ok(count))
}

fn write(state: &mut State, mode: Mode, pieces: &[IoSlice<'_>]) -> Option<Result<usize>> {
    sending(state, mode, |protocol, queue| protocol.write(queue, pieces))
}

impl io::Read for &Stream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let (room, mut at) = (into.len(), 0);
        Ok(self.block(Interest::Message, "send anything", |state, _| {
            read(state, &mut crate::lock(&self.unread), room, |bytes| {
                into[at..][..bytes.len()].copy_from_slice(bytes);
                at += bytes.len();
            })
        })?)
    }
}

impl io::Write for &Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, pieces: &[IoSlice<'_>]) -> io::Result<usize> {
        Ok(self.block(Interest::Progress, "make room", |state, _| write(state, Mode::Blocking, pieces))?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(self.block(Interest::Progress, TAKE_ALL, endpoint::flushed)?)
    }
}

impl io::Read for Stream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        (&*self).read(into)
    }
}

impl io::Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self).write(bytes)
    }

    fn write_vectored(&mut self, pieces: &[IoSlice<'_>]) -> io::Result<usize> {
        (&*self).write_vectored(pieces)
    }

    fn flush(&mut self) -> io::Result<()> {
        (&*self).flush()
    }
}

#[cfg(feature = "tokio")]
mod futures {
    use std::pin::Pin;
    use std::task::{Context, Poll};

    use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

    use super::*;
    use crate::waiting::cooperative;

    impl Stream {
        fn poll_writer<T>(
            self: Pin<&mut Self>,
            context: &mut Context<'_>,
            ready: impl FnMut(&mut State, Ticket) -> Option<Result<T>>,
        ) -> Poll<io::Result<T>> {
            let Self { connection, writer, .. } = self.get_mut();
            cooperative(context, |context| connection.shared().poll(context, writer, Interest::Progress, ready))
                .map_err(Into::into)
        }
    }

    impl AsyncRead for Stream {
        fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
            let Self { connection, unread, reader, .. } = self.get_mut();
            let unread = unread.get_mut().unwrap_or_else(std::sync::PoisonError::into_inner);
            let ready = |state: &mut State, _| read(state, unread, into.remaining(), |bytes| into.put_slice(bytes));
            let count =
                cooperative(context, |context| connection.shared().poll(context, reader, Interest::Message, ready));
            count.map_ok(drop).map_err(Into::into)
        }
    }

    impl AsyncWrite for Stream {
        fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
            self.poll_write_vectored(context, &[IoSlice::new(bytes)])
        }

        fn poll_write_vectored(
            self: Pin<&mut Self>,
            context: &mut Context<'_>,
            pieces: &[IoSlice<'_>],
        ) -> Poll<io::Result<usize>> {
            self.poll_writer(context, |state, _| write(state, Mode::Tokio, pieces))
        }

        fn is_write_vectored(&self) -> bool {
            true
        }

        fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
            self.poll_writer(context, endpoint::flushed)
        }

        fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
            self.poll_writer(context, endpoint::finished)
        }
    }
}
