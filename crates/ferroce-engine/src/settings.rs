//! What an engine is told at the start.

use std::time::Duration;

use ferroce_provider::{Capabilities, DeviceAttr, LinkLayer, Mtu};
use ferroce_transport::{Time, Transport};

/// The longest message, in bytes.
pub const MAX_MESSAGE: u32 = 1 << 30;

/// What a packet takes on a link beyond its own length: UDP, IPv4, Ethernet, the preamble and the gap.
pub const FRAME_OVERHEAD: usize = 8 + 20 + 18 + 20;

/// What every packet has beside its payload.
pub(crate) const BTH_AND_ICRC: u64 = 16;

/// What packets with this much payload in all take on a link, leaving aside headers that only a few have.
pub(crate) fn frame_bytes(packets: u64, payload: u64) -> u64 {
    packets * (BTH_AND_ICRC + FRAME_OVERHEAD as u64) + payload
}

/// No queue has more scatter/gather entries per request, whatever the limits say.
pub(crate) const MAX_SGE: usize = 32;

/// How many QP numbers one engine has. The bits above them tell the engines of a host apart.
pub(crate) const QPN_SPAN: u32 = 1 << 16;

/// An engine's identity, limits and tuning.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The top 8 bits of every QP number: from 1 to 254.
    pub slot: u8,
    /// The source of keys and QP numbers. Peers must not be able to guess it.
    pub seed: [u8; 32],
    /// The limits to enforce.
    pub limits: DeviceAttr,
    /// The most responder resources of all QPs together.
    pub max_res_rd_atom: u32,
    /// The most places in all multicast groups together.
    pub max_total_mcast_qp_attach: u32,
    /// The longest message that a connected QP may send, up to [`MAX_MESSAGE`].
    pub max_message: u32,
    /// The port's active MTU, which bounds a datagram.
    pub port_mtu: Mtu,
    /// How a received datagram names its sender.
    pub link_layer: LinkLayer,
    /// How much may be unacknowledged towards one peer process, in bytes of its receive buffer.
    pub window: u32,
    /// The shortest ACK timeout. A software peer can be off its processor for many milliseconds.
    pub min_ack_timeout: Duration,
    /// How long an ACK may wait to leave with the program's reply; zero never lets it wait.
    pub ack_hold: Duration,
    /// Whether that goes for messages that complete a receive. A program that has seen one may end at once, so its
    /// host has to [flush](crate::Engine::flush_acks) them then.
    pub holds_acks_of_receives: bool,
    /// The congestion control and loss recovery of every reliable QP.
    pub transport: Transport,
    /// The port's rate in bits a second, as controllers are told it.
    pub line_rate: f64,
    /// The longest round trip of the idle network, as algorithms are told it.
    pub base_rtt: Duration,
    /// By how much the network is oversubscribed, as algorithms are told it.
    pub oversubscription: f64,
    /// Asks for an ACK every so many packets and at the end of each message, not as seldom as the window allows.
    pub ack_every: Option<u32>,
    /// Whether timers are exact and a packet costs nothing to send. QPs then take turns packet by packet, pacing is
    /// exact, and a loss neither shrinks the window nor starts probes.
    pub hardware: bool,
    /// Whether every peer is known to have the same `transport`, so that none is asked to agree to it.
    pub peers_agree: bool,
    /// Whether no QP is ever connected twice. Among peers that agree, the multipath mode then needs no handshake.
    pub connects_once: bool,
    /// Whether peers on this host may be reached through lanes in shared memory.
    pub lanes: bool,
    /// The time, for the [data path](crate::DataPath), which is told none. Without it the engine's latest serves.
    pub clock: Option<fn() -> Time>,
}

impl Settings {
    /// A round trip between two processes, with the wake-ups of both.
    pub const BASE_RTT: Duration = Duration::from_micros(200);

    /// The most READs and atomics that a QP can have under way, as on a ConnectX.
    pub(crate) const READ_DEPTH: u8 = 16;

    /// Settings for a real network, with a ConnectX-6's limits.
    pub fn new(slot: u8, seed: [u8; 32]) -> Self {
        Self {
            slot,
            seed,
            limits: Self::default_limits(),
            max_res_rd_atom: u32::MAX,
            max_total_mcast_qp_attach: u32::MAX,
            max_message: MAX_MESSAGE,
            port_mtu: Mtu::Mtu4096,
            link_layer: LinkLayer::Ethernet,
            window: 1 << 20,
            min_ack_timeout: Duration::from_millis(32),
            ack_hold: Duration::from_micros(50),
            holds_acks_of_receives: true,
            transport: Transport::default(),
            line_rate: 100e9,
            base_rtt: Self::BASE_RTT,
            oversubscription: 1.0,
            ack_every: None,
            hardware: false,
            peers_agree: false,
            connects_once: false,
            lanes: false,
            clock: None,
        }
    }

    /// Settings for a simulated NIC among its like, with none of the allowances that sockets and threads need.
    pub fn hardware(slot: u8, seed: [u8; 32]) -> Self {
        Self {
            // Only so that PSNs in flight stay far within half of their space.
            window: 1 << 30,
            min_ack_timeout: Duration::ZERO,
            ack_hold: Duration::ZERO,
            ack_every: Some(1),
            hardware: true,
            peers_agree: true,
            ..Self::new(slot, seed)
        }
    }

    /// A ConnectX-6's sizes of queues and messages, and as many objects as a process can really hold.
    pub fn default_limits() -> DeviceAttr {
        let mut limits = DeviceAttr::default();
        limits.ports = 1;
        limits.comp_vectors = 1;
        limits.capabilities = Capabilities::ATOMICS
            | Capabilities::ATOMIC_WRITE
            | Capabilities::MW_TYPE_1
            | Capabilities::MW_TYPE_2
            | Capabilities::SRQ_RESIZE
            | Capabilities::CQ_TIMESTAMPS
            | Capabilities::ON_DEMAND_PAGING;
        limits.clock_khz = 1_000_000;
        limits.max_mr_size = u64::MAX;
        limits.max_qp = QPN_SPAN;
        limits.max_qp_wr = 32_768;
        limits.max_sge = 30;
        limits.max_sge_rd = 30;
        limits.max_inline_data = Some(988);
        limits.max_cq = 1 << 17;
        limits.max_cqe = (1 << 22) - 1;
        limits.max_mr = 1 << 20;
        limits.max_mw = 1 << 20;
        limits.max_pd = 1 << 20;
        limits.max_ah = 1 << 20;
        limits.max_qp_rd_atom = Self::READ_DEPTH;
        limits.max_qp_init_rd_atom = Self::READ_DEPTH;
        limits.max_srq = 1 << 17;
        limits.max_srq_wr = 32_767;
        limits.max_srq_sge = 31;
        limits.max_mcast_grp = 8192;
        limits.max_mcast_qp_attach = 240;
        limits.local_ca_ack_delay = 16;
        limits
    }
}
