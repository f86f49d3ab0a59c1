//! Every command, with streams that take nothing.

use std::io;

use crate::Sandbox;

/// Each command that prints, and its exit status when it cannot.
const COMMANDS: [(&str, i32); 8] = [
    ("completions bash", 1),
    ("devices", 1),
    ("devices --json", 1),
    ("doctor paste.txt", 2),
    ("env", 1),
    ("perf send-lat --device soft --size 8 --iters 1", 1),
    ("perf send-lat --device soft --size 8 --iters 1 --json", 1),
    ("sim --list", 2),
];

#[test]
fn a_full_disk_is_an_error_and_a_reader_that_has_gone_is_none() {
    let sandbox = Sandbox::new();
    sandbox.prints("echo link mlx5_0/1 state ACTIVE >paste.txt");
    for (command, status) in COMMANDS {
        let script = format!(r#""$F" {command}"#);
        sandbox.explains(&format!("{script} >/dev/full"), status, "No space left");

        let (_, unread) = io::pipe().unwrap();
        let output = sandbox.command("sh").args(["-c", &script]).stdout(unread).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{command}: {output:?}");
    }
}

#[test]
fn the_exit_status_does_not_depend_on_standard_error() {
    let sandbox = Sandbox::new();
    for (arguments, status) in [("run -- ./absent", 127), ("run --expect-traffic -- sh -c 'exit 5'", 5)] {
        assert_eq!(sandbox.shell(&format!(r#""$F" {arguments} 2>/dev/full"#)).status.code(), Some(status));
    }
}
