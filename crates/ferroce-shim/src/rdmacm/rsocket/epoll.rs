//! `epoll` for rsockets and other descriptors alike.
//!
//! librspreload sends every `epoll` call of the process here, the device's own too. So other descriptors go to the
//! kernel, with all their flags, and by system calls that it cannot intercept.

use std::collections::{HashMap, VecDeque};
use std::ffi::{c_int, c_long, c_short};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use std::{io, ptr, slice};

use ferroce_provider::{Errno, Error, Result};
use ferroce_soft::findings::PerProcess;
use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, POLLERR, POLLHUP, POLLIN, epoll_event, pollfd};

use super::find;
use super::socket::Socket;
use super::wait::{Waker, wait_for};
use crate::call::{guard, input, lock, minus_one, require};

struct Interest {
    /// Closing an rsocket takes it out of every set.
    socket: Weak<Mutex<Socket>>,
    /// `None` once a one-shot event has been reported.
    event: Option<epoll_event>,
}

struct Set {
    kernel: OwnedFd,
    interests: VecDeque<Interest>,
    /// Whose turn it is to be reported first, so that neither kind starves the other.
    rsockets_first: bool,
    /// Threads that must look again when the interests change. A change empties it.
    sleepers: Vec<Weak<Waker>>,
}

/// By the kernel's descriptor.
static SETS: PerProcess<Mutex<HashMap<c_int, Arc<Mutex<Set>>>>> = PerProcess::new();

fn find_set(fd: c_int) -> Result<Arc<Mutex<Set>>> {
    lock(SETS.get()).get(&fd).cloned().ok_or_else(|| Errno::EINVAL.because("the descriptor is not from repoll_create"))
}

/// False if `fd` is not a set.
pub(super) fn close(fd: c_int) -> bool {
    let removed = lock(SETS.get()).remove(&fd);
    removed.is_some()
}

/// `fcntl`, if `fd` is a set. A duplicate that it makes takes no rsockets.
pub(super) fn control(fd: c_int, command: c_int, argument: c_int) -> Option<Result<c_int>> {
    use libc::{F_DUPFD, F_DUPFD_CLOEXEC, F_GETFD, F_GETFL, F_SETFD, F_SETFL};
    find_set(fd).ok().filter(|_| [F_DUPFD, F_DUPFD_CLOEXEC, F_GETFD, F_SETFD, F_GETFL, F_SETFL].contains(&command))?;
    // SAFETY: those commands take no pointer.
    Some(checked("fcntl", unsafe { libc::fcntl(fd, command, argument) }.into()))
}

fn checked(name: &str, result: c_long) -> Result<c_int> {
    if result < 0 { Err(Error::os(name, &io::Error::last_os_error())) } else { Ok(result as c_int) }
}

impl Set {
    fn change(&mut self, operation: c_int, socket: Weak<Mutex<Socket>>, event: Option<epoll_event>) -> Result<()> {
        self.interests.retain(|interest| interest.socket.strong_count() > 0);
        match (operation, self.interests.iter().position(|interest| interest.socket.ptr_eq(&socket))) {
            (EPOLL_CTL_ADD, None) => self.interests.push_back(Interest { socket, event }),
            (EPOLL_CTL_MOD, Some(index)) => self.interests[index].event = event,
            (EPOLL_CTL_DEL, Some(index)) => drop(self.interests.remove(index)),
            (EPOLL_CTL_ADD, Some(_)) => return Err(Errno(libc::EEXIST).because("the rsocket is in the set already")),
            (EPOLL_CTL_MOD | EPOLL_CTL_DEL, None) => {
                return Err(Errno(libc::ENOENT).because("the rsocket is not in the set"));
            }
            _ => return Err(Errno::EINVAL.because("that is no epoll operation")),
        }
        self.sleepers.drain(..).filter_map(|sleeper| sleeper.upgrade()).for_each(|waker| waker.wake());
        Ok(())
    }

    /// As in librdmacm, an rsocket is reported for as long as it is ready, even under `EPOLLET`.
    fn ready_rsockets(&mut self, events: &mut [epoll_event]) -> usize {
        let (mut count, mut seen) = (0, 0);
        for interest in &mut self.interests {
            if count == events.len() {
                break;
            }
            seen += 1;
            let (Some(socket), Some(wanted)) = (interest.socket.upgrade(), interest.event) else { continue };
            let mut socket = lock(&socket);
            socket.progress();
            // These flags have the same values for poll and epoll.
            let ready = socket.readiness() & (wanted.events as c_short | POLLERR | POLLHUP);
            if ready != 0 {
                events[count] = epoll_event { events: ready as u32, ..wanted };
                count += 1;
                interest.event.take_if(|_| wanted.events & libc::EPOLLONESHOT as u32 != 0);
            }
        }
        self.interests.rotate_left(seen);
        count
    }

