//! `[transport]`. Every built-in algorithm's table is checked, chosen or not, since a sweep may choose among them.

use std::collections::BTreeMap;
use std::time::Duration;

use ferroce_provider::Mtu;
use ferroce_transport::catalog::{self, BALANCERS, CONTROLLERS, Named, RECOVERIES};
use ferroce_transport::{GoBackN, MAX_PATHS, ParameterError, Transport};

use super::context::Context;
use super::field::Field;
use super::tree::{Result, Value};
use crate::error::printable;
use crate::spec::{CUSTOM, Choice, Supplied, TransportSpec};

const KEYS: [&str; 6] = ["cc", "multipath", "paths", "recovery", "mtu", "ack_every"];

/// One of the catalogue's functions.
type Make<T> = fn(&str, &[(String, String)]) -> Result<Named<T>, ParameterError>;

fn built_in_tables() -> impl Iterator<Item = &'static str> {
    [CONTROLLERS, BALANCERS, RECOVERIES].into_iter().flatten().copied().filter(|name| *name != "none")
}

/// The absolute path of the plug-in that a key chooses, if it chooses one.
fn plugin(key: &Field, context: &Context) -> Result<Option<String>> {
    if !matches!(key.value(), Some(Value::Text(choice)) if catalog::is_plugin(choice.trim())) {
        return Ok(None);
    }
    let path = std::path::absolute(context.path(key)?).map_err(|error| key.fault(error.to_string()))?;
    Ok(Some(path.to_string_lossy().into_owned()))
}

/// Adds the own name of each plug-in that this table chooses, by its path.
pub(super) fn find_plugins(table: &Field, context: &Context, names: &mut BTreeMap<String, String>) -> Result<()> {
    for key in ["cc", "multipath"].map(|key| table.peek(key)) {
        if let Some(path) = plugin(&key, context)?.filter(|path| !names.contains_key(path)) {
            let name = catalog::plugin_name(&path).map_err(|error| key.fault(one_line(&error.message)))?;
            let taken = KEYS.into_iter().chain(built_in_tables()).chain(["none", CUSTOM]).any(|known| known == name);
            key.ensure(!taken, || {
                format!("the plug-in calls itself \"{name}\", which is taken; give it another name")
            })?;
            names.insert(path, name);
        }
    }
    Ok(())
}

pub(super) fn read(table: &Field, context: &Context, supplied: &Supplied) -> Result<TransportSpec> {
    let mut keys: Vec<&str> = KEYS.into_iter().chain(built_in_tables()).collect();
    keys.extend(context.plugins.values().map(String::as_str));
    table.only(&keys)?;
    let [cc, multipath, paths, recovery, mtu, ack_every] = KEYS.map(|key| table.peek(key));
    let (controller, congestion_control) =
        choose(table, &cc, (CONTROLLERS, catalog::congestion_control), supplied.controller, context)?;
    let (balancer, load_balancing) =
        choose(table, &multipath, (BALANCERS, catalog::load_balancing), supplied.balancer, context)?;
    check_tables(table, RECOVERIES, catalog::loss_recovery)?;
    let recovery = recovery.choice(RECOVERIES)?.or("go-back-n");

    let mut transport = match make(table, recovery, catalog::loss_recovery)?.algorithm {
        Some(scheme) => Transport::default().with_loss_recovery(scheme),
        None => Transport::default().with_loss_recovery(GoBackN::default()),
    };
    transport = congestion_control.into_iter().fold(transport, Transport::with_congestion_control);
    transport = load_balancing.into_iter().fold(transport, Transport::with_multipath);
    transport =
        transport.with_paths(paths.whole(1..=MAX_PATHS.into())?.map(|paths| paths as u16).or(Transport::DEFAULT_PATHS));
    if let Some(why) = transport.conflict() {
        return Err(cc.fault(why));
    }

    let mut patience = Duration::ZERO;
    for key in ["timeout", "rto_low", "rto_high"] {
        patience = patience.max(table.peek(recovery).peek(key).time()?.or(patience));
    }
    let mut keys = table.flatten();
    for (key, value) in &mut keys {
        if let Some(path) = plugin(&table.peek(key), context)? {
            *value = path;
        }
    }
    let mtus = [Mtu::Mtu256, Mtu::Mtu512, Mtu::Mtu1024, Mtu::Mtu2048, Mtu::Mtu4096];
    let find = |text: &str| mtus.into_iter().find(|mtu| ferroce_units::parse_size(text) == Ok(mtu.bytes().into()));
    let mtu = mtu.read("256, 512, 1024, 2048 or 4096", find)?.or(Mtu::Mtu1024);
    Ok(TransportSpec {
        transport,
        choices: [controller, balancer],
        patience,
        mtu,
        ack_every: ack_every.whole(1..=1024)?.or(1),
        keys,
    })
}

