//! Algorithms by name or by a plug-in's path, for options and scenarios. This is not public API.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use crate::parameters::Result;
use crate::plugin::{self, Role};
use crate::*;

/// The names of [`congestion_control`].
pub const CONTROLLERS: &[&str] = &["none", "dcqcn", "timely", "hpcc", "nscc", "swift", "credit"];
/// The names of [`load_balancing`].
pub const BALANCERS: &[&str] = &["none", "oblivious", "bitmap", "reps"];
/// The names of [`loss_recovery`].
pub const RECOVERIES: &[&str] = &["go-back-n", "irn"];

/// An algorithm, under its own name.
#[derive(Debug)]
pub struct Named<T: ?Sized> {
    /// As the lists here spell it, or as its plug-in does.
    pub name: String,
    /// `None` stands for what a device does by default.
    pub algorithm: Option<Arc<T>>,
}

const RATE: RangeInclusive<f64> = 1e3..=1e13;
const TIME: RangeInclusive<Duration> = Duration::ZERO..=Duration::from_secs(60);
const PERIOD: RangeInclusive<Duration> = Duration::from_micros(1)..=*TIME.end();
const FACTOR: RangeInclusive<f64> = 1e-9..=1.0;
const PRODUCTS: RangeInclusive<f64> = 0.01..=1000.0;
const MESSAGE: u64 = 1 << 30;

/// Whether a choice is the path of a plug-in, and not a name.
pub fn is_plugin(choice: &str) -> bool {
    choice.contains('/') || choice.ends_with(".so")
}

/// The name that a plug-in gives itself. If it has both roles, that of its congestion control.
pub fn plugin_name(path: &str) -> Result<String> {
    plugin::name(path)
}

/// Takes an option's value apart: `NAME,KEY=VALUE,...`. A path may hold commas too.
pub fn split(text: &str) -> Result<(&str, Vec<(String, String)>)> {
    let search_from = text.find(".so,").unwrap_or(0);
    let comma = text[search_from..].find(',').filter(|_| !text.ends_with(".so") || text.contains('='));
    let (choice, rest) = text.split_at(comma.map_or(text.len(), |comma| search_from + comma));
    let pair = |item: &str| match item.split_once('=') {
        Some((key, value)) => Ok((key.trim().into(), value.trim().into())),
        None => Err(ParameterError::general(format!("{:?} is not a parameter; write KEY=VALUE", item.trim()))),
    };
    Ok((choice.trim(), rest.split(',').filter(|item| !item.trim().is_empty()).map(pair).collect::<Result<_>>()?))
}

