//! Finds mistakes that usually go unnoticed, and delays data and completions as far as a NIC may.
//!
//! It stands beside the engine, under the same lock, and keeps its own record of what the program has been told.
//!
//! | Module | Watches or does |
//! |---|---|
//! | [`objects`] | the life of CQs, QPs, SRQs and regions |
//! | [`work`] | posts and polls: whether a CQ has room for what is posted, and whether a send came before its receive |
//! | [`sends`] | the buffers of requests that are not yet known to be complete |
//! | [`regions`] | whether registered memory is still the memory that was registered |
//! | [`terms`] | whether the two ends of a connection agree |
//! | [`delay`] | holds completions and notifications back |
//! | [`stage`] of the device's memory | holds data back |

mod delay;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod objects;
mod regions;
mod sends;
mod terms;
mod work;

pub(crate) use ferroce_device::Engine;
use ferroce_device::mailboxes::Mailboxes;
use ferroce_engine::{Event, Time};
use ferroce_provider::{CqHandle, QpHandle, SrqHandle};
use ferroce_wire::{Kind, Packet};
use rustc_hash::FxHashMap;

use self::delay::Delay;
use self::objects::{Cq, Qp, Srq};
use self::regions::Regions;
use self::terms::Terms;
pub(crate) use self::work::ReceiveQueue;
use crate::Config;
use crate::findings::{self, Severity};
use crate::memory::stage::{self, LaneRequest};
use crate::sync::clock;

fn violation(kind: &'static str, message: String) {
    findings::report(Severity::Violation, kind, message);
}

/// The record of a strict device. Handles are the engine's.
#[derive(Default)]
pub(crate) struct Strict {
    cqs: FxHashMap<CqHandle, Cq>,
    qps: FxHashMap<QpHandle, Qp>,
    by_qp_num: FxHashMap<u32, QpHandle>,
    srqs: FxHashMap<SrqHandle, Srq>,
    regions: Regions,
    delay: Delay,
    /// How many requests with a fence are outstanding. They may send what a READ has brought, so no data is held.
    fences: usize,
    /// How often a thread has been paused before it posted a receive.
    pauses: u32,
}

impl Strict {
    fn on_packet(&mut self, now: Time, engine: &Engine, packet: &Packet<'_>) {
        let headers = &packet.headers;
        // A NIC's reads and its reports of connections stay behind its earlier writes.
        if headers.dest_qp == ferroce_wire::cm::QP {
            return self.release(engine);
        }
        if headers.opcode.kind() == Kind::ReadRequest {
            engine.memory().place_until(Time::NEVER);
        }
        engine.memory().stage().begin(now, self.delay.is_on(now) && self.fences == 0);
        self.on_request(now, engine, LaneRequest { qp_num: headers.dest_qp, headers: *headers, is_visible: false });
    }

    fn on_request(&mut self, now: Time, engine: &Engine, LaneRequest { qp_num, headers, is_visible }: LaneRequest) {
        let Some(&qp) = self.by_qp_num.get(&qp_num) else { return };
        let (kind, position) = (headers.opcode.kind(), headers.opcode.position());
        let is_atomic = matches!(kind, Kind::CompareSwap | Kind::FetchAdd | Kind::AtomicWrite);
        if is_atomic || matches!(kind, Kind::Write | Kind::ReadRequest) && position.starts() {
            let len = if is_atomic { size_of::<u64>() as u32 } else { headers.dma_len };
            self.regions.check_use(engine, headers.rkey, headers.va, len, "a peer's request");
        }
        // The program may be watching its memory for these.
        if is_atomic || kind == Kind::Write && position.ends() {
            self.delay.spend(now);
            self.on_answer(engine, qp, is_visible);
        }
    }

    /// Checks what lanes have brought. The engine serves them by itself, so their data is held at least until now.
    fn follow_lanes(&mut self, engine: &Engine) {
        let (requests, now) = (engine.memory().stage().take_requests(), clock());
        requests.for_each(|request| self.on_request(now, engine, request));
        if !self.delay.is_on(now) {
            engine.memory().place_until(Time::NEVER);
        }
        engine.memory().stage().hold_lanes((self.fences == 0).then_some(clock));
    }

