//! Time, which the caller supplies: a clock's on real sockets, and virtual in the simulator.

use std::ops::{Add, Sub};
use std::time::Duration;

/// A moment, in nanoseconds since an origin of the caller's choice.
///
/// ```
/// use std::time::Duration;
/// use ferroce_transport::Time;
///
/// let sent = Time(1_000);
/// let deadline = sent + Duration::from_micros(50);
/// assert_eq!(deadline - sent, Duration::from_micros(50));
/// assert_eq!(sent - deadline, Duration::ZERO);
/// assert!(deadline < Time::NEVER);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(pub u64);

impl Time {
    /// A deadline that never comes.
    ///
    /// ```
    /// use std::time::Duration;
    /// use ferroce_transport::Time;
    ///
    /// assert_eq!(Time(1) + Duration::MAX, Time::NEVER);
    /// ```
    pub const NEVER: Self = Self(u64::MAX);
}

impl Add<Duration> for Time {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)))
    }
}

impl Sub for Time {
    type Output = Duration;

    /// The time since `earlier`, or zero if that is in fact later.
    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}
