//! Algorithms in a shared library. Both sides of the boundary are here, and neither is public API.
//!
//! Rust has no stable ABI, so the two meet in C's. Any change to a layout, [`Arrival`]'s and [`Grant`]'s included,
//! needs new symbols.

#![expect(unsafe_code, reason = "the C boundary")]

mod exported;
mod foreign;
mod library;

use std::ffi::c_void;
use std::time::Duration;

pub(crate) use self::library::{Role, load, name};
use crate::{Arrival, Grant, Time};

/// Makes a `cdylib` crate a plug-in for `--cc ./libNAME.so`.
///
/// It takes a [`CongestionControl`](crate::CongestionControl), which then has its crate's name. Or it takes a name,
/// and a function that makes the algorithm from its [`Parameters`](crate::Parameters).
///
/// ```
/// use ferroce_transport::{Connection, Controller};
///
/// struct Fixed(f64);
///
/// impl Controller for Fixed {
///     fn rate(&self) -> f64 {
///         self.0
///     }
/// }
///
/// ferroce_transport::export_congestion_control!("fixed", |parameters| {
///     let share = parameters.number("share", 0.01..=1.0)?.unwrap_or(0.5);
///     Ok(move |connection: &Connection| Fixed(share * connection.line_rate))
/// });
/// ```
#[macro_export]
macro_rules! export_congestion_control {
    ($($arguments:tt)*) => {
        $crate::export!(ferroce_congestion_control_v2, congestion_control, $($arguments)*);
    };
}

/// Makes a `cdylib` crate a plug-in for `--multipath ./libNAME.so`.
///
/// It takes a [`LoadBalancing`](crate::LoadBalancing) in the two ways of [`export_congestion_control!`]. One crate
/// may export one of each.
#[macro_export]
macro_rules! export_load_balancing {
    ($($arguments:tt)*) => {
        $crate::export!(ferroce_load_balancing_v2, load_balancing, $($arguments)*);
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! export {
    ($symbol:ident, $role:ident, $algorithm:expr $(,)?) => {
        $crate::export!($symbol, $role, ::core::env!("CARGO_CRATE_NAME"), |_| ::core::result::Result::Ok($algorithm));
    };
    ($symbol:ident, $role:ident, $name:expr, $make:expr $(,)?) => {
        const _: () = {
            #[unsafe(no_mangle)]
            extern "C" fn $symbol(request: $crate::plugin::Request<'_>) -> $crate::plugin::Reply {
                request.$role($name, $make)
            }
        };
    };
}

/// Makes the plug-in's algorithm, which lives for ever.
type Entry = extern "C" fn(Request<'_>) -> Reply;

/// A `&[T]` with a layout.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
struct Slice<'a, T> {
    start: *const T,
    len: usize,
    borrow: std::marker::PhantomData<&'a T>,
}

impl<'a, T> Slice<'a, T> {
    fn new(slice: &'a [T]) -> Self {
        Self { start: slice.as_ptr(), len: slice.len(), borrow: std::marker::PhantomData }
    }

    fn get(&self) -> &'a [T] {
        // SAFETY: only `new` makes one, from a slice that is borrowed for `'a`.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

type Text<'a> = Slice<'a, u8>;

impl<'a> Text<'a> {
    fn text(&self) -> &'a str {
        str::from_utf8(self.get()).unwrap_or_default()
    }
}

/// The keys and values of the parameters.
#[derive(Debug)]
#[repr(C)]
pub struct Request<'a>(Slice<'a, [Text<'a>; 2]>);

/// The algorithm, or else the parameter at fault and the cause.
#[derive(Debug)]
#[repr(C)]
pub struct Reply {
    name: Text<'static>,
    table: Option<&'static Table>,
    key: Text<'static>,
    message: Text<'static>,
}

/// An algorithm, as one that the other side of the boundary can call.
#[derive(Debug)]
#[repr(C)]
pub struct Table {
    algorithm: *const c_void,
    /// Gives null if the algorithm has no such part, or panicked.
    start: unsafe extern "C" fn(algorithm: *const c_void, Part, &RawConnection) -> *mut c_void,
    tell: unsafe extern "C" fn(instance: *mut c_void, &Event<'_>, &mut Answers) -> bool,
    end: unsafe extern "C" fn(instance: *mut c_void),
    cnp_interval: u64,
    ack_interval: u64,
    marks: bool,
    telemetry: bool,
    round_trips: bool,
    credits: bool,
}

// SAFETY: the pointer is to a `CongestionControl` or a `LoadBalancing`, which are `Sync`.
unsafe impl Sync for Table {}

#[derive(Clone, Copy)]
#[repr(u32)]
enum Part {
    Controller,
    Receiver,
    Chooser,
}

#[repr(C)]
struct RawConnection {
    line_rate: f64,
    base_rtt: u64,
    oversubscription: f64,
    seed: u64,
    mtu: u32,
    paths: u16,
}

#[repr(C, u32)]
enum Event<'a> {
    Start,
    Sent { now: u64, bytes: u64 },
    Ack { now: u64, ack: RawAck<'a> },
    Cnp { now: u64 },
    Loss { now: u64, loss: crate::Loss },
    Deadline { now: u64 },
    Arrival { now: u64, arrival: Arrival },
    Close { sender: usize },
    PollGrant { now: u64 },
    Choose { now: u64 },
    Outcome { now: u64, path: u16, outcome: RawOutcome },
}

#[repr(C)]
struct RawAck<'a> {
    bytes: u64,
    delivered: u64,
    in_flight: u64,
    rtt: u64,
    marked: u64,
    hops: Slice<'a, RawHop>,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct RawHop(u64, u64, u64, f64);

#[derive(Clone, Copy)]
#[repr(C, u32)]
enum RawOutcome {
    Delivered(u64),
    Marked(u64),
    Trimmed,
    Lost,
}

/// Each part fills in its own.
#[derive(Default)]
#[repr(C)]
struct Answers {
    /// A controller's window, or a receiver's initial credit.
    bytes: u64,
    rate: f64,
    deadline: u64,
    grant: Grant,
    has_grant: bool,
    path: u16,
}

/// Stands for `None`, and for the longest time, in a number.
const ABSENT: u64 = u64::MAX;

fn nanos(duration: Duration) -> u64 {
    (Time(0) + duration).0
}
