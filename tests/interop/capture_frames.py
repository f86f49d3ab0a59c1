"""The frames of an IPv4 capture."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from scapy.contrib.roce import BTH  # type: ignore[import-untyped]
from scapy.layers.l2 import Ether  # type: ignore[import-untyped]
from scapy.utils import RawPcapReader  # type: ignore[import-untyped]

BTH_AT = 42
WRITE_ONLY = 10


@dataclass(frozen=True)
class Frame:
    opcode: int
    qp: int
    psn: int
    data: bytes

    @property
    def is_tail_probe(self) -> bool:
        return self.opcode == WRITE_ONLY and self.data[BTH_AT + 12 :].startswith(b"ferroce\x01" + bytes(8))

    @property
    def is_intact(self) -> bool:
        """Whether scapy computes the ICRC that the frame has. That takes it milliseconds."""
        return bool(Ether(self.data)[BTH].compute_icrc(None) == self.data[-4:])


def frames(capture: Path) -> list[Frame]:
    def number(data: bytes, at: int) -> int:
        return int.from_bytes(data[BTH_AT + at :][:3], "big")

    with contextlib.closing(RawPcapReader(str(capture))) as records:
        return [Frame(data[BTH_AT], number(data, 5), number(data, 9), data) for data, _ in records]