    /// Lets the program see all that has arrived.
    fn release(&mut self, engine: &Engine) {
        engine.memory().place_until(Time::NEVER);
        self.delay.release(clock());
    }

    fn holds_back(&mut self, engine: &Engine, event: Event) -> bool {
        if let Event::Notify(address) = event {
            return self.delay.holds_notification(clock(), address);
        }
        // Events such as LAST_WQE_REACHED promise that the completions before them are there.
        self.release(engine);
        false
    }

    fn expire(&mut self, now: Time, engine: &Engine, mailboxes: &Mailboxes) {
        engine.memory().place_until(Time(now.0.saturating_sub(stage::HOLD.as_nanos() as u64)));
        self.regions.report_lost_writes(engine);
        while let Some(address) = self.delay.due_notification(now) {
            mailboxes.deliver(Event::Notify(address));
        }
    }

    pub(crate) fn on_peer_terms(&mut self, terms: Terms) {
        if let Some(qp) = self.by_qp_num.get(&terms.peer).and_then(|qp| self.qps.get_mut(qp)) {
            qp.agreement.hear(terms);
        }
    }

    fn shut_down(&mut self, engine: &Engine) {
        // The device goes on acknowledging during later exit handlers, and the memory may be a file's.
        self.delay.end();
        self.release(engine);
        self.regions.report_lost_writes(engine);
        self.qps.iter_mut().for_each(|(&handle, qp)| qp.conclude(engine, handle));
    }
}

/// What the device calls, whether or not it is strict.
pub(crate) struct Checks {
    strict: Option<Box<Strict>>,
    /// No later than anything that is held is due.
    deadline: Time,
}

impl Checks {
    pub(crate) fn new(config: &Config, engine: &Engine) -> Self {
        if config.strict {
            drop(engine.memory().stage());
        }
        Self { strict: config.strict.then(Box::default), deadline: Time::NEVER }
    }

    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.strict.is_some()
    }

    #[inline]
    pub(crate) fn get(&mut self) -> Option<&mut Strict> {
        self.strict.as_deref_mut()
    }

    /// Comes before the engine or the connection manager has the packet.
    #[inline]
    pub(crate) fn on_packet(&mut self, now: Time, engine: &Engine, packet: &Packet<'_>) {
        if let Some(strict) = &mut self.strict {
            strict.on_packet(now, engine, packet);
            self.deadline = self.deadline.min(now + stage::HOLD);
        }
    }

    /// Follows anything that may have served a lane, before the device's lock is released.
    #[inline]
    pub(crate) fn follow_lanes(&mut self, engine: &Engine) {
        if let Some(strict) = &mut self.strict {
            strict.follow_lanes(engine);
            self.deadline = self.deadline.min(engine.memory().stage().deadline());
        }
    }

    /// Takes what another process of the host says of one of its QPs.
    pub(crate) fn on_peer_terms(&mut self, bytes: &[u8]) {
        if let (Some(strict), Some(terms)) = (self.get(), Terms::decode(bytes)) {
            strict.on_peer_terms(terms);
        }
    }

    /// Whether [`expire`](Self::expire) will deliver the event, in place of the caller.
    #[inline]
    pub(crate) fn holds_back(&mut self, engine: &Engine, event: Event) -> bool {
        let Some(strict) = &mut self.strict else { return false };
        let held = strict.holds_back(engine, event);
        self.deadline = self.deadline.min(strict.delay.deadline());
        held
    }

    #[inline]
    pub(crate) fn deadline(&self) -> Time {
        self.deadline
    }

    #[inline]
    pub(crate) fn expire(&mut self, now: Time, engine: &Engine, mailboxes: &Mailboxes) {
        if let Some(strict) = &mut self.strict {
            strict.expire(now, engine, mailboxes);
            self.deadline = engine.memory().stage().deadline().min(strict.delay.deadline());
        }
    }

    /// Makes the last checks, before the process ends or closes the device.
    pub(crate) fn shut_down(&mut self, engine: &Engine) {
        if let Some(strict) = self.get() {
            strict.shut_down(engine);
        }
    }
}
