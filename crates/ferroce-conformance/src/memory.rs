//! Registration, in all its forms.

use anyhow::Result;
use ferroce::{Access, Errno, RemoteRegion, WcOpcode, WcStatus, raw};

use crate::gaps;
use crate::side::{REMOTE, Side, pattern, rc_pair, refused};

cases! {
    remote_write_needs_local_write,
    unmapped_or_read_only_memory_is_a_fault,
    peers_use_a_chosen_iova,
    peers_use_offsets_in_a_zero_based_region,
    relaxed_ordering_is_accepted,
    pooled_buffers_return_after_use,
    reregistration_changes_the_rights,
    reregistration_changes_the_length_and_the_domain,
    a_revoked_region_keeps_its_bytes_and_loses_its_key,
}

/// Registers memory that no request will touch.
fn register(side: &Side, addr: *const u8, access: Access) -> raw::Result<()> {
    let (provider, init) = (side.device.as_raw(), raw::MrInit::new(addr as u64, 8, access));
    // SAFETY: the domain is live, and nobody learns the keys.
    unsafe { provider.dereg_mr(provider.reg_mr(side.pd.as_raw(), &init)?.handle) }
}

fn remote_write_needs_local_write(a: &mut Side, _: &mut Side) -> Result<()> {
    let memory = a.source(8)?;
    refused(register(a, memory.as_ptr(), Access::REMOTE_WRITE), Errno::EINVAL, "LOCAL_WRITE");
    refused(register(a, memory.as_ptr(), Access::REMOTE_ATOMIC), Errno::EINVAL, "LOCAL_WRITE");
    Ok(register(a, memory.as_ptr(), Access::REMOTE_READ)?)
}

fn unmapped_or_read_only_memory_is_a_fault(a: &mut Side, _: &mut Side) -> Result<()> {
    static READ_ONLY: [u8; 8] = *b"constant";
    refused(register(a, std::ptr::without_provenance(4096), Access::empty()), Errno::EFAULT, "mapped");
    refused(register(a, READ_ONLY.as_ptr(), Access::LOCAL_WRITE), Errno::EFAULT, "mapped");
    Ok(())
}

/// Writes through `remote` at an offset, reads it back, and finds it in `target` at that offset.
fn round_trip(a: &mut Side, b: &Side, target: &ferroce::Exposed, remote: RemoteRegion) -> Result<()> {
    let (mut qp, _peer) = rc_pair(a, b)?;
    let place = remote.slice(4090..4190)?;
    qp.write(a.data(100)?, place, 1)?;
    qp.read(a.pd.alloc(100)?, place, 2)?;
    let _ = a.succeeds(1, WcOpcode::Write)?;
    assert_eq!(a.succeeds(2, WcOpcode::Read)?.data(), pattern(100));
    assert_eq!(target.to_vec(4090..4190)?, pattern(100));
    Ok(())
}

fn peers_use_a_chosen_iova(a: &mut Side, b: &mut Side) -> Result<()> {
    let target = b.pd.memory().iova(0x7000_0000).expose(8192, REMOTE)?;
    let remote = target.remote();
    assert_eq!(remote.addr, 0x7000_0000);
    round_trip(a, b, &target, remote)?;

    let (mut qp, _peer) = rc_pair(a, b)?;
    qp.write(a.data(8)?, RemoteRegion { addr: target.as_ptr() as u64, ..remote }, 3)?;
    a.fails(3, WcStatus::RemoteAccess).map(drop)
}

fn peers_use_offsets_in_a_zero_based_region(a: &mut Side, b: &mut Side) -> Result<()> {
    let target = b.pd.expose(8192, REMOTE | Access::ZERO_BASED)?;
    round_trip(a, b, &target, RemoteRegion::new(0, 8192, target.remote().rkey))
}

fn relaxed_ordering_is_accepted(a: &mut Side, b: &mut Side) -> Result<()> {
    let target = b.pd.memory().relaxed_ordering().expose(8192, REMOTE)?;
    round_trip(a, b, &target, target.remote())
}

fn pooled_buffers_return_after_use(a: &mut Side, b: &mut Side) -> Result<()> {
    let ((mut qp, mut peer), pool) = (rc_pair(a, b)?, b.pd.pool(2, 64)?);
    for id in 0..6 {
        peer.recv(pool.get().expect("a free buffer"), id)?;
        qp.send(a.data(id as usize + 1)?, id)?;
        let _ = a.succeeds(id, WcOpcode::Send)?;
        assert_eq!(b.succeeds(id, WcOpcode::Recv)?.data(), pattern(id as usize + 1));
        assert_eq!(pool.available(), 2);
    }
    Ok(())
}

fn reregister(side: &Side, target: &mut ferroce::Exposed, pd: &ferroce::Pd, len: usize, access: Access) -> Result<()> {
    let outcome = target.reregister(pd, len, access);
    let lacking = outcome.as_ref().is_err_and(|error| error.errno() == Errno::EOPNOTSUPP);
    gaps::REREGISTRATION.unless(!lacking, side)?;
    Ok(outcome?)
}

fn reregistration_changes_the_rights(a: &mut Side, b: &mut Side) -> Result<()> {
    let mut target = b.pd.expose(8192, Access::REMOTE_READ)?;
    reregister(b, &mut target, &b.pd, 8192, REMOTE)?;
    round_trip(a, b, &target, target.remote())?;

    reregister(b, &mut target, &b.pd, 8192, Access::REMOTE_READ)?;
    let (mut qp, _peer) = rc_pair(a, b)?;
    qp.write(a.data(8)?, target.remote(), 3)?;
    a.fails(3, WcStatus::RemoteAccess).map(drop)
}

fn reregistration_changes_the_length_and_the_domain(a: &mut Side, b: &mut Side) -> Result<()> {
    let mut target = b.device.alloc_pd()?.expose(16_384, REMOTE)?;
    reregister(b, &mut target, &b.pd, 8192, REMOTE)?;
    round_trip(a, b, &target, target.remote())?;

    let (mut qp, _peer) = rc_pair(a, b)?;
    qp.write(a.data(8)?, RemoteRegion { len: 16_384, ..target.remote() }.slice(8192..)?, 3)?;
    a.fails(3, WcStatus::RemoteAccess).map(drop)
}

fn a_revoked_region_keeps_its_bytes_and_loses_its_key(a: &mut Side, b: &mut Side) -> Result<()> {
    let ((mut qp, _peer), target) = (rc_pair(a, b)?, b.source(64)?);
    let remote = target.remote();
    let buf = target.revoke()?;
    qp.write(a.pd.alloc(64)?, remote, 1)?;
    let _ = a.fails(1, WcStatus::RemoteAccess)?;
    assert_eq!(*buf, pattern(64));
    Ok(())
}
