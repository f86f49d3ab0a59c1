//! Where a device lacks something or departs from the expected values. Nothing else may skip or vary.

use std::fmt;

use anyhow::{Result, ensure};
use ferroce::LinkLayer;

use super::Side;

const SOFT_ROCE: u32 = 0xff_ffff;
const CONNECTX: u32 = 0x00_02c9;

/// One known difference of some vendors' devices.
#[derive(Debug)]
pub(crate) struct Gap {
    vendors: &'static [u32],
    what: &'static str,
    evidence: &'static str,
}

macro_rules! gaps {
    ($($name:ident on $($vendor:ident)and+: $what:literal, $evidence:literal;)*) => {
        $(pub(crate) static $name: Gap = Gap { vendors: &[$($vendor),+], what: $what, evidence: $evidence };)*
    };
}

// Functions are those of drivers/infiniband/sw/rxe in Linux 6.1, unless the row names another.
gaps! {
    ATOMIC_WRITE on SOFT_ROCE and CONNECTX: "no atomic WRITE",
        "Linux 6.1's rxe does not advertise it; rdma-core's mlx5 provider has no such opcode";
    SRQ_RESIZE on CONNECTX: "no resizing of an SRQ", "mlx5_modify_srq in rdma-core never reallocates the ring";
    DRAIN on CONNECTX: "no move from RTS to SQD", "the table of __mlx5_ib_modify_qp in Linux 6.12 has none";
    FLUSHED_FAULT on SOFT_ROCE: "a request with a local fault is flushed, and its status lost",
        "in Linux 6.12, rxe_requester fails the QP first, and flush_send_queue ignores the request's status";
    QUIET_FLUSH on SOFT_ROCE: "a flush does not count as solicited",
        "in Linux 6.12, flush_recv_wqe posts it as unsolicited and rxe_cq_post does not look at the status";
    SHORT_DATAGRAM_RECEIVE on SOFT_ROCE: "a datagram that does not fit its receive is dropped, and the receive kept",
        "in Linux 6.12, rxe_resp_check_length makes it a class D error";
    TIMESTAMPS on SOFT_ROCE: "no completion timestamps", "completion_timestamp_mask is 0";
    REREGISTRATION on SOFT_ROCE: "no re-registration", "rdma-core's rxe provider has no rereg_mr";
    QP_EVENTS on SOFT_ROCE: "no QP_ACCESS_ERR, COMM_EST or QP_LAST_WQE_REACHED event", "no file of rxe raises them";
    SEND_ERROR_STATE on SOFT_ROCE: "no SQE state", "rxe_completer moves every transport to ERR";
    RESUME on SOFT_ROCE: "sends held in SQD wait for the next post", "rxe_qp_from_attr does not wake the requester";
    READ_DEPTH on SOFT_ROCE: "any max_dest_rd_atomic is accepted", "rxe_qp_chk_attr does not test it";
    LOCAL_STATUS on SOFT_ROCE: "a bad local key or a short receive is LOC_QP_OP_ERR, and REM_OP_ERR to the sender",
        "send_data_in and rxe_requester test for errnos that copy_data does not return";
    RECEIVE_STATUS on SOFT_ROCE: "a refused WRITE with immediate fails the receive with the sender's status",
        "RESPST_ERR_RKEY_VIOLATION in rxe_responder";
    LATE_RECEIVE on SOFT_ROCE: "a receive posted in ERR is not flushed",
        "rxe_post_recv in rdma-core never tells the kernel";
    UNALIGNED_ATOMIC on SOFT_ROCE: "the post refuses an unaligned atomic", "validate_send_wr in rdma-core";
    WINDOW_EDGE on SOFT_ROCE: "a window reaches all of its region", "check_rkey tests only the region's range";
    OWN_QKEY on SOFT_ROCE: "a Q_Key's top bit means nothing", "init_req_packet sends the request's as it is";
    LONG_DATAGRAM on SOFT_ROCE: "a datagram above the MTU is dropped with success", "rxe_requester, on purpose";
    LOOPED_CHECKSUM on SOFT_ROCE: "a looped-back IPv4 header has no checksum", "rxe_loopback bypasses IP output";
}

/// Not of the device but of its set-up, and so allowed on any.
pub(crate) static ADDRESS: Gap =
    Gap { vendors: &[], what: "no RoCE v2 address of the kind that this case needs", evidence: "the port's GID table" };

/// The same on InfiniBand.
pub(crate) static IPOIB: Gap =
    Gap { vendors: &[], what: "no IPoIB address of the kind that this case needs", evidence: "give it with --address" };

static OTHER_LINK_LAYER: Gap =
    Gap { vendors: &[], what: "the case is of the other link layer", evidence: "the port's" };

/// Ends a case as skipped unless the port has this link layer.
pub(crate) fn link_layer(side: &Side, wanted: LinkLayer) -> Result<()> {
    if side.is_infiniband() == (wanted == LinkLayer::InfiniBand) { Ok(()) } else { Err((&OTHER_LINK_LAYER).into()) }
}

/// Of a cluster's clock, not of its devices: in real time they pass these cases.
static VIRTUAL_TIME: Gap =
    Gap { vendors: &[], what: "no descriptors in virtual time", evidence: "an event loop sleeps by the wall clock" };

/// Ends a case that needs an event loop as skipped, in virtual time.
pub(crate) fn event_loop(side: &Side) -> Result<()> {
    let provider = side.device.as_raw();
    if provider.virtual_time().is_some() && provider.async_fd().is_none() {
        Err((&VIRTUAL_TIME).into())
    } else {
        Ok(())
    }
}

impl Gap {
    pub(crate) fn on(&self, side: &Side) -> bool {
        self.vendors.contains(&side.device.attr().vendor_id)
    }

    /// Ends the case as skipped if the device has this gap.
    pub(crate) fn skip(&'static self, side: &Side) -> Result<()> {
        if self.on(side) { Err(self.into()) } else { Ok(()) }
    }

    /// Unless the feature is `present`, ends the case: as skipped if the device has this gap, or else as failed.
    pub(crate) fn unless(&'static self, present: bool, side: &Side) -> Result<()> {
        if !present {
            self.skip(side)?;
        }
        ensure!(present, "this device has {}, which no known gap allows", self.what);
        Ok(())
    }

    /// The value that is `expected`, and on a device with this gap its `own` too.
    pub(crate) fn allows<T>(&self, side: &Side, expected: T, own: T) -> Vec<T> {
        std::iter::once(expected).chain(self.on(side).then_some(own)).collect()
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "known gap: {}: {}", self.what, self.evidence)
    }
}

impl std::error::Error for Gap {}
