//! Gathers the counts and findings that the command's processes leave in their journals.

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::{env, fs, process};

use anyhow::{Context, Result};
use ferroce_soft::findings::journal;
use serde::{Deserialize, Serialize};

type Counters = BTreeMap<String, u64>;

/// A finding, the counts of a QP, or with no device those of a process. With a device and no QP, it notes an opening.
#[derive(Deserialize)]
struct Record {
    pid: u32,
    program: String,
    #[serde(default)]
    host: String,
    /// The same in all records of one thing, and sorts by age.
    key: String,
    device: Option<String>,
    qp: Option<QpIdentity>,
    finding: Option<Finding>,
    #[serde(default)]
    counters: Counters,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Finding {
    #[serde(default)]
    pid: u32,
    pub severity: String,
    pub kind: String,
    pub message: String,
    count: u64,
}

#[derive(Deserialize, Serialize)]
struct QpIdentity {
    qp_num: u32,
    r#type: String,
    destroyed: bool,
}

/// The file that `--report` writes. Fields may be added; any other change needs a new `version`.
#[derive(Serialize)]
pub(super) struct Report {
    version: u32,
    command: Vec<String>,
    exit_code: Option<i32>,
    signal: Option<i32>,
    seed: Option<u64>,
    findings: Vec<Finding>,
    counters: Counters,
    processes: Vec<Process>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fabric: Option<serde_json::Value>,
}

#[derive(Default, Serialize)]
struct Process {
    pid: u32,
    program: String,
    host: String,
    counters: Counters,
    devices: Vec<Device>,
}

#[derive(Serialize)]
struct Device {
    name: String,
    counters: Counters,
    qps: Vec<Qp>,
}

#[derive(Serialize)]
struct Qp {
    #[serde(flatten)]
    identity: QpIdentity,
    counters: Counters,
}

impl Report {
    pub(super) fn gather(
        directory: &Path,
        command: Vec<String>,
        seed: Option<u64>,
        status: ExitStatus,
    ) -> Result<Self> {
        let (mut counters, mut findings, mut processes) = (zeros(), Vec::new(), Vec::new());
        for mut records in
            read_records(directory).context("cannot read the counts that the command left")?.into_values()
        {
            let found = |record: &mut Record| Some(Finding { pid: record.pid, ..record.finding.take()? });
            records.retain(|_, record| found(record).map(|finding| findings.push(finding)).is_none());
            let process = Process::from_records(records.into_values());
            add(&mut counters, &process.counters);
            processes.extend((!process.devices.is_empty()).then_some(process));
        }
        let (exit_code, signal) = (status.code(), status.signal());
        Ok(Self { version: 1, command, exit_code, signal, seed, findings, counters, processes, fabric: None })
    }

    /// Puts findings of this process before those of the command.
    pub(super) fn add_findings(&mut self, findings: Vec<ferroce_provider::Finding>) {
        let convert = |ferroce_provider::Finding { severity, kind, message, count, .. }| Finding {
            pid: process::id(),
            severity: severity.to_string(),
            kind: kind.into(),
            message,
            count,
        };
        self.findings.splice(..0, findings.into_iter().map(convert));
    }

    pub(super) fn has_succeeded(&self) -> bool {
        self.exit_code == Some(0)
    }

    pub(super) fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// The payload bytes that have crossed the device, or why the run does not count as having used it.
    pub(super) fn traffic(&self) -> Result<u64, &'static str> {
        let qps = || self.processes.iter().flat_map(|process| &process.devices).flat_map(|device| &device.qps);
        // A request on RC that never got an answer is how a fall-back to TCP begins. The others expect none.
        let has_worked = |Qp { identity, counters }: &Qp| {
            counters["rcvd_pkts"] > counters["dropped_pkts"] || identity.r#type != "RC" && counters["sent_pkts"] > 0
        };
        if qps().any(has_worked) {
            let sum = |name: &str| qps().filter(|qp| has_worked(qp)).map(|qp| qp.counters[name]).sum::<u64>();
            // A run may hold one end of a connection or both.
            Ok(sum("sent_bytes").max(sum("rcvd_bytes")))
        } else if self.counters["sent_pkts"] > 0 {
            Err("packets were sent, but none was answered")
        } else if self.processes.is_empty() {
            Err("no process opened it")
        } else if qps().next().is_some() {
            Err("queue pairs were created, but none sent or received a packet")
        } else {
            Err("it was opened, but no queue pair was created")
        }
    }
}

/// Gives the journals to a `ferroce run` around this one, whose process tree they belong to as well.
pub(super) fn pass_on(directory: &Path) {
    let Some(outer) = env::var_os(journal::DIRECTORY_VARIABLE).map(PathBuf::from) else { return };
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        // The outer run may be over.
        let _ = fs::copy(entry.path(), outer.join(entry.file_name()));
    }
}

impl Process {
    fn from_records(records: impl Iterator<Item = Record>) -> Self {
        let mut process = Self { counters: zeros(), ..Self::default() };
        let mut devices = BTreeMap::new();
        for Record { pid, program, host, device, qp, counters, .. } in records {
            (process.pid, process.program, process.host) = (pid, program, host);
            let Some(name) = device else {
                add(&mut process.counters, &counters);
                continue;
            };
            let device = devices.entry(name.clone()).or_insert(Device { name, counters: zeros(), qps: Vec::new() });
            add(&mut device.counters, &counters);
            let mut all = zeros();
            add(&mut all, &counters);
            device.qps.extend(qp.map(|identity| Qp { identity, counters: all }));
        }
        Self { devices: devices.into_values().collect(), ..process }
    }
}

fn zeros() -> Counters {
    ferroce_provider::Counters::default().iter().map(|(name, count)| (name.into(), count)).collect()
}

fn add(sum: &mut Counters, more: &Counters) {
    for (name, count) in more {
        *sum.entry(name.clone()).or_default() += count;
    }
}

/// The latest record of each thing in each process, in the order in which they started.
fn read_records(directory: &Path) -> Result<BTreeMap<PathBuf, BTreeMap<String, Record>>> {
    // Counts only grow, and being destroyed comes last.
    let age = |record: &Record| {
        let repeats = record.finding.as_ref().map(|finding| finding.count);
        (record.qp.as_ref().map(|qp| qp.destroyed), record.counters.values().sum::<u64>(), repeats)
    };
    let mut processes = BTreeMap::<_, BTreeMap<String, _>>::new();
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        // A process that outlives the command may rename a file now, and one that was killed may leave half a line.
        let text = fs::read(&path).unwrap_or_default();
        for record in text.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice::<Record>(line).ok()) {
            let known = processes.entry(path.with_extension("")).or_default();
            if known.get(&record.key).is_none_or(|earlier| age(earlier) < age(&record)) {
                known.insert(record.key.clone(), record);
            }
        }
    }
    Ok(processes)
}
