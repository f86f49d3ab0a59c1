//! Every opcode of a reliable connection, when all goes well.

use anyhow::Result;
use ferroce::{Capabilities, Errno, Local, Mtu, Operations, Request, WcOpcode};

use crate::gaps;
use crate::side::{Address, REMOTE, Side, connect, eventually, exchange, pattern, rc_pair, rc_pair_with, refused};

cases! {
    send_of_every_size,
    write_of_every_size,
    read_of_every_size,
    every_mtu_carries_messages,
    send_with_immediate,
    write_with_immediate_uses_a_receive,
    inline_data_is_copied_by_the_post,
    gather_and_scatter_cross_packets,
    fetch_add_returns_the_old_value,
    compare_swap_stores_only_on_a_match,
    atomics_from_two_qps_lose_nothing,
    atomic_write_stores_a_word,
    a_write_lands_while_the_peer_does_nothing,
    a_fence_waits_for_the_read_before_it,
    reads_beyond_the_depth_wait_their_turn,
    a_batch_completes_in_order,
    a_qp_posts_only_the_operations_that_it_was_made_for,
    unsignaled_requests_do_not_complete_or_stall,
    a_full_queue_refuses_until_it_is_polled,
    a_send_waits_for_a_late_receive,
    sequence_numbers_wrap,
    receives_can_have_their_own_cq,
    over_ipv6,
    over_link_local_ipv6,
}

/// Lengths at each edge of a packet, with and without padding, and one of hundreds of packets.
fn sizes(side: &Side) -> Result<[usize; 9]> {
    let mtu = side.mtu()?;
    Ok([0, 1, 7, mtu - 1, mtu, mtu + 1, 2 * mtu, 3 * mtu + 5, 1 << 20])
}

fn send_of_every_size(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut peer) = rc_pair(a, b)?;
    for len in sizes(a)? {
        exchange((a, &mut qp), (b, &mut peer), len)?;
        exchange((b, &mut peer), (a, &mut qp), len)?;
    }
    Ok(())
}

fn write_of_every_size(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, _peer) = rc_pair(a, b)?;
    for len in sizes(a)? {
        let target = b.pd.expose(len + 6, REMOTE)?;
        qp.write(a.data(len)?, target.remote().slice(3..)?, 1)?;
        let _ = a.succeeds(1, WcOpcode::Write)?;
        let expected = [&[0; 3], &pattern(len)[..], &[0; 3]].concat();
        eventually(|| Ok(target.to_vec(..)? == expected))?;
    }
    b.stays_quiet();
    Ok(())
}

fn read_of_every_size(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, _peer) = rc_pair(a, b)?;
    for len in sizes(a)? {
        let source = b.source(len + 3)?;
        qp.read(a.pd.alloc(len)?, source.remote().slice(3..)?, 1)?;
        assert!(a.succeeds(1, WcOpcode::Read)?.data() == &pattern(len + 3)[3..], "a READ of {len} bytes differs");
    }
    b.stays_quiet();
    Ok(())
}

fn every_mtu_carries_messages(a: &mut Side, b: &mut Side) -> Result<()> {
    let largest = a.device.query_port(a.device.port())?.active_mtu;
    for mtu in (1..=largest as u32).filter_map(Mtu::from_raw) {
        // The lesser of the two ends' limits is agreed.
        let (mut qp, mut peer) = connect(a.pd.rc_qp(&a.cq, &a.options())?, b.pd.rc_qp(&b.cq, &b.options().mtu(mtu))?)?;
        assert_eq!((qp.query()?.path_mtu, peer.query()?.path_mtu), (Some(mtu), Some(mtu)));
        exchange((a, &mut qp), (b, &mut peer), 10_000)?;
    }
    Ok(())
}

fn send_with_immediate(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut peer) = rc_pair(a, b)?;
    for len in [0, 5, 2 * a.mtu()? + 1] {
        peer.recv(b.pd.alloc(len)?, 2)?;
        qp.post(Request::send(a.data(len)?).imm(0x0102_0304).id(1))?;
        let _ = a.succeeds(1, WcOpcode::Send)?;
        let received = b.succeeds(2, WcOpcode::Recv)?;
        assert_eq!((received.imm(), received.data()), (Some(0x0102_0304), &pattern(len)[..]));
    }
    Ok(())
}