    fn ready_files(&self, events: &mut [epoll_event]) -> Result<usize> {
        if events.is_empty() {
            return Ok(0);
        }
        let (fd, no_mask) = (self.kernel.as_raw_fd(), ptr::null::<libc::sigset_t>());
        // SAFETY: the slice is as long as is said.
        let result =
            unsafe { libc::syscall(libc::SYS_epoll_pwait, fd, events.as_mut_ptr(), events.len(), 0, no_mask, 0_usize) };
        checked("epoll_wait", result).map(|count| count as usize)
    }

    fn ready(&mut self, events: &mut [epoll_event]) -> Result<usize> {
        let early = if self.rsockets_first { self.ready_rsockets(events) } else { 0 };
        let mut count = early + self.ready_files(&mut events[early..])?;
        if !self.rsockets_first {
            count += self.ready_rsockets(&mut events[count..]);
        }
        self.rsockets_first ^= count > 0;
        Ok(count)
    }
}

/// Waits for events; 0 also if the interests have changed meanwhile.
fn wait(set: &Mutex<Set>, events: &mut [epoll_event], timeout: Option<Duration>) -> Result<usize> {
    let waker = Arc::new(Waker::new()?);
    let (sockets, kernel): (Vec<_>, _) = {
        let mut set = lock(set);
        set.sleepers.retain(|sleeper| sleeper.strong_count() > 0);
        set.sleepers.push(Arc::downgrade(&waker));
        let armed = set.interests.iter().filter(|interest| interest.event.is_some());
        (armed.filter_map(|interest| interest.socket.upgrade()).collect(), set.kernel.as_raw_fd())
    };
    let files = [pollfd { fd: kernel, events: POLLIN, revents: 0 }, waker.as_pollfd()];
    let found = wait_for(&sockets, &files, timeout, || {
        let count = lock(set).ready(events)?;
        Ok((count > 0 || Arc::weak_count(&waker) == 0).then_some(count))
    });
    found.map(Option::unwrap_or_default)
}

#[unsafe(no_mangle)]
extern "C" fn ferroce_repoll_create(flags: c_int) -> c_int {
    let create = || {
        // SAFETY: a descriptor that the call returns is ours alone.
        let kernel = unsafe {
            OwnedFd::from_raw_fd(checked(
                "epoll_create1",
                libc::syscall(libc::SYS_epoll_create1, flags & libc::O_CLOEXEC),
            )?)
        };
        let fd = kernel.as_raw_fd();
        let set = Set { kernel, interests: VecDeque::new(), rsockets_first: false, sleepers: Vec::new() };
        lock(SETS.get()).insert(fd, Arc::new(Mutex::new(set)));
        Ok(fd)
    };
    guard(create).unwrap_or(-1)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_repoll_ctl(set_fd: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int {
    // SAFETY: the C contract.
    minus_one(|| unsafe {
        let Ok(socket) = find(fd) else {
            return checked("epoll_ctl", libc::syscall(libc::SYS_epoll_ctl, set_fd, operation, fd, event)).map(drop);
        };
        let event = if operation == EPOLL_CTL_DEL { None } else { Some(*input(event)?) };
        lock(&*find_set(set_fd)?).change(operation, Arc::downgrade(&socket), event)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_repoll_wait(fd: c_int, events: *mut epoll_event, most: c_int, timeout: c_int) -> c_int {
    let (start, timeout) = (Instant::now(), timeout.try_into().ok().map(Duration::from_millis));
    let wait = || {
        let set = find_set(fd)?;
        require(!events.is_null() && most > 0, Errno::EINVAL, "there is no room for an event")?;
        // SAFETY: the C contract.
        let events = unsafe { slice::from_raw_parts_mut(events, most as usize) };
        loop {
            let count = wait(&set, events, timeout.map(|timeout| timeout.saturating_sub(start.elapsed())))?;
            if count > 0 || timeout.is_some_and(|timeout| start.elapsed() >= timeout) {
                return Ok(count as c_int);
            }
        }
    };
    guard(wait).unwrap_or(-1)
}
