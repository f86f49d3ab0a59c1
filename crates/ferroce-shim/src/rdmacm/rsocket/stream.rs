//! A connected rsocket's two byte streams and their flow control. Nothing here waits.

use std::collections::VecDeque;

use ferroce_provider::{Access, Errno, Remote, Result, WcOpcode, WcStatus, WorkCompletion};

use super::options::Options;
use super::protocol::{Area, Greeting, Mapping, Message};
use super::queues::{Buffer, Queues, Region};
use crate::call::require;
use crate::rdmacm::library::Device;

/// How many data messages may be under way in each direction.
pub(super) const CREDITS: u16 = 384;
/// The queues have room beyond that for grants and shutdown messages, which need no credit.
const DEPTH: u32 = CREDITS as u32 + 32;
const TABLE_ENTRIES: u32 = 2;
const MAPPINGS_AT: u32 = TABLE_ENTRIES * Area::SIZE as u32;
const MAX_MESSAGE: usize = 1 << 16;

pub(super) struct Stream {
    /// First, so that the QP ends before its memory.
    pub(super) queues: Queues,
    table: Buffer,
    peer: Greeting,
    /// Requests posted and not complete.
    outstanding: u32,

    outgoing: Buffer,
    write_at: u32,
    unacknowledged: u32,
    /// Where in the peer's ring we may write.
    targets: VecDeque<Area>,
    targets_learnt: u32,
    messages_sent: u16,
    messages_allowed: u16,

    incoming: Buffer,
    read_at: u32,
    unread: u32,
    /// Bytes of our ring that are free, and not yet granted.
    ungranted: u32,
    halves_granted: u32,
    messages_received: u16,
    messages_at_last_grant: u16,

    /// What we have mapped, with its index in the peer's table if the peer may write it.
    mapped: Vec<(Region, Option<u8>)>,
    /// What the peer has mapped, by index.
    peer_mappings: Vec<Mapping>,

    /// Whether the peer's QP is known to be ready.
    pub(super) is_open: bool,
    pub(super) reads: bool,
    pub(super) writes: bool,
    /// The message that announces our shutdown, until it has been sent.
    shutdown: Option<Message>,
}

impl Stream {
    pub(super) fn new(device: &'static Device, options: &Options) -> Result<Self> {
        let &Options { send_bytes, receive_bytes, mappings, .. } = options;
        let queues = Queues::new(device.provider, device.rsocket_pd, DEPTH, Mapping::SIZE as u32)?;
        let writable = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
        Ok(Self {
            table: queues.buffer(MAPPINGS_AT + u32::from(mappings) * Mapping::SIZE as u32, writable)?,
            outgoing: queues.buffer(send_bytes, Access::empty())?,
            incoming: queues.buffer(receive_bytes / 2 * 2, writable)?,
            queues,
            peer: Greeting::default(),
            outstanding: 0,
            write_at: 0,
            unacknowledged: 0,
            targets: VecDeque::new(),
            targets_learnt: 1,
            messages_sent: 0,
            messages_allowed: 0,
            read_at: 0,
            unread: 0,
            ungranted: receive_bytes / 2,
            halves_granted: 1,
            messages_received: 0,
            messages_at_last_grant: 0,
            mapped: Vec::new(),
            peer_mappings: vec![Mapping::default(); mappings.into()],
            is_open: false,
            reads: true,
            writes: true,
            shutdown: None,
        })
    }

    fn half(&self, number: u32) -> Area {
        let len = self.incoming.len() / 2;
        Area { start: self.incoming.remote(number % 2 * len), len }
    }

    pub(super) fn greeting(&self) -> Vec<u8> {
        let table = Area { start: self.table.remote(0), len: TABLE_ENTRIES };
        Greeting::emit(CREDITS, table, self.peer_mappings.len() as u8, self.half(0))
    }

    /// Takes the peer's greeting. The QP must have left RESET.
    pub(super) fn meet(&mut self, peer: Greeting) -> Result<()> {
        (self.peer, self.messages_allowed) = (peer, peer.credits);
        self.add_target(peer.first_half)?;
        (0..DEPTH).try_for_each(|_| self.queues.post_receive())
    }

    fn add_target(&mut self, area: Area) -> Result<()> {
        require(
            area.len > 0 && self.targets.len() < TABLE_ENTRIES as usize,
            Errno::EIO,
            "the peer's grant is invalid",
        )?;
        self.targets.push_back(area);
        Ok(())
    }

