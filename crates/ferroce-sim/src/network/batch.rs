//! The events of one nanosecond, and fetching what they will touch.
//!
//! A large fabric does not fit the cache, and each of its events needs memory that no recent one did. But it has many
//! events in every nanosecond, so their memory can be asked for at once, and the waits overlap.

use super::port::End;
use super::{Call, END_OF_TIME, Event, Network};

/// How many events are prepared at a time: enough to overlap, and too few to push each other out of the cache.
const CHUNK: usize = 32;
/// A batch as short as this comes from a fabric that fits the cache.
const SMALL: usize = 3;

#[derive(Default)]
pub(super) struct Batch {
    events: Vec<Event>,
    next: usize,
    prepared: usize,
}

/// Hints that `value` will soon be read. It changes no result.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub(crate) fn prefetch<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..size_of::<T>()).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 has SSE, and a prefetch neither faults nor is an access.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(value).wrapping_byte_add(offset).cast()) };
    }
}

impl Network {
    /// The next event up to `limit`, whose time is then the present.
    #[inline(always)]
    pub(super) fn next_event(&mut self, limit: u64, warm: &impl Fn(usize)) -> Option<Event> {
        if limit < self.event_queue.now() {
            return None;
        }
        if self.batch.next == self.batch.prepared {
            if self.batch.next == self.batch.events.len() {
                self.event_queue.take(limit.min(END_OF_TIME) + 1, &mut self.batch.events).then_some(())?;
                self.batch.next = 0;
            }
            self.prepare(warm);
        }
        self.batch.next += 1;
        Some(self.batch.events[self.batch.next - 1])
    }

    #[inline(always)]
    fn prepare(&mut self, warm: &impl Fn(usize)) {
        let (Batch { events, next, prepared }, ports) = (&mut self.batch, &self.ports);
        let (is_small, contents) = (events.len() <= SMALL, &self.pool.contents);
        *prepared = events.len().min(*next + CHUNK);
        let chunk = &mut events[*next..*prepared];
        for event in &mut *chunk {
            if let Event::Arrival { frame, to: End::Switch(switch), egress } = event {
                *egress = self.routes.next((*switch).into(), frame.flow());
            }
        }
        if is_small {
            return;
        }
        for event in &*chunk {
            match *event {
                Event::Arrival { frame, to: End::Switch(_), egress } => {
                    prefetch(&ports[frame.ingress as usize].shared);
                    ports.get(egress as usize).into_iter().for_each(prefetch);
                    if frame.telemetry > 0 {
                        prefetch(&contents[frame.contents as usize].cargo);
                    }
                }
                Event::Arrival { frame, .. } => {
                    prefetch(&contents[frame.contents as usize]);
                    prefetch(&ports[frame.ingress as usize ^ 1]);
                    warm(frame.destination.into());
                }
                Event::Free { port } => prefetch(&ports[port as usize]),
                Event::Call(Call::Timer { host }) => warm(host.into()),
                _ => {}
            }
        }
        // What only those know the place of.
        for event in &*chunk {
            if let Event::Arrival { frame, to, .. } = event
                && (frame.telemetry > 0 || matches!(to, End::Host(_)))
            {
                contents[frame.contents as usize].cargo.as_deref().into_iter().for_each(prefetch);
            }
            match *event {
                Event::Arrival { to: End::Switch(_), egress, .. } => {
                    ports.get(egress as usize).and_then(|port| port.ordinary.back()).into_iter().for_each(prefetch);
                }
                Event::Free { port } => match ports[port as usize].from {
                    End::Host(host) => warm(host.into()),
                    End::Switch(_) => ports[port as usize].front().into_iter().for_each(prefetch),
                },
                _ => {}
            }
        }
    }
}
