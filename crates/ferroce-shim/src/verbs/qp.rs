//! Queue pairs.

use std::ffi::c_int;
use std::ptr;

use ferroce_abi::*;
use ferroce_provider::{Errno, Gid, Provider, QpCaps, QpHandle, QpInit, QpState, QpType, Result};

use super::address::routed;
use super::cq::Cq;
use super::domain::Pd;
use super::srq::Srq;
use super::{Section, qp_ex};
use crate::call::{self, input, output, require};
use crate::context::Resource;
use crate::explain::{self, Verb};
use crate::object::{Object, Parts, head};

/// Every QP has room for an extended one, which begins with a plain one.
pub(crate) type Qp = Object<ibv_qp_ex>;

pub(crate) struct QueuePair {
    pub handle: QpHandle,
    pub qp_type: QpType,
    pub caps: QpCaps,
    signal_all: bool,
    /// Only for the `ibv_wr_*` functions.
    pub(super) batch: Option<Box<Section<qp_ex::Batch>>>,
}

head!(ibv_qp_ex, QueuePair, qp_base.context, qp_base.handle);

/// Makes a QP, with the `ibv_wr_*` functions if `send_ops` names the operations wanted of them.
///
/// # Safety
///
/// The C contract of `ibv_create_qp`.
unsafe fn create(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr, send_ops: Option<u64>) -> Result<*mut ibv_qp> {
    require(!attr.is_null(), Errno::EINVAL, "a QP needs attributes: at least both CQs, a type and capacities")?;
    // SAFETY: the caller's promise.
    let created = unsafe {
        Pd::create_in(pd, |context, domain, address| {
            let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type: raw_type, sq_sig_all } = *attr;
            let qp_type = QpType::from_raw(raw_type).ok_or_else(|| match raw_type {
                IBV_QPT_RAW_PACKET..=IBV_QPT_XRC_RECV | IBV_QPT_DRIVER => {
                    Errno::EOPNOTSUPP.because("this device has RC, UC and UD queue pairs only")
                }
                _ => Errno::EINVAL.because(format!("qp_type {raw_type} is not a QP type")),
            })?;
            let extension = send_ops.map_or(Ok(ibv_qp_ex::default()), |wanted| qp_ex::functions(qp_type, wanted))?;
            require(!send_cq.is_null() && !recv_cq.is_null(), Errno::EINVAL, "a QP needs both send_cq and recv_cq")?;
            let (sends, receives) = (Cq::within(send_cq, context)?, Cq::within(recv_cq, context)?);
            let mut init = QpInit::new(qp_type, sends.handle, receives.handle, (&cap).into());
            if !srq.is_null() {
                init.srq = Some(**Srq::within(srq, context)?);
            }
            (init.signal_all, init.context, init.send_ops_flags) = (sq_sig_all != 0, address, send_ops);

            let ferroce_provider::Qp { handle, qp_num, caps } = context.provider.create_qp(domain, &init)?;
            (*attr).cap = (&caps).into();
            let qp_base =
                ibv_qp { qp_context, pd, send_cq, recv_cq, srq, qp_num, qp_type: raw_type, ..Default::default() };
            let batch = send_ops.map(|_| Box::default());
            Ok(Parts {
                c: ibv_qp_ex { qp_base, ..extension },
                private: QueuePair { handle, qp_type, caps, signal_all: init.signal_all, batch },
                resource: Resource::Qp { handle, groups: Vec::new() },
                uses: Vec::new(),
            })
        })
    };
    created.map(<*mut ibv_qp_ex>::cast)
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ferroce_ibv_create_qp(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    // SAFETY: the C contract.
    Verb("ibv_create_qp").pointer(|| unsafe { create(pd, attr, None) })
}

