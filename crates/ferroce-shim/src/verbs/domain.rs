//! Protection domains, and the parent and thread domains that wrap them.
//!
//! The last two are hints to a NIC's library about locks and allocation. We keep their lifetimes and take no hint.

use std::ffi::c_int;

use ferroce_abi::*;
use ferroce_provider::{Errno, PdHandle, Provider, Result};
use ferroce_soft::memory::check_memory;

use crate::call::{input, require};
use crate::context::{Context, Resource};
use crate::explain::Verb;
use crate::object::{Head, Object, Parts, head};

/// The most parent and thread domains of one context.
const MAX_HINTS: usize = 1 << 16;

pub(crate) type Pd = Object<ibv_pd>;

pub(crate) struct Domain {
    pub handle: PdHandle,
    is_parent: bool,
}

head!(ibv_pd, Domain, context, handle);
head!(ibv_td, (), context);

impl Pd {
    /// Makes an object in the domain `pd`.
    ///
    /// # Safety
    ///
    /// `pd` is null or alive.
    pub(super) unsafe fn create_in<C: Head>(
        pd: *mut ibv_pd,
        make: impl FnOnce(&Context, PdHandle, u64) -> Result<Parts<C>>,
    ) -> Result<*mut C> {
        // SAFETY: the caller's promise.
        unsafe {
            let pd = Self::within(pd, Self::of(pd)?.context())?;
            Object::create(pd.c_context(), |context, address| {
                let mut parts = make(context, pd.handle, address)?;
                parts.uses.extend(pd.kept_busy());
                Ok(parts)
            })
        }
    }

    /// The object that a member of this domain keeps busy, where the provider does not see to that.
    pub(super) fn kept_busy(&self) -> Option<u32> {
        self.is_parent.then_some(self.id)
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ferroce_ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    // SAFETY: the C contract.
    Verb("ibv_alloc_pd").pointer(|| unsafe {
        Pd::create(context, |context, _| {
            let handle = context.provider.alloc_pd()?;
            let private = Domain { handle, is_parent: false };
            Ok(Parts { c: ibv_pd::default(), private, resource: Resource::Pd(handle), uses: Vec::new() })
        })
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ferroce_ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: the C contract.
    Verb("ibv_dealloc_pd").errno(|| unsafe { Pd::destroy(pd) })
}

/// What a new parent or thread domain holds, if there is room for one.
fn hint(context: &Context) -> Result<Resource> {
    if context.objects().hints >= MAX_HINTS {
        let why = format!("all {MAX_HINTS} parent and thread domains of this context are in use");
        return Err(Errno::ENOMEM.because(why).at_limit());
    }
    check_memory(0).map(|()| Resource::Hint)
}

pub(crate) unsafe extern "C" fn alloc_parent_domain(
    context: *mut ibv_context,
    attr: *mut ibv_parent_domain_init_attr,
) -> *mut ibv_pd {
    // SAFETY: the C contract. Only members that every version of the struct has are read.
    Verb("ibv_alloc_parent_domain").pointer(|| unsafe {
        Pd::create(context, |context, _| {
            require(!attr.is_null(), Errno::EINVAL, "a parent domain needs attributes")?;
            // The last flag matters only in a confidential guest, so it is accepted and ignored.
            let known = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS
                | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT
                | IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC;
            require((*attr).comp_mask & !known == 0, Errno::EINVAL, "comp_mask has an unknown bit")?;
            let pd = Pd::within((*attr).pd, context)?;
            let mut uses = vec![pd.id];
            if !(*attr).td.is_null() {
                uses.push(Object::<ibv_td>::within((*attr).td, context)?.id);
            }
            let private = Domain { handle: pd.handle, is_parent: true };
            Ok(Parts { c: ibv_pd::default(), private, resource: hint(context)?, uses })
        })
    })
}

pub(crate) unsafe extern "C" fn alloc_td(context: *mut ibv_context, attr: *mut ibv_td_init_attr) -> *mut ibv_td {
    // SAFETY: the C contract.
    Verb("ibv_alloc_td").pointer(|| unsafe {
        Object::create(context, |context, _| {
            require(input(attr)?.comp_mask == 0, Errno::EINVAL, "comp_mask must be 0")?;
            Ok(Parts { c: ibv_td::default(), private: (), resource: hint(context)?, uses: Vec::new() })
        })
    })
}

pub(crate) unsafe extern "C" fn dealloc_td(td: *mut ibv_td) -> c_int {
    // SAFETY: the C contract.
    Verb("ibv_dealloc_td").errno(|| unsafe { Object::<ibv_td>::destroy(td) })
}
