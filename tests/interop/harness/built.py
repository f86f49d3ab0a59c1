"""The programs that cargo has built, copied to where any user and the guest can run them."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from .needs import TARGET, missing, need


def _links_libibverbs(program: Path) -> bool:
    return "libibverbs" in subprocess.run(["ldd", program], capture_output=True, text=True, check=False).stdout


class Built:
    """Finds cargo's programs, and builds none. FERROCE_TEST_PROFILE=debug takes them from the debug build."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._target = TARGET / os.environ.get("FERROCE_TEST_PROFILE", "release")

    @property
    def ferroce(self) -> Path:
        return self.stage(self._target / "ferroce")

    def example(self, name: str) -> Path:
        return self.stage(self._target / "examples" / name)

    def test(self, name: str, *, linked: bool = False, debug: bool = False) -> Path:
        """The newest binary of a test target.

        With `linked`, it is the one built with the rdma-sys feature; with `debug`, the one that `cargo test` built.
        """
        target = TARGET / "debug" if debug else self._target
        programs = [path for path in target.glob(f"deps/{name}-*") if not path.suffix]
        for program in sorted(programs, key=os.path.getmtime, reverse=True):
            if _links_libibverbs(program) == linked:
                return self.stage(program)
        missing(f"the test {name} is not built in {target}" + (" with rdma-sys" if linked else ""))

    def c_program(self, source: Path, *flags: str, compiler: str = "cc") -> Path:
        """Compile a C file against the real libibverbs and librdmacm, once for each set of flags."""
        need(compiler)
        if not Path("/usr/include/rdma/rdma_cma.h").exists():
            missing("librdmacm-dev is not installed")
        program = self._place(source.stem, source, compiler, *flags)
        if not program.exists():
            libraries = ["-Wl,--as-needed", "-lrdmacm", "-libverbs", "-pthread", "-ldl"]
            subprocess.run([compiler, "-Wall", "-Werror", "-o", program, source, *flags, *libraries], check=True)
        return program

    def stage(self, program: Path) -> Path:
        """Copy a program, once."""
        copy = self._place(program.name, program)
        if not copy.exists():
            if not program.exists():
                missing(f"{program} is not built")
            shutil.copyfile(program, copy)
            copy.chmod(0o755)
        return copy

    def _place(self, name: str, *origin: Path | str) -> Path:
        """A path of its own for each origin: programs from different sources may share a name."""
        directory = self._directory / hashlib.sha256(repr(origin).encode()).hexdigest()[:8]
        directory.mkdir(exist_ok=True)
        directory.chmod(0o755)
        return directory / name
