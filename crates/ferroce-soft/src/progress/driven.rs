//! What the background thread and the pollers drive.

use std::os::fd::RawFd;

use ferroce_engine::Time;

/// The descriptors whose edges wake the background thread.
pub(crate) struct Descriptors {
    pub(crate) socket: RawFd,
    /// For [`Driven::service`].
    pub(crate) control: RawFd,
    /// Rung for a ready lane, after [`Driven::prepare_to_sleep`].
    pub(crate) doorbell: Option<RawFd>,
}

/// A device, as far as it matters for who runs it and when. All that takes `self` is called under its lock.
pub(crate) trait Driven: Send + 'static {
    /// Packets that are ready for the kernel.
    type Posted;
    /// What reads the socket.
    type Reader: Send + Sync;
    /// Datagrams that it has read.
    type Filled;

    fn descriptors(&self) -> Descriptors;

    /// Whether [`receive`](Self::receive) reads the socket unasked. If not, someone has to watch it.
    fn polls_socket(&self, now: Time) -> bool;

    /// Whether the socket has become readable, and has not been found empty since.
    fn is_socket_ready(&self) -> bool;

    fn on_socket_ready(&mut self);

    /// Serves the lanes and reads the socket once, and tells whether that brought anything.
    fn receive(&mut self, now: Time) -> bool;

    fn reader(&self) -> Self::Reader;

    /// Reads the socket once. If that brings anything, [`receive_read`](Self::receive_read) has to follow.
    fn read_ahead(reader: &Self::Reader) -> Option<Self::Filled>;

    /// Serves the lanes and takes what has been read ahead, and tells whether that brought anything.
    fn receive_read(&mut self, now: Time, filled: Option<Self::Filled>) -> bool;

    /// Serves the lanes that are ready, unless pollers do.
    fn serve_lanes(&mut self);

    /// Deals with what the control descriptor has.
    fn service(&mut self, now: Time);

    /// When a timer is next due.
    fn deadline(&self) -> Time;

    /// Runs the timers that are due.
    fn expire(&mut self, now: Time);

    /// Prepares a burst of what is due, and delivers events. Returns how many packets that were, and any that are yet to
    /// be sent.
    fn transmit(&mut self, now: Time) -> (usize, Option<Self::Posted>);

    /// Makes the system calls, which take most of a packet's time. False if a [`flush`](Self::flush) has to follow.
    fn send(posted: Self::Posted) -> bool;

    /// Deals with the packets that the kernel has refused.
    fn flush(&mut self);

    /// Whether [`transmit`](Self::transmit) should be called again at once.
    fn has_backlog(&self) -> bool;

    /// Ends a call that has nothing to transmit.
    fn deliver_events(&mut self);

    /// Whether the program has been seen to poll lanes since the last call.
    fn take_poll_activity(&mut self) -> bool;

    /// Stops relying on pollers for the lanes, since the program may go to sleep.
    fn expect_sleep(&mut self, now: Time);

    /// Has the next ready lane ring the doorbell, unless pollers serve them. False if one is ready already.
    fn prepare_to_sleep(&self) -> bool;

    /// The last call before the background thread is stopped.
    fn close(&mut self, now: Time);
}
