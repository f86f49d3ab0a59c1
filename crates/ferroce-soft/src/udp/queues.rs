//! Lets threads make their system calls side by side, and keeps each QP's packets in order.
//!
//! An outbox is filled under the device's lock. It is then *posted* to its queue, and whoever locks the queue next sends
//! it. Before one is posted, those that share a QP with it are sent, so the posted ones may leave in any order.

use std::sync::{Arc, Mutex};

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::outbox::Outbox;
use super::{BUFFER_SETS, own_buffer_set};
use crate::lock;
use crate::wire::Wire;

#[repr(align(128))]
struct Queue {
    wire: Arc<Wire>,
    /// `None` while the outbox is being filled.
    outbox: Mutex<Option<Box<Outbox>>>,
    /// Those of the outbox while it is posted, and else 0. It changes only under the lock above.
    flows: AtomicU64,
}

impl Queue {
    fn send_with(&self, send: impl FnOnce(&mut Outbox) -> bool) -> bool {
        let mut posted = lock(&self.outbox);
        let is_empty = posted.as_deref_mut().is_none_or(send);
        if is_empty {
            self.flows.store(0, Release);
        }
        is_empty
    }
}

/// Packets that a thread has to send once it has let go of the device's lock.
#[must_use]
pub(crate) struct Posted(Arc<Queue>);

impl Posted {
    /// False if some are left, which takes a [`flush`](crate::link::Tx::flush).
    #[inline]
    pub(crate) fn send(self) -> bool {
        self.0.send_with(|outbox| outbox.send(&self.0.wire.socket).is_ok())
    }
}

/// The device's lock protects this.
pub(super) struct Queues {
    queues: [Arc<Queue>; BUFFER_SETS],
    /// The outbox that is being filled, and its queue.
    current: Option<(usize, Box<Outbox>)>,
}

impl Queues {
    pub(super) fn new(wire: &Arc<Wire>) -> Self {
        let queue = |_| Queue { wire: wire.clone(), outbox: Mutex::new(Some(Outbox::new().into())), flows: 0.into() };
        Self { queues: std::array::from_fn(queue).map(Arc::new), current: None }
    }

    #[inline]
    pub(super) fn current(&self) -> Option<&Outbox> {
        self.current.as_ref().map(|(_, outbox)| &**outbox)
    }

    /// The outbox to fill: this processor's, unless that is posted.
    #[inline]
    pub(super) fn open(&mut self) -> &mut Outbox {
        let take = || {
            let own = own_buffer_set();
            let mut indexes = (own..own + BUFFER_SETS).map(|index| index % BUFFER_SETS);
            let index = indexes.find(|&index| self.queues[index].flows.load(Acquire) == 0);
            let index = index.expect("the last queue is never posted to");
            (index, lock(&self.queues[index].outbox).take().expect("one outbox is filled at a time"))
        };
        &mut self.current.get_or_insert_with(take).1
    }

    /// Has `send` empty the posted outboxes that have any of these flows, and tells whether it could.
    #[inline]
    fn send_posted(&self, flows: u64, mut send: impl FnMut(&mut Outbox) -> bool) -> bool {
        self.queues.iter().all(|queue| queue.flows.load(Acquire) & flows == 0 || queue.send_with(&mut send))
    }

    /// Has `send` empty every outbox, and tells whether it could.
    pub(super) fn flush(&mut self, mut send: impl FnMut(&mut Outbox) -> bool) -> bool {
        let is_empty = self.send_posted(!0, &mut send) && self.current.as_mut().is_none_or(|(_, outbox)| send(outbox));
        if let Some((index, outbox)) = self.current.take_if(|_| is_empty) {
            *lock(&self.queues[index].outbox) = Some(outbox);
        }
        is_empty
    }

    /// Visits the outboxes that are not being filled.
    pub(super) fn for_each_idle(&self, visit: impl Fn(&mut Outbox)) {
        self.queues.iter().for_each(|queue| lock(&queue.outbox).as_deref_mut().into_iter().for_each(&visit));
    }

    /// Posts the current outbox, unless `send` fails to empty those that must go before it.
    #[inline]
    pub(super) fn post(&mut self, send: impl FnMut(&mut Outbox) -> bool) -> Option<Posted> {
        let is_last = self.queues.iter().filter(|queue| queue.flows.load(Acquire) == 0).count() == 1;
        let flows = self.current()?.flows;
        let is_clear = flows != 0 && self.send_posted(if is_last { !0 } else { flows }, send);
        let (index, outbox) = self.current.take_if(|_| is_clear)?;
        let queue = &self.queues[index];
        let mut posted = lock(&queue.outbox);
        *posted = Some(outbox);
        queue.flows.store(flows, Release);
        Some(Posted(queue.clone()))
    }
}
