//! Enhanced connection establishment (ECE): a vendor's options, on which the two ends of a connection agree.
//!
//! The soft device defines no option, so the ends always agree on none. `rdma_set_local_ece` and `rdma_get_remote_ece`
//! carry the fields for an identifier with an external QP. One with a QP of its own sends no vendor, since a ConnectX
//! refuses another vendor's. As with librdmacm, a REP repeats the vendor of its REQ.
//!
//! The device defines none. So it accepts none of those that it is offered, and a QP has nothing to keep.

use std::ffi::c_int;

use ferroce_abi::*;
use ferroce_provider::{Errno, Provider, Result};

use super::qp::Qp;
use crate::call::{input, output, require};
use crate::explain::Probe;

/// # Safety
///
/// `qp` is null or live.
unsafe fn own(qp: *mut ibv_qp) -> Result<ibv_ece> {
    // SAFETY: the caller's promise.
    let vendor_id = unsafe { Qp::checked(qp) }?.context().provider.query_device()?.vendor_id;
    Ok(ibv_ece { vendor_id, options: 0, comp_mask: 0 })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_ibv_query_ece(qp: *mut ibv_qp, ece: *mut ibv_ece) -> c_int {
    // SAFETY: the C contract.
    Probe("ibv_query_ece").errno(|| unsafe { output(ece, own(qp)?) })
}

/// Gives back the options that it has accepted.
#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_ibv_set_ece(qp: *mut ibv_qp, ece: *mut ibv_ece) -> c_int {
    // SAFETY: the C contract.
    Probe("ibv_set_ece").errno(|| unsafe {
        let (accepted, &ibv_ece { vendor_id, comp_mask, .. }) = (own(qp)?, input(ece)?);
        require(vendor_id != 0, Errno::EOPNOTSUPP, "a vendor_id of 0 stands for a peer without ECE")?;
        require(comp_mask == 0, Errno::EINVAL, "an ECE's comp_mask must be 0")?;
        if vendor_id != accepted.vendor_id {
            let why = format!("the options are vendor {vendor_id:#x}'s, and the device is {:#x}'s", accepted.vendor_id);
            // mlx5 says EINVAL. But programs go on without ECE only after EOPNOTSUPP, which other vendors give.
            return Err(Errno::EOPNOTSUPP.because(why));
        }
        output(ece, accepted)
    })
}
