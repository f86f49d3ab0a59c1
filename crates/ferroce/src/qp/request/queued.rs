//! Requests that wait for room in a send queue, or are too long for one work request.

use super::{Needs, Request, Rider};
use crate::raw::SendFlags;
use crate::{Buf, Error, Local, Result, WcOpcode};

impl Request<'_> {
    pub(crate) fn local(&self) -> &Local {
        &self.local
    }

    /// Whether it uses up one of the peer's receives.
    pub(crate) fn takes_receive(&self) -> bool {
        self.opcode == WcOpcode::Send || matches!(self.rider, Rider::Imm(_))
    }

    /// The same request, signaled and borrowing nothing: `copy` gives a buffer with its inline bytes.
    #[inline(always)]
    pub(crate) fn into_owned(self, copy: impl FnOnce(&[u8]) -> Result<Buf>) -> Result<Request<'static>> {
        let Self { id, opcode, addr, rkey, operands, rider, flags, local, bytes, room, needs } = self;
        let needs = match needs {
            Needs::Nothing => Needs::Nothing,
            Needs::Repair(why) => Needs::Repair(why),
            Needs::Path(_) | Needs::Window(_) => Needs::Repair(&"a connected QP sends only to its peer"),
        };
        let (local, flags) = (if bytes.is_empty() { local } else { copy(bytes)?.into() }, flags | SendFlags::SIGNALED);
        Ok(Request { id, opcode, addr, rkey, operands, rider, flags, local, bytes: &[], room, needs })
    }

    /// Whether it is a READ or WRITE that [`split`](Self::split) can cut up.
    #[inline]
    pub(crate) fn can_split(&self) -> bool {
        matches!((self.opcode, self.needs), (WcOpcode::Read | WcOpcode::Write, Needs::Nothing))
            && !self.flags.contains(SendFlags::INLINE)
    }

    /// Its memory, and requests of at most `limit` bytes that do its work in order. The last has its immediate.
    ///
    /// # Safety
    ///
    /// As for [`Local::spans`], until the device is done with all of those requests.
    pub(crate) unsafe fn split(self, limit: usize) -> Result<(Local, Vec<Request<'static>>)> {
        let Self { id, opcode, mut addr, rkey, operands, rider, flags, local, room, .. } = self;
        // `room` stands for any longer region too, whose end the peer's device checks.
        if room != u32::MAX && local.len() > room as usize {
            let len = local.len();
            return Err(Error::invalid(format!("the request moves {len} bytes, but the remote region has {room}")));
        }
        // SAFETY: the caller's promise.
        let spans = unsafe { local.spans(limit, opcode == WcOpcode::Read) }.map_err(Error::invalid)?;
        let (last, flags) = (spans.len() - 1, flags | SendFlags::SIGNALED);
        let parts = spans.into_iter().enumerate().map(|(at, span)| {
            let next = addr.wrapping_add(span.range().len() as u64);
            let (addr, rider) = (std::mem::replace(&mut addr, next), if at == last { rider } else { Rider::None });
            let (local, needs) = (span.into(), Needs::Nothing);
            Request { id, opcode, addr, rkey, operands, rider, flags, local, bytes: &[], room, needs }
        });
        Ok((local, parts.collect()))
    }
}
