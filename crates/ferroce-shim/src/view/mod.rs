//! What programs see of `/sys/class/infiniband*` and `/dev/infiniband`.
//!
//! The first time that a process names such a path, the files that the kernel would show are
//! written in the user's cache, unless another process has done so. libc's path functions are then
//! sent there. No other path is affected, and the host's own RDMA devices are hidden.

mod counters;
mod directory;
mod own_copy;
mod paths;
mod tree;

use std::ffi::{CStr, c_char};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ferroce_provider::{Errno, Error, Result};
use ferroce_soft::descriptors::above_standard;
use ferroce_soft::{Config, shared_counters};

use self::directory::PerUser;
use crate::{call, context, describe, explain};

type PathBuffer = [u8; libc::PATH_MAX as usize];

/// Whether `path` is one of ours. This runs in every `open` and `stat` of the process.
fn is_shown(path: &[u8]) -> bool {
    if !path.starts_with(b"/") {
        return false;
    }
    let mut names = path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."));
    match names.next() {
        Some(b"dev") => names.next() == Some(b"infiniband"),
        Some(b"sys") => match names.next().zip(names.next()) {
            Some((b"class", name)) => name.starts_with(b"infiniband"),
            Some((b"devices", name)) => {
                name.strip_prefix(b"pci").is_some_and(|root| root.starts_with(tree::PCI_DOMAIN.as_bytes()))
            }
            _ => false,
        },
        _ => false,
    }
}

/// Whether `path` points to a string. Only the kernel can find that out without a fault, and libc would leave it to it.
fn is_readable(path: *const c_char) -> bool {
    let errno = call::get_errno();
    // A seccomp filter that allows stdio allows this call.
    let (mut found, flags) =
        (std::mem::MaybeUninit::<libc::stat>::uninit(), libc::AT_SYMLINK_NOFOLLOW | libc::AT_NO_AUTOMOUNT);
    // SAFETY: the call writes only `found`, and checks the pointer. With no directory, it looks up no relative path.
    let failed = unsafe { libc::syscall(libc::SYS_newfstatat, -1, path, found.as_mut_ptr(), flags) } < 0;
    let is_bad = failed && matches!(call::get_errno(), libc::EFAULT | libc::ENAMETOOLONG);
    call::set_errno(errno);
    !is_bad
}

/// Calls `function` with the path at which `path` really is.
///
/// Threads are cancelled in `open`, so nothing with a destructor is alive during the call.
///
/// # Safety
///
/// What `path` points to, if anything, stays as it is meanwhile.
#[inline]
unsafe fn with_real_path<T>(path: *const c_char, function: impl FnOnce(*const c_char) -> T) -> T {
    // SAFETY: the kernel has read it to its end.
    match (!path.is_null() && is_readable(path)).then(|| unsafe { CStr::from_ptr(path) }.to_bytes()) {
        Some(shown) if is_shown(shown) => redirect(shown, function),
        _ => function(path),
    }
}

/// A function of its own, so that other paths do not pay for the buffer on a small stack.
#[cold]
#[inline(never)]
fn redirect<T>(shown: &[u8], function: impl FnOnce(*const c_char) -> T) -> T {
    // After a failure the path stays empty, and names nothing.
    let mut real: PathBuffer = [0; _];
    let _ = call::guard(|| {
        if counters::are_named_by(shown) {
            refresh_counters(root()?).inspect_err(|error| explain::report("hw_counters", error))?;
        }
        own_copy::on_path(shown);
        // A port may have gone down since the process first looked.
        let is_state = shown.ends_with(b"/state") || shown.ends_with(b"/phys_state");
        let root = if is_state { write_root()? } else { root()?.to_owned() };
        let joined = [root.as_os_str().as_bytes(), shown].concat();
        call::require(joined.len() < real.len(), Errno::EINVAL, "the path is too long")?;
        real[..joined.len()].copy_from_slice(&joined);
        Ok(())
    });
    function(real.as_ptr().cast())
}

/// The directory that stands for `/`. It shows the addresses as they were when this process first looked.
fn root() -> Result<&'static Path> {
    static ROOT: PerUser = PerUser::new();
    ROOT.get_or_try_init(write_root)
}

fn write_root() -> Result<PathBuf> {
    let written = describe::all().and_then(|devices| {
        let tree = tree::Tree::of(&devices, shared_counters::name(&Config::from_env()?));
        let directory = directory::state()?;
        above_standard(|| tree.write_in(directory))
            .map_err(|error| Error::os("cannot write its files in the cache", &error))
    });
    written.inspect_err(|error| explain::report("/sys/class/infiniband", error))
}

/// Has this process add its counts to those that the files show.
pub(crate) fn keep_shared_counters() {
    shared_counters::keep_in(|| directory::state().ok());
}

/// Brings what others can read of this process up to date.
pub(crate) fn publish() {
    context::all_open().iter().for_each(|context| context.provider.publish_counts());
}

fn refresh_counters(root: &Path) -> Result<()> {
    keep_shared_counters();
    publish();
    let config = Config::from_env()?;
    let refresh = |name: &String| {
        let counts = config.for_device(name).ok().as_ref().and_then(shared_counters::read);
        let counts = counts.ok_or_else(|| io::Error::other("they cannot be kept there"))?;
        counters::refresh(&root.join(format!("sys/class/infiniband/{name}/ports/1")), &counts)
    };
    let refreshed = above_standard(|| config.names().iter().try_for_each(refresh));
    refreshed.map_err(|error| Error::os("cannot write the counts in the cache", &error))
}
