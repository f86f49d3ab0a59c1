//! Waiting for rsockets, alone or together with other descriptors.

use std::ffi::c_int;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{iter, slice};

use ferroce_provider::{Errno, Error, Result};
use ferroce_soft::descriptors::above_standard;
use libc::{POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, fd_set, pollfd};

use super::socket::Socket;
use super::{Shared, find};
use crate::call::{array_mut, guard, lock, require};

/// How long a thread looks before it sleeps: about one round trip.
const SPIN: Duration = Duration::from_micros(20);

/// Wakes one sleeping thread.
pub(super) struct Waker(File);

impl Waker {
    pub(super) fn new() -> Result<Self> {
        // SAFETY: a descriptor that the call returns is ours alone.
        above_standard(|| unsafe {
            match libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) {
                -1 => Err(Error::os("cannot make an eventfd", &io::Error::last_os_error())),
                fd => Ok(Self(File::from_raw_fd(fd))),
            }
        })
    }

    pub(super) fn as_pollfd(&self) -> pollfd {
        pollfd { fd: self.0.as_raw_fd(), events: POLLIN, revents: 0 }
    }

    pub(super) fn wake(&self) {
        let _ = (&self.0).write(&1_u64.to_ne_bytes());
    }
}

fn poll(fds: &mut [pollfd], timeout: Option<Duration>) -> Result<()> {
    let milliseconds =
        timeout.map_or(-1, |timeout| timeout.as_micros().div_ceil(1000).min(c_int::MAX as u128) as c_int);
    // SAFETY: the slice is as long as is said.
    match unsafe { libc::poll(fds.as_mut_ptr(), fds.len() as libc::nfds_t, milliseconds) } {
        -1 => Err(Error::os("poll", &io::Error::last_os_error())),
        _ => Ok(()),
    }
}

/// Calls `look` whenever `sockets` or `files` may have changed, until it finds something or the time is up.
pub(super) fn wait_for<T>(
    sockets: &[Shared],
    files: &[pollfd],
    timeout: Option<Duration>,
    mut look: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let (start, mut waker) = (Instant::now(), None);
    loop {
        let (found, elapsed) = (look()?, start.elapsed());
        if found.is_some() || timeout.is_some_and(|timeout| elapsed >= timeout) {
            return Ok(found);
        }
        if elapsed < SPIN && !sockets.is_empty() {
            continue;
        }
        let waker = match &waker {
            Some(waker) => waker,
            None => waker.insert(Arc::new(Waker::new()?)),
        };
        let _ = (&waker.0).read(&mut [0; 8]);
        let mut fds = files.to_vec();
        for socket in sockets {
            let armed = lock(socket).arm(waker)?.into_iter().flatten();
            fds.extend(armed.map(|fd| pollfd { fd, events: POLLIN, revents: 0 }));
        }
        fds.push(waker.as_pollfd());
        // What came before the arming gives no notification.
        if let Some(found) = look()? {
            return Ok(Some(found));
        }
        poll(&mut fds, timeout.map(|timeout| timeout.saturating_sub(start.elapsed())))?;
    }
}

/// How long a call waits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Patience {
    Never,
    /// Until a signal, unless the socket is non-blocking.
    Socket,
    Endless,
}

/// Repeats `attempt` until it gives something; `EAGAIN` if the call may not wait.
pub(super) fn when<T>(
    socket: &Shared,
    patience: Patience,
    mut attempt: impl FnMut(&mut Socket) -> Result<Option<T>>,
) -> Result<T> {
    let waits = patience == Patience::Endless || patience == Patience::Socket && !lock(socket).is_nonblocking;
    loop {
        let outcome = wait_for(slice::from_ref(socket), &[], (!waits).then_some(Duration::ZERO), || {
            let mut socket = lock(socket);
            socket.progress();
            attempt(&mut socket)
        });
        match outcome {
            Err(error) if error.errno() == Errno::EINTR && patience == Patience::Endless => {}
            outcome => return outcome?.ok_or_else(|| Errno::EAGAIN.because("the rsocket is not ready")),
        }
    }
}

/// `poll`, for rsockets and other descriptors alike.
fn poll_all(fds: &mut [pollfd], timeout: Option<Duration>) -> Result<c_int> {
    let found: Vec<_> = fds.iter().map(|entry| find(entry.fd).ok()).collect();
    let sockets: Vec<_> = found.iter().flatten().cloned().collect();
    let files: Vec<_> =
        iter::zip(&*fds, &found).filter(|(_, socket)| socket.is_none()).map(|(&file, _)| file).collect();
    let mut polled = files.clone();
    let ready = wait_for(&sockets, &files, timeout, || {
        if !polled.is_empty() {
            poll(&mut polled, Some(Duration::ZERO))?;
        }
        let mut polled = polled.iter();
        for (entry, socket) in iter::zip(&mut *fds, &found) {
            entry.revents = match socket.as_deref().map(lock) {
                Some(mut socket) => {
                    socket.progress();
                    socket.readiness() & (entry.events | POLLERR | POLLHUP)
                }
                None => polled.next().map_or(0, |file| file.revents),
            };
        }
        Ok(Some(fds.iter().filter(|entry| entry.revents != 0).count()).filter(|&count| count > 0))
    });
    Ok(ready?.unwrap_or(0) as c_int)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_rpoll(fds: *mut pollfd, count: libc::nfds_t, timeout: c_int) -> c_int {
    let timeout = timeout.try_into().ok().map(Duration::from_millis);
    // SAFETY: the C contract.
    guard(|| poll_all(unsafe { array_mut(fds, count as usize) }?, timeout)).unwrap_or(-1)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_rselect(
    count: c_int,
    read: *mut fd_set,
    write: *mut fd_set,
    except: *mut fd_set,
    timeout: *const libc::timeval,
) -> c_int {
    // Unlike the kernel's select, librdmacm's counts a hang-up or an error as an exception.
    let sets = [(read, POLLIN, POLLHUP | POLLERR), (write, POLLOUT, POLLERR), (except, POLLPRI, POLLHUP | POLLERR)];
    let sets = || sets.into_iter().filter(|(set, ..)| !set.is_null());
    // SAFETY: the C contract; the descriptors are within a set's size.
    let select = || unsafe {
        require((0..=libc::FD_SETSIZE as c_int).contains(&count), Errno::EINVAL, "that many do not fit an fd_set")?;
        let wanted = |fd| sets().filter(|&(set, ..)| libc::FD_ISSET(fd, set)).fold(0, |all, (_, event, _)| all | event);
        let entries = (0..count).map(|fd| pollfd { fd, events: wanted(fd), revents: 0 });
        let mut fds: Vec<_> = entries.filter(|entry| entry.events != 0).collect();
        let microseconds =
            timeout.as_ref().map(|time| time.tv_sec.saturating_mul(1_000_000).saturating_add(time.tv_usec));
        poll_all(&mut fds, microseconds.map(|time| Duration::from_micros(time.try_into().unwrap_or(0))))?;
        require(fds.iter().all(|entry| entry.revents != POLLNVAL), Errno(libc::EBADF), "a descriptor is not open")?;
        let mut ready = 0;
        for (set, event, also) in sets() {
            for entry in fds.iter().filter(|entry| entry.events & event != 0) {
                if entry.revents & (event | also) == 0 { libc::FD_CLR(entry.fd, set) } else { ready += 1 }
            }
        }
        Ok(ready)
    };
    guard(select).unwrap_or(-1)
}
