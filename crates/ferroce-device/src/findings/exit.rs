//! What a process with findings prints and returns at its exit.

use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard, Once};
use std::thread;
use std::time::Duration;

use super::{Severity, is_printed, journal, print};

/// The exit status of a run that would have succeeded but for a violation.
const VIOLATION_STATUS: c_int = 1;

/// Takes a lock in an exit handler. It gives up after a second, as `exit` may have interrupted the holder.
pub fn lock_at_exit<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    (0..1000).find_map(|_| mutex.try_lock().inspect_err(|_| thread::sleep(Duration::from_millis(1))).ok())
}

pub(super) fn watch() {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(register);
}

#[cfg(target_env = "gnu")]
fn register() {
    use std::ffi::c_void;

    unsafe extern "C" {
        fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn at_exit(status: c_int, _: *mut c_void) {
        if make_final_checks() && status == 0 {
            // SAFETY: glibc lets a handler call `exit`: it runs the remaining handlers, and ends with the new status.
            unsafe { libc::exit(VIOLATION_STATUS) }
        }
    }
    // SAFETY: the library is never unloaded, so the function outlives the registration.
    unsafe { on_exit(at_exit, std::ptr::null_mut()) };
}

/// Other C libraries neither tell a handler the status nor let it call `exit`.
#[cfg(not(target_env = "gnu"))]
fn register() {
    extern "C" fn at_exit() {
        if make_final_checks() {
            // SAFETY: neither call has a precondition.
            unsafe {
                libc::fflush(std::ptr::null_mut());
                libc::_exit(VIOLATION_STATUS);
            }
        }
    }
    // SAFETY: the library is never unloaded, so the function outlives the registration.
    unsafe { libc::atexit(at_exit) };
}

/// Tells of the repeats, and returns whether it is up to this process to fail.
fn make_final_checks() -> bool {
    let Some(ledger) = lock_at_exit(super::LEDGER.get()) else { return false };
    for (serial, finding) in ledger.iter().filter(|(_, finding)| finding.count > 1) {
        journal::append(&journal::finding(serial, finding));
    }
    for finding in ledger.told().filter(|finding| finding.count > 1 && is_printed(finding.severity)) {
        print(&format!("{} more like this: {finding}", finding.count - 1));
    }
    // Under `ferroce run` the process keeps its status, so that the command goes on as it would, and fails at its end.
    let fails = ledger.iter().any(|(_, finding)| finding.severity == Severity::Violation) && !journal::is_whole();
    if fails {
        print(&format!("process {} fails because of the violations above", std::process::id()));
    }
    fails
}
