"""The engine's counters and timings. Health checks stay out of all of them."""

import time
from collections import Counter
from typing import Literal

from baton.contract import StepLoad, StepReport
from baton.engines.builtin.core.sequence import SequenceGroup


class EngineStats:
    def __init__(self) -> None:
        self.prompt_tokens: Counter[Literal["computed", "cached", "transferred"]] = Counter(
            {"computed": 0, "cached": 0, "transferred": 0}
        )
        self.generated_tokens = 0
        self.expired_leases = 0
        self._queued_since: dict[SequenceGroup, float] = {}
        self._queue_seconds: list[float] = []
        self._steps: list[StepReport] = []
        self._landed_at = 0.0

    def count_prompt(
        self, group: SequenceGroup, source: Literal["computed", "transferred"]
    ) -> None:
        if not group.prompt_counted and not group.request.probe:
            group.prompt_counted = True
            found = group.found_tokens or 0
            self.prompt_tokens["cached"] += found
            self.prompt_tokens[source] += group.prompt_len - found

    def count_generated(self, group: SequenceGroup, tokens: int) -> None:
        if not group.request.probe:
            self.generated_tokens += tokens

    def note_queued(self, group: SequenceGroup, arrived_at: float) -> None:
        if not group.request.probe:
            self._queued_since[group] = arrived_at

    def note_admitted(self, group: SequenceGroup) -> None:
        """Only the first time counts: the wait after a preemption is not queue time."""
        if (since := self._queued_since.pop(group, None)) is not None:
            self._queue_seconds.append(time.monotonic() - since)

    def note_ended(self, group: SequenceGroup) -> None:
        self._queued_since.pop(group, None)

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
