//! What a case runs on: where its devices come from, and the clock and threads that go with them.

use std::net::IpAddr;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use ferroce::{Device, DeviceBuilder};

/// Two hosts, which outside a simulator are both this machine. The defaults are those of real time.
pub trait Rig: Send + Sync {
    /// Opens the device of host 0 or 1.
    fn open(&self, host: usize) -> Result<Device>;

    /// The address of an InfiniBand port's IPoIB interface, which no verb tells.
    fn ipoib_address(&self) -> Option<IpAddr> {
        None
    }

    /// The time that the devices live by, since some moment.
    fn now(&self) -> Duration {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        START.elapsed()
    }

    /// Lets that much of it pass.
    fn sleep(&self, time: Duration) {
        std::thread::sleep(time);
    }

    /// Runs two functions at once, until both have ended.
    fn together(&self, there: Box<dyn FnOnce() + Send + '_>, here: Box<dyn FnOnce() + '_>) {
        std::thread::scope(|scope| {
            let there = scope.spawn(there);
            here();
            there.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        });
    }
}

/// A device of this machine.
pub struct Local {
    /// Opens it. The soft device needs one UDP port for all opens.
    pub builder: DeviceBuilder,
    /// See [`Rig::ipoib_address`].
    pub ipoib_address: Option<IpAddr>,
}

impl Rig for Local {
    fn open(&self, _host: usize) -> Result<Device> {
        Ok(self.builder.open()?)
    }

    fn ipoib_address(&self) -> Option<IpAddr> {
        self.ipoib_address
    }
}

static RIG: Mutex<Option<Arc<dyn Rig>>> = Mutex::new(None);

pub(crate) fn install(rig: Arc<dyn Rig>) {
    *RIG.lock().unwrap_or_else(PoisonError::into_inner) = Some(rig);
}

pub(crate) fn current() -> Arc<dyn Rig> {
    RIG.lock().unwrap_or_else(PoisonError::into_inner).clone().expect("a case is running")
}

pub(crate) fn now() -> Duration {
    current().now()
}

pub(crate) fn sleep(time: Duration) {
    current().sleep(time);
}

/// Runs two parts of a case at once, such as a server's and a client's.
pub fn together<S: Send, C>(
    there: impl FnOnce() -> Result<S> + Send,
    here: impl FnOnce() -> Result<C>,
) -> Result<(S, C)> {
    let (mut theirs, mut ours) = (None, None);
    current().together(Box::new(|| theirs = Some(there())), Box::new(|| ours = Some(here())));
    let (theirs, ours) = theirs.zip(ours).expect("both parts have ended");
    Ok((theirs?, ours?))
}
