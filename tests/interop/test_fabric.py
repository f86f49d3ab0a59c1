"""`ferroce cluster --fabric`, as an ordinary user. The tests read the fabric's counters, and time nothing."""

import json
import sys
from pathlib import Path

import pytest

from harness import need

HERE = Path(__file__).parent
LINKS = 'link = { rate = "200Mbps", delay = "50us" }\ntransport.mtu = 4096'
# Leaves s0 and s1, and spines s2 to s5.
LEAF_SPINE = f'topology = {{ kind = "leaf-spine", leaves = 2, spines = 4, hosts_per_leaf = 2 }}\n{LINKS}'
DUMBBELL = f'topology = {{ kind = "dumbbell", left = 1, right = 1 }}\n{LINKS}\ntrunk.rate = "20Mbps"'
# What follows the launcher only selects RDMA. Debian's Open MPI would use TCP.
OPEN_MPI = "mpirun.openmpi --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_NET_DEVICES=ferroce0:1"
COMPILERS = {OPEN_MPI: "mpicc", "mpiexec.mpich": "mpicc.mpich"}
# QP timeouts. With the first, a request fails at once; with the second, after 17 s.
IMPATIENT, PATIENT = 12, 19


class Fabric:
    """Runs a shell script on a scenario's hosts."""

    def __init__(self, host, built):
        self.host, self.built = host, built

    def command(self, scenario, script, *options):
        (self.host.directory / "fabric.toml").write_text(f"version = 1\n{scenario}\n")
        start = [self.built.ferroce, "cluster", "--fabric", "fabric.toml", "--report", "report.json"]
        return [*start, *options, "--", "sh", "-ec", script]

    def run(self, scenario, script, *options, check=True):
        result = self.host.run(*self.command(scenario, script, *options), timeout=300, check=check)
        self.report = json.loads((self.host.directory / "report.json").read_text())
        self.links = {(link["from"], link["to"]): link for link in self.report["fabric"]["links"]}
        return result

    def alltoall(self, scenario, ranks, arguments, *options, launcher="mpiexec.mpich"):
        need(launcher.split()[0])
        program = self.built.c_program(HERE / "clients/alltoall.c", compiler=COMPILERS[launcher])
        script = f"{launcher} -n {ranks} {program} {arguments}"
        result = self.run(scenario, script, "--fail-on", "failed-request", *options)
        assert "all results are right" in result.stdout

    def total(self, name):
        return sum(link[name] for link in self.links.values())

    def uplinks(self, leaf):
        return [link["bytes"] for (sender, to), link in self.links.items() if sender == leaf and to.startswith("s")]


@pytest.fixture
def fabric(host, built):
    return Fabric(host, built)


@pytest.fixture
def steps(built):
    """A script that starts a server on host1, and the start of its client's command."""
    steps = built.c_program(HERE / "clients/steps.c")
    return f"mkfifo lines; ferroce on host1 {steps} >lines & read listening <lines\n{steps} host1"


def test_one_path_for_each_qp_loads_the_spines_unevenly(fabric):
    # Each leaf sends four flows, which cannot share three spines evenly.
    fabric.alltoall(LEAF_SPINE.replace("spines = 4", "spines = 3"), 4, "250000 1")
    for leaf in "s0", "s1":
        assert max(fabric.uplinks(leaf)) > 0.45 * sum(fabric.uplinks(leaf)) > 0.45 * 4 * 250_000


def test_spraying_loads_every_spine(fabric):
    fabric.alltoall(LEAF_SPINE, 4, "250000 1", "--multipath", "oblivious", launcher=OPEN_MPI)
    for leaf in "s0", "s1":
        assert min(fabric.uplinks(leaf)) > 0.08 * sum(fabric.uplinks(leaf)) > 0.08 * 4 * 250_000


def test_a_sprayed_all_to_all_survives_a_spine_that_the_switches_keep_using(fabric):
    scenario = f'{LEAF_SPINE}\nswitch.reroute = false\ntransport.multipath = "reps"'
    fabric.alltoall(scenario, 4, "100000 1 'ferroce fault link-down s2'")
    assert fabric.links["s0", "s2"]["lost"] > 0
    assert fabric.links["s1", "s2"]["lost"] > 0


def test_trimmed_packets_are_sent_again(fabric):
    switch = 'switch = { trim = true, pfc = false, queue_limit = "20KB" }'
    fabric.alltoall(f'{DUMBBELL}\n{switch}\ntransport.multipath = "oblivious"', 2, "100000 1")
    counters = fabric.report["counters"]
    assert counters["retransmitted_pkts"] >= fabric.total("trims") / 2 > 0
    assert counters["rx_icrc_encapsulated"] == 0


def test_marks_reach_the_scenarios_controller(fabric):
    fabric.alltoall(f'{DUMBBELL}\ntransport.cc = "dcqcn"\nswitch.ecn.pmax = 1', 2, "200000 1")
    counters = fabric.report["counters"]
    assert 0 < counters["np_ecn_marked_roce_packets"] <= fabric.total("marks")
    assert counters["rp_cnp_handled"] > 0


def test_pfc_pauses_hosts_and_loses_nothing(fabric):
    fabric.alltoall(f'{DUMBBELL}\nswitch.pfc.threshold = "8KB"', 2, "200000 1")
    assert fabric.links["h0", "s0"]["pauses"] > 0
    assert fabric.links["s0", "s1"]["peak_queue_bytes"] < 30_000
    assert fabric.total("drops") == fabric.total("lost") == 0


def test_an_event_cuts_a_link_and_link_up_mends_it(fabric, steps):
    scenario = f'{DUMBBELL}\nswitch.reroute = false\nevent = {{ at = "0s", link = "s0-s1", up = false }}'
    mend = "(until ferroce status --json | grep -q '\"lost\": [1-9]'; do :; done; ferroce fault link-up s1-s0) &"
    assert fabric.run(scenario, f"{mend}\n{steps} {PATIENT} connect send wait").stdout == "success\n"
    assert fabric.links["s0", "s1"]["lost"] > 0


def test_partitions_cut_roce_and_tcp(fabric, built, steps):
    reach = f"{sys.executable} {built.stage(HERE / 'reach.py')} 'partition host2,host3: 01 23' 'heal: 0123'"
    script = f"{reach}\n{steps} {IMPATIENT} connect 'ferroce fault partition host1' send wait"
    result = fabric.run(LEAF_SPINE, script)
    assert result.stdout == "transport retry counter exceeded\n"
    assert "`ferroce fault partition host1` has cut 10.0.0.1 off from 10.0.0.2" in result.stderr


def test_a_fabric_too_fast_for_the_machine_says_so(fabric, steps):
    scenario, script = 'topology = { kind = "star", hosts = 2 }', f"{steps} {PATIENT} connect send wait"
    result = fabric.run(scenario, script, "--quiet", "--fail-on", "slow-fabric", check=False)
    assert (result.status, result.stdout) == (1, "success\n")
    assert "could not keep up with the fabric, so this run is distorted" in result.stderr
    assert not fabric.report["fabric"]["kept_up"]


def test_status_shows_the_links_from_outside(fabric, host, built, steps):
    script = f"mkfifo end; {steps} {PATIENT} connect send wait 'read word <end'"
    running = host.spawn(*fabric.command(DUMBBELL, script, "--port", 4999))
    running.wait_for_output("success")
    assert "s0 -> s1" in host.run(built.ferroce, "status").stdout
    (host.directory / "end").write_text("\n")
    running.wait()
