//! The files of htsim and of HPCC's simulator.

use std::fs;
use std::time::Duration;

use ferroce_lab::{Fabric, Scenario};
use tempfile::TempDir;

use crate::{assert_near, links, rows};

const TIERS: &str = "# Two pods
Nodes 4
Tiers 3
Podsize 2

Tier 0
Downlink_speed_Gbps 25
Radix_Down 1
Radix_Up 2
Downlink_Latency_ns 500
Switch_Latency_ns 200

Tier 1
Downlink_speed_Gbps 50
Radix_Down 2
Radix_Up 2
Downlink_Latency_ns 600

Tier 2
Downlink_speed_Gbps 100
Radix_Down 4
Downlink_Latency_ns 700
Bundle 2
";
/// The switches are nodes 0 and 3, so the hosts 1, 2 and 4 are h0, h1 and h2.
const NODES: &str = "5 2 5
0 3
0 1 10Gbps 0.001ms 0
2 0 10Gbps 1000ns 0
4 3 10Gbps 1us 0
4 0 10Gbps 1us 0
0 3 40Gbps 2us 0.25
0 3 1Gbps 2us 0

The format: nodes, switches, links
";
const STAR: &str = "topology = { kind = 'star', hosts = 4 }\n";
const TOPOLOGY: &str = "topology = { kind = 'file', path = 'data' }\n";
const TRAFFIC: &str = "workload = { kind = 'file', path = 'data' }\n";

/// A scenario, which starts in its second line, beside a file `data` and a file `nodes`.
fn saved(scenario: &str, data: impl AsRef<[u8]>) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("data"), data).unwrap();
    fs::write(directory.path().join("nodes"), NODES.replace("0.25", "0")).unwrap();
    fs::write(directory.path().join("s.toml"), format!("version = 1\n{scenario}")).unwrap();
    directory
}

fn fabric(scenario: &str, data: impl AsRef<[u8]>) -> Fabric {
    Fabric::open(saved(scenario, data).path().join("s.toml")).unwrap()
}

/// Each flow's ends and size, and its start and end in nanoseconds.
fn flows(scenario: &str, data: &str) -> Vec<(String, u64, u64)> {
    let directory = saved(scenario, data);
    Scenario::load(directory.path().join("s.toml")).unwrap().run().unwrap().write_to(&directory).unwrap();
    let flows = rows(&directory.path().join("flows.csv")).into_iter().map(|row| {
        let [start, took] = ["start_ns", "completion_ns"].map(|column| row[column].parse::<u64>().unwrap());
        (format!("{}>{} {}", row["from"], row["to"], row["size_bytes"]), start, start + took)
    });
    flows.collect()
}

#[track_caller]
fn refused(scenario: &str, data: &str, line: usize, cause: &str) {
    let message = Scenario::load(saved(scenario, data).path().join("s.toml")).unwrap_err().to_string();
    let placed = message.contains("s.toml:2: ") && message.contains(&format!("data:{line}: "));
    assert!(placed && message.contains(cause), "{message}");
}

#[test]
fn htsim_tiers_are_wired_as_there() {
    let fabric = fabric(TOPOLOGY, TIERS);
    let expected = "h0-s0 h1-s1 h2-s2 h3-s3 s0-s4 s0-s5 s1-s4 s1-s5 s2-s6 s2-s7 s3-s6 s3-s7 \
                    s4-s8 s4-s8 s5-s9 s5-s9 s6-s8 s6-s8 s7-s9 s7-s9";
    assert_eq!(links(&fabric), expected);
    let mut kinds: Vec<_> =
        fabric.topology.links().map(|(.., link)| (link.rate / 1_000_000_000, link.delay.as_nanos())).collect();
    kinds.dedup();
    assert_eq!(kinds, [(25, 600), (50, 700), (100, 700)]);
}

#[test]
fn hpcc_nodes_become_hosts_and_switches_and_the_scenario_can_change_their_links() {
    let plain = fabric(TOPOLOGY, NODES);
    assert_eq!(links(&plain), "h0-s0 h1-s0 h2-s1 h2-s0 s0-s1");
    let specs = |fabric: &Fabric| {
        Vec::from_iter(
            fabric.topology.links().map(|(.., link)| (link.rate / 1_000_000_000, link.delay.as_micros(), link.loss)),
        )
    };
    assert_eq!(specs(&plain), [[(10, 1, 0.0); 4].as_slice(), &[(40, 2, 0.25)]].concat());
    let changed = fabric(&format!("{TOPOLOGY}link.delay = '5us'\ntrunk.loss = 0"), NODES);
    assert_eq!(specs(&changed), [[(10, 5, 0.0); 4].as_slice(), &[(40, 5, 0.0)]].concat());
}

