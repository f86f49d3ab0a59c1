//! `ferroce env`: prints the variables that `ferroce run` sets.

use std::process::ExitCode;

use anyhow::Context;

use crate::output;
use crate::run::environment;

/// Print the variables that give every later command the software device: eval "$(ferroce env)"
#[derive(clap::Args)]
pub(crate) struct Args {
    /// What will read the variables
    #[arg(long, value_enum, default_value_t = Format::Sh)]
    format: Format,

    #[command(flatten)]
    options: environment::Options,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// Commands for sh, bash and zsh
    Sh,
    /// Commands for fish
    Fish,
    /// Unquoted NAME=value lines, as for $GITHUB_ENV
    Plain,
}

pub(crate) fn main(args: Args) -> anyhow::Result<ExitCode> {
    let mut text = String::new();
    for (name, value) in environment::variables(&args.options, &environment::begin_run(&args.options)?)? {
        let value = value.to_str().filter(|value| !value.contains('\n'));
        let value = value.with_context(|| format!("{name} is not one line of UTF-8; use `ferroce run` instead"))?;
        text += &match args.format {
            Format::Sh => format!("export {name}='{}'\n", value.replace('\'', r"'\''")),
            Format::Fish => format!("set -gx {name} '{}';\n", value.replace('\\', r"\\").replace('\'', r"\'")),
            Format::Plain => format!("{name}={value}\n"),
        };
    }
    output::print(&text)?;
    Ok(ExitCode::SUCCESS)
}
