//! A tokio runtime whose clock is the cluster's.
//!
//! The runtime's clock is paused. Whenever it has no task to run, a task of ours lets the fabric run until something is
//! woken or until the next tick of tokio's timers, and moves tokio's clock as far. Through a long silence tokio leads
//! instead: it jumps to its next timer, and the fabric follows.

use std::cmp::Ordering;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;

use ferroce_provider::{Error, Result};
use tokio::time::{Instant, advance, sleep};

use super::Cluster;
use super::clock::Shared;
use super::tasks::Interest;
use super::world::DEADLOCK;

/// The resolution of tokio's timers, which count from the runtime's start.
const TICK: Duration = Duration::from_millis(1);

/// So long a silence is taken for a deadlock, since tokio does not tell whether it has a timer.
const FOR_EVER: Duration = Duration::from_secs(30 * 24 * 3600);

impl Cluster {
    /// Runs a future, and the tasks that it spawns, on a tokio runtime that lives by the cluster's time.
    ///
    /// `tokio::time` and every `_async` method of the cluster's devices work in it, and one seed gives one run. For
    /// that the program must have no randomness of its own: `tokio::select!` needs `biased;`, and the order of a
    /// `HashMap` or of a `watch` channel's receivers must not matter. The runtime has no I/O driver. Its tasks are
    /// dropped when `future` is done.
    ///
    /// Fails with `EDEADLK` if the fabric deadlocks, or if 30 days pass in which it has nothing to do.
    ///
    /// ```
    /// use std::time::Duration;
    /// use ferroce::ConnectionOptions;
    /// use ferroce_sim::{Cluster, LinkSpec, NicSpec, SwitchSpec, Topology};
    ///
    /// let link = LinkSpec::new(100_000_000_000, Duration::from_micros(1)).loss(0.01);
    /// let cluster = Cluster::new(&Topology::star(2, link)?, &SwitchSpec::default(), &NicSpec::default(), 7)?;
    /// let on = |host| ferroce::Result::<_>::Ok(ConnectionOptions::new().pd(&cluster.device(host)?.alloc_pd()?));
    /// let mut listener = on(1)?.listen("0.0.0.0:7471")?;
    ///
    /// let message = cluster.block_on(async {
    ///     tokio::spawn(async move {
    ///         let connection = listener.accept_async().await?;
    ///         tokio::time::sleep(Duration::from_secs(3600)).await;
    ///         connection.send_async(b"late").await
    ///     });
    ///     on(0)?.connect_async((cluster.address(1), 7471)).await?.recv_async().await
    /// })??;
    /// assert_eq!((message.unwrap().data(), cluster.now().as_secs()), (&b"late"[..], 3600));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn block_on<F: Future>(&self, future: F) -> ferroce::Result<F::Output> {
        self.shared.enter().tasks.current()?;
        let clocks =
            Arc::new(Clocks { shared: Arc::downgrade(&self.shared), start: OnceLock::new(), keeper: Mutex::default() });
        let (parking, unparking) = (Arc::clone(&clocks), Arc::clone(&clocks));
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .on_thread_park(move || parking.note_idle())
            .on_thread_unpark(move || unparking.follow_tokio())
            .build()
            .map_err(|error| Error::os("cannot start a runtime", &error))?;
        let outcome = runtime.block_on(async {
            clocks.start.get_or_init(|| (Instant::now(), self.now()));
            let (mut keeper, mut future) = (tokio::spawn(keep_time(Arc::clone(&clocks))), pin!(future));
            poll_fn(|context| match pin!(&mut keeper).poll(context) {
                Poll::Ready(Ok(failure)) => Poll::Ready(failure.map(|never| match never {})),
                Poll::Ready(Err(panic)) => std::panic::resume_unwind(panic.into_panic()),
                Poll::Pending => future.as_mut().poll(context).map(Ok),
            })
            .await
        });
        // The waker would keep the runtime's hooks, and they it.
        clocks.keeper().waker = None;
        Ok(outcome?)
    }
}

