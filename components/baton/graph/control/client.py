"""The caller's side of `baton scale`, `baton restart` and `baton down`."""

import asyncio
import contextlib
import os
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from baton.errors import BatonError
from baton.graph.control.nodes import (
    SILENT_SECONDS,
    PeerList,
    ask_patiently,
    is_supervised,
    read_peers,
    refreshed,
    tell_to_stop,
)
from baton.graph.control.process_table import DOWN_SIGNAL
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
    # It answers for the whole graph, so an error does not name its node.
    leader = msgspec.structs.replace(min(answering, key=lambda peer: peer.node), node="")
    return asyncio.run(ask_patiently(state_dir, leader, name, arguments))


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
    heard = spread = time.monotonic()
    while is_supervised(state_dir) or others:
        time.sleep(_POLL_SECONDS)
        # Each supervisor limits its own drain, so it need only stay awake and know of the stop.
        if not is_supervised(state_dir) or _any_answers(state_dir, listed):
            heard = time.monotonic()
        elif time.monotonic() - heard > SILENT_SECONDS:
            raise BatonError(
                f"the graph's process {listed.pid} has not answered for {SILENT_SECONDS} s; "
                "SIGKILL ends it and its workers"
            )
        others = [peer for peer in refreshed(state_dir, others) if peer.answers]
        if not (unaware := [peer for peer in others if not peer.is_stopping]):
            spread = time.monotonic()
        elif time.monotonic() - spread > SILENT_SECONDS:
            raise BatonError(
                f"these nodes have not begun to stop in {SILENT_SECONDS} s: "
                f"{', '.join(peer.node for peer in unaware)}; use `baton down` there"
            )
        else:  # this node's supervisor tells them too, unless it is frozen or gone
            asyncio.run(tell_to_stop(state_dir, unaware))
    if lost:
        raise BatonError(
            f"the graph has stopped, except that these nodes did not answer: {', '.join(lost)}; "
            "if they still run, use `baton down` there"
        )


def _any_answers(state_dir: StateDir, listed: PeerList) -> bool:
    own = [peer for peer in listed.peers if listed.own in (None, peer.node)]
    try:
        return any(peer.answers for peer in refreshed(state_dir, own))
    except BatonError:  # a refusal is an answer too, and a signal needs no token
        return True


def _peers_of(state_dir: StateDir) -> PeerList:
    if (listed := read_peers(state_dir)) is None:
        raise BatonError(f"the processes of {state_dir.path} were not started by `baton up`")
    return listed
