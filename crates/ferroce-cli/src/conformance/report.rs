//! The report. The names of the fields here are those of `--json`. Its heading has no address, GUID or host name.

use std::fmt;

use anyhow::Result;
use ferroce::{Device, DeviceKind};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use serde::Serialize;

/// How much of a failure's account the text shows. A failed comparison of two buffers prints both.
const MAX_LINES: usize = 12;
const MAX_LINE_CHARS: usize = 400;

#[derive(Serialize)]
#[serde(tag = "result", content = "reason", rename_all = "lowercase")]
pub(super) enum Verdict {
    Passed,
    Skipped(String),
    Failed(String),
}

#[derive(Serialize)]
pub(super) struct Report {
    ferroce: &'static str,
    kernel: String,
    architecture: &'static str,
    /// The name of the library's file, which has its version.
    libibverbs: Option<String>,
    /// In bytes, or none if it is unlimited.
    memlock: Option<u64>,
    device: Tested,
    passed: usize,
    skipped: usize,
    failed: usize,
    cases: Vec<Entry>,
}

#[derive(Serialize)]
struct Tested {
    name: String,
    kind: &'static str,
    vendor_id: u32,
    vendor_part_id: u32,
    firmware: String,
    port: u8,
    link_layer: &'static str,
    mtu: u32,
}

#[derive(Serialize)]
struct Entry {
    name: String,
    #[serde(flatten)]
    verdict: Verdict,
}

fn loaded_libibverbs() -> Option<String> {
    let mappings = std::fs::read_to_string("/proc/self/maps").ok()?;
    mappings.split(['/', '\n']).find(|part| part.starts_with("libibverbs.so")).map(str::to_owned)
}

impl Report {
    pub(super) fn new(device: &Device) -> Result<Self> {
        let (attr, port) = (device.attr(), device.query_port(device.port())?);
        let is_soft = device.kind() == DeviceKind::Soft;
        Ok(Self {
            ferroce: env!("CARGO_PKG_VERSION"),
            kernel: nix::sys::utsname::uname()?.release().to_string_lossy().into_owned(),
            architecture: std::env::consts::ARCH,
            libibverbs: loaded_libibverbs().filter(|_| !is_soft),
            memlock: Some(getrlimit(Resource::RLIMIT_MEMLOCK)?.0).filter(|&limit| limit != RLIM_INFINITY),
            device: Tested {
                name: attr.name.clone(),
                kind: if is_soft { "soft" } else { "hardware" },
                vendor_id: attr.vendor_id,
                vendor_part_id: attr.vendor_part_id,
                firmware: attr.firmware.clone(),
                port: device.port(),
                link_layer: port.link_layer.name(),
                mtu: port.active_mtu.bytes(),
            },
            passed: 0,
            skipped: 0,
            failed: 0,
            cases: Vec::new(),
        })
    }

    pub(super) fn device_name(&self) -> &str {
        &self.device.name
    }

    pub(super) fn len(&self) -> usize {
        self.cases.len()
    }

    pub(super) fn has_failures(&self) -> bool {
        self.failed > 0
    }

    pub(super) fn add(&mut self, name: String, verdict: Verdict) {
        match verdict {
            Verdict::Passed => self.passed += 1,
            Verdict::Skipped(_) => self.skipped += 1,
            Verdict::Failed(_) => self.failed += 1,
        }
        self.cases.push(Entry { name, verdict });
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Tested { name, kind, vendor_id, vendor_part_id, firmware, port, link_layer, mtu } = &self.device;
        let memlock = self.memlock.map_or("unlimited".into(), |bytes| format!("{} KiB", bytes / 1024));
        let library = self.libibverbs.as_ref().map(|file| format!(", {file}")).unwrap_or_default();
        writeln!(f, "ferroce {} conformance", self.ferroce)?;
        writeln!(f, "device: {name} ({kind}), vendor {vendor_id:#x}, part {vendor_part_id}, firmware {firmware}")?;
        writeln!(f, "port:   {port}, {link_layer}, MTU {mtu}")?;
        writeln!(f, "host:   Linux {} on {}{library}, memlock {memlock}", self.kernel, self.architecture)?;
        writeln!(f, "result: {} passed, {} skipped, {} failed", self.passed, self.skipped, self.failed)?;
        for Entry { name, verdict } in &self.cases {
            let Verdict::Failed(account) = verdict else { continue };
            writeln!(f, "\nFAILED {name}")?;
            for line in account.lines().skip(account.lines().count().saturating_sub(MAX_LINES)) {
                let shown = line.char_indices().nth(MAX_LINE_CHARS).map_or(line, |(end, _)| &line[..end]);
                writeln!(f, "    {shown}{}", if shown.len() < line.len() { "..." } else { "" })?;
            }
        }
        if self.skipped > 0 {
            writeln!(f)?;
        }
        self.cases.iter().try_for_each(|Entry { name, verdict }| match verdict {
            Verdict::Skipped(gap) => writeln!(f, "skipped {name}: {gap}"),
            _ => Ok(()),
        })
    }
}