    /// Takes what has completed, and tells whether there was anything.
    pub(super) fn collect(&mut self) -> Result<bool> {
        let (mut completions, mut any) = ([WorkCompletion::default(); 16], false);
        while let batch @ [_, ..] = self.queues.poll(&mut completions)? {
            any = true;
            batch.iter().try_for_each(|completion| self.complete(completion))?;
        }
        Ok(any)
    }

    fn complete(&mut self, completion: &WorkCompletion) -> Result<()> {
        if completion.status != WcStatus::Success {
            return Err(Errno::EIO.because(format!("the connection failed with {}", completion.status)));
        }
        if completion.opcode == WcOpcode::Write {
            self.outstanding -= 1;
            self.unacknowledged -= completion.wr_id as u32;
            return Ok(());
        }
        self.is_open = true;
        match Message::parse(completion.imm_or_rkey) {
            Some(Message::Data(len)) => {
                let granted = self.incoming.len() - self.unread - self.ungranted;
                require(len <= granted, Errno::EIO, "the peer sent more than it was granted")?;
                self.unread += len;
                self.messages_received = self.messages_received.wrapping_add(1);
            }
            Some(Message::Grant(count)) => {
                self.messages_allowed = count;
                if completion.byte_len > 0 {
                    let area = self.area_at(self.targets_learnt % TABLE_ENTRIES * Area::SIZE as u32);
                    self.targets_learnt = self.targets_learnt.wrapping_add(1);
                    self.add_target(area)?;
                }
            }
            Some(Message::Mapped(index)) => {
                require((index as usize) < self.peer_mappings.len(), Errno::EIO, "the peer mapped more than it may")?;
                let (at, mut offset) = (MAPPINGS_AT + index * Mapping::SIZE as u32, [0; 8]);
                self.table.read(at, &mut offset);
                self.peer_mappings[index as usize] =
                    Mapping { offset: u64::from_ne_bytes(offset), area: self.area_at(at + 8) };
            }
            Some(Message::Shutdown) => self.reads = false,
            Some(Message::Disconnect) => (self.reads, self.writes) = (false, false),
            None => {}
        }
        self.queues.post_receive()
    }

    fn area_at(&self, offset: u32) -> Area {
        let mut entry = [0; Area::SIZE];
        self.table.read(offset, &mut entry);
        Area::parse(entry, cfg!(target_endian = "big"))
    }

    /// Sends the grants and the shutdown message that are due, as far as there is room.
    pub(super) fn inform_peer(&mut self) -> Result<()> {
        while self.is_open && self.outstanding < DEPTH {
            let half = self.half(self.halves_granted);
            let grant = Message::Grant(self.messages_received.wrapping_add(CREDITS)).emit();
            if let Some(shutdown) = self.shutdown.take() {
                self.queues.write_inline(&[], Remote::default(), shutdown.emit())?;
            } else if self.reads && self.ungranted >= half.len {
                let Area { start: mut entry, len: entries } = self.peer.table;
                entry.addr = entry.addr.wrapping_add(u64::from(self.halves_granted % entries) * Area::SIZE as u64);
                self.queues.write_inline(&half.emit(self.peer.big_endian), entry, grant)?;
                self.halves_granted = self.halves_granted.wrapping_add(1);
                self.ungranted -= half.len;
                self.messages_at_last_grant = self.messages_received;
            } else if self.reads && self.messages_received.wrapping_sub(self.messages_at_last_grant) >= CREDITS / 2 {
                self.queues.write_inline(&[], Remote::default(), grant)?;
                self.messages_at_last_grant = self.messages_received;
            } else {
                break;
            }
            self.outstanding += 1;
        }
        Ok(())
    }

    /// How many bytes the next WRITE can take to `target`.
    fn room_towards(&self, target: Area) -> usize {
        let here = self.outgoing.len() - self.write_at.max(self.unacknowledged);
        let may_write = self.is_open && self.outstanding < CREDITS.into();
        if may_write { MAX_MESSAGE.min(target.len.min(here) as usize) } else { 0 }
    }

    /// How many bytes the next message can take.
    pub(super) fn room(&self) -> usize {
        let target = self.targets.front().filter(|_| self.messages_sent != self.messages_allowed);
        target.map_or(0, |&target| self.room_towards(target))
    }

    fn write(&mut self, bytes: &[u8], to: Remote, message: Option<Message>) -> Result<()> {
        let from = self.outgoing.write(self.write_at, bytes);
        self.queues.write(from, to, message.map(Message::emit))?;
        self.write_at = (self.write_at + from.length) % self.outgoing.len();
        self.unacknowledged += from.length;
        self.outstanding += 1;
        Ok(())
    }

