//! Load balancing in the multipath mode: which path each packet takes.

mod bitmap;
mod oblivious;
mod reps;

use std::sync::Arc;
use std::time::Duration;

pub use self::bitmap::Bitmap;
pub use self::oblivious::Oblivious;
pub use self::reps::Reps;
use crate::{Connection, Time};

/// The most paths that a QP can have.
pub const MAX_PATHS: u16 = 4096;

/// An algorithm with its parameters, which makes each QP's [`PathChooser`].
///
/// Any `Fn(&Connection) -> impl PathChooser` is one.
pub trait LoadBalancing: Send + Sync + 'static {
    /// The chooser of a QP that has just been connected.
    fn start(&self, connection: &Connection) -> Box<dyn PathChooser>;
}

impl<C: PathChooser, F: Fn(&Connection) -> C + Send + Sync + 'static> LoadBalancing for F {
    fn start(&self, connection: &Connection) -> Box<dyn PathChooser> {
        Box::new(self(connection))
    }
}

impl LoadBalancing for Arc<dyn LoadBalancing> {
    fn start(&self, connection: &Connection) -> Box<dyn PathChooser> {
        (**self).start(connection)
    }
}

/// Chooses the path of each packet that one QP sends.
///
/// A path is a number below [`Connection::paths`]. It becomes the packet's UDP source port, which switches hash, so
/// two paths may well share their links. As with a [`Controller`](crate::Controller), the methods must neither block
/// nor call the device.
///
/// ```
/// use ferroce_transport::{Outcome, PathChooser, Time};
///
/// /// Stays on a path until it shows congestion.
/// struct Sticky(u16);
///
/// impl PathChooser for Sticky {
///     fn choose(&mut self, _now: Time) -> u16 {
///         self.0
///     }
///
///     fn on_outcome(&mut self, _now: Time, path: u16, outcome: Outcome) {
///         if path == self.0 && !outcome.is_good() {
///             self.0 = (path + 1) % 64;
///         }
///     }
/// }
///
/// let mut chooser = Sticky(0);
/// chooser.on_outcome(Time(0), 0, Outcome::Trimmed);
/// assert_eq!(chooser.choose(Time(0)), 1);
/// ```
#[expect(unused_variables, reason = "the names document the default")]
pub trait PathChooser: Send + 'static {
    /// The path of the next packet, new or repeated. It is taken modulo the number of paths.
    fn choose(&mut self, now: Time) -> u16;

    /// What became of a packet on `path`. This is told at most once for each packet sent, and not if its ACK was lost.
    fn on_outcome(&mut self, now: Time, path: u16, outcome: Outcome) {}
}

/// What became of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It arrived unmarked, and was acknowledged after this round trip.
    Delivered(Duration),
    /// It arrived marked CE, and was acknowledged after this round trip.
    Marked(Duration),
    /// A switch cut off its payload.
    Trimmed,
    /// It was not acknowledged in time. The path may have failed.
    Lost,
}

impl Outcome {
    /// Whether it shows neither congestion nor failure.
    pub fn is_good(self) -> bool {
        matches!(self, Self::Delivered(_))
    }
}
