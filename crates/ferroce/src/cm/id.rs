//! A connection manager's identifier, and the way that its events come.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::channel::EventChannel;
use super::reactor::Reactor;
use crate::raw::cm::{CmEvent, CmId, CmOption, CmRoute, ConnectionManager, PortSpace};
use crate::waiting::{Deadline, Mode, no_descriptor};
use crate::{Device, QpAttr, QpOptions, QpState, Result};

pub(super) enum Events {
    /// A channel of its own, whose descriptor the program may watch.
    Own {
        // Before the channel, which closes the descriptor.
        #[cfg(feature = "tokio")]
        watch: crate::waiting::Watch,
        channel: EventChannel,
    },
    Shared(Arc<Reactor>),
}

impl Events {
    pub(super) fn own(device: &Device) -> Result<Self> {
        EventChannel::new(device, device.as_raw().connection_manager()?).map(Self::from)
    }

    pub(super) fn shared(device: &Device) -> Result<Self> {
        Reactor::of(device).map(Self::Shared)
    }

    fn channel(&self) -> &EventChannel {
        match self {
            Self::Own { channel, .. } => channel,
            Self::Shared(reactor) => reactor.events(),
        }
    }
}

impl From<EventChannel> for Events {
    fn from(channel: EventChannel) -> Self {
        Self::Own {
            #[cfg(feature = "tokio")]
            watch: Default::default(),
            channel,
        }
    }
}

pub(super) struct Id {
    pub(super) handle: CmId,
    events: Events,
}

impl Drop for Id {
    fn drop(&mut self) {
        self.device().context().release(|_| {
            if let Events::Shared(reactor) = &self.events {
                reactor.remove_id(self.handle);
            }
            self.cm().destroy_id(self.handle)
        });
    }
}

impl Id {
    pub(super) fn new(events: Events, space: PortSpace, options: &QpOptions) -> Result<Self> {
        let channel = events.channel();
        let id = Self { handle: channel.cm.create_id(channel.handle, space)?, events };
        if let Events::Shared(reactor) = &id.events {
            reactor.add_id(id.handle);
        }
        if options.traffic_class != 0 {
            id.cm().set_option(id.handle, CmOption::TypeOfService(options.traffic_class))?;
        }
        Ok(id)
    }

    /// Takes over the identifier of a request that came to this listener.
    pub(super) fn adopt(&self, handle: CmId) -> Result<Self> {
        let channel = EventChannel::new(self.device(), Arc::clone(&self.events.channel().cm)).inspect_err(|_| {
            let _ = self.cm().destroy_id(handle);
        })?;
        let id = Self { handle, events: channel.into() };
        id.cm().migrate_id(handle, id.events.channel().handle)?;
        Ok(id)
    }

    /// Gives up its own channel for the reactor's.
    pub(super) fn share(&mut self) -> Result<()> {
        let reactor = Reactor::of(self.device())?;
        reactor.add_id(self.handle);
        self.cm().migrate_id(self.handle, reactor.events().handle).inspect_err(|_| reactor.remove_id(self.handle))?;
        self.events = Events::Shared(reactor);
        Ok(())
    }

    pub(super) fn cm(&self) -> &dyn ConnectionManager {
        &*self.events.channel().cm
    }

    pub(super) fn device(&self) -> &Device {
        &self.events.channel().device
    }

    pub(super) fn deadline(&self, timeout: Option<Duration>) -> Deadline {
        Deadline::after(self.device().as_raw(), timeout)
    }

    pub(super) fn route(&self) -> Result<CmRoute> {
        Ok(self.cm().route(self.handle)?)
    }

    pub(super) fn fd(&self) -> Result<RawFd> {
        self.events.channel().fd().ok_or_else(no_descriptor)
    }

    /// The oldest event. If the identifier is the reactor's, `waker` is woken at each one from now on.
    pub(super) fn try_event(&self, waker: Option<&Waker>) -> Result<Option<CmEvent>> {
        match &self.events {
            Events::Own { channel, .. } => channel.try_event(),
            Events::Shared(reactor) => reactor.take_event(self.handle, waker),
        }
    }

    /// Every event that the manager has raised so far.
    pub(super) fn events_so_far(&self) -> impl Iterator<Item = CmEvent> {
        if let Events::Shared(reactor) = &self.events {
            reactor.catch_up();
        }
        std::iter::from_fn(|| self.try_event(None).ok()?)
    }

    /// The next event, or `None` once the deadline has passed.
    pub(super) async fn event(&mut self, mode: Mode, deadline: &Deadline) -> Result<Option<CmEvent>> {
        match (&mut self.events, mode) {
            (Events::Shared(reactor), _) => {
                let event = mode.wait(&**reactor.events().device.as_raw(), deadline, |context| {
                    let event = reactor.take_event(self.handle, Some(context.waker()));
                    event.transpose().map_or(Poll::Pending, Poll::Ready)
                });
                event.await?.transpose()
            }
            (Events::Own { channel, .. }, Mode::Blocking) => {
                Ok(deadline.wait(|timeout| channel.cm.get_event(channel.handle, timeout))?)
            }
            #[cfg(feature = "tokio")]
            (Events::Own { watch, channel }, Mode::Tokio) => loop {
                tokio::task::coop::consume_budget().await;
                let event = channel.try_event()?;
                if event.is_some() || deadline.has_passed() {
                    return Ok(event);
                }
                // SAFETY: the channel keeps its descriptor open, and is dropped after `watch`.
                unsafe { watch.event(&**channel.device.as_raw(), channel.fd(), deadline).await }?;
            },
        }
    }

    /// The attributes with which a QP moves to INIT, RTR and RTS along this identifier's path.
    pub(super) fn transitions(&self) -> Result<[QpAttr; 3]> {
        let attr = |state| self.cm().qp_attr(self.handle, state);
        Ok([attr(QpState::Init)?, attr(QpState::Rtr)?, attr(QpState::Rts)?])
    }
}
