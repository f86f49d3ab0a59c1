//! Messages that the program has yet to read, and the buffers that messages travel in.

use std::collections::VecDeque;

use crate::{Buf, Completion, Local, Pd, Pool, Result};

/// Registered buffers of one length. There are more when the program keeps many, and never fewer.
pub(in crate::cm) struct Buffers {
    pd: Pd,
    pools: Vec<Pool>,
    count: usize,
}

impl Buffers {
    pub(super) fn new(pd: &Pd, count: usize, len: usize) -> Result<Self> {
        Ok(Self { pd: pd.clone(), pools: vec![pd.pool(count, len)?], count })
    }

    pub(in crate::cm) fn buffer_len(&self) -> usize {
        self.pools[0].buffer_len()
    }

    #[inline]
    pub(in crate::cm) fn get(&mut self) -> Result<Buf> {
        self.pools.iter().find_map(Pool::get).map_or_else(|| self.grow(), Ok)
    }

    #[cold]
    fn grow(&mut self) -> Result<Buf> {
        let more = self.count.div_ceil(2);
        self.pools.push(self.pd.pool(more, self.buffer_len())?);
        self.count += more;
        self.get()
    }

    pub(in crate::cm) fn copy(&mut self, data: &[u8]) -> Result<Buf> {
        if data.len() > self.buffer_len() {
            return self.pd.alloc_from(data);
        }
        let mut buf = self.get()?;
        buf.assign(data).map(|()| buf)
    }
}

/// What an unread message counts against the limit, so that empty ones count too. Sessions agree on it.
pub(in crate::cm) fn cost(len: usize) -> usize {
    len + 128
}

/// Messages in order. The oldest stay in their buffers. The rest wait on the heap, so that little memory is pinned.
pub(in crate::cm) struct Inbox {
    messages: VecDeque<(Completion, Option<Box<[u8]>>)>,
    /// How many more may stay in their buffers.
    room: usize,
    cost: usize,
}

impl Inbox {
    pub(in crate::cm) fn new(room: usize) -> Self {
        Self { messages: VecDeque::with_capacity(room), room, cost: 0 }
    }

    pub(in crate::cm) fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub(in crate::cm) fn cost(&self) -> usize {
        self.cost
    }

    pub(in crate::cm) fn push(&mut self, mut message: Completion) {
        self.cost += cost(message.data().len());
        let copy = (self.room == 0).then(|| message.data().into());
        match copy {
            Some(_) => drop(message.replace_local(Local::None)),
            None => self.room -= 1,
        }
        self.messages.push_back((message, copy));
    }

    /// The oldest message. It stays if there is no buffer to put it in.
    pub(in crate::cm) fn pop(&mut self, buffers: &mut Buffers) -> Result<Option<Completion>> {
        match self.messages.front_mut() {
            None => return Ok(None),
            Some((message, Some(copy))) => drop(message.replace_local(buffers.copy(copy)?.into())),
            Some((_, None)) => self.room += 1,
        }
        Ok(self.messages.pop_front().map(|(message, _)| message).inspect(|it| self.cost -= cost(it.data().len())))
    }
}
