//! Making and ending connections.

use std::ffi::{c_int, c_void};

use ferroce_abi::*;
use ferroce_provider::cm::ConnParam;
use ferroce_provider::{Errno, QpState, Result};

use super::channel::complete;
use super::id::{Id, explained, probed, with_id};
use super::required;
use crate::call::require;
use crate::context::Context;

/// What librdmacm sends for a program that gives no parameters.
const DEFAULT_RETRY_COUNT: u8 = 7;

impl Id {
    /// What to tell the peer. Depths that the program leaves open become `defaults`, within the device's limits.
    ///
    /// # Safety
    ///
    /// `given` is null or valid.
    unsafe fn conn_param(&self, given: *const rdma_conn_param, defaults: (u8, u8)) -> Result<ConnParam> {
        // SAFETY: the caller's promise; the QP lives as long as the identifier names it.
        let (given, qp) = unsafe { (given.as_ref().map(|given| given.decode()), self.c.qp.as_ref()) };
        if given.is_none() && qp.is_none() && !self.is_datagram() {
            return Err(Errno::EINVAL.because("an identifier without a QP needs parameters that name one"));
        }
        let mut param = given.unwrap_or_else(|| {
            let mut param = ConnParam::default();
            (param.responder_resources, param.initiator_depth) = (RDMA_MAX_RESP_RES, RDMA_MAX_INIT_DEPTH);
            (param.retry_count, param.rnr_retry_count) = (DEFAULT_RETRY_COUNT, DEFAULT_RETRY_COUNT);
            param
        });
        let limits = &self.library.limits;
        for (name, depth, default, limit) in [
            ("responder_resources", &mut param.responder_resources, defaults.0, limits.max_qp_rd_atom),
            ("initiator_depth", &mut param.initiator_depth, defaults.1, limits.max_qp_init_rd_atom),
        ] {
            if *depth == u8::MAX {
                *depth = default.min(limit);
            } else if *depth > limit && !self.is_datagram() {
                return Err(Errno::EINVAL.because(format!("{name} is {depth}, but the device allows {limit}")));
            }
        }
        (param.ece_vendor_id, param.ece_options) = self.local_ece;
        if let Some(qp) = qp {
            (param.qp_num, param.srq) = (qp.qp_num, !qp.srq.is_null());
            // librdmacm hands a REQ's vendor to the server's QP, and mlx5 then fails for any but its own.
            (param.ece_vendor_id, param.ece_options) = (0, 0);
        }
        self.library.providers().for_each(|provider| provider.note_conn_param(param.qp_num));
        Ok(param)
    }

    /// Takes the QP to RTS. A server's `own` depths replace those that the client asked for.
    fn start_qp(&self, own: Option<&ConnParam>) -> Result<()> {
        if self.c.qp.is_null() || self.is_datagram() {
            return Ok(());
        }
        // INIT again, because the access flags were not known when the QP was made.
        [QpState::Init, QpState::Rtr, QpState::Rts].into_iter().try_for_each(|state| {
            let mut attr = self.library.cm.qp_attr(self.handle, state)?;
            if let Some(own) = own {
                attr.max_dest_rd_atomic = attr.max_dest_rd_atomic.and(Some(own.responder_resources));
                attr.max_rd_atomic = attr.max_rd_atomic.and(Some(own.initiator_depth));
            }
            self.modify_qp(&attr)
        })
    }