fn write_with_immediate_uses_a_receive(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut peer) = rc_pair(a, b)?;
    for len in [0, 5, 2 * a.mtu()? + 1] {
        let target = b.pd.expose(len + 1, REMOTE)?;
        peer.recv((), 2)?;
        qp.post(Request::write(a.data(len)?, target.remote()).imm(0xa1b2_c3d4).id(1))?;
        let _ = a.succeeds(1, WcOpcode::Write)?;
        let notice = b.succeeds(2, WcOpcode::RecvWriteImm)?;
        assert_eq!((notice.imm(), notice.byte_len()), (Some(0xa1b2_c3d4), len));
        assert_eq!(target.to_vec(..len)?, pattern(len));
    }
    Ok(())
}

fn inline_data_is_copied_by_the_post(a: &mut Side, b: &mut Side) -> Result<()> {
    let ((mut qp, mut peer), target) = (rc_pair_with(a, b, |options| options.max_inline(64))?, b.source(64)?);
    let mut bytes = [7; 64];
    qp.post(Request::write_inline(&bytes, target.remote()).id(1))?;
    bytes.fill(8);
    // With no receive posted yet, the device must send this again later, from its own copy.
    qp.post(Request::send_inline(&bytes).id(2))?;
    std::hint::black_box(&mut bytes).fill(9);
    let _ = a.succeeds(1, WcOpcode::Write)?;
    peer.recv(b.pd.alloc(64)?, 3)?;
    assert_eq!(b.succeeds(3, WcOpcode::Recv)?.data(), [8; 64]);
    assert_eq!(target.to_vec(..)?, [7; 64]);
    a.succeeds(2, WcOpcode::Send).map(drop)
}

fn gather_and_scatter_cross_packets(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut peer) = rc_pair_with(a, b, |options| options.send_sge(3).recv_sge(3))?;
    let (mtu, total) = (a.mtu()?, 3 * a.mtu()?);
    let pieces = |mut buf: ferroce::Buf, first, second| {
        let mut middle = buf.split_off(first);
        let last = middle.split_off(second);
        [buf, middle, last]
    };
    let joined = |local: &Local| local.pieces().iter().filter_map(Local::bytes).collect::<Vec<_>>().concat();

    peer.recv(pieces(b.pd.alloc(total)?, mtu - 3, 5), 2)?;
    qp.send(pieces(a.data(total)?, 1, mtu + 10), 1)?;
    let _ = a.succeeds(1, WcOpcode::Send)?;
    assert_eq!(joined(b.succeeds(2, WcOpcode::Recv)?.local()), pattern(total));

    let target = b.pd.expose(total, REMOTE)?;
    qp.write(pieces(a.data(total)?, mtu, 1), target.remote(), 3)?;
    qp.read(pieces(a.pd.alloc(total)?, 9, 2 * mtu), target.remote(), 4)?;
    let _ = a.succeeds(3, WcOpcode::Write)?;
    assert_eq!(joined(a.succeeds(4, WcOpcode::Read)?.local()), pattern(total));
    Ok(())
}

/// The word at offset 8, as an atomic sees it.
fn word(target: &ferroce::Exposed) -> Result<u64> {
    Ok(u64::from_ne_bytes(target.load_u64_le(8)?.to_le_bytes()))
}

fn fetch_add_returns_the_old_value(a: &mut Side, b: &mut Side) -> Result<()> {
    let ((mut qp, _peer), target) = (rc_pair(a, b)?, b.pd.expose(24, REMOTE)?);
    for (add, old) in [(0x0102_0304_0506_0708, 0), (u64::MAX, 0x0102_0304_0506_0708), (0, 0x0102_0304_0506_0707)] {
        qp.post(Request::fetch_add(a.data(8)?, target.remote().slice(8..)?, add).id(1))?;
        assert_eq!(a.succeeds(1, WcOpcode::FetchAdd)?.old_value(), Some(old));
    }
    assert_eq!((target.load_u64_le(0)?, word(&target)?, target.load_u64_le(16)?), (0, 0x0102_0304_0506_0707, 0));
    Ok(())
}

fn compare_swap_stores_only_on_a_match(a: &mut Side, b: &mut Side) -> Result<()> {
    let ((mut qp, _peer), target) = (rc_pair(a, b)?, b.pd.expose(16, REMOTE)?);
    for (compare, swap, old) in [(0, 1 << 40 | 5, 0), (5, 6, 1 << 40 | 5), (1 << 40 | 5, 7, 1 << 40 | 5)] {
        qp.post(Request::compare_swap(a.data(8)?, target.remote().slice(8..)?, compare, swap).id(1))?;
        assert_eq!(a.succeeds(1, WcOpcode::CompareSwap)?.old_value(), Some(old));
    }
    assert_eq!(word(&target)?, 7);
    Ok(())
}

