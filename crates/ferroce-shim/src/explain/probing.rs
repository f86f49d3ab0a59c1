//! Tells a program that has run into a limit from one that is probing for it.
//!
//! Libraries find the largest inline size by trying, and fill a queue until it refuses. Only what a program does next
//! shows which it is. So the explanation is held back: it is dropped if the call then succeeds, and told if the
//! process ends or a while passes first. A refusal that looks like a probe is left to the [`last_words`].
//!
//! Many sound programs also destroy objects in the wrong order on their way out, and ignore the result. That
//! explanation is held in the same way, and printed only if the process fails meanwhile.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use ferroce_provider::Error;
use ferroce_soft::background;
use ferroce_soft::findings::last_words::{self, Topic, Word};
use ferroce_soft::findings::{self, PerProcess, Severity, lock_at_exit};
use nix::sys::signal::SigSet;

use super::{report, sentence};
use crate::call::lock;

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

/// The program is ready for traffic, so it has done without whatever it was refused.
pub(crate) fn on_setup_done() {
    // A refusal that is still held stays a suspect: the NULL that the program got is often used only now.
    let state = IS_HOLDING.load(Relaxed).then(|| lock(STATE.get()));
    let is_held = |call| state.iter().flat_map(|state| &state.held).any(|held| held.call == call);
    last_words::doubt(|topic| matches!(topic, Topic::Call(call) if !is_held(call)));
}

#[inline]
pub(super) fn on_success(call: &'static str) {
    if IS_HOLDING.load(Relaxed) {
        on_retry_succeeded(call);
    }
}

#[cold]
fn on_retry_succeeded(call: &'static str) {
    let mut state = lock(STATE.get());
    if let Some(index) = state.held.iter().position(|held| held.is_limit && held.call == call) {
        let held = state.held.remove(index);
        state.probed.push((call, limit_of(&held.error).to_owned()));
        last_words::doubt(|topic| topic == Topic::Call(call));
    }
    // A forked child holds nothing of its parent's.
    state.on_change();
}

/// Holds a limit, unless that looks like a probe. Returns whether it has.
pub(super) fn on_limit(call: &'static str, error: &Error) -> bool {
    let state = lock(STATE.get());
    let is_probe = state.probed.iter().any(|(known, limit)| *known == call && limit == limit_of(error))
        || call == "ibv_create_qp" && HAS_DISCARDED_QP.load(Relaxed);
    if !is_probe {
        hold(state, call, error, true);
    }
    !is_probe
}

/// Keeps a refusal that is told only if the process fails.
pub(super) fn on_probe(call: &'static str, error: &Error) {
    last_words::keep(Word::new(Topic::Call(call), sentence(call, error)));
}

pub(super) fn on_failed_cleanup(call: &'static str, error: &Error) {
    findings::record(Severity::Error, "failed-call", sentence(call, error));
    hold(lock(STATE.get()), call, error, false);
}

fn hold(mut state: MutexGuard<'_, State>, call: &'static str, error: &Error, is_limit: bool) {
    if state.held.iter().any(|held| held.call == call && held.error == *error) {
        return;
    }
    state.held.retain(|held| held.call != call);
    state.held.push(Held { call, error: error.clone(), until: Instant::now() + HOLD, is_limit });
    on_probe(call, error);
    state.has_timer = state.has_timer || start_timer();
    state.on_change();
    if !state.has_timer {
        tell(state, |_| true);
    }
}

impl State {
    fn on_change(&self) {
        IS_HOLDING.store(self.held.iter().any(|held| held.is_limit), Relaxed);
    }
}

fn tell(mut state: MutexGuard<'_, State>, is_due: impl Fn(&Held) -> bool) {
    for held in state.held.extract_if(.., |held| is_due(held)) {
        // Reported before it leaves the last words, so that a crash at any moment shows it.
        if held.is_limit {
            report(held.call, &held.error);
        }
        last_words::forget(Topic::Call(held.call));
    }
    state.on_change();
}

/// Tells the limits that are still held, whatever the exit status.
pub(super) fn tell_at_exit() {
    if IS_HOLDING.load(Relaxed)
        && let Some(state) = lock_at_exit(STATE.get())
    {
        tell(state, |held| held.is_limit);
    }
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
