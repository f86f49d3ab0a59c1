//! A connection manager's identifier, with an event channel of its own.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use crate::raw::cm::{CmChannel, CmEvent, CmId, CmOption, CmRoute, ConnectionManager, PortSpace};
use crate::waiting::{Deadline, Mode, no_descriptor};
use crate::{Device, QpAttr, QpOptions, QpState, Result};

struct Channel {
    cm: Arc<dyn ConnectionManager>,
    handle: CmChannel,
    device: Device,
}

impl Channel {
    fn new(device: &Device, cm: Arc<dyn ConnectionManager>) -> Result<Self> {
        Ok(Self { handle: cm.create_channel()?, cm, device: device.clone() })
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: the descriptor is lent only for as long as `self` is.
        if !self.device.context().release(|_| unsafe { self.cm.destroy_channel(self.handle) }) {
            std::mem::forget(Arc::clone(&self.cm));
        }
    }
}

pub(super) struct Id {
    pub(super) handle: CmId,
    channel: Channel,
}

impl Drop for Id {
    fn drop(&mut self) {
        self.device().context().release(|_| self.cm().destroy_id(self.handle));
    }
}

impl Id {
    pub(super) fn new(device: &Device, space: PortSpace, options: &QpOptions) -> Result<Self> {
        let channel = Channel::new(device, device.as_raw().connection_manager()?)?;
        let id = Self { handle: channel.cm.create_id(channel.handle, space)?, channel };
        if options.traffic_class != 0 {
            id.cm().set_option(id.handle, CmOption::TypeOfService(options.traffic_class))?;
        }
        Ok(id)
    }

    /// Takes over the identifier of a request that came to this listener.
    pub(super) fn adopt(&self, handle: CmId) -> Result<Self> {
        let channel = Channel::new(self.device(), Arc::clone(&self.channel.cm)).inspect_err(|_| {
            let _ = self.cm().destroy_id(handle);
        })?;
        let id = Self { handle, channel };
        id.cm().migrate_id(handle, id.channel.handle)?;
        Ok(id)
    }

    pub(super) fn cm(&self) -> &dyn ConnectionManager {
        &*self.channel.cm
    }

    pub(super) fn device(&self) -> &Device {
        &self.channel.device
    }

    pub(super) fn deadline(&self, timeout: Option<Duration>) -> Deadline {
        Deadline::after(self.device().as_raw(), timeout)
    }

    pub(super) fn route(&self) -> Result<CmRoute> {
        Ok(self.cm().route(self.handle)?)
    }

    pub(super) fn fd(&self) -> Result<RawFd> {
        self.cm().channel_fd(self.channel.handle).ok_or_else(no_descriptor)
    }

    pub(super) fn try_event(&self) -> Result<Option<CmEvent>> {
        Ok(self.cm().get_event(self.channel.handle, Some(Duration::ZERO))?)
    }

    /// The next event, or `None` once the deadline has passed.
    pub(super) async fn event(&self, mode: Mode, deadline: &Deadline) -> Result<Option<CmEvent>> {
        if mode == Mode::Blocking {
            return Ok(deadline.wait(|timeout| self.cm().get_event(self.channel.handle, timeout))?);
        }
        loop {
            let event = self.try_event()?;
            if event.is_some() || deadline.has_passed() {
                return Ok(event);
            }
            // SAFETY: the channel, which we hold, keeps its descriptor open.
            unsafe { mode.readable(&[self.fd()?], deadline).await }?;
        }
    }

    /// The attributes with which a QP moves to INIT, RTR and RTS along this identifier's path.
    pub(super) fn transitions(&self) -> Result<[QpAttr; 3]> {
        let attr = |state| self.cm().qp_attr(self.handle, state);
        Ok([attr(QpState::Init)?, attr(QpState::Rtr)?, attr(QpState::Rts)?])
    }
}
