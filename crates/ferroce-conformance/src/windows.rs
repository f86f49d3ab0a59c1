//! Memory windows of both types, and the requests that invalidate them.

use anyhow::Result;
use ferroce::{Access, Exposed, MwType, RcQp, RemoteRegion, Request, WcOpcode, WcStatus, Window};

use crate::gaps;
use crate::side::{REMOTE, Side, pattern, rc_pair};

cases! {
    a_window_grants_more_than_its_region,
    a_window_ends_at_its_edge,
    a_window_has_its_own_rights,
    a_dropped_window_grants_nothing,
    any_qp_serves_type_1,
    rebinding_type_1_retires_the_old_key,
    an_empty_bind_unbinds_type_1,
    only_its_own_qp_serves_type_2,
    type_2_can_be_zero_based,
    type_2_cannot_be_bound_twice,
    local_invalidate_frees_type_2_for_another_bind,
    send_with_invalidate_ends_the_peers_window,
    a_region_must_allow_windows,
}

const TYPES: [MwType; 2] = [MwType::Type1, MwType::Type2];

/// A connection on which `b` has opened bytes 100 to 200 of a region that peers cannot reach by its own key.
struct Opened {
    // Dropped first: Soft-RoCE is slow to destroy a QP that a type 2 window is bound to.
    window: Window,
    qp: RcQp,
    peer: RcQp,
    memory: Exposed,
    remote: RemoteRegion,
}

impl Opened {
    #[track_caller]
    fn new(a: &Side, b: &mut Side, mw_type: MwType, access: Access) -> Result<Self> {
        let ((qp, peer), window) = (rc_pair(a, b)?, b.pd.window(mw_type)?);
        let memory = b.pd.expose(4096, Access::LOCAL_WRITE | Access::MW_BIND)?;
        memory.write(0, &pattern(4096))?;
        let mut opened = Self { qp, peer, window, remote: memory.remote(), memory };
        opened.bind(b, 100..200, access)?;
        Ok(opened)
    }

    #[track_caller]
    fn bind(&mut self, b: &mut Side, range: std::ops::Range<usize>, access: Access) -> Result<()> {
        self.remote = self.peer.bind(&mut self.window, self.memory.span(range)?, access, 50)?;
        b.succeeds(50, WcOpcode::BindWindow).map(drop)
    }
}

/// A READ of all of `remote` finds the region's bytes from `offset`.
#[track_caller]
fn shows(a: &mut Side, qp: &mut RcQp, remote: RemoteRegion, offset: usize) -> Result<()> {
    qp.read(a.pd.alloc(remote.len)?, remote, 1)?;
    assert_eq!(a.succeeds(1, WcOpcode::Read)?.data(), &pattern(offset + remote.len)[offset..]);
    Ok(())
}

#[track_caller]
fn is_closed(a: &mut Side, qp: &mut RcQp, remote: RemoteRegion) -> Result<()> {
    qp.write(a.data(remote.len)?, remote, 1)?;
    a.fails(1, WcStatus::RemoteAccess).map(drop)
}

fn a_window_grants_more_than_its_region(a: &mut Side, b: &mut Side) -> Result<()> {
    for mw_type in TYPES {
        let Opened { mut qp, remote, memory, peer: _peer, window: _window } = Opened::new(a, b, mw_type, REMOTE)?;
        shows(a, &mut qp, remote, 100)?;
        qp.write(a.pd.alloc(12)?, remote, 2)?;
        qp.post(Request::fetch_add(a.data(8)?, remote.slice(4..)?, 0).id(3))?;
        let _ = a.succeeds(2, WcOpcode::Write)?;
        assert_eq!(a.succeeds(3, WcOpcode::FetchAdd)?.old_value(), Some(0));
        assert_eq!(memory.to_vec(100..112)?, [0; 12]);
        is_closed(a, &mut qp, memory.remote().slice(100..200)?)?;
    }
    Ok(())
}

fn a_window_ends_at_its_edge(a: &mut Side, b: &mut Side) -> Result<()> {
    gaps::WINDOW_EDGE.skip(b)?;
    for (mw_type, shift) in TYPES.into_iter().zip([1, -1]) {
        let mut open = Opened::new(a, b, mw_type, REMOTE)?;
        is_closed(a, &mut open.qp, RemoteRegion { addr: open.remote.addr.wrapping_add_signed(shift), ..open.remote })?;
    }
    Ok(())
}

fn a_window_has_its_own_rights(a: &mut Side, b: &mut Side) -> Result<()> {
    for mw_type in TYPES {
        let mut open = Opened::new(a, b, mw_type, Access::REMOTE_READ)?;
        shows(a, &mut open.qp, open.remote, 100)?;
        is_closed(a, &mut open.qp, open.remote)?;
    }
    Ok(())
}