/// What `key` chooses: one of `names`, a plug-in, or what a program has `supplied`.
fn choose<T: ?Sized>(
    table: &Field,
    key: &Field,
    (names, maker): (&[&'static str], Make<T>),
    supplied: Option<&Named<T>>,
    context: &Context,
) -> Result<(Choice, Option<std::sync::Arc<T>>)> {
    check_tables(table, names, maker)?;
    let choice = |name: &str, relabel| Choice { name: printable(name), line: key.line(), relabel };
    if let Some(supplied) = supplied {
        return Ok((choice(&supplied.name, true), supplied.algorithm.clone()));
    }
    if let Some(path) = plugin(key, context)? {
        let name = &context.plugins[&path];
        // The fault is the key's unless it is a parameter's, as when the library has no such algorithm.
        let made = maker(&path, &parameters(&table.peek(name), false)?).map_err(|error| match &error.key {
            Some(parameter) => table.peek(name).peek(parameter).fault(one_line(&error.message)),
            None => key.fault(one_line(&error.message)),
        })?;
        let unique = context.plugins.values().filter(|other| *other == name).count() == 1;
        return Ok((choice(name, unique), made.algorithm));
    }
    let chosen = key.choice(&[names, &[CUSTOM]].concat());
    let chosen = chosen.map_err(|mut fault| {
        fault.message += ", or a plug-in's path such as \"./libmine.so\"";
        fault
    });
    match chosen?.or("none") {
        CUSTOM => Ok((choice(CUSTOM, false), None)),
        name => Ok((choice(name, false), make(table, name, maker)?.algorithm)),
    }
}

fn check_tables<T: ?Sized>(table: &Field, names: &[&str], maker: Make<T>) -> Result<()> {
    names.iter().filter(|name| table.peek(name).is_given()).try_for_each(|name| make(table, name, maker).map(drop))
}

/// A built-in algorithm, with the parameters in its table.
fn make<T: ?Sized>(table: &Field, name: &str, maker: Make<T>) -> Result<Named<T>> {
    let own = table.peek(name);
    maker(name, &parameters(&own, true)?)
        .map_err(|error| error.key.map_or(own.clone(), |key| own.peek(&key)).fault(one_line(&error.message)))
}

fn parameters(table: &Field, built_in: bool) -> Result<Vec<(String, String)>> {
    let entries = match table.value() {
        None => return Ok(Vec::new()),
        Some(Value::Table(entries)) => entries,
        Some(_) => return Err(table.expected("a table of parameters")),
    };
    let parameter = |(key, node): &(String, super::tree::Node)| match &node.value {
        // In version 1, letter case is free even here: "40GBps" is bits.
        Value::Text(text) if built_in => Ok((key.clone(), text.replace("Bps", "bps"))),
        Value::Text(text) | Value::Number(text) => Ok((key.clone(), text.clone())),
        Value::Switch(on) => Ok((key.clone(), on.to_string())),
        _ => Err(table.peek(key).expected("text, a number, true or false")),
    };
    entries.iter().map(parameter).collect()
}

/// A message from elsewhere, made safe for a terminal.
fn one_line(message: &str) -> String {
    message.replace(char::is_control, " ")
}