#[test]
fn line_ends_tabs_comments_and_encodings_change_nothing() {
    for text in [TIERS, NODES] {
        let read = |bytes: &[u8]| Vec::from_iter(fabric(TOPOLOGY, bytes).topology.links());
        let windows = format!(
            "\u{feff}\r\n{}",
            text.to_uppercase().replace("GBPS", "Gbps").replace(' ', " \t").replace('\n', " # a note\r\n")
        );
        assert_eq!(read(windows.as_bytes()), read(text.as_bytes()));
        assert_eq!(read(text.replace('\n', "\r").as_bytes()), read(text.as_bytes()));
        assert_eq!(read(&Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes))), read(text.as_bytes()));
    }
}

#[test]
fn hpcc_flows_name_the_topologys_nodes_and_start_with_the_first() {
    let data = "2\n4 1 3 100 3000 2.000005\n2 4 3 100 1e3 2\n1 2 3 100 5 2\n";
    let found = flows(
        "topology = { kind = 'file', path = 'nodes' }\nworkload = { kind = 'file', path = 'data', start = '1us' }",
        data,
    );
    assert_eq!(
        Vec::from_iter(found.iter().map(|flow| (&*flow.0, flow.1))),
        [("h1>h2 1000", 1000), ("h2>h0 3000", 6000)]
    );
    assert_eq!(flows(&format!("{STAR}{TRAFFIC}"), "1\n3 0 3 100 7 0\n")[0].0, "h3>h0 7");
}

#[test]
fn htsim_flows_start_at_their_picosecond_or_trigger() {
    let data = "Nodes 4\nConnections 7\nTriggers 4
        0->1 id 1 start 0 size 100 send_done_trigger 1 recv_done_trigger 9
        2->3 id 2 start 30000000 size 200 send_done_trigger 2 prio 3
        1->2 id 3 trigger 1 size 300 send_done_trigger 2
        1->0 id 4 trigger 9 size 400
        3->0 id 5 trigger 2 size 500 send_done_trigger 3
        3->1 id 6 trigger 3 size 600 send_done_trigger 3
        3->2 id 7 trigger 3 size 700
        trigger id 1 oneshot\ntrigger id 2 barrier count 2\ntrigger id 3 multishot\ntrigger id 9 oneshot";
    let mut found = flows(&format!("{STAR}{TRAFFIC}"), data);
    found.sort_by_key(|flow| flow.0[6..].to_owned());
    let (starts, ends): (Vec<_>, Vec<_>) = found.iter().map(|flow| (flow.1, flow.2)).unzip();
    assert_eq!(
        [starts[0], starts[1], starts[2], starts[4], starts[5], starts[6]],
        [0, 30_000, ends[0], ends[1], ends[4], ends[5]]
    );
    assert_near(starts[3] as f64, Duration::from_micros(2).as_nanos() as f64, 0.02);
}

#[test]
fn the_messages_of_an_htsim_connection_are_one_flow() {
    let data = "Nodes 2\nConnections 3\n0->1 id 1 msg start 0 size 50\n0->1 id 1 msg 2 start 0 size 50\n0->1 id 2 msg start 0 size 9";
    assert!(flows(&format!("{STAR}{TRAFFIC}"), data).iter().map(|flow| &flow.0).eq(["h0>h1 100", "h0>h1 9"]));
}

#[test]
fn sizes_come_from_a_name_or_from_a_file_in_per_cent_or_fractions() {
    let poisson =
        |sizes| format!("{STAR}workload = {{ kind = 'poisson', load = '10%', stop = '300us', sizes = {sizes} }}");
    let expected = flows(&poisson("[[1, 0], [4000, 0.25], ['10KB', 1]]"), "");
    assert!(expected.len() > 100);
    assert_eq!(flows(&poisson("'data'"), "0 0\n4000 25\n1e+04 100\n"), expected);
    assert_eq!(flows(&poisson("'./data'"), "0   0\n4000 .25\n10000 1.0"), expected);
    let storage =
        "0 0\n4000 22.93\n8000 69.21\n16000 80.61\n32000 90.47\n64000 93.53\n128000 96.77\n256000 97.53\n2000000 100";
    assert_eq!(flows(&poisson("'Storage'"), ""), flows(&poisson("'data'"), storage));
}

