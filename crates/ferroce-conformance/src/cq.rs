//! Completion queues, and the ways to wait on them.

use anyhow::Result;
use ferroce::{Capabilities, CqOptions, Errno, EventKind, RcQp, Request, WcOpcode, WcStatus};
use mio::{Events, Interest, Poll, Token};

use crate::side::{MOMENT, PATIENCE, Side, eventually, exchange, rc_pair, rc_pair_with, refused};
use crate::{gaps, rig};

cases! {
    spinning_finds_a_completion_without_a_channel,
    sleeping_wakes_for_a_completion,
    a_wait_lasts_its_timeout,
    an_event_loop_wakes_for_completions_and_events,
    a_future_wakes_and_survives_cancellation,
    one_arming_gives_one_notification,
    solicited_only_passes_over_other_messages,
    moderation_is_offered_only_if_it_works,
    queues_without_locks_carry_every_kind_of_completion,
    resizing_keeps_what_waits,
    an_overrun_is_an_event,
    timestamps_follow_the_clock,
    a_dropped_qp_leaves_the_others_completions_in_order,
}

/// Runs `wait` while, a moment later, another thread has `qp` send an empty message.
fn while_sending<T>(qp: &mut RcQp, wait: impl FnOnce() -> T) -> T {
    let send = || {
        rig::sleep(MOMENT);
        Ok(qp.send((), 1)?)
    };
    rig::together(send, || Ok(wait())).expect("room in the send queue").1
}

fn spinning_finds_a_completion_without_a_channel(a: &mut Side, b: &mut Side) -> Result<()> {
    b.cq = b.device.create_cq_with(&CqOptions::new(256).polled_only())?;
    let (mut qp, mut peer) = rc_pair(a, b)?;
    peer.recv((), 2)?;
    assert_eq!(while_sending(&mut qp, || b.cq.spin(PATIENCE))?.id(), 2);
    Ok(())
}

fn sleeping_wakes_for_a_completion(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut peer) = rc_pair(a, b)?;
    for id in 0..3 {
        peer.recv((), id)?;
        let start = rig::now();
        assert_eq!(while_sending(&mut qp, || b.cq.wait(PATIENCE))?.id(), id);
        assert!(rig::now() - start < PATIENCE, "only the timeout ended the wait");
    }
    Ok(())
}

fn a_wait_lasts_its_timeout(a: &mut Side, _: &mut Side) -> Result<()> {
    let start = rig::now();
    refused(a.cq.wait(MOMENT), Errno::ETIMEDOUT, "time");
    refused(a.cq.spin(MOMENT), Errno::ETIMEDOUT, "time");
    assert_eq!(a.device.wait_event(MOMENT)?, None);
    assert!(rig::now() - start >= 3 * MOMENT);
    Ok(())
}

fn an_event_loop_wakes_for_completions_and_events(a: &mut Side, b: &mut Side) -> Result<()> {
    gaps::event_loop(b)?;
    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(4));
    poll.registry().register(&mut b.cq, Token(0), Interest::READABLE)?;
    poll.registry().register(&mut b.device, Token(1), Interest::READABLE)?;
    let mut wakes = |token| -> Result<bool> {
        poll.poll(&mut events, Some(PATIENCE))?;
        Ok(events.iter().any(|event| event.token() == token))
    };
    let (mut qp, mut peer) = rc_pair(a, b)?;
    for id in 0..3 {
        peer.recv((), id)?;
        assert!(b.cq.poll_or_arm()?.is_none());
        assert!(while_sending(&mut qp, || wakes(Token(0)))?);
        assert_eq!(b.cq.poll_or_arm()?.map(|completion| completion.id()), Some(id));
    }
    gaps::DRAIN.skip(b)?;
    peer.drain()?;
    assert!(wakes(Token(1))?);
    assert!(b.sees_event(EventKind::SqDrained, peer.subject(), std::time::Duration::ZERO)?);
    Ok(())
}

pub(crate) fn runtime() -> Result<tokio::runtime::Runtime> {
    Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?)
}

fn a_future_wakes_and_survives_cancellation(a: &mut Side, b: &mut Side) -> Result<()> {
    gaps::event_loop(b)?;
    let runtime = runtime()?;
    let (mut qp, mut peer) = rc_pair(a, b)?;
    for id in 0..3 {
        peer.recv((), id)?;
        assert!(runtime.block_on(async { tokio::time::timeout(MOMENT, b.cq.wait_async()).await }).is_err());
        let next = async { tokio::time::timeout(PATIENCE, b.cq.wait_async()).await };
        assert_eq!(while_sending(&mut qp, || runtime.block_on(next))??.id(), id);
    }
    Ok(())
}

/// Has `qp` send a message, and returns once `peer`'s side has acknowledged it.
fn deliver(a: &mut Side, (qp, peer): &mut (RcQp, RcQp), request: Request<'_>) -> Result<()> {
    peer.recv((), 2)?;
    qp.post(request.id(1))?;
    a.succeeds(1, WcOpcode::Send).map(drop)
}

fn one_arming_gives_one_notification(a: &mut Side, b: &mut Side) -> Result<()> {
    let mut pair = rc_pair(a, b)?;
    b.cq.arm(false)?;
    deliver(a, &mut pair, Request::send(()))?;
    assert!(b.cq.wait_notification(PATIENCE)?);
    deliver(a, &mut pair, Request::send(()))?;
    assert!(!b.cq.wait_notification(MOMENT)?);
    Ok(())
}

