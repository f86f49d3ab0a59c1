//! The rules for two hosts: whether their ports agree, and what the first failed step means.

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{Exam, fabric, gid, layout, list, memory, word_or};
use crate::facts::{Facts, Firewall, Link, RoceVersion, Step};
use crate::hardware::ROCE_HEADERS;
use crate::report::{Check, Code, Finding, Level, Report, Verdict, printable};

/// What one host tells the other. It sends facts, not findings, so that no command shown here comes from the peer.
#[derive(Serialize, Deserialize)]
pub(crate) struct Side {
    /// The port under test, or why there is none.
    pub(crate) path: Result<Path, String>,
    /// The facts that bear on that port, unless it is the soft device's.
    pub(crate) facts: Option<Facts>,
}

/// One end of the path under test.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Path {
    pub(crate) name: String,
    pub(crate) link: Link,
    /// On RoCE, its address and the versions for which that has a GID.
    pub(crate) address: Option<IpAddr>,
    pub(crate) versions: BTreeSet<RoceVersion>,
    pub(crate) mtu: u32,
    pub(crate) interface: Option<String>,
    pub(crate) interface_mtu: Option<u32>,
    pub(crate) udp_port: u16,
    /// The adapter's device that takes the soft device's packets on that interface.
    #[serde(default)]
    pub(crate) taken_by: Option<String>,
    /// The host's firewall, if the port's packets pass through it.
    pub(crate) firewall: Option<Firewall>,
}

/// A host's IP route to the other's port.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Route {
    /// The main routing table does not apply: InfiniBand, a link-local peer, or the same host.
    NotRouted,
    Through(String),
    Missing(String),
}

/// A failed step, and the side whose request it was.
pub(crate) struct FailedStep {
    pub(crate) side: usize,
    pub(crate) failure: (Step, String),
}

/// All that two hosts found out. This host comes first in each pair.
pub(crate) struct Meeting {
    pub(crate) names: [String; 2],
    pub(crate) sides: [Side; 2],
    pub(crate) routes: Option<[Route; 2]>,
    pub(crate) transfer: Option<Result<(), FailedStep>>,
}

/// The newest RoCE version that both ends have.
pub(crate) fn common_version([a, b]: [&Path; 2]) -> Option<RoceVersion> {
    a.versions.intersection(&b.versions).max().copied()
}

/// Why two ports cannot talk at all, with advice and a command.
fn mismatch([a, b]: [&Path; 2]) -> Option<(Code, String, &'static str, String)> {
    let ipv4 = |path: &Path| path.address.map(|address| address.is_ipv4());
    if a.link != b.link {
        let advice = "Choose another port with --device, or change the port type of a dual-protocol \
            ConnectX (1 is InfiniBand, 2 Ethernet) and reboot.";
        let command = "sudo mstconfig -d PCI_ADDRESS set LINK_TYPE_P1=TYPE";
        Some((
            Code::LinkLayerMismatch,
            format!("this host has {} and the peer {}", a.link, b.link),
            advice,
            command.to_owned(),
        ))
    } else if a.link == Link::Infiniband {
        None
    } else if common_version([a, b]).is_none() {
        let message = format!("this host has {} and the peer {}", list(&a.versions), list(&b.versions));
        Some((
            Code::RoceVersionMismatch,
            message,
            "Both ends need the same version; v2 takes a ConnectX-3 Pro or later.",
            gid::SHOW_GIDS.to_owned(),
        ))
    } else if ipv4(a) != ipv4(b) {
        let advice = "Give both ports an address of the same IP version, and name that address in --peer.";
        Some((
            Code::NoRoute,
            "one port has an IPv4 address and the other an IPv6 one".to_owned(),
            advice,
            "ip -br address".to_owned(),
        ))
    } else if a.udp_port != b.udp_port {
        let message = format!("this host uses UDP port {} and the peer {}", a.udp_port, b.udp_port);
        Some((
            Code::ConnectFailed,
            message,
            "Both ends must use the same; an adapter always uses 4791.",
            "export FERROCE_PORT=4791".to_owned(),
        ))
    } else {
        None
    }
}

/// Whether trying a transfer can tell anything new.
pub(crate) fn can_connect(paths: [&Path; 2], routes: &[Route; 2]) -> bool {
    mismatch(paths).is_none() && !routes.iter().any(|route| matches!(route, Route::Missing(_)))
}

