//! Memory "on the device": a buffer of ours, under the rules of a ConnectX's.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::mem::offset_of;

use ferroce_abi::*;
use ferroce_provider::{Access, Errno, MrInit, Result};
use ferroce_soft::memory::check_memory;

use super::domain::Pd;
use super::memory::{access, register};
use crate::call::{input, require};
use crate::context::{Context, Resource};
use crate::explain::{Probe, Verb};
use crate::object::{Head, Object, Parts};

/// How much each context may allocate.
pub(super) const DEVICE_MEMORY_SIZE: usize = 256 << 10;

type Dm = Object<ibv_dm>;

pub(crate) struct Buffer {
    /// Words, so that atomics find it aligned.
    words: Box<[UnsafeCell<u64>]>,
    length: usize,
}

impl Head for ibv_dm {
    type Private = Buffer;
    const CONTEXT: usize = offset_of!(ibv_dm, context);
    const HANDLE: Option<usize> = Some(offset_of!(ibv_dm, handle));

    /// The provider has no part in it, so a forked child may have it, as it may on a NIC.
    fn require_usable(context: &Context) -> Result<()> {
        context.require_tables()
    }
}

impl Buffer {
    fn range(&self, offset: u64, length: usize) -> Result<*mut u8> {
        let inside = offset.checked_add(length as u64).is_some_and(|end| end <= self.length as u64);
        require(inside, Errno::EFAULT, "the range is outside the device memory")?;
        Ok(UnsafeCell::raw_get(self.words.as_ptr()).cast::<u8>().wrapping_add(offset as usize))
    }

    fn range_to_copy(&self, offset: u64, length: usize, host: *const c_void) -> Result<*mut u8> {
        let start = self.range(offset, length)?;
        let aligned = offset.is_multiple_of(4) && length.is_multiple_of(4);
        require(aligned, Errno::EINVAL, "device memory is copied in aligned 4-byte words")?;
        require(!host.is_null(), Errno::EINVAL, "the host's buffer is NULL")?;
        Ok(start)
    }
}

pub(super) unsafe extern "C" fn alloc_dm(context: *mut ibv_context, attr: *mut ibv_alloc_dm_attr) -> *mut ibv_dm {
    // SAFETY: the C contract.
    Verb("ibv_alloc_dm").pointer(|| unsafe {
        Dm::create(context, |context, _| {
            let &ibv_alloc_dm_attr { length, comp_mask, .. } = input(attr)?;
            require(comp_mask == 0 && length != 0, Errno::EINVAL, "comp_mask must be 0, and the length not")?;
            require(length <= DEVICE_MEMORY_SIZE, Errno::EINVAL, "the length exceeds max_dm_size")?;
            let taken = |resource: &Resource| if let Resource::DeviceMemory(bytes) = resource { *bytes } else { 0 };
            let taken: usize = context.objects().entries.values().map(|entry| taken(&entry.resource)).sum();
            require(taken + length <= DEVICE_MEMORY_SIZE, Errno::ENOMEM, "too little device memory is left")?;
            check_memory(length)?;
            let c = ibv_dm {
                memcpy_to_dm: Some(copy_to),
                memcpy_from_dm: Some(copy_from),
                comp_mask: IBV_DM_MASK_HANDLE,
                ..Default::default()
            };
            let words = (0..length.div_ceil(8)).map(|_| UnsafeCell::new(0)).collect();
            Ok(Parts {
                c,
                private: Buffer { words, length },
                resource: Resource::DeviceMemory(length),
                uses: Vec::new(),
            })
        })
    })
}

pub(super) unsafe extern "C" fn free_dm(dm: *mut ibv_dm) -> c_int {
    // SAFETY: the C contract.
    Verb("ibv_free_dm").errno(|| unsafe { Dm::destroy(dm) })
}

unsafe extern "C" fn copy_to(dm: *mut ibv_dm, offset: u64, host: *const c_void, length: usize) -> c_int {
    // SAFETY: the C contract, and our side's range is checked.
    Probe("ibv_memcpy_to_dm").errno(|| unsafe {
        Dm::of(dm)?.range_to_copy(offset, length, host).map(|to| to.copy_from(host.cast(), length))
    })
}

unsafe extern "C" fn copy_from(host: *mut c_void, dm: *mut ibv_dm, offset: u64, length: usize) -> c_int {
    // SAFETY: the C contract, and our side's range is checked.
    Probe("ibv_memcpy_from_dm").errno(|| unsafe {
        Dm::of(dm)?.range_to_copy(offset, length, host).map(|from| from.copy_to(host.cast(), length))
    })
}

pub(super) unsafe extern "C" fn reg_dm_mr(
    pd: *mut ibv_pd,
    dm: *mut ibv_dm,
    offset: u64,
    length: usize,
    flags: u32,
) -> *mut ibv_mr {
    // SAFETY: the C contract. The region keeps the buffer from being freed, and only raw pointers reach it.
    Verb("ibv_reg_dm_mr").pointer(|| unsafe {
        let (buffer, rights) = (Dm::within(dm, Pd::of(pd)?.context())?, access(flags)?);
        require(rights.contains(Access::ZERO_BASED), Errno::EINVAL, "device memory needs IBV_ACCESS_ZERO_BASED")?;
        let start = buffer.range(offset, length).map_err(|error| Errno::EINVAL.because(error.reason().to_owned()))?;
        let mut init = MrInit::new(start as u64, length as u64, rights - Access::ZERO_BASED);
        init.iova = 0;
        register(pd, init, Some(buffer.id))
    })
}
