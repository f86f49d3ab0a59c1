//! The engine's only way to the network.

use std::net::IpAddr;

use ferroce_wire::Headers;

use crate::{Extent, Fault, psn};

/// A packet's network header, as sent or as received.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    /// The sender. IPv4 addresses are never in mapped form.
    pub source: IpAddr,
    /// The receiver, or a multicast group.
    pub destination: IpAddr,
    /// The interface, which scopes link-local and multicast addresses; 0 leaves it to routing.
    pub ifindex: u32,
    /// DSCP and ECN.
    pub traffic_class: u8,
    /// The time to live; 0 leaves it to the link.
    pub hop_limit: u8,
    /// The UDP source port, by which switches choose among equal paths; 0 leaves it to the link.
    pub source_port: u16,
}

/// The payload of a packet to send, without padding.
#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    /// Bytes that the engine holds.
    Bytes(&'a [u8]),
    /// Pieces of the program's memory, which may change while they are read.
    Memory(&'a [Extent]),
}

impl Payload<'_> {
    /// No payload.
    pub const EMPTY: Self = Self::Bytes(&[]);

    /// The length in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Memory(extents) => extents.iter().map(|extent| extent.len as usize).sum(),
        }
    }
}

/// The most that a link can hand to the kernel as one batch: the largest UDP payload over IPv4.
pub const BATCH_BYTES: u32 = 65_507;

/// The most packets in a batch that every kernel takes.
pub const BATCH_PACKETS: u32 = 64;

/// How a link may send the packets of one QP's turn.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Batching {
    /// In batches, if it has them.
    #[default]
    On,
    /// One by one, since batches seem to be lost on the way to this peer.
    Off,
    /// In batches, and [`Engine::delivery`](crate::Engine::delivery) will tell when their data has arrived.
    Tracked(Origin),
}

/// A QP's requests, or its responses, while each is sent only once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    pub(crate) qp_num: u32,
    pub(crate) is_responder: bool,
    pub(crate) epoch: u64,
}

/// What is known of packets that were sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// They may be on their way.
    Pending,
    /// The peer says that it has read them.
    Arrived,
    /// They may have been sent twice, so that no answer can be for sure of these.
    Unknowable,
}

/// Carries packets. Framing, padding and the ICRC are the link's business.
pub trait Link {
    /// Whether one more packet of any size can be taken now.
    fn has_room(&self) -> bool;

    /// Says how the packets that follow may be sent.
    fn set_batching(&mut self, _batching: Batching) {}

    /// Takes a packet, reading its payload before it returns. It may yet be lost.
    ///
    /// Call this only after [`has_room`](Self::has_room). After a fault nothing of it is sent.
    fn send(&mut self, route: &Route, headers: &Headers, payload: Payload<'_>) -> Result<(), Fault>;

    /// Follows the packet just sent with more that differ only in their PSN, which counts up, and
    /// in their payload, which is the next `mtu` bytes of `memory`. Returns how many it took.
    ///
    /// Most of a long message goes this way, so a link can spare itself the work that they share.
    /// It may stop at any point, as at a fault: the rest comes through [`send`](Self::send).
    fn send_more(&mut self, route: &Route, headers: &Headers, memory: Extent, mtu: u32) -> u32 {
        let mut headers = *headers;
        let taken = memory.pieces(mtu).take_while(|&piece| {
            headers.psn = psn::add(headers.psn, 1);
            self.has_room() && self.send(route, &headers, Payload::Memory(&[piece])).is_ok()
        });
        taken.count() as u32
    }
}
