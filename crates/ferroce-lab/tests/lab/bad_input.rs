//! A wrong scenario is refused with its line, its key and what would be right.

use ferroce_lab::{Error, Scenario};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

const STAR: &str = "version = 1\nduration = \"10us\"\ntopology = { kind = \"star\", hosts = 4 }\n";
const INCAST: &str = "[[workload]]\nkind = \"incast\"\n";
const EVERY_KEY: &str = include_str!("../version-1.toml");

#[track_caller]
fn refused(text: &str, line: usize, parts: &[&str]) {
    let message = Scenario::parse(text).expect_err(text).to_string();
    assert!(message.starts_with(&format!("scenario:{line}: ")), "{message}");
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
    assert!(!message.contains(char::is_control), "{message:?}");
}

#[test]
fn a_wrong_key_or_value_is_named_with_the_valid_ones() {
    let cases: &[(&str, &[&str])] = &[
        ("link.rat = 1", &["link.rat: unknown key", "did you mean \"rate\"", "rate, delay, loss"]),
        ("Link.rate = 1", &["did you mean \"link\""]),
        ("link.rate = 40", &["link.rate: expected a rate", "\"40Gbps\"", "found 40"]),
        ("link.rate = 40Gbps", &["link.rate = 40Gbps", "need quotes"]),
        ("link.rate = \"5GB/s\"", &["always bits"]),
        ("link.rate = [\"1Gbps\"]", &["found a list"]),
        ("link.delay = \"2Gbps\"", &["link.delay", "ns, us, ms, s"]),
        ("link.loss = 5", &["link.loss", "from 0 to 1"]),
        ("link.loss = nan", &["link.loss"]),
        ("link = 3", &["link: expected a table with the keys rate"]),
        ("trunk.rate = \"1Gbps\"", &["a star has no links between switches"]),
        ("cable.h4-s0.loss = 0", &["h0 to h3 and s0 to s0"]),
        ("cable.h0-h1.loss = 0", &["h0 has no link to h1; it is linked to s0"]),
        ("cable = { h0-s0.loss = 0, s0-h0.loss = 1 }", &["cable.s0-h0", "same link"]),
        ("capture.link = \"eth0\"", &["capture.link", "\"h0-s0\""]),
        ("switch.ecn.kmin = \"1MB\"", &["1MB is above kmax, 200KB"]),
        ("switch.ecn.kmax = \"1KB\"", &["switch.ecn.kmin: 5KB is above kmax, 1KB"]),
        ("switch.pfc = \"off\"", &["true, false or a table"]),
        ("switch.pfc.threshold = 50", &["switch.pfc.threshold", "\"12.5%\""]),
        ("transport.cc = \"dcqnc\"", &["did you mean \"dcqcn\"", "none, dcqcn, timely, hpcc"]),
        ("transport.mtu = 1500", &["256, 512, 1024, 2048 or 4096"]),
        ("transport.timely.tlow = \"1us\"", &["transport.timely.tlow: unknown key", "t_low, t_high"]),
        ("transport.timely = 3", &["transport.timely: expected a table"]),
        ("transport.reps.cache = [1]", &["transport.reps.cache", "found a list"]),
        ("transport.multipath = \"resp\"", &["did you mean \"reps\"", "or a plug-in's path"]),
        ("transport.paths = 0", &["transport.paths", "from 1 to"]),
        ("transport = { cc = \"hpcc\", multipath = \"reps\" }", &["transport.cc", "no telemetry"]),
        ("transport.cc = \"./absent.so\"", &["transport.cc", "absent.so"]),
        ("switch.routing = \"spray\"", &["ecmp, adaptive"]),
        ("switch.reroute = 5", &["switch.reroute: expected a time"]),
        ("event = { link = \"h0-s0\", up = false }", &["event.at: missing"]),
        ("event = { at = \"1s\", link = \"h0-s0\", up = false }", &["event.at: must be less than duration"]),
        ("event = { at = 0, link = \"h0-s0\" }", &["changes nothing"]),
        ("event = { at = 0, up = false }", &["needs a link"]),
        ("event = { at = 0, link = \"h0-h1\", up = false }", &["event.link: h0 has no link to h1"]),
        ("event = { at = 0, switch = \"h0\", up = false }", &["event.switch", "\"s0\" to \"s0\""]),
        ("event = { at = 0, link = \"h0-s0\", up = false, one_way = true }", &["both directions"]),
        ("warmup = \"10us\"", &["warmup: needs a duration that is longer"]),
        ("seed = -1", &["seed: expected a whole number"]),
        ("duration = \"1ms\"", &["duplicate key"]),
        ("name = \"\\u001b[2J\"", &["name: expected", "\\u{1b}"]),
        ("\"\\u001b[2J\" = 1", &["unknown key"]),
        ("sweep.link.rat = [1]", &["link.rat: unknown key"]),
        ("sweep.rate = [1]", &["sweep.rate: unknown key"]),
        ("sweep.link.rate = []", &["sweep.link.rate: expected a list of one value or more"]),
        ("sweep.workload.senders = [3, 4]", &["from 1 to 3", "(in the run workload.senders = 4)"]),
        ("sweep.workload.2.senders = [1]", &["from workload.1 to workload.1"]),
        ("sweep = { seed = [1], \"seed.x\" = [1] }", &["already sets"]),
        ("case = [{ seed = 1 }]", &["case.name: missing"]),
        ("case = [{ name = \"a\" }, { name = \"a\" }]", &["an earlier case has this name"]),
        ("case = [{ name = \"a\", cc = \"hpcc\" }]", &["case.cc: unknown key"]),
    ];
    for (line, parts) in cases {
        refused(&format!("{STAR}{line}\n{INCAST}"), 4, parts);
    }
}

