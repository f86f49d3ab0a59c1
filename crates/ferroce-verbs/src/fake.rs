//! Tests against a faked libibverbs, for what Soft-RoCE and the stand-in cannot show.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::{Barrier, mpsc};
use std::time::{Duration, Instant};

use ferroce_abi::*;
use ferroce_provider::*;

use crate::library::Verbs;
use crate::{VerbsDevice, mlx5};

thread_local! {
    static CALLS: RefCell<Vec<String>> = RefCell::default();
}

fn record(call: impl Into<String>) {
    CALLS.with_borrow_mut(|calls| calls.push(call.into()));
}

fn new<T>(object: T) -> *mut T {
    Box::leak(Box::new(object))
}

/// Defines a function of the library, whose arguments are all valid.
macro_rules! fake {
    (|$($argument:tt: $type:ty),*| -> $result:ty $body:block) => {{
        unsafe extern "C" fn function($($argument: $type),*) -> $result {
            #[allow(unused_unsafe, reason = "not every one follows a pointer")]
            // SAFETY: the provider passes live objects.
            unsafe { $body }
        }
        function
    }};
}

fn new_qp(how: &str, attr: &ibv_qp_init_attr_ex) -> *mut ibv_qp {
    record(how);
    new(ibv_qp_ex { qp_base: ibv_qp { pd: attr.pd, qp_num: 7, ..Default::default() }, ..Default::default() }).cast()
}

/// A driver with CQs that stay empty, and plain QPs that all have one number.
struct Driver {
    verbs: Verbs,
    table: verbs_context,
    mlx5_create_qp: Option<mlx5::CreateQp>,
}

impl Driver {
    fn new() -> Self {
        let (mut verbs, mut table) = (Verbs::unfilled(), verbs_context::default());
        (table.sz, table.context.abi_compat) = (size_of_val(&table), ptr::without_provenance_mut(usize::MAX));
        table.context.ops.poll_cq = Some(fake!(|_: *mut ibv_cq, _: c_int, _: *mut ibv_wc| -> c_int { 0 }));
        verbs.ibv_close_device = fake!(|_: *mut ibv_context| -> c_int { 0 });
        verbs.ibv_create_cq = fake!(|context: *mut ibv_context,
                                     _: c_int,
                                     _: *mut c_void,
                                     _: *mut ibv_comp_channel,
                                     _: c_int|
         -> *mut ibv_cq { new(ibv_cq { context, ..Default::default() }) });
        verbs.ibv_create_qp =
            fake!(|_: *mut ibv_pd, attr: *mut ibv_qp_init_attr| -> *mut ibv_qp { new_qp("plain", &*attr.cast()) });
        verbs.ibv_qp_to_qp_ex = fake!(|qp: *mut ibv_qp| -> *mut ibv_qp_ex { qp.cast() });
        verbs.ibv_destroy_qp = fake!(|_: *mut ibv_qp| -> c_int { 0 });
        Self { verbs, table, mlx5_create_qp: None }
    }

    fn open(self) -> (VerbsDevice, CqHandle) {
        // SAFETY: the table is leaked, and the pointer keeps the right to all of it.
        let context = unsafe { &raw mut (*new(self.table)).context };
        let device = VerbsDevice::around(Box::leak(Box::new(self.verbs)), context, "".into(), self.mlx5_create_qp);
        // SAFETY: it names no channel.
        let (cq, _) = unsafe { device.create_cq(&CqInit::new(8)) }.unwrap();
        (device, cq)
    }
}

fn create_qp(device: &VerbsDevice, cq: CqHandle, change: impl FnOnce(&mut QpInit)) -> QpHandle {
    let mut init = QpInit::new(QpType::Rc, cq, cq, QpCaps { max_recv_sge: 1, ..QpCaps::default() });
    change(&mut init);
    // SAFETY: the CQ is live, and the fake follows no other handle.
    unsafe { device.create_qp(PdHandle(1), &init) }.unwrap().handle
}

#[test]
fn connectx_scatters_to_the_completion_only_where_no_stale_entry_follows() {
    let mut driver = Driver::new();
    driver.mlx5_create_qp =
        Some(fake!(|_: *mut ibv_context, attr: *mut ibv_qp_init_attr_ex, own: *mut mlx5::QpInitAttr| -> *mut ibv_qp {
            new_qp(&format!("mlx5 {} {}", (*own).comp_mask, (*own).create_flags), &*attr)
        }));
    let (device, cq) = driver.open();
    create_qp(&device, cq, |_| {});
    create_qp(&device, cq, |init| init.caps.max_recv_sge = 2);
    create_qp(&device, cq, |init| init.srq = Some(SrqHandle(1)));
    assert_eq!(CALLS.take(), ["plain", "mlx5 1 8", "mlx5 1 8"]);
}

#[test]
fn a_driver_without_builders_or_thread_domains_makes_a_plain_qp() {
    let (device, cq) = Driver::new().open();
    create_qp(&device, cq, |init| (init.send_ops_flags, init.single_threaded) = (Some(Operations::SEND.bits()), true));
    assert_eq!(CALLS.take(), ["plain"]);
}

