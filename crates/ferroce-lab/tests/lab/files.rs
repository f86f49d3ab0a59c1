//! What `--out` writes.

use std::fs;
use std::path::Path;
use std::time::Duration;

use ferroce_lab::{Report, Scenario};
use pcap_file::pcap::PcapReader;

use crate::{assert_near, rows};

const SCENARIO: &str = r#"version = 1
topology = { kind = "star", hosts = 3 }
link.rate = "10Gbps"
workload = { kind = "incast", size = "100KiB" }
"#;

fn written(text: &str, link: Option<&str>, directory: &Path) -> Report {
    let report = Scenario::parse(&format!("{SCENARIO}{text}")).unwrap().with_capture(link).unwrap().run().unwrap();
    report.write_to(directory).unwrap();
    report
}

/// Each frame's time and length.
fn frames(path: &Path) -> Vec<(Duration, usize)> {
    let (mut reader, mut frames) = (PcapReader::new(fs::File::open(path).unwrap()).unwrap(), Vec::new());
    while let Some(frame) = reader.next_packet() {
        frames.push(frame.map(|frame| (frame.timestamp(), frame.data().len())).unwrap());
    }
    frames
}

#[test]
fn the_csv_files_agree_with_each_other_and_with_the_json() {
    let out = tempfile::tempdir().unwrap();
    let report = written("", None, out.path());
    let json: serde_json::Value = serde_json::from_str(&report.to_json()).unwrap();
    let column = |file: &str, name: &str| -> Vec<f64> {
        rows(&out.path().join(file)).iter().map(|row| row[name].parse().unwrap()).collect()
    };
    assert_eq!(json["version"], 1);
    assert_eq!(json["runs"][0]["throughput_bps"], column("summary.csv", "throughput_bps")[0]);
    assert_eq!(json["runs"][0]["completion_ns"]["max"], column("summary.csv", "completion_max_ns")[0]);
    assert_eq!(column("flows.csv", "delivered_bytes"), [102_400.0; 2]);
    assert_eq!(column("ports.csv", "packets"), [100.0, 100.0, 100.0, 100.0, 200.0, 200.0]);
    let deepest = |file| column(file, "queue_max_bytes").into_iter().fold(0.0, f64::max);
    assert_eq!([deepest("ports.csv"), deepest("series.csv")], [deepest("summary.csv"); 2]);
    assert_near(deepest("summary.csv"), 100.0 * 1086.0, 0.02);

    let (times, rates) = (column("series.csv", "time_ns"), column("series.csv", "throughput_bps"));
    let spans = times.iter().zip([0.0].iter().chain(&times)).map(|(end, start)| end - start);
    assert_near(spans.zip(&rates).map(|(span, rate)| span * rate / 8e9).sum(), 204_800.0, 1e-6);
    assert_near(column("rates.csv", "throughput_bps").iter().sum(), rates.iter().sum(), 1e-6);
}

#[test]
fn a_capture_holds_both_directions_of_the_chosen_link() {
    let out = tempfile::tempdir().unwrap();
    let capture = |text, link| {
        written(text, link, out.path());
        frames(&out.path().join("run-1.pcap"))
    };
    let receiver = capture("", None);
    assert_eq!((receiver.len(), receiver.iter().filter(|frame| frame.1 > 1024).count()), (400, 200));
    assert!(receiver.is_sorted_by_key(|frame| frame.0));
    assert_eq!(capture("capture.link = \"s0-h1\"", None).len(), 200);
    assert_eq!(capture("capture.link = \"s0-h1\"", Some("h2-s0")), receiver);
    let late = receiver.iter().filter(|frame| frame.0 >= Duration::from_micros(50)).take(7);
    assert_eq!(capture("capture = { start = \"50us\", packets = 7 }", None), Vec::from_iter(late.copied()));
}

#[test]
fn names_stay_text_and_the_page_needs_nothing_else() {
    let out = tempfile::tempdir().unwrap();
    let text = r#"name = "</title><script>alert(1)</script>"
        description = "<img src=x onerror=alert(2)> & more"
        case = [{ name = "=SUM(1,2)" }, { name = "</svg><b>\"a\", b" }]
        sweep.seed = [1, 2] # </pre><b>"#;
    written(text, None, out.path());
    let page = fs::read_to_string(out.path().join("report.html")).unwrap();
    for markup in ["<script", "<img", "<b>", "<link", "href", "url("] {
        assert!(!page.contains(markup), "{markup}");
    }
    assert!(page.contains("<h1>&lt;/title&gt;&lt;script&gt;alert(1)") && page.contains("&gt; &amp; more"));
    assert_eq!(page.matches("<svg").count(), 6 + 4 + 4 * 3);
    assert!(page.matches("<polyline").count() > page.matches("<svg").count() && !page.contains("NaN"));
    let cases: Vec<_> = rows(&out.path().join("summary.csv")).iter().map(|row| row["case"].clone()).collect();
    assert_eq!(cases[1..3], ["'=SUM(1,2)", "</svg><b>\"a\", b"]);
}

