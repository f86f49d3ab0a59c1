//! The side that asks for a connection.

use std::net::{SocketAddr, ToSocketAddrs};

use super::id::{Events, Id};
use super::link::State;
use super::queue::Parts;
use super::route::{check_device, reachable};
use super::{check_private_data, resolve};
use crate::raw::cm::{CmEvent, CmEventKind, CmRoute, ConnParam, PortSpace};
use crate::waiting::{Deadline, Mode, block_on};
use crate::{Connection, ConnectionOptions, Destination, Errno, Error, Link, QpOptions, RcQp, Rejection};
use crate::{QpState, Result, UdQp};

/// Connects to a [`Listener`](crate::Listener), or to any program that uses librdmacm, with default
/// [options](ConnectionOptions). The peer's addresses are tried in turn.
#[doc(alias = "rdma_connect")]
pub fn connect(address: impl ToSocketAddrs) -> Result<Connection> {
    ConnectionOptions::new().connect(address)
}

/// As [`connect`]. Dropping the future withdraws the request. The runtime needs its I/O and time drivers.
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
    pub fn connect(&self, address: impl ToSocketAddrs) -> Result<Connection> {
        first_success!(peer in resolve(address)? => block_on(self.connect_to(peer, Mode::Blocking)))
    }

    /// As [`connect_async`], with these options.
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
    pub fn connect_qp(&self, qp: &mut RcQp, address: impl ToSocketAddrs) -> Result<Link> {
        first_success!(peer in resolve(address)?, with qp => block_on(self.link_to(qp, peer, Mode::Blocking)))
    }

    /// As [`connect_qp`](Self::connect_qp). Dropping the future withdraws the request, and leaves the QP unconnected.
    #[cfg(feature = "tokio")]
    pub async fn connect_qp_async(&self, qp: &mut RcQp, address: impl tokio::net::ToSocketAddrs) -> Result<Link> {
        let addresses = super::addresses(tokio::net::lookup_host(address).await)?;
        first_success!(peer in addresses, with qp => self.link_to(qp, peer, Mode::Tokio).await)
    }

    /// Asks a [datagram listener](Self::listen_datagram) for its QP. Returns the way there and its private data.
    pub fn look_up(&self, qp: &UdQp, address: impl ToSocketAddrs) -> Result<(Destination, Vec<u8>)> {
        check_private_data(&self.private_data, 180)?;
        first_success!(peer in resolve(address)? => block_on(self.look_up_at(qp, peer)))
    }

    async fn connect_to(&self, peer: SocketAddr, mode: Mode) -> Result<Connection> {
        check_private_data(&self.private_data, 56)?;
        let device = self.device()?;
        let (attempt, route) = self.route_to(Events::shared(&device)?, PortSpace::Tcp, &self.qp, peer, mode).await?;
        let mut parts = Parts::new(&self.domain(&device, &route)?, self, &route)?;
        let link = attempt.connect(&mut parts.qp, &self.private_data, &route).await?;
        Ok(Connection::new(parts, link, self))
    }

    async fn link_to(&self, qp: &mut RcQp, peer: SocketAddr, mode: Mode) -> Result<Link> {
        check_private_data(&self.private_data, 56)?;
        let events = Events::own(qp.pd().device())?;
        let (attempt, route) = self.route_to(events, PortSpace::Tcp, qp.options(), peer, mode).await?;
        check_device(qp.pd().device(), &route)?;
        attempt.connect(qp, &self.private_data, &route).await
    }

    async fn look_up_at(&self, qp: &UdQp, peer: SocketAddr) -> Result<(Destination, Vec<u8>)> {
        let events = Events::own(qp.pd().device())?;
        let (mut attempt, route) = self.route_to(events, PortSpace::Udp, &self.qp, peer, Mode::Blocking).await?;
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
        events: Events,
        space: PortSpace,
        options: &QpOptions,
        peer: SocketAddr,
        mode: Mode,
    ) -> Result<(Attempt, CmRoute)> {
        let id = Id::new(events, space, options)?;
        let local = self.local_addr.or(options.address.map(|address| SocketAddr::new(address, 0)));
        let local = local.map(|local| reachable(id.device(), local)).transpose()?;
        id.cm().resolve_addr(id.handle, local, reachable(id.device(), peer)?, self.timeout)?;
        let mut attempt = Attempt { deadline: id.deadline(Some(self.timeout)), id, space, peer, mode };
        attempt.expect(CmEventKind::AddrResolved).await?;
        attempt.id.cm().resolve_route(attempt.id.handle, self.timeout)?;
        attempt.expect(CmEventKind::RouteResolved).await?;
        let mut route = attempt.id.route()?;
        if peer.ip().is_loopback() {
            route.peer = Some(peer);
        }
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
    async fn connect(mut self, qp: &mut RcQp, private_data: &[u8], route: &CmRoute) -> Result<Link> {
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
        self.id.events_so_far().find(|event| event.kind != CmEventKind::AddrChange).map(|event| self.failure(event))
    }

    async fn expect(&mut self, kind: CmEventKind) -> Result<CmEvent> {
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
            (CmEventKind::DeviceRemoval, _) => return crate::raw::Error::device_lost().into(),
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
