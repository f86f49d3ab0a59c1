//! What the well-known lines in a paste mean, given the rest of it.

use super::meanings::{
    BEYOND_MEMLOCK, CAUSES, DESPITE_PEER_MEMORY, GPU_MEMORY, Meaning, SILENT_INFINIBAND, SYMPTOMS, WARNINGS,
};
use super::{Exam, access, adapter, fabric, gid, gpu, list, memory};
use crate::facts::{Clue, Link, State, Topic};
use crate::report::{Code, Level};

fn report(exam: &mut Exam<'_>, level: Level, (clue, code, message, advice, command): &Meaning, suffix: &str) {
    let facts = exam.facts;
    let names = list(facts.clues.get(clue).into_iter().flatten().take(8));
    let finding = exam.add(level, *code, "", message.replace("{}", &names) + suffix).cite(facts.lines_with(*clue));
    if level > Level::Note {
        finding.run(command);
        if !advice.is_empty() {
            finding.advise(advice);
        }
    }
}

pub(super) fn causes(exam: &mut Exam<'_>) {
    let facts = exam.facts;
    let devices = facts.devices.as_deref().unwrap_or_default();
    let opened = devices.iter().any(|device| device.opened);
    for meaning in CAUSES {
        let Some(names) = facts.clues.get(&meaning.0) else { continue };
        let needed =
            devices.iter().any(|device| device.provider.as_ref().is_some_and(|provider| names.contains(provider)));
        let (level, suffix) = match meaning.0 {
            // libibverbs tries every provider that is configured, and complains of those that no device needs too.
            Clue::ProviderNotLoaded if opened && !needed => (Level::Note, ", which the devices shown do not need"),
            Clue::ProviderNotLoaded if !exam.has(Clue::NoDevices) && (opened || !needed) => (Level::Warning, ""),
            // perftest ends with "Couldn't get context" after finding its port down, too.
            Clue::OpenFailed if exam.has(Clue::PortNotActive) => continue,
            Clue::NoCm if opened => (Level::Warning, ""),
            Clue::ModuleNotFound | Clue::ModuleMismatch | Clue::ProbeFailed if !devices.is_empty() => {
                (Level::Warning, "")
            }
            _ if opened => (Level::Warning, "; other output shows a device that does open"),
            _ => (Level::Fault, ""),
        };
        report(exam, level, meaning, suffix);
    }
}

/// Reports the lowest failure that no fault explains. `sound` tells whether some port seems to be in order.
pub(super) fn symptoms(exam: &mut Exam<'_>, sound: bool) {
    let facts = exam.facts;
    let mut explained = !sound && exam.fault_since(0);
    for meaning in SYMPTOMS.iter().filter(|meaning| facts.clues.contains_key(&meaning.0)) {
        let opened = facts.devices.iter().flatten().any(|device| device.opened);
        match meaning.0 {
            // These only repeat the fault.
            Clue::NoDevices | Clue::PortNotActive | Clue::NoGids | Clue::RegisterFailed | Clue::QueueNoMemory
                if explained => {}
            _ if is_cited(exam, meaning.0) => {}
            Clue::NoGids if facts.ports().any(|(_, port)| port.gids_complete) => {}
            _ if explained => report(exam, Level::Note, meaning, "; repair the fault above first"),
            Clue::PortNotActive if sound => report(exam, Level::Warning, meaning, ""),
            Clue::NoServer | Clue::Rejected | Clue::NoSuchDevice => report(exam, Level::Warning, meaning, ""),
            // perftest follows "IB device X not found" with its general complaint.
            Clue::NoDevices if opened || exam.has(Clue::NoSuchDevice) => {}
            Clue::NoDevices => {
                no_devices(exam, meaning);
                explained = true;
            }
            _ => {
                report(exam, Level::Fault, narrowed(exam, meaning), "");
                if let Some(finding) = exam.findings.last_mut() {
                    finding.cite(facts.lines_with(meaning.0));
                }
                explained = true;
            }
        }
    }
}

/// Whether a more specific reading of the same line has been reported.
fn is_cited(exam: &Exam<'_>, clue: Clue) -> bool {
    let cited = |line: &String| exam.findings.iter().any(|finding| finding.evidence.contains(line));
    exam.facts.lines_with(clue).any(cited)
}

