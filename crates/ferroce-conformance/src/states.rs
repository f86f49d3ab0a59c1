//! The QP state machine.

use anyhow::Result;
use ferroce::{Errno, EventKind, LinkLayer, QpAttr, QpState, RcQp, Request, WcOpcode, WcStatus, raw};

use crate::side::{MOMENT, PATIENCE, Side, connect, exchange, rc_pair, rc_pair_with, refused, uc_pair};
use crate::{gaps, ud};

cases! {
    a_query_returns_what_was_set,
    a_missing_attribute_is_named_and_nothing_changes,
    a_state_cannot_be_skipped,
    a_bad_path_is_explained,
    a_read_depth_above_the_limit_is_named,
    a_send_before_rts_is_refused_and_never_sent,
    the_first_packet_in_rtr_is_an_event,
    a_drained_queue_holds_sends_until_it_resumes,
    a_datagram_qp_resumes_from_a_send_error,
    an_unreliable_connection_resumes_from_a_send_error,
    a_reset_qp_connects_again,
    a_reset_discards_requests_and_completions,
    a_dropped_qp_takes_its_events_along,
}

fn a_query_returns_what_was_set(a: &mut Side, b: &mut Side) -> Result<()> {
    let (qp, peer) = rc_pair_with(a, b, |options| {
        options.psn(0x12_3456).retry_count(5).rnr_retry(4).min_rnr_timer(9).initiator_depth(4).traffic_class(0x68)
    })?;
    let attr = qp.query()?;
    assert_eq!((attr.state, attr.dest_qp_num), (Some(QpState::Rts), Some(peer.qp_num())));
    assert_eq!((attr.sq_psn, attr.rq_psn, attr.timeout), (Some(0x12_3456), Some(0x12_3456), Some(18)));
    assert_eq!((attr.retry_cnt, attr.rnr_retry, attr.min_rnr_timer), (Some(5), Some(4), Some(9)));
    assert_eq!((attr.max_rd_atomic, attr.max_dest_rd_atomic, attr.qkey), (Some(4), Some(4), None));
    if let Some(route) = attr.av.expect("a path").grh {
        assert_eq!((route.dgid, route.traffic_class), (peer.endpoint().gid, 0x68));
    }
    Ok(())
}

/// A QP in INIT, the attributes that would move it to RTR, and its peer, which is connected to it.
fn before_rtr(a: &Side, b: &Side) -> Result<(RcQp, QpAttr, RcQp)> {
    let (qp, mut peer) = (a.pd.rc_qp(&a.cq, &a.options())?, b.pd.rc_qp(&b.cq, &b.options())?);
    peer.connect(&qp.endpoint())?;
    // Both ends have the same GID index, so the peer's path to us is ours to it, but for the address.
    let (theirs, mut rtr) = (peer.query()?, QpAttr::to_state(QpState::Rtr));
    (rtr.av, rtr.path_mtu, rtr.min_rnr_timer) = (theirs.av, theirs.path_mtu, theirs.min_rnr_timer);
    rtr.av.iter_mut().for_each(|av| av.dlid = peer.endpoint().lid);
    if let Some(route) = rtr.av.as_mut().and_then(|av| av.grh.as_mut()) {
        route.dgid = peer.endpoint().gid;
    }
    (rtr.dest_qp_num, rtr.rq_psn, rtr.max_dest_rd_atomic) = (Some(peer.qp_num()), Some(peer.endpoint().psn), Some(1));
    Ok((qp, rtr, peer))
}

fn a_missing_attribute_is_named_and_nothing_changes(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, rtr, _peer) = before_rtr(a, b)?;
    let (mut missing, mut surplus) = (rtr, rtr);
    (missing.min_rnr_timer, surplus.sq_psn) = (None, Some(0));
    refused(qp.modify(&missing), Errno::EINVAL, "IBV_QP_MIN_RNR_TIMER");
    refused(qp.modify(&surplus), Errno::EINVAL, "IBV_QP_SQ_PSN");
    assert_eq!(qp.state()?, QpState::Init);
    Ok(qp.modify(&rtr)?)
}

fn a_state_cannot_be_skipped(a: &mut Side, _: &mut Side) -> Result<()> {
    let mut qp = a.pd.rc_qp(&a.cq, &a.options())?;
    refused(qp.modify(&QpAttr::to_state(QpState::Rts)), Errno::EINVAL, "from INIT to RTS");
    Ok(())
}

fn a_bad_path_is_explained(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, rtr, _peer) = before_rtr(a, b)?;
    let mut with_route = |route| {
        let mut attr = rtr;
        attr.av.as_mut().expect("a path").grh = route;
        qp.modify(&attr)
    };
    if a.device.query_port(a.device.port())?.link_layer == LinkLayer::Ethernet {
        refused(with_route(None), Errno::EINVAL, "is_global");
    }
    let mut route = rtr.av.and_then(|av| av.grh).unwrap_or_default();
    route.sgid_index = u8::try_from(a.device.gids(a.device.port())?.last().expect("a GID").index + 1)?;
    // Kernels differ in the errno.
    let error = with_route(Some(route)).expect_err("the entry is empty");
    assert!(error.reason().contains(&format!(" {} ", route.sgid_index)) && error.reason().contains("GID"), "{error}");
    Ok(())
}

fn a_read_depth_above_the_limit_is_named(a: &mut Side, b: &mut Side) -> Result<()> {
    gaps::READ_DEPTH.skip(a)?;
    let (mut qp, mut rtr, _peer) = before_rtr(a, b)?;
    let depth = a.device.attr().max_qp_rd_atom + 1;
    rtr.max_dest_rd_atomic = Some(depth);
    refused(qp.modify(&rtr), Errno::EINVAL, &format!("max_dest_rd_atomic {depth}"));
    Ok(())
}

