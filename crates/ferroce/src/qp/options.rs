//! The settings of a QP.

use std::net::IpAddr;
use std::sync::Arc;

use crate::flight::CqCore;
use crate::{Access, Cq, GidType, Mtu, Operations, Srq};

macro_rules! options {
    ($($(#[$doc:meta])* $name:ident: $type:ty => $stored:ty = $default:expr,)*) => {
        /// How to make and connect a [`Qp`](crate::Qp). The defaults suit most programs, on any device.
        ///
        /// ```
        /// use ferroce::{Access, Operations, QpOptions};
        ///
        /// let deep = QpOptions::new().send_depth(16_384).operations(Operations::WRITE).thread_domain(true);
        /// let lossless = deep.traffic_class(26 << 2).allow(Access::REMOTE_WRITE);
        /// ```
        #[doc(alias = "ibv_qp_init_attr")]
        #[derive(Clone, Debug)]
        #[must_use]
        pub struct QpOptions {
            pub(crate) recv_cq: Option<Arc<CqCore>>,
            pub(crate) srq: Option<Srq>,
            $(pub(crate) $name: $stored,)*
        }

        impl Default for QpOptions {
            fn default() -> Self {
                Self { recv_cq: None, srq: None, $($name: $default,)* }
            }
        }

        impl QpOptions {
            $($(#[$doc])*
            pub fn $name(self, $name: $type) -> Self {
                Self { $name: $name.into(), ..self }
            })*
        }
    };
}

options! {
    /// The most send requests in flight. Default 128.
    send_depth: u32 => u32 = 128,
    /// The most receives posted. Default 128.
    recv_depth: u32 => u32 = 128,
    /// The most pieces that a send request gathers. Default 1.
    send_sge: u32 => u32 = 1,
    /// The most pieces that a receive scatters to. Default 1.
    recv_sge: u32 => u32 = 1,
    /// The longest inline message that the device must take. By default, as much of 128 bytes as it will.
    max_inline: u32 => Option<u32> = None,
    /// The remote operations that the QP serves. By default all, so that each region's rights decide.
    allow: Access => Access = Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC,
    /// The device's port, counted from 1. By default [`Device::port`](crate::Device::port).
    port: u8 => Option<u8> = None,
    /// The local address, whose GID is looked up at each use. By default the port's first IPv4 address, or else its
    /// first IPv6 address that is not link-local. On InfiniBand, naming a GID turns on global routing.
    address: IpAddr => Option<IpAddr> = None,
    /// The protocol of the GID. By default RoCE v2 on Ethernet. On InfiniBand, naming it turns on global routing.
    gid_type: GidType => Option<GidType> = None,
    /// The largest path MTU to agree to. By default the port's.
    mtu: Mtu => Option<Mtu> = None,
    /// The first packet sequence number, of 24 bits. By default random, and drawn again at each reset.
    psn: u32 => Option<u32> = None,
    /// The wait for an acknowledgement: 4.096 µs × 2 to this power, or for ever if 0. Default 14, which is 67 ms.
    timeout: u8 => Option<u8> = None,
    /// How often an unanswered request is sent again, from 0 to 7. Default 7.
    retry_count: u8 => u8 = 7,
    /// How often a request is sent again because the peer has no receive, from 0 to 6. The default, 7, is for ever.
    rnr_retry: u8 => u8 = 7,
    /// The code, from 0 to 31, of the pause that peers are asked to make when we have no receive. Default 12: 0.64 ms.
    min_rnr_timer: u8 => u8 = 12,
    /// The most READs and atomics to have outstanding. By default the device's limit, up to 16.
    initiator_depth: u8 => Option<u8> = None,
    /// The most READs and atomics to serve at once. By default the device's limit, up to 16.
    responder_resources: u8 => Option<u8> = None,
    /// The only kinds of request that will be posted. ConnectX gives each slot of a send queue the size of the
    /// largest, so leaving out `WINDOWS` saves memory and allows a deeper queue. By default all.
    operations: Operations => Operations = Operations::all(),
    /// Whether the QP gets a thread domain, in which ConnectX posts without a lock. That takes one of a limited number
    /// of doorbells, so it suits a few busy QPs. It does nothing where the device has none left. Default off.
    #[doc(alias = "ibv_alloc_td")]
    thread_domain: bool => bool = false,
    /// The IP traffic class of the packets: the DSCP times 4, plus the ECN bits. Default 0.
    traffic_class: u8 => u8 = 0,
    /// The service level, from 0 to 15. By default 0, or the connection manager's choice.
    service_level: u8 => Option<u8> = None,
    /// The IP time to live. By default 64, or the connection manager's choice. For a unicast path on RoCE v2, Linux
    /// ignores it and takes that of the IP route.
    hop_limit: u8 => Option<u8> = None,
    /// The 20-bit flow label, from which RoCE v2 devices derive the UDP source port. By default 0, or the
    /// connection manager's choice.
    flow_label: u32 => Option<u32> = None,
    /// The index of the partition key, whose key must be the peer's. By default 0, or the connection manager's choice.
    pkey_index: u16 => Option<u16> = None,
    /// The key that datagrams for this QP must carry. Default `0x0123_4567`, which is librdmacm's.
    qkey: u32 => u32 = 0x0123_4567,
}

impl QpOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Has receives complete on a CQ of their own.
    pub fn recv_cq(self, cq: &Cq) -> Self {
        // The QP may get a shared receive queue, and by then the CQ is no longer borrowed.
        cq.core.expect_set_aside();
        Self { recv_cq: Some(Arc::clone(&cq.core)), ..self }
    }

    /// Takes receives from a shared queue, in place of the QP's own.
    pub fn srq(self, srq: &Srq) -> Self {
        Self { srq: Some(srq.clone()), ..self }
    }
}
