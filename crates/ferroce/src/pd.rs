//! Protection domains.

use std::sync::{Arc, Mutex, Weak};

use crate::device::Context;
use crate::{Device, Result, raw};

/// A protection domain: QPs use, and serve to their peers, only the memory of their own. Clones are the same domain.
#[doc(alias("ibv_pd", "ProtectionDomain"))]
#[derive(Clone)]
pub struct Pd(Arc<Domain>);

struct Domain {
    device: Device,
    handle: raw::PdHandle,
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and everything that used it held this `Domain`.
        self.device.context().release(|provider| unsafe { provider.dealloc_pd(self.handle) });
    }
}

crate::debug_as!(Pd, |pd| { device: pd.device().name() });

impl Device {
    /// Makes a protection domain.
    #[doc(alias = "ibv_alloc_pd")]
    pub fn alloc_pd(&self) -> Result<Pd> {
        Pd::new(self)
    }
}

impl Pd {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        Ok(Self(Arc::new(Domain { handle: device.as_raw().alloc_pd()?, device: device.clone() })))
    }

    /// The domain that all of a device's connections share unless the program names one, while anything uses it.
    pub(crate) fn default_of(device: &Device) -> Result<Self> {
        static DOMAINS: Mutex<Vec<(u64, Weak<Domain>)>> = Mutex::new(Vec::new());
        let (mut domains, id) = (crate::lock(&DOMAINS), device.context().id);
        if let Some(domain) = domains.iter().filter(|entry| entry.0 == id).find_map(|entry| entry.1.upgrade()) {
            return Ok(Self(domain));
        }
        let pd = Self::new(device)?;
        domains.retain(|entry| entry.1.strong_count() > 0);
        domains.push((id, Arc::downgrade(&pd.0)));
        Ok(pd)
    }

    #[inline]
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn context(&self) -> &Context {
        self.0.device.context()
    }

    pub(crate) fn provider(&self) -> &dyn raw::Provider {
        &*self.context().provider
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The provider's handle; see [`raw`].
    pub fn as_raw(&self) -> raw::PdHandle {
        self.0.handle
    }
}
