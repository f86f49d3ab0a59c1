//! The rules by which a device is chosen.

use ferroce_verbs::OpenError;

use super::info::{is_up, open_error};
use crate::{DeviceInfo, DeviceKind, Errno, Error, Result};

const HINT: &str = "to use the software device instead, set FERROCE_DEVICE=soft";

/// What was asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wish<'a> {
    Auto,
    Soft,
    Hardware,
    Named(&'a str, Option<u8>),
}

impl<'a> Wish<'a> {
    pub(super) fn parse(text: &'a str) -> Result<Self> {
        let text = text.trim();
        Ok(match (&*text.to_ascii_lowercase(), text.rsplit_once(':')) {
            ("" | "auto", _) => Self::Auto,
            ("soft", _) => Self::Soft,
            ("hardware", _) => Self::Hardware,
            (_, None) => Self::Named(text, None),
            (_, Some((name, port))) => match port.parse() {
                Ok(port @ 1..) => Self::Named(name, Some(port)),
                _ => return Err(Error::invalid(format!("{text:?} is not a device and a port from 1, as in mlx5_0:1"))),
            },
        })
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Choice {
    pub(super) kind: DeviceKind,
    pub(super) name: String,
    pub(super) port: u8,
    /// Why, where the wish does not say it all.
    pub(super) because: Option<String>,
}

/// Chooses among the soft device, which goes by `soft_names`, and what `hardware` finds.
pub(super) fn choose(
    wish: Wish<'_>,
    soft_names: &[String],
    hardware: impl FnOnce() -> Result<Vec<DeviceInfo>, OpenError>,
) -> Result<Choice> {
    let soft = |name: &str, because| Ok(Choice { kind: DeviceKind::Soft, name: name.to_owned(), port: 1, because });
    if wish == Wish::Soft {
        let absent = || Error::new(Errno::ENODEV, "this program was built without ferroce's `soft` feature");
        return soft(soft_names.first().ok_or_else(absent)?, None);
    }
    let hardware = match hardware() {
        // What could not be listed may have the very name that was asked for.
        Err(error) if !error.host_has_no_device() => return Err(with_hint(&open_error(error))),
        found => found,
    };
    let Wish::Named(name, port) = wish else {
        return match hardware {
            Ok(devices) => first_working(&devices),
            Err(none) if wish == Wish::Auto && !soft_names.is_empty() => soft(&soft_names[0], Some(none.to_string())),
            Err(error) => Err(with_hint(&open_error(error))),
        };
    };
    // Hardware comes first, so that naming the soft device after a NIC cannot hide that NIC.
    if let Some(device) = hardware.iter().flatten().find(|device| device.name == name) {
        return on_port(device, port, false).map_err(|error| with_hint(&error));
    }
    match (soft_names.iter().any(|known| known == name), port) {
        (true, None | Some(1)) => soft(name, None),
        (true, Some(port)) => Err(no_such_port(name, port, 1)),
        (false, _) => {
            let names = hardware.iter().flatten().map(|device| &device.name).chain(soft_names);
            let names = names.map(String::as_str).collect::<Vec<_>>().join(", ");
            let note = hardware.err().map(|none| format!("; {none}")).unwrap_or_default();
            Err(Error::new(Errno::ENODEV, format!("there is no device {name:?}; the devices are {names}{note}")))
        }
    }
}

fn first_working(devices: &[DeviceInfo]) -> Result<Choice> {
    let mut faults: Vec<Error> = Vec::new();
    for device in devices {
        match on_port(device, None, true) {
            Ok(choice) => {
                return Ok(Choice { because: Some("it has the first hardware port that works".into()), ..choice });
            }
            Err(fault) => faults.push(fault),
        }
    }
    let mut reasons: Vec<_> = faults.iter().map(Error::reason).collect();
    reasons.dedup();
    let errno = faults.first().map_or(Errno::ENODEV, Error::errno);
    Err(with_hint(&Error::new(errno, format!("no RDMA hardware here is usable: {}", reasons.join("; ")))))
}

/// The port asked for, or else the first that works. One without a default GID will do, unless `needs_gid`, since
/// the program may name an address itself.
fn on_port(device: &DeviceInfo, asked: Option<u8>, needs_gid: bool) -> Result<Choice> {
    let name = &device.name;
    device.attr.as_ref().map_err(Error::clone)?;
    let ports = || device.ports.iter().filter(|port| asked.is_none_or(|asked| asked == port.number));
    let up = || ports().filter(|port| is_up(&port.attr));
    if let Some(port) = up().find(|port| port.default_gid().is_some()).or_else(|| up().find(|_| !needs_gid)) {
        return Ok(Choice { kind: device.kind, name: name.clone(), port: port.number, because: None });
    }
    let faults = ports().map(|port| match super::gid::choose(&port.gids, port.attr.link_layer, None, None) {
        Err(why) if is_up(&port.attr) => format!("port {} of {name} {why}", port.number),
        _ => format!("port {} of {name} is {}", port.number, port.attr.state),
    });
    match faults.collect::<Vec<_>>().join("; ") {
        none if none.is_empty() => Err(no_such_port(name, asked.unwrap_or(1), device.ports.len())),
        faults => Err(Error::new(if up().next().is_some() { Errno::EADDRNOTAVAIL } else { Errno::ENETDOWN }, faults)),
    }
}

fn no_such_port(name: &str, port: u8, ports: usize) -> Error {
    Error::invalid(format!("{name} has no port {port}; it has {ports}"))
}

fn with_hint(error: &Error) -> Error {
    if cfg!(feature = "soft") {
        Error::new(error.errno(), format!("{}; {HINT}", error.reason()))
    } else {
        error.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::PortState::{Active, Down, Init};
    use crate::{GidEntry, PortAttr, PortInfo, PortState};

    fn nic(name: &str, ports: &[(PortState, &str)]) -> DeviceInfo {
        let port = |(number, &(state, address)): (u8, &(PortState, &str))| {
            let (mut attr, mut entry) = (PortAttr::default(), GidEntry::default());
            (attr.state, entry.gid) = (state, address.parse::<std::net::IpAddr>().unwrap().into());
            PortInfo { number, attr, gids: vec![entry] }
        };
        let ports = (1..).zip(ports).map(port).collect();
        DeviceInfo { name: name.into(), kind: DeviceKind::Hardware, attr: Ok(Default::default()), ports }
    }

    fn pick(wish: &str, hardware: Result<Vec<DeviceInfo>, OpenError>) -> Result<String, (Errno, String)> {
        Wish::parse(wish)
            .and_then(|wish| choose(wish, &["ferroce0".into(), "mlx5_0".into()], || hardware))
            .map(|choice| format!("{:?} {}:{}", choice.kind, choice.name, choice.port))
            .map_err(|error| (error.errno(), error.reason().to_owned()))
    }

    #[track_caller]
    fn fails(result: Result<String, (Errno, String)>, errno: Errno, phrases: &[&str]) {
        let (found, reason) = result.unwrap_err();
        assert_eq!(found, errno, "{reason}");
        assert!(phrases.iter().all(|phrase| reason.contains(phrase)), "{reason}");
    }

    #[test]
    fn software_is_the_default_only_where_there_is_no_hardware() {
        for none in [OpenError::NoDevice, OpenError::StandIn, OpenError::NoLibrary { reason: "absent".into() }] {
            assert_eq!(pick("", Err(none)).unwrap(), "Soft ferroce0:1");
        }
        fails(pick("", Ok(vec![nic("mlx5_0", &[(Down, "10.0.0.1")])])), Errno::ENETDOWN, &["mlx5_0 is DOWN", HINT]);
        fails(pick("", Ok(vec![nic("mlx5_0", &[(Active, "fe80::1")])])), Errno::EADDRNOTAVAIL, &["IP address", HINT]);
        let locked = DeviceInfo { attr: Err(Error::new(Errno::EACCES, "no permission")), ..nic("mlx5_0", &[]) };
        fails(pick("", Ok(vec![locked.clone()])), Errno::EACCES, &["no permission", HINT]);
        fails(pick("mlx5_0", Ok(vec![locked])), Errno::EACCES, &["no permission", HINT]);
        for wish in ["", "mlx5_0"] {
            fails(pick(wish, Err(OpenError::Failed(Errno::EMFILE.because("too many")))), Errno::EMFILE, &[HINT]);
        }
    }

    #[test]
    fn the_first_working_port_is_chosen() {
        let ports = [(Init, "10.0.0.2"), (Active, "fe80::1"), (Active, "10.0.0.3")];
        let host = || Ok(vec![nic("mlx5_0", &[(Down, "10.0.0.1")]), nic("mlx5_1", &ports)]);
        for wish in ["auto", " Hardware\n", "mlx5_1"] {
            assert_eq!(pick(wish, host()).unwrap(), "Hardware mlx5_1:3");
        }
        assert_eq!(pick("mlx5_1:2", host()).unwrap(), "Hardware mlx5_1:2");
        assert_eq!(pick("soft", host()).unwrap(), "Soft ferroce0:1");
        assert_eq!(pick("ferroce0", host()).unwrap(), "Soft ferroce0:1");
        fails(pick("mlx5_1:1", host()), Errno::ENETDOWN, &["port 1 of mlx5_1 is INIT"]);
        fails(pick("mlx5_1:4", host()), Errno::EINVAL, &["no port 4"]);
        fails(pick("mlx5_1:x", host()), Errno::EINVAL, &["mlx5_0:1"]);
        fails(pick("mlx5_0", host()), Errno::ENETDOWN, &["DOWN"]);
        fails(pick("mlx5_9", host()), Errno::ENODEV, &["mlx5_9", "mlx5_0, mlx5_1, ferroce0"]);
    }

    #[test]
    fn a_build_without_the_soft_device_never_chooses_it() {
        let refusal = |wish| choose(wish, &[], || Err(OpenError::NoDevice)).unwrap_err().to_string();
        assert!(refusal(Wish::Auto).contains("no RDMA device") && refusal(Wish::Soft).contains("`soft` feature"));
    }

    #[test]
    fn insisting_on_hardware_says_what_is_missing() {
        fails(pick("hardware", Err(OpenError::NoDevice)), Errno::ENODEV, &["no RDMA device", HINT]);
        fails(pick("hardware", Err(OpenError::StandIn)), Errno::ENODEV, &["ferroce run"]);
        fails(pick("hardware", Err(OpenError::NoLibrary { reason: "absent".into() })), Errno::ENOSYS, &["libibverbs"]);
        fails(pick("rxe0", Err(OpenError::NoDevice)), Errno::ENODEV, &["ferroce0", "no RDMA device"]);
        assert_eq!(pick("mlx5_0", Err(OpenError::StandIn)).unwrap(), "Soft mlx5_0:1");
    }
}
