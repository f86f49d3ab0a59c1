"""What we put on the wire, judged by tshark and scapy."""

import contextlib
import signal

import pytest
from scapy.compat import raw
from scapy.contrib.roce import BTH
from scapy.layers.inet import IP
from scapy.utils import rdpcap

from capture_frames import WRITE_ONLY
from harness.programs import ferroce_perf, perftest

END = "the capture ends here"

# Each RC opcode that a perftest run must show, by its number in the InfiniBand specification.
SEND, WRITE, READ = {0, 1, 2}, {6, 7, 8}, {12, 13, 14, 15}
ACKNOWLEDGE, ATOMIC_ACKNOWLEDGE, FETCH_ADD = 17, 18, 20
SIZE = 5001


@contextlib.contextmanager
def capture(host, other):
    """Captures RoCE on a veth pair, packet by packet: batches are split as a NIC without offload would have it."""
    for end in host, other:
        end.run("ethtool", "--offload", end.interface, "tx-udp-segmentation", "off", root=True)
    path = host.directory / "capture.pcap"
    dumpcap = host.spawn("dumpcap", "-qP", "-i", host.interface, "-f", "udp", "-w", path, root=True)
    dumpcap.wait_for_output("File: ")
    yield path
    host.run("bash", "-c", f"echo {END} >/dev/udp/{other.address}/9")
    dumpcap.wait_for(lambda: END.encode() in path.read_bytes(), "writing the last packet")
    dumpcap.signal(signal.SIGINT)
    dumpcap.wait()


def tshark(host, path, shown, field):
    # The payloads are not the storage protocols that tshark would guess at.
    options = ["-o", "infiniband.try_heuristic_first:FALSE", "--disable-heuristic", "eth_over_ib"]
    command = ["tshark", "-r", path, *options, "-Y", f"udp.dstport == 4791 && ({shown})", "-T", "fields", "-e", field]
    return host.run(*command, root=True).stdout.split()


@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
def test_packets_decode_as_roce(veth, ipv6):
    left, right = veth
    with capture(left, right) as path:
        for program in "ib_send_bw", "ib_write_bw", "ib_read_bw":
            perftest(program, left, right, "-s", SIZE, iterations=5, ipv6=ipv6)
        perftest("ib_atomic_bw", left, right, iterations=5, ipv6=ipv6)

    opcodes = set(map(int, tshark(left, path, "ipv6" if ipv6 else "ip", "infiniband.bth.opcode")))
    # Timing decides whether there are tail probes.
    assert opcodes - {WRITE_ONLY} == SEND | WRITE | READ | {ACKNOWLEDGE, ATOMIC_ACKNOWLEDGE, FETCH_ADD}
    assert tshark(left, path, "!infiniband || _ws.malformed", "frame.number") == []
    assert set(tshark(left, path, "infiniband.bth.opcode == 6", "infiniband.reth.dmalen")) == {str(SIZE)}

    # scapy has no ICRC for IPv6; Soft-RoCE checks ours in test_soft_roce.py.
    if not ipv6:
        packets = [packet for packet in rdpcap(str(path)) if BTH in packet]
        assert any(packet[IP].id != 0 for packet in packets), "no batch was sent"
        for packet in packets:
            assert packet[BTH].compute_icrc(None) == raw(packet)[-4:], packet.summary()


def linux_source_port(label):
    return (label & 0x3FFF) ^ ((label & 0xFC000) >> 14) | 0xC000


def linux_flow_label(local_qp, remote_qp):
    product = local_qp * remote_qp
    product ^= product >> 20
    return (product ^ product >> 40) & 0xFFFFF


def test_each_qp_has_the_source_port_that_linux_would_give_it(veth):
    left, right = veth
    with capture(left, right) as path:
        perftest("ib_write_bw", left, right, "-s", 8, "-q", 1, iterations=5)
        perftest("ib_write_bw", left, right, "-s", 8, "-q", 1, iterations=5)
    packets = [packet for packet in rdpcap(str(path)) if BTH in packet]
    qps_by_port = {}
    for packet in packets:
        qps_by_port.setdefault(packet["UDP"].sport, set()).add(packet[BTH].dqpn)
    assert sum(map(len, qps_by_port.values())) == 4
    # One in 16,384 runs gives both connections one port.
    for port, qps in qps_by_port.items():
        assert len(qps) == 4 or port == linux_source_port(linux_flow_label(*qps))


@pytest.mark.parametrize("test", ["write-bw", "read-bw", "send-bw"])
def test_a_path_that_drops_batches_carries_the_data_all_the_same(veth, built, test):
    left, right = veth
    # The veth passes a batch whole, and no single packet is this long.
    rule = "type filter hook ingress device {} priority 0; udp dport 4791 meta length > 1500 counter drop"
    for end in veth:
        end.run("nft", f"table netdev batches {{ chain ingress {{ {rule.format(end.interface)}; }}; }}", root=True)
    ferroce_perf(built.ferroce, test, left, right, "--size=64K", "--iters=200")

    # Without the fallback, each of the 12,800 packets would cost a batch.
    assert 0 < sum(end.dropped("batches") for end in veth) < 2000


@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
def test_spliced_batches_arrive_whole(veth, built, ipv6):
    """One long batch in 32 is spliced at least, so that it can be timed."""
    left, right = veth
    for test in "write-bw", "read-bw":
        report = ferroce_perf(built.ferroce, test, left, right, "--size=256K", "--iters=200", ipv6=ipv6)
        # Retransmissions would hide a bad batch. A busy machine may cause a few among the 51,200 packets.
        assert report["results"][0]["retransmissions"] < 500, report
