//! A reliable QP under a chosen congestion control, load balancing or loss recovery. Without any, none of this runs.
//!
//! | Module | Holds |
//! |---|---|
//! | [`cc`], [`pacer`] | the controller, and the window and rate that it sets |
//! | [`repair`] | the recovery scheme, and the packets that it sends again |
//! | [`reporter`], [`reorder`] | the responder's side of what is not standard |
//! | [`sender`] | when a request packet may leave, and what its answers show |
//! | [`multipath`] | the multipath mode, which takes the place of the three before it |

mod cc;
mod multipath;
mod pacer;
mod reorder;
mod repair;
mod reporter;
mod sender;

use ferroce_provider::QpState;
use ferroce_transport::{Hop, Loss};
use ferroce_wire::extension::Offer;
use ferroce_wire::{Kind, Packet};

use self::cc::CcState;
pub(super) use self::multipath::Grantor;
use self::multipath::Multipath;
pub(super) use self::reorder::Spares;
use self::repair::Repairer;
use self::reporter::Reporter;
use self::sender::Sender;
use super::notifier::Notifier;
use super::{Qp, Timer};
use crate::roce::Device;
use crate::{Memory, Route, Time};

pub(super) struct Control {
    cc: Option<CcState>,
    multipath: Option<Box<Multipath>>,
    repairer: Option<Repairer>,
    reporter: Reporter,
    sender: Sender,
}

impl Control {
    /// Whether the rate holds data back for now.
    #[inline]
    fn is_paused(&self) -> bool {
        self.cc.as_ref().is_some_and(|cc| cc.pacer.is_paused())
    }

    fn must_resend(&self) -> bool {
        self.repairer.as_ref().is_some_and(|repairer| repairer.resend.is_some())
    }

    pub(super) fn on_rewind(&mut self) {
        self.cc.iter_mut().for_each(CcState::forget_times);
        self.repairer.iter_mut().for_each(Repairer::forget);
    }
}

impl Qp {
    /// Starts the device's algorithms for a QP that has just been given its peer and its MTU.
    pub(super) fn start_control<M>(&mut self, device: &mut Device<M>) {
        let transport = &device.settings.transport;
        let Some(peer) = self.verbs.peer.as_mut().filter(|_| self.path.is_some() && !transport.is_default()) else {
            return;
        };
        if transport.congestion_control().is_some() || transport.is_multipath() {
            peer.route.make_ecn_capable();
        }
        // A new address vector in SQD changes the way, not the peer or what it has agreed to.
        if self.control.is_some() {
            return;
        }
        let connection = device.connection(self.verbs.qp_num, self.verbs.mtu);
        let multipath = device.settings.transport.is_multipath().then(|| Multipath::new(device, &connection));
        let (settings, transport) = (&device.settings, &device.settings.transport);
        let controller = transport.congestion_control().map(|algorithm| algorithm.start(&connection));
        let mut reporter = Reporter::default();
        reporter.agreed = if settings.peers_agree { device.offer } else { Offer::empty() };
        self.control = Some(Box::new(Control {
            cc: controller.map(|controller| CcState::new(controller, settings, device.now)),
            multipath,
            repairer: transport.loss_recovery().map(|scheme| Repairer::new(scheme.start(&connection))),
            sender: Sender::new(reporter.agreed != device.offer),
            reporter,
        }));
        self.with_cc(|_| ());
    }

    /// The controller's window and rate, if there is one.
    pub(crate) fn sending(&self) -> Option<(u64, f64)> {
        self.control.as_ref()?.cc.as_ref().map(|cc| (cc.window, cc.rate()))
    }

    pub(super) fn stop_control<M>(&mut self, device: &mut Device<M>) {
        self.notifier = Notifier::default();
        self.discard_held(device);
        if self.control.take().is_some() {
            device.grantor.tell(|receiver| receiver.on_close(self.verbs.index()));
        }
    }

