"""What a benchmark sends, and when. It holds lengths and no tokens, so it can be simulated too."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

MAX_REQUESTS = 1_000_000
MAX_TOKENS = 10_000_000  # of one prompt or answer

Arrivals = Literal["poisson", "even"]


@dataclass(frozen=True, slots=True)
class Segment:
    """The first `tokens` tokens of an endless text. Equal keys name the same text."""

    key: str
    tokens: int


@dataclass(frozen=True, slots=True)
class RequestSpec:
    prompt: tuple[Segment, ...]
    output_tokens: int
    arrival: float | None = None  # seconds from the start; with None it waits for a free slot
    after: int | None = None  # the index of an earlier request, which must have ended first
    group: str = ""  # a report has separate figures for each group

    @property
    def input_tokens(self) -> int:
        return sum(segment.tokens for segment in self.prompt)


@dataclass(frozen=True)
class Workload:
    """A free slot takes the first request that has no arrival time and waits for no other."""

    requests: tuple[RequestSpec, ...]
    concurrency: int = 1  # the number of slots; a request with an arrival time needs none


def arrival_times(count: int, rate: float, arrivals: Arrivals, seed: int) -> list[float]:
    """`rate` requests a second on average, the first at 0."""
    rng = random.Random(f"arrivals {seed}")
    gaps = (rng.expovariate(rate) if arrivals == "poisson" else 1 / rate for _ in range(count - 1))
    return list(itertools.accumulate(gaps, initial=0.0))


def open_loop(requests: Sequence[RequestSpec], times: Sequence[float]) -> Workload:
    timed = (replace(request, arrival=time) for request, time in zip(requests, times, strict=True))
    return Workload(tuple(timed))


def closed_loop(requests: Sequence[RequestSpec], concurrency: int) -> Workload:
    return Workload(tuple(replace(request, arrival=None) for request in requests), concurrency)


def warm_up_for(workload: Workload, count: int) -> Workload:
    """Prompts as long as the first ones, with which they share no prefix, and short answers."""
    requests = []
    for index, request in zip(range(count), itertools.cycle(workload.requests)):
        prompt = (Segment(f"warm-up {index}", request.input_tokens),)
        requests.append(RequestSpec(prompt, min(request.output_tokens, 8)))
    return Workload(tuple(requests), workload.concurrency)


def reusable_tokens(requests: Sequence[RequestSpec]) -> list[int]:
    """For each request, the prompt tokens that an ideal prefix cache would already hold.

    Such a cache has no limit to its size, and blocks of one token.
    """
    longest: dict[tuple[int, str], int] = {}  # by the prefix before a segment, and its key
    prefixes: dict[tuple[int, Segment], int] = {}  # a number for each distinct prefix
    counts = []
    for request in requests:
        prefix = count = 0
        for segment in request.prompt:
            seen = longest.get((prefix, segment.key), 0)
            count += min(seen, segment.tokens)
            longest[prefix, segment.key] = max(seen, segment.tokens)
            prefix = prefixes.setdefault((prefix, segment), len(prefixes) + 1)
        counts.append(count)
    return counts


def describe(workload: Workload) -> str:
    requests = workload.requests
    inputs = sum(request.input_tokens for request in requests)
    times = [request.arrival for request in requests if request.arrival is not None]
    pace = [f"{workload.concurrency} at a time"] if len(times) < len(requests) else []
    if times:
        pace.append(f"{len(times):,} arriving over {max(times):,.3f} s")
    noun = "requests" if len(requests) > 1 else "request"
    return (
        f"{len(requests):,} {noun}, {' and '.join(pace)}; "
        f"{inputs:,} tokens in ({sum(reusable_tokens(requests)) / inputs:.0%} reusable), "
        f"{sum(request.output_tokens for request in requests):,} out"
    )
