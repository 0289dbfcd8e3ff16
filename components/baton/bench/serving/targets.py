"""What a workload can be played against: a URL, a graph that is started for it, or a peer."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from baton.bench.children import run_job
from baton.bench.jobs import PEER_MODULE, ModelChoice, PeerJob, PeerResult
from baton.bench.report.outcome import Outcome
from baton.bench.serving.client import RequestStyle, connect
from baton.bench.serving.load_generator import LoadGenerator
from baton.bench.workloads.prompts import PromptWriter, load_tokenizer
from baton.bench.workloads.workload import Workload
from baton.errors import BatonError
from baton.graph.background import Log, running_graph
from baton.graph.plan import Plan


@dataclass(frozen=True)
class Trial:
    """What every target of one run gets."""

    workload: Workload
    warm_up: Workload
    prompt_seed: int
    tokenizer: str | None
    style: RequestStyle


@dataclass(frozen=True)
class Observer:
    record: Callable[[Outcome], None]
    show_phase: Callable[[str], None]
    log: Log
    details: dict[str, Any] = field(default_factory=dict)  # for the JSON file


class Target(Protocol):
    @property
    def name(self) -> str: ...

    async def play(self, trial: Trial, observer: Observer) -> None: ...


@dataclass(frozen=True)
class UrlTarget:
    name: str
    url: str  # ends in /v1
    model: str | None  # None is the server's only one

    async def play(self, trial: Trial, observer: Observer) -> None:
        async with connect(self.url, trial.style) as server:
            model = self.model or await server.only_model()
            observer.details.update(url=self.url, model=model)
            write = functools.partial(server.body, model, _writer(trial, model))
            observer.show_phase("warming up")
            warm: list[Outcome] = []
            await LoadGenerator(trial.warm_up, write, server.send, warm.append).run()
            if warm and all(each.error for each in warm):
                raise BatonError(f"no warm-up request succeeded: {warm[0].error}")
            observer.show_phase("measuring")
            started, used = time.perf_counter(), time.process_time()
            await LoadGenerator(trial.workload, write, server.send, observer.record).run()
            share = (time.process_time() - used) / (time.perf_counter() - started)
            observer.details["generator_cpu_share"] = share


@dataclass(frozen=True)
class GraphTarget:
    name: str
    path: Path
    plan: Plan
    model: str | None  # in place of the graph's
    env: dict[str, str]

    async def play(self, trial: Trial, observer: Observer) -> None:
        observer.details.update(graph=str(self.path), env=self.env, processes=self._processes())
        observer.show_phase("starting")
        started, path = time.perf_counter(), str(self.path.absolute())
        async with running_graph(path, model=self.model, env=self.env, log=observer.log) as graph:
            observer.details["ready_seconds"] = time.perf_counter() - started
            served = self.plan.workers[0].served_model_name
            try:
                await UrlTarget(self.name, f"{graph.url}/v1", served).play(trial, observer)
            finally:
                observer.show_phase("stopping")

    def _processes(self) -> list[dict[str, Any]]:
        """Of the environment only the placement, since the rest may hold secrets."""
        return [
            {
                "name": launch.name,
                "role": launch.role,
                "argv": launch.argv,
                "threads": launch.env.get("OMP_NUM_THREADS"),
                "gpus": launch.env.get("CUDA_VISIBLE_DEVICES"),
            }
            for launch in self.plan.launches
        ]


@dataclass(frozen=True)
class PeerTarget:
    choice: ModelChoice
    threads: int
    name: str = "transformers"

    async def play(self, trial: Trial, observer: Observer) -> None:
        def record(result: PeerResult) -> None:
            if result.round == 1:
                observer.record(result.outcome)

        observer.details.update(peer=self.choice, threads=self.threads)
        observer.show_phase("loading, warming up and measuring")
        rounds = [trial.warm_up, trial.workload]
        job = PeerJob(self.choice, rounds, trial.prompt_seed, trial.tokenizer)
        await run_job(PEER_MODULE, job, PeerResult, record, self.threads, observer.log)


def _writer(trial: Trial, model: str) -> PromptWriter:
    if trial.tokenizer is not None:
        return PromptWriter(trial.prompt_seed, load_tokenizer(trial.tokenizer))
    if trial.style.prompts == "ids":
        return PromptWriter(trial.prompt_seed)
    try:
        return PromptWriter(trial.prompt_seed, load_tokenizer(model))
    except BatonError as error:
        raise BatonError(f"text needs a tokenizer, which --tokenizer names: {error}") from None
