//! Safe RDMA for Rust, on real NICs or in software.
//!
//! ```
//! use std::time::Duration;
//! use ferroce::{Access, Device, QpOptions};
//!
//! let device = Device::builder().device("soft").free_port().open()?; // `Device::open_default` prefers a NIC
//! let pd = device.alloc_pd()?;
//! let mut cq = device.create_cq(16)?;
//! let mut qp = pd.rc_qp(&cq, &QpOptions::new())?;
//! let mut peer = pd.rc_qp(&cq, &QpOptions::new())?;
//! qp.connect(&peer.endpoint())?; // endpoints normally travel out of band, as bytes
//! peer.connect(&qp.endpoint())?;
//!
//! let target = pd.expose(4096, Access::REMOTE_WRITE)?; // the peer's memory
//! let buf = pd.alloc_from(&42u32.to_le_bytes())?;
//! qp.write(buf, target.remote().slice(64..68)?, 1)?; // `buf` moves here
//! let buf = cq.wait(Duration::from_secs(60))?.into_buf()?; // and comes back here
//! assert_eq!(target.load_u32_le(64)?, 42);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! That is the verbs, made safe. A service usually starts higher up, with [`connect`] and a [`Listener`]:
//!
//! | Type | Carries | The peer is |
//! |---|---|---|
//! | [`Connection`] | messages and one-sided requests, many at once, from any thread or task | any verbs program |
//! | [`Session`] | messages and calls, with flow control; a call can lend memory | a `Session` |
//! | [`Stream`] | bytes, by `Read` and `Write` or their tokio forms | a `Stream` |
//!
//! # Memory
//!
//! | Type | Who may touch it | Reached through |
//! |---|---|---|
//! | [`Buf`] | its one owner: the program, or the device while it is posted | `[u8]` |
//! | [`Frozen`] | any number of readers, the device among them | `&[u8]` |
//! | [`Exposed`] | the program, the device and peers, all at once | copies, loads and stores |
//!
//! Posting moves memory into the queue, and the [`Completion`] moves it back, so no borrow outlives a call. Objects
//! keep alive whatever they depend on: they may be dropped in any order, and `mem::forget` only leaks.
//!
//! A buffer in flight cannot be written,
//!
//! ```compile_fail,E0382
//! # fn f(qp: &mut ferroce::RcQp, mut buf: ferroce::Buf) {
//! qp.send(buf, 1).unwrap();
//! buf[0] = 7;
//! # }
//! ```
//!
//! nor read through a borrow taken earlier,
//!
//! ```compile_fail,E0505
//! # fn f(qp: &mut ferroce::RcQp, buf: ferroce::Buf) -> u8 {
//! let bytes: &[u8] = &buf;
//! qp.recv(buf, 1).unwrap();
//! bytes[0]
//! # }
//! ```
//!
//! nor lent in place of given,
//!
//! ```compile_fail,E0277
//! # fn f(qp: &mut ferroce::RcQp, mut buf: ferroce::Buf) {
//! qp.recv(&mut buf, 1).unwrap();
//! # }
//! ```
//!
//! and memory that peers can reach yields no reference at all.
//!
//! ```compile_fail,E0308
//! # fn f(exposed: ferroce::Exposed) {
//! let bytes: &[u8] = &exposed;
//! # }
//! ```

#![warn(missing_debug_implementations)]

mod cm;
mod cq;
mod descriptor;
mod device;
mod error;
mod flight;
mod memory;
#[cfg(all(test, loom))]
mod models;
mod pd;
mod qp;
mod srq;
mod sync;
mod usage;
mod waiting;

