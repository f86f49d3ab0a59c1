//! Tells a C program's user why a call failed or hangs, since the program prints the errno at most.

mod acknowledgements;
pub(crate) mod daemon;
#[allow(non_snake_case, reason = "it interposes `_Exit`")]
mod ending;
mod probing;
mod signals;

use std::ffi::c_int;
use std::ptr;
use std::sync::Once;

use ferroce_provider::{Errno, Error, Result};
use ferroce_soft::file_limit::Stderr;
use ferroce_soft::findings::last_words::{self, Topic};
use ferroce_soft::findings::{self, Severity};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

pub(crate) use self::acknowledgements::await_acknowledgements;
pub(crate) use self::probing::{on_qp_discarded, on_qp_used, on_setup_done};
use crate::call;

const LOG_VARIABLE: &str = "FERROCE_LOG";

/// The reason to give for a failure that another C function of ours has explained, or that needs no explaining.
pub(crate) const EXPLAINED: &str = "a step of it has failed";

/// A C function whose failures are explained. One that programs call just to see whether it works is a [`Probe`].
#[derive(Clone, Copy)]
pub(crate) struct Verb(pub &'static str);

impl Verb {
    /// As [`call::guard`].
    #[inline]
    pub(crate) fn guard<T>(self, body: impl FnOnce() -> Result<T>) -> Result<T, c_int> {
        call::guard(|| self.watch(body()))
    }

    /// As [`call::errno`].
    #[inline]
    pub(crate) fn errno(self, body: impl FnOnce() -> Result<()>) -> c_int {
        self.guard(body).err().unwrap_or(0)
    }

    /// As [`errno`](Self::errno), for a post. The caller is under [`call::guard_data_path`].
    #[inline(always)]
    pub(crate) fn errno_of_post(self, outcome: Result<()>) -> c_int {
        match outcome {
            Ok(()) => {
                probing::on_success(self.0);
                0
            }
            Err(error) => call::fail(|| {
                // Programs fill a queue over and over, and that must stay cheap.
                self.on_failure(&error, |_, _| ());
                error
            }),
        }
    }

    /// As [`call::minus_one`].
    pub(crate) fn minus_one(self, body: impl FnOnce() -> Result<()>) -> c_int {
        self.guard(body).map_or(-1, |()| 0)
    }

    /// As [`call::pointer`].
    pub(crate) fn pointer<T>(self, body: impl FnOnce() -> Result<*mut T>) -> *mut T {
        self.guard(body).unwrap_or(ptr::null_mut())
    }

    /// Passes on the outcome of this call, from within the guard.
    #[inline]
    pub(crate) fn watch<T>(self, outcome: Result<T>) -> Result<T> {
        match &outcome {
            Ok(_) => {
                probing::on_success(self.0);
                last_words::doubt(|topic| topic == Topic::Call(self.0) && !self.ends_an_object());
            }
            Err(error) => self.on_failure(error, probing::on_probe),
        }
        outcome
    }

    fn ends_an_object(self) -> bool {
        ["ibv_destroy_", "ibv_dealloc_"].iter().any(|start| self.0.starts_with(start))
    }

    fn answers_a_peer(self) -> bool {
        matches!(self.0, "rdma_accept" | "rdma_reject" | "rdma_establish")
    }

    /// `on_known_limit` gets a limit that the program seems to probe for.
    #[cold]
    fn on_failure(self, error: &Error, on_known_limit: fn(&'static str, &Error)) {
        if !needs_explaining(self.0, error) {
            return;
        }
        match error.errno() {
            // That is how a program learns what a device offers.
            Errno::EOPNOTSUPP | Errno::ENOSYS => probing::on_probe(self.0, error),
            Errno::EBUSY if self.ends_an_object() => probing::on_failed_cleanup(self.0, error),
            // Programs disconnect on their way out, whether or not they have connected.
            _ if self.0 == "rdma_disconnect" => probing::on_failed_cleanup(self.0, error),
            // A client may give up while its request waits.
            _ if error.is_limit() && self.answers_a_peer() => probing::on_failed_cleanup(self.0, error),
            // The next transition to succeed is more likely the one that stops the QP than another try.
            _ if error.is_limit() && self.0 != "ibv_modify_qp" => {
                if !probing::on_limit(self.0, error) {
                    on_known_limit(self.0, error);
                }
            }
            _ => report(self.0, error),
        }
    }
}

/// A C function that correct programs see fail. Why it has is told only if the process fails too.
#[derive(Clone, Copy)]
pub(crate) struct Probe(pub &'static str);

impl Probe {
    /// As [`call::guard`].
    pub(crate) fn guard<T>(self, body: impl FnOnce() -> Result<T>) -> Result<T, c_int> {
        call::guard(|| self.watch(body()))
    }

    /// As [`call::errno`].
    pub(crate) fn errno(self, body: impl FnOnce() -> Result<()>) -> c_int {
        self.guard(body).err().unwrap_or(0)
    }

    /// As [`call::minus_one`].
    pub(crate) fn minus_one(self, body: impl FnOnce() -> Result<()>) -> c_int {
        self.guard(body).map_or(-1, |()| 0)
    }

    /// As [`Verb::watch`].
    pub(crate) fn watch<T>(self, outcome: Result<T>) -> Result<T> {
        match &outcome {
            Ok(_) => last_words::doubt(|topic| topic == Topic::Call(self.0)),
            Err(error) if needs_explaining(self.0, error) => probing::on_probe(self.0, error),
            Err(_) => {}
        }
        outcome
    }
}

/// Logs a failure, and tells whether it needs explaining. A call to wait or to try again does not.
#[cold]
fn needs_explaining(call: &'static str, error: &Error) -> bool {
    begin();
    tracing::debug!(target: "ferroce::verbs", call, "failed: {error}");
    !matches!(error.errno(), Errno::EAGAIN | Errno::EINTR) && error.reason() != EXPLAINED
}

/// Reports that `what` has failed.
pub(crate) fn report(what: &str, error: &Error) {
    begin();
    findings::report(Severity::Error, "failed-call", sentence(what, error));
}

fn sentence(what: &str, error: &Error) -> String {
    format!("{what}: {error}")
}

/// Sets up what a Rust program would set up for itself. It precedes the first finding.
pub(crate) fn begin() {
    static BEGUN: Once = Once::new();
    BEGUN.call_once(|| {
        findings::print_all();
        ending::watch();
        let Some(filter) = std::env::var(LOG_VARIABLE).ok().filter(|filter| !filter.is_empty()) else { return };
        match filter.parse::<Targets>() {
            Ok(targets) => {
                let lines = tracing_subscriber::fmt::layer().with_writer(|| Stderr).log_internal_errors(false);
                _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(lines).with(targets));
            }
            Err(error) => {
                let message = format!("{LOG_VARIABLE}={filter} is ignored: {error}");
                findings::report(Severity::Warning, "bad-option", message);
            }
        }
    });
}