pub(crate) fn judge(meeting: &Meeting) -> Report {
    let no_facts = Facts::default();
    let mut exam = Exam { facts: &no_facts, findings: Vec::new() };
    let passed = matches!(meeting.transfer, Some(Ok(())));
    let mut ports = Vec::new();
    for (name, side) in meeting.names.iter().zip(&meeting.sides) {
        let start = exam.findings.len();
        if let Some(report) = side.facts.as_ref().map(super::examine) {
            exam.findings.extend(report.findings.into_iter().filter(|finding| finding.level >= Level::Warning));
            ports.extend(
                report.ports.into_iter().map(|port| crate::report::PortSummary { host: Some(name.clone()), ..port }),
            );
        }
        one_side(&mut exam, side, start);
        exam.findings[start..].sort_by_key(|finding| finding.check);
        for finding in &mut exam.findings[start..] {
            finding.host = Some(name.clone());
            // Whatever it would do to other programs, it did not stop this transfer.
            finding.level = if passed { finding.level.min(Level::Warning) } else { finding.level };
        }
    }
    let explained = exam.fault_since(0);
    if let [Ok(a), Ok(b)] = [&meeting.sides[0].path, &meeting.sides[1].path] {
        compare(&mut exam, meeting, [a, b]);
        transfer(&mut exam, meeting, [a, b], explained);
    }

    // A step that failed outweighs unequal MTUs, which the test itself works around.
    let faults = exam.findings.iter().filter(|finding| finding.level == Level::Fault);
    let fault = faults.min_by_key(|finding| finding.code == Code::MtuMismatch);
    let on = |finding: &Finding| finding.host.as_ref().map(|host| format!("on {host}, ")).unwrap_or_default();
    let (verdict, summary) = match fault {
        None => (Verdict::Usable, format!("RDMA works between this host and {}.", meeting.names[1])),
        Some(fault) if passed => (
            Verdict::Broken,
            format!(
                "RDMA between the hosts works only for programs that agree on the smaller MTU: {}",
                fault.sentence()
            ),
        ),
        Some(fault) => {
            (Verdict::Broken, format!("RDMA between the hosts cannot work: {}{}", on(fault), fault.sentence()))
        }
    };
    let next = fault.and_then(|fault| {
        let place = fault.host.as_ref().filter(|host| **host != meeting.names[0]).map(|host| format!("  # on {host}"));
        Some(fault.commands.first()?.clone() + &place.unwrap_or_default())
    });
    let next = next.or_else(|| {
        Some("ferroce perf write-bw --listen  # then, on the other host: ferroce perf write-bw --peer HOST".to_owned())
    });
    Report { verdict, summary: printable(&summary), next, ports, findings: exam.findings }
}

fn one_side(exam: &mut Exam<'_>, side: &Side, start: usize) {
    match &side.path {
        Ok(path) => {
            let address = path.address.map(|address| format!(", {address}")).unwrap_or_default();
            let interface = path.interface.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
            exam.ok(Check::Port, &path.name, format!("{}{address}{interface}, MTU {}", path.link, path.mtu));
            if let Some((owner, interface)) = path.taken_by.as_ref().zip(path.interface.as_ref()) {
                layout::port_taken(exam, Level::Fault, &path.name, interface, owner);
            }
            if side.facts.is_none() && matches!(path.firewall, Some(Firewall::Blocked | Firewall::TcpOnly)) {
                fabric::host_firewall(exam, Level::Fault, &path.name, path.firewall);
            }
        }
        Err(_) if exam.fault_since(start) => {}
        Err(why) => _ = exam.fault(Code::PeerNotReady, "", why).run("ferroce doctor"),
    }
}

