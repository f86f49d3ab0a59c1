//! Congestion control: events go in, and a window and a rate come out.

mod credit;
mod dcqcn;
mod hpcc;
mod nscc;
mod receiver;
mod swift;
mod timely;

use std::sync::Arc;
use std::time::Duration;

pub use self::credit::Credit;
pub use self::dcqcn::Dcqcn;
pub use self::hpcc::Hpcc;
pub use self::nscc::Nscc;
pub use self::receiver::{Arrival, Grant, Receiver};
pub use self::swift::Swift;
pub use self::timely::Timely;
use crate::{Connection, Time};

/// The most hops that one packet's telemetry holds.
///
/// ```
/// use ferroce_transport::{Ack, Hop, MAX_HOPS};
///
/// let mut last = [Hop::default(); MAX_HOPS]; // a controller keeps any path without allocating
/// let (path, mut ack) = ([Hop::default(); 3], Ack::default());
/// ack.hops = &path;
/// last[..ack.hops.len()].copy_from_slice(ack.hops);
/// assert_eq!(last[..3], path);
/// ```
pub const MAX_HOPS: usize = 8;

/// An algorithm with its parameters, which makes each QP's [`Controller`].
///
/// Any `Fn(&Connection) -> impl Controller` is one, with the default [`Feedback`].
///
/// ```
/// use ferroce_transport::{CongestionControl, Connection, Controller};
///
/// struct Packets(u64); // the parameter
/// struct Window(u64); // one QP's state
///
/// impl CongestionControl for Packets {
///     fn start(&self, connection: &Connection) -> Box<dyn Controller> {
///         Box::new(Window(self.0 * u64::from(connection.mtu)))
///     }
/// }
///
/// impl Controller for Window {
///     fn window(&self) -> u64 {
///         self.0
///     }
/// }
///
/// assert_eq!(Packets(16).start(&Connection::new(100e9, 1024)).window(), 16_384);
/// ```
pub trait CongestionControl: Send + Sync + 'static {
    /// The controller of a QP that has just been connected.
    ///
    /// ```
    /// use ferroce_transport::{CongestionControl, Connection, Dcqcn};
    ///
    /// let controller = Dcqcn::default().start(&Connection::new(40e9, 1024));
    /// assert_eq!(controller.rate(), 40e9);
    /// ```
    fn start(&self, connection: &Connection) -> Box<dyn Controller>;

    /// What its controllers need to hear. The answer must not change.
    fn feedback(&self) -> Feedback {
        Feedback::default()
    }

    /// The device's [`Receiver`], if the feedback asks for [credits](Feedback::credits).
    ///
    /// It is made once, with the first connection.
    fn start_receiver(&self, _connection: &Connection) -> Option<Box<dyn Receiver>> {
        None
    }
}

impl<C: Controller, F: Fn(&Connection) -> C + Send + Sync + 'static> CongestionControl for F {
    fn start(&self, connection: &Connection) -> Box<dyn Controller> {
        Box::new(self(connection))
    }
}

impl CongestionControl for Arc<dyn CongestionControl> {
    fn start(&self, connection: &Connection) -> Box<dyn Controller> {
        (**self).start(connection)
    }

    fn feedback(&self) -> Feedback {
        (**self).feedback()
    }

    fn start_receiver(&self, connection: &Connection) -> Option<Box<dyn Receiver>> {
        (**self).start_receiver(connection)
    }
}

