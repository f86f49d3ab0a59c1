//! The settings of connections and listeners.

use std::net::SocketAddr;
use std::time::Duration;

use super::route::{check_device, elsewhere};
use crate::device::shared;
use crate::raw::cm::CmRoute;
use crate::{Device, Error, Pd, QpOptions, Result};

/// How to [`connect`](Self::connect) or [`listen`](Self::listen).
#[derive(Clone, Debug)]
#[must_use]
pub struct ConnectionOptions {
    pub(super) pd: Option<Pd>,
    own_pd: bool,
    pub(super) qp: QpOptions,
    pub(super) private_data: Vec<u8>,
    pub(super) local_addr: Option<SocketAddr>,
    pub(super) timeout: Duration,
    pub(super) max_message: usize,
    pub(super) max_unread: usize,
    pub(super) max_transfer: usize,
    pub(super) peer_timeout: Option<Duration>,
    pub(super) linger: Duration,
    pub(super) busy_poll: Duration,
    pub(super) backlog: u32,
}

impl Default for ConnectionOptions {
    fn default() -> Self {
        Self {
            pd: None,
            own_pd: false,
            qp: QpOptions::new().send_depth(64).recv_depth(16),
            private_data: Vec::new(),
            local_addr: None,
            timeout: Duration::from_secs(30),
            max_message: 4096,
            max_unread: 4 << 20,
            max_transfer: usize::MAX,
            peer_timeout: None,
            linger: Duration::from_secs(30),
            busy_poll: Duration::from_micros(200),
            backlog: 128,
        }
    }
}

impl ConnectionOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Puts the connections in this domain, and so on its device. By default they are on the
    /// [default device](Device::open_default) or, with several NICs, on the one that each route leads through, and all
    /// connections of a device share one domain.
    pub fn pd(self, pd: &Pd) -> Self {
        Self { pd: Some(pd.clone()), ..self }
    }

    /// Gives each connection a domain of its own, so that its peer cannot reach memory that is exposed for another,
    /// even by guessing a key. Memory then serves one connection of a device.
    pub fn own_pd(self) -> Self {
        Self { own_pd: true, ..self }
    }

    /// The settings of each [`Connection`](crate::Connection)'s QP. By default it takes 64 sends and 16 receives. The
    /// connection manager chooses the port, address, MTU and PSN.
    ///
    /// As the protocol has it, each side's [`rnr_retry`](QpOptions::rnr_retry) goes to its peer's QP, and both QPs get
    /// the client's [`retry_count`](QpOptions::retry_count).
    pub fn qp(self, qp: QpOptions) -> Self {
        Self { qp, ..self }
    }

    /// Bytes for the peer's program: up to 56 from a client (180 in a look-up), and 196 from a server.
    pub fn private_data(self, data: &[u8]) -> Self {
        Self { private_data: data.to_vec(), ..self }
    }

    /// The address to connect from. By default the route decides.
    pub fn local_addr(self, address: SocketAddr) -> Self {
        Self { local_addr: Some(address), ..self }
    }

    /// How long to try each of a peer's addresses. Default 30 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The longest message that a connection sends or receives. Give both ends the same. Default 4096.
    pub fn max_message(self, len: usize) -> Self {
        Self { max_message: len, ..self }
    }

    /// How many bytes may arrive and wait unread before the peer is held back. Each message counts 128 more than its
    /// length. Two ends that both send more than this before either reads wait for each other. Default 4 MiB.
    pub fn max_unread(self, bytes: usize) -> Self {
        Self { max_unread: bytes, ..self }
    }

    /// The longest READ or WRITE to post. Longer ones go in parts. By default, and at most, the device's limit.
    pub fn max_transfer(self, len: usize) -> Self {
        Self { max_transfer: len, ..self }
    }

    /// Ends a connection whose peer has died or been cut off, within this time.
    ///
    /// A silent peer is probed by empty WRITEs, which its program does not see, but which its QP must
    /// [allow](QpOptions::allow), as librdmacm's do. Unless the QP has a [`timeout`](QpOptions::timeout), it gets one
    /// with which its retries end in time, as far as the device goes that low. By default a plain connection sends no
    /// probes, and so notices only when it next sends.
    #[doc(alias = "keepalive")]
    pub fn peer_timeout(self, timeout: Duration) -> Self {
        Self { peer_timeout: Some(timeout), ..self }
    }

    /// How long a dropped session or stream goes on sending what it has queued, and how long the memory of a dropped
    /// [`Loan`](crate::Loan) stays. Default 30 s.
    pub fn linger(self, time: Duration) -> Self {
        Self { linger: time, ..self }
    }

    /// How long after a connection's latest request or completion a wait polls before it sleeps. A task yields between
    /// polls. Zero saves the most CPU time, and adds a wake-up to each wait. Default 200 µs.
    pub fn busy_poll(self, time: Duration) -> Self {
        Self { busy_poll: time, ..self }
    }

    /// How many requests may wait for a listener. Default 128.
    pub fn backlog(self, backlog: u32) -> Self {
        Self { backlog, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { qp, max_message, max_unread, max_transfer, peer_timeout, .. } = self;
        let sizes = [("max_message", *max_message), ("max_unread", *max_unread), ("max_transfer", *max_transfer)];
        if let Some((name, _)) = sizes.into_iter().find(|&(_, size)| size == 0) {
            return Err(Error::invalid(format!("a connection's {name} must be at least 1")));
        }
        if let Some(timeout) = peer_timeout.filter(|&timeout| timeout < Duration::from_millis(1)) {
            return Err(Error::invalid(format!("a connection's peer_timeout must be at least 1 ms, not {timeout:?}")));
        }
        if qp.srq.is_some() || qp.recv_cq.is_some() || qp.send_depth == 0 {
            return Err(Error::invalid(
                "a Connection needs a send queue, and makes its own CQ and receives; use connect_qp or accept_qp",
            ));
        }
        Ok(())
    }

    /// The device whose connection manager to use.
    pub(super) fn device(&self) -> Result<Device> {
        self.pd.as_ref().map_or_else(shared::default, |pd| Ok(pd.device().clone()))
    }

    /// The domain for a connection that `device`'s manager has routed. One manager serves every NIC of the host.
    pub(super) fn domain(&self, device: &Device, route: &CmRoute) -> Result<Pd> {
        let device = match (&self.pd, elsewhere(device, route)) {
            (Some(pd), _) => check_device(pd.device(), route).map(|()| pd.device().clone())?,
            (None, Some(name)) => shared::routed(name)?,
            // A listener on the wildcard address outlives a reset.
            (None, None) if device.is_lost() => shared::default()?,
            (None, None) => device.clone(),
        };
        match &self.pd {
            _ if self.own_pd => device.alloc_pd(),
            Some(pd) => Ok(pd.clone()),
            None => Pd::default_of(&device),
        }
    }
}
