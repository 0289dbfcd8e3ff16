"""Sizes steps by their time, so that no stream waits longer than its user accepts."""

import bisect
import contextlib
import logging
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from baton.engines.builtin.core.budget import StepBudget
from baton.engines.builtin.core.step import SchedulerOutput
from baton.engines.builtin.core.step_costs import StepCosts, Work

logger = logging.getLogger(__name__)

MIN_PROMPT_TOKENS = 8  # prompts get these even when the streams alone exceed the limit
# With no stream a step may be this many limits long. A request that arrives has to wait for it.
_IDLE_LIMITS = 4
_FIRST_CHUNK_TOKENS = 32  # twice as many are tried before any step has been measured
_ERRORS = 32
_ERROR_QUANTILE = 0.8
_MIN_ERROR, _MAX_ERROR = 0.95, 2.0  # the fit itself corrects larger ones
_STEPS_BEFORE_WARNING = 100


@dataclass
class _LargestStep:
    """The most work of one kind that a step has had. Beyond it, the fit is only a guess."""

    size: int
    seconds: float = 0.0

    def record(self, size: float, seconds: float) -> None:
        if size >= self.size:
            self.size, self.seconds = int(size), seconds

    def most_within(self, limit: float) -> int:
        """It grows as if all of the step's time had gone to that work, and doubles at most."""
        return math.ceil(self.size * max(limit / max(self.seconds, limit / 2), 1))


class PauseLimit:
    def __init__(self, seconds: float, row_multiple: int = 1) -> None:
        """A step that time cuts short ends at a multiple of `row_multiple`, to waste no padding."""
        self._seconds = seconds
        self._row_multiple = row_multiple
        self._costs = StepCosts()
        self._planned_with = self._costs.fit()
        self._errors: deque[float] = deque(maxlen=_ERRORS)  # measured over predicted time
        self._aim = seconds  # for a step's predicted time
        self._most_decodes = _LargestStep(1)
        self._most_chunk_tokens = _LargestStep(_FIRST_CHUNK_TOKENS)
        self._late_steps = 0
        self._has_warned = False

    def budget(self, tokens: int, has_streams: bool) -> StepBudget:
        self._planned_with = self._costs.fit()
        errors = sorted(self._errors) or [1.0]
        self._aim = self._seconds / errors[int((len(errors) - 1) * _ERROR_QUANTILE)]
        most = self._most_decodes, self._most_chunk_tokens
        budget = _TimedBudget(tokens, self._aim, self._planned_with, self._row_multiple, *most)
        if has_streams:
            budget.begin_stream()
        return budget

    def record(self, step: SchedulerOutput, seconds: float) -> None:
        work = Work.of(step)
        predicted = work.seconds(self._planned_with)
        # Only the errors of steps near the limit say how much room to leave.
        if predicted > self._aim / 2:
            self._errors.append(min(max(seconds / predicted, _MIN_ERROR), _MAX_ERROR))
        self._costs.record(work, seconds)
        self._most_decodes.record(work.decodes, seconds)
        # Further choices fill every step up to the limit, which must not keep chunks from growing.
        decodes = Work(0, work.decodes, work.decode_keys, 0, 0, 0, work.forks).seconds(
            self._planned_with
        )
        self._most_chunk_tokens.record(work.chunk_tokens, seconds - decodes)
        if work.decodes:
            self._warn_if_out_of_reach(work, seconds)

    def _warn_if_out_of_reach(self, work: Work, seconds: float) -> None:
        is_late = seconds > self._seconds and work.chunk_tokens <= MIN_PROMPT_TOKENS
        self._late_steps = self._late_steps + 1 if is_late else 0
        if self._late_steps == _STEPS_BEFORE_WARNING and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "A step of %d streams takes %.1f ms, so --max-pause-ms %g cannot be kept and "
                "prompts advance slowly; raise it, or lower --max-batch-size",
                work.decodes,
                seconds * 1e3,
                self._seconds * 1e3,
            )


class _TimedBudget(StepBudget):
    def __init__(
        self,
        tokens: int,
        limit: float,
        costs: Work,
        row_multiple: int,
        most_decodes: _LargestStep,
        most_chunk_tokens: _LargestStep,
    ) -> None:
        super().__init__(tokens)
        self._stream_limit, self._limit = limit, limit * _IDLE_LIMITS
        self._seconds = self._limit - costs.steps
        self._costs = costs
        self._row_multiple = row_multiple
        self._most_decodes = most_decodes
        self._most_chunk_tokens = most_chunk_tokens
        self._num_decodes = self._chunk_tokens = 0

    def spare_decodes(self, context: int) -> int:
        each = self._costs.decodes + self._costs.decode_keys * context
        most = min(self.tokens, self._most_decodes.most_within(self._limit) - self._num_decodes)
        return bisect.bisect_right(range(1, most + 1), self._seconds, key=lambda n: n * each)

    def spend_decodes(self, count: int, context: int) -> None:
        super().spend_decodes(count, context)
        self._num_decodes += count
        self._seconds -= count * self._costs.decodes + context * self._costs.decode_keys

    def spare_chunk(self, start: int) -> int:
        most = min(
            self.tokens, self._most_chunk_tokens.most_within(self._limit) - self._chunk_tokens
        )
        count = bisect.bisect_right(
            range(1, most + 1), self._seconds, key=lambda n: self._chunk_seconds(start, n)
        )
        num_rows = self._num_decodes + self._chunk_tokens + count
        if count < most and num_rows >= 4 * self._row_multiple:
            count -= num_rows % self._row_multiple
        return max(count, min(MIN_PROMPT_TOKENS - self._chunk_tokens, self.tokens), 0)

    def spend_chunk(self, start: int, count: int) -> None:
        super().spend_chunk(start, count)
        self._chunk_tokens += count
        self._seconds -= self._chunk_seconds(start, count)

    def begin_stream(self) -> None:
        self._seconds -= self._limit - self._stream_limit
        self._limit = self._stream_limit

    @contextlib.contextmanager
    def half_withheld(self) -> Iterator[None]:
        withheld = max(self._seconds, 0) / 2
        self._seconds -= withheld
        with super().half_withheld():
            yield
        self._seconds += withheld

    def _chunk_seconds(self, start: int, count: int) -> float:
        costs = self._costs
        per_token = costs.chunk_tokens + costs.chunk_pairs * (start + count / 2)
        return costs.chunk_keys * start + per_token * count
