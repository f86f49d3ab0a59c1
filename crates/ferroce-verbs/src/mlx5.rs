//! The one call of libmlx5's own that the provider makes.
//!
//! ConnectX delivers a message of up to 64 bytes inside its completion, and libmlx5 copies it to the receive. That copy
//! (`copy_to_scat`, `mlx5_copy_to_recv_srq`) does not stop at the end of the receive's list, but goes on through the
//! entries that earlier receives left in the slot. So a message longer than its receive could be written to memory that
//! is the program's again, unless the NIC checks the length first, which is not documented.

use std::mem::ManuallyDrop;

use ferroce_abi::{ibv_context, ibv_device, ibv_qp, ibv_qp_init_attr_ex};
use ferroce_provider::QpInit;
use libloading::os::unix::Library;

/// `struct mlx5dv_qp_init_attr`.
#[repr(C)]
pub(crate) struct QpInitAttr {
    pub comp_mask: u64,
    pub create_flags: u32,
    unused: [u64; 3],
}

/// `MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS` and `MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE`.
pub(crate) const NO_SCATTER_TO_CQE: QpInitAttr = QpInitAttr { comp_mask: 1, create_flags: 1 << 3, unused: [0; 3] };

/// `mlx5dv_create_qp`.
pub(crate) type CreateQp =
    unsafe extern "C" fn(*mut ibv_context, *mut ibv_qp_init_attr_ex, *mut QpInitAttr) -> *mut ibv_qp;

/// Whether the copy could leave a receive's list. A QP's own slot of one entry has nothing after it.
pub(crate) fn could_overrun(init: &QpInit) -> bool {
    init.srq.is_some() || init.caps.max_recv_sge > 1
}

/// libmlx5's way to make a QP, if that library drives `device`.
///
/// # Safety
///
/// `device` is a live one of libibverbs'.
pub(crate) unsafe fn create_qp_of(device: *mut ibv_device) -> Option<CreateQp> {
    // SAFETY: `RTLD_NOLOAD` runs no initialiser, the library is never unloaded, and the signatures are its header's.
    unsafe {
        let library = ManuallyDrop::new(Library::open(Some("libmlx5.so.1"), libc::RTLD_LAZY | libc::RTLD_NOLOAD).ok()?);
        let drives = library.get::<unsafe extern "C" fn(*mut ibv_device) -> bool>(b"mlx5dv_is_supported").ok()?;
        library.get(b"mlx5dv_create_qp").ok().filter(|_| drives(device)).map(|create| *create)
    }
}
