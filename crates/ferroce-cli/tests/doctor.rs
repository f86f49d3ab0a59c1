//! `ferroce doctor` as a command: its inputs, outputs and exit statuses.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Command, Output, Stdio};

use serde_json::Value;

const UP: &str = "link mlx5_0/1 state ACTIVE physical_state LINK_UP netdev ens1\n";
const DOWN: &str = "link mlx5_0/1 state DOWN physical_state DISABLED netdev ens1\n";

fn doctor(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ferroce"));
    command
        .arg("doctor")
        .args(arguments)
        .env_clear()
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

fn feed(mut command: Command, input: &str) -> Output {
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    child.wait_with_output().unwrap()
}

fn json(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

#[track_caller]
fn assert_refused(output: &Output, reason: &str) {
    assert_eq!((output.status.code(), output.stdout.as_slice()), (Some(2), &[][..]), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stderr).contains(reason) && !output.stderr.contains(&0x1b), "{output:?}");
}

#[test]
fn the_exit_status_follows_the_verdict() {
    for (paste, status, verdict) in [(UP, 0, "usable"), (DOWN, 1, "broken")] {
        let output = feed(doctor(&["-", "--json"]), paste);
        assert_eq!((output.status.code(), json(&output)["verdict"].as_str()), (Some(status), Some(verdict)));
    }
}

#[test]
fn colour_is_for_terminals() {
    assert!(!feed(doctor(&["-"]), DOWN).stdout.contains(&0x1b));
    let mut forced = doctor(&["-"]);
    forced.env("CLICOLOR_FORCE", "1");
    assert!(feed(forced, DOWN).stdout.contains(&0x1b));
}

#[test]
fn unreadable_input_is_status_2_with_the_reason() {
    let directory = tempfile::tempdir().unwrap();
    let empty = directory.path().to_str().unwrap();
    assert_refused(&feed(doctor(&["-"]), "it does not work"), "ibv_devinfo");
    assert_refused(&feed(doctor(&["/dev/zero"]), ""), "4 MiB");
    assert_refused(&feed(doctor(&["no\x1b]0;such\x07file"]), ""), "No such file");
    assert_refused(&feed(doctor(&[empty]), ""), "--root");
    assert_refused(&feed(doctor(&["--root", empty]), ""), "no copy of sysfs");
}

#[test]
fn a_snapshot_of_a_tree_is_judged_alike_and_replaces_only_a_snapshot() {
    let directory = tempfile::tempdir().unwrap();
    let path = |name: &str| directory.path().join(name).to_str().unwrap().to_owned();
    let port = path("sys/class/infiniband/mlx5_0/ports/1");
    fs::create_dir_all(&port).unwrap();
    fs::write(format!("{port}/state"), "2: INIT\n").unwrap();
    for _ in 0..2 {
        let first = feed(doctor(&["--root", &path(""), "--snapshot", &path("saved")]), "");
        assert_eq!(first.status.code(), Some(1));
        assert_eq!(feed(doctor(&[&path("saved")]), ""), first);
    }
    fs::write(path("paste"), UP).unwrap();
    assert_refused(&feed(doctor(&["--root", &path(""), "--snapshot", &path("paste")]), ""), "not a snapshot");
    assert_eq!(fs::read_to_string(path("paste")).unwrap(), UP);
}

/// Runs both ends on the soft device, after a caller that is no doctor.
fn two_ends(listener_options: &[&str]) -> [Output; 2] {
    let udp_port = ferroce_soft::free_port().unwrap().to_string();
    let common = ["--json", "--device", "soft", "--port", &udp_port];
    let mut listener =
        doctor(&common).args(["--listen=127.0.0.1", "--tcp-port", "0"]).args(listener_options).spawn().unwrap();
    let mut messages = BufReader::new(listener.stderr.take().unwrap()).lines().map(Result::unwrap);
    let line = messages.find(|line| line.contains("waiting on TCP port")).unwrap();
    let tcp_port = line.split(' ').find(|word| word.parse::<u16>().is_ok()).unwrap();

    let mut stranger = TcpStream::connect(format!("127.0.0.1:{tcp_port}")).unwrap();
    stranger.write_all(b"GET / HTTP/1.0\r\n").unwrap();
    stranger.read_to_end(&mut Vec::new()).unwrap();

    let caller = doctor(&common).args(["--peer", "127.0.0.1", "--tcp-port", tcp_port]).output().unwrap();
    if caller.status.code() == Some(2) {
        listener.kill().unwrap();
    }
    [caller, listener.wait_with_output().unwrap()]
}

#[test]
fn two_ends_pass_on_the_soft_device() {
    for output in two_ends(&[]) {
        assert_eq!((output.status.code(), json(&output)["verdict"].as_str()), (Some(0), Some("usable")), "{output:?}");
    }
}

#[test]
fn both_ends_name_the_step_at_which_packets_vanish() {
    for output in two_ends(&["--link", "udp", "--fault", "loss=100%"]) {
        let report = json(&output);
        let fault = report["findings"].as_array().unwrap().iter().find(|finding| finding["level"] == "fault").unwrap();
        assert_eq!((output.status.code(), fault["code"].as_str()), (Some(1), Some("peer_silent")), "{report}");
    }
}

#[test]
fn a_capture_replaces_the_earlier_one() {
    let capture = tempfile::NamedTempFile::new().unwrap();
    let port = ferroce_soft::free_port().unwrap().to_string();
    let run = || {
        let output = doctor(&["--port", &port, "--pcap"]).arg(capture.path()).output().unwrap();
        assert_ne!(output.status.code(), Some(2), "{output:?}");
    };
    run();
    File::options().append(true).open(&capture).unwrap().write_all(b"earlier").unwrap();
    run();
    assert!(!fs::read(&capture).unwrap().windows(7).any(|bytes| bytes == b"earlier"));
}
