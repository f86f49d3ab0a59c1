//! Congestion control in a shared library. Both sides of the boundary are here, and neither is public API.
//!
//! Rust has no stable ABI, so the two meet in C's. Any change to a layout needs a new [`SYMBOL`].

#![expect(unsafe_code, reason = "the C boundary")]

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use crate::{Ack, CongestionControl, Connection, Controller, Feedback, Hop, Loss, MAX_HOPS, Time};

/// Makes a `cdylib` crate a plug-in for `ferroce run --cc ./libNAME.so`. The argument is a [`CongestionControl`].
///
/// ```
/// use ferroce_transport::{Connection, Controller};
///
/// struct Half(f64);
///
/// impl Controller for Half {
///     fn rate(&self) -> f64 {
///         self.0 / 2.0
///     }
/// }
///
/// ferroce_transport::export_congestion_control!(|connection: &Connection| Half(connection.line_rate));
/// # unsafe extern "C" { safe fn ferroce_congestion_control_v1() -> *const u8; }
/// # assert!(!ferroce_congestion_control_v1().is_null());
/// ```
#[macro_export]
macro_rules! export_congestion_control {
    ($algorithm:expr $(,)?) => {
        const _: () = {
            #[unsafe(no_mangle)]
            extern "C" fn ferroce_congestion_control_v1() -> ::core::option::Option<&'static $crate::plugin::Table> {
                $crate::plugin::Table::export(|| $algorithm)
            }
        };
    };
}

/// The name of a plug-in's [`Entry`].
pub const SYMBOL: &str = "ferroce_congestion_control_v1";

/// Makes the plug-in's algorithm, which lives for ever. `None` if that panicked.
pub type Entry = extern "C" fn() -> Option<&'static Table>;

/// Stands for `None` in a number.
const ABSENT: u64 = u64::MAX;

/// An algorithm, as one that the other side of the boundary can call.
#[derive(Debug)]
#[repr(C)]
pub struct Table {
    algorithm: *const c_void,
    start: unsafe extern "C" fn(algorithm: *const c_void, line_rate: f64, mtu: u32) -> *mut c_void,
    tell: unsafe extern "C" fn(controller: *mut c_void, &Event, &mut Answers) -> bool,
    end: unsafe extern "C" fn(controller: *mut c_void),
    cnp_interval: u64,
    ack_interval: u64,
    marks: bool,
    telemetry: bool,
}

// SAFETY: the pointer is to a `CongestionControl`, which is `Sync`.
unsafe impl Sync for Table {}

#[repr(C, u32)]
enum Event {
    Start,
    Sent {
        now: u64,
        bytes: u64,
    },
    Ack {
        now: u64,
        bytes: u64,
        delivered: u64,
        in_flight: u64,
        rtt: u64,
        marked: u64,
        hops: usize,
        path: *const RawHop,
    },
    Cnp {
        now: u64,
    },
    Loss {
        now: u64,
        timeout: bool,
    },
    Deadline {
        now: u64,
    },
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct RawHop(u64, u64, u64, f64);

#[derive(Default)]
#[repr(C)]
struct Answers {
    window: u64,
    rate: f64,
    deadline: u64,
}

fn nanos(duration: Duration) -> u64 {
    (Time(0) + duration).0
}

/// A panic must not unwind into another copy of the Rust runtime.
fn guarded<T>(action: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(action)).ok()
}

impl Table {
    /// The plug-in's side.
    pub fn export<A: CongestionControl>(make: impl FnOnce() -> A) -> Option<&'static Self> {
        guarded(|| {
            let algorithm = make();
            let Feedback { cnp_interval, ack_interval, marks, telemetry } = algorithm.feedback();
            let (cnp_interval, ack_interval) = (nanos(cnp_interval), ack_interval.map_or(ABSENT, u64::from));
            let algorithm = Box::into_raw(Box::new(algorithm)).cast();
            &*Box::leak(Box::new(Self {
                algorithm,
                start: start::<A>,
                tell,
                end,
                cnp_interval,
                ack_interval,
                marks,
                telemetry,
            }))
        })
    }
}

unsafe extern "C" fn start<A: CongestionControl>(algorithm: *const c_void, line_rate: f64, mtu: u32) -> *mut c_void {
    // SAFETY: it is the table's own, an `A` that is never freed.
    let algorithm = unsafe { &*algorithm.cast::<A>() };
    guarded(|| Box::into_raw(Box::new(algorithm.start(&Connection::new(line_rate, mtu))))).unwrap_or_default().cast()
}

