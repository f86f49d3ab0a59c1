//! What all waits share: deadlines, and descriptors in event loops.

mod park;
mod waiters;
#[cfg(feature = "tokio")]
mod watch;

use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

pub(crate) use park::block;
pub(crate) use waiters::{Ticket, Waiters};
#[cfg(feature = "tokio")]
pub(crate) use watch::Watch;

use crate::Error;
use crate::raw::Provider;

/// How to wait. Code that waits is written once, as a future; [`block_on`] runs its blocking form.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Blocking,
    #[cfg(feature = "tokio")]
    Tokio,
}

/// Runs a future that waits only in [`Mode::Blocking`], and so is never pending.
pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    match std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => unreachable!("a blocking wait does not yield"),
    }
}

impl Mode {
    /// Calls `poll` at each wake-up until it is ready. `None` once the deadline has passed.
    pub(crate) async fn wait<T>(
        self,
        provider: &dyn Provider,
        deadline: &Deadline,
        mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> crate::Result<Option<T>> {
        match self {
            Self::Blocking => block(provider, deadline, &mut poll),
            #[cfg(feature = "tokio")]
            Self::Tokio => {
                let ready = std::future::poll_fn(|context| cooperative(context, &mut poll));
                Ok(match deadline.remaining() {
                    Some(timeout) => tokio::time::timeout(timeout, ready).await.ok(),
                    None => Some(ready.await),
                })
            }
        }
    }
}

/// Calls `poll`, unless the task has had its share of ready results and must let tokio's other tasks and timers run.
#[inline]
pub(crate) fn cooperative<T>(context: &mut Context<'_>, poll: impl FnOnce(&mut Context<'_>) -> Poll<T>) -> Poll<T> {
    #[cfg(feature = "tokio")]
    let budget = std::task::ready!(tokio::task::coop::poll_proceed(context));
    let output = std::task::ready!(poll(context));
    #[cfg(feature = "tokio")]
    budget.made_progress();
    Poll::Ready(output)
}

/// The moment at which a wait gives up, if ever, by the clock that the device lives by.
pub(crate) enum Deadline {
    Never,
    Real(Instant),
    Virtual(Arc<dyn Provider>, Duration),
}

impl Deadline {
    pub(crate) fn after(provider: &Arc<dyn Provider>, timeout: Option<Duration>) -> Self {
        let end = |timeout| match provider.virtual_time() {
            Some(now) => now.checked_add(timeout).map(|end| Self::Virtual(Arc::clone(provider), end)),
            None => Instant::now().checked_add(timeout).map(Self::Real),
        };
        timeout.and_then(end).unwrap_or(Self::Never)
    }

    /// The timeout for a provider's wait.
    pub(crate) fn remaining(&self) -> Option<Duration> {
        match self {
            Self::Never => None,
            Self::Real(end) => Some(end.saturating_duration_since(Instant::now())),
            Self::Virtual(provider, end) => provider.virtual_time().map(|now| end.saturating_sub(now)),
        }
    }

    pub(crate) fn has_passed(&self) -> bool {
        self.remaining() == Some(Duration::ZERO)
    }

    /// Repeats a provider's wait, which may return early, until it yields something or the time is up.
    pub(crate) fn wait<T, E>(
        &self,
        mut wait: impl FnMut(Option<Duration>) -> Result<Option<T>, E>,
    ) -> Result<Option<T>, E> {
        loop {
            let outcome = wait(self.remaining())?;
            if outcome.is_some() || self.has_passed() {
                return Ok(outcome);
            }
        }
    }
}

/// The error for a provider that offers nothing to register with an event loop.
pub(crate) fn no_descriptor() -> Error {
    crate::raw::Error::unsupported("waiting in an event loop").into()
}

/// Implements `AsFd` and mio's `Source` for a type whose `fn fd(&self) -> Result<RawFd>` is open as long as it is.
macro_rules! mio_source {
    ($(#[$doc:meta])* $type:ty) => {
        $(#[$doc])*
        ///
        /// # Panics
        ///
        /// If there is no descriptor, as in virtual time or for a polled-only CQ.
        impl std::os::fd::AsFd for $type {
            fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
                let fd = self.fd().unwrap_or_else(|error| panic!("{error}"));
                // SAFETY: it is open as long as `self` is.
                unsafe { std::os::fd::BorrowedFd::borrow_raw(fd) }
            }
        }

        impl std::os::fd::AsRawFd for $type {
            fn as_raw_fd(&self) -> std::os::fd::RawFd {
                std::os::fd::AsFd::as_fd(self).as_raw_fd()
            }
        }

        $(#[$doc])*
        #[cfg(feature = "mio")]
        impl mio::event::Source for $type {
            fn register(&mut self, to: &mio::Registry, token: mio::Token, on: mio::Interest) -> std::io::Result<()> {
                mio::unix::SourceFd(&self.fd()?).register(to, token, on)
            }

            fn reregister(&mut self, to: &mio::Registry, token: mio::Token, on: mio::Interest) -> std::io::Result<()> {
                mio::unix::SourceFd(&self.fd()?).reregister(to, token, on)
            }

            fn deregister(&mut self, from: &mio::Registry) -> std::io::Result<()> {
                mio::unix::SourceFd(&self.fd()?).deregister(from)
            }
        }
    };
}
pub(crate) use mio_source;
