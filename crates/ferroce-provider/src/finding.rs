//! What a device has to say about a program, beyond the codes that it returns.

use std::fmt;

/// How much a [`Finding`] matters, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Severity {
    /// Nothing is wrong, but the user needs to know.
    Note,
    /// Something is probably wrong, and the program gets no code for it.
    Warning,
    /// A call or a request has failed, and the program gets the code that hardware gives.
    Error,
    /// The program breaks a rule that it was asked to keep. This fails the run.
    Violation,
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Note => "note",
            Self::Warning => "warning",
            Self::Error => "error",
            Self::Violation => "violation",
        })
    }
}

/// One thing that a device has noticed. It displays as its message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// How much it matters.
    pub severity: Severity,
    /// A name for programs to match on, in lower case with dashes, such as `failed-request`.
    pub kind: &'static str,
    /// One sentence with the actual values and the fix. Its wording may change in any release.
    pub message: String,
    /// How often it happened, with the repeats that were folded into it.
    pub count: u64,
}

impl Finding {
    /// A finding that has happened once.
    pub fn new(severity: Severity, kind: &'static str, message: impl Into<String>) -> Self {
        Self { severity, kind, message: message.into(), count: 1 }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