    /// Gives back the buffers of early packets, which the device's other QPs need.
    ///
    /// In the multipath mode a failed QP keeps its timer, to repeat its last replies.
    pub(super) fn discard_held<M>(&mut self, device: &mut Device<M>) {
        if let Some(control) = &mut self.control {
            control.reporter.hold.clear(&mut device.spares);
            control.multipath.iter_mut().for_each(|multipath| multipath.discard_held(&mut device.spares));
            if control.multipath.is_some() {
                self.follow_deadlines();
            }
        }
    }

    /// Does something with the controller, if there is one, and follows its deadline.
    fn with_cc(&mut self, action: impl FnOnce(&mut CcState)) {
        if let Some(cc) = self.control.as_mut().and_then(|control| control.cc.as_mut()) {
            action(cc);
            self.follow_deadlines();
        }
    }

    /// The controller and the multipath mode share a timer.
    #[inline]
    fn follow_deadlines(&mut self) {
        if let Some(Control { cc, multipath, .. }) = self.control.as_deref() {
            let deadline = cc.as_ref().map_or(Time::NEVER, CcState::deadline);
            self.timers.set(Timer::Cc, multipath.as_ref().map_or(deadline, |it| it.deadline().min(deadline)));
        }
    }

    /// Takes a packet that the QP admits, and tells whether it was of any use.
    #[inline(never)]
    pub(super) fn handle_controlled<M: Memory>(
        &mut self,
        device: &mut Device<M>,
        route: &Route,
        packet: &Packet<'_>,
        hops: &[Hop],
    ) -> bool {
        if let Some(used) = self.handle_multipath(device, route, packet) {
            return used;
        }
        match packet.headers.opcode.kind() {
            _ if packet.headers.opcode.is_multipath() || self.is_trimmed(route, packet) => false,
            Kind::Acknowledge | Kind::AtomicAcknowledge | Kind::ReadResponse => self.handle_feedback(device, packet),
            Kind::Cnp => self.on_cnp(device.now),
            _ => self.handle_reported_request(device, route, packet, hops),
        }
    }

    pub(super) fn on_cnp(&mut self, now: Time) -> bool {
        let mut handled = false;
        self.with_cc(|cc| {
            cc.tell(now, |controller| controller.on_cnp(now));
            handled = true;
        });
        *if handled {
            &mut self.verbs.counters.others().rp_cnp_handled
        } else {
            &mut self.verbs.counters.others().rp_cnp_ignored
        } += 1;
        handled
    }

    pub(super) fn on_cc_timeout(&mut self, now: Time) {
        self.detect_losses(now, false);
        self.with_cc(|cc| cc.handle_timeout(now));
        self.follow_deadlines();
    }

    pub(super) fn tell_of_loss<M>(&mut self, device: &Device<M>, loss: Loss) {
        self.with_cc(|cc| cc.tell(device.now, |controller| controller.on_loss(device.now, loss)));
    }

    /// Counts a READ response, or an atomic's, against the rate.
    pub(super) fn on_response_sent(&mut self, now: Time, frame_bytes: u64) {
        self.with_cc(|cc| {
            cc.prepare(now);
            cc.on_sent(now, frame_bytes);
            cc.responses_next &= !cc.pacer.is_paused();
        });
    }

    /// Whether the rate holds responses back. A failed QP has no timers, and its peer is waiting for the NAK behind them.
    #[inline]
    pub(super) fn are_responses_paused(&self) -> bool {
        let Some(control) = &self.control else { return false };
        if let Some(multipath) = &control.multipath {
            return !control.may_spray(multipath);
        }
        control.cc.as_ref().is_some_and(|cc| {
            // Only on a NIC is a request that may leave sure to do so: it shares no window.
            let yields = || cc.hardware && !cc.responses_next && cc.pacer.is_limiting() && self.may_send();
            self.verbs.state() != QpState::Error && (cc.pacer.is_paused() || yields())
        })
    }

    /// Whether a packet is to be sent again, and may be.
    #[inline]
    pub(super) fn has_repair(&self) -> bool {
        self.control.as_ref().is_some_and(|control| match &control.multipath {
            Some(multipath) => self.has_upkeep(control, multipath),
            None => control.must_resend() && !control.is_paused() && self.verbs.can_send(),
        })
    }
}
