"""Runs one workload against each target, with a progress bar, and keeps the outcomes."""

import asyncio
import sys
from collections.abc import Sequence

from tqdm import tqdm

from baton.bench.report.outcome import Outcome
from baton.bench.report.progress import Progress
from baton.bench.report.summary import Run
from baton.bench.serving.targets import Observer, RunConfig, Target
from baton.errors import BatonError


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

            observer = Observer(record, progress.show_phase, log, run.details)
            try:
                await target.run(self._config, observer)
            except BatonError as error:
                run.failure = str(error)

    def _unique_name(self, name: str) -> str:
        taken = {run.name for run in self.runs}
        names = (name, *(f"{name} ({number})" for number in range(2, len(taken) + 2)))
        return next(candidate for candidate in names if candidate not in taken)
