//! An open device.

mod events;
mod objects;

use std::cell::UnsafeCell;
use std::fs::File;
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use ferroce_abi::*;
use ferroce_provider::{DeviceAttr, Errno, Error, Provider, Result};
use ferroce_soft::descriptors::above_standard;
use ferroce_soft::findings::PerProcess;
use ferroce_soft::{Config, SoftDevice, fork};

pub(crate) use self::events::Source;
use self::events::Unacknowledged;
pub(crate) use self::objects::Resource;
use self::objects::{Entry, Objects};
use crate::call::{self, lock};
use crate::pinned;

static OPEN: PerProcess<Mutex<Vec<Weak<Context>>>> = PerProcess::new();

/// The contexts that this process has opened and not closed.
pub(crate) fn all_open() -> Vec<Arc<Context>> {
    lock(OPEN.get()).iter().filter_map(Weak::upgrade).collect()
}

/// The context at this address, unless it has been closed.
pub(crate) fn find_open(context: *const Context) -> Option<Arc<Context>> {
    lock(OPEN.get()).iter().find(|open| open.as_ptr() == context)?.upgrade()
}

#[repr(C)]
pub(crate) struct Context {
    c: UnsafeCell<verbs_context>,
    pub provider: SoftDevice,
    pub device: DeviceAttr,
    objects: Mutex<Objects>,
    events: Unacknowledged,
    /// Stands for the kernel's command descriptor, which programs may duplicate or examine.
    command: File,
    /// The [`fork::generation`] of the process that opened it.
    generation: u32,
}

