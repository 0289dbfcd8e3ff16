"""The figures of a run, from its outcomes. Pure."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Protocol

import msgspec
import numpy as np

from baton.bench.report.outcome import Outcome
from baton.bench.workloads.workload import Call, reusable_tokens

_LATE_MS = 10


class Latencies(Protocol):
    """One request's, in seconds."""

    @property
    def ttft(self) -> float: ...
    @property
    def mean_gap(self) -> float | None: ...
    @property
    def longest_pause(self) -> float | None: ...


class Limits(msgspec.Struct, frozen=True):
    """What a request must meet to count as goodput."""

    ttft_ms: float | None = None
    itl_ms: float | None = None  # the mean over the request's tokens
    pause_ms: float | None = None

    def met_by(self, outcome: Latencies) -> bool:
        measured = (outcome.ttft, outcome.mean_gap, outcome.longest_pause)
        return all(
            limit is None or seconds is None or seconds * 1e3 <= limit
            for seconds, limit in zip(measured, msgspec.structs.astuple(self), strict=True)
        )


class Spread(msgspec.Struct, frozen=True):
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    """Failed requests count in `failed`, `errors`, `good_share` and the duration only."""

    completed: int
    failed: int
    errors: dict[str, int]
    seconds: float
    input_tokens: int
    output_tokens: int
    cached_tokens: int | None
    reusable_tokens: int
    requests_per_second: float
    input_tokens_per_second: float
    output_tokens_per_second: float
    good_requests_per_second: float | None
    good_share: float | None
    ttft_ms: Spread | None
    itl_ms: Spread | None  # over all tokens
    request_itl_ms: Spread | None  # over each request's mean
    pause_ms: Spread | None  # over each request's longest
    latency_ms: Spread | None
    send_delay_ms: Spread | None


def summarize(
    calls: Sequence[Call], outcomes: Sequence[Outcome], limits: Limits, group: str | None = None
) -> Summary:
    """A group's rates are over the whole run, so that the groups add up to it."""
    seconds = max((each.ended for each in outcomes), default=0.0)
    per_second = 1 / seconds if seconds else 0.0
    chosen = [each for each in outcomes if group in (None, calls[each.index].group)]
    done = [each for each in chosen if each.error is None]
    inputs = sum(each.input_tokens or calls[each.index].input_tokens for each in done)
    outputs = sum(each.generated_tokens for each in done)
    cached = [each.cached_tokens for each in done if each.cached_tokens is not None]
    good = sum(map(limits.met_by, done))
    is_judged = limits != Limits() and bool(chosen)
    return Summary(
        completed=len(done),
        failed=len(chosen) - len(done),
        errors=dict(Counter(each.error for each in chosen if each.error).most_common()),
        seconds=seconds,
        input_tokens=inputs,
        output_tokens=outputs,
        cached_tokens=sum(cached) if cached else None,
        reusable_tokens=_reusable(calls, outcomes, done),
        requests_per_second=len(done) * per_second,
        input_tokens_per_second=inputs * per_second,
        output_tokens_per_second=outputs * per_second,
        good_requests_per_second=good * per_second if is_judged else None,
        good_share=good / len(chosen) if is_judged else None,
        ttft_ms=spread_of(each.ttft for each in done),
        itl_ms=spread_of(gap for each in done for gap in each.gaps),
        request_itl_ms=spread_of(each.mean_gap for each in done),
        pause_ms=spread_of(each.longest_pause for each in done),
        latency_ms=spread_of(each.ended - each.due for each in done),
        send_delay_ms=spread_of(each.sent - each.due for each in done),
    )


def caveats(calls: Sequence[Call], outcomes: Sequence[Outcome], summary: Summary) -> list[str]:
    """Whatever makes the figures mean less than they seem to."""
    done = [(calls[each.index], each) for each in outcomes if each.error is None]
    counts = {
        "came without usage, so each chunk counts as one token": sum(
            each.output_tokens is None for _, each in done
        ),
        "had another output length than was asked; does the server honour ignore_eos?": sum(
            each.output_tokens not in (None, call.output_tokens) for call, each in done
        ),
        "had another prompt length than was meant, by the server's count": sum(
            each.input_tokens not in (None, call.input_tokens) for call, each in done
        ),
        "had chunks of unknown size, so the times between tokens are those between chunks": sum(
            each.streamed_tokens != each.generated_tokens for _, each in done
        ),
    }
    notes = [f"{count} of {len(done)} requests {what}" for what, count in counts.items() if count]
    if (summary.cached_tokens or 0) > summary.reusable_tokens + 0.1 * summary.input_tokens:
        notes.append("more came from the cache than this run repeats: it had seen these prompts")
    if summary.send_delay_ms and (late := summary.send_delay_ms.p99) > _LATE_MS:
        notes.append(f"requests went out up to {late:.0f} ms late (p99); latencies include that")
    return notes


def _reusable(calls: Sequence[Call], outcomes: Sequence[Outcome], done: Sequence[Outcome]) -> int:
    ordered = sorted((each for each in outcomes if each.error is None), key=lambda each: each.sent)
    counts = reusable_tokens([calls[each.index] for each in ordered])
    by_index = {each.index: count for each, count in zip(ordered, counts, strict=True)}
    return sum(by_index[each.index] for each in done)


def spread_of(seconds: Iterable[float | None]) -> Spread | None:
    values = np.fromiter((each for each in seconds if each is not None), float) * 1e3
    if not len(values):
        return None
    return Spread(float(values.mean()), *np.percentile(values, [50, 90, 99, 100]).tolist())
