//! How time passes: by the waits of tasks, or by a thread that follows the wall clock.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use ferroce_device::events::EventQueue;
use ferroce_provider::Result;

use super::tasks::Interest;
use super::world::{DEADLOCK, World};
use crate::Error;
use crate::network::nanos;

/// What an aborted task unwinds with.
pub(super) struct Aborted;

struct Pacer {
    start: Instant,
    thread: Thread,
}

pub(super) struct Shared {
    world: Mutex<World>,
    pacer: Option<Pacer>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.nudge();
    }
}

impl Shared {
    pub(super) fn in_virtual_time(world: World) -> Arc<Self> {
        Arc::new(Self { world: Mutex::new(world), pacer: None })
    }

    pub(super) fn in_real_time(world: World) -> Result<Arc<Self>, Error> {
        let (sender, receiver) = std::sync::mpsc::channel();
        let follow = move || receiver.recv().map(|shared| follow_wall_clock(&shared));
        let thread = thread::Builder::new().name("ferroce-sim".into()).spawn(follow);
        let thread = thread.map_err(|error| Error(format!("cannot start the cluster's thread: {error}")))?;
        let pacer = Some(Pacer { start: Instant::now(), thread: thread.thread().clone() });
        let shared = Arc::new(Self { world: Mutex::new(world), pacer });
        _ = sender.send(Arc::downgrade(&shared));
        Ok(shared)
    }

    pub(super) fn is_virtual(&self) -> bool {
        self.pacer.is_none()
    }

    /// The world as it is now.
    pub(super) fn enter(&self) -> MutexGuard<'_, World> {
        let mut world = self.world.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(pacer) = &self.pacer {
            let now = nanos(pacer.start.elapsed());
            while matches!(world.step(now), Ok(true)) {}
        }
        world
    }

    pub(super) fn now(&self) -> Duration {
        Duration::from_nanos(self.enter().network.now())
    }

    /// When the fabric, a task or a waker next has something to do.
    #[cfg(feature = "tokio")]
    pub(super) fn next_event(&self) -> Option<Duration> {
        let world = self.enter();
        let now = world.network.now();
        let next = if world.tasks.ready.is_empty() && world.watchers.due.is_empty() && world.check().is_ok() {
            let fabric = now.saturating_add(nanos(world.network.time_to_next_event()));
            fabric.min(world.tasks.next_deadline()).min(world.watchers.next_deadline())
        } else {
            now
        };
        (next != u64::MAX).then(|| Duration::from_nanos(next.max(now)))
    }

    pub(super) fn unparker(self: &Arc<Self>) -> Result<Waker> {
        Ok(Arc::new(Unparker { shared: Arc::downgrade(self), task: self.enter().tasks.current()? }).into())
    }

    /// Has the calling task wait for its [`unparker`](Self::unparker).
    pub(super) fn park(&self, timeout: Option<Duration>) -> Result<()> {
        let task = self.enter().tasks.current()?;
        if !self.enter().tasks.tasks[task].unparked {
            self.suspend(timeout, Interest::Unpark(task))?;
        }
        self.enter().tasks.tasks[task].unparked = false;
        Ok(())
    }

    /// Tells the pacer that something may be due sooner.
    pub(super) fn nudge(&self) {
        self.pacer.iter().for_each(|pacer| pacer.thread.unpark());
    }

    /// Waits for an event of `host`'s that may go to `queue`, or less long.
    pub(super) fn wait_for<T: Send + 'static>(
        &self,
        queue: &Arc<EventQueue<T>>,
        host: usize,
        timeout: Option<Duration>,
    ) -> Result<()> {
        self.enter().watch(queue);
        match timeout {
            Some(Duration::ZERO) => self.spin(host),
            _ if self.is_virtual() => self.suspend(timeout, Interest::Events(host)),
            _ => self.enter().check(),
        }?;
        queue.wait(timeout);
        Ok(())
    }

    /// Passes the time of a poll that found nothing.
    pub(super) fn spin(&self, host: usize) -> Result<()> {
        let mut world = self.enter();
        if !self.is_virtual() || world.watchers.are_running {
            return world.check();
        }
        let (task, now) = (world.tasks.current()?, world.network.now());
        match world.tasks.poll_time(task, now) {
            0 => Ok(()),
            time => wait(self, world, task, now + time, Interest::Activity(host)),
        }
    }

    /// Has the calling task wait, in virtual time.
    pub(super) fn suspend(&self, timeout: Option<Duration>, interest: Interest) -> Result<()> {
        let mut world = self.enter();
        let (task, now) = (world.tasks.current()?, world.network.now());
        world.tasks.stop_spinning(timeout != Some(Duration::ZERO));
        wait(self, world, task, timeout.map_or(u64::MAX, |timeout| now.saturating_add(nanos(timeout))), interest)
    }
}

