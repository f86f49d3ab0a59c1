//! The rules, from the adapter up. A layer is judged only where the layers that it rests on are sound.

mod access;
mod adapter;
mod blame;
mod clues;
mod counters;
mod fabric;
mod gid;
mod gpu;
mod layout;
mod meanings;
mod memory;
pub(crate) mod peer;
mod port;
mod qos;
mod transfer;
mod verdict;

use std::borrow::Cow;
use std::ops::Range;

use crate::facts::{Clue, Device, Facts, Port, State};
use crate::report::{Check, Code, Finding, Level, PortSummary, Report, printable};
pub(crate) use counters::COUNTERS;

/// Judges the facts of one host, or of the several that a paste covers.
pub fn diagnose(hosts: &[Facts]) -> Report {
    verdict::combine(hosts, hosts.iter().map(examine).collect())
}

/// One host's facts, and the findings so far.
struct Exam<'a> {
    facts: &'a Facts,
    findings: Vec<Finding>,
}

/// A port with its device, and the name that findings give it.
struct Subject<'a> {
    device: &'a Device,
    port: &'a Port,
    name: String,
}

/// How a port came out.
struct Outcome<'a> {
    subject: Subject<'a>,
    findings: Range<usize>,
    /// Whether it seems to be in use, and no fault touches it.
    sound: bool,
}

fn examine(facts: &Facts) -> Report {
    let mut exam = Exam { facts, findings: Vec::new() };
    adapter::examine(&mut exam);
    let adapters = 0..exam.findings.len();

    clues::causes(&mut exam);
    access::host(&mut exam);
    memory::examine(&mut exam);
    let host_sound = !exam.fault_since(adapters.end);

    let mut outcomes = Vec::new();
    for device in facts.devices.iter().flatten() {
        let start = exam.findings.len();
        access::device(&mut exam, device);
        adapter::guid(&mut exam, device);
        let reachable = host_sound && !exam.fault_since(start);
        outcomes.extend(device.ports.iter().map(|port| examine_port(&mut exam, device, port, reachable)));
    }
    excuse_unused(&mut exam, adapters, &outcomes);

    let start = exam.findings.len();
    clues::symptoms(&mut exam, outcomes.iter().any(|outcome| outcome.sound));
    let failed = exam.fault_since(start);
    clues::asides(&mut exam);
    gpu::examine(&mut exam);
    layout::examine(&mut exam);
    qos::without_port(&mut exam);
    counters::pasted(&mut exam);
    blame::likely_causes(&mut exam);

    let any_sound = !failed && outcomes.iter().any(|outcome| outcome.sound);
    let broken = !any_sound && exam.fault_since(0);
    blame::unread_errors(&mut exam, broken);
    let ports = outcomes.iter().map(|Outcome { subject: Subject { device, port, .. }, sound, .. }| PortSummary {
        host: facts.name.as_deref().map(printable),
        device: printable(&device.name),
        port: port.number,
        link: port.link,
        usable: *sound && !failed && port.state == Some(State::Active),
        gid_index: port.best_gid().map(|(index, _)| index),
    });
    verdict::conclude(exam, ports.collect(), any_sound)
}

fn examine_port<'a>(exam: &mut Exam<'_>, device: &'a Device, port: &'a Port, reachable: bool) -> Outcome<'a> {
    let subject = Subject { device, port, name: device.port_name(port) };
    let start = exam.findings.len();
    for layer in [port::examine, gid::examine, fabric::firewall] {
        if !exam.fault_since(start) {
            layer(exam, &subject);
        }
    }
    if reachable && !exam.fault_since(start) {
        fabric::examine(exam, &subject);
        transfer::on_port(exam, &subject);
    }
    let in_use = port.state == Some(State::Active) || port.gids.values().any(|gid| !gid.is_link_local());
    Outcome { sound: reachable && in_use && !exam.fault_since(start), findings: start..exam.findings.len(), subject }
}