/// Makes a built-in algorithm, whose name may have any letter case.
fn built_in<T: ?Sized>(
    (what, names): (&str, &[&'static str]),
    choice: &str,
    given: &[(String, String)],
    make: fn(&str, &mut Parameters) -> Result<Option<Arc<T>>>,
) -> Result<Named<T>> {
    let letters = |name: &str| name.to_ascii_lowercase().replace(['-', '_', ' '], "");
    let wanted = match &*letters(choice) {
        "off" => "none".into(),
        "gbn" => "gobackn".into(),
        other => other.to_owned(),
    };
    let Some(&name) = names.iter().find(|name| letters(name) == wanted) else {
        let choices = match names {
            [first, second] => format!("{first} or {second}"),
            _ => format!("{}, or the path of a plug-in such as ./libmine.so", names.join(", ")),
        };
        return Err(ParameterError::general(format!("{choice:?} is not {what}; use {choices}")));
    };
    let parameters = Parameters::new(given.iter().map(|(key, value)| (&**key, &**value)));
    Ok(Named { name: name.into(), algorithm: parameters.apply(name, |parameters| make(name, parameters))? })
}

/// One of [`CONTROLLERS`], or a plug-in's.
pub fn congestion_control(choice: &str, given: &[(String, String)]) -> Result<Named<dyn CongestionControl>> {
    if is_plugin(choice) {
        let (name, table) = plugin::load(choice, Role::CongestionControl, given)?;
        return Ok(Named { name, algorithm: Some(Arc::new(table)) });
    }
    built_in(("a congestion controller", CONTROLLERS), choice, given, |name, given| {
        Ok(Some(match name {
            "dcqcn" => Arc::new(dcqcn(given)?),
            "timely" => Arc::new(timely(given)?),
            "hpcc" => Arc::new(hpcc(given)?),
            "nscc" => Arc::new(nscc(given)?),
            "swift" => Arc::new(swift(given)?),
            "credit" => Arc::new(credit(given)?),
            _ => return Ok(None),
        }))
    })
}

/// One of [`BALANCERS`], or a plug-in's.
pub fn load_balancing(choice: &str, given: &[(String, String)]) -> Result<Named<dyn LoadBalancing>> {
    if is_plugin(choice) {
        let (name, table) = plugin::load(choice, Role::LoadBalancing, given)?;
        return Ok(Named { name, algorithm: Some(Arc::new(table)) });
    }
    built_in(("a load balancer", BALANCERS), choice, given, |name, given| {
        Ok(Some(match name {
            "oblivious" => Arc::new(Oblivious::default()),
            "bitmap" => Arc::new(bitmap(given)?),
            "reps" => Arc::new(reps(given)?),
            _ => return Ok(None),
        }))
    })
}

/// One of [`RECOVERIES`].
pub fn loss_recovery(choice: &str, given: &[(String, String)]) -> Result<Named<dyn LossRecovery>> {
    built_in(("a loss recovery", RECOVERIES), choice, given, |name, given| {
        Ok(match name {
            "irn" => Some(Arc::new(irn(given)?)),
            _ => given.time("timeout", PERIOD)?.map(|timeout| Arc::new(GoBackN { timeout: Some(timeout) }) as _),
        })
    })
}

/// Defines functions that read an algorithm. Each key is a field, given with its kind and range.
macro_rules! readers {
    ($($function:ident: $algorithm:ident { $($key:ident: $kind:ident($range:expr) $(as $narrow:ty)?,)* })*) => {$(
        /// Reads its parameters.
        pub fn $function(given: &mut Parameters) -> Result<$algorithm> {
            let mut algorithm = $algorithm::default();
            $(if let Some(value) = given.$kind(stringify!($key), $range)? {
                algorithm.$key = (value $(as $narrow)?).into();
            })*
            Ok(algorithm)
        }
    )*};
}

readers! {
    dcqcn: Dcqcn {
        g: number(FACTOR),
        alpha_interval: time(PERIOD),
        increase_interval: time(PERIOD),
        byte_counter: size(1_000..=1_000_000_000_000),
        fast_recovery_steps: count(0..=1_000_u32),
        additive_step: rate(RATE),
        hyper_step: rate(RATE),
        min_rate: rate(RATE),
        cnp_interval: time(TIME),
    }
    unchecked_timely: Timely {
        t_low: time(TIME),
        t_high: time(PERIOD),
        additive_step: rate(RATE),
        beta: number(FACTOR),
        alpha: number(FACTOR),
        min_rtt: time(PERIOD),
        segment: size(1..=MESSAGE) as u32,
        min_rate: rate(RATE),
        start_rate: rate(RATE),
    }
    hpcc: Hpcc {
        eta: number(FACTOR),
        additive_step: size(0..=MESSAGE) as u32,
        max_stage: count(0..=1_000_u32),
        base_rtt: time(PERIOD),
        min_rate: rate(RATE),
    }
    nscc: Nscc {
        target_delay: time(PERIOD),
        max_window: number(PRODUCTS),
        gamma: number(FACTOR),
        quick_adapt_gate: number(0.0..=1.0),
    }
    swift: Swift {
        base_target: time(PERIOD),
        flow_scaling: time(TIME),
        additive_step: number(0.001..=1000.0),
        beta: number(FACTOR),
        max_cut: number(FACTOR),
    }
    credit: Credit {
        max_window: number(PRODUCTS),
        quantum: count(1..=1024_u32),
        min_share: number(0.001..=1.0),
        target_marks: number(0.0..=1.0),
        beta: number(0.0..=1.0),
        additive_step: number(FACTOR),
    }
    bitmap: Bitmap {
        mark_penalty: count(0..=u8::MAX),
        trim_penalty: count(0..=u8::MAX),
        max_penalty: count(0..=u8::MAX),
    }
    reps: Reps {
        cache: count(1..=MAX_PATHS),
        freeze: time(TIME),
        explore: count(0..=MAX_PATHS),
    }
    irn: Irn {
        max_in_flight: count(1..=MAX_HELD),
        rto_low: time(PERIOD),
        rto_high: time(PERIOD),
        few_packets: count(0..=MAX_HELD),
    }
}

/// Reads its parameters, and checks them against each other.
pub fn timely(given: &mut Parameters) -> Result<Timely> {
    match unchecked_timely(given)? {
        Timely { t_low, t_high, .. } if t_low > t_high => {
            Err(ParameterError::new("t_low", format!("{t_low:?} is above t_high, {t_high:?}")))
        }
        timely => Ok(timely),
    }
}