/// The layer beneath: the [`Provider`](raw::Provider) trait, in addresses, lengths and keys.
///
/// Reach a provider with [`Device::as_raw`], and put your own under the safe API with [`Device::from_provider`].
/// The `as_raw` methods lend handles. Unsafe code that uses one must not destroy, reset or re-register the object,
/// and must give every request that it posts a `wr_id` of 0, whose completion [`Cq::poll`] discards.
///
/// ```
/// use ferroce::Access;
/// use ferroce::raw::{MrInit, Remote, SendFlags, SendOp, SendWr, Sge};
///
/// let device = ferroce::Device::builder().device("soft").free_port().open()?;
/// let (pd, mut cq, timeout) = (device.alloc_pd()?, device.create_cq(16)?, std::time::Duration::from_secs(60));
/// let mut qp = pd.rc_qp(&cq, &ferroce::QpOptions::new())?;
/// qp.connect(&qp.endpoint())?; // to itself
///
/// let provider = pd.device().as_raw();
/// let source = *b"raw";
/// let target = pd.expose(3, Access::REMOTE_WRITE)?;
/// let write = SendOp::Write(Remote { addr: target.remote().addr, rkey: target.as_raw().rkey });
///
/// let addr = source.as_ptr().expose_provenance() as u64;
/// // SAFETY: the domain is live, and `source` stays as it is until it is deregistered.
/// let mr = unsafe { provider.reg_mr(pd.as_raw(), &MrInit::new(addr, 3, Access::empty())) }?;
/// let pieces = [Sge { addr, length: 3, lkey: mr.lkey }];
/// // SAFETY: the QP is live, the request only reads `source`, and its `wr_id` is 0.
/// unsafe { provider.post_send(qp.as_raw(), &[SendWr::new(0, write, &pieces, SendFlags::SIGNALED)]) }?;
///
/// qp.write((), target.remote(), 1)?; // completes after the raw request
/// cq.wait(timeout)?.result()?;
/// // SAFETY: the region is ours, and its request has completed.
/// unsafe { provider.dereg_mr(mr.handle) }?;
/// assert_eq!(target.to_vec(..)?, b"raw");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Objects of your own are yours to manage. This makes a datagram QP, and has it send to itself:
///
/// ```
/// use ferroce::raw::*;
///
/// let device = ferroce::Device::builder().device("soft").free_port().open()?;
/// let timeout = std::time::Duration::from_secs(60);
/// let verbs = device.as_raw();
/// let mut inbox = [0u8; 45];
/// let addr = inbox.as_mut_ptr().expose_provenance() as u64;
/// // SAFETY: each handle is used only while it is live, and `inbox` is left alone while it is registered.
/// unsafe {
///     let (pd, channel) = (verbs.alloc_pd()?, verbs.create_channel()?);
///     let mut init = CqInit::new(16);
///     (init.channel, init.context) = (Some(channel), 7);
///     let (cq, _) = verbs.create_cq(&init)?;
///     let caps = QpCaps { max_send_wr: 1, max_recv_wr: 1, max_send_sge: 1, max_recv_sge: 1, max_inline_data: 8 };
///     let qp = verbs.create_qp(pd, &QpInit::new(QpType::Ud, cq, cq, caps))?;
///     let [mut init, rtr, mut rts] = [QpState::Init, QpState::Rtr, QpState::Rts].map(QpAttr::to_state);
///     (init.port, init.pkey_index, init.qkey, rts.sq_psn) = (Some(1), Some(0), Some(0x11), Some(0));
///     [init, rtr, rts].iter().try_for_each(|attr| verbs.modify_qp(qp.handle, attr))?;
///
///     let mr = verbs.reg_mr(pd, &MrInit::new(addr, 45, Access::LOCAL_WRITE))?;
///     verbs.post_recv(qp.handle, &[RecvWr { wr_id: 1, sg_list: &[Sge { addr, length: 45, lkey: mr.lkey }] }])?;
///     verbs.req_notify_cq(cq, false)?;
///
///     let own = verbs.query_gids(1)?.into_iter().find(|entry| entry.gid.to_ip().is_loopback()).unwrap();
///     let (mut path, mut route) = (AhAttr::default(), GlobalRoute::default());
///     (route.dgid, route.sgid_index, route.hop_limit) = (own.gid, own.index as u8, 64);
///     (path.port, path.grh) = (1, Some(route));
///     let ah = verbs.create_ah(pd, &path)?;
///     let hello = [Sge { addr: b"hello".as_ptr().expose_provenance() as u64, length: 5, lkey: 0 }];
///     let mut send = SendWr::new(2, SendOp::Send, &hello, SendFlags::INLINE);
///     send.destination = Some(UdDestination { ah, qp_num: qp.qp_num, qkey: 0x11 });
///     verbs.post_send(qp.handle, &[send])?;
///
///     assert_eq!(verbs.get_cq_event(channel, Some(timeout))?, Some(7));
///     let mut completions = [WorkCompletion::default(); 4];
///     assert_eq!(verbs.poll_cq(cq, &mut completions)?, 1);
///     assert_eq!((completions[0].wr_id, completions[0].status), (1, WcStatus::Success));
///
///     verbs.destroy_qp(qp.handle)?;
///     verbs.destroy_ah(ah)?;
///     verbs.dereg_mr(mr.handle)?;
///     verbs.destroy_cq(cq)?;
///     verbs.destroy_channel(channel)?;
///     verbs.dealloc_pd(pd)?;
/// }
/// assert_eq!(&inbox[40..], b"hello");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// The [connection manager](raw::cm) checks its handles. Here both ends of a handshake share one channel:
///
/// ```
/// use ferroce::raw::cm::{CmEventKind::*, ConnParam, PortSpace};
///
/// let device = ferroce::Device::builder().device("soft").free_port().open()?;
/// let (pd, cq, timeout) = (device.alloc_pd()?, device.create_cq(16)?, std::time::Duration::from_secs(60));
/// let cm = device.as_raw().connection_manager()?;
/// let channel = cm.create_channel()?;
/// let next = || cm.get_event(channel, Some(timeout)).unwrap().expect("an event");
/// let (listener, client) = (cm.create_id(channel, PortSpace::Tcp)?, cm.create_id(channel, PortSpace::Tcp)?);
/// cm.bind(listener, "127.0.0.1:0".parse()?)?;
/// cm.listen(listener, 16)?;
///
/// cm.resolve_addr(client, None, cm.route(listener)?.local.unwrap(), timeout)?;
/// assert_eq!(next().kind, AddrResolved);
/// cm.resolve_route(client, timeout)?;
/// assert_eq!(next().kind, RouteResolved);
/// let qp = pd.rc_qp(&cq, &ferroce::QpOptions::new())?;
/// let mut offer = ConnParam::default();
/// offer.qp_num = qp.qp_num();
/// cm.connect(client, &offer)?;
///
/// let request = next();
/// assert_eq!((request.kind, request.listener), (ConnectRequest, Some(listener)));
/// cm.reject(request.id, b"busy")?;
/// let answer = next();
/// assert!(answer.kind == Rejected && answer.conn.private_data.starts_with(b"busy"));
///
/// [request.id, client, listener].into_iter().try_for_each(|id| cm.destroy_id(id))?;
/// // SAFETY: nothing has the channel's descriptor.
/// unsafe { cm.destroy_channel(channel) }?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub mod raw {
    pub use ferroce_provider::*;
}

