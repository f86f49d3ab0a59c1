//! Every failed completion that a program can bring about on a reliable connection, and what follows it.

use anyhow::Result;
use ferroce::{
    Access, Errno, EventKind, Local, Mtu, QpOptions, QpState, RcQp, RemoteRegion, Request, WcOpcode, WcStatus,
};

use crate::gaps;
use crate::side::{REMOTE, Side, connect, eventually, pattern, rc_pair, rc_pair_with, refused};

cases! {
    a_short_receive_fails_both_sides,
    a_bad_local_key_fails_even_an_unsignaled_request,
    a_read_into_a_bad_key_fails_locally,
    a_bad_receive_key_is_the_peers_fault,
    a_wrong_remote_key_is_refused,
    a_deregistered_key_is_refused,
    a_key_of_another_domain_is_refused,
    a_range_past_the_region_is_refused_whole,
    each_operation_needs_its_right,
    a_qp_serves_only_what_it_allows,
    a_refused_write_with_immediate_fails_the_receive,
    an_unaligned_atomic_is_invalid,
    differing_mtus_fail_at_the_first_long_message,
    a_peer_that_is_gone_exhausts_the_retries,
    a_peer_still_in_init_exhausts_the_retries,
    no_receive_exhausts_the_rnr_retries,
    a_failure_flushes_all_other_work_in_order,
    work_posted_after_a_failure_is_flushed,
}

#[track_caller]
fn comes_to_fail(qp: &RcQp) -> Result<()> {
    eventually(|| Ok(qp.state()? == QpState::Error))
}

fn a_short_receive_fails_both_sides(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut peer) = rc_pair(a, b)?;
    let memory = b.pd.expose(200, REMOTE)?;
    peer.recv(memory.span(..99)?, 2)?;
    qp.send(a.data(100)?, 1)?;
    let _ = b.fails_locally(2, WcStatus::LocalLength)?;
    let _ = a.fails_as(1, &gaps::LOCAL_STATUS.allows(a, WcStatus::RemoteInvalidRequest, WcStatus::RemoteOperation))?;
    assert_eq!(memory.to_vec(99..)?, [0; 101]);
    comes_to_fail(&qp)?;
    comes_to_fail(&peer)
}

fn a_bad_local_key_fails_even_an_unsignaled_request(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut peer) = rc_pair(a, b)?;
    peer.recv(b.pd.alloc(8)?, 2)?;
    qp.post(Request::send(a.foreign(8)?.freeze()).unsignaled().id(1))?;
    assert_eq!(a.fails_unsent(1, WcStatus::LocalProtection)?.qp_num(), qp.qp_num());
    b.stays_quiet();
    assert_eq!(peer.state()?, QpState::Rts);
    comes_to_fail(&qp)
}

fn a_read_into_a_bad_key_fails_locally(a: &mut Side, b: &mut Side) -> Result<()> {
    let ((mut qp, _peer), source) = (rc_pair(a, b)?, b.source(8)?);
    qp.read(a.foreign(8)?, source.remote(), 1)?;
    assert_eq!(a.fails(1, WcStatus::LocalProtection)?.local().bytes(), Some(&[0; 8][..]));
    Ok(())
}

fn a_bad_receive_key_is_the_peers_fault(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut peer) = rc_pair(a, b)?;
    peer.recv(b.foreign(8)?, 2)?;
    qp.send(a.data(8)?, 1)?;
    let _ = b.fails_locally(2, WcStatus::LocalProtection)?;
    a.fails(1, WcStatus::RemoteOperation).map(drop)
}

/// A WRITE, a READ and an atomic of 8 bytes, each with the right that it needs.
type Operation = fn(Local, RemoteRegion) -> Request<'static>;
const OPERATIONS: [(Operation, Access); 3] = [
    (|local, remote| Request::write(local, remote), Access::REMOTE_WRITE),
    (|local, remote| Request::read(local, remote), Access::REMOTE_READ),
    (|local, remote| Request::fetch_add(local, remote, 1), Access::REMOTE_ATOMIC),
];

/// On a new connection, the request fails for its access, and the peer learns of that by an event.
#[track_caller]
fn is_denied(a: &mut Side, b: &mut Side, request: Request<'_>) -> Result<()> {
    let (mut qp, peer) = rc_pair(a, b)?;
    qp.post(request.id(1))?;
    let _ = a.fails(1, WcStatus::RemoteAccess)?;
    if !gaps::QP_EVENTS.on(b) {
        b.gets_event(EventKind::QpAccessError, peer.subject())?;
    }
    comes_to_fail(&qp)?;
    comes_to_fail(&peer)
}

