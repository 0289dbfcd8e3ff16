"""What each kind of work adds to a step's time, fitted to the steps that have run."""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from baton.engines.builtin.core.step import SchedulerOutput

_MAX_CLASSES = 128
_NEW_SAMPLE_WEIGHT = 0.3
_RIDGE = 1e-6  # it divides the time evenly among kinds of work that have only been seen together

_Floats = npt.NDArray[np.float64]


class Work(NamedTuple):
    """The amounts in a step, or the seconds that a unit of each takes."""

    steps: float
    decodes: float
    decode_keys: float
    chunk_tokens: float
    chunk_keys: float  # a chunk reads the keys before it however short it is
    chunk_pairs: float  # of a token and a key that it attends to
    forks: float = 0  # choices that draw their first token from another's prompt

    @classmethod
    def of(cls, step: SchedulerOutput) -> "Work":
        decodes = decode_keys = tokens = keys = pairs = forks = 0
        for scheduled in step.sequences:
            start, count = scheduled.start, len(scheduled.token_ids)
            forks += len(scheduled.child_ids)
            if scheduled.is_prefill:
                tokens += count
                keys += start
                pairs += count * start + count * count // 2
            else:
                decodes += count
                decode_keys += count * start
        return cls(1, decodes, decode_keys, tokens, keys, pairs, forks)

    def seconds(self, costs: "Work") -> float:
        return sum(amount * cost for amount, cost in zip(self, costs, strict=True))


class StepCosts:
    """Similar steps are averaged into one class, so that a long run of them hides no other kind."""

    def __init__(self) -> None:
        self._classes: OrderedDict[tuple[int, ...], _Floats] = OrderedDict()  # work, then seconds
        self._fitted: Work | None = Work(0, 0, 0, 0, 0, 0)

    def record(self, work: Work, seconds: float) -> None:
        sizes = work.decodes, work.decode_keys, work.chunk_tokens, work.chunk_keys, work.forks
        key, sample = tuple(int(size).bit_length() for size in sizes), np.array((*work, seconds))
        mean = self._classes.pop(key, sample)
        self._classes[key] = mean + (sample - mean) * _NEW_SAMPLE_WEIGHT
        if len(self._classes) > _MAX_CLASSES:
            self._classes.popitem(last=False)
        self._fitted = None

    def fit(self) -> Work:
        """It minimizes relative errors, so a step that was held up for seconds weighs little."""
        if self._fitted is None:
            samples = np.array(list(self._classes.values()))
            self._fitted = Work(*_fit_to_ones(samples[:, :-1] / samples[:, -1:]).tolist())
        return self._fitted


def _fit_to_ones(terms: _Floats) -> _Floats:
    """Least squares, with the terms left out whose weights would be negative."""
    norms = np.linalg.norm(terms, axis=0)
    weights, used = np.zeros(len(norms)), np.flatnonzero(norms)
    while True:
        scaled = terms[:, used] / norms[used]
        solved = np.linalg.solve(scaled.T @ scaled + _RIDGE * np.eye(len(used)), scaled.sum(0))
        if solved.min() >= 0:
            weights[used] = solved / norms[used]
            return weights
        used = np.delete(used, solved.argmin())
