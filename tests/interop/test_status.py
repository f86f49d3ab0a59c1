"""`ferroce status` shows why a program is stuck, to an ordinary user at a second terminal."""

import json
import re
import sys
from pathlib import Path

import pytest

from harness import REPOSITORY, both_links, wait_until

HERE = Path(__file__).parent
USER, OTHER_USER = 65534, 65533
UNANSWERED = "has not answered"


class Machine:
    """A PID namespace on a host, so that `ferroce status` finds only the processes of one test."""

    def __init__(self, host, built):
        self.host, self.ferroce = host, built.ferroce
        init = ["sh", "-c", "echo ready; exec sleep infinity"]
        holder = host.spawn("unshare", "--pid", "--kill-child", "--mount-proc", *init, root=True)
        holder.wait_for_output("ready")
        self.init = Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text().strip()

    def spawn(self, *command, user=USER):
        enter = ["nsenter", "--target", self.init, "--pid", "--mount", "env", f"--chdir={self.host.directory}"]
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
        return self.host.spawn(*enter, *become, *command, root=True)

    def start(self, *command, options=()):
        return self.spawn(*self.host.rdma(*command, options=options))

    def status(self, *options, user=USER):
        return self.spawn(self.ferroce, "status", *options, user=user).wait().stdout

    def shows(self, *patterns):
        """Wait until the text has all of these, and return the processes in the JSON."""
        wait_until(lambda: has_all(self.status(), patterns), f"a status with {patterns}")
        looks = []
        # On a loaded machine a process may miss a look.
        wait_until(lambda: looks.append(self.status("--json")) or UNANSWERED not in looks[-1], "every answer")
        return json.loads(looks[-1])["processes"]


@pytest.fixture
def machine(host, built):
    return Machine(host, built)


def has_all(text, patterns):
    return all(re.search(pattern, text) for pattern in patterns)


def only_qp(process):
    (qp,) = (qp for device in process["devices"] for qp in device["qps"])
    return qp


def fields(value, path=""):
    if isinstance(value, list):
        return {field for member in value for field in fields(member, f"{path}[]")}
    if isinstance(value, dict):
        return {field for name in value for field in [f"{path}.{name}", *fields(value[name], f"{path}.{name}")]}
    return set()


@both_links
def test_a_send_that_waits_for_a_receive_is_shown_at_both_ends(machine, mistakes):
    machine.start(mistakes, "no_receive_for_ever")
    sender, receiver = machine.shows(
        "the SEND with wr_id 9 waits for the peer to post a receive", "message waits for this program to post a receive"
    )
    ours, theirs = only_qp(sender), only_qp(receiver)
    assert [ours[name] for name in ("type", "state", "sends", "waits_for")] == ["RC", "RTS", 1, "peer-receive"]
    assert [theirs[name] for name in ("sends", "receives", "waits_for")] == [0, 0, "receive"]
    assert ours["peer"] == {"qp_num": theirs["qp_num"], "address": "127.0.0.1", "pid": receiver["pid"]}


@pytest.mark.parametrize(
    ("scenario", "why", "armed", "unpolled"),
    [
        ("never_armed", "holds 1 completion and is not armed", "no", 1),
        ("armed_late_in_epoll", "holds 1 completion that came before it was armed", "yes", 1),
        ("sleeps_for_unsignaled", r"none is signaled[^$]*no work is posted", "yes", 0),
    ],
)
def test_a_sleep_that_no_event_will_end_is_shown(machine, mistakes, scenario, why, armed, unpolled):
    machine.host.link = "auto"
    machine.start(mistakes, scenario)
    (process,) = machine.shows("a thread sleeps", why)
    (cq,) = process["devices"][0]["cqs"]
    assert (cq["armed"], cq["unpolled"], cq["has_sleeper"]) == (armed, unpolled, True)


def test_a_stopped_peer_is_named_and_its_qps_are_listed(machine, mistakes):
    machine.host.link = "auto"
    machine.start(mistakes, "request_to_stopped_peer")
    running, stopped = machine.shows("RDMA_WRITE with wr_id 9 .* waits for an answer; .*is stopped", ": stopped by")
    assert [(process["stopped"], process["error"]) for process in (running, stopped)] == [(False, None), (True, None)]
    assert f"process {stopped['pid']} (mistakes)" in only_qp(running)["waiting"]
    assert (only_qp(stopped)["state"], only_qp(stopped)["peer"]["pid"]) == ("RTS", running["pid"])


def test_a_process_answers_again_once_it_is_continued(machine, mistakes):
    machine.start(mistakes, "never_armed")
    (process,) = machine.shows("a thread sleeps")
    for name, pattern in ("STOP", ": stopped by"), ("CONT", "a thread sleeps"):
        machine.spawn("sh", "-c", f"kill -{name} {process['pid']}").wait()
        assert [process["stopped"] for process in machine.shows(pattern)] == [name == "STOP"]


