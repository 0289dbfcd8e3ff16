"""The figures of a run, from its outcomes. Pure."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import msgspec
import numpy as np

from baton.bench.report.outcome import Outcome
from baton.bench.workloads.workload import RequestSpec, reusable_tokens

_LATE_MS = 10
_BUSY_SHARE = 0.8


class Latencies(Protocol):
    """The latencies of one request, in seconds."""

    @property
    def ttft(self) -> float: ...
    @property
    def mean_itl(self) -> float | None: ...
    @property
    def longest_pause(self) -> float | None: ...


class LatencyLimits(msgspec.Struct, frozen=True):
    """What a request must meet to count as goodput."""

    ttft_ms: float | None = None
    itl_ms: float | None = None  # the mean over the request's tokens
    pause_ms: float | None = None

    def met_by(self, outcome: Latencies) -> bool:
        measured = (outcome.ttft, outcome.mean_itl, outcome.longest_pause)
        return all(
            limit is None or seconds is None or seconds * 1e3 <= limit
            for seconds, limit in zip(measured, msgspec.structs.astuple(self), strict=True)
        )


class Distribution(msgspec.Struct, frozen=True):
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
    follow_ups_per_second: float | None  # once the last first turn has ended
    input_tokens_per_second: float
    output_tokens_per_second: float
    good_requests_per_second: float | None
    good_share: float | None
    ttft_ms: Distribution | None
    itl_ms: Distribution | None  # over all tokens
    request_itl_ms: Distribution | None  # over each request's mean
    pause_ms: Distribution | None  # over each request's longest
    latency_ms: Distribution | None
    send_delay_ms: Distribution | None


class Run(msgspec.Struct):
    name: str
    details: dict[str, Any] = {}
    failure: str | None = None  # why the target could not be measured to the end
    outcomes: list[Outcome] = []


class RunReport(msgspec.Struct, frozen=True):
    name: str
    details: dict[str, Any]
    failure: str | None
    notes: list[str]
    summary: Summary
    groups: dict[str, Summary]
    outcomes: list[Outcome]


def build_report(run: Run, requests: Sequence[RequestSpec], limits: LatencyLimits) -> RunReport:
    outcomes = sorted(run.outcomes, key=lambda outcome: outcome.index)
    summary = summarize(requests, outcomes, limits)
    notes = caveats(requests, outcomes, summary)
    if outcomes and len(outcomes) < len(requests):
        notes.append(
            f"stopped early: the figures cover {len(outcomes)} of {len(requests)} requests"
        )
    if (share := run.details.get("generator_cpu_share", 0)) > _BUSY_SHARE:
        notes.append(f"the load generator used {share:.0%} of a core, so it may be the limit")
    names = dict.fromkeys(request.group for request in requests if request.group)
    groups = {name: summarize(requests, outcomes, limits, name) for name in names}
    return RunReport(run.name, run.details, run.failure, notes, summary, groups, outcomes)


def summarize(
    requests: Sequence[RequestSpec],
    outcomes: Sequence[Outcome],
    limits: LatencyLimits,
    group: str | None = None,
) -> Summary:
    """A group's rates are over the whole run, so that the groups add up to it."""
    seconds = max((outcome.ended for outcome in outcomes), default=0.0)
    per_second = 1 / seconds if seconds else 0.0
    chosen = [outcome for outcome in outcomes if group in (None, requests[outcome.index].group)]
    done = [outcome for outcome in chosen if outcome.error is None]
    inputs = sum(outcome.input_tokens or requests[outcome.index].input_tokens for outcome in done)
    outputs = sum(outcome.generated_tokens for outcome in done)
    cached = [outcome.cached_tokens for outcome in done if outcome.cached_tokens is not None]
    good = sum(map(limits.met_by, done))
    has_limits = limits != LatencyLimits() and bool(chosen)
    return Summary(
        completed=len(done),
        failed=len(chosen) - len(done),
        errors=dict(Counter(outcome.error for outcome in chosen if outcome.error).most_common()),
        seconds=seconds,
        input_tokens=inputs,
        output_tokens=outputs,
        cached_tokens=sum(cached) if cached else None,
        reusable_tokens=_reusable(requests, outcomes, done),
        requests_per_second=len(done) * per_second,
        follow_ups_per_second=None if group else _follow_up_rate(requests, outcomes),
        input_tokens_per_second=inputs * per_second,
        output_tokens_per_second=outputs * per_second,
        good_requests_per_second=good * per_second if has_limits else None,
        good_share=good / len(chosen) if has_limits else None,
        ttft_ms=distribution_ms(outcome.ttft for outcome in done),
        itl_ms=distribution_ms(itl for outcome in done for itl in outcome.itls),
        request_itl_ms=distribution_ms(outcome.mean_itl for outcome in done),
        pause_ms=distribution_ms(outcome.longest_pause for outcome in done),
        latency_ms=distribution_ms(outcome.ended - outcome.due for outcome in done),
        send_delay_ms=distribution_ms(outcome.sent - outcome.due for outcome in done),
    )


