//! The connection manager, over librdmacm.
//!
//! librdmacm serves the whole host, so an identifier may come to rest on any device; its route
//! tells which. The library does not lock an identifier against the thread that reads its events.
//! One lock here covers every call instead, and no call blocks while it is held.

use std::collections::HashMap;
use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferroce_abi::*;
use ferroce_provider::cm::{
    CmChannel, CmEvent, CmEventKind, CmId, CmOption, CmRoute, ConnParam, ConnectionManager, PortSpace,
};
use ferroce_provider::{Errno, Error, Mtu, QpAttr, QpState, Result};

use crate::library::Rdmacm;
use crate::sys::{EventFd, Explain, created, found_event, lock, status};

pub(crate) struct VerbsCm {
    library: &'static Rdmacm,
    objects: Mutex<Objects>,
}

/// The live objects by handle. A handle is never used twice, so a stale one finds nothing.
#[derive(Default)]
struct Objects {
    ids: HashMap<CmId, Id>,
    channels: HashMap<CmChannel, Arc<Channel>>,
}

/// Shared with the threads that wait on it, so that its descriptor outlives their wait.
struct Channel {
    library: &'static Rdmacm,
    raw: *mut rdma_event_channel,
    fd: RawFd,
}

/// The C identifier's `context` is its handle.
struct Id {
    raw: *mut rdma_cm_id,
    channel: Arc<Channel>,
}

// SAFETY: librdmacm's objects belong to no thread, and are only used under the manager's lock.
unsafe impl Send for Id {}
// SAFETY: as above.
unsafe impl Send for Channel {}
// SAFETY: as above.
unsafe impl Sync for Channel {}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its identifiers are gone, since each holds a reference.
        unsafe { (self.library.rdma_destroy_event_channel)(self.raw) }
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: it is ours. This does not wait, because events are acknowledged as they are read.
        unsafe { (self.channel.library.rdma_destroy_id)(self.raw) };
    }
}

impl Channel {
    fn events(&self) -> EventFd<'_> {
        // SAFETY: the descriptor is open until `self` is dropped.
        unsafe { EventFd::new(self.fd) }
    }
}

/// A number that no manager in this process has given out yet.
fn fresh_handle() -> usize {
    static NEXT: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(1);
    NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed)
}

impl Objects {
    fn channel(&self, channel: CmChannel) -> Result<Arc<Channel>> {
        self.channels.get(&channel).cloned().ok_or_else(|| Errno::EINVAL.because("no such CM channel"))
    }

    fn id(&mut self, id: CmId) -> Result<&mut Id> {
        self.ids.get_mut(&id).ok_or_else(|| Errno::EINVAL.because("no such CM identifier"))
    }

    /// # Safety
    ///
    /// `raw` is a new identifier on `channel`, which nobody else owns.
    unsafe fn adopt(&mut self, raw: *mut rdma_cm_id, channel: Arc<Channel>) -> CmId {
        let handle = CmId(fresh_handle());
        // SAFETY: the caller's promise.
        unsafe { (*raw).context = ptr::without_provenance_mut(handle.0) };
        self.ids.insert(handle, Id { raw, channel });
        handle
    }

    /// # Safety
    ///
    /// `c` was just read from `channel`, and is not acknowledged yet.
    unsafe fn convert(&mut self, c: &rdma_cm_event, channel: &Arc<Channel>) -> Option<CmEvent> {
        let kind = CmEventKind::from_raw(c.event)?;
        // SAFETY: the event's identifiers and private data live until it is acknowledged, and the
        // port space says which member of the union is set. Both begin with the private data.
        unsafe {
            let handle = |raw: *mut rdma_cm_id| CmId((*raw).context.addr());
            let request = kind == CmEventKind::ConnectRequest;
            let mut event = CmEvent::new(kind, if request { self.adopt(c.id, channel.clone()) } else { handle(c.id) });
            event.listener = request.then(|| handle(c.listen_id));
            event.status = c.status;
            let conn = c.param.conn.decode();
            if (*c.id).ps == RDMA_PS_UDP {
                event.conn.private_data = conn.private_data;
                let has_destination = matches!(kind, CmEventKind::Established | CmEventKind::MulticastJoin);
                event.ud = has_destination.then(|| (&c.param.ud).into());
            } else {
                event.conn = conn;
                let mut ece = ibv_ece::default();
                if (request || kind == CmEventKind::ConnectResponse)
                    && (channel.library.rdma_get_remote_ece)(c.id, &mut ece) == 0
                {
                    (event.conn.ece_vendor_id, event.conn.ece_options) = (ece.vendor_id, ece.options);
                }
            }
            Some(event)
        }
    }
}

