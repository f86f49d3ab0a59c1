//! What fails a run, and who may read what it leaves.

use std::collections::BTreeSet;

use ferroce_soft::findings::{KINDS, STRICT_KINDS};

use crate::Sandbox;

#[test]
fn too_little_traffic_fails_the_run() {
    let sandbox = Sandbox::new();
    let run = |size| format!(r#""$F" run --expect-traffic={size} -- {WRITES} >/dev/null"#);
    const WRITES: &str = r#""$F" perf write-bw --device soft --size 64K --iters 100"#;
    sandbox.prints(&run("6400K"));
    // Both ends are in the run, and a byte counts once.
    sandbox.explains(&run("12800K"), 1, "bytes crossed the device, and --expect-traffic asks for");
    sandbox.explains(r#""$F" run --expect-traffic=1 -- true"#, 1, "no process opened it");
    sandbox.explains(r#""$F" run --expect-traffic true"#, 1, "no process opened it");
    assert_eq!(sandbox.shell(r#""$F" run --expect-traffic=lots -- true"#).status.code(), Some(2));
}

#[test]
fn a_finding_fails_the_run_if_its_kind_is_named() {
    let sandbox = Sandbox::new();
    let source = r#"
        #define _GNU_SOURCE
        #include <dlfcn.h>
        #define VERB(name) ((void *(*)(void *, void *))dlsym(RTLD_DEFAULT, name))
        int main(void) {
            void **devices = VERB("ibv_get_device_list")(0, 0);
            return VERB("ibv_create_qp")(VERB("ibv_alloc_pd")(VERB("ibv_open_device")(*devices, 0), 0), 0) != 0;
        }"#;
    sandbox.compile("careless", "-ldl", source);
    let run = |options| format!(r#""$F" run --quiet {options} -- ./careless"#);
    sandbox.prints(&run("--fail-on failed-request"));
    for kinds in ["failed-call", "fork,failed-call", "failed-call --fail-on fork"] {
        let script = format!(r#""$F" run --quiet --fail-on {kinds} -- ./careless"#);
        sandbox.explains(&script, 1, "--fail-on failed-call: ibv_create_qp");
    }
    sandbox.explains(r#""$F" run --fail-on failed-call -- sh -c './careless; exit 5'"#, 5, "--fail-on");
    sandbox.explains(&run("--fail-on cq-too-small"), 1, "needs --strict");
    assert_eq!(sandbox.shell(&run("--fail-on failed-cal")).status.code(), Some(2));
}

/// docs/options.md, through a link that puts it into the packaged crate too.
fn options_page() -> String {
    std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/run/options.txt")).unwrap()
}

#[test]
fn every_device_option_is_documented() {
    let text = options_page();
    for option in ferroce_soft::OPTIONS.iter() {
        assert!(text.contains(&format!("\n| `--{}", option.name)), "docs/options.md lacks --{}", option.name);
    }
}

#[test]
fn every_documented_kind_can_be_named() {
    let text = options_page();
    for (heading, kinds) in [("| Kind | Severity |", KINDS), ("| Kind | When |", STRICT_KINDS)] {
        let rows = text.lines().skip_while(|line| !line.starts_with(heading)).take_while(|line| !line.is_empty());
        let documented: BTreeSet<_> = rows.skip(2).filter_map(|row| row.split('`').nth(1)).collect();
        assert_eq!(documented, kinds.iter().copied().collect());
    }
}

#[test]
fn captures_and_reports_are_private() {
    let run = r#""$F" run --report r --pcap p -- true; stat -c %a r p"#;
    let script = format!("umask 0; {run}; chmod 666 r p; {run}");
    assert_eq!(Sandbox::new().prints(&script), "600\n".repeat(4));
}
