//! The connection manager: from IP addresses and ports to connected QPs.
//!
//! The model is librdmacm's with external QPs. The manager never touches a QP: the caller asks
//! [`ConnectionManager::qp_attr`] for each transition's attributes and makes the move itself.
//!
//! | | Calls | Then the event |
//! |---|---|---|
//! | client | `resolve_addr` | `AddrResolved` |
//! | | `resolve_route` | `RouteResolved` |
//! | | QP to INIT, `connect` | `ConnectResponse` (`Established` for datagrams) |
//! | | QP to INIT again (its rights are known only now), RTR and RTS, `establish` | |
//! | server | `bind`, `listen` | `ConnectRequest`, with a new identifier |
//! | | QP to INIT, RTR and RTS, `accept` | `Established` (none for datagrams) |
//! | either | QP to ERR, `disconnect` | `Disconnected` at the peer, and here once that answers; then `TimewaitExit` |

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::time::Duration;

use crate::{AhAttr, Gid, Mtu, QpAttr, QpState, Result};

crate::handle::handles! {
    /// A queue of connection events.
    CmChannel,
    /// One end of a connection, or a listener: the counterpart of a socket.
    CmId,
}

crate::verbs_enum! {
    /// A name space of port numbers, which also fixes the transport service.
    PortSpace {
        /// Reliable connections.
        Tcp = 0x0106 => "TCP",
        /// Datagram services, looked up by SIDR.
        Udp = 0x0111 => "UDP",
    }
}

crate::verbs_enum! {
    /// What a connection event reports.
    CmEventKind {
        /// The peer's address has a local port and GID.
        AddrResolved = 0 => "ADDR_RESOLVED",
        /// The peer's address cannot be reached.
        AddrError = 1 => "ADDR_ERROR",
        /// The path is known.
        RouteResolved = 2 => "ROUTE_RESOLVED",
        /// There is no path.
        RouteError = 3 => "ROUTE_ERROR",
        /// A peer asks a listener for a connection.
        ConnectRequest = 4 => "CONNECT_REQUEST",
        /// The peer accepted, and waits for `establish`.
        ConnectResponse = 5 => "CONNECT_RESPONSE",
        /// The handshake failed.
        ConnectError = 6 => "CONNECT_ERROR",
        /// The peer did not answer, or refused a datagram look-up.
        Unreachable = 7 => "UNREACHABLE",
        /// The peer refused; the status is the reason.
        Rejected = 8 => "REJECTED",
        /// The connection is ready.
        Established = 9 => "ESTABLISHED",
        /// The connection ended.
        Disconnected = 10 => "DISCONNECTED",
        /// The device is gone.
        DeviceRemoval = 11 => "DEVICE_REMOVAL",
        /// A multicast group was joined.
        MulticastJoin = 12 => "MULTICAST_JOIN",
        /// A multicast group could not be joined, or was lost.
        MulticastError = 13 => "MULTICAST_ERROR",
        /// The interface's hardware address changed.
        AddrChange = 14 => "ADDR_CHANGE",
        /// The connection's packets have left the network, so its QP may be used again.
        TimewaitExit = 15 => "TIMEWAIT_EXIT",
        /// The program's own, from [`ConnectionManager::write_event`].
        User = 18 => "USER",
    }
}

/// What one side tells the other when it connects or accepts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnParam {
    /// The program's own bytes: up to 56 in a request and 196 in a reply (180 and 136 for
    /// datagrams). They arrive padded with zeros to that length.
    pub private_data: Vec<u8>,
    /// The sender's QP.
    pub qp_num: u32,
    /// The most READs and atomics served at once. In an event: as the peer asks of us.
    pub responder_resources: u8,
    /// The most READs and atomics outstanding. In an event: as the peer allows us.
    pub initiator_depth: u8,
    /// Whether the sender has end-to-end flow control.
    pub flow_control: bool,
    /// The retry count of both QPs; the client chooses it.
    pub retry_count: u8,
    /// The RNR retry count of the other side's QP.
    pub rnr_retry_count: u8,
    /// Whether the sender's QP has a shared receive queue.
    pub srq: bool,
    /// For enhanced connection establishment (ECE): the 24-bit ID of the vendor that defines `ece_options`, or 0.
    /// Datagram look-ups carry none, and the hardware provider neither sends nor shows any.
    pub ece_vendor_id: u32,
    /// The ECE options that the sender offers or has accepted.
    pub ece_options: u32,
}

/// How to send to a datagram service or a multicast group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct UdParam {
    /// The path.
    pub av: AhAttr,
    /// The QP to send to.
    pub qp_num: u32,
    /// Its Q_Key.
    pub qkey: u32,
}

/// A connection event.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CmEvent {
    /// What happened.
    pub kind: CmEventKind,
    /// To whom. For a connect request this is a new identifier, which the caller now owns.
    pub id: CmId,
    /// The listener, for a connect request.
    pub listener: Option<CmId>,
    /// 0, a negated errno, or the InfiniBand reason of a rejection (8: no listener; 28: the program).
    pub status: i32,
    /// What the peer said.
    pub conn: ConnParam,
    /// The destination, after a datagram look-up or a multicast join.
    pub ud: Option<UdParam>,
}