fn compare(exam: &mut Exam<'_>, meeting: &Meeting, paths @ [a, b]: [&Path; 2]) {
    if let Some((code, message, advice, command)) = mismatch(paths) {
        exam.fault(code, "", message).advise(advice).run(command);
        return;
    }
    let kind = common_version(paths).map_or(a.link.to_string(), |version| version.to_string());
    if a.mtu == b.mtu {
        exam.ok(Check::Peer, "", format!("both ends have {kind} and MTU {}", a.mtu));
    } else {
        let smaller = usize::from(b.mtu < a.mtu);
        let finding =
            exam.fault(Code::MtuMismatch, "", format!("this host has RDMA MTU {} and the peer {}", a.mtu, b.mtu));
        finding.advise(
            "Unless a program takes the smaller, small messages pass and large ones fail. \
            Give both hosts and the switches between them the same MTU.",
        );
        match paths[smaller].interface.as_deref().zip(paths[1 - smaller].interface_mtu) {
            Some((interface, mtu)) => finding.run(format!(
                "sudo ip link set {} mtu {mtu}  # on {}",
                word_or(interface, "IFACE"),
                meeting.names[smaller]
            )),
            None => finding.run(format!("ib_send_bw -m {}", paths[smaller].mtu)),
        };
    }
    for (side, route) in meeting.routes.iter().flatten().enumerate() {
        let (name, interface) = (&meeting.names[side], paths[side].interface.as_deref().unwrap_or_default());
        let peer = paths[1 - side].address.map_or("PEER".to_owned(), |address| address.to_string());
        let device = word_or(interface, "IFACE");
        let add = format!("sudo ip route add {peer} dev {device}  # on {name}; add `via GATEWAY` across a router");
        match route {
            Route::NotRouted => {}
            Route::Through(_) if interface.is_empty() => {}
            Route::Through(used) if used == interface => {
                exam.ok(Check::Peer, name, "its route to the other leaves through the RDMA port")
            }
            Route::Through(used) => {
                _ = exam
                    .warn(Code::NoRoute, name, format!("its route to {peer} leaves through {used}, not {interface}"))
                    .run(add)
            }
            Route::Missing(error) => {
                _ = exam.fault(Code::NoRoute, name, format!("there is no route to {peer}: {error}")).run(add)
            }
        }
    }
}