    /// Does the client's part after the server's reply.
    pub(super) fn finish_connecting(&mut self) -> Result<()> {
        let result = self.start_qp(None).and_then(|()| self.library.cm.establish(self.handle));
        if result.is_err() {
            self.failed_to_connect = true;
            let _ = self.stop_qp();
        }
        result
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn ferroce_rdma_connect(id: *mut rdma_cm_id, param: *const rdma_conn_param) -> c_int {
    // SAFETY: the C contract.
    unsafe {
        let started = explained("rdma_connect", id, |id, _| {
            id.library.cm.connect(id.handle, &id.conn_param(param, (u8::MAX, u8::MAX))?)
        });
        complete(id, started)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn ferroce_rdma_accept(id: *mut rdma_cm_id, param: *const rdma_conn_param) -> c_int {
    let mut is_done = false;
    // SAFETY: the C contract.
    unsafe {
        let started = explained("rdma_accept", id, |id, _| {
            let mut param = id.conn_param(param, id.asked)?;
            // As in librdmacm, whose clients fail on a reply with any vendor but their own.
            param.ece_vendor_id = id.remote_ece.0;
            id.start_qp(Some(&param))?;
            id.library.cm.accept(id.handle, &param).inspect_err(|_| drop(id.stop_qp()))?;
            is_done = id.is_datagram();
            if is_done && id.is_synchronous {
                id.acknowledge_own_event();
            }
            Ok(())
        });
        if is_done { started } else { complete(id, started) }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_rdma_reject(id: *mut rdma_cm_id, private_data: *const c_void, len: u8) -> c_int {
    let param = rdma_conn_param { private_data, private_data_len: len, ..Default::default() };
    // SAFETY: the C contract.
    unsafe { explained("rdma_reject", id, |id, _| id.library.cm.reject(id.handle, &param.decode().private_data)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_rdma_establish(id: *mut rdma_cm_id) -> c_int {
    // SAFETY: the C contract.
    unsafe {
        explained("rdma_establish", id, |id, _| external_qp(id).and_then(|()| id.library.cm.establish(id.handle)))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_rdma_notify(id: *mut rdma_cm_id, event: u32) -> c_int {
    let notify = |id: &mut Id, _: &mut _| match event {
        IBV_EVENT_COMM_EST => {
            // SAFETY: an identifier's context, if it has one, is never closed.
            let is_news = unsafe { Context::of(id.c.verbs) }?.provider.confirm_connection(id.handle)?;
            require(is_news, Errno(libc::EISCONN), "the connection is established already")
        }
        _ => Err(Errno::EINVAL.because("only IBV_EVENT_COMM_EST concerns the connection manager")),
    };
    // SAFETY: the C contract.
    unsafe { with_id(id, notify) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn ferroce_rdma_disconnect(id: *mut rdma_cm_id) -> c_int {
    let disconnect = |id: &mut Id, _: &mut _| id.stop_qp().and_then(|()| id.library.cm.disconnect(id.handle));
    // SAFETY: the C contract.
    unsafe { complete(id, explained("rdma_disconnect", id, disconnect)) }
}

fn external_qp(id: &Id) -> Result<()> {
    if id.c.qp.is_null() { Ok(()) } else { Err(Errno::EINVAL.because("that call is for identifiers without a QP")) }
}

/// The options reach the peer unchanged: the device does not interpret them.
#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_rdma_set_local_ece(id: *mut rdma_cm_id, ece: *const ibv_ece) -> c_int {
    // SAFETY: the C contract.
    unsafe {
        probed("rdma_set_local_ece", id, |id, _| match required(ece.as_ref(), "the ECE")? {
            &ibv_ece { vendor_id: vendor_id @ 1.., options, comp_mask: 0 } => {
                external_qp(id).map(|()| id.local_ece = (vendor_id, options))
            }
            _ => Err(Errno::EINVAL.because("an ECE needs a vendor, and a comp_mask of 0")),
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ferroce_rdma_get_remote_ece(id: *mut rdma_cm_id, ece: *mut ibv_ece) -> c_int {
    // SAFETY: the C contract.
    unsafe {
        probed("rdma_get_remote_ece", id, |id, _| {
            let (ece, (vendor_id, options)) = (required(ece.as_mut(), "the ECE")?, id.remote_ece);
            external_qp(id).map(|()| *ece = ibv_ece { vendor_id, options, comp_mask: 0 })
        })
    }
}
