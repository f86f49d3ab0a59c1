//! The data path does not allocate. This needs the program's allocator, and so is no part of `ferroce conformance`.

use anyhow::Result;
use ferroce_conformance::cases;
use ferroce_conformance::side::{PATIENCE, Side, rc_pair};
use ferroce_testkit::allocations::{self, Counting};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

cases! {
    posting_and_polling_do_not_allocate,
}

fn posting_and_polling_do_not_allocate(a: &mut Side, b: &mut Side) -> Result<()> {
    let ((mut qp, mut peer), target) = (rc_pair(a, b)?, b.source(64)?);
    let (ours, theirs) = (a.pd.pool(3, 64)?, b.pd.pool(1, 64)?);
    let mut allocations = || -> Result<usize> {
        let before = allocations::count();
        let buffer = || ours.get().expect("a free buffer");
        peer.recv(theirs.get().expect("a free buffer"), 0)?;
        qp.send(buffer(), 1)?;
        qp.write(buffer(), target.remote(), 2)?;
        qp.read(buffer(), target.remote(), 3)?;
        (0..3).try_for_each(|_| a.cq.wait(PATIENCE)?.result())?;
        b.cq.wait(PATIENCE)?.result()?;
        Ok(allocations::count() - before)
    };
    // A queue may grow at its first use, and in software either thread may be the first to use one. On a busy
    // machine that happens late, too. An allocation on the data path would show in every round.
    let rounds = (0..300).map(|_| allocations()).collect::<Result<Vec<_>>>()?;
    assert!(rounds.iter().filter(|&&count| count > 0).count() <= 50, "{rounds:?}");
    Ok(())
}
