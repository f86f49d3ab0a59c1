//! Starts threads of ours inside somebody else's program.

use std::io;
use std::sync::mpsc;
use std::thread::{Builder, JoinHandle};

use memmap2::MmapMut;
use nix::sys::signal::{SigSet, SigmaskHow};

/// More than any of our threads needs to start: its stacks, its first allocations, and a device's buffers.
const MEMORY_TO_START: usize = 4 << 20;

/// Goes before [`spawn`], and before what is allocated for the thread. One that gets a stack but no heap aborts.
pub fn check_room() -> io::Result<()> {
    MmapMut::map_anon(MEMORY_TO_START).map(drop)
}

/// Starts a thread that is deaf to the `blocked` signals, and returns once it runs.
pub fn spawn(name: &str, blocked: SigSet, run: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let before = blocked.thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let (starting, started) = mpsc::channel::<()>();
    let thread = Builder::new().name(name.into()).spawn(move || {
        drop(starting);
        run();
    });
    // A new thread maps and unmaps memory. Some programs patch those calls' code right after a call of ours returns.
    _ = started.recv();
    before.thread_set_mask()?;
    thread
}
