"""One reading of a process's metrics, and the arithmetic on it."""

import http.client
import math
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Self

from prometheus_client.parser import text_string_to_metric_families

from baton.runtime.fetch import fetch
from baton.runtime.members import Member

Labels = frozenset[tuple[str, str]]

_PREFIXES = ("baton_", "dynamo_frontend_")
_ANSWER_SECONDS = 1.5


@dataclass(frozen=True)
class Scrape:
    """The difference of two scrapes is one too, whose `seconds` are the time between them."""

    seconds: float = 0.0
    series: dict[str, dict[Labels, float]] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str, seconds: float) -> Self:
        wanted = "\n".join(line for line in text.split("\n") if line.startswith(_PREFIXES))
        series: defaultdict[str, dict[Labels, float]] = defaultdict(dict)
        for family in text_string_to_metric_families(wanted):
            for sample in family.samples:
                series[sample.name][frozenset(sample.labels.items())] = sample.value
        return cls(seconds, dict(series))

    def __sub__(self, earlier: "Scrape") -> "Scrape":
        series = {}
        for name, samples in self.series.items():
            before = earlier.series.get(name, {})
            series[name] = {key: value - before.get(key, 0) for key, value in samples.items()}
        return Scrape(self.seconds - earlier.seconds, series)

    def __add__(self, other: "Scrape") -> "Scrape":
        series = {name: dict(samples) for name, samples in self.series.items()}
        for name, samples in other.series.items():
            sums = series.setdefault(name, {})
            for key, value in samples.items():
                sums[key] = sums.get(key, 0) + value
        return Scrape(max(self.seconds, other.seconds), series)

    def value(self, name: str, **labels: str) -> float:
        """The sum of the series with these labels."""
        return sum(n for key, n in self.series.get(name, {}).items() if key >= set(labels.items()))

    def label_values(self, name: str, label: str, **labels: str) -> list[str]:
        """The values that `label` has in the series with these labels."""
        keys = [key for key in self.series.get(name, {}) if key >= set(labels.items())]
        return sorted({value for key in keys for each, value in key if each == label})

    def of_model(self, model: str) -> "Scrape":
        series = {
            name: {key: value for key, value in samples.items() if ("model", model) in key}
            for name, samples in self.series.items()
        }
        return Scrape(self.seconds, series)

    def rate(self, name: str, **labels: str) -> float:
        return self.value(name, **labels) / self.seconds if self.seconds else 0.0

    def mean(self, histogram: str) -> float | None:
        count = self.value(f"{histogram}_count")
        return self.value(f"{histogram}_sum") / count if count else None

    def quantile(self, histogram: str, fraction: float) -> float | None:
        """Interpolated within its bucket, as by Prometheus's `histogram_quantile`."""
        counts: defaultdict[float, float] = defaultdict(float)
        for key, count in self.series.get(f"{histogram}_bucket", {}).items():
            counts[float(dict(key)["le"])] += count
        rank, low, below = fraction * counts[math.inf], 0.0, 0.0
        for high, count in sorted(counts.items()):
            if count >= rank > 0:
                part = (rank - below) / (count - below)
                return low if high == math.inf else low + (high - low) * part
            low, below = high, count
        return None


def scrape_all(members: Iterable[Member]) -> list[Scrape | None]:
    """None for a process that does not answer."""
    with ThreadPoolExecutor(32) as pool:  # so that a frozen process delays no other
        return list(pool.map(_scrape, (member.metrics_url for member in members)))


def _scrape(url: str | None) -> Scrape | None:
    if url is None:
        return None
    try:
        status, text = fetch(url, _ANSWER_SECONDS)
        return Scrape.parse(text, time.monotonic()) if status == 200 else None
    except (OSError, ValueError, http.client.HTTPException):
        return None
