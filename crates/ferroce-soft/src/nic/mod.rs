//! The engine joined to its link: all that one lock protects.

mod burst;
mod driven;
pub(crate) mod explain;
#[cfg(test)]
mod fault_tests;
mod faults;
mod objects;
mod receive;

use std::os::fd::RawFd;
use std::time::Duration;

use ferroce_device::cm;
use ferroce_device::mailboxes::Mailboxes;
use ferroce_engine::cm::Identity;
use ferroce_engine::{Engine, Link, Settings, Sleeper, Time};
use ferroce_provider::{Counters, Errno, Error, QpHandle, Result};
use rand::rngs::{OsRng, StdRng};
use rand::{Rng, SeedableRng};

use self::burst::burst;
use self::explain::{Connections, Inbox, Surveys};
use crate::counter_export::CounterExport;
use crate::link::{self, Tx};
use crate::memory::HostMemory;
use crate::partition::Partitions;
use crate::profile::{Pins, Profile};
use crate::shm::{LocalPeers, Segments};
use crate::strict::Checks;
use crate::sync::clock;
use crate::udp::{Posted, Rx};
use crate::{Config, identity};

/// A timer this late shows that the process did not run, and the socket is read this often first.
const OVERDUE: Duration = Duration::from_millis(2);
const CATCH_UP_READS: usize = 64;

/// All that the device's lock protects.
pub struct Nic {
    pub(crate) engine: Engine<HostMemory>,
    pub(crate) cm: cm::Service,
    pub(crate) tx: Tx,
    pub(crate) rx: Rx,
    pub(crate) segments: Segments,
    pub(crate) mailboxes: Mailboxes,
    pub(crate) inbox: Inbox,
    surveys: Surveys,
    connections: Connections,
    /// How many packets had been turned away at the last survey.
    turned_away: u64,
    partitions: Partitions,
    pub(crate) counter_export: CounterExport,
    pub(crate) strict: Checks,
    like: Profile,
    pub(crate) pins: Pins,
    wire_busy_until: Time,
    /// Whether the socket has become readable, and has not been found empty since.
    pub(crate) is_socket_ready: bool,
}

impl Nic {
    pub(crate) fn open(config: &Config, flushes_acks: bool) -> Result<Self> {
        let (tx, rx) = link::open(config)?;
        let mut random = StdRng::try_from_rng(&mut OsRng)
            .map_err(|error| Errno::EIO.because(format!("cannot draw random keys: {error}")))?;
        let mut settings = Settings::new(rx.slot(), random.random());
        settings.port_mtu = rx.port().active_mtu();
        settings.link_layer = config.link_layer();
        settings.ack_every = config.ack_every;
        settings.holds_acks_of_receives = flushes_acks;
        // The peer's buffer is taken to be like ours. The kernel's bookkeeping can need the other half.
        settings.window = settings.window.min(u32::try_from(rx.receive_buffer_bytes() / 2).unwrap_or(u32::MAX));
        (settings.lanes, settings.clock) = (config.has_lanes(), config.has_lanes().then_some(clock as fn() -> Time));
        config.like.apply(&mut settings);
        config.like.name_ignored();
        settings.transport = config.transport()?;
        crate::transport::describe_network(&mut settings, config.line_rate, config.base_rtt);
        // Congestion marks come with a controller or from other hosts. The first UD QP asks for both, for its GRH.
        let has_marks = settings.transport.congestion_control().is_some()
            || settings.transport.is_multipath()
            || config.net.is_some();
        rx.report_ip_header(config.pcap.is_some(), has_marks)?;
        // SAFETY: it goes to this engine alone, whose regions and requests come from `unsafe` provider calls.
        let engine = Engine::new(settings, unsafe { HostMemory::new() });
        explain::siblings::add(engine.data_path());
        let device = identity::device_attr(config, &config.names()[config.nic], rx.port());
        let identity = Identity { slot: rx.slot(), guid: device.guid, ack_delay: device.local_ca_ack_delay };
        let cm = cm::Service::new(rx.nics().clone(), identity, random.random(), true);
        Ok(Self {
            inbox: Inbox::default(),
            surveys: Surveys::default(),
            connections: Connections::default(),
            turned_away: 0,
            partitions: Partitions::from_env(),
            counter_export: CounterExport::new(config),
            strict: Checks::new(config, &engine),
            like: config.like.clone(),
            pins: Pins::new(config.memlock),
            engine,
            cm,
            tx,
            rx,
            segments: Segments::new(config.has_lanes()).map_err(|error| Error::os("cannot make a doorbell", &error))?,
            mailboxes: Mailboxes::default(),
            wire_busy_until: if config.has_lanes() { Time::default() } else { Time::NEVER },
            is_socket_ready: true,
        })
    }

    #[inline]
    pub(crate) fn deadline(&self) -> Time {
        self.engine
            .poll_timeout()
            .min(self.cm.poll_timeout())
            .min(self.strict.deadline())
            .min(self.counter_export.deadline())
            .min(self.surveys.deadline())
    }

    #[inline]
    pub(crate) fn expire(&mut self, now: Time) {
        if self.deadline() <= now {
            self.run_timers(now);
        }
    }

    fn drain_socket(&mut self, now: Time) {
        self.is_socket_ready = true;
        _ = (0..CATCH_UP_READS).find(|_| !self.receive(now));
    }

