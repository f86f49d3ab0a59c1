//! Typed values for the soft device's options. Each becomes text, so that one parser checks both forms.

use std::time::Duration;

use crate::LinkLayer;

mod sealed {
    pub trait Text<T> {
        /// The value as on the command line. `unit` follows a plain number.
        fn text(&self, unit: &str) -> String;
    }
}
use sealed::Text;

/// The value of an option: a `T`, or text as on the command line.
pub trait Setting<T>: Text<T> {}

impl<T, S: Text<T>> Setting<T> for S {}

impl<T, S: AsRef<str> + ?Sized> Text<T> for &S {
    fn text(&self, _unit: &str) -> String {
        self.as_ref().to_owned()
    }
}

impl Text<Self> for u64 {
    fn text(&self, unit: &str) -> String {
        format!("{self}{unit}")
    }
}

impl Text<Self> for Duration {
    fn text(&self, _unit: &str) -> String {
        format!("{}ns", self.as_nanos())
    }
}

impl Text<Self> for LinkLayer {
    fn text(&self, _unit: &str) -> String {
        self.name().to_lowercase()
    }
}

/// How to reach peers on this host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Link {
    /// Through shared memory.
    Auto,
    /// By packets, as other hosts are.
    Udp,
}

impl Text<Self> for Link {
    fn text(&self, _unit: &str) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// A real device whose limits to take. The path of a file with the output of `ibv_devinfo -v` is given as text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Like {
    /// The default.
    ConnectX6,
    /// An older NIC, with smaller limits.
    ConnectX3,
    /// Linux's rxe driver.
    SoftRoce,
}

impl Text<Self> for Like {
    fn text(&self, _unit: &str) -> String {
        match self {
            Self::ConnectX6 => "connectx-6",
            Self::ConnectX3 => "connectx-3",
            Self::SoftRoce => "soft-roce",
        }
        .to_owned()
    }
}

/// A fault to inject. Odds are from 0 to 1. Those that strike one kind of packet or call are given as text.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Fault {
    /// Drops packets, with these odds.
    Loss(f64),
    /// Lets later packets overtake one.
    Reorder(f64),
    /// Sends packets twice.
    Duplicate(f64),
    /// Damages packets, so that their ICRC is wrong.
    Corrupt(f64),
    /// Delays every packet.
    Delay(Duration),
    /// Limits the rate, in bits a second.
    Rate(u64),
    /// Takes the port down.
    PortDown {
        /// When.
        at: Moment,
        /// For how long, or else for good.
        lasting: Option<Duration>,
    },
    /// Fails the QP of that packet or post or, at a time, every connected QP.
    QpError(Moment),
    /// Resets the device, so that every open one [is lost](crate::Device::is_lost).
    Reset(Moment),
}

impl Text<Self> for Fault {
    fn text(&self, _unit: &str) -> String {
        match *self {
            Self::Loss(odds) => format!("loss={}%", odds * 100.0),
            Self::Reorder(odds) => format!("reorder={}%", odds * 100.0),
            Self::Duplicate(odds) => format!("duplicate={}%", odds * 100.0),
            Self::Corrupt(odds) => format!("corrupt={}%", odds * 100.0),
            Self::Delay(time) => format!("delay={}ns", time.as_nanos()),
            Self::Rate(bits) => format!("rate={bits}bps"),
            Self::PortDown { at, lasting: None } => format!("port-down@{}", at.text()),
            Self::PortDown { at, lasting: Some(time) } => format!("port-down={}ns@{}", time.as_nanos(), at.text()),
            Self::QpError(at) => format!("qp-error@{}", at.text()),
            Self::Reset(at) => format!("reset@{}", at.text()),
        }
    }
}

/// When a [`Fault`] strikes. Packets and calls are counted from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Moment {
    /// So long after the device was opened.
    After(Duration),
    /// At this packet that it sends.
    Packet(u64),
    /// At this post to a send queue.
    PostSend(u64),
}

impl Moment {
    fn text(self) -> String {
        match self {
            Self::After(time) => format!("{}ns", time.as_nanos()),
            Self::Packet(number) => format!("packet:{number}"),
            Self::PostSend(number) => format!("post_send:{number}"),
        }
    }
}