#[test]
fn a_wrong_workload_is_refused() {
    let cases: &[(&str, &[&str])] = &[
        ("knid = \"incast\"", &["did you mean \"kind\""]),
        ("senders = 2", &["workload.kind: missing", "incast, permutation, all-to-all, ring-allreduce, poisson"]),
        ("kind = \"incast\", load = 1", &["workload.load: unknown key"]),
        ("kind = \"incast\", senders = [\"h3\"]", &["h3 is the receiver"]),
        ("kind = \"incast\", senders = [\"h1\", \"h1\"]", &["listed twice"]),
        ("kind = \"incast\", receiver = 1", &["\"h0\" to \"h3\""]),
        ("kind = \"incast\", start = \"1s\"", &["less than duration"]),
        ("kind = \"incast\", stagger = \"5us\"", &["after the end"]),
        ("kind = \"all-to-all\", hosts = [\"h0\"]", &["2 or more"]),
        ("kind = \"ring-allreduce\"", &["workload.size: missing"]),
        ("kind = \"poisson\", load = 70, sizes = 1", &["workload.load", "\"70%\""]),
        ("kind = \"poisson\", load = 1, sizes = [[1, 0.5]]", &["must be 100%"]),
        ("kind = \"poisson\", load = 1, sizes = [[2, 0.5], [1, 1]]", &["cumulative"]),
        ("kind = \"poisson\", load = 1, sizes = [1, 2]", &["cumulative"]),
        ("kind = \"poisson\", load = 1, sizes = \"websearch\"", &["did you mean \"web-search\""]),
        ("kind = \"poisson\", load = 1, sizes = \"1.5XB\"", &["expected a size"]),
        ("kind = \"poisson\", load = 1, sizes = \"absent.txt\"", &["cannot read absent.txt"]),
        ("kind = \"file\"", &["workload.path: missing"]),
        ("kind = \"file\", path = \"/\"", &["not a regular file"]),
        ("kind = \"incast\", operation = \"send\"", &["write, read"]),
    ];
    for (keys, parts) in cases {
        refused(&format!("{STAR}workload = {{ {keys} }}"), 4, parts);
    }
    refused(STAR, 1, &["workload: missing"]);
    refused(&format!("{}{INCAST}", STAR.replace("duration", "#")), 4, &["never end"]);
}

#[test]
fn a_graph_that_cannot_carry_traffic_is_refused() {
    let cases = [
        ("", "expected a list of links"),
        ("'h0-s0'", "two hosts or more"),
        ("'h0-s0', 'h2-s0'", "h1 has no link"),
        ("'h0-s0', 'h1-s1'", "no path leads from h0 to h1"),
        ("'h0-s0', 'h1-s0', 'h1-s1', 'h2-s1'", "no path leads from h0 to h2"),
        ("'h0-h1'", "need a switch between them"),
        ("'s0-s0'", "linked to itself"),
        ("'leaf0-spine0'", "\"h0-s0\""),
    ];
    for (links, cause) in cases {
        refused(
            &format!("version = 1\ntopology = {{ kind = 'graph', links = [{links}] }}"),
            2,
            &["topology.links", cause],
        );
    }
}

#[test]
fn the_version_is_judged_before_the_keys() {
    refused("", 1, &["version: missing", "version = 1"]);
    refused("new_key = 1\nversion = 2", 2, &["reads version 1", "is version 2"]);
    refused("verison = 1", 1, &["did you mean \"version\""]);
}

#[test]
fn no_misspelt_key_is_ignored() {
    let mut tried = 0;
    for (at, _) in EVERY_KEY.match_indices(" = ").chain(EVERY_KEY.match_indices("]\n")) {
        if EVERY_KEY[..at].ends_with(|c: char| c.is_ascii_lowercase()) {
            let text = format!("{}x{}", &EVERY_KEY[..at], &EVERY_KEY[at..]);
            refused(&text, EVERY_KEY[..at].lines().count(), &["x"]);
            tried += 1;
        }
    }
    assert!(tried > 90, "{tried}");
}

