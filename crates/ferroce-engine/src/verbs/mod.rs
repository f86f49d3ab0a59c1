//! The verbs core: every check, status, order and flush, whatever carries the data.
//!
//! A transport takes requests from a [`Qp`] and reports how far the peer has come, or why one failed. For a peer's
//! request it hands over the headers and the payload. It cannot make a completion: only this module reaches a CQ.
//!
//! | Module | Turns | Into |
//! |---|---|---|
//! | [`post`] | work requests | queue entries |
//! | [`request`] | the send queue | headers and checked memory, and then completions |
//! | [`execute`] | the peer's requests | accesses to memory, and completions |
//! | [`short`] | the commonest of both | the same, in fewer instructions |
//! | [`modify`], [`failure`] | calls and faults | changes of state |
//! | [`notes`], [`explain`], [`guesses`], [`status`] | faults and long waits | sentences |
//!
//! Locks are taken in the order QP, SRQ, keys, CQ, notices.

mod accessor;
mod counters;
mod cq;
mod execute;
mod explain;
mod failure;
mod guesses;
mod keys;
pub(crate) mod limits;
mod lost;
#[cfg(all(test, loom))]
mod models;
mod modify;
mod notes;
mod notices;
mod post;
mod recv_queue;
mod request;
mod send_queue;
mod short;
mod status;

use std::sync::Arc;

use ferroce_provider::{QpAttr, QpCaps, QpInit, QpState, QpType, Result, SendFlags, WcStatus, WorkCompletion};
use ferroce_sync::Padded;
use ferroce_sync::atomic::Ordering::Relaxed;
use ferroce_sync::atomic::{AtomicU32, AtomicU64};
use ferroce_wire::Transport;

pub(crate) use self::accessor::{Accessor, Extents};
pub(crate) use self::counters::QpCounters;
pub(crate) use self::cq::Armed;
pub use self::cq::CompletionRing;
use self::execute::Message;
pub(crate) use self::execute::{Executed, Receipt, Refusal};
pub(crate) use self::keys::{AddressHandle, Grant, Grants, Keys, Role};
use self::notes::Notes;
pub(crate) use self::notes::Standstill;
pub use self::notices::Event;
pub(crate) use self::notices::{Notices, Pending};
use self::recv_queue::Receive;
pub(crate) use self::recv_queue::{RecvQueue, Srq};
pub(crate) use self::request::{RNR_FOR_EVER, rnr_wait};
pub(crate) use self::send_queue::{SendQueue, SendWqe};
pub use self::short::ShortRequest;
pub(crate) use self::short::{SHORT, ShortMessage, ShortMessages};
pub use self::status::{Holdup, QpStatus};
use crate::cause::{Failure, SendFault};
use crate::table::Table;
use crate::{MAX_MESSAGE, Route, Settings, Time};

pub(crate) type Srqs = Table<Srq, 1024>;

/// What the QPs of a device share. Any thread may use it.
pub(crate) struct Core<M> {
    pub(crate) memory: M,
    pub(crate) keys: Keys,
    pub(crate) srqs: Srqs,
    pub(crate) notices: Notices,
    pub(crate) port_mtu: AtomicU32,
    is_infiniband: bool,
    max_message: u32,
    max_read_sges: usize,
    clock: Option<fn() -> Time>,
    /// The time that the engine was last told.
    told: Padded<AtomicU64>,
}

impl<M> Core<M> {
    pub(crate) fn new(settings: &Settings, memory: M) -> Self {
        Self {
            memory,
            keys: Keys::default(),
            srqs: Table::default(),
            notices: Notices::default(),
            port_mtu: settings.port_mtu.bytes().into(),
            is_infiniband: settings.link_layer == ferroce_provider::LinkLayer::InfiniBand,
            max_message: settings.max_message.min(MAX_MESSAGE),
            max_read_sges: settings.limits.max_sge_rd.max(1) as usize,
            clock: settings.clock,
            told: Padded::default(),
        }
    }

    #[inline]
    pub(crate) fn tell_time(&self, now: Time) {
        self.told.0.store(now.0, Relaxed);
    }

    /// For timestamps and for trouble. A message that goes well on a lane needs no time.
    #[cold]
    pub(crate) fn now(&self) -> Time {
        self.clock.map_or_else(|| Time(self.told.0.load(Relaxed)), |clock| clock())
    }
}

/// The other end of a connected QP.
#[derive(Clone, Copy)]
pub(crate) struct Peer {
    pub(crate) route: Route,
    pub(crate) qp_num: u32,
}

/// The SRQ of a QP that has one.
#[derive(Clone, Copy)]
pub(crate) struct SharedReceives {
    pub(crate) index: u32,
    pub(crate) pd: u32,
    pub(crate) max_sge: u32,
}

