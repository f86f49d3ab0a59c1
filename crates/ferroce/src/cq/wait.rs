//! The ways to wait for a completion.

use std::os::fd::RawFd;
use std::time::Duration;

use crate::error::constant_error;
use crate::waiting::{Deadline, mio_source, no_descriptor};
use crate::{Completion, Cq, Error, Result};

/// How many empty polls pass between looks at the clock.
const SPINS: u32 = 64;

fn timed_out() -> Error {
    constant_error!(ETIMEDOUT, "no request completed in time")
}

impl Cq {
    /// Polls until there is a completion, keeping a core busy. Fails with `ETIMEDOUT`; `None` waits for ever.
    #[inline(always)]
    pub fn spin(&mut self, timeout: impl Into<Option<Duration>>) -> Result<Completion> {
        let timeout = timeout.into();
        // A completion that comes soon is not kept waiting for the clock.
        let mut deadline = None;
        loop {
            for _ in 0..SPINS {
                if let Some(completion) = self.poll()? {
                    return Ok(completion);
                }
                std::hint::spin_loop();
            }
            if deadline.get_or_insert_with(|| Deadline::after(&self.provider, timeout)).has_passed() {
                return Err(timed_out());
            }
        }
    }

    /// Sleeps until there is a completion. Fails with `ETIMEDOUT`; `None` waits for ever.
    pub fn wait(&mut self, timeout: impl Into<Option<Duration>>) -> Result<Completion> {
        self.channel()?;
        if let Some(completion) = self.poll()? {
            return Ok(completion);
        }
        let deadline = Deadline::after(&self.provider, timeout.into());
        loop {
            if let Some(completion) = self.arm_and_poll()? {
                return Ok(completion);
            }
            let notified = self.wait_notification(deadline.remaining())?;
            if let Some(completion) = self.poll()? {
                return Ok(completion);
            }
            if !notified || deadline.has_passed() {
                return Err(timed_out());
            }
        }
    }

    /// As [`poll`](Self::poll), but `None` also promises that the next completion will wake an event loop.
    /// Call it until it returns `None`, once after registering the CQ and again at each wake-up.
    ///
    /// ```
    /// use ferroce::{Device, QpOptions};
    /// use mio::{Events, Interest, Poll, Token};
    ///
    /// let device = Device::builder().device("soft").free_port().open()?;
    /// let (pd, mut cq) = (device.alloc_pd()?, device.create_cq(16)?);
    /// let mut qp = pd.rc_qp(&cq, &QpOptions::new())?;
    /// qp.connect(&qp.endpoint())?; // to itself
    ///
    /// let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(8));
    /// poll.registry().register(&mut cq, Token(0), Interest::READABLE)?;
    /// qp.recv(pd.alloc(4096)?, 1)?;
    /// qp.send(pd.alloc_from(b"hello")?, 2)?;
    /// let message = loop {
    ///     match cq.poll_or_arm()? {
    ///         Some(completion) if completion.id() == 1 => break completion,
    ///         Some(sent) => sent.result()?,
    ///         None => poll.poll(&mut events, None)?,
    ///     }
    /// };
    /// assert_eq!(message.data(), b"hello");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn poll_or_arm(&mut self) -> Result<Option<Completion>> {
        if let Some(completion) = self.poll()? {
            return Ok(Some(completion));
        }
        while self.wait_notification(Duration::ZERO)? {}
        self.arm_and_poll()
    }

    /// A completion that came before the request for a notification makes none, so a poll must follow.
    fn arm_and_poll(&mut self) -> Result<Option<Completion>> {
        self.arm(false)?;
        self.poll()
    }

    /// Asks for one notification: at the next completion or, with `solicited_only`, at the next that is a failure or
    /// a [`solicited`](crate::Request::solicited) message. The other ways to wait do this by themselves.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&mut self, solicited_only: bool) -> Result<()> {
        self.channel()?;
        // SAFETY: `core` keeps the handle live.
        Ok(unsafe { self.provider.req_notify_cq(self.core.handle, solicited_only) }?)
    }

    /// Sleeps until the notification that [`arm`](Self::arm) asked for, and returns whether it came in time.
    #[doc(alias = "ibv_get_cq_event")]
    pub fn wait_notification(&mut self, timeout: impl Into<Option<Duration>>) -> Result<bool> {
        let channel = self.channel()?;
        // SAFETY: `core` keeps the channel live.
        let wait = |timeout| unsafe { self.provider.get_cq_event(channel, timeout) };
        Ok(Deadline::after(&self.provider, timeout.into()).wait(wait)?.is_some())
    }

    /// The next completion. Dropping the future loses nothing: the completion stays for the next call.
    #[cfg(feature = "tokio")]
    pub async fn wait_async(&mut self) -> Result<Completion> {
        tokio::task::coop::consume_budget().await;
        loop {
            if let Some(completion) = self.poll_or_arm()? {
                return Ok(completion);
            }
            let fd = self.fd().ok();
            // SAFETY: `core` keeps the channel open, and is dropped after `watch`.
            unsafe { self.watch.event(&*self.provider, fd, &Deadline::Never).await }?;
        }
    }

    pub(crate) fn fd(&self) -> Result<RawFd> {
        // SAFETY: `core` keeps the channel live.
        unsafe { self.provider.channel_fd(self.channel()?) }.ok_or_else(no_descriptor)
    }
}

mio_source! {
    /// Readable when [`Cq::poll_or_arm`] should be called.
    Cq
}
