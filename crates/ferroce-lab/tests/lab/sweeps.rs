//! Cases, sweeps and seeds.

use std::sync::Mutex;

use ferroce_lab::Scenario;
use ferroce_transport::{Connection, Controller};

use crate::{assert_near, report, runs};

const RANDOM: &str = r#"version = 1
topology = { kind = "fat-tree", k = 4 }
link = { rate = "1Gbps", loss = "1%" }
transport = { cc = "dcqcn", recovery = "irn" }
workload = { kind = "poisson", load = "30%", sizes = "10KB", stop = "1ms" }
"#;

#[test]
fn every_case_runs_at_every_point_in_the_files_order() {
    let runs: [_; 8] = runs(
        r#"topology = { kind = "star", hosts = 4 }
        workload = { kind = "incast", size = 1 }
        case = [{ name = "one" }, { name = "two", workload.connections = 2 }]
        [sweep]
        workload.senders = [3, 1]
        "link.delay" = ["1ms", "2ms"]"#,
    );
    assert_eq!(runs.each_ref().map(|run| run.flows), [3, 3, 1, 1, 6, 6, 2, 2]);
    assert_eq!(runs.each_ref().map(|run| run.time_ns / 1_000_000), [4, 8, 4, 8, 4, 8, 4, 8]);
    assert_eq!(runs[5].case.as_deref(), Some("two"));
    assert_eq!(runs[5].sweep, [("workload.senders".into(), "3".into()), ("link.delay".into(), "2ms".into())]);
}

#[test]
fn runs_of_other_sweeps_can_share_a_table() {
    let star = "topology = { kind = 'star', hosts = 4 }\nworkload = { kind = 'incast', size = 1 }\n";
    let mut all = report(&format!("{star}sweep.link.delay = ['7us']"));
    all.runs.extend(report(star).runs);
    all.runs.extend(report(&format!("{star}sweep.link.rate = ['3Gbps']")).runs);
    let table = all.to_string();
    assert!(table.contains("7us") && !table.contains("3Gbps"), "{table}");
}

#[test]
fn a_case_changes_one_workload_by_number_or_replaces_a_kind() {
    let [second, other] = runs(
        r#"topology = { kind = "star", hosts = 3 }
        workload = [{ kind = "incast", senders = 1, size = 1 }, { kind = "incast", senders = 1, size = 1 }]
        [[case]]
        name = "second"
        workload.2.senders = 2
        [[case]]
        name = "other"
        topology = { kind = "fat-tree", k = 4 }
        workload.1 = { kind = "permutation", size = 1 }"#,
    );
    assert_eq!((second.flows, other.flows), (3, 17));
}

#[test]
fn another_spelling_of_a_kind_keeps_the_files_keys() {
    let [run] = runs(
        r#"topology = { kind = "star", hosts = 2 }
        workload = { kind = "all-to-all", size = 1, connections = 3 }
        case = { name = "larger", workload = { kind = "All_To_All", size = 2 } }"#,
    );
    assert_eq!(run.flows, 6);
}

#[test]
fn one_seed_gives_one_result_alone_or_in_a_sweep() {
    let scenario = Scenario::parse(RANDOM).unwrap();
    let alone = scenario.clone().with_seed(7).unwrap().run().unwrap();
    assert_eq!(alone, scenario.with_seed(7).unwrap().run().unwrap());

    let swept = Scenario::parse(&format!("{RANDOM}sweep.seed = [5, 6, 7]")).unwrap();
    let mut runs = swept.run().unwrap().runs;
    assert_ne!(runs[1].rtt_ns, runs[2].rtt_ns);
    runs[2].sweep.clear();
    assert_eq!(runs[2], alone.runs[0]);
    assert!(swept.with_seed(7).unwrap_err().to_string().starts_with("scenario:6: sweep.seed"));
}

#[test]
fn a_capture_changes_no_result() {
    let scenario = Scenario::parse(RANDOM).unwrap();
    assert_eq!(scenario.run().unwrap().to_json(), scenario.with_capture(None).unwrap().run().unwrap().to_json());
}

#[test]
fn progress_moves_within_a_run_and_reaches_one() {
    let parts = Mutex::new(Vec::new());
    Scenario::parse(RANDOM).unwrap().run_with_progress(|part| parts.lock().unwrap().push(part)).unwrap();
    let parts = parts.into_inner().unwrap();
    assert!(parts.len() > 20 && parts.is_sorted() && parts[0] < 0.1, "{parts:?}");
    assert_near(parts[parts.len() - 1], 1.0, 1e-9);
}

