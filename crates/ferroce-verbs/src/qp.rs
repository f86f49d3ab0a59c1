//! Queue pairs: making them and moving them between states.

use std::ffi::c_int;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use ferroce_abi::*;
use ferroce_provider::{
    Capabilities, CqHandle, CqInit, Errno, Operations, Provider, QpAttr, QpCaps, QpHandle, QpInit, QpState, QpType,
    Result,
};

use crate::cq::Cq;
use crate::device::{Driver, VerbsDevice};
use crate::sys::{Explain, Outcome, context_pointer, created, driver_op, lock, status};
use crate::thread_domain::ThreadDomain;
use crate::{explain, mlx5};

/// What a [`QpHandle`] points to.
pub(crate) struct QueuePair {
    pub raw: *mut ibv_qp,
    /// The same QP's extended interface, or null.
    pub extended: *mut ibv_qp_ex,
    /// The `IBV_QP_EX_WITH_*` flags of what that interface posts; none if it is null.
    pub send_ops_flags: u64,
    thread_domain: Option<ThreadDomain>,
    pub qp_type: QpType,
    pub qp_num: u32,
    pub caps: QpCaps,
    pub has_srq: bool,
    /// Whether it has left RTR since it was last in RESET.
    pub may_send: AtomicBool,
    cqs: [CqHandle; 2],
    /// The mask of the attributes set since RESET. Held during a change, which the library does not lock.
    set: Mutex<c_int>,
}

impl QueuePair {
    /// # Safety
    ///
    /// The handle came from [`QueuePair::create`], and is not destroyed during `'a`.
    #[inline]
    pub(crate) unsafe fn from_handle<'a>(handle: QpHandle) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*(handle.0 as *const Self) }
    }

    /// # Safety
    ///
    /// `pd` and the handles in `init` are live ones of `device`.
    pub(crate) unsafe fn create(device: &VerbsDevice, pd: *mut ibv_pd, init: &QpInit) -> Result<Box<Self>> {
        // Atomic WRITE has no other interface than the extended one.
        let all = || Operations::all().send_ops_flags(init.qp_type, device.attr.capabilities);
        let wanted = init.send_ops_flags.or_else(|| device.has(Capabilities::ATOMIC_WRITE).then(all)).unwrap_or(0);
        // SAFETY: the caller's promise.
        unsafe {
            // A thread domain and the extended interface only add speed, so a driver that lacks them does without.
            let thread_domain = init.single_threaded.then(|| ThreadDomain::new(device, pd).ok()).flatten();
            let pd = thread_domain.as_ref().map_or(pd, |domain| domain.parent);
            let attempt = |flags| create_in_driver(device, pd, init, flags).map(|made| (made, flags));
            let made = attempt(wanted).or_else(|errno| if wanted == 0 { Err(errno) } else { attempt(0) });
            let ((raw, caps), send_ops_flags) = match made {
                Ok(made) => made,
                Err(errno) => {
                    thread_domain.into_iter().for_each(|domain| domain.free(device));
                    return Err(errno).or_because("create a QP", |errno| explain::qp(&device.attr, init, errno));
                }
            };
            drop(device.purges.write());
            let extended = if send_ops_flags == 0 { ptr::null_mut() } else { (device.verbs.ibv_qp_to_qp_ex)(raw) };
            Ok(Box::new(Self {
                raw,
                extended,
                send_ops_flags: if extended.is_null() { 0 } else { send_ops_flags },
                thread_domain,
                qp_type: init.qp_type,
                qp_num: (*raw).qp_num,
                caps,
                has_srq: init.srq.is_some(),
                may_send: AtomicBool::new(false),
                cqs: [init.send_cq, init.recv_cq],
                set: Mutex::new(0),
            }))
        }
    }

    /// # Safety
    ///
    /// The handle is a live one of `device`, and ends here if this succeeds.
    pub(crate) unsafe fn destroy(device: &VerbsDevice, handle: QpHandle) -> Outcome {
        // ConnectX's driver purges before it frees the number.
        let _purging = (device.driver() != Driver::ConnectX).then(|| device.purges.read());
        // SAFETY: the caller's promise.
        unsafe {
            device.destroyed(status((device.verbs.ibv_destroy_qp)(Self::from_handle(handle).raw)))?;
            let qp = Box::from_raw(handle.0 as *mut Self);
            qp.forget_completions();
            qp.thread_domain.into_iter().for_each(|domain| domain.free(device));
        }
        Ok(())
    }

    pub(crate) fn modify(&self, device: &VerbsDevice, attr: &QpAttr) -> Result<()> {
        let (mut c, mask) = ibv_qp_attr::encode(attr);
        let mut set = lock(&self.set);
        // SAFETY: the QP is live.
        if let Err(errno) = status(unsafe { (device.verbs.ibv_modify_qp)(self.raw, &mut c, mask) }) {
            return Err(errno).or_because(&self.change(attr), |errno| self.refusal(device, attr, errno));
        }
        *set |= mask & !(IBV_QP_CUR_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY);
        match attr.state {
            Some(QpState::Reset) => {
                *set = 0;
                self.may_send.store(false, Ordering::Relaxed);
                self.forget_completions();
            }
            Some(QpState::Rts | QpState::Error) => self.may_send.store(true, Ordering::Relaxed),
            _ => {}
        }
        Ok(())
    }

    fn change(&self, attr: &QpAttr) -> String {
        match attr.state {
            Some(state) => format!("move QP {} to {state}", self.qp_num),
            None => format!("modify QP {}", self.qp_num),
        }
    }

    /// The likely reason why `attr` was refused. The kernel gives only an errno.
    fn refusal(&self, device: &VerbsDevice, attr: &QpAttr, errno: Errno) -> Option<String> {
        let now = self.read(device, IBV_QP_STATE | IBV_QP_PORT).ok()?;
        if let Err(error) = attr.check_transition(self.qp_type, QpState::from_raw(now.qp_state)?) {
            return Some(error.reason().into());
        }
        let port = attr.port.or(attr.av.map(|av| av.port)).unwrap_or(now.port_num);
        explain::port(&device.attr, port).or_else(|| {
            let port = device.port(port).ok()?;
            let path = || attr.av.and_then(|av| explain::path(&port, &device.gids(av.port).ok()?, &av, errno));
            explain::qp_attr(&device.attr, &port, attr).or_else(path)
        })
    }

    pub(crate) fn query(&self, device: &VerbsDevice) -> Result<QpAttr> {
        let set = lock(&self.set);
        let mask = *set | IBV_QP_STATE;
        self.read(device, mask).or_cannot("query a QP")?.decode(mask)
    }

    fn read(&self, device: &VerbsDevice, mask: c_int) -> Outcome<ibv_qp_attr> {
        let (mut attr, mut init) = Default::default();
        // SAFETY: the QP is live, and both structs are writable.
        status(unsafe { (device.verbs.ibv_query_qp)(self.raw, &mut attr, mask, &mut init) })?;
        Ok(attr)
    }

    fn forget_completions(&self) {
        let distinct = if self.cqs[0] == self.cqs[1] { 1 } else { 2 };
        for &cq in &self.cqs[..distinct] {
            // SAFETY: a CQ outlives its QPs, and this one's destruction has not returned yet.
            unsafe { Cq::from_handle(cq) }.forget(self.qp_num);
        }
    }
}

