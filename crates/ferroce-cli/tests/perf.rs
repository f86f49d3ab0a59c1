//! `ferroce perf` and `ferroce devices`, run as a user runs them.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use ferroce_soft::{OPTIONS, free_port};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

const TESTS: [&str; 7] = ["send-lat", "send-bw", "write-lat", "write-bw", "read-lat", "read-bw", "atomic-lat"];

/// A running `ferroce`, which is killed if the test fails first.
struct Ferroce {
    child: Child,
    stderr: BufReader<ChildStderr>,
}

impl Ferroce {
    fn start(arguments: &str) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ferroce"));
        for option in OPTIONS {
            command.env_remove(option.variable);
        }
        command.env("FERROCE_DEVICE", "soft").env("NO_COLOR", "1").args(arguments.split_whitespace());
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        Self { stderr: BufReader::new(child.stderr.take().unwrap()), child }
    }

    /// A server, and its TCP port.
    fn listen(test: &str, udp_port: u16) -> (Self, u16) {
        let mut server = Self::start(&format!("perf {test} --listen=127.0.0.1 --tcp-port 0 --port {udp_port}"));
        let mut line = String::new();
        server.stderr.read_line(&mut line).unwrap();
        let tcp_port = line.trim().rsplit(' ').next().unwrap().parse().expect(&line);
        (server, tcp_port)
    }

    fn client(test: &str, tcp_port: u16, udp_port: u16, options: &str) -> Self {
        Self::start(&format!("perf {test} --peer 127.0.0.1 --tcp-port {tcp_port} --port {udp_port} {options}"))
    }

    /// A run with no peer, on a port of its own.
    fn alone(arguments: &str) -> Self {
        Self::start(&format!("perf {arguments} --port {}", free_port().unwrap()))
    }

    /// Waits for the table's heading, which follows the connection.
    fn measuring(mut self) -> Self {
        self.child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        self
    }

    fn second_process(&self) -> Pid {
        let parent = format!("\nPPid:\t{}\n", self.child.id());
        let mut processes = std::fs::read_dir("/proc").unwrap().flatten();
        let status = |entry: &std::fs::DirEntry| std::fs::read_to_string(entry.path().join("status"));
        let child = processes.find(|entry| status(entry).is_ok_and(|status| status.contains(&parent))).unwrap();
        Pid::from_raw(child.file_name().to_str().unwrap().parse().unwrap())
    }

    fn finish(mut self) -> (bool, String, String) {
        eventually("ferroce ends", || self.child.try_wait().unwrap().is_some());
        let stdout = std::io::read_to_string(self.child.stdout.take().unwrap()).unwrap();
        (self.child.wait().unwrap().success(), stdout, std::io::read_to_string(&mut self.stderr).unwrap())
    }

    #[track_caller]
    fn succeeds(self) -> String {
        let (success, stdout, stderr) = self.finish();
        assert!(success, "{stdout}{stderr}");
        stdout
    }

    #[track_caller]
    fn json(self) -> Value {
        serde_json::from_str(&self.succeeds()).unwrap()
    }

    #[track_caller]
    fn fails_with(self, message: &str) {
        let (success, stdout, stderr) = self.finish();
        assert!(!success && stderr.contains(message), "wanted {message:?} in:\n{stdout}{stderr}");
    }
}

