"""What a launcher and a node tell each other, a line at a time.

The start request arrives on the node's standard input, so it passes through no shell or command
line. Empty lines follow as heartbeats, and then STOP or KILL. The node's output is reports.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import msgspec

from baton.errors import BatonError
from baton.graph.control.nodes import NodeStatus
from baton.graph.spec.graph import Graph
from baton.graph.spec.loader import parse_graph
from baton.runtime.binding import HOST_VARIABLES
from baton.runtime.state import STATE_DIR_VARIABLE

STOP, KILL = b"stop\n", b"kill\n"

_VERSION = 2
_FORWARDED = (
    "BATON_",
    "DYN_",
    "ETCD_",
    "HF_",
    "NATS_",
    "NCCL_",
    "NIXL_",
    "TLLM_",
    "TRTLLM_",
    "UCX_",
)
_NOT_FORWARDED = (
    *HOST_VARIABLES,
    STATE_DIR_VARIABLE,
    "UCX_NET_DEVICES",
    "HF_HOME",
    "HF_HUB_CACHE",
)


@dataclass(frozen=True)
class StartRequest:
    node: str
    graph_text: str
    graph_path: str  # relative paths in the graph begin beside it
    variables: dict[str, str]
    withheld: list[str]  # the text's variables that hold other nodes' secrets
    workdir: str | None  # None takes the launcher's, if the node has it
    launcher_dir: str
    silence_seconds: float

    def graph(self, environ: Mapping[str, str]) -> Graph:
        """Empty values stand in for the withheld ones, since an unset variable may be an error."""
        blanks = dict.fromkeys(self.withheld, "")
        return parse_graph(self.graph_text, Path(self.graph_path), {**environ, **blanks})

    def encode(self) -> bytes:
        # Not msgspec, which refuses the bytes in a variable that are not UTF-8.
        return json.dumps([_VERSION, asdict(self)]).encode() + b"\n"

    @classmethod
    def decode(cls, line: bytes) -> Self:
        try:
            version, fields = json.loads(line)
            if version == _VERSION:
                return cls(**fields)
        except (ValueError, TypeError):
            pass
        raise BatonError("this node cannot read the launcher's order; install one release on both")


class Line(msgspec.Struct, tag=True):
    name: str
    text: str


class Status(msgspec.Struct, tag=True):
    cluster: str
    node: NodeStatus = msgspec.field(name="peer")


class Ready(msgspec.Struct, tag=True):
    pass


Report = Line | Status | Ready


def forwarded_variables(environ: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environ.items()
        if name.startswith(_FORWARDED) and name not in _NOT_FORWARDED
    }
