//! Ends the process when the program's last thread has ended, as libc would but for our threads.
//!
//! Nothing tells of another thread's end. So some of the program's are *watched*, with a destructor of ours: the one
//! that loaded this code, and each that has started a thread of ours. Only when none is left are the threads counted.

use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::Duration;
use std::{fs, panic, process, ptr, thread};

use nix::sys::signal::SigSet;

use super::threads;
use crate::descriptors::above_standard;
use crate::findings::PerProcess;

/// The time between two counts: at first, and at most.
const PAUSE: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(200));

/// A watched thread has its process's ID under this key.
static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();

#[derive(Default)]
struct State {
    watched: usize,
    is_watched: bool,
}

fn state() -> MutexGuard<'static, State> {
    static STATE: PerProcess<Mutex<State>> = PerProcess::new();
    crate::lock(STATE.get())
}

#[used]
// SAFETY: the section holds pointers to functions like this one.
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = watch_this_thread;

/// A library that has never opened a device may be unloaded, and the destructor with it.
#[used]
// SAFETY: as above.
#[unsafe(link_section = ".fini_array")]
static AT_UNLOAD: extern "C" fn() = {
    extern "C" fn delete_key() {
        // SAFETY: the key is ours.
        KEY.get().copied().flatten().inspect(|&key| _ = unsafe { libc::pthread_key_delete(key) });
    }
    delete_key
};

/// Watches the calling thread.
pub(super) extern "C" fn watch_this_thread() {
    let create = || {
        let mut key = 0;
        // SAFETY: the pointer is to a live key, and the destructor does not unwind.
        (unsafe { libc::pthread_key_create(&mut key, Some(on_watched_thread_end)) } == 0).then_some(key)
    };
    let (Some(key), mark) = (*KEY.get_or_init(create), process::id() as usize) else { return };
    // SAFETY: the key is ours, and its value is never followed.
    let is_new = unsafe {
        libc::pthread_getspecific(key).addr() != mark
            && libc::pthread_setspecific(key, ptr::without_provenance(mark)) == 0
    };
    state().watched += usize::from(is_new);
}

extern "C" fn on_watched_thread_end(mark: *mut c_void) {
    // A forked child inherits the mark, but not the count.
    if mark.addr() != process::id() as usize {
        return;
    }
    _ = panic::catch_unwind(|| {
        let mut state = state();
        state.watched -= 1;
        if state.watched == 0 && !state.is_watched && *threads::count() > 0 {
            let mask = SigSet::thread_get_mask().unwrap_or(SigSet::empty());
            let start = |()| threads::start("ferroce-exit", SigSet::all(), move || watch(mask));
            state.is_watched = threads::check_room().and_then(start).is_ok();
        }
    });
}

/// Counts the threads until one is watched again, or this is the last of ours. Exit handlers run with `mask`.
fn watch(mask: SigSet) {
    let mut pause = PAUSE.0;
    loop {
        thread::sleep(pause);
        pause = PAUSE.1.min(pause * 2);
        let (mut state, ours) = (state(), threads::count());
        if state.watched > 0 || *ours == 1 {
            return state.is_watched = false;
        }
        if living_threads() == Some(*ours) {
            break;
        }
    }
    _ = mask.thread_set_mask();
    // SAFETY: no thread of the program is left to call it too.
    unsafe { libc::exit(0) }
}

fn living_threads() -> Option<usize> {
    let stat = above_standard(|| fs::read("/proc/self/stat")).ok()?;
    // The command's name comes first, and may hold any byte.
    let mut fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?.split_whitespace();
    // The main thread is counted until the process ends.
    let is_main_dead = fields.next()? == "Z";
    fields.nth(16)?.parse::<usize>().ok()?.checked_sub(is_main_dead.into())
}