/// Calls a function of librdmacm on an identifier, under the lock, and explains its failure.
macro_rules! call {
    ($cm:ident.$function:ident($id:ident $(, $argument:expr)*), $action:expr) => {{
        let mut objects = lock(&$cm.objects);
        let raw = objects.id($id)?.raw;
        // SAFETY: the identifier is live while the lock is held, and the arguments outlive the call.
        status(unsafe { ($cm.library.$function)(raw $(, $argument)*) }).or_because($action, cause)
    }};
}

/// What an errno from the kernel's connection manager most often means.
fn cause(errno: Errno) -> Option<String> {
    let cause = match errno {
        Errno::ENODEV => "no RDMA device has that address",
        Errno::EADDRNOTAVAIL => "that address is not one of this host's, or not joined, or a wildcard's port is taken",
        Errno::EADDRINUSE => "another RDMA identifier has that port",
        Errno::EACCES => "ports below 1024 need CAP_NET_BIND_SERVICE",
        Errno::EINVAL => "the identifier is in the wrong state for that, or private data or a READ depth is too large",
        _ => return None,
    };
    Some(cause.into())
}

fn milliseconds(timeout: Duration) -> c_int {
    // The kernel refuses a timeout of zero.
    timeout.as_millis().max(1).try_into().unwrap_or(c_int::MAX)
}

fn pointer(address: &libc::sockaddr_storage) -> *const libc::sockaddr {
    ptr::from_ref(address).cast()
}

impl VerbsCm {
    pub(crate) fn new() -> Result<Self> {
        let missing = |reason| Errno::ENOSYS.because(format!("connections need librdmacm from rdma-core: {reason}"));
        Ok(Self { library: Rdmacm::get().map_err(missing)?, objects: Mutex::default() })
    }

    fn read_event(&self, channel: CmChannel) -> Result<Option<CmEvent>> {
        let mut objects = lock(&self.objects);
        let channel = objects.channel(channel)?;
        let mut c = ptr::null_mut();
        // SAFETY: the channel is live, and each event is acknowledged once, after it is copied.
        unsafe {
            while found_event((self.library.rdma_get_cm_event)(channel.raw, &mut c))? {
                let event = objects.convert(&*c, &channel);
                (self.library.rdma_ack_cm_event)(c);
                if event.is_some() {
                    return Ok(event);
                }
            }
        }
        Ok(None)
    }

    /// The C form of `param`. Its ECE has a call of its own.
    fn offer(&self, id: CmId, param: &ConnParam) -> Result<rdma_conn_param> {
        if param.ece_vendor_id != 0 {
            let ece = ibv_ece { vendor_id: param.ece_vendor_id, options: param.ece_options, comp_mask: 0 };
            call!(self.rdma_set_local_ece(id, &ece), "offer ECE options")?;
        }
        rdma_conn_param::encode(param)
    }

    fn set<T>(&self, id: CmId, name: c_int, value: T) -> Result<()> {
        let value = (&raw const value).cast();
        call!(self.rdma_set_option(id, RDMA_OPTION_ID, name, value, size_of::<T>()), "set an option")
    }
}

