//! Waiting in virtual time.

use std::task::Waker;
use std::time::Duration;

use crate::Result;

/// The scheduler of a device that lives in [virtual time](crate::Provider::virtual_time). It stands in for the
/// descriptors, threads and timers of the operating system, none of which would follow that clock.
pub trait Simulation: Send + Sync + 'static {
    /// Wakes `waker` once, when any channel of the device next has an event or after `timeout`, or earlier.
    ///
    /// That happens while every thread of the simulation waits. The waker may call the provider, whose polls then take
    /// no time, but must not wait.
    fn wake_on_event(&self, waker: &Waker, timeout: Option<Duration>);

    /// A waker that ends the calling thread's present or next [`park`](Self::park).
    fn unparker(&self) -> Result<Waker>;

    /// Lets time pass until the calling thread is unparked, or for `timeout`, or less long.
    fn park(&self, timeout: Option<Duration>) -> Result<()>;
}
