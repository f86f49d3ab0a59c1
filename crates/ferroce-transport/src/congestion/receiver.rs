//! The receiver's side of congestion control: demands go in, and grants of credit come out.

use crate::Time;

/// Decides, for a whole device, which of its peers may send to it and how much.
///
/// A peer sends a packet only while it has credit left, and spends the packet's payload. Its own
/// [`Controller`](crate::Controller) holds as well. As there, the methods must neither block nor call the device.
///
/// ```
/// use ferroce_transport::{Arrival, Grant, Receiver, Time};
///
/// /// Keeps each sender at 64 KiB of credit, which amounts to a fixed window.
/// struct Refill(Vec<Grant>);
///
/// impl Receiver for Refill {
///     fn initial_credit(&self) -> u64 {
///         65_536
///     }
///
///     fn on_arrival(&mut self, _now: Time, arrival: &Arrival) {
///         self.0.retain(|grant| grant.sender != arrival.sender);
///         self.0.push(Grant::new(arrival.sender, (65_536 - arrival.credit).max(0) as u64));
///     }
///
///     fn poll_grant(&mut self, _now: Time) -> Option<Grant> {
///         self.0.pop()
///     }
///
///     fn deadline(&self) -> Time {
///         if self.0.is_empty() { Time::NEVER } else { Time(0) }
///     }
/// }
///
/// let (mut receiver, mut arrival) = (Refill(Vec::new()), Arrival::default());
/// (arrival.sender, arrival.credit) = (3, 61_440);
/// receiver.on_arrival(Time(0), &arrival);
/// assert_eq!(receiver.poll_grant(Time(0)), Some(Grant::new(3, 4096)));
/// ```
#[expect(unused_variables, reason = "the names document the default")]
pub trait Receiver: Send + 'static {
    /// The credit that a new connection starts with. It is read once.
    fn initial_credit(&self) -> u64;

    /// A packet has come, whole or trimmed.
    fn on_arrival(&mut self, now: Time, arrival: &Arrival);

    /// A sender's QP has been reset or destroyed. Its number may go to another.
    fn on_close(&mut self, sender: usize) {}

    /// Credit to give now. Once the [`deadline`](Self::deadline) has passed, this is asked until it gives none.
    fn poll_grant(&mut self, now: Time) -> Option<Grant>;

    /// When it next has credit to give. It is read after every call.
    ///
    /// One that is still past when no grant is left comes due again only after another arrival.
    fn deadline(&self) -> Time;
}

/// A packet, and what is known of its sender.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[repr(C)]
pub struct Arrival {
    /// The QP that it came to, as a small number that can index a table.
    pub sender: usize,
    /// Its payload, which is 0 if it was trimmed.
    pub bytes: u64,
    /// All that the sender has been granted, less what its latest packet says it had spent.
    pub credit: i64,
    /// Roughly what the sender then still had to send, up to 16 MiB.
    pub backlog: u64,
    /// Whether it came marked CE.
    pub is_marked: bool,
    /// Whether a switch cut off its payload.
    pub is_trimmed: bool,
}

/// More credit for one sender.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[repr(C)]
pub struct Grant {
    /// As in [`Arrival::sender`].
    pub sender: usize,
    /// The payload that it may send on top of what it was granted before.
    pub bytes: u64,
}

impl Grant {
    /// A grant with these values.
    pub fn new(sender: usize, bytes: u64) -> Self {
        Self { sender, bytes }
    }
}
