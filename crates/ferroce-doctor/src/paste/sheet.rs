//! One host's facts while they are being read, and the place in the output that the reader is at.

use std::collections::HashSet;

use indexmap::IndexMap;

use crate::facts::{Clue, Device, Facts, Link, Port};
use crate::hardware;

/// More ports than any device has: what follows is not a device's description.
const MAX_PORTS: usize = 255;
const GID_FIELD: &str = "gid";

#[derive(Default)]
pub(super) struct Sheet {
    pub(super) facts: Facts,
    devices: IndexMap<String, Device>,
    /// The command whose output is being read, if its prompt was pasted.
    pub(super) command: String,
    /// The device, port and interface that fields now belong to.
    device: Option<usize>,
    port: Option<usize>,
    pub(super) interface: Option<String>,
    /// The fields that this listing has given for the port.
    seen: HashSet<&'static str>,
    /// Where the fields of mlxlink and mstlink go while their output lasts.
    /// Their "State: Active" is about the cable, and holds for a port that cannot carry RDMA too.
    ignored: Option<Port>,
    /// Whether the current device's transport is iWARP, which is said before its ports.
    pub(super) iwarp: bool,
    /// The PCI vendor of the current device, which is said before its part number.
    pub(super) vendor: Option<u16>,
    /// The device and port of each row in the GID listing that is being read.
    gid_rows: Vec<(usize, usize)>,
    /// Whether that listing is show_gids's, which ends with a count of its rows.
    counted: bool,
    /// Whether the paste has stopped with nothing to close that listing.
    open_ended: bool,
    /// The ports whose state is in words that only the RDMA tools use.
    vouched: HashSet<(usize, usize)>,
    /// Whether ibv_devices printed its heading and no row.
    pub(super) listed_nothing: bool,
    /// Whether the GID listing has lost rows.
    pub(super) elided: bool,
    /// The current device, without its ports, as it was before this listing.
    earlier: Device,
    /// A device that turned out to belong to another host.
    pub(super) namesake: Option<Device>,
}

impl Sheet {
    pub(super) fn start_command(&mut self, command: &str) {
        self.end_gid_listing(None);
        self.command = command.to_ascii_lowercase();
        (self.device, self.port, self.interface) = (None, None, None);
        self.ignored = ["mlxlink", "mstlink"].iter().any(|tool| self.command.contains(tool)).then(Port::default);
    }

    /// Ignores ports' fields up to the next prompt or heading.
    pub(super) fn ignore_fields(&mut self) {
        self.ignored = Some(Port::default());
    }

    /// Whether a port's heading has come, and `field` has not come since.
    pub(super) fn awaits(&self, field: &str) -> bool {
        self.port.is_some() && !self.seen.contains(field)
    }

    pub(super) fn open_device(&mut self, name: &str) -> &mut Device {
        let entry = self.devices.entry(name.to_owned());
        (self.device, self.port, self.interface) = (Some(entry.index()), None, None);
        (self.iwarp, self.vendor, self.ignored) = (false, None, None);
        let device = entry.or_insert_with(|| Device {
            name: name.to_owned(),
            provider: hardware::provider_by_name(name).map(str::to_owned),
            ..Device::default()
        });
        let ports = std::mem::take(&mut device.ports);
        self.earlier = device.clone();
        device.ports = ports;
        device
    }

    /// The current device; one without a name if its heading was cut off.
    pub(super) fn device(&mut self) -> &mut Device {
        match self.device {
            Some(index) => &mut self.devices[index],
            None => self.open_device(""),
        }
    }

    pub(super) fn open_port(&mut self, number: Option<u8>) -> &mut Port {
        let device = self.device();
        // Ports of devices without names are never the same port.
        let known = device.ports.iter().position(|port| number.is_some() && port.number == number);
        let index = known.filter(|_| !device.name.is_empty()).unwrap_or_else(|| {
            device.ports.truncate(MAX_PORTS - 1);
            device.ports.push(Port { number, ..Port::default() });
            device.ports.len() - 1
        });
        (self.port, self.ignored) = (Some(index), None);
        self.seen.clear();
        &mut self.device().ports[index]
    }

    /// The port that `field` belongs to. A field that comes twice shows that a heading was cut out.
    pub(super) fn port(&mut self, field: &'static str) -> &mut Port {
        if self.ignored.is_some() {
            return self.ignored.insert(Port::default());
        }
        if !self.awaits(field) {
            let first = self.port.is_none() && !self.device().name.is_empty();
            self.open_port(first.then_some(1));
        }
        self.seen.insert(field);
        self.current_port()
    }

    pub(super) fn current_port(&mut self) -> &mut Port {
        match self.port {
            Some(index) => &mut self.device().ports[index],
            None => self.open_port(None),
        }
    }