struct Clocks {
    shared: Weak<Shared>,
    /// The same moment, by tokio's clock and by the cluster's.
    start: OnceLock<(Instant, Duration)>,
    keeper: Mutex<Keeper>,
}

/// What the task that keeps the time waits for.
#[derive(Default)]
struct Keeper {
    waker: Option<Waker>,
    runtime_is_idle: bool,
    /// While tokio leads: the time of the cluster's next event, if it had one.
    silent_until: Option<Option<Duration>>,
}

impl Clocks {
    fn keeper(&self) -> std::sync::MutexGuard<'_, Keeper> {
        self.keeper.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn shared(&self) -> Arc<Shared> {
        self.shared.upgrade().expect("the cluster outlives its runtime")
    }

    /// The time since the start, by tokio's clock and by the cluster's.
    fn elapsed(&self) -> (Duration, Duration) {
        let (tokio, cluster) = self.start.get().expect("it is set before the runtime first parks");
        (tokio.elapsed(), self.shared().now() - *cluster)
    }

    /// The runtime is about to park, and would then jump to its next timer. That is allowed only in a silence.
    fn note_idle(&self) {
        let ((tokio, cluster), next) = (self.elapsed(), self.shared().next_event());
        let mut keeper = self.keeper();
        if keeper.silent_until != Some(next) || tokio != cluster {
            keeper.runtime_is_idle = true;
            keeper.waker.take().into_iter().for_each(Waker::wake);
        }
    }

    fn follow_tokio(&self) {
        let (tokio, cluster) = self.elapsed();
        if tokio > cluster {
            // A failure is for good, so the keeper meets it too.
            _ = self.shared().suspend(Some(tokio - cluster), Interest::Nothing);
        }
    }

    fn poll_idle(&self, waker: &Waker) -> Poll<()> {
        let mut keeper = self.keeper();
        if std::mem::take(&mut keeper.runtime_is_idle) {
            return Poll::Ready(());
        }
        keeper.waker = Some(waker.clone());
        Poll::Pending
    }
}

async fn keep_time(clocks: Arc<Clocks>) -> Result<std::convert::Infallible> {
    let shared = clocks.shared();
    loop {
        poll_fn(|context| clocks.poll_idle(context.waker())).await;
        let ((tokio, cluster), next) = (clocks.elapsed(), shared.next_event());
        let into_tick = Duration::from_nanos((cluster.as_nanos() % TICK.as_nanos()) as u64);
        let silence = next.map_or(FOR_EVER, |next| (next - shared.now()).min(FOR_EVER));
        // tokio jumps by whole ticks, so from within one it could jump past the event.
        if tokio == cluster && into_tick.is_zero() && silence >= 2 * TICK {
            clocks.keeper().silent_until = Some(next);
            let mut end = pin!(sleep(Duration::from_millis(silence.as_millis() as u64)));
            let lasted = poll_fn(|context| match end.as_mut().poll(context) {
                Poll::Ready(()) => Poll::Ready(true),
                Poll::Pending => clocks.poll_idle(context.waker()).map(|()| false),
            });
            let lasted = lasted.await;
            clocks.keeper().silent_until = None;
            if lasted && next.is_none() && shared.next_event().is_none() {
                return Err(DEADLOCK.because("this future would never end: no packet has been sent for 30 days"));
            }
            continue;
        }
        match tokio.cmp(&cluster) {
            Ordering::Equal => shared.suspend(Some(TICK - into_tick), Interest::Wakers)?,
            // The fabric could not follow, or the program has advanced tokio's clock.
            Ordering::Greater => shared.suspend(Some(tokio - cluster), Interest::Nothing)?,
            // A blocking call has passed time, and timers may be due.
            Ordering::Less => {}
        }
        let (tokio, cluster) = clocks.elapsed();
        advance(cluster.saturating_sub(tokio)).await;
    }
}
