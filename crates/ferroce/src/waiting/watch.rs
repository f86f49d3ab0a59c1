//! Waiting for a channel of the provider's in tokio.

use std::future::poll_fn;
use std::os::fd::RawFd;
use std::panic::AssertUnwindSafe;
use std::task::Poll;

use tokio::io::{Interest, unix::AsyncFd};
use tokio::runtime;

use super::{Deadline, no_descriptor};
use crate::raw::Provider;
use crate::{Error, Result};

/// After a device is reset, Linux reports an error on its channels, and not that they are readable.
const EVENTS: Interest = Interest::READABLE.add(Interest::ERROR);

/// A descriptor's place in the runtime that last waited for it, so that a wait costs no `epoll_ctl`.
#[derive(Default)]
pub(crate) struct Watch(Option<AssertUnwindSafe<Registration>>);

struct Registration {
    fd: AsyncFd<RawFd>,
    runtime: runtime::Id,
    process: u32,
}

impl Drop for Watch {
    fn drop(&mut self) {
        // A forked child shares the parent's epoll instance, and would take the descriptor out of it.
        std::mem::forget(self.0.take_if(|registration| registration.process != std::process::id()));
    }
}

impl Watch {
    /// Waits for a new event on a channel that the caller has just found empty, or for the deadline, or less long.
    ///
    /// # Safety
    ///
    /// `fd` is the same in each call, and stays open until `self` is dropped.
    pub(crate) async unsafe fn event(
        &mut self,
        provider: &dyn Provider,
        fd: Option<RawFd>,
        deadline: &Deadline,
    ) -> Result<()> {
        if let Some(simulation) = provider.simulation() {
            let mut asked = false;
            return poll_fn(|context| {
                if std::mem::replace(&mut asked, true) {
                    return Poll::Ready(Ok(()));
                }
                simulation.wake_on_event(context.waker(), deadline.remaining());
                Poll::Pending
            })
            .await;
        }
        let failed = |error| Error::os("cannot wait for the device", &error);
        let (fd, runtime) = (fd.ok_or_else(no_descriptor)?, runtime::Handle::current().id());
        self.0.take_if(|registration| registration.runtime != runtime);
        let registration = match &mut self.0 {
            Some(registration) => registration,
            vacant => {
                #[allow(deprecated, reason = "the caller keeps it open, and the replacement needs a newer tokio")]
                let fd = AsyncFd::with_interest(fd, EVENTS).map_err(failed)?;
                vacant.insert(AssertUnwindSafe(Registration { fd, runtime, process: std::process::id() }))
            }
        };
        let event = async { registration.fd.ready(EVENTS).await.map(|mut ready| ready.clear_ready()) };
        match deadline.remaining() {
            Some(timeout) => tokio::time::timeout(timeout, event).await.unwrap_or(Ok(())),
            None => event.await,
        }
        .map_err(failed)
    }
}
