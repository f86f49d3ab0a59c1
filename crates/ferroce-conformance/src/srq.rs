//! Shared receive queues.

use anyhow::Result;
use ferroce::{Capabilities, Errno, EventKind, GRH_LEN, RcQp, Srq, WcOpcode};

use crate::gaps;
use crate::side::{MOMENT, PATIENCE, Side, connect, pattern, refused};

cases! {
    qps_draw_on_one_queue,
    datagrams_draw_on_it_too,
    an_empty_queue_makes_the_sender_wait,
    a_qp_with_one_has_no_receives_of_its_own,
    the_limit_fires_once,
    a_failed_qp_leaves_the_receives_to_the_others,
    a_qp_that_is_dropped_or_reset_gives_back_the_receives_that_it_used,
    a_dropped_datagram_qp_gives_its_receive_back_too,
    it_grows_and_keeps_its_receives,
}

fn pair(a: &Side, b: &Side, srq: &Srq) -> Result<(RcQp, RcQp)> {
    connect(a.pd.rc_qp(&a.cq, &a.options())?, b.pd.rc_qp(&b.cq, &b.options().srq(srq))?)
}

/// A queue of depth 16 that holds `count` receives, numbered from 0.
fn filled(b: &Side, count: u64) -> Result<Srq> {
    let srq = b.pd.srq(16, 1)?;
    for id in 0..count {
        srq.recv(b.pd.alloc(10_000)?, id)?;
    }
    Ok(srq)
}

/// A message from `qp` lands in the receive `id`, and completes on `peer`.
#[track_caller]
fn lands(a: &mut Side, b: &mut Side, (qp, peer): &mut (RcQp, RcQp), id: u64) -> Result<()> {
    qp.send(a.data(10_000)?, 100)?;
    let _ = a.succeeds(100, WcOpcode::Send)?;
    let received = b.succeeds(id, WcOpcode::Recv)?;
    assert_eq!((received.qp_num(), received.data()), (peer.qp_num(), &pattern(10_000)[..]));
    Ok(())
}

fn qps_draw_on_one_queue(a: &mut Side, b: &mut Side) -> Result<()> {
    let srq = filled(b, 6)?;
    let mut pairs = [pair(a, b, &srq)?, pair(a, b, &srq)?, pair(a, b, &srq)?];
    (0..6).try_for_each(|id| lands(a, b, &mut pairs[id % 3], id as u64))
}

fn datagrams_draw_on_it_too(a: &mut Side, b: &mut Side) -> Result<()> {
    let srq = filled(b, 1)?;
    let (mut qp, peer) = (a.pd.ud_qp(&a.cq, &a.options())?, b.pd.ud_qp(&b.cq, &b.options().srq(&srq))?);
    qp.send_to(a.data(8)?, &qp.destination(&peer.endpoint())?, 1)?;
    let datagram = b.succeeds(0, WcOpcode::Recv)?;
    assert_eq!((datagram.byte_len(), datagram.data()), (GRH_LEN + 8, &pattern(8)[..]));
    Ok(())
}

fn an_empty_queue_makes_the_sender_wait(a: &mut Side, b: &mut Side) -> Result<()> {
    let srq = filled(b, 0)?;
    let (mut qp, _peer) = pair(a, b, &srq)?;
    qp.send(a.data(8)?, 1)?;
    a.stays_quiet();
    srq.recv(b.pd.alloc(8)?, 2)?;
    let _ = (a.succeeds(1, WcOpcode::Send)?, b.succeeds(2, WcOpcode::Recv)?);
    Ok(())
}

fn a_qp_with_one_has_no_receives_of_its_own(a: &mut Side, b: &mut Side) -> Result<()> {
    let (_qp, mut peer) = pair(a, b, &filled(b, 0)?)?;
    refused(peer.recv((), 1), Errno::EINVAL, "shared");
    Ok(())
}

fn the_limit_fires_once(a: &mut Side, b: &mut Side) -> Result<()> {
    let srq = filled(b, 8)?;
    let mut pair = pair(a, b, &srq)?;
    srq.arm_limit(4)?;
    assert_eq!(srq.query()?.limit, 4);
    (0..3).try_for_each(|id| lands(a, b, &mut pair, id))?;
    assert!(!b.sees_event(EventKind::SrqLimitReached, srq.subject(), MOMENT)?);
    (3..6).try_for_each(|id| lands(a, b, &mut pair, id))?;
    b.gets_event(EventKind::SrqLimitReached, srq.subject())?;
    assert_eq!(srq.query()?.limit, 0);
    lands(a, b, &mut pair, 6)?;
    assert!(!b.sees_event(EventKind::SrqLimitReached, srq.subject(), MOMENT)?);
    Ok(())
}

fn a_failed_qp_leaves_the_receives_to_the_others(a: &mut Side, b: &mut Side) -> Result<()> {
    let srq = filled(b, 2)?;
    let (mut failing, mut healthy) = (pair(a, b, &srq)?, pair(a, b, &srq)?);
    failing.1.fail()?;
    if !gaps::QP_EVENTS.on(b) {
        b.gets_event(EventKind::QpLastWqeReached, failing.1.subject())?;
    }
    (0..2).try_for_each(|id| lands(a, b, &mut healthy, id))
}

fn a_qp_that_is_dropped_or_reset_gives_back_the_receives_that_it_used(a: &mut Side, b: &mut Side) -> Result<()> {
    let srq = filled(b, 4)?;
    let [mut dropped, mut reset, mut kept] = [pair(a, b, &srq)?, pair(a, b, &srq)?, pair(a, b, &srq)?];
    for (qp, _) in [&mut dropped, &mut kept, &mut reset] {
        qp.send(a.data(8)?, 100)?;
        let _ = a.succeeds(100, WcOpcode::Send)?;
    }
    drop(dropped);
    reset.1.reset()?;
    for id in 0..3 {
        assert_eq!(b.succeeds(id, WcOpcode::Recv)?.data(), pattern(8));
    }
    lands(a, b, &mut kept, 3)?;
    Ok(())
}

fn a_dropped_datagram_qp_gives_its_receive_back_too(a: &mut Side, b: &mut Side) -> Result<()> {
    let srq = filled(b, 1)?;
    let (mut qp, peer) = (a.pd.ud_qp(&a.cq, &a.options())?, b.pd.ud_qp(&b.cq, &b.options().srq(&srq))?);
    b.cq.arm(false)?;
    qp.send_to(a.data(8)?, &qp.destination(&peer.endpoint())?, 1)?;
    assert!(b.cq.wait_notification(PATIENCE)?);
    drop(peer);
    assert_eq!(b.succeeds(0, WcOpcode::Recv)?.data(), pattern(8));
    Ok(())
}

fn it_grows_and_keeps_its_receives(a: &mut Side, b: &mut Side) -> Result<()> {
    gaps::SRQ_RESIZE.unless(b.device.attr().capabilities.contains(Capabilities::SRQ_RESIZE), b)?;
    let srq = filled(b, 2)?;
    let mut pair = pair(a, b, &srq)?;
    srq.resize(100)?;
    assert!(srq.query()?.max_wr >= 100);
    for id in 2..100 {
        srq.recv((), id)?;
    }
    (0..2).try_for_each(|id| lands(a, b, &mut pair, id))
}