/// `meaning`, without the causes that the rest of the paste rules out.
fn narrowed<'a>(exam: &Exam<'_>, meaning: &'a Meaning) -> &'a Meaning {
    let facts = exam.facts;
    let gpu = if exam.has(Clue::PeerMemoryLoaded) { &DESPITE_PEER_MEMORY } else { &GPU_MEMORY };
    let out_of_memory = || {
        facts
            .lines_with(Clue::RegisterFailed)
            .any(|line| line.contains("Cannot allocate memory") || line.contains("=12"))
    };
    match meaning.0 {
        Clue::RegisterBadAddress if exam.has(Clue::GpuMemory) => gpu,
        Clue::RegisterFailed if exam.has(Clue::GpuMemory) && !out_of_memory() => gpu,
        Clue::RegisterFailed | Clue::QueueNoMemory if memory::is_ample(facts.memlock.as_ref()) => &BEYOND_MEMLOCK,
        Clue::RetryExceeded if only_infiniband(exam) => &SILENT_INFINIBAND,
        _ => meaning,
    }
}

fn only_infiniband(exam: &Exam<'_>) -> bool {
    let facts = exam.facts;
    let listed = facts.ports().filter(|(_, port)| port.state != Some(State::Down));
    let used = facts.clues.get(&Clue::NcclPort).into_iter().flatten().map(|port| port.ends_with("/IB"));
    let mut kinds = listed.map(|(_, port)| port.link == Some(Link::Infiniband)).chain(used).peekable();
    kinds.peek().is_some() && kinds.all(|infiniband| infiniband)
}

fn no_devices(exam: &mut Exam<'_>, meaning: &Meaning) {
    let facts = exam.facts;
    if facts.devices.is_some() {
        exam.fault(Code::NoDeviceListed, "", "the kernel has a device, but libibverbs lists none")
            .advise("Its provider library is missing, ib_uverbs is not loaded, or a container lacks /dev/infiniband.")
            .run(format!("{} && {}", access::INSTALL_PROVIDERS, access::LOAD_UVERBS));
    } else if let Some(adapter) = facts.adapters.iter().flatten().next() {
        let old = ["ConnectX-2", "ConnectX-3"].iter().any(|model| adapter.model.contains(model));
        exam.fault(Code::NoDeviceListed, "", "there is an adapter, but libibverbs lists no device")
            .advise(
                "Its RDMA driver is not loaded, its provider library is missing, or a container lacks /dev/infiniband.",
            )
            .run(format!(
                "sudo modprobe -a {} ib_uverbs && {}",
                if old { "mlx4_ib" } else { "mlx5_ib" },
                access::INSTALL_PROVIDERS
            ));
    } else {
        let advice = "The adapter, its driver, its node or its provider is missing; `ferroce doctor` on \
            that host tells which. With no adapter, use the soft device: ferroce run -- PROGRAM.";
        report(exam, Level::Fault, &(meaning.0, meaning.1, meaning.2, advice, meaning.4), "");
    }
}

