"""What holds between processes of one host, however they are scheduled. The scenarios are in clients/core.c."""

import re
from pathlib import Path

import pytest

from harness import missing

SOURCE = Path(__file__).parent / "clients" / "core.c"
SCENARIOS = re.findall(r"SCENARIO\((\w+)\)", SOURCE.read_text())
# Only root's userfaultfd holds up the kernel's accesses too.
NEEDS_USERFAULTFD = "no_write_lands_after_deregistration"
UNAVAILABLE = 77


@pytest.fixture
def link():
    return "auto"


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(host, built, scenario):
    command = host.rdma(built.c_program(SOURCE), scenario)
    result = host.run(*command, root=scenario == NEEDS_USERFAULTFD, check=False)
    if result.status == UNAVAILABLE:
        missing("the kernel refuses userfaultfd")
    result.check()


def test_strict_checks_use_lanes_too(host, built):
    host.run(*host.rdma(built.c_program(SOURCE), "a_stopped_target_never_times_out", options=["--strict"]))


def test_thousands_of_connections_at_once(host, built):
    host.run(*host.rdma(built.c_program(SOURCE.with_name("connections.c")), 5000))


@pytest.mark.parametrize("link", ["udp"])
@pytest.mark.parametrize("ending", ["_exit", "execv", "execl"])
def test_a_held_ack_leaves_though_the_receiver_ends_at_once(host, built, ending):
    host.run(*host.rdma(built.c_program(SOURCE.with_name("last_ack.c")), ending))
