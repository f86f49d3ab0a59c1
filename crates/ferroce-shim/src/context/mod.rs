//! An open device, and its account of the objects that belong to it.

use std::cell::UnsafeCell;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Weak};

use ferroce_abi::*;
use ferroce_provider::{
    AhHandle, ChannelHandle, CqHandle, DeviceAttr, Errno, Error, Gid, MrHandle, MrInit, MwHandle, PdHandle, Provider,
    QpHandle, Result, SrqHandle,
};
use ferroce_soft::descriptors::above_standard;
use ferroce_soft::findings::PerProcess;
use ferroce_soft::{Config, SoftDevice, fork};

use crate::call::{self, lock};
use crate::{explain, pinned};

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
    /// By the object's address.
    unacknowledged: Mutex<HashMap<u64, Debt>>,
    acknowledged: Condvar,
    /// Stands for the kernel's command descriptor, which programs may duplicate or examine.
    command: File,
    /// The [`fork::generation`] of the process that opened it.
    generation: u32,
}

// SAFETY: the C part is written only before the context is shared.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// The events of an object that were read less those that were acknowledged.
#[derive(Default)]
struct Debt {
    events: i64,
    is_of_cq: bool,
}

/// Where an event has come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    CompletionChannel,
    Device,
}

/// What an object holds on to.
pub(crate) enum Resource {
    Qp {
        handle: QpHandle,
        groups: Vec<(Gid, u16)>,
    },
    Ah(AhHandle),
    Mw(MwHandle),
    Mr {
        handle: MrHandle,
        lkey: u32,
        pd: PdHandle,
        init: Box<MrInit>,
    },
    Srq(SrqHandle),
    Cq(CqHandle),
    Channel(ChannelHandle),
    Pd(PdHandle),
    /// This many bytes of the device's memory.
    DeviceMemory(usize),
    /// A parent or thread domain, of which the provider knows nothing.
    Hint,
}

impl Resource {
    /// Users come before what they use.
    fn order(&self) -> u8 {
        match self {
            Self::Qp { .. } | Self::Ah(_) => 0,
            Self::Mw(_) | Self::Srq(_) => 1,
            Self::Mr { .. } | Self::Cq(_) => 2,
            Self::Channel(_) | Self::Pd(_) | Self::DeviceMemory(_) | Self::Hint => 3,
        }
    }
}

pub(crate) struct Entry {
    pub resource: Resource,
    /// The objects that it keeps busy without the provider knowing.
    uses: Box<[u32]>,
    users: u32,
}

/// A context's live objects, by the number in their C `handle`.
#[derive(Default)]
pub(crate) struct Objects {
    pub entries: BTreeMap<u32, Entry>,
    next: u32,
    /// How many of them are a [`Resource::Hint`].
    pub hints: usize,
}

impl Objects {
    pub(crate) fn add(&mut self, resource: Resource, uses: Vec<u32>) -> u32 {
        while self.entries.contains_key(&self.next) {
            self.next = self.next.wrapping_add(1);
        }
        let id = self.next;
        self.next = id.wrapping_add(1);
        self.hints += usize::from(matches!(resource, Resource::Hint));
        self.entries.insert(id, Entry { resource, uses: Box::default(), users: 0 });
        self.set_uses(id, uses);
        id
    }

    pub(crate) fn set_uses(&mut self, id: u32, uses: Vec<u32>) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let old = std::mem::replace(&mut entry.uses, uses.as_slice().into());
        for (used, change) in old.into_iter().map(|id| (id, -1)).chain(uses.into_iter().map(|id| (id, 1))) {
            self.entries.entry(used).and_modify(|entry| entry.users = entry.users.saturating_add_signed(change));
        }
    }

    pub(crate) fn resource(&mut self, id: u32) -> Option<&mut Resource> {
        self.entries.get_mut(&id).map(|entry| &mut entry.resource)
    }
}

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
            unacknowledged: Mutex::default(),
            acknowledged: Condvar::new(),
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
                    // SAFETY: the QP was in the account, so it is alive.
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

    /// As [`require_own`](Self::require_own), but lets a child keep the accounts if the fork caught nobody at them.
    pub(crate) fn require_accounts(&self) -> Result<()> {
        let are_free = || self.objects.try_lock().is_ok() && self.unacknowledged.try_lock().is_ok();
        self.require_own().or_else(|inherited| if are_free() { Ok(()) } else { Err(inherited) })
    }

    pub(crate) fn objects(&self) -> MutexGuard<'_, Objects> {
        lock(&self.objects)
    }

    /// As [`objects`](Self::objects), for a caller that may have interrupted the holder.
    pub(crate) fn try_objects(&self) -> Option<MutexGuard<'_, Objects>> {
        self.objects.try_lock().ok()
    }

    /// Destroys an object in the provider, and takes it out of the account.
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
        // SAFETY: a resource is in the account from its creation until this has succeeded.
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

    /// Takes an event, and counts it against the object that `about` names, if any.
    ///
    /// One lock covers both steps, so that a thread that destroys the object cannot slip between them.
    pub(crate) fn take_event<E>(
        &self,
        source: Source,
        take: impl FnOnce() -> Result<Option<E>>,
        about: impl FnOnce(&E) -> Option<u64>,
    ) -> Result<Option<E>> {
        self.require_own()?;
        let mut unacknowledged = lock(&self.unacknowledged);
        let event = take()?;
        if let Some(object) = event.as_ref().and_then(about) {
            let debt = unacknowledged.entry(object).or_default();
            debt.events += 1;
            debt.is_of_cq |= source == Source::CompletionChannel;
        }
        Ok(event)
    }

    pub(crate) fn acknowledge(&self, source: Source, object: u64, events: u32) -> Result<()> {
        self.require_own()?;
        let mut unacknowledged = lock(&self.unacknowledged);
        let debt = unacknowledged.entry(object).or_default();
        debt.events -= i64::from(events);
        debt.is_of_cq |= source == Source::CompletionChannel;
        self.acknowledged.notify_all();
        Ok(())
    }

    /// Waits until an object's events are acknowledged, each exactly once, as libibverbs does.
    pub(crate) fn await_acknowledgements(&self, kind: &str, object: u64) {
        let owed = |debts: &HashMap<u64, Debt>| debts.get(&object).map_or(0, |debt| debt.events);
        let describe = |debts: &HashMap<u64, Debt>| {
            let is_cq = debts.get(&object).is_some_and(|debt| debt.is_of_cq);
            let is_opposite = |debt: &Debt| is_cq && debt.is_of_cq && debt.events.signum() == -owed(debts).signum();
            let mistaken = debts.iter().find(|(_, debt)| is_opposite(debt));
            (format!("{kind} {object:#x}"), mistaken.map(|(&cq, debt)| (cq, debt.events)))
        };
        explain::await_acknowledgements(&self.acknowledged, lock(&self.unacknowledged), owed, describe).remove(&object);
    }
}
