"""The supervisors of a running graph, one for each node: what each reports, and calls to them."""

import asyncio
import contextlib
import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from baton.errors import BatonError
from baton.runtime import locks
from baton.runtime.control import NoAnswerError, call, control_token
from baton.runtime.lifecycle import first_of, in_thread
from baton.runtime.members import Member, write_json
from baton.runtime.state import StateDir

LOCK = "supervisor.lock"
ANSWER_SECONDS = 1.5
SILENT_SECONDS = 30  # after which a command gives a supervisor up

_FILE = "peers.json"
_MAX_AT_ONCE = 64
_STOP_TRIES = 3
_RETRY_SECONDS = 0.1


class Peer(msgspec.Struct, frozen=True):
    node: str  # empty in a graph that names no nodes
    url: str
    members: list[Member] = []
    has_started: bool = False  # its own processes have come up, and it knows of every other node
    is_stopping: bool = False
    answers: bool = True
    sizes: dict[str, int] = {}  # of the groups that were scaled
    resizes: int = 0  # the highest count has the current sizes
    stand_in: str | None = None  # the worker that a restart, led by this node, will remove again

    @property
    def title(self) -> str:
        return f"the node {self.node}" if self.node else "the graph"


class PeerList(msgspec.Struct, frozen=True):
    """What the `baton up` of a state directory last heard."""

    pid: int
    own: str | None = None  # None for a launcher, which is no node itself
    cluster: str | None = None  # equal in all the state directories of one graph
    peers: list[Peer] = []

    @property
    def others(self) -> list[Peer]:
        return [peer for peer in self.peers if peer.node != self.own]


def is_supervised(state_dir: StateDir) -> bool:
    return locks.is_held(state_dir.path / "graph" / LOCK)


def write_peers(state_dir: StateDir, peers: PeerList) -> None:
    with contextlib.suppress(OSError, BatonError):  # serving matters more
        write_json(state_dir.graph / _FILE, peers)


def read_peers(state_dir: StateDir) -> PeerList | None:
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
        if is_supervised(state_dir):
            return msgspec.json.decode((state_dir.graph / _FILE).read_bytes(), type=PeerList)
    return None


def ask(
    state_dir: StateDir,
    peer: Peer,
    name: str,
    arguments: Mapping[str, Any] | None = None,
    seconds: float | None = ANSWER_SECONDS,
) -> dict[str, Any]:
    url = f"{peer.url}/control/{name}"
    return call(peer.title, url, control_token(state_dir), arguments, seconds)


async def ask_patiently(
    state_dir: StateDir, peer: Peer, name: str, arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """For a call that is as long as a start. The peer limits that, so it need only stay awake."""
    asking = asyncio.ensure_future(in_thread(ask, state_dir, peer, name, arguments, None))
    await first_of(asking, _fail_in_silence(state_dir, peer))
    return asking.result()


async def _fail_in_silence(state_dir: StateDir, peer: Peer) -> None:
    silent_looks = 0  # not time, which a pause of this process would use up
    while silent_looks * 2 * ANSWER_SECONDS < SILENT_SECONDS:
        await asyncio.sleep(ANSWER_SECONDS)
        answers = (await in_thread(_refreshed, state_dir, peer)).answers
        silent_looks = 0 if answers else silent_looks + 1
    raise NoAnswerError(f"{peer.title} has not answered for {SILENT_SECONDS} s")


async def tell_to_stop(state_dir: StateDir, peers: Sequence[Peer]) -> None:
    """A node that misses every try may be dead, so that is no error. `baton down` names it."""

    async def tell(peer: Peer) -> None:
        for _ in range(_STOP_TRIES):
            with contextlib.suppress(BatonError, OSError):
                await in_thread(ask, state_dir, peer, "stop")
                return
            await asyncio.sleep(_RETRY_SECONDS)

    await asyncio.gather(*map(tell, peers))


def refreshed(state_dir: StateDir, peers: Sequence[Peer]) -> list[Peer]:
    with ThreadPoolExecutor(_MAX_AT_ONCE) as pool:  # so that a silent node delays no other
        return list(pool.map(functools.partial(_refreshed, state_dir), peers))


def current_peers(state_dir: StateDir) -> list[Peer]:
    listed = read_peers(state_dir)
    return refreshed(state_dir, listed.peers) if listed else []


def _refreshed(state_dir: StateDir, peer: Peer) -> Peer:
    try:
        return msgspec.convert(ask(state_dir, peer, "status"), Peer)
    except NoAnswerError:
        lost = {"state": "unreachable", "metrics_url": None, "control_url": None}
        members = [msgspec.structs.replace(member, **lost) for member in peer.members]
        return msgspec.structs.replace(peer, members=members, answers=False)