#[test]
fn a_report_replaces_an_earlier_one_and_no_other_file() {
    let out = tempfile::tempdir().unwrap();
    fs::write(out.path().join("notes.txt"), "mine").unwrap();
    written("sweep.seed = [1, 2]", None, out.path());
    let report = written("", None, out.path());
    assert!(out.path().join("notes.txt").exists() && !out.path().join("run-2.pcap").exists());
    let page = fs::read_to_string(out.path().join("report.html")).unwrap();
    assert_eq!(fs::read_dir(out.path().join("figures")).unwrap().count(), page.matches("<svg").count());

    for name in ["flows.csv", "report.html"] {
        let other = tempfile::tempdir().unwrap();
        fs::write(other.path().join(name), "mine").unwrap();
        assert!(report.write_to(&other).unwrap_err().to_string().contains("not part of an earlier report"));
        assert_eq!(fs::read_to_string(other.path().join(name)).unwrap(), "mine");
    }
}

#[test]
fn a_file_without_rows_still_has_its_headings() {
    let out = tempfile::tempdir().unwrap();
    written(
        "case = { name = \"idle\", workload = { kind = \"poisson\", load = 1e-9, sizes = 1, stop = \"1us\" } }",
        None,
        out.path(),
    );
    assert_eq!(
        fs::read_to_string(out.path().join("rates.csv")).unwrap(),
        "run,time_ns,flow,throughput_bps,window_bytes,rate_bps\n"
    );
}

/// The SVG file of the first figure with this title.
fn figure(directory: &Path, title: &str) -> Option<String> {
    let page = fs::read_to_string(directory.join("report.html")).unwrap();
    let (before, _) = page.split_once(&format!("</span> {title}</figcaption>"))?;
    Some(fs::read_to_string(directory.join(format!("figures/figure-{}.svg", before.rsplit_once('>')?.1))).unwrap())
}

#[test]
fn names_get_bars_of_the_mean_over_seeds_and_quantities_get_lines() {
    let out = tempfile::tempdir().unwrap();
    let report = written(
        "sweep = { transport.recovery = ['go-back-n', 'irn'], seed = [1, 2, 3] }\nlink.loss = '1%'\ntransport.go-back-n.timeout = '50us'",
        None,
        out.path(),
    );
    let bars = figure(out.path(), "Throughput").unwrap();
    let means = report.runs.chunks(3).map(|seeds| seeds.iter().map(|run| run.throughput_bps).sum::<f64>() / 3e9);
    for text in means
        .map(|mean| ((mean * 100.0).round() / 100.0).to_string())
        .chain(["irn".into(), "transport.recovery".into()])
    {
        assert!(bars.lines().any(|line| line == text), "{text}: {bars}");
    }
    assert!(!bars.contains("<circle") && figure(out.path(), "Slowdown by flow size, p99").is_none());
    written("sweep.workload.size = ['1KB', '2KB']", None, out.path());
    assert_eq!(figure(out.path(), "Throughput").unwrap().matches("<circle").count(), 2);
}

#[test]
fn slowdown_has_a_point_for_each_class_of_sizes() {
    let out = tempfile::tempdir().unwrap();
    let case = |sizes| {
        format!("case = {{ name = 'x', workload = {{ kind = 'poisson', load = 0.5, stop = '1ms', sizes = {sizes} }} }}")
    };
    for (sizes, classes) in [("[[100, 0], [9000, 1]]", 20), ("[[100, 0.5], [9000, 0.5], [9000, 1]]", 2)] {
        written(&case(sizes), None, out.path());
        assert_eq!(figure(out.path(), "Slowdown by flow size, p99").unwrap().matches("<circle").count(), classes);
    }
}

#[test]
fn traces_show_what_the_controller_set_and_what_each_path_carried() {
    struct Fixed;
    impl ferroce_transport::Controller for Fixed {
        fn window(&self) -> u64 {
            200_000
        }
        fn rate(&self) -> f64 {
            8e9
        }
    }
    let text =
        "version = 1\nduration = '400us'\nworkload = { kind = 'incast', senders = 1 }\nswitch.routing = 'adaptive'
        topology = { kind = 'leaf-spine', leaves = 2, spines = 2, hosts_per_leaf = 1 }\nswitch.reroute = 0
        transport.recovery = 'irn'\nevent = { at = '100us', link = 's0-s2', up = false }";
    let (out, scenario) = (tempfile::tempdir().unwrap(), Scenario::parse(text).unwrap());
    scenario.with_controller("fixed", |_: &ferroce_transport::Connection| Fixed).run().unwrap().write_to(&out).unwrap();
    let rates = rows(&out.path().join("rates.csv"));
    assert!(
        rates.len() > 50
            && rates.iter().all(|row| row["window_bytes"] == "200000" && row["rate_bps"] == "8000000000.0")
    );
    let load = |link: &str, times: std::ops::Range<u64>| {
        let rows = rows(&out.path().join("paths.csv")).into_iter().filter(|row| row["link"] == link);
        let rows = rows.filter(|row| times.contains(&(row["time_ns"].parse::<u64>().unwrap() / 1000)));
        let loads: Vec<f64> = rows.map(|row| row["link_bps"].parse().unwrap()).collect();
        loads.iter().sum::<f64>() / loads.len() as f64
    };
    assert_near(load("s0 to s2", 0..101), 4e9, 0.3);
    assert_eq!(load("s0 to s2", 110..400), 0.0);
    assert_near(load("s0 to s3", 150..400), 8e9, 0.05);
    for title in
        ["Window of the flow", "Rate limit of the flow", "Load on each path", "Load on the links between switches"]
    {
        assert!(figure(out.path(), title).is_some(), "{title}");
    }
}
