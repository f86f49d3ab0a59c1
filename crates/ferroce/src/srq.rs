//! Shared receive queues.

use std::sync::{Arc, Mutex};

use crate::flight::{CHUNK, ReceiveBatch, SEQUENCE_MASK, SharedSlots, Slot, entries_per_call, room_for};
use crate::memory::{Direction, Gather};
use crate::{Errno, Error, ErrorKind, Local, ObjectId, Pd, Refused, Result, SrqAttr, Subject, lock, raw};

/// Receives that many QPs draw on; see [`QpOptions::srq`](crate::QpOptions::srq). Clones are the same queue.
///
/// A receive completes on the CQ of the QP that used it, even if that QP is dropped or reset first, so posting one
/// receive for each completion keeps the queue full. Only a message that a NIC is in the middle of may be flushed too
/// late for that. To rule it out, [`fail`](crate::Qp::fail) the QP and wait for its
/// [`QpLastWqeReached`](crate::EventKind::QpLastWqeReached) event before dropping it.
///
/// ```
/// use std::time::Duration;
/// use ferroce::{Device, QpOptions};
///
/// let device = Device::builder().device("soft").free_port().open()?;
/// let (pd, mut cq) = (device.alloc_pd()?, device.create_cq(256)?);
/// let (srq, pool) = (pd.srq(16, 1)?, pd.pool(16, 4096)?);
/// srq.recv_batch(&mut std::iter::from_fn(|| pool.get()).map(|buf| (buf.into(), 0)).collect())?;
///
/// let mut server = pd.rc_qp(&cq, &QpOptions::new().srq(&srq))?; // and any number more
/// let mut client = pd.rc_qp(&device.create_cq(256)?, &QpOptions::new())?;
/// server.connect(&client.endpoint())?;
/// client.connect(&server.endpoint())?;
/// client.send(pd.alloc_from(b"hello")?, 1)?;
///
/// let message = cq.wait(Duration::from_secs(60))?;
/// assert_eq!((message.qp_num(), message.data()), (server.qp_num(), &b"hello"[..]));
/// srq.recv(message.into_local(), 0)?;
/// # Ok::<(), ferroce::Error>(())
/// ```
#[doc(alias = "ibv_srq")]
#[derive(Clone)]
pub struct Srq(Arc<Core>);

struct Core {
    pd: Pd,
    handle: raw::SrqHandle,
    id: ObjectId,
    slots: Arc<SharedSlots>,
    /// Scratch space for a post. Its lock is never held by a poller, who may be the one that a post waits for.
    entries: Mutex<Vec<raw::Sge>>,
}

impl Drop for Core {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and every QP that used it held this `Core`.
        if !self.pd.context().release(|provider| unsafe { provider.destroy_srq(self.handle) }) {
            std::mem::forget(Arc::clone(&self.slots));
        }
    }
}

crate::debug_as!(Srq, |srq| { id: srq.0.id });

impl Pd {
    /// Makes a shared receive queue for `depth` receives of up to `max_sge` pieces each.
    #[doc(alias = "ibv_create_srq")]
    pub fn srq(&self, depth: u32, max_sge: u32) -> Result<Srq> {
        Srq::new(self, depth, max_sge)
    }
}

impl Srq {
    pub(crate) fn new(pd: &Pd, depth: u32, max_sge: u32) -> Result<Self> {
        let id = ObjectId::next();
        if id.0 > SEQUENCE_MASK {
            return Err(Error::new(Errno::EOVERFLOW, "this process has used up its numbers for shared receive queues"));
        }
        let mut init = raw::SrqInit::new(depth, max_sge);
        init.context = id.0;
        // SAFETY: the domain is live, and the queue holds it.
        let (handle, attr) = unsafe { pd.provider().create_srq(pd.as_raw(), &init) }?;
        let slots = Arc::new(SharedSlots { number: id.0, state: Mutex::default() });
        let entries = Mutex::new(Vec::with_capacity(entries_per_call(attr.max_wr, attr.max_sge)));
        let srq = Self(Arc::new(Core { pd: pd.clone(), handle, id, slots, entries }));
        let len = attr.max_wr as usize + 1;
        // A slab cannot fail to grow, so its size is tried first.
        drop(std::hint::black_box(room_for::<(u64, Slot)>(len)?));
        pd.context().meters.receives.add(Arc::<SharedSlots>::downgrade(srq.slots()));
        lock(&srq.slots().state).slots.reserve_exact(len);
        Ok(srq)
    }

