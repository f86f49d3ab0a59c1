//! Diagnoses of sysfs trees, pastes and snapshots.

mod faults;
mod logs;
mod pastes;
mod public_pastes;
mod snapshots;
mod sysfs;

use ferroce_doctor::report::{Code, Finding, Level};
use ferroce_doctor::{Report, diagnose, input};

fn judge(input: impl AsRef<[u8]>) -> Report {
    diagnose(&input::read(input.as_ref()).unwrap())
}

/// Asserts the exit status, and that the faults and warnings are exactly `alarms` and each comes with a command.
#[track_caller]
fn expect(report: &Report, status: u8, alarms: &[Code]) {
    let raised: Vec<&Finding> = report.findings.iter().filter(|finding| finding.level >= Level::Warning).collect();
    assert_eq!(raised.iter().map(|finding| finding.code).collect::<Vec<_>>(), alarms, "\n{report}");
    assert_eq!(report.exit_status(), status, "\n{report}");
    assert!(raised.iter().all(|finding| !finding.commands.is_empty()), "\n{report}");
}

#[track_caller]
fn finding(report: &Report, code: Code) -> &Finding {
    report.findings.iter().find(|finding| finding.code == code).unwrap_or_else(|| panic!("no {code:?} in\n{report}"))
}

#[test]
fn the_manual_explains_every_code() {
    // A link to docs/options.md, so that the packaged crate has it too.
    let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/diagnosis/options.txt")).unwrap();
    for code in Code::ALL {
        let name = serde_json::to_value(code).unwrap();
        assert!(manual.contains(&format!("`{}`", name.as_str().unwrap())), "docs/options.md lacks {name}");
    }
}
