//! Explains a call that waits for events to be acknowledged.

use std::sync::{Condvar, MutexGuard, PoisonError};
use std::time::Duration;

use ferroce_soft::findings::{self, Severity};

/// A wait that only the program can end is reported once it has lasted this long.
const WARN_AFTER: Duration = Duration::from_secs(2);

/// Waits until `outstanding`, the events of an object that were read less those that were acknowledged, is 0.
///
/// `describe` gives the object's name, and the address and the count of a CQ that may have been mistaken for it.
pub(crate) fn await_acknowledgements<'a, T>(
    acknowledged: &Condvar,
    state: MutexGuard<'a, T>,
    outstanding: impl Fn(&T) -> i64,
    describe: impl FnOnce(&T) -> (String, Option<(u64, i64)>),
) -> MutexGuard<'a, T> {
    let waited = acknowledged.wait_timeout_while(state, WARN_AFTER, |state| outstanding(state) != 0);
    let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
    if outstanding(&state) == 0 {
        return state;
    }
    let (object, mistaken) = describe(&state);
    let fix = mistaken.map_or("acknowledge each exactly once".into(), |(cq, outstanding)| {
        format!(
            "another CQ, {cq:#x}, has {}; acknowledge each on the CQ that ibv_get_cq_event returns",
            events(outstanding)
        )
    });
    let message =
        format!("the call that ends {object} has waited {WARN_AFTER:?} for {}; {fix}", events(outstanding(&state)));
    findings::report(Severity::Warning, "endless-wait", message);
    acknowledged.wait_while(state, |state| outstanding(state) != 0).unwrap_or_else(PoisonError::into_inner)
}

fn events(outstanding: i64) -> String {
    let how = if outstanding > 0 { "read and never acknowledged" } else { "acknowledged and never read" };
    format!("{} event{} {how}", outstanding.abs(), if outstanding.abs() == 1 { "" } else { "s" })
}
