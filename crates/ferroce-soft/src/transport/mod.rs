//! Chooses a device's algorithms: the values of `--cc`, `--multipath` and `--recovery`, and what they are told.

#[cfg(test)]
mod tests;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use ferroce_engine::Settings;
use ferroce_engine::transport::catalog::{self, Named};
use ferroce_engine::transport::{CongestionControl, LoadBalancing, LossRecovery, MAX_PATHS, ParameterError, Transport};
use ferroce_units::{format_rate, format_time, parse_rate_within, parse_time};

/// An algorithm, if any, and the text that selects it.
pub struct Choice<T: ?Sized> {
    name: String,
    algorithm: Option<Arc<T>>,
}

/// A choice of congestion control.
pub type Cc = Choice<dyn CongestionControl>;

/// A choice of load balancing.
pub type Multipath = Choice<dyn LoadBalancing>;

/// A choice of loss recovery.
pub type Recovery = Choice<dyn LossRecovery>;

/// The name of an algorithm that no text selects.
const CUSTOM: &str = "custom";

type LookUp<T> = fn(&str, &[(String, String)]) -> Result<Named<T>, ParameterError>;

impl<T: ?Sized> Choice<T> {
    fn parse(text: &str, look_up: LookUp<T>) -> Result<Self, String> {
        let (choice, parameters) = catalog::split(text).map_err(|error| error.to_string())?;
        let Named { mut name, algorithm } = look_up(choice, &parameters).map_err(|error| error.to_string())?;
        if catalog::is_plugin(choice) {
            // The path is made absolute, so that it means the same to a child with another working directory.
            let path =
                std::path::absolute(choice).map_err(|error| format!("cannot tell where {choice:?} is: {error}"))?;
            name = path.into_os_string().into_string().map_err(|path| format!("{path:?} is not UTF-8"))?;
        }
        name.extend(parameters.iter().map(|(key, value)| format!(",{key}={value}")));
        Ok(Self { name, algorithm })
    }
}

macro_rules! choices {
    ($($choice:ident: $algorithm:ident, $default:literal, $look_up:path;)*) => {$(
        impl $choice {
            /// A program's own.
            pub fn custom(algorithm: impl $algorithm) -> Self {
                Self { name: CUSTOM.into(), algorithm: Some(Arc::new(algorithm)) }
            }
        }

        impl Default for $choice {
            fn default() -> Self {
                Self { name: $default.into(), algorithm: None }
            }
        }

        impl FromStr for $choice {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                Self::parse(text, $look_up)
            }
        }
    )*};
}

choices! {
    Cc: CongestionControl, "none", catalog::congestion_control;
    Multipath: LoadBalancing, "none", catalog::load_balancing;
    Recovery: LossRecovery, "go-back-n", catalog::loss_recovery;
}

impl<T: ?Sized> Clone for Choice<T> {
    fn clone(&self) -> Self {
        Self { name: self.name.clone(), algorithm: self.algorithm.clone() }
    }
}

impl<T: ?Sized> PartialEq for Choice<T> {
    fn eq(&self, other: &Self) -> bool {
        let same_object =
            || self.algorithm.as_ref().zip(other.algorithm.as_ref()).is_some_and(|(a, b)| Arc::ptr_eq(a, b));
        self.name == other.name && (self.name != CUSTOM || same_object())
    }
}

impl<T: ?Sized> Eq for Choice<T> {}

impl<T: ?Sized> fmt::Display for Choice<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl<T: ?Sized> fmt::Debug for Choice<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.name, f)
    }
}

/// The rate that controllers take the port to have, in bits a second.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LineRate(u64);

impl Default for LineRate {
    fn default() -> Self {
        Self(100_000_000_000)
    }
}

impl FromStr for LineRate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_rate_within(text, 1_000_000..=10_000_000_000_000).map(Self).map_err(|why| format!("in {text:?}, {why}"))
    }
}

impl fmt::Display for LineRate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format_rate(self.0))
    }
}

/// The idle round trip that algorithms take the network to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BaseRtt(Duration);

impl Default for BaseRtt {
    fn default() -> Self {
        Self(Settings::BASE_RTT)
    }
}

impl FromStr for BaseRtt {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match parse_time(text).map_err(|why| format!("in {text:?}, {why}"))? {
            time if (Duration::from_micros(1)..=Duration::from_secs(1)).contains(&time) => Ok(Self(time)),
            _ => Err(format!("in {text:?}, the time must be from 1us to 1s")),
        }
    }
}

impl fmt::Display for BaseRtt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format_time(self.0))
    }
}

/// How many paths each QP has in the multipath mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Paths(u16);

impl Default for Paths {
    fn default() -> Self {
        Self(Transport::DEFAULT_PATHS)
    }
}

impl FromStr for Paths {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let paths = text.parse().ok().filter(|paths| (1..=MAX_PATHS).contains(paths));
        paths.map(Self).ok_or_else(|| format!("{text:?} is not a number of paths; use one from 1 to {MAX_PATHS}"))
    }
}

impl fmt::Display for Paths {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The algorithms together, unless they do not go together.
pub fn combine(cc: &Cc, multipath: &Multipath, paths: Paths, recovery: &Recovery) -> Result<Transport, String> {
    let mut transport = Transport::default().with_paths(paths.0);
    if let Some(algorithm) = cc.algorithm.clone() {
        transport = transport.with_congestion_control(algorithm);
    }
    if let Some(algorithm) = multipath.algorithm.clone() {
        transport = transport.with_multipath(algorithm);
    }
    if let Some(scheme) = recovery.algorithm.clone() {
        transport = transport.with_loss_recovery(scheme);
    }
    match transport.conflict() {
        Some(why) => Err(format!("--cc {cc} does not go with --multipath {multipath}: {why}")),
        None => Ok(transport),
    }
}

/// Puts into an engine's settings what its algorithms are told of the network.
pub fn describe_network(settings: &mut Settings, line_rate: LineRate, base_rtt: BaseRtt) {
    (settings.line_rate, settings.base_rtt) = (line_rate.0 as f64, base_rtt.0);
}
