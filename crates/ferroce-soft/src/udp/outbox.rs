//! Batches that wait for the kernel. Sending them needs nothing of the device, and so not its lock.

use std::collections::VecDeque;
use std::io;

use arrayvec::ArrayVec;
use ferroce_engine::BATCH_BYTES;
use ferroce_wire::MAX_PACKET_LEN;
use socket2::Socket;

use super::batch::Batch;
use super::buffer::Buffer;
use super::envelope::Envelope;
use super::sys::{self, Outgoing, SEND_BATCH};
use super::zero_copy::{Ask, ZeroCopy};
use crate::lock;

/// A multicast packet is built twice.
const RESERVE_BYTES: usize = 2 * MAX_PACKET_LEN + size_of::<Envelope>();
/// From here on it should leave: soon enough to stay in the cache, and for the receiver to start early.
const DUE_BYTES: usize = 48 << 10;
/// Until then it takes a QP's whole turn.
const BUFFER_BYTES: usize = DUE_BYTES + BATCH_BYTES as usize + 2 * MAX_PACKET_LEN + RESERVE_BYTES;

pub(super) struct Outbox {
    pub(super) buffer: Buffer,
    pub(super) batches: VecDeque<Batch>,
    /// A bit for each QP that it has packets for. Several QPs may share one.
    pub(super) flows: u64,
    zero_copy: ZeroCopy,
}

impl Outbox {
    pub(super) fn new() -> Self {
        let (buffer, batches) = (Buffer::new(BUFFER_BYTES), VecDeque::with_capacity(SEND_BATCH));
        Self { buffer, batches, flows: 0, zero_copy: ZeroCopy::default() }
    }

    /// Where the next packet is built.
    #[inline]
    pub(super) fn used(&self) -> usize {
        self.batches.back().map_or(0, |batch| batch.end)
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        fits_more(self.used()) && self.batches.len() + 2 <= SEND_BATCH
    }

    #[inline]
    pub(super) fn is_due(&self) -> bool {
        self.used() >= DUE_BYTES || self.batches.len() >= SEND_BATCH / 2
    }

    /// Decides how its longest batch will go, while the engine can be asked about earlier ones.
    #[inline]
    pub(super) fn plan(&mut self, own_slot: u8, ask: &impl Ask) {
        if self.is_due()
            && let Some(batch) = self.batches.iter_mut().max_by_key(|batch| batch.len())
            // What this process will read itself is best left in its cache.
            && (batch.slot != own_slot || batch.route.source != batch.route.destination)
        {
            batch.is_open = false;
            self.zero_copy.plan(batch, ask);
        }
    }

    pub(super) fn release_descriptors(&mut self) {
        self.zero_copy = ZeroCopy::default();
    }

    /// Sends datagrams until none is left, or the first one meets an error. `main` is the socket that receives.
    #[inline]
    pub(super) fn send(&mut self, main: &Socket) -> io::Result<()> {
        while !self.batches.is_empty() {
            self.send_some(main)?;
        }
        Ok(())
    }

    /// Sends the first datagram, and as many others as one system call takes.
    pub(super) fn send_some(&mut self, main: &Socket) -> io::Result<()> {
        let Some(first) = self.batches.front() else { return Ok(()) };
        let source = first.source.as_ref().map(|source| lock(&source.socket));
        let socket = source.as_deref().map_or(main, |socket| socket);
        let sent = if self.zero_copy.is_planned_for(first) {
            self.zero_copy.send(socket, &first.next_datagram(&self.buffer))?
        } else {
            let port = |batch: &Batch| batch.source.as_ref().map(std::sync::Arc::as_ptr);
            let is_alike = |batch: &&Batch| port(batch) == port(first) && !self.zero_copy.is_planned_for(batch);
            let mut datagrams: ArrayVec<Outgoing<'_>, SEND_BATCH> = ArrayVec::new();
            for batch in self.batches.iter().take_while(is_alike) {
                datagrams.push(batch.next_datagram(&self.buffer));
                if batch.is_split {
                    break;
                }
            }
            sys::send(socket, &datagrams)?
        };
        drop(source);
        (0..sent).for_each(|_| self.advance());
        Ok(())
    }

    /// Is done with the first datagram, which was sent or is lost.
    #[inline]
    pub(super) fn advance(&mut self) {
        let Some(batch) = self.batches.front_mut() else { return };
        batch.start += batch.next_len();
        if batch.start == batch.end {
            self.batches.pop_front();
        }
        if self.batches.is_empty() {
            self.flows = 0;
        }
    }
}

/// Whether any packet can be built behind so many bytes.
#[inline]
pub(super) fn fits_more(used: usize) -> bool {
    used + RESERVE_BYTES <= BUFFER_BYTES
}
