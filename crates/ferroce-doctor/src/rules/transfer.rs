//! The outcome of a real transfer within the host.

use super::{Exam, Subject, fabric, memory, word};
use crate::facts::{ANY_INTERFACE, Link, Step, Trial};
use crate::report::{Check, Code, Level};

const PASSED: &str = "SEND, WRITE and READ to itself delivered the right bytes";

pub(super) fn on_port(exam: &mut Exam<'_>, Subject { device, port, name }: &Subject<'_>) {
    match port.trial.as_ref().and_then(Trial::outcome) {
        None if matches!(port.link, Some(Link::Iwarp | Link::Other)) => {
            exam.unknown(Check::Transfer, name, "doctor tries InfiniBand and RoCE only; try rping")
        }
        None => exam.unknown(Check::Transfer, name, "not tried: that needs the host itself"),
        Some(Ok(())) => exam.ok(Check::Transfer, name, PASSED),
        Some(Err((step, error))) => {
            let finding =
                exam.fault(Code::TransferFailed, name, format!("a transfer to itself failed at {step}: {error}"));
            match step {
                Step::Open => finding.run(format!("IBV_SHOW_WARNINGS=1 ibv_devinfo -d {}", word(&device.name))),
                Step::Register => finding.advise(memory::MEMLOCK_ADVICE).run(memory::RAISE_MEMLOCK),
                _ => finding.advise("The kernel's log may say why.").run("sudo dmesg | tail"),
            };
        }
    }
}

pub(super) fn on_soft_device(exam: &mut Exam<'_>) {
    const SUBJECT: &str = "soft device";
    match exam.facts.soft_trial.as_ref().and_then(Trial::outcome) {
        None => {}
        Some(Ok(())) => {
            // It is closed to other hosts unless asked, so the firewall matters to few of its users.
            fabric::host_firewall(exam, Level::Note, SUBJECT, exam.facts.firewall.get(ANY_INTERFACE).copied());
            exam.ok(Check::Transfer, SUBJECT, PASSED);
        }
        Some(Err((step, error))) => {
            let finding =
                exam.fault(Code::SoftDeviceFailed, SUBJECT, format!("a transfer to itself failed at {step}: {error}"));
            match step {
                Step::Open => finding
                    .advise(
                        "The loopback interface must be up, and one that --net names must exist. If another \
                        program holds UDP 4791, choose another port with --port.",
                    )
                    .run("ip link show lo; ss -ulpn sport = :4791"),
                _ => finding
                    .advise("The firewall must pass UDP 4791 on the loopback interface.")
                    .run("sudo nft list ruleset"),
            };
        }
    }
}
