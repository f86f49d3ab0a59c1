"""Unmodified programs under --fault: they stay correct, a seed repeats, and scripts strike where they say."""

import json
import re

import pytest

from capture_frames import frames
from harness import Retry, both_links, pair
from harness.programs import TCP_PORT

ACKNOWLEDGE = 17
DREQ = b"\x00\x15"
BAD_NETWORK = "loss=2%,reorder=2%,duplicate=1%,corrupt=1%"
SEED = r"repeat them with --seed (\d+)"


def counts(report, counter):
    """Every value that the report of a run has for a counter."""
    return [int(count) for count in re.findall(rf'"{counter}": (\d+)', report.read_text())]


def pingpong_ends(host, server_options, client_options, *arguments):
    command = ["ibv_rc_pingpong", "-g", 0, "-c", *arguments]
    return host.rdma(*command, options=server_options), host.rdma(*command, host.address, options=client_options)


def on_a_bad_network(host, end):
    return ["--fault", BAD_NETWORK, "--seed", 7, "--report", host.directory / f"{end}.json"]


def check_that_faults_struck(host):
    for end in "server", "client":
        for counter in "rx_icrc_encapsulated", "retransmitted_pkts", "duplicate_request":
            assert any(counts(host.directory / f"{end}.json", counter)), (end, counter)


@both_links
def test_pingpong_stays_correct(host):
    options = [on_a_bad_network(host, end) for end in ("server", "client")]
    server, client = pingpong_ends(host, *options, "-n", 200, "-s", 16384)
    for result in pair(host, server, host, client, ready=TCP_PORT):
        assert "200 iters in" in result.stdout, result
        assert "invalid data" not in result.output, result
    check_that_faults_struck(host)


@both_links
def test_rping_stays_correct(host):
    command = ["rping", "-V", "-a", host.address, "-C", 150, "-S", 20000]
    server = host.rdma(*command, "-s", options=on_a_bad_network(host, "server"))
    client = host.rdma(*command, "-c", "-v", options=on_a_bad_network(host, "client"))
    _, result = pair(host, server, host, client, ready=Retry("REJECTED"))
    assert result.stdout.count("ping data") == 150
    assert "mismatch" not in result.stderr
    check_that_faults_struck(host)


@both_links
@pytest.mark.parametrize(
    ("test", "size"), [("write-bw", "50K"), ("read-bw", "50K"), ("send-bw", "5000"), ("atomic-lat", "8")]
)
def test_verified_transfers_stay_correct(host, built, test, size):
    command = host.native(built.ferroce, "perf", test, "--size", size, "--iters", 200, "--verify", "--json")
    report = json.loads(host.run(*command, env={"FERROCE_FAULT": BAD_NETWORK, "FERROCE_SEED": "7"}).stdout)
    assert report["verified"]
    assert report["results"][0]["retransmissions"] > 0


def struck_positions(host, *options):
    """Runs a pingpong with a faulty client. Returns what it said, and which of its new packets were lost."""
    capture = host.directory / "run.pcap"
    server, client = pingpong_ends(host, [], ["--fault", "loss=5%", "--pcap", capture, *options], "-n", 12, "-s", 32768)
    _, result = pair(host, server, host, client, ready=TCP_PORT, env={"FERROCE_LOG": "ferroce::faults=debug"})
    first_psn, peer = (int(number, 16) for number in re.search(r"PSN (\w+).*\n.*QPN (\w+),", result.stdout).groups())
    logged = re.findall(r"SEND \w+ psn=(\d+) .*is_repeat=false", result.stderr)
    struck = {(int(psn) - first_psn) % 2**24 for psn in logged}
    highest, gaps = -1, set()
    for frame in frames(capture):
        if frame.qp == peer and frame.opcode != ACKNOWLEDGE and not frame.is_tail_probe:
            position = (frame.psn - first_psn) % 2**24
            gaps.update(range(highest + 1, position))
            highest = max(highest, position)
    # Not every loss leaves a gap: the last packet before the sender goes back does not, and timing picks that one.
    assert gaps, result
    assert gaps <= struck, result
    return result.stderr, struck


def test_a_drawn_seed_is_printed_once_and_strikes_the_same_packets_again(host):
    said, struck = struck_positions(host)
    (seed,) = re.findall(SEED, said)
    host.link = "auto"
    said, struck_again = struck_positions(host, "--seed", seed)
    assert not re.search(SEED, said)
    assert struck_again == struck, f"seed {seed}"
    assert struck_positions(host, "--seed", int(seed) + 1)[1] != struck, f"seed {seed}"


