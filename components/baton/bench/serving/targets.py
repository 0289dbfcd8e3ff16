"""What a workload can run against: a URL, a graph that is started for it, or the baseline."""

import contextlib
import functools
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from baton.bench.jobs import BaselineJob, BaselineResult, ModelOptions, run_job
from baton.bench.report.outcome import Outcome
from baton.bench.serving.client import OpenAIClient, RequestOptions, connect
from baton.bench.serving.load_generator import LoadGenerator
from baton.bench.serving.served_tokenizer import served_tokenizer
from baton.bench.workloads.prompts import PromptGenerator, load_tokenizer
from baton.bench.workloads.workload import Workload
from baton.errors import BatonError
from baton.graph.plan.launch_plan import LaunchPlan
from baton.graph.supervisor.running_graph import running_graph
from baton.runtime.process import Log
from baton.settings.resolve import ResolvedWorker


@dataclass(frozen=True)
class RunConfig:
    """What every target of one run gets."""

    workload: Workload
    warm_up: Workload
    prompt_seed: int
    tokenizer: str | None
    options: RequestOptions


@dataclass(frozen=True)
class Observer:
    record: Callable[[Outcome], None]
    show_phase: Callable[[str], None]
    log: Log
    details: dict[str, Any] = field(default_factory=dict)  # for the JSON file


@dataclass(frozen=True)
class UrlTarget:
    name: str
    url: str  # ends in /v1
    model: str | None  # None means the server's only model
    files: str | None = None  # what has its tokenizer, if that is not `model`

    async def run(self, config: RunConfig, observer: Observer) -> None:
        async with connect(self.url, config.options) as client:
            model = self.model or await client.only_model()
            observer.details.update(url=self.url, model=model)
            generator = await _prompt_generator(config, client, model, self.files)
            make_body = functools.partial(client.request_body, model, generator)
            observer.show_phase("warming up")
            warm_up: list[Outcome] = []
            await LoadGenerator(config.warm_up, make_body, client.send, warm_up.append).run()
            if warm_up and all(outcome.error for outcome in warm_up):
                raise BatonError(f"no warm-up request succeeded: {warm_up[0].error}")
            observer.show_phase("measuring")
            started, cpu_started = time.perf_counter(), time.process_time()
            await LoadGenerator(config.workload, make_body, client.send, observer.record).run()
            cpu_share = (time.process_time() - cpu_started) / (time.perf_counter() - started)
            observer.details["generator_cpu_share"] = cpu_share


@dataclass(frozen=True)
class GraphTarget:
    name: str
    path: Path
    plan: LaunchPlan
    model: str | None  # in place of the graph's
    env: dict[str, str]
    worker: ResolvedWorker  # one of the model to measure

    async def run(self, config: RunConfig, observer: Observer) -> None:
        async with self.running(observer.show_phase, observer.log, observer.details) as server:
            await server.run(config, observer)

    @contextlib.asynccontextmanager
    async def running(
        self, show_phase: Callable[[str], None], log: Log, details: dict[str, Any]
    ) -> AsyncIterator[UrlTarget]:
        details.update(graph=str(self.path), env=self.env, processes=self._processes())
        show_phase("starting")
        started, path = time.perf_counter(), str(self.path.absolute())
        async with running_graph(path, model=self.model, env=self.env, log=log) as graph:
            details["ready_seconds"] = time.perf_counter() - started
            try:
                worker = self.worker
                files = worker.settings.tokenizer or worker.settings.model
                yield UrlTarget(self.name, f"{graph.url}/v1", worker.served_model_name, files)
            finally:
                show_phase("stopping")

    def _processes(self) -> list[dict[str, Any]]:
        """Only threads and GPUs are taken from the environment, since it may hold secrets."""
        return [
            {
                "name": launch.name,
                "role": launch.role,
                "argv": launch.argv,
                "threads": launch.env.get("OMP_NUM_THREADS"),
                "gpus": launch.env.get("CUDA_VISIBLE_DEVICES"),
            }
            for launch in self.plan.local_launches
            if launch.model in (None, self.worker.served_model_name)
        ]


@dataclass(frozen=True)
class BaselineTarget:
    model_options: ModelOptions
    threads: int
    name: str = "transformers"

    async def run(self, config: RunConfig, observer: Observer) -> None:
        def record(result: BaselineResult) -> None:
            if result.round == 1:  # round 0 is the warm-up
                observer.record(result.outcome)

        observer.details.update(peer=self.model_options, threads=self.threads)
        observer.show_phase("loading, warming up and measuring")
        rounds = [config.warm_up, config.workload]
        job = BaselineJob(self.model_options, rounds, config.prompt_seed, config.tokenizer)
        await run_job(job, BaselineResult, record, self.threads, observer.log)


Target = UrlTarget | GraphTarget | BaselineTarget


async def _prompt_generator(
    config: RunConfig, client: OpenAIClient, model: str, files: str | None
) -> PromptGenerator:
    if config.tokenizer is not None:
        return PromptGenerator(config.prompt_seed, load_tokenizer(config.tokenizer))
    if config.options.prompts == "ids":
        return PromptGenerator(config.prompt_seed)
    try:
        return PromptGenerator(config.prompt_seed, load_tokenizer(files or model))
    except BatonError as error:
        if tokenizer := await served_tokenizer(client, model, config.options.prompts == "chat"):
            return PromptGenerator(config.prompt_seed, tokenizer)
        raise BatonError(f"text needs a tokenizer, which --tokenizer names: {error}") from None