#[test]
fn a_wrong_topology_file_is_refused_with_its_line_and_cause() {
    let cases = [
        (TIERS, "Radix_Up 2", "Radix_Upp 2", 9, "did you mean \"radix_up\""),
        (TIERS, "Radix_Down 4", "Radix_Down 2", 21, "2 pods with a bundle of 2 each need 4"),
        (TIERS, "Podsize 2", "Podsize 3", 2, "no multiple of podsize"),
        (TIERS, "Radix_Down 1", "Radix_Down 0", 8, "cannot be 0"),
        (TIERS, "Downlink_Latency_ns 600", "", 13, "downlink_latency_ns is missing"),
        (TIERS, "Tiers 3", "Tiers 2", 3, "\"Tier 0\" to \"Tier 1\""),
        (TIERS, "Nodes 4", "Nodes 1,024", 2, "found \"1,024\""),
        (NODES, "5 2 5", "5 2 9", 1, "announces 9 links, but the file has 7"),
        (NODES, "5 2 5", "5 2 2", 1, "node 4 is a host, and none of the links"),
        (NODES, "0 3\n", "0\n", 3, "the numbers of 2 switches"),
        (NODES, "4 3 10Gbps", "4 5 10Gbps", 5, "from 0 to 4, found 5"),
        (NODES, "4 3 10Gbps", "4 2 10Gbps", 5, "need a switch between them"),
        (NODES, "40Gbps", "40", 7, "such as 100Gbps"),
        (NODES, " 0.25", "", 7, "NODE NODE RATE DELAY LOSS"),
    ];
    for (text, old, new, line, cause) in cases {
        refused(TOPOLOGY, &text.replacen(old, new, 1), line, cause);
    }
}

#[test]
fn a_wrong_traffic_or_size_file_is_refused_with_its_line_and_cause() {
    let cases = [
        ("Connections 2\n0->1 start 0 size 1", 1, "announces 2 connections, but the file has 1"),
        ("Nodes 9\n0->8 start 0 size 1", 2, "has 4 hosts, and none with the number 8"),
        ("1->1 start 0 size 1", 1, "two hosts"),
        ("0->1 start 0 sise 1", 1, "did you mean \"size\""),
        ("0->1 start 0 size", 1, "at the end of the line"),
        ("0->1 size 1", 1, "a start or a trigger"),
        ("0->1 start 1e14 size 1", 1, "limit of virtual time"),
        ("0->1 trigger 4 size 1", 1, "no line defines trigger 4"),
        (
            "0->1 start 0 size 1 send_done_trigger 1\n0->1 trigger 1 size 1\ntrigger id 1 barrier count 2",
            2,
            "never fires",
        ),
        ("0->1 id 1 msg start 0 size 1\n0->1 id 1 msg start 0 size 2", 2, "like line 1's"),
        ("failure switch_type AGG switch_id 0 link_id 0", 1, "[[event]]"),
        ("1\n0 1 3 100 1000", 2, "SOURCE DESTINATION PRIORITY PORT BYTES SECONDS"),
        ("1\n0 1 3 100 0 2", 2, "from 1 to"),
    ];
    cases.into_iter().for_each(|(data, line, cause)| refused(&format!("{TRAFFIC}{STAR}"), data, line, cause));
    refused(
        &format!("{TRAFFIC}topology = {{ kind = 'file', path = 'nodes' }}"),
        "1\n1 3 3 100 5 2",
        2,
        "node 3 is a switch",
    );
    let poisson = format!("workload = {{ kind = 'poisson', load = 1, stop = '1us', sizes = 'data' }}\n{STAR}");
    refused(&poisson, "5 0\n4 100", 2, "cumulative");
    refused(&poisson, "5 0\n6 90", 2, "must be 1 or 100");
    refused(&poisson, "6 1 0.15", 1, "BYTES SHARE");
}
