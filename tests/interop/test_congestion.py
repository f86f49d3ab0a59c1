"""Congestion control and loss recovery on real sockets, under unmodified programs."""

import contextlib
import json
import statistics
import time

import pytest
from scapy.compat import raw
from scapy.contrib.roce import BTH, CNPPadding
from scapy.layers.inet import IP
from scapy.utils import rdpcap

from harness import both_links, pair
from harness.programs import TCP_PORT
from test_wire import capture, tshark

CNP, EXTENDED_ACKNOWLEDGE, SEQUENCED = 0x81, 0xC0, 0xE0
ECT_0 = 2
DCQCN = ["--cc", "dcqcn"]


@contextlib.contextmanager
def marking(host):
    """Does what a congested switch does to the ECN-capable RoCE packets that arrive at a host."""
    rules = "; ".join(f"udp dport 4791 {ip} ecn != not-ect {ip} ecn set ce" for ip in ("ip", "ip6"))
    hook = f"type filter hook ingress device {host.interface} priority 0"
    host.run("nft", f"table netdev marks {{ chain in {{ {hook}; {rules}; }}; }}", root=True)
    yield
    host.run("nft", "delete table netdev marks", root=True)


def command(host, options, program, *arguments, ipv6=False):
    index = host.gid_index(host.address6 if ipv6 else host.address)
    return host.rdma(program, "-F", "-x", index, *arguments, options=[*options, "--report", f"{host.name}.json"])


def transfer(veth, options, program="ib_write_bw", *, server_options=None, messages=50, ipv6=False):
    """Runs perftest to its end, and returns the client's Gb/s and the counters of client and server."""
    server, client = veth
    arguments = [program, "-n", messages, "--report_gbits", "--output=bandwidth"]
    listen = command(server, options if server_options is None else server_options, *arguments, ipv6=ipv6)
    connect = command(client, options, *arguments, server.address, ipv6=ipv6)
    _, result = pair(server, listen, client, connect, ready=TCP_PORT)
    reports = (json.loads((host.directory / f"{host.name}.json").read_text()) for host in (client, server))
    return float(result.stdout.split()[-1]), *(report["counters"] for report in reports)


def test_marks_slow_dcqcn_down_and_it_recovers(veth):
    server, client = veth
    options, stream = [*DCQCN, "--line-rate", "1Gbps"], ["ib_write_bw", "-D", 600]
    server.spawn(*command(server, options, *stream)).wait_for(lambda: server.listening(TCP_PORT), "listening")
    sender = client.spawn(*command(client, options, *stream, server.address))

    def received():
        return int(server.run("cat", f"/sys/class/net/{server.interface}/statistics/rx_bytes").stdout)

    def rate():
        """The median of several short spells, in bits a second."""
        rates = []
        for _ in range(5):
            start, before = time.monotonic(), received()
            sender.wait_for(lambda enough=before + 1_000_000: received() > enough, "sending")
            rates.append((received() - before) * 8 / (time.monotonic() - start))
        return statistics.median(rates)

    # A busy machine only puts each stage off. With every packet marked, DCQCN comes to rest at 100 Mb/s.
    sender.wait_for(lambda: rate() > 250e6, "reaching its speed")
    with marking(server):
        sender.wait_for(lambda: all(rate() < 150e6 for _ in range(2)), "slowing down")
    sender.wait_for(lambda: rate() > 250e6, "recovering")


@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
@pytest.mark.parametrize("program", ["ib_write_bw", "ib_read_bw"])
def test_a_mark_draws_a_standard_cnp(veth, program, ipv6):
    server, client = veth
    with capture(server, client) as path, marking(server if program == "ib_write_bw" else client):
        _, *ends = transfer(veth, DCQCN, program, messages=5, ipv6=ipv6)
    source, sink = ends if program == "ib_write_bw" else reversed(ends)
    assert sink["np_ecn_marked_roce_packets"] >= sink["np_cnp_sent"] >= source["rp_cnp_handled"] > 0
    assert source["np_cnp_sent"] == 0

    assert set(tshark(server, path, "infiniband", "ipv6.tclass.ecn" if ipv6 else "ip.dsfield.ecn")) == {str(ECT_0)}
    assert len(tshark(server, path, f"infiniband.bth.opcode == {CNP}", "frame.number")) == sink["np_cnp_sent"]
    # scapy has no ICRC for IPv6.
    for packet in [] if ipv6 else rdpcap(str(path)):
        if BTH in packet and packet[BTH].opcode == CNP:
            bth = packet[BTH]
            assert (bth.becn, bth.psn, raw(bth[CNPPadding]), packet[IP].len) == (1, 0, bytes(16), 60)
            assert bth.compute_icrc(None) == raw(packet)[-4:]


@pytest.mark.parametrize("cc", ["dcqcn", "timely", "hpcc"])
def test_no_controller_exceeds_the_line_rate(veth, cc):
    rate, *_ = transfer(veth, ["--cc", cc, "--line-rate", "50Mbps"], messages=20)
    assert 0 < rate < 0.05