    #[inline(never)]
    fn run_timers(&mut self, now: Time) {
        // After a time off the processor, the answer may be waiting further back in the socket.
        if self.deadline() + OVERDUE <= now {
            self.drain_socket(now);
        }
        if self.engine.poll_timeout() <= now && self.engine.handle_timeout(now) {
            self.rx.resteer();
        }
        if self.cm.poll_timeout() <= now {
            self.cm.handle_timeout(now);
        }
        if self.counter_export.deadline() <= now {
            self.publish_counts();
        }
        if self.surveys.deadline() <= now {
            self.survey(now);
        }
        self.strict.expire(now, &self.engine, &self.mailboxes);
    }

    /// Sends a burst of what is due, and delivers events.
    pub(crate) fn transmit(&mut self, now: Time) {
        self.prepare_burst(now);
        self.tx.flush();
        self.end_burst(now);
    }

    /// As [`transmit`](Self::transmit), but leaves the system calls to the caller. Returns how many packets the engine sent.
    #[inline]
    fn post_burst(&mut self, now: Time) -> (usize, Option<Posted>) {
        let packets = self.prepare_burst(now);
        // A program that is woken may take our core and end, so its ACK leaves first.
        if self.engine.has_event() {
            self.tx.flush();
        }
        let posted = self.tx.post(|origin, psn| self.engine.delivery(origin, psn));
        self.end_burst(now);
        (packets, posted)
    }

    #[inline]
    fn prepare_burst(&mut self, now: Time) -> usize {
        if self.engine.needs_attention() {
            self.engine.attend(now, &mut LocalPeers { segments: &mut self.segments, rx: &mut self.rx });
        }
        // The reason for a refusal must leave before its NAK.
        self.explain();
        let packets = if self.engine.wants_to_transmit() { burst(&mut self.engine, &mut self.tx, now) } else { 0 };
        if packets > 0 || self.engine.has_lane_traffic() {
            self.on_traffic(now);
        }
        self.transmit_cm(now);
        packets
    }

    #[inline]
    fn end_burst(&mut self, now: Time) {
        // A stream may have left them no room, and would take all that the flush has made.
        if self.transmit_cm(now) {
            self.tx.flush();
        }
        self.run_fault_actions();
        self.deliver_events();
    }

    #[inline]
    fn on_traffic(&mut self, now: Time) {
        self.counter_export.on_traffic(now);
        self.surveys.on_traffic(now);
    }

    /// Sends the connection manager's packets, delivers its events, and tells whether there was any of either.
    #[inline]
    pub(crate) fn transmit_cm(&mut self, now: Time) -> bool {
        self.cm.has_output() && self.flush_cm(now)
    }

    #[cold]
    fn flush_cm(&mut self, now: Time) -> bool {
        self.surveys.on_traffic(now);
        self.explain_connections();
        while let Some(slot) = self.cm.poll_watch() {
            self.rx.watch(slot);
        }
        self.cm.flush(&mut self.partitions.note_losses(&mut self.tx));
        true
    }

    /// Ends everything that is done under the lock.
    #[inline(always)]
    pub(crate) fn deliver_events(&mut self) {
        self.strict.follow_lanes(&self.engine);
        self.explain();
        if self.engine.has_event() {
            self.follow_engine();
        }
    }

    #[inline(never)]
    fn follow_engine(&mut self) {
        while let Some(event) = self.engine.poll_event() {
            if !self.strict.holds_back(&self.engine, event) {
                self.mailboxes.deliver(event);
            }
        }
    }

    /// Whether [`transmit`](Self::transmit) should be called again at once.
    #[inline]
    pub(crate) fn has_backlog(&self) -> bool {
        self.engine.wants_to_transmit() && self.tx.has_room()
            || self.engine.needs_attention()
            || self.engine.has_ready_lanes()
    }

    /// The descriptor whose edges say that a lane is ready.
    pub(crate) fn doorbell(&self) -> Option<RawFd> {
        self.segments.doorbell(Sleeper::Device)
    }

    /// Serves what has come through lanes, and tells whether a QP still has requests in one that are worth waiting for.
    pub(crate) fn awaits_peer(&mut self, qp: QpHandle, is_too_late: bool) -> bool {
        self.engine.catch_up();
        self.engine.awaits_peer(qp, is_too_late)
    }

    /// Makes the last strict checks, while their findings can still decide the exit status.
    pub(crate) fn make_final_checks(&mut self, now: Time) {
        if self.strict.is_on() {
            self.service(now);
            self.strict.shut_down(&self.engine);
        }
    }

    /// Says what peers still need to hear, before the process ends or closes the device.
    pub(crate) fn shut_down(&mut self, now: Time) {
        self.end_faults();
        self.engine.flush_acks(&mut self.tx);
        self.cm.shutdown(now);
        self.transmit(now);
        self.publish_counts();
    }

    #[cold]
    pub(crate) fn publish_counts(&mut self) {
        self.engine.clear_lane_traffic();
        let total = total_counters(&self.engine, &self.rx, &self.mailboxes);
        self.counter_export.publish(total, &self.engine);
    }
}

/// The engine's counters, with the link's and the port's.
fn total_counters(engine: &Engine<HostMemory>, rx: &Rx, mailboxes: &Mailboxes) -> Counters {
    let (mut counters, drops) = (engine.counters(), rx.drops());
    counters.rx_icrc_encapsulated += drops.icrc;
    counters.link_downed = mailboxes.port_errors();
    counters.dropped_pkts += drops.total();
    counters
}
