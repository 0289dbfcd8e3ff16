"""Runs one node's part of a graph: starts its processes, keeps them up, and stops them in order."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from baton.contract.background import Tasks
from baton.errors import BatonError
from baton.gateways.settings import OPEN_ROLE
from baton.graph.apply.source import Source, write_source
from baton.graph.control import process_table
from baton.graph.control.node_registry import NodeRegistry
from baton.graph.control.nodes import NodeStatus, current_nodes
from baton.graph.control.server import NodeControlServer
from baton.graph.plan.compatibility import check_compatible
from baton.graph.plan.launch import Launch
from baton.graph.plan.launch_plan import LaunchPlan
from baton.graph.plan.model_check import download_models
from baton.graph.plan.open_gateways import with_open_gateways
from baton.graph.supervisor import discovery_servers
from baton.graph.supervisor.console import Console
from baton.graph.supervisor.prometheus_targets import PrometheusTargets
from baton.graph.supervisor.readiness import STARTING_STATES, ready_message, until_routable
from baton.graph.supervisor.reconciler import monitor_routes, reconcile_files
from baton.graph.supervisor.service import Service
from baton.graph.supervisor.service_manager import ServiceManager
from baton.graph.supervisor.shutdown import StopSignals, drain
from baton.runtime.addresses import check_free, reserved_port
from baton.runtime.lifecycle import first_of, in_thread
from baton.runtime.state import STATE_DIR_VARIABLE, StateDir

_POLL_SECONDS = 0.05
_NODE_POLL_SECONDS = 0.2
_PROGRESS_SECONDS = 10
_OWN_PREFIXES = ("HF_", "ETCD_AUTH_")  # the supervisor itself downloads models and calls etcd
_ESSENTIAL_ROLES = ("frontend", OPEN_ROLE, "gateway", "etcd", "nats")


def run_graph(
    plan: LaunchPlan,
    state_dir: StateDir,
    targets_path: Path | None = None,
    console: Console | None = None,
    source: Source | None = None,
) -> None:
    """Return once a signal has stopped the graph. Raise `BatonError` if it cannot serve."""
    for launch in plan.local_launches:
        if launch.host and launch.port:
            setting = "--port" if launch.role == "frontend" else "gateway.port"
            check_free(launch.host, launch.port, setting)
    with contextlib.ExitStack() as held:
        if plan.graph.has_open_gateways:
            names = [launch.name for launch in plan.local_launches if launch.role == "frontend"]
            inner_ports = {name: held.enter_context(reserved_port()) for name in names}
            plan = with_open_gateways(plan, inner_ports)
        _run_plan(plan, state_dir, targets_path, console, source)


def _run_plan(
    plan: LaunchPlan,
    state_dir: StateDir,
    targets_path: Path | None,
    console: Console | None,
    source: Source | None,
) -> None:
    shared = plan.context.environment(plan.node_name).values
    os.environ.update({name: shared[name] for name in shared if name.startswith(_OWN_PREFIXES)})
    ours = {STATE_DIR_VARIABLE: str(state_dir.path), "PYTHONUNBUFFERED": "1"}
    environ = discovery_servers.cluster_variables(plan, os.environ) | ours
    lock = process_table.lock_state_dir(state_dir)
    write_source(state_dir, source)
    servers = list(discovery_servers.server_launches(plan, state_dir))
    discovery_servers.start_events(plan, environ)
    targets = PrometheusTargets(plan.name, state_dir, targets_path)
    names = [launch.name for launch in plan.local_launches]
    console = console or Console(names, plan.frontend.log_json)
    part = f"the node {plan.node.name} of " if plan.node else ""
    with console.recording(plan, state_dir):
        console.log(f"Starting {part}the graph {plan.name}, with its state in {state_dir.path}")
        check_compatible(plan)
        # Downloaded here, so that the workers do not race for the files and mix progress bars.
        download_models(launch.worker for launch in plan.local_launches if launch.worker)
        asyncio.run(_Supervisor(plan, environ, state_dir, console, targets).run(servers, lock))


class _Supervisor:
    def __init__(
        self,
        plan: LaunchPlan,
        environ: Mapping[str, str],
        state_dir: StateDir,
        console: Console,
        targets: PrometheusTargets,
    ) -> None:
        self._state_dir = state_dir
        self._console = console
        self._targets = targets
        self._manager = ServiceManager(plan, environ, state_dir, console, self._wait_for_discovery)
        self._control_server = NodeControlServer(self._manager, state_dir, console)
        self._registry = NodeRegistry(plan, environ, state_dir, console)
        self._tasks = Tasks()

    async def run(self, servers: list[Launch], lock: process_table.StateDirLock) -> None:
        signals, manager = StopSignals(), self._manager
        stop_requested = self._control_server.stop_requested
        try:
            manager.start_servers(servers)
            stops = (signals.first.wait(), signals.down.wait(), stop_requested.wait())
            work = (self._serve(), self._targets.keep_current(), self._tasks.failed())
            await first_of(*stops, lock.until_lost(), *work)
            manager.is_stopping = True
            if lock.problem:
                self._console.error(f"The graph cannot go on: {lock.problem}")
            self._console.log("Stopping once open requests finish. Press Ctrl-C to stop at once.")
            # The other nodes could not serve without this one's etcd or NATS.
            all_nodes = not stop_requested.is_set() and (signals.down.is_set() or bool(servers))
            draining = drain(manager, self._state_dir, self._registry.others, all_nodes)
            await first_of(signals.second.wait(), draining)
        finally:
            manager.is_stopping = True
            await asyncio.gather(*(service.kill() for service in manager.services.values()))
            self._tasks.cancel()
            await self._registry.leave()
            await self._control_server.close()
        if lock.problem:
            raise BatonError(f"the graph cannot serve any longer: {lock.problem}")

    async def _serve(self) -> None:
        manager = self._manager
        await first_of(self._join(), *map(_fail_at_start, manager.services.values()))
        self._tasks.spawn(reconcile_files(manager, self._state_dir, self._control_server.publish))
        for service in manager.start():
            service.may_restart = service.role == "balancer"
        needed = [service for service in manager.services.values() if not service.may_restart]
        await first_of(self._wait_for(self._pending_here), *map(_fail_at_start, needed))
        for service in needed:
            service.may_restart = True
        essential = [
            [service for service in needed if service.role == role] for role in _ESSENTIAL_ROLES
        ]
        await first_of(self._announce(), *map(self._fail_when_all_end, filter(None, essential)))

    async def _join(self) -> None:
        if self._manager.plan.node is None:
            await self._control_server.open()
            return
        if running := await self._registry.join():
            latest = max(running, key=lambda node: (node.scale_version, node.is_mid_apply))
            self._control_server.node_apply.join(latest)
        await self._control_server.open()
        status, on_reset = self._control_server.status, self._manager.abort_registered
        self._tasks.spawn(self._registry.keep_current(status, on_reset))
        if self._manager.plan.graph.discovery.events_node == self._manager.plan.node.name:
            self._tasks.spawn(self._registry.evict_dead_workers())

    async def _wait_for_discovery(self) -> None:
        await self._registry.until_reachable()
        await discovery_servers.until_nats_listens(self._manager.plan, self._console)

    async def _announce(self) -> None:
        """Never returns."""
        await self._wait_for(self._unknown_nodes)
        self._control_server.has_started = True
        if self._manager.plan.node:
            await self._wait_for(self._pending_elsewhere, _NODE_POLL_SECONDS)
        await until_routable(self._state_dir, self._manager.plan.graph.start_seconds)
        self._targets.refresh()
        self._console.show(ready_message(self._manager.plan))
        await monitor_routes(self._manager, self._state_dir, self._console)

    async def _wait_for(
        self, pending: Callable[[], list[str]], poll: float = _POLL_SECONDS
    ) -> None:
        started = reported = time.monotonic()
        while names := await in_thread(pending):
            if time.monotonic() - reported >= _PROGRESS_SECONDS:
                reported = time.monotonic()
                self._console.log(f"Waiting for {', '.join(names)} ({reported - started:.0f} s)")
            await asyncio.sleep(poll)

    def _pending_here(self) -> list[str]:
        services = list(self._manager.services.values())
        return [service.launch.name for service in services if _is_pending(service)]

    def _unknown_nodes(self) -> list[str]:
        plan = self._manager.plan
        needed = {launch.node for launch in plan.launches} | {plan.graph.discovery.events_node}
        missing = needed - {node.name for node in self._registry.nodes}
        return [f"the node {name}" for name in plan.graph.nodes if name in missing]

    def _pending_elsewhere(self) -> list[str]:
        needed = {launch.node for launch in self._manager.plan.launches}
        nodes = current_nodes(self._state_dir)
        pending = [node.title for node in nodes if node.name in needed and not _has_started(node)]
        return self._unknown_nodes() + pending

    async def _fail_when_all_end(self, services: list[Service]) -> None:
        """Another node's process of the same role keeps the graph going."""
        causes = [await service.ended() for service in services]
        members = []
        with contextlib.suppress(OSError):
            members = await in_thread(process_table.processes, self._state_dir)
        role = services[0].role
        states = {member.state for member in members if member.role == role and member.group}
        if states & {"ready", "unlisted", *STARTING_STATES}:
            await asyncio.Event().wait()
        raise BatonError(f"the graph cannot serve any longer: {causes[-1]}")


def _is_pending(service: Service) -> bool:
    if service.launch.role == "balancer":  # the graph serves without it, even if it fails
        return service.state == "starting"
    return service.state != "ready"


def _has_started(node: NodeStatus) -> bool:
    states = {member.state for member in node.members if member.is_worker and member.group}
    is_running = node.is_reachable and node.has_started and not node.is_stopping
    return is_running and states.isdisjoint(STARTING_STATES)


async def _fail_at_start(service: Service) -> None:
    raise BatonError(f"the graph did not start: {await service.ended()}")
