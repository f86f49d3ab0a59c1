"""Unmodified RDMA programs under `ferroce run`, as an ordinary user, on one host and between two."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import both_links, pair
from harness.programs import PERFTESTS, TCP_PORT, ferroce_perf, perftest, pingpong

pytestmark = pytest.mark.quiet


@pytest.fixture(params=["shared-memory", "loopback", "veth", "veth-without-checksum-offload"])
def hosts(request):
    if "veth" not in request.param:
        host = request.getfixturevalue("host")
        host.link = "udp" if request.param == "loopback" else "auto"
        return host, host
    hosts = request.getfixturevalue("veth")
    if request.param != "veth":
        for host in hosts:
            host.run("ethtool", "--offload", host.interface, "tx", "off", root=True)
    return hosts


def test_ibv_devices_lists_the_device(host):
    assert re.search(r"ferroce0\s+[0-9a-f]{16}", host.run(*host.rdma("ibv_devices")).stdout)


def test_ibv_devinfo_shows_an_active_roce_port(host):
    info = host.run(*host.rdma("ibv_devinfo", "-v")).stdout
    for line in r"hca_id:\s+ferroce0", r"state:\s+PORT_ACTIVE", r"active_mtu:\s+4096", r"link_layer:\s+Ethernet":
        assert re.search(line, info)
    gids = host.gids()
    assert [gids[index] for index in (0, 1, 3)] == [host.address] * 3


@pytest.mark.parametrize("options", [[], ["-e"]], ids=["polling", "events"])
def test_rc_pingpong(hosts, options):
    assert hosts[0].gid_index(hosts[0].address) == 0
    pingpong("ibv_rc_pingpong", *hosts, *options)


@pytest.mark.parametrize("program", PERFTESTS)
def test_perftest(hosts, program):
    perftest(program, *hosts)


@both_links
def test_eight_pairs_share_the_port(host):
    def run(number):
        perftest(PERFTESTS[number], host, host, iterations=50, port=TCP_PORT + number)

    with ThreadPoolExecutor(len(PERFTESTS)) as pool:
        list(pool.map(run, range(len(PERFTESTS))))


@pytest.mark.parametrize("test", ["send-bw", "write-bw", "read-bw"])
def test_a_verified_transfer_survives_loss(veth, built, test):
    left, right = veth
    # Without batches, single packets are lost: about 130 of these.
    with left.loss(2) as dropped:
        report = ferroce_perf(built.ferroce, test, left, right, "--size=64K", "--iters=100", "--offload=off")
        assert dropped() > 0
    assert report["mtu"] == 1024
    assert report["results"][0]["retransmissions"] > 0


def test_a_verified_transfer_survives_the_loss_of_whole_batches(veth, built):
    left, right = veth
    with left.loss(2) as dropped:
        ferroce_perf(built.ferroce, "write-bw", left, right, "--size=64K", "--iters=500")
        assert dropped() > 0


@pytest.mark.parametrize(
    ("program", "size", "qps", "iterations"),
    [("ib_write_bw", 65536, 1, 500), ("ib_read_bw", 65536, 1, 500), ("ib_write_bw", 4096, 200, 20)],
)
def test_a_stock_socket_buffer_does_not_overflow(host, built, program, size, qps, iterations):
    library = built.c_program(Path(__file__).with_name("stock_buffer.c"), "-shared", "-fPIC")
    command = host.rdma(program, "-F", "-s", size, "-q", qps, "-n", iterations)
    stock = {"LD_PRELOAD": str(library)}

    server = host.spawn(*command, env=stock)
    server.wait_for(lambda: host.listening(TCP_PORT), "listening")
    assert "rb425984," in host.run("ss", "--udp", "--all", "--memory", "sport = 4791").stdout
    host.run(*command, host.address, env=stock)
    server.wait()

    names, values = re.findall(r"^Udp: (.*)", host.run("cat", "/proc/net/snmp").stdout, re.MULTILINE)
    assert dict(zip(names.split(), values.split(), strict=True))["RcvbufErrors"] == "0"


def test_a_taken_port_is_explained(host):
    bind = "import signal, socket; s = socket.socket(type=socket.SOCK_DGRAM); s.bind(('', 4791)); print('bound'); "
    host.spawn("python3", "-uc", bind + "signal.pause()").wait_for_output("bound")
    refused = host.run(*host.rdma("ibv_rc_pingpong", "-g", 0), check=False)
    assert refused.status != 0
    assert re.search(r"ferroce: .*4791.*--port", refused.stderr, re.DOTALL)

    command = host.rdma("ibv_rc_pingpong", "-g", 0, "-n", 10, options=["--port", 4792])
    pair(host, command, host, [*command, host.address], ready=TCP_PORT)


@pytest.mark.parametrize(
    ("net", "first"), [([], "neighbour"), (["--net", "veth0"], "stranger")], ids=["closed", "open"]
)
def test_other_hosts_reach_only_an_opened_device(veth, built, net, first):
    """A datagram QP takes packets from anyone who knows its number, so only the device can keep a stranger out."""
    left, right = veth
    program = ["python3", built.stage(Path(__file__).with_name("datagram.py"))]
    receiver = left.spawn(built.ferroce, "run", *net, "--", *program)
    qpn = receiver.wait_for_output(r"QPN (\d+)\.")[1]
    for host, text in (right, "stranger"), (left, "neighbour"):
        host.run(*host.rdma(*program, left.address, qpn, text))
    assert f"received {first}" in receiver.wait().stdout


def test_perf_names_the_option_that_a_closed_device_lacks(veth, built):
    left, right = veth
    server = left.spawn(built.ferroce, "perf", "write-bw", "--listen")
    server.wait_for_output("waiting")
    client = right.run(built.ferroce, "perf", "write-bw", "--peer", left.address, "--net", "veth0", check=False)
    for result in client, server.wait(check=False):
        assert result.status == 1
        assert "add --net veth0" in result.stderr