    pub(crate) fn slots(&self) -> &Arc<SharedSlots> {
        &self.0.slots
    }

    pub(crate) fn device_id(&self) -> u64 {
        self.0.pd.context().id
    }

    /// As [`Qp::recv`](crate::Qp::recv), for whichever QP gets a message first.
    #[doc(alias = "ibv_post_srq_recv")]
    pub fn recv(&self, local: impl Into<Local>, id: u64) -> Result<(), Refused> {
        let mut receive = [(local.into(), id)];
        self.recv_chunk(&mut receive, &mut 0).map_err(|error| {
            let [(value, _)] = receive;
            Refused { error, value }
        })
    }

    /// As [`Qp::recv_batch`](crate::Qp::recv_batch).
    #[doc(alias = "ibv_post_srq_recv")]
    pub fn recv_batch(&self, receives: &mut Vec<(Local, u64)>) -> Result<()> {
        let mut posted = 0;
        let result = receives.chunks_mut(CHUNK).try_for_each(|chunk| self.recv_chunk(chunk, &mut posted));
        receives.drain(..posted);
        result
    }

    fn recv_chunk(&self, receives: &mut [(Local, u64)], posted: &mut usize) -> Result<()> {
        let mut entries = lock(&self.0.entries);
        entries.clear();
        let gather = Gather { device_id: self.device_id(), direction: Direction::Receive };
        let mut batch = ReceiveBatch::default();
        let checked = receives.iter_mut().try_for_each(|(local, id)| {
            gather.entries(local, &mut entries).map_err(Error::invalid)?;
            batch.push(self.slots().insert(*id, local)?, entries.len());
            Ok(())
        });
        let wrs = batch.requests(&entries);
        // SAFETY: the handle is live, and the slots own the memory until the completions or the queue's end.
        if let Err(refused) = unsafe { self.0.pd.provider().post_srq_recv(self.0.handle, &wrs) } {
            for ((local, _), wr) in receives.iter_mut().zip(&wrs).skip(refused.posted) {
                *local = self.slots().remove(wr.wr_id);
            }
            *posted += refused.posted;
            return Err(match refused.error.errno() {
                Errno::ENOMEM => Error::of_kind(ErrorKind::QueueFull, Errno::ENOMEM, refused.error.reason().to_owned()),
                _ => refused.error.into(),
            });
        }
        *posted += wrs.len();
        checked
    }

    /// Asks for one [`SrqLimitReached`](crate::EventKind::SrqLimitReached) event, when fewer than `limit` receives
    /// are left.
    #[doc(alias = "ibv_modify_srq")]
    pub fn arm_limit(&self, limit: u32) -> Result<()> {
        self.modify(None, Some(limit))
    }

    /// Changes the depth, on devices with [`SRQ_RESIZE`](crate::Capabilities::SRQ_RESIZE).
    pub fn resize(&self, depth: u32) -> Result<()> {
        self.modify(Some(depth), None)
    }

    fn modify(&self, depth: Option<u32>, limit: Option<u32>) -> Result<()> {
        // SAFETY: the handle is live.
        Ok(unsafe { self.0.pd.provider().modify_srq(self.0.handle, depth, limit) }?)
    }

    /// Its sizes, and the limit that is armed.
    #[doc(alias = "ibv_query_srq")]
    pub fn query(&self) -> Result<SrqAttr> {
        // SAFETY: the handle is live.
        Ok(unsafe { self.0.pd.provider().query_srq(self.0.handle) }?)
    }

    /// How [`Event`](crate::Event)s name it.
    pub fn subject(&self) -> Subject {
        Subject::Srq(self.0.id)
    }

    /// The provider's handle; see [`raw`].
    pub fn as_raw(&self) -> raw::SrqHandle {
        self.0.handle
    }
}