#[test]
fn the_tables_have_a_row_for_each_run() {
    let text = report(
        r#"name = "two rates"
        duration = "1ms"
        warmup = "100us"
        topology = { kind = "star", hosts = 2 }
        workload = { kind = "incast" }
        sweep.link.rate = ["10Gbps", "25Gbps"]"#,
    )
    .to_string();
    let expected = "two rates: 2 runs, 1.00 ms of virtual time, controller none, seed 1

link.rate  throughput  busiest link  pauses  drops  resent
10Gbps      9.26 Gb/s     10.0 Gb/s       0      0       0
25Gbps      23.1 Gb/s     25.0 Gb/s       0      0       0
";
    assert!(text.starts_with(expected), "{text}");
}

#[test]
fn a_custom_controller_runs_only_under_its_own_label() {
    struct Fixed;
    impl Controller for Fixed {
        fn rate(&self) -> f64 {
            10e9
        }
    }
    let scenario = |choices: &str| {
        let fabric = "duration = \"100us\"\ntopology = { kind = \"star\", hosts = 2 }\nworkload.kind = \"incast\"";
        Scenario::parse(&format!("version = 1\n{fabric}\nsweep.transport.cc = [{choices}]")).unwrap()
    };
    let run = |choices| scenario(choices).with_controller("mine", |_: &Connection| Fixed).run();
    let runs = run("'none', 'custom'").unwrap().runs;
    let seen: Vec<_> = runs.iter().map(|run| (run.controller.as_str(), (run.link_bps / 10e9).round())).collect();
    assert_eq!(seen, [("none", 10.0), ("mine", 1.0)]);
    assert!(run("'none', 'hpcc'").unwrap_err().to_string().starts_with("scenario:5: transport.cc: the runs compare"));
    assert!(scenario("'custom'").run().unwrap_err().to_string().contains("with_controller"));
}

#[test]
fn each_controller_of_a_program_runs_under_its_own_name() {
    struct Fixed(f64);
    impl Controller for Fixed {
        fn rate(&self) -> f64 {
            self.0
        }
    }
    let run = |sweep: &str, second: &str| {
        let fabric = "duration = '100us'\ntopology = { kind = 'star', hosts = 2 }\nworkload.kind = 'incast'";
        let scenario = Scenario::parse(&format!("version = 1\n{fabric}\n{sweep}")).unwrap();
        let scenario = scenario.with_controller("slow", |_: &Connection| Fixed(10e9));
        let report = scenario.with_controller(second, |_: &Connection| Fixed(20e9)).run();
        let seen = |run: &ferroce_lab::Run| format!("{} {} {:.0}", run.sweep[0].1, run.controller, run.link_bps / 10e9);
        report.map(|report| Vec::from_iter(report.runs.iter().map(seen))).map_err(|error| error.to_string())
    };
    assert_eq!(run("", "fast").unwrap(), ["slow slow 1", "fast fast 2"]);
    assert_eq!(
        run("sweep.transport.cc = ['custom', 'none']", "fast").unwrap(),
        ["slow slow 1", "fast fast 2", "none none 10"]
    );
    assert_eq!(run("", "slow").unwrap_err(), "two controllers are called \"slow\"");
}

#[test]
fn a_setting_replaces_a_key_or_sweeps_it() {
    let open = |settings: &[&str]| Scenario::open_with("incast", &[&["duration=10us", "warmup=0"], settings].concat());
    let runs = open(&["workload.senders = 1, 3", "switch.pfc=false"]).unwrap().run().unwrap().runs;
    assert!(runs.iter().map(|run| (run.flows, run.time_ns)).eq([(1, 10_000), (3, 10_000)]));
    let swept = Scenario::open_with("dcqcn-incast", &["duration=10us", "warmup=0", "workload.senders=2"]).unwrap();
    assert_eq!(swept.run().unwrap().runs.len(), 1);
    for (setting, cause) in
        [("link.rat=1", "link.rat: unknown key"), ("seed", "write KEY=VALUE"), ("warmup=1us", "already sets")]
    {
        let error = open(&[setting]).unwrap_err();
        assert!(matches!(&error, ferroce_lab::Error::Setting(message) if message.contains(cause)), "{error}");
    }
}
