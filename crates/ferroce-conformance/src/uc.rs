//! Unreliable connections: nothing is acknowledged, and a message that cannot land is dropped.

use anyhow::Result;
use ferroce::{Errno, QpState, RemoteRegion, Request, WcOpcode, WcStatus};

use crate::side::{REMOTE, Side, exchange, pattern, refused, uc_pair};

cases! {
    sends_of_one_and_many_packets,
    writes_with_and_without_an_immediate,
    a_send_completes_without_a_peer,
    a_message_without_a_receive_is_dropped,
    a_write_with_a_wrong_key_is_dropped,
    a_short_receive_fails_only_the_receiver,
    there_are_no_reads_or_atomics,
}

fn sends_of_one_and_many_packets(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut peer) = uc_pair(a, b)?;
    for len in [0, 1, a.mtu()?, 5 * a.mtu()? + 3] {
        exchange((a, &mut qp), (b, &mut peer), len)?;
    }
    peer.recv((), 2)?;
    qp.post(Request::send(()).imm(77))?;
    assert_eq!(b.succeeds(2, WcOpcode::Recv)?.imm(), Some(77));
    Ok(())
}

fn writes_with_and_without_an_immediate(a: &mut Side, b: &mut Side) -> Result<()> {
    let len = 2 * a.mtu()? + 1;
    let ((mut qp, mut peer), target) = (uc_pair(a, b)?, b.pd.expose(2 * len, REMOTE)?);
    peer.recv((), 3)?;
    qp.write(a.data(len)?, target.remote(), 1)?;
    qp.post(Request::write(a.data(len)?, target.remote().slice(len..)?).imm(9).id(2))?;
    let _ = (a.succeeds(1, WcOpcode::Write)?, a.succeeds(2, WcOpcode::Write)?);
    assert_eq!(b.succeeds(3, WcOpcode::RecvWriteImm)?.imm(), Some(9));
    assert_eq!(target.to_vec(..)?, pattern(len).repeat(2));
    Ok(())
}

fn a_send_completes_without_a_peer(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, _) = uc_pair(a, b)?;
    qp.send(a.data(100)?, 1)?;
    a.succeeds(1, WcOpcode::Send).map(drop)
}

fn a_message_without_a_receive_is_dropped(a: &mut Side, b: &mut Side) -> Result<()> {
    let ((mut qp, mut peer), marker) = (uc_pair(a, b)?, b.pd.expose(1, REMOTE)?);
    qp.send(a.data(3 * a.mtu()?)?, 1)?;
    qp.write(a.data(1)?, marker.remote(), 2)?;
    let _ = (a.succeeds(1, WcOpcode::Send)?, a.succeeds(2, WcOpcode::Write)?);
    // Once the WRITE has landed, the SEND before it has had its chance.
    crate::side::eventually(|| Ok(marker.load_u8(0)? != 0))?;
    exchange((a, &mut qp), (b, &mut peer), 50)
}

fn a_write_with_a_wrong_key_is_dropped(a: &mut Side, b: &mut Side) -> Result<()> {
    let ((mut qp, mut peer), target) = (uc_pair(a, b)?, b.pd.expose(8, REMOTE)?);
    qp.write(a.data(8)?, RemoteRegion { rkey: target.remote().rkey ^ 1, ..target.remote() }, 1)?;
    let _ = a.succeeds(1, WcOpcode::Write)?;
    exchange((a, &mut qp), (b, &mut peer), 50)?;
    assert_eq!(target.load_u64_le(0)?, 0);
    Ok(())
}

fn a_short_receive_fails_only_the_receiver(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut peer) = uc_pair(a, b)?;
    peer.recv(b.pd.alloc(99)?, 2)?;
    qp.send(a.data(100)?, 1)?;
    let _ = (a.succeeds(1, WcOpcode::Send)?, b.fails_locally(2, WcStatus::LocalLength)?);
    assert_eq!(qp.state()?, QpState::Rts);
    Ok(())
}

fn there_are_no_reads_or_atomics(a: &mut Side, b: &mut Side) -> Result<()> {
    let ((mut qp, _peer), source) = (uc_pair(a, b)?, b.source(8)?);
    refused(qp.post(Request::read(a.data(8)?, source.remote())), Errno::EINVAL, "UC");
    refused(qp.post(Request::fetch_add(a.data(8)?, source.remote(), 1)), Errno::EINVAL, "UC");
    Ok(())
}