/// Typed values for the soft device's options in [`DeviceBuilder`], which takes text as well.
#[cfg(feature = "soft")]
pub mod soft {
    pub use crate::device::typed::{Fault, Like, Link, Moment, Setting};
}

#[cfg(feature = "soft")]
#[doc(inline)]
pub use ferroce_transport as transport;

pub use ferroce_provider::{
    Access, Capabilities, Counters, DeviceAttr, Errno, EventKind, Finding, Gid, GidEntry, GidType, LinkLayer, Mtu,
    MwType, Operations, PortAttr, PortState, QpAttr, QpCaps, QpState, QpType, Severity, SrqAttr, WcOpcode, WcStatus,
};

#[cfg(feature = "tokio")]
pub use cm::connect_async;
pub use cm::{
    Connection, ConnectionOptions, Incoming, Link, Listener, Loan, Message, Pending, QpRef, Session, Stream, connect,
};
pub use cq::{Completion, Cq, CqOptions, GRH_LEN};
pub use device::{Device, DeviceBuilder, DeviceInfo, DeviceKind, Event, ObjectId, PortInfo, Subject};
pub use error::{Error, ErrorKind, Rejection, Result};
pub use memory::{Buf, Exposed, Frozen, Local, MemoryBuilder, Pool, Refused, RemoteRegion, Span, Window};
pub use pd::Pd;
pub use qp::{Connected, Destination, Endpoint, Qp, QpOptions, Rc, RcQp, Request, Transport, Uc, UcQp, Ud, UdQp};
pub use srq::Srq;
pub use usage::{Latency, Usage};

/// Removes and returns the soft device's findings in this process that `wanted` picks, oldest first.
///
/// They tell of what no call returns, such as a wait that will never end. Tests that run at the same time share them.
/// A [`Severity::Violation`] that is taken no longer changes the process's exit status, though it still fails a
/// `ferroce run` around it.
///
/// ```
/// use ferroce::{Access, QpOptions, Severity};
///
/// let device = ferroce::Device::builder().device("soft").free_port().open()?;
/// let (pd, mut cq, timeout) = (device.alloc_pd()?, device.create_cq(16)?, std::time::Duration::from_secs(60));
/// let (mut qp, mut peer) = (pd.rc_qp(&cq, &QpOptions::new())?, pd.rc_qp(&cq, &QpOptions::new())?);
/// qp.connect(&peer.endpoint())?;
/// peer.connect(&qp.endpoint())?;
///
/// let read_only = pd.expose(8, Access::REMOTE_READ)?;
/// qp.write(pd.alloc(8)?, read_only.remote(), 1)?;
/// assert!(cq.wait(timeout)?.result().is_err());
///
/// let findings = ferroce::take_findings(|finding| finding.severity >= Severity::Error);
/// assert!(findings.iter().any(|finding| finding.kind == "failed-request"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[cfg(feature = "soft")]
pub fn take_findings(wanted: impl FnMut(&Finding) -> bool) -> Vec<Finding> {
    ferroce_soft::findings::take(wanted)
}

/// Locks a mutex whose contents stay consistent through a panic, as all of ours do.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Implements `Debug` as the type's name with a few telling values.
macro_rules! debug_as {
    (
        $name:ident $(<$lifetime:lifetime>)? $([$param:ident: $bound:path])?,
        |$this:ident| { $($field:ident: $value:expr),* }
    ) => {
        impl$(<$param: $bound>)? std::fmt::Debug for $name$(<$lifetime>)?$(<$param>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let $this = self;
                f.debug_struct(stringify!($name))$(.field(stringify!($field), &$value))*.finish_non_exhaustive()
            }
        }
    };
}
use debug_as;
