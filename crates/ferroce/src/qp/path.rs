//! From options and endpoints to the attributes of each transition.

use std::net::IpAddr;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::device::{gid, is_up};
use crate::raw::{AhAttr, GlobalRoute};
use crate::{Device, Endpoint, Errno, Error, Gid, GidEntry, LinkLayer, QpAttr, QpOptions, QpState, QpType, Result};

/// The default bound on READs and atomics in flight. ConnectX allows no more, and some NICs share one budget.
const READ_DEPTH: u8 = 16;
const TIMEOUT: u8 = 14;
const HOP_LIMIT: u8 = 64;
const PSN_MASK: u32 = 0xff_ffff;

/// A QP's end of the network, as it is now. `qp_num` and `max_inline` are left to the caller.
pub(super) fn local_endpoint(device: &Device, qp_type: QpType, port: u8, options: &QpOptions) -> Result<Endpoint> {
    let (name, attr) = (device.name(), device.query_port(port)?);
    if !is_up(&attr) {
        return Err(Error::new(Errno::ENETDOWN, format!("port {port} of {name} is {}, not ACTIVE", attr.state)));
    }
    let table = device.gids(port)?;
    let entry = gid::choose(&table, attr.link_layer, options.address, options.gid_type)
        .map_err(|why| Error::new(Errno::EADDRNOTAVAIL, format!("port {port} of {name} {why}")))?;
    let psn = options.psn.or_else(|| device.as_raw().replayable_psn()).unwrap_or_else(random_psn);
    if psn > PSN_MASK {
        return Err(Error::invalid(format!("the PSN {psn:#x} does not fit 24 bits")));
    }
    let depth = |what: &str, asked: Option<u8>, limit: u8| match asked {
        Some(asked) if asked > limit => Err(Error::invalid(format!("{what} {asked} exceeds the {limit} of {name}"))),
        _ => Ok(asked.unwrap_or(limit.min(READ_DEPTH))),
    };
    let limits = device.attr();
    Ok(Endpoint {
        link_layer: attr.link_layer,
        gid_type: entry.gid_type,
        lid: attr.lid,
        mtu: options.mtu.map_or(attr.active_mtu, |mtu| mtu.min(attr.active_mtu)),
        initiator_depth: depth("initiator_depth", options.initiator_depth, limits.max_qp_init_rd_atom)?,
        responder_resources: depth("responder_resources", options.responder_resources, limits.max_qp_rd_atom)?,
        qkey: options.qkey,
        grh_required: attr.grh_required && attr.link_layer == LinkLayer::InfiniBand,
        ..Endpoint::new(qp_type, entry.gid, 0, psn)
    })
}

fn random_psn() -> u32 {
    use std::hash::BuildHasher;
    // The standard library seeds these from the system, and cannot fail.
    std::hash::RandomState::new().hash_one(0u8) as u32 & PSN_MASK
}

/// One end of a path.
pub(super) struct Origin<'a> {
    pub(super) device: &'a Device,
    pub(super) port: u8,
    pub(super) endpoint: &'a Endpoint,
    pub(super) options: &'a QpOptions,
    /// Where in the GID table the last path found its source.
    pub(super) gid_hint: &'a AtomicU32,
}

