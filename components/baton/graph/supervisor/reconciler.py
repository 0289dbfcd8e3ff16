"""Compares a node as it should be with what it is, and repairs the difference or says why not."""

import asyncio
import contextlib
import http.client
from collections.abc import Callable, Mapping

from baton.errors import BatonError
from baton.graph.control import process_table
from baton.graph.control.nodes import read_known_nodes
from baton.graph.supervisor.console import Console
from baton.graph.supervisor.readiness import (
    STARTING_STATES,
    listed_models,
    listing_problems,
)
from baton.graph.supervisor.resources import ResourceReserve
from baton.graph.supervisor.service import Service
from baton.graph.supervisor.service_manager import ServiceManager
from baton.runtime.lifecycle import in_thread
from baton.runtime.members import Member
from baton.runtime.state import StateDir
from baton.settings.worker import DECODING_ROLES

Finding = tuple[dict[str, str], bool]  # the arguments of `RouteMonitor.record`

_FILES_SECONDS = 0.25
_ROUTES_SECONDS = 2
# A frontend loads a tokenizer for a new model, and a change of role unlists workers for a moment.
_POLLS_TO_REPORT = 3
_POLLS_TO_RESTART = 8


async def reconcile_files(
    manager: ServiceManager, state_dir: StateDir, publish: Callable[[], None]
) -> None:
    """Write again what a full disk refused or someone deleted, and look after the reserve."""
    reserve = ResourceReserve(state_dir)
    try:
        while True:
            services = manager.services.values()
            if any(service.lacks_resources for service in services):
                reserve.release()
            elif not any(service.state in STARTING_STATES for service in services):
                reserve.fill()
            manager.write_process_table()
            with contextlib.suppress(OSError, BatonError):  # the call above has logged the cause
                if read_known_nodes(state_dir) is None:
                    publish()
            await asyncio.sleep(_FILES_SECONDS)
    finally:
        reserve.release()


async def monitor_routes(manager: ServiceManager, state_dir: StateDir, console: Console) -> None:
    """Each worker keeps its own entries in discovery. This checks that frontends follow them."""
    frontends = [service for service in manager.services.values() if service.role == "frontend"]
    monitors = [RouteMonitor(frontend, console) for frontend in frontends]
    while True:
        await asyncio.sleep(_ROUTES_SECONDS)
        for frontend, monitor in zip(frontends, monitors, strict=True):
            if frontend.state in ("ready", "unlisted"):
                # A frontend that is too busy to answer is not counted as right or wrong.
                with contextlib.suppress(
                    OSError, ValueError, BatonError, http.client.HTTPException
                ):
                    monitor.record(
                        *await in_thread(_poll, manager, frontend.launch.name, state_dir)
                    )


class RouteMonitor:
    def __init__(self, frontend: Service, console: Console) -> None:
        self._frontend = frontend
        self._console = console
        self._failed_polls: dict[str, int] = {}  # by model
        self._empty_polls = 0
        self._has_reported = False

    def record(self, problems: Mapping[str, str], lists_nothing: bool) -> None:
        """`problems` are by model. `lists_nothing`: no model is listed, though one is ready."""
        name = self._frontend.launch.name
        if not problems and self._has_reported:
            self._has_reported = False
            self._console.log(f"{name} routes to every ready worker again")
        self._failed_polls = {model: self._failed_polls.get(model, 0) + 1 for model in problems}
        self._empty_polls = self._empty_polls + 1 if lists_nothing else 0
        for model, problem in problems.items():
            if self._failed_polls[model] == _POLLS_TO_REPORT:
                self._has_reported = True
                self._console.error(f"{name} does not route to every ready worker: {problem}")
        self._frontend.set_listed(self._empty_polls < _POLLS_TO_REPORT)
        # Only once, and only when it serves nothing, since its open requests end with it.
        if self._empty_polls == _POLLS_TO_RESTART:
            self._console.error(f"{name} lists no model, so it is killed to read discovery afresh")
            self._frontend.abort()
        elif self._empty_polls == 2 * _POLLS_TO_RESTART:
            causes = "; ".join(problems.values())
            self._console.error(f"{name} still serves nothing after its restart: {causes}")


def _poll(manager: ServiceManager, name: str, state_dir: StateDir) -> Finding:
    """The record of a node that has died still says `ready`, so check a problem with the nodes."""
    if not _compare(manager, name, process_table.processes(state_dir, refresh=False))[0]:
        return {}, False
    return _compare(manager, name, process_table.processes(state_dir))


def _compare(manager: ServiceManager, name: str, members: list[Member]) -> Finding:
    roles = {
        member.name: member.role
        for member in members
        if member.is_worker and member.group and member.state == "ready"
    }
    frontend = manager.plan.frontends[name]
    problems = listing_problems(manager.plan, roles, frontend)
    can_answer = any(role in DECODING_ROLES for role in roles.values())
    return problems, bool(problems) and can_answer and not listed_models(frontend)