impl Drop for Ferroce {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out before {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn every_test_measures_and_verifies() {
    for test in TESTS {
        let sizes: &[u64] = if test == "atomic-lat" { &[8] } else { &[1, 3000] };
        let list = sizes.iter().map(u64::to_string).collect::<Vec<_>>().join(",");
        let report = Ferroce::alone(&format!("{test} --size {list} -n 30 --depth 4 --mtu 1024 --verify --json")).json();
        assert_eq!((&report["test"], &report["mtu"], &report["verified"]), (&test.into(), &1024.into(), &true.into()));

        let rows = report["results"].as_array().unwrap();
        assert_eq!(rows.len(), sizes.len());
        for (row, &size) in rows.iter().zip(sizes) {
            assert_eq!((&row["size"], &row["iterations"]), (&size.into(), &30.into()));
            let figure = |name: &str| row[name].as_f64().unwrap();
            if test.ends_with("bw") {
                let bits = figure("gbps") * 1e9 * figure("seconds");
                assert_eq!(bits.round() as u64, 30 * size * 8, "{row}");
            } else {
                let times = ["min_us", "typical_us", "p99_us", "p99_9_us", "max_us"].map(figure);
                assert!(times[0] > 0.0 && times.is_sorted(), "{row}");
            }
        }
    }
}

#[test]
fn with_no_size_the_table_is_a_sweep() {
    let table = Ferroce::alone("write-bw --duration 0.001 --depth 2").succeeds();
    assert!(table.contains("BW average[Gb/s]"), "{table}");
    let sizes: Vec<u32> = table.lines().filter_map(|line| line.split_whitespace().next()?.parse().ok()).collect();
    assert_eq!(sizes, (1..=20).map(|power| 1 << power).collect::<Vec<_>>());
}

#[test]
fn retransmissions_are_counted() {
    let report = Ferroce::alone("write-bw --size 64K -n 20 --fault loss=2% --seed 1 --verify --json").json();
    assert!(report["results"][0]["retransmissions"].as_u64().unwrap() > 0, "{report}");
}

#[test]
fn a_listener_serves_one_client() {
    let udp_port = free_port().unwrap();
    let (server, tcp_port) = Ferroce::listen("send-bw", udp_port);
    let report = Ferroce::client("send-bw", tcp_port, udp_port, "--size 100 -n 1000 --json").json();
    assert_eq!(report["results"][0]["iterations"], 1000);
    let (success, _, stderr) = server.finish();
    assert!(success && stderr.contains("1000 requests"), "{stderr}");
}

/// Relays one control connection, giving the server another seed for the messages' contents than the client has.
fn misleading_relay(server_port: u16) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        let (client, server) = (listener.accept().unwrap().0, TcpStream::connect(("127.0.0.1", server_port)).unwrap());
        thread::scope(|scope| {
            scope.spawn(|| (std::io::copy(&mut &server, &mut &client), client.shutdown(Shutdown::Write)));
            for line in BufReader::new(&client).lines().map_while(Result::ok) {
                let mut message: Value = serde_json::from_str(&line).unwrap();
                if let Some(seed) = message.pointer_mut("/start/0/verify") {
                    *seed = (seed.as_u64().unwrap() ^ 1).into();
                }
                let _ = (&server).write_all(format!("{message}\n").as_bytes());
            }
            let _ = server.shutdown(Shutdown::Write);
        });
    });
    port
}

#[test]
fn verification_finds_wrong_data() {
    for test in TESTS.into_iter().filter(|&test| test != "atomic-lat") {
        let udp_port = free_port().unwrap();
        let (server, tcp_port) = Ferroce::listen(test, udp_port);
        Ferroce::client(test, misleading_relay(tcp_port), udp_port, "--size 100 -n 1 --verify")
            .fails_with("wrong data");
        server.fails_with("wrong data");
    }
}

#[test]
fn ends_that_disagree_both_say_so() {
    let udp_port = free_port().unwrap();
    let (server, tcp_port) = Ferroce::listen("read-bw", udp_port);
    Ferroce::client("send-lat", tcp_port, udp_port, "").fails_with("runs read-bw, and this end send-lat");
    server.fails_with("runs send-lat, and this end read-bw");

    let (server, tcp_port) = Ferroce::listen("read-bw", udp_port);
    Ferroce::client("read-bw", tcp_port, free_port().unwrap(), "").fails_with("the same --port");
    server.fails_with("the same --port");
}

