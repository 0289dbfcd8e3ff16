"""The command's side of an apply: hands the graph to the leading node, and follows its progress."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable
from pathlib import Path

import msgspec

from baton.errors import BatonError
from baton.graph.apply.messages import ApplyRequest, Revision, secret_digest
from baton.graph.control.client import leader_of
from baton.graph.control.nodes import NodeStatus, call_node, call_node_while_alive
from baton.graph.spec.graph import Graph
from baton.runtime.control import control_token
from baton.runtime.lifecycle import first_of, in_thread, stop_event
from baton.runtime.state import StateDir

_POLL_SECONDS = 0.2


def apply_graph(
    state_dir: StateDir, graph: Graph, model: str | None, dry_run: bool, show: Callable[[str], None]
) -> None:
    """Return once the graph matches. A signal undoes the apply, and a second one only leaves."""
    leader = leader_of(state_dir)
    revision = Revision(graph.text, str(graph.path.absolute()), model)
    if any(member.node for member in leader.members) or graph.nodes:
        token = control_token(state_dir)
        digests = {name: secret_digest(token, value) for name, value in graph.secret_values.items()}
        revision = msgspec.structs.replace(revision, secret_digests=digests)
    else:
        revision = msgspec.structs.replace(revision, secrets=graph.secret_values)
        with contextlib.suppress(OSError):  # a folder that is gone holds nothing
            revision = msgspec.structs.replace(revision, folder=str(Path.cwd()))
    request = ApplyRequest(secrets.token_hex(8), revision, dry_run)
    asyncio.run(_Follower(state_dir, leader, request, show).run())


class _Follower:
    def __init__(
        self,
        state_dir: StateDir,
        leader: NodeStatus,
        request: ApplyRequest,
        show: Callable[[str], None],
    ) -> None:
        self._state_dir = state_dir
        self._leader = leader
        self._request = request
        self._show = show
        self._shown = 0
        self._interrupts = False

    async def run(self) -> None:
        body = {"request": msgspec.to_builtins(self._request)}
        call = asyncio.ensure_future(
            call_node_while_alive(self._state_dir, self._leader, "apply", body)
        )
        await first_of(call, self._poll(), self._watch_signals())
        answer = call.result()
        self._show_new(answer["lines"])
        if failure := answer.get("failure"):
            raise BatonError(failure)

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            arguments = {"request_id": self._request.id, "interrupts": self._interrupts}
            with contextlib.suppress(BatonError):  # the main call notices a node that is gone
                answer = await in_thread(
                    call_node, self._state_dir, self._leader, "apply-progress", arguments
                )
                self._show_new(answer["lines"])

    async def _watch_signals(self) -> None:
        signalled = stop_event()
        await signalled.wait()
        self._interrupts = True
        self._show("Interrupting. Press Ctrl-C again to leave the graph to end this by itself.")
        signalled.clear()
        await signalled.wait()
        raise BatonError("the apply was interrupted; run it again to see where the graph stands")

    def _show_new(self, lines: list[str]) -> None:
        for line in lines[self._shown :]:
            self._show(line)
        self._shown = max(self._shown, len(lines))
