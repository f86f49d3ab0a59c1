//! The first process of the cluster's PID namespace. When it ends, the kernel kills all the others.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, Signal, kill, signal};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, fork};

use super::mounts;
use crate::output;

/// Dropping it ends every process of the cluster, and waits for that. Our own children must have been reaped.
pub(super) struct Init {
    pid: Pid,
    /// Closes when we end, however that happens.
    _lifeline: UnixStream,
}

impl Init {
    /// Our later children are in its namespace, and `/proc` shows that from now on. So it has no `self` for us.
    ///
    /// It does `work`, where no signal from the cluster can reach it. If that fails, the cluster ends.
    ///
    /// # Safety
    ///
    /// This process has only one thread.
    pub(super) unsafe fn start(work: impl FnOnce() -> Result<()>) -> Result<Self> {
        unshare(CloneFlags::CLONE_NEWPID).context("cannot make a PID namespace")?;
        let (mut ours, theirs) = UnixStream::pair()?;
        // SAFETY: no other thread can hold a lock.
        let ForkResult::Parent { child } = unsafe { fork() }.context("cannot start the cluster's first process")?
        else {
            drop(ours);
            // A panic must not unwind into the parent's code.
            _ = catch_unwind(AssertUnwindSafe(|| serve(theirs, work)));
            // SAFETY: it only ends the process. The exit handlers are the parent's to run.
            unsafe { libc::_exit(0) }
        };
        drop(theirs);
        let mut errno = [0];
        let heard = ours.read_exact(&mut errno);
        let init = Self { pid: child, _lifeline: ours };
        heard.context("the cluster's first process has died")?;
        match errno {
            [0] => Ok(init),
            [errno] => Err(Errno::from_raw(errno.into())).context("cannot mount proc on /proc"),
        }
    }
}

impl Drop for Init {
    fn drop(&mut self) {
        _ = kill(self.pid, Signal::SIGKILL);
        while waitpid(self.pid, None) == Err(Errno::EINTR) {}
    }
}

/// Mounts `/proc`, answers with an errno, does `work`, and sleeps until the parent is gone.
fn serve(mut lifeline: UnixStream, work: impl FnOnce() -> Result<()>) {
    // This works while we are stopped too. The lifeline covers a parent that has died already.
    _ = prctl::set_pdeathsig(Signal::SIGKILL);
    // SAFETY: it installs no handler. The kernel now reaps the orphans that we inherit.
    _ = unsafe { signal(Signal::SIGCHLD, SigHandler::SigIgn) };
    let mounted = mounts::new("proc", Path::new("/proc"), mounts::flags_like("/proc"), None);
    let errno = mounted.map(|()| scatter_pids()).err().map_or(0, |error| error.downcast().unwrap_or(Errno::EIO) as u8);
    if lifeline.write_all(&[errno]).is_ok() {
        match work() {
            Ok(()) => _ = lifeline.read_exact(&mut [0]),
            Err(error) => output::tell(format_args!("the cluster ends: {error:#}")),
        }
    }
}

/// Programs name files in `/tmp` and `/dev/shm` after their host and PID. Two clusters must not count alike.
fn scatter_pids() {
    let most = fs::read_to_string("/proc/sys/kernel/pid_max").ok().and_then(|text| text.trim().parse::<u64>().ok());
    let last = most.map_or(1, |most| RandomState::new().hash_one(()) % most);
    // Not every kernel has the file.
    _ = fs::write("/proc/sys/kernel/ns_last_pid", last.to_string());
}
