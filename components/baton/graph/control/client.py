"""The caller's side of `baton scale`, `baton restart`, `baton role` and `baton down`."""

import asyncio
import contextlib
import os
import sys
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from baton.errors import BatonError
from baton.graph.control.nodes import (
    SILENT_SECONDS,
    KnownNodes,
    NodeStatus,
    call_node_while_alive,
    current_nodes,
    fetch_statuses,
    is_supervised,
    read_known_nodes,
    tell_to_stop,
)
from baton.graph.control.process_table import DOWN_SIGNAL, processes
from baton.runtime.control import call_worker, control_token
from baton.runtime.state import StateDir

_POLL_SECONDS = 0.05


def call_leader(state_dir: StateDir, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The leader's warnings are printed, and are no part of the result."""
    answer = asyncio.run(call_node_while_alive(state_dir, leader_of(state_dir), name, arguments))
    for warning in answer.pop("warnings", ()):
        print(f"Warning: {warning}", file=sys.stderr)
    return answer


def leader_of(state_dir: StateDir) -> NodeStatus:
    """Every caller picks the same leader, which takes one operation at a time."""
    nodes = fetch_statuses(state_dir, _known_nodes(state_dir).nodes)
    if not nodes:
        raise BatonError("the graph is still starting")
    answering = [node for node in nodes if node.is_reachable]
    if not answering:
        raise BatonError(f"no node answers from here, such as the one at {nodes[0].url}")
    # It answers for the whole graph, so an error does not name its node.
    return msgspec.structs.replace(min(answering, key=lambda node: node.name), name="")


def bring_down(state_dir: StateDir) -> None:
    """Return once every node has stopped."""
    known = _known_nodes(state_dir)
    others = [] if known.own is None else fetch_statuses(state_dir, known.others)
    try:
        with contextlib.suppress(ProcessLookupError):
            os.kill(known.pid, DOWN_SIGNAL)
    except PermissionError:
        raise BatonError(f"the graph's process {known.pid} belongs to another user") from None
    lost = [node.name for node in others if not node.is_reachable]
    last_answer = last_all_stopping = time.monotonic()
    while is_supervised(state_dir) or others:
        time.sleep(_POLL_SECONDS)
        # Each supervisor limits its own drain, so only check that it answers and is stopping.
        if not is_supervised(state_dir) or _is_responsive(state_dir, known):
            last_answer = time.monotonic()
        elif time.monotonic() - last_answer > SILENT_SECONDS:
            raise BatonError(
                f"the graph's process {known.pid} has not answered for {SILENT_SECONDS} s; "
                "SIGKILL ends it and its workers"
            )
        others = [node for node in fetch_statuses(state_dir, others) if node.is_reachable]
        if not (not_stopping := [node for node in others if not node.is_stopping]):
            last_all_stopping = time.monotonic()
        elif time.monotonic() - last_all_stopping > SILENT_SECONDS:
            raise BatonError(
                f"these nodes have not begun to stop in {SILENT_SECONDS} s: "
                f"{', '.join(node.name for node in not_stopping)}; use `baton down` there"
            )
        else:  # this node's supervisor tells them too, unless it is frozen or gone
            asyncio.run(tell_to_stop(state_dir, not_stopping))
    if lost:
        raise BatonError(
            f"the graph has stopped, except that these nodes did not answer: {', '.join(lost)}; "
            "if they still run, use `baton down` there"
        )


def _is_responsive(state_dir: StateDir, known: KnownNodes) -> bool:
    own = [node for node in known.nodes if known.own in (None, node.name)]
    try:
        return any(node.is_reachable for node in fetch_statuses(state_dir, own))
    except BatonError:  # a refusal is an answer too, and a signal needs no token
        return True


def _known_nodes(state_dir: StateDir) -> KnownNodes:
    if (known := read_known_nodes(state_dir)) is None:
        raise BatonError(f"the processes of {state_dir.path} were not started by `baton up`")
    return known


class RoleChange(NamedTuple):
    previous: str  # the same as `role` if there was nothing to do
    role: str
    seconds: float


def change_role(state_dir: StateDir, name: str, role: str) -> RoleChange:
    """Return once the worker has left its old role. It may refuse: see docs/guides/operate.md."""
    began = time.monotonic()
    workers = {member.name: member for member in processes(state_dir) if member.is_worker}
    if name not in workers:
        known = ", ".join(workers) or "none"
        raise BatonError(f"there is no worker {name!r}; there are: {known}")
    nodes = current_nodes(state_dir) if role != workers[name].role else []
    if any(node.is_mid_apply for node in nodes):
        raise BatonError("`baton apply` is under way, or must be run again")
    if any(node.stand_in == name for node in nodes):
        raise BatonError(f"{name} only stands in for a worker that `baton restart` is replacing")
    answer = call_worker(workers[name], control_token(state_dir), "role", {"role": role})
    return RoleChange(answer["previous"], answer["role"], time.monotonic() - began)
