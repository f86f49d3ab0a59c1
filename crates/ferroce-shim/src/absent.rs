//! What the symbols of features that the device lacks jump to. The callers' arguments are ignored.

use std::ffi::{c_int, c_void};
use std::mem;
use std::ptr::null_mut;

use ferroce_abi::verbs_context;
use ferroce_provider::Error;
use libc::EOPNOTSUPP;

use crate::call::set_errno;
use crate::explain::Probe;

#[unsafe(no_mangle)]
extern "C" fn ferroce_absent_errno() -> c_int {
    set_errno(EOPNOTSUPP);
    EOPNOTSUPP
}

#[unsafe(no_mangle)]
extern "C" fn ferroce_absent_minus_one() -> c_int {
    set_errno(EOPNOTSUPP);
    -1
}

#[unsafe(no_mangle)]
extern "C" fn ferroce_absent_null() -> *mut c_void {
    set_errno(EOPNOTSUPP);
    null_mut()
}

#[unsafe(no_mangle)]
extern "C" fn ferroce_nothing() {}

/// For what a NIC needs and this device does not, such as preparing memory for `fork`.
#[unsafe(no_mangle)]
extern "C" fn ferroce_succeed() -> c_int {
    0
}

/// Defines functions that programs call to see whether the device has a feature, and may not do without.
macro_rules! lacking {
    ($($(#[$export:meta])? $function:ident: $result:ty = $failure:expr, $name:literal, $feature:literal;)*) => {$(
        $(#[$export])?
        extern "C" fn $function() -> $result {
            _ = Probe($name).guard::<()>(|| Err(Error::unsupported($feature)));
            $failure
        }
    )*};
}

type Object = *mut c_void;

lacking! {
    #[unsafe(no_mangle)] ferroce_ibv_import_device: Object = null_mut(), "ibv_import_device", "shared contexts";
    #[unsafe(no_mangle)] ferroce_ibv_import_pd: Object = null_mut(), "ibv_import_pd", "shared contexts";
    #[unsafe(no_mangle)] ferroce_ibv_import_mr: Object = null_mut(), "ibv_import_mr", "shared contexts";
    #[unsafe(no_mangle)] ferroce_ibv_import_dm: Object = null_mut(), "ibv_import_dm", "shared contexts";
    #[unsafe(no_mangle)] ferroce_ibv_alloc_dmah: Object = null_mut(), "ibv_alloc_dmah", "DMA handles";
    #[unsafe(no_mangle)] ferroce_ibv_create_comp_cntr: Object = null_mut(), "ibv_create_comp_cntr", "completion counters";
    #[unsafe(no_mangle)] ferroce_ibv_dm_export_dmabuf_fd: c_int = -1, "ibv_dm_export_dmabuf_fd", "dma-buf memory";
    open_xrcd: Object = null_mut(), "ibv_open_xrcd", "XRC";
    open_qp: Object = null_mut(), "ibv_open_qp", "XRC";
    get_srq_num: c_int = EOPNOTSUPP, "ibv_get_srq_num", "XRC";
    create_srq_ex: Object = null_mut(), "ibv_create_srq_ex", "XRC and tag-matching receive queues";
    ibv_create_flow: Object = null_mut(), "ibv_create_flow", "flow steering";
    create_counters: Object = null_mut(), "ibv_create_counters", "flow counters";
    create_wq: Object = null_mut(), "ibv_create_wq", "work queues for receive hashing";
    create_rwq_ind_table: Object = null_mut(), "ibv_create_rwq_ind_table", "receive hashing";
    modify_cq: c_int = EOPNOTSUPP, "ibv_modify_cq", "CQ moderation";
    modify_qp_rate_limit: c_int = EOPNOTSUPP, "ibv_modify_qp_rate_limit", "rate limits";
}

/// Fills the empty slots for which the header would answer `EOPNOTSUPP` itself, with no explanation.
pub(crate) fn fill(mut table: verbs_context) -> verbs_context {
    macro_rules! fill {
        ($($slot:ident)*) => {$(
            // SAFETY: the function has the slot's result, and a C function may be given more arguments than it reads.
            table.$slot = table.$slot.or(unsafe { mem::transmute_copy(&($slot as *const ())) });
        )*};
    }
    fill!(open_xrcd open_qp get_srq_num create_srq_ex ibv_create_flow create_counters create_wq);
    fill!(create_rwq_ind_table modify_cq modify_qp_rate_limit);
    table
}