fn solicited_only_passes_over_other_messages(a: &mut Side, b: &mut Side) -> Result<()> {
    let mut pair = rc_pair(a, b)?;
    b.cq.arm(true)?;
    deliver(a, &mut pair, Request::send(()))?;
    assert!(!b.cq.wait_notification(MOMENT)?);
    deliver(a, &mut pair, Request::send(()).solicited())?;
    assert!(b.cq.wait_notification(PATIENCE)?);

    // A failure counts as solicited.
    while b.cq.poll()?.is_some() {}
    b.cq.arm(true)?;
    pair.1.recv((), 3)?;
    pair.1.fail()?;
    eventually(|| Ok(b.cq.poll()?.is_some()))?;
    let is_notified = b.cq.wait_notification(if gaps::QUIET_FLUSH.on(b) { 10 * MOMENT } else { PATIENCE })?;
    gaps::QUIET_FLUSH.unless(is_notified, b)
}

fn moderation_is_offered_only_if_it_works(a: &mut Side, b: &mut Side) -> Result<()> {
    let outcome = b.cq.moderate(16, std::time::Duration::from_micros(100));
    if !b.device.attr().capabilities.contains(Capabilities::CQ_MODERATION) {
        refused(outcome, Errno::EOPNOTSUPP, "moderation");
        return Ok(());
    }
    outcome?;
    // One completion is fewer than the count, so only the period can bring its notification.
    sleeping_wakes_for_a_completion(a, b)
}

fn queues_without_locks_carry_every_kind_of_completion(a: &mut Side, b: &mut Side) -> Result<()> {
    for side in [&mut *a, &mut *b] {
        // SAFETY: the case has one thread.
        side.cq = side.device.create_cq_with(&unsafe { CqOptions::new(256).single_threaded() })?;
    }
    let mut pair = rc_pair_with(a, b, |options| options.thread_domain(true))?;
    exchange((a, &mut pair.0), (b, &mut pair.1), 10_000)?;
    deliver(a, &mut pair, Request::send(()).imm(7))?;
    assert_eq!(b.succeeds(2, WcOpcode::Recv)?.imm(), Some(7));
    let stale = b.source(8)?.remote();
    pair.0.write(a.data(8)?, stale, 3)?;
    a.fails(3, WcStatus::RemoteAccess).map(drop)
}

/// Leaves the completions of the receives `ids` in `b`'s CQ.
fn fill(a: &mut Side, (qp, peer): &mut (RcQp, RcQp), ids: std::ops::Range<u64>) -> Result<()> {
    for id in ids.clone() {
        peer.recv((), id)?;
        qp.send((), id)?;
    }
    ids.into_iter().try_for_each(|id| a.succeeds(id, WcOpcode::Send).map(drop))
}

fn resizing_keeps_what_waits(a: &mut Side, b: &mut Side) -> Result<()> {
    b.cq = b.device.create_cq(8)?;
    let mut pair = rc_pair(a, b)?;
    fill(a, &mut pair, 0..6)?;
    b.cq.resize(100)?;
    assert!(b.cq.capacity() >= 100);
    fill(a, &mut pair, 6..100)?;
    (0..100).try_for_each(|id| b.succeeds(id, WcOpcode::Recv).map(drop))?;

    fill(a, &mut pair, 0..3)?;
    b.cq.resize(8)?;
    assert!((8..100).contains(&b.cq.capacity()));
    (0..3).try_for_each(|id| b.succeeds(id, WcOpcode::Recv).map(drop))
}

fn an_overrun_is_an_event(a: &mut Side, b: &mut Side) -> Result<()> {
    a.cq = a.device.create_cq(4)?;
    let ((mut qp, _peer), target) = (rc_pair(a, b)?, b.source(8)?);
    let writes = (0..2 * a.cq.capacity() + 2).map(|_| Request::write_inline(b"overflow", target.remote()));
    qp.post_batch(&mut writes.collect())?;
    a.gets_event(EventKind::CqError, a.cq.subject())
}

fn timestamps_follow_the_clock(a: &mut Side, b: &mut Side) -> Result<()> {
    let created = b.device.create_cq_with(&CqOptions::new(256).timestamps());
    if !b.device.attr().capabilities.contains(Capabilities::CQ_TIMESTAMPS) {
        refused(created, Errno::EOPNOTSUPP, "timestamps");
        return gaps::TIMESTAMPS.unless(false, b);
    }
    b.cq = created?;
    let mut pair = rc_pair(a, b)?;
    let start = rig::now();
    deliver(a, &mut pair, Request::send(()).imm(7))?;
    rig::sleep(2 * MOMENT);
    deliver(a, &mut pair, Request::send(()))?;
    // Both are polled only now, so these are the times of completion and not of polling.
    let (first, second) = (b.succeeds(2, WcOpcode::Recv)?, b.succeeds(2, WcOpcode::Recv)?);
    let milliseconds = u128::from((second.timestamp() - first.timestamp()) / b.device.attr().clock_khz);
    assert!((MOMENT.as_millis()..=(rig::now() - start).as_millis() + 1).contains(&milliseconds), "{milliseconds} ms");
    assert_eq!((first.imm(), second.imm(), first.qp_num()), (Some(7), None, pair.1.qp_num()));
    Ok(())
}

fn a_dropped_qp_leaves_the_others_completions_in_order(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut kept, mut dropped) = (rc_pair(a, b)?, rc_pair(a, b)?);
    fill(a, &mut kept, 0..20)?;
    fill(a, &mut dropped, 100..120)?;
    fill(a, &mut kept, 20..40)?;
    drop(dropped);
    fill(a, &mut kept, 40..45)?;
    (0..45).try_for_each(|id| b.succeeds(id, WcOpcode::Recv).map(drop))?;
    b.stays_quiet();
    Ok(())
}