#[track_caller]
fn all_are_denied(a: &mut Side, b: &mut Side, remote: RemoteRegion) -> Result<()> {
    for (operation, _) in OPERATIONS {
        is_denied(a, b, operation(a.pd.alloc(8)?.into(), remote))?;
    }
    Ok(())
}

fn a_wrong_remote_key_is_refused(a: &mut Side, b: &mut Side) -> Result<()> {
    let target = b.source(8)?;
    all_are_denied(a, b, RemoteRegion { rkey: target.remote().rkey ^ 1, ..target.remote() })?;
    assert_eq!(target.to_vec(..)?, pattern(8));
    Ok(())
}

fn a_deregistered_key_is_refused(a: &mut Side, b: &mut Side) -> Result<()> {
    let remote = b.source(8)?.remote();
    all_are_denied(a, b, remote)
}

fn a_key_of_another_domain_is_refused(a: &mut Side, b: &mut Side) -> Result<()> {
    let target = b.device.alloc_pd()?.expose(8, REMOTE)?;
    all_are_denied(a, b, target.remote())
}

fn a_range_past_the_region_is_refused_whole(a: &mut Side, b: &mut Side) -> Result<()> {
    let len = 3 * a.mtu()?;
    let target = b.pd.expose(len, REMOTE)?;
    let RemoteRegion { addr, rkey, .. } = target.remote();
    all_are_denied(a, b, RemoteRegion::new(addr - 8, 8, rkey))?;
    all_are_denied(a, b, RemoteRegion::new(addr + len as u64, 8, rkey))?;
    is_denied(a, b, Request::write(a.data(len)?, RemoteRegion::new(addr + 1, len, rkey)))?;
    assert_eq!(target.to_vec(..)?, vec![0; len]);
    Ok(())
}

fn each_operation_needs_its_right(a: &mut Side, b: &mut Side) -> Result<()> {
    for (operation, right) in OPERATIONS {
        let target = b.pd.expose(8, REMOTE - right)?;
        is_denied(a, b, operation(a.data(8)?.into(), target.remote()))?;
        assert_eq!(target.load_u64_le(0)?, 0);
    }
    Ok(())
}

fn a_qp_serves_only_what_it_allows(a: &mut Side, b: &mut Side) -> Result<()> {
    let target = b.pd.expose(8, REMOTE)?;
    for (operation, right) in OPERATIONS {
        let (mut qp, _peer) = rc_pair_with(a, b, |options| options.allow(REMOTE - right))?;
        qp.post(operation(a.data(8)?.into(), target.remote()).id(1))?;
        // No source at hand records which of the two ConnectX gives.
        let _ = a.fails_as(1, &[WcStatus::RemoteInvalidRequest, WcStatus::RemoteAccess])?;
    }
    assert_eq!(target.load_u64_le(0)?, 0);
    Ok(())
}

fn a_refused_write_with_immediate_fails_the_receive(a: &mut Side, b: &mut Side) -> Result<()> {
    let ((mut qp, mut peer), target) = (rc_pair(a, b)?, b.pd.expose(8, Access::REMOTE_READ)?);
    peer.recv((), 2)?;
    qp.post(Request::write(a.data(8)?, target.remote()).imm(1).id(1))?;
    let _ = a.fails(1, WcStatus::RemoteAccess)?;
    // NICs give either of these two.
    let mut statuses = gaps::RECEIVE_STATUS.allows(b, WcStatus::LocalAccess, WcStatus::RemoteAccess);
    statuses.push(WcStatus::LocalProtection);
    b.fails_as(2, &statuses).map(drop)
}

fn an_unaligned_atomic_is_invalid(a: &mut Side, b: &mut Side) -> Result<()> {
    let ((mut qp, peer), target) = (rc_pair(a, b)?, b.pd.expose(16, REMOTE)?);
    let posted = qp.post(Request::fetch_add(a.data(8)?, target.remote().slice(4..)?, 1).id(1));
    if gaps::UNALIGNED_ATOMIC.on(a) {
        refused(posted, Errno::EINVAL, "8-byte aligned");
        return gaps::UNALIGNED_ATOMIC.skip(a);
    }
    posted?;
    let _ = a.fails(1, WcStatus::RemoteInvalidRequest)?;
    assert_eq!(target.to_vec(..)?, [0; 16]);
    comes_to_fail(&peer)
}

