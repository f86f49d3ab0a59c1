//! The side that waits for connections.

use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::RawFd;
use std::time::Duration;

use super::id::{Events, Id};
use super::link::{State, ends};
use super::queue::Parts;
use super::route::check_device;
use super::{check_private_data, resolve};
use crate::raw::cm::{CmEventKind, CmRoute, ConnParam, PortSpace};
use crate::waiting::{Deadline, Mode, block_on, mio_source};
use crate::{Connection, ConnectionOptions, Errno, Error, ErrorKind, Link, Pd, RcQp, Result, UdQp};

const WITHDRAWN: Errno = Errno::ECONNRESET;

/// Waits for connections on an IP address and port. RDMA has its own ports, apart from TCP's and UDP's.
///
/// ```
/// use ferroce::{ConnectionOptions, Device, Rejection};
///
/// let pd = Device::builder().device("soft").free_port().open()?.alloc_pd()?;
/// let options = ConnectionOptions::new().pd(&pd); // `Listener::bind` and `connect` use the default device
/// let mut listener = options.listen("127.0.0.1:0")?;
/// let address = listener.local_addr();
/// std::thread::spawn(move || -> ferroce::Result<()> {
///     loop {
///         let incoming = listener.request(None)?;
///         if incoming.private_data().starts_with(b"v2") {
///             incoming.accept(&[])?.send(b"welcome")?;
///         } else {
///             incoming.reject(b"too old")?;
///         }
///     }
/// });
///
/// let refusal = options.connect(address).unwrap_err();
/// assert_eq!(refusal.rejection().map(|rejection| rejection.reason), Some(Rejection::BY_PROGRAM));
/// let connection = options.private_data(b"v2").connect(address)?;
/// assert_eq!(connection.recv()?.expect("a message").data(), b"welcome");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Listener {
    id: Id,
    space: PortSpace,
    local: SocketAddr,
    options: ConnectionOptions,
    /// Whether the device of its address was reset or removed.
    is_lost: bool,
}

crate::debug_as!(Listener, |listener| { local: listener.local });

impl ConnectionOptions {
    /// As [`Listener::bind`], with these options. With a [`pd`](Self::pd), requests that arrive through another
    /// device than that domain's are refused.
    pub fn listen(&self, address: impl ToSocketAddrs) -> Result<Listener> {
        check_private_data(&self.private_data, 196)?;
        self.listen_in(PortSpace::Tcp, address)
    }

    /// Listens for [look-ups](Self::look_up) of a datagram service. Answer each [`request`](Listener::request) with
    /// [`Incoming::accept_datagram`].
    pub fn listen_datagram(&self, address: impl ToSocketAddrs) -> Result<Listener> {
        self.listen_in(PortSpace::Udp, address)
    }

    fn listen_in(&self, space: PortSpace, address: impl ToSocketAddrs) -> Result<Listener> {
        let (addresses, device) = (resolve(address)?, self.device()?);
        let bind = |&address: &SocketAddr| {
            let id = Id::new(Events::own(&device)?, space, &self.qp)?;
            id.cm().bind(id.handle, address)?;
            let route = id.route()?;
            self.pd.iter().try_for_each(|pd| check_device(pd.device(), &route))?;
            id.cm().listen(id.handle, self.backlog)?;
            Ok(Listener { id, space, local: route.local.unwrap_or(address), options: self.clone(), is_lost: false })
        };
        addresses[1..].iter().fold(bind(&addresses[0]), |bound, address| bound.or_else(|_| bind(address)))
    }
}

