//! Blocking a thread until a poll function is ready.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake};
use std::thread::{self, Thread};

use super::Deadline;
use crate::Result;
use crate::raw::Provider;

struct Unparker {
    thread: Thread,
    woken: AtomicBool,
}

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        if !self.woken.swap(true, Ordering::AcqRel) {
            self.thread.unpark();
        }
    }
}

impl Unparker {
    fn new() -> Arc<Self> {
        Arc::new(Self { thread: thread::current(), woken: AtomicBool::new(false) })
    }
}

thread_local! {
    static UNPARKER: Arc<Unparker> = Unparker::new();
}

/// Calls `poll` at each wake-up until it is ready. `None` once the deadline has passed.
pub(crate) fn block<T>(
    provider: &dyn Provider,
    deadline: &Deadline,
    mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>,
) -> Result<Option<T>> {
    let simulation = provider.simulation();
    // A destructor may wait after the thread's own values are gone.
    let unparker = UNPARKER.try_with(Arc::clone).unwrap_or_else(|_| Unparker::new());
    let waker = match simulation {
        Some(simulation) => simulation.unparker()?,
        None => Arc::clone(&unparker).into(),
    };
    loop {
        if let Poll::Ready(output) = poll(&mut Context::from_waker(&waker)) {
            return Ok(Some(output));
        }
        match (simulation, deadline.remaining()) {
            (_, Some(left)) if left.is_zero() => return Ok(None),
            (Some(simulation), left) => simulation.park(left)?,
            _ if unparker.woken.swap(false, Ordering::AcqRel) => {}
            (None, Some(left)) => thread::park_timeout(left),
            (None, None) => thread::park(),
        }
    }
}
