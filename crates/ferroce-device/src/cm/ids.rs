//! Identifiers, and the channels that their events go to.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ferroce_engine::cm::{Endpoint, Path};
use ferroce_engine::{Time, check_memory, room_for};
use ferroce_provider::cm::{CmChannel, CmEvent, CmEventKind, CmId, CmOption, PortSpace};
use ferroce_provider::{Errno, Error, Result};

use super::Service;
use crate::events::EventQueue;

/// A timeout's exponent has five bits.
const MAX_ACK_TIMEOUT: u8 = 31;

/// With this many identifiers, twice the most connections, the program can make no more.
const MAX_IDS: u32 = 1 << 18;

/// The events that a connection raises without a call: it is made, it ends, and its time-wait ends.
const EVENTS_PER_CONNECTION: usize = 3;

pub(super) struct Channel {
    queue: Arc<EventQueue<CmEvent>>,
    users: usize,
}

impl Channel {
    /// Makes room for the events of its identifiers, and of `more`.
    fn make_room(&self, more: usize) -> Result<()> {
        self.queue.make_room_for((self.users + more) * EVENTS_PER_CONNECTION)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Idle,
    Bound,
    Listening,
    AddrResolved,
    RouteResolved,
    /// A peer's request that the program has not accepted.
    Requested,
    /// The engine knows the rest.
    Connected,
    /// Its device was reset.
    Removed,
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Idle => "has no address yet",
            Self::Bound => "is bound, and has resolved no address",
            Self::Listening => "listens",
            Self::AddrResolved => "has resolved an address, but no route",
            Self::RouteResolved => "has resolved a route",
            Self::Requested => "is a peer's request",
            Self::Connected => "has connected or accepted already",
            Self::Removed => "has lost its device",
        })
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Options {
    pub(crate) type_of_service: u8,
    pub(crate) reuse_address: bool,
    pub(crate) v6_only: bool,
    pub(crate) ack_timeout: Option<u8>,
}

pub(crate) struct Id {
    channel: CmChannel,
    pub(crate) space: PortSpace,
    pub(crate) stage: Stage,
    pub(crate) options: Options,
    /// The address that it is bound to. A peer's request is bound to none.
    pub(crate) bound: Option<SocketAddr>,
    pub(crate) path: Option<Path>,
    pub(crate) groups: Vec<IpAddr>,
}

impl Id {
    /// Fails unless the identifier is in one of `stages`, where it can do what `verb` says.
    pub(crate) fn expect(&self, stages: &[Stage], verb: &str) -> Result<()> {
        self.check_present()?;
        if !stages.contains(&self.stage) {
            return Err(Errno::EINVAL.because(format!("cannot {verb}: the identifier {}", self.stage)));
        }
        Ok(())
    }

    pub(crate) fn check_present(&self) -> Result<()> {
        if self.stage == Stage::Removed { Err(Error::device_lost()) } else { Ok(()) }
    }

    pub(crate) fn endpoint(&self, address: SocketAddr) -> Endpoint {
        Endpoint { space: self.space, address, v6_only: self.options.v6_only }
    }

    pub(crate) fn set(&mut self, option: CmOption) -> Result<()> {
        match option {
            CmOption::TypeOfService(value) => self.options.type_of_service = value,
            CmOption::ReuseAddr(reuse) => {
                if !reuse || self.stage == Stage::Listening {
                    self.expect(&[Stage::Idle], "change whether its port is shared")?;
                }
                self.options.reuse_address = reuse;
            }
            CmOption::V6Only(only) => {
                self.expect(&[Stage::Idle, Stage::Bound], "change whether it takes IPv4")?;
                self.options.v6_only = only;
            }
            CmOption::AckTimeout(timeout @ ..=MAX_ACK_TIMEOUT) if self.space == PortSpace::Tcp => {
                self.options.ack_timeout = Some(timeout);
            }
            CmOption::AckTimeout(_) => {
                return Err(Errno::EINVAL.because(format!("an ACK timeout is for RC, and at most {MAX_ACK_TIMEOUT}")));
            }
            _ => return Err(Error::unsupported("that option")),
        }
        Ok(())
    }
}

fn unknown(what: &str) -> Error {
    Errno::EINVAL.because(format!("the {what} has been destroyed, or is another device's"))
}

impl Service {
    pub(crate) fn id(&self, id: CmId) -> Result<&Id> {
        self.ids.get(&id.0).ok_or_else(|| unknown("identifier"))
    }

    pub(crate) fn id_mut(&mut self, id: CmId) -> Result<&mut Id> {
        self.ids.get_mut(&id.0).ok_or_else(|| unknown("identifier"))
    }

    fn channel(&mut self, channel: CmChannel) -> Result<&mut Channel> {
        self.channels.get_mut(&channel.0).ok_or_else(|| unknown("event channel"))
    }

    /// A channel's events.
    pub(crate) fn queue(&mut self, channel: CmChannel) -> Result<Arc<EventQueue<CmEvent>>> {
        Ok(self.channel(channel)?.queue.clone())
    }

