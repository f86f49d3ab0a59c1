//! The values that facts take, and how the kernel and the tools spell them.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Declares enumerations that are stored by name.
macro_rules! choices {
    ($($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum $name {
            $($(#[$variant_doc])* $variant,)*
        }
    )*};
}
pub(crate) use choices;

choices! {
    /// A kind of RDMA network.
    Link {
        /// InfiniBand.
        Infiniband,
        /// RoCE, on Ethernet.
        Roce,
        /// iWARP, on TCP.
        Iwarp,
        /// Something else, such as EFA.
        Other,
    }

    /// A port's logical state.
    State {
        /// Not carrying traffic.
        Down,
        /// Waiting for a subnet manager.
        Init,
        /// Configured, but not yet activated.
        Armed,
        /// Working.
        Active,
    }

    /// A port's physical state.
    PhysState {
        /// Switched off; most Ethernet drivers also say this when there is no carrier.
        Disabled,
        /// Hearing nothing from the far end.
        Polling,
        /// Hearing the far end, but without a stable link.
        Training,
        /// Linked.
        LinkUp,
    }

    /// A version of RoCE.
    RoceVersion {
        /// Directly on Ethernet.
        V1,
        /// On UDP.
        V2,
    }

    /// The state of a file in `/dev/infiniband`.
    Node {
        /// It opens; in a copied tree, it exists.
        Usable,
        /// It does not exist.
        Missing,
        /// Its permissions exclude this user.
        Denied,
        /// A device cgroup or security module forbids it.
        Forbidden,
        /// It is not the device that the kernel names.
        Wrong,
    }

    /// What a firewall does with port 4791.
    Firewall {
        /// UDP passes.
        Open,
        /// UDP is dropped.
        Blocked,
        /// UDP is dropped, though TCP is let in.
        TcpOnly,
        /// It depends on more than the protocol, port and interface.
        Depends,
    }

    /// A step of a test transfer.
    Step {
        /// Opening the device.
        Open,
        /// Registering memory and making queues.
        Register,
        /// Connecting the queue pairs.
        Connect,
        /// A SEND of a few bytes.
        SmallSend,
        /// A SEND that fills a packet.
        MtuSend,
        /// An RDMA WRITE of several packets.
        Write,
        /// An RDMA READ of several packets.
        Read,
    }
}

/// The letters of `text` in lower case, so that `4: ACTIVE`, `PORT_ACTIVE (4)` and `Active` compare alike.
fn letters(text: &str) -> String {
    text.chars().filter(char::is_ascii_alphabetic).map(|c| c.to_ascii_lowercase()).collect()
}

impl Link {
    pub(crate) fn from_link_layer(text: &str) -> Option<Self> {
        match letters(text).as_str() {
            "infiniband" | "ib" => Some(Self::Infiniband),
            "ethernet" | "eth" => Some(Self::Roce),
            "unknown" | "unspecified" => Some(Self::Other),
            _ => None,
        }
    }
}

impl State {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        match letters(text).trim_start_matches("port") {
            "down" => Some(Self::Down),
            "init" | "initializing" | "initialize" => Some(Self::Init),
            "armed" => Some(Self::Armed),
            "active" | "activedefer" => Some(Self::Active),
            _ => None,
        }
    }
}

impl PhysState {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        match letters(text).as_str() {
            "disabled" => Some(Self::Disabled),
            "polling" | "sleep" | "offline" => Some(Self::Polling),
            "portconfigurationtraining" | "linkerrorrecovery" | "linkerrorrecover" | "phytest" => Some(Self::Training),
            "linkup" => Some(Self::LinkUp),
            _ => None,
        }
    }
}

impl RoceVersion {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        match text.trim_end().chars().last()? {
            '1' => Some(Self::V1),
            '2' => Some(Self::V2),
            _ => None,
        }
    }
}

/// A decimal number, or a hexadecimal one that starts with `0x`.
pub(crate) fn parse_number<T: TryFrom<u64>>(text: &str) -> Option<T> {
    let value = match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    };
    value.ok()?.try_into().ok()
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Infiniband => "InfiniBand",
            Self::Roce => "Ethernet (RoCE)",
            Self::Iwarp => "Ethernet (iWARP)",
            Self::Other => "neither InfiniBand nor Ethernet",
        })
    }
}

impl fmt::Display for RoceVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::V1 { "RoCE v1" } else { "RoCE v2" })
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Open => "opening the device",
            Self::Register => "registering memory",
            Self::Connect => "connecting",
            Self::SmallSend => "a small SEND",
            Self::MtuSend => "an MTU-sized SEND",
            Self::Write => "an RDMA WRITE",
            Self::Read => "an RDMA READ",
        })
    }
}
