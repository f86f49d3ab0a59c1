//! The list of devices, and opening and closing them.

use std::ffi::{c_char, c_int};
use std::ptr;
use std::sync::OnceLock;

use ferroce_abi::*;
use ferroce_provider::{Errno, Error, Result};
use ferroce_soft::Description;
use ferroce_soft::findings::{self, Severity};

use crate::call::{self, input};
use crate::context::Context;
use crate::explain::Verb;
use crate::{absent, describe, fork_init, verbs, view};

/// A device as programs see it. It lives as long as the process, since they compare these by address.
#[repr(C)]
struct Device {
    c: ibv_device,
    /// libmlx5 and libefa read what the real library keeps here, to tell whether a device is theirs.
    not_theirs: [usize; 32],
    index: c_int,
    guid: u64,
}

impl Device {
    /// # Safety
    ///
    /// `device` is null or came from the list.
    unsafe fn of(device: *mut ibv_device) -> Result<&'static Self> {
        // SAFETY: the caller's promise.
        unsafe { input(device.cast()) }
    }
}

/// Reports a failure without the name of a call, as when the device cannot be opened.
pub(crate) fn announce(error: &Error) {
    findings::report(Severity::Error, "failed-call", error.reason());
}

fn devices() -> Result<&'static [Device]> {
    static DEVICES: OnceLock<Vec<Device>> = OnceLock::new();
    if let Some(devices) = DEVICES.get() {
        return Ok(devices);
    }
    let described = describe::all().inspect_err(announce)?;
    let devices = described.iter().zip(0..).map(|(Description { device, .. }, index)| Device {
        c: ibv_device {
            node_type: IBV_NODE_CA,
            transport_type: IBV_TRANSPORT_IB,
            name: write_c_string(&device.name),
            dev_name: write_c_string(&format!("uverbs{index}")),
            dev_path: write_c_string(&format!("/sys/class/infiniband_verbs/uverbs{index}")),
            ibdev_path: write_c_string(&format!("/sys/class/infiniband/{}", device.name)),
            ..Default::default()
        },
        not_theirs: [0; 32],
        index,
        guid: device.guid,
    });
    let devices = devices.collect();
    Ok(DEVICES.get_or_init(|| devices))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ferroce_ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
    // SAFETY: the C contract, under which `count` may be null. The list has room for what is written.
    call::pointer(|| unsafe {
        let _ = call::output(count, 0);
        let devices = devices()?;
        // From malloc, as some programs end it with `free`.
        let list = libc::calloc(devices.len() + 1, size_of::<usize>()).cast::<*mut ibv_device>();
        call::require(!list.is_null(), Errno::ENOMEM, "there is no memory for the list of devices")?;
        for (index, device) in devices.iter().enumerate() {
            list.add(index).write(ptr::from_ref(device).cast_mut().cast());
        }
        let _ = call::output(count, devices.len() as c_int);
        Ok(list)
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ferroce_ibv_free_device_list(list: *mut *mut ibv_device) {
    // SAFETY: the C contract: the list came from calloc above.
    unsafe { libc::free(list.cast()) }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ferroce_ibv_get_device_name(device: *mut ibv_device) -> *const c_char {
    // SAFETY: the C contract.
    unsafe { Device::of(device) }.map_or(ptr::null(), |device| device.c.name.as_ptr())
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ferroce_ibv_get_device_guid(device: *mut ibv_device) -> u64 {
    // SAFETY: the C contract.
    unsafe { Device::of(device) }.map_or(0, |device| device.guid.to_be())
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ferroce_ibv_get_device_index(device: *mut ibv_device) -> c_int {
    // SAFETY: the C contract.
    unsafe { Device::of(device) }.map_or(-1, |device| device.index)
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ferroce_ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    call::pointer(|| {
        // SAFETY: the C contract.
        let name = read_c_string(&unsafe { Device::of(device) }?.c.name);
        fork_init::on_open();
        view::keep_shared_counters();
        Context::open(device, &name, absent::fill(verbs::operations())).inspect_err(announce)
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ferroce_ibv_close_device(context: *mut ibv_context) -> c_int {
    // SAFETY: the C contract.
    Verb("ibv_close_device").minus_one(|| unsafe { Context::close(context) })
}

/// Nothing is pinned, so a child's copy of registered memory disturbs no transfer.
#[unsafe(no_mangle)]
extern "C" fn ferroce_ibv_is_fork_initialized() -> u32 {
    IBV_FORK_UNNEEDED
}
