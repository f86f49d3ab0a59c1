//! Why connections were not made, for the manager's caller to tell the user. Nothing here changes a connection.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use ferroce_provider::cm::{CmId, PortSpace};
use ferroce_wire::cm::Reason;

use super::connection::{Connection, State};
use super::{Context, Endpoint, Manager};

/// A connection that was not made, or was cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Setback {
    /// What the client has asked for.
    pub server: SocketAddr,
    /// The port space of that.
    pub space: PortSpace,
    /// Where the client is.
    pub client: IpAddr,
    /// Whether this is the server's end.
    pub is_server: bool,
    /// What has happened.
    pub kind: SetbackKind,
}

/// What a [`Setback`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetbackKind {
    /// The peer has refused.
    Rejected(Reason),
    /// This manager has, or with [`Reason::CONSUMER`] its program.
    Refused(Reason),
    /// The program has destroyed the identifier of a request without an answer.
    Dropped,
    /// No answer came in time. `is_known` if the peer's device had sent an MRA.
    TimedOut {
        /// Whether the peer's device had the message.
        is_known: bool,
    },
    /// The peer's process ended during the handshake.
    PeerEnded,
    /// It ended later, without disconnecting.
    Cut,
}

impl Setback {
    /// Whether the server's host had no listener for the request.
    pub fn is_for_want_of_listener(&self) -> bool {
        use SetbackKind::{Refused, Rejected};
        matches!(self.kind, Rejected(Reason::INVALID_SERVICE_ID) | Refused(Reason::INVALID_SERVICE_ID))
    }
}

impl fmt::Display for Setback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { server, space, client, is_server, kind } = *self;
        let peer = if is_server { "the client" } else { "the server" };
        match is_server {
            true => write!(f, "the connection from {client} to {server} ")?,
            false => write!(f, "the connection to {server} ")?,
        }
        let reason = match kind {
            SetbackKind::Rejected(reason) | SetbackKind::Refused(reason) => reason,
            SetbackKind::Dropped => {
                return f.write_str("was rejected: this process destroyed its identifier without calling rdma_accept");
            }
            SetbackKind::TimedOut { is_known } => return write!(f, "timed out: {}", Silence { is_server, is_known }),
            SetbackKind::PeerEnded => return write!(f, "was not made: {peer}'s process ended first"),
            SetbackKind::Cut => return write!(f, "was cut: {peer}'s process has ended"),
        };
        f.write_str("was rejected: ")?;
        match reason {
            Reason::INVALID_SERVICE_ID => write!(f, "nobody listens at that address and port in RDMA_PS_{space}"),
            Reason::CONSUMER if kind == SetbackKind::Refused(reason) => f.write_str("this process called rdma_reject"),
            Reason::CONSUMER => write!(
                f,
                "{peer}'s program had it, and called rdma_reject, destroyed its identifier or ended; look for the \
                 cause there"
            ),
            Reason::TIMEOUT => write!(f, "{peer} stopped waiting, or destroyed its identifier"),
            Reason::INVALID_MTU => {
                f.write_str("the client's port has a larger MTU than the server's; give both interfaces the same")
            }
            Reason::STALE_CONNECTION => {
                f.write_str("one of its QPs is in another connection still; disconnect that, or use a new QP")
            }
            Reason::INVALID_GID => {
                f.write_str("its packets came between other addresses than it names, as they do through NAT")
            }
            Reason::INVALID_TRANSPORT_TYPE => f.write_str("the two ends have different types of QP"),
            Reason::NO_RESOURCES => f.write_str("there is no room for another connection"),
            Reason(code) => write!(f, "{peer} gave reason {code}"),
        }
    }
}

/// Why a request or a reply of ours has no answer.
struct Silence {
    is_server: bool,
    is_known: bool,
}

impl fmt::Display for Silence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match (self.is_server, self.is_known) {
            (false, true) => "the server's device has the request, but its program has not called rdma_accept",
            (true, true) => {
                "the client's device has the reply, but its program has not read that with rdma_get_cm_event or, if \
                 it moves its own QP, called rdma_establish"
            }
            (false, false) => "nothing has come from the server",
            (true, false) => "the client has not confirmed it",
        })
    }
}

