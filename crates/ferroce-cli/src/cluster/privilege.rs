//! The rights that a cluster needs, which an ordinary user has in a user namespace.

use std::{fs, io};

use anyhow::{Context, Error, Result, anyhow};
use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{getegid, geteuid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

/// To move between hosts, and to change their network.
const NEEDED: CapabilitySet = CapabilitySet::SYS_ADMIN.union(CapabilitySet::NET_ADMIN);

const REMEDIES: &str = "
ferroce:   in Docker:  docker run --security-opt seccomp=unconfined --security-opt apparmor=unconfined \
                        --security-opt systempaths=unconfined ...
ferroce:   on Ubuntu:  sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
ferroce:   elsewhere:  sysctl user.max_user_namespaces must be above 0, and so must kernel.unprivileged_userns_clone \
                        if it exists";

fn holds(wanted: CapabilitySet) -> bool {
    thread::capabilities(None).is_ok_and(|held| held.effective.contains(wanted))
}

/// Enters a user namespace in which our IDs stay as they are. Root needs none, and would lose rights to files in it.
pub(super) fn gain(for_fabric: bool) -> Result<()> {
    let packet_socket = if for_fabric { CapabilitySet::NET_RAW } else { CapabilitySet::empty() };
    let (uid, gid) = (geteuid(), getegid());
    if uid.is_root() && holds(NEEDED | packet_socket) {
        return Ok(());
    }
    let enter = || {
        unshare(CloneFlags::CLONE_NEWUSER)?;
        fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))
    };
    enter().map_err(|error: io::Error| {
        let is_limit = error.raw_os_error() == Some(libc::ENOSPC);
        let why = if is_limit { "their limit is 0 or used up".into() } else { error.to_string() };
        anyhow!("a cluster needs user namespaces, which are refused here: {why}{REMEDIES}")
    })
}

/// Adds the remedies to an error from setting up, if it is a refusal. A sandbox may refuse any step.
pub(super) fn advise(error: Error) -> Error {
    let cause = error.root_cause();
    let code = cause.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error).map(Errno::from_raw);
    match code.or(cause.downcast_ref().copied()) {
        Some(Errno::EPERM | Errno::EACCES | Errno::EROFS) => {
            anyhow!("user namespaces are restricted here: {error:#}{REMEDIES}")
        }
        Some(Errno::ENOSPC) => anyhow!("{error:#}; raise the limit that `sysctl user` shows, or use fewer hosts"),
        _ => error,
    }
}

/// Keeps only what `ferroce on` and `ferroce fault` need, and has every descendant inherit that.
pub(super) fn hand_down() -> Result<()> {
    if geteuid().is_root() {
        return Ok(());
    }
    thread::set_capabilities(None, CapabilitySets { effective: NEEDED, permitted: NEEDED, inheritable: NEEDED })
        .and_then(|()| NEEDED.iter().try_for_each(|one| thread::configure_capability_in_ambient_set(one, true)))
        .map_err(io::Error::from)
        .context("cannot pass capabilities on to the command")
}

/// Fails unless this process has inherited them.
pub(super) fn require(command: &str) -> Result<()> {
    holds(NEEDED).then_some(()).with_context(|| {
        format!(
            "`ferroce {command}` needs CAP_SYS_ADMIN and CAP_NET_ADMIN, which the cluster gives its command; \
             a program in between has dropped them or changed the user"
        )
    })
}
