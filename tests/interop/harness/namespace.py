"""Network namespaces, where programs run unprivileged on the soft device."""

import contextlib
import json
import re
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pytest

from .built import Built
from .host import Environment, Host, Word
from .needs import need
from .process import wait_until

NOBODY = 65534
ROCE_PORT = 4791
_LISTENING = 2

# Runs a test twice: through shared memory, and on the wire.
both_links = pytest.mark.parametrize("link", ["auto", "udp"])

# By bit offsets from the UDP header: a UD SEND, to QP 1, with the attribute DREQ.
_DISCONNECT_REQUEST = f"udp dport {ROCE_PORT} @th,64,8 0x64 @th,104,24 1 @th,352,16 0x15"

_HOLD = """
mount -t sysfs sysfs /sys
echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
ip link set lo up
echo ready
exec cat
"""


class Namespace(Host):
    """A host with only a loopback interface, until it is connected. Programs run as uid 65534 unless `root`.

    `link` is the soft device's, for every later command.

    The namespace has no name. A process holds it until our end of a pipe closes, so even a killed run leaves nothing.
    """

    def __init__(self, name: str, directory: Path, built: Built, link: str = "udp") -> None:
        super().__init__(name, directory)
        need("unshare", "nsenter", "setpriv", "ip")
        self._built = built
        self.link = link
        self.interface, self.address, self.address6 = "lo", "127.0.0.1", "::1"
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-ec", _HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout
        assert self._holder.stdout.readline() == b"ready\n", "cannot make a network namespace"

    def close(self) -> None:
        self.end_processes()
        self._holder.communicate()

    @property
    def device_env(self) -> Environment:
        return {"FERROCE_LINK": self.link} | ({} if self.interface == "lo" else {"FERROCE_NET": self.interface})

    def rdma(self, *command: Word, options: Sequence[Word] = ()) -> list[Word]:
        if "/" not in str(command[0]):
            need(str(command[0]))
        net = [] if self.interface == "lo" else ["--net", self.interface]
        return [self._built.ferroce, "run", "--link", self.link, *net, *options, "--", *command]

    def cm_listening(self) -> bool:
        # The soft device announces a listener by a lock on the namespace; see ferroce-soft's host/lock_registry.rs.
        inode = Path(f"/proc/{self._holder.pid}/ns/net").stat().st_ino
        offsets = re.findall(rf":{inode} (\d+) ", Path("/proc/locks").read_text())
        return any(int(offset) >> 40 & 0xF == _LISTENING for offset in offsets)

    def _enter(self, command: Sequence[str], env: Environment, root: bool) -> list[str]:
        user = [] if root else [f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        return [
            *("nsenter", f"--target={self._holder.pid}", "--net", "--mount"),
            *("setpriv", *user, "--pdeathsig=TERM"),
            *("env", f"--chdir={self.directory}", *(f"{name}={value}" for name, value in env.items())),
            *command,
        ]

    def configure(self, interface: str, number: int, mtu: int) -> None:
        """Make the interface this host's own, with the given host number in the test networks."""
        self.interface = interface
        self.address, self.address6 = addresses(number)
        self.ip(f"address add {self.address}/24 dev {interface}")
        self.ip(f"address add {self.address6}/64 dev {interface} nodad")
        self.ip(f"link set {interface} mtu {mtu} up")

    def connect(self, other: "Namespace", mtu: int = 1500) -> None:
        """Join two hosts by a veth pair, and wait until it carries packets."""
        self.ip(f"link add veth0 type veth peer name veth0 netns {other._holder.pid}")
        self.configure("veth0", 1, mtu)
        other.configure("veth0", 2, mtu)
        for host in self, other:
            host.wait_until_up()

    def wait_until_up(self) -> None:
        wait_until(lambda: "state UP" in self.ip(f"link show {self.interface}"), f"{self.interface} to come up")

    def dropped(self, table: str) -> int:
        """The sum of the counters in a netdev table of nftables."""
        items = json.loads(self.run("nft", "--json", f"list table netdev {table}", root=True).stdout)["nftables"]
        steps = [step for item in items if "rule" in item for step in item["rule"]["expr"]]
        return sum(step["counter"]["packets"] for step in steps if "counter" in step)

    @contextlib.contextmanager
    def loss(self, percent: float) -> Iterator[Callable[[], int]]:
        """Drop this share of the RoCE datagrams in each direction. Yields a function that counts the drops.

        A batch that no device has segmented yet is one datagram, and is lost whole. Disconnect requests are spared:
        a program that exits right after one never sends it again, on Linux too, and its peer would wait for ever.
        """
        drop = f"udp dport {ROCE_PORT} numgen random mod 10000 <= {round(percent * 100) - 1} counter drop"
        rule = f"{_DISCONNECT_REQUEST} accept; {drop}"
        hooks = ["ingress"] if self.interface == "lo" else ["ingress", "egress"]
        chains = "".join(
            f"chain {hook} {{ type filter hook {hook} device {self.interface} priority 0; {rule}; }}; "
            for hook in hooks
        )
        self.run("nft", f"table netdev loss {{ {chains} }}", root=True)

        try:
            yield lambda: self.dropped("loss")
        finally:
            self.run("nft", "delete table netdev loss", root=True)


def addresses(number: int) -> tuple[str, str]:
    """A host's IPv4 and IPv6 addresses, from the ranges reserved for documentation."""
    return f"198.51.100.{number}", f"2001:db8:100::{number}"
