//! What the library asks of a device when it connects a QP.

use ferroce::{Errno, GidType, LinkLayer, Mtu, PortState, QpOptions, QpState};

use crate::fails;
use crate::mock::{Mock, State, gid};

fn qp(options: QpOptions, change: impl FnOnce(&mut State)) -> ferroce::Result<(std::sync::Arc<Mock>, ferroce::RcQp)> {
    let (mock, device) = Mock::with(false, change);
    Ok((mock, device.alloc_pd()?.rc_qp(&device.create_cq(1)?, &options)?))
}

#[test]
fn both_ends_agree_on_the_lesser_limits() {
    let (_, mut big) = qp(QpOptions::new(), |_| {}).unwrap();
    let (_, mut small) = qp(QpOptions::new(), |state| {
        (state.port.active_mtu, state.max_inline) = (Mtu::Mtu1024, 60);
        (state.device.max_qp_init_rd_atom, state.device.max_qp_rd_atom) = (8, 2);
    })
    .unwrap();
    big.connect(&small.endpoint()).unwrap();
    small.connect(&big.endpoint()).unwrap();
    let [ours, theirs] = [&big, &small].map(|qp| qp.query().unwrap());
    assert_eq!([ours.path_mtu, theirs.path_mtu], [Some(Mtu::Mtu1024); 2]);
    assert_eq!([ours.max_rd_atomic, theirs.max_dest_rd_atomic], [Some(2); 2]);
    assert_eq!([ours.max_dest_rd_atomic, theirs.max_rd_atomic], [Some(8); 2]);
    assert_eq!((ours.sq_psn, ours.rq_psn), (theirs.rq_psn, theirs.sq_psn));
    assert_eq!([big.max_inline(), small.max_inline()], [32; 2]);
}

#[test]
fn the_gid_index_is_looked_up_when_the_qp_connects() {
    let options = QpOptions::new().port(2).traffic_class(106).service_level(3);
    let (mock, mut qp) = qp(options, |_| {}).unwrap();
    mock.state().gids = vec![gid(3, "10.9.9.9")];
    fails(qp.connect(&qp.endpoint()), Errno::EADDRNOTAVAIL, "no ROCE_V2 GID for 10.0.0.1");
    mock.state().gids.push(gid(7, "10.0.0.1"));
    qp.connect(&qp.endpoint()).unwrap();
    let path = qp.query().unwrap().av.unwrap();
    let route = path.grh.unwrap();
    assert_eq!((path.port, path.sl, route.sgid_index, route.traffic_class), (2, 3, 7, 106));
}

#[test]
fn infiniband_is_addressed_by_lid_within_a_subnet() {
    let infiniband = |lid, address: &str| {
        let made = qp(QpOptions::new(), |state| {
            (state.port.link_layer, state.port.lid, state.gids) = (LinkLayer::InfiniBand, lid, vec![gid(0, address)]);
            state.gids[0].gid_type = GidType::InfiniBand;
        });
        made.unwrap().1
    };
    for (address, routed) in [("fe80::2", false), ("fec0::2", true)] {
        let mut ours = infiniband(4, "fe80::1");
        ours.connect(&infiniband(9, address).endpoint()).unwrap();
        let path = ours.query().unwrap().av.unwrap();
        assert_eq!((path.dlid, path.grh.is_some()), (9, routed));
    }
    let (_, mut ethernet) = qp(QpOptions::new(), |_| {}).unwrap();
    fails(ethernet.connect(&infiniband(9, "fe80::2").endpoint()), Errno::EINVAL, "link layer");
}

#[test]
fn what_cannot_work_is_refused_before_the_qp_moves() {
    let made = |options| qp(options, |_| {}).map(|(_, qp)| qp);
    fails(qp(QpOptions::new(), |state| state.port.state = PortState::Down).map(drop), Errno::ENETDOWN, "is DOWN");
    fails(made(QpOptions::new().retry_count(8)), Errno::EINVAL, "retry_count is at most 7");
    fails(made(QpOptions::new().initiator_depth(17)), Errno::EINVAL, "initiator_depth 17 exceeds the 16");
    fails(made(QpOptions::new().psn(1 << 24)), Errno::EINVAL, "24 bits");
    fails(made(QpOptions::new().max_inline(257)), Errno::EINVAL, "inline");

    let mut ours = made(QpOptions::new()).unwrap();
    let (_, v6) = qp(QpOptions::new(), |state| state.gids = vec![gid(1, "2001:db8::1")]).unwrap();
    fails(ours.connect(&v6.endpoint()), Errno::EINVAL, "IP version");
    assert_eq!(ours.state().unwrap(), QpState::Init);
    ours.connect(&ours.endpoint()).unwrap();
    fails(ours.connect(&ours.endpoint()), Errno::EINVAL, "reset it");
}

#[test]
fn infiniband_has_a_global_route_if_either_port_requires_one() {
    let infiniband = |grh_required| {
        let made = qp(QpOptions::new(), |state| {
            (state.port.link_layer, state.port.grh_required) = (LinkLayer::InfiniBand, grh_required);
            state.gids[0].gid_type = GidType::InfiniBand;
        });
        made.unwrap().1
    };
    for (ours, theirs) in [(false, false), (true, false), (false, true)] {
        let mut qp = infiniband(ours);
        qp.connect(&ferroce::Endpoint::from_bytes(&infiniband(theirs).endpoint().to_bytes()).unwrap()).unwrap();
        assert_eq!(qp.query().unwrap().av.unwrap().grh.is_some(), ours || theirs);
    }
}

#[test]
fn destinations_read_the_gid_table_again_only_when_the_address_has_moved() {
    let (mock, device) = Mock::open(false);
    let qp = device.alloc_pd().unwrap().ud_qp(&device.create_cq(1).unwrap(), &QpOptions::new()).unwrap();
    let reads_for_ten = || {
        mock.state().table_reads = 0;
        (0..10).for_each(|_| drop(qp.destination(&qp.endpoint()).unwrap()));
        mock.state().table_reads
    };
    assert_eq!([reads_for_ten(), reads_for_ten()], [1, 0]);
    mock.state().gids = vec![gid(3, "10.9.9.9"), gid(7, "10.0.0.1")];
    assert_eq!([reads_for_ten(), reads_for_ten()], [1, 0]);
}
