"""Compares a node as it should be with what it is, and repairs the difference or says why not."""

import asyncio
import contextlib
import http.client
from collections.abc import Callable

from baton.errors import BatonError
from baton.graph.control import process_table as roster
from baton.graph.control.nodes import read_peers
from baton.graph.supervisor.console import Console
from baton.graph.supervisor.readiness import ANSWERING_ROLES, COMING, listed_models, listing_problem
from baton.graph.supervisor.resources import Reserve
from baton.graph.supervisor.service import Service
from baton.graph.supervisor.service_manager import Crew
from baton.runtime.lifecycle import in_thread
from baton.runtime.members import Member
from baton.runtime.state import StateDir

_FILES_SECONDS = 0.25
_ROUTES_SECONDS = 2
# A frontend loads a tokenizer for a new model, and a change of role unlists workers for a moment.
_LOOKS_TO_REPORT = 3
_LOOKS_TO_RESTART = 8


async def keep_files(crew: Crew, state_dir: StateDir, publish: Callable[[], None]) -> None:
    """Write again what a full disk refused or someone deleted, and look after the reserve."""
    reserve = Reserve(state_dir)
    try:
        while True:
            services = crew.services.values()
            if any(service.lacks_room for service in services):
                reserve.release()
            elif not any(service.state in COMING for service in services):
                reserve.fill()
            crew.write_roster()
            with contextlib.suppress(OSError, BatonError):  # the roster's failure names the cause
                if read_peers(state_dir) is None:
                    publish()
            await asyncio.sleep(_FILES_SECONDS)
    finally:
        reserve.release()


async def keep_routes(crew: Crew, state_dir: StateDir, console: Console) -> None:
    """Each worker keeps its own entries in discovery. This checks that frontends follow them."""
    frontends = [service for service in crew.services.values() if service.role == "frontend"]
    audits = [RouteAudit(frontend, console) for frontend in frontends]
    while True:
        await asyncio.sleep(_ROUTES_SECONDS)
        for frontend, audit in zip(frontends, audits, strict=True):
            if frontend.state in ("ready", "unlisted"):
                # A frontend that is too busy to answer gives no sign either way.
                with contextlib.suppress(
                    OSError, ValueError, BatonError, http.client.HTTPException
                ):
                    audit.note(*await in_thread(_look, crew, frontend.launch.name, state_dir))


class RouteAudit:
    def __init__(self, frontend: Service, console: Console) -> None:
        self._frontend = frontend
        self._console = console
        self._bad_looks = self._blind_looks = 0

    def note(self, problem: str | None, is_blind: bool) -> None:
        """A blind frontend lists no model, although some worker is ready to answer."""
        name = self._frontend.launch.name
        if problem is None and self._bad_looks >= _LOOKS_TO_REPORT:
            self._console.log(f"{name} routes to every ready worker again")
        self._bad_looks = self._bad_looks + 1 if problem else 0
        self._blind_looks = self._blind_looks + 1 if is_blind else 0
        if self._bad_looks == _LOOKS_TO_REPORT:
            self._console.log(f"{name} does not route to every ready worker: {problem}")
        self._frontend.show_listed(self._blind_looks < _LOOKS_TO_REPORT)
        # Only once, and only when it serves nothing, since its open requests end with it.
        if self._blind_looks == _LOOKS_TO_RESTART:
            self._console.log(f"{name} lists no model, so it is killed to read discovery afresh")
            self._frontend.abort()
        elif self._blind_looks == 2 * _LOOKS_TO_RESTART:
            self._console.log(f"{name} still serves nothing after its restart: {problem}")


def _look(crew: Crew, name: str, state_dir: StateDir) -> tuple[str | None, bool]:
    """The record of a node that has died still says `ready`, so a bad look asks the nodes."""
    if _compare(crew, name, roster.processes(state_dir, ask=False))[0] is None:
        return None, False
    return _compare(crew, name, roster.processes(state_dir))


def _compare(crew: Crew, name: str, members: list[Member]) -> tuple[str | None, bool]:
    roles = {m.name: m.role for m in members if m.is_worker and m.group and m.state == "ready"}
    frontend = crew.plan.frontends[name]
    problem = listing_problem(crew.plan, roles, frontend)
    can_answer = any(role in ANSWERING_ROLES for role in roles.values())
    return problem, bool(problem) and can_answer and not listed_models(frontend)
