//! Devices, ports and addresses.

use std::ffi::c_int;

use ferroce_provider::{
    AhAttr, Capabilities, DeviceAttr, Gid, GidEntry, GidType, GlobalRoute, LinkLayer, Mtu, PortAttr, PortState,
};

use super::both_ways;
use crate::*;

impl From<Gid> for ibv_gid {
    fn from(gid: Gid) -> Self {
        Self { raw: gid.0 }
    }
}

impl From<ibv_gid> for Gid {
    fn from(gid: ibv_gid) -> Self {
        Self(gid.raw)
    }
}

both_ways! {
    c: ibv_global_route, route: GlobalRoute;
    same: flow_label sgid_index hop_limit traffic_class;
    to_c: { dgid: route.dgid.into(), }
    from_c: { dgid: c.dgid.into(), }
}

both_ways! {
    c: ibv_ah_attr, av: AhAttr;
    same: dlid sl src_path_bits static_rate;
    to_c: { port_num: av.port, is_global: av.grh.is_some().into(), grh: (&av.grh.unwrap_or_default()).into(), }
    from_c: { port: c.port_num, grh: (c.is_global != 0).then(|| (&c.grh).into()), }
}

// The vocabulary's entry does not know its port: whoever makes a C entry sets `port_num`.
both_ways! {
    c: ibv_gid_entry, entry: GidEntry;
    same: ;
    to_c: { gid: entry.gid.into(), gid_index: entry.index, gid_type: entry.gid_type as u32, ndev_ifindex: entry.ifindex, }
    from_c: {
        gid: c.gid.into(),
        index: c.gid_index,
        gid_type: GidType::from_raw(c.gid_type).unwrap_or_default(),
        ifindex: c.ndev_ifindex,
    }
}

both_ways! {
    c: ibv_port_attr, port: PortAttr;
    same: phys_state lid sm_lid active_width active_speed;
    to_c: {
        state: port.state as u32,
        link_layer: port.link_layer as u8,
        max_mtu: port.max_mtu as u32,
        active_mtu: port.active_mtu as u32,
        max_msg_sz: port.max_msg_size,
        gid_tbl_len: signed(port.gid_table_len),
        pkey_tbl_len: port.pkey_table_len,
        max_vl_num: 1,
        active_speed_ex: port.active_speed.into(),
        port_cap_flags: IBV_PORT_CM_SUP | flag(port.link_layer == LinkLayer::Ethernet, IBV_PORT_IP_BASED_GIDS),
        flags: flag(port.grh_required || port.link_layer == LinkLayer::Ethernet, IBV_QPF_GRH_REQUIRED),
    }
    from_c: {
        state: PortState::from_raw(c.state).unwrap_or(PortState::Down),
        // Drivers from before RoCE leave this unspecified.
        link_layer: LinkLayer::from_raw(c.link_layer.into()).unwrap_or(LinkLayer::InfiniBand),
        max_mtu: Mtu::from_raw(c.max_mtu).unwrap_or(Mtu::Mtu256),
        active_mtu: Mtu::from_raw(c.active_mtu).unwrap_or(Mtu::Mtu256),
        max_msg_size: c.max_msg_sz,
        gid_table_len: unsigned(c.gid_tbl_len),
        pkey_table_len: c.pkey_tbl_len,
        grh_required: c.flags & IBV_QPF_GRH_REQUIRED != 0,
    }
}

/// Calls `$each` with the limits that C counts in an `int` of the same name.
macro_rules! for_limits {
    ($each:ident) => {
        $each!(max_qp max_qp_wr max_sge max_sge_rd max_cq max_cqe max_mr max_mw max_pd max_ah max_srq max_srq_wr
            max_srq_sge max_mcast_grp max_mcast_qp_attach)
    };
}

const TYPE_2_WINDOWS: u32 = IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B;

