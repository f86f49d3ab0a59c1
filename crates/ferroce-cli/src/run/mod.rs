//! `ferroce run`: gives an unmodified program the soft device.

pub(crate) mod cache;
pub(crate) mod environment;
mod expectations;
mod journals;
mod process;
mod program;
mod prune;
mod report;
mod stub;
mod symbols;

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use ferroce_soft::findings::{self, journal};

use crate::options::DeviceOptions;
use crate::output;
use report::Report;

/// Run an unmodified RDMA program on the software device
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Write all findings, and the counts of every process, device and queue pair, to this file, as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,

    #[command(flatten)]
    expectations: expectations::Expectations,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,

    #[command(flatten)]
    options: environment::Options,
}

impl Args {
    pub(crate) fn device_options(&mut self) -> &mut DeviceOptions {
        &mut self.options.device
    }

    pub(crate) fn is_quiet(&self) -> bool {
        self.options.quiet
    }
}

/// What a command runs in that must end when it does.
pub(crate) struct Enclosure {
    /// Goes with it, whatever becomes of us.
    pub directory: PathBuf,
    /// Ends the processes that the command has left. Returns what the report is to say of the fabric, if there is one.
    pub end: Box<dyn FnOnce() -> Option<serde_json::Value>>,
}

pub(crate) fn main(args: Args) -> Result<ExitCode> {
    launch(args, None)
}

pub(crate) fn launch(args: Args, enclosure: Option<Enclosure>) -> Result<ExitCode> {
    let (name, arguments) = args.command.split_first().context("no command is given")?;
    let config = environment::begin_run(&args.options)?;
    args.expectations.check(&config)?;
    let mut command = Command::new(name);
    let mut variables = environment::variables(&args.options, &config)?;
    if program::refuses_libraries(name) {
        variables.retain(|(variable, _)| !variable.starts_with("LD_"));
    }
    command.args(arguments).envs(variables);
    if let Some(obstacle) = program::obstacle(name) {
        output::tell(obstacle);
    }
    if args.report.is_none()
        && args.expectations.is_empty()
        && !config.strict
        && config.pcap.is_none()
        && enclosure.is_none()
    {
        return Ok(replace(command));
    }

    let cannot_write = |path: &Path| format!("cannot write the report {}", path.display());
    if let Some(path) = &args.report {
        // Fail now, not after an hour of tests.
        check_writable(path).with_context(|| cannot_write(path))?;
    }
    let place = enclosure.as_ref().map_or_else(std::env::temp_dir, |enclosure| enclosure.directory.clone());
    let counts = journals::Journals::create_in(&place)?;
    command.env(journal::DIRECTORY_VARIABLE, counts.path());
    let status = match process::supervise(command) {
        Ok(status) => status,
        Err(error) => return Ok(not_started(name, &error)),
    };
    let fabric = enclosure.and_then(|enclosure| (enclosure.end)());

    config.pcap.as_deref().inspect(|path| ferroce_soft::capture::finish(path));

    let words = args.command.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    let concluded = Report::gather(counts.path(), words, config.seed, status).and_then(|mut report| {
        report.fabric = fabric;
        // Our own too, such as the seed that we drew.
        report.add_findings(findings::take(|_| true));
        let checked = args.expectations.enforce(&mut report);
        if let Some(path) = &args.report {
            let text = serde_json::to_string_pretty(&report)? + "\n";
            write_private(path, &text).with_context(|| cannot_write(path))?;
        }
        checked
    });
    report::pass_on(counts.path());
    drop(counts);
    match concluded {
        Err(error) if status.success() => return Err(error),
        Err(error) => output::tell(format_args!("{error:#}")),
        Ok(()) => {}
    }
    Ok(process::end_like(status))
}

/// Becomes the command, or else says why not.
pub(crate) fn replace(command: Command) -> ExitCode {
    let name = command.get_program().to_owned();
    not_started(&name, &process::replace(command))
}

fn not_started(name: &OsStr, error: &io::Error) -> ExitCode {
    let (why, status) = program::failure(name, error);
    output::tell(why);
    ExitCode::from(status)
}

/// For the user alone, since findings quote keys and addresses.
const REPORT_MODE: u32 = 0o600;

fn write_private(path: &Path, text: &str) -> io::Result<()> {
    let mut file = File::options().write(true).create(true).truncate(true).mode(REPORT_MODE).open(path)?;
    // An earlier report too, but not what a link such as /dev/stdout leads to. Some file systems have no modes.
    if path.symlink_metadata()?.is_file() {
        _ = file.set_permissions(fs::Permissions::from_mode(REPORT_MODE));
    }
    file.write_all(text.as_bytes())
}

/// Keeps an earlier file as it is, and leaves no empty one, which a reader of JSON would fail on.
fn check_writable(path: &Path) -> io::Result<()> {
    match File::create_new(path) {
        Ok(_) => fs::remove_file(path),
        Err(_) => File::options().append(true).create(true).mode(REPORT_MODE).open(path).map(drop),
    }
}
