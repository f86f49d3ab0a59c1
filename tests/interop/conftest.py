"""Fixtures for the interoperability tests; docs/contributing/testing.md describes them."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from harness import Built, Guest, Namespace, missing


@pytest.hookimpl(tryfirst=True)  # type: ignore[untyped-decorator]
def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    """With `-n 2 --dist loadgroup`, one worker starts on the guest's tests while the other runs the rest."""
    for item in items:
        if "guest" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("guest"))
    items.sort(key=lambda item: item.get_closest_marker("xdist_group") is None)


def _directory(parent: Path, prefix: str, mode: int) -> Path:
    path = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    path.chmod(mode)
    return path


@pytest.fixture(scope="session")
def scratch() -> Iterator[Path]:
    """Unlike pytest's own temporary directory, this one is open to other users."""
    if os.geteuid() != 0:
        missing("the interoperability tests need root, to make network namespaces")
    with tempfile.TemporaryDirectory(prefix="ferroce-interop-") as path:
        os.chmod(path, 0o755)
        yield Path(path)


@pytest.fixture(scope="session")
def built(scratch: Path) -> Built:
    return Built(_directory(scratch, "bin-", 0o755))


@pytest.fixture(scope="session")
def mistakes(built: Built) -> Path:
    return built.c_program(Path(__file__).with_name("mistakes") / "mistakes.c", "-Wno-unused-function")


@pytest.fixture
def link() -> str:
    """The link of the test's hosts. A test that is parametrized by `link`, as by `both_links`, replaces it."""
    return "udp"


@pytest.fixture
def quiet(request: pytest.FixtureRequest) -> bool:
    return request.node.get_closest_marker("quiet") is not None


@pytest.fixture
def new_host(scratch: Path, built: Built, link: str, quiet: bool) -> Iterator[Callable[[str], Namespace]]:
    """Makes named hosts that share one directory and last until the test ends."""
    directory = _directory(scratch, "test-", 0o777)
    with contextlib.ExitStack() as hosts:

        def make(name: str) -> Namespace:
            host = hosts.enter_context(contextlib.closing(Namespace(name, directory, built, link)))
            host.quiet = quiet
            return host

        yield make


@pytest.fixture
def host(new_host: Callable[[str], Namespace]) -> Namespace:
    """One host with only loopback."""
    return new_host("host")


@pytest.fixture
def veth(new_host: Callable[[str], Namespace]) -> tuple[Namespace, Namespace]:
    """Two hosts joined by a veth pair at MTU 1500."""
    left, right = new_host("left"), new_host("right")
    left.connect(right)
    return left, right


@pytest.fixture(scope="session")
def booted_guest(scratch: Path, built: Built) -> Iterator[Guest]:
    with contextlib.closing(Guest(_directory(scratch, "guest-", 0o777), built)) as guest:
        yield guest


@pytest.fixture
def guest(booted_guest: Guest, link: str, quiet: bool) -> Iterator[Guest]:
    """The Soft-RoCE guest, which boots once for the whole run. `guest.peer` is the host across its tap."""
    booted_guest.peer.link, booted_guest.peer.quiet = link, quiet
    yield booted_guest
    booted_guest.end_processes()
    booted_guest.peer.end_processes()