impl From<&DeviceAttr> for ibv_device_attr_ex {
    fn from(device: &DeviceAttr) -> Self {
        let has = |capability| device.capabilities.contains(capability);
        let mut base = ibv_device_attr {
            fw_ver: write_c_string(&device.firmware),
            node_guid: device.guid.to_be(),
            sys_image_guid: device.guid.to_be(),
            max_mr_size: device.max_mr_size,
            page_size_cap: !0xfff,
            vendor_id: device.vendor_id,
            vendor_part_id: device.vendor_part_id,
            device_cap_flags: IBV_DEVICE_PORT_ACTIVE_EVENT
                | IBV_DEVICE_SYS_IMAGE_GUID
                | IBV_DEVICE_RC_RNR_NAK_GEN
                | flag(has(Capabilities::SRQ_RESIZE), IBV_DEVICE_SRQ_RESIZE)
                | flag(has(Capabilities::MW_TYPE_1), IBV_DEVICE_MEM_WINDOW)
                | flag(has(Capabilities::MW_TYPE_2), IBV_DEVICE_MEM_WINDOW_TYPE_2B | IBV_DEVICE_MEM_MGT_EXTENSIONS),
            max_qp_rd_atom: device.max_qp_rd_atom.into(),
            max_qp_init_rd_atom: device.max_qp_init_rd_atom.into(),
            max_res_rd_atom: signed(device.max_qp.saturating_mul(device.max_qp_rd_atom.into())),
            max_total_mcast_qp_attach: signed(device.max_mcast_grp.saturating_mul(device.max_mcast_qp_attach)),
            atomic_cap: flag(has(Capabilities::ATOMICS), IBV_ATOMIC_HCA),
            max_pkeys: 1,
            local_ca_ack_delay: device.local_ca_ack_delay,
            phys_port_cnt: device.ports,
            ..Default::default()
        };
        macro_rules! copy {
            ($($limit:ident)*) => { $(base.$limit = signed(device.$limit);)* };
        }
        for_limits!(copy);

        let messages = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
        let odp_caps = ibv_odp_caps {
            general_caps: IBV_ODP_SUPPORT,
            rc_odp_caps: messages | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC,
            uc_odp_caps: messages | IBV_ODP_SUPPORT_WRITE,
            ud_odp_caps: messages,
        };
        Self {
            orig_attr: base,
            odp_caps: flag(has(Capabilities::ON_DEMAND_PAGING), odp_caps),
            completion_timestamp_mask: flag(has(Capabilities::CQ_TIMESTAMPS), u64::MAX),
            cq_mod_caps: flag(
                has(Capabilities::CQ_MODERATION),
                ibv_cq_moderation_caps { max_cq_count: u16::MAX, max_cq_period: 0xfff },
            ),
            hca_core_clock: device.clock_khz,
            device_cap_flags_ex: u64::from(base.device_cap_flags)
                | flag(has(Capabilities::ATOMIC_WRITE), IB_UVERBS_DEVICE_ATOMIC_WRITE),
            phys_port_cnt_ex: device.ports.into(),
            ..Self::default()
        }
    }
}

/// C keeps the name, the NUMA node and the completion vectors elsewhere.
impl From<&ibv_device_attr_ex> for DeviceAttr {
    fn from(c: &ibv_device_attr_ex) -> Self {
        let base = &c.orig_attr;
        let depth = |count: c_int| u8::try_from(unsigned(count)).unwrap_or(u8::MAX);
        let has = |flags| base.device_cap_flags & flags != 0;
        let mut device = Self::default();
        macro_rules! copy {
            ($($limit:ident)*) => { $(device.$limit = unsigned(base.$limit);)* };
        }
        for_limits!(copy);
        device.firmware = read_c_string(&base.fw_ver);
        device.guid = u64::from_be(base.node_guid);
        device.vendor_id = base.vendor_id;
        device.vendor_part_id = base.vendor_part_id;
        device.ports = base.phys_port_cnt;
        device.clock_khz = c.hca_core_clock;
        device.max_mr_size = base.max_mr_size;
        device.max_qp_rd_atom = depth(base.max_qp_rd_atom);
        device.max_qp_init_rd_atom = depth(base.max_qp_init_rd_atom);
        device.local_ca_ack_delay = base.local_ca_ack_delay;
        device.capabilities = flag(base.atomic_cap != IBV_ATOMIC_NONE, Capabilities::ATOMICS)
            | flag(has(IBV_DEVICE_MEM_WINDOW), Capabilities::MW_TYPE_1)
            | flag(has(TYPE_2_WINDOWS), Capabilities::MW_TYPE_2)
            | flag(has(IBV_DEVICE_SRQ_RESIZE), Capabilities::SRQ_RESIZE)
            | flag(c.device_cap_flags_ex & IB_UVERBS_DEVICE_ATOMIC_WRITE != 0, Capabilities::ATOMIC_WRITE)
            | flag(c.completion_timestamp_mask != 0, Capabilities::CQ_TIMESTAMPS)
            | flag(c.cq_mod_caps.max_cq_count != 0, Capabilities::CQ_MODERATION)
            | flag(c.odp_caps.general_caps & IBV_ODP_SUPPORT != 0, Capabilities::ON_DEMAND_PAGING);
        device
    }
}

fn flag<T: Default>(set: bool, bits: T) -> T {
    if set { bits } else { T::default() }
}

fn signed(count: u32) -> c_int {
    c_int::try_from(count).unwrap_or(c_int::MAX)
}

/// Some drivers report "no limit" as an unsigned value that C's `int` shows as negative.
fn unsigned(count: c_int) -> u32 {
    count.cast_unsigned()
}
