//! Memory windows.

use std::sync::{Arc, Mutex};

use super::region::Region;
use crate::{Access, Errno, Error, Local, MwType, Pd, Refused, RemoteRegion, Result, Span, lock, raw};

/// A second key to part of an [`Exposed`](crate::Exposed), which is granted and withdrawn without registering.
///
/// [`Qp::bind`](crate::Qp::bind) binds it. Dropping it ends the access, but only once the completions of its binds
/// have been polled; [`close`](Self::close) makes sure. It keeps the memory that it was last bound to registered until
/// it is dropped or bound elsewhere.
#[doc(alias("ibv_mw", "MemoryWindow"))]
pub struct Window {
    shared: Arc<Shared>,
    mw_type: MwType,
    rkey: u32,
}

struct Shared {
    pd: Pd,
    handle: raw::MwHandle,
    closed: bool,
    /// The regions that the window may be bound to. A device refuses to deregister those.
    regions: Mutex<Vec<Arc<Region>>>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        if !self.closed {
            // SAFETY: the handle is ours, and every request that names it held this `Shared`.
            self.pd.context().release(|provider| unsafe { provider.dealloc_mw(self.handle) });
        }
    }
}

crate::debug_as!(Window, |window| { mw_type: window.mw_type, rkey: window.rkey });

impl Window {
    pub(crate) fn new(pd: &Pd, mw_type: MwType) -> Result<Self> {
        // SAFETY: the domain is live.
        let raw::Mw { handle, rkey } = unsafe { pd.provider().alloc_mw(pd.as_raw(), mw_type) }?;
        Ok(Self {
            shared: Arc::new(Shared { pd: pd.clone(), handle, closed: false, regions: Mutex::default() }),
            mw_type,
            rkey,
        })
    }

    /// Its type.
    pub fn mw_type(&self) -> MwType {
        self.mw_type
    }

    /// The key of the latest bind that was posted.
    pub fn rkey(&self) -> u32 {
        self.rkey
    }

    /// The provider's handle; see [`raw`].
    pub fn as_raw(&self) -> raw::MwHandle {
        self.shared.handle
    }

    /// Ends the window. Once this succeeds, peers have no access through it.
    ///
    /// Fails with `EBUSY` until the completions of its binds have been polled.
    #[doc(alias = "ibv_dealloc_mw")]
    pub fn close(mut self) -> Result<(), Refused<Self>> {
        let closed = match Arc::get_mut(&mut self.shared) {
            None => Err(Errno::EBUSY.because("a bind of the window is still in flight; poll its CQ")),
            // SAFETY: the handle is ours, and no request names it.
            Some(shared) => unsafe { shared.pd.provider().dealloc_mw(shared.handle) }.map(|()| shared.closed = true),
        };
        closed.map_err(|error| Refused { error: error.into(), value: self })
    }

    /// Has `post` post a bind to `span` on a QP of the given device, and takes the new key if it succeeds.
    pub(crate) fn bind(
        &mut self,
        device_id: u64,
        span: Span,
        access: Access,
        post: impl FnOnce(Span, &(Binding, raw::Bind)) -> Result<()>,
    ) -> Result<RemoteRegion> {
        if span.region.device_id != device_id || self.shared.pd.context().id != device_id {
            return Err(Error::invalid("the window, the memory and the QP must belong to one Device"));
        }
        let (rkey, addr, len) = (raw::next_rkey(self.rkey), span.iova(), span.range.len());
        let mr = Some(span.region.mr.handle);
        let bind = raw::Bind { mw: self.shared.handle, rkey, mr, addr, length: len as u64, access };
        post(span, &(Binding(Arc::clone(&self.shared)), bind))?;
        self.rkey = rkey;
        Ok(RemoteRegion::new(if access.contains(Access::ZERO_BASED) { 0 } else { addr }, len, rkey))
    }
}

/// A bind in flight, which keeps its window alive.
#[derive(Clone)]
pub(crate) struct Binding(Arc<Shared>);

impl Binding {
    /// Records that the bind to `target` took effect or, unless `certain`, that it may have.
    pub(crate) fn settle(self, target: &Local, certain: bool) {
        let Local::Span(span) = target else { return };
        let mut regions = lock(&self.0.regions);
        if certain {
            regions.clear();
        }
        if !span.range.is_empty() {
            regions.push(Arc::clone(&span.region));
        }
    }
}
