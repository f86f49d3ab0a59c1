//! What happens to the whole device, or to the process around it. These need a set-up, or change the calling thread.

use anyhow::Result;
use ferroce::{Access, ErrorKind, MwType, Request};
use ferroce_conformance::cases;
use ferroce_conformance::side::{PATIENCE, REMOTE, Side, exchange, rc_pair};

cases! {
    a_post_that_succeeds_completes_even_if_its_doorbell_fails,
    a_reset_ends_every_wait_and_the_device_opens_again,
}

/// Soft-RoCE's doorbell is a `write`, which the kernel refuses once the thread's credentials have changed.
fn a_post_that_succeeds_completes_even_if_its_doorbell_fails(a: &mut Side, b: &mut Side) -> Result<()> {
    let (memory, mut window) = (a.pd.expose(8, Access::MW_BIND)?, a.pd.window(MwType::Type1)?);
    let (mut binding, mut writing, target) = (rc_pair(a, b)?, rc_pair(a, b)?, b.source(8)?);
    let post = || {
        nix::sys::prctl::set_keepcaps(true)?;
        binding.0.bind(&mut window, memory.span(..)?, Access::REMOTE_READ, 1)?;
        Ok(writing.0.post(Request::write_inline(b"queued", target.remote()).id(2))?)
    };
    ferroce_conformance::rig::together(post, || Ok(()))?;
    assert_eq!(a.next()?.id() + a.next()?.id(), 3);
    Ok(())
}

/// It needs `--fault reset@create_srq:1`.
fn a_reset_ends_every_wait_and_the_device_opens_again(a: &mut Side, b: &mut Side) -> Result<()> {
    let descriptors = || anyhow::Ok(std::fs::read_dir("/proc/self/fd")?.count());
    let before = descriptors()?;
    let (mut spinning, mut sleeping) = (a.neighbour()?, b.neighbour()?);
    let ((mut qp, peer), device) = (rc_pair(&spinning, &sleeping)?, spinning.device.clone());
    qp.recv(spinning.pd.expose(8, REMOTE)?.span(..)?, 1)?;
    let errors = std::thread::scope(|scope| {
        let waits = [scope.spawn(|| spinning.cq.spin(PATIENCE)), scope.spawn(|| sleeping.cq.wait(PATIENCE))];
        let refusal = a.pd.srq(1, 1).err();
        let [first, second] = waits.map(|wait| wait.join().expect("no panic").err());
        [refusal, first, second]
    });
    assert_eq!(errors.map(|error| error.map(|error| error.kind())), [Some(ErrorKind::DeviceLost); 3]);
    drop((qp, peer, spinning, sleeping));
    assert_eq!((device.is_lost(), device.usage().registered_bytes), (true, 0));
    drop(device);
    assert_eq!(descriptors()?, before);

    let (mut a, mut b) = (a.neighbour()?, b.neighbour()?);
    let (mut qp, mut peer) = rc_pair(&a, &b)?;
    exchange((&mut a, &mut qp), (&mut b, &mut peer), 10_000)
}
