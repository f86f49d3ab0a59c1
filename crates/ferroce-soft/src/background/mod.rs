//! Starts threads of ours inside somebody else's program.

mod last_thread;
mod native;
mod placement;
mod threads;

use std::io;
use std::sync::OnceLock;

use nix::sys::signal::SigSet;

pub use self::native::Thread;
pub use self::threads::check_room;

type Wrapper = fn(Box<dyn FnOnce()>);

static WRAPPER: OnceLock<Wrapper> = OnceLock::new();

/// Has each thread that is [spawned](spawn) from now on do its work within `wrapper`.
pub fn wrap_threads(wrapper: Wrapper) {
    WRAPPER.get_or_init(|| wrapper);
}

/// Starts a thread that is deaf to the `blocked` signals, and returns once it runs. It does not keep the process alive.
pub fn spawn(name: &str, blocked: SigSet, run: impl FnOnce() + Send + 'static) -> io::Result<Thread> {
    last_thread::watch_this_thread();
    threads::start(name, blocked, || match WRAPPER.get() {
        Some(wrapper) => wrapper(Box::new(run)),
        None => run(),
    })
}
