"""What a benchmark sends, and when. Pure, and free of tokens, so a simulator can play it too."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

MAX_REQUESTS = 1_000_000
MAX_TOKENS = 10_000_000  # of one prompt or answer

Arrivals = Literal["poisson", "even"]


@dataclass(frozen=True, slots=True)
class Span:
    """The first `tokens` tokens of an endless text. Equal keys name the same text."""

    key: str
    tokens: int


@dataclass(frozen=True, slots=True)
class Call:
    """One request."""

    prompt: tuple[Span, ...]
    output_tokens: int
    arrival: float | None = None  # seconds from the start; None goes when a slot is free
    after: int | None = None  # the index of an earlier call, which must have ended first
    group: str = ""  # a report has separate figures for each group

    @property
    def input_tokens(self) -> int:
        return sum(span.tokens for span in self.prompt)


@dataclass(frozen=True)
class Workload:
    """A free slot takes the first call that has no arrival time and waits for no other."""

    calls: tuple[Call, ...]
    concurrency: int = 1  # the number of slots; a call with an arrival time needs none


def arrival_times(count: int, rate: float, arrivals: Arrivals, seed: int) -> list[float]:
    """`rate` requests a second on average, the first at 0."""
    generator = random.Random(f"arrivals {seed}")
    gaps = (
        generator.expovariate(rate) if arrivals == "poisson" else 1 / rate for _ in range(count - 1)
    )
    return list(itertools.accumulate(gaps, initial=0.0))


def open_loop(calls: Sequence[Call], times: Sequence[float]) -> Workload:
    timed = (replace(call, arrival=time) for call, time in zip(calls, times, strict=True))
    return Workload(tuple(timed))


def closed_loop(calls: Sequence[Call], concurrency: int) -> Workload:
    return Workload(tuple(replace(call, arrival=None) for call in calls), concurrency)


def warm_up_for(workload: Workload, count: int) -> Workload:
    """Prompts as long as the first ones, with which they share no prefix, and short answers."""
    calls = (
        Call((Span(f"warm-up {index}", call.input_tokens),), min(call.output_tokens, 8))
        for index, call in zip(range(count), itertools.cycle(workload.calls))
    )
    return Workload(tuple(calls), workload.concurrency)


def reusable_tokens(calls: Sequence[Call]) -> list[int]:
    """For each call, the prompt tokens that an endless cache with one-token blocks would hold."""
    longest: dict[tuple[int, str], int] = {}  # by the prefix before a span, and the span's key
    prefixes: dict[tuple[int, Span], int] = {}
    counts = []
    for call in calls:
        prefix = count = 0
        for span in call.prompt:
            seen = longest.get((prefix, span.key), 0)
            count += min(seen, span.tokens)
            longest[prefix, span.key] = max(seen, span.tokens)
            prefix = prefixes.setdefault((prefix, span), len(prefixes) + 1)
        counts.append(count)
    return counts


def describe(workload: Workload) -> str:
    calls = workload.calls
    inputs = sum(call.input_tokens for call in calls)
    times = [call.arrival for call in calls if call.arrival is not None]
    pace = [f"{workload.concurrency} at a time"] if len(times) < len(calls) else []
    if times:
        pace.append(f"{len(times):,} arriving over {max(times):,.3f} s")
    return (
        f"{len(calls):,} request{'s' * (len(calls) > 1)}, {' and '.join(pace)}; "
        f"{inputs:,} tokens in ({sum(reusable_tokens(calls)) / inputs:.0%} reusable), "
        f"{sum(call.output_tokens for call in calls):,} out"
    )
