//! Identity, limits, and the errors of calls that cannot work.

use anyhow::Result;
use ferroce::{Capabilities, Device, DeviceKind, Errno, LinkLayer, PortState, raw};

use crate::side::{Side, refused};

cases! {
    reports_usable_limits,
    has_an_active_port_with_gids,
    a_missing_port_is_named,
    an_unknown_name_lists_the_devices,
    sizes_above_the_limits_are_named,
    objects_in_use_cannot_be_destroyed,
}

fn reports_usable_limits(a: &mut Side, _: &mut Side) -> Result<()> {
    let attr = a.device.attr();
    assert!(!attr.name.is_empty() && attr.guid != 0 && attr.ports >= 1 && attr.comp_vectors >= 1, "{attr:?}");
    assert!(attr.max_qp >= 2048 && attr.max_qp_wr >= 1024 && attr.max_cqe >= 4096 && attr.max_sge >= 4, "{attr:?}");
    assert!(attr.max_qp_rd_atom >= 4 && attr.max_qp_init_rd_atom >= 4 && attr.max_mr_size >= 1 << 30, "{attr:?}");
    assert!(attr.capabilities.contains(Capabilities::ATOMICS | Capabilities::MW_TYPE_1 | Capabilities::MW_TYPE_2));
    Ok(())
}

fn has_an_active_port_with_gids(a: &mut Side, _: &mut Side) -> Result<()> {
    let (port, gids) = (a.device.query_port(a.device.port())?, a.device.gids(a.device.port())?);
    assert_eq!((port.state, port.phys_state), (PortState::Active, 5));
    assert!(port.active_mtu <= port.max_mtu && port.max_msg_size >= 1 << 20, "{port:?}");
    assert_eq!(port.lid == 0, port.link_layer == LinkLayer::Ethernet);
    assert!(!gids.is_empty() && gids.is_sorted_by(|one, next| one.index < next.index), "{gids:?}");
    assert!(gids.iter().all(|entry| entry.index < port.gid_table_len && entry.gid.0 != [0; 16]), "{gids:?}");
    Ok(())
}

fn a_missing_port_is_named(a: &mut Side, _: &mut Side) -> Result<()> {
    for port in [0, a.device.attr().ports + 1] {
        refused(a.device.query_port(port), Errno::EINVAL, &format!("port {port}"));
        refused(a.device.gids(port), Errno::EINVAL, &format!("port {port}"));
    }
    Ok(())
}

fn an_unknown_name_lists_the_devices(a: &mut Side, _: &mut Side) -> Result<()> {
    let listed: Vec<_> = Device::list()?.into_iter().map(|info| info.name).collect();
    assert!(listed.iter().any(|name| name == a.device.name()) || a.device.kind() == DeviceKind::Custom, "{listed:?}");
    listed.iter().for_each(|name| refused(Device::open("no_such_0"), Errno::ENODEV, name));
    Ok(())
}

fn sizes_above_the_limits_are_named(a: &mut Side, _: &mut Side) -> Result<()> {
    let attr = a.device.attr();
    let too_many = |limit: u32| (limit + 1, (limit + 1).to_string());
    let (entries, text) = too_many(attr.max_cqe);
    refused(a.device.create_cq(entries), Errno::EINVAL, &text);
    let (depth, text) = too_many(attr.max_qp_wr);
    refused(a.pd.rc_qp(&a.cq, &a.options().recv_depth(depth)), Errno::EINVAL, &text);
    let (pieces, text) = too_many(attr.max_sge);
    refused(a.pd.rc_qp(&a.cq, &a.options().recv_sge(pieces)), Errno::EINVAL, &text);
    refused(a.pd.rc_qp(&a.cq, &a.options().max_inline(65_536)), Errno::EINVAL, "max_inline_data 65536");
    let (depth, text) = too_many(attr.max_srq_wr);
    refused(a.pd.srq(depth, 1), Errno::EINVAL, &text);
    Ok(())
}

fn objects_in_use_cannot_be_destroyed(a: &mut Side, _: &mut Side) -> Result<()> {
    let provider = a.device.as_raw();
    let caps = raw::QpCaps { max_send_wr: 1, max_send_sge: 1, ..Default::default() };
    // SAFETY: every handle is made here, and none is used after its destruction succeeds.
    unsafe {
        let (pd, channel) = (provider.alloc_pd()?, provider.create_channel()?);
        let mut cq_init = raw::CqInit::new(4);
        cq_init.channel = Some(channel);
        let (cq, srq) = (provider.create_cq(&cq_init)?.0, provider.create_srq(pd, &raw::SrqInit::new(4, 1))?.0);
        let mut qp_init = raw::QpInit::new(raw::QpType::Rc, cq, cq, caps);
        qp_init.srq = Some(srq);
        let qp = provider.create_qp(pd, &qp_init)?.handle;

        refused(provider.dealloc_pd(pd), Errno::EBUSY, "PD");
        refused(provider.destroy_channel(channel), Errno::EBUSY, "CQ");
        refused(provider.destroy_cq(cq), Errno::EBUSY, "QP");
        refused(provider.destroy_srq(srq), Errno::EBUSY, "QP");

        provider.destroy_qp(qp)?;
        provider.destroy_srq(srq)?;
        provider.destroy_cq(cq)?;
        provider.destroy_channel(channel)?;
        provider.dealloc_pd(pd)?;
    }
    Ok(())
}
