"""The harness itself: the other tests prove nothing unless it isolates, fails and loses packets as it says."""

import re
import signal

import pytest

from harness import both_links, pair, wait_until
from harness.programs import counted_pair

SEND_DATAGRAMS = "for i in $(seq 400); do echo >/dev/udp/{}/4791; done; true"


def test_programs_run_unprivileged_and_isolated(host):
    assert host.run("id", "-u").stdout == "65534\n"
    assert "eth0" not in host.run("ls", "/sys/class/net").stdout
    assert host.ip("route show default") == ""


@both_links
def test_programs_get_the_tests_link(host, link):
    for command in host.rdma, host.native:
        assert (host.run(*command("printenv", "FERROCE_LINK"), check=False).stdout.strip() or "auto") == link


def test_failures_and_hangs_are_reported(host):
    with pytest.raises(AssertionError, match="status 3"):
        host.run("sh", "-c", "exit 3")
    with pytest.raises(AssertionError, match="still running"):
        host.run("sleep", 60, timeout=0.1)


@pytest.mark.quiet
def test_a_quiet_test_fails_on_an_explanation(host):
    with pytest.raises(AssertionError, match="found fault"):
        host.run("sh", "-c", "echo 'ferroce: why' >&2")


def test_traffic_that_passes_the_device_by_is_noticed(host):
    server, client = ["ibv_rc_pingpong", "-g", 0, "-n", 1], ["ibv_rc_pingpong", "-g", 0, "-n", 1, host.address]
    with pytest.raises(AssertionError, match="only 8192 of 8193 bytes"):
        counted_pair(host, server, host, client, 8193)


def test_programs_of_one_name_are_kept_apart(host, built, tmp_path):
    def write(directory, name, text):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / name).write_text(text)
        return tmp_path / directory / name

    programs = [built.stage(write(f"script{n}", "same", f"#!/bin/sh\nexit {n}\n")) for n in (1, 2)]
    programs += [built.c_program(write(f"c{n}", "same.c", f"int main(void) {{ return {n}; }}\n")) for n in (3, 4)]
    assert [host.run(program, check=False).status for program in programs] == [1, 2, 3, 4]


def test_loss_drops_in_both_directions(veth):
    left, right = veth
    with left.loss(50) as dropped:
        left.run("bash", "-c", SEND_DATAGRAMS.format(right.address))
        outward = dropped()
        right.run("bash", "-c", SEND_DATAGRAMS.format(left.address))
        assert 100 < outward < 300
        assert 100 < dropped() - outward < 300


def test_loss_spares_only_disconnect_requests(veth):
    left, right = veth
    packet = r"\x64\0\0\0\0\0\0\x01" + r"\0" * 29
    with left.loss(100) as dropped:
        for attribute, drops in (r"\x15", 0), (r"\x16", 1):
            left.run("bash", "-c", f"printf '{packet}{attribute}' >/dev/udp/{right.address}/4791", check=False)
            assert dropped() == drops


def test_the_guest_relays_streams_status_signals_and_files(guest):
    result = guest.run("sh", "-c", "echo out; echo err >&2; echo text >written; exit 3", check=False)
    assert (result.stdout, result.stderr, result.status) == ("out\n", "err\n", 3)
    assert (guest.directory / "written").read_text() == "text\n"

    sleeper = guest.spawn("sh", "-c", "echo started; exec sleep 60")
    sleeper.wait_for_output("started")
    sleeper.signal(signal.SIGTERM)
    assert sleeper.wait(check=False).status == 128 + signal.SIGTERM

    sleeper = guest.spawn("sh", "-c", "echo pid $$.; exec sleep 60")
    pid = sleeper.wait_for_output(r"pid (\d+)\.")[1]
    sleeper.stop()
    wait_until(lambda: guest.run("test", "-e", f"/proc/{pid}", check=False).status, "the command to be killed")


def test_rping_in_the_guest_keeps_its_event_channel(guest):
    # Without arguments it only prints its usage.
    result = guest.run(*guest.rdma("rping"), env={"LD_DEBUG": "bindings", "LD_BIND_NOW": "1"}, check=False)
    assert re.search(r"file rping .* to \S*keep_channel.* `rdma_destroy_event_channel'", result.stderr)


def test_soft_roce_talks_to_itself(guest):
    pingpong = ["ibv_rc_pingpong", "-g", guest.gid_index(guest.address6), "-n", 10]
    _, client = pair(guest, pingpong, guest, [*pingpong, guest.address], ready=18515)
    assert "10 iters" in client.stdout
