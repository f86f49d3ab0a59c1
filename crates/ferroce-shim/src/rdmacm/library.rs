//! What all identifiers of a process share: the open devices, and one lock.

use std::collections::HashMap;
use std::ffi::c_int;
use std::ptr;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

use ferroce_abi::{ibv_context, ibv_device, ibv_pd, rdma_event_channel};
use ferroce_provider::cm::{CmId, CmRoute, ConnectionManager};
use ferroce_provider::{DeviceAttr, Errno, PdHandle, Provider, Result};
use ferroce_soft::SoftDevice;
use ferroce_soft::findings::PerProcess;

use super::channel::Channel;
use super::id::Id;
use super::made;
use crate::context::Context;
use crate::device::{ferroce_ibv_free_device_list, ferroce_ibv_get_device_list, ferroce_ibv_open_device};
use crate::verbs::ferroce_ibv_alloc_pd;
use crate::{call, explain};

/// A device that identifiers can be bound to.
pub(super) struct Device {
    pub(super) context: *mut ibv_context,
    name: &'static str,
    pub(super) provider: &'static dyn Provider,
    /// The same, for what only the soft device has.
    soft: &'static SoftDevice,
    /// The protection domain of programs that bring none.
    pub(super) pd: *mut ibv_pd,
    pub(super) rsocket_pd: PdHandle,
}

/// Never freed: programs keep using `id->verbs` after their last identifier is gone.
pub(super) struct Library {
    /// Every device, open.
    contexts: Vec<*mut ibv_context>,
    /// Those that identifiers are bound to: one for each NIC, under its first name.
    devices: Vec<Device>,
    pub(super) cm: Arc<dyn ConnectionManager>,
    pub(super) limits: DeviceAttr,
    objects: Mutex<Objects>,
    acknowledged: Condvar,
}

// SAFETY: contexts and protection domains are thread-safe, and identifiers are reached only under the lock.
unsafe impl Sync for Library {}

/// The live objects. Holding these is what allows access to an [`Id`].
#[derive(Default)]
pub(super) struct Objects {
    pub(super) channels: HashMap<*mut rdma_event_channel, Channel>,
    pub(super) ids: HashMap<CmId, *mut Id>,
}

impl Library {
    /// This process's state, made on first use. A forked child makes its own.
    pub(super) fn get() -> Result<&'static Self> {
        static CURRENT: PerProcess<Mutex<Option<&Library>>> = PerProcess::new();
        let mut current = call::lock(CURRENT.get());
        match *current {
            Some(library) => Ok(library),
            None => Ok(current.insert(Box::leak(Box::new(Self::open()?)))),
        }
    }

    fn open() -> Result<Self> {
        let mut count = 0;
        // SAFETY: the list has `count` devices, and a context that is never closed lives for ever.
        unsafe {
            let list = made(ferroce_ibv_get_device_list(&mut count))?;
            let open = |&device: &*mut ibv_device| made(ferroce_ibv_open_device(device));
            let contexts: Result<Vec<_>> = std::slice::from_raw_parts(list, count as usize).iter().map(open).collect();
            ferroce_ibv_free_device_list(list);
            let contexts = contexts?;
            let first = *contexts.first().ok_or_else(|| Errno::ENODEV.because("there is no RDMA device"))?;
            let provider = &Context::of(first)?.provider;
            let device = |&context: &*mut ibv_context| {
                let Context { provider, device, .. } = Context::of(context)?;
                let (pd, rsocket_pd) = (made(ferroce_ibv_alloc_pd(context))?, provider.alloc_pd()?);
                Ok(Device { context, name: &device.name, provider, soft: provider, pd, rsocket_pd })
            };
            Ok(Self {
                devices: contexts.iter().take(provider.nic_count()).map(device).collect::<Result<_>>()?,
                contexts,
                cm: provider.connection_manager()?,
                limits: provider.query_device()?,
                objects: Mutex::default(),
                acknowledged: Condvar::new(),
            })
        }
    }

    /// The device that a route leads through.
    pub(super) fn device(&self, route: &CmRoute) -> Option<&Device> {
        self.devices.iter().find(|device| Some(device.name) == route.device.as_deref())
    }

    /// The provider of each NIC. The first manages the connections of all.
    pub(super) fn providers(&self) -> impl Iterator<Item = &'static SoftDevice> {
        self.devices.iter().map(|device| device.soft)
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Objects> {
        call::lock(&self.objects)
    }

    pub(super) fn note_acknowledgement(&self) {
        self.acknowledged.notify_all();
    }

    /// Waits until the program has acknowledged every event of `id` that it has got so far.
    ///
    /// # Safety
    ///
    /// `id` is live, and no other thread destroys it meanwhile.
    pub(super) unsafe fn await_acknowledgements(&self, id: *const Id) {
        let objects = self.lock();
        // SAFETY: the caller's promise; the lock is held at each access.
        let reported = unsafe { (*id).events_reported };
        // SAFETY: as above.
        let outstanding = |_: &_| reported.saturating_sub(unsafe { (*id).events_acknowledged }) as i64;
        let describe = |_: &_| (format!("rdma_cm_id {id:p}"), None);
        drop(explain::await_acknowledgements(&self.acknowledged, objects, outstanding, describe));
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_rdma_get_devices(count: *mut c_int) -> *mut *mut ibv_context {
    // SAFETY: the C contract, under which `count` may be null. The zeroed list has room for a null at its end.
    call::pointer(|| unsafe {
        let _ = call::output(count, 0);
        let contexts = &Library::get()?.contexts;
        let list = made(libc::calloc(contexts.len() + 1, size_of::<*mut ibv_context>()).cast())?;
        ptr::copy_nonoverlapping(contexts.as_ptr(), list, contexts.len());
        let _ = call::output(count, contexts.len() as c_int);
        Ok(list)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_rdma_free_devices(list: *mut *mut ibv_context) {
    // SAFETY: the C contract.
    unsafe { libc::free(list.cast()) }
}