/// Decides how fast one QP sends. Every method has a default, which sets no limit and ignores the event.
///
/// [`window`](Self::window), [`rate`](Self::rate) and [`deadline`](Self::deadline) are read after every event. The
/// methods run on the data path with the device locked, so they must neither block nor call the device.
///
/// ```
/// use ferroce_transport::{Ack, Controller, Loss, Time};
///
/// /// Adds a packet to the window at each ACK, and halves it at a loss.
/// struct Aimd(u64);
///
/// impl Controller for Aimd {
///     fn window(&self) -> u64 {
///         self.0
///     }
///
///     fn on_ack(&mut self, _now: Time, _ack: &Ack<'_>) {
///         self.0 += 1024;
///     }
///
///     fn on_loss(&mut self, _now: Time, _loss: Loss) {
///         self.0 /= 2;
///     }
/// }
///
/// let mut controller = Aimd(7168);
/// controller.on_ack(Time(0), &Ack::default());
/// controller.on_loss(Time(1_000), Loss::Gap);
/// assert_eq!(controller.window(), 4096);
/// ```
#[expect(unused_variables, reason = "the names document the defaults")]
pub trait Controller: Send + 'static {
    /// A packet leaves only while fewer bytes than this are unacknowledged, or none are.
    ///
    /// A READ request counts as the data that it asks for. In the multipath mode that data counts against the
    /// responder's window instead.
    fn window(&self) -> u64 {
        u64::MAX
    }

    /// The rate at which requests and READ responses leave. NaN, and anything below 100 kb/s, counts as 100 kb/s.
    fn rate(&self) -> f64 {
        f64::INFINITY
    }

    /// Packets have left, new or repeated, that take `bytes` on the link.
    ///
    /// ```
    /// use ferroce_transport::{CongestionControl, Connection, Dcqcn, Time};
    ///
    /// let mut controller = Dcqcn::default().start(&Connection::new(40e9, 1024));
    /// controller.on_cnp(Time(0));
    /// controller.on_sent(Time(1_000), 10_000_000); // DCQCN's byte counter is full
    /// assert_eq!(controller.rate(), 30e9);
    /// ```
    fn on_sent(&mut self, now: Time, bytes: u64) {}

    /// An acknowledgement or a response has come.
    ///
    /// ```
    /// use std::time::Duration;
    /// use ferroce_transport::{Ack, Controller, Time};
    ///
    /// struct LeastRtt(Duration);
    ///
    /// impl Controller for LeastRtt {
    ///     fn on_ack(&mut self, _now: Time, ack: &Ack<'_>) {
    ///         self.0 = ack.rtt.map_or(self.0, |rtt| rtt.min(self.0));
    ///     }
    /// }
    ///
    /// let (mut controller, mut ack) = (LeastRtt(Duration::MAX), Ack::default());
    /// ack.rtt = Some(Duration::from_micros(12));
    /// controller.on_ack(Time(12_000), &ack);
    /// assert_eq!(controller.0, Duration::from_micros(12));
    /// ```
    fn on_ack(&mut self, now: Time, ack: &Ack<'_>) {}

    /// A congestion notification has come: the peer saw a packet of ours that was marked CE.
    ///
    /// ```
    /// use ferroce_transport::{CongestionControl, Connection, Dcqcn, Time};
    ///
    /// let mut controller = Dcqcn::default().start(&Connection::new(40e9, 1024));
    /// controller.on_cnp(Time(0));
    /// assert_eq!(controller.rate(), 20e9);
    /// ```
    fn on_cnp(&mut self, now: Time) {}

    /// A packet seems lost. This is told once for the packets that were in flight together, and at each timeout.
    /// In the multipath mode it is also told for each packet that was trimmed.
    ///
    /// ```
    /// use ferroce_transport::{Controller, Loss, Time};
    ///
    /// struct Window(u64);
    ///
    /// impl Controller for Window {
    ///     fn on_loss(&mut self, _now: Time, loss: Loss) {
    ///         self.0 = if loss == Loss::Timeout { 1024 } else { self.0 / 2 };
    ///     }
    /// }
    ///
    /// let mut controller = Window(65_536);
    /// controller.on_loss(Time(0), Loss::Timeout);
    /// assert_eq!(controller.0, 1024);
    /// ```
    fn on_loss(&mut self, now: Time, loss: Loss) {}

    /// When to call [`on_deadline`](Self::on_deadline). It keeps even an idle device awake, so end it when you can.
    ///
    /// One that the call does not move on comes due again only after another event.
    fn deadline(&self) -> Time {
        Time::NEVER
    }

    /// The deadline has passed.
    ///
    /// On real sockets it may be long past. There a silent peer is most often one that is waiting for a core, so while
    /// requests are in flight, one call is followed by the next only after an ACK.
    ///
    /// ```
    /// use ferroce_transport::{CongestionControl, Connection, Dcqcn, Time};
    ///
    /// let mut controller = Dcqcn::default().start(&Connection::new(40e9, 1024));
    /// assert_eq!(controller.deadline(), Time::NEVER);
    /// controller.on_cnp(Time(0));
    /// controller.on_deadline(controller.deadline()); // 55 µs without another
    /// assert_eq!(controller.rate(), 30e9);
    /// ```
    fn on_deadline(&mut self, now: Time) {}
}

