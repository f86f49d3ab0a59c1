//! The side that asks for a connection.

use std::net::{SocketAddr, ToSocketAddrs};

use super::connection::Parts;
use super::id::Id;
use super::link::State;
use super::{check_device, check_private_data, resolve};
use crate::raw::cm::{CmEvent, CmEventKind, CmRoute, ConnParam, PortSpace};
use crate::waiting::{Deadline, Mode, block_on};
use crate::{Connection, ConnectionOptions, Destination, Device, Errno, Error, Link, QpOptions, RcQp, Rejection};
use crate::{QpState, Result, UdQp};

/// Connects to a [`Listener`](crate::Listener), or to any program that uses librdmacm, with default
/// [options](ConnectionOptions). The peer's addresses are tried in turn.
///
/// ```
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/server.rs"))(|address, pd, timeout| {
/// let mut connection = ferroce::connect(address)?; // such as "10.0.0.2:7471"
/// connection.send(b"ping")?;
/// let reply = connection.recv()?.expect("the server echoes before it disconnects");
/// assert_eq!(reply.data(), b"ping");
/// # Ok(()) }).unwrap();
/// ```
pub fn connect(address: impl ToSocketAddrs) -> Result<Connection> {
    ConnectionOptions::new().connect(address)
}

/// As [`connect`]. Dropping the future withdraws the request. The runtime needs its I/O and time drivers.
///
/// ```
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/server.rs"))(|address, pd, timeout| {
/// # tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
/// let connection = ferroce::connect_async(address).await?;
/// assert_eq!(connection.peer_addr(), address);
/// # Ok(()) }) }).unwrap();
/// ```
#[cfg(feature = "tokio")]
pub async fn connect_async(address: impl tokio::net::ToSocketAddrs) -> Result<Connection> {
    ConnectionOptions::new().connect_async(address).await
}

/// Evaluates `$attempt` for each `$peer` until one succeeds. A refusal by the peer's program is final, and so is a
/// failure that leaves `$qp` unfit for another try.
macro_rules! first_success {
    ($peer:ident in $addresses:expr $(, with $qp:ident)? => $attempt:expr) => {{
        let mut addresses = $addresses.into_iter();
        let mut failure: Option<Error> = None;
        loop {
            let Some($peer) = addresses.next() else { break Err(failure.expect("a name has at least one address")) };
            let result = $attempt;
            $(if !$qp.state().is_ok_and(|state| state == QpState::Init) {
                break result;
            })?
            match result {
                Err(error) if error.rejection().is_none_or(|it| it.reason != Rejection::BY_PROGRAM) => {
                    // That a host was reached says more than that another address of it was not.
                    failure = failure.filter(|earlier| earlier.rejection().is_some()).or(Some(error));
                }
                result => break result,
            }
        }
    }};
}

impl ConnectionOptions {
    /// As [`connect`], with these options. A refusal is an error with a [`rejection`](Error::rejection).
    ///
    /// ```
    /// use ferroce::ConnectionOptions;
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/server.rs"))(|address, pd, timeout| {
    /// let connection = ConnectionOptions::new().private_data(b"hello").connect(address)?;
    /// assert!(connection.private_data().starts_with(b"welcome"));
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn connect(&self, address: impl ToSocketAddrs) -> Result<Connection> {
        first_success!(peer in resolve(address)? => block_on(self.connect_to(peer, Mode::Blocking)))
    }

    /// As [`connect_async`], with these options.
    ///
    /// ```
    /// use ferroce::ConnectionOptions;
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/server.rs"))(|address, pd, timeout| {
    /// # tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
    /// let connection = ConnectionOptions::new().private_data(b"hello").connect_async(address).await?;
    /// assert!(connection.private_data().starts_with(b"welcome"));
    /// # Ok(()) }) }).unwrap();
    /// ```
    #[cfg(feature = "tokio")]
    pub async fn connect_async(&self, address: impl tokio::net::ToSocketAddrs) -> Result<Connection> {
        let addresses = super::addresses(tokio::net::lookup_host(address).await)?;
        first_success!(peer in addresses => self.connect_to(peer, Mode::Tokio).await)
    }

