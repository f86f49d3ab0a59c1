//! The packet transport: RoCE, with its PSNs, ACKs, retries and congestion control. It runs under the engine's lock.
//!
//! | Module | Turns | Into |
//! |---|---|---|
//! | [`requester`] | requests | packets, as [`path`] gives it turns |
//! | [`completer`] | ACKs, responses and timeouts | progress and retries |
//! | [`probe`] | a short silence | a question to the peer, whose answer shows a loss |
//! | [`batching`] | the next request, and past losses | the length of a turn, and how the link may send it |
//! | [`responder`] | the peer's packets | requests for the core, in sequence |
//! | [`replies`] | their outcomes | ACKs, NAKs and responses |
//! | [`notifier`] | congestion marks | CNPs |
//! | [`control`] | ACKs, CNPs and losses | windows, rates and selective retransmissions |

mod batching;
mod completer;
mod control;
mod notifier;
mod path;
mod probe;
mod replies;
mod requester;
mod responder;
mod state;
mod timers;

use std::sync::Arc;

use ferroce_transport::{Connection, Feedback, Hop, MAX_HELD};
use ferroce_wire::extension::Offer;
use ferroce_wire::{Headers, Kind, Packet, flow_label, source_port};
use rand::rngs::StdRng;
use rand::{RngCore, SeedableRng};

use self::control::{Control, Grantor, Spares};
use self::notifier::Notifier;
use self::path::{Paths, Standing, Turn};
use self::replies::Replies;
use self::requester::{Pace, Requester};
use self::responder::Responder;
use self::timers::{Timer, Timers};
use crate::verbs::{self, Core, QpCounters};
use crate::{Batching, Extent, Fault, Link, Memory, Payload, Route, Settings, Time};

/// What the QPs share on this transport.
pub(crate) struct Device<M> {
    pub(crate) core: Arc<Core<M>>,
    pub(crate) now: Time,
    pub(crate) settings: Settings,
    pub(crate) paths: Paths,
    /// What the chosen algorithms ask for; the part of it that a peer must agree to; how far beyond a gap they hold.
    feedback: Feedback,
    offer: Offer,
    hold: u32,
    spares: Spares,
    pub(crate) grantor: Grantor,
    /// How many connections have been made in the multipath mode.
    streams: u32,
    /// What has come in for QPs that report telemetry.
    bytes_in: u64,
    /// Changes whenever a QP sends something again or starts afresh.
    epoch: u64,
}

impl<M> Device<M> {
    pub(crate) fn new(core: Arc<Core<M>>, settings: Settings) -> Self {
        let feedback = settings.transport.feedback();
        let hold = settings.transport.loss_recovery().map_or(0, |scheme| scheme.hold().min(MAX_HELD));
        let mut offer = Offer::empty();
        offer.set(Offer::HELD, hold > 0);
        offer.set(Offer::MARKS, feedback.marks);
        offer.set(Offer::TELEMETRY, feedback.telemetry);
        let (now, paths, spares) = (Time::default(), Paths::new(&settings), Spares::default());
        Self {
            core,
            now,
            settings,
            paths,
            feedback,
            offer,
            hold,
            spares,
            grantor: Grantor::NONE,
            streams: 0,
            bytes_in: 0,
            epoch: 0,
        }
    }

    #[inline]
    pub(crate) fn set_time(&mut self, now: Time) {
        self.now = now;
        self.core.tell_time(now);
    }

    /// What algorithms are told of a QP.
    fn connection(&self, qp_num: u32, mtu: u32) -> Connection {
        let settings = &self.settings;
        let mut connection = Connection::new(settings.line_rate, mtu);
        (connection.base_rtt, connection.paths) = (settings.base_rtt, settings.transport.paths());
        connection.oversubscription = settings.oversubscription;
        // The paths show on the wire, so this must be another stream than the keys come from.
        let mut seed = settings.seed;
        seed.iter_mut().zip((!qp_num).to_le_bytes()).for_each(|(byte, mask)| *byte ^= mask);
        connection.seed = StdRng::from_seed(seed).next_u64();
        connection
    }

    /// Gives a route without a flow label the source port that Linux would. A simulated NIC has its own way.
    #[inline]
    fn with_source_port(&self, route: Route, local_qp: u32, remote_qp: u32) -> Route {
        match route.source_port {
            0 if !self.settings.hardware => {
                Route { source_port: source_port(flow_label(local_qp, remote_qp)), ..route }
            }
            _ => route,
        }
    }

    /// Lanes, where there are any, have the first choice.
    fn first_limit(&self) -> u64 {
        if self.settings.lanes { 0 } else { u64::MAX }
    }
}

/// A QP, with what this transport keeps of it.
pub(crate) struct Qp {
    pub(crate) verbs: verbs::Qp,
    /// The first request that does not go as packets.
    limit: u64,
    /// The window that it shares, if it is reliable and connected.
    path: Option<usize>,
    requester: Requester,
    responder: Responder,
    replies: Replies,
    notifier: Notifier,
    control: Option<Box<Control>>,
    pub(crate) timers: Timers,
    in_paced_line: bool,
}

impl Qp {
    pub(crate) fn new<M>(device: &Device<M>, verbs: verbs::Qp) -> Self {
        Self {
            verbs,
            limit: device.first_limit(),
            path: None,
            requester: Requester::default(),
            responder: Responder::default(),
            replies: Replies::default(),
            notifier: Notifier::default(),
            control: None,
            timers: Timers::STOPPED,
            in_paced_line: false,
        }
    }

