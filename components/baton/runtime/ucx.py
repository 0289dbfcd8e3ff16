"""Reads which transport UCX chose, from the tables that `UCX_PROTO_INFO=y` prints."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

_HEADING = re.compile(r" by ucp_\w+\*")
_READ = re.compile(r"by ucp_get\*.* into (\w+).* from (\w+)")
_ROW = re.compile(r"\|\s*(?:\w+\.\.)?(inf|\d+[KMG]?)\s*\|([^|]+)\|([^|]*)")
_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30}


class Transport(NamedTuple):
    name: str  # as in `cuda_ipc/cuda`
    protocol: str  # as in `zero-copy`

    @property
    def is_direct(self) -> bool:
        """Otherwise a processor copies the bytes, piece by piece."""
        staged = re.search(r"emulation|frag|pipeline|\btcp/", f"{self.protocol} {self.name}")
        return "zero-copy" in self.protocol and not staged


def read_transport(lines: Iterable[str], memory: str, size: int) -> Transport | None:
    """For a read of `size` bytes with `host` or `cuda` memory on both sides."""
    found, wanted = None, False
    for line in lines:
        if _HEADING.search(line):
            read = _READ.search(line)
            wanted = read is not None and set(read.groups()) == {memory}
        elif wanted and (row := _ROW.search(line)) and size <= _bytes(row[1]):
            found, wanted = Transport(row[3].strip(), row[2].strip()), False
    return found


def _bytes(text: str) -> float:
    return math.inf if text == "inf" else int(text.rstrip("KMG")) * _UNITS.get(text[-1], 1)
