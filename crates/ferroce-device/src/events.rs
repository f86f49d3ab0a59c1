//! Queues of events that a program can wait for with `poll`.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ferroce_provider::{Errno, Error, Result};
use ferroce_sync::{Mutex, lock};
use nix::fcntl::{FcntlArg, fcntl};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::socket::{MsgFlags, recv, send};

use crate::descriptors::above_standard;
use crate::findings::{self, Severity};
use crate::unread::Unread;

/// The most unread events in one queue: more than all the objects of a device raise at once.
pub(crate) const MAX_EVENTS: usize = 1 << 20;

/// A queue with a descriptor that is readable exactly while the queue is not empty, or is closed.
///
/// The descriptor is a stream socket whose flags are the program's to set. So a C call can block
/// in `recv(MSG_PEEK)`, and treat `O_NONBLOCK` and signals as libibverbs' `read` does.
pub struct EventQueue<T> {
    events: Mutex<Unread<T>>,
    /// The end that is read, and the end that is written. A device in virtual time has neither.
    sockets: Option<(UnixStream, UnixStream)>,
    /// Whether its device was reset. It changes under the lock of `events`.
    is_closed: AtomicBool,
}

impl<T> EventQueue<T> {
    /// An empty queue. Without a descriptor, it cannot be waited for.
    pub fn with_descriptor(wanted: bool) -> Result<Self> {
        let sockets = wanted.then(|| above_standard(UnixStream::pair)).transpose();
        let sockets = sockets.map_err(|error| Error::os("cannot make an event descriptor", &error))?;
        Ok(Self { events: Mutex::new(Unread::with_capacity(16)), sockets, is_closed: false.into() })
    }

    /// Its descriptor, if it has one.
    pub fn descriptor(&self) -> Option<RawFd> {
        self.sockets.as_ref().map(|(readable, _)| readable.as_raw_fd())
    }

    /// The descriptor that is written to make that readable.
    pub(crate) fn bell(&self) -> Option<RawFd> {
        self.sockets.as_ref().map(|(_, bell)| bell.as_raw_fd())
    }

    /// Whether a read of the descriptor would block. The program may have set `O_NONBLOCK`.
    pub fn blocks(&self) -> bool {
        let flags = self.sockets.as_ref().and_then(|(readable, _)| fcntl(readable, FcntlArg::F_GETFL).ok());
        flags.is_some_and(|flags| flags & libc::O_NONBLOCK == 0)
    }

    /// Whether it holds no event.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(crate) fn len(&self) -> usize {
        lock(&self.events).len()
    }

    /// Lets the queue hold `count` events without allocating.
    pub(crate) fn make_room_for(&self, count: usize) -> Result<()> {
        lock(&self.events).make_room_for(count)
    }

    /// Queues an event that no call asked for, so that only a finding can tell of its loss.
    pub(crate) fn push(&self, owner: u64, event: T) {
        if let Err(error) = self.try_push(owner, event) {
            findings::report(Severity::Warning, "exhausted", format!("an event was dropped: {}", error.reason()));
        }
    }

    /// `owner` stands for the object that the event concerns.
    pub(crate) fn try_push(&self, owner: u64, event: T) -> Result<()> {
        let mut events = lock(&self.events);
        if events.len() == MAX_EVENTS {
            return Err(Errno::ENOMEM.because(format!("its channel holds {MAX_EVENTS} unread events; read them")));
        }
        let count = events.len() + 1;
        events.make_room_for(count).map_err(|_| Errno::ENOMEM.because("there is no memory for more unread events"))?;
        events.push(owner, event);
        self.ring();
        Ok(())
    }

    /// Each write is an edge for `EPOLLET`. A socket too full for this byte is readable anyway.
    fn ring(&self) {
        if let Some((_, bell)) = &self.sockets {
            _ = send(bell.as_raw_fd(), &[0], MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL);
        }
    }

    /// Ends every wait, now and later.
    pub(crate) fn close(&self) {
        let _events = lock(&self.events);
        self.is_closed.store(true, Ordering::Release);
        self.ring();
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Acquire)
    }

    /// Gives `take` those unread events of `owner` that are `wanted`.
    pub(crate) fn withdraw(&self, owner: u64, wanted: impl Fn(&T) -> bool, take: impl FnMut(T)) {
        self.take(|events| events.withdraw(owner, wanted, take));
    }

    /// Lets `take` remove events, and keeps the descriptor in step.
    fn take<R>(&self, take: impl FnOnce(&mut Unread<T>) -> R) -> R {
        let mut events = lock(&self.events);
        let was_empty = events.len() == 0;
        let taken = take(&mut events);
        if let Some(fd) = self.descriptor().filter(|_| events.len() == 0 && !was_empty && !self.is_closed()) {
            let bytes = &mut [0; 256];
            while recv(fd, bytes, MsgFlags::MSG_DONTWAIT) == Ok(bytes.len()) {}
        }
        taken
    }

    /// The oldest event.
    pub fn pop(&self) -> Option<T> {
        self.take(Unread::pop)
    }

    /// Waits until an event is there, a signal comes or the time is up.
    pub fn wait(&self, timeout: Option<Duration>) {
        if let Some((readable, _)) = self.sockets.as_ref().filter(|_| timeout != Some(Duration::ZERO)) {
            // Longer than anyone waits, and short enough for any `time_t`.
            let timeout = timeout.map(|timeout| timeout.min(Duration::from_secs(i32::MAX as u64)).into());
            _ = ppoll(&mut [PollFd::new(readable.as_fd(), PollFlags::POLLIN)], timeout, None);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_refuses_or_drops_until_it_is_read() {
        let queue = EventQueue::with_descriptor(false).unwrap();
        (0..MAX_EVENTS).for_each(|event| queue.try_push(0, event).unwrap());
        assert_eq!(queue.try_push(0, 0).unwrap_err().errno(), Errno::ENOMEM);
        queue.push(0, 0);
        assert_eq!(findings::take(|finding| finding.message.contains("unread events")).len(), 1);
        assert_eq!((queue.len(), queue.pop()), (MAX_EVENTS, Some(0)));
        queue.try_push(0, 0).unwrap();
    }
}

#[cfg(all(test, loom))]
mod models {
    use std::sync::Arc;

    use ferroce_sync::model::explore_race;
    use nix::poll::{PollTimeout, poll};

    use super::*;

    #[test]
    fn a_channel_is_readable_exactly_while_it_holds_an_event() {
        explore_race(3, |race| {
            let channel = Arc::new(EventQueue::with_descriptor(true).unwrap());
            let [device, program] = [channel.clone(), channel.clone()];
            let ((), taken) = race.run(
                move || (0..2).for_each(|event| device.push(0, event)),
                move || [program.pop(), program.pop()].iter().flatten().count(),
            );
            let (readable, _) = channel.sockets.as_ref().unwrap();
            let ready = poll(&mut [PollFd::new(readable.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO).unwrap();
            assert_eq!(ready == 1, taken < 2);
        });
    }
}
