//! Queue pairs and shared receive queues.

use crate::{Access, AhAttr, Capabilities, CqHandle, Mtu, QpHandle, SrqHandle, WcOpcode};

crate::verbs_enum! {
    /// A transport service.
    QpType {
        /// Reliable connected.
        Rc = 2 => "RC",
        /// Unreliable connected.
        Uc = 3 => "UC",
        /// Unreliable datagram.
        Ud = 4 => "UD",
    }
}

crate::verbs_enum! {
    /// A state of the QP state machine.
    #[derive(Default)]
    QpState {
        /// As created; nothing may be posted.
        #[default]
        Reset = 0 => "RESET",
        /// Receives may be posted, but packets are dropped.
        Init = 1 => "INIT",
        /// Ready to receive.
        Rtr = 2 => "RTR",
        /// Ready to send.
        Rts = 3 => "RTS",
        /// The send queue finishes what it began, and begins nothing new.
        SqDrained = 4 => "SQD",
        /// A send failed on an unreliable QP; receiving goes on.
        SqError = 5 => "SQE",
        /// All work is flushed.
        Error = 6 => "ERR",
    }
}

/// The sizes of a QP's queues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QpCaps {
    /// The depth of the send queue.
    pub max_send_wr: u32,
    /// The depth of the receive queue.
    pub max_recv_wr: u32,
    /// The most gather entries in a send request.
    pub max_send_sge: u32,
    /// The most scatter entries in a receive.
    pub max_recv_sge: u32,
    /// The longest inline message.
    pub max_inline_data: u32,
}

bitflags::bitflags! {
    /// Kinds of send request. The bits are libibverbs' `IBV_QP_EX_WITH_*`.
    #[doc(alias = "send_ops_flags")]
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Operations: u64 {
        /// SEND, also with an immediate or an invalidation.
        const SEND = 1 << 2 | 1 << 3 | 1 << 9;
        /// WRITE, also with an immediate.
        const WRITE = 1 << 0 | 1 << 1;
        /// READ.
        const READ = 1 << 4;
        /// Fetch-add and compare-swap.
        const ATOMICS = 1 << 5 | 1 << 6;
        /// Binding and invalidating our own memory windows.
        const WINDOWS = 1 << 7 | 1 << 8;
        /// Atomic WRITE.
        const ATOMIC_WRITE = 1 << 12;
    }
}

impl Operations {
    /// The kind of a request that completes with `opcode`.
    #[inline(always)]
    pub const fn of(opcode: WcOpcode) -> Self {
        match opcode {
            WcOpcode::Send => Self::SEND,
            WcOpcode::Write => Self::WRITE,
            WcOpcode::Read => Self::READ,
            WcOpcode::FetchAdd | WcOpcode::CompareSwap => Self::ATOMICS,
            WcOpcode::BindWindow | WcOpcode::LocalInvalidate => Self::WINDOWS,
            WcOpcode::AtomicWrite => Self::ATOMIC_WRITE,
            WcOpcode::Recv | WcOpcode::RecvWriteImm => Self::empty(),
        }
    }

    /// Those of them that a transport has on a device with `capabilities`, for [`QpInit::send_ops_flags`].
    pub fn send_ops_flags(mut self, qp_type: QpType, capabilities: Capabilities) -> u64 {
        const SEND_WITH_INVALIDATE: u64 = 1 << 9;
        for (operations, needed) in [
            (Self::ATOMICS, Capabilities::ATOMICS),
            (Self::WINDOWS, Capabilities::MW_TYPE_1 | Capabilities::MW_TYPE_2),
            (Self::ATOMIC_WRITE, Capabilities::ATOMIC_WRITE),
        ] {
            if !capabilities.intersects(needed) {
                self -= operations;
            }
        }
        match qp_type {
            QpType::Rc => self.bits(),
            QpType::Uc => (self & (Self::SEND | Self::WRITE | Self::WINDOWS)).bits() & !SEND_WITH_INVALIDATE,
            QpType::Ud => (self & Self::SEND).bits() & !SEND_WITH_INVALIDATE,
        }
    }
}

/// A vendor's options for a connection, on which its two ends agree: enhanced connection establishment.
#[doc(alias = "ibv_ece")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ece {
    /// Whose options they are.
    pub vendor_id: u32,
    /// Their meaning is the vendor's.
    pub options: u32,
}

/// How to make a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpInit {
    /// The transport service.
    pub qp_type: QpType,
    /// Where send requests complete.
    pub send_cq: CqHandle,
    /// Where receives complete.
    pub recv_cq: CqHandle,
    /// A shared queue to take receives from, in place of the QP's own.
    pub srq: Option<SrqHandle>,
    /// The least sizes wanted.
    pub caps: QpCaps,
    /// Whether every send request completes, whatever its flags.
    pub signal_all: bool,
    /// A value of the caller's, returned with this QP's async events.
    pub context: u64,
    /// Whether its `wr_id`s belong to a layer beneath the program. The QP's failure is then explained without them,
    /// to its peer too.
    pub opaque_wr_ids: bool,
    /// The `IBV_QP_EX_WITH_*` flags of the only operations that it will post, if they are known. A device may then allow
    /// a deeper send queue, or more inline data.
    pub send_ops_flags: Option<u64>,
    /// Lets the provider post to it without a lock, in a thread domain of its own. The caller promises that no two
    /// threads post to it at once.
    pub single_threaded: bool,
}

