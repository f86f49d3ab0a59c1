//! An open device: its identity, ports and asynchronous events.

mod presence;

use std::path::PathBuf;
use std::ptr;
use std::sync::{Arc, OnceLock, RwLock};

use ferroce_abi::*;
use ferroce_provider::{AsyncEvent, Capabilities, DeviceAttr, Errno, EventKind, GidEntry, PortAttr, Result};

use self::presence::Presence;
use crate::cm::VerbsCm;
use crate::discover::{DeviceList, OpenError};
use crate::library::Verbs;
use crate::sys::{EventFd, Explain, Outcome, created, found_event, status};
use crate::{mlx5, namespace, sysfs};

/// A device that libibverbs drives.
pub struct VerbsDevice {
    pub(crate) verbs: &'static Verbs,
    pub(crate) context: *mut ibv_context,
    pub(crate) attr: DeviceAttr,
    /// Its directory in sysfs.
    pub(crate) directory: PathBuf,
    pub(crate) cm: OnceLock<Arc<VerbsCm>>,
    pub(crate) presence: Presence,
    /// Set if libmlx5 drives the device.
    pub(crate) mlx5_create_qp: Option<mlx5::CreateQp>,
    /// Read-locked from a QP's destruction until its completions are gone. A new QP may have its number, and waits.
    pub(crate) purges: RwLock<()>,
}

// SAFETY: libibverbs may be called from any thread, on any object.
unsafe impl Send for VerbsDevice {}
// SAFETY: as above.
unsafe impl Sync for VerbsDevice {}

/// The drivers whose habits we rely on or work around.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Driver {
    ConnectX,
    SoftRoce,
    Other,
}

impl VerbsDevice {
    /// Opens the hardware device `name`, whatever the state of its ports.
    pub fn open(name: &str) -> Result<Self, OpenError> {
        Self::open_in(&DeviceList::hardware()?, name)
    }

    /// Opens a device of whichever libibverbs the process has, be it the stand-in from `ferroce run`.
    /// Tests reach the verbs that Soft-RoCE lacks in this way.
    pub fn open_even_stand_in(name: &str) -> Result<Self, OpenError> {
        Self::open_in(&DeviceList::any()?, name)
    }

    fn open_in(list: &DeviceList, name: &str) -> Result<Self, OpenError> {
        let (verbs, device) = (list.verbs, list.find(name)?);
        // SAFETY: the list keeps the device alive, and nobody writes these names.
        let (node, directory) = unsafe { (read_c_string(&(*device).dev_name), read_c_string(&(*device).ibdev_path)) };
        // SAFETY: as above.
        let context = created(unsafe { (verbs.ibv_open_device)(device) });
        let context = context.or_because(&format!("open {name}"), |errno| match errno {
            Errno::EACCES | Errno::EPERM => Some(format!("this user may not open /dev/infiniband/{node}")),
            Errno::ENOENT => {
                Some(format!("/dev/infiniband/{node} is missing, as in a container that was not given it"))
            }
            _ => None,
        })?;

        // SAFETY: as above.
        let mut this = Self::around(verbs, context, directory.into(), unsafe { mlx5::create_qp_of(device) });
        this.async_events().set_nonblocking().or_cannot("set up asynchronous events")?;
        this.attr = this.read_attr(name).or_cannot(&format!("query {name}"))?;
        if this.has(Capabilities::ATOMIC_WRITE) && !this.library_has_atomic_write() {
            this.attr.capabilities.remove(Capabilities::ATOMIC_WRITE);
        }
        Ok(this)
    }

    /// Takes over an open context. The attributes are left to the caller.
    pub(crate) fn around(
        verbs: &'static Verbs,
        context: *mut ibv_context,
        directory: PathBuf,
        mlx5_create_qp: Option<mlx5::CreateQp>,
    ) -> Self {
        let (attr, cm, purges) = Default::default();
        Self { verbs, context, attr, directory, cm, presence: Presence::new(), mlx5_create_qp, purges }
    }

    fn read_attr(&self, name: &str) -> Outcome<DeviceAttr> {
        let mut c = ibv_device_attr_ex::default();
        // SAFETY: the context is open, and the library is told the size of `c`.
        let comp_vectors = unsafe {
            let extended = verbs_get_ctx_op!(self.context, query_device_ex)
                .is_some_and(|query| query(self.context, ptr::null(), &mut c, size_of_val(&c)) == 0);
            if !extended {
                c = ibv_device_attr_ex::default();
                status((self.verbs.ibv_query_device)(self.context, &mut c.orig_attr))?;
            }
            (*self.context).num_comp_vectors
        };
        let mut attr = DeviceAttr::from(&c);
        attr.name = name.into();
        attr.numa_node = sysfs::numa_node(&self.directory);
        attr.comp_vectors = comp_vectors.cast_unsigned();
        Ok(attr)
    }