fn atomics_from_two_qps_lose_nothing(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut pairs, target, pool) = ([rc_pair(a, b)?, rc_pair(a, b)?], b.pd.expose(16, REMOTE)?, a.pd.pool(100, 8)?);
    for turn in 0..100 {
        let result = pool.get().expect("a free buffer");
        pairs[turn % 2].0.post(Request::fetch_add(result, target.remote().slice(8..)?, 1))?;
    }
    let seen = (0..100).map(|_| Ok(a.succeeds(0, WcOpcode::FetchAdd)?.old_value()));
    let mut seen = seen.collect::<Result<Vec<_>>>()?;
    seen.sort();
    assert_eq!((seen, word(&target)?), ((0..100).map(Some).collect(), 100));
    Ok(())
}

fn atomic_write_stores_a_word(a: &mut Side, b: &mut Side) -> Result<()> {
    let ((mut qp, _peer), target) = (rc_pair(a, b)?, b.pd.expose(24, REMOTE)?);
    let posted = qp.post(Request::atomic_write(*b"12345678", target.remote().slice(8..)?).id(1));
    if !a.device.attr().capabilities.contains(Capabilities::ATOMIC_WRITE) {
        refused(posted, Errno::EOPNOTSUPP, "ATOMIC_WRITE");
        return gaps::ATOMIC_WRITE.unless(false, a);
    }
    posted?;
    let _ = a.succeeds(1, WcOpcode::AtomicWrite)?;
    assert_eq!(target.to_vec(..)?, [[0; 8], *b"12345678", [0; 8]].concat());
    Ok(())
}

fn a_write_lands_while_the_peer_does_nothing(a: &mut Side, b: &mut Side) -> Result<()> {
    let len = 20 * a.mtu()?;
    let ((mut qp, _peer), target) = (rc_pair(a, b)?, b.pd.expose(len, REMOTE)?);
    qp.write(a.data(len)?, target.remote(), 1)?;
    // Neither side calls the device, and the last byte shows that all have come.
    eventually(|| Ok(target.load_u8(len - 1)? != 0))?;
    assert_eq!(target.to_vec(..)?, pattern(len));
    Ok(())
}

fn a_fence_waits_for_the_read_before_it(a: &mut Side, b: &mut Side) -> Result<()> {
    let len = 16 * a.mtu()?;
    let (mut qp, _peer) = rc_pair(a, b)?;
    let (source, staging, target) = (b.source(len)?, a.pd.expose(len, REMOTE)?, b.pd.expose(len, REMOTE)?);
    qp.post_batch(&mut vec![
        Request::read(staging.span(..)?, source.remote()).id(1),
        Request::write(staging.span(..)?, target.remote()).fenced().id(2),
    ])?;
    let _ = (a.succeeds(1, WcOpcode::Read)?, a.succeeds(2, WcOpcode::Write)?);
    eventually(|| Ok(target.to_vec(..)? == pattern(len)))
}

fn reads_beyond_the_depth_wait_their_turn(a: &mut Side, b: &mut Side) -> Result<()> {
    let peer = b.pd.rc_qp(&b.cq, &b.options().responder_resources(2))?;
    let ((mut qp, _peer), source) = (connect(a.pd.rc_qp(&a.cq, &a.options())?, peer)?, b.source(9000)?);
    assert_eq!(qp.query()?.max_rd_atomic, Some(2));
    let reads = (0..20).map(|id| Ok(Request::read(a.pd.alloc(9000)?, source.remote()).id(id)));
    qp.post_batch(&mut reads.collect::<Result<_>>()?)?;
    for id in 0..20 {
        assert_eq!(a.succeeds(id, WcOpcode::Read)?.data(), pattern(9000));
    }
    Ok(())
}

fn a_batch_completes_in_order(a: &mut Side, b: &mut Side) -> Result<()> {
    let ((mut qp, mut peer), target) = (rc_pair(a, b)?, b.source(64)?);
    let (data, scratch) = (a.data(64)?.freeze(), a.pd.expose(64, REMOTE)?);
    let pool = b.pd.pool(40, 64)?;
    let mut batch = Vec::new();
    for round in 0..40 {
        peer.recv(pool.get().expect("a free buffer"), round)?;
        batch.push(Request::send(data.slice(..round as usize)?).id(3 * round));
        batch.push(Request::write(data.clone(), target.remote()).id(3 * round + 1));
        batch.push(Request::read(scratch.span(..)?, target.remote()).id(3 * round + 2));
    }
    qp.post_batch(&mut batch)?;
    for (id, opcode) in (0..120).zip([WcOpcode::Send, WcOpcode::Write, WcOpcode::Read].into_iter().cycle()) {
        let _ = a.succeeds(id, opcode)?;
    }
    for round in 0..40 {
        assert_eq!(b.succeeds(round, WcOpcode::Recv)?.data(), pattern(round as usize));
    }
    Ok(())
}

