"""The engine's counters and timings. Health checks stay out of all of them."""

import time
from collections import Counter
from typing import Literal

from baton.contract import StepLoad, StepReport
from baton.engines.builtin.core.sequence import Job


class Tally:
    def __init__(self) -> None:
        self.prompt_tokens: Counter[Literal["computed", "cached", "transferred"]] = Counter(
            {"computed": 0, "cached": 0, "transferred": 0}
        )
        self.generated_tokens = 0
        self.expired_leases = 0
        self._queued_since: dict[Job, float] = {}
        self._queue_seconds: list[float] = []
        self._steps: list[StepReport] = []
        self._landed_at = 0.0

    def count_prompt(self, job: Job, source: Literal["computed", "transferred"]) -> None:
        if not job.prompt_counted and not job.request.probe:
            job.prompt_counted = True
            found = job.found_tokens or 0
            self.prompt_tokens["cached"] += found
            self.prompt_tokens[source] += job.prompt_len - found

    def count_generated(self, job: Job, tokens: int) -> None:
        if not job.request.probe:
            self.generated_tokens += tokens

    def note_queued(self, job: Job, arrived_at: float) -> None:
        if not job.request.probe:
            self._queued_since[job] = arrived_at

    def note_admitted(self, job: Job) -> None:
        """Only the first time counts: the wait after a preemption is not queue time."""
        if (since := self._queued_since.pop(job, None)) is not None:
            self._queue_seconds.append(time.monotonic() - since)

    def note_ended(self, job: Job) -> None:
        self._queued_since.pop(job, None)

    def note_landed(self, load: StepLoad, launched_at: float) -> None:
        # A step that was launched ahead began when the one before it landed.
        began, self._landed_at = max(launched_at, self._landed_at), time.monotonic()
        if size := load.prefill_requests + load.decode_requests:
            self._steps.append(StepReport(self._landed_at - began, size, load))

    def take_timings(self) -> tuple[tuple[StepReport, ...], tuple[float, ...]]:
        """The steps and the queue times since the last call."""
        timings = tuple(self._steps), tuple(self._queue_seconds)
        self._steps, self._queue_seconds = [], []
        return timings
