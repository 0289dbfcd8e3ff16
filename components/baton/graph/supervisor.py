"""Runs a graph on this machine: starts its processes, keeps them up, and stops them in order."""

import asyncio
import json
import os
import shlex
import signal
import time
from pathlib import Path

from baton.errors import BatonError
from baton.graph import roster
from baton.graph.compatibility import check_compatible
from baton.graph.console import Console
from baton.graph.plan import Plan
from baton.graph.readiness import ANSWERING_ROLES, example_request, routing_problem
from baton.graph.service import Service
from baton.graph.targets import TargetFile
from baton.runtime.addresses import check_free, http_url, reachable
from baton.runtime.hub import model_folder
from baton.runtime.lifecycle import first_of, stop_event
from baton.runtime.state import STATE_DIR_VARIABLE, StateDir

# A request that has begun needs those that come later in this list, and none before.
_STOP_ORDER = (
    ("balancer", "gateway"),
    ("encode",),
    ("prefill",),
    ("decode", "aggregated"),
    ("frontend",),
)
_POLL_SECONDS = 0.05
_PROGRESS_SECONDS = 10
_ROUTING_SECONDS = 30


def run_graph(plan: Plan, state_dir: StateDir, targets_path: Path | None = None) -> None:
    """Return once a signal has stopped the graph. Raise `BatonError` if it cannot serve."""
    check_free(plan.frontend.host, plan.frontend.port)
    roster.claim(state_dir)
    targets = TargetFile(plan.name, state_dir, targets_path)
    console = Console([launch.name for launch in plan.launches], plan.frontend.log_json)
    console.log(f"Starting the graph {plan.name}, with its state in {state_dir.path}")
    check_compatible(plan)
    # Once, here, so that the workers do not race for the same files behind one another's bars.
    for settings in (worker.settings for worker in plan.workers):
        model_folder(settings.model, settings.revision, weights=settings.load_format != "dummy")
    asyncio.run(_Supervisor(plan, state_dir, console, targets).run())


class _Supervisor:
    def __init__(
        self, plan: Plan, state_dir: StateDir, console: Console, targets: TargetFile
    ) -> None:
        self._targets = targets
        self._plan = plan
        self._state_dir = state_dir
        self._console = console
        self._services: list[Service] = []

    async def run(self) -> None:
        stop = stop_event()
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, stop.set)
        environ = os.environ | {
            STATE_DIR_VARIABLE: str(self._state_dir.path),
            "PYTHONUNBUFFERED": "1",
        }
        self._services = [
            Service(launch, environ, self._state_dir, self._console, self._write_roster)
            for launch in self._plan.launches
        ]
        try:
            await first_of(stop.wait(), self._serve(), self._targets.keep_current())
            stop.clear()
            self._console.log("Stopping once open requests finish. Press Ctrl-C to stop at once.")
            await first_of(stop.wait(), self._drain())
        finally:
            await asyncio.gather(*(service.kill() for service in self._services))

    async def _serve(self) -> None:
        needed = [each for each in self._services if each.role != "balancer"]
        for service in self._services:
            service.may_restart = service not in needed
        await first_of(self._await_ready(), *map(_fail_at_start, needed))
        for service in self._services:
            service.may_restart = True
        self._targets.refresh()
        self._announce()
        frontend = next(each for each in self._services if each.launch.role == "frontend")
        raise BatonError(f"the graph cannot serve any longer: {await frontend.ended()}")

    async def _await_ready(self) -> None:
        started = reported = time.monotonic()
        while late := [each.launch.name for each in self._services if _is_awaited(each)]:
            if time.monotonic() - reported >= _PROGRESS_SECONDS:
                reported = time.monotonic()
                self._console.log(f"Waiting for {', '.join(late)} ({reported - started:.0f} s)")
            await asyncio.sleep(_POLL_SECONDS)
        deadline = time.monotonic() + _ROUTING_SECONDS
        while problem := await asyncio.to_thread(routing_problem, self._plan, os.environ):
            if time.monotonic() > deadline:
                raise BatonError(f"every worker has started, but {problem}")
            await asyncio.sleep(_POLL_SECONDS)

    def _announce(self) -> None:
        host, port = self._plan.frontend.host, self._plan.frontend.port
        path, body = example_request(
            next(w for w in self._plan.workers if w.role in ANSWERING_ROLES)
        )
        self._console.show(
            f"\nBaton is ready at {http_url(host, port)}\n\n"
            f"  curl {shlex.quote(http_url(reachable(host), port) + path)}"
            " -H 'Content-Type: application/json'"
            f" -d {shlex.quote(json.dumps(body | {'max_tokens': 64}))}\n"
        )

    async def _drain(self) -> None:
        for service in self._services:
            service.may_restart = False
        for roles in _STOP_ORDER:
            await asyncio.gather(*(s.stop() for s in self._services if s.role in roles))

    def _write_roster(self) -> None:
        roster.write_roster(self._state_dir, [service.member for service in self._services])


def _is_awaited(service: Service) -> bool:
    return service.state == "starting" if service.role == "balancer" else service.state != "ready"


async def _fail_at_start(service: Service) -> None:
    raise BatonError(f"the graph did not start: {await service.ended()}")
