//! The safe API's promises that rest on the device: objects may be dropped in any order.

use std::any::Any;

use anyhow::Result;
use ferroce::{Access, MwType, WcOpcode};

use crate::side::{REMOTE, Side, connect, pattern, rc_pair};

cases! {
    objects_with_work_in_flight_drop_in_any_order,
    a_qp_that_outlives_everything_keeps_its_memory,
}

fn objects_with_work_in_flight_drop_in_any_order(a: &mut Side, b: &mut Side) -> Result<()> {
    const COUNT: usize = 7;
    // Every rotation, forwards and backwards, puts each object first and last, and each pair in both orders.
    for (first, backwards) in (0..COUNT).flat_map(|first| [(first, false), (first, true)]) {
        let mut b = b.neighbour()?;
        let (srq, mut window) = (b.pd.srq(4, 1)?, b.pd.window(MwType::Type1)?);
        let peer = b.pd.rc_qp(&b.cq, &b.options().srq(&srq))?;
        let (mut qp, mut peer) = connect(a.pd.rc_qp(&a.cq, &a.options())?, peer)?;
        let memory = b.pd.expose(65_536, Access::LOCAL_WRITE | Access::MW_BIND)?;
        let remote = peer.bind(&mut window, memory.span(..)?, REMOTE, 1)?;
        let _ = b.succeeds(1, WcOpcode::BindWindow)?;
        srq.recv(b.pd.alloc(65_536)?, 2)?;
        // This never completes, for want of a receive.
        peer.send(b.data(8)?, 3)?;
        qp.write(a.data(65_536)?, remote, 4)?;
        qp.send(a.data(65_536)?, 5)?;

        let (provider, Side { device, pd, cq, .. }) = (std::sync::Arc::downgrade(b.device.as_raw()), b);
        let mut objects: [Box<dyn Any>; COUNT] = [
            Box::new(device),
            Box::new(pd),
            Box::new(cq),
            Box::new(srq),
            Box::new(memory),
            Box::new(window),
            Box::new(peer),
        ];
        objects.rotate_left(first);
        if backwards {
            objects.reverse();
        }
        drop(objects);
        assert_eq!(provider.strong_count(), 0, "the device stayed open after order {first}, backwards: {backwards}");
    }
    Ok(())
}

fn a_qp_that_outlives_everything_keeps_its_memory(a: &mut Side, b: &mut Side) -> Result<()> {
    let b = b.neighbour()?;
    let ((mut qp, mut peer), source) = (rc_pair(a, &b)?, b.source(10_000)?);
    let remote = source.remote();
    peer.recv(source.span(..)?, 1)?;
    drop((source, b));
    qp.read(a.pd.alloc(10_000)?, remote, 2)?;
    assert_eq!(a.succeeds(2, WcOpcode::Read)?.data(), pattern(10_000));
    Ok(())
}
