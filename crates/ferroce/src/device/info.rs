//! What devices there are.

use ferroce_verbs::{OpenError, VerbsDevice};

use crate::raw::Provider;
use crate::{DeviceAttr, DeviceKind, Error, GidEntry, PortAttr, PortState, Result};

/// One entry of [`Device::list`](crate::Device::list).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The name to open it by.
    pub name: String,
    /// Whether it is hardware or software.
    pub kind: DeviceKind,
    /// Its identity and limits, or why it cannot be opened.
    pub attr: Result<DeviceAttr>,
    /// Its ports; none if it cannot be opened.
    pub ports: Vec<PortInfo>,
}

/// A port of a listed device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PortInfo {
    /// Its number, counted from 1.
    pub number: u8,
    /// Its state and limits.
    pub attr: PortAttr,
    /// The filled entries of its GID table.
    pub gids: Vec<GidEntry>,
}

impl PortInfo {
    /// The entry that QPs use unless their options name another, if any is fit for that.
    pub fn default_gid(&self) -> Option<&GidEntry> {
        super::gid::choose(&self.gids, self.attr.link_layer, None, None).ok()
    }
}

pub(crate) fn is_up(port: &PortAttr) -> bool {
    matches!(port.state, PortState::Active | PortState::ActiveDefer)
}

impl DeviceInfo {
    pub(super) fn new(name: &str, kind: DeviceKind, found: Result<(DeviceAttr, Vec<PortInfo>)>) -> Self {
        let (attr, ports) = match found {
            Ok((attr, ports)) => (Ok(attr), ports),
            Err(error) => (Err(error), Vec::new()),
        };
        Self { name: name.to_owned(), kind, attr, ports }
    }
}

/// The hardware that the kernel shows, usable or not.
pub(super) fn hardware() -> Result<Vec<DeviceInfo>, OpenError> {
    let entry = |name: &String| DeviceInfo::new(name, DeviceKind::Hardware, survey(name));
    Ok(ferroce_verbs::list()?.iter().map(entry).collect())
}

fn survey(name: &str) -> Result<(DeviceAttr, Vec<PortInfo>)> {
    let device = VerbsDevice::open(name).map_err(open_error)?;
    let attr = device.query_device()?;
    let port = |number| Ok(PortInfo { number, attr: device.query_port(number)?, gids: device.query_gids(number)? });
    let ports = (1..=attr.ports).map(port).collect::<Result<_>>()?;
    Ok((attr, ports))
}

pub(super) fn open_error(error: OpenError) -> Error {
    crate::raw::Error::from(error).into()
}
