//! The notification point: answers packets that are marked CE with CNPs, whether or not we have a controller.

use ferroce_wire::{Headers, Kind, Opcode};

use super::{Qp, Timer, send};
use crate::roce::Device;
use crate::{Link, Payload, Time};

#[derive(Default)]
pub(super) struct Notifier {
    /// Marks before this moment share one CNP, which is sent then.
    quiet_until: Time,
    pub(super) is_pending: bool,
}

impl Qp {
    #[cold]
    pub(super) fn on_mark<M>(&mut self, device: &Device<M>, headers: &Headers) {
        self.verbs.counters.others().np_ecn_marked_roce_packets += 1;
        // Slowing the peer's data would do nothing about a queue that only its ACKs are in.
        if !self.verbs.is_reliable()
            || matches!(headers.opcode.kind(), Kind::Acknowledge | Kind::Cnp)
            || device.feedback.cnp_interval == std::time::Duration::MAX
        {
            return;
        }
        if device.now < self.notifier.quiet_until {
            self.timers.set(Timer::Cnp, self.notifier.quiet_until);
        } else {
            self.queue_cnp(device);
        }
    }

    pub(super) fn queue_cnp<M>(&mut self, device: &Device<M>) {
        self.timers.stop(Timer::Cnp);
        self.notifier = Notifier { quiet_until: device.now + device.feedback.cnp_interval, is_pending: true };
    }

    #[cold]
    pub(super) fn send_cnp(&mut self, link: &mut impl Link) {
        self.notifier.is_pending = !link.has_room();
        let Some(peer) = self.verbs.peer.as_ref().filter(|_| !self.notifier.is_pending) else { return };
        let headers = Headers { becn: true, migreq: false, ..Headers::new(Opcode::CNP, peer.qp_num, 0) };
        // With no payload there is nothing that could fault.
        let _ = send(link, &mut self.verbs.counters, &peer.route, &headers, Payload::EMPTY);
        self.verbs.counters.others().np_cnp_sent += 1;
    }
}
