//! What every provider must do, written once against the safe API. Internal to ferroce: `ferroce conformance` runs it
//! on a user's device, and `tests/conformance` on the soft device and the simulator.
//!
//! The expected values are ConnectX's. `side/gaps.rs` lists where a device may differ; any other skip is a failure.
//! No case changes a setting of the host.

/// Lists a module's cases, each a `fn(&mut Side, &mut Side) -> Result<()>`. One left out is dead code.
#[macro_export]
macro_rules! cases {
    ($($name:ident),* $(,)?) => {
        pub(crate) const CASES: &[$crate::Case] =
            &[$($crate::Case::new(module_path!(), stringify!($name), $name)),*];
    };
}

mod concurrency;
pub mod connections;
mod cq;
mod device;
mod failures;
mod manager;
mod memory;
mod rc;
pub mod rig;
mod safety;
pub mod side;
mod srq;
mod states;
mod uc;
mod ud;
mod windows;

use std::sync::Arc;

use anyhow::Result;

use crate::rig::Rig;
use crate::side::gaps::Gap;
use crate::side::{Side, gaps};

/// The whole suite, in its order.
pub fn all() -> Vec<Case> {
    let verbs = [device::CASES, memory::CASES, rc::CASES, failures::CASES, uc::CASES, ud::CASES, srq::CASES];
    let more = [windows::CASES, cq::CASES, states::CASES, safety::CASES, manager::CASES, connections::CASES];
    [&verbs.concat(), &more.concat(), concurrency::CASES].concat()
}

/// One check of a device.
#[derive(Clone, Copy)]
pub struct Case {
    module: &'static str,
    function: &'static str,
    body: Body,
}

type Body = fn(&mut Side, &mut Side) -> Result<()>;

/// How a case ended that did not fail.
pub enum Outcome {
    /// It ran to its end.
    Passed,
    /// The device or its set-up has this known gap.
    Skipped(String),
}

impl Case {
    /// For [`cases!`].
    pub const fn new(module: &'static str, function: &'static str, body: Body) -> Self {
        Self { module, function, body }
    }

    /// Its group, such as `rc`.
    pub fn group(&self) -> &'static str {
        self.module.rsplit_once("::").map_or(self.module, |(_, group)| group)
    }

    /// Its name, such as `rc::send_with_immediate`.
    pub fn name(&self) -> String {
        format!("{}::{}", self.group(), self.function)
    }

    /// Runs it. A failure is an error or a panic. A process runs one case at a time.
    ///
    /// It opens two devices, or one twice, so that the two sides share no keys, queues or events.
    pub fn run(&self, rig: Arc<dyn Rig>) -> Result<Outcome> {
        rig::install(rig);
        match (self.body)(&mut Side::open(0)?, &mut Side::open(1)?) {
            Ok(()) => Ok(Outcome::Passed),
            Err(error) => error.downcast::<&Gap>().map(|gap| Outcome::Skipped(gap.to_string())),
        }
    }
}
