//! The device options as flags, derived from the soft provider's one table of them.

use clap::{Arg, ArgAction, ArgMatches, Command};
use ferroce_soft::config::Form;
use ferroce_soft::{Config, OPTIONS};

/// The device options that were given on the command line. Use it with `#[command(flatten)]`.
#[derive(Clone, Debug, Default)]
pub(crate) struct DeviceOptions {
    /// Each option's name, with its values in the order given.
    given: Vec<(&'static str, Vec<String>)>,
}

impl DeviceOptions {
    /// The settings in the `FERROCE_*` variables, where each flag replaces its variable.
    pub(crate) fn config(&self) -> anyhow::Result<Config> {
        let mut config = Config::from_env().map_err(plain)?;
        for (name, values) in &self.given {
            config.reset(name).map_err(plain)?;
            values.iter().try_for_each(|value| config.set(name, value)).map_err(plain)?;
        }
        config.transport().map_err(plain)?;
        Ok(config)
    }

    /// Sets an option as its flag would, unless it was given.
    pub(crate) fn set_default(&mut self, name: &'static str, value: String) {
        if !self.is_given(name) {
            self.given.push((name, vec![value]));
        }
    }

    /// Adds a fault to those that were given, unless one of its kind is among them.
    pub(crate) fn add_default_fault(&mut self, fault: &str) -> anyhow::Result<()> {
        let mut config = self.config()?;
        if config.set("fault", fault).is_ok() {
            self.given.push(("fault", vec![config.fault.to_string()]));
        }
        Ok(())
    }

    /// Whether the option called `name` was given, as a flag or in its variable.
    pub(crate) fn is_given(&self, name: &str) -> bool {
        let in_environment = |variable| std::env::var_os(variable).is_some_and(|value| !value.is_empty());
        self.given.iter().any(|(given, _)| *given == name)
            || OPTIONS.iter().any(|option| option.name == name && in_environment(option.variable))
    }
}

/// A provider's error without its errno, which says nothing to someone who mistyped a flag.
pub(crate) fn plain(error: ferroce_provider::Error) -> anyhow::Error {
    anyhow::anyhow!("{}", error.reason())
}

impl clap::Args for DeviceOptions {
    fn augment_args(command: Command) -> Command {
        command.args(OPTIONS.iter().map(|option| {
            let flag = Arg::new(option.variable)
                .long(option.name)
                .value_name(option.value_name)
                .help(format!("{} [env: {}]", option.help, option.variable))
                .help_heading("Device options")
                .allow_negative_numbers(true);
            match option.form {
                Form::Value => flag,
                Form::List => flag.action(ArgAction::Append),
                // The word after a switch is the command, not its value.
                Form::Switch => flag.num_args(0..=1).require_equals(true).default_missing_value("on"),
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for DeviceOptions {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = OPTIONS
            .iter()
            .filter_map(|option| Some((option.name, matches.get_many::<String>(option.variable)?.cloned().collect())));
        Ok(Self { given: given.collect() })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.given.extend(Self::from_arg_matches(matches)?.given);
        Ok(())
    }
}
