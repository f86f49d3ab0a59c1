"""What a test needs from the machine, and what happens where it is absent."""

import os
import shutil
from pathlib import Path
from typing import NoReturn

import pytest

REPOSITORY = Path(__file__).resolve().parents[3]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", REPOSITORY / "target"))

# The caller's own PATH may lead to directories that an unprivileged user cannot enter.
PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


def missing(reason: str) -> NoReturn:
    """Skip the test; in CI, where everything must be present, fail it."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def need(*programs: str) -> None:
    """Require installed programs."""
    for program in programs:
        if shutil.which(program, path=PATH) is None:
            missing(f"{program} is not installed")


def conda(name: str) -> Path:
    """Require an environment from conda-forge. It lies in cargo's directory, which perhaps only root can enter."""
    prefix = TARGET / "conda" / name
    if not (prefix / "bin").exists():
        missing(f"{prefix} does not exist; `.ci/run install` makes it")
    return prefix


def shared(name: str) -> Path:
    """Require a public test file that is kept outside the repository."""
    if os.environ.get("FERROCE_SHARED") == "none":
        pytest.skip("FERROCE_SHARED says that the public files are absent")
    path = Path(os.environ.get("FERROCE_SHARED", REPOSITORY.parent / "shared")) / name
    if not path.exists():
        missing(f"{path} does not exist (FERROCE_SHARED names its directory)")
    return path