/// What an algorithm asks of receivers and switches. The default is standard RoCEv2.
///
/// ```
/// use ferroce_transport::{CongestionControl, Connection, Controller, Feedback, Transport};
///
/// struct CountsMarks;
///
/// impl Controller for CountsMarks {}
///
/// impl CongestionControl for CountsMarks {
///     fn start(&self, _connection: &Connection) -> Box<dyn Controller> {
///         Box::new(Self)
///     }
///
///     fn feedback(&self) -> Feedback {
///         let mut feedback = Feedback::default();
///         (feedback.marks, feedback.ack_interval) = (true, Some(0));
///         feedback
///     }
/// }
///
/// assert!(Transport::default().with_congestion_control(CountsMarks).feedback().marks);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Feedback {
    /// The least time between two CNPs that this device sends for one QP. The default is 50 µs, and
    /// `Duration::MAX` sends none.
    pub cnp_interval: Duration,
    /// An ACK is asked for at least once in this many bytes; 0 asks with every packet. `None` leaves it to the device.
    pub ack_interval: Option<u32>,
    /// Fills in [`Ack::marked`]. Not standard: only a peer that has chosen it too will report.
    pub marks: bool,
    /// Fills in [`Ack::hops`]. Not standard: only a peer that has chosen it too will report.
    pub telemetry: bool,
    /// Fills in [`Ack::rtt`] at every ACK, where otherwise only some packets are timed.
    ///
    /// An ACK that cannot be timed, such as that of a packet sent twice, repeats the latest round trip.
    pub round_trips: bool,
    /// Peers send only on credit from our [`Receiver`]. Not standard: it implies the multipath mode.
    pub credits: bool,
}

impl Default for Feedback {
    fn default() -> Self {
        Self {
            cnp_interval: Duration::from_micros(50),
            ack_interval: None,
            marks: false,
            telemetry: false,
            round_trips: false,
            credits: false,
        }
    }
}

/// What an acknowledgement, or a response to a READ or an atomic, has shown.
///
/// ```
/// use ferroce_transport::Ack;
///
/// let mut ack = Ack::default(); // for a test of a controller
/// (ack.bytes, ack.delivered, ack.in_flight) = (1024, 8192, 4096);
/// let round_ends = ack.delivered + ack.in_flight;
/// assert_eq!((round_ends, ack.rtt), (12_288, None));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Ack<'a> {
    /// The bytes that it newly acknowledges. 0 if it only reports a gap.
    pub bytes: u64,
    /// The bytes acknowledged since the QP was connected.
    pub delivered: u64,
    /// The bytes still unacknowledged. A round trip has passed once `delivered` exceeds today's sum of the two.
    pub in_flight: u64,
    /// From a packet's departure to this answer, if it was timed. See [`Feedback::round_trips`].
    ///
    /// In the multipath mode each packet has an `Ack` of its own, and always a round trip.
    pub rtt: Option<Duration>,
    /// The bytes that the peer newly reports to have come marked CE. See [`Feedback::marks`].
    pub marked: u64,
    /// The ports that the latest packet left through, in order. See [`Feedback::telemetry`].
    pub hops: &'a [Hop],
}

/// A port's state as a packet left through it.
///
/// ```
/// use ferroce_transport::{Hop, Time};
///
/// let before = Hop::new(Time(0), 0, 0, 100e9);
/// let after = Hop::new(Time(1_000), 0, 6_250, 100e9);
/// let bits = 8.0 * (after.sent - before.sent) as f64;
/// let load = bits / (after.time - before.time).as_secs_f64() / after.rate;
/// assert!((load - 0.5).abs() < 1e-9);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Hop {
    /// When, by the switch's own clock.
    pub time: Time,
    /// The bytes that were still queued.
    pub queue: u64,
    /// The bytes that the port had ever sent.
    pub sent: u64,
    /// The port's rate.
    pub rate: f64,
}

impl Hop {
    /// A record with these values.
    pub fn new(time: Time, queue: u64, sent: u64, rate: f64) -> Self {
        Self { time, queue, sent, rate }
    }
}

/// How a loss showed.
///
/// ```
/// use ferroce_transport::Loss;
///
/// let cut = |window: u64, loss| match loss {
///     Loss::Timeout => 1024,
///     _ => window / 2,
/// };
/// assert_eq!((cut(8192, Loss::Gap), cut(8192, Loss::Timeout)), (4096, 1024));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u32)]
pub enum Loss {
    /// A later packet arrived.
    Gap,
    /// The peer stayed silent.
    Timeout,
    /// A switch cut off its payload. Only the multipath mode tells this apart.
    Trimmed,
}