    /// Comes before an identifier connects, so that no event of the connection is lost for lack of memory.
    pub(crate) fn make_room_for_events(&mut self, id: CmId) -> Result<()> {
        self.channel(self.id(id)?.channel)?.make_room(0)
    }

    pub(crate) fn create_channel(&mut self) -> Result<CmChannel> {
        let number = self.manager.new_id().0;
        let queue = Arc::new(EventQueue::with_descriptor(self.descriptors)?);
        self.channels.insert(number, Channel { queue, users: 0 });
        Ok(CmChannel(number))
    }

    pub(crate) fn destroy_channel(&mut self, channel: CmChannel) -> Result<()> {
        if let users @ 1.. = self.channel(channel)?.users {
            return Err(Errno::EBUSY.because(format!("{users} identifiers still use the event channel")));
        }
        self.channels.remove(&channel.0);
        Ok(())
    }

    pub(crate) fn create_id(&mut self, channel: CmChannel, space: PortSpace) -> Result<CmId> {
        room_for("identifiers", self.ids.len(), MAX_IDS)?;
        self.refill_reserve()?;
        check_memory(0)?;
        let id = self.manager.new_id();
        self.insert(id, channel, space).map(|_| id)
    }

    fn insert(&mut self, id: CmId, channel: CmChannel, space: PortSpace) -> Result<&mut Id> {
        self.channel(channel)?.users += 1;
        let (options, bound, path, groups) = Default::default();
        Ok(self.ids.entry(id.0).or_insert(Id { channel, space, stage: Stage::Idle, options, bound, path, groups }))
    }

    pub(crate) fn destroy_id(&mut self, now: Time, id: CmId) -> Result<()> {
        let unread = self.withdraw(id, |_| true)?;
        self.manager.destroy(now, id);
        self.unbind(id);
        if let Some(gone) = self.ids.remove(&id.0) {
            self.channel(gone.channel)?.users -= 1;
        }
        // Requests that the program never saw go with their listener.
        unread.iter().filter(|event| event.id != id).try_for_each(|request| self.destroy_id(now, request.id))
    }

    pub(crate) fn migrate_id(&mut self, id: CmId, to: CmChannel) -> Result<()> {
        self.id(id)?;
        self.channel(to)?.make_room(1)?;
        let queue = self.queue(to)?;
        let unread = self.withdraw(id, |_| true)?;
        for moved in unread.iter().map(|event| event.id).chain([id]) {
            let from = std::mem::replace(&mut self.id_mut(moved)?.channel, to);
            self.channel(from)?.users -= 1;
            self.channel(to)?.users += 1;
        }
        self.has_news |= !unread.is_empty();
        unread.into_iter().for_each(|event| queue.push(id.0 as u64, event));
        Ok(())
    }

    pub(crate) fn write_event(&mut self, id: CmId, status: i32, data: &[u8]) -> Result<()> {
        let mut event = CmEvent::new(CmEventKind::User, id);
        (event.status, event.conn.private_data) = (status, data.to_vec());
        self.has_news = true;
        self.queue(self.id(id)?.channel)?.try_push(id.0 as u64, event)
    }

    /// Takes back those unread events of `id` that are `wanted`. A listener's requests count as its events.
    pub(crate) fn withdraw(&mut self, id: CmId, wanted: impl Fn(&CmEvent) -> bool) -> Result<Vec<CmEvent>> {
        self.deliver_events();
        let mut withdrawn = Vec::new();
        self.queue(self.id(id)?.channel)?.withdraw(id.0 as u64, wanted, |event| withdrawn.push(event));
        Ok(withdrawn)
    }

    pub(crate) fn take_event(&mut self, channel: CmChannel) -> Result<Option<CmEvent>> {
        let event = self.channel(channel)?.queue.pop();
        if let Some(listener) = event.as_ref().and_then(|event| event.listener) {
            self.manager.request_read(listener);
        }
        Ok(event)
    }

    pub(crate) fn deliver_events(&mut self) {
        while let Some(event) = self.manager.poll_event() {
            // The engine has no events for identifiers that are gone.
            _ = self.deliver(event);
        }
    }

    pub(crate) fn deliver(&mut self, mut event: CmEvent) -> Result<()> {
        let &Id { channel, space, options, stage, .. } = self.id(event.listener.unwrap_or(event.id))?;
        if let Some(listener) = event.listener {
            if self.channel(channel)?.make_room(1).is_err() {
                self.manager.drop_request(listener, event.id);
                return Ok(());
            }
            let path = self.manager.path(event.id).copied();
            let request = self.insert(event.id, channel, space)?;
            (request.stage, request.options, request.path) = (Stage::Requested, options, path);
            self.hold_port(event.id);
        } else {
            // Whatever happens to a request ends its handshake.
            self.release_port(event.id);
        }
        if let Some(ud) = &mut event.ud {
            self.aim_at_gid(&mut ud.av);
        }
        // As on Linux, a request that was withdrawn shows only in that accepting it fails.
        if stage != Stage::Requested {
            self.has_news = true;
            self.channel(channel)?.queue.push(event.listener.unwrap_or(event.id).0 as u64, event);
        }
        Ok(())
    }
}
