//! The provider's objects that requests in flight and their queues keep alive.

use super::{Registry, SetAside};
use crate::raw::AhAttr;
use crate::{Device, ObjectId, Pd, raw};

pub(crate) struct AddressHandle {
    pub(crate) pd: Pd,
    pub(crate) handle: raw::AhHandle,
    pub(crate) path: AhAttr,
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and every request that names it held this `AddressHandle`.
        self.pd.context().release(|provider| unsafe { provider.destroy_ah(self.handle) });
    }
}

/// A completion channel.
pub(crate) struct Channel {
    pub(crate) device: Device,
    pub(crate) handle: raw::ChannelHandle,
}

impl Channel {
    pub(crate) fn new(device: &Device) -> crate::Result<Self> {
        Ok(Self { handle: device.as_raw().create_channel()?, device: device.clone() })
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and its CQ held this `Channel`.
        self.device.context().release(|provider| unsafe { provider.destroy_channel(self.handle) });
    }
}

/// The part of a CQ that its QPs keep alive.
pub(crate) struct CqCore {
    pub(crate) device: Device,
    pub(crate) handle: raw::CqHandle,
    pub(crate) registry: Registry,
    pub(crate) channel: Option<std::sync::Arc<Channel>>,
    pub(crate) id: ObjectId,
    pub(crate) set_aside: SetAside,
}

impl Drop for CqCore {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and every QP that used it held this `CqCore`.
        self.device.context().release(|provider| unsafe { provider.destroy_cq(self.handle) });
    }
}

crate::debug_as!(CqCore, |core| { id: core.id });
