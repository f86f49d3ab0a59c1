//! Where a scenario's text comes from.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::error::{printable, suggest};
use crate::format::{Context, File, FormatError, SETTING};
use crate::{Error, builtin, limits};

#[derive(Clone)]
pub(crate) struct Source {
    pub(crate) text: String,
    /// For a scenario that gives itself none.
    pub(crate) name: String,
    /// What errors call it.
    origin: String,
    /// Where its relative paths start.
    directory: PathBuf,
    /// Each is `KEY=VALUE,...`.
    pub(crate) settings: Vec<String>,
}

impl Source {
    pub(crate) fn text(text: &str) -> Self {
        Self::named("scenario", text)
    }

    fn named(name: &str, text: &str) -> Self {
        Self {
            text: text.to_owned(),
            name: name.to_owned(),
            origin: name.to_owned(),
            directory: PathBuf::new(),
            settings: Vec::new(),
        }
    }

    pub(crate) fn builtin(name: &str) -> Result<Self, Error> {
        let Some((name, text)) = builtin::ALL.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) else {
            let advice = suggest(name, "names", &builtin::ALL.iter().map(|(name, _)| *name).collect::<Vec<_>>());
            return Err(Error::UnknownName(format!(
                "no built-in scenario is called \"{}\"; {advice}",
                printable(name)
            )));
        };
        Ok(Self::named(name, text))
    }

    pub(crate) fn load(path: &Path) -> Result<Self, Error> {
        let unreadable = |cause| Error::File { action: "read", path: path.to_owned(), cause };
        let mut bytes = Vec::new();
        let read = fs::File::open(path).and_then(|file| file.take(limits::FILE_BYTES + 1).read_to_end(&mut bytes));
        if read.map_err(unreadable)? as u64 > limits::FILE_BYTES {
            return Err(unreadable(io::Error::new(io::ErrorKind::FileTooLarge, "a scenario has at most 1 MiB")));
        }
        let name = printable(&path.file_stem().unwrap_or_default().to_string_lossy());
        let directory = path.parent().unwrap_or(path).to_owned();
        let source = Self {
            text: ferroce_text::decode(&bytes),
            name,
            origin: path.display().to_string(),
            directory,
            settings: Vec::new(),
        };
        if let Some(index) = source.text.lines().position(|line| line.contains(['\0', char::REPLACEMENT_CHARACTER])) {
            let message = "this is not UTF-8 text; save the file as UTF-8".into();
            return Err(source.locate(FormatError { line: index + 1, message }));
        }
        Ok(source)
    }

    /// A built-in name means the same in every directory, also in one that `--out NAME` has written to.
    pub(crate) fn open(name_or_path: &Path) -> Result<Self, Error> {
        let name = name_or_path.to_string_lossy();
        match Self::builtin(&name) {
            Err(_) if name.contains(['.', '/']) || name_or_path.is_file() => Self::load(name_or_path),
            builtin => builtin,
        }
    }

    pub(crate) fn read(&self, fabric_only: bool) -> Result<File, Error> {
        File::parse(&self.text, &self.settings, Context::new(self.directory.clone(), fabric_only))
            .map_err(|fault| self.locate(fault))
    }

    pub(crate) fn locate(&self, FormatError { line, message }: FormatError) -> Error {
        if line == SETTING {
            Error::Setting(message)
        } else {
            Error::Scenario { file: self.origin.clone(), line, message }
        }
    }
}
