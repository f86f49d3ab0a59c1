"""What docs/limits.md#security promises, of packets that no device made and of other users."""

import json
import re
import shutil
import signal
from pathlib import Path

import pytest

import packets
from harness.namespace import NOBODY

HERE = Path(__file__).parent
PAGE = 4096
DATA, MARK = b"\xee" * 64, b"\x01" * 4
STRANGER = "198.51.100.99"
OTHER_USER = ["setpriv", f"--reuid={NOBODY - 1}", f"--regid={NOBODY - 1}", "--clear-groups"]


class Target:
    """clients/target.c on one host, offering its QPs to the other."""

    def __init__(self, veth, built):
        self.host, self.peer = veth
        self.sender = ["python3", built.stage(HERE / "packets.py")]
        program = built.c_program(HERE / "clients/target.c")
        self.process = self.host.spawn(*self.host.rdma(program, self.peer.address, options=["--quiet"]))
        self.offer = json.loads(self.process.wait_for_output(r"\{.*\}")[0])

    def send(self, *arguments, source=None):
        self.peer.run(*self.sender, source or self.peer.address, self.host.address, *arguments, timeout=300)

    def memory(self):
        return (self.host.directory / "memory").read_bytes()

    def settle(self):
        """Has a mark placed at the end of the writable page, after every packet sent so far."""
        offer = self.offer
        mark = packets.write(offer["uc"], 0, offer["address"] + PAGE - len(MARK), offer["key"], MARK, packets.UC)

        def is_marked():
            self.send("exact", mark.hex())
            return self.memory()[: 2 * PAGE].endswith(MARK)

        self.process.wait_for(is_marked, "placing the mark")

    def datagrams(self):
        """How many came from the other host, less those that the socket had no room for."""
        names, values = re.findall(r"^Udp: (.*)", self.host.run("cat", "/proc/net/snmp").stdout, re.MULTILINE)
        lost = int(dict(zip(names.split(), values.split(), strict=True))["RcvbufErrors"])
        return int(self.host.run("cat", "/sys/class/net/veth0/statistics/rx_packets").stdout) - lost

    def heap_kib(self):
        return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1])


@pytest.fixture
def target(veth, built):
    return Target(veth, built)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"source": STRANGER},
        {"qp": "busy"},
        {"tag": 1},
        {"key": "read_only_key"},
        {"key": "foreign_key"},
        {"offset": -4},
        {"offset": PAGE - 60},
        {"psn": 1},
        {"psn": -1},
    ],
    ids=str,
)
def test_only_a_write_that_is_right_in_everything_is_placed(target, change):
    case = {"source": None, "qp": "rc", "key": "key", "tag": 0, "offset": 0, "psn": 0} | change
    offer = target.offer
    target.peer.ip(f"address add {STRANGER}/24 dev veth0")
    key = offer["foreign_key" if case["qp"] == "busy" else case["key"]] ^ case["tag"]
    write = packets.write(offer[case["qp"]], case["psn"], offer["address"] + case["offset"], key, DATA)
    target.send("exact", write.hex(), source=case["source"])
    target.settle()
    placed = b"" if change else DATA
    assert target.memory() == bytes(PAGE) + placed.ljust(PAGE - len(MARK), b"\0") + MARK + bytes(PAGE)


def test_a_million_mutants_harm_no_other_transfer_and_cost_no_memory(target):
    target.process.signal(signal.SIGUSR1)
    offer = json.dumps(target.offer)
    target.send("mutants", offer, 100_000)
    before = target.heap_kib()
    for _ in range(4):
        if target.datagrams() < 1_050_000:
            target.send("mutants", offer, 1_000_000)
    arrived, after = target.datagrams(), target.heap_kib()
    target.process.signal(signal.SIGTERM)
    writes, received = map(
        int, re.search(r"(\d+) WRITEs checked, (\d+) messages", target.process.wait().stdout).groups()
    )
    print(f"{arrived} mutants, {writes} WRITEs checked, {received} messages received, {before} KiB to {after} KiB")

    assert arrived >= 1_050_000
    assert writes > 1000
    assert received > 1000, "the mutants did not get as far as the QPs"
    assert after - before < 1024
    memory = target.memory()
    assert any(memory[PAGE : 2 * PAGE])
    assert not any(memory[:PAGE] + memory[2 * PAGE :])


def like_tmp(host):
    """Makes the host's directory one that all users share, and returns the variables that put ferroce's files there."""
    host.directory.chmod(0o1777)
    return {"HOME": "/nonexistent", "TMPDIR": str(host.directory)}


@pytest.mark.parametrize("link", ["auto"])
def test_another_user_reads_none_of_a_runs_state(host):
    pingpong = "stdbuf -oL ibv_rc_pingpong -g 0 -e -n 100000000"
    script = f"ls /sys/class/infiniband; {pingpong} & until ss -tln | grep -q 18515; do :; done; {pingpong} 127.0.0.1"
    command = host.rdma("sh", "-c", script, options=["--expect-traffic"])
    run = host.spawn("sh", "-c", 'umask 0; exec "$@"', "-", *command, env=like_tmp(host))
    run.wait_for_output(r"(?s)remote address.*remote address")

    def files(*user):
        return host.run(*user, "find", ".", "-type", "f", "-readable", root=True, check=False).stdout

    assert "libferroce-shim.so" in files()
    assert ".final" in files()
    assert files(*OTHER_USER) == ""
    assert run.running


def test_another_user_cannot_plant_a_library(host):
    where, env = host.rdma("printenv", "LD_LIBRARY_PATH"), like_tmp(host)
    cache = Path(host.run(*where, env=env).stdout.strip())
    assert cache.is_relative_to(host.directory)
    plant = [*OTHER_USER, "sh", "-c", f"umask 0; mkdir -p {cache} && echo planted >{cache}/libibverbs.so.1"]
    assert host.run(*plant, root=True, check=False).status != 0

    # Nor by coming first.
    shutil.rmtree(cache.parent)
    host.run(*plant, root=True)
    chosen = host.run(*where, env=env)
    assert chosen.stderr == ""
    assert not Path(chosen.stdout.strip()).is_relative_to(host.directory)
    refused = host.run(*where, env={"FERROCE_CACHE_DIR": str(cache.parent)}, check=False)
    assert refused.status == 1
    assert "belongs to another user" in refused.stderr