def caveats(
    requests: Sequence[RequestSpec], outcomes: Sequence[Outcome], summary: Summary
) -> list[str]:
    """Notes on anything that makes the figures misleading."""
    done = [(requests[outcome.index], outcome) for outcome in outcomes if outcome.error is None]
    counts = {
        "came without usage, so each chunk counts as one token": sum(
            outcome.output_tokens is None for _, outcome in done
        ),
        "had another output length than was asked; does the server honour ignore_eos?": sum(
            outcome.output_tokens not in (None, request.output_tokens) for request, outcome in done
        ),
        "had another prompt length than was meant, by the server's count": sum(
            outcome.input_tokens not in (None, request.input_tokens) for request, outcome in done
        ),
        "had chunks of unknown size, so the times between tokens are those between chunks": sum(
            outcome.streamed_tokens != outcome.generated_tokens for _, outcome in done
        ),
    }
    notes = [f"{count} of {len(done)} requests {what}" for what, count in counts.items() if count]
    if (summary.cached_tokens or 0) > summary.reusable_tokens + 0.1 * summary.input_tokens:
        notes.append("more came from the cache than this run repeats: it had seen these prompts")
    if summary.send_delay_ms and (late := summary.send_delay_ms.p99) > _LATE_MS:
        notes.append(f"requests went out up to {late:.0f} ms late (p99); latencies include that")
    return notes


def _follow_up_rate(requests: Sequence[RequestSpec], outcomes: Sequence[Outcome]) -> float | None:
    """First turns compute whole documents, which would hide what a cache does for the rest."""
    first_ends = [outcome.ended for outcome in outcomes if requests[outcome.index].after is None]
    start = max(first_ends, default=0.0)
    later = [outcome for outcome in outcomes if outcome.ended > start]
    if not later or len(first_ends) < sum(request.after is None for request in requests):
        return None
    seconds = max(outcome.ended for outcome in later) - start
    return sum(outcome.error is None for outcome in later) / seconds


def _reusable(
    requests: Sequence[RequestSpec], outcomes: Sequence[Outcome], done: Sequence[Outcome]
) -> int:
    ordered = [outcome for outcome in outcomes if outcome.error is None]
    ordered.sort(key=lambda outcome: outcome.sent)
    counts = reusable_tokens([requests[outcome.index] for outcome in ordered])
    by_index = {outcome.index: count for outcome, count in zip(ordered, counts, strict=True)}
    return sum(by_index[outcome.index] for outcome in done)


def distribution_ms(seconds: Iterable[float | None]) -> Distribution | None:
    values = np.fromiter((value for value in seconds if value is not None), float) * 1e3
    if not len(values):
        return None
    return Distribution(float(values.mean()), *np.percentile(values, [50, 90, 99, 100]).tolist())