fn a_qp_posts_only_the_operations_that_it_was_made_for(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut peer) = rc_pair_with(a, b, |options| options.operations(Operations::SEND))?;
    refused(qp.read(a.pd.alloc(8)?, b.source(8)?.remote(), 1), Errno::EINVAL, "operations");
    exchange((a, &mut qp), (b, &mut peer), 10_000)
}

fn unsignaled_requests_do_not_complete_or_stall(a: &mut Side, b: &mut Side) -> Result<()> {
    let ((mut qp, _peer), target) = (rc_pair_with(a, b, |options| options.send_depth(8))?, b.source(8)?);
    for value in 0..=100u64 {
        eventually(|| Ok(a.cq.poll()?.map_or(qp.send_room() > 0, |stray| panic!("{stray:?}"))))?;
        let bytes = value.to_le_bytes();
        let request = Request::write_inline(&bytes, target.remote()).id(value);
        qp.post(if value < 100 { request.unsignaled() } else { request })?;
    }
    let _ = a.succeeds(100, WcOpcode::Write)?;
    eventually(|| Ok(target.load_u64_le(0)? == 100))
}

fn a_full_queue_refuses_until_it_is_polled(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut peer) = rc_pair_with(a, b, |options| options.send_depth(4).recv_depth(4))?;
    for id in 0..4 {
        peer.recv((), id)?;
    }
    refused(peer.recv((), 4), Errno::ENOMEM, "full");
    for id in 0..4 {
        qp.send((), id)?;
    }
    refused(qp.send((), 4), Errno::ENOMEM, "full");
    let _ = (a.succeeds(0, WcOpcode::Send)?, b.succeeds(0, WcOpcode::Recv)?);
    peer.recv((), 4)?;
    qp.send((), 4)?;
    (1..5).try_for_each(|id| a.succeeds(id, WcOpcode::Send).map(drop))
}

fn a_send_waits_for_a_late_receive(a: &mut Side, b: &mut Side) -> Result<()> {
    let (mut qp, mut peer) = rc_pair(a, b)?;
    qp.send(a.data(10_000)?, 1)?;
    a.stays_quiet();
    peer.recv(b.pd.alloc(10_000)?, 2)?;
    assert_eq!(b.succeeds(2, WcOpcode::Recv)?.data(), pattern(10_000));
    a.succeeds(1, WcOpcode::Send).map(drop)
}

fn sequence_numbers_wrap(a: &mut Side, b: &mut Side) -> Result<()> {
    let len = 6 * a.mtu()?;
    let ((mut qp, mut peer), source) = (rc_pair_with(a, b, |options| options.psn(0xff_fffd))?, b.source(len)?);
    qp.read(a.pd.alloc(len)?, source.remote(), 1)?;
    assert_eq!(a.succeeds(1, WcOpcode::Read)?.data(), pattern(len));
    exchange((b, &mut peer), (a, &mut qp), len)?;
    exchange((a, &mut qp), (b, &mut peer), len)
}

fn receives_can_have_their_own_cq(a: &mut Side, b: &mut Side) -> Result<()> {
    let mut sends = b.device.create_cq(256)?;
    let peer = b.pd.rc_qp(&sends, &b.options().recv_cq(&b.cq))?;
    let (mut qp, mut peer) = connect(a.pd.rc_qp(&a.cq, &a.options())?, peer)?;
    exchange((a, &mut qp), (b, &mut peer), 8)?;
    assert!(sends.poll()?.is_none());
    qp.recv((), 1)?;
    peer.send((), 2)?;
    assert_eq!(sends.wait(crate::side::PATIENCE)?.id(), 2);
    b.stays_quiet();
    Ok(())
}

fn over(a: &mut Side, b: &mut Side, address: Address) -> Result<()> {
    let on = |side: &Side| anyhow::Ok(side.pd.rc_qp(&side.cq, &side.options().address(address(side)?))?);
    let (mut qp, mut peer) = connect(on(a)?, on(b)?)?;
    assert_eq!(qp.endpoint().gid.to_ip(), address(a)?);
    exchange((a, &mut qp), (b, &mut peer), 20_000)
}

fn over_ipv6(a: &mut Side, b: &mut Side) -> Result<()> {
    over(a, b, Side::ipv6)
}

fn over_link_local_ipv6(a: &mut Side, b: &mut Side) -> Result<()> {
    over(a, b, Side::link_local)
}
