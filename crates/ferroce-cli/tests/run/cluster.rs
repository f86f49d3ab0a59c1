//! `ferroce cluster`, `ferroce on` and `ferroce fault`. `tests/interop/test_cluster.py` has what needs root or clients.

use std::os::unix::process::ExitStatusExt;

use crate::Sandbox;

/// A sandbox, unless this machine refuses the namespaces that a cluster needs.
fn with_namespaces() -> Option<Sandbox> {
    let sandbox = Sandbox::new();
    let trial = sandbox.shell("unshare -Urnpf --mount-proc mount -t sysfs sysfs /sys");
    if trial.status.success() {
        return Some(sandbox);
    }
    let why = format!("this test needs user namespaces: {}", trial.stderr.trim());
    assert!(std::env::var("CI").as_deref() != Ok("true"), "{why}");
    eprintln!("skipped: {why}");
    None
}

#[test]
fn a_bad_size_is_refused_with_the_limit() {
    for size in ["0", "255", "-1", "four", "99999999999999999999"] {
        let outcome = Sandbox::new().shell(&format!("$F cluster --hosts {size} -- true"));
        assert!(outcome.status.code() == Some(2) && outcome.stderr.contains("from 1 to 254 hosts"), "{outcome:?}");
    }
}

#[test]
fn on_and_fault_need_a_cluster() {
    for command in ["on host1 true", "fault heal", "run -- $F fault partition host1"] {
        Sandbox::new().explains(&format!("$F {command}"), 1, "works only inside a cluster");
    }
}

#[test]
fn mistakes_inside_a_cluster_are_named() {
    let Some(sandbox) = with_namespaces() else { return };
    for (command, code, cause) in [
        ("$F on host2 true", 1, "there is no host \"host2\"; this cluster has host0 to host1"),
        ("$F on host1 no-such-program", 127, "no-such-program: command not found"),
        ("$F fault partition host1,node7", 1, "there is no host \"node7\""),
        ("$F fault partition host1,", 1, "there is no host \"\""),
        ("$F fault partition host1,host0", 1, "has no host on its other side"),
        ("$F cluster --hosts 2 -- true", 1, "this is a cluster already"),
        ("no-such-program", 127, "no-such-program: command not found"),
    ] {
        sandbox.explains(&format!("$F cluster --hosts 2 -- {command}"), code, cause);
    }
    sandbox.explains("$F cluster --hosts 2 --net eth7 -- true", 1, "no such interface");
    sandbox.explains("$F cluster --hosts 2 --expect-traffic -- true", 1, "no traffic crossed the device");
}

#[test]
fn on_has_the_streams_the_status_and_the_signals_of_its_command() {
    let Some(sandbox) = with_namespaces() else { return };
    let inside = |script: &str| {
        std::fs::write(sandbox.path("script"), script).unwrap();
        sandbox.shell("echo input | $F cluster --hosts 3 -- sh script")
    };
    let outcome = inside("ferroce on host2 sh -c 'cat; uname -n >&2; exit 7'");
    assert_eq!((&*outcome.stdout, &*outcome.stderr, outcome.status.code()), ("input\n", "host2\n", Some(7)));

    let outcome = inside(
        "mkfifo ready
         ferroce on host1 sh -c 'trap \"exit 5\" USR1; : >ready; while sleep 0.01; do :; done' &
         cat ready; kill -USR1 $!; wait $!",
    );
    assert_eq!(outcome.status.code(), Some(5), "{outcome:?}");
    let outcome = sandbox.shell("exec $F cluster --hosts 2 -- $F on host1 sh -c 'kill -TERM $$'");
    assert_eq!(outcome.status.signal(), Some(libc::SIGTERM), "{outcome:?}");
}

#[test]
fn on_keeps_words_apart_unless_they_are_written_for_a_shell() {
    let Some(sandbox) = with_namespaces() else { return };
    let on = |words: &str| sandbox.prints(&format!("$F cluster --hosts 2 -- $F on {words}"));
    assert_eq!(on("host1 printf '[%s]' 'a b' '$HOME' --help"), "[a b][$HOME][--help]");
    assert_eq!(on("10.0.0.2 'uname -n | tr h g'"), "gost1\n");
    assert_eq!(on("host1 '\"printf\"' %s- '\"a b\"' c"), "a b-c-");
    sandbox.prints("printf '#!/bin/sh\\necho \"$1\"' >'my (own) program'; chmod +x my*");
    assert_eq!(on("host1 './my (own) program' 'a  b'"), "a  b\n");
}

const STAR: &str = "version = 1\ntopology = { kind = \"star\", hosts = 3 }\n";

#[test]
fn a_wrong_scenario_is_refused_before_anything_runs() {
    let sandbox = Sandbox::new();
    for (text, cause) in [
        (format!("{STAR}link.rate = \"fast\""), "fabric.toml:3: link.rate"),
        (format!("{STAR}sweep.seed = [1, 2]"), "fabric.toml:3: the cases and the sweep make 2 runs"),
        (STAR.replace('3', "255"), "fabric.toml has 255 hosts, and a cluster can have at most 254"),
    ] {
        std::fs::write(sandbox.path("fabric.toml"), text).unwrap();
        sandbox.explains("$F cluster --fabric fabric.toml -- touch ran", 1, cause);
    }
    sandbox.explains("$F cluster --fabric missing.toml -- touch ran", 1, "cannot read missing.toml");
    assert_eq!(sandbox.shell("$F cluster --fabric incast --hosts 2 -- touch ran").status.code(), Some(2));
    assert!(!sandbox.path("ran").exists());
}

#[test]
fn a_scenario_gives_the_hosts_and_their_defaults() {
    let Some(sandbox) = with_namespaces() else { return };
    let transport =
        "link.rate = \"1Gbps\"\ntransport = { cc = \"dcqcn\", dcqcn.g = 0.5, recovery = \"irn\", mtu = 2048 }";
    std::fs::write(sandbox.path("fabric.toml"), format!("{STAR}{transport}")).unwrap();
    let show = "$F on host2 printenv FERROCE_CC FERROCE_RECOVERY FERROCE_LINE_RATE FERROCE_PATHS FERROCE_FAULT";
    let cluster = "$F cluster --quiet --fabric fabric.toml";
    assert_eq!(sandbox.prints(&format!("{cluster} -- {show}")), "dcqcn,g=0.5\nirn\n1Gbps\n64\nrate=1Gbps\n");
    let overridden = format!("FERROCE_LINE_RATE=5Mbps {cluster} --cc timely --fault delay=1ms -- {show}");
    assert_eq!(sandbox.prints(&overridden), "timely\nirn\n5Mbps\n64\ndelay=1ms,rate=1Gbps\n");
    assert!(sandbox.prints(&format!("{cluster} -- $F devices --json")).contains("\"mtu\": 2048"));

    sandbox.explains(
        &format!("{cluster} -- $F fault link-down s0-s1"),
        1,
        "the fabric has no link or switch \"s0-s1\"",
    );
    sandbox.explains("$F cluster --hosts 2 -- $F fault link-down s0", 1, "only a cluster that has a --fabric");
}
