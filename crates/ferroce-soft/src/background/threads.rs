//! The start and the count of our threads.

use std::ffi::CString;
use std::io;
use std::sync::{Mutex, MutexGuard, mpsc};

use memmap2::MmapMut;
use nix::sys::signal::{SigSet, SigmaskHow};

use super::{Thread, placement};
use crate::findings::PerProcess;

/// More than any of our threads needs to start: its stacks, its first allocations, and a device's buffers.
const MEMORY_TO_START: usize = 6 << 20;

/// Goes before [`spawn`](super::spawn), and before what is allocated for the thread. One that gets a stack but no heap
/// aborts.
pub fn check_room() -> io::Result<()> {
    MmapMut::map_anon(MEMORY_TO_START).map(drop)
}

/// How many threads of ours run. None of those ends while this is held.
pub(super) fn count() -> MutexGuard<'static, usize> {
    static COUNT: PerProcess<Mutex<usize>> = PerProcess::new();
    crate::lock(COUNT.get())
}

struct Counted;

impl Counted {
    fn new() -> Self {
        *count() += 1;
        Self
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        *count() -= 1;
    }
}

pub(super) fn start(name: &str, blocked: SigSet, run: impl FnOnce() + Send + 'static) -> io::Result<Thread> {
    let name = CString::new(name)?;
    let before = blocked.thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let (starting, started) = mpsc::channel::<()>();
    let thread = Thread::start(Box::new(move || {
        _ = nix::sys::prctl::set_name(&name);
        let _counted = Counted::new();
        placement::reset();
        drop(starting);
        run();
    }));
    // A new thread maps and unmaps memory. Some programs patch those calls' code right after a call of ours returns.
    _ = started.recv();
    before.thread_set_mask()?;
    thread
}
