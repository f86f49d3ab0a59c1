//! What two QPs must know of each other.

use crate::descriptor::Format;
use crate::{Error, Gid, GidType, LinkLayer, Mtu, QpType, Result};

const FORMAT: Format<{ Endpoint::LEN }> = Format { name: "an endpoint", tag: *b"FRE", version: 1 };

/// A QP's address and limits, for its peer to [`connect`](crate::Qp::connect) to.
///
/// Send it by any means as [`to_bytes`](Self::to_bytes). For a peer that does not use ferroce, start from
/// [`new`](Self::new) and set the fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Endpoint {
    /// The transport service.
    pub qp_type: QpType,
    /// The QP's number.
    pub qp_num: u32,
    /// The sequence number of the first packet that it sends.
    pub psn: u32,
    /// The kind of network that it is on.
    pub link_layer: LinkLayer,
    /// Its GID.
    pub gid: Gid,
    /// That GID's protocol.
    pub gid_type: GidType,
    /// Its LID, on InfiniBand.
    pub lid: u16,
    /// The largest path MTU that it agrees to.
    pub mtu: Mtu,
    /// The most READs and atomics that it wants outstanding.
    pub initiator_depth: u8,
    /// The most READs and atomics that it serves at once.
    pub responder_resources: u8,
    /// The longest message that it can send inline.
    pub max_inline: u32,
    /// The key that datagrams for it must carry.
    pub qkey: u32,
    /// Whether its InfiniBand port takes only packets with a global route, as a virtual function's does.
    pub grh_required: bool,
}

impl Endpoint {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const LEN: usize = 56;

    /// A RoCE v2 endpoint with an MTU of 1024, one READ at a time in each direction, and no bound on inline data.
    pub const fn new(qp_type: QpType, gid: Gid, qp_num: u32, psn: u32) -> Self {
        Self {
            qp_type,
            qp_num,
            psn,
            link_layer: LinkLayer::Ethernet,
            gid,
            gid_type: GidType::RoceV2,
            lid: 0,
            mtu: Mtu::Mtu1024,
            initiator_depth: 1,
            responder_resources: 1,
            max_inline: u32::MAX,
            qkey: 0,
            grh_required: false,
        }
    }

    /// A versioned form that any release of ferroce on any architecture reads.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        FORMAT.emit(&[
            &[self.qp_type as u8, self.link_layer as u8, self.gid_type as u8, self.mtu as u8],
            &self.gid.0,
            &self.qp_num.to_be_bytes(),
            &self.psn.to_be_bytes(),
            &self.qkey.to_be_bytes(),
            &self.max_inline.to_be_bytes(),
            &self.lid.to_be_bytes(),
            &[self.initiator_depth, self.responder_resources, self.grh_required.into()],
        ])
    }

    /// Reads the result of [`to_bytes`](Self::to_bytes) from the front of `bytes`.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        fn known<T>(what: &str, value: u8, from_raw: fn(u32) -> Option<T>) -> Result<T> {
            from_raw(value.into()).ok_or_else(|| Error::invalid(format!("the endpoint has an unknown {what}, {value}")))
        }
        let mut fields = FORMAT.parse(bytes)?;
        let [qp_type, link_layer, gid_type, mtu] = fields.take();
        Ok(Self {
            qp_type: known("transport", qp_type, QpType::from_raw)?,
            link_layer: known("link layer", link_layer, LinkLayer::from_raw)?,
            gid_type: known("GID type", gid_type, GidType::from_raw)?,
            mtu: known("MTU", mtu, Mtu::from_raw)?,
            gid: Gid(fields.take()),
            qp_num: u32::from_be_bytes(fields.take()),
            psn: u32::from_be_bytes(fields.take()),
            qkey: u32::from_be_bytes(fields.take()),
            max_inline: u32::from_be_bytes(fields.take()),
            lid: u16::from_be_bytes(fields.take()),
            initiator_depth: u8::from_be_bytes(fields.take()),
            responder_resources: u8::from_be_bytes(fields.take()),
            grh_required: fields.take() != [0],
        })
    }

    /// Whether packets from this endpoint could reach `peer` at all.
    pub(super) fn check_reaches(&self, peer: &Self) -> Result<()> {
        let differ = |what: &str, ours: &dyn std::fmt::Display, theirs: &dyn std::fmt::Display| {
            Err(Error::invalid(format!("the ends differ in {what}: ours is {ours} and the peer's is {theirs}")))
        };
        if self.qp_type != peer.qp_type {
            return differ("transport", &self.qp_type, &peer.qp_type);
        }
        if self.link_layer != peer.link_layer {
            return differ("link layer", &self.link_layer, &peer.link_layer);
        }
        if self.gid_type != peer.gid_type && self.link_layer == LinkLayer::Ethernet {
            return differ("GID type", &self.gid_type, &peer.gid_type);
        }
        let (ours, theirs) = (self.gid.to_ip(), peer.gid.to_ip());
        if self.link_layer == LinkLayer::Ethernet && ours.is_ipv4() != theirs.is_ipv4() {
            return differ("IP version, which QpOptions::address chooses", &ours, &theirs);
        }
        if peer.qp_num >> 24 != 0 || peer.psn >> 24 != 0 {
            let Self { qp_num, psn, .. } = peer;
            return Err(Error::invalid(format!("the peer's QP number {qp_num:#x} and PSN {psn:#x} must fit 24 bits")));
        }
        Ok(())
    }
}
