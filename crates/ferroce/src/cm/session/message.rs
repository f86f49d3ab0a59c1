//! What a session receives.

use std::ops::Deref;

use super::header::{HEADER_LEN, Header, Kind};
use super::{Session, endpoint};
use crate::{Buf, Error, RemoteRegion, Result};

/// A message, a call or a reply from a [`Session`]'s peer. It derefs to its bytes, which lie in a receive buffer.
///
/// A call keeps its session open until it is answered. Dropping it tells the caller that no reply will come.
pub struct Message {
    buf: Buf,
    start: usize,
    remote: Option<RemoteRegion>,
    /// Set while it is a call that has not been answered.
    call: Option<(Session, u32)>,
}

crate::debug_as!(Message, |message| { len: message.len(), is_call: message.is_call(), remote: message.remote });

impl Message {
    /// `buf` starts with a header that the protocol has checked.
    pub(super) fn new(buf: Buf, session: &Session) -> Self {
        let Header { kind, call, .. } = Header::parse(&buf).expect("the protocol has checked it");
        let remote =
            (kind == Kind::CallWithMemory).then(|| RemoteRegion::from_bytes(&buf[HEADER_LEN..]).ok()).flatten();
        let call = matches!(kind, Kind::Call | Kind::CallWithMemory).then(|| (session.clone(), call));
        Self { buf, start: HEADER_LEN + remote.map_or(0, |_| RemoteRegion::LEN), remote, call }
    }

    /// Its bytes.
    pub fn data(&self) -> &[u8] {
        &self.buf[self.start..]
    }

    /// Whether the peer waits for a [`reply`](Self::reply).
    pub fn is_call(&self) -> bool {
        self.call.is_some()
    }

    /// The memory that a call lends, which may be used until the call is answered or dropped.
    pub fn remote(&self) -> Option<RemoteRegion> {
        self.remote
    }

    /// Queues the answer to a call, and never waits. It follows the WRITEs that were submitted before it.
    pub fn reply(mut self, data: &[u8]) -> Result<()> {
        let (session, call) = self.call.as_ref().ok_or_else(|| Error::invalid("only a call can be replied to"))?;
        endpoint::with(session.connection(), |protocol, queue| protocol.reply(queue, *call, Some(data)))?;
        self.call = None;
        Ok(())
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        if let Some((session, call)) = &self.call {
            endpoint::with(session.connection(), |protocol, queue| {
                // Were the caller not told, it would wait for ever.
                protocol.reply(queue, *call, None).unwrap_or_else(|error| queue.fail(error));
            });
        }
    }
}

impl Deref for Message {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.data()
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