impl ConnectionManager for VerbsCm {
    fn create_channel(&self) -> Result<CmChannel> {
        // SAFETY: it has no preconditions.
        let raw = created(unsafe { (self.library.rdma_create_event_channel)() });
        let raw = raw.or_because("create a CM channel", |errno| {
            let cause = "/dev/infiniband/rdma_cm is missing; load rdma_ucm, or give it to this container";
            matches!(errno, Errno::ENOENT | Errno::ENODEV).then(|| cause.into())
        })?;
        // SAFETY: it was just made.
        let channel = Channel { library: self.library, raw, fd: unsafe { (*raw).fd } };
        channel.events().set_nonblocking().or_cannot("set up a CM channel")?;
        let handle = CmChannel(fresh_handle());
        lock(&self.objects).channels.insert(handle, Arc::new(channel));
        Ok(handle)
    }

    unsafe fn destroy_channel(&self, channel: CmChannel) -> Result<()> {
        let mut objects = lock(&self.objects);
        let doomed = objects.channel(channel)?;
        // Beyond the table's reference and ours there are only identifiers' and waiters'.
        if Arc::strong_count(&doomed) > 2 && objects.ids.values().any(|id| Arc::ptr_eq(&id.channel, &doomed)) {
            return Err(Errno::EBUSY.because("cannot destroy a CM channel: an identifier still uses it"));
        }
        objects.channels.remove(&channel);
        Ok(())
    }

    fn channel_fd(&self, channel: CmChannel) -> Option<RawFd> {
        Some(lock(&self.objects).channel(channel).ok()?.fd)
    }

    fn get_event(&self, channel: CmChannel, timeout: Option<Duration>) -> Result<Option<CmEvent>> {
        let waited_on = lock(&self.objects).channel(channel)?;
        waited_on.events().next(timeout, || self.read_event(channel))
    }

    fn create_id(&self, channel: CmChannel, space: PortSpace) -> Result<CmId> {
        let mut objects = lock(&self.objects);
        let (channel, mut raw) = (objects.channel(channel)?, ptr::null_mut());
        // SAFETY: the channel is live, and the identifier is new.
        unsafe {
            let code = (self.library.rdma_create_id)(channel.raw, &mut raw, ptr::null_mut(), space as u32);
            status(code).or_cannot("create a CM identifier")?;
            Ok(objects.adopt(raw, channel))
        }
    }

    fn destroy_id(&self, id: CmId) -> Result<()> {
        let mut objects = lock(&self.objects);
        objects.id(id)?;
        objects.ids.remove(&id);
        Ok(())
    }

    fn migrate_id(&self, id: CmId, channel: CmChannel) -> Result<()> {
        let mut objects = lock(&self.objects);
        let (channel, id) = (objects.channel(channel)?, objects.id(id)?);
        // SAFETY: both are live while the lock is held.
        status(unsafe { (self.library.rdma_migrate_id)(id.raw, channel.raw) }).or_cannot("migrate an identifier")?;
        id.channel = channel;
        Ok(())
    }

    fn set_option(&self, id: CmId, option: CmOption) -> Result<()> {
        match option {
            CmOption::TypeOfService(tos) => self.set(id, RDMA_OPTION_ID_TOS, tos),
            CmOption::ReuseAddr(on) => self.set(id, RDMA_OPTION_ID_REUSEADDR, c_int::from(on)),
            CmOption::V6Only(on) => self.set(id, RDMA_OPTION_ID_AFONLY, c_int::from(on)),
            CmOption::AckTimeout(timeout) => self.set(id, RDMA_OPTION_ID_ACK_TIMEOUT, timeout),
            _ => Err(Error::unsupported(&format!("{option:?}"))),
        }
    }

    fn bind(&self, id: CmId, address: SocketAddr) -> Result<()> {
        call!(self.rdma_bind_addr(id, pointer(&to_sockaddr(address).0)), &format!("bind to {address}"))
    }

    fn listen(&self, id: CmId, backlog: u32) -> Result<()> {
        call!(self.rdma_listen(id, crate::sys::c_size(backlog)), "listen")
    }

