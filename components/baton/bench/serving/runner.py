"""Plays one workload against each target, with a progress bar, and keeps what came of it."""

import asyncio
import sys
from collections.abc import Sequence
from typing import Any

import msgspec
from tqdm import tqdm

from baton.bench.report.outcome import Outcome
from baton.bench.report.progress import Progress
from baton.bench.report.summary import Limits, Summary, caveats, summarize
from baton.bench.serving.targets import Observer, Target, Trial
from baton.bench.workloads.workload import Call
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

    def __init__(self, trial: Trial, verbose: bool) -> None:
        self._trial = trial
        self._verbose = verbose
        self.runs: list[Run] = []

    async def play(self, targets: Sequence[Target], together: bool) -> None:
        if together:
            async with asyncio.TaskGroup() as tasks:
                for target in targets:
                    tasks.create_task(self._play_one(target))
        else:
            for target in targets:
                await self._play_one(target)

    async def _play_one(self, target: Target) -> None:
        run = Run(self._unique(target.name))
        self.runs.append(run)
        total = len(self._trial.workload.calls)
        with Progress(run.name, total) as progress:

            def record(outcome: Outcome) -> None:
                run.outcomes.append(outcome)
                progress.advance()

            def log(line: str) -> None:
                if self._verbose:
                    tqdm.write(line, sys.stderr)

            try:
                await target.play(
                    self._trial, Observer(record, progress.show_phase, log, run.details)
                )
            except BatonError as error:
                run.failure = str(error)

    def _unique(self, name: str) -> str:
        taken = {run.name for run in self.runs}
        names = (name, *(f"{name} ({number})" for number in range(2, len(taken) + 2)))
        return next(each for each in names if each not in taken)


def report_on(run: Run, calls: Sequence[Call], limits: Limits) -> RunReport:
    outcomes = sorted(run.outcomes, key=lambda outcome: outcome.index)
    summary = summarize(calls, outcomes, limits)
    notes = caveats(calls, outcomes, summary)
    if outcomes and len(outcomes) < len(calls):
        notes.append(f"stopped early: the figures cover {len(outcomes)} of {len(calls)} requests")
    if (share := run.details.get("generator_cpu_share", 0)) > _BUSY_SHARE:
        notes.append(f"the load generator used {share:.0%} of a core, so it may be the limit")
    names = dict.fromkeys(call.group for call in calls if call.group)
    groups = {name: summarize(calls, outcomes, limits, name) for name in names}
    return RunReport(run.name, run.details, run.failure, notes, summary, groups, outcomes)