// SAFETY: the C part is written only before the context is shared.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// `c` has the functions that the inline verbs call.
    pub(crate) fn open(device: *mut ibv_device, name: &str, mut c: verbs_context) -> Result<*mut ibv_context> {
        let config = Config::from_env()?;
        let provider = SoftDevice::open(&config, name)?;
        let attr = provider.query_device()?;
        let command =
            above_standard(|| File::open("/dev/null")).map_err(|error| Error::os("cannot open /dev/null", &error))?;
        c.context.device = device;
        c.context.cmd_fd = command.as_raw_fd();
        c.context.async_fd = provider.async_fd().unwrap_or(-1);
        c.context.num_comp_vectors = attr.comp_vectors as i32;
        let context = Arc::new(Self {
            c: UnsafeCell::new(c),
            provider,
            device: attr,
            objects: Mutex::default(),
            events: Unacknowledged::default(),
            command,
            generation: fork::generation(),
        });
        let mut open = lock(OPEN.get());
        open.retain(|context| context.strong_count() > 0);
        open.push(Arc::downgrade(&context));
        Ok(Arc::into_raw(context).cast_mut().wrapping_byte_add(offset_of!(verbs_context, context)).cast())
    }

    /// The context behind a C pointer.
    ///
    /// # Safety
    ///
    /// `context` is null, or came from [`open`](Self::open) and stays open while the result is used.
    #[inline]
    pub(crate) unsafe fn of<'a>(context: *mut ibv_context) -> Result<&'a Self> {
        if context.is_null() {
            return Err(call::null_argument());
        }
        // SAFETY: the caller's promise; this undoes the step in `open`.
        Ok(unsafe { &*context.byte_sub(offset_of!(verbs_context, context)).cast() })
    }

    /// Destroys what the program left, as the kernel does. Their C structs are leaked, as by the real library.
    ///
    /// # Safety
    ///
    /// As for [`of`](Self::of), and neither the context nor its objects are used again.
    pub(crate) unsafe fn close(context: *mut ibv_context) -> Result<()> {
        // SAFETY: the caller's promise; this takes back the reference that `open` gave out.
        let context = unsafe {
            Self::of(context)?;
            Arc::from_raw(context.byte_sub(offset_of!(verbs_context, context)).cast::<Self>())
        };
        if context.require_own().is_err() {
            // The fork may have caught another thread halfway through a change, so not even a drop is safe.
            std::mem::forget(context);
            return Ok(());
        }
        let mut objects = context.objects();
        let mut left: Vec<_> = std::mem::take(&mut objects.entries).into_iter().collect();
        left.sort_by_key(|(_, entry)| entry.resource.order());
        for (_, Entry { resource, .. }) in left {
            if let Resource::Qp { handle, groups, .. } = &resource {
                for &(group, lid) in groups {
                    // SAFETY: the QP was in the table, so it is alive.
                    let _ = unsafe { context.provider.detach_mcast(*handle, group, lid) };
                }
            }
            let _ = context.release(&resource);
        }
        Ok(())
    }

    /// Fails in a forked child, which must not take our locks: a thread that it lacks may have held them.
    pub(crate) fn require_own(&self) -> Result<()> {
        let inherited = "this device was opened before a fork; the child must open its own";
        call::require(self.generation == fork::generation(), Errno::EIO, inherited)
    }

    /// As [`require_own`](Self::require_own), but lets a child use the tables if no thread held their locks at the
    /// fork.
    pub(crate) fn require_tables(&self) -> Result<()> {
        let are_free = || self.objects.try_lock().is_ok() && self.events.is_unlocked();
        self.require_own().or_else(|inherited| if are_free() { Ok(()) } else { Err(inherited) })
    }

    pub(crate) fn objects(&self) -> MutexGuard<'_, Objects> {
        lock(&self.objects)
    }

    /// As [`objects`](Self::objects), for a caller that may have interrupted the holder.
    pub(crate) fn try_objects(&self) -> Option<MutexGuard<'_, Objects>> {
        self.objects.try_lock().ok()
    }

    /// Destroys an object in the provider, and takes it out of the table.
    pub(crate) fn remove(&self, id: u32) -> Result<()> {
        let mut objects = self.objects();
        let entry = objects.entries.get(&id).ok_or_else(|| Errno::ENOENT.because("the object is already destroyed"))?;
        call::require(entry.users == 0, Errno::EBUSY, "other objects still use this one, and must be destroyed first")?;
        self.release(&entry.resource)?;
        objects.hints -= usize::from(matches!(entry.resource, Resource::Hint));
        objects.set_uses(id, Vec::new());
        objects.entries.remove(&id);
        Ok(())
    }

    fn release(&self, resource: &Resource) -> Result<()> {
        let provider = &self.provider;
        // SAFETY: a resource is in the table from its creation until this has succeeded.
        unsafe {
            match *resource {
                Resource::Qp { handle, .. } => provider.destroy_qp(handle),
                Resource::Ah(handle) => provider.destroy_ah(handle),
                Resource::Mw(handle) => provider.dealloc_mw(handle),
                Resource::Mr { handle, ref init, .. } => {
                    provider.dereg_mr(handle).map(|()| pinned::remove(provider, init))
                }
                Resource::Srq(handle) => provider.destroy_srq(handle),
                Resource::Cq(handle) => provider.destroy_cq(handle),
                Resource::Channel(handle) => provider.destroy_channel(handle),
                Resource::Pd(handle) => provider.dealloc_pd(handle),
                Resource::DeviceMemory(_) | Resource::Hint => Ok(()),
            }
        }
    }

    /// Takes an event, which must be acknowledged before the object that `about` names can be destroyed.
    pub(crate) fn take_event<E>(
        &self,
        source: Source,
        take: impl FnOnce() -> Result<Option<E>>,
        about: impl FnOnce(&E) -> Option<u64>,
    ) -> Result<Option<E>> {
        self.require_own().and_then(|()| self.events.take(source, take, about))
    }

    pub(crate) fn acknowledge(&self, source: Source, object: u64, events: u32) -> Result<()> {
        self.require_own().map(|()| self.events.acknowledge(source, object, events))
    }

    pub(crate) fn await_acknowledgements(&self, kind: &str, object: u64) {
        self.events.wait(kind, object);
    }
}