pub(crate) unsafe extern "C" fn create_qp_ex(context: *mut ibv_context, attr: *mut ibv_qp_init_attr_ex) -> *mut ibv_qp {
    // SAFETY: the C contract. The struct begins as a plain one, and later members are read only if `comp_mask` names
    // them.
    Verb("ibv_create_qp").pointer(|| unsafe {
        require(
            !attr.is_null(),
            Errno::EINVAL,
            "a QP needs attributes: at least a PD, both CQs, a type and capacities",
        )?;
        let has = |bits| (*attr).comp_mask & bits != 0;
        let offered = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        require(!has(!offered), Errno::EOPNOTSUPP, "this device has no XRC, segmentation offload or receive hashing")?;
        let flagged = has(IBV_QP_INIT_ATTR_CREATE_FLAGS) && (*attr).create_flags != 0;
        require(!flagged, Errno::EOPNOTSUPP, "this device supports none of the create_flags")?;
        let in_domain = has(IBV_QP_INIT_ATTR_PD) && Pd::of((*attr).pd)?.c_context() == context;
        require(in_domain, Errno::EINVAL, "a QP needs a protection domain of its context, and IBV_QP_INIT_ATTR_PD")?;
        create((*attr).pd, attr.cast(), has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS).then(|| (*attr).send_ops_flags))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_ibv_qp_to_qp_ex(qp: *mut ibv_qp) -> *mut ibv_qp_ex {
    // SAFETY: the C contract.
    unsafe { Qp::of(qp).ok().map(Qp::c).filter(|&qp| (*qp).wr_start.is_some()).unwrap_or(ptr::null_mut()) }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ferroce_ibv_modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> c_int {
    // SAFETY: the C contract.
    Verb("ibv_modify_qp").errno(|| unsafe {
        let (pair, attr) = (Qp::checked(qp)?, input(attr)?);
        let mut change = attr.decode(mask)?;
        change.av = change.av.map(|path| routed(pair.context(), path)).transpose()?;
        let mut others = mask & !change.mask().bits().cast_signed();
        if attr.path_mig_state == IBV_MIG_MIGRATED {
            // The state that a QP with one path is always in.
            others &= !IBV_QP_PATH_MIG_STATE;
        }
        require(others & IBV_QP_CAP == 0, Errno::EINVAL, "a QP's capacities cannot be changed")?;
        require(others == 0, Errno::EOPNOTSUPP, "this device has no alternate paths or rate limits")?;
        pair.context().provider.modify_qp(pair.handle, &change)?;
        explain::on_qp_used();
        if let Some(state) = change.state {
            (*qp).state = state as u32;
        }
        if matches!(change.state, Some(QpState::Rtr | QpState::Rts)) {
            explain::on_setup_done();
        }
        Ok(())
    })
}

/// Gives every attribute, whatever the mask, as NICs do and programs rely on.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ferroce_ibv_query_qp(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    mask: c_int,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the C contract.
    Verb("ibv_query_qp").errno(|| unsafe {
        let pair = Qp::checked(qp)?;
        let (found, _) = ibv_qp_attr::encode(&pair.context().provider.query_qp(pair.handle)?);
        let cap = (&pair.caps).into();
        // Structs from before rate limits end where that member begins.
        let size = if mask & IBV_QP_RATE_LIMIT != 0 {
            size_of::<ibv_qp_attr>()
        } else {
            std::mem::offset_of!(ibv_qp_attr, rate_limit)
        };
        call::output_sized(attr, size, &ibv_qp_attr { cur_qp_state: found.qp_state, cap, ..found })?;
        if mask & IBV_QP_STATE != 0 {
            (*qp).state = found.qp_state;
        }
        let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = *qp;
        let sq_sig_all = pair.signal_all.into();
        output(init, ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ferroce_ibv_query_qp_data_in_order(_qp: *mut ibv_qp, _opcode: u32, _flags: u32) -> u32 {
    // Only a message's last word is placed after the rest, and no flag stands for so weak an order.
    0
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ferroce_ibv_destroy_qp(qp: *mut ibv_qp) -> c_int {
    // SAFETY: the C contract.
    Verb("ibv_destroy_qp").errno(|| unsafe {
        if input(qp)?.state == IBV_QPS_RESET {
            explain::on_qp_discarded();
        }
        Qp::destroy(qp)
    })
}

/// Attaches or detaches, and keeps a list so that closing the device can detach what is left.
///
/// # Safety
///
/// The C contract of `ibv_attach_mcast`.
unsafe fn set_membership(qp: *mut ibv_qp, gid: *const ibv_gid, lid: u16, member: bool) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        let (pair, group) = (Qp::checked(qp)?, Gid(*input(gid.cast())?));
        let provider = &pair.context().provider;
        if member {
            provider.attach_mcast(pair.handle, group, lid)
        } else {
            provider.detach_mcast(pair.handle, group, lid)
        }?;
        if let Some(Resource::Qp { groups, .. }) = pair.context().objects().resource(pair.id) {
            groups.retain(|&(known, _)| known != group);
            groups.extend(member.then_some((group, lid)));
        }
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ferroce_ibv_attach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, lid: u16) -> c_int {
    // SAFETY: the C contract.
    Verb("ibv_attach_mcast").errno(|| unsafe { set_membership(qp, gid, lid, true) })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ferroce_ibv_detach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, lid: u16) -> c_int {
    // SAFETY: the C contract.
    Verb("ibv_detach_mcast").errno(|| unsafe { set_membership(qp, gid, lid, false) })
}
