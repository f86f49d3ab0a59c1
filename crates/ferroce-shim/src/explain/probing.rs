//! Tells a program that has run into a limit from one that is probing for it.
//!
//! Libraries find the largest inline size by trying, and fill a queue until it refuses. Only what a program does next
//! shows which it is. So the explanation is held back: it is dropped if the call then succeeds, and told if the
//! process ends or a while passes first.
//!
//! Many sound programs also destroy objects in the wrong order on their way out, and ignore the result. That
//! explanation is held in the same way, and printed only if the process fails meanwhile.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use ferroce_provider::Error;
use ferroce_soft::background;
use ferroce_soft::findings::{self, PerProcess, Severity, lock_at_exit};
use nix::sys::signal::SigSet;

use super::{crash, report, sentence};
use crate::call::{self, lock};

unsafe extern "C" {
    /// glibc's `atexit` that tells the status.
    fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// How long a program has to try again.
const HOLD: Duration = Duration::from_secs(2);

/// Spares every successful call the lock.
static IS_HOLDING: AtomicBool = AtomicBool::new(false);

/// Set while the last thing done with a QP was to destroy it unused, as a search from below does before it fails.
static HAS_DISCARDED_QP: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
struct State {
    held: Vec<Held>,
    /// The limits that the program is known to probe for, each by its call and the first word of its reason.
    probed: Vec<(&'static str, String)>,
    has_timer: bool,
}

struct Held {
    call: &'static str,
    error: Error,
    until: Instant,
    is_limit: bool,
}

static STATE: PerProcess<Mutex<State>> = PerProcess::new();

fn limit_of(error: &Error) -> &str {
    error.reason().split(' ').next().unwrap_or_default()
}

pub(crate) fn on_qp_discarded() {
    HAS_DISCARDED_QP.store(true, Relaxed);
}

pub(crate) fn on_qp_used() {
    HAS_DISCARDED_QP.store(false, Relaxed);
}

#[inline]
pub(super) fn on_success(call: &'static str) {
    if IS_HOLDING.load(Relaxed) {
        forgive(call);
    }
}

#[cold]
fn forgive(call: &'static str) {
    let mut state = lock(STATE.get());
    if let Some(index) = state.held.iter().position(|held| held.is_limit && held.call == call) {
        let held = state.held.remove(index);
        state.probed.push((call, limit_of(&held.error).to_owned()));
        state.on_change();
    }
    // A forked child holds nothing of its parent's.
    IS_HOLDING.store(state.held.iter().any(|held| held.is_limit), Relaxed);
}

pub(super) fn on_limit(call: &'static str, error: &Error) {
    let state = lock(STATE.get());
    let is_probe = state.probed.iter().any(|(known, limit)| *known == call && limit == limit_of(error))
        || call == "ibv_create_qp" && HAS_DISCARDED_QP.load(Relaxed);
    if !is_probe {
        hold(state, call, error, true);
    }
}

pub(super) fn on_untidy_end(call: &'static str, error: &Error) {
    findings::record(Severity::Error, "failed-call", sentence(call, error));
    hold(lock(STATE.get()), call, error, false);
}

fn hold(mut state: MutexGuard<'_, State>, call: &'static str, error: &Error, is_limit: bool) {
    static AT_EXIT: Once = Once::new();
    if state.held.iter().any(|held| held.call == call && held.error == *error) {
        return;
    }
    // SAFETY: the library is never unloaded, so the function outlives the registration.
    AT_EXIT.call_once(|| _ = unsafe { on_exit(tell_at_exit, ptr::null_mut()) });
    state.held.retain(|held| held.call != call);
    state.held.push(Held { call, error: error.clone(), until: Instant::now() + HOLD, is_limit });
    state.has_timer = state.has_timer || start_timer();
    state.on_change();
    if !state.has_timer {
        tell(state, |_| true);
    }
}

impl State {
    fn on_change(&self) {
        IS_HOLDING.store(self.held.iter().any(|held| held.is_limit), Relaxed);
        crash::set_last_words(self.held.iter().map(|held| sentence(held.call, &held.error)));
    }
}

fn tell(mut state: MutexGuard<'_, State>, is_due: impl Fn(&Held) -> bool) {
    let due: Vec<_> = state.held.extract_if(.., |held| is_due(held)).collect();
    // Told before the crash handler forgets them, so that no moment has neither.
    due.iter().filter(|held| held.is_limit).for_each(|held| report(held.call, &held.error));
    if !due.is_empty() {
        state.on_change();
    }
}

extern "C" fn tell_at_exit(status: c_int, _: *mut c_void) {
    let _ = call::guard(|| {
        let Some(state) = lock_at_exit(STATE.get()) else { return Ok(()) };
        if status != 0 && findings::is_printed(Severity::Error) {
            let ignored = state.held.iter().filter(|held| !held.is_limit);
            ignored.for_each(|held| findings::print(&sentence(held.call, &held.error)));
        }
        tell(state, |_| true);
        Ok(())
    });
}

/// Starts a thread that lasts as long as anything is held, and takes no signal that is meant for the program.
fn start_timer() -> bool {
    let run = || {
        loop {
            let mut state = lock(STATE.get());
            let Some(until) = state.held.iter().map(|held| held.until).min() else { return state.has_timer = false };
            tell(state, |held| held.until <= Instant::now());
            thread::sleep(until.saturating_duration_since(Instant::now()));
        }
    };
    // The limit may be memory itself.
    background::check_room().is_ok() && background::spawn("ferroce-explain", SigSet::all(), run).is_ok()
}