/// Most hosts have a port with no cable or no address. Beside one that is in use, that is no fault.
fn excuse_unused(exam: &mut Exam<'_>, adapters: Range<usize>, outcomes: &[Outcome<'_>]) {
    let any_sound = outcomes.iter().any(|outcome| outcome.sound);
    let linked = |port: &Port| port.state.is_some_and(|state| state != State::Down);
    let any_linked = any_sound || outcomes.iter().any(|outcome| linked(outcome.subject.port));
    for index in adapters.chain(outcomes.iter().flat_map(|outcome| outcome.findings.clone())) {
        let finding = &mut exam.findings[index];
        let unused = match finding.code {
            Code::PortDisabled | Code::NoLink | Code::PortDown => any_linked,
            Code::NoAddress | Code::GidTableEmpty | Code::RoceDisabled => any_sound,
            _ => finding.check == Check::Driver && any_linked,
        };
        if unused && finding.level == Level::Fault {
            finding.level = Level::Note;
            finding.message.push_str("; perhaps unused");
        }
    }
}

impl Exam<'_> {
    /// Adds a finding about `subject`, or about the host if that is empty.
    fn add(&mut self, level: Level, code: Code, subject: &str, message: impl AsRef<str>) -> &mut Finding {
        self.push(Finding::coded(level, code, subject, message.as_ref()))
    }

    fn fault(&mut self, code: Code, subject: &str, message: impl AsRef<str>) -> &mut Finding {
        self.add(Level::Fault, code, subject, message)
    }

    fn warn(&mut self, code: Code, subject: &str, message: impl AsRef<str>) -> &mut Finding {
        self.add(Level::Warning, code, subject, message)
    }

    fn note(&mut self, code: Code, subject: &str, message: impl AsRef<str>) -> &mut Finding {
        self.add(Level::Note, code, subject, message)
    }

    fn ok(&mut self, check: Check, subject: &str, message: impl AsRef<str>) {
        self.push(Finding::new(check, Level::Ok, Code::Ok, subject, message.as_ref()));
    }

    /// Says that a check could not be made, and why. For a paste the reason is always the same.
    fn unknown(&mut self, check: Check, subject: &str, reason: &str) {
        let reason = if self.facts.pasted { "not shown in the paste" } else { reason };
        self.push(Finding::new(check, Level::Unknown, Code::Unknown, subject, reason));
    }

    fn push(&mut self, finding: Finding) -> &mut Finding {
        let index = self.findings.len();
        self.findings.push(finding);
        &mut self.findings[index]
    }

    fn fault_since(&self, start: usize) -> bool {
        self.findings[start..].iter().any(|finding| finding.level == Level::Fault)
    }

    fn has(&self, clue: Clue) -> bool {
        self.facts.clues.contains_key(&clue)
    }

    /// Whether the host is known to have no RDMA device, so that nothing above the driver applies.
    fn has_no_device(&self) -> bool {
        self.facts.devices.as_ref().is_some_and(Vec::is_empty)
    }
}

impl Subject<'_> {
    /// The port's interface as a word of a command.
    fn interface(&self) -> Cow<'_, str> {
        word_or(self.port.interface.as_deref().unwrap_or_default(), "IFACE")
    }
}

const UNREAD: &str = "could not be read";

/// `name` as one word of a shell command, or as one component of a path in it.
/// Names come from other people's files, and commands get copied.
pub(crate) fn word(name: &str) -> Cow<'_, str> {
    word_or(name, "NAME")
}

/// As [`word`]. A name that would lead to another directory or read as an option becomes `placeholder`.
fn word_or<'a>(name: &'a str, placeholder: &'a str) -> Cow<'a, str> {
    let misleads = matches!(name, "" | "." | "..") || name.contains('/') || name.starts_with('-');
    shlex::try_quote(name).ok().filter(|_| !misleads).unwrap_or(placeholder.into())
}

fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
