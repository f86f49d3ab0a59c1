//! The background thread.

use std::io;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ferroce_engine::Time;
use ferroce_provider::Result;
use nix::sys::signal::{SigSet, Signal};

use super::linger::Linger;
use super::os::{self, Events, Poll, Thread, clock};
use super::{CONTROL, Driven, SOCKET, Shared, State, TICK, broken};
use crate::findings::{self, Severity};

/// How long the thread stays unparked after parking has left a packet waiting: at first, and at most.
const UNPARKED_AFTER_NEGLECT: (Duration, Duration) = (Duration::from_millis(4), Duration::from_secs(1));

/// Parking that lasted this long was worth it, even if it ends with a packet left waiting.
const PARKING_PAYS: Duration = Duration::from_millis(10);

/// How often, at most, the thread makes sure that its descriptors are still its own.
const DESCRIPTOR_CHECKS: Duration = Duration::from_millis(10);

/// Starts the thread, deaf to the signals that are meant for the program.
pub(super) fn spawn(shared: Arc<Shared<impl Driven>>, poll: Poll) -> io::Result<Thread> {
    let mut blocked = SigSet::all();
    // A fault is delivered to the thread that caused it, or else kills the process.
    [Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGILL, Signal::SIGFPE]
        .into_iter()
        .for_each(|fault| blocked.remove(fault));
    let mut worker = Worker {
        shared,
        poll,
        parked_at: Time::default(),
        backoff: UNPARKED_AFTER_NEGLECT.0,
        linger: Linger::default(),
    };
    os::spawn("ferroce", blocked, move || {
        // It fails only with the lock poisoned, which every later call reports. The descriptor may no longer be ours.
        if worker.run().is_err() {
            _ = ManuallyDrop::new(worker.poll);
        }
    })
}

struct Worker<N: Driven> {
    shared: Arc<Shared<N>>,
    poll: Poll,
    parked_at: Time,
    /// How long it stayed unparked after parking last left a packet waiting.
    backoff: Duration,
    linger: Linger,
}

impl<N: Driven> Worker<N> {
    fn run(&mut self) -> Result<()> {
        // What this thread calls may lead back into the device, by way of `free`.
        let _in_call = os::InCall::enter()?;
        let mut events = Events::with_capacity(16);
        let mut timeout = Some(Duration::ZERO);
        let shared = self.shared.clone();
        let mut next_check = clock() + DESCRIPTOR_CHECKS;
        loop {
            // An interrupted wait is only an early look.
            let has_failed =
                self.poll.poll(&mut events, timeout).is_err_and(|error| error.kind() != io::ErrorKind::Interrupted);
            if shared.stop.load(Relaxed) {
                return Ok(());
            }
            let woken = clock();
            let is_steady = shared.activity.review(woken);
            if shared.parked.load(Relaxed) && events.is_empty() && is_steady != Some(false) && !has_failed {
                continue;
            }

            let mut state = shared.lock_first()?;
            if has_failed || woken >= next_check {
                next_check = woken + DESCRIPTOR_CHECKS;
                if has_failed || !shared.has_descriptors(&state, self.poll.registry()) {
                    shared.abandon(state);
                    let message = "the program has closed or replaced the soft device's descriptors, so the device has \
                                   stopped; close descriptors before opening it";
                    findings::report(Severity::Warning, "device-lost", message);
                    return Err(broken());
                }
            }
            if events.iter().any(|event| event.token() == SOCKET) {
                state.nic.on_socket_ready();
            }
            if events.iter().any(|event| event.token() == CONTROL) {
                state.nic.service(clock());
            }
            self.reconsider(&mut state, is_steady);
            // Even a stream without end must let the control descriptor be looked at.
            let until = clock() + TICK;
            let mut is_busy = loop {
                let (is_busy, posted) = self.step(&mut state);
                let goes_on = is_busy && clock() < until;
                if goes_on || posted.is_some() {
                    drop(state);
                    shared.send(posted);
                    shared.give_way();
                    state = shared.lock_first()?;
                }
                if !goes_on {
                    // Meanwhile a program's thread may have left work, and found us awake.
                    let has_work = state.nic.has_backlog() || state.nic.is_socket_ready();
                    break is_busy || has_work && !shared.parked.load(Relaxed);
                }
            };

            let (now, is_parked) = (clock(), shared.parked.load(Relaxed));
            shared.assign_socket(&mut state, now);
            is_busy = is_busy || !is_parked && !state.nic.prepare_to_sleep();
            state.next_look = match (is_busy, is_parked) {
                (false, false) if !state.is_socket_watched => now + TICK,
                (true, _) => Time::default(),
                (false, true) => now + TICK,
                (false, false) => state.nic.deadline(),
            };
            timeout = (state.next_look != Time::NEVER).then(|| state.next_look - now);
        }
    }

    /// Parks or unparks on the result of a review.
    fn reconsider(&mut self, state: &mut State<N>, is_steady: Option<bool>) {
        let (shared, now) = (&self.shared, clock());
        match (shared.parked.load(Relaxed), is_steady) {
            (false, Some(true)) if now >= state.unparked_until => {
                self.parked_at = now;
                shared.set_parked(state, true, now);
            }
            (true, Some(false)) => {
                shared.set_parked(state, false, now);
                // Some programs poll until they must be served, and then watch their memory.
                if state.nic.receive(now) {
                    let (least, most) = UNPARKED_AFTER_NEGLECT;
                    self.backoff =
                        if now - self.parked_at >= PARKING_PAYS { least } else { most.min(self.backoff * 2) };
                    state.unparked_until = now + self.backoff;
                }
            }
            _ => {}
        }
    }

    /// One round of the device's work. True if there may be more that no poller will do.
    fn step(&mut self, state: &mut State<N>) -> (bool, Option<N::Posted>) {
        let now = clock();
        let received = state.nic.receive(now);
        state.nic.expire(now);
        let (sent, posted) = state.nic.transmit(now);
        let worked = sent > 0 || received;
        if state.nic.take_poll_activity() {
            self.shared.activity.on_return(now);
        }
        let lingers = self.linger.goes_on(now, worked, self.shared.activity.is_passive(now));
        ((received || lingers || state.nic.has_backlog()) && !self.shared.parked.load(Relaxed), posted)
    }
}
