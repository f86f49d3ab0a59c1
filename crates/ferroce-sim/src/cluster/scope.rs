//! Tasks: threads that run one at a time, so that each host can have a program that blocks.

use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use super::Cluster;
use super::clock::{Aborted, Shared, await_turn, pass_turn, yield_turn};
use super::tasks::Interest;

type Panic = Box<dyn Any + Send>;

/// Starts tasks that may borrow from outside a [`Cluster::scope`].
///
/// ```
/// use std::time::Duration;
/// use ferroce_sim::{Cluster, LinkSpec, NicSpec, SwitchSpec, Topology};
///
/// let star = Topology::star(2, LinkSpec::new(100_000_000_000, Duration::from_micros(1)))?;
/// let cluster = Cluster::new(&star, &SwitchSpec::default(), &NicSpec::default(), 1)?;
/// cluster.scope(|scope| {
///     let short = scope.spawn(|| cluster.sleep(Duration::from_secs(2)));
///     let long = scope.spawn(|| cluster.sleep(Duration::from_secs(3600)));
///     short.join().map(|()| long.abort())
/// })?;
/// assert_eq!(cluster.now(), Duration::from_secs(2));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Scope<'scope, 'env> {
    threads: &'scope thread::Scope<'scope, 'env>,
    shared: &'scope Shared,
    owner: usize,
    tasks: RefCell<Vec<usize>>,
    panics: Sender<Panic>,
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
    }
}

/// A running task. Dropping this lets it run on.
pub struct Task<'scope, T> {
    shared: &'scope Shared,
    id: usize,
    result: Receiver<T>,
}

impl<T> fmt::Debug for Task<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Task").finish_non_exhaustive()
    }
}

impl Cluster {
    /// As [`std::thread::scope`], but its tasks and the caller run one at a time, each until it waits.
    ///
    /// A task must wait only on this cluster and its devices. One that blocks on a channel or a lock that another
    /// task holds keeps the turn, and hangs. If a task or `body` panics, the others unwind and the panic goes on.
    ///
    /// # Panics
    /// If the caller neither made the cluster nor is one of its tasks.
    pub fn scope<'env, T>(&'env self, body: impl for<'scope> FnOnce(&Scope<'scope, 'env>) -> T) -> T {
        let (shared, (panics, caught)) = (&*self.shared, channel());
        let owner = shared.enter().tasks.current();
        let owner = owner.unwrap_or_else(|error| panic!("{}", error.reason()));
        let outcome = thread::scope(|threads| {
            let scope = Scope { threads, shared, owner, tasks: RefCell::default(), panics };
            let outcome = catch_unwind(AssertUnwindSafe(|| body(&scope)));
            let tasks = scope.tasks.into_inner();
            if outcome.is_err() {
                tasks.iter().for_each(|&task| shared.enter().tasks.abort(task));
            }
            tasks.iter().for_each(|&task| await_end(shared, task));
            outcome
        });
        if let Ok(panic) = caught.try_recv() {
            shared.enter().tasks.tasks[owner].aborted = false;
            resume_unwind(panic);
        }
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Adds a task, which first runs when the caller waits.
    pub fn spawn<T: Send + 'scope>(&self, work: impl FnOnce() -> T + Send + 'scope) -> Task<'scope, T> {
        let (shared, owner, panics, (sender, result)) = (self.shared, self.owner, self.panics.clone(), channel());
        // The lock keeps the thread back until it has its place.
        let mut world = shared.enter();
        let id = world.tasks.tasks.len();
        let thread = self.threads.spawn(move || {
            drop(await_turn(shared.enter(), id));
            // A result that nobody wants is dropped here too, while the task has the turn.
            let outcome = catch_unwind(AssertUnwindSafe(move || drop(sender.send(work()))));
            let mut world = shared.enter();
            if let Some(panic) = outcome.err().filter(|panic| !panic.is::<Aborted>()) {
                _ = panics.send(panic);
                world.tasks.abort(owner);
            }
            world.tasks.tasks[id].ended = true;
            world.tasks.wake(Interest::End(id));
            drop(pass_turn(shared, world));
        });
        world.tasks.add(owner);
        world.tasks.tasks[id].thread = Some(thread.thread().id());
        self.tasks.borrow_mut().push(id);
        Task { shared, id, result }
    }
}

impl<T> Task<'_, T> {
    /// Waits for the task to end, and returns its result.
    pub fn join(self) -> T {
        await_end(self.shared, self.id);
        // It has none only if the whole scope is unwinding.
        self.result.try_recv().unwrap_or_else(|_| resume_unwind(Box::new(Aborted)))
    }

    /// Has the task unwind from its present or next wait, as a process that is killed, and waits for that.
    /// What it owns is dropped, so its peers are told, unless a partition comes first.
    pub fn abort(self) {
        self.shared.enter().tasks.abort(self.id);
        await_end(self.shared, self.id);
    }

    /// Whether the task has ended.
    pub fn is_finished(&self) -> bool {
        self.shared.enter().tasks.tasks[self.id].ended
    }
}

fn await_end(shared: &Shared, id: usize) {
    let mut world = shared.enter();
    let caller = world.tasks.current().unwrap_or_else(|error| panic!("{}", error.reason()));
    while !world.tasks.tasks[id].ended {
        world = yield_turn(shared, world, caller, u64::MAX, Interest::End(id));
    }
}
