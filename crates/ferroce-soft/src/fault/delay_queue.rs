//! The packets that are delayed, or that wait to be overtaken. Only these are copied.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ferroce_engine::{Fault, Payload, Route, check_memory};
use ferroce_wire::{Headers, MAX_PAYLOAD_LEN};

use crate::packet::{Sink, TxPacket, gather};

/// How long a packet waits to be overtaken.
const REORDER_WAIT: Duration = Duration::from_millis(1);
/// The most packets held back. Beyond it the engine waits.
pub(crate) const MOST_HELD: usize = 8192;
/// How many packets it can hold even if memory runs out before the first.
const FIRST_BUFFERS: usize = 16;

struct Held {
    due: Instant,
    flow: u64,
    route: Route,
    headers: Headers,
    payload: Vec<u8>,
    flip: Option<u64>,
}

#[derive(Default)]
pub(super) struct DelayQueue {
    delay: Duration,
    reorder_wait: Duration,
    /// Packets in the order in which they will leave.
    queue: VecDeque<Held>,
    /// Packets that join the queue behind the next of their flow, or when they are due.
    stepped_aside: VecDeque<Held>,
    /// Buffers for any packet. Each has a place in all three collections, so that moving it takes no memory.
    spare: Vec<Vec<u8>>,
}

impl DelayQueue {
    pub(super) fn new(delay: Duration) -> Self {
        let mut delay_queue = Self { delay, reorder_wait: REORDER_WAIT, ..Self::default() };
        (0..FIRST_BUFFERS).for_each(|_| delay_queue.add_buffer());
        delay_queue
    }

    fn held(&self) -> usize {
        self.queue.len() + self.stepped_aside.len()
    }

    /// How many places each collection needs with one more buffer.
    fn places_wanted(&self) -> usize {
        (self.held() + self.spare.len() + 1).next_power_of_two()
    }

    fn add_buffer(&mut self) {
        let places = self.places_wanted();
        self.queue.reserve_exact(places - self.queue.len());
        self.stepped_aside.reserve_exact(places - self.stepped_aside.len());
        self.spare.reserve_exact(places - self.spare.len());
        self.spare.push(Vec::with_capacity(MAX_PAYLOAD_LEN));
    }

    /// Adds a buffer before the last is taken. Without memory for it, the engine waits for a packet to leave.
    fn restock(&mut self) {
        if self.spare.len() > 1 {
            return;
        }
        let places = self.places_wanted();
        let new_places = if places > self.spare.capacity() { places } else { 0 };
        let bytes = MAX_PAYLOAD_LEN + new_places * (2 * size_of::<Held>() + size_of::<Vec<u8>>());
        if check_memory(bytes).is_ok() {
            self.add_buffer();
        }
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.held() < MOST_HELD && !self.spare.is_empty()
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.stepped_aside.is_empty()
    }

    /// Whether a packet of `flow` can go straight on, with none behind it.
    #[inline]
    pub(super) fn is_clear(&self, flow: u64) -> bool {
        self.delay.is_zero() && self.queue.is_empty() && !self.has_stepped_aside(flow)
    }

    #[inline]
    pub(super) fn has_stepped_aside(&self, flow: u64) -> bool {
        self.stepped_aside.iter().any(|held| held.flow == flow)
    }

    /// Sends a packet now, or queues it. Those of its flow that wait to be overtaken come next.
    pub(super) fn send(
        &mut self,
        clock: impl Fn() -> Instant,
        flow: u64,
        route: &Route,
        tx_packet: TxPacket<'_>,
        sink: &mut impl Sink,
    ) -> Result<(), Fault> {
        if self.delay.is_zero() && self.queue.is_empty() && sink.has_room() {
            sink.push(route, tx_packet)?;
        } else {
            let held = self.hold(clock() + self.delay, flow, route, tx_packet)?;
            self.queue.extend(held);
        }
        while let Some(overtaken) = self.stepped_aside.iter().position(|held| held.flow == flow) {
            let now = clock();
            self.queue.extend(self.stepped_aside.remove(overtaken).map(|held| Held { due: now + self.delay, ..held }));
            self.pass_on(now, sink);
        }
        Ok(())
    }

    pub(super) fn step_aside(
        &mut self,
        now: Instant,
        flow: u64,
        route: &Route,
        tx_packet: TxPacket<'_>,
    ) -> Result<(), Fault> {
        self.hold(now + self.reorder_wait, flow, route, tx_packet).map(|held| self.stepped_aside.extend(held))
    }

    /// `None` if memory has run out, and the packet did not wait for room: a duplicate, or a final packet. It is lost.
    fn hold(&mut self, due: Instant, flow: u64, route: &Route, tx_packet: TxPacket<'_>) -> Result<Option<Held>, Fault> {
        self.restock();
        if let Some(payload) = self.spare.last_mut() {
            payload.resize(tx_packet.payload.size(), 0);
            gather(tx_packet.payload, payload, None)?;
        }
        let (route, headers, flip) = (*route, *tx_packet.headers, tx_packet.flip);
        Ok(self.spare.pop().map(|payload| Held { due, flow, route, headers, payload, flip }))
    }

    /// Passes on the packets that are due.
    pub(super) fn release(&mut self, now: Instant, sink: &mut impl Sink) {
        let (due, delay) = (self.stepped_aside.partition_point(|held| held.due <= now), self.delay);
        self.queue.extend(self.stepped_aside.drain(..due).map(|held| Held { due: now + delay, ..held }));
        self.pass_on(now, sink);
    }

    /// When the next packet is due.
    pub(super) fn deadline(&self) -> Option<Instant> {
        [self.queue.front(), self.stepped_aside.front()].into_iter().flatten().map(|held| held.due).min()
    }

    /// Makes every packet due, and delays no more.
    pub(super) fn open_up(&mut self, now: Instant) {
        (self.delay, self.reorder_wait) = (Duration::ZERO, Duration::ZERO);
        self.queue.append(&mut self.stepped_aside);
        self.queue.iter_mut().for_each(|held| held.due = now);
    }

    fn pass_on(&mut self, now: Instant, sink: &mut impl Sink) {
        while self.queue.front().is_some_and(|held| held.due <= now && sink.has_room())
            && let Some(Held { route, headers, payload, flip, .. }) = self.queue.pop_front()
        {
            // Bytes of our own cannot fault.
            _ = sink.push(&route, TxPacket { headers: &headers, payload: Payload::Bytes(&payload), flip });
            self.spare.push(payload);
        }
    }
}
