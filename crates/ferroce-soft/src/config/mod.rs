//! The device's options, defined once for the command line, the environment and the Rust builder.

mod faults;
mod nics;
mod odds;
pub(crate) mod script;
mod table;
#[cfg(test)]
mod tests;
mod values;

use std::ffi::OsString;
use std::net::{Ipv4Addr, Ipv6Addr, UdpSocket};
use std::path::PathBuf;

use ferroce_provider::{Errno, Error, LinkLayer, Result};

use crate::profile::{Memlock, Profile};
use crate::transport::{BaseRtt, Cc, LineRate, Multipath, Paths, Recovery};
pub use faults::Faults;
pub use nics::MOST_NICS;
pub(crate) use odds::Odds;
pub use table::{DeviceOption, Form, OPTIONS};
use values::{items, keyword, tidy};

/// Holds the start of the names of a run's files. `ferroce run` sets it.
pub const RUN_VARIABLE: &str = "FERROCE_INTERNAL_RUN";

/// What is wrong with a value, and what would be right.
type Parsed<T = ()> = std::result::Result<T, String>;

/// How peers on the same host are reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkKind {
    /// Shared memory.
    #[default]
    Auto,
    /// Another name for `Auto`.
    Rings,
    /// Always RoCE v2 packets over UDP.
    Udp,
}

/// The settings of a soft device. [`OPTIONS`] describes each.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// How peers on the same host are reached.
    pub link: LinkKind,
    /// The interface through which other hosts are reached, or one for each NIC with commas between. `None` keeps
    /// the device closed.
    pub net: Option<String>,
    /// How many NICs there are; `None` makes one for each interface.
    pub nics: Option<u8>,
    /// The ports' link layer; `None` takes that of the profile.
    pub link_layer: Option<LinkLayer>,
    /// The UDP port, ours and every peer's.
    pub port: u16,
    /// Whether packets are handed to the kernel in GSO batches.
    pub offload: bool,
    /// What is done to the device on purpose.
    pub fault: Faults,
    /// Decides which packets the faults strike; `None` draws one.
    pub seed: Option<u64>,
    /// The absolute path of the capture file.
    pub pcap: Option<PathBuf>,
    /// Whether the device looks for what passes only by luck.
    pub strict: bool,
    /// The real device whose limits this one has.
    pub like: Profile,
    /// How much memory may be pinned.
    pub memlock: Memlock,
    /// The congestion controller.
    pub cc: Cc,
    /// The load balancing, which turns the multipath mode on.
    pub multipath: Multipath,
    /// How many paths it has.
    pub paths: Paths,
    /// How lost packets are sent again.
    pub recovery: Recovery,
    /// The rate at which a controller starts, and its most.
    pub line_rate: LineRate,
    /// The idle round trip, to which algorithms scale their windows and timers.
    pub base_rtt: BaseRtt,
    /// After how many packets an ACK is asked for; `None` asks as seldom as the window allows.
    pub ack_every: Option<u32>,
    names: Vec<String>,
    /// The NIC that is meant, after [`for_device`](Self::for_device).
    pub(crate) nic: usize,
    /// The value of [`RUN_VARIABLE`].
    pub(crate) run: Option<PathBuf>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            link: LinkKind::Auto,
            net: None,
            nics: None,
            link_layer: None,
            port: ferroce_wire::UDP_PORT,
            offload: true,
            fault: Faults::default(),
            seed: None,
            pcap: None,
            strict: false,
            like: Profile::default(),
            memlock: Memlock::default(),
            cc: Cc::default(),
            recovery: Recovery::default(),
            line_rate: LineRate::default(),
            multipath: Multipath::default(),
            paths: Paths::default(),
            base_rtt: BaseRtt::default(),
            ack_every: None,
            names: Vec::new(),
            nic: 0,
            run: None,
        }
    }
}

impl Config {
    /// The defaults, changed by the `FERROCE_*` variables that are set.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|variable| std::env::var_os(variable))
    }

    fn from_variables(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let mut config = Self { run: lookup(RUN_VARIABLE).map(PathBuf::from), ..Self::default() };
        for option in OPTIONS {
            let Some(value) = lookup(option.variable) else { continue };
            let Some(value) = value.to_str().map(tidy) else {
                return Err(Errno::EINVAL.because(format!("invalid {}: {value:?} is not UTF-8", option.variable)));
            };
            if !value.is_empty() {
                config.apply(option, option.variable, value)?;
            }
        }
        Ok(config)
    }

    /// Sets the option called `name`, or adds to it if it is repeatable. An error changes nothing.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let option = find(name)?;
        self.apply(option, &format!("--{}", option.name), tidy(value))
    }

    /// Returns an option to its default, so that new values replace a repeatable one's.
    pub fn reset(&mut self, name: &str) -> Result<()> {
        (find(name)?.reset)(self);
        Ok(())
    }

    fn apply(&mut self, option: &DeviceOption, given_as: &str, value: &str) -> Result<()> {
        let mut changed = self.clone();
        (option.parse)(&mut changed, value)
            .map_err(|why| Errno::EINVAL.because(format!("invalid {given_as}: {why}")))?;
        *self = changed;
        Ok(())
    }

    /// Every option's variable with its value, from which [`from_env`](Self::from_env) gives `self` again.
    ///
    /// An option that is not set has an empty value, which hides an inherited one.
    pub fn to_env(&self) -> Vec<(&'static str, String)> {
        OPTIONS.iter().map(|option| (option.variable, (option.show)(self))).collect()
    }

    /// Whether peers on this host are reached through lanes. Faults, captures and algorithms need packets.
    pub fn has_lanes(&self) -> bool {
        let is_watched = !self.fault.is_none() || self.pcap.is_some();
        self.link != LinkKind::Udp && !is_watched && self.transport().is_ok_and(|transport| transport.is_default())
    }

    /// The chosen algorithms, unless they do not go together.
    pub fn transport(&self) -> Result<ferroce_engine::transport::Transport> {
        crate::transport::combine(&self.cc, &self.multipath, self.paths, &self.recovery)
            .map_err(|why| Errno::EINVAL.because(why))
    }

    /// The link layer that holds.
    pub fn link_layer(&self) -> LinkLayer {
        self.link_layer.unwrap_or(self.like.link_layer())
    }
}

/// A UDP port that nothing on this host uses at the moment.
pub fn free_port() -> Result<u16> {
    UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))
        .or_else(|_| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)))
        .and_then(|socket| socket.local_addr())
        .map(|address| address.port())
        .map_err(|error| Error::os("cannot find a free UDP port", &error))
}

fn find(name: &str) -> Result<&'static DeviceOption> {
    let wanted = keyword(name.trim().trim_start_matches('-'));
    OPTIONS.iter().find(|option| option.name == wanted).ok_or_else(|| {
        let names: Vec<_> = OPTIONS.iter().map(|option| option.name).collect();
        Errno::EINVAL.because(format!("{name:?} is not a device option; they are {}", names.join(", ")))
    })
}