impl Origin<'_> {
    /// The path to a peer.
    pub(super) fn path_to(&self, peer: &Endpoint) -> Result<AhAttr> {
        self.path(self.endpoint.gid, peer.gid, peer.lid, peer.grh_required)
    }

    /// The path from our GID `sgid`. InfiniBand does without a global route unless something `needs_grh`.
    pub(super) fn path(&self, sgid: Gid, dgid: Gid, dlid: u16, needs_grh: bool) -> Result<AhAttr> {
        let Self { port, endpoint, options, .. } = *self;
        let mut path = AhAttr::default();
        (path.port, path.dlid) = (port, dlid);
        let same_subnet = sgid.0[..8] == dgid.0[..8] || dgid == Gid::default();
        let asked = options.address.is_some() || options.gid_type.is_some();
        if endpoint.link_layer != LinkLayer::InfiniBand || !same_subnet || asked || needs_grh || endpoint.grh_required {
            let route = path.grh.insert(GlobalRoute::default());
            let index = self.locate(sgid)?.index;
            route.sgid_index = u8::try_from(index).map_err(|_| {
                self.no_address(&format!("has {} at GID index {index}, and paths reach only 255", sgid.to_ip()))
            })?;
            (route.dgid, route.hop_limit) = (dgid, HOP_LIMIT);
        }
        self.apply_options(&mut path);
        Ok(path)
    }

    /// Overrides what the program has set, in a path that may be the connection manager's.
    pub(super) fn apply_options(&self, path: &mut AhAttr) {
        let options = self.options;
        path.sl = options.service_level.unwrap_or(path.sl);
        if let Some(route) = &mut path.grh {
            route.flow_label = options.flow_label.unwrap_or(route.flow_label);
            route.hop_limit = options.hop_limit.unwrap_or(route.hop_limit);
            if options.traffic_class != 0 {
                route.traffic_class = options.traffic_class;
            }
        }
    }

    /// The entry of our GID `sgid`, as it is now: entries move when addresses change. The whole table is read only if
    /// the entry is not where the last one was.
    pub(super) fn locate(&self, sgid: Gid) -> Result<GidEntry> {
        let Self { device, port, endpoint, gid_hint, .. } = *self;
        if let Ok(hint) = u8::try_from(gid_hint.load(Ordering::Relaxed))
            && let Some(entry) = device.as_raw().query_gid(port, hint.into())?
            && (entry.gid, entry.gid_type) == (sgid, endpoint.gid_type)
        {
            return Ok(entry);
        }
        let (table, address): (_, IpAddr) = (device.gids(port)?, sgid.to_ip());
        let entry = gid::choose(&table, endpoint.link_layer, Some(address), Some(endpoint.gid_type));
        let entry = entry.map_err(|why| self.no_address(&why))?;
        gid_hint.store(entry.index, Ordering::Relaxed);
        Ok(entry.clone())
    }

    fn no_address(&self, why: &str) -> Error {
        Error::new(Errno::EADDRNOTAVAIL, format!("port {} of {} {why}", self.port, self.device.name()))
    }

    pub(super) fn init(&self) -> QpAttr {
        use crate::Access;
        let mut attr = QpAttr::to_state(QpState::Init);
        (attr.port, attr.pkey_index) = (Some(self.port), self.options.pkey_index.or(Some(0)));
        let mut served = Access::REMOTE_WRITE;
        match self.endpoint.qp_type {
            QpType::Ud => {
                attr.qkey = Some(self.endpoint.qkey);
                return attr;
            }
            QpType::Rc if self.device.attr().capabilities.contains(crate::Capabilities::ATOMICS) => {
                served |= Access::REMOTE_READ | Access::REMOTE_ATOMIC;
            }
            QpType::Rc => served |= Access::REMOTE_READ,
            _ => {}
        }
        attr.access = Some(self.options.allow & served);
        attr
    }

    /// The moves to RTR and RTS. Each limit is the lesser of the two ends', so both come to the same figures.
    pub(super) fn connection(&self, peer: &Endpoint) -> Result<[QpAttr; 2]> {
        let (ours, options) = (self.endpoint, self.options);
        ours.check_reaches(peer)?;
        let (mut rtr, mut rts) = (QpAttr::to_state(QpState::Rtr), QpAttr::to_state(QpState::Rts));
        rtr.av = Some(self.path_to(peer)?);
        rtr.path_mtu = Some(ours.mtu.min(peer.mtu));
        (rtr.dest_qp_num, rtr.rq_psn, rts.sq_psn) = (Some(peer.qp_num), Some(peer.psn), Some(ours.psn));
        if ours.qp_type == QpType::Rc {
            rtr.max_dest_rd_atomic = Some(ours.responder_resources.min(peer.initiator_depth));
            rtr.min_rnr_timer = Some(options.min_rnr_timer);
            rts.max_rd_atomic = Some(ours.initiator_depth.min(peer.responder_resources));
            rts.timeout = Some(options.timeout.unwrap_or(TIMEOUT));
            (rts.retry_cnt, rts.rnr_retry) = (Some(options.retry_count), Some(options.rnr_retry));
        }
        Ok([rtr, rts])
    }
}

/// Refuses now what a later transition would, when the QP could no longer go back.
pub(super) fn check_ranges(options: &QpOptions) -> Result<()> {
    let limits = [
        ("timeout", options.timeout.unwrap_or(TIMEOUT).into(), 31),
        ("retry_count", options.retry_count.into(), 7),
        ("rnr_retry", options.rnr_retry.into(), 7),
        ("min_rnr_timer", options.min_rnr_timer.into(), 31),
        ("service_level", options.service_level.unwrap_or(0).into(), 15),
        ("flow_label", options.flow_label.unwrap_or(0), 0xf_ffff_u32),
    ];
    match limits.into_iter().find(|(_, value, limit)| value > limit) {
        Some((name, value, limit)) => Err(Error::invalid(format!("{name} is at most {limit}, not {value}"))),
        None => Ok(()),
    }
}
