//! What a device and its ports are, and can do.

bitflags::bitflags! {
    /// Optional features. A verb whose bit is clear fails with `EOPNOTSUPP`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Capabilities: u64 {
        /// Fetch-add and compare-swap.
        const ATOMICS = 1 << 0;
        /// The 8-byte atomic WRITE.
        const ATOMIC_WRITE = 1 << 1;
        /// Type 1 memory windows.
        const MW_TYPE_1 = 1 << 2;
        /// Type 2 memory windows, and the requests that invalidate them.
        const MW_TYPE_2 = 1 << 3;
        /// Changing the size of a shared receive queue.
        const SRQ_RESIZE = 1 << 4;
        /// Timestamps in completions.
        const CQ_TIMESTAMPS = 1 << 5;
        /// Regions whose pages need not be mapped when they are registered.
        const ON_DEMAND_PAGING = 1 << 6;
        /// Fewer notifications, by [`moderate_cq`](crate::Provider::moderate_cq).
        const CQ_MODERATION = 1 << 7;
    }
}

/// A device's identity and limits.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceAttr {
    /// The name, such as `mlx5_0`.
    pub name: String,
    /// The firmware's version, or the software provider's.
    pub firmware: String,
    /// The node GUID, in host order.
    pub guid: u64,
    /// The vendor's IEEE identifier.
    pub vendor_id: u32,
    /// The vendor's number for this model.
    pub vendor_part_id: u32,
    /// The NUMA node that the device is attached to, if known.
    pub numa_node: Option<u32>,
    /// How many ports it has.
    pub ports: u8,
    /// How many completion vectors it has.
    pub comp_vectors: u32,
    /// Its optional features.
    pub capabilities: Capabilities,
    /// The rate of completion timestamps in kHz, or 0 without them.
    pub clock_khz: u64,
    /// The longest region, in bytes.
    pub max_mr_size: u64,
    /// The most queue pairs.
    pub max_qp: u32,
    /// The deepest send or receive queue.
    pub max_qp_wr: u32,
    /// The most scatter/gather entries in a request.
    pub max_sge: u32,
    /// The most scatter entries in a READ.
    pub max_sge_rd: u32,
    /// The longest inline message, where the device tells. NICs do not.
    pub max_inline_data: Option<u32>,
    /// The most completion queues.
    pub max_cq: u32,
    /// The deepest completion queue.
    pub max_cqe: u32,
    /// The most memory regions.
    pub max_mr: u32,
    /// The most memory windows.
    pub max_mw: u32,
    /// The most protection domains.
    pub max_pd: u32,
    /// The most address handles.
    pub max_ah: u32,
    /// The most READs and atomics that a QP serves at once.
    pub max_qp_rd_atom: u8,
    /// The most READs and atomics that a QP has outstanding.
    pub max_qp_init_rd_atom: u8,
    /// The most shared receive queues.
    pub max_srq: u32,
    /// The deepest shared receive queue.
    pub max_srq_wr: u32,
    /// The most scatter entries in a shared receive.
    pub max_srq_sge: u32,
    /// The most multicast groups.
    pub max_mcast_grp: u32,
    /// The most QPs attached to one multicast group.
    pub max_mcast_qp_attach: u32,
    /// The longest that the device delays an ACK: 4.096 µs × 2 to this power.
    pub local_ca_ack_delay: u8,
}

crate::verbs_enum! {
    /// The largest payload of one packet.
    #[derive(Default, PartialOrd, Ord)]
    Mtu {
        /// 256 bytes.
        Mtu256 = 1 => "256",
        /// 512 bytes.
        Mtu512 = 2 => "512",
        /// 1024 bytes, the most that a 1500-byte Ethernet carries.
        #[default]
        Mtu1024 = 3 => "1024",
        /// 2048 bytes.
        Mtu2048 = 4 => "2048",
        /// 4096 bytes.
        Mtu4096 = 5 => "4096",
    }
}

impl Mtu {
    /// The size in bytes.
    pub const fn bytes(self) -> u32 {
        128 << self as u32
    }

    /// The largest MTU of at most `bytes`.
    pub fn at_most(bytes: u32) -> Option<Self> {
        Self::from_raw((bytes.min(4096) / 128).checked_ilog2()?)
    }
}

crate::verbs_enum! {
    /// A port's logical state.
    #[derive(Default)]
    PortState {
        /// No link.
        #[default]
        Down = 1 => "DOWN",
        /// A link, waiting for a subnet manager.
        Init = 2 => "INIT",
        /// Configured, but not yet forwarding.
        Armed = 3 => "ARMED",
        /// Working.
        Active = 4 => "ACTIVE",
        /// Working, but recovering from a link error.
        ActiveDefer = 5 => "ACTIVE_DEFER",
    }
}

crate::verbs_enum! {
    /// What a port is plugged into.
    #[derive(Default)]
    LinkLayer {
        /// InfiniBand: peers are addressed by LID.
        InfiniBand = 1 => "InfiniBand",
        /// Ethernet: peers are addressed by GID.
        #[default]
        Ethernet = 2 => "Ethernet",
    }
}

/// A port's state and limits.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortAttr {
    /// The logical state.
    pub state: PortState,
    /// The physical state, as InfiniBand numbers it: 2 polling, 3 disabled, 5 link up.
    pub phys_state: u8,
    /// The kind of network.
    pub link_layer: LinkLayer,
    /// The largest MTU that the port can have.
    pub max_mtu: Mtu,
    /// The largest MTU that the network carries now.
    pub active_mtu: Mtu,
    /// The longest message, in bytes.
    pub max_msg_size: u32,
    /// The size of the GID table, holes included.
    pub gid_table_len: u32,
    /// The size of the partition key table.
    pub pkey_table_len: u16,
    /// The port's LID; 0 on Ethernet.
    pub lid: u16,
    /// The subnet manager's LID; 0 on Ethernet.
    pub sm_lid: u16,
    /// The lane count, in libibverbs' encoding.
    pub active_width: u8,
    /// The lane speed, in libibverbs' encoding.
    pub active_speed: u8,
    /// Whether every path needs a global route: on Ethernet, and on InfiniBand where virtual functions share a LID.
    pub grh_required: bool,
}

#[cfg(test)]
mod tests {
    use super::Mtu;

    #[test]
    fn the_largest_mtu_that_fits_is_chosen() {
        assert_eq!(Mtu::at_most(0), None);
        assert_eq!(Mtu::at_most(255), None);
        assert_eq!(Mtu::at_most(256), Some(Mtu::Mtu256));
        assert_eq!(Mtu::at_most(1420), Some(Mtu::Mtu1024));
        assert_eq!(Mtu::at_most(65_536).map(Mtu::bytes), Some(4096));
    }
}
