//! Congestion control, load balancing and loss recovery for reliable connections.
//!
//! Nothing here touches a socket, a clock or a random source, so the same code runs on the simulated fabric and on
//! real sockets. A [`Transport`] is a device's choice of the three:
//!
//! | Decides | For a device | For one QP | Built in |
//! |---|---|---|---|
//! | how fast to send | [`CongestionControl`] | [`Controller`] | none, [`Dcqcn`], [`Timely`], [`Hpcc`], [`Nscc`], [`Swift`] |
//! | who may send to us | [`CongestionControl`], with a [`Receiver`] | | [`Credit`] |
//! | which path to take | [`LoadBalancing`] | [`PathChooser`] | none, [`Oblivious`], [`Bitmap`], [`Reps`] |
//! | what to send again | [`LossRecovery`] | [`Recovery`] | [`GoBackN`], [`Irn`] |
//!
//! Rates are in bits a second, and count whole frames as a link does. Windows are in bytes of payload.
//!
//! ```
//! use ferroce_transport::{Connection, Controller, Irn, Transport};
//!
//! struct Fixed(f64);
//!
//! impl Controller for Fixed {
//!     fn rate(&self) -> f64 {
//!         self.0
//!     }
//! }
//!
//! let transport = Transport::default()
//!     .with_congestion_control(|connection: &Connection| Fixed(connection.line_rate / 2.0))
//!     .with_loss_recovery(Irn::default());
//! assert!(!transport.is_default());
//! ```

#![deny(unsafe_code)]
#![warn(missing_debug_implementations)]

#[doc(hidden)]
pub mod catalog;
mod congestion;
mod multipath;
mod parameters;
#[doc(hidden)]
pub mod plugin;
mod recovery;
mod time;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use congestion::{
    Ack, Arrival, CongestionControl, Controller, Credit, Dcqcn, Feedback, Grant, Hop, Hpcc, Loss, MAX_HOPS, Nscc,
    Receiver, Swift, Timely,
};
pub use multipath::{Bitmap, LoadBalancing, MAX_PATHS, Oblivious, Outcome, PathChooser, Reps};
pub use parameters::{ParameterError, Parameters};
pub use recovery::{Flight, GoBackN, Irn, LossRecovery, MAX_HELD, Recovery, Repair};
pub use time::Time;

/// What is known of a QP when it is connected.
///
/// ```
/// use ferroce_transport::{CongestionControl, Connection, Dcqcn};
///
/// let connection = Connection::new(100e9, 1024);
/// assert_eq!(Dcqcn::default().start(&connection).rate(), connection.line_rate);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Connection {
    /// The rate of the device's port.
    pub line_rate: f64,
    /// The most payload in one packet.
    pub mtu: u32,
    /// The longest round trip of the idle network. The simulator knows it, and a soft device is told by `--base-rtt`.
    pub base_rtt: Duration,
    /// The most by which the hosts of a switch exceed its uplinks, such as 4. Only the simulator knows more than 1.
    pub oversubscription: f64,
    /// How many paths a [`PathChooser`] has.
    pub paths: u16,
    /// For an algorithm that draws random numbers. It differs between QPs, and follows a simulation's seed.
    pub seed: u64,
}

impl Connection {
    /// A connection from a port of this rate, with this path MTU, a base round trip of 12 µs and 64 paths.
    pub fn new(line_rate: f64, mtu: u32) -> Self {
        Self {
            line_rate,
            mtu,
            base_rtt: Duration::from_micros(12),
            oversubscription: 1.0,
            paths: Transport::DEFAULT_PATHS,
            seed: 0,
        }
    }

    /// The bandwidth-delay product: the bytes that the port sends in a base round trip.
    pub fn bdp(&self) -> f64 {
        self.line_rate / 8.0 * self.base_rtt.as_secs_f64()
    }
}

