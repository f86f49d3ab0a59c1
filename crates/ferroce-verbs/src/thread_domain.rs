//! A thread domain, in which ConnectX gives a QP a doorbell of its own and posts to it without a lock.

use ferroce_abi::*;

use crate::device::VerbsDevice;
use crate::sys::{Outcome, created, driver_op};

pub(crate) struct ThreadDomain {
    td: *mut ibv_td,
    /// Stands for the protection domain when the QP is made.
    pub parent: *mut ibv_pd,
}

impl ThreadDomain {
    /// Fails where the driver has none, or its doorbells have run out.
    ///
    /// # Safety
    ///
    /// `pd` is a live one of `device`, and outlives the result.
    pub(crate) unsafe fn new(device: &VerbsDevice, pd: *mut ibv_pd) -> Outcome<Self> {
        // SAFETY: the context is open, and the caller vouches for the domain.
        unsafe {
            let alloc_parent = driver_op(verbs_get_ctx_op!(device.context, alloc_parent_domain))?;
            let alloc = driver_op(verbs_get_ctx_op!(device.context, alloc_td))?;
            let td = created(alloc(device.context, &mut Default::default()))?;
            let mut attr = ibv_parent_domain_init_attr { pd, td, ..Default::default() };
            let parent = created(alloc_parent(device.context, &mut attr)).inspect_err(|_| free_td(device, td))?;
            Ok(Self { td, parent })
        }
    }

    /// # Safety
    ///
    /// It is `device`'s, and its QP is gone.
    pub(crate) unsafe fn free(self, device: &VerbsDevice) {
        // SAFETY: the caller's promise. These fail only on a lost device, whose library then keeps its records.
        unsafe {
            (device.verbs.ibv_dealloc_pd)(self.parent);
            free_td(device, self.td);
        }
    }
}

/// # Safety
///
/// `td` is a live one of `device`, and is not used again.
unsafe fn free_td(device: &VerbsDevice, td: *mut ibv_td) {
    // SAFETY: the caller's promise.
    _ = unsafe { verbs_get_ctx_op!(device.context, dealloc_td).map(|free| free(td)) };
}
