//! The plug-in's side of the boundary.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use super::{
    ABSENT, Answers, Event, Part, RawAck, RawConnection, RawHop, RawOutcome, Reply, Request, Table, Text, nanos,
};
use crate::parameters::Result;
use crate::*;

/// A panic must not unwind into another copy of the Rust runtime.
fn guarded<T>(action: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(action)).ok()
}

enum Algorithm {
    CongestionControl(Box<dyn CongestionControl>),
    LoadBalancing(Box<dyn LoadBalancing>),
}

enum Instance {
    Controller(Box<dyn Controller>),
    Receiver(Box<dyn Receiver>),
    Chooser(Box<dyn PathChooser>),
}

impl Request<'_> {
    /// Answers with the congestion control that `make` gives.
    pub fn congestion_control<A: CongestionControl>(
        self,
        name: &'static str,
        make: impl FnOnce(&mut Parameters) -> Result<A>,
    ) -> Reply {
        self.answer(name, |parameters| make(parameters).map(Table::congestion_control))
    }

    /// Answers with the load balancing that `make` gives.
    pub fn load_balancing<A: LoadBalancing>(
        self,
        name: &'static str,
        make: impl FnOnce(&mut Parameters) -> Result<A>,
    ) -> Reply {
        self.answer(name, |parameters| make(parameters).map(Table::load_balancing))
    }

    fn answer(self, name: &'static str, make: impl FnOnce(&mut Parameters) -> Result<&'static Table>) -> Reply {
        let parameters = Parameters::new(self.0.get().iter().map(|[key, value]| (key.text(), value.text())));
        let made = guarded(|| parameters.apply(name, make))
            .unwrap_or_else(|| Err(ParameterError::general(format!("{name} panicked as it made its algorithm"))));
        let (table, key, message) = match made {
            Ok(table) => (Some(table), String::new(), String::new()),
            Err(error) => (None, error.key.unwrap_or_default(), error.message),
        };
        let [key, message] = [key, message].map(|text| Text::new(text.leak().as_bytes()));
        Reply { name: Text::new(name.as_bytes()), table, key, message }
    }
}

impl Table {
    /// Puts a congestion control behind the boundary.
    pub fn congestion_control(algorithm: impl CongestionControl) -> &'static Self {
        Self::new(algorithm.feedback(), Algorithm::CongestionControl(Box::new(algorithm)))
    }

    /// Puts a load balancing behind the boundary.
    pub fn load_balancing(algorithm: impl LoadBalancing) -> &'static Self {
        Self::new(Feedback::default(), Algorithm::LoadBalancing(Box::new(algorithm)))
    }

    fn new(feedback: Feedback, algorithm: Algorithm) -> &'static Self {
        let Feedback { cnp_interval, ack_interval, marks, telemetry, round_trips, credits } = feedback;
        Box::leak(Box::new(Self {
            algorithm: Box::into_raw(Box::new(algorithm)).cast(),
            start,
            tell,
            end,
            cnp_interval: nanos(cnp_interval),
            ack_interval: ack_interval.map_or(ABSENT, u64::from),
            marks,
            telemetry,
            round_trips,
            credits,
        }))
    }
}

unsafe extern "C" fn start(algorithm: *const c_void, part: Part, connection: &RawConnection) -> *mut c_void {
    // SAFETY: it is the table's own, which is never freed.
    let algorithm = unsafe { &*algorithm.cast::<Algorithm>() };
    let &RawConnection { line_rate, base_rtt, oversubscription, seed, mtu, paths } = connection;
    let connection =
        &Connection { line_rate, mtu, base_rtt: Duration::from_nanos(base_rtt), oversubscription, paths, seed };
    let instance = guarded(|| match (algorithm, part) {
        (Algorithm::CongestionControl(it), Part::Controller) => Some(Instance::Controller(it.start(connection))),
        (Algorithm::CongestionControl(it), Part::Receiver) => it.start_receiver(connection).map(Instance::Receiver),
        (Algorithm::LoadBalancing(it), Part::Chooser) => Some(Instance::Chooser(it.start(connection))),
        _ => None,
    });
    instance.flatten().map(|instance| Box::into_raw(Box::new(instance))).unwrap_or_default().cast()
}

unsafe extern "C" fn tell(instance: *mut c_void, event: &Event<'_>, answers: &mut Answers) -> bool {
    // SAFETY: it came from `start`, and its one owner is borrowed mutably.
    let Some(instance) = (unsafe { instance.cast::<Instance>().as_mut() }) else { return false };
    let told = guarded(|| match instance {
        Instance::Controller(controller) => tell_controller(&mut **controller, event, answers),
        Instance::Receiver(receiver) => tell_receiver(&mut **receiver, event, answers),
        Instance::Chooser(chooser) => tell_chooser(&mut **chooser, event, answers),
    });
    told.is_some()
}

unsafe extern "C" fn end(instance: *mut c_void) {
    if !instance.is_null() {
        // SAFETY: it came from `start`, and its one owner is being dropped.
        guarded(|| drop(unsafe { Box::from_raw(instance.cast::<Instance>()) }));
    }
}

fn tell_controller(controller: &mut dyn Controller, event: &Event<'_>, answers: &mut Answers) {
    match *event {
        Event::Sent { now, bytes } => controller.on_sent(Time(now), bytes),
        Event::Ack { now, ack: RawAck { bytes, delivered, in_flight, rtt, marked, hops } } => {
            let (raw, mut path) = (hops.get(), [Hop::default(); MAX_HOPS]);
            for (hop, &RawHop(time, queue, sent, rate)) in path.iter_mut().zip(raw) {
                *hop = Hop::new(Time(time), queue, sent, rate);
            }
            let rtt = (rtt != ABSENT).then(|| Duration::from_nanos(rtt));
            controller.on_ack(Time(now), &Ack { bytes, delivered, in_flight, rtt, marked, hops: &path[..raw.len()] });
        }
        Event::Cnp { now } => controller.on_cnp(Time(now)),
        Event::Loss { now, loss } => controller.on_loss(Time(now), loss),
        Event::Deadline { now } => controller.on_deadline(Time(now)),
        _ => {}
    }
    (answers.bytes, answers.rate, answers.deadline) = (controller.window(), controller.rate(), controller.deadline().0);
}

fn tell_receiver(receiver: &mut dyn Receiver, event: &Event<'_>, answers: &mut Answers) {
    match *event {
        Event::Start => answers.bytes = receiver.initial_credit(),
        Event::Arrival { now, ref arrival } => receiver.on_arrival(Time(now), arrival),
        Event::Close { sender } => receiver.on_close(sender),
        Event::PollGrant { now } => {
            let grant = receiver.poll_grant(Time(now));
            (answers.has_grant, answers.grant) = (grant.is_some(), grant.unwrap_or_default());
        }
        _ => {}
    }
    answers.deadline = receiver.deadline().0;
}

fn tell_chooser(chooser: &mut dyn PathChooser, event: &Event<'_>, answers: &mut Answers) {
    match *event {
        Event::Choose { now } => answers.path = chooser.choose(Time(now)),
        Event::Outcome { now, path, outcome } => {
            let outcome = match outcome {
                RawOutcome::Delivered(rtt) => Outcome::Delivered(Duration::from_nanos(rtt)),
                RawOutcome::Marked(rtt) => Outcome::Marked(Duration::from_nanos(rtt)),
                RawOutcome::Trimmed => Outcome::Trimmed,
                RawOutcome::Lost => Outcome::Lost,
            };
            chooser.on_outcome(Time(now), path, outcome);
        }
        _ => {}
    }
}