    pub(crate) fn has(&self, capability: Capabilities) -> bool {
        self.attr.capabilities.contains(capability)
    }

    pub(crate) fn driver(&self) -> Driver {
        match self.attr.vendor_id {
            0x00_02c9 => Driver::ConnectX,
            0xff_ffff => Driver::SoftRoce,
            _ => Driver::Other,
        }
    }

    pub(crate) fn read_port(&self, port: u8) -> Outcome<PortAttr> {
        let mut c = ibv_port_attr::default();
        // SAFETY: the context is open, and `c` is the largest version of the struct.
        status(unsafe { (self.verbs.ibv_query_port)(self.context, port, &mut c) })?;
        Ok((&c).into())
    }

    pub(crate) fn port(&self, port: u8) -> Result<PortAttr> {
        self.read_port(port).or_because("query a port", |_| crate::explain::port(&self.attr, port))
    }

    pub(crate) fn gid(&self, port: u8, index: u32) -> Result<Option<GidEntry>> {
        let mut c = ibv_gid_entry::default();
        // SAFETY: the context is open, and the library is told the size of `c`.
        let code =
            unsafe { (self.verbs._ibv_query_gid_ex)(self.context, port.into(), index, &mut c, 0, size_of_val(&c)) };
        match status(code) {
            Err(Errno::ENODATA) => Ok(None),
            outcome => outcome.map(|()| Some((&c).into())).or_cannot("read a GID"),
        }
    }

    pub(crate) fn gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        self.port(port)?;
        // One call returns the entries of all ports, and fails unless they fit.
        let room: Result<u32> = (1..=self.attr.ports).map(|port| Ok(self.port(port)?.gid_table_len)).sum();
        let mut table = vec![ibv_gid_entry::default(); room? as usize];
        let (entries, entry_size) = (table.as_mut_ptr(), size_of::<ibv_gid_entry>());
        // SAFETY: the context is open, and the library is told the sizes.
        let count = unsafe { (self.verbs._ibv_query_gid_table)(self.context, entries, table.len(), 0, entry_size) };
        table.truncate(usize::try_from(count).map_err(|_| Errno(-count as i32)).or_cannot("read the GID table")?);
        table.retain(|entry| entry.port_num == port.into());
        table.sort_by_key(|entry| entry.gid_index);
        let mut table: Vec<_> = table.iter().map(Into::into).collect();
        namespace::mark_foreign(&mut table);
        Ok(table)
    }

    pub(crate) fn async_events(&self) -> EventFd<'_> {
        // SAFETY: the descriptor is open as long as the context.
        unsafe { EventFd::new((*self.context).async_fd) }
    }

    /// The next waiting event of a kind that the vocabulary knows.
    pub(crate) fn read_async_event(&self) -> Result<Option<AsyncEvent>> {
        use EventKind::*;
        let mut c = ibv_async_event::default();
        // SAFETY: the kind says which member of the union is set, and destroying that object waits
        // for the acknowledgement.
        unsafe {
            while found_event((self.verbs.ibv_get_async_event)(self.context, &mut c))? {
                let event = EventKind::from_raw(c.event_type).map(|kind| {
                    let element = match kind {
                        CqError => (*c.element.cq).cq_context.addr(),
                        SrqError | SrqLimitReached => (*c.element.srq).srq_context.addr(),
                        QpFatal | QpRequestError | QpAccessError | CommEstablished | SqDrained | PathMigrated
                        | PathMigrationError | QpLastWqeReached => (*c.element.qp).qp_context.addr(),
                        PortActive | PortError | LidChange | PkeyChange | SmChange | ClientReregister | GidChange => {
                            c.element.port_num as usize
                        }
                        _ => 0,
                    };
                    AsyncEvent::new(kind, element as u64)
                });
                (self.verbs.ibv_ack_async_event)(&mut c);
                if c.event_type == IBV_EVENT_DEVICE_FATAL {
                    self.presence.set_lost();
                }
                if event.is_some() {
                    return Ok(event);
                }
            }
        }
        Ok(None)
    }
}

impl Drop for VerbsDevice {
    fn drop(&mut self) {
        // SAFETY: the context is ours, and its objects have been destroyed or leaked.
        unsafe { (self.verbs.ibv_close_device)(self.context) };
    }
}

impl std::fmt::Debug for VerbsDevice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("VerbsDevice").field(&self.attr.name).finish()
    }
}