    fn resolve_addr(&self, id: CmId, local: Option<SocketAddr>, peer: SocketAddr, timeout: Duration) -> Result<()> {
        let (from, to) = (local.map(|local| to_sockaddr(local).0), to_sockaddr(peer).0);
        let from = from.as_ref().map_or(ptr::null(), pointer);
        call!(self.rdma_resolve_addr(id, from, pointer(&to), milliseconds(timeout)), &format!("resolve {peer}"))
    }

    fn resolve_route(&self, id: CmId, timeout: Duration) -> Result<()> {
        call!(self.rdma_resolve_route(id, milliseconds(timeout)), "resolve a route")
    }

    fn route(&self, id: CmId) -> Result<CmRoute> {
        let mut objects = lock(&self.objects);
        let mut route = CmRoute::default();
        // SAFETY: the identifier, its device and its paths are live and still while the lock is held.
        unsafe {
            let c = &*objects.id(id)?.raw;
            route.local = read_sockaddr(pointer(&c.route.addr.src_storage));
            route.peer = read_sockaddr(pointer(&c.route.addr.dst_storage));
            route.device = (!c.verbs.is_null()).then(|| read_c_string(&(*(*c.verbs).device).name));
            route.port = c.port_num;
            route.sgid = c.route.addr.ibaddr.sgid.into();
            route.dgid = c.route.addr.ibaddr.dgid.into();
            let path = c.route.path_rec.as_ref().filter(|_| c.route.num_paths > 0);
            route.mtu = path.and_then(|path| Mtu::from_raw(path.mtu.into()));
        }
        Ok(route)
    }

    fn qp_attr(&self, id: CmId, state: QpState) -> Result<QpAttr> {
        let (mut c, mut mask) = (ibv_qp_attr { qp_state: state as u32, ..Default::default() }, 0);
        call!(self.rdma_init_qp_attr(id, &mut c, &mut mask), &format!("get the attributes for {state}"))?;
        c.decode(mask)
    }

    fn connect(&self, id: CmId, param: &ConnParam) -> Result<()> {
        let mut c = self.offer(id, param)?;
        call!(self.rdma_connect(id, &mut c), "connect")
    }

    fn accept(&self, id: CmId, param: &ConnParam) -> Result<()> {
        let mut c = self.offer(id, param)?;
        call!(self.rdma_accept(id, &mut c), "accept")
    }

    fn reject(&self, id: CmId, private_data: &[u8]) -> Result<()> {
        let mut param = ConnParam::default();
        param.private_data = private_data.to_vec();
        let c = rdma_conn_param::encode(&param)?;
        call!(self.rdma_reject(id, c.private_data, c.private_data_len), "reject")
    }

    fn establish(&self, id: CmId) -> Result<()> {
        call!(self.rdma_establish(id), "establish a connection")
    }

    fn notify_established(&self, id: CmId) -> Result<()> {
        match call!(self.rdma_notify(id, IBV_EVENT_COMM_EST), "report a connection as established") {
            Err(error) if error.errno() == Errno(libc::EISCONN) => Ok(()),
            outcome => outcome,
        }
    }

    fn disconnect(&self, id: CmId) -> Result<()> {
        // The library looks at the identifier's device without asking whether it has one.
        if self.route(id)?.device.is_none() {
            return Err(Errno::EINVAL.because("cannot disconnect: the identifier was never connected"));
        }
        call!(self.rdma_disconnect(id), "disconnect")
    }

    fn join_multicast(&self, id: CmId, group: SocketAddr) -> Result<()> {
        let address = to_sockaddr(group).0;
        call!(self.rdma_join_multicast(id, pointer(&address), ptr::null_mut()), &format!("join {}", group.ip()))
    }

    fn leave_multicast(&self, id: CmId, group: SocketAddr) -> Result<()> {
        call!(self.rdma_leave_multicast(id, pointer(&to_sockaddr(group).0)), &format!("leave {}", group.ip()))
    }
}
