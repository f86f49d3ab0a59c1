"""The conformance suite, an example and `ferroce perf`, from the same binaries on Soft-RoCE and on the soft device."""

import json
import re
import subprocess
from pathlib import Path

import pytest

ON_RXE = {"FERROCE_DEVICE": "rxe0"}
ON_SOFT = {"FERROCE_DEVICE": "soft"}
# The cheapest case that opens a device.
OPEN_ONLY = "device::reports_usable_limits"
LONG = 600


def conforms(result):
    """The suite ran, and the host had every address that it needs. Returns the cases that a known gap skipped."""
    passed = re.search(r"test result: ok\. (\d+) passed", result.stdout)
    assert passed, result
    assert int(passed[1]) > 0
    assert "GID table" not in result.stdout
    return re.findall(r"^test (\S+) +\.\.\. ignored \(known gap", result.stdout, re.MULTILINE)


@pytest.fixture
def suite(built):
    return built.test("conformance")


@pytest.fixture
def spare_link(guest):
    """A second device in the guest, rxe1 on dummy1, which tests may take down."""
    script = "ip link add dummy1 up type dummy; ip address add 203.0.113.1/24 dev dummy1"
    guest.run("sh", "-ec", f"{script}; rdma link add rxe1 type rxe netdev dummy1")
    yield
    guest.run("sh", "-ec", "rdma link delete rxe1; ip link delete dummy1")


def test_the_installed_suite_on_soft_roce(guest, built):
    report = json.loads(guest.run(built.ferroce, "conformance", "--device", "rxe0", "--json", timeout=LONG).stdout)
    assert (report["device"]["name"], report["device"]["kind"], report["failed"]) == ("rxe0", "hardware", 0)
    assert report["passed"] > 10 * report["skipped"]
    assert not [case for case in report["cases"] if "GID table" in case.get("reason", "")]


def test_the_safe_apis_connections_on_the_kernels_manager(guest, built):
    tests = (built.test("api", debug=True), "connections", "--test-threads=2")
    conforms(guest.run(*tests, env={"FERROCE_TEST_DEVICE": "rxe0"}, timeout=LONG))


@pytest.mark.usefixtures("spare_link")
def test_a_container_defaults_to_its_own_address(guest, built):
    # The container's interface gets the index of dummy1, which does not make the host's entries its own.
    index = guest.run("cat", "/sys/class/net/dummy1/ifindex").stdout.strip()
    script = f"""
        ip link add decoy index {index} type dummy
        nsenter --net=/proc/$PPID/ns/net ip link add inner link dummy1 netns $$ type macvlan
        ip link set inner up
        ip address add 203.0.113.2/24 dev inner
        until "$0" devices | grep -q 203.0.113.2; do sleep 0.1; done
        "$0" devices --json"""
    listing = guest.run("unshare", "--net", "sh", "-ec", script, built.ferroce, timeout=LONG).stdout
    (device,) = [device for device in json.loads(listing)["devices"] if device["name"] == "rxe1"]
    defaults = {gid["address"]: gid["default"] for gid in device["ports"][0]["gids"]}
    assert (defaults["203.0.113.1"], defaults["203.0.113.2"]) == (False, True)


def test_the_suite_on_soft_roce_linked_through_rdma_sys(guest, built):
    # Only the filling of the function tables differs, so the slowest cases need not run twice.
    slow = ("--skip", "every_size", "--skip", "time_wait", "--skip", "backlog")
    conforms(guest.run(built.test("conformance", linked=True), *slow, env=ON_RXE, timeout=LONG))


@pytest.mark.parametrize(
    "options", [{"FERROCE_LINK": "auto"}, {}, {"FERROCE_OFFLOAD": "off"}], ids=["auto", "udp", "plain"]
)
def test_the_whole_suite_on_the_soft_device(veth, suite, options):
    host, _ = veth
    assert conforms(host.run(suite, env={**host.device_env, **ON_SOFT, **options}, timeout=LONG)) == []


def test_the_hardware_provider_over_the_stand_in(veth, suite):
    """This is the only run of its timestamps, re-registration and atomic WRITE, which Soft-RoCE lacks."""
    host, _ = veth
    assert conforms(host.run(*host.rdma(suite), env={"FERROCE_DEVICE": "stand-in:ferroce0"}, timeout=LONG)) == []


def test_the_hardware_provider_addresses_by_lid(veth, suite):
    host, _ = veth
    env = {"FERROCE_DEVICE": "stand-in:ferroce0", "FERROCE_TEST_ADDRESS": host.address}
    skipped = conforms(host.run(*host.rdma(suite, options=["--link-layer", "infiniband"]), env=env, timeout=LONG))
    assert all("ipv6" in case or "header_of_ipv4" in case for case in skipped)


