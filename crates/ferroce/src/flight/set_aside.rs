//! Completions that were taken out of a CQ for its poller, by a thread that drops or resets a QP.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use super::CqCore;
use crate::lock;
use crate::raw::{self, WorkCompletion};

pub(crate) struct SetAside {
    /// Whether the poller must fetch under the lock, so that nothing overtakes the completions that are set aside.
    is_in_use: AtomicBool,
    /// Whether the program has promised that no QP ends during a poll.
    single_threaded: bool,
    completions: Mutex<VecDeque<WorkCompletion>>,
}

impl SetAside {
    pub(crate) fn new(single_threaded: bool) -> Self {
        Self { is_in_use: false.into(), single_threaded, completions: Mutex::default() }
    }

    #[inline(always)]
    pub(crate) fn is_in_use(&self) -> bool {
        self.is_in_use.load(Ordering::Relaxed)
    }
}

impl CqCore {
    /// Prepares for [`set_aside_around`](Self::set_aside_around). The first call must come while the `Cq` is borrowed,
    /// since a poll in progress would not take the lock.
    pub(crate) fn expect_set_aside(&self) {
        self.set_aside.is_in_use.fetch_or(!self.set_aside.single_threaded, Ordering::Relaxed);
    }

    /// Empties the provider's CQ before `flush`, to make room, and again after it.
    pub(crate) fn set_aside_around(&self, flush: impl FnOnce()) {
        self.set_aside.is_in_use.store(true, Ordering::Relaxed);
        let mut completions = lock(&self.set_aside.completions);
        let mut empty = || {
            let mut batch = [WorkCompletion::default(); 16];
            // This ends, since no slot is freed while the poller waits. It meets a failure of the CQ by itself.
            // SAFETY: we keep the handle live.
            while let Ok(count @ 1..) = unsafe { self.device.as_raw().poll_cq(self.handle, &mut batch) } {
                completions.extend(&batch[..count]);
            }
        };
        empty();
        flush();
        empty();
    }

    /// As the provider's poll, but what was set aside comes first.
    pub(crate) fn poll_in_order(&self, into: &mut [WorkCompletion]) -> raw::Result<usize> {
        let mut older = lock(&self.set_aside.completions);
        let count = older.len().min(into.len());
        into.iter_mut().zip(older.drain(..count)).for_each(|(place, completion)| *place = completion);
        // SAFETY: we keep the handle live.
        if count > 0 { Ok(count) } else { unsafe { self.device.as_raw().poll_cq(self.handle, into) } }
    }
}