impl QpInit {
    /// A QP with its own receive queue.
    pub const fn new(qp_type: QpType, send_cq: CqHandle, recv_cq: CqHandle, caps: QpCaps) -> Self {
        Self {
            qp_type,
            send_cq,
            recv_cq,
            srq: None,
            caps,
            signal_all: false,
            context: 0,
            opaque_wr_ids: false,
            send_ops_flags: None,
            single_threaded: false,
        }
    }
}

/// A created queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Qp {
    /// Its name in later calls.
    pub handle: QpHandle,
    /// Its number on the wire.
    pub qp_num: u32,
    /// The sizes granted, at least those asked for.
    pub caps: QpCaps,
}

macro_rules! qp_attributes {
    ($(#[doc = $doc:literal] $field:ident: $type:ty = $flag:ident @ $bit:literal,)*) => {
        /// QP attributes. In a modification, `None` leaves an attribute as it is.
        ///
        /// ```
        /// use ferroce_provider::{Access, QpAttr, QpState, QpType};
        ///
        /// let mut attr = QpAttr::to_state(QpState::Init);
        /// (attr.port, attr.pkey_index, attr.access) = (Some(1), Some(0), Some(Access::REMOTE_WRITE));
        /// assert!(attr.check_transition(QpType::Rc, QpState::Reset).is_ok());
        /// ```
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct QpAttr {
            $(#[doc = $doc] pub $field: Option<$type>,)*
        }

        bitflags::bitflags! {
            /// A set of QP attributes, named as in libibverbs after `IBV_QP_`.
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            pub struct QpAttrMask: u32 {
                $(#[doc = $doc] const $flag = 1 << $bit;)*
            }
        }

        impl QpAttr {
            /// The attributes that are set.
            pub fn mask(&self) -> QpAttrMask {
                let mut mask = QpAttrMask::empty();
                $(mask.set(QpAttrMask::$flag, self.$field.is_some());)*
                mask
            }

            /// Takes over each attribute that is set in `other`.
            pub fn update(&mut self, other: &Self) {
                $(self.$field = other.$field.or(self.$field);)*
            }
        }
    };
}

qp_attributes! {
    /// The state.
    state: QpState = STATE @ 0,
    /// The state that the caller believes the QP to be in.
    cur_state: QpState = CUR_STATE @ 1,
    /// Whether an event announces that the send queue has drained.
    sqd_notify: bool = EN_SQD_ASYNC_NOTIFY @ 2,
    /// Which remote operations the QP serves.
    access: Access = ACCESS_FLAGS @ 3,
    /// The index of the partition key.
    pkey_index: u16 = PKEY_INDEX @ 4,
    /// The port, counted from 1.
    port: u8 = PORT @ 5,
    /// The key that datagrams must carry.
    qkey: u32 = QKEY @ 6,
    /// The path to the peer.
    av: AhAttr = AV @ 7,
    /// The payload of a full packet; both ends must agree.
    path_mtu: Mtu = PATH_MTU @ 8,
    /// The wait for an ACK: 4.096 µs × 2 to this power, or for ever if 0.
    timeout: u8 = TIMEOUT @ 9,
    /// How often a request is sent again, from 0 to 7.
    retry_cnt: u8 = RETRY_CNT @ 10,
    /// How often a request is sent again for want of a receive; 7 is for ever.
    rnr_retry: u8 = RNR_RETRY @ 11,
    /// The PSN expected next.
    rq_psn: u32 = RQ_PSN @ 12,
    /// The most READs and atomics outstanding.
    max_rd_atomic: u8 = MAX_QP_RD_ATOMIC @ 13,
    /// The code of the wait that our RNR NAKs ask for.
    min_rnr_timer: u8 = MIN_RNR_TIMER @ 15,
    /// The PSN to send next.
    sq_psn: u32 = SQ_PSN @ 16,
    /// The most READs and atomics served at once.
    max_dest_rd_atomic: u8 = MAX_DEST_RD_ATOMIC @ 17,
    /// The peer's QP number.
    dest_qp_num: u32 = DEST_QPN @ 20,
}

impl QpAttr {
    /// A move to `state` that sets nothing else yet.
    pub fn to_state(state: QpState) -> Self {
        Self { state: Some(state), ..Self::default() }
    }
}

/// The sizes and limit of a shared receive queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SrqAttr {
    /// The depth.
    pub max_wr: u32,
    /// The most scatter entries in a receive.
    pub max_sge: u32,
    /// The armed limit, or 0: an event fires when fewer receives than this are left.
    pub limit: u32,
}

/// How to make a shared receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SrqInit {
    /// The least depth wanted.
    pub max_wr: u32,
    /// The most scatter entries in a receive.
    pub max_sge: u32,
    /// A value of the caller's, returned with this queue's async events.
    pub context: u64,
}

impl SrqInit {
    /// A queue of these sizes.
    pub const fn new(max_wr: u32, max_sge: u32) -> Self {
        Self { max_wr, max_sge, context: 0 }
    }
}