    /// Sends as much as can go now, and returns how much that was.
    pub(super) fn send(&mut self, bytes: &[u8]) -> Result<usize> {
        let mut sent = 0;
        while let len @ 1.. = self.room().min(bytes.len() - sent) {
            self.write(&bytes[sent..][..len], self.targets[0].start, Some(Message::Data(len as u32)))?;
            let target = &mut self.targets[0];
            (target.start.addr, target.len) = (target.start.addr.wrapping_add(len as u64), target.len - len as u32);
            if target.len == 0 {
                self.targets.pop_front();
            }
            self.messages_sent = self.messages_sent.wrapping_add(1);
            sent += len;
        }
        Ok(sent)
    }

    /// Writes the start of `bytes` to memory that the peer has mapped, and returns how much could go now.
    pub(super) fn write_mapped(&mut self, bytes: &[u8], offset: u64) -> Result<usize> {
        let target = self.peer_mappings.iter().find_map(|mapping| mapping.locate(offset));
        let target = target.ok_or_else(|| Errno::EINVAL.because("the peer has mapped nothing at that offset"))?;
        match self.room_towards(target).min(bytes.len()) {
            0 => Ok(0),
            len => self.write(&bytes[..len], target.start, None).map(|()| len),
        }
    }

    /// Whether [`map`](Self::map) could tell the peer now.
    pub(super) fn can_map(&self) -> bool {
        self.is_open && self.outstanding < DEPTH
    }

    /// Keeps `region`, and if it has an offset, offers it to the peer there.
    pub(super) fn map(&mut self, region: Region, offset: Option<u64>) -> Result<()> {
        let mut index = None;
        if let Some(offset) = offset {
            let free = (0..self.peer.mappings).find(|&index| self.mapped.iter().all(|&(_, used)| used != Some(index)));
            let free =
                free.ok_or_else(|| Errno::ENOMEM.because("the peer's RDMA_IOMAPSIZE allows no more mappings"))?;
            let Area { start: mut entry, len: entries } = self.peer.table;
            let place = u64::from(entries) * Area::SIZE as u64 + u64::from(free) * Mapping::SIZE as u64;
            entry.addr = entry.addr.wrapping_add(place);
            let mapping = Mapping { offset, area: Area { start: region.remote(), len: region.len } };
            self.queues.write_inline(
                &mapping.emit(self.peer.big_endian),
                entry,
                Message::Mapped(free.into()).emit(),
            )?;
            self.outstanding += 1;
            index = Some(free);
        }
        self.mapped.push((region, index));
        Ok(())
    }

    pub(super) fn unmap(&mut self, address: u64, len: usize) -> Result<()> {
        let found = self.mapped.iter().position(|(region, _)| (region.address, region.len as usize) == (address, len));
        self.mapped.swap_remove(found.ok_or_else(|| Errno::EINVAL.because("that range is not mapped"))?);
        Ok(())
    }

    pub(super) fn unread(&self) -> usize {
        self.unread as usize
    }

    /// Copies the unread bytes after the first `skip`, and returns how many fitted.
    pub(super) fn peek(&self, skip: usize, into: &mut [u8]) -> usize {
        let (len, size) = (into.len().min(self.unread().saturating_sub(skip)), self.incoming.len() as usize);
        let start = (self.read_at as usize + skip) % size;
        let (front, wrapped) = into[..len].split_at_mut(len.min(size - start));
        self.incoming.read(start as u32, front);
        self.incoming.read(0, wrapped);
        len
    }

    /// Frees bytes that [`peek`](Self::peek) has returned.
    pub(super) fn consume(&mut self, len: usize) {
        let len = len as u32;
        self.read_at = (self.read_at + len) % self.incoming.len();
        (self.unread, self.ungranted) = (self.unread - len, self.ungranted + len);
    }

    pub(super) fn shut_down(&mut self, reading: bool, writing: bool) {
        let (reads, writes) = (self.reads && !reading, self.writes && !writing);
        if !writes && (reads, writes) != (self.reads, self.writes) {
            self.shutdown = Some(if reads { Message::Shutdown } else { Message::Disconnect });
        }
        (self.reads, self.writes) = (reads, writes);
    }

    pub(super) fn has_sent_all(&self) -> bool {
        self.outstanding == 0 && self.shutdown.is_none()
    }
}
