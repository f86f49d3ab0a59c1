//! The provider trait of ferroce, and the verbs vocabulary that all its crates share.
//!
//! This crate does nothing by itself. Programs reach it as `ferroce::raw`; implement
//! [`Provider`] to put another device under the safe API.
//!
//! Flag bits, but for [`Capabilities`], and the values of enums with a `from_raw` equal libibverbs', so they cross the
//! C boundary unchanged. Most attribute structs are `#[non_exhaustive]`: start from `new` or `default`, and set fields.

#![warn(missing_debug_implementations)]

mod address;
pub mod cm;
mod completion;
mod counters;
mod device;
mod error;
mod event;
mod failure;
mod finding;
mod handle;
mod memory;
mod provider;
mod qp;
mod simulation;
mod transition;
mod work;

pub use address::{AhAttr, Gid, GidEntry, GidType, GlobalRoute};
pub use completion::{CqInit, WcFlags, WcOpcode, WcStatus, WorkCompletion};
pub use counters::Counters;
pub use device::{Capabilities, DeviceAttr, LinkLayer, Mtu, PortAttr, PortState};
pub use error::{Errno, Error, PostError, Result};
pub use event::{AsyncEvent, EventKind};
pub use failure::{FailedSend, QpFailure};
pub use finding::{Finding, Severity};
pub use handle::{AhHandle, ChannelHandle, CqHandle, MrHandle, MwHandle, PdHandle, QpHandle, SrqHandle};
pub use memory::{Access, Mr, MrChange, MrInit, Mw, MwType, next_rkey};
pub use provider::Provider;
pub use qp::{Ece, Operations, Qp, QpAttr, QpAttrMask, QpCaps, QpInit, QpState, QpType, SrqAttr, SrqInit};
pub use simulation::Simulation;
pub use work::{Bind, RecvWr, Remote, SendFlags, SendOp, SendWr, Sge, UdDestination};

/// Declares an enum whose values are libibverbs', with conversion from the C value and its C name.
macro_rules! verbs_enum {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $value:literal => $text:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$doc])* $variant = $value,)*
        }

        impl $name {
            /// The variant with this libibverbs value.
            pub const fn from_raw(value: u32) -> Option<Self> {
                match value {
                    $($value => Some(Self::$variant),)*
                    _ => None,
                }
            }

            /// The name in libibverbs, without its prefix.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }
    };
}
use verbs_enum;
