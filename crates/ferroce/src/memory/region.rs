//! A registration, and the memory that it keeps alive.

use std::any::{Any, type_name};
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, OwnedFd};
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex};

use memmap2::MmapRaw;

use super::owner::Owner;
use super::pool::Chunks;
use crate::{Access, Errno, Error, Pd, Result, lock, raw};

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
    Owned(Owner),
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
            Self::Owned(owner) => Some(owner.base),
            Self::Foreign { addr, .. } => Some(std::ptr::with_exposed_provenance_mut(*addr)),
            Self::DmaBuf { .. } => None,
        }
    }

    pub(super) fn is_writable(&self) -> bool {
        !matches!(self, Self::File { writable: false, .. } | Self::Owned(Owner { writable: false, .. }))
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
    /// Its registrations on other devices, one on each.
    others: Mutex<Vec<(Pd, raw::Mr)>>,
}

impl Region {
    /// Registers the first `len` bytes of `backing`.
    ///
    /// # Safety
    ///
    /// `backing` has that many. If `access` is more than `LOCAL_WRITE`, or there is an `iova`, no reference to them
    /// may be made while the registration lasts.
    pub(super) unsafe fn new(pd: &Pd, backing: Backing, len: usize, iova: Option<u64>, access: Access) -> Result<Self> {
        let mut region = Self::unregistered(pd, backing, len, iova, access);
        // SAFETY: the caller's promise.
        unsafe { region.register() }?;
        Ok(region)
    }

    pub(super) fn unregistered(pd: &Pd, backing: Backing, len: usize, iova: Option<u64>, access: Access) -> Self {
        Self {
            pd: pd.clone(),
            device_id: pd.context().id,
            iova: iova.unwrap_or(backing.addr()),
            backing: ManuallyDrop::new(backing),
            len,
            access,
            mr: raw::Mr { handle: raw::MrHandle(0), lkey: 0, rkey: 0 },
            registered: false,
            chunks: None,
            others: Mutex::default(),
        }
    }

    /// Registers the region as its fields describe it.
    ///
    /// # Safety
    ///
    /// As for [`new`](Self::new), and it is not registered now.
    pub(super) unsafe fn register(&mut self) -> Result<()> {
        // SAFETY: the caller's promise.
        self.mr = unsafe { self.reg_mr(&self.pd) }?;
        self.registered = true;
        self.pd.context().meters.resize_region(0, self.len);
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`new`](Self::new), and [`deregister`](Self::deregister) will find the result, with `pd`.
    unsafe fn reg_mr(&self, pd: &Pd) -> Result<raw::Mr> {
        // Devices refuse an empty region. An `Owner` has a byte to spare for that.
        let mut init = raw::MrInit::new(self.backing.addr(), self.len.max(1) as u64, self.access);
        init.iova = self.iova;
        let (provider, pd) = (pd.provider(), pd.as_raw());
        // SAFETY: we hold the domain, and keep the memory until it is deregistered. The caller rules out references
        // that peers could violate; a `Buf` is moved away while requests use it.
        Ok(unsafe {
            match &*self.backing {
                Backing::DmaBuf { fd, .. } => provider.reg_dmabuf_mr(pd, fd.as_fd(), &init),
                _ => provider.reg_mr(pd, &init),
            }
        }?)
    }

    /// Its registration in `pd`, which is made now if it has none on that device and `may_register`.
    pub(super) fn mr_in(&self, pd: &Pd, may_register: bool) -> Result<raw::Mr> {
        if !self.registered {
            return Err(Error::invalid("the memory lost its registration in a failed call; reregister it"));
        }
        let mut others = lock(&self.others);
        let on_device =
            |(other, mr): (&Pd, &raw::Mr)| (other.context().id == pd.context().id).then(|| (other.is(pd), *mr));
        match on_device((&self.pd, &self.mr)).or_else(|| others.iter().find_map(|(other, mr)| on_device((other, mr)))) {
            Some((true, mr)) => Ok(mr),
            Some(_) => Err(Error::invalid("the memory is registered in another protection domain of this device")),
            None if may_register => {
                // SAFETY: it has the same range and rights as the first, and is recorded at once.
                let mr = unsafe { self.reg_mr(pd) }?;
                others.push((pd.clone(), mr));
                pd.context().meters.resize_region(0, self.len);
                Ok(mr)
            }
            None => Err(Error::invalid("the exposed memory is registered with another Device; call register_in")),
        }
    }

    /// Its key on a device other than `pd`'s.
    #[inline(never)]
    pub(super) fn lkey_on(&self, device_id: u64) -> Option<u32> {
        lock(&self.others).iter().find(|(pd, _)| pd.context().id == device_id).map(|(_, mr)| mr.lkey)
    }

    /// Ends the registrations on other devices.
    pub(super) fn deregister_others(&mut self) -> Result<()> {
        let mut others = lock(&self.others);
        while let Some((pd, mr)) = others.last() {
            // SAFETY: the handle is live, and `&mut self` shows that no request holds the region.
            unsafe { pd.provider().dereg_mr(mr.handle) }?;
            pd.context().meters.resize_region(self.len, 0);
            others.pop();
        }
        Ok(())
    }

    /// Ends the registration and returns the program's value, if that is a `T` and `this` is the only holder.
    /// The caller must then drop `this` without touching the bytes.
    pub(super) fn take_owner<T: 'static>(this: &mut Arc<Self>) -> Result<T> {
        if !matches!(&*this.backing, Backing::Owned(owner) if owner.is::<T>()) {
            return Err(Error::invalid(format!("the memory was not registered from a {}", type_name::<T>())));
        }
        let busy = || Error::new(Errno::EBUSY, "another part or view of the memory exists, perhaps in flight");
        let region = Arc::get_mut(this).ok_or_else(busy)?;
        region.deregister()?;
        let Backing::Owned(owner) = &mut *region.backing else { unreachable!("checked above") };
        // SAFETY: the device has let go of the bytes, and the caller is their only other user.
        Ok(unsafe { owner.take() }.expect("checked above"))
    }

    /// Ends all its registrations.
    pub(super) fn deregister(&mut self) -> Result<()> {
        self.deregister_others()?;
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

    #[cold]
    pub(super) fn read_only(&self) -> Error {
        Error::new(
            Errno::EACCES,
            match *self.backing {
                Backing::File { .. } => "the file is mapped read-only; add Access::LOCAL_WRITE to write it",
                _ => "the memory is shared, and so read-only",
            },
        )
    }

    /// The pointer to `len` bytes at `offset`, for the CPU to read or to write.
    #[inline]
    pub(super) fn locate(&self, offset: usize, len: usize, write: bool) -> Result<*mut u8> {
        if offset > self.len || len > self.len - offset {
            return Err(super::outside(offset as u128, offset as u128 + len as u128, self.len));
        }
        if write && !self.backing.is_writable() {
            return Err(self.read_only());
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
