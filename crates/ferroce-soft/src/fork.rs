//! Descriptors that a forked child must not keep.
//!
//! A child that held on to its parent's sockets and locks would keep the parent's slot, ports and connections alive
//! after the parent's death. So in the child each is replaced by an inert descriptor with the same number.

use std::cell::RefCell;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once};

use crate::descriptors::above_standard;

static REGISTRY: Mutex<Vec<(RawFd, Identity)>> = Mutex::new(Vec::new());
static GENERATION: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// The registry's lock, while this thread forks. With no destructor, it is usable in exit handlers too.
    static HELD: RefCell<ManuallyDrop<Option<Registry>>> = const { RefCell::new(ManuallyDrop::new(None)) };
}

type Registry = MutexGuard<'static, Vec<(RawFd, Identity)>>;

/// A file's device and inode.
type Identity = Option<(libc::dev_t, libc::ino_t)>;

fn identity(fd: RawFd) -> Identity {
    // SAFETY: zeros are a valid `stat`, and the call takes any number.
    unsafe {
        let mut found: libc::stat = std::mem::zeroed();
        (libc::fstat(fd, &mut found) == 0).then_some((found.st_dev, found.st_ino))
    }
}

/// A number that changes in the child at each `fork`, once a [`Guarded`] has been made.
#[inline]
pub fn generation() -> u32 {
    GENERATION.load(Ordering::Relaxed)
}

/// Owns a descriptor that forked children lose.
#[derive(Debug)]
pub struct Guarded<T: AsRawFd> {
    inner: ManuallyDrop<T>,
    generation: u32,
}

impl<T: AsRawFd> Guarded<T> {
    /// Runs `open` while no thread can fork. It must not block, nor make or drop another `Guarded`.
    pub fn new(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        Self::several(|| Ok([open()?])).map(|[only]| only)
    }

    /// As [`new`](Self::new), for descriptors that are made together.
    pub fn several<const N: usize>(open: impl FnOnce() -> io::Result<[T; N]>) -> io::Result<[Self; N]> {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers are plain functions, and the child's makes only async-signal-safe calls.
        HANDLERS.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) });
        let mut registry = registry();
        Ok(above_standard(open)?.map(|inner| {
            registry.push((inner.as_raw_fd(), identity(inner.as_raw_fd())));
            Self { inner: ManuallyDrop::new(inner), generation: generation() }
        }))
    }
}

impl<T: AsRawFd> Deref for Guarded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T: AsRawFd> DerefMut for Guarded<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}

impl<T: AsRawFd> Drop for Guarded<T> {
    fn drop(&mut self) {
        // A child may have closed the number and opened something else under it.
        if self.generation == generation() {
            let mut registry = registry();
            registry.retain(|&(fd, _)| fd != self.inner.as_raw_fd());
            // SAFETY: `inner` is not used again.
            unsafe { ManuallyDrop::drop(&mut self.inner) };
        }
    }
}

fn registry() -> Registry {
    crate::lock(&REGISTRY)
}

extern "C" fn before() {
    HELD.with_borrow_mut(|held| **held = Some(registry()));
}

extern "C" fn in_parent() {
    HELD.with_borrow_mut(|held| **held = None);
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    let Some(mut registry) = HELD.with_borrow_mut(|held| held.take()) else { return };
    // The program may have closed ours, and opened its own under their numbers.
    registry.retain(|&(fd, known)| identity(fd) == known);
    // SAFETY: the registered descriptors are ours, and no other thread exists to use them meanwhile.
    unsafe {
        let inert = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
        for (fd, _) in registry.drain(..) {
            if libc::dup3(inert, fd, libc::O_CLOEXEC) < 0 {
                libc::close(fd);
            }
        }
        libc::close(inert);
    }
}
