//! `ferroce run` and `ferroce env`, with nothing but a shell and a C compiler as clients.

mod cache;
mod cluster;
mod conformance;
mod device;
mod launch;
mod output;
mod released;
mod verdict;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

const FERROCE: &str = env!("CARGO_BIN_EXE_ferroce");

/// A directory to work in, which is also the home directory of what runs there.
struct Sandbox(tempfile::TempDir);

#[derive(Debug)]
struct Outcome {
    status: ExitStatus,
    stdout: String,
    stderr: String,
}

impl Sandbox {
    fn new() -> Self {
        use std::os::unix::fs::PermissionsExt;
        let directory = tempfile::tempdir().unwrap();
        // Root would not keep its cache where other users cannot enter.
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o711)).unwrap();
        Self(directory)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    /// A command with a clean environment, in which `$F` is the binary and the device has a free port.
    fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).current_dir(self.path(""));
        command.env("HOME", self.path("")).env("F", FERROCE);
        command.env("FERROCE_PORT", ferroce_soft::free_port().unwrap().to_string());
        command
    }

    fn shell(&self, script: &str) -> Outcome {
        let output = self.command("sh").args(["-c", script]).output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Outcome { status: output.status, stdout, stderr }
    }

    /// What a script prints, which must succeed and say nothing on standard error.
    #[track_caller]
    fn prints(&self, script: &str) -> String {
        let outcome = self.shell(script);
        assert!(outcome.status.success() && outcome.stderr.is_empty(), "{script}: {outcome:?}");
        outcome.stdout
    }

    /// Requires a script to end with `code`, and with a line of ours that contains `cause`.
    #[track_caller]
    fn explains(&self, script: &str, code: i32, cause: &str) -> Outcome {
        let outcome = self.shell(script);
        let ours = outcome.stderr.lines().all(|line| line.starts_with("ferroce: "));
        assert!(outcome.status.code() == Some(code) && ours && outcome.stderr.contains(cause), "{script}: {outcome:?}");
        outcome
    }

    fn compile(&self, name: &str, flags: &str, source: &str) {
        fs::write(self.path("source.c"), source).unwrap();
        let outcome = self.shell(&format!("cc -o {name} source.c {flags}"));
        assert!(outcome.status.success(), "{outcome:?}");
    }
}
