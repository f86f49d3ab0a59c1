//! What a program has under way on a device. The library counts these itself, so they exist on every device.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, Weak};
use std::time::Duration;

use crate::lock;

/// One signaled request in this many is timed. A prime does not fall into step with a program's batches.
pub(crate) const SAMPLE_PERIOD: u8 = 61;

/// Bucket `n` counts the times of `n` bits in nanoseconds, and the last one all from nine minutes up.
const BUCKETS: usize = 41;

/// The counters of [`Device::usage`](crate::Device::usage).
///
/// ```
/// use std::time::Duration;
/// use ferroce::{Access, Device, QpOptions};
///
/// let device = Device::builder().device("soft").free_port().open()?;
/// let (pd, mut cq) = (device.alloc_pd()?, device.create_cq(16)?);
/// let mut qp = pd.rc_qp(&cq, &QpOptions::new())?;
/// qp.connect(&qp.endpoint())?;
/// let target = pd.expose(4096, Access::REMOTE_WRITE)?;
/// qp.write(pd.alloc(4096)?, target.remote(), 1)?;
/// assert_eq!((device.usage().requests_in_flight, device.usage().registered_bytes), (1, 8192));
///
/// cq.wait(Duration::from_secs(60))?.result()?;
/// println!("99% take under {:?}", device.usage().latency.quantile(0.99));
/// # Ok::<(), ferroce::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Usage {
    /// Send requests that have been posted, and not yet been seen to complete.
    pub requests_in_flight: u64,
    /// The same for receives, those of shared queues included.
    pub receives_posted: u64,
    /// The lengths of all memory regions, added up.
    pub registered_bytes: u64,
    /// How long the send requests of all connected QPs have taken, dropped ones included.
    pub latency: Latency,
}

/// The times from a request's post to the poll that found it complete, for one in 61 signaled requests that succeed.
#[derive(Clone)]
pub struct Latency {
    buckets: [u64; BUCKETS],
    total: u64,
    max: u64,
}

crate::debug_as!(Latency, |latency| { samples: latency.samples(), mean: latency.mean(), max: latency.max() });

impl Latency {
    /// How many requests were timed.
    pub fn samples(&self) -> u64 {
        self.buckets.iter().sum()
    }

    /// Their mean, or zero if there are none.
    pub fn mean(&self) -> Duration {
        Duration::from_nanos(self.total.checked_div(self.samples()).unwrap_or(0))
    }

    /// The longest.
    pub fn max(&self) -> Duration {
        Duration::from_nanos(self.max)
    }

    /// A time within which this `share` of them completed, such as 0.99. It is at most twice the least such time.
    pub fn quantile(&self, share: f64) -> Duration {
        let (wanted, mut seen) = ((self.samples() as f64 * share).ceil() as u64, 0);
        let reaches = |&count: &u64| {
            seen += count;
            seen >= wanted.max(1)
        };
        let bits = self.buckets[..BUCKETS - 1].iter().position(reaches);
        Duration::from_nanos(bits.map_or(self.max, |bits| self.max.min((1 << bits) - 1)))
    }
}

/// Collects a [`Latency`] from any thread.
pub(crate) struct Histogram {
    buckets: [AtomicU64; BUCKETS],
    total: AtomicU64,
    max: AtomicU64,
}

impl Default for Histogram {
    fn default() -> Self {
        Self { buckets: [const { AtomicU64::new(0) }; BUCKETS], total: 0.into(), max: 0.into() }
    }
}

impl Histogram {
    pub(crate) fn record(&self, nanoseconds: u64) {
        let bits = (u64::BITS - nanoseconds.leading_zeros()) as usize;
        self.buckets[bits.min(BUCKETS - 1)].fetch_add(1, Relaxed);
        self.total.fetch_add(nanoseconds, Relaxed);
        self.max.fetch_max(nanoseconds, Relaxed);
    }

    pub(crate) fn snapshot(&self) -> Latency {
        let buckets = self.buckets.each_ref().map(|count| count.load(Relaxed));
        Latency { buckets, total: self.total.load(Relaxed), max: self.max.load(Relaxed) }
    }
}

/// A queue that can tell how many requests it holds. Asking it when they are wanted keeps counting off the data path.
pub(crate) trait Gauge: Send + Sync + std::panic::RefUnwindSafe {
    fn level(&self) -> u64;
}

#[derive(Default)]
pub(crate) struct Gauges(Mutex<Vec<Weak<dyn Gauge>>>);

impl Gauges {
    pub(crate) fn add(&self, gauge: Weak<dyn Gauge>) {
        let mut gauges = lock(&self.0);
        if gauges.len() == gauges.capacity() {
            gauges.retain(|gauge| gauge.strong_count() > 0);
        }
        gauges.push(gauge);
    }

    fn sum(&self) -> u64 {
        // A queue whose last holder we become frees its memory, which must not happen under the lock.
        let gauges: Vec<_> = lock(&self.0).iter().filter_map(Weak::upgrade).collect();
        gauges.iter().map(|gauge| gauge.level()).sum()
    }
}

/// Where a device's [`Usage`] comes from.
#[derive(Default)]
pub(crate) struct Meters {
    pub(crate) sends: Gauges,
    pub(crate) receives: Gauges,
    registered_bytes: AtomicU64,
    pub(crate) latency: Histogram,
}

impl Meters {
    /// Notes that a region's registered length has changed. One that is not registered has the length 0.
    pub(crate) fn resize_region(&self, from: usize, to: usize) {
        self.registered_bytes.fetch_add((to as u64).wrapping_sub(from as u64), Relaxed);
    }

    pub(crate) fn read(&self) -> Usage {
        Usage {
            requests_in_flight: self.sends.sum(),
            receives_posted: self.receives.sum(),
            registered_bytes: self.registered_bytes.load(Relaxed),
            latency: self.latency.snapshot(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantile_is_at_most_twice_the_true_one_and_never_above_the_longest() {
        let histogram = Histogram::default();
        assert_eq!((histogram.snapshot().mean(), histogram.snapshot().quantile(0.5)), Default::default());
        (1..=1000).for_each(|nanoseconds| histogram.record(nanoseconds));
        let latency = histogram.snapshot();
        assert_eq!((latency.samples(), latency.mean().as_nanos()), (1000, 500));
        assert_eq!([0.0, 0.1, 0.5, 0.99].map(|share| latency.quantile(share).as_nanos()), [1, 127, 511, 1000]);
    }
}
