//! The life of a device: all opens of a process share one, as they would share a NIC.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Once, OnceLock, Weak};

use ferroce_engine::Time;
use ferroce_provider::Result;

use crate::descriptors::above_standard;
use crate::nic::Nic;
use crate::sync::InCall;
use crate::{Config, fork, lock, progress};

pub(super) type Running = progress::Running<Nic>;

/// The open devices of one process.
struct Devices {
    process: (u32, u32),
    open: Mutex<Vec<(Config, Weak<Running>)>>,
    /// A forked child starts a list of its own, since this one's lock may have been held.
    in_child: OnceLock<Box<Devices>>,
}

static FIRST: OnceLock<Box<Devices>> = OnceLock::new();

fn devices() -> &'static Devices {
    let process = (std::process::id(), fork::generation());
    let mut link = &FIRST;
    loop {
        let devices =
            link.get_or_init(|| Box::new(Devices { process, open: Mutex::default(), in_child: OnceLock::new() }));
        if devices.process == process {
            return devices;
        }
        link = &devices.in_child;
    }
}

/// The process's device with this configuration, started if need be.
pub(super) fn get(config: &Config) -> Result<Arc<Running>> {
    static AT_EXIT: Once = Once::new();
    // SAFETY: the handler is a plain function that does not unwind.
    AT_EXIT.call_once(|| _ = unsafe { libc::atexit(make_final_checks) });

    let mut open = lock(&devices().open);
    open.retain(|(_, running)| running.strong_count() > 0);
    if let Some(running) = open.iter().filter(|(known, _)| known == config).find_map(|(_, running)| running.upgrade()) {
        return Ok(running);
    }
    let running = Arc::new(above_standard(|| Running::start(|| Nic::open(config, FLUSHES_ACKS.load(Relaxed))))?);
    // The first NIC ends last, as its disconnections must not overtake the others' ACKs.
    let place = if config.nic == 0 { open.len() } else { 0 };
    open.insert(place, (config.clone(), Arc::downgrade(&running)));
    Ok(running)
}

extern "C" fn make_final_checks() {
    at_exit(Nic::make_final_checks);
}

/// A NIC would have acknowledged what the program has seen, and the kernel would tell its peers. As a destructor this
/// runs after the program's exit handlers, which may still use their connections.
#[used]
// SAFETY: the section holds pointers to functions like this one.
#[unsafe(link_section = ".fini_array")]
static SHUT_DOWN: extern "C" fn() = {
    extern "C" fn shut_down() {
        at_exit(Nic::shut_down);
    }
    shut_down
};

static FLUSHES_ACKS: AtomicBool = AtomicBool::new(false);

/// Says that `_exit` and `exec` will call [`flush_acks`]. Only then do devices let a received message's ACK wait.
pub fn promise_to_flush_acks() {
    FLUSHES_ACKS.store(true, Relaxed);
}

/// Sends the ACKs that wait for a reply, before the process ends at once or becomes another program. A signal handler
/// may call this, and so may a child of `vfork`.
pub fn flush_acks() {
    at_exit(|nic, _| {
        nic.engine.flush_acks(&mut nic.tx);
        nic.tx.flush();
    });
}

fn at_exit(call: fn(&mut Nic, Time)) {
    // A program that has opened no device pays nothing at its exit.
    let mut all = std::iter::successors(FIRST.get(), |devices| devices.in_child.get());
    let Some(devices) = all.find(|devices| devices.process == (std::process::id(), fork::generation())) else { return };
    // A signal handler may have called `exit` while this thread held a lock.
    let (Ok(_in_call), Ok(open)) = (InCall::enter(), devices.open.try_lock()) else { return };
    open.iter().filter_map(|(_, running)| running.upgrade()).for_each(|running| running.at_exit(call));
}
