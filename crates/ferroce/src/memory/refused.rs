//! The error of a call that has taken memory by value.

use std::{fmt, io};

use crate::{Error, Local};

/// A call that took something by value, failed, and gives it back. `?` keeps only the error.
pub struct Refused<T = Local> {
    /// Why the call failed.
    pub error: Error,
    /// What it was given, unchanged.
    pub value: T,
}

impl<T> fmt::Display for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

/// It leaves out the value, which may be gigabytes.
impl<T> fmt::Debug for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refused").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<T> std::error::Error for Refused<T> {}

impl<T> From<Refused<T>> for Error {
    #[cold]
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}

impl<T> From<Refused<T>> for io::Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error.into()
    }
}
