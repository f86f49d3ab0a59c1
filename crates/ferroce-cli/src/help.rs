//! `ferroce completions` and `ferroce manual`: the help, for shells and for `man`.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;

use crate::output;

/// Print a shell's completion script: source <(ferroce completions bash)
#[derive(clap::Args)]
pub(crate) struct Completions {
    /// The shell that will read it
    shell: Shell,
}

/// Write the manual pages: ferroce manual ~/.local/share/man/man1
#[derive(clap::Args)]
pub(crate) struct Manual {
    /// Where ferroce.1 and a page for each command go
    directory: PathBuf,
}

pub(crate) fn completions(args: Completions, mut command: Command) -> Result<ExitCode> {
    // The generator panics if it cannot write, as to a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "ferroce", &mut script);
    output::print(&String::from_utf8(script)?)?;
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn manual(Manual { directory }: Manual, command: Command) -> Result<ExitCode> {
    fs::create_dir_all(&directory)
        .and_then(|()| clap_mangen::generate_to(command, &directory))
        .with_context(|| format!("cannot write the pages into {}", directory.display()))?;
    Ok(ExitCode::SUCCESS)
}
