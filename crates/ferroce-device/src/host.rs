//! What a [`Device`](crate::Device) asks of the place where it runs.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ferroce_engine::{CompletionRing, Time};
use ferroce_provider::{
    Counters, CqHandle, CqInit, DeviceAttr, Mr, MrChange, MrHandle, MrInit, PdHandle, PortAttr, PostError, Qp, QpAttr,
    QpFailure, QpHandle, QpInit, RecvWr, Result, SendWr, SrqAttr, SrqHandle, SrqInit, WorkCompletion,
};

use crate::cm::{Service, SharedPorts};
use crate::events::EventQueue;
use crate::mailboxes::Mailboxes;
use crate::memory::{HostMemory, check_pinnable};
use crate::port::Port;

/// The engine on the program's memory.
pub type Engine = ferroce_engine::Engine<HostMemory>;

/// A lock around a [`Nic`], a clock, a way to wait, and the data path. A clone reaches the same NIC.
///
/// # Safety
///
/// Every call reaches one engine, and a verb that a host overrides does to it what the default does. The host reads
/// the memory of a packet before it gives up the lock under which the engine named it.
pub unsafe trait Host: Clone + Send + Sync + 'static {
    /// Says which NIC to open.
    type Config;
    /// What the lock protects.
    type Nic<'a>: Nic;

    /// Returns the host, and the attributes of its device called `name`.
    fn open(config: &Self::Config, name: &str) -> Result<(Self, DeviceAttr)>;

    /// Runs a call under the lock, and then sends what it has made due.
    fn with<T>(&self, call: impl FnOnce(&mut Self::Nic<'_>, Time) -> T) -> Result<T>;

    /// Runs a call that gives the NIC nothing to send and no new deadline.
    fn locked<T>(&self, call: impl FnOnce(&mut Self::Nic<'_>) -> T) -> Result<T> {
        self.with(|nic, _| call(nic))
    }

    /// Runs such a call after which the program may sleep.
    fn expect_sleep<T>(&self, call: impl FnOnce(&mut Self::Nic<'_>) -> T) -> Result<T>;

    /// The host of the connection manager that serves the device called `name`, and the names of all that it serves.
    fn connection_manager(&self, name: &str) -> Result<(Self, Vec<String>)> {
        Ok((self.clone(), vec![name.to_owned()]))
    }

    /// Fails if the calling process cannot use the NIC.
    fn check_process(&self) -> Result<()> {
        Ok(())
    }

    /// A queue that [`wait`](Self::wait) can wait for.
    fn event_queue<T: Send + 'static>(&self) -> Result<Arc<EventQueue<T>>>;

    /// Waits for an event of an empty queue, or less long, and tells whether one may have come.
    fn wait<T: Send + 'static>(&self, queue: &Arc<EventQueue<T>>, timeout: Option<Duration>) -> Result<bool>;

    /// The attributes of the one port.
    fn port_attr(&self) -> Result<PortAttr>;

    /// Posts to a send queue.
    ///
    /// # Safety
    ///
    /// As for [`Provider::post_send`](ferroce_provider::Provider::post_send).
    unsafe fn post_send(&self, qp: QpHandle, requests: &[SendWr<'_>]) -> Result<(), PostError>;

    /// Posts to a QP's receive queue.
    ///
    /// # Safety
    ///
    /// As for [`Provider::post_recv`](ferroce_provider::Provider::post_recv).
    unsafe fn post_recv(&self, qp: QpHandle, requests: &[RecvWr<'_>]) -> Result<(), PostError>;

    /// Posts to a shared receive queue.
    ///
    /// # Safety
    ///
    /// As for [`Provider::post_srq_recv`](ferroce_provider::Provider::post_srq_recv).
    unsafe fn post_srq_recv(&self, srq: SrqHandle, requests: &[RecvWr<'_>]) -> Result<(), PostError>;

    /// Polls the CQ that [`handles::cq`](crate::handles::cq) finds.
    ///
    /// # Safety
    ///
    /// The handle is a live one of this host's.
    unsafe fn poll_cq(&self, handle: CqHandle, completions: &mut [WorkCompletion]) -> Result<usize>;

    /// Comes before a QP is reset, failed or destroyed, outside the lock.
    fn await_requests_in_flight(&self, _qp: QpHandle) -> Result<()> {
        Ok(())
    }

    /// As [`Provider::virtual_time`](ferroce_provider::Provider::virtual_time).
    fn virtual_time(&self) -> Option<Duration> {
        None
    }

    /// As [`Provider::simulation`](ferroce_provider::Provider::simulation).
    fn simulation(&self) -> Option<&dyn ferroce_provider::Simulation> {
        None
    }

    /// As [`Provider::replayable_psn`](ferroce_provider::Provider::replayable_psn).
    fn replayable_psn(&self) -> Option<u32> {
        None
    }
}

/// What a verb is about to make.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the verbs' own abbreviations")]
pub enum Resource {
    Pd,
    Mr,
    Mw,
    Cq,
    Qp,
    Srq,
    Ah,
    McastAttachment,
}

/// An engine joined to a link.
///
/// The verbs here are by default the engine's. A host overrides them to add pinned memory, checks, faults or counts.
#[expect(missing_docs, reason = "the verbs are the engine's, by the same names")]
pub trait Nic {
    fn engine(&mut self) -> &mut Engine;

    fn mailboxes(&mut self) -> &mut Mailboxes;

    fn port(&self) -> &Port;

    /// The connection manager, and the host's ports if other processes share them.
    fn cm(&mut self) -> (&mut Service, Option<&dyn SharedPorts>);

    /// Takes the packets that have arrived, as a NIC would have by now.
    fn catch_up(&mut self, _now: Time) {}

    /// Attaches a QP, and has the link join the group.
    fn attach_mcast(&mut self, qp: QpHandle, group: IpAddr) -> Result<()>;

    /// Has the link leave a group whose last QP has been detached.
    fn leave_group(&mut self, group: IpAddr);

    /// Must first send the QP's pending ACK, since the program may have seen the message already.
    fn modify_qp(&mut self, now: Time, qp: QpHandle, attr: &QpAttr) -> Result<()>;

    /// Must do so too. Like the others that destroy, it returns the `context` that the engine had.
    fn destroy_qp(&mut self, now: Time, qp: QpHandle) -> Result<u64>;

    /// A device with this name has been opened.
    fn on_open(&mut self, _device: &str) {}

    /// Comes first in each verb that makes something. An error is the verb's outcome.
    fn admit(&mut self, _resource: Resource) -> Result<()> {
        Ok(())
    }

    /// `pinnable` is reported only if the request is otherwise valid.
    fn reg_mr(&mut self, pd: PdHandle, init: &MrInit, pinnable: Result<()>) -> Result<Mr> {
        self.engine().check_region(*init).and(pinnable)?;
        self.engine().reg_mr(pd, init)
    }

    fn rereg_mr(&mut self, mr: MrHandle, change: &MrChange) -> Result<Mr> {
        self.engine().rereg_mr(mr, change, check_pinnable)
    }

    fn dereg_mr(&mut self, _now: Time, mr: MrHandle) -> Result<()> {
        self.engine().dereg_mr(mr)
    }

    fn create_cq(&mut self, init: CqInit) -> Result<(CqHandle, u32, Arc<CompletionRing>)> {
        self.engine().create_cq(&init)
    }

    fn resize_cq(&mut self, cq: CqHandle, capacity: u32) -> Result<u32> {
        self.engine().resize_cq(cq, capacity)
    }

    fn destroy_cq(&mut self, cq: CqHandle) -> Result<u64> {
        self.engine().destroy_cq(cq)
    }

    fn req_notify_cq(&mut self, cq: CqHandle, solicited_only: bool) -> Result<()> {
        self.engine().req_notify_cq(cq, solicited_only)
    }

    fn create_qp(&mut self, _device: &str, pd: PdHandle, init: &QpInit) -> Result<Qp> {
        self.engine().create_qp(pd, init)
    }

    fn create_srq(&mut self, pd: PdHandle, init: &SrqInit) -> Result<(SrqHandle, SrqAttr)> {
        self.engine().create_srq(pd, init)
    }

    fn modify_srq(&mut self, srq: SrqHandle, max_wr: Option<u32>, limit: Option<u32>) -> Result<()> {
        self.engine().modify_srq(srq, max_wr, limit)
    }

    fn destroy_srq(&mut self, srq: SrqHandle) -> Result<u64> {
        self.engine().destroy_srq(srq)
    }

    fn counters(&mut self) -> Counters {
        self.engine().counters()
    }

    fn query_failure(&mut self, qp: QpHandle) -> Option<QpFailure> {
        self.engine().query_failure(qp)
    }

    fn explain_failure(&mut self, qp: QpHandle) -> Option<String> {
        self.engine().explain_failure(qp)
    }
}