fn a_send_before_rts_is_refused_and_never_sent(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, peer) = (a.pd.rc_qp(&a.cq, &a.options())?, b.pd.rc_qp(&b.cq, &b.options())?);
    refused(qp.send((), 1), Errno::EINVAL, "RTS");
    let empty = raw::SendWr::new(0, raw::SendOp::Send, &[], raw::SendFlags::empty());
    // SAFETY: the handle is live, and the request has no memory.
    let outcome = unsafe { a.device.as_raw().post_send(qp.as_raw(), &[empty]) };
    assert!(outcome.is_err_and(|refusal| refusal.posted == 0 && refusal.error.reason().contains("RTS")));
    let (mut qp, mut peer) = connect(qp, peer)?;
    exchange((a, &mut qp), (b, &mut peer), 8)
}

fn the_first_packet_in_rtr_is_an_event(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, rtr, mut peer) = before_rtr(a, b)?;
    qp.modify(&rtr)?;
    exchange((b, &mut peer), (a, &mut qp), 8)?;
    gaps::QP_EVENTS.skip(a)?;
    a.gets_event(EventKind::CommEstablished, qp.subject())
}

fn a_drained_queue_holds_sends_until_it_resumes(a: &mut Side, b: &mut Side) -> Result<()> {
    gaps::DRAIN.skip(a)?;
    let (mut qp, mut peer) = rc_pair(a, b)?;
    exchange((a, &mut qp), (b, &mut peer), 8)?;
    qp.drain()?;
    a.gets_event(EventKind::SqDrained, qp.subject())?;
    assert_eq!(qp.state()?, QpState::SqDrained);
    peer.recv((), 2)?;
    qp.send((), 1)?;
    b.stays_quiet();
    // Receiving goes on.
    exchange((b, &mut peer), (a, &mut qp), 8)?;
    qp.resume()?;
    if gaps::RESUME.on(a) {
        qp.post(Request::write((), b.source(1)?.remote()).unsignaled())?;
    }
    let _ = (a.succeeds(1, WcOpcode::Send)?, b.succeeds(2, WcOpcode::Recv)?);
    Ok(())
}

fn a_datagram_qp_resumes_from_a_send_error(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut peer) = (a.pd.ud_qp(&a.cq, &a.options())?, b.pd.ud_qp(&b.cq, &b.options())?);
    let (there, back) = (qp.destination(&peer.endpoint())?, peer.destination(&qp.endpoint())?);
    qp.post_batch(&mut vec![Request::send(a.foreign(8)?).to(&there).id(1), Request::send(()).to(&there).id(2)])?;
    let _ = (a.fails_unsent(1, WcStatus::LocalProtection)?, a.fails(2, WcStatus::Flushed)?);
    gaps::SEND_ERROR_STATE.skip(a)?;
    assert_eq!(qp.state()?, QpState::SqError);
    let _ = ud::deliver((b, &mut peer), (a, &mut qp), &back, 8)?;
    qp.resume()?;
    ud::deliver((a, &mut qp), (b, &mut peer), &there, 8).map(drop)
}

fn an_unreliable_connection_resumes_from_a_send_error(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut peer) = uc_pair(a, b)?;
    qp.send(a.foreign(8)?, 1)?;
    let _ = a.fails_unsent(1, WcStatus::LocalProtection)?;
    gaps::SEND_ERROR_STATE.skip(a)?;
    assert_eq!(qp.state()?, QpState::SqError);
    exchange((b, &mut peer), (a, &mut qp), 8)?;
    qp.resume()?;
    exchange((a, &mut qp), (b, &mut peer), 8)
}

fn a_reset_qp_connects_again(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut peer) = rc_pair(a, b)?;
    let numbers = (qp.qp_num(), peer.qp_num());
    for _ in 0..3 {
        exchange((a, &mut qp), (b, &mut peer), 10_000)?;
        qp.write(a.data(8)?, b.source(8).map(|gone| gone.remote())?, 1)?;
        let _ = a.fails(1, WcStatus::RemoteAccess)?;
        qp.reset()?;
        peer.reset()?;
        (qp, peer) = connect(qp, peer)?;
    }
    assert_eq!((qp.qp_num(), peer.qp_num()), numbers);
    exchange((b, &mut peer), (a, &mut qp), 8)
}

fn a_reset_discards_requests_and_completions(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut peer) = rc_pair(a, b)?;
    peer.recv((), 1)?;
    peer.recv(b.pd.alloc(8)?, 2)?;
    qp.send((), 3)?;
    let _ = a.succeeds(3, WcOpcode::Send)?;
    qp.reset()?;
    peer.reset()?;
    // The safe API would pass over a stale completion, so the provider is asked.
    // SAFETY: the handle is live.
    assert_eq!(unsafe { b.device.as_raw().poll_cq(b.cq.as_raw(), &mut [Default::default()]) }?, 0);
    let (mut qp, mut peer) = connect(qp, peer)?;
    exchange((a, &mut qp), (b, &mut peer), 100)
}

fn a_dropped_qp_takes_its_events_along(a: &mut Side, b: &mut Side) -> Result<()> {
    gaps::event_loop(b)?;
    gaps::DRAIN.skip(b)?;
    let (_qp, mut peer) = rc_pair(a, b)?;
    let (mut poll, mut ready) = (mio::Poll::new()?, mio::Events::with_capacity(1));
    poll.registry().register(&mut b.device, mio::Token(0), mio::Interest::READABLE)?;
    peer.drain()?;
    poll.poll(&mut ready, Some(PATIENCE))?;
    assert!(!ready.is_empty(), "no event came");
    drop(peer);
    assert_eq!(b.device.wait_event(MOMENT)?, None);
    Ok(())
}
