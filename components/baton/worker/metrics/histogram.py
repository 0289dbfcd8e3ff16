"""A histogram cheap enough for every token: prometheus-client's takes two locks for a value."""

import itertools
from bisect import bisect_left
from collections.abc import Iterator, Sequence

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString


class Histogram(Collector):
    """One thread observes, and any may collect."""

    def __init__(self, name: str, description: str, model: str, bounds: Sequence[float]) -> None:
        self._name = name
        self._description = description
        self._model = model
        self._bounds = (*bounds, float("inf"))
        self._counts = [0] * len(self._bounds)
        self._sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._description, labels=["model"])
        totals = itertools.accumulate(list(self._counts))
        buckets = list(zip(map(floatToGoString, self._bounds), totals, strict=True))
        family.add_metric([self._model], buckets, self._sum)
        yield family