/// Reports the lines that do not bear on whether a port is usable.
pub(super) fn asides(exam: &mut Exam<'_>) {
    let facts = exam.facts;
    let clues = &facts.clues;
    for meaning in WARNINGS.iter().filter(|meaning| clues.contains_key(&meaning.0)) {
        report(exam, Level::Warning, meaning, "");
    }
    for device in clues.get(&Clue::IbstatAborted).into_iter().flatten() {
        exam.note(Code::IbstatAborted, device, "ibstat aborts on this device, which says nothing about the others")
            .advise("It lacks files that ibstat reads, as an Ethernet virtual function can. Name the device to list.")
            .run("ibstat DEVICE");
    }
    if let Some(tools) = clues.get(&Clue::MadFailed) {
        let tools = list(tools.iter().take(8).map(|tool| if tool == "osm" { "opensm" } else { tool }));
        management_tools(exam, if tools.is_empty() { "the management tool" } else { &tools });
    }
    let infiniband = exam.facts.ports().any(|(_, port)| port.link == Some(Link::Infiniband));
    if exam.has(Clue::LinkLocalGid)
        && !infiniband
        && !exam.findings.iter().any(|finding| finding.code == Code::GidIndexWrong)
    {
        exam.warn(Code::GidIndexWrong, "", "the program ran with a link-local GID or none, which often fails on RoCE")
            .cite(facts.lines_with(Clue::LinkLocalGid))
            .advise("Give each end the index of the RoCE v2 entry for its IP address: -g, -x or NCCL_IB_GID_INDEX.")
            .run(gid::SHOW_GIDS);
    }
    if exam.has(Clue::UdpBlocked) {
        if !exam.findings.iter().any(|finding| finding.code == Code::FirewallBlocksUdp) {
            exam.warn(Code::FirewallBlocksUdp, "", "a firewall rule blocks UDP 4791, which RoCE v2 uses")
                .advise(
                    "Remove it if it applies to the peer. It stops Soft-RoCE and the soft device; an adapter's \
                    traffic bypasses its host's firewall, but not a switch's or a cloud's.",
                )
                .run(fabric::FIND_DENIAL);
        }
    } else if exam.has(Clue::Tcp4791) && !exam.has(Clue::Udp4791) {
        exam.warn(Code::FirewallTcpOnly, "", "a firewall rule names TCP 4791, but RoCE v2 is UDP 4791")
            .run(fabric::OPEN_UDP);
    }
    for status in clues.get(&Clue::CompletionError).into_iter().flatten() {
        let line = facts.quote(Topic::Clue(Clue::CompletionError), status);
        // NCCL registers its own buffers, and takes them from the GPU wherever it can.
        let gpu = exam.has(Clue::GpuMemory) || line.is_some_and(|line| line.contains("NCCL WARN"));
        if matches!(status.as_str(), "4" | "11") && gpu {
            gpu::blocked(exam, status).cite(line);
            continue;
        }
        let advice = match status.as_str() {
            "4" | "11" => {
                "With GPU memory, ACS or the IOMMU gives this too. Otherwise look at the program; the soft \
                device explains each failure."
            }
            "1" | "9" => {
                "Compare active_mtu on both hosts. If it is the same, look at the program; the soft device \
                explains each failure."
            }
            _ => "Look at the program; the soft device explains each failure.",
        };
        let cause = match status.as_str() {
            "1" | "9" => "a message did not fit its receive buffer, or the two ends have different path MTUs",
            "4" | "11" => "a buffer at one end is not registered, or lacks the rights",
            "10" => "the peer refused the rkey, the range or the rights",
            _ => "the peer had no receive posted",
        };
        exam.warn(Code::CompletionError, "", format!("a request failed with status {status}: {cause}"))
            .cite(line)
            .advise(advice)
            .run(adapter::USE_SOFT);
    }
    if exam.has(Clue::SambaRdma) {
        exam.warn(
            Code::SmbDirectNeedsKsmbd,
            "",
            "capability=RDMA only makes Samba advertise the \
            interface; it does not make it speak SMB Direct",
        )
        .advise(
            "SMB Direct needs the kernel's server, ksmbd, built with \
                CONFIG_SMB_SERVER_SMBDIRECT, in place of Samba's smbd. It also needs an active port \
                with an IP address, and a Windows client whose adapter has RDMA enabled \
                (Get-NetAdapterRdma) with the same RoCE version.",
        )
        .run("grep SMB_SERVER_SMBDIRECT /boot/config-$(uname -r) && sudo apt install ksmbd-tools");
    }
}

fn management_tools(exam: &mut Exam<'_>, tools: &str) {
    let facts = exam.facts;
    let mut links = facts.ports().map(|(_, port)| port.link).peekable();
    let infiniband = || facts.ports().filter(|(_, port)| port.link == Some(Link::Infiniband));
    if links.peek().is_some() && links.all(|link| matches!(link, Some(Link::Roce | Link::Iwarp))) {
        exam.note(
            Code::IbToolOnEthernet,
            tools,
            "does not apply here: it is for InfiniBand, and these ports are Ethernet",
        )
        .advise("Its error is no fault, and Ethernet needs no subnet manager. Test with rping or ib_send_bw instead.");
    } else if infiniband().next().is_some() && infiniband().all(|(_, port)| port.state == Some(State::Down)) {
        exam.note(Code::MadPortFailed, tools, "needs an InfiniBand port with a link");
    } else {
        exam.warn(Code::MadPortFailed, tools, "could not reach the fabric through a management port")
            .advise(
                "It needs root, ib_umad and an InfiniBand port with a link, chosen with -C and -P. \
                On Ethernet it does not apply.",
            )
            .run("sudo modprobe ib_umad; ibstat");
    }
}
