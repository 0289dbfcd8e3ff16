"""Starts every node, merges their logs, and stops them all when one ends."""

import asyncio
import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path

from baton.errors import BatonError
from baton.graph import roster
from baton.graph.announcement import announcement
from baton.graph.console import SUPERVISOR, Console
from baton.graph.peers import Peer, PeerList, write_peers
from baton.graph.plan import Plan
from baton.graph.ssh.connection import Connection
from baton.graph.ssh.messages import KILL, STOP, Line, Order, Report, Status, forwarded
from baton.graph.stopping import StopSignals
from baton.graph.targets import TargetFile
from baton.runtime.control import TOKEN_VARIABLE, control_token
from baton.runtime.lifecycle import first_of, in_thread
from baton.runtime.state import StateDir

_KILL_SECONDS = 3


def launch_graph(
    plan: Plan, state_dir: StateDir, targets_path: Path | None, silence_seconds: float
) -> None:
    """Return once every node has stopped. Raise `BatonError` if one failed or was lost."""
    graph = plan.graph
    roster.claim(state_dir)
    targets = TargetFile(plan.name, state_dir, targets_path)
    names = [launch.name for launch in plan.everywhere] + [f"{SUPERVISOR}@{n}" for n in graph.nodes]
    console = Console(names, plan.frontend.log_json)
    console.log(f"Starting the graph {plan.name} on {', '.join(graph.nodes)}")
    variables = forwarded(os.environ) | graph.secret_values
    variables[TOKEN_VARIABLE] = control_token(state_dir)
    orders = [
        Order(
            node=node.name,
            graph_text=graph.text,
            graph_path=str(graph.path.absolute()),
            variables=variables,
            workdir=node.workdir,
            launcher_dir=str(Path.cwd()),
            silence_seconds=silence_seconds,
        )
        for node in graph.nodes.values()
    ]
    asyncio.run(_Launcher(plan, state_dir, console).run(orders, targets))


class _Launcher:
    def __init__(self, plan: Plan, state_dir: StateDir, console: Console) -> None:
        self._plan = plan
        self._state_dir = state_dir
        self._console = console
        self._peers: dict[str, Peer] = {}
        self._waiting = set(plan.graph.nodes)
        self._failures: list[str] = []

    async def run(self, orders: list[Order], targets: TargetFile) -> None:
        signals, connections = StopSignals(), []
        try:
            for order in orders:
                node = self._plan.graph.nodes[order.node]
                connections.append(Connection(node, order, os.environ, self._taker(node.name)))
            ends = [asyncio.create_task(self._until_ended(each)) for each in connections]
            one_ends = asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            await first_of(
                signals.first.wait(), signals.down.wait(), one_ends, targets.keep_current()
            )
            self._waiting.add("")  # no ready line from here on
            self._console.log("Stopping every node. Press Ctrl-C to stop at once.")
            for connection in connections:
                connection.send(STOP)
            await first_of(signals.second.wait(), asyncio.wait(ends))
            failures = self._failures[:1]  # the cause, and not what follows from it
            for connection in connections:
                connection.send(KILL)
            await asyncio.wait(ends, timeout=_KILL_SECONDS)
        finally:
            for connection in connections:
                connection.kill()
        if failures:
            raise BatonError(failures[0])

    async def _until_ended(self, connection: Connection) -> None:
        if failure := await in_thread(connection.wait):
            self._failures.append(failure)

    def _taker(self, node: str) -> Callable[[Report], None]:
        """For a connection's threads."""
        loop = asyncio.get_running_loop()

        def take(report: Report) -> None:
            if isinstance(report, Line):
                name = f"{SUPERVISOR}@{node}" if report.name == SUPERVISOR else report.name
                self._console.log(report.text, name)
                return
            with contextlib.suppress(RuntimeError):  # the loop has ended
                loop.call_soon_threadsafe(functools.partial(self._note, node, report))

        return take

    def _note(self, node: str, report: Report) -> None:
        if isinstance(report, Status):
            self._peers[node] = report.peer
            peers = [self._peers[name] for name in self._plan.graph.nodes if name in self._peers]
            write_peers(self._state_dir, PeerList(os.getpid(), None, report.cluster, peers))
        elif node in self._waiting:
            self._waiting.remove(node)
            if not self._waiting:
                self._console.show(announcement(self._plan))
