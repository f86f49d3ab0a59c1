//! The function tables of libibverbs and librdmacm, filled by loading or by linking.

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;

use ferroce_abi::*;
use libc::sockaddr;
use libloading::os::unix::Library;

/// Why a library cannot be used, in one sentence.
pub(crate) type LoadError = String;

macro_rules! table {
    ($table:ident in $file:literal { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        pub(crate) struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $table {
            pub(crate) fn get() -> Result<&'static Self, LoadError> {
                static TABLE: LazyLock<Result<$table, LoadError>> = LazyLock::new($table::fill);
                TABLE.as_ref().map_err(Clone::clone)
            }

            /// A table for a test to fill in. Calling what it has not filled aborts.
            #[cfg(test)]
            #[allow(dead_code, reason = "the tests fake only one of the libraries")]
            pub(crate) fn unfilled() -> Self {
                Self { $($name: {
                    unsafe extern "C" fn missing($(_: $argument),*) $(-> $result)? {
                        unreachable!(stringify!($name))
                    }
                    missing
                },)* }
            }

            #[cfg(not(feature = "rdma-sys"))]
            fn fill() -> Result<Self, LoadError> {
                // SAFETY: rdma-core's initialisers have no preconditions.
                let library = unsafe { Library::new($file) }.map_err(|error| error.to_string())?;
                // Drivers keep pointers into it, so it is never unloaded.
                let library = std::mem::ManuallyDrop::new(library);
                let too_old = |name| format!("{} lacks {name}, so it is older than rdma-core 34", $file);
                Ok(Self {
                    // SAFETY: the signature is the one in the library's header.
                    $($name: *unsafe { library.get(stringify!($name).as_bytes()) }
                        .map_err(|_| too_old(stringify!($name)))?,)*
                })
            }

            #[cfg(feature = "rdma-sys")]
            #[allow(clippy::missing_transmute_annotations, reason = "the fields give the types")]
            fn fill() -> Result<Self, LoadError> {
                // SAFETY: rdma-sys's types and ours describe the same C types, as ferroce-abi's tests show.
                Ok(unsafe { Self { $($name: std::mem::transmute(linked::$name as *const ()),)* } })
            }
        }
    };
}

/// rdma-sys's functions. Its wrappers for the extended verbs miscompute an address, so none is used.
#[cfg(feature = "rdma-sys")]
mod linked {
    pub(super) use rdma_sys::*;

    // rdma-sys binds no name that starts with an underscore. Only the address is taken.
    unsafe extern "C" {
        pub(super) fn _ibv_query_gid_ex();
        pub(super) fn _ibv_query_gid_table();
    }
}

table! {
    Verbs in "libibverbs.so.1" {
        ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        ibv_free_device_list(*mut *mut ibv_device);
        ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        ibv_close_device(*mut ibv_context) -> c_int;
        ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        _ibv_query_gid_table(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
        _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
        ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        ibv_ack_async_event(*mut ibv_async_event);
        ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, u32) -> *mut ibv_mr;
        ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, u32) -> *mut ibv_mr;
        ibv_rereg_mr(*mut ibv_mr, c_int, *mut ibv_pd, *mut c_void, usize, u32) -> c_int;
        ibv_dereg_mr(*mut ibv_mr) -> c_int;
        ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        ibv_ack_cq_events(*mut ibv_cq, u32);
        ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        ibv_resize_cq(*mut ibv_cq, c_int) -> c_int;
        ibv_destroy_cq(*mut ibv_cq) -> c_int;
        ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        ibv_qp_to_qp_ex(*mut ibv_qp) -> *mut ibv_qp_ex;
        ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int;
        ibv_query_ece(*mut ibv_qp, *mut ibv_ece) -> c_int;
        ibv_set_ece(*mut ibv_qp, *mut ibv_ece) -> c_int;
        ibv_destroy_qp(*mut ibv_qp) -> c_int;
        ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        ibv_modify_srq(*mut ibv_srq, *mut ibv_srq_attr, c_int) -> c_int;
        ibv_query_srq(*mut ibv_srq, *mut ibv_srq_attr) -> c_int;
        ibv_destroy_srq(*mut ibv_srq) -> c_int;
        ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
        ibv_destroy_ah(*mut ibv_ah) -> c_int;
        ibv_attach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
        ibv_detach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
    }
}

table! {
    Rdmacm in "librdmacm.so.1" {
        rdma_create_event_channel() -> *mut rdma_event_channel;
        rdma_destroy_event_channel(*mut rdma_event_channel);
        rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
        rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
        rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, u32) -> c_int;
        rdma_destroy_id(*mut rdma_cm_id) -> c_int;
        rdma_migrate_id(*mut rdma_cm_id, *mut rdma_event_channel) -> c_int;
        rdma_set_option(*mut rdma_cm_id, c_int, c_int, *const c_void, usize) -> c_int;
        rdma_bind_addr(*mut rdma_cm_id, *const sockaddr) -> c_int;
        rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
        rdma_resolve_addr(*mut rdma_cm_id, *const sockaddr, *const sockaddr, c_int) -> c_int;
        rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
        rdma_init_qp_attr(*mut rdma_cm_id, *mut ibv_qp_attr, *mut c_int) -> c_int;
        rdma_set_local_ece(*mut rdma_cm_id, *const ibv_ece) -> c_int;
        rdma_get_remote_ece(*mut rdma_cm_id, *mut ibv_ece) -> c_int;
        rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        rdma_reject(*mut rdma_cm_id, *const c_void, u8) -> c_int;
        rdma_establish(*mut rdma_cm_id) -> c_int;
        rdma_notify(*mut rdma_cm_id, u32) -> c_int;
        rdma_disconnect(*mut rdma_cm_id) -> c_int;
        rdma_join_multicast(*mut rdma_cm_id, *const sockaddr, *mut c_void) -> c_int;
        rdma_leave_multicast(*mut rdma_cm_id, *const sockaddr) -> c_int;
    }
}

/// Whether the libibverbs that [`Verbs::get`] found is the one that `ferroce run` supplies.
pub(crate) fn is_stand_in() -> bool {
    // SAFETY: `RTLD_NOLOAD` runs no initialiser, and the symbol is only looked for.
    unsafe {
        Library::open(Some("libibverbs.so.1"), libc::RTLD_LAZY | libc::RTLD_NOLOAD)
            .is_ok_and(|library| library.get::<*const c_void>(STAND_IN_SYMBOL.to_bytes_with_nul()).is_ok())
    }
}