    pub(super) fn set_guid(&mut self, guid: String) {
        let earlier = self.earlier.clone();
        let device = self.device();
        if device.guid.as_ref().is_some_and(|known| *known != guid) && !device.name.is_empty() {
            // What this listing has said so far was about the other device.
            let ports = std::mem::take(&mut device.ports);
            let other = std::mem::replace(device, Device { ports, ..earlier });
            self.namesake = Some(Device { guid: Some(guid), ..other });
        } else {
            device.guid = Some(guid);
        }
    }

    pub(super) fn has(&self, device: &Device) -> bool {
        self.devices.get(&device.name).is_some_and(|known| known.guid == device.guid)
    }

    pub(super) fn adopt(&mut self, device: Device) {
        let known = self.open_device(&device.name);
        *known = Device { ports: std::mem::take(&mut known.ports), ..device };
    }

    pub(super) fn vouch_for_port(&mut self) {
        self.vouched.extend(self.device.zip(self.port));
    }

    /// The port that a row of a GID listing belongs to. A listing replaces an earlier one, unless it is filtered.
    pub(super) fn gid_row(&mut self, counted: bool) -> &mut Port {
        if counted != self.counted && !self.gid_rows.is_empty() {
            self.end_gid_listing(None);
        }
        self.counted = counted;
        self.current_port();
        let place = self.device.zip(self.port);
        if self.gid_rows.last() != place.as_ref() && !self.command.contains('|') {
            self.current_port().gids.clear();
        }
        self.gid_rows.extend(place);
        self.seen.insert(GID_FIELD);
        self.current_port()
    }

    /// Notes that the paste stops here. A table of ibv_devinfo's that no heading or prompt has followed may go on.
    pub(super) fn break_off(&mut self) {
        self.open_ended = self.port.is_some() && self.seen.contains(GID_FIELD);
    }

    /// Ends a GID listing, whose footer may have said how many rows it had.
    /// An absent GID proves something only if no row was filtered out or cut.
    pub(super) fn end_gid_listing(&mut self, count: Option<usize>) {
        let rows = std::mem::take(&mut self.gid_rows);
        let filtered = self.command.contains('|');
        let whole = count.map_or(!self.counted && !self.elided && !filtered, |count| count == rows.len());
        let unclosed = rows.last().copied().filter(|_| self.open_ended);
        for place @ (device, port) in rows {
            let port = &mut self.devices[device].ports[port];
            port.gids_open_ended = whole && unclosed == Some(place);
            port.gids_complete = whole && !port.gids_open_ended || port.gids_complete && filtered;
        }
        self.elided = false;
    }

    pub(super) fn clue(&mut self, clue: Clue, name: Option<&str>) {
        self.facts.clues.entry(clue).or_default().extend(name.map(str::to_owned));
    }

    /// The facts, unless none of them is about RDMA.
    pub(super) fn finish(mut self) -> Option<Facts> {
        self.end_gid_listing(None);
        if self.listed_nothing {
            self.clue(Clue::NoDevices, None);
        }
        let mut facts = self.facts;
        let no_gids = facts.clues.get(&Clue::NoGids);
        let mut devices: Vec<Device> = self.devices.into_values().collect();
        for (index, device) in devices.iter_mut().enumerate() {
            // Other programs and plain prose say "Port 1:" and "state: down" too.
            let named = !device.name.is_empty();
            let mut places = (0..).map(|port| (index, port));
            device.ports.retain(|port| {
                let vouched = places.next().is_some_and(|place| self.vouched.contains(&place));
                let detail = port.phys_state.is_some() || port.link.is_some() || port.active_mtu.is_some();
                let listed = named && port.number.is_some();
                vouched
                    || detail
                    || !port.gids.is_empty()
                    || listed && (port.state.is_some() || port.interface.is_some())
            });
            let emptied = no_gids.is_some_and(|names| names.is_empty() || names.contains(&device.name));
            for port in &mut device.ports {
                port.gids_complete |= emptied && port.gids.is_empty();
                port.link = port.link.or_else(|| link_by_name(&device.name));
            }
        }
        devices.retain(|device| !device.name.is_empty() || !device.ports.is_empty());
        facts.devices = Some(devices).filter(|devices| !devices.is_empty());
        facts.pasted = true;
        let about_rdma = facts.devices.is_some() || facts.adapters.is_some() || !facts.clues.is_empty();
        (about_rdma || facts.memlock.is_some()).then_some(facts)
    }
}

/// rdma-core's udev rules start a device's name with its kind.
fn link_by_name(name: &str) -> Option<Link> {
    let prefixes = [
        ("roce", Link::Roce),
        ("rxe", Link::Roce),
        ("siw", Link::Iwarp),
        ("iwp", Link::Iwarp),
        ("ibp", Link::Infiniband),
    ];
    prefixes.into_iter().find(|(prefix, _)| name.starts_with(prefix)).map(|(_, link)| link)
}