def test_a_partition_is_named_from_inside_and_outside_the_cluster(machine, built):
    steps = built.c_program(HERE / "clients/steps.c")
    look = f'while ferroce status --json | tee inside | grep "{UNANSWERED}"; do :; done'
    inside = f"{look}; ferroce fault port-down host1:ferroce0; echo looked"
    script = f"""
        mkfifo lines; ferroce on host1 {steps} >lines & read listening <lines
        {steps} host1 30 connect 'ferroce fault partition host1' send '{inside}' wait
    """
    cluster = machine.spawn(built.ferroce, "cluster", "--hosts", 2, "--nics", 2, "--", "sh", "-ec", script)
    cluster.wait_for_output("looked")
    cause = "waits for an answer; `ferroce fault partition host1` has cut 10.0.0.1 off from 10.0.0.2"
    outside = machine.shows(
        cause, "ferroce0 at 10.0.0.2, DOWN", "ferroce1 at 10.0.1.2, ACTIVE", "listens on 0.0.0.0:7471"
    )
    for processes in json.loads((machine.host.directory / "inside").read_text())["processes"], outside:
        server, client = processes
        assert (server["host"], client["host"]) == ("host1", "host0")
        assert cause in only_qp(client)["waiting"]
        assert only_qp(client)["peer"]["pid"] == server["pid"]

    # Watching ends with its reader, which takes the first look that has all rates.
    watch = machine.spawn("sh", "-c", f"{built.ferroce} status --json --watch | grep -m 1 -v '\"rates\":null'").wait()
    found = fields(json.loads(watch.stdout))
    table = (REPOSITORY / "docs/options.md").read_text().split("| Object | Field |")[1].split("\n\n")[0]
    names = {field.rpartition(".")[2] for field in found}
    assert names >= {name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)`", row.split("|")[2])}
    assert names <= set(re.findall(r"`(\w+)`", table))


def test_a_connection_that_is_not_accepted_is_shown(machine, mistakes):
    machine.start(mistakes, "server_never_accepts", "stay")
    machine.shows("from 127.0.0.1 is waiting for this process to read it", "is waiting: the server's device has")


def test_watching_shows_which_qps_move(machine, mistakes):
    machine.start(mistakes, "never_armed")
    machine.shows("a thread sleeps")
    machine.start("ibv_rc_pingpong", "-g", 0, "-e", "-n", 10**9)
    machine.shows("ibv_rc_pingpong")
    machine.start("sh", "-c", f"until ibv_rc_pingpong -g 0 -e -n {10**9} 127.0.0.1; do sleep 0.1; done")
    watch = machine.spawn(machine.ferroce, "status", "--watch")
    watch.wait_for_output(r"\(ibv_rc_pingpong\).*\n.*\n +QP .*; out [1-9][^,]*B/s, in [1-9]")
    watch.wait_for_output(r"\(mistakes\).*\n.*\n +QP .*; out 0 B/s, in 0 B/s")


# Holds the device's thread alone, as a debugger in non-stop mode can.
HOLD = """
import ctypes, pathlib, signal
SEIZE, INTERRUPT = 0x4206, 0x4207
for name in pathlib.Path("/proc/{pid}/task").glob("*/comm"):
    if name.read_text() == "ferroce\\n":
        for request in SEIZE, INTERRUPT:
            assert ctypes.CDLL(None).ptrace(request, int(name.parent.name), None, None) == 0
signal.pause()
"""


def test_a_process_that_does_not_answer_is_given_up_on(machine, mistakes):
    machine.start(mistakes, "never_armed")
    (process,) = machine.shows("a thread sleeps")
    machine.spawn(sys.executable, "-c", HOLD.format(pid=process["pid"]), user=0)
    patterns = [UNANSWERED, f"QP {only_qp(process)['qp_num']} RC RTS -> "]
    wait_until(lambda: has_all(machine.status(), patterns), "the process to be given up on")


INQUIRE = r"""
import os, re, socket
name = re.search(r"@(ferroce/1/\S+)", open("/proc/net/unix").read())[1]
line, file = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), os.memfd_create("answer")
line.connect("\0" + name)
socket.send_fds(line, [b"\0"], [file])
line.recv(1)
print(os.fstat(file).st_size > 0)
"""


def test_another_user_is_shown_nothing_and_gets_no_answer(machine, mistakes):
    assert json.loads(machine.status("--json")) == {"processes": []}
    machine.start(mistakes, "never_armed")
    machine.shows("a thread sleeps")
    assert machine.status(user=OTHER_USER) == f"No process of user {OTHER_USER} has a soft device open.\n"
    answered = [machine.spawn(sys.executable, "-c", INQUIRE, user=user).wait().stdout for user in (USER, OTHER_USER)]
    assert answered == ["True\n", "False\n"]
