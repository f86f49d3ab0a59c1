"""Reads the code blocks of a page of the manual. docs/contributing/testing.md says how they are marked."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

_BLOCK = re.compile(r"^((?: *<!-- .* -->\n)*) *```(\w*).*\n((?s:.*?))^ *```$", re.MULTILINE)
_MARKS = {"not run", "status", "file", "given"}


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    marks: dict[str, str]
    text: str


def blocks(page: Path) -> list[Block]:
    source, found = page.read_text(), []
    for match in _BLOCK.finditer(source):
        line = source.count("\n", 0, match.start(3))
        marks = dict(re.findall(r"<!-- ([^:\n]*):? *(.*) -->", match[1]))
        wrong = [name for name, value in marks.items() if name not in _MARKS or not value]
        assert not wrong, f"{page.name}:{line}: {wrong} must be among {sorted(_MARKS)}, each with a value"
        found.append(Block(f"{page.name}:{line}", match[2], marks, textwrap.dedent(match[3])))
    return found


def session(text: str) -> tuple[str, str]:
    """The commands of a `console` block as a script, and the output that it shows."""
    command = re.compile(r"^\$ ((?:.*\\\n|.*\n(?=> ))*.*\n)", re.MULTILINE)
    return "".join(command.findall(text)).replace("\n> ", "\n"), command.sub("...\n", text)


def missing_from(output: str, shown: str) -> str | None:
    """The first piece of `shown` that `output` lacks. Numbers and white space may differ, and `...` skips anything."""

    def plain(text: str) -> str:
        return re.sub(r"\s", "", re.sub(r"0x[0-9a-f]+|\d+([.,]\d+)*", "#", text))

    rest = plain(output)
    for piece in shown.split("..."):
        at = rest.find(plain(piece))
        if at < 0:
            return piece
        rest = rest[at + len(plain(piece)) :]
    return None