/// A connection that is being made, or that this end is ending.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handshake {
    /// Its identifier.
    pub id: CmId,
    /// This end.
    pub local: IpAddr,
    /// The other end.
    pub peer: SocketAddr,
    /// Its port space.
    pub space: PortSpace,
    state: State,
    is_known: bool,
}

impl Handshake {
    /// Whether it is a request of ours of which nothing has been heard.
    pub fn is_unheard(&self) -> bool {
        matches!(self.state, State::ReqSent | State::SidrSent) && !self.is_known
    }
}

/// In the past tense, or with `{:#}` in the present.
impl fmt::Display for Handshake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { peer, is_known, .. } = *self;
        let was = if f.alternate() { "is" } else { "was" };
        match self.state {
            State::ReqReceived | State::SidrReceived => write!(
                f,
                "the connection from {} {was} waiting for this process to read it with rdma_get_cm_event and call \
                 rdma_accept",
                peer.ip()
            ),
            State::RepReceived => write!(
                f,
                "the connection to {peer} {was} waiting for this process to read the reply with rdma_get_cm_event or, \
                 if it moves its own QP, call rdma_establish"
            ),
            State::DreqSent => write!(
                f,
                "the end of the connection to {peer} {was} waiting for the peer, which sends no answer until it calls \
                 rdma_disconnect too or destroys its identifier"
            ),
            State::RepSent => {
                write!(f, "the connection from {} {was} waiting: {}", peer.ip(), Silence { is_server: true, is_known })
            }
            _ => write!(f, "the connection to {peer} {was} waiting: {}", Silence { is_server: false, is_known }),
        }
    }
}

/// What has become of connections since the caller last asked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outcomes {
    /// Whether one has been made.
    pub has_connected: bool,
    /// The latest that has gone wrong.
    pub setback: Option<Setback>,
}

impl Connection {
    fn space(&self) -> PortSpace {
        self.service.port().and_then(|(space, _)| PortSpace::from_raw(space.into())).unwrap_or(PortSpace::Tcp)
    }

    pub(super) fn note_setback(&self, kind: SetbackKind, cx: &mut Context) {
        let (is_server, path) = (self.is_server, &self.path);
        let (server, client) = if is_server { (path.local, path.peer) } else { (path.peer, path.local) };
        // A program that has destroyed the identifier no longer cares.
        if self.owner.is_some() {
            cx.outcomes.setback = Some(Setback { server, space: self.space(), client: client.ip(), is_server, kind });
        }
    }

    fn handshake(&self) -> Option<Handshake> {
        use State::{DreqSent, RepReceived, RepSent, ReqReceived, ReqSent, SidrReceived, SidrSent};
        let (id, state) = (self.owner?, self.state);
        matches!(state, ReqSent | ReqReceived | RepSent | RepReceived | SidrSent | SidrReceived | DreqSent).then(|| {
            Handshake {
                id,
                local: self.path.local.ip(),
                peer: self.path.peer,
                space: self.space(),
                state,
                is_known: self.prolonged,
            }
        })
    }
}

impl Manager {
    /// Takes what has become of connections. Call it before the program can read their events.
    pub fn take_outcomes(&mut self) -> Outcomes {
        std::mem::take(&mut self.context.outcomes)
    }

    /// One of the connections that wait for a step of either end. It visits all.
    pub fn any_handshake(&self) -> Option<Handshake> {
        self.handshakes().next()
    }

    /// All of those.
    pub fn handshakes(&self) -> impl Iterator<Item = Handshake> {
        self.table.iter().filter_map(Connection::handshake)
    }

    /// Whether the connection has got on or ended since it was so. One that the program has given up making has not.
    pub fn has_got_on(&self, handshake: &Handshake) -> bool {
        let connection = self.table.owned_by(handshake.id).and_then(|id| self.table.get(id));
        connection.map_or(handshake.state == State::DreqSent, |connection| connection.handshake() != Some(*handshake))
    }

    /// The connections that the peer has ended and the program still has, each by its QP's number and the peer.
    pub fn left_by_peer(&self) -> impl Iterator<Item = (u32, SocketAddr)> {
        let left = self.table.iter().filter(|connection| connection.is_left && connection.owner.is_some());
        left.map(|connection| (connection.terms.local_qp, connection.path.peer))
    }

    /// Where it listens.
    pub fn listeners(&self) -> impl Iterator<Item = Endpoint> {
        self.listeners.endpoints()
    }
}