fn a_dropped_window_grants_nothing(a: &mut Side, b: &mut Side) -> Result<()> {
    for mw_type in TYPES {
        let mut open = Opened::new(a, b, mw_type, REMOTE)?;
        drop(open.window);
        is_closed(a, &mut open.qp, open.remote)?;
    }
    Ok(())
}

fn any_qp_serves_type_1(a: &mut Side, b: &mut Side) -> Result<()> {
    let (open, mut other) = (Opened::new(a, b, MwType::Type1, REMOTE)?, rc_pair(a, b)?);
    shows(a, &mut other.0, open.remote, 100)
}

fn rebinding_type_1_retires_the_old_key(a: &mut Side, b: &mut Side) -> Result<()> {
    let mut open = Opened::new(a, b, MwType::Type1, REMOTE)?;
    let old = open.remote;
    open.bind(b, 50..250, REMOTE)?;
    shows(a, &mut open.qp, open.remote, 50)?;
    is_closed(a, &mut open.qp, old)
}

fn an_empty_bind_unbinds_type_1(a: &mut Side, b: &mut Side) -> Result<()> {
    let mut open = Opened::new(a, b, MwType::Type1, REMOTE)?;
    let old = open.remote;
    open.bind(b, 0..0, REMOTE)?;
    is_closed(a, &mut open.qp, RemoteRegion { rkey: open.remote.rkey, ..old })?;
    // With no window bound to it any more, the region can go.
    open.memory.revoke()?;
    Ok(())
}

fn only_its_own_qp_serves_type_2(a: &mut Side, b: &mut Side) -> Result<()> {
    let (open, mut other) = (Opened::new(a, b, MwType::Type2, REMOTE)?, rc_pair(a, b)?);
    is_closed(a, &mut other.0, open.remote)
}

fn type_2_can_be_zero_based(a: &mut Side, b: &mut Side) -> Result<()> {
    let mut open = Opened::new(a, b, MwType::Type2, REMOTE | Access::ZERO_BASED)?;
    assert_eq!(open.remote.addr, 0);
    shows(a, &mut open.qp, open.remote.slice(10..)?, 110)
}

fn type_2_cannot_be_bound_twice(a: &mut Side, b: &mut Side) -> Result<()> {
    let mut open = Opened::new(a, b, MwType::Type2, REMOTE)?;
    open.peer.bind(&mut open.window, open.memory.span(..)?, REMOTE, 2)?;
    b.fails_unsent(2, WcStatus::MwBind).map(drop)
}

fn local_invalidate_frees_type_2_for_another_bind(a: &mut Side, b: &mut Side) -> Result<()> {
    let mut open = Opened::new(a, b, MwType::Type2, REMOTE)?;
    for rebind in [true, false] {
        open.peer.post(Request::local_invalidate(open.remote.rkey).id(2))?;
        let _ = b.succeeds(2, WcOpcode::LocalInvalidate)?;
        if rebind {
            open.bind(b, 300..400, REMOTE)?;
            shows(a, &mut open.qp, open.remote, 300)?;
        }
    }
    is_closed(a, &mut open.qp, open.remote)
}

fn send_with_invalidate_ends_the_peers_window(a: &mut Side, b: &mut Side) -> Result<()> {
    for len in [8, 2 * a.mtu()? + 1] {
        let mut open = Opened::new(a, b, MwType::Type2, REMOTE)?;
        open.peer.recv(b.pd.alloc(len)?, 3)?;
        open.qp.post(Request::send(a.data(len)?).invalidate(open.remote.rkey).id(2))?;
        let _ = a.succeeds(2, WcOpcode::Send)?;
        let received = b.succeeds(3, WcOpcode::Recv)?;
        assert_eq!((received.invalidated_rkey(), received.imm()), (Some(open.remote.rkey), None));
        assert_eq!(received.data(), pattern(len));
        is_closed(a, &mut open.qp, open.remote)?;
    }
    Ok(())
}

fn a_region_must_allow_windows(a: &mut Side, b: &mut Side) -> Result<()> {
    for mw_type in TYPES {
        // The second region allows windows, but none that can write.
        for memory in [b.pd.expose(4096, REMOTE)?, b.pd.expose(4096, Access::MW_BIND)?] {
            let ((_qp, mut peer), mut window) = (rc_pair(a, b)?, b.pd.window(mw_type)?);
            peer.bind(&mut window, memory.span(..)?, Access::REMOTE_WRITE, 1)?;
            let _ = b.fails_unsent(1, WcStatus::MwBind)?;
        }
    }
    Ok(())
}
