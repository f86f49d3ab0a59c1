//! One host's facts while they are being read, and the place in the output that the reader is at.

use std::collections::HashSet;

use indexmap::IndexMap;
use regex::Captures;

use crate::facts::{Clue, Device, Facts, Link, Port, Topic};
use crate::hardware;

/// More ports than any device has: what follows is not a device's description.
const MAX_PORTS: usize = 255;
/// The most of a line that is quoted.
const MAX_QUOTE: usize = 300;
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
    /// The adapter that lspci is describing.
    pub(super) adapter: Option<usize>,
    /// The interface that mlnx_qos or dcb is describing; empty if the command is not shown.
    pub(super) qos_interface: String,
    /// The interfaces, or `all`, that sysctl shows to answer ARP for their own addresses only.
    pub(super) strict_arp: HashSet<String>,
    /// The line that is being read, as far as it would be quoted.
    pub(super) line: String,
    /// Errors that only follow another one.
    pub(super) secondary_errors: Vec<String>,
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
    stated_by_rdma_tool: HashSet<(usize, usize)>,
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
        (self.adapter, self.qos_interface) = (None, String::new());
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
        self.stated_by_rdma_tool.extend(self.device.zip(self.port));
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

    /// Makes `line`, or the part of it around `found`, the one to quote. Lines are ASCII, so any index cuts cleanly.
    pub(super) fn look_at(&mut self, line: &str, found: &Captures<'_>) {
        let at = found.get(0).map_or(0, |all| all.start());
        let start = at.saturating_sub(MAX_QUOTE / 3).min(line.len().saturating_sub(MAX_QUOTE));
        let end = line.len().min(start + MAX_QUOTE);
        let mark = |cut| if cut { "..." } else { "" };
        self.line = [mark(start > 0), &line[start..end], mark(end < line.len())].concat();
    }

    pub(super) fn quote(&mut self, topic: Topic, subject: &str) {
        self.facts.set_quote(topic, subject, &self.line);
    }

    /// Notes a clue, with the line that is being read.
    pub(super) fn clue(&mut self, clue: Clue, name: Option<&str>) {
        self.quote(Topic::Clue(clue), name.unwrap_or_default());
        self.unquoted_clue(clue, name);
    }

    pub(super) fn unquoted_clue(&mut self, clue: Clue, name: Option<&str>) {
        self.facts.clues.entry(clue).or_default().extend(name.map(str::to_owned));
    }

    /// The facts, unless there is neither one about RDMA nor an error.
    pub(super) fn finish(mut self) -> Option<Facts> {
        self.end_gid_listing(None);
        if self.listed_nothing {
            self.unquoted_clue(Clue::NoDevices, None);
        }
        let mut facts = self.facts;
        if facts.unread_errors.is_empty() && facts.clues.keys().all(|clue| clue.is_survivable()) {
            facts.unread_errors = self.secondary_errors;
        }
        for (name, interface) in &mut facts.interfaces {
            interface.strict_arp = self.strict_arp.contains(name) || self.strict_arp.contains("all");
        }
        let no_gids = facts.clues.get(&Clue::NoGids);
        let mut devices: Vec<Device> = self.devices.into_values().collect();
        for (index, device) in devices.iter_mut().enumerate() {
            // Other programs and plain prose say "Port 1:" and "state: down" too.
            let named = !device.name.is_empty();
            let mut places = (0..).map(|port| (index, port));
            device.ports.retain(|port| {
                let stated_by_rdma_tool = places.next().is_some_and(|place| self.stated_by_rdma_tool.contains(&place));
                let detail = port.phys_state.is_some() || port.link.is_some() || port.active_mtu.is_some();
                let listed = named && port.number.is_some();
                stated_by_rdma_tool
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
        (is_about_rdma(&facts) || !facts.unread_errors.is_empty()).then_some(facts)
    }
}

pub(crate) fn is_about_rdma(facts: &Facts) -> bool {
    let listed = facts.devices.is_some() || facts.adapters.is_some() || facts.memlock.is_some();
    let qos = facts.interfaces.values().any(|interface| interface.pfc.is_some());
    listed || qos || !facts.clues.is_empty() || !facts.counters.is_empty()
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
