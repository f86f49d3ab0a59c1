//! Looks for the cause of a hang, once traffic has ceased on a queue.
//!
//! An idle program looks much like one that hangs. So only what is certain is reported, and the rest is left to the
//! [`last_words`]. Surveys follow traffic, grow rarer while something waits, and end when nothing does.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use ferroce_device::mailboxes::Channel;
use ferroce_engine::{Ends, Prospect, Sleeper, Starved, Time, Unpolled, Wait};
use ferroce_provider::CqHandle;

use super::process::Process;
use super::sleepers::Sleepers;
use crate::descriptors::above_standard;
use crate::findings::last_words::{self, Topic, Word};
use crate::findings::{self, Severity};
use crate::host::slot_of;
use crate::nic::Nic;

/// The time between two surveys, at least.
const PERIOD: Duration = Duration::from_millis(500);

/// A wait is reported once it has lasted through this many, which is 2 s.
const PATIENCE: u8 = 4;

pub(crate) struct Surveys {
    due: Time,
    has_traffic: bool,
    /// How many there have been since the last traffic.
    idle: u8,
    /// The peers that were stopped at the last one, each with when it was first seen so, or `NEVER` once reported.
    stopped: Vec<(i32, Time)>,
    /// The CQ that has been reported, while it stays as it is.
    reported: Option<CqHandle>,
}

impl Default for Surveys {
    fn default() -> Self {
        Self { due: Time::NEVER, has_traffic: false, idle: 0, stopped: Vec::new(), reported: None }
    }
}

impl Surveys {
    #[inline]
    pub(crate) fn on_traffic(&mut self, now: Time) {
        if !self.has_traffic {
            (self.has_traffic, self.due) = (true, self.due.min(now + PERIOD));
        }
    }

    /// When to call [`Nic::survey`].
    #[inline]
    pub(crate) fn deadline(&self) -> Time {
        self.due
    }

    fn plan_next(&mut self, now: Time, is_needed: bool) {
        self.idle = if std::mem::take(&mut self.has_traffic) { 0 } else { self.idle.saturating_add(1) };
        let pause = PERIOD * 2_u32.saturating_pow(self.idle.saturating_sub(PATIENCE).into());
        self.due = if is_needed { now + pause } else { Time::NEVER };
    }
}

impl Nic {
    #[cold]
    pub(in crate::nic) fn survey(&mut self, now: Time) {
        if self.engine.has_lane_traffic() {
            // Only then does the engine tell of more.
            self.publish_counts();
        }
        let (mut peers, mut cqs, mut is_needed) = (Vec::<(Ends, bool)>::new(), Vec::new(), false);
        let mut unsignaled = None;
        let (port, own_slot, mailboxes) = (self.rx.port(), self.rx.slot(), &self.mailboxes);
        self.engine.survey(|wait| {
            let (ends, surveys, has_requests) = match wait {
                Wait::Completions(cq, address, surveys) => {
                    let has_channel = mailboxes.channel_of(address).is_some();
                    is_needed |= has_channel;
                    return cqs.extend((has_channel && surveys > 0).then_some((cq, address, surveys)));
                }
                Wait::Unsignaled(qp, surveys) => {
                    is_needed |= surveys < PATIENCE;
                    unsignaled = unsignaled.or((surveys > 0).then_some(qp));
                    return;
                }
                Wait::Requests(ends, surveys) => (ends, surveys, true),
                Wait::Receives(ends, surveys) => (ends, surveys, false),
            };
            if port.is_local(ends.peer.1) && slot_of(ends.peer.0) != own_slot {
                is_needed |= has_requests || surveys == 0;
                // A peer that stops later did not cause the traffic to cease.
                if surveys == 1 || has_requests && surveys > 0 {
                    peers.push((ends, has_requests));
                }
            }
        });
        self.look_at_peers(now, peers);
        match unsignaled.and_then(|qp| self.engine.starved_cq(qp)) {
            Some(starved) if cqs.is_empty() => self.look_at_starved(starved),
            _ => self.look_at_cqs(&cqs),
        }
        self.look_at_disconnections();
        is_needed |= self.look_at_handshakes();
        self.look_at_turned_away();
        self.surveys.plan_next(now, is_needed);
    }

    /// The process in a slot, if it is stopped.
    pub(super) fn stopped_process(&mut self, slot: u8) -> Option<Process> {
        if slot == self.rx.slot() {
            return None;
        }
        let (_, connection) = self.rx.host_mut().reach(slot).ok()?;
        Process::new(connection.pid()).filter(|process| above_standard(|| process.is_stopped()))
    }

