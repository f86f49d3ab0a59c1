use std::path::PathBuf;
use std::{fmt, io};

/// Why there is no scenario, no result or no report. The message is complete, and meant for a person.
///
/// ```
/// use ferroce_lab::{Error, Scenario};
///
/// let error = Scenario::parse("version = 1\ndruation = \"1ms\"").unwrap_err();
/// assert!(matches!(error, Error::Scenario { line: 2, .. }));
/// assert!(error.to_string().contains("did you mean \"duration\"?"));
/// ```
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The scenario is wrong, or past a limit.
    #[error("{file}:{line}: {message}")]
    #[non_exhaustive]
    Scenario {
        /// The file's path, or the built-in scenario's name.
        file: String,
        /// Counted from 1.
        line: usize,
        /// The key, what is wrong with it, and what would be valid.
        message: String,
    },
    /// No built-in scenario, or no link, has that name.
    #[error("{0}")]
    UnknownName(String),
    /// What was given beside the file is wrong: a setting, or an algorithm's name.
    #[error("{0}")]
    Setting(String),
    /// A file cannot be read or written.
    #[error("cannot {action} {}: {cause}", path.display())]
    #[non_exhaustive]
    File {
        /// `read` or `write`.
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The simulator refused what the scenario asks for.
    #[error("the simulator refused the scenario: {0}")]
    Simulator(String),
}

impl Error {
    pub(crate) fn writing<E: Into<io::Error>>(path: impl Into<PathBuf>) -> impl FnOnce(E) -> Self {
        |cause| Self::File { action: "write", path: path.into(), cause: cause.into() }
    }
}

/// A `main` that returns this error prints it with `Debug`.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Text from outside, made safe for a terminal and cut to a length that a message can carry.
pub(crate) fn printable(text: &str) -> String {
    const LONGEST: usize = 200;
    let mut shown = String::new();
    for character in text.chars().take(LONGEST) {
        match character {
            '"' | '\'' | '\\' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    if text.chars().nth(LONGEST).is_some() { shown + "..." } else { shown }
}

/// `did you mean "x"? Valid keys: x, y`
pub(crate) fn suggest(wrong: &str, kind: &str, valid: &[&str]) -> String {
    let wrong = printable(wrong).to_lowercase();
    let likeness = |name: &&&str| (strsim::normalized_damerau_levenshtein(&wrong, name) * 100.0) as u32;
    let list = valid.join(", ");
    match valid.iter().max_by_key(likeness).filter(|name| likeness(name) >= 50) {
        Some(name) => format!("did you mean \"{name}\"? Valid {kind}: {list}"),
        None => format!("valid {kind}: {list}"),
    }
}