@pytest.mark.parametrize("cleanup", [{}, {"RDMAV_ALLOW_DISASSOC_DESTROY": "1"}], ids=["destroy_fails", "destroy_works"])
def test_the_hardware_provider_recovers_from_a_reset(host, suite, cleanup):
    command = host.rdma(suite, "process::a_reset", options=["--fault", "reset@create_srq:1"])
    assert conforms(host.run(*command, env={"FERROCE_DEVICE": "stand-in:ferroce0", **cleanup})) == []


def test_what_the_provider_assumes_of_libmlx5():
    """These are the values in ferroce-verbs' mlx5.rs."""
    source = """
        #include <infiniband/mlx5dv.h>
        _Static_assert(sizeof(struct mlx5dv_qp_init_attr) == 40, "size");
        _Static_assert(offsetof(struct mlx5dv_qp_init_attr, create_flags) == 8, "offset");
        _Static_assert(MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS == 1, "mask");
        _Static_assert(MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE == 8, "flag");"""
    subprocess.run(["cc", "-fsyntax-only", "-xc", "-"], input=source, text=True, check=True)


def test_valgrind_finds_nothing(host, suite):
    valgrind = ("valgrind", "--quiet", "--error-exitcode=99", "--fair-sched=yes", "--leak-check=full")
    leaks = ("--show-leak-kinds=definite", "--errors-for-leak-kinds=definite")
    result = host.run(*valgrind, *leaks, suite, env=ON_SOFT, timeout=LONG)
    assert "test result: ok" in result.stdout


def test_ten_thousand_connections_leave_nothing_behind(host, suite):
    assert conforms(host.run(suite, "--ignored", env=ON_SOFT, timeout=LONG)) == []


@pytest.mark.usefixtures("spare_link")
def test_soft_roce_follows_its_interface(guest, suite):
    conforms(guest.run(suite, "interface::", env={"FERROCE_DEVICE": "rxe1", "FERROCE_TEST_INTERFACE": "dummy1"}))


def test_the_soft_device_follows_its_interface(veth, suite):
    host, _ = veth
    env = {**host.device_env, **ON_SOFT, "FERROCE_TEST_INTERFACE": host.interface}
    assert conforms(host.run(suite, "interface::", env=env, root=True)) == []


@pytest.mark.parametrize(
    ("place", "device"), [pytest.param("guest", "rxe0", marks=pytest.mark.xdist_group("guest")), ("host", "ferroce0")]
)
def test_one_binary_finds_either_device(request, built, place, device):
    host = request.getfixturevalue(place)
    assert device in host.run(built.example("register_write")).output
    perf = host.run(built.ferroce, "perf", "write-bw", "--device", device, "--size", 4096, "--iters", 200, timeout=LONG)
    assert device in perf.output


def libibverbs():
    return next(Path("/usr/lib").glob("*/libibverbs.so.1")).resolve()


def default_device_after(host, suite, mount):
    """What becomes of the default choice once a mount has hidden something."""
    command = ("unshare", "--mount", "sh", "-ec", f'mount {mount}; exec "$@"', "sh", suite, OPEN_ONLY)
    return host.run(*command, env={"FERROCE_DEVICE": "auto"}, root=True, check=False)


@pytest.mark.parametrize("hidden", ["library", "device nodes"])
def test_unusable_hardware_is_never_replaced_by_software(guest, suite, hidden):
    mount, cause = {
        "library": (f"--bind /dev/null {libibverbs()}", "libibverbs cannot be loaded"),
        "device nodes": ("-t tmpfs none /dev/infiniband", "/dev/infiniband"),
    }[hidden]
    result = default_device_after(guest, suite, mount)
    assert result.status == 1
    assert all(text in result.stderr for text in ("rxe0", cause, "FERROCE_DEVICE=soft")), result


def test_a_host_with_neither_library_nor_device_gets_software(host, suite):
    result = default_device_after(host, suite, f"--bind /dev/null {libibverbs()}")
    assert (result.status, "ferroce0 (Soft" in result.stderr) == (0, True), result


def test_the_stand_in_is_not_hardware(host, suite):
    result = host.run(*host.rdma(suite, OPEN_ONLY), env={"FERROCE_DEVICE": "hardware"}, check=False)
    assert (result.status, "stand-in" in result.stderr) == (1, True), result


@pytest.mark.usefixtures("spare_link")
def test_a_port_that_is_down_is_named(guest, suite):
    guest.ip("link set dummy1 down")
    result = guest.run(suite, OPEN_ONLY, env={"FERROCE_DEVICE": "rxe1"}, check=False)
    assert (result.status, "port 1 of rxe1 is DOWN" in result.stderr) == (1, True), result


def test_a_failed_registration_names_the_memlock_limit(guest, suite):
    limited = ("prlimit", "--memlock=524288", "setpriv", "--bounding-set=-ipc_lock")
    result = guest.run(*limited, suite, "rc::write_of_every_size", env=ON_RXE, check=False)
    assert re.search(r"1025 KiB .* RLIMIT_MEMLOCK of 512 KiB.*ENOMEM", result.stdout), result
