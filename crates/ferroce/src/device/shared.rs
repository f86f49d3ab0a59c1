//! The devices that connections use when the program names none: one of each, open while anything uses it.

use std::sync::{Arc, Mutex, Weak};

use super::Context;
use super::choice::Wish;
use crate::{Device, Errno, Error, Result, lock};

struct Entry {
    /// `None` for the default device.
    name: Option<String>,
    context: Weak<Context>,
    port: u8,
    reason: Arc<str>,
}

static DEVICES: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

fn get(name: Option<&str>) -> Result<Device> {
    let usable = |context: &Arc<Context>| context.in_owning_process() && !context.provider.is_lost();
    let mut devices = lock(&DEVICES);
    for entry in devices.iter().filter(|entry| entry.name.as_deref() == name) {
        if let Some(context) = entry.context.upgrade().filter(usable) {
            return Ok(Device { context, port: entry.port, reason: Arc::clone(&entry.reason) });
        }
    }
    let device = name.map_or_else(Device::open_default, Device::open)?;
    devices.retain(|entry| entry.name.as_deref() != name);
    let (context, reason) = (Arc::downgrade(&device.context), Arc::clone(&device.reason));
    devices.push(Entry { name: name.map(str::to_owned), context, port: device.port, reason });
    Ok(device)
}

pub(crate) fn default() -> Result<Device> {
    get(None)
}

/// Another device than the default, which a route leads through. The user may have ruled that out.
pub(crate) fn routed(name: &str) -> Result<Device> {
    let variable = super::builder::VARIABLE;
    match Wish::parse(&std::env::var(variable).unwrap_or_default())? {
        Wish::Named(wanted, _) => {
            Err(Error::new(Errno::ENODEV, format!("the route leads through {name}, but {variable} names {wanted}")))
        }
        _ => get(Some(name)),
    }
}
