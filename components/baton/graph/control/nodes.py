"""The supervisors of a running graph, one for each node: what each reports, and calls to them."""

import asyncio
import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from baton.errors import BatonError
from baton.graph.apply.messages import Applied
from baton.runtime import locks
from baton.runtime.control import NoAnswerError, call, control_token
from baton.runtime.lifecycle import first_of, in_thread
from baton.runtime.members import Member, write_json
from baton.runtime.state import StateDir

LOCK = "supervisor.lock"
ANSWER_SECONDS = 1.5
SILENT_SECONDS = 30  # a command gives up on a supervisor that is silent for this long

_FILE = "peers.json"
_MAX_AT_ONCE = 64
_STOP_TRIES = 3
_RETRY_SECONDS = 0.1


class NodeStatus(msgspec.Struct, frozen=True):
    """The names in JSON are kept, since nodes of different releases may call each other."""

    name: str = msgspec.field(name="node")  # empty in a graph that names no nodes
    url: str
    members: list[Member] = []
    has_started: bool = False  # its own processes have come up, and it knows of every other node
    is_stopping: bool = False
    is_reachable: bool = msgspec.field(default=True, name="answers")
    sizes: dict[str, int] = {}  # of the groups that were scaled
    # It grows with each change of `sizes`, so the node with the highest has the current ones.
    scale_version: int = msgspec.field(default=0, name="resizes")
    stand_in: str | None = None  # the worker that a restart, led by this node, will remove again
    applied: Applied | None = None

    @property
    def is_mid_apply(self) -> bool:
        return self.applied is not None and self.applied.is_unfinished

    @property
    def title(self) -> str:
        return f"the node {self.name}" if self.name else "the graph"


class KnownNodes(msgspec.Struct, frozen=True):
    """The latest status of each node that the `baton up` of a state directory knows."""

    pid: int
    own: str | None = None  # None for a launcher, which is no node itself
    cluster: str | None = None  # equal in all the state directories of one graph
    nodes: list[NodeStatus] = msgspec.field(default_factory=list, name="peers")

    @property
    def others(self) -> list[NodeStatus]:
        return [node for node in self.nodes if node.name != self.own]


def is_supervised(state_dir: StateDir) -> bool:
    return locks.is_held(state_dir.path / "graph" / LOCK)


def write_known_nodes(
    state_dir: StateDir, own: str | None, cluster: str | None, nodes: list[NodeStatus]
) -> None:
    with contextlib.suppress(OSError, BatonError):  # serving matters more
        write_json(state_dir.graph / _FILE, KnownNodes(os.getpid(), own, cluster, nodes))


def read_known_nodes(state_dir: StateDir) -> KnownNodes | None:
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
        if is_supervised(state_dir):
            return msgspec.json.decode((state_dir.graph / _FILE).read_bytes(), type=KnownNodes)
    return None


def call_node(
    state_dir: StateDir,
    node: NodeStatus,
    name: str,
    arguments: Mapping[str, Any] | None = None,
    seconds: float | None = ANSWER_SECONDS,
) -> dict[str, Any]:
    url = f"{node.url}/control/{name}"
    return call(node.title, url, control_token(state_dir), arguments, seconds)


async def call_node_while_alive(
    state_dir: StateDir, node: NodeStatus, name: str, arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """For a long call, which the node limits itself. Fails only if the node stops answering."""
    asking = asyncio.ensure_future(in_thread(call_node, state_dir, node, name, arguments, None))
    await first_of(asking, _fail_when_silent(state_dir, node))
    return asking.result()


async def _fail_when_silent(state_dir: StateDir, node: NodeStatus) -> None:
    silent_polls = 0  # counted, since a pause of this process would use up a time limit
    while silent_polls * 2 * ANSWER_SECONDS < SILENT_SECONDS:
        await asyncio.sleep(ANSWER_SECONDS)
        is_reachable = (await in_thread(_fetch_status, state_dir, node)).is_reachable
        silent_polls = 0 if is_reachable else silent_polls + 1
    raise NoAnswerError(f"{node.title} has not answered for {SILENT_SECONDS} s")


async def tell_to_stop(state_dir: StateDir, nodes: Sequence[NodeStatus]) -> None:
    """A node that misses every try may be dead, so that is no error. `baton down` names it."""

    async def tell(node: NodeStatus) -> None:
        for _ in range(_STOP_TRIES):
            with contextlib.suppress(BatonError, OSError):
                await in_thread(call_node, state_dir, node, "stop")
                return
            await asyncio.sleep(_RETRY_SECONDS)

    await asyncio.gather(*map(tell, nodes))


def fetch_statuses(state_dir: StateDir, nodes: Sequence[NodeStatus]) -> list[NodeStatus]:
    with ThreadPoolExecutor(_MAX_AT_ONCE) as pool:  # so that a silent node delays no other
        return list(pool.map(functools.partial(_fetch_status, state_dir), nodes))


def current_nodes(state_dir: StateDir) -> list[NodeStatus]:
    known = read_known_nodes(state_dir)
    return fetch_statuses(state_dir, known.nodes) if known else []


def _fetch_status(state_dir: StateDir, node: NodeStatus) -> NodeStatus:
    try:
        return msgspec.convert(call_node(state_dir, node, "status"), NodeStatus)
    except NoAnswerError:
        lost = {"state": "unreachable", "metrics_url": None, "control_url": None}
        members = [msgspec.structs.replace(member, **lost) for member in node.members]
        return msgspec.structs.replace(node, members=members, is_reachable=False)
