"""The caller's side of `baton scale`, `baton restart` and `baton down`."""

import contextlib
import os
import time
from collections.abc import Mapping
from typing import Any

from baton.errors import BatonError
from baton.graph.peers import PeerList, is_supervised, read_peers, refreshed
from baton.graph.roster import DOWN_SIGNAL
from baton.runtime.control import call, control_token
from baton.runtime.state import StateDir

_POLL_SECONDS = 0.05


def operate(state_dir: StateDir, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Every caller picks the same leader, which takes one operation at a time."""
    peers = refreshed(state_dir, _peers_of(state_dir).peers)
    if not peers:
        raise BatonError("the graph is still starting")
    answering = [peer for peer in peers if peer.answers]
    if not answering:
        raise BatonError(f"no node answers from here, such as the one at {peers[0].url}")
    url = f"{min(answering, key=lambda peer: peer.node).url}/control/{name}"
    return call("the graph", url, control_token(state_dir), arguments, None)


def bring_down(state_dir: StateDir) -> None:
    """Return once every node has stopped."""
    listed = _peers_of(state_dir)
    others = [] if listed.own is None else refreshed(state_dir, listed.others)
    try:
        with contextlib.suppress(ProcessLookupError):
            os.kill(listed.pid, DOWN_SIGNAL)
    except PermissionError:
        raise BatonError(f"the graph's process {listed.pid} belongs to another user") from None
    lost = [peer.node for peer in others if not peer.answers]
    while is_supervised(state_dir) or others:
        time.sleep(_POLL_SECONDS)
        others = [peer for peer in refreshed(state_dir, others) if peer.answers]
    if lost:
        raise BatonError(
            f"the graph has stopped, except that these nodes did not answer: {', '.join(lost)}; "
            "if they still run, use `baton down` there"
        )


def _peers_of(state_dir: StateDir) -> PeerList:
    if (listed := read_peers(state_dir)) is None:
        raise BatonError(f"the processes of {state_dir.path} were not started by `baton up`")
    return listed