/// A queue pair, as the program sees it.
pub(crate) struct Qp {
    pub(crate) qp_num: u32,
    pub(crate) qp_type: QpType,
    pub(crate) accessor: Accessor,
    pub(crate) context: u64,
    pub(crate) srq: Option<SharedReceives>,
    /// How many multicast groups it is in.
    pub(crate) groups: u32,
    send_cq: Arc<CompletionRing>,
    recv_cq: Arc<CompletionRing>,
    caps: QpCaps,
    /// `SIGNALED`, if every request is.
    always_flags: SendFlags,
    opaque_wr_ids: bool,

    state: QpState,
    attr: QpAttr,
    /// The path MTU in bytes.
    pub(crate) mtu: u32,
    pub(crate) peer: Option<Peer>,
    /// Its number and its peer's, side by side as in a completion, so that the fast path copies both at once.
    pub(crate) both_qp_nums: [u32; 2],
    failure: Option<Box<Failure>>,
    notes: Notes,
    /// Set when the send queue is flushed, until the transports have dropped what they held of it.
    pub(crate) was_flushed: bool,

    pub(crate) sq: SendQueue,
    /// A request that cannot be sent. It fails once those before it have completed.
    doomed: Option<Box<(u64, SendFault)>>,
    /// The first PSN that is not acknowledged, that has never been sent, and that no request has. They never wrap.
    unacked: u64,
    pub(crate) highest: u64,
    posted: u64,
    /// The most payload in a packet that the peer has acknowledged, or has answered a READ with.
    pub(crate) longest_passed: u16,

    rq: RecvQueue,
    receive: Receive,
    /// Whether it stands in its SRQ's list of those that wait for a receive.
    pub(crate) waits_for_srq: bool,
    /// The PSN expected next.
    pub(crate) expected: u32,
    /// The SEND or WRITE whose next part is awaited.
    message: Option<Message>,
    is_established: bool,

    pub(crate) counters: QpCounters,
}

impl Qp {
    pub(crate) fn new(
        accessor: Accessor,
        qp_num: u32,
        init: &QpInit,
        [send_cq, recv_cq]: [Arc<CompletionRing>; 2],
        srq: Option<SharedReceives>,
    ) -> Result<Self> {
        let caps = init.caps;
        let own_sges = if caps.max_recv_wr == 0 { 0 } else { caps.max_recv_sge };
        Ok(Self {
            qp_num,
            qp_type: init.qp_type,
            accessor,
            context: init.context,
            srq,
            groups: 0,
            send_cq,
            recv_cq,
            caps,
            always_flags: if init.signal_all { SendFlags::SIGNALED } else { SendFlags::empty() },
            opaque_wr_ids: init.opaque_wr_ids,
            state: QpState::Reset,
            attr: QpAttr::default(),
            mtu: ferroce_wire::MAX_PAYLOAD_LEN as u32,
            peer: None,
            both_qp_nums: [0; 2],
            failure: None,
            notes: Notes::default(),
            was_flushed: false,
            sq: SendQueue::new(caps.max_send_wr, caps.max_send_sge, caps.max_inline_data)?,
            doomed: None,
            unacked: 0,
            highest: 0,
            posted: 0,
            longest_passed: 0,
            rq: RecvQueue::new(caps.max_recv_wr, caps.max_recv_sge)?,
            receive: Receive::new(srq.map_or(own_sges, |srq| srq.max_sge)),
            waits_for_srq: false,
            expected: 0,
            message: None,
            is_established: false,
            counters: QpCounters::default(),
        })
    }

    /// Its place in the engine's table.
    #[inline]
    pub(crate) fn index(&self) -> usize {
        self.accessor.index as usize
    }

    #[inline]
    pub(crate) fn state(&self) -> QpState {
        self.state
    }

    #[inline]
    pub(crate) fn attr(&self) -> &QpAttr {
        &self.attr
    }

    /// The places of its send and receive CQs in the engine's table.
    pub(crate) fn cqs(&self) -> [usize; 2] {
        [self.send_cq.index, self.recv_cq.index]
    }

    #[inline]
    pub(crate) fn transport(&self) -> Transport {
        match self.qp_type {
            QpType::Rc => Transport::Rc,
            QpType::Uc => Transport::Uc,
            _ => Transport::Ud,
        }
    }

    #[inline]
    pub(crate) fn is_reliable(&self) -> bool {
        self.qp_type == QpType::Rc
    }

    #[inline]
    pub(crate) fn can_send(&self) -> bool {
        matches!(self.state, QpState::Rts | QpState::SqDrained)
    }

    #[inline]
    pub(crate) fn can_receive(&self) -> bool {
        !matches!(self.state, QpState::Reset | QpState::Init | QpState::Error)
    }

    /// A completion of this QP, with the fields that even a failed one has.
    #[inline]
    fn completion(&self, wr_id: u64, status: WcStatus) -> WorkCompletion {
        let mut completion = WorkCompletion::default();
        completion.wr_id = wr_id;
        completion.status = status;
        completion.qp_num = self.qp_num;
        completion
    }
}