    fn look_at_peers(&mut self, now: Time, mut peers: Vec<(Ends, bool)>) {
        peers.sort_by_key(|&(ends, has_requests)| (slot_of(ends.peer.0), !has_requests));
        peers.dedup_by_key(|(ends, _)| slot_of(ends.peer.0));
        let before = std::mem::take(&mut self.surveys.stopped);
        for (ends, has_requests) in peers {
            let Some(process) = self.stopped_process(slot_of(ends.peer.0)) else { continue };
            let (pid, what) = (process.pid, if has_requests { "an answer" } else { "a message" });
            let message = format!("QP {} waits for {what}, but {}", ends.local.0, stopped(&process, ends.peer.0));
            let mut since = before.iter().find(|(known, _)| *known == pid).map_or(now, |&(_, since)| since);
            if since == now {
                last_words::keep(Word::new(Topic::StoppedPeer, message).lasting(move || process.is_stopped()));
            } else if has_requests && since + PERIOD * PATIENCE.into() <= now {
                findings::report(Severity::Warning, "stopped-peer", message);
                last_words::forget(Topic::StoppedPeer);
                since = Time::NEVER;
            }
            self.surveys.stopped.push((pid, since));
        }
    }

    /// Each CQ comes with its mailbox's address, and the number of surveys for which it has not been polled.
    fn look_at_cqs(&mut self, cqs: &[(CqHandle, u64, u8)]) {
        if cqs.iter().any(|&(cq, ..)| Some(cq) == self.surveys.reported) {
            return;
        }
        self.surveys.reported = None;
        let sleepers = if cqs.is_empty() { Sleepers::default() } else { Sleepers::find() };
        let found =
            cqs.iter().find_map(|&(cq, address, surveys)| Some((cq, surveys, self.sleep_on(cq, address, &sleepers)?)));
        match found {
            Some((cq, PATIENCE.., Sleep { message, is_endless: true, .. })) => {
                findings::report(Severity::Warning, "endless-wait", message);
                last_words::forget(Topic::Completions(self.rx.slot()));
                self.surveys.reported = Some(cq);
            }
            Some((_, _, Sleep { message, held, .. })) => {
                last_words::keep(
                    Word::new(Topic::Completions(self.rx.slot()), message).lasting(move || !held.ring.is_empty()),
                );
            }
            // A thread that has just been woken by a signal may be about to give up.
            None if !cqs.is_empty() => {}
            None => last_words::forget(Topic::Completions(self.rx.slot())),
        }
    }

    fn look_at_starved(&self, Starved { qp_num, context, is_polled }: Starved) {
        let channel = self.mailboxes.channel_of(context);
        if is_polled
            || channel.is_some_and(|(channel, _)| self.awaited_descriptor(channel, &Sleepers::find()).is_some())
        {
            let message = format!(
                "the requests of QP {qp_num} are done and make no completion, since none is signaled; if the program \
                 was waiting for one, set IBV_SEND_SIGNALED or sq_sig_all"
            );
            last_words::keep(Word::new(Topic::Completions(self.rx.slot()), message));
        } else {
            last_words::doubt(|topic| topic == Topic::Completions(self.rx.slot()));
        }
    }

    /// The descriptor on which a thread waits for the events of an empty channel.
    pub(super) fn awaited_descriptor(&self, channel: &Arc<Channel>, sleepers: &Sleepers) -> Option<RawFd> {
        let doorbell = self.segments.doorbell(Sleeper::Program).filter(|_| self.mailboxes.has_waiter(channel));
        channel.descriptor().into_iter().chain(doorbell).find(|&fd| sleepers.awaits(fd) && channel.is_empty())
    }

    pub(super) fn sleep_on(&self, cq: CqHandle, address: u64, sleepers: &Sleepers) -> Option<Sleep> {
        let (channel, name) = self.mailboxes.channel_of(address)?;
        let fd = self.awaited_descriptor(channel, sleepers)?;
        let held = self.engine.unpolled(cq)?;
        let shares_channel = |other| self.mailboxes.channel_of(other).is_some_and(|(its, _)| Arc::ptr_eq(its, channel));
        let prospect = self.engine.prospect(shares_channel);
        // Many programs wait for receives alone, and reap their sends when they need the room.
        if !held.is_armed && held.are_plain_sends && prospect == Prospect::Open {
            return None;
        }
        let why = match held.is_armed {
            true => "that came before it was armed, and only later ones raise an event; poll it again after",
            false => "and is not armed; before each sleep, and before the last poll, call",
        };
        let message = format!(
            "a thread sleeps on the completion channel of CQ {name:#x}, {}, which holds {} completion{} {why} \
             ibv_req_notify_cq",
            held.role,
            held.count,
            if held.count == 1 { "" } else { "s" }
        );
        Some(Sleep { message, held, is_endless: prospect != Prospect::Open && sleepers.awaits_only(fd) })
    }
}

/// A thread's sleep beside completions.
pub(super) struct Sleep {
    pub(super) message: String,
    held: Unpolled,
    /// Whether neither an event nor another thread can end it.
    is_endless: bool,
}

/// Says that the owner of a QP is stopped.
pub(super) fn stopped(process: &Process, qp_num: u32) -> String {
    format!(
        "{}, which has QP {qp_num}, is stopped by a signal or a debugger, and its soft device with it; let it continue",
        process.name()
    )
}