impl Listener {
    /// Listens on the first of the addresses that can be bound, with default [options](ConnectionOptions).
    /// Port 0 picks a free one.
    #[doc(alias("rdma_bind_addr", "rdma_listen"))]
    pub fn bind(address: impl ToSocketAddrs) -> Result<Self> {
        ConnectionOptions::new().listen(address)
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// Waits for a client and accepts it. A client that gives up meanwhile yields a connection that has ended, or none.
    pub fn accept(&mut self) -> Result<Connection> {
        block_on(self.accept_in(Mode::Blocking))
    }

    /// As [`accept`](Self::accept). Dropping the future loses no client.
    #[cfg(feature = "tokio")]
    pub async fn accept_async(&mut self) -> Result<Connection> {
        self.accept_in(Mode::Tokio).await
    }

    /// Waits for a client, to look at before answering. Fails with `ETIMEDOUT`; `None` waits for ever.
    #[doc(alias = "rdma_get_request")]
    pub fn request(&mut self, timeout: impl Into<Option<Duration>>) -> Result<Incoming> {
        block_on(self.request_in(Mode::Blocking, &self.id.deadline(timeout.into())))
    }

    /// As [`request`](Self::request). Dropping the future loses no client.
    #[cfg(feature = "tokio")]
    pub async fn request_async(&mut self) -> Result<Incoming> {
        self.request_in(Mode::Tokio, &Deadline::Never).await
    }

    async fn accept_in(&mut self, mode: Mode) -> Result<Connection> {
        check_space(self.space, PortSpace::Tcp)?;
        loop {
            let incoming = self.request_in(mode, &Deadline::Never).await?;
            match incoming.accept(&self.options.private_data) {
                Err(error) if error.errno() == WITHDRAWN => {}
                connection => return connection,
            }
        }
    }

    async fn request_in(&mut self, mode: Mode, deadline: &Deadline) -> Result<Incoming> {
        while !self.is_lost {
            let Some(event) = self.id.event(mode, deadline).await? else {
                return Err(Error::new(Errno::ETIMEDOUT, "no client came in time"));
            };
            self.is_lost = event.kind == CmEventKind::DeviceRemoval;
            if event.kind != CmEventKind::ConnectRequest {
                continue;
            }
            let id = self.id.adopt(event.id)?;
            let route = id.route()?;
            let (local, peer) = ends(&route)?;
            // Linux takes a loopback address for a wildcard, and would let other hosts in. Dropping `id` refuses them.
            if self.local.ip().to_canonical().is_loopback() && !peer.ip().is_loopback() && peer.ip() != local.ip() {
                continue;
            }
            let pd = match self.options.domain(id.device(), &route) {
                // It came through a device that the program does not use.
                Err(error) if error.errno() == Errno::ENODEV && error.kind() != ErrorKind::DeviceLost => continue,
                pd => pd?,
            };
            let (space, options) = (self.space, self.options.clone());
            return Ok(Incoming { peer, id, space, route, request: event.conn, pd, options });
        }
        Err(crate::raw::Error::device_lost().into())
    }

    fn fd(&self) -> Result<RawFd> {
        self.id.fd()
    }
}

mio_source! {
    /// Readable when clients wait: call [`Listener::request`] with a zero timeout until it fails with `ETIMEDOUT`.
    Listener
}

fn check_space(space: PortSpace, needed: PortSpace) -> Result<()> {
    match space {
        _ if space == needed => Ok(()),
        PortSpace::Udp => Err(Error::invalid("a datagram listener's requests are answered with accept_datagram")),
        _ => Err(Error::invalid("only a listener from listen_datagram can answer with a datagram QP")),
    }
}

/// A client that waits for an answer. No answer blocks, and dropping it is a refusal.
pub struct Incoming {
    id: Id,
    space: PortSpace,
    route: CmRoute,
    peer: SocketAddr,
    request: ConnParam,
    pd: Pd,
    options: ConnectionOptions,
}

crate::debug_as!(Incoming, |incoming| { peer: incoming.peer });

impl Incoming {
    /// The client's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// What the client's program sent, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.request.private_data
    }

    /// The domain that [`accept`](Self::accept) will use, in which to expose memory for the client beforehand.
    pub fn pd(&self) -> &Pd {
        &self.pd
    }

    /// Accepts, with up to 196 bytes for the client's program. Fails with `ECONNRESET` if the client has given up.
    #[doc(alias = "rdma_accept")]
    pub fn accept(mut self, private_data: &[u8]) -> Result<Connection> {
        let (mut parts, options) = (Parts::new(&self.pd, &self.options, &self.route)?, self.options.clone());
        self.id.share()?;
        let link = self.accept_qp(&mut parts.qp, private_data)?;
        Ok(Connection::new(parts, link, &options))
    }

    /// As [`accept`](Self::accept), with a QP of the program's own, which may have receives posted already.
    ///
    /// The QP's [`rnr_retry`](crate::QpOptions::rnr_retry) goes to the client's QP, and it gets the client's in turn.
    /// Its [`retry_count`](crate::QpOptions::retry_count) is ignored: both get the client's.
    pub fn accept_qp(self, qp: &mut RcQp, private_data: &[u8]) -> Result<Link> {
        check_space(self.space, PortSpace::Tcp)?;
        check_private_data(private_data, 196)?;
        check_device(qp.pd().device(), &self.route)?;
        let offer = qp.offer(private_data, Some(&self.request))?;
        // All else has been checked, so the manager's EINVAL means that the request is no longer waiting.
        let withdrawn = |error: Error| match error.errno() {
            Errno::EINVAL => Error::new(WITHDRAWN, format!("{} withdrew its request: {}", self.peer, error.reason())),
            _ => error,
        };
        qp.follow(&offer, self.id.transitions().map_err(withdrawn)?)?;
        self.id.cm().accept(self.id.handle, &offer).map_err(|error| withdrawn(error.into()))?;
        Link::new(self.id, State::Accepted, &self.route, self.request.private_data)
    }

    /// Answers a look-up with `qp` and up to 136 bytes. The QP must have the default Q_Key.
    pub fn accept_datagram(self, qp: &UdQp, private_data: &[u8]) -> Result<()> {
        check_space(self.space, PortSpace::Udp)?;
        check_private_data(private_data, 136)?;
        check_device(qp.pd().device(), &self.route)?;
        if qp.endpoint().qkey != crate::QpOptions::new().qkey {
            return Err(Error::invalid("the connection manager announces only the default Q_Key, 0x01234567"));
        }
        let mut reply = ConnParam::default();
        (reply.private_data, reply.qp_num) = (private_data.to_vec(), qp.qp_num());
        Ok(self.id.cm().accept(self.id.handle, &reply)?)
    }

    /// Refuses, with up to 148 bytes (136 for a look-up) that the client finds in its [`Rejection`](crate::Rejection).
    #[doc(alias = "rdma_reject")]
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        check_private_data(private_data, if self.space == PortSpace::Udp { 136 } else { 148 })?;
        Ok(self.id.cm().reject(self.id.handle, private_data)?)
    }
}
