//! Congestion control and loss recovery for reliable connections.
//!
//! Nothing here touches a socket, a clock or a random source, so the same code runs on the simulated fabric and on
//! real sockets. A [`Transport`] is a device's choice of the two:
//!
//! | Decides | For a device | For one QP | Built in |
//! |---|---|---|---|
//! | how fast to send | [`CongestionControl`] | [`Controller`] | none, [`Dcqcn`], [`Timely`], [`Hpcc`] |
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

mod congestion;
#[doc(hidden)]
pub mod plugin;
mod recovery;
mod time;

use std::fmt;
use std::sync::Arc;

pub use congestion::{Ack, CongestionControl, Controller, Dcqcn, Feedback, Hop, Hpcc, Loss, MAX_HOPS, Timely};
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
}

impl Connection {
    /// A connection from a port of this rate, with this path MTU.
    pub fn new(line_rate: f64, mtu: u32) -> Self {
        Self { line_rate, mtu }
    }
}

/// A device's congestion control and loss recovery. The default is no controller, and go-back-N.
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
}

impl Transport {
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

    /// Whether neither was chosen.
    pub fn is_default(&self) -> bool {
        self.congestion_control.is_none() && self.loss_recovery.is_none()
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transport")
            .field("congestion_control", &self.congestion_control.is_some())
            .field("loss_recovery", &self.loss_recovery.is_some())
            .finish()
    }
}
