//! The variables that give a program the soft device.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::builder::FalseyValueParser;
use ferroce_soft::findings::QUIET_VARIABLE;
use ferroce_soft::{Config, RUN_VARIABLE};
use rand::TryRngCore;
use rand::rngs::OsRng;

use super::cache::Libraries;
use super::prune::RUN_PREFIX;
use crate::options::{DeviceOptions, plain};

const LID_LOCAL_VARIABLE: &str = "FERROCE_LID_LOCAL";

/// AddressSanitizer stops a program in which it is not the first library, which any preload brings about.
/// ThreadSanitizer stops a child that starts a thread if its parent had two, which the device's own brings about.
const SANITIZER_OPTIONS: [(&str, &str); 2] =
    [("ASAN_OPTIONS", "verify_asan_link_order=0"), ("TSAN_OPTIONS", "die_after_fork=0")];

/// The options that `run` and `env` share.
#[derive(clap::Args)]
pub(crate) struct Options {
    /// Take an address that has only a LID to mean this host, for programs written for InfiniBand alone
    #[arg(long, env = LID_LOCAL_VARIABLE, value_parser = FalseyValueParser::new())]
    lid_local: bool,

    /// Print no explanations; violations of --strict are still printed
    #[arg(long, env = QUIET_VARIABLE, value_parser = FalseyValueParser::new())]
    pub(super) quiet: bool,

    #[command(flatten)]
    pub(super) device: DeviceOptions,
}

/// Checks the options, and does what is done once for all processes of a run.
pub(crate) fn begin_run(options: &Options) -> anyhow::Result<Config> {
    let mut config = options.device.config()?;
    // Checks what the options name on this host. The port is left to the program, which may never need it.
    ferroce_soft::describe(&config, &config.names()[0]).map_err(plain)?;
    config.begin_run().map_err(plain)?;
    Ok(config)
}

/// Installs the libraries, and returns what to set on top of this process's environment.
pub(crate) fn variables(options: &Options, config: &Config) -> anyhow::Result<Vec<(&'static str, OsString)>> {
    let libraries = Libraries::install()?;

    // What is preloaded already stays in front, where a sanitizer or an allocator needs to be.
    let mut preload = inherited("LD_PRELOAD", b": ");
    preload.retain(|library| !library.parent().is_some_and(is_ours));
    preload.extend(libraries.preloads());
    let mut search = inherited("LD_LIBRARY_PATH", b":;");
    search.retain(|directory| !is_ours(directory));
    // A run within a run is part of it.
    let run = libraries.directory.join(format!("{RUN_PREFIX}{:016x}", OsRng.try_next_u64()?));
    let run = (!config.is_in_run()).then(|| (RUN_VARIABLE, run.into()));
    search.insert(0, libraries.directory);

    let mut variables = vec![("LD_PRELOAD", join(&preload)), ("LD_LIBRARY_PATH", join(&search))];
    for (variable, option) in SANITIZER_OPTIONS {
        let mut options = inherited(variable, b"");
        if !options.iter().any(|options| options.to_string_lossy().contains(option)) {
            options.insert(0, option.into());
        }
        variables.push((variable, join(&options)));
    }
    let settings = config.to_env().into_iter().filter(|(name, value)| !value.is_empty() || env::var_os(name).is_some());
    variables.extend(settings.map(|(name, value)| (name, value.into())));
    variables.extend(run);
    variables.extend(options.lid_local.then(|| (LID_LOCAL_VARIABLE, "on".into())));
    variables.extend(options.quiet.then(|| (QUIET_VARIABLE, "on".into())));
    Ok(variables)
}

/// Starts this command again without the libraries of a run, which would hide the host's own devices from it.
pub(crate) fn leave_libraries() -> std::io::Result<()> {
    let (mut preload, mut search) = (inherited("LD_PRELOAD", b": "), inherited("LD_LIBRARY_PATH", b":;"));
    if preload.extract_if(.., |library| library.parent().is_some_and(is_ours)).count() == 0 {
        return Ok(());
    }
    search.retain(|directory| !is_ours(directory));
    let mut again = Command::new(env::current_exe()?);
    Err(again
        .args(env::args_os().skip(1))
        .env("LD_PRELOAD", join(&preload))
        .env("LD_LIBRARY_PATH", join(&search))
        .exec())
}

fn is_ours(directory: &Path) -> bool {
    directory.is_absolute() && Libraries::are_in(directory)
}

/// The items of a list in the environment. An empty item means the working directory, so it is kept.
fn inherited(variable: &str, separators: &[u8]) -> Vec<PathBuf> {
    let Some(list) = env::var_os(variable).filter(|list| !list.is_empty()) else { return Vec::new() };
    list.as_bytes().split(|byte| separators.contains(byte)).map(|item| OsStr::from_bytes(item).into()).collect()
}

fn join(items: &[PathBuf]) -> OsString {
    items.iter().map(|item| item.as_os_str()).collect::<Vec<_>>().join(OsStr::new(":"))
}
