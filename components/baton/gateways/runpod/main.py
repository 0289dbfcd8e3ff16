"""`python -m baton.gateways.runpod`: start a graph, then hand the main thread to RunPod's SDK."""

import argparse
import asyncio
import contextlib
import json
import os
import signal
import sys
import threading
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

from baton.concurrency import is_done_within
from baton.contract.background import Tasks
from baton.errors import BatonError
from baton.gateways.frontend_client import FrontendClient
from baton.gateways.refusal import RefusalError
from baton.gateways.runpod.fitness import check_fitness
from baton.gateways.runpod.handler import Handler
from baton.gateways.runpod.settings import RunpodSettings
from baton.graph.control.process_table import processes
from baton.graph.spec.loader import shipped_graphs
from baton.graph.supervisor.running_graph import RunningGraph, running_graph
from baton.runtime.blocking_portal import BlockingPortal
from baton.runtime.lifecycle import STOP_SIGNALS, exit_status, stop_on_failure
from baton.runtime.log_relay import relay_logs
from baton.runtime.members import Member, models_of
from baton.runtime.state import StateDir
from baton.settings.schema.flags import parse
from baton.settings.worker import WorkerSettings

_PROGRAM = "python -m baton.gateways.runpod"
_POLL_SECONDS = 0.5
_LAST_REPORTS_SECONDS = 3  # for open jobs to tell the platform that they failed


def main() -> int:
    return exit_status(_run)


def _run() -> None:
    if {"-h", "--help", "--version"} & set(sys.argv):  # or the SDK's parser would answer
        parse(RunpodSettings, sys.argv[1:], os.environ, _PROGRAM)
    serverless = _import_sdk()
    sdk_flags, own_flags = serverless.parser.parse_known_args()
    settings = parse(RunpodSettings, own_flags, os.environ, _PROGRAM)
    model = parse(WorkerSettings, [], os.environ).model
    if not (model or settings.graph):
        raise BatonError("set TRTLLM_MODEL to a Hugging Face name or a folder, or set BATON_GRAPH")
    is_whole = _needs_whole_replies(sdk_flags)
    for number in (*STOP_SIGNALS, signal.SIGUSR1):
        signal.signal(number, lambda *_: sys.exit(0))  # so that the graph is stopped on the way
    if not (is_whole or sdk_flags.rp_serve_api):  # the SDK checks only where it takes queued jobs
        check_fitness()
    relay_logs()
    deployment = _Deployment(settings, model)
    try:
        with BlockingPortal(deployment.running(), "graph") as host:
            serverless.start(
                {
                    "handler": host.resource.whole if is_whole else host.resource.stream,
                    "concurrency_modifier": lambda _: settings.max_concurrency,
                    "return_aggregate_stream": True,
                }
            )
    except SystemExit:
        if deployment.fatal_error is None:
            raise
    if deployment.fatal_error is not None:
        raise BatonError(deployment.fatal_error)


def _import_sdk() -> Any:
    if "RUNPOD_DEBUG_LEVEL" not in os.environ:  # its own default logs every generated text
        os.environ.setdefault("RUNPOD_LOG_LEVEL", "INFO")
    try:
        import runpod
    except ImportError as error:
        raise BatonError(
            f"RunPod's SDK cannot be imported ({error}); pip install 'baton-llm[runpod]'"
        ) from None
    return runpod.serverless


def _needs_whole_replies(flags: argparse.Namespace) -> bool:
    """Raises for what the SDK would refuse only once the model has loaded."""
    if flags.rp_serve_api:
        return False
    if os.environ.get("RUNPOD_REALTIME_PORT", "0") != "0":
        return True  # that mode runs no generator either
    if flags.test_input:
        try:
            json.loads(flags.test_input)["input"]
        except (ValueError, LookupError, TypeError):
            raise BatonError('--test_input must be JSON like {"input": {"prompt": "Hi"}}') from None
        return True
    if "RUNPOD_WEBHOOK_GET_JOB" in os.environ:
        return False
    if not Path("test_input.json").exists():
        raise BatonError("no job can come outside RunPod; pass --test_input JSON or --rp_serve_api")
    return True


class _Deployment:
    def __init__(self, settings: RunpodSettings, model: str) -> None:
        self.fatal_error: str | None = None
        self._settings = settings
        self._model = model

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Handler]:
        name = self._settings.graph or str(shipped_graphs()["agg"])
        chosen = StateDir.chosen(None)
        async with running_graph(
            name, model=self._model, state_dir=chosen.path if chosen else None, log=_show
        ) as graph:
            models = await _served_models(graph)
            handler = Handler(
                graph.url, models[0], self._settings, lambda: self.fatal_error, models[1:]
            )
            watching = Tasks(stop_on_failure("watching the graph"))
            watching.spawn(self._exit_on_failure(graph, models))
            try:
                yield handler
            finally:
                watching.cancel()

    async def _exit_on_failure(self, graph: RunningGraph, models: Sequence[str]) -> None:
        """The platform replaces a worker that ends. One that stayed would fail every job."""
        self.fatal_error = await _wait_for_failure(graph, models)
        main_thread = threading.main_thread().ident or 0
        signal.pthread_kill(main_thread, signal.SIGTERM)  # the SDK then takes no more jobs
        await asyncio.sleep(_LAST_REPORTS_SECONDS)
        signal.pthread_kill(main_thread, signal.SIGUSR1)  # it may sit in a poll for 90 s


async def _wait_for_failure(graph: RunningGraph, models: Sequence[str]) -> str:
    """Return why a model will never be served again. `baton up` may outlive its workers."""
    exited = asyncio.ensure_future(graph.process.cause())
    try:
        async with FrontendClient([graph.url]) as frontends:
            while not await is_done_within(exited, _POLL_SECONDS):
                members = await asyncio.to_thread(processes, graph.state_dir)
                for model in models:
                    if lost := _lost_workers(members, model):
                        with contextlib.suppress(RefusalError):
                            if model not in await frontends.models():
                                return f"the graph cannot serve without {', '.join(lost)}"
        return f"the graph has ended: baton up {exited.result()}"
    finally:
        exited.cancel()


def _lost_workers(members: Sequence[Member], model: str) -> list[str]:
    """None while one of the model's workers may yet come to serve."""
    workers = [member for member in members if member.model == model]
    if any(worker.state in ("starting", "restarting") for worker in workers):
        return []
    return [worker.name for worker in workers if worker.state in ("failed", "stopped")]


async def _served_models(graph: RunningGraph) -> list[str]:
    """In the graph's order, which the frontend does not keep."""
    own = models_of(await asyncio.to_thread(processes, graph.state_dir))
    with contextlib.suppress(RefusalError):
        async with FrontendClient([graph.url]) as frontends:
            if listed := await frontends.models():
                return [model for model in own if model in listed] or listed
    raise BatonError("the graph started, but its frontend lists no model")


def _show(line: str) -> None:
    with contextlib.suppress(OSError):
        print(line, flush=True)
