//! An event channel of the connection manager's.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use crate::raw::cm::{CmChannel, CmEvent, ConnectionManager};
use crate::{Device, Result};

pub(super) struct EventChannel {
    pub(super) cm: Arc<dyn ConnectionManager>,
    pub(super) handle: CmChannel,
    pub(super) device: Device,
}

impl EventChannel {
    pub(super) fn new(device: &Device, cm: Arc<dyn ConnectionManager>) -> Result<Self> {
        Ok(Self { handle: cm.create_channel()?, cm, device: device.clone() })
    }

    pub(super) fn fd(&self) -> Option<RawFd> {
        self.cm.channel_fd(self.handle)
    }

    pub(super) fn try_event(&self) -> Result<Option<CmEvent>> {
        Ok(self.cm.get_event(self.handle, Some(Duration::ZERO))?)
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        // SAFETY: the descriptor is lent only for as long as `self` is.
        if !self.device.context().release(|_| unsafe { self.cm.destroy_channel(self.handle) }) {
            std::mem::forget(Arc::clone(&self.cm));
        }
    }
}