#[test]
fn strangers_are_told_from_clients() {
    for (greeting, error) in [
        ("GET / HTTP/1.0", "is not `ferroce perf`"),
        (r#"{"ferroce_perf": 99, "test": "read-bw"}"#, "speaks version 99"),
        (r#"{"ferroce_perf": 1, "test": "a\u001b[2J\nb"}"#, "runs a?[2J?b,"),
        ("{\"ferroce_perf\": 1, \"test\": \"read-bw\"}\n{\"start\": 0}", "malformed message"),
    ] {
        let (server, tcp_port) = Ferroce::listen("read-bw", free_port().unwrap());
        let mut stranger = TcpStream::connect(("127.0.0.1", tcp_port)).unwrap();
        stranger.write_all(format!("{greeting}\n").as_bytes()).unwrap();
        server.fails_with(error);
    }
}

#[test]
fn the_death_of_the_client_ends_the_server() {
    for test in ["write-lat", "write-bw"] {
        let udp_port = free_port().unwrap();
        let (server, tcp_port) = Ferroce::listen(test, udp_port);
        drop(Ferroce::client(test, tcp_port, udp_port, "--size 8 --duration 100").measuring());
        server.fails_with("the client at 127.0.0.1 went away");
    }
}

#[test]
fn the_two_processes_of_a_run_end_together() {
    let run = Ferroce::alone("send-lat --size 8 --duration 100").measuring();
    kill(run.second_process(), Signal::SIGKILL).unwrap();
    run.fails_with("the second process went away");

    let run = Ferroce::alone("send-lat --size 8 --duration 100").measuring();
    let status = format!("/proc/{}/status", run.second_process());
    drop(run);
    eventually("the second process ends", || std::fs::read_to_string(&status).map_or(true, |s| s.contains("zombie")));
}

#[test]
fn a_taken_port_is_left_only_if_it_was_not_named() {
    let holder = UdpSocket::bind("127.0.0.1:0").unwrap();
    let port = holder.local_addr().unwrap().port();
    Ferroce::start(&format!("perf send-lat --port {port}")).fails_with(&port.to_string());

    // Where this bind fails, the port is taken anyway, or held by soft devices that share it.
    let holder = UdpSocket::bind("127.0.0.1:4791");
    let (success, stdout, stderr) = Ferroce::start("perf send-lat --size 8 -n 5").finish();
    assert!(success, "{stdout}{stderr}");
    assert!(holder.is_err() || stderr.contains("UDP port 4791 is taken"), "{stderr}");
}

#[test]
fn bad_arguments_are_explained() {
    for (arguments, error) in [
        ("atomic-lat --size 64", "always 8 bytes"),
        ("write-bw --size 64Q", "is not a size"),
        ("write-bw --duration 0", "seconds above 0"),
        ("write-bw --listen --verify", "cannot be used with"),
        ("write-bw --listen --peer 127.0.0.1", "cannot be used with"),
        ("write-bw --tcp-port 7", "--listen[=<IP>]|--peer <HOST>"),
        ("write-bw --device nic9", "ferroce0"),
        ("write-bw --address 203.0.113.1", "GID for 203.0.113.1"),
        ("write-bw --peer 127.0.0.1 --tcp-port 0", "--listen"),
    ] {
        Ferroce::alone(arguments).fails_with(error);
    }
}

#[test]
fn devices_lists_the_soft_device_with_its_gids() {
    let listing = Ferroce::start("devices --name mine --json").json();
    let device = listing["devices"].as_array().unwrap().last().unwrap();
    assert_eq!((&device["name"], &device["kind"]), (&"mine".into(), &"soft".into()));
    let port = &device["ports"][0];
    assert_eq!((&port["state"], &port["mtu"]), (&"ACTIVE".into(), &4096.into()));
    let gid = &port["gids"][0];
    assert_eq!((&gid["type"], &gid["default"]), (&"ROCE_V2".into(), &true.into()));

    let text = Ferroce::start("devices").succeeds();
    assert!(text.contains("ferroce0: soft, UDP port 4791, this host only"), "{text}");
    assert!(text.contains(gid["address"].as_str().unwrap()), "{text}");
}