impl CmEvent {
    /// An event with status 0 and no parameters.
    pub fn new(kind: CmEventKind, id: CmId) -> Self {
        Self { kind, id, listener: None, status: 0, conn: ConnParam::default(), ud: None }
    }
}

/// Where an identifier stands in the network, as far as is known yet.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CmRoute {
    /// Our address.
    pub local: Option<SocketAddr>,
    /// The peer's address.
    pub peer: Option<SocketAddr>,
    /// The name of the device that has our address; `None` while that is a wildcard.
    pub device: Option<String>,
    /// That device's port.
    pub port: u8,
    /// Our GID.
    pub sgid: Gid,
    /// The peer's GID.
    pub dgid: Gid,
    /// The path's MTU, once the route is resolved.
    pub mtu: Option<Mtu>,
}

/// A setting of one identifier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CmOption {
    /// The IP type of service of the connection's packets.
    TypeOfService(u8),
    /// Whether identifiers that do not listen may share a port.
    ReuseAddr(bool),
    /// Whether an IPv6 wildcard leaves IPv4 alone.
    V6Only(bool),
    /// The QP's `timeout` attribute.
    AckTimeout(u8),
}

/// A device's connection manager. The [module](self) shows the order of calls.
///
/// Waits and descriptors behave as [`Provider`](crate::Provider)'s. A handle that is stale or
/// foreign gives `EINVAL`.
///
/// In the methods' examples, `next()` waits for an event on `channel`. Its identifiers are a new `id`, or a `client`
/// and a `server` that have come as far as the call needs. The documentation of `ferroce::raw` has a whole handshake.
pub trait ConnectionManager: Send + Sync + 'static {
    /// Makes an event channel.
    fn create_channel(&self) -> Result<CmChannel>;

    /// Ends an event channel; `EBUSY` while an identifier uses it.
    ///
    /// # Safety
    ///
    /// This closes the channel's [descriptor](Self::channel_fd), so nothing may use that afterwards.
    unsafe fn destroy_channel(&self, channel: CmChannel) -> Result<()>;

    /// The channel's descriptor, if the provider has descriptors. It lives as long as the channel.
    fn channel_fd(&self, _channel: CmChannel) -> Option<RawFd> {
        None
    }

    /// Waits for an event.
    fn get_event(&self, channel: CmChannel, timeout: Option<Duration>) -> Result<Option<CmEvent>>;

    /// Makes an identifier whose events go to `channel`.
    fn create_id(&self, channel: CmChannel, space: PortSpace) -> Result<CmId>;

    /// Ends an identifier, with its waiting events. Its peer is rejected or disconnected.
    fn destroy_id(&self, id: CmId) -> Result<()>;

    /// Sends an identifier's events, those that wait included, to another channel.
    fn migrate_id(&self, id: CmId, channel: CmChannel) -> Result<()>;

    /// Adds a `User` event to the identifier's channel, with `data` as its private data.
    fn write_event(&self, _id: CmId, _status: i32, _data: &[u8]) -> Result<()> {
        Err(crate::Error::unsupported("the program's own connection events"))
    }

    /// Changes a setting.
    fn set_option(&self, id: CmId, option: CmOption) -> Result<()>;

    /// Takes a local address. Port 0 picks a free one.
    fn bind(&self, id: CmId, address: SocketAddr) -> Result<()>;

    /// Starts to take requests, of which at most `backlog` wait unread.
    fn listen(&self, id: CmId, backlog: u32) -> Result<()>;

    /// Starts to find the local port and GID from which `peer` is reached.
    fn resolve_addr(&self, id: CmId, local: Option<SocketAddr>, peer: SocketAddr, timeout: Duration) -> Result<()>;

    /// Starts to find the path to the resolved peer.
    fn resolve_route(&self, id: CmId, timeout: Duration) -> Result<()>;

    /// The identifier's addresses and path.
    fn route(&self, id: CmId) -> Result<CmRoute>;

    /// The attributes with which the identifier's QP moves to `state`: INIT, RTR or RTS.
    fn qp_attr(&self, id: CmId, state: QpState) -> Result<QpAttr>;

    /// Asks the peer for a connection, or looks up its datagram service.
    fn connect(&self, id: CmId, param: &ConnParam) -> Result<()>;

    /// Grants a request.
    fn accept(&self, id: CmId, param: &ConnParam) -> Result<()>;

    /// Refuses a request or a response, with up to 148 bytes for the peer (136 for datagrams).
    fn reject(&self, id: CmId, private_data: &[u8]) -> Result<()>;

    /// Ends the client's part of the handshake.
    fn establish(&self, id: CmId) -> Result<()>;

    /// Reports that the server's QP got data, which proves the connection if the handshake's end is lost.
    fn notify_established(&self, id: CmId) -> Result<()>;

    /// Ends a connection, or answers the peer's wish to. On a server that has yet to hear the end of the handshake it
    /// does nothing, so wait for `Established` first, or call [`notify_established`](Self::notify_established).
    fn disconnect(&self, id: CmId) -> Result<()>;

    /// Starts to join a multicast group. The caller attaches its QP after the event.
    fn join_multicast(&self, id: CmId, group: SocketAddr) -> Result<()>;

    /// Leaves a multicast group.
    fn leave_multicast(&self, id: CmId, group: SocketAddr) -> Result<()>;
}
