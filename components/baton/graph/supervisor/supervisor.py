"""Runs one node's part of a graph: starts its processes, keeps them up, and stops them in order."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from baton.contract.background import Tasks
from baton.errors import BatonError
from baton.graph.control import process_table as roster
from baton.graph.control.node_registry import Directory
from baton.graph.control.nodes import Peer, current_peers
from baton.graph.control.server import Station
from baton.graph.plan.compatibility import check_compatible
from baton.graph.plan.launch_plan import Plan
from baton.graph.supervisor import discovery_servers as servers
from baton.graph.supervisor.announcement import announcement
from baton.graph.supervisor.console import Console
from baton.graph.supervisor.prometheus_targets import TargetFile
from baton.graph.supervisor.readiness import COMING, until_routable
from baton.graph.supervisor.reconciler import keep_files, keep_routes
from baton.graph.supervisor.service import Service
from baton.graph.supervisor.service_manager import Crew
from baton.graph.supervisor.shutdown import StopSignals, drain
from baton.runtime.addresses import check_free
from baton.runtime.hub import model_folder
from baton.runtime.lifecycle import first_of, in_thread
from baton.runtime.state import STATE_DIR_VARIABLE, StateDir

_POLL_SECONDS = 0.05
_PEER_POLL_SECONDS = 0.2
_PROGRESS_SECONDS = 10
_VITAL_ROLES = ("frontend", "gateway", "etcd", "nats")


def run_graph(
    plan: Plan,
    state_dir: StateDir,
    targets_path: Path | None = None,
    console: Console | None = None,
) -> None:
    """Return once a signal has stopped the graph. Raise `BatonError` if it cannot serve."""
    # The supervisor itself downloads models and calls etcd.
    shared = plan.site.environment(plan.node.name if plan.node else None).values
    os.environ.update({k: v for k, v in shared.items() if k.startswith(("HF_", "ETCD_AUTH_"))})
    ours = {STATE_DIR_VARIABLE: str(state_dir.path), "PYTHONUNBUFFERED": "1"}
    environ = servers.cluster_variables(plan, os.environ) | ours
    for launch in plan.launches:
        if launch.host and launch.port:
            check_free(
                launch.host, launch.port, "--port" if launch.role == "frontend" else "gateway.port"
            )
    claim = roster.claim(state_dir)
    programs = list(servers.programs(plan, state_dir))
    servers.start_events(plan, environ)
    targets = TargetFile(plan.name, state_dir, targets_path)
    console = console or Console([launch.name for launch in plan.launches], plan.frontend.log_json)
    part = f"the node {plan.node.name} of " if plan.node else ""
    console.log(f"Starting {part}the graph {plan.name}, with its state in {state_dir.path}")
    check_compatible(plan)
    # Once, here, so that the workers do not race for the same files behind one another's bars.
    for settings in (launch.worker.settings for launch in plan.launches if launch.worker):
        model_folder(settings.model, settings.revision, weights=settings.load_format != "dummy")
    asyncio.run(_Supervisor(plan, environ, state_dir, console, targets).run(programs, claim))


class _Supervisor:
    def __init__(
        self,
        plan: Plan,
        environ: Mapping[str, str],
        state_dir: StateDir,
        console: Console,
        targets: TargetFile,
    ) -> None:
        self._state_dir = state_dir
        self._console = console
        self._targets = targets
        self._crew = Crew(plan, environ, state_dir, console, self._until_discovery_is_up)
        self._station = Station(self._crew, state_dir)
        self._directory = Directory(plan, environ, state_dir, console)
        self._chores = Tasks()

    async def run(self, programs: list[servers.Program], claim: roster.Claim) -> None:
        signals, crew = StopSignals(), self._crew
        told = self._station.told_to_stop
        try:
            crew.start_servers(programs)
            stops = (signals.first.wait(), signals.down.wait(), told.wait(), claim.until_lost())
            work = (self._serve(), self._targets.keep_current(), self._chores.failed())
            await first_of(*stops, *work)
            crew.is_stopping = True
            if claim.problem:
                self._console.log(f"The graph cannot go on: {claim.problem}")
            self._console.log("Stopping once open requests finish. Press Ctrl-C to stop at once.")
            # The other nodes could not serve without this one's etcd or NATS.
            everywhere = not told.is_set() and (signals.down.is_set() or bool(programs))
            own = crew.plan.node and crew.plan.node.name
            others = [peer for peer in self._directory.peers if peer.node != own]
            await first_of(signals.second.wait(), drain(crew, self._state_dir, others, everywhere))
        finally:
            crew.is_stopping = True
            await asyncio.gather(*(service.kill() for service in crew.services.values()))
            self._chores.cancel()
            await self._directory.leave()
            await self._station.close()
        if claim.problem:
            raise BatonError(f"the graph cannot serve any longer: {claim.problem}")

    async def _serve(self) -> None:
        crew = self._crew
        await first_of(self._join(), *map(_fail_at_start, crew.services.values()))
        self._chores.spawn(keep_files(crew, self._state_dir, self._station.publish))
        for service in crew.start():
            service.may_restart = service.role == "balancer"
        needed = [service for service in crew.services.values() if not service.may_restart]
        await first_of(self._wait_for(self._late_here), *map(_fail_at_start, needed))
        for service in needed:
            service.may_restart = True
        vital = [[each for each in needed if each.role == role] for role in _VITAL_ROLES]
        await first_of(self._announce(), *map(self._fail_without, filter(None, vital)))

    async def _join(self) -> None:
        if self._crew.plan.node is None:
            await self._station.open()
            return
        if running := await self._directory.join():
            latest = max(running, key=lambda peer: peer.resizes)
            self._crew.set_sizes(latest.sizes, latest.resizes)
        await self._station.open()
        status, on_reset = self._station.status, self._crew.abort_registered
        self._chores.spawn(self._directory.keep_current(status, on_reset))
        if self._crew.plan.graph.discovery.events_node == self._crew.plan.node.name:
            self._chores.spawn(self._directory.keep_evicting())

    async def _until_discovery_is_up(self) -> None:
        await self._directory.until_reachable()
        await servers.until_nats_listens(self._crew.plan, self._console)

    async def _announce(self) -> None:
        """Never returns."""
        await self._wait_for(self._unknown_nodes)
        self._station.has_started = True
        if self._crew.plan.node:
            await self._wait_for(self._late_elsewhere, _PEER_POLL_SECONDS)
        await until_routable(self._state_dir, self._crew.plan.graph.start_seconds)
        self._targets.refresh()
        self._console.show(announcement(self._crew.plan))
        await keep_routes(self._crew, self._state_dir, self._console)

    async def _wait_for(self, late: Callable[[], list[str]], poll: float = _POLL_SECONDS) -> None:
        started = reported = time.monotonic()
        while names := await in_thread(late):
            if time.monotonic() - reported >= _PROGRESS_SECONDS:
                reported = time.monotonic()
                self._console.log(f"Waiting for {', '.join(names)} ({reported - started:.0f} s)")
            await asyncio.sleep(poll)

    def _late_here(self) -> list[str]:
        return [
            name
            for name, each in list(self._crew.services.items())
            if (
                each.state == "starting"
                if each.launch.role == "balancer"
                else each.state != "ready"
            )
        ]

    def _unknown_nodes(self) -> list[str]:
        plan = self._crew.plan
        needed = {each.node for each in plan.everywhere} | {plan.graph.discovery.events_node}
        missing = needed - {peer.node for peer in self._directory.peers}
        return [f"the node {name}" for name in plan.graph.nodes if name in missing]

    def _late_elsewhere(self) -> list[str]:
        needed = {launch.node for launch in self._crew.plan.everywhere}
        peers = current_peers(self._state_dir)
        late = [peer.title for peer in peers if peer.node in needed and not _has_started(peer)]
        return self._unknown_nodes() + late

    async def _fail_without(self, services: list[Service]) -> None:
        """Another node's process of the same role keeps the graph going."""
        causes = [await service.ended() for service in services]
        members = []
        with contextlib.suppress(OSError):
            members = await in_thread(roster.processes, self._state_dir)
        running = ("ready", "unlisted", *COMING)
        if any(m.role == services[0].role and m.group and m.state in running for m in members):
            await asyncio.Event().wait()
        raise BatonError(f"the graph cannot serve any longer: {causes[-1]}")


def _has_started(peer: Peer) -> bool:
    is_loading = any(
        each.is_worker and each.group and each.state in COMING for each in peer.members
    )
    return peer.answers and peer.has_started and not peer.is_stopping and not is_loading


async def _fail_at_start(service: Service) -> None:
    raise BatonError(f"the graph did not start: {await service.ended()}")
