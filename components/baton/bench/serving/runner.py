"""Plays one workload against each target, with a progress bar, and keeps what came of it."""

import asyncio
import sys
from collections.abc import Sequence
from typing import Any

import msgspec
from tqdm import tqdm

from baton.bench.report.outcome import Outcome
from baton.bench.report.progress import Progress
from baton.bench.report.summary import LatencyLimits, Summary, caveats, summarize
from baton.bench.serving.targets import Observer, RunConfig, Target
from baton.bench.workloads.workload import RequestSpec
from baton.errors import BatonError

_BUSY_SHARE = 0.8


class Run(msgspec.Struct):
    name: str
    details: dict[str, Any] = {}
    failure: str | None = None  # why the target could not be measured to the end
    outcomes: list[Outcome] = []


class RunReport(msgspec.Struct, frozen=True):
    name: str
    details: dict[str, Any]
    failure: str | None
    notes: list[str]
    summary: Summary
    groups: dict[str, Summary]
    outcomes: list[Outcome]


class Runner:
    """`runs` grows as the work goes on, so it is of use after an interruption too."""

    def __init__(self, config: RunConfig, verbose: bool) -> None:
        self._config = config
        self._verbose = verbose
        self.runs: list[Run] = []

    async def run(self, targets: Sequence[Target], together: bool) -> None:
        if together:
            async with asyncio.TaskGroup() as tasks:
                for target in targets:
                    tasks.create_task(self._run_target(target))
        else:
            for target in targets:
                await self._run_target(target)

    async def _run_target(self, target: Target) -> None:
        run = Run(self._unique_name(target.name))
        self.runs.append(run)
        total = len(self._config.workload.requests)
        with Progress(run.name, total) as progress:

            def record(outcome: Outcome) -> None:
                run.outcomes.append(outcome)
                progress.advance()

            def log(line: str) -> None:
                if self._verbose:
                    tqdm.write(line, sys.stderr)

            try:
                await target.run(
                    self._config, Observer(record, progress.show_phase, log, run.details)
                )
            except BatonError as error:
                run.failure = str(error)

    def _unique_name(self, name: str) -> str:
        taken = {run.name for run in self.runs}
        names = (name, *(f"{name} ({number})" for number in range(2, len(taken) + 2)))
        return next(candidate for candidate in names if candidate not in taken)


def build_report(run: Run, requests: Sequence[RequestSpec], limits: LatencyLimits) -> RunReport:
    outcomes = sorted(run.outcomes, key=lambda outcome: outcome.index)
    summary = summarize(requests, outcomes, limits)
    notes = caveats(requests, outcomes, summary)
    if outcomes and len(outcomes) < len(requests):
        notes.append(
            f"stopped early: the figures cover {len(outcomes)} of {len(requests)} requests"
        )
    if (share := run.details.get("generator_cpu_share", 0)) > _BUSY_SHARE:
        notes.append(f"the load generator used {share:.0%} of a core, so it may be the limit")
    names = dict.fromkeys(request.group for request in requests if request.group)
    groups = {name: summarize(requests, outcomes, limits, name) for name in names}
    return RunReport(run.name, run.details, run.failure, notes, summary, groups, outcomes)
