"""What --pcap writes, judged by tshark and scapy."""

import collections
import signal

import pytest

from capture_frames import frames
from harness import Retry, both_links, pair, wait_until
from harness.programs import TCP_PORT

SEND, WRITE, READ = {0, 1, 2, 4}, {6, 7, 8}, {12, 13, 14, 15}
ACKNOWLEDGE, ATOMIC_ACKNOWLEDGE, FETCH_ADD, UD_SEND = 17, 18, 20, 100
CHECKS = ["-o", "ip.check_checksum:TRUE", "-o", "udp.check_checksum:TRUE"]
# The payloads are not the storage protocols that tshark would guess at.
NO_GUESSES = ["-o", "infiniband.try_heuristic_first:FALSE", "--disable-heuristic", "eth_over_ib"]

# Every kind of packet, from a tree of processes that come and go.
EVERYTHING = """
for test in send-bw write-bw read-bw; do "$0" perf $test --size 9001 --iters 3 --address "$1"; done
"$0" perf atomic-lat --iters 3 --address "$1"
rping -s -a "$1" -C 1 &
until rping -c -a "$1" -C 1; do sleep 0.05; done
wait
"""


def dissect(host, capture, *fields):
    """The fields of each frame. It fails unless tshark reads the file to its end and finds no fault in any frame."""
    columns = [word for field in ("_ws.expert.message", *fields) for word in ("-e", field)]
    rows = host.run("tshark", "-r", capture, *CHECKS, *NO_GUESSES, "-T", "fields", *columns, root=True).stdout
    rows = [row.split("\t") for row in rows.splitlines()]
    assert {row[0] for row in rows} == {""}
    return [row[1:] for row in rows]


@pytest.mark.parametrize(("link", "address"), [("auto", "127.0.0.1"), ("udp", "127.0.0.1"), ("auto", "::1")])
def test_one_capture_holds_a_process_tree(host, built, address):
    capture = host.directory / "run.pcap"
    options = ["--pcap", "run.pcap", "--port", 5000]
    host.run(*host.rdma("sh", "-ec", EVERYTHING, built.ferroce, address, options=options))

    fields = "infiniband.bth.opcode", "infiniband.reth.dmalen", "infiniband.mad.attributeid"
    opcodes, lengths, attributes = (set(column) for column in zip(*dissect(host, capture, *fields), strict=True))
    assert set(map(int, opcodes)) >= SEND | WRITE | READ | {ACKNOWLEDGE, ATOMIC_ACKNOWLEDGE, FETCH_ADD, UD_SEND}
    assert "9001" in lengths
    assert attributes >= {"0x0010", "0x0013", "0x0014", "0x0015"}
    # scapy has no ICRC for IPv6.
    if address == "127.0.0.1":
        assert {frame.is_intact for frame in frames(capture)} == {True}


def check_each_packet_once(server, client, server_captures, client_captures):
    """Unreliable packets are never sent again, so their number is known."""
    capture = client.directory / "run.pcap"
    command = ["ibv_uc_pingpong", "-g", 0, "-n", 20, "-s", 3000, "-m", 1024]
    options = {True: ["--pcap", capture], False: []}
    serve = server.rdma(*command, options=options[server_captures])
    connect = client.rdma(*command, server.address, options=options[client_captures])
    pair(server, serve, client, connect, ready=TCP_PORT)
    found = frames(capture)
    assert all(frame.is_intact for frame in found[::7])
    assert len({(frame.qp, frame.psn) for frame in found}) == len(found)
    assert list(collections.Counter(frame.qp for frame in found).values()) == [60, 60]


@both_links
def test_each_packet_is_there_once_whichever_ends_capture(host):
    for ends in (True, True), (True, False), (False, True):
        check_each_packet_once(host, host, *ends)


def test_each_packet_is_there_once_between_two_hosts(veth):
    for ends in (True, True), (False, True):
        check_each_packet_once(*veth, *ends)


def test_connection_messages_from_another_host_are_captured(veth):
    server, client = veth
    command = ["rping", "-a", server.address, "-C", 1]
    connect = client.rdma(*command, "-c", options=["--pcap", "run.pcap"])
    pair(server, server.rdma(*command, "-s"), client, connect, ready=Retry("REJECTED"))
    messages = dissect(client, "run.pcap", "ip.src", "infiniband.mad.attributeid")
    assert messages[:2] == [[client.address, "0x0010"], [server.address, "0x0013"]]


@both_links
def test_a_capture_outlives_a_crash(host, built):
    capture = host.directory / "run.pcap"
    # The second process of the measurement is killed with the first.
    script = '"$0" perf write-bw --size 64K --duration 60 & echo started $!; wait'
    options = ["--pcap", capture, "--fault", "rate=100Mbps"]
    running = host.spawn(*host.rdma("sh", "-c", script, built.ferroce, options=options))
    victim = running.wait_for_output(r"started (\d+)")[1]
    wait_until(lambda: capture.stat().st_size > 500_000, "the capture to grow")
    host.run("kill", f"-{signal.SIGKILL.value}", victim)
    running.wait()
    assert len(dissect(host, capture, "infiniband.bth.psn")) > 100


def test_a_tail_probe_repairs_the_first_loss_and_decodes_cleanly(host):
    capture = host.directory / "run.pcap"
    command = ["ibv_rc_pingpong", "-g", 0, "-n", 5, "-s", 64]
    options = ["--fault", "drop@send:3", "--pcap", capture]
    pair(host, host.rdma(*command), host, host.rdma(*command, host.address, options=options), ready=TCP_PORT)
    probes = [frame for frame in frames(capture) if frame.is_tail_probe]
    assert probes and all(frame.is_intact for frame in probes)
    shown = ["-Y", "infiniband.reth.dmalen == 0 && !_ws.malformed", "-T", "fields", "-e", "infiniband.bth.psn"]
    decoded = host.run("tshark", "-r", capture, *NO_GUESSES, *shown, root=True).stdout
    assert decoded.split() == [str(frame.psn) for frame in probes]
