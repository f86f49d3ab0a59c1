//! Experiments on ferroce's simulated fabric: scenario files in, figures and plots out. This is what `ferroce sim`
//! runs, and `docs/scenarios.md` describes the files.
//!
//! As a library it also runs a controller of your own:
//!
//! ```
//! use ferroce_lab::Scenario;
//! use ferroce_transport::{Connection, Controller};
//!
//! struct Fixed(f64);
//!
//! impl Controller for Fixed {
//!     fn rate(&self) -> f64 {
//!         self.0
//!     }
//! }
//!
//! let scenario = Scenario::parse(
//!     r#"
//!     version = 1
//!     duration = "200us"
//!     topology = { kind = "star", hosts = 3 }
//!     workload = { kind = "incast" }
//!     "#,
//! )?;
//! let report = scenario.with_controller("a quarter", |qp: &Connection| Fixed(qp.line_rate / 4.0)).run()?;
//! println!("{report}");
//! assert!((49e9..51e9).contains(&report.runs[0].link_bps));
//! # Ok::<(), ferroce_lab::Error>(())
//! ```
//!
//! In the other examples, `scenario` is a shorter run of that incast, and `directory` is empty.

#![forbid(unsafe_code)]
#![warn(missing_debug_implementations)]

mod builtin;
mod error;
mod fabric;
mod format;
mod import;
mod limits;
mod output;
mod report;
mod run;
mod scale;
mod scenario;
mod source;
mod spec;
mod statistics;
mod workload;

pub use error::Error;
pub use fabric::Fabric;
pub use report::{Outcome, Report, Run};
pub use scenario::Scenario;
pub use statistics::Spread;
