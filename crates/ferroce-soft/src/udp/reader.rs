//! Reads the socket and checks ICRCs, which needs nothing of the device, and so not its lock.
//!
//! One thread reads at a time, into the inbox of its processor. The inboxes then wait in that order for whoever has the
//! device's lock, while the next thread reads.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use arrayvec::ArrayVec;

use super::pseudo_header::PseudoHeaderCache;
use super::sys::{Inbox, Incoming};
use super::{BUFFER_SETS, own_buffer_set};
use crate::lock;
use crate::wire::Wire;

/// Its locks are taken in the order of their fields.
pub(crate) struct Reader {
    wire: Arc<Wire>,
    inboxes: [CheckedInbox; BUFFER_SETS],
    socket_turn: Mutex<()>,
    /// The inboxes that have datagrams, oldest first.
    order: Mutex<ArrayVec<usize, BUFFER_SETS>>,
}

#[repr(align(128))]
struct CheckedInbox(Mutex<Contents>);

struct Contents {
    inbox: Inbox,
    pseudo_headers: PseudoHeaderCache,
    /// How many datagrams wait, and a bit for each whose packets all have a right ICRC.
    waiting: usize,
    checked: u32,
}

/// An inbox whose datagrams have to be [taken](Reader::take).
#[derive(Clone, Copy)]
pub(crate) struct Filled(usize);

impl Reader {
    pub(super) fn new(wire: Arc<Wire>) -> Self {
        let empty = || Contents { inbox: Inbox::new(), pseudo_headers: Default::default(), waiting: 0, checked: 0 };
        let inboxes = std::array::from_fn(|_| CheckedInbox(Mutex::new(empty())));
        Self { wire, inboxes, socket_turn: Mutex::new(()), order: Mutex::default() }
    }

    /// Reads the socket once, unless another thread is at it.
    #[inline]
    pub(crate) fn read_ahead(&self) -> Option<Filled> {
        let index = own_buffer_set();
        let mut contents = self.inboxes[index].0.try_lock().ok()?;
        self.fill(index, &mut contents, self.socket_turn.try_lock().ok()?)
    }

    /// Reads the socket once, shows `take` that and all that waits, and returns how many datagrams there were.
    #[inline]
    pub(super) fn read(&self, take: impl FnMut(&Incoming<'_>, bool)) -> usize {
        let index = own_buffer_set();
        let mut contents = lock(&self.inboxes[index].0);
        self.fill(index, &mut contents, lock(&self.socket_turn));
        drop(contents);
        let last = lock(&self.order).last().copied();
        last.map_or(0, |last| self.take(Filled(last), take))
    }

    #[inline]
    fn fill<T>(&self, index: usize, contents: &mut Contents, socket_turn: T) -> Option<Filled> {
        let Contents { inbox, pseudo_headers, waiting, checked } = contents;
        // If some wait already, the thread that read them has lost this processor.
        if *waiting == 0 {
            *waiting = Some(inbox.fill(&self.wire.socket)).filter(|&count| count > 0)?;
            lock(&self.order).push(index);
            drop(socket_turn);
            for (place, Incoming { route, bytes, segment }) in inbox.datagrams().enumerate() {
                let from = SocketAddr::new(route.source, route.source_port);
                let pseudo_header = pseudo_headers.get(from, (route.destination, self.wire.udp_ports.own()).into());
                let is_right = |(likely_id, packet)| {
                    pseudo_header
                        .verify_expecting(likely_id, packet)
                        .is_some_and(|id| is_possible(id, from, &self.wire))
                };
                *checked |= u32::from((0..).zip(bytes.chunks(segment)).all(is_right)) << place;
            }
        }
        Some(Filled(index))
    }

    /// Shows `take` the datagrams of an inbox and of those before it, each with whether its ICRCs are known to be right.
    /// Returns how many. The caller holds the device's lock.
    #[inline]
    pub(super) fn take(&self, Filled(last): Filled, mut take: impl FnMut(&Incoming<'_>, bool)) -> usize {
        let mut order = lock(&self.order);
        let count = order.iter().position(|&index| index == last).map_or(0, |place| place + 1);
        let indexes: ArrayVec<usize, BUFFER_SETS> = order.drain(..count).collect();
        drop(order);
        let empty = |index: usize| {
            let Contents { inbox, waiting, checked, .. } = &mut *lock(&self.inboxes[index].0);
            for (place, datagram) in inbox.datagrams().enumerate() {
                take(&datagram, *checked >> place & 1 == 1);
            }
            *checked = 0;
            std::mem::take(waiting)
        };
        indexes.into_iter().map(empty).sum()
    }
}

/// Whether a packet from there can have had this IP ID. No batch is long enough for us to send one from 128 up.
#[inline]
pub(super) fn is_possible(ip_id: u16, source: SocketAddr, wire: &Wire) -> bool {
    ip_id < 128 || source != wire.ourselves()
}