/// A device's algorithms. The default is no controller, one path, and go-back-N.
///
/// ```
/// use ferroce_transport::{Hpcc, Irn, Transport};
///
/// let transport = Transport::default().with_congestion_control(Hpcc::default());
/// assert!(transport.congestion_control().is_some() && transport.loss_recovery().is_none());
/// assert!(transport.feedback().telemetry && !transport.is_default());
///
/// let transport = transport.with_loss_recovery(Irn::default());
/// assert_eq!(transport.loss_recovery().map(|scheme| scheme.hold()), Some(110));
/// ```
#[derive(Clone, Default)]
pub struct Transport {
    congestion_control: Option<Arc<dyn CongestionControl>>,
    loss_recovery: Option<Arc<dyn LossRecovery>>,
    multipath: Option<Arc<dyn LoadBalancing>>,
    paths: Option<u16>,
}

impl Transport {
    /// How many paths the multipath mode has, unless [`with_paths`](Self::with_paths) says otherwise.
    pub const DEFAULT_PATHS: u16 = 64;

    /// Gives every reliable QP a controller, and makes its data ECN-capable.
    #[must_use]
    pub fn with_congestion_control(self, algorithm: impl CongestionControl) -> Self {
        Self { congestion_control: Some(Arc::new(algorithm)), ..self }
    }

    /// Has every reliable QP recover from loss in this way.
    #[must_use]
    pub fn with_loss_recovery(self, scheme: impl LossRecovery) -> Self {
        Self { loss_recovery: Some(Arc::new(scheme)), ..self }
    }

    /// Puts every reliable QP in the multipath mode, if its peer has chosen that too.
    ///
    /// That mode recovers from loss in its own way, so a [`LossRecovery`] serves only towards other peers.
    #[must_use]
    pub fn with_multipath(self, algorithm: impl LoadBalancing) -> Self {
        Self { multipath: Some(Arc::new(algorithm)), ..self }
    }

    /// Gives each QP so many paths to choose from. The number is held between 1 and [`MAX_PATHS`].
    #[must_use]
    pub fn with_paths(self, paths: u16) -> Self {
        Self { paths: Some(paths.clamp(1, MAX_PATHS)), ..self }
    }

    /// The load balancing, if one was chosen.
    pub fn multipath(&self) -> Option<&Arc<dyn LoadBalancing>> {
        self.multipath.as_ref()
    }

    /// How many paths a QP has: 1 without a load balancing.
    pub fn paths(&self) -> u16 {
        if self.multipath.is_some() { self.paths.unwrap_or(Self::DEFAULT_PATHS) } else { 1 }
    }

    /// Whether QPs ask for the multipath mode. [Credits](Feedback::credits) need it, even on one path.
    pub fn is_multipath(&self) -> bool {
        self.multipath.is_some() || self.feedback().credits
    }

    /// Why these algorithms cannot work together, if they cannot.
    pub fn conflict(&self) -> Option<&'static str> {
        (self.is_multipath() && self.feedback().telemetry)
            .then_some("the multipath mode carries no telemetry, which this congestion controller needs")
    }

    /// The congestion control, if one was chosen.
    pub fn congestion_control(&self) -> Option<&Arc<dyn CongestionControl>> {
        self.congestion_control.as_ref()
    }

    /// The loss recovery, if one was chosen.
    pub fn loss_recovery(&self) -> Option<&Arc<dyn LossRecovery>> {
        self.loss_recovery.as_ref()
    }

    /// What the congestion control asks of receivers and switches.
    pub fn feedback(&self) -> Feedback {
        self.congestion_control.as_ref().map_or_else(Feedback::default, |algorithm| algorithm.feedback())
    }

    /// Whether none was chosen.
    pub fn is_default(&self) -> bool {
        self.congestion_control.is_none() && self.loss_recovery.is_none() && self.multipath.is_none()
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transport")
            .field("congestion_control", &self.congestion_control.is_some())
            .field("loss_recovery", &self.loss_recovery.is_some())
            .field("multipath", &self.multipath.is_some())
            .field("paths", &self.paths())
            .finish()
    }
}