    /// Connects a QP of the program's own, which may have receives posted already. A failure after the server's reply
    /// may leave the QP connected to nobody: no further address is tried then, and the QP must be reset.
    ///
    /// The QP's [`rnr_retry`](QpOptions::rnr_retry) goes to the server's QP, and it gets the server's in turn. Both get
    /// its [`retry_count`](QpOptions::retry_count).
    ///
    /// ```
    /// use ferroce::{ConnectionOptions, QpOptions};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/server.rs"))(|address, pd, timeout| {
    /// let (sends, mut receives) = (pd.device().create_cq(128)?, pd.device().create_cq(128)?);
    /// let mut qp = pd.rc_qp(&sends, &QpOptions::new().recv_cq(&receives))?;
    /// qp.recv(pd.alloc(4096)?, 1)?;
    /// let link = ConnectionOptions::new().connect_qp(&mut qp, address)?; // keep it: dropping it disconnects
    /// qp.send(pd.alloc_from(b"echo")?, 2)?;
    /// assert_eq!(receives.wait(timeout)?.data(), b"echo");
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn connect_qp(&self, qp: &mut RcQp, address: impl ToSocketAddrs) -> Result<Link> {
        first_success!(peer in resolve(address)?, with qp => block_on(self.link_to(qp, peer, Mode::Blocking)))
    }

    /// As [`connect_qp`](Self::connect_qp). Dropping the future withdraws the request, and leaves the QP unconnected.
    ///
    /// ```
    /// use ferroce::{ConnectionOptions, QpOptions, QpState};
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/server.rs"))(|address, pd, timeout| {
    /// # tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
    /// let cq = pd.device().create_cq(256)?;
    /// let mut qp = pd.rc_qp(&cq, &QpOptions::new())?;
    /// let link = ConnectionOptions::new().connect_qp_async(&mut qp, address).await?;
    /// assert_eq!((link.peer_addr(), qp.state()?), (address, QpState::Rts));
    /// # Ok(()) }) }).unwrap();
    /// ```
    #[cfg(feature = "tokio")]
    pub async fn connect_qp_async(&self, qp: &mut RcQp, address: impl tokio::net::ToSocketAddrs) -> Result<Link> {
        let addresses = super::addresses(tokio::net::lookup_host(address).await)?;
        first_success!(peer in addresses, with qp => self.link_to(qp, peer, Mode::Tokio).await)
    }

    /// Asks a [datagram listener](Self::listen_datagram) for its QP. Returns the way there and its private data.
    ///
    /// ```
    /// use std::thread;
    /// use ferroce::ConnectionOptions;
    ///
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/ud.rs"))(|pd, qp, cq, peer, peer_cq, timeout| {
    /// let mut listener = ConnectionOptions::new().listen_datagram("127.0.0.1:7471")?;
    /// let (destination, private_data) = thread::scope(|scope| {
    ///     scope.spawn(|| listener.request(timeout)?.accept_datagram(&peer, b"welcome"));
    ///     ConnectionOptions::new().look_up(&qp, "127.0.0.1:7471")
    /// })?;
    /// assert_eq!(destination.qp_num, peer.qp_num());
    /// assert!(private_data.starts_with(b"welcome"));
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn look_up(&self, qp: &UdQp, address: impl ToSocketAddrs) -> Result<(Destination, Vec<u8>)> {
        check_private_data(&self.private_data, 180)?;
        first_success!(peer in resolve(address)? => block_on(self.look_up_at(qp, peer)))
    }

    async fn connect_to(&self, peer: SocketAddr, mode: Mode) -> Result<Connection> {
        check_private_data(&self.private_data, 56)?;
        let device = self.device()?;
        let (attempt, route) = self.route_to(&device, PortSpace::Tcp, &self.qp, peer, mode).await?;
        let mut parts = Parts::new(&self.domain(&device, &route)?, self, &route)?;
        let link = attempt.connect(&mut parts.qp, &self.private_data, &route).await?;
        Ok(Connection::new(parts, link))
    }

    async fn link_to(&self, qp: &mut RcQp, peer: SocketAddr, mode: Mode) -> Result<Link> {
        check_private_data(&self.private_data, 56)?;
        let (attempt, route) = self.route_to(qp.pd().device(), PortSpace::Tcp, qp.options(), peer, mode).await?;
        check_device(qp.pd().device(), &route)?;
        attempt.connect(qp, &self.private_data, &route).await
    }

    async fn look_up_at(&self, qp: &UdQp, peer: SocketAddr) -> Result<(Destination, Vec<u8>)> {
        let (attempt, route) = self.route_to(qp.pd().device(), PortSpace::Udp, &self.qp, peer, Mode::Blocking).await?;
        check_device(qp.pd().device(), &route)?;
        let mut request = ConnParam::default();
        (request.private_data, request.qp_num) = (self.private_data.clone(), qp.qp_num());
        attempt.id.cm().connect(attempt.id.handle, &request)?;
        let reply = attempt.expect(CmEventKind::Established).await?;
        let service = reply.ud.ok_or_else(|| Error::new(Errno::EIO, format!("{peer} answered with no QP")))?;
        Ok((qp.open(service.av, service.qp_num, service.qkey)?, reply.conn.private_data))
    }

