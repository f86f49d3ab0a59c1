//! Standard output and error, without `println!`'s panic when they cannot be written.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};

/// Prints `text` byte for byte.
pub(crate) fn print(text: &str) -> Result<()> {
    write(io::stdout(), text)
}

/// Prints `text`, with its colours on a terminal only.
pub(crate) fn show(text: &str) -> Result<()> {
    write(anstream::stdout(), text)
}

/// A reader that has gone, as `head` does, is no error.
fn write(mut stdout: impl Write, text: &str) -> Result<()> {
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// Puts a line of ours on standard error. A failure there must not change the exit status.
pub(crate) fn tell(message: impl Display) {
    let _ = anstream::stderr().write_all(format!("ferroce: {message}\n").as_bytes());
}