    #[inline]
    pub(crate) fn handle_packet<M: Memory>(
        &mut self,
        device: &mut Device<M>,
        route: &Route,
        packet: &Packet<'_>,
        hops: &[Hop],
    ) {
        self.verbs.counters.rcvd_pkts += 1;
        self.verbs.counters.rcvd_bytes += packet.payload.len() as u64;
        let admitted = self.verbs.admits(&device.core, route, &packet.headers);
        if admitted && route.is_marked() {
            self.on_mark(device, &packet.headers);
        }
        let used = admitted
            && match packet.headers.opcode.kind() {
                _ if self.control.is_some() => self.handle_controlled(device, route, packet, hops),
                // We made no offer.
                _ if packet.headers.opcode.is_extension() || self.is_trimmed(route, packet) => false,
                Kind::Acknowledge | Kind::AtomicAcknowledge | Kind::ReadResponse => {
                    self.handle_response(device, packet)
                }
                Kind::Cnp => self.on_cnp(device.now),
                _ => self.handle_request(device, route, packet),
            };
        if !used {
            self.handle_sack_in_error(device, route, packet);
            self.verbs.counters.others().dropped_pkts += 1;
        }
    }

    /// Whether a switch has cut off the payload. The ordinary mode takes that for a loss.
    #[inline]
    fn is_trimmed(&self, route: &Route, packet: &Packet<'_>) -> bool {
        // A connection that has this DSCP by its own choice still gets its empty messages.
        route.has_trimmed_dscp()
            && packet.payload.is_empty()
            && packet.headers.opcode.has_payload()
            && self.verbs.is_reliable()
            && self.verbs.peer.is_some_and(|peer| !peer.route.has_trimmed_dscp())
    }

    pub(crate) fn handle_timeout<M: Memory>(&mut self, device: &mut Device<M>) {
        let now = device.now;
        if self.timers.expire(Timer::HeldAck, now) {
            self.on_no_reply();
        }
        if self.timers.expire(Timer::Ack, now) {
            self.on_ack_timeout(device);
        }
        if self.timers.expire(Timer::Probe, now) {
            self.on_probe_timeout(device);
        }
        if self.timers.expire(Timer::Stall, now) {
            self.on_stall(device);
        }
        if self.timers.expire(Timer::Rnr, now) {
            self.on_rnr_timeout();
        }
        if self.timers.expire(Timer::Cnp, now) {
            self.queue_cnp(device);
        }
        if self.timers.expire(Timer::Cc, now) {
            self.on_cc_timeout(now);
        }
        self.timers.review();
    }

    /// Takes a place in its path's line, if it now needs one.
    #[inline]
    pub(crate) fn claim_paced_turn(&mut self, paths: &mut Paths) {
        if let Some(path) = self.path.filter(|_| !self.in_paced_line && self.may_send())
            && !(paths.are_batched() && self.awaits_full_batch())
        {
            self.in_paced_line = true;
            paths.enqueue(path, self.requester.standing, self.verbs.index());
        }
    }

    /// Whether it has packets that no window holds back.
    #[inline(always)]
    pub(crate) fn needs_unpaced_turn(&self) -> bool {
        if self.verbs.is_reliable() {
            self.has_reply() || self.notifier.is_pending || self.requester.is_tail_probe_due || self.has_repair()
        } else {
            self.has_request()
        }
    }

    pub(crate) fn take_paced_turn<M: Memory>(&mut self, device: &mut Device<M>, link: &mut impl Link, turn: &Turn) {
        self.in_paced_line = false;
        // As on a NIC, a request is acknowledged before it is replied to. The link sends both at once.
        link.set_batching(self.batching(device, false));
        self.flush_ack(link);
        self.use_turn(device, link, turn);
        link.set_batching(Batching::On);
    }

    fn use_turn<M: Memory>(&mut self, device: &mut Device<M>, link: &mut impl Link, turn: &Turn) {
        let Some(path) = self.path else { return };
        if self.requester.standing == Standing::Answered && self.is_suspect(device, path) && self.may_send() {
            self.release_window(device);
            (self.requester.standing, self.requester.pace) = (Standing::Silent, Pace::OnePacket);
        }
        if self.requester.standing == turn.standing {
            let is_batched = !device.settings.hardware && self.may_send();
            self.send_requests(device, link, turn.allowance.min(if is_batched { self.batch_allowance() } else { !0 }));
        } else {
            // It will join the other line.
            device.paths.charge(path, turn.standing, 0);
        }
    }

    pub(crate) fn take_unpaced_turn<M: Memory>(&mut self, device: &mut Device<M>, link: &mut impl Link) {
        if self.verbs.is_reliable() {
            link.set_batching(self.batching(device, true));
            if self.notifier.is_pending {
                self.send_cnp(link);
            }
            self.send_replies(device, link);
            if self.has_repair() {
                self.send_repairs(device, link);
            }
            link.set_batching(Batching::Off);
            if self.requester.is_tail_probe_due {
                self.send_tail_probe(link);
            }
            link.set_batching(Batching::On);
        } else {
            self.send_requests(device, link, path::TURN);
        }
    }
}

#[inline]
fn send(
    link: &mut impl Link,
    counters: &mut QpCounters,
    route: &Route,
    headers: &Headers,
    payload: Payload<'_>,
) -> Result<(), Fault> {
    link.send(route, headers, payload)?;
    counters.sent_pkts += 1;
    counters.sent_bytes += payload.size() as u64;
    Ok(())
}

/// Offers `link` the middle packets that follow one just sent, and returns how many it took.
#[inline]
fn send_more(
    link: &mut impl Link,
    counters: &mut QpCounters,
    route: &Route,
    headers: &Headers,
    memory: Extent,
    mtu: u32,
) -> u32 {
    let taken = link.send_more(route, headers, memory, mtu);
    counters.sent_pkts += u64::from(taken);
    counters.sent_bytes += u64::from(taken * mtu);
    taken
}
