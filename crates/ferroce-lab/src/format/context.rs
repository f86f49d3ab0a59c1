//! What reading a run needs beside the file's text.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::field::Field;
use super::tree::{Result, SETTING, Value};
use crate::import::Files;

#[derive(Default)]
pub(crate) struct Context {
    /// Whether only the fabric is wanted, so that the file need have no workload.
    pub(super) fabric_only: bool,
    /// The scenario's own, where its relative paths start.
    directory: PathBuf,
    pub(super) files: Files,
    /// The own name of every plug-in that any run chooses, by its path.
    pub(super) plugins: BTreeMap<String, String>,
}

impl Context {
    pub(crate) fn new(directory: PathBuf, fabric_only: bool) -> Self {
        Self { fabric_only, directory, ..Self::default() }
    }

    /// The file that a key names. A setting's path starts in the working directory.
    pub(super) fn path(&self, key: &Field) -> Result<PathBuf> {
        match key.value() {
            Some(Value::Text(path)) if key.line() == SETTING => Ok(path.trim().into()),
            Some(Value::Text(path)) if !path.trim().is_empty() => Ok(self.directory.join(path.trim())),
            _ => Err(key.expected("a file's path")),
        }
    }
}
