//! `ferroce sim`: its flags, streams and exit statuses. `ferroce-lab` tests the scenarios themselves.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

const SCENARIO: &str = r#"version = 1
topology = { kind = "star", hosts = 3 }
workload = { kind = "poisson", load = "50%", sizes = "10KB", stop = "50us" }
"#;

/// The exit status, standard output and standard error.
fn sim(directory: &Path, args: &[&str]) -> (i32, String, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_ferroce")).arg("sim").args(args).current_dir(directory).output();
    let (output, text) = (output.unwrap(), |bytes| String::from_utf8(bytes).unwrap());
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

fn directory() -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("mine.toml"), SCENARIO).unwrap();
    directory
}

#[test]
fn a_file_gives_tables_or_json_and_the_seed_decides_them() {
    let directory = directory();
    let (status, tables, errors) = sim(directory.path(), &["mine.toml"]);
    assert!(status == 0 && errors.lines().all(|line| line.contains("% done after")), "{errors}");
    assert!(
        ["mine: ", "throughput", "pauses", "queue p50", "completion mean"].iter().all(|part| tables.contains(part))
    );

    let run = |seed| {
        let json = sim(directory.path(), &["mine.toml", "--json", "--seed", seed]).1;
        serde_json::from_str::<serde_json::Value>(&json).unwrap()["runs"][0].take()
    };
    assert_eq!(run("7"), run("7"));
    assert_eq!(run("7")["seed"], 7);
    assert_ne!(run("7")["completion_ns"], run("8")["completion_ns"]);
}

#[test]
fn out_writes_the_report_beside_clean_json() {
    let directory = directory();
    let (status, json, errors) = sim(directory.path(), &["mine.toml", "--json", "--out", "a/b", "--capture", "h1-s0"]);
    assert!(status == 0 && errors.contains("a/b/report.html"), "{errors}");
    assert_eq!(json, sim(directory.path(), &["mine.toml", "--json"]).1);
    let out = directory.path().join("a/b");
    assert!(fs::read_to_string(out.join("report.html")).unwrap().contains("run-1.pcap holds the link h1-s0"));
    assert!(out.join("run-1.pcap").exists() && out.join("summary.csv").exists());
}

#[test]
fn a_listed_scenario_can_be_shown_saved_and_run_and_a_deadlock_is_status_1() {
    let directory = directory();
    assert!(sim(directory.path(), &["--list"]).1.lines().any(|line| line.starts_with("deadlock  ")));
    fs::write(directory.path().join("copy"), sim(directory.path(), &["deadlock", "--show"]).1).unwrap();
    let (status, tables, _) = sim(directory.path(), &["copy"]);
    assert!(status == 1 && tables.contains("PFC deadlock"), "{tables}");
}

#[test]
fn bad_input_is_status_2_with_its_cause_and_no_results() {
    let directory = directory();
    fs::write(directory.path().join("bad.toml"), SCENARIO.replace("hosts", "host")).unwrap();
    let cases: [(&[&str], &str); 8] = [
        (&["bad.toml", "--out", "out"], "ferroce: bad.toml:2: topology.host: unknown key"),
        (&["absent.toml"], "ferroce: cannot read absent.toml: No such file"),
        (&["mine.toml", "--set", "link.rat=1"], "ferroce: link.rat: unknown key"),
        (&["mine.toml", "--set", "transport.cc=./mine.toml"], "ferroce: transport.cc: "),
        (&["incats"], "did you mean \"incast\""),
        (&["mine.toml", "--out", "out", "--capture", "h9-s0"], "h0 to h2"),
        (&["mine.toml", "--out", "mine.toml"], "ferroce: cannot write mine.toml"),
        (&["mine.toml", "--capture", "h0-s0"], "--out"),
    ];
    for (args, expected) in cases {
        let (status, results, errors) = sim(directory.path(), args);
        assert!(status == 2 && results.is_empty() && errors.contains(expected), "{args:?}: {errors}");
    }
    assert!(!directory.path().join("out").exists());
}

#[test]
fn a_long_sweep_tells_of_its_progress_long_before_its_first_run_ends() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ferroce"));
    command.args(["sim", "incast", "--set", "duration=50s", "--set", "transport.mtu=2048,4096"]);
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let first = BufReader::new(child.stderr.take().unwrap()).lines().next();
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(matches!(&first, Some(Ok(line)) if line.contains("% done after")), "{first:?}");
}
