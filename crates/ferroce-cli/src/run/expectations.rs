//! What fails a run whose command has succeeded.

use anyhow::{Result, bail};
use clap::builder::PossibleValuesParser;
use ferroce_provider::{Finding, Severity};
use ferroce_soft::Config;
use ferroce_soft::findings::{KINDS, STRICT_KINDS};
use ferroce_units::format_size;

use super::report::Report;

/// What the user asks of a run, beyond its status.
#[derive(clap::Args)]
pub(super) struct Expectations {
    /// Fail if the command succeeds without any RDMA traffic, or with less payload than SIZE, such as 10MiB
    #[arg(long, value_name = "SIZE", num_args = 0..=1, require_equals = true, value_parser = parse_size)]
    expect_traffic: Option<Option<u64>>,

    /// Fail if there is a finding of this kind, such as failed-request; repeat it, or put commas, for several
    #[arg(long, value_name = "KIND", value_delimiter = ',', hide_possible_values = true)]
    #[arg(value_parser = PossibleValuesParser::new(KINDS.iter().chain(STRICT_KINDS).copied()))]
    fail_on: Vec<String>,
}

fn parse_size(text: &str) -> Result<u64, String> {
    ferroce_units::parse_size(text).map_err(|_| format!("{text:?} is not a size; write one as 512, 64K or 10MiB"))
}

impl Expectations {
    pub(super) fn is_empty(&self) -> bool {
        self.expect_traffic.is_none() && self.fail_on.is_empty()
    }

    /// Refuses an expectation that this run could never fail.
    pub(super) fn check(&self, config: &Config) -> Result<()> {
        for kind in &self.fail_on {
            if STRICT_KINDS.contains(&kind.as_str()) && !config.strict {
                bail!("--fail-on {kind} needs --strict, which looks for it");
            }
            if kind == "no-traffic" && self.expect_traffic.is_none() {
                bail!("--fail-on {kind} needs --expect-traffic, which looks for it");
            }
        }
        Ok(())
    }

    /// Fails a run that has broken a rule, whatever its command makes of it.
    pub(super) fn enforce(&self, report: &mut Report) -> Result<()> {
        // A command that has failed has a better reason.
        let expected = self.expect_traffic.filter(|_| report.has_succeeded());
        if let Some(message) = expected.and_then(|least| lack_of_traffic(report, least.unwrap_or(0))) {
            report.add_findings(vec![Finding::new(Severity::Violation, "no-traffic", message)]);
        }
        // The command may have hidden its standard error, so the first is repeated.
        let findings = report.findings();
        let mut violations = findings.iter().filter(|finding| finding.severity == Severity::Violation.to_string());
        match (violations.next(), violations.count()) {
            (None, _) => {}
            (Some(only), 0) => bail!("the run fails: {}", only.message),
            (Some(first), more) => {
                bail!("the run fails for {} violations, the first of which is: {}", more + 1, first.message)
            }
        }
        match findings.iter().find(|finding| self.fail_on.contains(&finding.kind)) {
            Some(first) => bail!("the run fails for --fail-on {}: {}", first.kind, first.message),
            None => Ok(()),
        }
    }
}

fn lack_of_traffic(report: &Report, least: u64) -> Option<String> {
    match report.traffic() {
        Err(why) => Some(format!("no traffic crossed the device: {why}")),
        Ok(bytes) if bytes < least => {
            Some(format!("only {bytes} bytes crossed the device, and --expect-traffic asks for {}", format_size(least)))
        }
        Ok(_) => None,
    }
}
