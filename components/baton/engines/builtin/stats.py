"""The engine's counters, timings and load. Health checks stay out of all of them."""

import time
from collections import Counter
from itertools import chain
from typing import Literal

from baton.contract import StepLoad, StepReport
from baton.engines.builtin.core import Scheduler, SchedulerOutput, SequenceGroup


class EngineStats:
    def __init__(self) -> None:
        self.prompt_tokens: Counter[Literal["computed", "cached", "transferred"]] = Counter(
            {"computed": 0, "cached": 0, "transferred": 0}
        )
        self.generated_tokens = 0
        self._queued_since: dict[SequenceGroup, float] = {}
        self._queue_seconds: list[float] = []
        self._steps: list[StepReport] = []
        self._last_step_end = 0.0

    def count_prompt(
        self, group: SequenceGroup, source: Literal["computed", "transferred"]
    ) -> None:
        if not group.prompt_counted and not group.request.probe:
            group.prompt_counted = True
            num_cached = group.local_cached_tokens or 0
            self.prompt_tokens["cached"] += num_cached
            self.prompt_tokens[source] += group.prompt_len - num_cached

    def count_generated(self, group: SequenceGroup, num_tokens: int) -> None:
        if not group.request.probe:
            self.generated_tokens += num_tokens

    def record_queued(self, group: SequenceGroup, arrived_at: float) -> None:
        if not group.request.probe:
            self._queued_since[group] = arrived_at

    def record_admitted(self, group: SequenceGroup) -> None:
        """Only the first admission counts: the wait after a preemption is not queue time."""
        if (since := self._queued_since.pop(group, None)) is not None:
            self._queue_seconds.append(time.monotonic() - since)

    def record_ended(self, group: SequenceGroup) -> None:
        self._queued_since.pop(group, None)

    def record_step(self, load: StepLoad, launched_at: float) -> float:
        """Return the seconds that the step took, which has just ended."""
        # A step that was launched ahead began when the one before it ended.
        began = max(launched_at, self._last_step_end)
        self._last_step_end = time.monotonic()
        seconds = self._last_step_end - began
        if batch_size := load.prefill_requests + load.decode_requests:
            self._steps.append(StepReport(seconds, batch_size, load))
        return seconds

    def take_timings(self) -> tuple[tuple[StepReport, ...], tuple[float, ...]]:
        """The steps and the queue times since the last call."""
        timings = tuple(self._steps), tuple(self._queue_seconds)
        self._steps, self._queue_seconds = [], []
        return timings


def step_load(step: SchedulerOutput, scheduler: Scheduler) -> StepLoad:
    """The work in a step just scheduled and in the queue, as Dynamo's planner counts it."""
    prefills, decodes = [], []
    for scheduled in step.sequences:
        group = scheduler.sequences[scheduled.seq_id].group
        if group.request.probe:
            continue
        # The tokens that a preempted sequence computes again are prefill too.
        if scheduled.is_prefill or scheduled.start < group.prompt_len:
            prefills.append(scheduled)
        else:
            decodes.append(scheduled)
    queued_prefills, queued_decodes = [], []
    for sequence in chain(scheduler.waiting, scheduler.deferred, scheduler.loading):
        length = len(sequence.token_ids)
        if sequence.group.request.probe:
            continue
        if length > sequence.group.prompt_len:
            queued_decodes.append(length)
        else:
            queued_prefills.append(length)
    return StepLoad(
        prefill_requests=len(prefills),
        prefill_tokens=sum(len(scheduled.token_ids) for scheduled in prefills),
        prefill_kv_tokens=sum(scheduled.start for scheduled in prefills),
        decode_requests=len(decodes),
        decode_kv_tokens=sum(scheduled.start for scheduled in decodes),
        queued_prefill_requests=len(queued_prefills),
        queued_prefill_tokens=sum(queued_prefills),
        queued_decode_requests=len(queued_decodes),
        queued_decode_kv_tokens=sum(queued_decodes),
    )
