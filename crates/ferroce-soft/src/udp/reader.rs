//! Reads the socket and checks ICRCs, which needs nothing of the device, and so not its lock.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};

use super::pseudo_header::PseudoHeaderCache;
use super::sys::{Inbox, Incoming};
use crate::lock;
use crate::wire::Wire;

/// Datagrams wait here for whoever has the device's lock next. No more are read until then, so they stay in order.
pub(crate) struct Reader {
    wire: Arc<Wire>,
    state: Mutex<State>,
}

struct State {
    inbox: Inbox,
    pseudo_headers: PseudoHeaderCache,
    /// How many datagrams wait, and a bit for each whose packets all have a right ICRC.
    waiting: usize,
    checked: u32,
}

impl Reader {
    pub(super) fn new(wire: Arc<Wire>) -> Self {
        let state = State { inbox: Inbox::new(), pseudo_headers: PseudoHeaderCache::default(), waiting: 0, checked: 0 };
        Self { wire, state: Mutex::new(state) }
    }

    /// Reads the socket once, unless another thread is at it, and tells whether datagrams wait.
    #[inline]
    pub(crate) fn read_ahead(&self) -> bool {
        let Ok(mut state) = self.state.try_lock() else { return false };
        // The thread that read these may have lost its core.
        if state.waiting > 0 {
            return true;
        }
        let State { inbox, pseudo_headers, waiting, checked } = &mut *state;
        *waiting = inbox.fill(&self.wire.socket);
        for (index, datagram) in inbox.datagrams().enumerate() {
            let Incoming { route, bytes, segment } = datagram;
            let from = SocketAddr::new(route.source, route.source_port);
            let pseudo_header = pseudo_headers.get(from, (route.destination, self.wire.udp_ports.own()).into());
            let mut ids =
                (0..).zip(bytes.chunks(segment)).map(|(place, packet)| pseudo_header.verify_expecting(place, packet));
            let are_right = ids.all(|id| id.is_some_and(|id| is_possible(id, from, &self.wire)));
            *checked |= u32::from(are_right) << index;
        }
        *waiting > 0
    }

    /// Shows `take` the datagrams that wait, or else those that one read brings, each with whether it has been checked.
    /// Returns how many.
    #[inline]
    pub(super) fn read(&self, take: impl FnMut(&Incoming<'_>, bool)) -> usize {
        let mut state = lock(&self.state);
        if state.waiting == 0 {
            state.waiting = state.inbox.fill(&self.wire.socket);
        }
        Self::take(state, take)
    }

    /// The same, for those that wait only. It follows a [`read_ahead`](Self::read_ahead) that has brought some.
    #[inline]
    pub(super) fn take_waiting(&self, take: impl FnMut(&Incoming<'_>, bool)) -> usize {
        Self::take(lock(&self.state), take)
    }

    #[inline]
    fn take(mut state: MutexGuard<'_, State>, mut take: impl FnMut(&Incoming<'_>, bool)) -> usize {
        let (waiting, checked) = (std::mem::take(&mut state.waiting), std::mem::take(&mut state.checked));
        for (index, datagram) in state.inbox.datagrams().take(waiting).enumerate() {
            take(&datagram, checked >> index & 1 == 1);
        }
        waiting
    }
}

/// Whether a packet from there can have had this IP ID. No batch is long enough for us to send one from 128 up.
#[inline]
pub(super) fn is_possible(ip_id: u16, source: SocketAddr, wire: &Wire) -> bool {
    ip_id < 128 || source != wire.ourselves()
}
