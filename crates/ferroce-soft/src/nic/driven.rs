//! The device as [`progress`](crate::progress) drives it.

use std::sync::Arc;

use ferroce_engine::Time;

use super::Nic;
use crate::progress::{Descriptors, Driven};
use crate::udp::{Filled, Posted, Reader};

impl Driven for Nic {
    type Posted = Posted;
    type Reader = Arc<Reader>;
    type Filled = Filled;

    fn descriptors(&self) -> Descriptors {
        Descriptors { socket: self.rx.socket_fd(), control: self.rx.control_fd(), doorbell: self.doorbell() }
    }

    #[inline(always)]
    fn polls_socket(&self, now: Time) -> bool {
        Nic::polls_socket(self, now)
    }

    #[inline(always)]
    fn is_socket_ready(&self) -> bool {
        self.is_socket_ready
    }

    #[inline(always)]
    fn on_socket_ready(&mut self) {
        self.is_socket_ready = true;
    }

    #[inline(always)]
    fn receive(&mut self, now: Time) -> bool {
        Nic::receive(self, now)
    }

    fn reader(&self) -> Arc<Reader> {
        self.rx.reader().clone()
    }

    #[inline(always)]
    fn read_ahead(reader: &Arc<Reader>) -> Option<Filled> {
        reader.read_ahead()
    }

    #[inline(always)]
    fn receive_read(&mut self, now: Time, filled: Option<Filled>) -> bool {
        Nic::receive_read(self, now, filled)
    }

    #[inline(always)]
    fn serve_lanes(&mut self) {
        self.engine.serve_lanes();
    }

    #[inline(always)]
    fn service(&mut self, now: Time) {
        Nic::service(self, now);
    }

    #[inline(always)]
    fn deadline(&self) -> Time {
        Nic::deadline(self)
    }

    #[inline(always)]
    fn expire(&mut self, now: Time) {
        Nic::expire(self, now);
    }

    #[inline(always)]
    fn transmit(&mut self, now: Time) -> (usize, Option<Posted>) {
        self.post_burst(now)
    }

    #[inline(always)]
    fn send(posted: Posted) -> bool {
        posted.send()
    }

    fn flush(&mut self) {
        self.tx.flush();
    }

    #[inline(always)]
    fn has_backlog(&self) -> bool {
        Nic::has_backlog(self)
    }

    #[inline(always)]
    fn deliver_events(&mut self) {
        Nic::deliver_events(self);
    }

    #[inline(always)]
    fn take_poll_activity(&mut self) -> bool {
        self.engine.take_poll_activity()
    }

    #[inline(always)]
    fn expect_sleep(&mut self, now: Time) {
        self.engine.expect_sleep(now);
    }

    #[inline(always)]
    fn prepare_to_sleep(&self) -> bool {
        self.engine.prepare_to_sleep()
    }

    fn close(&mut self, now: Time) {
        self.make_final_checks(now);
        Nic::transmit(self, now);
        self.shut_down(now);
    }
}