/// `explained` tells whether one of the hosts has a fault of its own, which then takes the blame.
fn transfer(exam: &mut Exam<'_>, meeting: &Meeting, paths: [&Path; 2], explained: bool) {
    let mtu = paths[0].mtu.min(paths[1].mtu);
    let Some(outcome) = &meeting.transfer else { return };
    let Err(FailedStep { side, failure: (step, error) }) = outcome else {
        return exam.ok(
            Check::Peer,
            "",
            format!("SENDs of 16 and {mtu} bytes, WRITE and READ delivered the right bytes, both ways"),
        );
    };
    let passed =
        [Step::Connect, Step::SmallSend, Step::MtuSend, Step::Write].into_iter().filter(|earlier| earlier < step);
    let passed = list(passed);
    if !passed.is_empty() {
        exam.ok(Check::Peer, "", format!("passed: {passed}"));
    }
    let target = paths[1 - side].address.map_or("PEER".to_owned(), |address| address.to_string());
    let roce = paths[0].link == Link::Roce;
    let (code, advice, command) = match step {
        Step::Open | Step::Register => {
            (Code::RegistrationFailed, memory::MEMLOCK_ADVICE.to_owned(), memory::RAISE_MEMLOCK.to_owned())
        }
        Step::Connect => (
            Code::ConnectFailed,
            "On RoCE, the peer's address must answer on the port's own interface.".to_owned(),
            format!("ping -c 3 {target}"),
        ),
        Step::SmallSend if roce && common_version(paths) == Some(RoceVersion::V2) => {
            let port = paths[0].udp_port;
            let advice = format!(
                "TCP passes between the hosts, but UDP {port} between the two ports does not, in one \
                    direction or both. Open it in both hosts' firewalls and in any switch or cloud \
                    rules. Opening TCP {port} does nothing."
            );
            (Code::PeerSilent, advice, fabric::OPEN_UDP.replace("4791", &port.to_string()))
        }
        Step::SmallSend => {
            let advice = "The ports must be on one network: the same subnet and partition on \
                InfiniBand, the same VLAN on RoCE v1.";
            (
                Code::PeerSilent,
                advice.to_owned(),
                if roce { format!("ping -c 3 {target}") } else { "sudo ibnetdiscover".to_owned() },
            )
        }
        Step::MtuSend if roce => {
            let advice = format!(
                "Something between the hosts drops full packets. Every switch and tunnel on the path \
                    must carry {} bytes, or both hosts need a lower MTU.",
                mtu + ROCE_HEADERS
            );
            (Code::LargePacketsLost, advice, format!("ping -c 3 -M do -s {} {target}", mtu + 16))
        }
        Step::MtuSend => (
            Code::LargePacketsLost,
            "A switch or the partition has a smaller MTU than the ports.".to_owned(),
            format!("ib_send_bw -m {}", mtu / 2),
        ),
        Step::Write | Step::Read => {
            let advice = "Single packets pass, so suspect loss in bursts, an MTU that is a few bytes \
                short, or an IOMMU fault in the kernel's log.";
            (Code::PeerTransferFailed, advice.to_owned(), "sudo dmesg | tail".to_owned())
        }
    };
    let by = if *step <= Step::Connect { "on" } else { "from" };
    let finding =
        exam.fault(code, "", format!("the first step to fail is {step} {by} {}: {error}", meeting.names[*side]));
    if explained {
        finding.level = Level::Note;
    } else {
        finding.advise(advice).run(command);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(link: Link, versions: &[RoceVersion]) -> Path {
        Path {
            name: "mlx5_0/1".into(),
            link,
            address: (link == Link::Roce).then_some([198, 51, 100, 1].into()),
            versions: versions.iter().copied().collect(),
            mtu: 4096,
            interface: Some("ens1".into()),
            interface_mtu: Some(4200),
            udp_port: 4791,
            taken_by: None,
            firewall: None,
        }
    }

    fn roce() -> Path {
        path(Link::Roce, &[RoceVersion::V1, RoceVersion::V2])
    }

    fn faults(paths: [Path; 2], route: Route, failed: Option<Step>) -> Vec<Code> {
        let routes = [Route::Through("ens1".into()), route];
        let outcome = failed.map_or(Ok(()), |step| Err(FailedStep { side: 0, failure: (step, "lost".into()) }));
        let transfer = can_connect([&paths[0], &paths[1]], &routes).then_some(outcome);
        let sides = paths.map(|path| Side { path: Ok(path), facts: None });
        let report = judge(&Meeting { names: ["a".into(), "b".into()], sides, routes: Some(routes), transfer });
        let faults: Vec<Code> =
            report.findings.iter().filter(|found| found.level == Level::Fault).map(|found| found.code).collect();
        assert_eq!(report.exit_status(), u8::from(!faults.is_empty()));
        faults
    }

    #[test]
    fn ends_that_differ_are_named_before_any_transfer() {
        let against = |a, b| faults([a, b], Route::NotRouted, None);
        assert_eq!(against(roce(), path(Link::Roce, &[RoceVersion::V1])), []);
        assert_eq!(against(path(Link::Infiniband, &[]), path(Link::Infiniband, &[])), []);
        assert_eq!(against(roce(), path(Link::Infiniband, &[])), [Code::LinkLayerMismatch]);
        assert_eq!(
            against(path(Link::Roce, &[RoceVersion::V2]), path(Link::Roce, &[RoceVersion::V1])),
            [Code::RoceVersionMismatch]
        );
        assert_eq!(against(roce(), Path { mtu: 1024, ..roce() }), [Code::MtuMismatch]);
        assert_eq!(faults([roce(), roce()], Route::Missing("unreachable".into()), None), [Code::NoRoute]);
    }

    #[test]
    fn hosts_that_tried_no_transfer_are_not_said_to_work() {
        let nameless = Path { interface: None, ..roce() };
        assert_eq!(faults([roce(), nameless], Route::Missing("unreachable".into()), None), [Code::NoRoute]);
    }

    #[test]
    fn the_first_failed_step_is_the_fault_unless_a_host_explains_it() {
        let failing = |step| faults([roce(), roce()], Route::NotRouted, Some(step));
        assert_eq!(failing(Step::Connect), [Code::ConnectFailed]);
        assert_eq!(failing(Step::SmallSend), [Code::PeerSilent]);
        assert_eq!(failing(Step::MtuSend), [Code::LargePacketsLost]);
        assert_eq!(failing(Step::Read), [Code::PeerTransferFailed]);
        let shadowed = Path { taken_by: Some("mlx5_0".into()), ..roce() };
        assert_eq!(faults([roce(), shadowed], Route::NotRouted, Some(Step::SmallSend)), [Code::UdpPortTaken]);
        let walled = Path { firewall: Some(Firewall::TcpOnly), ..roce() };
        assert_eq!(faults([roce(), walled], Route::NotRouted, Some(Step::SmallSend)), [Code::FirewallTcpOnly]);
    }
}