impl VerbsDevice {
    /// The kernel and the library gained atomic WRITE apart, and only a QP tells of the library.
    pub(crate) fn library_has_atomic_write(&self) -> bool {
        let Ok(pd) = self.alloc_pd() else { return false };
        let caps = QpCaps { max_send_wr: 1, max_recv_wr: 1, max_send_sge: 1, max_recv_sge: 1, max_inline_data: 0 };
        // SAFETY: every handle is made here, and destroyed once after its last use.
        unsafe {
            let works = self.create_cq(&CqInit::new(2)).is_ok_and(|(cq, _)| {
                let qp = self.create_qp(pd, &QpInit::new(QpType::Rc, cq, cq, caps));
                let works = qp.is_ok_and(|qp| {
                    let is_extended = !QueuePair::from_handle(qp.handle).extended.is_null();
                    self.destroy_qp(qp.handle).is_ok() && is_extended
                });
                self.destroy_cq(cq).is_ok() && works
            });
            self.dealloc_pd(pd).is_ok() && works
        }
    }
}

/// Makes the driver's QP, with the extended interface unless `send_ops_flags` is 0, and returns it with its sizes.
///
/// # Safety
///
/// As for [`QueuePair::create`].
unsafe fn create_in_driver(
    device: &VerbsDevice,
    pd: *mut ibv_pd,
    init: &QpInit,
    send_ops_flags: u64,
) -> Outcome<(*mut ibv_qp, QpCaps)> {
    // SAFETY: the caller's promise. The plain attributes are the start of the extended ones.
    unsafe {
        let mut c = ibv_qp_init_attr_ex {
            qp_context: context_pointer(init.context),
            send_cq: Cq::from_handle(init.send_cq).raw,
            recv_cq: Cq::from_handle(init.recv_cq).raw,
            srq: init.srq.map_or(ptr::null_mut(), |srq| srq.0 as _),
            cap: (&init.caps).into(),
            qp_type: init.qp_type as u32,
            sq_sig_all: init.signal_all.into(),
            comp_mask: IBV_QP_INIT_ATTR_PD | if send_ops_flags == 0 { 0 } else { IBV_QP_INIT_ATTR_SEND_OPS_FLAGS },
            pd,
            send_ops_flags,
            ..Default::default()
        };
        let raw = match device.mlx5_create_qp.filter(|_| mlx5::could_overrun(init)) {
            Some(create) => create(device.context, &mut c, &mut { mlx5::NO_SCATTER_TO_CQE }),
            None if send_ops_flags == 0 => (device.verbs.ibv_create_qp)(pd, (&raw mut c).cast()),
            None => driver_op(verbs_get_ctx_op!(device.context, create_qp_ex))?(device.context, &mut c),
        };
        Ok((created(raw)?, (&c.cap).into()))
    }
}