    async fn route_to(
        &self,
        device: &Device,
        space: PortSpace,
        options: &QpOptions,
        peer: SocketAddr,
        mode: Mode,
    ) -> Result<(Attempt, CmRoute)> {
        let deadline = Deadline::after(device.as_raw(), Some(self.timeout));
        let attempt = Attempt { id: Id::new(device, space, options)?, space, peer, mode, deadline };
        let (cm, id) = (attempt.id.cm(), attempt.id.handle);
        let local = self.local_addr.or(options.address.map(|address| SocketAddr::new(address, 0)));
        cm.resolve_addr(id, local, peer, self.timeout)?;
        attempt.expect(CmEventKind::AddrResolved).await?;
        cm.resolve_route(id, self.timeout)?;
        attempt.expect(CmEventKind::RouteResolved).await?;
        let route = attempt.id.route()?;
        Ok((attempt, route))
    }
}

/// One try at one address.
struct Attempt {
    id: Id,
    space: PortSpace,
    peer: SocketAddr,
    mode: Mode,
    deadline: Deadline,
}

impl Attempt {
    async fn connect(self, qp: &mut RcQp, private_data: &[u8], route: &CmRoute) -> Result<Link> {
        let offer = qp.offer(private_data, None)?;
        self.id.cm().connect(self.id.handle, &offer)?;
        let reply = self.expect(CmEventKind::ConnectResponse).await?;
        qp.take_ece(&reply.conn)?;
        self.establish(qp, &offer).map_err(|error| self.ending().unwrap_or(error))?;
        Link::new(self.id, State::Established, route, reply.conn.private_data)
    }

    fn establish(&self, qp: &mut RcQp, offer: &ConnParam) -> Result<()> {
        qp.follow(offer, self.id.transitions()?)?;
        Ok(self.id.cm().establish(self.id.handle)?)
    }

    /// What has ended the handshake, if anything has. The manager's calls say only that they come too late.
    fn ending(&self) -> Option<Error> {
        let mut events = std::iter::from_fn(|| self.id.try_event().ok()?);
        events.find(|event| event.kind != CmEventKind::AddrChange).map(|event| self.failure(event))
    }

    async fn expect(&self, kind: CmEventKind) -> Result<CmEvent> {
        loop {
            match self.id.event(self.mode, &self.deadline).await? {
                Some(event) if event.kind == kind => return Ok(event),
                Some(event) if event.kind == CmEventKind::AddrChange => {}
                Some(event) => return Err(self.failure(event)),
                None => return Err(self.error(Errno::ETIMEDOUT, "no answer came in time")),
            }
        }
    }

    fn error(&self, errno: Errno, why: &str) -> Error {
        Error::new(errno, format!("cannot connect to {}: {why}", self.peer))
    }

    fn failure(&self, event: CmEvent) -> Error {
        let errno = |otherwise| if event.status < 0 { Errno(event.status.saturating_neg()) } else { otherwise };
        let hint = match self.id.device().kind() {
            crate::DeviceKind::Soft => "; the soft device reaches other hosts only with FERROCE_NET set",
            _ => "; the interface that leads there must belong to an RDMA device",
        };
        let reason = match (event.kind, event.status) {
            (CmEventKind::Rejected, reason) => reason as u16,
            // A datagram service has its own codes: 1 is no such service.
            (CmEventKind::Unreachable, 1) if self.space == PortSpace::Udp => Rejection::NO_LISTENER,
            (CmEventKind::Unreachable, 2..) if self.space == PortSpace::Udp => Rejection::BY_PROGRAM,
            (CmEventKind::AddrError | CmEventKind::RouteError, _) => {
                return self.error(errno(Errno::EHOSTUNREACH), &format!("there is no route{hint}"));
            }
            (CmEventKind::Unreachable, _) => {
                return self
                    .error(errno(Errno::ETIMEDOUT), "no RDMA device answers there, or UDP port 4791 is blocked");
            }
            (kind, _) => return self.error(errno(Errno::ECONNRESET), &format!("the handshake ended with {kind}")),
        };
        let why = match reason {
            Rejection::NO_LISTENER => "nothing listens on that port",
            Rejection::BY_PROGRAM => "its program refused",
            3 => "it is out of resources",
            4 => "it gave up waiting",
            10 => "it still has a connection with this QP",
            12 => "it does not have the GID that we asked for",
            26 => "it cannot use our path MTU",
            _ => "its connection manager refused",
        };
        let rejection = Rejection { reason, private_data: event.conn.private_data };
        Error::rejected(rejection, format!("cannot connect to {}: {why} (reject reason {reason})", self.peer))
    }
}