#[test]
fn a_thread_domain_is_made_for_its_qp_and_freed_with_it() {
    let mut driver = Driver::new();
    driver.table.alloc_td =
        Some(fake!(|context: *mut ibv_context, _: *mut ibv_td_init_attr| -> *mut ibv_td { new(ibv_td { context }) }));
    driver.table.alloc_parent_domain =
        Some(fake!(|context: *mut ibv_context, attr: *mut ibv_parent_domain_init_attr| -> *mut ibv_pd {
            new(ibv_pd { context, handle: 40 + u32::from(!(*attr).td.is_null()) })
        }));
    driver.table.create_qp_ex = Some(fake!(|_: *mut ibv_context, attr: *mut ibv_qp_init_attr_ex| -> *mut ibv_qp {
        new_qp(&format!("operations {:#x} in {}", (*attr).send_ops_flags, (*(*attr).pd).handle), &*attr)
    }));
    driver.verbs.ibv_dealloc_pd = fake!(|pd: *mut ibv_pd| -> c_int {
        record(format!("free {}", (*pd).handle));
        0
    });
    driver.table.dealloc_td = Some(fake!(|_: *mut ibv_td| -> c_int {
        record("free the thread domain");
        0
    }));
    let (device, cq) = driver.open();
    let read = Some(Operations::READ.bits());
    let qp = create_qp(&device, cq, |init| (init.send_ops_flags, init.single_threaded) = (read, true));
    // SAFETY: the QP is live.
    unsafe { device.destroy_qp(qp) }.unwrap();
    let expected = [&format!("operations {IBV_QP_EX_WITH_RDMA_READ:#x} in 41"), "free 41", "free the thread domain"];
    assert_eq!(CALLS.take(), expected);
}

#[test]
fn connectx_gets_a_single_threaded_cq_and_its_moderation() {
    let mut driver = Driver::new();
    driver.mlx5_create_qp = Some(fake!(|_: *mut ibv_context,
                                        _: *mut ibv_qp_init_attr_ex,
                                        _: *mut mlx5::QpInitAttr|
     -> *mut ibv_qp { ptr::null_mut() }));
    driver.table.create_cq_ex = Some(fake!(|context: *mut ibv_context,
                                            attr: *mut ibv_cq_init_attr_ex|
     -> *mut ibv_cq_ex {
        record(format!("single-threaded: {}", (*attr).comp_mask & (*attr).flags == IBV_CREATE_CQ_ATTR_SINGLE_THREADED));
        new(ibv_cq_ex { cq: ibv_cq { context, ..Default::default() }, ..Default::default() })
    }));
    driver.table.modify_cq = Some(fake!(|_: *mut ibv_cq, attr: *mut ibv_modify_cq_attr| -> c_int {
        record(format!("{} or {} us", (*attr).moderate.cq_count, (*attr).moderate.cq_period));
        0
    }));
    let ((mut device, _), mut init) = (driver.open(), CqInit::new(8));
    (device.attr.capabilities, init.single_threaded) = (Capabilities::CQ_MODERATION, true);
    // SAFETY: it names no channel, and the CQ is live.
    unsafe { device.moderate_cq(device.create_cq(&init).unwrap().0, 16, 50) }.unwrap();
    assert_eq!(CALLS.take(), ["single-threaded: true", "16 or 50 us"]);
}

#[test]
fn a_qp_with_a_reused_number_waits_for_the_purge() {
    static IN_DESTROY: Barrier = Barrier::new(2);
    let mut driver = Driver::new();
    driver.verbs.ibv_destroy_qp = fake!(|_: *mut ibv_qp| -> c_int {
        (0..2).for_each(|_| _ = IN_DESTROY.wait());
        0
    });
    let ((device, cq), (made, new_qps)) = (driver.open(), mpsc::channel());
    let old = create_qp(&device, cq, |_| {});
    let came_early = std::thread::scope(|scope| {
        // SAFETY: the QP is live.
        scope.spawn(|| unsafe { device.destroy_qp(old) }.unwrap());
        IN_DESTROY.wait();
        scope.spawn(|| made.send(create_qp(&device, cq, |_| {})).unwrap());
        let came_early = new_qps.recv_timeout(Duration::from_millis(50)).is_ok();
        IN_DESTROY.wait();
        came_early
    });
    assert!(!came_early && new_qps.try_recv().is_ok());
}

/// As with mlx5, whose polls go on finding nothing.
#[test]
fn polling_ends_once_the_kernel_has_taken_the_device_away() {
    let (mut driver, (events, mut kernel)) = (Driver::new(), std::io::pipe().unwrap());
    driver.table.context.async_fd = events.as_raw_fd();
    driver.verbs.ibv_query_port = fake!(|_: *mut ibv_context, _: u8, _: *mut ibv_port_attr| -> c_int { libc::EIO });
    driver.verbs.ibv_destroy_cq = fake!(|_: *mut ibv_cq| -> c_int { libc::EIO });
    let (device, cq) = driver.open();
    let channel = new(ibv_comp_channel { refcnt: 1, ..Default::default() });
    // SAFETY: the CQ is live.
    unsafe { (*crate::cq::Cq::from_handle(cq).raw).channel = channel };
    // SAFETY: the CQ is live.
    let poll = || unsafe { device.poll_cq(cq, &mut [WorkCompletion::default()]) };
    assert!((0..1000).all(|_| poll() == Ok(0)) && !device.is_lost());

    kernel.write_all(b"DEVICE_FATAL").unwrap();
    let start = Instant::now();
    while poll() == Ok(0) {
        assert!(start.elapsed() < Duration::from_secs(30), "the loss went unnoticed");
    }
    assert_eq!(poll(), Err(Error::device_lost()));
    // SAFETY: the CQ is live, and the channel is leaked.
    assert_eq!(unsafe { (device.destroy_cq(cq), (*channel).refcnt) }, (Ok(()), 0));
}