unsafe extern "C" fn tell(controller: *mut c_void, event: &Event, answers: &mut Answers) -> bool {
    // SAFETY: it came from `start`, and its one owner is borrowed mutably.
    let Some(controller) = (unsafe { controller.cast::<Box<dyn Controller>>().as_mut() }) else { return false };
    let told = guarded(|| {
        match *event {
            Event::Start => {}
            Event::Sent { now, bytes } => controller.on_sent(Time(now), bytes),
            Event::Ack { now, bytes, delivered, in_flight, rtt, marked, hops, path } => {
                // SAFETY: the caller's array has `MAX_HOPS` records, and outlives the call.
                let path = unsafe { &*path.cast::<[RawHop; MAX_HOPS]>() };
                let path = path.map(|RawHop(time, queue, sent, rate)| Hop::new(Time(time), queue, sent, rate));
                let rtt = (rtt != ABSENT).then(|| Duration::from_nanos(rtt));
                controller.on_ack(Time(now), &Ack { bytes, delivered, in_flight, rtt, marked, hops: &path[..hops] });
            }
            Event::Cnp { now } => controller.on_cnp(Time(now)),
            Event::Loss { now, timeout } => {
                controller.on_loss(Time(now), if timeout { Loss::Timeout } else { Loss::Gap })
            }
            Event::Deadline { now } => controller.on_deadline(Time(now)),
        }
        *answers = Answers { window: controller.window(), rate: controller.rate(), deadline: controller.deadline().0 };
    });
    told.is_some()
}

unsafe extern "C" fn end(controller: *mut c_void) {
    if !controller.is_null() {
        // SAFETY: it came from `start`, and its one owner is being dropped.
        guarded(|| drop(unsafe { Box::from_raw(controller.cast::<Box<dyn Controller>>()) }));
    }
}

/// The device's side.
impl CongestionControl for &'static Table {
    fn start(&self, connection: &Connection) -> Box<dyn Controller> {
        // SAFETY: only `export` makes a table, and it pairs the function with the pointer.
        let controller = unsafe { (self.start)(self.algorithm, connection.line_rate, connection.mtu) };
        let mut foreign = Foreign { table: self, controller, answers: Answers::default() };
        foreign.tell(&Event::Start);
        Box::new(foreign)
    }

    fn feedback(&self) -> Feedback {
        let (cnp_interval, ack_interval) = (Duration::from_nanos(self.cnp_interval), self.ack_interval.try_into().ok());
        Feedback { cnp_interval, ack_interval, marks: self.marks, telemetry: self.telemetry }
    }
}

struct Foreign {
    table: &'static Table,
    /// Null if starting it panicked.
    controller: *mut c_void,
    answers: Answers,
}

// SAFETY: it owns a `Controller`, which is `Send`.
unsafe impl Send for Foreign {}

impl Foreign {
    fn tell(&mut self, event: &Event) {
        // SAFETY: the controller is this table's, and has not been ended.
        let told = unsafe { (self.table.tell)(self.controller, event, &mut self.answers) };
        assert!(told, "the plug-in's congestion controller panicked");
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        // SAFETY: the controller is this table's, and is not used again.
        unsafe { (self.table.end)(self.controller) }
    }
}

impl Controller for Foreign {
    fn window(&self) -> u64 {
        self.answers.window
    }

    fn rate(&self) -> f64 {
        self.answers.rate
    }

    fn deadline(&self) -> Time {
        Time(self.answers.deadline)
    }

    fn on_sent(&mut self, Time(now): Time, bytes: u64) {
        self.tell(&Event::Sent { now, bytes });
    }

    fn on_ack(&mut self, Time(now): Time, ack: &Ack<'_>) {
        let &Ack { bytes, delivered, in_flight, rtt, marked, hops } = ack;
        let mut path = [RawHop::default(); MAX_HOPS];
        path.iter_mut().zip(hops).for_each(|(raw, hop)| *raw = RawHop(hop.time.0, hop.queue, hop.sent, hop.rate));
        let (rtt, hops) = (rtt.map_or(ABSENT, nanos), hops.len().min(MAX_HOPS));
        self.tell(&Event::Ack { now, bytes, delivered, in_flight, rtt, marked, hops, path: path.as_ptr() });
    }

    fn on_cnp(&mut self, Time(now): Time) {
        self.tell(&Event::Cnp { now });
    }

    fn on_loss(&mut self, Time(now): Time, loss: Loss) {
        self.tell(&Event::Loss { now, timeout: loss == Loss::Timeout });
    }

    fn on_deadline(&mut self, Time(now): Time) {
        self.tell(&Event::Deadline { now });
    }
}