@pytest.mark.parametrize("peer", ["irn", "go-back-n"])
def test_selective_repeat_is_used_only_if_the_peer_has_chosen_it(veth, peer):
    server, client = veth
    options = ["--recovery", "irn", "--fault", "loss=2%", "--seed", 1]
    with capture(server, client) as path:
        _, sender, receiver = transfer(veth, options, server_options=["--recovery", peer], messages=10)
    opcodes = set(map(int, tshark(server, path, "infiniband", "infiniband.bth.opcode")))
    assert sender["retransmitted_pkts"] > 0 and receiver["out_of_sequence"] > 0
    assert (EXTENDED_ACKNOWLEDGE in opcodes) == (peer == "irn")
    # Early packets are either held or discarded.
    discarded = receiver["dropped_pkts"] - receiver["duplicate_request"]
    assert discarded == (0 if peer == "irn" else receiver["out_of_sequence"])


def test_soft_roce_takes_the_offer_for_a_duplicate(guest):
    ours, options = guest.peer, ["--cc", "hpcc", "--recovery", "irn"]
    arguments = ["ibv_rc_pingpong", "-c", "-n", 20]
    server = guest.rdma(*arguments, "-g", guest.gid_index(guest.address))
    client = ours.rdma(*arguments, "-g", 0, guest.address, options=options)
    for result in pair(guest, server, ours, client, ready=TCP_PORT):
        assert "20 iters in" in result.stdout and "invalid data" not in result.output


def test_the_tutorials_controller_runs_on_the_fabric_and_on_sockets(host, built):
    with marking(host):
        output = host.run(built.example("controller")).stdout
    assert "aimd" in output and "on sockets: " in output and " 0 CNPs" not in output


def test_a_plug_in_controls_a_c_program(veth, built):
    server, _ = veth
    with marking(server):
        _, sender, receiver = transfer(veth, ["--cc", built.example("libcontroller_plugin.so")], messages=10)
    assert sender["rp_cnp_handled"] > 0
    # Its window stays at a few packets, each of which needs an ACK; without it, few packets ask for one.
    assert receiver["sent_pkts"] - receiver["np_cnp_sent"] > sender["sent_pkts"] / 16


@both_links
@pytest.mark.parametrize(("cc", "recovery"), [("hpcc", "irn"), ("timely", "go-back-n")])
def test_data_arrives_intact_under_faults(host, built, cc, recovery):
    env = {"FERROCE_CC": cc, "FERROCE_RECOVERY": recovery, "FERROCE_FAULT": "loss=2%,reorder=2%,duplicate=2%"}
    for test in "send-bw", "read-bw":
        result = host.run(
            *host.native(built.ferroce, "perf", test, "--verify", "--json", "-n", 20, "-s", 40000), env=env
        )
        assert json.loads(result.stdout)["verified"]


def test_a_library_that_is_no_plug_in_is_refused_before_the_program_starts(host):
    library = host.directory / "libempty.so"
    host.run("cc", "-shared", "-x", "c", "/dev/null", "-o", library)
    result = host.run(*host.rdma("echo", "started", options=["--cc", library]), check=False)
    assert "is not a plug-in" in result.stderr and "started" not in result.stdout


@pytest.mark.parametrize(("program", "sprayer"), [("ib_write_bw", "client"), ("ib_read_bw", "server")])
def test_a_plug_in_sprays_a_c_programs_data_over_its_paths(veth, built, program, sprayer):
    server, client = veth
    options = ["--multipath", f"{built.example('libchooser_plugin.so')},rest=1ms", "--paths", 4, "--cc", "nscc"]
    transfer(veth, [*options, "--pcap", "sent.pcap"], program, server_options=options, messages=10)
    source = (client if sprayer == "client" else server).address
    frames = [frame for frame in rdpcap(str(client.directory / "sent.pcap")) if frame[IP].src == source]
    data = [frame for frame in frames if len(frame) > 1024]
    assert len(data) >= 640 and all(frame[BTH].opcode >= SEQUENCED for frame in data)
    assert len({frame[IP].sport for frame in data}) == 4


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        (["--multipath", "{},rest=soon"], 'rest: "soon" is not a time'),
        (["--multipath", "{},rets=1ms"], "rets: unknown key; resting has rest"),
        (["--cc", "{}"], "export_congestion_control!"),
        (["--multipath", "{}", "--cc", "hpcc"], "carries no telemetry"),
    ],
)
def test_a_wrong_use_of_a_plug_in_is_refused_before_the_program_starts(host, built, choice, cause):
    options = [word.format(built.example("libchooser_plugin.so")) for word in choice]
    result = host.run(*host.rdma("echo", "started", options=options), check=False)
    assert cause in result.stderr and "started" not in result.stdout