def test_a_process_tree_shares_one_drawn_seed(host):
    result = host.run(*host.rdma("sh", "-c", "ibv_devinfo; ibv_devinfo; env", options=["--fault", "loss=1%"]))
    (seed,) = re.findall(SEED, result.stderr)
    assert f"FERROCE_SEED={seed}\n" in result.stdout


@pytest.mark.parametrize(
    ("fault", "program_says"),
    [
        ("fail@reg_mr:1", "Couldn't register MR"),
        ("move-gid@create_qp:1", "Failed to modify QP to RTR"),
        ("qp-error@send:10", "Failed status Work Request Flushed Error"),
        ("port-down@send:10", "Failed status transport retry counter exceeded"),
    ],
)
def test_a_script_fails_a_program_and_owns_up(host, fault, program_says):
    server, client = pingpong_ends(host, ["--fault", fault], [])
    serving = host.spawn(*server)
    if not fault.startswith("fail"):
        serving.wait_for(lambda: host.listening(TCP_PORT), "listening")
        host.spawn(*client)
    result = serving.wait(check=False)
    assert result.status == 1, result
    assert program_says in result.stderr, result
    assert f"--fault {fault}" in result.stderr, result


@both_links
@pytest.mark.parametrize(
    ("fault", "least_seconds"),
    # One outage; 100 delays; 50 messages of 4 KiB through one port, less the 20 ms that it may have saved up.
    [("port-down=200ms@send:10", 0.2), ("delay=5ms", 0.49), ("rate=3Mbps", 0.52)],
)
def test_a_program_outlasts(host, fault, least_seconds):
    server, client = pingpong_ends(host, ["--fault", fault], ["--fault", fault], "-n", 50)
    results = pair(host, server, host, client, ready=TCP_PORT)
    assert float(re.search(r"50 iters in ([\d.]+) seconds", results[1].stdout)[1]) >= least_seconds, results
    for result in results:
        assert (f"--fault {fault} strikes" in result.stderr) == ("@" in fault), result


def test_a_qp_error_that_finds_no_qp_says_so(host):
    server, client = pingpong_ends(host, ["--fault", "qp-error@create_qp:1"], [], "-n", 1)
    result, _ = pair(host, server, host, client, ready=TCP_PORT)
    assert "qp-error finds no QP" in result.stderr, result


@pytest.mark.parametrize("message", ["cm-req", "cm-rep", "cm-rtu", "cm-dreq"])
def test_a_connection_survives_the_loss_of(host, message):
    fault = ["--fault", f"drop@{message}:1"]
    command = ["rping", "-V", "-a", host.address, "-C", 3]
    server, client = (host.rdma("stdbuf", "-oL", *command, *end, options=fault) for end in (["-s", "-d"], ["-c"]))
    results = pair(host, server, host, client, ready="rdma_listen")
    assert any(f"--fault drop@{message}:1 strikes" in result.stderr for result in results)


def test_chance_does_not_take_the_disconnect_request_of_a_process_that_exits(veth):
    server, client = veth
    command = ["stdbuf", "-oL", "rping", "-a", server.address, "-C", 1]
    # This seed spares the request to connect, and corrupts the first to disconnect.
    connect = client.rdma(*command, "-c", options=["--fault", "corrupt=10%", "--seed", 32, "--pcap", "run.pcap"])
    pair(server, server.rdma(*command, "-s", "-d"), client, connect, ready="rdma_listen")
    requests = [frame for frame in frames(client.directory / "run.pcap") if frame.data[78:80] == DREQ]
    assert [frame.is_intact for frame in requests][:2] == [False, True]


@pytest.mark.parametrize(
    ("options", "says"),
    [
        (["--fault", "loss=1%,lose=2%"], 'in "lose=2%", "lose" is not a fault; the forms are loss=1%'),
        (["--fault", "drop@read:2"], "the packets are send, write, read-request, read-response"),
        (["--fault", "loss=1%", "--fault", "loss=2%"], "loss is given twice"),
        (["--seed", "seven"], '"seven" is not a seed'),
        (["--pcap", "no/such/run.pcap"], "cannot write the capture"),
    ],
)
def test_a_wrong_option_is_refused_before_the_command_starts(host, options, says):
    result = host.run(*host.rdma("touch", "started", options=options), check=False)
    assert result.status != 0, result
    assert says in result.stderr, result
    assert not (host.directory / "started").exists()