fn differing_mtus_fail_at_the_first_long_message(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut peer) = (a.pd.rc_qp(&a.cq, &a.options())?, b.pd.rc_qp(&b.cq, &b.options())?);
    let mut understated = qp.endpoint();
    understated.mtu = Mtu::Mtu256;
    qp.connect(&peer.endpoint())?;
    peer.connect(&understated)?;
    let (len, target) = (3 * a.mtu()?, b.pd.expose(3 * a.mtu()?, REMOTE)?);
    qp.write(a.data(200)?, target.remote(), 1)?;
    qp.write(a.data(len)?, target.remote(), 2)?;
    let _ = a.succeeds(1, WcOpcode::Write)?;
    a.fails(2, WcStatus::RemoteInvalidRequest).map(drop)
}

/// Two tries of 4 ms, though NICs wait longer than they are told to.
fn impatient(options: QpOptions) -> QpOptions {
    options.timeout(10).retry_count(1)
}

fn a_peer_that_is_gone_exhausts_the_retries(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, peer) = rc_pair_with(a, b, impatient)?;
    drop(peer);
    qp.send(a.data(8)?, 1)?;
    let _ = a.fails(1, WcStatus::RetryExceeded)?;
    comes_to_fail(&qp)
}

fn a_peer_still_in_init_exhausts_the_retries(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut peer) = (a.pd.rc_qp(&a.cq, &impatient(a.options()))?, b.pd.rc_qp(&b.cq, &b.options())?);
    peer.recv(b.pd.alloc(8)?, 2)?;
    qp.connect(&peer.endpoint())?;
    qp.send(a.data(8)?, 1)?;
    let _ = a.fails(1, WcStatus::RetryExceeded)?;
    b.stays_quiet();
    assert_eq!(peer.state()?, QpState::Init);
    Ok(())
}

fn no_receive_exhausts_the_rnr_retries(a: &mut Side, b: &mut Side) -> Result<()> {
    let target = b.source(8)?;
    for (tries, request) in [(0, Request::send(a.data(8)?)), (2, Request::write(a.data(8)?, target.remote()).imm(1))] {
        let qp = a.pd.rc_qp(&a.cq, &a.options().rnr_retry(tries))?;
        let (mut qp, peer) = connect(qp, b.pd.rc_qp(&b.cq, &b.options())?)?;
        qp.post(request.id(1))?;
        let _ = a.fails(1, WcStatus::RnrRetryExceeded)?;
        assert_eq!(peer.state()?, QpState::Rts);
    }
    Ok(())
}

fn a_failure_flushes_all_other_work_in_order(a: &mut Side, b: &mut Side) -> Result<()> {
    let mut receives = a.device.create_cq(256)?;
    let qp = a.pd.rc_qp(&a.cq, &a.options().recv_cq(&receives))?;
    let ((mut qp, _peer), target) = (connect(qp, b.pd.rc_qp(&b.cq, &b.options())?)?, b.pd.expose(16, REMOTE)?);
    let (first, second) = (target.remote().slice(..8)?, target.remote().slice(8..)?);
    qp.recv(a.pd.alloc(8)?, 10)?;
    qp.recv(a.pd.alloc(8)?, 11)?;
    qp.post_batch(&mut vec![
        Request::write(a.data(8)?, first).id(1),
        Request::write(a.data(8)?, RemoteRegion { rkey: first.rkey ^ 1, ..first }).id(2),
        Request::write(a.data(8)?.freeze(), second).unsignaled().id(3),
        Request::write(a.data(8)?, second).id(4),
    ])?;
    let _ = (a.succeeds(1, WcOpcode::Write)?, a.fails(2, WcStatus::RemoteAccess)?, a.fails(3, WcStatus::Flushed)?);
    assert_eq!(a.fails(4, WcStatus::Flushed)?.into_local().bytes(), Some(&pattern(8)[..]));
    for id in [10, 11] {
        let flushed = receives.wait(crate::side::PATIENCE)?;
        assert_eq!((flushed.id(), flushed.status()), (id, WcStatus::Flushed));
    }
    assert_eq!(target.load_u64_le(8)?, 0);
    Ok(())
}

fn work_posted_after_a_failure_is_flushed(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, _peer) = rc_pair(a, b)?;
    qp.fail()?;
    qp.send(a.data(8)?, 1)?;
    let _ = a.fails(1, WcStatus::Flushed)?;
    gaps::LATE_RECEIVE.skip(a)?;
    qp.recv(a.pd.alloc(8)?, 2)?;
    a.fails(2, WcStatus::Flushed).map(drop)
}
