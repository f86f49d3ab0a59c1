//! The data path does not allocate.

use ferroce_provider::*;
use ferroce_testkit::allocations::{self, Counting};

use crate::fixture::Pair;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// A polling thread does the device's work too, so its count covers both ends.
#[test]
fn posting_polling_and_the_transport_allocate_nothing() {
    ["udp", "auto"].into_iter().for_each(allocates_nothing);
}

fn allocates_nothing(link: &str) {
    let pair = Pair::new(1 << 16, &[("link", link)]);
    let Pair { a, b, .. } = &pair;
    // A QP's first request opens its socket or its lane, and its first READ the stream of responses.
    pair.post(a, 0, SendOp::Read(b.remote(0)), a.sge(0, 1));
    pair.expect(a, 0);
    let before = allocations::count();
    assert!(before > 0);
    for round in 0..300 {
        pair.post_recv(b, round, b.sge(0, 5000));
        pair.post(a, 1, SendOp::Send, a.sge(0, 5000));
        pair.post(a, 2, SendOp::Write(b.remote(8192)), a.sge(0, 20_000));
        pair.post(a, 3, SendOp::Read(b.remote(8192)), a.sge(30_000, 20_000));
        pair.post(a, 4, SendOp::CompareSwap { remote: b.remote(8192), compare: 0, swap: 1 }, a.sge(60_000, 8));
        (1..=4).for_each(|wr_id| pair.expect(a, wr_id));
        pair.expect(b, round);
    }
    assert_eq!(allocations::count(), before);
}
