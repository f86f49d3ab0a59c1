//! Keeps our descriptors off the numbers 0 to 2.
//!
//! A daemon closes those, and later replaces them, or goes on printing to them.

use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::sync::{Mutex, MutexGuard};

use nix::fcntl::{FcntlArg, OFlag, fcntl, open};
use nix::sys::stat::Mode;

use crate::process::PerProcess;

#[derive(Default)]
struct Plugs {
    /// Placeholders, *plugs*, that hold the free numbers. Reading or writing one gives `EBADF`, as if it were still closed.
    descriptors: [Option<OwnedFd>; 3],
    users: usize,
}

fn plugs() -> MutexGuard<'static, Plugs> {
    static PLUGS: PerProcess<Mutex<Plugs>> = PerProcess::new();
    crate::lock(PLUGS.get())
}

/// Runs `make`, during which no new descriptor gets a number below 3. It should not block.
pub fn above_standard<T>(make: impl FnOnce() -> T) -> T {
    let _user = are_any_free().then(User::new);
    make()
}

/// A plug counts as free, since `poll` does not take it either.
fn are_any_free() -> bool {
    let mut standard = [0, 1, 2].map(|fd| libc::pollfd { fd, events: 0, revents: 0 });
    // SAFETY: the array has that many entries.
    let polled = unsafe { libc::poll(standard.as_mut_ptr(), 3, 0) };
    polled < 0 || standard.iter().any(|entry| entry.revents & libc::POLLNVAL != 0)
}

struct User;

impl User {
    fn new() -> Self {
        let mut plugs = plugs();
        plugs.users += 1;
        while let Ok(plug) = open("/", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())
            && let Some(place) = plugs.descriptors.get_mut(plug.as_raw_fd() as usize)
        {
            // If the number was ours already, the program has closed it.
            _ = place.replace(plug).map(IntoRawFd::into_raw_fd);
        }
        Self
    }
}

impl Drop for User {
    fn drop(&mut self) {
        let mut plugs = plugs();
        plugs.users -= 1;
        if plugs.users > 0 {
            return;
        }
        for plug in plugs.descriptors.iter_mut().filter_map(Option::take) {
            // Another thread may have put its own file there meanwhile.
            if !fcntl(&plug, FcntlArg::F_GETFL).is_ok_and(|flags| flags & libc::O_PATH != 0) {
                _ = plug.into_raw_fd();
            }
        }
    }
}
