//! Long runs, which `--ignored` selects.

use std::fs;

use anyhow::Result;
use ferroce_conformance::cases;
use ferroce_conformance::connections::{accept, next, options};
use ferroce_conformance::rig::together;
use ferroce_conformance::side::{Side, eventually};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

cases! {
    a_thousand_connections_ten_times_leave_nothing_behind,
}

/// What the process holds, in the device's library as well as in Rust.
#[derive(Debug)]
struct Holdings {
    descriptors: usize,
    /// Mappings that a child would not inherit, which registered memory is. A device's own are left out of core dumps too.
    registered: usize,
    heap: i32,
}

impl Holdings {
    fn now() -> Result<Self> {
        let mappings = fs::read_to_string("/proc/self/smaps")?;
        let is_registered = |line: &&str| line.starts_with("VmFlags:") && line.contains(" dc") && !line.contains(" dd");
        let registered = mappings.lines().filter(is_registered).count();
        drop(mappings);
        // SAFETY: it has no preconditions. Its successor needs a newer glibc than many RDMA hosts have.
        let heap = unsafe { nix::libc::mallinfo() };
        Ok(Self { descriptors: fs::read_dir("/proc/self/fd")?.count(), registered, heap: heap.uordblks + heap.hblkhd })
    }
}

fn a_thousand_connections_ten_times_leave_nothing_behind(a: &mut Side, b: &mut Side) -> Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let (mut listener, client) = (options(b).max_message(64).listen((b.ipv4()?, 0))?, options(a).max_message(64));
    let address = listener.local_addr();
    let mut round = |count: u32| -> Result<()> {
        let (mut servers, mut clients): (Vec<_>, Vec<_>) = together(
            || (0..count).map(|_| accept(&mut listener)).collect(),
            || (0..count).map(|_| Ok(client.connect(address)?)).collect(),
        )?;
        for (number, (server, client)) in (0u32..).zip(servers.iter_mut().zip(&mut clients)) {
            client.send(&number.to_be_bytes())?;
            assert_eq!(next(server)?, Some(number.to_be_bytes().to_vec()));
        }
        drop(clients);
        servers.iter_mut().try_for_each(|server| next(server).map(|last| assert_eq!(last, None)))
    };

    round(1)?;
    let start = Holdings::now()?;
    round(1000)?;
    let after_one = Holdings::now()?;
    (1..10).try_for_each(|_| round(1000))?;
    let end = Holdings::now()?;
    eprintln!("at the start {start:?}, after one round {after_one:?}, after ten {end:?}");
    assert_eq!((end.descriptors, end.registered), (start.descriptors, start.registered));
    // Tables keep the size of their busiest moment, and closed connections are remembered for a while.
    eventually(|| Ok(Holdings::now()?.heap <= after_one.heap + 256 * 1024))
}
