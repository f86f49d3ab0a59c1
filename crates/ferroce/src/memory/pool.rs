//! Many buffers from one registration.

use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use super::region::Region;
use crate::error::constant_error;
use crate::sync::{ArrayQueue, AtomicUsize};
use crate::waiting::{Deadline, Mode, Ticket, Waiters, block_on};
use crate::{Buf, Error, Pd, Result, lock};

/// Keeps buffers that different threads fill out of each other's cache lines.
const ALIGNMENT: usize = 64;

/// Equal buffers in one region. A buffer returns when it is dropped, with all parts split off it.
///
/// Taking and returning neither allocate nor register. Clones are the same pool, and buffers may outlive them all.
///
/// ```
/// let pd = ferroce::Device::builder().device("soft").free_port().open()?.alloc_pd()?;
/// let pool = pd.pool(1, 4096)?;
/// let only = pool.get().expect("a free buffer");
/// assert!(pool.get().is_none());
///
/// std::thread::spawn(move || drop(only));
/// assert_eq!(pool.wait(None)?.len(), 4096);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Pool {
    region: Arc<Region>,
    len: usize,
}

crate::debug_as!(Pool, |pool| { buffer_len: pool.len, available: pool.available() });

/// Which parts of a pool's region are in use.
pub(super) struct Chunks {
    stride: usize,
    /// How many `Buf`s lie in each chunk.
    users: Box<[AtomicUsize]>,
    free: ArrayQueue<usize>,
    waiters: Mutex<Waiters>,
    /// How many of those there are, so that a release need not lock.
    waiting: std::sync::atomic::AtomicUsize,
}

impl Chunks {
    pub(super) fn index(&self, offset: usize) -> usize {
        offset / self.stride
    }

    pub(super) fn share(&self, offset: usize) {
        self.users[self.index(offset)].fetch_add(1, Ordering::Relaxed);
    }

    pub(super) fn release(&self, offset: usize) {
        let index = self.index(offset);
        if self.users[index].fetch_sub(1, Ordering::AcqRel) == 1 {
            self.free.push(index).expect("the queue has room for every chunk");
            // With the fence in `Waiter::poll`: either that finds the chunk, or this finds the waiter.
            fence(Ordering::SeqCst);
            if self.waiting.load(Ordering::Relaxed) > 0 {
                self.wake_one();
            }
        }
    }

    #[cold]
    fn wake_one(&self) {
        self.with_waiters(Waiters::pop).into_iter().for_each(|(_, waker)| waker.wake());
    }

    fn with_waiters<T>(&self, call: impl FnOnce(&mut Waiters) -> T) -> T {
        let mut waiters = lock(&self.waiters);
        let outcome = call(&mut waiters);
        self.waiting.store(waiters.len(), Ordering::Relaxed);
        outcome
    }
}

/// A call that waits for a buffer.
struct Waiter<'a> {
    pool: &'a Pool,
    ticket: Ticket,
}

impl Waiter<'_> {
    fn poll(&mut self, context: &Context<'_>) -> Poll<Buf> {
        let buf = self.pool.get().or_else(|| {
            self.pool.chunks().with_waiters(|waiters| waiters.join(&mut self.ticket, context.waker()));
            fence(Ordering::SeqCst);
            self.pool.get()
        });
        buf.map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let chunks = self.pool.chunks();
        // It may have been woken for a buffer that it did not take.
        if self.ticket.is_issued()
            && chunks.with_waiters(|all| all.remove(self.ticket)).is_none()
            && self.pool.available() > 0
        {
            chunks.wake_one();
        }
    }
}

impl Pool {
    pub(super) fn new(count: usize, len: usize, allocate: impl FnOnce(usize) -> Result<Region>) -> Result<Self> {
        let total = len.checked_next_multiple_of(ALIGNMENT).and_then(|stride| stride.checked_mul(count));
        let Some(total @ 1..) = total else {
            return Err(Error::invalid(format!("a pool cannot have {count} buffers of {len} bytes")));
        };
        let mut region = allocate(total)?;
        let free = ArrayQueue::new(count);
        (0..count).for_each(|index| free.push(index).expect("the queue has room for every chunk"));
        let users = (0..count).map(|_| AtomicUsize::new(0)).collect();
        region.chunks =
            Some(Chunks { stride: total / count, users, free, waiters: Mutex::default(), waiting: 0.into() });
        Ok(Self { region: Arc::new(region), len })
    }

    fn chunks(&self) -> &Chunks {
        self.region.chunks.as_ref().expect("a pool's region has chunks")
    }

    /// A buffer at its full length, or `None` if all are in use. It holds whatever its last user left.
    #[inline]
    pub fn get(&self) -> Option<Buf> {
        let chunks = self.chunks();
        let index = chunks.free.pop()?;
        chunks.users[index].store(1, Ordering::Relaxed);
        // SAFETY: the chunk was free, so no `Buf` lies in it.
        Some(unsafe { Buf::part(Arc::clone(&self.region), index * chunks.stride, self.len) })
    }

    /// As [`get`](Self::get), but waits for a buffer to return. Fails with `ETIMEDOUT`; `None` waits for ever.
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Buf> {
        block_on(self.wait_in(Mode::Blocking, timeout.into()))
    }

    /// As [`wait`](Self::wait). Waiters are woken oldest first, and dropping the future loses nothing.
    #[cfg(feature = "tokio")]
    pub async fn wait_async(&self) -> Buf {
        self.wait_in(Mode::Tokio, None).await.expect("only a timeout or a blocking wait can fail")
    }

    async fn wait_in(&self, mode: Mode, timeout: Option<Duration>) -> Result<Buf> {
        let (provider, mut waiter) =
            (self.region.pd.device().as_raw(), Waiter { pool: self, ticket: Ticket::default() });
        let buf = mode.wait(&**provider, &Deadline::after(provider, timeout), |context| waiter.poll(context)).await?;
        buf.ok_or_else(|| constant_error!(ETIMEDOUT, "no buffer returned to the pool in time"))
    }

    /// As [`Buf::register_in`], for all its buffers.
    pub fn register_in(&self, pd: &Pd) -> Result<()> {
        self.region.mr_in(pd, true).map(drop)
    }

    /// How many buffers are free now.
    pub fn available(&self) -> usize {
        self.chunks().free.len()
    }

    /// The capacity of each buffer.
    pub fn buffer_len(&self) -> usize {
        self.len
    }
}
