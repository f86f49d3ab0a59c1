//! A device that only takes messages, and has a backlog and a timer.

use std::time::Duration;

use ferroce_engine::Time;

use super::kernel::{SOCKET, kernel, spend};
use crate::progress::{Descriptors, Driven, TURN};

/// How long a round of work takes. A thread that lingers would spin for ever if it took no time.
const ROUND: Duration = Duration::from_micros(50);

pub(super) struct Nic {
    /// How many more rounds it has something to send for.
    pub(super) backlog: usize,
    pub(super) timer: Time,
    is_socket_ready: bool,
    polls_socket: bool,
}

impl Nic {
    pub(super) fn new(polls_socket: bool) -> Self {
        Self { backlog: 0, timer: Time::NEVER, is_socket_ready: true, polls_socket }
    }
}

fn take_one(waiting: &mut u32) -> bool {
    std::mem::replace(waiting, waiting.saturating_sub(1)) > 0
}

impl Driven for Nic {
    type Posted = ();
    type Reader = ();
    type Filled = ();

    fn descriptors(&self) -> Descriptors {
        Descriptors { socket: SOCKET, control: SOCKET + 1, doorbell: None }
    }

    fn polls_socket(&self, _: Time) -> bool {
        self.polls_socket
    }

    fn is_socket_ready(&self) -> bool {
        self.is_socket_ready
    }

    fn on_socket_ready(&mut self) {
        self.is_socket_ready = true;
    }

    /// Takes one message at most from each source, as a real turn may leave some.
    fn receive(&mut self, _: Time) -> bool {
        let mut kernel = kernel();
        spend(ROUND);
        let by_socket = (self.is_socket_ready || self.polls_socket) && take_one(&mut kernel.in_socket);
        self.is_socket_ready &= by_socket;
        take_one(&mut kernel.in_lane) || by_socket
    }

    fn reader(&self) {}

    fn read_ahead((): &()) -> Option<()> {
        take_one(&mut kernel().in_socket).then_some(())
    }

    fn receive_read(&mut self, _: Time, filled: Option<()>) -> bool {
        let mut kernel = kernel();
        spend(ROUND);
        take_one(&mut kernel.in_lane) || filled.is_some()
    }

    fn serve_lanes(&mut self) {
        kernel().in_lane = 0;
    }

    fn service(&mut self, _: Time) {}

    fn deadline(&self) -> Time {
        self.timer
    }

    fn expire(&mut self, _: Time) {}

    fn transmit(&mut self, _: Time) -> (usize, Option<()>) {
        let sent = self.backlog.min(1);
        self.backlog -= sent;
        // As many as end a program thread's turn.
        (sent * TURN, (sent > 0).then_some(()))
    }

    fn send((): ()) -> bool {
        true
    }

    fn flush(&mut self) {}

    fn has_backlog(&self) -> bool {
        self.backlog > 0
    }

    fn deliver_events(&mut self) {}

    fn take_poll_activity(&mut self) -> bool {
        false
    }

    fn expect_sleep(&mut self, _: Time) {}

    fn prepare_to_sleep(&self) -> bool {
        let mut kernel = kernel();
        kernel.wants_doorbell = true;
        kernel.in_lane == 0
    }

    fn close(&mut self, _: Time) {}
}
