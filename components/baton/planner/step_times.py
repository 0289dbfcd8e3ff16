"""How long a step takes, fitted to what `baton bench engine` measured. Pure."""

import bisect
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from baton.arithmetic import ceil_div, next_power_of_2
from baton.bench.engine.results import DecodeStep, PromptStep

_POINTS_FOR_ATTENTION = 4  # shorter prompts show the cost of launching kernels, and little else
# On a GPU the engine reads the keys of short chunks in segments, side by side. The nth segment is n
# times the first one's length.
_SEGMENT_STEP, _MIN_SPLIT_KEYS = 256, 768
_MAX_SPLIT_QUERIES, _MAX_SPLIT_STEP_TOKENS, _MAX_PREFILL_SPLITS = 256, 512, 4096


class _Curve:
    """Interpolates linearly. It is constant below the first point, and extrapolates above."""

    def __init__(self, points: Mapping[int, float]) -> None:
        self._xs = sorted(points)
        self._ys = [points[x] for x in self._xs]

    def __call__(self, x: int) -> float:
        xs, ys = self._xs, self._ys
        if x <= xs[0]:
            return ys[0]
        high = min(bisect.bisect_left(xs, x), len(xs) - 1)
        slope = (ys[high] - ys[high - 1]) / (xs[high] - xs[high - 1])
        return ys[high] + (x - xs[high]) * (slope if x <= xs[high] else max(slope, 0))


class StepTimes:
    """In seconds. A step costs its rows' products, the cache that it reads, and its attention."""

    def __init__(
        self,
        decode: Sequence[DecodeStep],
        steps: int,
        prompts: Sequence[PromptStep],
        budget: int,
        *,
        padded: bool,
        per_earlier_key: float,
    ) -> None:
        """Each of `decode` is a mean over `steps`. All ran with `budget` tokens to a step.

        However short a chunk is, each earlier key that is read in turn costs `per_earlier_key`.
        """
        self._is_padded = padded
        self._per_earlier_key = per_earlier_key
        reads = [
            # Streams grow while they are timed, and while the later prompts are computed.
            (step, step.batch * (step.context + (steps + step.batch * step.context / budget) / 2))
            for step in decode
        ]
        self.per_cached_token = _slope_within_batches(reads)
        self._streams = _Curve(
            {
                batch: statistics.fmean(
                    # Noise could make the reads seem the whole step, so a tenth always remains.
                    max(step.ms / 1e3 - self.per_cached_token * tokens, step.ms / 1e4)
                    for step, tokens in reads
                    if step.batch == batch
                )
                for batch in {step.batch for step in decode}
            }
        )
        alone = {step.tokens: step.ms / 1e3 for step in prompts if not step.streams}
        self._per_pair = _attention_cost(alone, budget)
        rows = {n: max(t - self._per_pair * n * n, t / 10) for n, t in alone.items() if n <= budget}
        self._rows = _Curve({self._padded(n): t for n, t in rows.items()})
        # A short prompt is timed on a rested device. Only the longest shows the pace that lasts.
        self._sustained_per_row = rows[max(rows)] / self._padded(max(rows))
        self._per_stream = 0.0
        if extras := [self._extra_per_stream(step) for step in prompts if step.streams]:
            self._per_stream = max(0, statistics.median(extras))

    def decode(self, streams: int, cached_tokens: int) -> float:
        return self._streams(streams) + self.per_cached_token * cached_tokens

    def step(
        self,
        streams: int,
        cached_tokens: int,
        chunks: Iterable[tuple[int, int]],
        sustained: bool = False,
    ) -> float:
        """`chunks` are the first and last positions of the prompt tokens that it computes.

        It is `sustained` if it follows at once on another step with prompt tokens.
        """
        tokens = own_pairs = earlier_pairs = earlier_keys = 0
        for start, end in chunks:
            tokens += end - start
            own_pairs += (end - start) ** 2
            earlier_pairs += 2 * start * (end - start)
            earlier_keys = max(earlier_keys, start)
        if not tokens:
            return self.decode(streams, cached_tokens)
        padded = self._padded(tokens + streams)
        rows = max(self._rows(padded), self._sustained_per_row * padded if sustained else 0)
        rows += self._per_stream * streams
        rows = max(rows, self._streams(streams)) if streams else rows
        in_turn = keys_read_in_turn(tokens, streams, earlier_keys)
        earlier = max(self._per_pair * earlier_pairs, self._per_earlier_key * in_turn)
        return rows + self._per_pair * own_pairs + earlier + self.per_cached_token * cached_tokens

    def _padded(self, rows: int) -> int:
        return padded_rows(rows) if self._is_padded else rows

    def _extra_per_stream(self, mixed: PromptStep) -> float:
        expected = self.step(mixed.streams, mixed.streams * mixed.context, [(0, mixed.tokens)])
        return (mixed.ms / 1e3 - expected) / mixed.streams


def padded_rows(rows: int) -> int:
    """What the engine pads a step with a prompt to on a GPU."""
    step = min(max(next_power_of_2(rows) // 16, 32), 128)
    return ceil_div(rows, step) * step


def keys_read_in_turn(tokens: int, streams: int, earlier_keys: int) -> int:
    """All the keys before a step's chunks, or about their longest segment if they are split.

    The engine's limits are applied as if the step had one chunk, in one tile.
    """
    is_short = tokens <= _MAX_SPLIT_QUERIES and tokens + streams <= _MAX_SPLIT_STEP_TOKENS
    longest = math.isqrt(2 * _SEGMENT_STEP * earlier_keys)
    has_room = tokens * int(longest / _SEGMENT_STEP + 0.5) <= _MAX_PREFILL_SPLITS
    return longest if is_short and has_room and earlier_keys >= _MIN_SPLIT_KEYS else earlier_keys


def _slope_within_batches(reads: Sequence[tuple[DecodeStep, float]]) -> float:
    """Least squares, with an intercept of its own for each batch size."""
    batches = sorted({step.batch for step, _ in reads})
    terms = [[tokens, *(step.batch == batch for batch in batches)] for step, tokens in reads]
    fit = np.linalg.lstsq(np.array(terms), [step.ms / 1e3 for step, _ in reads], rcond=None)
    return max(0.0, float(fit[0][0]))


def _attention_cost(seconds: Mapping[int, float], budget: int) -> float:
    """The seconds for each pair of tokens: the quadratic term of a prompt's time."""
    lengths = sorted(seconds)[-_POINTS_FOR_ATTENTION:]
    terms = np.array([[n * n, n, ceil_div(n, budget)] for n in lengths], float)
    fit = np.linalg.lstsq(terms, [seconds[n] for n in lengths], rcond=None)
    return max(0.0, float(fit[0][0]))
