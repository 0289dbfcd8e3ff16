"""Starts every node, merges their logs, and stops them all when one ends."""

import asyncio
import contextlib
import functools
import math
from collections.abc import Callable
from pathlib import Path

from baton.contract.background import Tasks
from baton.errors import BatonError
from baton.graph.apply.source import Source, write_source
from baton.graph.control import process_table
from baton.graph.control.nodes import NodeStatus, write_known_nodes
from baton.graph.logs.entries import SUPERVISOR
from baton.graph.plan.launch_plan import LaunchPlan
from baton.graph.plan.open_gateways import open_gateway_name
from baton.graph.plan.served_models import check_served
from baton.graph.ssh.connection import Connection
from baton.graph.ssh.messages import KILL, STOP, Line, Report, Status
from baton.graph.ssh.node_start import NodeStart, node_start
from baton.graph.supervisor.console import Console
from baton.graph.supervisor.prometheus_targets import PrometheusTargets
from baton.graph.supervisor.readiness import ready_message
from baton.graph.supervisor.shutdown import STOP_ORDER, StopSignals
from baton.runtime.control import TOKEN_VARIABLE, control_token
from baton.runtime.lifecycle import first_of, in_thread
from baton.runtime.state import StateDir

_KILL_SECONDS = 3
_STAGE_SECONDS = 10  # beyond the drain time of the processes that stop together


def launch_graph(
    plan: LaunchPlan,
    state_dir: StateDir,
    targets_path: Path | None,
    silence_seconds: float,
    source: Source | None = None,
) -> None:
    """Return once every node has stopped. Raise `BatonError` if one failed or was lost."""
    check_served(plan)  # every node would refuse it, but only once ssh has started them
    graph = plan.graph
    lock = process_table.lock_state_dir(state_dir)
    write_source(state_dir, source)
    targets = PrometheusTargets(plan.name, state_dir, targets_path)
    names = [launch.name for launch in plan.launches] + [f"{SUPERVISOR}@{n}" for n in graph.nodes]
    names += map(open_gateway_name, plan.frontends) if graph.has_open_gateways else ()
    console = Console(names, plan.frontend.log_json)
    with console.recording(plan, state_dir):
        console.log(f"Starting the graph {plan.name} on {', '.join(graph.nodes)}")
        token = {TOKEN_VARIABLE: control_token(state_dir)}
        starts = [
            node_start(plan.context, node, token, silence_seconds) for node in graph.nodes.values()
        ]
        asyncio.run(_Launcher(plan, state_dir, console).run(starts, targets, lock))


class _Launcher:
    def __init__(self, plan: LaunchPlan, state_dir: StateDir, console: Console) -> None:
        self._plan = plan
        self._state_dir = state_dir
        self._console = console
        self._statuses: dict[str, NodeStatus] = {}
        self._waiting = set(plan.graph.nodes)
        self._failures: list[str] = []

    async def run(
        self,
        starts: list[NodeStart],
        targets: PrometheusTargets,
        lock: process_table.StateDirLock,
    ) -> None:
        signals, connections = StopSignals(), []
        tasks = Tasks(lambda error: self._failures.append(f"the launcher failed: {error!r}"))
        try:
            for start in starts:
                connections.append(Connection(start, self._receiver(start.node.name)))
            ends = [tasks.spawn(self._until_ended(connection)) for connection in connections]
            one_ends = asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            stops = (signals.first.wait(), signals.down.wait(), lock.until_lost())
            await first_of(*stops, one_ends, targets.keep_current())
            if lock.problem:
                self._console.error(f"The graph cannot go on: {lock.problem}")
                self._failures.insert(0, f"the graph cannot serve any longer: {lock.problem}")
            self._waiting.clear()  # so that no ready line is shown from here on
            self._console.log("Stopping every node. Press Ctrl-C to stop at once.")
            for connection in connections:
                connection.send(STOP)
            seconds = _stop_seconds(self._plan)
            await first_of(signals.second.wait(), asyncio.wait(ends, timeout=seconds))
            for connection, end in zip(connections, ends, strict=True):
                if not end.done() and not signals.second.is_set():
                    self._failures.append(f"the node {connection.name} did not stop in {seconds} s")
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

    def _receiver(self, node: str) -> Callable[[Report], None]:
        """For a connection's threads."""
        loop = asyncio.get_running_loop()

        def handle(report: Report) -> None:
            if isinstance(report, Line):
                name = f"{SUPERVISOR}@{node}" if report.name == SUPERVISOR else report.name
                self._console.log(report.text, name)
                return
            with contextlib.suppress(RuntimeError):  # the loop has ended
                loop.call_soon_threadsafe(functools.partial(self._on_report, node, report))

        return handle

    def _on_report(self, node: str, report: Report) -> None:
        if isinstance(report, Status):
            self._statuses[node] = report.node
            statuses = [
                self._statuses[name] for name in self._plan.graph.nodes if name in self._statuses
            ]
            write_known_nodes(self._state_dir, None, report.cluster, statuses)
        elif node in self._waiting:
            self._waiting.remove(node)
            if not self._waiting:
                self._console.show(ready_message(self._plan))


def _stop_seconds(plan: LaunchPlan) -> int:
    """The longest that an orderly stop can take."""
    stages = (
        [launch.drain_seconds for launch in plan.launches if launch.role in roles]
        for roles in STOP_ORDER
    )
    return sum(math.ceil(max(drains, default=0)) + _STAGE_SECONDS for drains in stages)
