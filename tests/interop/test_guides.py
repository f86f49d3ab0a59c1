"""Runs the commands of the guides as a reader would: in order, as an ordinary user, in a copy of the repository."""

import re
import shutil
import subprocess

import pytest

from harness import REPOSITORY, manual
from harness.needs import PATH

GUIDES = ["first-steps", "ci", "cluster", "debugging", "api", "hardware", "laboratory", "options", "scenarios"]
PAGES = ["README.md", *(f"docs/{name}.md" for name in GUIDES)]

# The tests build no Rust, so this runs what cargo has built already.
CARGO = """#!/bin/bash
words=" $* "
shopt -s extglob
words=${words// @(--release|--quiet|-q|--locked)/}
[[ $words =~ ^\\ (run|build)\\ (.*--example\\ ([a-z_-]+)|--\\ ) ]] || { echo "cargo $*: not prebuilt" >&2; exit 127; }
[[ ${BASH_REMATCH[1]} == run ]] || exit 0
program=${BASH_REMATCH[3]:+$CHECKOUT/target/release/examples/${BASH_REMATCH[3]}}
while (($#)) && [[ $1 != -- ]]; do shift; done
exec "${program:-ferroce}" "${@:2}"
"""


def prepare(directory, built, text):
    """Puts the repository's files and the programs that the page names there, and returns the reader's variables."""
    for name in subprocess.check_output(["git", "ls-files"], cwd=REPOSITORY, text=True).splitlines():
        if (REPOSITORY / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, directory / name)
    programs, examples = directory / "target/release", directory / "target/release/examples"
    examples.mkdir(parents=True)
    (programs / "ferroce").symlink_to(built.ferroce)
    (programs / "cargo").write_text(CARGO)
    (programs / "cargo").chmod(0o755)
    for name in set(re.findall(r"--example ([a-z_-]+)", text)):
        file = f"lib{name}.so" if f"lib{name}.so" in text else name
        (examples / file).symlink_to(built.example(file))
    subprocess.run(["chown", "-hR", "nobody", directory], check=True)
    # Others may write to a host's directory, which ferroce would refuse for its cache.
    directory.chmod(0o755)
    return {"PATH": f"{programs}:{PATH}", "CHECKOUT": str(directory)}


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_work(host, built, page):
    blocks = [block for block in manual.blocks(REPOSITORY / page) if "not run" not in block.marks]
    env = prepare(host.directory, built, "".join(block.text for block in blocks))
    for block in blocks:
        if "file" in block.marks:
            (host.directory / block.marks["file"]).write_text(block.text)
        elif block.language == "sh":
            result = host.run("bash", "-ec", block.text, env=env, check=False)
            assert result.status == int(block.marks.get("status", 0)), f"{block.place}\n{result}"
        elif block.language == "console":
            script, shown = manual.session(block.text)
            result = host.run("bash", "-c", f"exec 2>&1\n{script}", env=env, check=False)
            lacking = manual.missing_from(result.stdout, shown)
            assert lacking is None, f"{block.place} shows what was not printed:\n{lacking}\n{result}"
        else:
            assert block.language not in ("bash", "shell", ""), f"{block.place}: write sh, console or text"


def test_output_that_differs_is_noticed():
    _, shown = manual.session("$ ferroce status\nQP 17 is\n  ready ... since 1.5 s\n")
    assert manual.missing_from("QP 4242 is ready and idle since 3 s", shown) is None
    assert manual.missing_from("QP 4242 is broken since 3 s", shown)
    assert manual.missing_from("since 3 s QP 4242 is ready", shown)
