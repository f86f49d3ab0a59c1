"""A QEMU guest with the kernel's Soft-RoCE, on a tap to a namespace."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from .built import Built
from .host import Environment, Host, Word
from .namespace import Namespace, addresses
from .needs import PATH, REPOSITORY, missing, need
from .process import Process

RXE_VM = REPOSITORY / "tests/tools/rxe-vm"
AGENT = Path(__file__).with_name("agent.py")
KEEP_CHANNEL = Path(__file__).with_name("keep_channel.c")
# Room for a path MTU of 4096.
MTU = 4200
BOOT_TIMEOUT = 300


class Guest(Host):
    """Has the device rxe0 on eth0, and runs every command as root. `peer` is the host at the tap's other end.

    It sees this machine's files through a cache, so only `directory` is fit for files that change. Commands travel
    over the tap too: a test must leave it up, and undo whatever else it changes.
    """

    device = "rxe0"

    def __init__(self, directory: Path, built: Built) -> None:
        super().__init__("guest", directory)
        need("qemu-system-x86_64")
        self.interface = "eth0"
        self.address, self.address6 = addresses(2)
        settings = {name: value for name, value in os.environ.items() if name.startswith(("RXE_VM_", "XDG_CACHE_"))}
        env = {"PATH": PATH, "HOME": str(Path.home()), **settings}
        # The first use downloads a kernel, which cannot be done from inside a namespace.
        prepared = Process("rxe-vm --prepare", [str(RXE_VM), "--prepare"], os.environ).wait(600, check=False)
        if prepared.status != 0:
            missing(prepared.output)
        self._keep_channel = built.c_program(KEEP_CHANNEL, "-shared", "-fPIC")

        self.peer = Namespace("tap", directory, built)
        self.peer.ip("tuntap add tap0 mode tap")
        self.peer.configure("tap0", 1, MTU)
        # Soft-RoCE has no flow control, and an emulated guest drains the tap slowly.
        self.peer.ip("link set tap0 txqueuelen 10000")
        command = [
            *(str(RXE_VM), "--tap", "tap0", "--addr", f"{self.address}/24", "--addr", f"{self.address6}/64"),
            *("--share", str(directory), "--", "/usr/bin/python3", "-IS", str(AGENT), "serve", self.address),
        ]
        self._machine = Process("rxe-vm", self.peer._enter(command, env, root=True), env)
        try:
            self._machine.wait_for_output("agent ready", BOOT_TIMEOUT)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.end_processes()
        self._machine.signal(signal.SIGTERM)
        self._machine.wait(check=False)
        self.peer.close()

    @property
    def device_env(self) -> Environment:
        return {"FERROCE_DEVICE": self.device}

    def rdma(self, *command: Word) -> list[Word]:
        # Without this, rping's exit status says nothing sure about its peer.
        preload = ["env", f"LD_PRELOAD={self._keep_channel}"] if "rping" in command else []
        return [*preload, *command]

    def cm_listening(self) -> bool:
        return "state LISTEN" in self.run("rdma", "resource", "show", "cm_id").stdout

    def _enter(self, command: Sequence[str], env: Environment, root: bool) -> list[str]:
        inside = ["env", f"--chdir={self.directory}", *(f"{name}={value}" for name, value in env.items()), *command]
        return self.peer._enter([sys.executable, "-IS", str(AGENT), "call", self.address, *inside], {}, root=True)
