"""Compares a node as it should be with what it is, and repairs the difference or says why not."""

import asyncio
import contextlib
import http.client
from collections.abc import Callable

from baton.errors import BatonError
from baton.graph.control import process_table
from baton.graph.control.nodes import read_known_nodes
from baton.graph.supervisor.console import Console
from baton.graph.supervisor.readiness import (
    DECODING_ROLES,
    STARTING_STATES,
    listed_models,
    listing_problem,
)
from baton.graph.supervisor.resources import ResourceReserve
from baton.graph.supervisor.service import Service
from baton.graph.supervisor.service_manager import ServiceManager
from baton.runtime.lifecycle import in_thread
from baton.runtime.members import Member
from baton.runtime.state import StateDir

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
        self._failed_polls = self._empty_polls = 0

    def record(self, problem: str | None, lists_nothing: bool) -> None:
        """`lists_nothing`: the frontend lists no model, although a worker is ready to decode."""
        name = self._frontend.launch.name
        if problem is None and self._failed_polls >= _POLLS_TO_REPORT:
            self._console.log(f"{name} routes to every ready worker again")
        self._failed_polls = self._failed_polls + 1 if problem else 0
        self._empty_polls = self._empty_polls + 1 if lists_nothing else 0
        if self._failed_polls == _POLLS_TO_REPORT:
            self._console.log(f"{name} does not route to every ready worker: {problem}")
        self._frontend.set_listed(self._empty_polls < _POLLS_TO_REPORT)
        # Only once, and only when it serves nothing, since its open requests end with it.
        if self._empty_polls == _POLLS_TO_RESTART:
            self._console.log(f"{name} lists no model, so it is killed to read discovery afresh")
            self._frontend.abort()
        elif self._empty_polls == 2 * _POLLS_TO_RESTART:
            self._console.log(f"{name} still serves nothing after its restart: {problem}")


def _poll(manager: ServiceManager, name: str, state_dir: StateDir) -> tuple[str | None, bool]:
    """The record of a node that has died still says `ready`, so check a problem with the nodes."""
    if _compare(manager, name, process_table.processes(state_dir, refresh=False))[0] is None:
        return None, False
    return _compare(manager, name, process_table.processes(state_dir))


def _compare(manager: ServiceManager, name: str, members: list[Member]) -> tuple[str | None, bool]:
    roles = {
        member.name: member.role
        for member in members
        if member.is_worker and member.group and member.state == "ready"
    }
    frontend = manager.plan.frontends[name]
    problem = listing_problem(manager.plan, roles, frontend)
    can_answer = any(role in DECODING_ROLES for role in roles.values())
    return problem, bool(problem) and can_answer and not listed_models(frontend)