#[test]
fn a_scenario_past_a_limit_is_refused_without_running() {
    let file = |topology: &str, rest: &str| format!("version = 1\ntopology = {{ {topology} }}\n{rest}");
    refused(&file("kind = \"star\", hosts = 8193", ""), 2, &["topology.hosts", "2 to 8192"]);
    refused(&file("kind = \"fat-tree\", k = 34", ""), 2, &["topology.k", "2 to 32"]);
    let tree = |rest: &str| file("kind = \"fat-tree\", k = 16", rest);
    refused(&tree("duration = \"61s\""), 3, &["to 60s"]);
    refused(&tree("workload = { kind = \"all-to-all\", size = 1 }"), 3, &["1047552 flows", "limit is 100000"]);
    refused(&tree("workload = { kind = \"permutation\", stop = \"1s\" }"), 3, &["packets", "limit"]);
    refused(&tree("workload = { kind = \"poisson\", load = 1, sizes = 1, stop = \"1ms\" }"), 3, &["flows", "limit"]);
    let crowd = "workload = { kind = \"incast\", senders = 7, connections = 10000, size = 1 }";
    refused(&tree(crowd), 3, &["one host could have 70000 flows"]);
    let deep = "workload = { kind = \"incast\", stop = \"1us\", connections = 2, outstanding = 1000 }";
    refused(&tree(deep), 3, &["2046000 WRITEs", "outstanding"]);
    let values = format!("{:?}", Vec::from_iter(1..=32));
    refused(&tree(&format!("sweep = {{ seed = {values}, workload.size = {values} }}")), 3, &["1024 runs", "1000"]);
    refused(&format!("version = 1\nsweep.seed = {}", "[".repeat(100_000)), 2, &["TOML"]);
    assert!(Scenario::load("/dev/zero").unwrap_err().to_string().contains("at most 1 MiB"));
}

#[test]
fn letter_case_line_ends_and_byte_order_marks_change_nothing() {
    let plain =
        format!("{STAR}name = \"n\"\nlink.rate = \"40Gbps\"\ntransport.cc = \"hpcc\"\n{INCAST}size = \"4KiB\"\n");
    let expected = Scenario::parse(&plain).unwrap().run().unwrap().to_json();
    let loud = ["10us", "40Gbps", "hpcc", "4KiB", "star"]
        .iter()
        .fold(plain, |text, word| text.replace(word, &word.to_uppercase()));
    let windows = format!("\u{feff}{}", loud.replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    let file = tempfile::NamedTempFile::new().unwrap();
    for bytes in [windows.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        std::fs::write(&file, bytes).unwrap();
        assert_eq!(Scenario::load(&file).unwrap().run().unwrap().to_json(), expected);
    }
    refused(&windows.replace("size", "sise"), 9, &["sise"]);
    std::fs::write(&file, b"version = 1\n# 2 \xb5s\n").unwrap();
    let message = Scenario::load(&file).unwrap_err().to_string();
    assert!(message.starts_with(&format!("{}:2: this is not UTF-8", file.path().display())), "{message}");
}

#[test]
fn what_a_web_page_adds_to_a_scenario_is_named() {
    refused(&format!("```toml\n{STAR}```\n"), 1, &["Markdown fence"]);
    refused(&STAR.replace('\n', "\r"), 1, &["carriage return alone"]);
    refused("version =\u{a0}1\n", 1, &["no-break space"]);
    refused("version\u{a0}= 1\n", 1, &["no-break space"]);
    refused("version = 1\n\u{a0}\u{a0}seed = 2\n", 2, &["no-break space"]);
    refused("version = 1\nname = \u{201c}mine\u{201d}\n", 2, &["typographic quotes"]);
}

#[test]
fn every_built_in_scenario_is_valid_and_described() {
    for name in Scenario::builtin_names() {
        assert!(!Scenario::builtin(name).unwrap().description().is_empty(), "{name}");
    }
    assert!(Scenario::builtin("incats").unwrap_err().to_string().contains("did you mean \"incast\""));
}

const VALUES: [&str; 14] = [
    "0",
    "1",
    "-1",
    "1e300",
    "inf",
    "99999999999999999999",
    "\"\"",
    "\"60s\"",
    "\"1TB\"",
    "\"é-é\"",
    "[]",
    "[[]]",
    "{}",
    "true",
];

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(300)
    })]

    #[test]
    fn any_value_anywhere_is_taken_or_refused_with_a_line(at: Index, value in select(&VALUES[..])) {
        let mut lines: Vec<_> = EVERY_KEY.lines().map(String::from).collect();
        let line = at.get_mut(&mut lines);
        *line = format!("{} = {value}", line.split(" = ").next().unwrap());
        if let Err(error) = Scenario::parse(&lines.join("\n")) {
            let located = matches!(error, Error::Scenario { line, .. } if (1..=lines.len()).contains(&line));
            prop_assert!(located, "seed 1: {error}");
        }
    }
}
