//! The port follows its network interface. These cases change the one that `FERROCE_TEST_INTERFACE` names, as root.

use std::net::IpAddr;
use std::process::Command;

use anyhow::{Result, ensure};
use ferroce::{Errno, EventKind, Mtu, PortState, Subject};
use ferroce_conformance::cases;
use ferroce_conformance::side::{Side, eventually, exchange, rc_pair_with, refused};

use crate::targets::variable;

cases! {
    an_address_comes_and_goes_with_events,
    the_mtu_leaves_room_for_the_headers,
    the_link_going_down_and_up_is_reported,
}

pub(crate) fn name() -> Option<String> {
    variable("FERROCE_TEST_INTERFACE")
}

/// Runs `ip` with `words`, in which `IFACE` stands for the interface.
fn ip(words: &str) -> Result<()> {
    let line = words.replace("IFACE", &name().expect("these cases are listed only with a name"));
    ensure!(Command::new("ip").args(line.split_whitespace()).status()?.success(), "`ip {line}` failed");
    Ok(())
}

fn an_address_comes_and_goes_with_events(a: &mut Side, b: &mut Side) -> Result<()> {
    let (address, port) = (IpAddr::from([198, 51, 100, 77]), Subject::Port(a.device.port()));
    let has = |side: &Side| side.address(|entry| *entry == address).is_ok();
    ip(&format!("address add {address}/32 dev IFACE"))?;
    a.gets_event(EventKind::GidChange, port)?;
    eventually(|| Ok(has(a) && has(b)))?;
    let (mut qp, mut peer) = rc_pair_with(a, b, |options| options.address(address))?;
    exchange((a, &mut qp), (b, &mut peer), 100)?;
    drop((qp, peer));

    while a.device.wait_event(std::time::Duration::ZERO)?.is_some() {}
    ip(&format!("address delete {address}/32 dev IFACE"))?;
    a.gets_event(EventKind::GidChange, port)?;
    eventually(|| Ok(!has(a)))?;
    refused(a.pd.rc_qp(&a.cq, &a.options().address(address)), Errno::EADDRNOTAVAIL, &address.to_string());
    Ok(())
}

fn the_mtu_leaves_room_for_the_headers(a: &mut Side, _: &mut Side) -> Result<()> {
    for (bytes, mtu) in [(4096, Mtu::Mtu2048), (4200, Mtu::Mtu4096), (1500, Mtu::Mtu1024)] {
        ip(&format!("link set dev IFACE mtu {bytes}"))?;
        eventually(|| Ok(a.device.query_port(a.device.port())?.active_mtu == mtu))?;
    }
    Ok(())
}

fn the_link_going_down_and_up_is_reported(a: &mut Side, _: &mut Side) -> Result<()> {
    let port = a.device.port();
    ip("link set dev IFACE down")?;
    a.gets_event(EventKind::PortError, Subject::Port(port))?;
    assert_eq!(a.device.query_port(port)?.state, PortState::Down);
    refused(a.pd.rc_qp(&a.cq, &a.options()), Errno::ENETDOWN, "DOWN");
    ip("link set dev IFACE up")?;
    a.gets_event(EventKind::PortActive, Subject::Port(port))?;
    assert_eq!(a.device.query_port(port)?.state, PortState::Active);
    Ok(())
}