fn follow_wall_clock(shared: &Weak<Shared>) {
    while let Some(shared) = shared.upgrade() {
        let world = shared.enter();
        let Ok(idle) = world.check().map(|()| world.network.time_to_next_event()) else { return };
        drop(world);
        drop(shared);
        thread::park_timeout(idle);
    }
}

/// Gives up the turn until the time or the interest brings it back. An aborted task unwinds from here.
fn wait<'a>(
    shared: &'a Shared,
    mut world: MutexGuard<'a, World>,
    task: usize,
    until: u64,
    interest: Interest,
) -> Result<()> {
    let must_unwind = |world: &World| world.tasks.tasks[task].aborted && !thread::panicking();
    if !must_unwind(&world) {
        world = yield_turn(shared, world, task, until, interest);
    }
    let failure = world.tasks.tasks[task].failure.take();
    if must_unwind(&world) {
        drop(world);
        resume_unwind(Box::new(Aborted));
    }
    failure.map_or(Ok(()), Err)
}

pub(super) fn yield_turn<'a>(
    shared: &'a Shared,
    mut world: MutexGuard<'a, World>,
    task: usize,
    until: u64,
    interest: Interest,
) -> MutexGuard<'a, World> {
    world.tasks.park(task, until, interest);
    await_turn(pass_turn(shared, world), task)
}

pub(super) fn await_turn(world: MutexGuard<'_, World>, task: usize) -> MutexGuard<'_, World> {
    let turn = world.tasks.tasks[task].turn.clone();
    turn.wait_while(world, |world| world.tasks.running != task).unwrap_or_else(PoisonError::into_inner)
}

/// Runs the fabric and the wakers until a task is ready, and gives that one the turn.
pub(super) fn pass_turn<'a>(shared: &'a Shared, mut world: MutexGuard<'a, World>) -> MutexGuard<'a, World> {
    let next = loop {
        if !world.watchers.due.is_empty() {
            world = run_wakers(shared, world);
            continue;
        }
        if let Some(next) = world.tasks.ready.pop_front() {
            break next;
        }
        let deadline = world.tasks.next_deadline().min(world.watchers.next_deadline());
        match world.step(deadline) {
            Ok(true) => {}
            Ok(false) if world.network.now() >= deadline => {
                world.watchers.fire_due(deadline);
                world.tasks.wake_due(deadline);
            }
            Ok(false) => world.tasks.fail_all(&DEADLOCK.because(NOTHING_LEFT)),
            Err(failure) => world.tasks.fail_all(&failure),
        }
    };
    if std::mem::replace(&mut world.tasks.running, next) != next {
        world.tasks.tasks[next].turn.notify_one();
    }
    world
}

const NOTHING_LEFT: &str = "this wait would never end: every task of the cluster waits, and no packet or timer is left";

/// Wakers may use the devices, so they run without the lock. No task does meanwhile, as none has been given the turn.
fn run_wakers<'a>(shared: &'a Shared, mut world: MutexGuard<'a, World>) -> MutexGuard<'a, World> {
    let due = std::mem::take(&mut world.watchers.due);
    world.watchers.are_running = true;
    drop(world);
    let outcome = catch_unwind(AssertUnwindSafe(|| due.into_iter().for_each(Waker::wake)));
    let mut world = shared.enter();
    world.watchers.are_running = false;
    if let Err(panic) = outcome {
        _ = world.guard::<()>(|_| resume_unwind(panic));
    }
    world.tasks.wake(Interest::Wakers);
    world
}

struct Unparker {
    shared: Weak<Shared>,
    task: usize,
}

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        if let Some(shared) = self.shared.upgrade() {
            let tasks = &mut shared.enter().tasks;
            tasks.tasks[self.task].unparked = true;
            tasks.wake(Interest::Unpark(self.task));
        }
    }
}
