"""`ferroce sim` with plug-ins, which cargo's own tests cannot build."""

import json
import shutil
import subprocess

import pytest

SCENARIO = """version = 1
topology = { kind = "leaf-spine", leaves = 2, spines = 4, hosts_per_leaf = 2 }
switch.trim = true
cable.s0-s2.rate = "10Gbps"
workload = { kind = "permutation", shift = 2, size = "1MB" }
transport.cc = "nscc"
"""


@pytest.fixture
def sim(built, tmp_path):
    """Runs a scenario that lies beside the example plug-ins, from the directory above."""
    home = tmp_path / "lab"
    home.mkdir()
    for role in ("chooser", "controller"):
        shutil.copy(built.example(f"lib{role}_plugin.so"), home / f"{role}.so")

    def run(keys, *args):
        (home / "s.toml").write_text(SCENARIO + keys)
        command = [built.ferroce, "sim", "lab/s.toml", "--json", *args]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False, timeout=120)

    return run


def test_a_sweep_over_plug_ins_and_their_parameters_has_their_own_names(sim):
    done = sim('sweep.transport = { multipath = ["oblivious", "./chooser.so"], resting.rest = ["0us", "1ms"] }')
    assert done.returncode == 0, done.stderr
    runs = json.loads(done.stdout)["runs"]
    names = ["oblivious", "oblivious", "resting", "resting"]
    assert [(run["sweep"]["transport.multipath"], run["multipath"]) for run in runs] == [(name, name) for name in names]
    unused, also_unused, restless, resting = (run["trims"] for run in runs)
    assert unused == also_unused
    assert resting < restless


def test_a_setting_names_a_plug_in_from_the_working_directory(sim):
    done = sim('transport.multipath = "reps"', "--set", "transport.cc=nscc,lab/controller.so")
    assert done.returncode == 0, done.stderr
    built_in, plug_in = json.loads(done.stdout)["runs"]
    assert (built_in["controller"], plug_in["controller"]) == ("nscc", "controller_plugin")
    assert built_in["time_ns"] != plug_in["time_ns"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('transport.multipath = "./chooser.so"\ntransport.resting.rets = 0', ":8: transport.resting.rets: unknown key"),
        ('transport.multipath = "./chooser.so"\ntransport.resting.rest = "1KB"', ':8: transport.resting.rest: "1KB"'),
        ('transport.multipath = "./chooser.so"\ntransport.rested.rest = 0', 'did you mean "resting"'),
        ('transport.multipath = "./controller.so"', ":7: transport.multipath: "),
        ('sweep.transport.multipath = [\n"reps",\n"./absent.so"]', ":9: transport.multipath: "),
    ],
)
def test_a_wrong_plug_in_gets_its_line_before_anything_runs(sim, keys, message):
    done = sim(keys)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
