//! A registration, and the memory that it keeps alive.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, OwnedFd};
use std::panic::AssertUnwindSafe;

use memmap2::MmapRaw;

use super::pool::Chunks;
use crate::{Access, Errno, Error, Pd, Result, raw};

/// What a region's bytes are.
pub(super) enum Backing {
    /// Private pages that only we can reach.
    Anonymous(MmapRaw),
    File {
        map: MmapRaw,
        writable: bool,
    },
    DmaBuf {
        fd: OwnedFd,
        offset: u64,
    },
    /// `_owner` is only ever dropped.
    Foreign {
        addr: usize,
        len: usize,
        _owner: AssertUnwindSafe<Box<dyn Any + Send + Sync>>,
    },
}

impl Backing {
    /// The first byte, if the CPU can address it.
    pub(super) fn base(&self) -> Option<*mut u8> {
        match self {
            Self::Anonymous(map) | Self::File { map, .. } => Some(map.as_mut_ptr()),
            Self::Foreign { addr, .. } => Some(std::ptr::with_exposed_provenance_mut(*addr)),
            Self::DmaBuf { .. } => None,
        }
    }

    /// The address that registration names. The provider makes a pointer of it again.
    pub(super) fn addr(&self) -> u64 {
        match self {
            Self::DmaBuf { offset, .. } => *offset,
            _ => self.base().map_or(0, |base| base.expose_provenance() as u64),
        }
    }
}

/// Memory and its registration. The memory is freed only after the device has let go of it.
pub(super) struct Region {
    pub(super) pd: Pd,
    /// `pd`'s device, kept here to save the data path two loads.
    pub(super) device_id: u64,
    pub(super) backing: ManuallyDrop<Backing>,
    pub(super) len: usize,
    pub(super) iova: u64,
    pub(super) access: Access,
    /// The latest registration. Its keys are void unless `registered`.
    pub(super) mr: raw::Mr,
    pub(super) registered: bool,
    /// Set if a [`Pool`](super::Pool) divides the region.
    pub(super) chunks: Option<Chunks>,
}

impl Region {
    /// Registers the first `len` bytes of `backing`.
    ///
    /// # Safety
    ///
    /// `backing` has that many. If `access` is more than `LOCAL_WRITE`, or there is an `iova`, no reference to them
    /// may be made while the registration lasts.
    pub(super) unsafe fn new(pd: &Pd, backing: Backing, len: usize, iova: Option<u64>, access: Access) -> Result<Self> {
        let mut region = Self {
            pd: pd.clone(),
            device_id: pd.context().id,
            iova: iova.unwrap_or(backing.addr()),
            backing: ManuallyDrop::new(backing),
            len,
            access,
            mr: raw::Mr { handle: raw::MrHandle(0), lkey: 0, rkey: 0 },
            registered: false,
            chunks: None,
        };
        // SAFETY: the caller's promise.
        unsafe { region.register() }?;
        Ok(region)
    }

    /// Registers the region as its fields describe it.
    ///
    /// # Safety
    ///
    /// As for [`new`](Self::new), and it is not registered now.
    pub(super) unsafe fn register(&mut self) -> Result<()> {
        let mut init = raw::MrInit::new(self.backing.addr(), self.len as u64, self.access);
        init.iova = self.iova;
        let (provider, pd) = (self.pd.provider(), self.pd.as_raw());
        // SAFETY: we hold the domain, and keep the memory until it is deregistered. The caller rules out references
        // that peers could violate; a `Buf` is moved away while requests use it.
        self.mr = unsafe {
            match &*self.backing {
                Backing::DmaBuf { fd, .. } => provider.reg_dmabuf_mr(pd, fd.as_fd(), &init),
                _ => provider.reg_mr(pd, &init),
            }
        }?;
        self.registered = true;
        self.pd.context().meters.resize_region(0, self.len);
        Ok(())
    }

    /// Ends the registration, if there is one.
    pub(super) fn deregister(&mut self) -> Result<()> {
        if self.registered {
            // SAFETY: the handle is live, and `&mut self` shows that no request holds the region.
            unsafe { self.pd.provider().dereg_mr(self.mr.handle) }?;
            self.registered = false;
            self.pd.context().meters.resize_region(self.len, 0);
        }
        Ok(())
    }

    /// Whether the CPU may write at the addresses by which requests name the region.
    ///
    /// ConnectX delivers a short message inside its completion, and libibverbs then copies it to the receive's
    /// address with no check of key or rights. It does the same for READs only on QPs that signal every request,
    /// which ours never do.
    #[inline]
    pub(super) fn takes_receives(&self) -> bool {
        self.access.contains(Access::LOCAL_WRITE)
            && self.backing.base().is_some_and(|base| base.addr() as u64 == self.iova)
    }

    /// The pointer to `len` bytes at `offset`, for the CPU to read or to write.
    #[inline]
    pub(super) fn locate(&self, offset: usize, len: usize, write: bool) -> Result<*mut u8> {
        if offset > self.len || len > self.len - offset {
            return Err(super::outside(offset as u128, offset as u128 + len as u128, self.len));
        }
        if write && matches!(*self.backing, Backing::File { writable: false, .. }) {
            return Err(Error::new(Errno::EACCES, "the file is mapped read-only; add Access::LOCAL_WRITE to write it"));
        }
        match self.backing.base() {
            Some(base) => Ok(base.wrapping_add(offset)),
            None => Err(Error::new(Errno::EFAULT, "the CPU cannot reach a dma-buf through its region")),
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.pd.context().in_owning_process() && self.deregister().is_ok() {
            // SAFETY: this is the only place that drops it.
            unsafe { ManuallyDrop::drop(&mut self.backing) };
        }
    }
}
